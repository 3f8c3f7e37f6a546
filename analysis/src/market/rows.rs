//! Turns what the fold does into rows of `event`, `instrument` and `book_top`.

use dz_schemas::{BookTopRow, EventRow, InstrumentRow, Origin, Row, Rows, Time, Uncertainty};
use dz_wire::message::Message;

use super::{
    Cause, Channel, ChannelKey, Event, Listed, Listener, Refusal, SnapshotProgress, Statement,
    TopChange, TopOrigin, book_key, events, state_key,
};
use crate::deriver::{BATCH_ROWS, Refusals};

/// The batches that are being filled, and where full ones go.
pub(crate) struct MarketRows<F> {
    pub origin: Origin,
    pub emit: F,
    pub refusals: Refusals,
    snapshot_levels: bool,
    events: Rows,
    instruments: Rows,
    tops: Rows,
}

/// Emits `rows` if it holds `at_least`.
#[inline]
pub(crate) fn flush<R: Row>(
    rows: &mut Rows,
    at_least: usize,
    origin: &Origin,
    emit: &mut impl FnMut(&Rows),
) {
    if rows.len >= at_least {
        rows.seal::<R>(origin);
        emit(rows);
        rows.clear();
    }
}

impl<F: FnMut(&Rows)> MarketRows<F> {
    pub fn new(origin: Origin, snapshot_levels: bool, emit: F) -> Self {
        let (events, instruments, tops) = (
            Rows::new::<EventRow<'_>>(),
            Rows::new::<InstrumentRow<'_>>(),
            Rows::new::<BookTopRow<'_>>(),
        );
        Self {
            origin,
            emit,
            refusals: Refusals::default(),
            snapshot_levels,
            events,
            instruments,
            tops,
        }
    }

    pub fn flush(&mut self) {
        flush::<InstrumentRow<'_>>(&mut self.instruments, 1, &self.origin, &mut self.emit);
        flush::<EventRow<'_>>(&mut self.events, 1, &self.origin, &mut self.emit);
        flush::<BookTopRow<'_>>(&mut self.tops, 1, &self.origin, &mut self.emit);
    }
}

/// The source id, the symbol and the two exponents.
#[inline]
fn terms(definition: Option<&Statement>) -> (u16, &str, Option<i8>, Option<i8>) {
    definition.map_or((0, "", None, None), |it| {
        (it.source_id, &it.symbol, Some(it.price_exp), Some(it.qty_exp))
    })
}

impl<F: FnMut(&Rows)> Listener for MarketRows<F> {
    const WANTS_TOPS: bool = true;

    #[inline(always)]
    fn wants_event(&self, message: Message<'_>) -> bool {
        self.snapshot_levels
            || !matches!(message, Message::SnapshotLevel(_) | Message::SnapshotOrder(_))
    }

    #[inline]
    fn event(&mut self, Event { cause, message, aftermath }: Event<'_>) {
        let Cause { channel, arrival, index, instrument_id, definition } = cause;
        let (
            ChannelKey { source_addr, group_addr, channel_id, .. },
            (source_id, symbol, price_exp, qty_exp),
        ) = (channel.key, terms(definition));
        let mut row = EventRow {
            recv_ts: Time(arrival.recv_ns),
            send_ts: Time(arrival.send_ns),
            recv_ts_kind: arrival.stamp_kind,
            feed: &channel.feed,
            port_role: arrival.role,
            source_addr: source_addr.into(),
            channel_id,
            dst_port: arrival.dst_port,
            sequence_number: arrival.seq,
            reset_count: arrival.reset_count,
            message_index: index,
            source_id,
            instrument_id,
            symbol,
            price_exp,
            qty_exp,
            message_type: message.into(),
            book_levels_after: aftermath.levels,
            status_after: aftermath.status.into(),
            datagram_index: arrival.index,
            group_addr: group_addr.into(),
            undefined: definition.is_none(),
            ..Default::default()
        };
        events::fill(&mut row, message);
        match (message, aftermath.snapshot) {
            (Message::SnapshotEnd(_), snapshot) => row.levels_seen = snapshot.map(|it| it.seen),
            (Message::SnapshotLevel(_), Some(SnapshotProgress { seen, timestamp })) => {
                (row.level_index, row.upstream_ts) = (seen.try_into().ok(), Some(Time(timestamp)))
            }
            _ => {}
        }
        self.refusals[Refusal::UnresolvedInstrument as usize] += u64::from(row.undefined);
        self.events.push(&row);
        flush::<EventRow<'_>>(&mut self.events, BATCH_ROWS, &self.origin, &mut self.emit);
    }

    fn top_changed(&mut self, change: TopChange<'_>, state: Listed) {
        let TopChange { cause, origin: TopOrigin { from_anchor, certainty_only, change_index } } =
            change;
        let (
            Cause { channel, arrival, index, instrument_id, definition },
            (top @ [bid, ask], uncertain_reason, uncertain_since),
        ) = (cause, state);
        let (
            ChannelKey { source_addr, group_addr, channel_id, .. },
            (source_id, symbol, price_exp, qty_exp),
        ) = (channel.key, terms(definition));
        self.tops.push(&BookTopRow {
            recv_ts: Time(arrival.recv_ns),
            send_ts: Time(arrival.send_ns),
            feed: &channel.feed,
            source_addr: source_addr.into(),
            channel_id,
            dst_port: arrival.dst_port,
            source_id,
            instrument_id,
            symbol,
            sequence_number: arrival.seq,
            message_index: index,
            reset_count: arrival.reset_count,
            bid_px_raw: bid.map(|it| it.price),
            bid_qty_raw: bid.map(|it| it.quantity),
            bid_source_count: bid.and_then(|it| it.count),
            ask_px_raw: ask.map(|it| it.price),
            ask_qty_raw: ask.map(|it| it.quantity),
            ask_source_count: ask.and_then(|it| it.count),
            price_exp,
            qty_exp,
            state_key: state_key(channel_id, instrument_id, &top),
            book_key: book_key(&top),
            from_anchor,
            book_certain: uncertain_reason == Uncertainty::None,
            uncertain_since,
            uncertain_reason,
            group_addr: group_addr.into(),
            undefined: definition.is_none(),
            change_index,
            certainty_only,
        });
        flush::<BookTopRow<'_>>(&mut self.tops, BATCH_ROWS, &self.origin, &mut self.emit);
    }

    fn instrument(&mut self, channel: &Channel, instrument_id: u32, it: &Statement) {
        let ChannelKey { source_addr, group_addr, channel_id, .. } = channel.key;
        self.instruments.push(&InstrumentRow {
            feed: &channel.feed,
            port_role: it.first.role,
            source_addr: source_addr.into(),
            channel_id,
            dst_port: it.first.dst_port,
            source_id: it.source_id,
            instrument_id,
            from_sequence: it.first.seq,
            reset_count: it.first.reset_count,
            symbol: it.symbol.clone(),
            price_exp: it.price_exp,
            qty_exp: it.qty_exp,
            contract_value: it.contract_value,
            first_seen_ts: Time(it.first.recv_ns),
            last_seen_ts: Time(it.last_seen_ns),
            manifest_seq: Some(it.manifest_seq),
            declared_count: channel.definitions.declared_count,
            group_addr: group_addr.into(),
        });
        flush::<InstrumentRow<'_>>(&mut self.instruments, BATCH_ROWS, &self.origin, &mut self.emit);
    }

    #[inline]
    fn refuse(&mut self, why: Refusal) {
        self.refusals[why as usize] += 1;
    }
}
