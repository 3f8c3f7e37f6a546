//! One publisher's channel: its ports, and whether it numbers them from one counter.

use std::net::Ipv4Addr;
use std::sync::Arc;

use dz_schemas::{CoverageRow, EraRow, GapRow, Reason, RunRow, Time};
use dz_wire::{DropScope, Header, PortRole};
use serde::{Deserialize, Serialize};

use super::Findings;
use super::era::{Era, Hole, Mark};
use super::evidence::Ruling;
use super::series::{Event, Moment, Series};

/// The score from which the ports count as sharing a counter.
const SHARED_FROM: i8 = 2;
/// At or below this, the shared reading is not worth keeping up.
const SEPARATE_FROM: i8 = -8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct ChannelKey {
    pub source_addr: Ipv4Addr,
    pub group_addr: Ipv4Addr,
    pub channel_id: u8,
}

/// One port's arrivals in the object being read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct PortArrivals {
    pub count: u64,
    pub first_seq: u64,
    pub last_seq: u64,
    /// A bit for each value.
    pub reset_counts: [u64; 4],
    duplicates: u64,
    reordered: u64,
    late: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Port {
    pub number: u16,
    pub role: PortRole,
    pub series: Series,
    pub tally: PortArrivals,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Channel {
    pub key: ChannelKey,
    pub feed: Arc<str>,
    pub ports: Vec<Port>,
    /// All ports as one series, kept up beside theirs until that is plainly wrong.
    pub joint: Option<Series>,
    /// Rises when the numbers run on across a change of port, and falls when they go back.
    score: i8,
    /// Of the latest arrival: its port's index, its number and its Reset Count.
    pub latest: (usize, u64, u8),
}

/// One of a channel's series: a port's, or with `None` the joint one.
pub(super) type Which = Option<usize>;

impl Channel {
    pub fn new(key: ChannelKey, feed: Arc<str>) -> Self {
        Self { key, feed, ports: Vec::new(), joint: None, score: 0, latest: (0, 0, 0) }
    }

    pub fn add_port(&mut self, number: u16, role: PortRole) -> usize {
        if let [only] = &self.ports[..] {
            self.joint = Some(only.series.clone());
        }
        self.ports.push(Port {
            number,
            role,
            series: Series::default(),
            tally: PortArrivals::default(),
        });
        self.ports.len() - 1
    }

    /// Weighs an arrival on another port than the latest.
    pub fn changed_port(&mut self, port: usize, header: Header<'_>) {
        let (seq, reset_count) = (header.sequence(), header.reset_count());
        let (_, latest_seq, latest_reset) = self.latest;
        let is_current = |era: &&Era| era.reset_count == reset_count;
        let own = self.ports[port].series.eras.last().filter(is_current);
        let joint = self.joint.as_ref().and_then(|it| it.eras.last()).filter(is_current);
        let weight = match seq.checked_sub(latest_seq) {
            _ if reset_count != latest_reset => 0,
            Some(1) => 1,
            // It counts only if this port's own numbers stepped over the other's.
            Some(2..) => own.is_some_and(|era| era.high.seq < latest_seq).into(),
            // Out of order, into the very place that the ports left for it: a step in and one out.
            None if joint.is_some_and(|era| era.awaits(seq, header.send_ns())) => 2,
            _ => -4,
        };
        self.score = (self.score + weight).clamp(2 * SEPARATE_FROM, 64);
        match self.score {
            ..=SEPARATE_FROM => self.joint = None,
            0.. => drop(self.joint.get_or_insert_default()),
            _ => {}
        }
    }

    pub fn doubt_anchors(&mut self) {
        for which in self.all() {
            self.series_mut(which).eras.iter_mut().for_each(|era| era.certain = false);
        }
    }

    pub fn is_shared(&self) -> bool {
        self.score >= SHARED_FROM
    }

    /// Whether this series is the one whose gaps are real.
    pub fn believes(&self, which: Which) -> bool {
        which.is_none() == self.is_shared()
    }

    pub fn all(&self) -> impl Iterator<Item = Which> + use<> {
        (0..self.ports.len()).map(Some).chain(self.joint.is_some().then_some(None))
    }

    pub fn series(&self, which: Which) -> &Series {
        which.map_or(self.joint.as_ref(), |at| Some(&self.ports[at].series)).expect("listed")
    }

    pub fn series_mut(&mut self, which: Which) -> &mut Series {
        which.map_or(self.joint.as_mut(), |at| Some(&mut self.ports[at].series)).expect("listed")
    }

    /// The port that a series is reported under.
    pub fn port(&self, which: Which) -> &Port {
        let first = || self.ports.iter().min_by_key(|port| (port.role, port.number));
        which.map_or_else(first, |at| self.ports.get(at)).expect("a channel has a port")
    }

    /// Lets `step` change a series, and records what came of it. Returns how far out of order
    /// anything was.
    pub fn step(
        &mut self,
        which: Which,
        out: &mut Findings,
        step: impl FnOnce(&mut Series, &mut Vec<Event>),
    ) -> u64 {
        let (mut events, mut reach) = (std::mem::take(&mut out.events), 0);
        step(self.series_mut(which), &mut events);
        for event in events.drain(..) {
            match event {
                Event::Reordered(by) if self.believes(which) => reach = reach.max(by),
                Event::Late { reset_count, mark } => {
                    out.runs.extend(self.run_row(which, reset_count, (mark, mark)));
                }
                _ => {}
            }
            let ChannelKey { source_addr, group_addr, channel_id } = self.key;
            let Some(port) = which.map(|at| &mut self.ports[at]) else { continue };
            match event {
                Event::Era { reset_count, mark, certain, continuation } => out.eras.push(EraRow {
                    feed: self.feed.clone(),
                    source_addr,
                    channel_id,
                    dst_port: port.number,
                    anchor_ts: Time(mark.recv_ns),
                    anchor_seq: mark.seq,
                    reset_count,
                    anchor_certain: certain,
                    continuation,
                    group_addr,
                }),
                Event::Reordered(_) => port.tally.reordered += 1,
                Event::Late { .. } => port.tally.late += 1,
                Event::Duplicate => port.tally.duplicates += 1,
            }
        }
        out.events = events;
        reach
    }

    pub fn take(
        &mut self,
        which: Which,
        reset: u8,
        mark: Mark,
        at: Moment,
        out: &mut Findings,
    ) -> u64 {
        self.step(which, out, |series, events| series.take(reset, mark, at, events))
    }

    pub fn run_row(&self, which: Which, reset_count: u8, run: (Mark, Mark)) -> Option<RunRow> {
        let (ChannelKey { source_addr, group_addr, channel_id }, (first, last)) = (self.key, run);
        self.believes(which).then(|| RunRow {
            feed: self.feed.clone(),
            group_addr,
            source_addr,
            channel_id,
            dst_port: self.port(which).number,
            reset_count,
            first_seq: first.seq,
            last_seq: last.seq,
            first_ts: Time(first.recv_ns),
            last_ts: Time(last.recv_ns),
            first_send_ts: Time(first.send_ns),
            last_send_ts: Time(last.send_ns),
        })
    }

    pub fn gap_row(
        &self,
        (which, era): (Which, &Era),
        hole: &Hole,
        ruling: Ruling,
        (reference_seqs, admitted_scope): (u64, Option<DropScope>),
    ) -> GapRow {
        let (ChannelKey { source_addr, group_addr, channel_id }, port) =
            (self.key, self.port(which));
        // Below the first arrival, the numbers may have come before anyone was listening.
        let precedes_watch = hole.after.seq <= era.anchor.seq && !era.certain;
        let uncertain = precedes_watch || self.score == SHARED_FROM - 1 || era.doubts(hole);
        let reason = match ruling.reason {
            Reason::SingleSite | Reason::InterfaceOverruns if uncertain => Reason::UncertainSeries,
            reason => reason,
        };
        // The `era` table lists each port's eras, so a joint one goes by its port's anchor.
        let is_same = |it: &&Era| {
            it.reset_count == era.reset_count && it.anchor.position >= era.anchor.position
        };
        let listed =
            port.series.eras.iter().find(is_same).filter(|_| which.is_none()).unwrap_or(era);
        let is_ours = matches!(reason, Reason::Blind | Reason::HostLoss);
        let explained = if is_ours { u64::MAX } else { ruling.admitted };
        GapRow {
            feed: self.feed.clone(),
            port_role: port.role,
            group_addr,
            source_addr,
            channel_id,
            dst_port: port.number,
            reset_count: era.reset_count,
            era_index: era.index,
            era_anchor_ts: Time(listed.anchor.recv_ns),
            anchor_certain: era.certain,
            missing_from: hole.before.seq + 1,
            missing_to: hole.after.seq - 1,
            missing_count: hole.count(),
            reference_seqs,
            before_ts: Time(hole.before.recv_ns),
            after_ts: Time(hole.after.recv_ns),
            sent_from_ts: None,
            sent_to_ts: None,
            admitted_recorder: ruling.admitted,
            admitted_scope,
            unexplained_count: Some(hole.count().saturating_sub(explained)),
            interface_drops: Some(ruling.interface_drops),
            seen_elsewhere: None,
            on_redundant_path: None,
            verdict: reason.verdict(),
            reason,
            clean: reason == Reason::SingleSite,
            before_send_ts: Time(hole.before.send_ns),
            after_send_ts: Time(hole.after.send_ns),
            shared_counter: which.is_none(),
            host_evidence: match ruling.host_evidence.as_str() {
                "" => Arc::default(),
                text => text.into(),
            },
            spare_overruns: ruling.spare_overruns,
        }
    }

    /// Rows for the ports that the object has anything of. `totals` is of the whole object.
    pub fn take_coverage(&mut self, totals: &super::Totals, out: &mut Vec<CoverageRow>) {
        let (ChannelKey { source_addr, group_addr, channel_id }, shared_counter) =
            (self.key, self.is_shared());
        for port in self.ports.iter_mut().filter(|port| port.tally.count > 0) {
            let tally = std::mem::take(&mut port.tally);
            let seen = |it: &u8| tally.reset_counts[usize::from(it / 64)] >> (it % 64) & 1 == 1;
            out.push(CoverageRow {
                feed: self.feed.clone(),
                source_addr,
                channel_id,
                dst_port: port.number,
                start_ts: Time(totals.start_ns),
                end_ts: Time(totals.end_ns),
                first_seq: tally.first_seq,
                last_seq: tally.last_seq,
                datagram_count: tally.count,
                reset_counts_seen: (0..=u8::MAX).filter(seen).collect(),
                capture_drop_total: totals.capture_drops,
                interface_drop_total: totals.interface_drops,
                group_addr,
                duplicate_count: tally.duplicates,
                reordered_count: tally.reordered,
                late_count: tally.late,
                shared_counter,
                untracked_count: totals.untracked,
            });
        }
    }
}
