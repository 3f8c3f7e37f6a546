//! One era of one series: which of its numbers have arrived.

use std::collections::VecDeque;

use dz_wire::SECOND;
use dz_wire::sequence::{JUMP_MAX, WINDOW};
use serde::{Deserialize, Serialize};

use crate::facts::{Fact, Fit};
use crate::limits::{STAMPS_DISORDER_NS, is_due};
use crate::mark::{Hole, Mark, Waypoint};

/// Closed gaps that are remembered apart, to tell a late arrival from a duplicate.
const CLOSED_MAX: usize = 8192;
/// Another counter's number does not fall into so short a hole by chance.
const SHORT_HOLE_MAX: u64 = 8;
/// A publisher's threads may stamp and number in different orders, but not this far apart.
const DISORDER_MAX: u64 = 16;
/// How far above its first number an era's early arrival lies.
const EARLY_AFTER: u64 = 256;
/// Past this many that have not been told, every other one goes.
const WAYPOINTS_MAX: usize = 4096;

/// Where the run that has not been told yet starts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct RunStart {
    first: Mark,
    /// That arrival ended the run before, and so has been told.
    is_told: bool,
}

impl RunStart {
    fn at(first: Mark) -> Self {
        Self { first, is_told: false }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Era {
    #[serde(alias = "reset_count")]
    pub session: u64,
    /// From 1.
    pub index: u32,
    pub anchor: Mark,
    /// On the engine's clock.
    pub opened_ns: u64,
    /// Its beginning was watched, and nothing since has gone unwatched.
    pub certain: bool,
    pub low: Mark,
    pub high: Mark,
    /// An early arrival. Numbers below it that were sent after it are a restart's.
    #[serde(default)]
    early: Option<Mark>,
    /// In order of number.
    #[serde(default)]
    waypoints: VecDeque<Waypoint>,
    /// In order of number, which is also the order in which they fall due.
    pub holes: VecDeque<Hole>,
    run_from: RunStart,
    /// The ordinal of the latest object in which this era was told; 0 if there is none.
    pub listed_in: u64,
    closed: VecDeque<(u64, u64)>,
    /// Its numbers have run on from one source port to another.
    #[serde(default)]
    has_several_senders: bool,
    /// The latest arrival that filled a hole far below the highest number, and was sent after that.
    #[serde(default)]
    went_on_at: Option<Mark>,
}

impl Era {
    pub fn new(session: u64, index: u32, anchor: Mark, now_ns: u64, certain: bool) -> Self {
        Self {
            session,
            index,
            anchor,
            opened_ns: now_ns,
            certain,
            low: anchor,
            high: anchor,
            early: None,
            waypoints: VecDeque::new(),
            holes: VecDeque::new(),
            run_from: RunStart::at(anchor),
            listed_in: 0,
            closed: VecDeque::new(),
            has_several_senders: false,
            went_on_at: None,
        }
    }

    pub fn span(&self) -> u64 {
        self.high.end() - self.low.seq
    }

    /// Whether taking `mark` would change nothing but the highest number.
    #[inline(always)]
    pub fn is_continued_by(&self, mark: &Mark) -> bool {
        self.high.end() == mark.seq
            && mark.seq < u64::MAX
            && mark.send_ns >= self.high.send_ns
            && mark.recv_ns / SECOND == self.high.recv_ns / SECOND
            && (self.high.sender == mark.sender || self.has_several_senders)
            && !self.wants_early(mark)
    }

    /// Whether `mark` follows the highest number, but for a few.
    pub fn is_soon_followed_by(&self, mark: &Mark) -> bool {
        mark.seq.checked_sub(self.high.end()).is_some_and(|by| by <= SHORT_HOLE_MAX)
    }

    /// Whether `mark` was sent long before the highest number.
    pub fn is_far_ahead_of(&self, mark: &Mark) -> bool {
        mark.send_ns.map(|ns| ns.saturating_add(SECOND)) < self.high.send_ns
    }

    #[inline(always)]
    pub fn wants_early(&self, mark: &Mark) -> bool {
        self.early.is_none() && mark.seq.saturating_sub(self.anchor.seq) >= EARLY_AFTER
    }

    /// Also returns how many positions after the first higher number `mark` came. It may have been
    /// held back as a suspect, and so have arrived before others taken here.
    pub fn take(&mut self, mark: Mark, now_ns: u64) -> (Fit, u64) {
        let is_other_sender = mark.has_other_sender(&self.high);
        if mark.seq >= self.high.end() && mark.seq < u64::MAX || mark.end() > self.high.end() {
            let hole = Hole::between(self.high, mark, now_ns);
            self.has_several_senders |= is_other_sender && hole.is_none();
            if self.wants_early(&mark) {
                self.early = Some(self.high);
            }
            self.holes.extend(hole);
            self.add_waypoints(&mark);
            self.high = mark;
            return (Fit::InOrder, 0);
        }
        if mark.count == 0 {
            return (Fit::Duplicate, 0);
        }
        if mark.seq < self.low.seq {
            return self.take_lower(mark, now_ns);
        }
        let first = self.holes_below(&mark);
        let end =
            first + self.holes.range(first..).take_while(|it| it.before.end() < mark.end()).count();
        let Some(oldest) = self.holes.get(first).copied().filter(|_| first < end) else {
            return (self.take_closed(&mark), 0);
        };
        if mark.send_ns > self.high.send_ns
            && self.high.seq.saturating_sub(mark.seq) >= DISORDER_MAX
        {
            self.went_on_at = Some(mark);
        }
        if is_due(oldest.opened_ns, now_ns) {
            return (Fit::Late, 0);
        }
        // Heartbeats can part the numbers of one datagram into several holes.
        for at in (first..end).rev() {
            let hole = self.holes.remove(at).expect("in range");
            // Either half may have been lost where the whole was first missed, or just before now.
            let slots = (hole.slots.0.min(mark.position), hole.slots.1.max(mark.position));
            for (before, after) in [(mark, hole.after), (hole.before, mark)] {
                if let Some(half) = Hole::between(before, after, hole.opened_ns) {
                    self.holes.insert(at, Hole { slots, is_crossed: hole.is_crossed, ..half });
                }
            }
        }
        (Fit::Reordered, mark.position.saturating_sub(oldest.after.position))
    }

    fn add_waypoints(&mut self, next: &Mark) {
        let Some((high_ns, next_ns)) = self.high.send_ns.zip(next.send_ns) else { return };
        let has_stepped_back = next_ns.saturating_add(STAMPS_DISORDER_NS) < high_ns;
        let is_new_second = next.recv_ns / SECOND != self.high.recv_ns / SECOND;
        let has_paused = is_new_second && next_ns.saturating_sub(high_ns) >= SECOND / 4;
        let is_known = self.waypoints.back().is_some_and(|it| it.seq == self.high.seq);
        if (has_stepped_back || has_paused) && !is_known {
            self.waypoints.push_back(Waypoint { seq: self.high.seq, send_ns: high_ns });
        }
        if has_stepped_back || is_new_second {
            self.waypoints.push_back(Waypoint { seq: next.seq, send_ns: next_ns });
        }
        if self.waypoints.len() > WAYPOINTS_MAX {
            self.waypoints = self.waypoints.iter().copied().step_by(2).collect();
        }
    }

    fn take_lower(&mut self, mark: Mark, now_ns: u64) -> (Fit, u64) {
        let has_told = self.run_from.is_told || self.run_from.first != self.low;
        if has_told || is_due(self.opened_ns, now_ns) {
            return (Fit::Late, 0);
        }
        if let Some(hole) = Hole::between(mark, self.low, self.opened_ns) {
            let (anchor, here) = (self.anchor.position, mark.position);
            self.holes.push_front(Hole { slots: (anchor.min(here), anchor.max(here)), ..hole });
        }
        (self.low, self.run_from) = (mark, RunStart::at(mark));
        (Fit::Reordered, mark.position.saturating_sub(self.anchor.position))
    }

    fn closed_at(&self, mark: &Mark) -> Option<usize> {
        let at = partition_near_end(&self.closed, |(_, to)| *to < mark.seq);
        self.closed.get(at).is_some_and(|(from, _)| *from < mark.end()).then_some(at)
    }

    /// Whether the number of `mark` is in a gap that has closed.
    pub fn has_given_up_on(&self, mark: &Mark) -> bool {
        self.closed_at(mark).is_some()
    }

    fn take_closed(&mut self, mark: &Mark) -> Fit {
        let Some(at) = self.closed_at(mark) else { return Fit::Duplicate };
        let (from, to) = self.closed.remove(at).expect("in range");
        if mark.end() <= to {
            self.closed.insert(at, (mark.end(), to));
        }
        if from < mark.seq {
            self.closed.insert(at, (from, mark.seq - 1));
        }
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

    /// Call [`Self::take_run`] first.
    pub fn close_oldest_hole(&mut self) -> Option<Hole> {
        let hole = self.holes.pop_front()?;
        self.run_from = RunStart::at(hole.after);
        self.closed.push_back(hole.missing());
        self.bound_closed();
        Some(hole)
    }

    /// What is held up to the first open hole, unless it has been taken.
    pub fn take_run(&mut self) -> Option<Fact> {
        let last = self.holes.front().map_or(self.high, |hole| hole.before);
        let next = RunStart { first: last, is_told: true };
        let RunStart { first, is_told } = std::mem::replace(&mut self.run_from, next);
        let passed = self.waypoints.partition_point(|it| it.seq <= last.seq);
        let between = |it: &Waypoint| first.seq < it.seq && it.seq < last.seq;
        let waypoints = self.waypoints.drain(..passed).filter(between).collect();
        let is_new = last.end() > if is_told { first.end() } else { first.seq };
        is_new.then_some(Fact::Held { session: self.session, first, last, waypoints })
    }

    /// Another era of its session follows. If it is one arrival, that may have been a stray.
    pub fn disown_if_lone(&mut self) -> Option<Fact> {
        let is_lone = self.low == self.high && !self.run_from.is_told;
        self.run_from.is_told |= is_lone;
        let at_ns = self.low.recv_ns;
        is_lone.then_some(Fact::Unaccounted { from_ns: at_ns, to_ns: at_ns })
    }

    /// Whether the number after `hole` may be a stray, or another counter's, or the numbers in it
    /// may have come before anyone was listening.
    pub fn doubts(&self, hole: &Hole) -> bool {
        let Hole { before, after, .. } = hole;
        let precedes_watch = after.seq <= self.anchor.seq && !self.certain;
        let is_newer = |lower: &Mark, upper: &Mark| {
            lower.seq < upper.seq
                && lower.position > upper.position
                && lower.send_ns > upper.send_ns
        };
        let lower_went_on =
            is_newer(before, after) || self.went_on_at.is_some_and(|it| is_newer(&it, before));
        let jumps_again = |next: &Hole| next.before == *after && next.count() >= WINDOW;
        let ends_on_a_jump = hole.count() >= WINDOW
            && (*after == self.high || self.holes.front().is_some_and(jumps_again));
        let changes_sender =
            before.has_other_sender(after) && (!self.has_several_senders || hole.count() >= WINDOW);
        hole.is_crossed
            || hole.follows_a_straggler()
            || precedes_watch
            || lower_went_on
            || ends_on_a_jump
            || changes_sender
    }

    /// Whether `hole`, of another era of the same session, may be this era's doing.
    pub fn confuses(&self, hole: &Hole) -> bool {
        let Hole { before, after, .. } = hole;
        let resumes_here = after.seq.checked_sub(self.high.end()).is_some_and(|by| {
            by < hole.count().min(WINDOW)
                && before.end() < self.high.end()
                && hole.count() >= DISORDER_MAX
                && !is_due(self.high.recv_ns, after.recv_ns)
        });
        // Other sites find an era by its send times, and would take this one's numbers for those.
        let shares_send_times = self.has_clock()
            && self.low.send_ns <= after.send_ns
            && before.send_ns <= self.high.send_ns
            && self.low.seq < after.seq
            && before.end() < self.high.end();
        resumes_here || shares_send_times
    }

    pub fn has_clock(&self) -> bool {
        self.low.send_ns != self.high.send_ns
    }

    /// Whether `mark` belongs in a short hole, by its send time as well as by its number.
    pub fn awaits(&self, mark: &Mark) -> bool {
        self.hole_at(mark).is_some_and(|hole| hole.fits(mark) && hole.count() <= SHORT_HOLE_MAX)
    }

    fn holes_below(&self, mark: &Mark) -> usize {
        partition_near_end(&self.holes, |hole| hole.after.seq <= mark.seq)
    }

    /// The first that ends above the start of `mark`.
    fn hole_at(&self, mark: &Mark) -> Option<&Hole> {
        self.holes.get(self.holes_below(mark))
    }

    /// So far from the era's numbers that it is a broken number, not that much loss.
    pub fn is_wild(&self, mark: &Mark) -> bool {
        mark.seq.saturating_sub(self.high.seq).max(self.low.seq.saturating_sub(mark.seq)) > JUMP_MAX
    }

    /// Whether `mark` may be the start of a restart, since its send time contradicts its number.
    pub fn is_contradicted_by(&self, mark: &Mark) -> bool {
        let (low, high) = (&self.low, &self.high);
        if self.is_wild(mark) || mark.seq >= high.end() {
            return self.is_wild(mark);
        }
        let behind = high.seq.saturating_sub(mark.seq);
        let near_start = mark.seq <= high.seq / 2;
        if mark.send_ns > high.send_ns {
            let later_ns = mark.send_ns.zip(high.send_ns).map_or(0, |(own, high)| own - high);
            return near_start || behind >= DISORDER_MAX || later_ns > STAMPS_DISORDER_NS;
        }
        // A publisher with no usable clock shows a restart only by starting far back.
        if !self.has_clock() {
            return mark.send_ns == high.send_ns && near_start && behind >= WINDOW
                || self.begins_again(mark);
        }
        // What is left is a restart whose clock is behind.
        let is_sent_after = |it: &Mark| {
            mark.seq.saturating_add(DISORDER_MAX) <= it.seq && mark.send_ns > it.send_ns
        };
        let is_out_of_place = is_sent_after(low)
            || self.early.as_ref().is_some_and(is_sent_after)
            || (mark.seq == low.seq && mark.send_ns != low.send_ns)
            || (mark.seq >= low.seq.saturating_add(DISORDER_MAX) && mark.send_ns < low.send_ns)
            || mark.seq.saturating_add(WINDOW) <= low.seq;
        is_out_of_place && !self.hole_at(mark).is_some_and(|hole| hole.fits(mark))
    }

    /// With no send time: whether the first numbers have come again, too late to be copies.
    fn begins_again(&self, mark: &Mark) -> bool {
        let is_awaited = self.hole_at(mark).is_some_and(|hole| hole.before.end() <= mark.seq);
        mark.send_ns.is_none()
            && mark.seq <= self.low.seq.saturating_add(DISORDER_MAX)
            && mark.seq.saturating_add(DISORDER_MAX) <= self.high.seq
            && mark.recv_ns.saturating_sub(self.anchor.recv_ns) > SECOND
            && !is_awaited
            && !self.has_given_up_on(mark)
    }

    /// The newest hole, if the highest number alone made it and `mark` carries on from before it.
    /// That number was then a stray.
    pub fn made_by_stray(&self, mark: &Mark) -> Option<Hole> {
        self.holes.back().copied().filter(|&Hole { before, after, .. }| {
            let resumes = mark.seq.wrapping_sub(before.end()) < WINDOW;
            // With no send time to go by, only distance tells a stray from disorder.
            let least_behind = if mark.send_ns > after.send_ns { 1 } else { WINDOW };
            after == self.high && resumes && after.seq.saturating_sub(mark.seq) >= least_behind
        })
    }

    /// Returns the highest arrival, if `mark` shows that it was a stray.
    pub fn forget_stray(&mut self, mark: &Mark) -> Option<Mark> {
        let hole = self.made_by_stray(mark)?;
        self.holes.pop_back();
        self.waypoints.retain(|it| it.seq <= hole.before.seq);
        self.high = hole.before;
        Some(hole.after)
    }
}

/// As `partition_point`. Most arrivals are recent, and a search from the middle would miss the cache.
fn partition_near_end<T>(items: &VecDeque<T>, is_before: impl Fn(&T) -> bool) -> usize {
    let near = items.iter().rev().take(8).position(&is_before);
    near.map_or_else(|| items.partition_point(is_before), |back| items.len() - back)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_arrival_that_was_held_back_is_not_behind_those_that_came_after_it() {
        let mark = |seq, position| Mark {
            seq,
            count: 1,
            sender: None,
            send_ns: None,
            recv_ns: 0,
            position,
        };
        let mut era = Era::new(0, 1, mark(10, 5), 0, true);
        era.take(mark(20, 8), 0);
        assert_eq!([mark(5, 2), mark(15, 3)].map(|it| era.take(it, 0)), [(Fit::Reordered, 0); 2]);
        assert!(era.holes.iter().map(|it| it.slots).eq([(2, 5), (3, 8), (3, 8)]));
    }
}
