//! Closes the gaps that have waited long enough, and keeps the engine's memory bounded.

use dz_wire::SECOND;

use crate::channel::{Channel, Counter};
use crate::era::Era;
use crate::facts::{Listener, OpenGap};
use crate::limits::{ERAS_MAX, INSTANCES_MAX, is_due};
use crate::series::Series;
use crate::state::Engine;

/// Past this many open gaps, the older half of each era's is closed early and marked.
const HOLES_MAX: usize = 262_144;
const ERA_KEPT_NS: u64 = 60 * SECOND;
/// When the table is full, a channel that has been silent for this long gives up its place.
const IDLE_NS: u64 = 600 * SECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Closing {
    Due,
    All,
}

/// Says how many of an era's holes close now.
#[derive(Clone, Copy)]
struct Schedule {
    closing: Closing,
    now_ns: u64,
    over_cap: bool,
}

impl Schedule {
    fn due(self, era: &Era) -> usize {
        match self.closing {
            Closing::Due => era.holes.partition_point(|hole| is_due(hole.opened_ns, self.now_ns)),
            Closing::All => era.holes.len(),
        }
    }

    /// Of the era at `at`: those that are due, and those that a cap forces.
    fn closing(self, eras: &[Era], at: usize) -> usize {
        let era = &eras[at];
        let forced = match eras.len() - 1 - at {
            newer if newer >= ERAS_MAX / 2 => era.holes.len(),
            _ if self.over_cap => era.holes.len() / 2,
            _ => 0,
        };
        self.due(era).max(forced)
    }

    /// The real gaps of `channel`, in the order that [`Self::close`] meets them.
    fn open_gaps(self, channel: &Channel) -> impl Iterator<Item = OpenGap<'_>> {
        channel.believed().flat_map(move |counter| {
            let role = (counter != Counter::Joint).then(|| channel.stream(counter).role);
            let eras = &channel.series(counter).eras;
            eras.iter().enumerate().flat_map(move |(at, era)| {
                let (closing, holes) = (self.closing(eras, at), era.holes.iter().enumerate());
                holes.map(move |(nth, hole)| OpenGap { hole, role, closes_now: nth < closing })
            })
        })
    }

    fn close(self, channel: &mut Channel, counter: Counter, to: &mut impl Listener) {
        for at in 0..channel.series(counter).eras.len() {
            let eras = &channel.series(counter).eras;
            if let count @ 1.. = self.closing(eras, at) {
                channel.close_holes(counter, at, count, self.due(&eras[at]), to);
            }
        }
        while let [oldest, next, ..] = &channel.series(counter).eras[..]
            && oldest.holes.is_empty()
            && (self.now_ns.abs_diff(next.opened_ns) > ERA_KEPT_NS
                || channel.series(counter).eras.len() > ERAS_MAX / 2)
        {
            channel.tell_run(counter, 0, to);
            channel.series_mut(counter).end_oldest_era();
        }
    }
}

impl Engine {
    pub(crate) fn close_gaps(&mut self, closing: Closing, to: &mut impl Listener) {
        self.irregular = 0;
        if self.unsettled {
            self.settle_suspects(closing, to);
            let holes: usize = self.channels.iter().flat_map(eras).map(|it| it.holes.len()).sum();
            let schedule = Schedule { closing, now_ns: self.now_ns, over_cap: holes > HOLES_MAX };
            let open = self.channels.iter().flat_map(|channel| schedule.open_gaps(channel));
            to.gaps_closing(open, self.slot(), self.reach.positions);
            self.unsettled = false;
            for channel in &mut self.channels {
                for counter in channel.counters() {
                    schedule.close(channel, counter, to);
                    let series = channel.series(counter);
                    self.unsettled |= series.has_suspects()
                        || series.eras.len() > 1
                        || series.eras.iter().any(|era| !era.holes.is_empty());
                }
            }
        }
        let series = self.channels.iter().flat_map(|it| it.counters().map(|own| it.series(own)));
        to.checked(series.flat_map(|it| it.pins()), self.position, self.reach.positions);
        if self.instances == INSTANCES_MAX {
            self.evict_idle(to);
        }
    }

    fn settle_suspects(&mut self, closing: Closing, to: &mut impl Listener) {
        let mut turn = self.turn();
        for channel in &mut self.channels {
            for counter in channel.counters() {
                let it = channel.series(counter);
                if it.suspects_due(turn.now_ns) || (closing == Closing::All && it.has_suspects()) {
                    channel.step(counter, &mut turn, to, Series::settle_all);
                }
            }
        }
        self.spare = turn;
    }

    pub(crate) fn tell_runs(&mut self, closing: Closing, to: &mut impl Listener) {
        let is_ready = |era: &Era| closing == Closing::All || is_due(era.opened_ns, self.now_ns);
        self.channels.iter_mut().for_each(|channel| tell_runs(channel, is_ready, to));
    }

    fn evict_idle(&mut self, to: &mut impl Listener) {
        let (now_ns, latest) = (self.now_ns, self.channels.get(self.latest).map(|it| it.key));
        let is_idle = |channel: &mut Channel| {
            eras(channel)
                .all(|era| era.holes.is_empty() && now_ns.abs_diff(era.high.recv_ns) > IDLE_NS)
        };
        for mut channel in self.channels.extract_if(.., is_idle) {
            tell_runs(&mut channel, |_| true, to);
            channel.tell_arrivals(to);
            self.instances -= channel.ports.len();
        }
        self.latest = self.channels.iter().position(|it| Some(it.key) == latest).unwrap_or(0);
        self.reindex();
    }
}

fn eras(channel: &Channel) -> impl Iterator<Item = &Era> {
    channel.counters().flat_map(|counter| &channel.series(counter).eras)
}

fn tell_runs(channel: &mut Channel, is_ready: impl Fn(&Era) -> bool, to: &mut impl Listener) {
    let mut has_told_all = true;
    for counter in channel.counters() {
        if channel.believes(counter) {
            for at in 0..channel.series(counter).eras.len() {
                match is_ready(&channel.series(counter).eras[at]) {
                    true => channel.tell_run(counter, at, to),
                    false => has_told_all = false,
                }
            }
        }
    }
    channel.untold_ns.take_if(|_| has_told_all);
}
