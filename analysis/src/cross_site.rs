//! Holds each vantage's gaps against what the others received.
//!
//! The view `sequence_gap_cross_site` states the same rule in SQL, and a test holds the two equal.

use std::net::Ipv4Addr;
use std::sync::Arc;

use dz_schemas::{GapRow, Reason, Time};
use dz_wire::{ChannelInstance, SECOND};
use foldhash::HashMap;

use crate::loss::Findings;

/// How far apart two sites' clocks may be.
pub const CLOCK_SLACK_NS: u64 = 60 * SECOND;
const DAY_NS: u64 = 86_400 * SECOND;

/// All that one recorder found, over any number of feeds.
#[derive(Clone, Debug, Default)]
pub struct Vantage {
    pub site: Arc<str>,
    pub recorder: Arc<str>,
    pub findings: Findings,
}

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
    pub absent: Vec<&'a str>,
    /// The other sites that record the instance and neither hold it nor prove that they missed it.
    pub withholding: Vec<&'a str>,
}

impl Piece<'_> {
    pub fn count(&self) -> u64 {
        self.missing_to - self.missing_from + 1
    }
}

/// A vantage's proof that it holds some numbers, or that they never reached it.
#[derive(Clone, Copy)]
struct Witness {
    vantage: usize,
    held: bool,
    seqs: (u64, u64),
    sent: (u64, u64),
    received: (u64, u64),
}

fn ordered(a: Time, b: Time) -> (u64, u64) {
    // As the tables hold them.
    (a.min(b).0.min(i64::MAX as u64), a.max(b).0.min(i64::MAX as u64))
}

impl Witness {
    fn of_gap(vantage: usize, gap: &GapRow) -> Self {
        Self {
            vantage,
            held: false,
            seqs: (gap.missing_from, gap.missing_to),
            sent: ordered(gap.before_send_ts, gap.after_send_ts),
            received: ordered(gap.before_ts, gap.after_ts),
        }
    }

    /// Send times are on one clock at every site, and two eras never share any.
    fn is_about(&self, gap: &Self) -> bool {
        let overlap =
            |a: (u64, u64), b: (u64, u64), slack| a.0 <= b.1 + slack && b.0 <= a.1 + slack;
        overlap(self.sent, gap.sent, 0) && overlap(self.received, gap.received, CLOCK_SLACK_NS)
    }
}

type SeriesKey = (ChannelInstance, Ipv4Addr, u8);

/// Every vantage's gaps, in order, split wherever the verdict changes.
pub fn compare(vantages: &[Vantage]) -> Vec<Piece<'_>> {
    let mut witnesses = HashMap::<SeriesKey, Vec<Witness>>::default();
    let mut days = HashMap::<_, Vec<(&str, u64)>>::default();
    for (vantage, Vantage { site, findings, .. }) in vantages.iter().enumerate() {
        for run in &findings.runs {
            witnesses.entry((run.instance(), run.group_addr, run.reset_count)).or_default().push(
                Witness {
                    vantage,
                    held: true,
                    seqs: (run.first_seq, run.last_seq),
                    sent: ordered(run.first_send_ts, run.last_send_ts),
                    received: ordered(run.first_ts, run.last_ts),
                },
            );
        }
        for gap in findings.gaps.iter().filter(|gap| gap.clean && vantages.len() > 1) {
            let key = (gap.instance(), gap.group_addr, gap.reset_count);
            witnesses.entry(key).or_default().push(Witness::of_gap(vantage, gap));
        }
        for row in &findings.coverage {
            let known = days.entry((row.instance(), row.group_addr)).or_default();
            let day = (&**site, row.start_ts.0 / DAY_NS);
            if !known.contains(&day) {
                known.push(day);
            }
        }
    }
    let witnesses: HashMap<_, _> =
        witnesses.into_iter().map(|(key, all)| (key, Intervals::new(all))).collect();

    let (mut pieces, mut near, mut sites) = (Vec::new(), Vec::new(), Vec::new());
    for (vantage, Vantage { site, findings, .. }) in vantages.iter().enumerate() {
        for gap in &findings.gaps {
            let ours = Witness::of_gap(vantage, gap);
            near.clear();
            if let Some(all) = witnesses.get(&(gap.instance(), gap.group_addr, gap.reset_count)) {
                all.overlapping(ours.seqs, &mut near);
            }
            near.retain(|it| it.is_about(&ours) && (it.held || vantages[it.vantage].site != *site));
            let known = days.get(&(gap.instance(), gap.group_addr)).into_iter().flatten();
            let recent = known.filter(|(_, day)| day.abs_diff(gap.before_ts.0 / DAY_NS) <= 1);
            sites.clear();
            sites.extend(recent.map(|(site, _)| *site).filter(|other| *other != &**site));
            sites.sort_unstable();
            sites.dedup();
            split(vantages, (vantage, gap), &near, &sites, &mut pieces);
        }
    }
    pieces
}

fn split<'a>(
    vantages: &'a [Vantage],
    (vantage, gap): (usize, &'a GapRow),
    witnesses: &[Witness],
    other_sites: &[&'a str],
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
        let has_spoken = |site: &&str| active.iter().any(|it| &*vantages[it.vantage].site == *site);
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
            active.iter().filter(|it| !it.held).map(|it| &*vantages[it.vantage].site),
        );
        merge(&mut piece.withholding, withholding);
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

/// Witnesses by number: sorted by start, and read as a balanced tree whose nodes know the
/// greatest end below them.
struct Intervals {
    witnesses: Vec<Witness>,
    greatest_end: Vec<u64>,
}

impl Intervals {
    fn new(mut witnesses: Vec<Witness>) -> Self {
        fn fill(ends: &mut [u64]) -> u64 {
            let (left, rest) = ends.split_at_mut(ends.len() / 2);
            let Some((own, right)) = rest.split_first_mut() else { return 0 };
            *own = fill(left).max(fill(right)).max(*own);
            *own
        }
        witnesses.sort_by_key(|it| it.seqs.0);
        let mut greatest_end: Vec<_> = witnesses.iter().map(|it| it.seqs.1).collect();
        fill(&mut greatest_end);
        Self { witnesses, greatest_end }
    }

    fn overlapping(&self, seqs: (u64, u64), out: &mut Vec<Witness>) {
        self.search(0..self.witnesses.len(), seqs, out);
    }

    fn search(&self, within: std::ops::Range<usize>, seqs: (u64, u64), out: &mut Vec<Witness>) {
        let middle = within.start + within.len() / 2;
        if within.is_empty() || self.greatest_end[middle] < seqs.0 {
            return;
        }
        self.search(within.start..middle, seqs, out);
        let witness = self.witnesses[middle];
        if witness.seqs.0 <= seqs.1 {
            out.extend((witness.seqs.1 >= seqs.0).then_some(witness));
            self.search(middle + 1..within.end, seqs, out);
        }
    }
}
