//! Which columns of `event` each message fills.

use dz_schemas::{EventRow, Time};
use dz_wire::message::{CancelIntent, Message, OrderIntent};

/// Fills the columns that the message alone gives.
#[inline(always)]
pub(super) fn fill(row: &mut EventRow<'_>, message: Message<'_>) {
    macro_rules! set {
        ($($column:ident = $value:expr),* $(,)?) => {{ $(row.$column = $value.into();)* }};
    }
    // With the time, which most messages name alike.
    macro_rules! of {
        ($it:ident $(, $column:ident = $value:expr)* $(,)?) => {
            set!(upstream_ts = Time($it.timestamp()) $(, $column = $value)*)
        };
    }
    let stated = |count: u16| Some(count).filter(|count| *count != u16::MAX);
    let hex = |bytes: &[u8]| {
        if bytes.iter().all(|byte| *byte == 0) { String::new() } else { hex::encode(bytes) }
    };
    match message {
        Message::Quote(it) => of!(
            it,
            flags_raw = it.flags(),
            venue_update_id = it.venue_update_id(),
            bid_px_raw = it.bid_price(),
            bid_qty_raw = it.bid_quantity(),
            bid_source_count = it.bid_source_count(),
            ask_px_raw = it.ask_price(),
            ask_qty_raw = it.ask_quantity(),
            ask_source_count = it.ask_source_count(),
        ),
        Message::Trade(it) => of!(
            it,
            side_raw = it.aggressor_side(),
            flags_raw = it.flags(),
            price_raw = it.price(),
            qty_raw = it.quantity(),
            trade_id = it.trade_id(),
            cumulative_volume = it.cumulative_volume(),
        ),
        Message::LevelUpdate(it) => of!(
            it,
            per_instrument_seq = it.instrument_seq(),
            side_raw = it.side(),
            action_raw = it.action(),
            reason_raw = it.reason(),
            flags_raw = it.flags(),
            price_raw = it.price(),
            qty_raw = it.quantity(),
            order_count = stated(it.order_count()),
            level_index = stated(it.level_index()),
        ),
        Message::BookClear(it) => of!(
            it,
            per_instrument_seq = it.instrument_seq(),
            side_raw = it.side(),
            action_raw = it.scope(),
            reason_raw = it.reason(),
            price_raw = it.from_price(),
        ),
        Message::OrderAdd(it) => of!(
            it,
            per_instrument_seq = it.instrument_seq(),
            order_id = it.order_id(),
            side_raw = it.side(),
            flags_raw = it.flags(),
            price_raw = it.price(),
            qty_raw = it.quantity(),
        ),
        Message::OrderCancel(it) => {
            of!(
                it,
                per_instrument_seq = it.instrument_seq(),
                order_id = it.order_id(),
                reason_raw = it.reason()
            )
        }
        Message::OrderExecute(it) => of!(
            it,
            per_instrument_seq = it.instrument_seq(),
            order_id = it.order_id(),
            side_raw = it.aggressor_side(),
            flags_raw = it.flags(),
            price_raw = it.price(),
            qty_raw = it.quantity(),
            trade_id = it.trade_id(),
        ),
        Message::InstrumentReset(it) => {
            of!(it, reason_raw = it.reason(), anchor_seq = it.new_anchor_seq())
        }
        Message::SnapshotBegin(it, depth) => of!(
            it,
            snapshot_id = it.snapshot_id(),
            anchor_seq = it.anchor_seq(),
            total_levels = it.total(),
            per_instrument_seq = it.last_instrument_seq(),
            depth_bound = depth.map(|it| it.depth_bound()),
        ),
        Message::SnapshotLevel(it) => set!(
            snapshot_id = it.snapshot_id(),
            side_raw = it.side(),
            flags_raw = it.flags(),
            price_raw = it.price(),
            qty_raw = it.quantity(),
            order_count = stated(it.order_count()),
        ),
        Message::SnapshotOrder(it) => set!(
            snapshot_id = it.snapshot_id(),
            order_id = it.order_id(),
            side_raw = it.side(),
            flags_raw = it.flags(),
            price_raw = it.price(),
            qty_raw = it.quantity(),
            upstream_ts = Time(it.timestamp()),
        ),
        Message::SnapshotEnd(it) => {
            set!(snapshot_id = it.snapshot_id(), anchor_seq = it.anchor_seq())
        }
        Message::Midpoint(it, window) => of!(
            it,
            price_raw = it.price(),
            method_raw = it.method(),
            flags_raw = it.flags(),
            due_ts = Time(it.compute_timestamp()),
            window_ms = window.map(|it| it.window_ms()),
            qty_raw = window.map(|it| it.volume()),
        ),
        Message::Liquidation(it) => set!(
            flags_raw = it.flags(),
            method_raw = it.method(),
            trade_id = it.trade_id(),
            mark_px_raw = it.mark_price(),
            account = hex(&it.liquidated_user()),
        ),
        Message::StrikeInterval(it) => set!(
            flags_raw = it.bound_flags(),
            strike_exp = it.strike_exponent(),
            lower_bound_raw = (it.bound_flags() & 1 != 0).then(|| it.lower_bound()),
            upper_bound_raw = (it.bound_flags() & 4 != 0).then(|| it.upper_bound()),
            due_ts = Time(it.fixing_time()),
        ),
        Message::PerpStats(it) => of!(
            it,
            price_raw = it.mid_price(),
            mark_px_raw = it.mark_price(),
            oracle_px_raw = it.oracle_price(),
            prev_day_px_raw = it.prev_day_price(),
            bid_px_raw = it.impact_bid_price(),
            ask_px_raw = it.impact_ask_price(),
            open_interest_raw = it.open_interest(),
            cumulative_volume = it.day_base_volume(),
            day_notional_raw = it.day_notional_volume(),
            funding_raw = it.funding(),
            predicted_funding_raw = it.predicted_funding(),
            premium_raw = it.premium(),
            funding_interval_hours = it.funding_interval_hours(),
            due_ts = Time(it.next_funding_time()),
        ),
        Message::OrderNew(start, it) => {
            order(row, start);
            set!(
                price_raw = it.price(),
                trigger_px_raw = it.trigger_price(),
                qty_raw = it.quantity(),
                client_order_id = hex(&it.client_order_id()),
                account = hex(&it.signer()),
            );
        }
        Message::OrderModify(start, it) => {
            order(row, start);
            set!(
                price_raw = it.price(),
                trigger_px_raw = it.trigger_price(),
                qty_raw = it.quantity(),
                order_id = it.target_order_id(),
                client_order_id = hex(&it.client_order_id()),
                account = hex(&it.signer()),
            );
        }
        Message::CancelById(start, it) => {
            cancel(row, start);
            set!(order_id = it.order_id(), account = hex(&it.signer()));
        }
        Message::OrderCancelByClientId(start, it) => {
            cancel(row, start);
            set!(client_order_id = hex(&it.client_order_id()), account = hex(&it.signer()));
        }
        _ => {}
    }
}

fn order(row: &mut EventRow<'_>, it: OrderIntent<'_>) {
    (row.upstream_ts, row.action_tag, row.flags_raw) =
        (Some(Time(it.timestamp())), Some(it.action_tag()), Some(it.flags()));
    (row.side_raw, row.action_raw, row.reason_raw) =
        (Some(it.side()), Some(it.order_type()), Some(it.time_in_force()));
}

fn cancel(row: &mut EventRow<'_>, it: CancelIntent<'_>) {
    (row.upstream_ts, row.action_tag, row.flags_raw) =
        (Some(Time(it.timestamp())), Some(it.action_tag()), Some(it.flags()));
}

/// The instrument that a message names.
#[inline(always)]
pub(super) fn instrument_of(message: Message<'_>) -> Option<u32> {
    Some(match message {
        Message::Quote(it) => it.instrument_id(),
        Message::Trade(it) => it.instrument_id(),
        Message::LevelUpdate(it) => it.instrument_id(),
        Message::BookClear(it) => it.instrument_id(),
        Message::OrderAdd(it) => it.instrument_id(),
        Message::OrderCancel(it) => it.instrument_id(),
        Message::OrderExecute(it) => it.instrument_id(),
        Message::InstrumentReset(it) => it.instrument_id(),
        Message::SnapshotBegin(it, _) => it.instrument_id(),
        Message::SnapshotEnd(it) => it.instrument_id(),
        Message::Midpoint(it, _) => it.instrument_id(),
        Message::Liquidation(it) => it.instrument_id(),
        Message::StrikeInterval(it) => it.instrument_id(),
        Message::PerpStats(it) => it.instrument_id(),
        Message::OrderNew(it, _) | Message::OrderModify(it, _) => it.instrument_id(),
        Message::CancelById(it, _) | Message::OrderCancelByClientId(it, _) => it.instrument_id(),
        _ => return None,
    })
}
