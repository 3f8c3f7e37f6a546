//! One counter of a publisher's, and which of its eras each arrival belongs to.
//!
//! Within an era, send times rise with the numbers. So a straggler was sent before the next era
//! began, and an old number with a new send time is the sign of a restart.

use std::collections::VecDeque;

use dz_wire::sequence::{JUMP_MAX, WINDOW};
use serde::{Deserialize, Serialize};

use crate::era::Era;
use crate::facts::{Fact, Fit, Placement};
use crate::limits::{ERAS_MAX, is_due};
use crate::mark::{Hole, Mark};

/// This many arrivals that fit no era prove a restart, whatever follows.
const RESTART_PROOF: usize = 32;

/// What the engine knows at an arrival, and what has come of it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Turn {
    pub now_ns: u64,
    /// The ordinal of the object being read, from 1.
    pub object: u64,
    /// The latest slot that went unwatched.
    pub unwatched_slot: u64,
    /// That was long enough ago for a newcomer's first arrival to be its beginning.
    pub watched_long: bool,
    pub facts: Vec<Fact>,
    /// How many positions out of order anything was.
    pub disorder: u64,
}

/// An era that no longer waits for anything.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct EndedEra {
    session: u64,
    index: u32,
    low: Mark,
    high: Mark,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Series {
    /// Oldest first.
    pub eras: Vec<Era>,
    /// Kept so that a very old copy opens no era.
    #[serde(default)]
    ended: VecDeque<EndedEra>,
    /// Numbers spanned by the eras that have ended.
    earlier_span: u64,
    opened: u32,
    /// Arrivals in the newest era's session that may be a restart, and since when.
    suspects: (Vec<Mark>, u64),
}

impl Series {
    /// The newest era, if `mark` simply follows its highest number.
    #[inline(always)]
    pub fn continued_by(&mut self, session: u64, mark: &Mark, object: u64) -> Option<&mut Era> {
        self.eras.last_mut().filter(|era| {
            era.is_continued_by(mark)
                && era.session == session
                && era.listed_in == object
                && self.suspects.0.is_empty()
        })
    }

    pub fn take(&mut self, session: u64, mark: Mark, turn: &mut Turn) {
        if self.suspects_due(turn.now_ns) {
            self.settle(turn);
        }
        if let Some(first) = self.suspects.0.first().copied() {
            let era = self.eras.last().expect("suspects follow an era");
            let same_session = era.session == session;
            if mark.send_ns < first.send_ns && (!same_session || mark.send_ns <= era.high.send_ns) {
                // A straggler, which says nothing about what followed it.
            } else if !same_session {
                self.settle(turn);
            } else if mark.seq.wrapping_sub(era.high.end()) < JUMP_MAX {
                let suspects = &self.suspects.0;
                let reach = suspects.iter().map(Mark::end).max().unwrap_or(0);
                if mark.seq.saturating_sub(reach) < suspects.len() as u64 {
                    // The new numbers have caught up with the old.
                    self.settle(turn);
                } else if mark.send_ns >= first.send_ns {
                    self.dismiss(turn);
                }
            } else {
                return self.suspect(mark, turn);
            }
        }
        let home = self.home(session, &mark, turn.now_ns);
        let is_before_home = home.is_none_or(|at| mark.send_ns < self.eras[at].low.send_ns);
        if let Some(ended) = self.ended_home(session, &mark).filter(|_| is_before_home) {
            turn.facts.push(Fact::Held { session, first: mark, last: mark });
            return self.tell(&mark, ended.index, Fit::Late, turn);
        }
        match home {
            Some(at) if !self.eras[at].is_contradicted_by(&mark) => self.place(at, mark, turn),
            Some(at) if at + 1 == self.eras.len() => self.suspect(mark, turn),
            _ => self.open(session, mark, turn),
        }
    }

    /// The era that an arrival belongs to, unless it opens one.
    fn home(&self, session: u64, mark: &Mark, now_ns: u64) -> Option<usize> {
        let mut alike = (0..self.eras.len()).rev().filter(|&it| self.eras[it].session == session);
        let mut index = alike.next()?;
        for earlier in alike {
            let (low, ended) = (self.eras[index].low, self.eras[earlier].high);
            let sent_before = mark.send_ns < low.send_ns && ended.send_ns < low.send_ns;
            if !sent_before || (mark.seq < low.seq && mark.send_ns > ended.send_ns) {
                break;
            }
            index = earlier;
        }
        // The session has come round again if this was sent after a later era began.
        let outlived = self.eras.get(index + 1).is_some_and(|next| {
            let began_ns = next.anchor.send_ns;
            (mark.send_ns > began_ns && began_ns >= self.eras[index].high.send_ns)
                || (mark.send_ns >= began_ns && is_due(next.opened_ns, now_ns))
        });
        (!outlived).then_some(index)
    }

    fn ended_home(&self, session: u64, mark: &Mark) -> Option<EndedEra> {
        self.ended.iter().copied().find(|EndedEra { session: own, low, high, .. }| {
            *own == session
                && low.send_ns < high.send_ns
                && (low.send_ns..=high.send_ns).contains(&mark.send_ns)
                && (low.seq..high.end()).contains(&mark.seq)
        })
    }

    fn open(&mut self, session: u64, mark: Mark, turn: &mut Turn) {
        let latest = self.eras.last();
        let watched =
            latest.map_or(turn.watched_long, |era| turn.unwatched_slot <= era.high.position);
        // Recording began just after a reset, and this is a straggler from before it.
        let precedes = latest.is_some_and(|era| {
            self.opened == 1
                && era.session != session
                && mark.send_ns < era.low.send_ns
                && mark.send_ns.zip(era.low.send_ns).is_some_and(|(own, low)| !is_due(own, low))
                && !is_due(era.opened_ns, turn.now_ns)
        });
        self.opened = self.opened.saturating_add(1);
        let certain = watched && !precedes;
        let mut era = Era::new(session, self.opened, mark, turn.now_ns, certain);
        era.listed_in = turn.object;
        turn.facts.push(Fact::Era { session, anchor: mark, certain, continuation: false });
        self.eras.insert(self.eras.len() - usize::from(precedes), era);
        self.tell(&mark, self.opened, Fit::InOrder, turn);
    }

    fn place(&mut self, at: usize, mark: Mark, turn: &mut Turn) {
        let era = &mut self.eras[at];
        let (session, certain) = (era.session, turn.unwatched_slot <= era.high.position);
        if std::mem::replace(&mut era.listed_in, turn.object) != turn.object {
            turn.facts.push(Fact::Era { session, anchor: mark, certain, continuation: true });
        }
        let (fit, disorder) = era.take(mark, turn.now_ns);
        if fit == Fit::Late {
            turn.facts.push(Fact::Held { session, first: mark, last: mark });
        }
        turn.disorder = turn.disorder.max(disorder);
        self.tell(&mark, self.eras[at].index, fit, turn);
    }

    fn tell(&self, mark: &Mark, era: u32, fit: Fit, turn: &mut Turn) {
        let is_superseded = self.eras.last().is_some_and(|newest| newest.index != era);
        let placement = Placement { position: mark.position, era, fit, is_superseded };
        turn.facts.push(Fact::Placed(placement));
    }

    fn suspect(&mut self, mark: Mark, turn: &mut Turn) {
        if self.suspects.0.is_empty() {
            self.suspects.1 = turn.now_ns;
        }
        self.suspects.0.push(mark);
        if self.suspects.0.len() >= RESTART_PROOF {
            self.settle(turn);
        }
    }

    pub fn suspects_due(&self, now_ns: u64) -> bool {
        let Some((first, era)) = self.suspects.0.first().zip(self.eras.last()) else {
            return false;
        };
        // A stray must be known for one before its hole becomes a gap.
        let since_ns = era.made_by_stray(first).map_or(self.suspects.1, |hole| hole.opened_ns);
        is_due(since_ns, now_ns)
    }

    pub fn has_suspects(&self) -> bool {
        !self.suspects.0.is_empty()
    }

    /// The old numbers have not resumed, so the suspects are a new era if they look like one.
    pub fn settle(&mut self, turn: &mut Turn) {
        let suspects = std::mem::take(&mut self.suspects.0);
        let era = self.eras.last_mut().expect("suspects follow an era");
        let rises = |pair: &&[Mark]| pair[1].seq.wrapping_sub(pair[0].end()) < WINDOW;
        let rising = suspects.windows(2).filter(rises).count();
        let is_series = rising > 0 && 2 * rising >= suspects.len() - 1;
        let may_resume = is_series || suspects[0].send_ns > era.high.send_ns;
        let mut rest = &suspects[..];
        if let Some(stray) = may_resume.then(|| era.forget_stray(&suspects[0])).flatten() {
            let index = era.index;
            self.tell(&stray, index, Fit::Stray, turn);
        } else if is_series {
            let session = era.session;
            self.open(session, suspects[0], turn);
            rest = &suspects[1..];
        }
        self.place_in_newest(rest, turn);
    }

    fn dismiss(&mut self, turn: &mut Turn) {
        let suspects = std::mem::take(&mut self.suspects.0);
        self.place_in_newest(&suspects, turn);
    }

    fn place_in_newest(&mut self, marks: &[Mark], turn: &mut Turn) {
        let newest = self.eras.len() - 1;
        for mark in marks {
            let era = &self.eras[newest];
            // Far below the first number, it would open a gap over all that came before the watch.
            if era.is_wild(mark) || mark.seq < era.low.seq && mark.send_ns > era.high.send_ns {
                self.tell(mark, era.index, Fit::Stray, turn);
            } else {
                self.place(newest, *mark, turn);
            }
        }
    }

    /// Whether `hole`, of the era at `at`, is no gap on another reading of the traffic.
    pub fn doubts(&self, at: usize, hole: &Hole) -> bool {
        let own = &self.eras[at];
        let mut others =
            self.eras.iter().filter(|it| it.session == own.session && it.index != own.index);
        own.doubts(hole) || others.any(|era| era.confuses(hole))
    }

    pub fn end_oldest_era(&mut self) {
        let era = self.eras.remove(0);
        self.earlier_span = self.earlier_span.saturating_add(era.span());
        let Era { session, index, low, high, .. } = era;
        self.ended.push_front(EndedEra { session, index, low, high });
        self.ended.truncate(ERAS_MAX);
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
