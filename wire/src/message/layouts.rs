//! Every message but the definition. Prices and quantities are raw, times are Unix nanoseconds,
//! and enums and flags are their bytes, so no value is an error.

use super::layout::layouts;

layouts! {
    Heartbeat = 0x01, 16 { 4 channel_id: u8, 8 timestamp: u64 }
    EndOfSession = 0x06, 12 { 4 timestamp: u64 }
    ManifestSummary = 0x07, 24 {
        4 channel_id: u8, 5 valid: u8, 8 manifest_seq: u16, 12 instrument_count: u32,
        16 timestamp: u64,
    }
    /// Counts only directly after the same instrument's definition.
    StrikeInterval = 0x09, 40 {
        4 instrument_id: u32, 8 source_id: u16, 10 strike_exponent: i8, 11 bound_flags: u8,
        12 lower_bound: i64, 20 upper_bound: i64, 28 fixing_time: u64, 36 reserved: u32,
    }
    Trade = 0x04, 52 {
        4 instrument_id: u32, 8 source_id: u16, 10 aggressor_side: u8, 11 flags: u8,
        12 timestamp: u64, 20 price: i64, 28 quantity: u64, 36 trade_id: u64,
        44 cumulative_volume: u64,
    }
    Liquidation = 0x08, 48 {
        4 instrument_id: u32, 8 source_id: u16, 10 flags: u8, 11 method: u8, 12 trade_id: u64,
        20 mark_price: i64, 28 liquidated_user: [u8; 20],
    }
    Quote = 0x03, 60 {
        4 instrument_id: u32, 8 source_id: u16, 10 flags: u8, 12 timestamp: u64,
        20 bid_price: i64, 28 bid_quantity: u64, 36 ask_price: i64, 44 ask_quantity: u64,
        52 bid_source_count: u16, 54 ask_source_count: u16, 56 venue_update_id: u32,
    }
    /// At schema 3 it goes on as [`MidpointWindow`].
    Midpoint = 0x03, 40 {
        4 instrument_id: u32, 8 source_id: u16, 10 method: u8, 11 flags: u8, 12 timestamp: u64,
        20 compute_timestamp: u64, 28 price: i64,
    }
    MidpointWindow = 0x03, 48 { 36 window_ms: u32, 40 volume: u64 }

    OrderAdd = 0x10, 52 {
        4 instrument_id: u32, 8 source_id: u16, 10 side: u8, 11 flags: u8, 12 instrument_seq: u32,
        16 order_id: u64, 24 timestamp: u64, 32 price: i64, 40 quantity: u64,
    }
    OrderCancel = 0x11, 32 {
        4 instrument_id: u32, 8 source_id: u16, 10 reason: u8, 12 instrument_seq: u32,
        16 order_id: u64, 24 timestamp: u64,
    }
    OrderExecute = 0x12, 56 {
        4 instrument_id: u32, 8 source_id: u16, 10 aggressor_side: u8, 11 flags: u8,
        12 instrument_seq: u32, 16 order_id: u64, 24 trade_id: u64, 32 timestamp: u64,
        40 price: i64, 48 quantity: u64,
    }
    BatchBoundary = 0x13, 16 { 4 batch_id: u32, 8 batch_time: u64 }
    InstrumentReset = 0x14, 28 {
        4 instrument_id: u32, 8 reason: u8, 12 new_anchor_seq: u64, 20 timestamp: u64,
    }
    /// On market-by-price it goes on as [`SnapshotDepth`].
    SnapshotBegin = 0x20, 36 {
        4 instrument_id: u32, 8 anchor_seq: u64, 16 total: u32, 20 snapshot_id: u32,
        24 last_instrument_seq: u32, 28 timestamp: u64,
    }
    SnapshotDepth = 0x20, 40 { 36 depth_bound: u32 }
    SnapshotOrder = 0x21, 44 {
        4 snapshot_id: u32, 8 order_id: u64, 16 side: u8, 17 flags: u8, 20 timestamp: u64,
        28 price: i64, 36 quantity: u64,
    }
    SnapshotEnd = 0x22, 20 { 4 instrument_id: u32, 8 anchor_seq: u64, 16 snapshot_id: u32 }
    LevelUpdate = 0x40, 48 {
        4 instrument_id: u32, 8 source_id: u16, 10 side: u8, 11 action: u8, 12 instrument_seq: u32,
        16 price: i64, 24 quantity: u64, 32 timestamp: u64, 40 order_count: u16,
        42 level_index: u16, 44 reason: u8, 45 flags: u8,
    }
    BookClear = 0x41, 36 {
        4 instrument_id: u32, 8 source_id: u16, 10 side: u8, 11 scope: u8, 12 instrument_seq: u32,
        16 from_price: i64, 24 timestamp: u64, 32 reason: u8,
    }
    SnapshotLevel = 0x42, 32 {
        4 snapshot_id: u32, 8 price: i64, 16 quantity: u64, 24 order_count: u16, 26 side: u8,
        27 flags: u8,
    }

    /// How [`OrderNew`] and [`OrderModify`] begin.
    OrderIntent = 0x30, 44 {
        4 instrument_id: u32, 8 source_id: u16, 10 side: u8, 11 order_type: u8,
        12 time_in_force: u8, 13 flags: u8, 14 batch_index: u16, 16 batch_count: u16,
        18 grouping: u8, 20 action_tag: u64, 28 nonce: u64, 36 timestamp: u64,
    }
    OrderNew = 0x30, 124 {
        44 price: i64, 52 trigger_price: i64, 60 quantity: u64, 68 client_order_id: [u8; 16],
        84 signer: [u8; 20], 104 vault: [u8; 20],
    }
    OrderModify = 0x33, 148 {
        44 target_order_id: u64, 52 target_client_order_id: [u8; 16], 68 price: i64,
        76 trigger_price: i64, 84 quantity: u64, 92 client_order_id: [u8; 16],
        108 signer: [u8; 20], 128 vault: [u8; 20],
    }
    /// How the order-intent feed's three cancels begin.
    CancelIntent = 0x31, 40 {
        4 instrument_id: u32, 8 source_id: u16, 10 flags: u8, 12 batch_index: u16,
        14 batch_count: u16, 16 action_tag: u64, 24 nonce: u64, 32 timestamp: u64,
    }
    CancelById = 0x31, 88 { 40 order_id: u64, 48 signer: [u8; 20], 68 vault: [u8; 20] }
    CancelByClientId = 0x32, 96 {
        40 client_order_id: [u8; 16], 56 signer: [u8; 20], 76 vault: [u8; 20],
    }
    ScheduleCancel = 0x34, 88 { 40 trigger_time_ms: u64, 48 signer: [u8; 20], 68 vault: [u8; 20] }

    PerpStats = 0x30, 124 {
        4 instrument_id: u32, 8 source_id: u16, 10 funding_interval_hours: u8, 12 timestamp: u64,
        20 mark_price: i64, 28 oracle_price: i64, 36 mid_price: i64, 44 prev_day_price: i64,
        52 impact_bid_price: i64, 60 impact_ask_price: i64, 68 open_interest: u64,
        76 day_base_volume: u64, 84 day_notional_volume: u64, 92 funding: i64,
        100 predicted_funding: i64, 108 premium: i64, 116 next_funding_time: u64,
    }
}

/// Lets an encoder reach the fields of the layout that its message begins with.
macro_rules! begins_with {
    ($($start:ident: $($whole:ident),*;)*) => {$($(
        impl super::Encoder<'_, $whole<'static>> {
            pub fn start(&mut self) -> super::Encoder<'_, $start<'static>> {
                super::Encoder::over(self.bytes)
            }
        }
    )*)*};
}

begins_with! {
    Midpoint: MidpointWindow;
    SnapshotBegin: SnapshotDepth;
    OrderIntent: OrderNew, OrderModify;
    CancelIntent: CancelById, CancelByClientId, ScheduleCancel;
}
