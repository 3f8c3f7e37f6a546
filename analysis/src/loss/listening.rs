//! When a vantage was listening, and what could have cost it a datagram then.
//!
//! A gap at the edge of an era has no arrival on one side, so only time can place it.

use dz_schemas::{Listened, Reason};
use dz_wire::{Cause, DRIVER_DELAY_NS, Flaw, Loss, Note, SECOND, SpanKey, Unwatched, Watch};
use serde::{Deserialize, Serialize};

use super::host::{SLACK_NS, reason_of};
use super::opening::Opening;

/// How long a network may take to start forwarding a group that was joined.
pub const JOIN_NS: u64 = 5 * SECOND;
/// A watch begins and ends within this of the listening that it belongs to.
const WATCH_LAG_NS: u64 = 5 * SECOND;
/// Of one object. Past this, each widens an earlier one.
const SPANS_MAX: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Span {
    pub state: Listened,
    pub from_ns: u64,
    pub to_ns: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Listening {
    /// Where the unbroken chain of objects begins, once its first has been read.
    from_ns: Option<u64>,
    /// Everything that came up to this time has been read.
    to_ns: Option<u64>,
    /// The start of the chain's first watch, and the latest watch.
    watched: Option<(u64, Watch)>,
    /// Those that have no rows yet.
    spans: Vec<Span>,
    /// Losses that have begun and not ended, each with its start.
    open: Vec<(SpanKey, u64)>,
    object: Object,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Object {
    /// The least and greatest time that it is known to cover.
    span_ns: Option<(u64, u64)>,
    /// It goes on at least to this time.
    reach_ns: u64,
    begins_run: bool,
    is_complete: bool,
    watches_host: bool,
}

impl Listening {
    pub fn open(&mut self, opening: &Opening) {
        self.object = Object {
            span_ns: opening.span_ns,
            reach_ns: 0,
            begins_run: opening.chain.as_ref().is_some_and(|it| it.id.segment_seq == 0),
            is_complete: opening.complete,
            watches_host: opening.watches_host,
        };
    }

    /// What follows does not carry on from what came before.
    pub fn break_off(&mut self) {
        (self.from_ns, self.watched) = (None, None);
        self.open.clear();
    }

    /// The object being read turned out not to be whole.
    pub fn retract(&mut self) {
        self.object.is_complete = false;
    }

    pub fn covers(&mut self, from_ns: u64, to_ns: u64) {
        let (least, greatest) = self.object.span_ns.unwrap_or((from_ns, to_ns));
        self.object.span_ns = Some((least.min(from_ns), greatest.max(to_ns)));
    }

    pub fn note(&mut self, note: &Note) {
        match *note {
            Note::Opens { key, at_ns } => {
                if self.open.len() < SPANS_MAX && self.open.iter().all(|(own, _)| *own != key) {
                    self.open.push((key, at_ns));
                }
            }
            Note::Loss { loss, .. } => {
                self.open.retain(|(key, _)| Some(*key) != note.key());
                self.loss(&loss);
            }
            Note::Doubt { at_ns } => self.trouble(Reason::NearOwnLoss, at_ns, at_ns),
            Note::Unreadable { flaw, at_ns } => {
                let reason = match flaw {
                    Flaw::Corrupt => Reason::CorruptDatagram,
                    Flaw::Offload => Reason::Offload,
                    Flaw::Unfit => Reason::UncertainSeries,
                };
                self.trouble(reason, at_ns, at_ns);
            }
            Note::Watched { watch, at_ns } => {
                // The watch itself may reach past the object's end, but its place does not.
                self.object.reach_ns = self.object.reach_ns.max(at_ns);
                self.watched = Some((self.watched.map_or(watch.from_ns, |it| it.0), watch));
                if !watch.except.iter().any(Unwatched::withholds) {
                    let Watch { from_ns, to_ns, .. } = watch;
                    self.spans.retain(|it| (it.state, it.from_ns) != (Listened::Watched, from_ns));
                    if self.spans.len() < SPANS_MAX {
                        self.spans.push(Span { state: Listened::Watched, from_ns, to_ns });
                    }
                }
            }
        }
    }

    fn loss(&mut self, &Loss { cause, from_ns, to_ns, .. }: &Loss) {
        match cause {
            Cause::Blind => {
                self.add(Reason::Blind, from_ns, to_ns);
                // One that was out of order may have been due just before. None was due at the start.
                self.trouble(Reason::NearOwnLoss, from_ns, from_ns);
                if self.from_ns.is_some() || !self.object.begins_run {
                    self.trouble(Reason::NearOwnLoss, to_ns, to_ns);
                }
            }
            Cause::Interface | Cause::InterfaceErrors => {
                self.trouble(reason_of(cause), from_ns.saturating_sub(DRIVER_DELAY_NS), to_ns)
            }
            _ => self.trouble(reason_of(cause), from_ns, to_ns),
        }
    }

    /// A datagram that was due about then may have been lost here.
    pub fn trouble(&mut self, reason: Reason, from_ns: u64, to_ns: u64) {
        self.add(reason, from_ns.saturating_sub(SLACK_NS), to_ns.saturating_add(SLACK_NS));
    }

    fn add(&mut self, reason: Reason, from_ns: u64, to_ns: u64) {
        let (state, is_full) = (Listened::Trouble(reason), self.spans.len() >= SPANS_MAX);
        match self.spans.iter_mut().rfind(|it| it.state == state) {
            Some(it) if is_full || (from_ns <= it.to_ns && it.from_ns <= to_ns) => {
                (it.from_ns, it.to_ns) = (it.from_ns.min(from_ns), it.to_ns.max(to_ns));
            }
            _ => self.spans.push(Span { state, from_ns, to_ns }),
        }
    }

    /// Call at each object's end, and whenever more time is known to have passed.
    pub fn advance(&mut self) {
        let Some((start_ns, end_ns)) = self.object.span_ns else { return };
        let end_ns = end_ns.max(self.object.reach_ns);
        let earlier_ns = self.to_ns.replace(end_ns);
        let from_ns = self.from_ns.unwrap_or_else(|| self.begin(start_ns, earlier_ns));
        if !self.object.is_complete {
            let since_ns = earlier_ns.unwrap_or(from_ns).min(start_ns);
            self.trouble(Reason::IncompleteCapture, since_ns, end_ns);
        } else if !self.object.watches_host {
            self.spans.retain(|it| it.state != Listened::Watched);
            self.spans.push(Span { state: Listened::Watched, from_ns, to_ns: end_ns });
        }
        // The clock stepped back, so the times that were stated before are to come again.
        if let Some(earlier_ns) = earlier_ns.filter(|it| start_ns.saturating_add(SLACK_NS) < *it) {
            self.trouble(Reason::HostUnwatched, start_ns, earlier_ns);
        }
        for (key, at_ns) in self.open.clone() {
            self.loss(&Loss { cause: key.cause, ..Loss::blind(at_ns, end_ns.max(at_ns)) });
        }
        self.object.span_ns = Some((end_ns, end_ns));
    }

    /// Between objects. Rows that only repeated the last one's would take those with them when
    /// they are retracted.
    pub fn advance_if_later(&mut self) {
        if self.to_ns < Some(self.object.reach_ns) {
            self.advance();
        }
    }

    /// Returns when the chain begins whose first object starts at `start_ns`. The one before ended
    /// at `earlier_ns`.
    fn begin(&mut self, start_ns: u64, earlier_ns: Option<u64>) -> u64 {
        let watched_ns = self.watched.filter(|_| self.object.begins_run).map(|it| it.0);
        let start_ns = watched_ns.unwrap_or(start_ns).min(start_ns);
        let downtime = self.spans.iter().filter(|it| it.state == Listened::Trouble(Reason::Blind));
        let downtime = downtime.filter(|it| it.from_ns <= start_ns);
        let from_ns = downtime.map(|it| it.to_ns).fold(start_ns, u64::max);
        if let Some(earlier_ns) = earlier_ns {
            self.loss(&Loss::blind(earlier_ns, from_ns));
        }
        if self.object.begins_run {
            let to_ns = from_ns.saturating_add(JOIN_NS);
            self.spans.push(Span { state: Listened::Joining, from_ns, to_ns });
        }
        *self.from_ns.insert(from_ns)
    }

    /// What has no rows yet. The time after `settled_ns` does not count as listening yet.
    pub fn take(&mut self, settled_ns: u64) -> Vec<Span> {
        let (Some(begun_ns), Some(end_ns)) = (self.from_ns, self.to_ns) else { return Vec::new() };
        let (mut from_ns, mut to_ns) = (begun_ns, end_ns.min(settled_ns));
        // Better to say nothing of the moments outside the watch, than to doubt a long gap for them.
        if let Some((first_ns, latest)) = self.watched {
            if first_ns.abs_diff(from_ns) <= WATCH_LAG_NS {
                from_ns = from_ns.max(first_ns);
            }
            if latest.to_ns.abs_diff(to_ns) <= WATCH_LAG_NS {
                to_ns = to_ns.min(latest.to_ns);
            }
        }
        let mut spans = std::mem::take(&mut self.spans);
        // A watch is of the whole run, and some of the run's objects may be gone.
        let watches = spans.iter_mut().filter(|it| it.state == Listened::Watched);
        watches.for_each(|it| it.from_ns = it.from_ns.max(begun_ns));
        spans.push(Span { state: Listened::Listening, from_ns, to_ns: to_ns.max(from_ns) });
        spans.retain(|it| it.from_ns <= it.to_ns);
        spans
    }

    pub fn to_ns(&self) -> Option<u64> {
        self.to_ns
    }
}
