//! Holds the gaps against the other vantages, a chunk at a time.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use dz_analysis::cross_site::{Comparison, Numbered, Piece, Reach};
use dz_analysis::edges::EdgeGap;
use dz_analysis::incident::Stream;
use dz_schemas::{GapRow, Reason, Verdict};
use dz_storage::Window;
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

/// Gaps that are counted alike.
struct Stretch {
    /// A vantage, and a stream.
    key: (usize, Stream),
    reason: Reason,
    /// The first and the last of the timeline's.
    columns: [usize; 2],
    count: Count,
}

impl Stretch {
    fn of(vantage: usize, gap: &GapRow, reason: Reason, missing: u64, span: Span) -> Self {
        let (from_ns, to_ns) = gap.times().received();
        let columns =
            [from_ns, to_ns].map(|ns| (share(ns, span) * (BINS - 1) as f64 + 0.5) as usize);
        let key = (vantage, (gap.instance(), gap.group_addr));
        Self { key, reason, columns, count: Count { missing, gaps: 1 } }
    }

    fn is_like(&self, other: &Self) -> bool {
        (self.key, self.reason, self.columns) == (other.key, other.reason, other.columns)
    }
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

    /// Takes the gaps of one vantage that `window` touches.
    fn add(
        &mut self,
        vantage: usize,
        gaps: &[GapRow],
        comparison: &mut Comparison<'_>,
        window: Window,
        span: Span,
    ) {
        // Gaps that follow one another mostly have one stream and one reason, and are counted together.
        let mut stretch = None::<Stretch>;
        let mut take =
            |summary: &mut Self, new: Stretch| match stretch.as_mut().filter(|it| it.is_like(&new))
            {
                Some(it) => it.count.add(new.count),
                None => stretch.replace(new).into_iter().for_each(|it| summary.count(&it)),
            };
        for (index, gap) in
            gaps.iter().enumerate().filter(|(_, it)| window.touches(it.times().received()))
        {
            let least = self
                .worst
                .get(WORST_MAX - 1)
                .map(|it| (it.row.missing_count, Reverse(it.row.after_ts)));
            let may_be_worst = least <= Some((gap.missing_count, Reverse(gap.after_ts)));
            if let Some(reason) = comparison.one_reason(index).filter(|_| !may_be_worst) {
                take(self, Stretch::of(vantage, gap, reason, gap.missing_count, span));
                continue;
            }
            for piece in comparison.pieces(index) {
                take(self, Stretch::of(vantage, gap, piece.reason, piece.count(), span));
                self.worst.extend(may_be_worst.then(|| piece.into()));
            }
        }
        stretch.into_iter().for_each(|it| self.count(&it));
    }

    fn count(&mut self, &Stretch { key, reason, columns: [first, last], count }: &Stretch) {
        self.counts.entry((reason, key.0)).or_default().add(count);
        if reason.verdict() == Verdict::Publisher {
            self.never_sent.entry(key).or_default().add(count);
        }
        let bit = 1 << reason.verdict() as u8;
        self.marks_of(key)[first..=last].iter_mut().for_each(|it| *it |= bit);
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
    pub(super) fn chunks(&self) -> Vec<(usize, usize)> {
        let counts = self.readings.iter().map(|it| it.gaps.chunks.len()).enumerate();
        counts.flat_map(|(at, count)| (0..count).map(move |chunk| (at, chunk))).collect()
    }

    /// What the rows that bear on a chunk's gaps must meet.
    pub(super) fn reach(&self, (at, chunk): (usize, usize)) -> Cow<'_, Reach> {
        let own = &self.readings[at].gaps.chunks[chunk].reach;
        if self.sites.lines.is_empty() {
            Cow::Borrowed(own)
        } else {
            Cow::Owned(own.of_any_series())
        }
    }

    /// Finds what bears on `gaps`, which are a chunk's.
    fn compare<'a>(
        &'a self,
        (at, chunk): (usize, usize),
        gaps: &'a [GapRow],
    ) -> anyhow::Result<Comparison<'a>> {
        let reach = &*self.reach((at, chunk));
        let mut comparison = Comparison::new(&self.sites, self.owners[at], gaps);
        for (reading, &vantage) in self.readings.iter().zip(&self.owners) {
            for chunk in reading.runs.meeting(reach) {
                let runs = reading.runs.load(chunk)?;
                runs.groups().for_each(|(series, runs)| comparison.add_held(vantage, series, runs));
            }
            let is_wanted = reading.has_clean_gap && comparison.wants_gaps_of(vantage);
            for chunk in reading.gaps.meeting(reach).filter(|_| is_wanted) {
                if reading.stands(chunk) {
                    for (like, gaps) in
                        reading.gaps.load(chunk)?.stretches().filter(|it| it.0.clean)
                    {
                        comparison.add_missed(vantage, like.series(), gaps);
                    }
                } else {
                    for gap in reading.load_gaps(chunk)?.iter().filter(|it| it.clean) {
                        comparison.add_missed(vantage, gap.series(), std::iter::once(gap.extent()));
                    }
                }
            }
        }
        Ok(comparison)
    }

    /// Its marks are placed within `span`.
    pub fn gap_summary(&self, span: Span) -> anyhow::Result<GapSummary> {
        let add = |mut summary: GapSummary, chunk: (usize, usize)| {
            let gaps = self.readings[chunk.0].load_gaps(chunk.1)?;
            summary.add(
                self.owners[chunk.0],
                &gaps,
                &mut self.compare(chunk, &gaps)?,
                self.window,
                span,
            );
            anyhow::Ok(summary.with(GapSummary::default()))
        };
        let summaries = self.chunks().into_par_iter().try_fold(GapSummary::default, add);
        let mut of_edges = GapSummary::default();
        for edge @ EdgeGap { vantage, row, .. } in &self.edges {
            of_edges.count(&Stretch::of(*vantage, row, row.reason, row.missing_count, span));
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
                let gaps = self.readings[chunk.0].load_gaps(chunk.1)?;
                let comparison = self.compare(*chunk, &gaps)?;
                let within =
                    (0..gaps.len()).filter(|at| self.window.touches(gaps[*at].times().received()));
                Ok(Vec::from_iter(within.flat_map(|at| comparison.pieces(at)).map(Ruled::from)))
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
