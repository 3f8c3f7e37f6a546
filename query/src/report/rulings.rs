//! Holds the gaps against the other vantages, a chunk at a time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use dz_analysis::cross_site::{Comparison, Numbered, Piece};
use dz_analysis::edges::EdgeGap;
use dz_analysis::incident::Stream;
use dz_schemas::{GapRow, Reason, Verdict};
use foldhash::HashMap;
use rayon::prelude::*;

use super::span::Span;
use super::survey::Survey;

/// The longest gaps that are kept for a person to read.
const WORST_MAX: usize = 200;
/// Columns of a timeline.
pub const BINS: usize = 500;

/// A gap, or a stretch of one, with its final verdict in its row.
#[derive(Clone, Debug)]
pub struct Ruled {
    pub vantage: usize,
    pub row: GapRow,
    pub seen_at: Vec<usize>,
    pub absent: Vec<Arc<str>>,
    pub withholding: Vec<Arc<str>>,
    /// It has no arrival on one side, so its times are those between which it was due.
    pub at_edge: bool,
}

impl From<Piece<'_>> for Ruled {
    fn from(piece: Piece<'_>) -> Self {
        let (missing_count, verdict) = (piece.count(), piece.reason.verdict());
        let Piece { vantage, gap, missing_from, missing_to, reason, seen_at, absent, withholding } =
            piece;
        let row =
            GapRow { missing_from, missing_to, missing_count, verdict, reason, ..gap.clone() };
        Self { vantage, row, seen_at, absent, withholding, at_edge: false }
    }
}

impl From<&EdgeGap> for Ruled {
    fn from(edge: &EdgeGap) -> Self {
        let (EdgeGap { vantage, row, seen_at }, (absent, withholding)) =
            (edge.clone(), Default::default());
        Self { vantage, row, seen_at, absent, withholding, at_edge: true }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Count {
    pub missing: u64,
    pub gaps: u64,
}

impl Count {
    pub fn add(&mut self, other: Self) {
        (self.missing, self.gaps) =
            (self.missing.saturating_add(other.missing), self.gaps + other.gaps);
    }
}

/// All the gaps in the window, in little room.
#[derive(Default)]
pub struct GapSummary {
    /// By reason and vantage.
    pub counts: BTreeMap<(Reason, usize), Count>,
    /// Longest first.
    pub worst: Vec<Ruled>,
    /// For each vantage's instances, a bit for each verdict that falls in each column.
    pub marks: HashMap<(usize, Stream), Box<[u8; BINS]>>,
    /// What each vantage blames on the publisher of each instance.
    never_sent: HashMap<(usize, Stream), Count>,
}

/// Where `ns` falls in `span`, from 0 to 1.
pub fn share(ns: u64, (from_ns, to_ns): Span) -> f64 {
    (ns.saturating_sub(from_ns) as f64 / (to_ns - from_ns).max(1) as f64).min(1.0)
}

impl GapSummary {
    /// What publishers did not send. Every site lacks the same numbers of an instance, so they are
    /// counted once, at the vantage that proves most.
    pub fn never_sent(&self) -> Count {
        let mut most = HashMap::<Stream, Count>::default();
        for (&(_, stream), &count) in &self.never_sent {
            let most = most.entry(stream).or_default();
            *most = count.max(*most);
        }
        let mut total = Count::default();
        most.into_values().for_each(|count| total.add(count));
        total
    }

    fn add(&mut self, piece: Piece<'_>, span: Span) {
        if self.count(piece.vantage, piece.gap, piece.reason, piece.count(), span) {
            self.worst.push(piece.into());
        }
    }

    /// Returns whether it is among the longest.
    fn count(
        &mut self,
        vantage: usize,
        gap: &GapRow,
        reason: Reason,
        missing: u64,
        span: Span,
    ) -> bool {
        let count = Count { missing, gaps: 1 };
        self.counts.entry((reason, vantage)).or_default().add(count);
        let (from_ns, to_ns) = gap.times().received();
        let [first, last] =
            [from_ns, to_ns].map(|ns| (share(ns, span) * (BINS - 1) as f64).round());
        let key = (vantage, (gap.instance(), gap.group_addr));
        if reason.verdict() == Verdict::Publisher {
            self.never_sent.entry(key).or_default().add(count);
        }
        let marks = self.marks_of(key);
        let bit = 1 << reason.verdict() as u8;
        marks[first as usize..=last as usize].iter_mut().for_each(|it| *it |= bit);
        missing >= self.worst.get(WORST_MAX - 1).map_or(0, |it| it.row.missing_count)
    }

    fn marks_of(&mut self, key: (usize, Stream)) -> &mut [u8; BINS] {
        self.marks.entry(key).or_insert_with(|| Box::new([0; BINS]))
    }

    fn with(mut self, other: Self) -> Self {
        other.counts.into_iter().for_each(|(key, it)| self.counts.entry(key).or_default().add(it));
        for (key, count) in other.never_sent {
            self.never_sent.entry(key).or_default().add(count);
        }
        for (key, marks) in other.marks {
            self.marks_of(key).iter_mut().zip(*marks).for_each(|(all, more)| *all |= more);
        }
        self.worst.extend(other.worst);
        self.worst.sort_by_key(|it| (Reverse(it.row.missing_count), it.row.after_ts, it.vantage));
        self.worst.truncate(WORST_MAX);
        self
    }
}

impl Survey {
    /// Each is a recording's index, and the index of a chunk of its gaps.
    fn chunks(&self) -> Vec<(usize, usize)> {
        let counts = self.readings.iter().map(|it| it.gaps.chunks.len()).enumerate();
        counts.flat_map(|(at, count)| (0..count).map(move |chunk| (at, chunk))).collect()
    }

    fn rule(&self, (at, chunk): (usize, usize), take: impl FnMut(Piece<'_>)) -> anyhow::Result<()> {
        let (gaps, reach) =
            (self.readings[at].load_gaps(chunk)?, &self.readings[at].gaps.chunks[chunk].reach);
        let mut comparison = Comparison::new(&self.sites, self.owners[at], &gaps);
        for (reading, &vantage) in self.readings.iter().zip(&self.owners) {
            for chunk in reading.runs.meeting(reach) {
                comparison.add_runs(vantage, &reading.runs.load(chunk)?);
            }
            let is_wanted = comparison.wants_gaps_of(vantage);
            for chunk in reading.gaps.meeting(reach).filter(|_| is_wanted) {
                comparison.add_gaps(vantage, &reading.load_gaps(chunk)?);
            }
        }
        let mut pieces = Vec::new();
        for (index, gap) in gaps.iter().enumerate() {
            if self.window.touches(gap.times().received()) {
                comparison.rule(index, gap, &mut pieces);
            }
        }
        pieces.into_iter().for_each(take);
        Ok(())
    }

    /// Its marks are placed within `span`.
    pub fn gap_summary(&self, span: Span) -> anyhow::Result<GapSummary> {
        let add = |mut summary: GapSummary, chunk| {
            self.rule(chunk, |piece| summary.add(piece, span))?;
            anyhow::Ok(summary.with(GapSummary::default()))
        };
        let summaries = self.chunks().into_par_iter().try_fold(GapSummary::default, add);
        let mut of_edges = GapSummary::default();
        for edge @ EdgeGap { vantage, row, .. } in &self.edges {
            of_edges.count(*vantage, row, row.reason, row.missing_count, span);
            of_edges.worst.push(edge.into());
        }
        Ok(summaries.try_reduce(GapSummary::default, |a, b| Ok(a.with(b)))?.with(of_edges))
    }

    /// Calls `take` with every gap in the window, in order of time.
    pub fn each_gap(
        &self,
        mut take: impl FnMut(Ruled) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let start_ns =
            |&(at, chunk): &(usize, usize)| self.readings[at].gaps.chunks[chunk].reach.earliest_ns;
        let mut chunks = self.chunks();
        chunks.sort_by_key(start_ns);
        let (mut waiting, mut nth) = (BTreeMap::new(), 0_u64);
        let mut wait = |waiting: &mut BTreeMap<_, _>, gap: Ruled| {
            nth += 1;
            waiting.insert((gap.row.after_ts.0, gap.vantage, nth), Box::new(gap));
        };
        self.edges.iter().for_each(|edge| wait(&mut waiting, edge.into()));
        let mut groups = chunks.chunks(rayon::current_num_threads()).peekable();
        while let Some(group) = groups.next() {
            let rule = |chunk: &(usize, usize)| {
                let mut ruled = Vec::<Ruled>::new();
                self.rule(*chunk, |piece| ruled.push(piece.into())).map(|()| ruled)
            };
            let ruled: Vec<_> = group.par_iter().map(rule).collect::<anyhow::Result<_>>()?;
            ruled.into_iter().flatten().for_each(|gap| wait(&mut waiting, gap));
            let next_ns = groups.peek().map_or(0, |group| start_ns(&group[0]));
            while let Some(first) = waiting.first_entry()
                && first.key().0 < next_ns
            {
                take(*first.remove())?;
            }
        }
        waiting.into_values().try_for_each(|gap| take(*gap))
    }
}
