//! The tables that say what a venue said. No column is a datagram's.

use std::sync::Arc;

use crate::Time;
use crate::table::table;

table! {
    /// One change of the top of a book, as the venue's own messages give it.
    #[derive(Clone, Debug)]
    VenueBookTopRow<'a> in "venue_book_top"
    by [observation, feed, symbol, recv_ts, object_key, message_index, change_index]
    on recv_ts, LatestRun, ttl Some(30);
    recv_ts: Time,
    observation,
    env,
    feed: &'a str,
    connection: &'a str,
    upstream_sid: Option<u64>,
    upstream_seq: Option<u64>,
    symbol: &'a str,
    price_exp: i8,
    qty_exp: i8,
    bid_px_raw: Option<i64>,
    bid_qty_raw: Option<u64>,
    bid_source_count: Option<u16>,
    ask_px_raw: Option<i64>,
    ask_qty_raw: Option<u64>,
    ask_source_count: Option<u16>,
    book_key: u64,
    message_index: u64 = "Among the object's messages.",
    change_index: u64 = "Among the message's rows.",
    object_key,
    object_sha256,
    segment_seq,
    run_ts: Time = "When it was derived. A later derivation of its object replaces it.",
}

table! {
    /// One derived object, with all that gave no row.
    #[derive(Clone, Debug, Default)]
    VenueObjectRow in "venue_object"
    by [observation, feed, object_key, object_sha256]
    on recv_ts_start, LatestRun, ttl None;
    recv_ts_start: Time,
    recv_ts_end: Time,
    observation,
    env,
    feed: Arc<str>,
    object_key,
    object_sha256,
    format_version: u16,
    connections: Vec<Arc<str>>,
    message_count: u64,
    refused_count: u64,
    refusals: Vec<(&'static str, u64)> = "Each reason that occurred, in order, with its count.",
    event_count: u64 = "Trades and dropped events included.",
    unpriced_count: u64 = "Events dropped for a number that is not exact.",
    unknown_instrument_count: u64 = "Events dropped for a symbol that is not listed.",
    desync_count: u64,
    unattributed_count: u64 = "Events outside any message.",
    book_top_count: u64,
    instrument_count: u32 = "Listed at its end.",
    segment_seq,
    run_ts: Time,
    unanchored_count: u64 = "Levels and clears of a book whose whole content is not known.",
    continuation: bool = "It follows the previous object with nothing lost, so books carry on.",
    lost_count: u64 = "Messages that the recorder declares it dropped just before this object.",
    ignored_key_count: u64 = "Keys that the adapter does not know. Their messages are read without them.",
}
