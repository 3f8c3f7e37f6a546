//! From a venue's messages to rows of `venue_book_top` and `venue_object`.

use std::sync::Arc;

use dz_schemas::{Origin, Rows, Time, VenueBookTopRow, VenueObjectRow};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::book::Book;
use super::{Adapter, Event, Exponents, Payload, Refusals, Reports};
use crate::deriver::BATCH_ROWS;
use crate::market::{book_key, flush};

/// Listed at once. A listing past this is declined, like a symbol that is too long.
const INSTRUMENTS_MAX: usize = 1 << 18;
const SYMBOL_MAX: usize = 255;

/// One recording's listings and books. Serialise it between objects to carry on later.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VenueFold {
    instruments: HashMap<String, (Exponents, Book)>,
}

/// What is known of an object before its messages are read.
#[derive(Clone, Debug, Default)]
pub struct Provenance {
    pub origin: Origin,
    pub feed: Arc<str>,
    pub format_version: u16,
    pub connections: Vec<Arc<str>>,
    /// Now, in Unix nanoseconds. The rows replace those of any earlier time.
    pub run_ns: u64,
    /// Nothing is missing between the object that was read last and this one.
    pub continues: bool,
    /// Messages that the recorder declares it dropped just before.
    pub lost: u64,
}

/// What became of one object.
#[derive(Clone, Debug)]
pub struct Derived {
    pub counts: VenueObjectRow,
    /// Refused messages and dropped events.
    pub unused: Refusals,
}

/// One object being derived. Each full batch is passed to `emit`.
pub struct Deriving<'a, A, F> {
    adapter: &'a mut A,
    output: Output<'a, F>,
}

struct Output<'a, F> {
    fold: &'a mut VenueFold,
    origin: Origin,
    emit: F,
    tops: Rows,
    counts: VenueObjectRow,
    refused: Refusals,
    dropped: Refusals,
}

/// Takes what the adapter reports during one call.
struct AdapterCall<'a, 'b, F> {
    output: &'a mut Output<'b, F>,
    /// `None` while listings are polled.
    payload: Option<Payload<'a>>,
    identity: (Option<u64>, Option<u64>),
    changes: u64,
}

impl VenueFold {
    pub fn open<'a, A: Adapter, F: FnMut(&Rows)>(
        &'a mut self,
        adapter: &'a mut A,
        from: Provenance,
        emit: F,
    ) -> Deriving<'a, A, F> {
        if !from.continues {
            self.instruments.values_mut().for_each(|(_, book)| *book = Book::default());
            adapter.on_gap();
        }
        let counts = VenueObjectRow {
            recv_ts_start: Time(u64::MAX),
            feed: from.feed,
            format_version: from.format_version,
            connections: from.connections,
            run_ts: Time(from.run_ns),
            continuation: from.continues,
            lost_count: from.lost,
            ..Default::default()
        };
        let (tops, (refused, dropped)) = (Rows::new::<VenueBookTopRow<'_>>(), Default::default());
        let output =
            Output { fold: self, origin: from.origin, emit, tops, counts, refused, dropped };
        Deriving { adapter, output }
    }
}

impl<A: Adapter, F: FnMut(&Rows)> Deriving<'_, A, F> {
    #[inline]
    pub fn payload(&mut self, payload: Payload<'_>) {
        let mut call = AdapterCall::new(&mut self.output);
        self.adapter.poll_listings(&mut call);
        (call.payload, call.identity) = (Some(payload), (None, None));
        let outcome = self.adapter.on_payload(payload, &mut call);
        let Output { counts, refused, .. } = &mut self.output;
        if let Err(it) = outcome {
            counts.refused_count += 1;
            let first = || format!("message {}: {}", counts.message_count, it.detail);
            refused.add(it.reason.into(), 1, first);
        }
        counts.message_count += 1;
        counts.recv_ts_start = counts.recv_ts_start.min(Time(payload.recv_ns));
        counts.recv_ts_end = counts.recv_ts_end.max(Time(payload.recv_ns));
    }

    /// Emits the rest of the object's rows, its own last.
    pub fn close(mut self) -> Derived {
        self.adapter.poll_listings(&mut AdapterCall::new(&mut self.output));
        let Output { fold, origin, mut emit, mut tops, mut counts, mut refused, dropped } =
            self.output;
        flush::<VenueBookTopRow<'_>>(&mut tops, 1, &origin, &mut emit);
        counts.instrument_count = fold.instruments.len() as u32;
        counts.refusals = refused.0.iter().map(|(reason, (count, _))| (*reason, *count)).collect();
        emit(&Rows::of([&counts], &origin));
        refused.0.extend(dropped.0);
        Derived { counts, unused: refused }
    }
}

impl<'a, 'b, F> AdapterCall<'a, 'b, F> {
    fn new(output: &'a mut Output<'b, F>) -> Self {
        Self { output, payload: None, identity: (None, None), changes: 0 }
    }
}

impl<F: FnMut(&Rows)> Reports for AdapterCall<'_, '_, F> {
    fn list(&mut self, symbol: &str, exponents: Exponents) {
        let instruments = &mut self.output.fold.instruments;
        let has_room = instruments.len() < INSTRUMENTS_MAX && symbol.len() <= SYMBOL_MAX;
        if has_room && !instruments.contains_key(symbol) {
            instruments.insert(symbol.into(), (exponents, Book::default()));
        }
    }

    fn delist(&mut self, symbol: &str) {
        self.output.fold.instruments.remove(symbol);
    }

    fn ignored(&mut self, key: &str) {
        self.output.counts.ignored_key_count += 1;
        self.output.dropped.add("ignored_key", 1, || format!("{key:.80}"));
    }

    fn identify(&mut self, sid: Option<u64>, seq: Option<u64>) {
        self.identity = (sid, seq);
    }

    fn desynchronised(&mut self, symbol: &str) {
        self.output.counts.desync_count += 1;
        if let Some((_, book)) = self.output.fold.instruments.get_mut(symbol) {
            *book = Book::default();
        }
    }

    fn event(&mut self, symbol: &str, _timestamp_ns: u64, event: Event<'_>) {
        let Output { fold, origin, emit, tops, counts, dropped, .. } = &mut *self.output;
        let Some(payload) = self.payload else { return counts.unattributed_count += 1 };
        let message_index = counts.message_count;
        let mut leave = |count: &mut u64, reason, what: &dyn Fn() -> String| {
            *count += 1;
            dropped.add(reason, 1, || format!("message {message_index}: {symbol:.80} {}", what()));
        };
        counts.event_count += 1;
        let Some((exponents, book)) = fold.instruments.get_mut(symbol) else {
            let what = || "is not listed".into();
            return leave(&mut counts.unknown_instrument_count, "unknown_instrument", &what);
        };
        if let Err((field, why)) = book.apply(event, *exponents) {
            let what = || format!("has a {field} that is {}", <&str>::from(why));
            return leave(&mut counts.unpriced_count, "unpriced", &what);
        }
        if !book.is_whole() && matches!(event, Event::Level { .. } | Event::Clear { .. }) {
            let what = || "has a delta, and no whole book to apply it to".into();
            return leave(&mut counts.unanchored_count, "unanchored", &what);
        }
        let Some(top @ [bid, ask]) = book.new_top() else { return };
        tops.push(&VenueBookTopRow {
            recv_ts: Time(payload.recv_ns),
            feed: &counts.feed,
            connection: payload.connection,
            upstream_sid: self.identity.0,
            upstream_seq: self.identity.1,
            symbol,
            price_exp: exponents.price,
            qty_exp: exponents.quantity,
            bid_px_raw: bid.map(|it| it.price),
            bid_qty_raw: bid.map(|it| it.quantity),
            bid_source_count: bid.and_then(|it| it.count),
            ask_px_raw: ask.map(|it| it.price),
            ask_qty_raw: ask.map(|it| it.quantity),
            ask_source_count: ask.and_then(|it| it.count),
            book_key: book_key(&top),
            message_index,
            change_index: self.changes,
            run_ts: counts.run_ts,
        });
        self.changes += 1;
        counts.book_top_count += 1;
        flush::<VenueBookTopRow<'_>>(tops, BATCH_ROWS, origin, emit);
    }
}
