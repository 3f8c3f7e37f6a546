//! Finds what every vantage says of some of one vantage's gaps.

use dz_schemas::{GapRow, Reason};
use foldhash::HashMap;

use super::extent::{Extent, Numbered, Series};
use super::piece::{Piece, Testimony, Witness, split};
use super::sites::{Occasion, Sites, is_same_site, occasion};

/// A bit for each of the first 64 vantages.
type Vantages = u64;

fn bit(vantage: usize) -> Vantages {
    1_u64.checked_shl(vantage as u32).unwrap_or(0)
}

/// Those of one gap. Most speak of all of it, and then cost only a bit.
#[derive(Clone, Default)]
struct Witnesses {
    hold_all: Vantages,
    miss_all: Vantages,
    others: Vec<Witness>,
}

/// One series' gaps in order of their first numbers, each with its index among all.
#[derive(Default)]
struct Gaps {
    sorted: Vec<(Extent, usize)>,
    /// For each, the greatest last number so far.
    reaches: Vec<u64>,
}

/// Some of one vantage's gaps, and whatever bears on them. It keeps nothing else that it is given.
pub struct Comparison<'a> {
    sites: &'a Sites,
    vantage: usize,
    gaps: &'a [GapRow],
    /// It is made when it is first needed.
    by_series: HashMap<Series, Gaps>,
    /// For each gap.
    witnesses: Vec<Witnesses>,
    /// For the latest gap: the vantages of each other site that is expected to speak.
    expected: Option<(Occasion, Vec<Vantages>)>,
}

impl<'a> Comparison<'a> {
    pub fn new(sites: &'a Sites, vantage: usize, gaps: &'a [GapRow]) -> Self {
        let witnesses = vec![Witnesses::default(); gaps.len()];
        Self { sites, vantage, gaps, by_series: HashMap::default(), witnesses, expected: None }
    }

    fn index(&mut self) {
        for (index, gap) in self.gaps.iter().enumerate() {
            self.by_series.entry(gap.series()).or_default().sorted.push((gap.extent(), index));
        }
        for Gaps { sorted, reaches } in self.by_series.values_mut() {
            sorted.sort_by_key(|(it, _)| it.seqs.0);
            reaches.extend(sorted.iter().scan(0, |reach, (it, _)| {
                *reach = it.seqs.1.max(*reach);
                Some(*reach)
            }));
        }
    }

    /// Takes runs that `vantage` holds.
    pub fn add_held(&mut self, vantage: usize, series: Series, runs: impl Iterator<Item = Extent>) {
        self.add_on_each_line(vantage, true, series, runs);
    }

    /// A second recorder at one site is no proof that a number was never sent.
    pub fn wants_gaps_of(&self, vantage: usize) -> bool {
        !is_same_site(&self.sites.names[vantage], &self.sites.names[self.vantage])
    }

    /// Takes clean gaps of a vantage whose gaps are wanted.
    pub fn add_missed(
        &mut self,
        vantage: usize,
        series: Series,
        gaps: impl Iterator<Item = Extent>,
    ) {
        self.add_on_each_line(vantage, false, series, gaps);
    }

    /// What is said of one line's numbers is said of the other lines' too.
    #[inline]
    fn add_on_each_line(
        &mut self,
        vantage: usize,
        held: bool,
        series: Series,
        rows: impl Iterator<Item = Extent>,
    ) {
        let ((instance, group, reset_count), lines) = (series, &self.sites.lines);
        let says = |is_other_line| move |seqs| Witness { vantage, held, is_other_line, seqs };
        if lines.is_empty() {
            return self.add(series, rows, says(false));
        }
        let rows: Vec<_> = rows.collect();
        self.add(series, rows.iter().copied(), says(false));
        for (instance, group) in lines.others_of((instance, group)) {
            self.add(
                (instance, group, reset_count),
                rows.iter().map(|it| it.on_another_line()),
                says(true),
            );
        }
    }

    /// Takes gaps of this vantage's, whose numbers count as missing on their own line if they are
    /// missing on a later one too. See [`Self::unarbitrated`].
    pub fn add_counted(&mut self, series: Series, gaps: &[Extent]) {
        let ((instance, group, reset_count), vantage) = (series, self.vantage);
        for later in
            self.sites.lines.others_of((instance, group)).filter(|it| *it > (instance, group))
        {
            let says = |seqs| Witness { vantage, held: false, is_other_line: true, seqs };
            self.add(
                (later.0, later.1, reset_count),
                gaps.iter().map(|it| it.on_another_line()),
                says,
            );
        }
    }

    /// How many of the `index`th gap's numbers no other line holds or has counted. Give it only this
    /// vantage's rows.
    pub fn unarbitrated(&self, index: usize) -> u64 {
        let (gap, witnesses) = (&self.gaps[index], self.witnesses[index].others.iter());
        let mut covered: Vec<_> =
            witnesses.filter(|it| it.is_other_line).map(|it| it.seqs).collect();
        covered.sort_unstable();
        let (mut next, mut left) = (gap.missing_from, 0);
        for (from, to) in covered {
            left += from.saturating_sub(next);
            next = next.max(to.min(gap.missing_to) + 1);
        }
        left + (gap.missing_to + 1 - next)
    }

    #[inline]
    fn add(
        &mut self,
        series: Series,
        rows: impl Iterator<Item = Extent>,
        says: impl Fn((u64, u64)) -> Witness,
    ) {
        if self.by_series.is_empty() {
            self.index();
        }
        let Some(Gaps { sorted, reaches }) = self.by_series.get(&series) else { return };
        let mut first = 0;
        for Extent { seqs, times } in rows {
            // Rows come in order, so the first gap that reaches this one is seldom far from the last.
            let is_first = |at: usize| {
                reaches.get(at).is_none_or(|it| *it >= seqs.0)
                    && (at == 0 || reaches[at - 1] < seqs.0)
            };
            let near = (first..=reaches.len().min(first + 2)).find(|at| is_first(*at));
            first = near.unwrap_or_else(|| reaches.partition_point(|it| *it < seqs.0));
            for (gap, index) in sorted[first..].iter().take_while(|(gap, _)| gap.seqs.0 <= seqs.1) {
                if gap.seqs.1 < seqs.0 || !gap.times.meets(times) {
                    continue;
                }
                let (witness, all) = (says(seqs), &mut self.witnesses[*index]);
                let covers = seqs.0 <= gap.seqs.0 && gap.seqs.1 <= seqs.1 && !witness.is_other_line;
                match bit(witness.vantage) {
                    bit @ 1.. if covers && witness.held => all.hold_all |= bit,
                    bit @ 1.. if covers => all.miss_all |= bit,
                    _ => all.others.push(witness),
                }
            }
        }
    }

    /// The reason of the `index`th gap, if it is quick to see that all of it has the same.
    pub fn one_reason(&mut self, index: usize) -> Option<Reason> {
        let (gap, Witnesses { hold_all, miss_all, others }) =
            (&self.gaps[index], &self.witnesses[index]);
        if !others.is_empty() || gap.reason == Reason::InterfaceOverruns {
            return None;
        }
        if self.expected.as_ref().is_none_or(|it| it.0 != occasion(gap)) {
            let names = || self.sites.names.iter().enumerate();
            let at = |site: &str| {
                names().filter(|it| is_same_site(it.1, site)).map(|it| bit(it.0)).sum()
            };
            let others = self.sites.others(self.vantage, occasion(gap));
            self.expected = Some((occasion(gap), others.into_iter().map(|it| at(it)).collect()));
        }
        let (own, spoken) = (bit(self.vantage), hold_all | miss_all);
        let mut expected = self.expected.iter().flat_map(|it| &it.1);
        let testimony = Testimony {
            is_held_here: hold_all & own != 0,
            is_held_elsewhere: hold_all & !own != 0,
            is_withheld: expected.any(|site| site & spoken == 0),
            has_witness: spoken != 0,
        };
        Some(testimony.reason(gap))
    }

    /// The `index`th gap, split wherever its verdict changes.
    pub fn pieces(&self, index: usize) -> Vec<Piece<'a>> {
        let (gap, Witnesses { hold_all, miss_all, others }) =
            (&self.gaps[index], &self.witnesses[index]);
        let (names, seqs) = (&self.sites.names, gap.extent().seqs);
        let mut witnesses = others.clone();
        for (all, held) in [(hold_all, true), (miss_all, false)] {
            let vantages = (0..names.len()).filter(|it| all & bit(*it) != 0);
            witnesses.extend(vantages.map(|vantage| Witness {
                vantage,
                held,
                is_other_line: false,
                seqs,
            }));
        }
        let expected = self.sites.others(self.vantage, occasion(gap));
        let mut pieces = split(names, (self.vantage, gap), &witnesses, &expected);
        if gap.reason == Reason::InterfaceOverruns && self.sites.rivals.contest(self.vantage, gap) {
            pieces.iter_mut().for_each(|piece| piece.reason = Reason::InterfaceDrops);
        }
        pieces
    }
}
