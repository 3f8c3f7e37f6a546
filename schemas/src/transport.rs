//! The tables that say what arrived and what did not.

use std::net::Ipv4Addr;
use std::sync::Arc;

use dz_wire::{ChannelInstance, DropScope, PortRole, StampKind};
use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoStaticStr};

use crate::Time;
use crate::table::table;

/// Whose loss it was.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumIter,
    IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Recorder,
    Upstream,
    Path,
    Publisher,
    Unverifiable,
}

/// Why a gap has its verdict.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    EnumIter,
    IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    Blind,
    OwnLoss,
    InterfaceOverruns,
    HeldElsewhere,
    MissedEverywhere,
    PartialOwnLoss,
    IncompleteCapture,
    NearOwnLoss,
    UncertainSeries,
    Capped,
    ArrivedLate,
    SiteWithholds,
    SingleSite,
    HostLoss,
    HostDrops,
    InterfaceDrops,
    InterfaceErrors,
    IpDiscards,
    MembershipLapsed,
    CorruptDatagram,
    Offload,
    HostUnwatched,
}

impl Reason {
    pub fn verdict(self) -> Verdict {
        match self {
            Self::Blind | Self::OwnLoss | Self::HostLoss => Verdict::Recorder,
            Self::InterfaceOverruns => Verdict::Upstream,
            Self::HeldElsewhere => Verdict::Path,
            Self::MissedEverywhere => Verdict::Publisher,
            _ => Verdict::Unverifiable,
        }
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::Blind => "the recorder was not listening, or its object is gone",
            Self::OwnLoss => "the recorder's declared drops cover it",
            Self::InterfaceOverruns => "the network device's overruns cover it",
            Self::HeldElsewhere => "another recorder, or another line, received it",
            Self::MissedEverywhere => "every site was listening cleanly, and none received it",
            Self::PartialOwnLoss => {
                "the recorder dropped some, which may not be all that was missing"
            }
            Self::IncompleteCapture => "this capture cannot prove that something did not arrive",
            Self::NearOwnLoss => "a loss of the recorder's own may have fallen here",
            Self::UncertainSeries => "the numbering here is not established",
            Self::Capped => "too many gaps were open to wait for late arrivals",
            Self::ArrivedLate => "it arrived here, over 5 s late",
            Self::SiteWithholds => "another site records this instance, and cannot say",
            Self::SingleSite => "not the recorder's loss; it takes a second site to say whose",
            Self::HostLoss => "it reached the host's NIC, and the host dropped it",
            Self::HostDrops => "the host dropped packets that its NIC had received, maybe these",
            Self::InterfaceDrops => "a device's rx_dropped or overrun counter could explain some",
            Self::InterfaceErrors => "a device's rx_errors counter could explain some",
            Self::IpDiscards => {
                "the host's Ip InReceives outran InDelivers, as a firewall makes it"
            }
            Self::MembershipLapsed => "traffic came back when the recorder renewed its membership",
            Self::CorruptDatagram => "a datagram came here with a bad checksum",
            Self::Offload => "offload joined datagrams that cannot be told apart",
            Self::HostUnwatched => "the host could have dropped it where the recorder cannot see",
        }
    }
}

table! {
    /// One arrival that has a number, duplicates included.
    #[derive(Clone, Debug)]
    DatagramRow<'a> in "datagram"
    by [source_addr, channel_id, dst_port, sequence_number, site, recv_ts, recorder, feed,
        group_addr, reset_count, copy_index]
    on recv_ts, Same, ttl Some(2);
    recv_ts: Time,
    send_ts: Time = "On the publisher's clock.",
    recv_ts_kind: StampKind,
    source_addr: Ipv4Addr,
    channel_id: u8,
    dst_port: u16,
    feed: &'a str,
    port_role: PortRole,
    group_addr: Ipv4Addr,
    sequence_number: u64,
    reset_count: u8,
    segment_seq,
    payload_len: u16,
    wire_payload_len: u32,
    drop_delta: u32 = "The recorder's drops just before this arrival.",
    site,
    recorder,
    env,
    drop_scope,
    object_key,
    object_sha256,
    derivation,
    copy_index: u16 = "Tells apart copies that arrived with the same stamp; 0 for the first.",
}

table! {
    /// One era of one instance, as one object saw it.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    EraRow in "era"
    by [site, recorder, source_addr, channel_id, dst_port, anchor_ts, feed, group_addr, reset_count]
    on anchor_ts, Retractable, ttl None;
    site,
    recorder,
    feed: Arc<str>,
    source_addr: Ipv4Addr,
    channel_id: u8,
    dst_port: u16,
    anchor_ts: Time = "The era's first arrival in this object.",
    anchor_seq: u64,
    reset_count: u8,
    segment_seq,
    anchor_certain: bool = "Nothing that came before the anchor went unwatched.",
    continuation: bool = "The era began in an earlier object.",
    object_key,
    object_sha256,
    derivation,
    group_addr: Ipv4Addr,
}

table! {
    /// One instance's arrivals in one object.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    CoverageRow in "segment_coverage"
    by [source_addr, channel_id, dst_port, segment_seq, site, recorder, start_ts, feed, group_addr]
    on start_ts, Retractable, ttl None;
    site,
    recorder,
    env,
    feed: Arc<str>,
    source_addr: Ipv4Addr,
    channel_id: u8,
    dst_port: u16,
    segment_seq,
    start_ts: Time = "The least and greatest receive time of the whole object.",
    end_ts: Time,
    first_seq: u64 = "By arrival, across resets.",
    last_seq: u64,
    datagram_count: u64,
    reset_counts_seen: Vec<u8>,
    capture_drop_total: u64 = "Of this object alone.",
    interface_drop_total: u64,
    drop_scope,
    roles_joined,
    object_key,
    object_sha256,
    derivation,
    build_version,
    build_commit,
    config_hash,
    group_addr: Ipv4Addr,
    duplicate_count: u64,
    reordered_count: u64,
    late_count: u64 = "Arrivals whose gap had already closed.",
    shared_counter: bool = "The publisher numbers this port and another from one counter.",
    untracked_count: u64 = "The object's datagrams of instances beyond the cap.",
}

table! {
    /// A run of numbers that all arrived: the proof that a vantage holds them.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    RunRow in "sequence_run"
    by [source_addr, channel_id, dst_port, first_ts, first_seq, last_seq, site, recorder, feed,
        group_addr, reset_count]
    on first_ts, Retractable, ttl None;
    site,
    recorder,
    feed: Arc<str>,
    group_addr: Ipv4Addr,
    source_addr: Ipv4Addr,
    channel_id: u8,
    dst_port: u16,
    reset_count: u8,
    first_seq: u64,
    last_seq: u64,
    first_ts: Time,
    last_ts: Time,
    first_send_ts: Time,
    last_send_ts: Time,
    object_key,
    derivation,
    shared_counter: bool,
    waypoints: Vec<Waypoint> = "About one for each second, by which part of the run is placed in time.",
}

/// A number whose send time is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waypoint {
    pub seq: u64,
    pub send_ts: Time,
}

/// What a vantage knows of a stretch of its time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Listened {
    /// All that came then has its rows.
    Listening,
    /// It had just joined the group.
    Joining,
    /// Every drop in the host then is stated as a trouble.
    Watched,
    /// A datagram may have been lost at the vantage then.
    Trouble(Reason),
}

impl Listened {
    pub fn name(self) -> &'static str {
        match self {
            Self::Listening => "listening",
            Self::Joining => "joining",
            Self::Watched => "watched",
            Self::Trouble(reason) => reason.into(),
        }
    }
}

table! {
    /// A stretch of a vantage's time. It lets numbers be missing where no arrival follows them.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    ListeningRow in "listening"
    by [site, recorder, feed, to_ts, from_ts, state]
    on to_ts, Retractable, ttl None;
    site,
    recorder,
    env,
    feed: Arc<str>,
    state: Listened,
    from_ts: Time,
    to_ts: Time,
    ports: Vec<(PortRole, Ipv4Addr, u16)> = "Those that were joined, or heard.",
    object_key,
    derivation,
}

table! {
    /// A run of numbers that did not arrive.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    GapRow in "sequence_gap"
    by [source_addr, channel_id, dst_port, before_ts, missing_from, site, recorder, feed,
        group_addr, reset_count]
    on before_ts, Retractable, ttl None;
    site,
    recorder,
    env,
    feed: Arc<str>,
    port_role: PortRole,
    group_addr: Ipv4Addr,
    source_addr: Ipv4Addr,
    channel_id: u8,
    dst_port: u16,
    reset_count: u8,
    era_index: u32 = "The era's ordinal at this vantage, from 1.",
    era_anchor_ts: Time = "The era's first arrival, in whichever object that was.",
    anchor_certain: bool,
    missing_from: u64,
    missing_to: u64,
    missing_count: u64,
    reference_seqs: u64 = "Numbers that the instance's eras had spanned when the gap closed.",
    before_ts: Time = "The arrival of `missing_from - 1`.",
    after_ts: Time = "The arrival of `missing_to + 1`.",
    sent_from_ts: Option<Time> = "Null until the sites are compared.",
    sent_to_ts: Option<Time>,
    admitted_recorder: u64 = "The recorder's declared drops that touch the gap.",
    admitted_scope: Option<DropScope>,
    unexplained_count: Option<u64> = "What is left if all of those drops were this gap's.",
    interface_drops: Option<u64>,
    seen_elsewhere: Option<bool> = "Null until the sites are compared.",
    on_redundant_path: Option<bool> = "Always null: another publisher's numbers prove nothing.",
    verdict: Verdict,
    object_key,
    derivation,
    reason: Reason,
    clean: bool = "The vantage proves that the numbers did not reach its host.",
    before_send_ts: Time = "The neighbours' send times, by which other sites find the era.",
    after_send_ts: Time,
    shared_counter: bool,
    #[serde(default)]
    host_evidence: Arc<str> = "The host's counters that rose then, and what was not watched.",
    #[serde(default)]
    spare_overruns: Option<u64> = "If the NIC overran then: how many this feed's gaps leave over.",
}

macro_rules! instance {
    ($($row:ty),*) => {$(
        impl $row {
            pub fn instance(&self) -> ChannelInstance {
                let Self { source_addr, channel_id, dst_port, .. } = *self;
                ChannelInstance { source_addr, channel_id, dst_port }
            }
        }
    )*};
}

instance!(EraRow, CoverageRow, RunRow, GapRow);
