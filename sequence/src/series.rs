//! One counter of a publisher's, and which of its eras each arrival belongs to.
//!
//! Within an era, send times rise with the numbers. So a straggler was sent before the next era
//! began, and an old number with a new send time is the sign of a restart.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::ambiguity::Ambiguity;
use crate::era::Era;
use crate::facts::{Fact, Fit, Placement};
use crate::limits::{ERAS_MAX, is_due};
use crate::mark::{Hole, Mark};
use crate::suspects::{Sequel, Suspects, counter_start};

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
    /// The send time at which any of the channel's ports last restarted in the same session.
    pub restarted_ns: Option<u64>,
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
    suspects: Suspects,
    #[serde(default)]
    pub ambiguity: Ambiguity,
}

impl Series {
    /// The newest era, if `mark` simply follows its highest number.
    #[inline(always)]
    pub fn continued_by(&mut self, session: u64, mark: &Mark, object: u64) -> Option<&mut Era> {
        self.eras.last_mut().filter(|era| {
            era.is_continued_by(mark)
                && era.session == session
                && era.listed_in == object
                && self.suspects.marks.is_empty()
        })
    }

    pub fn take(&mut self, session: u64, mark: Mark, turn: &mut Turn) {
        let is_proved = |first| self.follows_restart(self.eras.len() - 1, first, turn);
        if self.suspects_due(turn.now_ns) || self.suspects.marks.first().is_some_and(is_proved) {
            self.settle(turn);
        }
        if let Some(era) = self.eras.last().filter(|era| era.session == session) {
            self.ambiguity.take(&mark, &era.high, turn.now_ns);
        }
        let may_be_late = self.has_given_up_on(session, &mark);
        self.route(session, mark, turn);
        // Send times no longer say which era it is of, so it may have been given to the wrong one.
        let alone = Fact::HeldAlone { session, mark };
        if may_be_late && self.ambiguity.has_stepped(turn.now_ns) && !turn.facts.contains(&alone) {
            turn.facts.push(alone);
        }
    }

    pub fn has_given_up_on(&self, session: u64, mark: &Mark) -> bool {
        self.eras.iter().any(|era| era.session == session && era.has_given_up_on(mark))
    }

    fn route(&mut self, session: u64, mark: Mark, turn: &mut Turn) {
        match self.eras.last().map(|era| self.suspects.sequel(era, session, &mark)) {
            Some(Sequel::Suspect) => return self.suspect(mark, turn),
            Some(Sequel::Resumption) => {
                let marks = std::mem::take(&mut self.suspects.marks);
                self.dismiss(&marks, turn);
            }
            Some(Sequel::End) => self.settle_all(turn),
            Some(Sequel::Unrelated) | None => {}
        }
        // The newest era was one straggler from an era that went unheard, and the real one goes on.
        if let [.., real, lone] = &mut self.eras[..]
            && (real.session == session && lone.session != session && lone.low == lone.high)
            && (lone.high.send_ns < real.low.send_ns && real.high.send_ns < mark.send_ns)
        {
            self.ambiguity.forget_after(&real.high);
            std::mem::swap(real, lone);
        }
        let home = self.home(session, &mark, turn.now_ns);
        let is_before_home = home.is_none_or(|at| mark.send_ns < self.eras[at].low.send_ns);
        if let Some(ended) = is_before_home.then(|| self.ended_home(session, &mark)).flatten() {
            turn.facts.push(Fact::HeldAlone { session, mark });
            return self.tell(&mark, ended.index, Fit::Late, turn);
        }
        match home {
            Some(at) if !self.has_suspects() && self.follows_restart(at, &mark, turn) => {
                let lone = self.suspects.take_lone(&self.eras[at]);
                turn.facts.extend(lone.map(|mark| Fact::HeldAlone { session, mark }));
                self.open(session, mark, turn)
            }
            Some(at) if !self.eras[at].is_contradicted_by(&mark) => self.place(at, mark, turn),
            Some(at) if at + 1 == self.eras.len() => self.suspect(mark, turn),
            _ => self.open(session, mark, turn),
        }
    }

    /// A publisher restarts all of its ports, though a quiet one's numbers may not show it.
    fn follows_restart(&self, at: usize, mark: &Mark, turn: &Turn) -> bool {
        at + 1 == self.eras.len()
            && self.eras[at].high.send_ns < turn.restarted_ns
            && turn.restarted_ns <= mark.send_ns
    }

    /// The era that an arrival belongs to, unless it opens one.
    fn home(&self, session: u64, mark: &Mark, now_ns: u64) -> Option<usize> {
        let mut alike = (0..self.eras.len()).rev().filter(|&it| self.eras[it].session == session);
        let mut index = alike.next()?;
        // The numbers say more than the send time, since the clock may have stepped back.
        if index + 1 == self.eras.len()
            && self.eras[index].is_soon_followed_by(mark)
            && !self.has_given_up_on(session, mark)
        {
            return Some(index);
        }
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
        if let Some(era) = latest.filter(|_| !precedes) {
            turn.facts.extend(self.ambiguity.advances(&mark, &era.high));
        }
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
        self.ambiguity.joins(&mark, &era.high, turn.now_ns);
        if mark.seq >= era.high.end() {
            turn.facts.extend(self.ambiguity.advances(&mark, &era.high));
        }
        let (fit, disorder) = era.take(mark, turn.now_ns);
        if fit == Fit::Late {
            turn.facts.push(Fact::HeldAlone { session, mark });
        }
        // It ends an old era, and the numbers after it were due long before it came.
        if let Some(newest) = self.eras[at + 1..].last().filter(|it| it.is_far_ahead_of(&mark))
            && fit == Fit::InOrder
        {
            let late_ns = newest.high.send_ns.unwrap_or(0) - mark.send_ns.unwrap_or(0);
            let from_ns = newest.high.recv_ns.saturating_sub(late_ns);
            turn.facts.push(Fact::Unaccounted { from_ns, to_ns: mark.recv_ns });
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
        if self.suspects.add(mark, turn.now_ns) {
            self.settle(turn);
        }
    }

    pub fn suspects_due(&self, now_ns: u64) -> bool {
        self.eras.last().is_some_and(|era| self.suspects.are_due(era, now_ns))
    }

    pub fn has_suspects(&self) -> bool {
        !self.suspects.marks.is_empty()
    }

    /// The old numbers have not resumed, so the suspects are a new era if they look like one. What
    /// follows its start is routed again, since it may hold another restart.
    fn settle(&mut self, turn: &mut Turn) {
        let (marks, newest) = (std::mem::take(&mut self.suspects.marks), self.eras.len() - 1);
        let follows_restart = self.follows_restart(newest, &marks[0], turn);
        let era = &mut self.eras[newest];
        let (session, index, lone) = (era.session, era.index, self.suspects.take_lone(era));
        let lone = lone.filter(|lone| counter_start(&[*lone, marks[0]]).is_some());
        // A stray may have come just before the restart.
        let start = counter_start(&marks).map(|at| if era.is_wild(&marks[0]) { at } else { 0 });
        let start = start.or((follows_restart || lone.is_some()).then_some(0));

        let may_resume = start.is_some() || marks[0].send_ns > era.high.send_ns;
        if may_resume && let Some(stray) = era.forget_stray(&marks[0]) {
            self.ambiguity.forget_after(&era.high);
            self.tell(&stray, index, Fit::Stray, turn);
            turn.facts.push(Fact::Unaccounted { from_ns: stray.recv_ns, to_ns: stray.recv_ns });
            marks.iter().for_each(|mark| self.route(session, *mark, turn));
        } else if let Some(start) = start {
            if !follows_restart {
                turn.restarted_ns = lone.unwrap_or(marks[start]).send_ns;
            }
            turn.facts.extend(era.disown_if_lone());
            turn.facts.extend(lone.map(|mark| Fact::HeldAlone { session, mark }));
            self.dismiss(&marks[..start], turn);
            self.open(session, marks[start], turn);
            marks[start + 1..].iter().for_each(|mark| self.route(session, *mark, turn));
        } else {
            self.suspects.lone = marks.last().copied();
            self.dismiss(&marks, turn);
        }
    }

    pub fn settle_all(&mut self, turn: &mut Turn) {
        while self.has_suspects() {
            self.settle(turn);
        }
    }

    /// Gives suspects that were no restart to the newest era.
    fn dismiss(&mut self, marks: &[Mark], turn: &mut Turn) {
        let newest = self.eras.len() - 1;
        for mark in marks {
            let era = &self.eras[newest];
            // Far below the first number, it would open a gap over all that came before the watch.
            if era.is_wild(mark) || mark.seq < era.low.seq && mark.send_ns > era.high.send_ns {
                // It may be a late one from before the publisher's clock stepped back.
                if !era.is_wild(mark) && self.ambiguity.repeats_times(mark.recv_ns, mark.recv_ns) {
                    turn.facts.push(Fact::HeldAlone { session: era.session, mark: *mark });
                }
                self.tell(mark, era.index, Fit::Stray, turn);
            } else {
                self.place(newest, *mark, turn);
            }
            // It may have been all that was heard of a short era.
            let fit = turn.facts.last();
            if matches!(fit, Some(Fact::Placed(Placement { fit: Fit::Stray | Fit::Duplicate, .. })))
            {
                turn.facts.push(Fact::Unaccounted { from_ns: mark.recv_ns, to_ns: mark.recv_ns });
            }
        }
    }

    /// Where the other eras are that have the session of the one at `at`.
    pub fn in_same_session(&self, at: usize) -> Vec<usize> {
        let others = (0..self.eras.len()).filter(|other| *other != at);
        others.filter(|other| self.eras[*other].session == self.eras[at].session).collect()
    }

    /// Whether `hole`, of the era at `at`, is no gap on another reading of the traffic. `alike` is
    /// from [`Self::in_same_session`].
    pub fn doubts(&self, at: usize, alike: &[usize], hole: &Hole) -> bool {
        self.eras[at].doubts(hole)
            || self.ambiguity.repeats_times(hole.before.recv_ns, hole.after.recv_ns)
            || alike.iter().any(|other| self.eras[*other].confuses(hole))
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
        edges.chain(ends).chain(self.suspects.marks.iter().map(|it| it.position))
    }
}
