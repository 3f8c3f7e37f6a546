//! The tables that say what the market was. A real value is raw × 10^exponent.

use dz_wire::{PortRole, StampKind};
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use crate::table::table;
use crate::{Addr, Time};

/// Why a book cannot be believed.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    Display,
    IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Uncertainty {
    None,
    Gap,
    Blind,
    /// Its deltas ran on, but a reset or a new listing may have gone unseen.
    Unconfirmed,
    /// The instant that was asked for is after the end of the input. No row has this.
    NotCovered,
    InstrumentReset,
    NewEra,
    #[default]
    NoAnchor,
}

table! {
    /// One message about one instrument. What its type does not have is null.
    #[derive(Clone, Debug, Default)]
    EventRow<'a> in "event"
    by [channel_id, instrument_id, sequence_number, message_index, source_addr, dst_port, site,
        recorder, recv_ts, feed, group_addr]
    on recv_ts, Same, ttl Some(2);
    recv_ts: Time,
    send_ts: Time,
    upstream_ts: Option<Time> = "The message's own time.",
    recv_ts_kind: StampKind,
    site,
    recorder,
    env,
    feed: &'a str,
    port_role: PortRole,
    source_addr: Addr,
    channel_id: u8,
    dst_port: u16,
    sequence_number: u64,
    reset_count: u8,
    segment_seq,
    message_index: u8,
    source_id: u16,
    instrument_id: u32,
    symbol: &'a str,
    price_exp: Option<i8>,
    qty_exp: Option<i8>,
    per_instrument_seq: Option<u32>,
    message_type: &'a str,
    side_raw: Option<u8>,
    action_raw: Option<u8>,
    reason_raw: Option<u8>,
    flags_raw: Option<u8>,
    price_raw: Option<i64>,
    qty_raw: Option<u64>,
    order_count: Option<u16>,
    level_index: Option<u16>,
    bid_px_raw: Option<i64>,
    bid_qty_raw: Option<u64>,
    bid_source_count: Option<u16>,
    ask_px_raw: Option<i64>,
    ask_qty_raw: Option<u64>,
    ask_source_count: Option<u16>,
    trade_id: Option<u64>,
    cumulative_volume: Option<u64>,
    snapshot_id: Option<u32>,
    anchor_seq: Option<u64>,
    total_levels: Option<u32>,
    levels_seen: Option<u32>,
    depth_bound: Option<u32>,
    book_levels_after: u32,
    status_after: &'a str,
    object_key,
    object_sha256,
    derivation,
    datagram_index: u64 = "Among the arrivals of the object that it came in.",
    group_addr: Addr,
    undefined: bool = "No definition was in force, so the symbol is empty and the exponents are null.",
    venue_update_id: Option<u32>,
    order_id: Option<u64>,
    client_order_id: String = "In hex, as the account is.",
    account: String = "The signer, or the liquidated user.",
    action_tag: Option<u64>,
    trigger_px_raw: Option<i64>,
    method_raw: Option<u8>,
    window_ms: Option<u32>,
    due_ts: Option<Time> = "When a midpoint was computed, funding is next due, or a strike is fixed.",
    mark_px_raw: Option<i64>,
    oracle_px_raw: Option<i64>,
    prev_day_px_raw: Option<i64>,
    open_interest_raw: Option<u64>,
    day_notional_raw: Option<u64>,
    funding_raw: Option<i64>,
    predicted_funding_raw: Option<i64>,
    premium_raw: Option<i64>,
    funding_interval_hours: Option<u8>,
    strike_exp: Option<i8>,
    lower_bound_raw: Option<i64>,
    upper_bound_raw: Option<i64>,
}

table! {
    /// One statement of an instrument's definition, from when it was first made in its era.
    #[derive(Clone, Debug)]
    InstrumentRow<'a> in "instrument"
    by [channel_id, instrument_id, from_sequence, source_addr, dst_port, site, recorder, feed,
        group_addr, first_seen_ts]
    on first_seen_ts, LastSeen, ttl None;
    site,
    recorder,
    env,
    feed: &'a str,
    port_role: PortRole,
    source_addr: Addr,
    channel_id: u8,
    dst_port: u16,
    source_id: u16,
    instrument_id: u32,
    from_sequence: u64,
    reset_count: u8,
    symbol: String,
    price_exp: i8,
    qty_exp: i8,
    contract_value: u64,
    first_seen_ts: Time,
    last_seen_ts: Time,
    manifest_seq: Option<u16>,
    declared_count: Option<u32> = "Of the channel's latest valid manifest.",
    object_key,
    derivation,
    group_addr: Addr,
}

table! {
    /// One change of a book's top, or of its certainty.
    #[derive(Clone, Debug)]
    BookTopRow<'a> in "book_top"
    by [channel_id, instrument_id, recv_ts, sequence_number, message_index, observation, feed,
        source_addr, group_addr, dst_port, change_index]
    on recv_ts, Same, ttl Some(30);
    recv_ts: Time = "When all that led to this state had arrived.",
    send_ts: Time,
    site,
    recorder,
    env,
    feed: &'a str,
    observation,
    source_addr: Addr,
    channel_id: u8,
    dst_port: u16,
    source_id: u16,
    instrument_id: u32,
    symbol: &'a str,
    sequence_number: u64,
    message_index: u8,
    reset_count: u8,
    segment_seq,
    bid_px_raw: Option<i64>,
    bid_qty_raw: Option<u64>,
    bid_source_count: Option<u16>,
    ask_px_raw: Option<i64>,
    ask_qty_raw: Option<u64>,
    ask_source_count: Option<u16>,
    price_exp: Option<i8>,
    qty_exp: Option<i8>,
    state_key: u64,
    book_key: u64,
    from_anchor: bool,
    book_certain: bool,
    uncertain_since: Option<u64>,
    uncertain_reason: Uncertainty,
    object_key,
    derivation,
    group_addr: Addr,
    undefined: bool,
    change_index: u32 = "Orders one book's rows that share a receive time.",
    certainty_only: bool = "The top is as it was in the previous row.",
}
