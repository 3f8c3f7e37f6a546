//! Splits a gap wherever its verdict changes.

use std::sync::Arc;

use dz_schemas::{GapRow, Reason};

use super::sites::is_same_site;

/// A gap, or a stretch of one over which the evidence is the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece<'a> {
    /// Vantages are named by their indexes.
    pub vantage: usize,
    pub gap: &'a GapRow,
    pub missing_from: u64,
    pub missing_to: u64,
    pub reason: Reason,
    /// The other vantages that hold any of it, and its own if another line there does.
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

/// A vantage's proof that it holds some numbers, or that they never reached it.
#[derive(Clone, Copy)]
pub(super) struct Witness {
    pub vantage: usize,
    pub held: bool,
    /// It speaks of another line than the gap's.
    pub is_other_line: bool,
    pub seqs: (u64, u64),
}

/// What the witnesses say of some of a gap's numbers.
pub(super) struct Testimony {
    pub is_held_here: bool,
    pub is_held_elsewhere: bool,
    /// Some site that records the instance says nothing.
    pub is_withheld: bool,
    pub has_witness: bool,
}

impl Testimony {
    pub fn reason(self, gap: &GapRow) -> Reason {
        match self {
            _ if !gap.clean => gap.reason,
            Self { is_held_here: true, .. } => Reason::ArrivedLate,
            Self { is_held_elsewhere: true, .. } => Reason::HeldElsewhere,
            Self { is_withheld: true, .. } => Reason::SiteWithholds,
            Self { has_witness: false, .. } => Reason::SingleSite,
            _ => Reason::MissedEverywhere,
        }
    }
}

pub(super) fn split<'a>(
    sites: &[Arc<str>],
    (vantage, gap): (usize, &'a GapRow),
    witnesses: &[Witness],
    other_sites: &[&Arc<str>],
) -> Vec<Piece<'a>> {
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
    let (mut edges, mut pieces) = (edges.into_iter().peekable(), Vec::<Piece<'_>>::new());
    let (mut active, mut missing_from) = (Vec::<&Witness>::new(), gap.missing_from);
    while missing_from <= gap.missing_to {
        while let Some((_, starts, witness)) = edges.next_if(|(seq, ..)| *seq <= missing_from) {
            match starts {
                true => active.push(witness),
                false => active.retain(|it| !std::ptr::eq(*it, witness)),
            }
        }
        let missing_to = edges.peek().map_or(gap.missing_to, |(seq, ..)| seq - 1);
        let is_own = |it: &Witness| it.vantage == vantage && !it.is_other_line;
        let holders = || active.iter().filter(|it| it.held && !is_own(it)).map(|it| it.vantage);
        let has_spoken =
            |site: &&Arc<str>| active.iter().any(|it| is_same_site(&sites[it.vantage], site));
        let withholding = other_sites.iter().copied().filter(|site| !has_spoken(site));
        let reason = Testimony {
            is_held_here: active.iter().any(|it| it.held && is_own(it)),
            is_held_elsewhere: holders().next().is_some(),
            is_withheld: withholding.clone().next().is_some(),
            has_witness: !active.is_empty(),
        }
        .reason(gap);
        if pieces.last().is_none_or(|latest| latest.reason != reason) {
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
        merge(&mut piece.seen_at, holders());
        merge(
            &mut piece.absent,
            active.iter().filter(|it| !it.held).map(|it| sites[it.vantage].clone()),
        );
        merge(&mut piece.withholding, withholding.cloned());
        missing_from = missing_to + 1;
    }
    pieces
}

fn merge<T: Ord>(sorted: &mut Vec<T>, more: impl Iterator<Item = T>) {
    for item in more {
        if let Err(at) = sorted.binary_search(&item) {
            sorted.insert(at, item);
        }
    }
}
