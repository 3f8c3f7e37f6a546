//! One counter of a publisher's, and which of its eras each arrival belongs to.
//!
//! Within an era, send times rise with the numbers. So a straggler was sent before the next era
//! began, and an old number with a new send time is the sign of a restart.

use dz_wire::sequence::{JUMP_MAX, WINDOW};
use serde::{Deserialize, Serialize};

use super::era::{Era, Fit, Mark};
use super::is_due;

/// This many arrivals that fit no era prove a restart, whatever follows.
const RESTART_PROOF: usize = 32;

/// What the fold knows at an arrival.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub now_ns: u64,
    /// The ordinal of the object being read, from 1.
    pub object: u64,
    /// The latest slot that went unwatched.
    pub unwatched_slot: u64,
    /// That was long enough ago for a newcomer's first arrival to be its beginning.
    pub watched_long: bool,
}

/// What came of an arrival, beyond moving the series on.
#[derive(Clone, Copy, Debug)]
pub(super) enum Event {
    /// An era's first arrival in this object.
    Era {
        reset_count: u8,
        mark: Mark,
        certain: bool,
        continuation: bool,
    },
    Reordered(u64),
    Late {
        reset_count: u8,
        mark: Mark,
    },
    Duplicate,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Series {
    /// Oldest first.
    pub eras: Vec<Era>,
    /// Numbers spanned by the eras that were dropped.
    pub earlier_span: u64,
    opened: u32,
    /// Arrivals under the newest era's Reset Count that may be a restart, and since when.
    suspects: (Vec<Mark>, u64),
}

impl Series {
    /// True if `mark` simply follows the highest number.
    #[inline(always)]
    pub fn try_onward(&mut self, reset_count: u8, mark: Mark, object: u64) -> bool {
        let Some(era) = self.eras.last_mut() else { return false };
        let onward = era.high.seq.checked_add(1) == Some(mark.seq)
            && era.reset_count == reset_count
            && era.listed_in == object
            && mark.send_ns >= era.low.send_ns
            && self.suspects.0.is_empty();
        if onward {
            era.high = mark;
        }
        onward
    }

    pub fn take(&mut self, reset_count: u8, mark: Mark, at: Moment, events: &mut Vec<Event>) {
        if self.suspects_due(at.now_ns) {
            self.settle(at, events);
        }
        if let Some(first) = self.suspects.0.first().copied() {
            let era = self.eras.last().expect("suspects follow an era");
            let same_count = era.reset_count == reset_count;
            if mark.send_ns < first.send_ns && (!same_count || mark.send_ns <= era.high.send_ns) {
                // A straggler, which says nothing about what followed it.
            } else if !same_count {
                self.settle(at, events);
            } else if (1..=JUMP_MAX).contains(&mark.seq.wrapping_sub(era.high.seq)) {
                let suspects = &self.suspects.0;
                let reach = suspects.iter().map(|it| it.seq).max().unwrap_or(0);
                if mark.seq.saturating_sub(reach) <= suspects.len() as u64 {
                    // The new numbers have caught up with the old.
                    self.settle(at, events);
                } else if mark.send_ns >= first.send_ns {
                    self.dismiss(at, events);
                }
            } else {
                return self.suspect(mark, at, events);
            }
        }
        match self.home(reset_count, mark, at.now_ns) {
            Some(index) if is_out_of_place(&self.eras[index], mark) => {
                if index + 1 == self.eras.len() {
                    self.suspect(mark, at, events);
                } else {
                    self.open(reset_count, mark, at, events);
                }
            }
            Some(index) => self.place(index, mark, at, events),
            None => self.open(reset_count, mark, at, events),
        }
    }

    /// The era that an arrival belongs to, unless it opens one.
    fn home(&self, reset_count: u8, mark: Mark, now_ns: u64) -> Option<usize> {
        let mut alike =
            (0..self.eras.len()).rev().filter(|&it| self.eras[it].reset_count == reset_count);
        let mut index = alike.next()?;
        for earlier in alike {
            let (low, ended) = (self.eras[index].low, self.eras[earlier].high);
            let sent_before = mark.send_ns < low.send_ns && ended.send_ns < low.send_ns;
            if !sent_before || (mark.seq < low.seq && mark.send_ns > ended.send_ns) {
                break;
            }
            index = earlier;
        }
        // The count has come round again if this was sent after a later era began.
        let outlived = self.eras.get(index + 1).is_some_and(|next| {
            let began_ns = next.anchor.send_ns;
            (mark.send_ns > began_ns && began_ns >= self.eras[index].high.send_ns)
                || (mark.send_ns >= began_ns && is_due(next.opened_ns, now_ns))
        });
        (!outlived).then_some(index)
    }

    fn open(&mut self, reset_count: u8, mark: Mark, at: Moment, events: &mut Vec<Event>) {
        let latest = self.eras.last();
        let certain = latest.map_or(at.watched_long, |era| at.unwatched_slot <= era.high.position);
        // Recording began just after a reset, and this is a straggler from before it.
        let precedes = latest.is_some_and(|era| {
            self.opened == 1 && mark.send_ns < era.low.send_ns && !is_due(era.opened_ns, at.now_ns)
        });
        self.opened = self.opened.saturating_add(1);
        let mut era = Era::new(reset_count, self.opened, mark, at.now_ns, certain && !precedes);
        era.listed_in = at.object;
        events.push(Event::Era { reset_count, mark, certain: era.certain, continuation: false });
        self.eras.insert(self.eras.len() - usize::from(precedes), era);
    }

    fn place(&mut self, index: usize, mark: Mark, at: Moment, events: &mut Vec<Event>) {
        let era = &mut self.eras[index];
        let reset_count = era.reset_count;
        let watched = at.unwatched_slot <= era.high.position;
        if std::mem::replace(&mut era.listed_in, at.object) != at.object {
            events.push(Event::Era { reset_count, mark, certain: watched, continuation: true });
        }
        events.extend(match era.take(mark, at.now_ns) {
            Fit::Onward => None,
            Fit::Reordered(by) => Some(Event::Reordered(by)),
            Fit::Late => Some(Event::Late { reset_count, mark }),
            Fit::Duplicate => Some(Event::Duplicate),
        });
    }

    fn suspect(&mut self, mark: Mark, at: Moment, events: &mut Vec<Event>) {
        if self.suspects.0.is_empty() {
            self.suspects.1 = at.now_ns;
        }
        self.suspects.0.push(mark);
        if self.suspects.0.len() >= RESTART_PROOF {
            self.settle(at, events);
        }
    }

    pub fn suspects_due(&self, now_ns: u64) -> bool {
        let Some((first, era)) = self.suspects.0.first().zip(self.eras.last()) else {
            return false;
        };
        // A stray must be known for one before its hole becomes a gap.
        let since_ns = era.made_by_stray(*first).map_or(self.suspects.1, |hole| hole.opened_ns);
        is_due(since_ns, now_ns)
    }

    pub fn has_suspects(&self) -> bool {
        !self.suspects.0.is_empty()
    }

    /// The old numbers have not resumed, so the suspects are a new era if they look like one.
    pub fn settle(&mut self, at: Moment, events: &mut Vec<Event>) {
        let suspects = &self.suspects.0;
        let era = self.eras.last_mut().expect("suspects follow an era");
        if suspects[0].send_ns > era.high.send_ns && era.forget_stray(suspects[0]) {
            return self.dismiss(at, events);
        }
        let rises = |pair: &&[Mark]| (1..=WINDOW).contains(&pair[1].seq.wrapping_sub(pair[0].seq));
        let rising = suspects.windows(2).filter(rises).count();
        if rising == 0 || 2 * rising < suspects.len() - 1 {
            return self.dismiss(at, events);
        }
        let suspects = std::mem::take(&mut self.suspects.0);
        let (reset_count, mut rest) = (era.reset_count, &suspects[..]);
        if !era.forget_stray(suspects[0]) {
            self.open(reset_count, suspects[0], at, events);
            rest = &suspects[1..];
        }
        self.place_in_newest(rest, at, events);
    }

    fn dismiss(&mut self, at: Moment, events: &mut Vec<Event>) {
        let suspects = std::mem::take(&mut self.suspects.0);
        self.place_in_newest(&suspects, at, events);
    }

    fn place_in_newest(&mut self, marks: &[Mark], at: Moment, events: &mut Vec<Event>) {
        let newest = self.eras.len() - 1;
        for mark in marks {
            if !is_wild(&self.eras[newest], *mark) {
                self.place(newest, *mark, at, events);
            }
        }
    }

    /// Numbers spanned by all of its eras so far.
    pub fn span(&self) -> u64 {
        self.eras.iter().map(Era::span).fold(self.earlier_span, u64::saturating_add)
    }

    /// Positions that a gap found from now on may start after.
    pub fn pins(&self) -> impl Iterator<Item = u64> {
        let holes = self.eras.iter().flat_map(|era| &era.holes);
        let edges = holes.flat_map(|hole| [hole.slots.0 - 1, hole.slots.1]);
        let ends = self.eras.iter().flat_map(|era| [era.high.position, era.anchor.position - 1]);
        edges.chain(ends).chain(self.suspects.0.iter().map(|it| it.position))
    }
}

/// So far from the era's numbers that it is a broken number, not that much loss.
fn is_wild(era: &Era, mark: Mark) -> bool {
    mark.seq.saturating_sub(era.high.seq).max(era.low.seq.saturating_sub(mark.seq)) > JUMP_MAX
}

fn is_out_of_place(era: &Era, mark: Mark) -> bool {
    let Some(behind) = era.high.seq.checked_sub(mark.seq).filter(|_| !is_wild(era, mark)) else {
        return is_wild(era, mark);
    };
    // A publisher with no usable clock shows a restart only by starting far back.
    let newly_sent = mark.send_ns > era.high.send_ns;
    let no_clock = mark.send_ns == era.high.send_ns && mark.send_ns == era.low.send_ns;
    let near_start = mark.seq <= era.high.seq / 2;
    (newly_sent && (near_start || behind >= WINDOW)) || (no_clock && near_start && behind >= WINDOW)
}
