//! One publisher's channel: its ports, and whether it numbers them from one counter.

use std::sync::Arc;

use dz_wire::{PortRole, Protocol, SECOND};
use serde::{Deserialize, Serialize};

use crate::era::Era;
use crate::facts::{Arrivals, ChannelKey, Fact, Fit, Gap, Listener, Stream};
use crate::held::{Doubt, split_at_pauses};
use crate::limits::is_due;
use crate::mark::{Hole, Mark};
use crate::series::{Series, Turn};

/// The score from which the ports count as sharing a counter.
const SHARED_FROM: i8 = 2;
const SCORE_MAX: i8 = 64;
/// At or below this, the shared reading is not worth keeping up.
const SEPARATE_FROM: i8 = -8;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Port {
    pub number: u16,
    pub role: PortRole,
    pub series: Series,
    #[serde(alias = "tally")]
    pub arrivals: Arrivals,
}

/// A channel's latest arrival.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Latest {
    /// The port's index.
    pub port: usize,
    /// Its last number.
    pub seq: u64,
    pub session: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Channel {
    pub key: ChannelKey,
    pub feed: Arc<str>,
    #[serde(default, skip_serializing_if = "Protocol::is_doublezero")]
    pub protocol: Protocol,
    pub ports: Vec<Port>,
    /// All ports as one series, kept up beside theirs until that is plainly wrong.
    pub joint: Option<Series>,
    /// Rises when the numbers run on across a change of port, and falls when they go back.
    score: i8,
    pub latest: Latest,
    /// The receive times of the runs that were passed over since all were last told, because their
    /// series was not believed.
    #[serde(default)]
    pub untold_ns: Option<(u64, u64)>,
    /// The send time at which a port last restarted in the same session.
    #[serde(default)]
    restarted_ns: Option<u64>,
}

/// One of a channel's series.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Counter {
    /// By the port's index.
    Port(usize),
    Joint,
}

impl Channel {
    pub fn new(key: ChannelKey, feed: Arc<str>, protocol: Protocol) -> Self {
        let (ports, joint, score, latest, untold_ns, restarted_ns) = Default::default();
        Self { key, feed, protocol, ports, joint, score, latest, untold_ns, restarted_ns }
    }

    pub fn add_port(&mut self, number: u16, role: PortRole) -> usize {
        if let [only] = &self.ports[..] {
            self.joint = Some(only.series.clone());
        }
        let (series, arrivals) = Default::default();
        self.ports.push(Port { number, role, series, arrivals });
        self.ports.len() - 1
    }

    /// Weighs an arrival on another port than the latest.
    pub fn changed_port(&mut self, port: usize, session: u64, mark: &Mark, to: &mut impl Listener) {
        let (latest, was_shared) = (self.latest, self.is_shared());
        let is_current = |era: &&Era| era.session == session;
        let own = self.ports[port].series.eras.last().filter(is_current);
        let joint = self.joint.as_ref().and_then(|it| it.eras.last()).filter(is_current);
        let weight = match mark.seq.checked_sub(latest.seq) {
            _ if session != latest.session => 0,
            Some(1) => 1,
            // It counts only if this port's own numbers stepped over the other's.
            Some(2..) => own.is_some_and(|era| era.high.end() <= latest.seq).into(),
            // Out of order, into the very place that the ports left for it: a step in and one out.
            None if joint.is_some_and(|era| era.awaits(mark)) => 2,
            // A straggler goes back on either reading.
            None if joint.is_some_and(|era| era.is_far_ahead_of(mark)) => 0,
            _ => -4,
        };
        let score = (self.score + weight).clamp(2 * SEPARATE_FROM, SCORE_MAX);
        // The other reading may have passed over these numbers already.
        if score >= SHARED_FROM && !was_shared && self.untold_ns.is_some() {
            for counter in (0..self.ports.len()).map(Counter::Port) {
                (0..self.series(counter).eras.len()).for_each(|at| self.tell_run(counter, at, to));
            }
        }
        self.score = score;
        if self.is_shared() != was_shared
            && let Some((from_ns, to_ns)) = self.untold_ns.take()
        {
            to.fact(self.stream(Counter::Port(port)), &Fact::Unaccounted { from_ns, to_ns });
        }
        match self.score {
            ..=SEPARATE_FROM => self.joint = None,
            0.. => drop(self.joint.get_or_insert_default()),
            _ => {}
        }
    }

    /// Marks the newest hole of each port, if another port's highest number belongs in it.
    pub fn cross_holes(&mut self) {
        if self.joint.is_none() || self.score == SCORE_MAX {
            return;
        }
        for other in 0..self.ports.len() {
            let Some(&Era { session, high, .. }) = self.ports[other].series.eras.last() else {
                continue;
            };
            let eras = self.ports.iter_mut().filter_map(|port| port.series.eras.last_mut());
            let holes =
                eras.filter(|era| era.session == session).filter_map(|it| it.holes.back_mut());
            holes.for_each(|hole| hole.is_crossed |= hole.fits(&high));
        }
    }

    pub fn doubt_anchors(&mut self) {
        for counter in self.counters() {
            self.series_mut(counter).eras.iter_mut().for_each(|era| era.certain = false);
        }
    }

    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.score >= SHARED_FROM
    }

    /// Whether this series is the one whose gaps are real.
    pub fn believes(&self, counter: Counter) -> bool {
        (counter == Counter::Joint) == self.is_shared()
    }

    pub fn counters(&self) -> impl Iterator<Item = Counter> + use<> {
        let joint = self.joint.is_some().then_some(Counter::Joint);
        (0..self.ports.len()).map(Counter::Port).chain(joint)
    }

    pub fn believed(&self) -> impl Iterator<Item = Counter> {
        self.counters().filter(|it| self.believes(*it))
    }

    pub fn series(&self, counter: Counter) -> &Series {
        match counter {
            Counter::Port(at) => &self.ports[at].series,
            Counter::Joint => self.joint.as_ref().expect("listed"),
        }
    }

    pub fn series_mut(&mut self, counter: Counter) -> &mut Series {
        match counter {
            Counter::Port(at) => &mut self.ports[at].series,
            Counter::Joint => self.joint.as_mut().expect("listed"),
        }
    }

    /// The port that a series is reported under.
    #[inline(always)]
    fn port(&self, counter: Counter) -> &Port {
        match counter {
            Counter::Port(at) => &self.ports[at],
            Counter::Joint => {
                let first = self.ports.iter().min_by_key(|port| (port.role, port.number));
                first.expect("a channel has a port")
            }
        }
    }

    #[inline(always)]
    pub fn stream(&self, counter: Counter) -> Stream<'_> {
        let Port { number: port, role, .. } = *self.port(counter);
        let Self { key: channel, ref feed, protocol, .. } = *self;
        Stream { channel, feed, protocol, port, role, shares_counter: self.is_shared() }
    }

    /// Lets `step` change a series, and tells what came of it. Eras and placements are always the
    /// port's own, so that no datagram passes for a copy of another port's. Returns how far out of
    /// order anything was.
    pub fn step(
        &mut self,
        counter: Counter,
        turn: &mut Turn,
        to: &mut impl Listener,
        step: impl FnOnce(&mut Series, &mut Turn),
    ) -> u64 {
        turn.restarted_ns = self.restarted_ns;
        step(self.series_mut(counter), turn);
        if counter != Counter::Joint {
            self.restarted_ns = turn.restarted_ns;
        }
        let is_believed = self.believes(counter);
        for fact in turn.facts.drain(..) {
            if let (Fact::Placed(placement), Counter::Port(at)) = (&fact, counter) {
                let arrivals = &mut self.ports[at].arrivals;
                match placement.fit {
                    Fit::Reordered => arrivals.reordered += 1,
                    Fit::Late => arrivals.late += 1,
                    Fit::Duplicate => arrivals.duplicates += 1,
                    Fit::InOrder | Fit::Stray => {}
                }
            }
            let is_told = match fact {
                // It may be what another port gave up waiting for, before they were seen to share.
                Fact::HeldAlone { session, mark } if counter == Counter::Joint && !is_believed => {
                    let newest = self.series(counter).eras.last();
                    mark.recv_ns >= turn.now_ns
                        && newest.is_some_and(|era| era.is_far_ahead_of(&mark))
                        && self.ports.iter().any(|it| it.series.has_given_up_on(session, &mark))
                }
                Fact::HeldAlone { .. } | Fact::Unaccounted { .. } => is_believed,
                _ => counter != Counter::Joint,
            };
            if is_told {
                to.fact(self.stream(counter), &fact);
            }
        }
        let ambiguity = &self.series(counter).ambiguity;
        let is_ambiguous =
            ambiguity.has_rival(turn.now_ns) || ambiguity.repeats_times(turn.now_ns, turn.now_ns);
        if is_believed && is_ambiguous {
            let fact = Fact::Unaccounted { from_ns: turn.now_ns, to_ns: turn.now_ns };
            to.fact(self.stream(counter), &fact);
        }
        let disorder = std::mem::take(&mut turn.disorder);
        if is_believed { disorder } else { 0 }
    }

    /// Tells which numbers the era at `at` holds, up to its first open hole.
    pub fn tell_run<L: Listener>(&mut self, counter: Counter, at: usize, to: &mut L) {
        if !L::WANTS_NUMBERS {
            return;
        }
        let Some(run) = self.series_mut(counter).eras[at].take_run() else { return };
        let Fact::Held { first, last, .. } = run else { return };
        if !self.believes(counter) {
            let (from_ns, to_ns) = self.untold_ns.unwrap_or((first.recv_ns, last.recv_ns));
            self.untold_ns = Some((from_ns.min(first.recv_ns), to_ns.max(last.recv_ns)));
            return;
        }
        let (stream, Series { eras, ambiguity, .. }) = (self.stream(counter), self.series(counter));
        if ambiguity.has_rival(last.recv_ns) {
            let to_ns = eras[at].high.recv_ns.max(last.recv_ns);
            return to.fact(stream, &Fact::Unaccounted { from_ns: first.recv_ns, to_ns });
        }
        // Each port dates a restart by its own first datagram after it.
        let Era { index, anchor, .. } = eras[at];
        let began_ns = anchor.send_ns.map(|ns| ns.saturating_add(SECOND * u64::from(index > 1)));
        let from_ns = first.send_ns.max(began_ns);
        let is_within =
            |ns: &u64| counter != Counter::Joint && from_ns < Some(*ns) && Some(*ns) < last.send_ns;
        let restart = self.restarted_ns.filter(is_within).map(|sent_ns| Doubt::Restart { sent_ns });
        let doubts = [restart, ambiguity.doubt(first.recv_ns, last.recv_ns)];
        if matches!(doubts, [None, None]) && !is_due(first.recv_ns, last.recv_ns) {
            return to.fact(stream, &run);
        }
        let cut = |facts: Vec<Fact>, doubt: Doubt| {
            facts.into_iter().flat_map(|it| doubt.cut(it)).collect()
        };
        let facts = doubts.into_iter().flatten().fold(vec![run], cut);
        facts.into_iter().flat_map(split_at_pauses).for_each(|fact| to.fact(stream, &fact));
    }

    /// Closes the oldest `count` holes of the era at `at`, of which `due` have waited their time.
    /// They are gaps if their series is believed.
    pub fn close_holes<L: Listener>(
        &mut self,
        counter: Counter,
        at: usize,
        count: usize,
        due: usize,
        to: &mut L,
    ) {
        let series = self.series(counter);
        let Era { session, index, certain, anchor, .. } = series.eras[at];
        // Eras are told for each port, so a joint one goes by its port's anchor.
        let is_same = |it: &&Era| it.session == session && it.anchor.position >= anchor.position;
        let of_port = self.port(counter).series.eras.iter().find(is_same);
        let anchor = of_port.filter(|_| counter == Counter::Joint).map_or(anchor, |it| it.anchor);
        let (spanned, alike) = (series.span(), series.in_same_session(at));
        for nth in 0..count {
            self.tell_run(counter, at, to);
            let hole = self.series_mut(counter).eras[at].close_oldest_hole().expect("counted");
            if L::WANTS_NUMBERS && self.believes(counter) {
                let gap = Gap {
                    hole,
                    session,
                    era: index,
                    era_anchor_ns: anchor.recv_ns,
                    era_certain: certain,
                    spanned,
                    doubtful: self.doubts(&hole) || self.series(counter).doubts(at, &alike, &hole),
                    closed_early: nth >= due,
                };
                to.fact(self.stream(counter), &Fact::Gap(gap));
            }
        }
    }

    /// Whether the channel's other ports leave `hole` in doubt.
    fn doubts(&self, hole: &Hole) -> bool {
        let spans_restart =
            hole.before.send_ns < self.restarted_ns && self.restarted_ns < hole.after.send_ns;
        // A second publisher on one port also hides whether the ports share a counter.
        let has_rival = self.ports.iter().any(|it| it.series.ambiguity.has_rival(hole.opened_ns));
        self.score == SHARED_FROM - 1 || spans_restart || has_rival
    }

    pub fn tell_arrivals(&mut self, to: &mut impl Listener) {
        for at in 0..self.ports.len() {
            if self.ports[at].arrivals.count > 0 {
                let arrivals = std::mem::take(&mut self.ports[at].arrivals);
                to.fact(self.stream(Counter::Port(at)), &Fact::Arrivals(arrivals));
            }
        }
    }
}
