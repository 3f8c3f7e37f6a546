//! Holds each vantage's gaps against what the others received.
//!
//! The view `sequence_gap_cross_site` states the same rule in SQL, and a test holds the two equal.

use std::hash::BuildHasher;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::Arc;

use dz_schemas::{GapRow, Reason, RunRow, Time};
use dz_wire::{ChannelInstance, SECOND};
use foldhash::HashMap;
use foldhash::quality::FixedState;

use crate::overruns::Rivals;

/// How far apart two sites' clocks may be.
pub const CLOCK_SLACK_NS: u64 = 60 * SECOND;
const DAY_NS: u64 = 86_400 * SECOND;
const REACH_BUCKETS: usize = 32;

/// A gap, or a stretch of one over which the evidence is the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece<'a> {
    /// Vantages are named by their indexes.
    pub vantage: usize,
    pub gap: &'a GapRow,
    pub missing_from: u64,
    pub missing_to: u64,
    pub reason: Reason,
    /// The other vantages that hold any of it.
    pub seen_at: Vec<usize>,
    /// The other sites that prove that they missed any of it.
    pub absent: Vec<Arc<str>>,
    /// The other sites that record the instance and neither hold it nor prove that they missed it.
    pub withholding: Vec<Arc<str>>,
}

impl Piece<'_> {
    pub fn count(&self) -> u64 {
        self.missing_to - self.missing_from + 1
    }
}

/// When some numbers were sent and received: the least and greatest time of each.
#[derive(Clone, Copy, Debug)]
pub struct Times {
    sent: (u64, u64),
    received: (u64, u64),
}

fn ordered(a: Time, b: Time) -> (u64, u64) {
    // As the tables hold them.
    (a.min(b).0.min(i64::MAX as u64), a.max(b).0.min(i64::MAX as u64))
}

fn hull(a: (u64, u64), b: (u64, u64)) -> (u64, u64) {
    (a.0.min(b.0), a.1.max(b.1))
}

fn overlap(a: (u64, u64), b: (u64, u64), slack: u64) -> bool {
    a.0 <= b.1.saturating_add(slack) && b.0 <= a.1.saturating_add(slack)
}

impl Times {
    /// The least and greatest receive time.
    pub fn received(self) -> (u64, u64) {
        self.received
    }

    /// The least that covers both.
    fn with(self, other: Self) -> Self {
        Self { sent: hull(self.sent, other.sent), received: hull(self.received, other.received) }
    }

    /// Send times are on one clock at every site, and two eras never share any.
    fn meets(self, other: Self) -> bool {
        overlap(self.sent, other.sent, 0) && overlap(self.received, other.received, CLOCK_SLACK_NS)
    }
}

/// A stream, and a Reset Count.
type Series = (ChannelInstance, Ipv4Addr, u8);

/// A row that speaks of a range of one series' numbers.
pub trait Numbered {
    fn series(&self) -> Series;
    /// The first and the last.
    fn seqs(&self) -> (u64, u64);
    fn times(&self) -> Times;
}

impl Numbered for GapRow {
    fn series(&self) -> Series {
        (self.instance(), self.group_addr, self.reset_count)
    }

    fn seqs(&self) -> (u64, u64) {
        (self.missing_from, self.missing_to)
    }

    fn times(&self) -> Times {
        let sent = ordered(self.before_send_ts, self.after_send_ts);
        Times { sent, received: ordered(self.before_ts, self.after_ts) }
    }
}

impl Numbered for RunRow {
    fn series(&self) -> Series {
        (self.instance(), self.group_addr, self.reset_count)
    }

    fn seqs(&self) -> (u64, u64) {
        (self.first_seq, self.last_seq)
    }

    fn times(&self) -> Times {
        let sent = ordered(self.first_send_ts, self.last_send_ts);
        Times { sent, received: ordered(self.first_ts, self.last_ts) }
    }
}

/// What many rows speak of, in a fixed room. Rows whose reaches do not meet have no bearing on
/// each other, so they need not be in memory together.
#[derive(Clone, Debug)]
pub struct Reach {
    /// The least receive time.
    pub earliest_ns: u64,
    /// The numbers and times of the series that hash to each.
    buckets: [Option<((u64, u64), Times)>; REACH_BUCKETS],
}

impl Reach {
    pub fn of(rows: &[impl Numbered]) -> Self {
        let mut reach = Self { earliest_ns: u64::MAX, buckets: [None; REACH_BUCKETS] };
        for row in rows {
            let (hash, times) = (FixedState::default().hash_one(row.series()), row.times());
            let bucket = &mut reach.buckets[hash as usize % REACH_BUCKETS];
            let (seqs, all) = bucket.unwrap_or((row.seqs(), times));
            *bucket = Some((hull(seqs, row.seqs()), all.with(times)));
            reach.earliest_ns = reach.earliest_ns.min(times.received.0);
        }
        reach
    }

    pub fn meets(&self, other: &Self) -> bool {
        let mut pairs = self.buckets.iter().zip(&other.buckets).filter_map(|(a, b)| a.zip(*b));
        pairs.any(|(a, b)| overlap(a.0, b.0, 0) && a.1.meets(b.1))
    }
}

/// A vantage's proof that it holds some numbers, or that they never reached it.
#[derive(Clone, Copy)]
struct Witness {
    vantage: usize,
    held: bool,
    seqs: (u64, u64),
}

/// `fra` and `FRA` are one place, which cannot bear itself out.
fn is_same_site(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b)
}

/// Where each vantage is, and on which days it recorded what.
#[derive(Clone, Debug, Default)]
pub struct Sites {
    names: Vec<Arc<str>>,
    days: HashMap<(ChannelInstance, Ipv4Addr), Vec<(usize, u64)>>,
    /// Set it once every gap is known.
    pub rivals: Rivals,
}

impl Sites {
    /// Takes each vantage's site.
    pub fn new(names: Vec<Arc<str>>) -> Self {
        Self { names, ..Self::default() }
    }

    /// `vantage` has some of this instance of a group, in an object that starts at `start_ns`.
    pub fn record(&mut self, vantage: usize, instance: (ChannelInstance, Ipv4Addr), start_ns: u64) {
        let (known, day) = (self.days.entry(instance).or_default(), (vantage, start_ns / DAY_NS));
        if !known.contains(&day) {
            known.push(day);
        }
    }

    pub fn absorb(&mut self, other: Self) {
        for (instance, days) in other.days {
            days.into_iter()
                .for_each(|(vantage, day)| self.record(vantage, instance, day * DAY_NS));
        }
    }

    /// The other sites that record the instance of `vantage`'s gap.
    fn others(&self, vantage: usize, gap: &GapRow) -> Vec<&Arc<str>> {
        let known = self.days.get(&(gap.instance(), gap.group_addr)).into_iter().flatten();
        let recent = known.filter(|(_, day)| day.abs_diff(gap.before_ts.0 / DAY_NS) <= 1);
        let mut sites = Vec::new();
        let names = recent.map(|(other, _)| &self.names[*other]);
        merge(&mut sites, names.filter(|other| !is_same_site(other, &self.names[vantage])));
        sites
    }
}

/// Some of one vantage's gaps, and whatever bears on them. It keeps nothing else that it is given.
pub struct Comparison<'a> {
    sites: &'a Sites,
    vantage: usize,
    gaps: HashMap<Series, Intervals>,
    /// For each gap.
    witnesses: Vec<Vec<Witness>>,
}

impl<'a> Comparison<'a> {
    pub fn new(sites: &'a Sites, vantage: usize, gaps: &[GapRow]) -> Self {
        let mut by_series = HashMap::<_, Vec<_>>::default();
        for (index, gap) in gaps.iter().enumerate() {
            let interval = Interval { seqs: gap.seqs(), times: gap.times(), index };
            by_series.entry(gap.series()).or_default().push(interval);
        }
        let witnesses = vec![Vec::new(); gaps.len()];
        let gaps = by_series.into_iter().map(|(key, all)| (key, Intervals::new(all))).collect();
        Self { sites, vantage, gaps, witnesses }
    }

    pub fn add_runs(&mut self, vantage: usize, runs: &[RunRow]) {
        runs.iter().for_each(|run| self.add(vantage, true, run));
    }

    /// A second recorder at one site is no proof that a number was never sent.
    pub fn wants_gaps_of(&self, vantage: usize) -> bool {
        !is_same_site(&self.sites.names[vantage], &self.sites.names[self.vantage])
    }

    pub fn add_gaps(&mut self, vantage: usize, gaps: &[GapRow]) {
        let wanted = self.wants_gaps_of(vantage);
        gaps.iter().filter(|gap| gap.clean && wanted).for_each(|gap| self.add(vantage, false, gap));
    }

    fn add(&mut self, vantage: usize, held: bool, row: &impl Numbered) {
        let Some(gaps) = self.gaps.get(&row.series()) else { return };
        let (witness, times) = (Witness { vantage, held, seqs: row.seqs() }, row.times());
        gaps.search(0..gaps.intervals.len(), witness.seqs, &mut |gap| {
            if gap.times.meets(times) {
                self.witnesses[gap.index].push(witness);
            }
        });
    }

    /// Appends the pieces of `gap`, which was the `index`th of those given.
    pub fn rule<'b>(&self, index: usize, gap: &'b GapRow, pieces: &mut Vec<Piece<'b>>) {
        let (names, others) = (&self.sites.names, self.sites.others(self.vantage, gap));
        let first = pieces.len();
        split(names, (self.vantage, gap), &self.witnesses[index], &others, pieces);
        if gap.reason == Reason::InterfaceOverruns && self.sites.rivals.contest(self.vantage, gap) {
            pieces[first..].iter_mut().for_each(|piece| piece.reason = Reason::InterfaceDrops);
        }
    }
}

fn split<'a>(
    sites: &[Arc<str>],
    (vantage, gap): (usize, &'a GapRow),
    witnesses: &[Witness],
    other_sites: &[&Arc<str>],
    pieces: &mut Vec<Piece<'a>>,
) {
    // (number, whether the witness starts there or ended just before, witness)
    let mut edges: Vec<_> = (witnesses.iter())
        .flat_map(|it| {
            [
                (it.seqs.0.max(gap.missing_from), true, it),
                (it.seqs.1.min(gap.missing_to) + 1, false, it),
            ]
        })
        .collect();
    edges.sort_by_key(|(seq, ..)| *seq);
    let (mut edges, first) = (edges.into_iter().peekable(), pieces.len());
    let (mut active, mut missing_from) = (Vec::<&Witness>::new(), gap.missing_from);
    while missing_from <= gap.missing_to {
        while let Some((_, starts, witness)) = edges.next_if(|(seq, ..)| *seq <= missing_from) {
            match starts {
                true => active.push(witness),
                false => active.retain(|it| !std::ptr::eq(*it, witness)),
            }
        }
        let missing_to = edges.peek().map_or(gap.missing_to, |(seq, ..)| seq - 1);
        let holders = || active.iter().filter(|it| it.held).map(|it| it.vantage);
        let has_spoken =
            |site: &&Arc<str>| active.iter().any(|it| is_same_site(&sites[it.vantage], site));
        let withholding = other_sites.iter().copied().filter(|site| !has_spoken(site));
        let reason = match holders().any(|holder| holder != vantage) {
            _ if !gap.clean => gap.reason,
            _ if holders().any(|holder| holder == vantage) => Reason::ArrivedLate,
            true => Reason::HeldElsewhere,
            false if withholding.clone().next().is_some() => Reason::SiteWithholds,
            false if active.is_empty() => Reason::SingleSite,
            false => Reason::MissedEverywhere,
        };
        if pieces[first..].last().is_none_or(|latest| latest.reason != reason) {
            let (seen_at, absent, withholding) = Default::default();
            pieces.push(Piece {
                vantage,
                gap,
                missing_from,
                missing_to,
                reason,
                seen_at,
                absent,
                withholding,
            });
        }
        let piece = pieces.last_mut().expect("just pushed");
        piece.missing_to = missing_to;
        merge(&mut piece.seen_at, holders().filter(|holder| *holder != vantage));
        merge(
            &mut piece.absent,
            active.iter().filter(|it| !it.held).map(|it| sites[it.vantage].clone()),
        );
        merge(&mut piece.withholding, withholding.cloned());
        missing_from = missing_to + 1;
    }
}

fn merge<T: Ord>(sorted: &mut Vec<T>, more: impl Iterator<Item = T>) {
    for item in more {
        if let Err(at) = sorted.binary_search(&item) {
            sorted.insert(at, item);
        }
    }
}

struct Interval {
    seqs: (u64, u64),
    times: Times,
    index: usize,
}

/// Gaps by number: sorted by start, and read as a balanced tree whose nodes know the greatest
/// end below them.
struct Intervals {
    intervals: Vec<Interval>,
    greatest_end: Vec<u64>,
}

impl Intervals {
    fn new(mut intervals: Vec<Interval>) -> Self {
        fn fill(ends: &mut [u64]) -> u64 {
            let (left, rest) = ends.split_at_mut(ends.len() / 2);
            let Some((own, right)) = rest.split_first_mut() else { return 0 };
            *own = fill(left).max(fill(right)).max(*own);
            *own
        }
        intervals.sort_by_key(|it| it.seqs.0);
        let mut greatest_end: Vec<_> = intervals.iter().map(|it| it.seqs.1).collect();
        fill(&mut greatest_end);
        Self { intervals, greatest_end }
    }

    fn search(&self, within: Range<usize>, seqs: (u64, u64), found: &mut impl FnMut(&Interval)) {
        let middle = within.start + within.len() / 2;
        if within.is_empty() || self.greatest_end[middle] < seqs.0 {
            return;
        }
        self.search(within.start..middle, seqs, found);
        let interval = &self.intervals[middle];
        if interval.seqs.0 <= seqs.1 {
            if interval.seqs.1 >= seqs.0 {
                found(interval);
            }
            self.search(middle + 1..within.end, seqs, found);
        }
    }
}
