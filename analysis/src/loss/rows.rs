//! Turns the engine's facts into rows, and gives each gap its vantage's own verdict.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::sync::Arc;

use dz_schemas::{CoverageRow, EraRow, GapRow, ListeningRow, Reason, RunRow, Time, Waypoint};
use dz_sequence::{ChannelKey, Fact, Gap, Listener, Mark, OpenGap, Placements, Stream};
use dz_wire::{DropScope, PortRole};
use serde::{Deserialize, Serialize};

use super::cover::Claim;
use super::evidence::{Evidence, SURPLUS_REACH};
use super::listening::Listening;
use super::ruling::{Case, Ruling};
use super::wrapping::{push_gap, push_run};

/// Rows that are final. The caller takes them whenever it likes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    pub eras: Vec<EraRow>,
    pub runs: Vec<RunRow>,
    pub gaps: Vec<GapRow>,
    pub coverage: Vec<CoverageRow>,
    pub listening: Vec<ListeningRow>,
}

impl Findings {
    pub fn append(&mut self, mut other: Self) {
        if self.gaps.is_empty() && self.runs.is_empty() {
            std::mem::swap(self, &mut other);
        }
        self.eras.append(&mut other.eras);
        self.runs.append(&mut other.runs);
        self.gaps.append(&mut other.gaps);
        self.coverage.append(&mut other.coverage);
        self.listening.append(&mut other.listening);
    }
}

/// Of the object being read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Totals {
    pub start_ns: u64,
    pub end_ns: u64,
    pub capture_drops: u64,
    pub interface_drops: u64,
    pub untracked: u64,
    /// Of the latest arrival.
    #[serde(default)]
    pub last_ns: u64,
}

/// What the vantage has declared, and what its rows say besides the facts.
#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct Vantage {
    pub evidence: Evidence,
    pub drop_scope: Option<DropScope>,
    pub totals: Totals,
    pub listening: Listening,
    pub joined: Vec<(PortRole, Ipv4Addr, u16)>,
    #[serde(skip)]
    pub lists_only_late_runs: bool,
    /// Of the gaps that are closing.
    #[serde(skip)]
    rulings: VecDeque<Ruling>,
}

pub(super) struct RowWriter<'a> {
    pub vantage: &'a mut Vantage,
    pub findings: &'a mut Findings,
    pub placements: &'a mut Option<Placements>,
}

fn send_time(mark: &Mark) -> Time {
    Time(mark.send_ns.unwrap_or(0))
}

impl Listener for RowWriter<'_> {
    fn fact(&mut self, stream: Stream<'_>, fact: &Fact) {
        let ChannelKey { source_addr, group_addr, channel_id, .. } = stream.channel;
        let (dst_port, totals) = (stream.port, &self.vantage.totals);
        let mask = stream.protocol.number_mask();
        match *fact {
            Fact::Placed(_) => self.placements.iter_mut().for_each(|it| it.fact(stream, fact)),
            Fact::Era { session, anchor, certain, continuation } => {
                self.findings.eras.push(EraRow {
                    feed: stream.feed.clone(),
                    source_addr,
                    channel_id,
                    dst_port,
                    anchor_ts: Time(anchor.recv_ns),
                    anchor_seq: anchor.seq & mask,
                    reset_count: session as u8,
                    anchor_certain: certain,
                    continuation,
                    group_addr,
                })
            }
            Fact::Held { .. } if self.vantage.lists_only_late_runs => {}
            // Heartbeats hold no number.
            Fact::Held { first, last, .. } if last.count == 0 && last.seq <= first.seq => {}
            Fact::HeldAlone { mark, .. } if mark.count == 0 => {}
            Fact::Held { session, ref first, ref last, ref waypoints } => push_run(
                &mut self.findings.runs,
                run_row(stream, session, [first, last], waypoints),
                mask,
            ),
            Fact::HeldAlone { session, ref mark } => {
                push_run(&mut self.findings.runs, run_row(stream, session, [mark; 2], &[]), mask)
            }
            Fact::Unaccounted { from_ns, to_ns } => {
                self.vantage.listening.trouble(Reason::UncertainSeries, from_ns, to_ns)
            }
            Fact::Gap(ref gap) => {
                let ruling = self.vantage.rulings.pop_front().expect("one for each that closes");
                let row = gap_row(stream, gap, ruling, self.vantage.drop_scope);
                push_gap(&mut self.findings.gaps, row, mask);
            }
            Fact::Arrivals(ref arrivals) => self.findings.coverage.push(CoverageRow {
                feed: stream.feed.clone(),
                source_addr,
                channel_id,
                dst_port,
                start_ts: Time(totals.start_ns),
                end_ts: Time(totals.end_ns),
                first_seq: arrivals.first_seq & mask,
                last_seq: arrivals.last_seq & mask,
                datagram_count: arrivals.count,
                reset_counts_seen: arrivals.sessions().collect(),
                capture_drop_total: totals.capture_drops,
                interface_drop_total: totals.interface_drops,
                group_addr,
                duplicate_count: arrivals.duplicates,
                reordered_count: arrivals.reordered,
                late_count: arrivals.late,
                shared_counter: stream.shares_counter,
                untracked_count: totals.untracked,
            }),
        }
    }

    fn gaps_closing<'a>(&mut self, open: impl Iterator<Item = OpenGap<'a>>, slot: u64, reach: u64) {
        let evidence = &mut self.vantage.evidence;
        // A gap that stays open matters only as a rival for the counted drops.
        let is_contested = evidence.has_counts();
        let case = |OpenGap { hole, role, closes_now }| {
            let (a, b) = (hole.before.recv_ns, hole.after.recv_ns);
            let claim = Claim { range: hole.slots, count: hole.count(), role, due: closes_now };
            Case { claim, times_ns: (a.min(b), a.max(b)) }
        };
        let cases: Vec<_> = open.filter(|it| it.closes_now || is_contested).map(case).collect();
        if cases.iter().any(|case| case.claim.due) {
            self.vantage.rulings = evidence.judge(&cases, slot, reach).into();
        }
    }

    fn checked(&mut self, pins: impl Iterator<Item = u64>, position: u64, reach: u64) {
        if self.vantage.evidence.is_crowded() {
            let recent_slot = position.saturating_sub(reach.max(SURPLUS_REACH));
            self.vantage.evidence.compact(pins.collect(), recent_slot);
        }
    }
}

fn run_row(
    stream: Stream<'_>,
    session: u64,
    [first, last]: [&Mark; 2],
    waypoints: &[dz_sequence::Waypoint],
) -> RunRow {
    let ChannelKey { source_addr, group_addr, channel_id, .. } = stream.channel;
    let waypoints = waypoints.iter().map(|it| Waypoint { seq: it.seq, send_ts: Time(it.send_ns) });
    RunRow {
        feed: stream.feed.clone(),
        group_addr,
        source_addr,
        channel_id,
        dst_port: stream.port,
        reset_count: session as u8,
        first_seq: first.seq,
        last_seq: last.end().saturating_sub(1).max(first.seq),
        first_ts: Time(first.recv_ns),
        last_ts: Time(last.recv_ns),
        first_send_ts: send_time(first),
        last_send_ts: send_time(last),
        shared_counter: stream.shares_counter,
        waypoints: waypoints.collect(),
    }
}

fn gap_row(stream: Stream<'_>, gap: &Gap, ruling: Ruling, scope: Option<DropScope>) -> GapRow {
    let (ChannelKey { source_addr, group_addr, channel_id, .. }, hole) = (stream.channel, gap.hole);
    let reason = match ruling.reason {
        _ if gap.closed_early => Reason::Capped,
        Reason::SingleSite | Reason::InterfaceOverruns if gap.doubtful => Reason::UncertainSeries,
        reason => reason,
    };
    let is_ours = matches!(reason, Reason::Blind | Reason::HostLoss);
    let explained = if is_ours { u64::MAX } else { ruling.admitted };
    let (missing_from, missing_to) = hole.missing();
    GapRow {
        feed: stream.feed.clone(),
        port_role: stream.role,
        group_addr,
        source_addr,
        channel_id,
        dst_port: stream.port,
        reset_count: gap.session as u8,
        era_index: gap.era,
        era_anchor_ts: Time(gap.era_anchor_ns),
        anchor_certain: gap.era_certain,
        missing_from,
        missing_to,
        missing_count: hole.count(),
        reference_seqs: gap.spanned,
        before_ts: Time(hole.before.recv_ns),
        after_ts: Time(hole.after.recv_ns),
        sent_from_ts: None,
        sent_to_ts: None,
        admitted_recorder: ruling.admitted,
        admitted_scope: scope,
        unexplained_count: Some(hole.count().saturating_sub(explained)),
        interface_drops: Some(ruling.interface_drops),
        seen_elsewhere: None,
        on_redundant_path: None,
        verdict: reason.verdict(),
        reason,
        clean: reason == Reason::SingleSite,
        before_send_ts: send_time(&hole.before),
        after_send_ts: send_time(&hole.after),
        shared_counter: stream.shares_counter,
        host_evidence: match ruling.host_evidence.as_str() {
            "" => Arc::default(),
            text => text.into(),
        },
        spare_overruns: ruling.spare_overruns,
    }
}
