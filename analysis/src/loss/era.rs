//! One era of one series: which of its numbers have arrived.

use std::collections::VecDeque;

use dz_wire::sequence::WINDOW;
use serde::{Deserialize, Serialize};

/// Closed gaps that are remembered apart, to tell a late arrival from a duplicate.
const CLOSED_MAX: usize = 8192;
/// Another counter's number does not fall into so short a hole by chance.
const SHORT_HOLE_MAX: u64 = 8;

/// One arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Mark {
    pub seq: u64,
    pub send_ns: u64,
    pub recv_ns: u64,
    /// Its ordinal among all of the fold's arrivals.
    pub position: u64,
}

/// A gap that is still open.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Hole {
    pub before: Mark,
    pub after: Mark,
    /// The first and last slot where its numbers would have come. Slot `n` is just before the
    /// arrival at position `n`.
    pub slots: (u64, u64),
    /// On the fold's clock.
    pub opened_ns: u64,
}

impl Hole {
    fn between(before: Mark, after: Mark, opened_ns: u64) -> Option<Self> {
        let slots = (before.position.min(after.position) + 1, before.position.max(after.position));
        (after.seq - before.seq > 1).then_some(Self { before, after, slots, opened_ns })
    }

    pub fn count(&self) -> u64 {
        self.after.seq - self.before.seq - 1
    }
}

/// What an arrival turned out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fit {
    Onward,
    /// It came this many positions after the first higher number.
    Reordered(u64),
    Late,
    Duplicate,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Era {
    pub reset_count: u8,
    /// From 1.
    pub index: u32,
    pub anchor: Mark,
    /// On the fold's clock.
    pub opened_ns: u64,
    /// Its beginning was watched, and nothing since has gone unwatched.
    pub certain: bool,
    pub low: Mark,
    pub high: Mark,
    /// In order of number, which is also the order in which they fall due.
    pub holes: VecDeque<Hole>,
    /// Where the run that has no row yet starts, and whether that number has one already.
    pub run_from: (Mark, bool),
    /// The ordinal of the latest object that has a row for this era; 0 if none has.
    pub listed_in: u64,
    closed: VecDeque<(u64, u64)>,
}

impl Era {
    pub fn new(reset_count: u8, index: u32, anchor: Mark, now_ns: u64, certain: bool) -> Self {
        Self {
            reset_count,
            index,
            anchor,
            opened_ns: now_ns,
            certain,
            low: anchor,
            high: anchor,
            holes: VecDeque::new(),
            run_from: (anchor, false),
            listed_in: 0,
            closed: VecDeque::new(),
        }
    }

    pub fn span(&self) -> u64 {
        (self.high.seq - self.low.seq).saturating_add(1)
    }

    /// `mark` may have been held back as a suspect, and so have arrived before others taken here.
    pub fn take(&mut self, mark: Mark, now_ns: u64) -> Fit {
        if mark.seq > self.high.seq {
            self.holes.extend(Hole::between(self.high, mark, now_ns));
            self.high = mark;
            return Fit::Onward;
        }
        if mark.seq < self.low.seq {
            return self.take_lower(mark, now_ns);
        }
        let at = self.holes.partition_point(|hole| hole.after.seq <= mark.seq);
        let Some(hole) = self.holes.get(at).copied().filter(|hole| hole.before.seq < mark.seq)
        else {
            return self.take_closed(mark.seq);
        };
        if super::is_due(hole.opened_ns, now_ns) {
            return Fit::Late;
        }
        // Either half may have been lost where the whole was first missed, or just before now.
        let slots = (hole.slots.0.min(mark.position), hole.slots.1.max(mark.position));
        let halves = [(mark, hole.after), (hole.before, mark)];
        self.holes.remove(at);
        for half in halves.into_iter().filter_map(|(a, b)| Hole::between(a, b, hole.opened_ns)) {
            self.holes.insert(at, Hole { slots, ..half });
        }
        Fit::Reordered(mark.position.saturating_sub(hole.after.position))
    }

    fn take_lower(&mut self, mark: Mark, now_ns: u64) -> Fit {
        if super::is_due(self.opened_ns, now_ns) {
            return Fit::Late;
        }
        if let Some(hole) = Hole::between(mark, self.low, self.opened_ns) {
            let (anchor, here) = (self.anchor.position, mark.position);
            self.holes.push_front(Hole { slots: (anchor.min(here), anchor.max(here)), ..hole });
        }
        (self.low, self.run_from) = (mark, (mark, false));
        Fit::Reordered(mark.position.saturating_sub(self.anchor.position))
    }

    fn take_closed(&mut self, seq: u64) -> Fit {
        let at = self.closed.partition_point(|(_, to)| *to < seq);
        let Some(&(from, to)) = self.closed.get(at).filter(|(from, _)| *from <= seq) else {
            return Fit::Duplicate;
        };
        self.closed.remove(at);
        let rests = [(seq + 1, to), (from, seq - 1)];
        rests.into_iter().filter(|(from, to)| from <= to).for_each(|it| self.closed.insert(at, it));
        self.bound_closed();
        Fit::Late
    }

    /// Joins the oldest. A duplicate between them then counts as late, which blames nobody, whereas
    /// a late arrival that passed for a duplicate would stay missing.
    fn bound_closed(&mut self) {
        if self.closed.len() > CLOSED_MAX {
            self.closed[1].0 = self.closed[0].0;
            self.closed.pop_front();
        }
    }

    /// Closes the oldest hole. Also gives the run that ends at it, unless that has a row.
    pub fn close_hole(&mut self) -> Option<(Hole, Option<(Mark, Mark)>)> {
        let run = self.take_run();
        let hole = self.holes.pop_front()?;
        self.run_from = (hole.after, false);
        self.closed.push_back((hole.before.seq + 1, hole.after.seq - 1));
        self.bound_closed();
        Some((hole, run))
    }

    /// The numbers up to the first open hole, unless they have a row.
    pub fn take_run(&mut self) -> Option<(Mark, Mark)> {
        let last = self.holes.front().map_or(self.high, |hole| hole.before);
        let (first, listed) = std::mem::replace(&mut self.run_from, (last, true));
        (!listed || last.seq > first.seq).then_some((first, last))
    }

    /// Whether the number after `hole` may be a stray, or another counter's.
    pub fn doubts(&self, hole: &Hole) -> bool {
        let Hole { before, after, .. } = hole;
        let lower_went_on = before.position > after.position && before.send_ns > after.send_ns;
        lower_went_on || (*after == self.high && hole.count() >= WINDOW)
    }

    /// Whether `seq` belongs in a short hole, by its send time as well as by its number.
    pub fn awaits(&self, seq: u64, send_ns: u64) -> bool {
        let at = self.holes.partition_point(|hole| hole.after.seq <= seq);
        self.holes.get(at).is_some_and(|hole @ Hole { before, after, .. }| {
            let was_sent_within = (before.send_ns..after.send_ns).contains(&send_ns);
            before.seq < seq && was_sent_within && hole.count() <= SHORT_HOLE_MAX
        })
    }

    /// The newest hole, if the highest number alone made it and `mark` carries on from before it.
    /// That number was then a stray.
    pub fn made_by_stray(&self, mark: Mark) -> Option<Hole> {
        self.holes.back().copied().filter(|&Hole { before, after, .. }| {
            let resumes = (1..=WINDOW).contains(&mark.seq.wrapping_sub(before.seq));
            // With no send time to go by, only distance tells a stray from disorder.
            let least_behind = if mark.send_ns > after.send_ns { 1 } else { WINDOW };
            after == self.high && resumes && after.seq.saturating_sub(mark.seq) >= least_behind
        })
    }

    /// True if `mark` shows that the highest number was a stray.
    pub fn forget_stray(&mut self, mark: Mark) -> bool {
        let Some(hole) = self.made_by_stray(mark) else { return false };
        self.holes.pop_back();
        self.high = hole.before;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_arrival_that_was_held_back_is_not_behind_those_that_came_after_it() {
        let mark = |seq, position| Mark { seq, send_ns: 0, recv_ns: 0, position };
        let mut era = Era::new(0, 1, mark(10, 5), 0, true);
        era.take(mark(20, 8), 0);
        assert_eq!([mark(5, 2), mark(15, 3)].map(|it| era.take(it, 0)), [Fit::Reordered(0); 2]);
        assert!(era.holes.iter().map(|it| it.slots).eq([(2, 5), (3, 8), (3, 8)]));
    }
}
