//! Send time in which one vantage heard nothing of a counter, and the numbers that others did.

use std::collections::{BTreeMap, BTreeSet};

use dz_schemas::{GapRow, Reason, RunRow, Time};
use dz_wire::SECOND;

use super::heard::{Channel, Counter, End, Heard, Listen, Nanos, Port, Stretch, nanos};
use crate::cross_site::CLOCK_SLACK_NS;
use crate::loss::JOIN_NS;

/// A datagram that is due this near the start or the end of listening may have come outside it.
const MARGIN_NS: Nanos = SECOND as Nanos / 10;
/// How far from its due time a datagram may have come, and how far two clocks may drift in a run.
const JITTER_NS: Nanos = SECOND as Nanos;

/// Its row has the final verdict. Its times are those between which the numbers were due.
#[derive(Clone, Debug)]
pub struct EdgeGap {
    pub vantage: usize,
    pub row: GapRow,
    /// The vantages that hold any of it.
    pub seen_at: Vec<usize>,
}

struct Held {
    holder: usize,
    run: RunRow,
    stretch: Stretch,
    /// How far its send times may be from those that the silent stream would have had.
    slack_ns: Nanos,
}

/// One holder's arrivals at the numbers on either side of a silence, if it has those.
#[derive(Default)]
struct Ends {
    before: Option<End>,
    after: Option<End>,
}

/// Numbers that others hold, one after another.
struct Missing<'a> {
    from: u64,
    to: u64,
    sent_ns: (Nanos, Nanos),
    first: &'a Held,
    /// The one that was sent last.
    last: &'a Held,
    holders: BTreeSet<usize>,
}

pub(super) struct Silence<'a> {
    pub vantage: usize,
    env: &'a str,
    port: &'a Port,
    listen: Listen,
    before: Option<Stretch>,
    after: Option<Stretch>,
    held: Vec<Held>,
}

fn time(ns: Nanos) -> Time {
    Time(ns.clamp(0, i64::MAX.into()) as u64)
}

fn agrees(end: End, latency_ns: Nanos) -> bool {
    (end.latency_ns - latency_ns).abs() < JITTER_NS
}

impl<'a> Silence<'a> {
    /// None if the vantage never listened on the counter's port.
    pub fn all(vantage: usize, heard: &'a Heard, channel: Channel, counter: Counter) -> Vec<Self> {
        let port = heard.port(channel, counter);
        let Some((port, listen)) = port.zip(port.and_then(Port::listen)) else { return Vec::new() };
        let stretches = heard.stretches(channel, counter);
        let each = || stretches.iter().copied().map(Some);
        let neighbours = [None].into_iter().chain(each()).zip(each().chain([None]));
        let silence = |(before, after)| Self {
            vantage,
            env: &heard.env,
            port,
            listen,
            before,
            after,
            held: Vec::new(),
        };
        neighbours.map(silence).collect()
    }

    /// Its start and end.
    pub fn sent_ns(&self) -> (Nanos, Nanos) {
        let from_ns = self.before.map_or(Nanos::MIN, |it| it.last.send_ns);
        (from_ns, self.after.map_or(Nanos::MAX, |it| it.first.send_ns))
    }

    /// Its start and end on the vantage's own clock.
    pub fn received_ns(&self) -> (u64, u64) {
        let from_ns = self.start_ns().unwrap_or(self.listen.from_ns);
        let to_ns = self.end_ns().unwrap_or(self.listen.to_ns);
        (time(from_ns.min(to_ns)).0, time(from_ns.max(to_ns)).0)
    }

    /// Keeps the run if it may have numbers of this time. One with no send times cannot be placed.
    pub fn offer(
        &mut self,
        holder: usize,
        env: &str,
        run: &RunRow,
        stretch: Stretch,
        stamps_apart_ns: u64,
    ) {
        let ((from_ns, to_ns), Stretch { first, last, .. }) = (self.sent_ns(), stretch);
        let slack_ns = Nanos::from(CLOCK_SLACK_NS);
        // Two environments may use one group, each with publishers of its own.
        let is_due_here = self.before.or(self.after).is_some() || env.is_empty() || env == self.env;
        if is_due_here
            && first.send_ns > 0
            && (from_ns <= last.send_ns && first.send_ns <= to_ns)
            && self.listen.from_ns - slack_ns <= last.recv_ns
            && first.recv_ns <= self.listen.to_ns + slack_ns
        {
            self.held.push(Held {
                holder,
                run: run.clone(),
                stretch,
                slack_ns: stamps_apart_ns.into(),
            });
        }
    }

    /// A foreign capture does not say when each line was joined, so its first moments prove nothing.
    pub fn may_precede_a_join(&self) -> bool {
        let is_early = |ns: Nanos| ns - self.listen.from_ns < JOIN_NS.into();
        self.env.is_empty() && self.before.is_none() && self.end_ns().is_some_and(is_early)
    }

    /// The arrival that it starts at, unless it starts with the listening.
    fn start_ns(&self) -> Option<Nanos> {
        self.before.map(|it| it.last.recv_ns).filter(|ns| *ns >= self.listen.from_ns)
    }

    /// The arrival that it ends at, unless it ends with the listening.
    fn end_ns(&self) -> Option<Nanos> {
        self.after.map(|it| it.first.recv_ns).filter(|ns| *ns <= self.listen.to_ns)
    }

    /// From a send time to when it was due here, near the start and near the end. With no arrival
    /// to go by, the holder's clock is taken to agree with this vantage's. It also bounds the first,
    /// since an arrival that was very late would bring in numbers from before the listening.
    fn latencies_ns(&self, held: &Held) -> (Nanos, Nanos) {
        let before = self.before.map(|it| it.last.latency_ns);
        let after = self.after.map(|it| it.first.latency_ns);
        let holders = held.stretch.first.latency_ns;
        (
            after.or(before).unwrap_or(holders).min(holders + JITTER_NS),
            before.or(after).unwrap_or(holders),
        )
    }

    /// The earliest send time that was due once the vantage was listening.
    fn earliest_ns(&self, held: &Held) -> Nanos {
        self.listen.from_ns + MARGIN_NS - self.latencies_ns(held).0
    }

    /// Whether `held` carries on from the last number that the vantage has before the silence.
    fn continues(&self, Held { run, stretch, slack_ns, .. }: &Held) -> bool {
        self.before.is_some_and(|Stretch { last, highest, .. }| {
            stretch.first.send_ns <= last.send_ns + slack_ns
                && run.reset_count == last.reset_count
                && run.first_seq.saturating_sub(1) <= highest
        })
    }

    /// Whether `held` leads on to the first number that the vantage has after the silence.
    fn leads_in(&self, Held { run, stretch, slack_ns, .. }: &Held) -> bool {
        self.after.is_some_and(|Stretch { first, lowest, .. }| {
            stretch.last.send_ns >= first.send_ns - slack_ns
                && run.reset_count == first.reset_count
                && run.last_seq.saturating_add(1) >= lowest
        })
    }

    /// The numbers of `held` that were sent in this silence, and due while the vantage listened.
    fn numbers(&self, held: &Held, join_ns: Nanos) -> Option<(u64, u64)> {
        let Held { run, stretch: Stretch { first, last, .. }, .. } = held;
        let (mut from, mut to) = (run.first_seq, run.last_seq);
        // A run that reaches past the silence must have the number at its end, or it is another era's.
        if let Some(before) = self.before {
            if self.continues(held) {
                from = from.max(before.highest.checked_add(1)?);
            } else if first.send_ns <= before.last.send_ns {
                return None;
            }
        }
        if let Some(after) = self.after {
            if self.leads_in(held) {
                to = to.min(after.lowest.checked_sub(1)?);
            } else if last.send_ns >= after.first.send_ns {
                return None;
            }
        }

        let ends = [(run.first_seq, run.first_send_ts), (run.last_seq, run.last_send_ts)];
        let points = run.waypoints.iter().map(|it| (it.seq, it.send_ts)).chain(ends);
        let points = points.map(|(seq, sent)| (seq, nanos(sent)));
        if self.start_ns().is_none() {
            let earliest_ns = self.earliest_ns(held) + join_ns;
            let due = points.clone().filter(|it| it.1 >= earliest_ns);
            from = from.max(due.map(|it| it.0).min()?);
        }
        if self.end_ns().is_none() {
            let latest_ns = self.listen.to_ns - MARGIN_NS - self.latencies_ns(held).1;
            let due = points.filter(|it| it.1 <= latest_ns);
            to = to.min(due.map(|it| it.0).max()?);
        }
        (from <= to).then_some((from, to))
    }

    pub fn gaps(self) -> Vec<EdgeGap> {
        // A network takes a while to forward a feed that was already running when it was joined.
        let was_running =
            self.held.iter().any(|it| it.stretch.first.send_ns < self.earliest_ns(it));
        let join_ns = if was_running && self.listen.began_with_join { JOIN_NS.into() } else { 0 };
        let mut pieces: Vec<_> =
            self.held.iter().filter_map(|it| Some((it, self.numbers(it, join_ns)?))).collect();
        pieces.sort_by_key(|(it, seqs)| {
            let Stretch { first, last, .. } = it.stretch;
            (first.send_ns, it.run.first_seq, last.send_ns, *seqs, first.latency_ns)
        });

        let is_same_era = |(a, _): &(&Held, _), (b, _): &(&Held, _)| {
            let is_later = b.stretch.first.send_ns > a.stretch.last.send_ns;
            let went_back = b.run.first_seq < a.run.first_seq
                || (is_later && b.run.first_seq <= a.run.last_seq);
            a.run.reset_count == b.run.reset_count && !went_back
        };
        let mut all = Vec::<Missing<'_>>::new();
        for era in pieces.chunk_by(is_same_era) {
            let earlier = all.len();
            for &(held, (from, to)) in era {
                let sent_ns = (held.stretch.first.send_ns, held.stretch.last.send_ns);
                match all[earlier..].last_mut().filter(|it| from <= it.to.saturating_add(1)) {
                    Some(it) => {
                        (it.from, it.to) = (it.from.min(from), it.to.max(to));
                        it.sent_ns.1 = it.sent_ns.1.max(sent_ns.1);
                        it.last = std::cmp::max_by_key(it.last, held, |it| it.stretch.last);
                        it.holders.insert(held.holder);
                    }
                    None => {
                        let holders = BTreeSet::from([held.holder]);
                        all.push(Missing { from, to, sent_ns, first: held, last: held, holders });
                    }
                }
            }
        }
        let mut ends = BTreeMap::<_, Ends>::new();
        for held @ Held { holder, stretch, .. } in &self.held {
            let Ends { before, after } = ends.entry(*holder).or_default();
            *before =
                self.continues(held).then_some(stretch.first).into_iter().chain(*before).min();
            *after = self.leads_in(held).then_some(stretch.last).max(*after);
        }
        all.into_iter().filter_map(|it| self.rule(it, &ends)).collect()
    }

    /// Whether the send times of `held` say when it was due. They do not if a clock has stepped
    /// since the arrival that the latency is taken from. That shows against this vantage's own
    /// clock, or, if the two disagree, against the holder's at that arrival.
    fn places_end(&self, held: &Held, ends: &BTreeMap<usize, Ends>) -> bool {
        let holders = ends[&held.holder].before.map(|it| it.latency_ns);
        holders
            .into_iter()
            .chain([self.latencies_ns(held).1])
            .any(|ns| agrees(held.stretch.last, ns))
    }

    /// Likewise before the arrival.
    fn places_start(&self, held: &Held, ends: &BTreeMap<usize, Ends>) -> bool {
        let holders = ends[&held.holder].after.map(|it| it.latency_ns);
        holders
            .into_iter()
            .chain([self.latencies_ns(held).0])
            .any(|ns| agrees(held.stretch.first, ns))
    }

    fn rule(&self, missing: Missing<'_>, ends: &BTreeMap<usize, Ends>) -> Option<EdgeGap> {
        let Missing { from, to, sent_ns, first, last, holders } = missing;
        let latencies_ns = (self.latencies_ns(first).0, self.latencies_ns(last).1);
        let Listen { from_ns, to_ns, .. } = self.listen;
        let from_ns =
            self.start_ns().unwrap_or(from_ns.max(sent_ns.0 + latencies_ns.0 - JITTER_NS));
        let to_ns = self.end_ns().unwrap_or(to_ns.min(sent_ns.1 + latencies_ns.1 + JITTER_NS));
        let (from_ns, to_ns) = (from_ns.min(to_ns), from_ns.max(to_ns));
        let is_unplaced = self.start_ns().is_none() && !self.places_start(first, ends)
            || self.end_ns().is_none() && !self.places_end(last, ends);
        let unless_troubled =
            if is_unplaced { Reason::UncertainSeries } else { Reason::HeldElsewhere };
        let reason = self.port.trouble(from_ns, to_ns).unwrap_or(unless_troubled);
        // A capture that has nothing of a stream was probably filtered to leave it out.
        if reason == Reason::IncompleteCapture && self.before.or(self.after).is_none() {
            return None;
        }
        let (run, count) = (&first.run, (to - from).saturating_add(1));
        let row = GapRow {
            feed: if self.port.feed.is_empty() { &run.feed } else { &self.port.feed }.clone(),
            port_role: self.port.role,
            group_addr: run.group_addr,
            source_addr: run.source_addr,
            channel_id: run.channel_id,
            dst_port: run.dst_port,
            reset_count: run.reset_count,
            era_index: 0,
            era_anchor_ts: time(from_ns),
            anchor_certain: false,
            missing_from: from,
            missing_to: to,
            missing_count: count,
            reference_seqs: count,
            before_ts: time(from_ns),
            after_ts: time(to_ns),
            sent_from_ts: None,
            sent_to_ts: None,
            admitted_recorder: 0,
            admitted_scope: None,
            unexplained_count: Some(if reason == Reason::Blind { 0 } else { count }),
            interface_drops: None,
            seen_elsewhere: Some(true),
            on_redundant_path: None,
            verdict: reason.verdict(),
            reason,
            clean: reason == Reason::HeldElsewhere,
            before_send_ts: time(sent_ns.0),
            after_send_ts: time(sent_ns.1),
            shared_counter: run.shared_counter,
            host_evidence: Default::default(),
            spare_overruns: None,
        };
        Some(EdgeGap { vantage: self.vantage, row, seen_at: holders.into_iter().collect() })
    }
}
