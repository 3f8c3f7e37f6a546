//! Which message on the wire stands for which that was expected.
//!
//! Where several share a key, and for depth, the two sequences are aligned as a diff aligns lines.
//! Pairing by number would turn one dropped message into a difference in each that follows.

use std::array::from_fn;
use std::ops::Range;

use foldhash::HashMap;
use imara_diff::{Algorithm, Diff, Hunk, InternedInput, Interner};

use super::body::{Body, Details, Item, Stream};

/// How far on an altered message looks for its original.
const SEARCH_MAX: usize = 64;

#[derive(Default)]
pub(super) struct Pairing {
    /// Indexes of the expected message and the sent one.
    pub pairs: Vec<(u32, u32)>,
    pub repeats_a_key: bool,
}

/// Expected, then sent.
pub(super) type Sides<'a> = [&'a [Item]; 2];

impl Pairing {
    pub fn of(stream: Stream, sides: Sides<'_>) -> Self {
        let mut pairing = Self::default();
        let [mut ours, mut theirs] = sides.map(|side| Vec::from_iter(0..side.len() as u32));
        if stream == Stream::Depth {
            pairing.align(sides, [&ours, &theirs]);
            return pairing;
        }
        let has_ids =
            stream == Stream::Trades && sides.iter().copied().flatten().all(|it| it.number != 0);
        let key = |side: usize, at: &u32| {
            let item = &sides[side][*at as usize];
            (item.body.timestamp, if has_ids { item.number } else { 0 })
        };
        ours.sort_by_key(|at| key(0, at));
        theirs.sort_by_key(|at| key(1, at));
        let mut rest = [&ours[..], &theirs[..]];
        while let Some(least) = (0..2).filter_map(|side| Some(key(side, rest[side].first()?))).min()
        {
            let copies = [0, 1].map(|side| {
                let len = rest[side].iter().take_while(|at| key(side, at) == least).count();
                rest[side].split_off(..len).unwrap_or_default()
            });
            pairing.repeats_a_key |= copies.iter().any(|it| it.len() > 1);
            pairing.align(sides, copies);
        }
        pairing
    }

    fn align(&mut self, sides: Sides<'_>, [ours, theirs]: [&[u32]; 2]) {
        let items = |side: usize, of| <[u32]>::iter(of).map(move |at| &sides[side][*at as usize]);
        if ours.len().min(theirs.len()) == 0
            || ours.len() + theirs.len() == 2
                && items(0, ours).all(|it| it.body.stream() != Stream::Depth)
            || ours.len() == theirs.len()
                && items(0, ours).zip(items(1, theirs)).all(|(a, b)| a.is_borne_out_by(b))
        {
            return self.in_order(ours, theirs);
        }
        // A detail tells messages apart only if all of them state it.
        let is_stated: [bool; 5] =
            from_fn(|at| items(0, ours).chain(items(1, theirs)).all(|it| it.details[at] != 0));
        let told_apart_by = |it: &Item| -> (Body, Details) {
            (it.body, from_fn(|at| if is_stated[at] { it.details[at] } else { 0 }))
        };
        let bodies = |side, of| items(side, of).map(told_apart_by);
        let interner = Interner::new(ours.len());
        let mut input = InternedInput { before: Vec::new(), after: Vec::new(), interner };
        input.update_before(bodies(0, ours));
        input.update_after(bodies(1, theirs));
        let (diff, mut done) = (Diff::compute(Algorithm::Myers, &input), (0, 0));
        let ranges = |it: Hunk| [it.before, it.after].map(|it| it.start as usize..it.end as usize);
        let mut hunks = diff.hunks().map(ranges).peekable();
        while let Some([mut before, mut after]) = hunks.next() {
            // When one of several equal messages is altered, a diff may see one go and another come.
            let is_alteration = |[later_before, later_after]: &[Range<usize>; 2]| {
                let (a, b) = (before.start..later_before.end, after.start..later_after.end);
                let alone = before.len() + after.len() + later_before.len() + later_after.len();
                let pairs = || bodies(0, &ours[a.clone()]).zip(bodies(1, &theirs[b.clone()]));
                a.len() == b.len()
                    && before.len() != after.len()
                    && pairs().all(|(a, b)| a.0.timestamp == b.0.timestamp)
                    && 2 * pairs().filter(|(a, b)| a != b).count() <= alone
            };
            if let Some([later_before, later_after]) = hunks.next_if(is_alteration) {
                (before.end, after.end) = (later_before.end, later_after.end);
            }
            self.in_order(&ours[done.0..before.start], &theirs[done.1..after.start]);
            done = (before.end, after.end);
            self.by_likeness(sides, [&ours[before], &theirs[after]]);
        }
        self.in_order(&ours[done.0..], &theirs[done.1..]);
    }

    fn in_order(&mut self, ours: &[u32], theirs: &[u32]) {
        self.pairs.extend(ours.iter().copied().zip(theirs.iter().copied()));
    }

    /// An altered message has its original's timestamp, or differs in nothing else.
    fn by_likeness(&mut self, sides: Sides<'_>, [ours, theirs]: [&[u32]; 2]) {
        let item = |side: usize, at: &u32| &sides[side][*at as usize];
        let times = |side, of| <[u32]>::iter(of).map(move |at| item(side, at).body.timestamp);
        if theirs.is_empty() || times(0, ours).eq(times(1, theirs)) {
            return self.in_order(ours, theirs);
        }
        let first_at: HashMap<_, _> =
            times(0, ours).enumerate().map(|(nth, it)| (it, nth)).rev().collect();
        let mut next = 0;
        for at in theirs {
            let sent = item(1, at);
            let from = first_at.get(&sent.body.timestamp).map_or(next, |first| next.max(*first));
            let cost = |(nth, candidate)| {
                let expected = item(0, candidate);
                let (moved, distance) =
                    (expected.body.timestamp != sent.body.timestamp, expected.distance(sent));
                (!moved || distance == 0).then_some((moved, distance, nth))
            };
            if let Some((.., nth)) =
                (from..).zip(&ours[from..]).take(SEARCH_MAX).filter_map(cost).min()
            {
                self.pairs.push((ours[nth], *at));
                next = nth + 1;
            }
        }
    }
}
