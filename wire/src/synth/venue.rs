//! A whole feed on its three ports, with bursts, snapshot cycles and the true books.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddrV4};

use super::{CHANNEL_ID, GROUP, PORTS, SOURCE_ADDR};
use crate::message::*;
use crate::{DATAGRAM_CAP, Datagram, Feed, HEADER_LEN, HeaderFields, PortRole, StampKind};

#[derive(Clone, Debug)]
pub struct VenuePlan {
    /// Top-of-book, market-by-price or market-by-order.
    pub feed: Feed,
    pub schema_version: u8,
    pub seed: u64,
    pub instruments: u32,
    /// About how many orders rest in each book.
    pub depth: usize,
    /// One instrument's definition and snapshot go out after this many mktdata datagrams.
    pub snapshot_every: u64,
    pub source_addr: Ipv4Addr,
    pub start_ns: u64,
    pub step_ns: u64,
}

impl VenuePlan {
    pub fn new(feed: Feed, seed: u64) -> Self {
        let super::Plan { start_ns, step_ns, .. } = super::Plan::new(0);
        Self {
            feed,
            schema_version: 3,
            seed,
            instruments: 20,
            depth: 100,
            snapshot_every: 100,
            source_addr: SOURCE_ADDR,
            start_ns,
            step_ns,
        }
    }
}

/// One instrument's true state.
#[derive(Clone, Debug, Default)]
pub struct TrueBook {
    /// Bids, then asks: the quantity at each price.
    pub levels: [BTreeMap<i64, u64>; 2],
    /// The number of its latest change, as a delta states it.
    pub instrument_seq: u32,
    /// Each order's id, side, price, quantity and time of entry.
    orders: Vec<(u64, usize, i64, u64, u64)>,
    snapshots: u32,
}

impl TrueBook {
    /// The best bid and ask.
    pub fn top(&self) -> [Option<(i64, u64)>; 2] {
        [self.levels[0].last_key_value(), self.levels[1].first_key_value()]
            .map(|it| it.map(|(price, quantity)| (*price, *quantity)))
    }
}

/// Never ends.
pub struct Venue {
    plan: VenuePlan,
    rng: fastrand::Rng,
    books: Vec<TrueBook>,
    /// The next number of each port.
    sequences: [u64; 3],
    reset_count: u8,
    /// Messages that are made and not sent: each datagram's port and count, and its bytes.
    ready: VecDeque<(PortRole, u8, Vec<u8>)>,
    payload: Vec<u8>,
    next_order_id: u64,
    now_ns: u64,
}

impl Venue {
    pub fn new(plan: VenuePlan) -> Self {
        let (rng, books, now_ns) = (
            fastrand::Rng::with_seed(plan.seed),
            vec![TrueBook::default(); plan.instruments as usize],
            plan.start_ns,
        );
        let (sequences, reset_count, ready, payload) = Default::default();
        let mut venue = Self {
            plan,
            rng,
            books,
            sequences,
            reset_count,
            ready,
            payload,
            next_order_id: 1,
            now_ns,
        };
        (0..venue.plan.instruments).for_each(|id| venue.define(id));
        venue
    }

    /// By instrument id, as of the latest mktdata datagram.
    pub fn books(&self) -> &[TrueBook] {
        &self.books
    }

    /// Begins a new era. The books stay, and the numbers start again.
    pub fn reset(&mut self) {
        (self.reset_count, self.sequences) = (self.reset_count.wrapping_add(1), [0; 3]);
        self.ready.clear();
        self.books.iter_mut().for_each(|book| book.instrument_seq = 0);
        (0..self.plan.instruments).for_each(|id| self.define(id));
    }

    pub fn next_datagram(&mut self) -> Datagram<'_> {
        if self.ready.is_empty() {
            self.trade();
        }
        let (role, message_count, body) = self.ready.pop_front().expect("just made");
        let sequence = self.sequences[role as usize];
        self.sequences[role as usize] += 1;
        self.now_ns += self.rng.u64(self.plan.step_ns / 2..=self.plan.step_ns * 3 / 2).max(1);
        let header = HeaderFields {
            magic: self.plan.feed.magic(),
            schema_version: self.plan.schema_version,
            channel_id: CHANNEL_ID,
            sequence,
            send_ns: self.now_ns,
            message_count,
            reset_count: self.reset_count,
            declared_len: (HEADER_LEN + body.len()) as u16,
        };
        self.payload = [&header.encode()[..], &body].concat();
        Datagram {
            protocol: crate::Protocol::DOUBLEZERO,
            recv_ns: self.now_ns,
            stamp_kind: StampKind::KernelSoftware,
            src: SocketAddrV4::new(self.plan.source_addr, 50000),
            dst: SocketAddrV4::new(GROUP, PORTS[role as usize]),
            role,
            ttl: 8,
            payload: &self.payload,
            wire_len: self.payload.len() as u32,
            drops_before: 0,
        }
    }

    /// Where to append a message for `role`.
    fn room(&mut self, role: PortRole) -> &mut Vec<u8> {
        if self.ready.back().is_none_or(|(latest, _, body)| {
            *latest != role || HEADER_LEN + body.len() + 130 > DATAGRAM_CAP
        }) {
            self.ready.push_back((role, 0, Vec::new()));
        }
        let (_, count, body) = self.ready.back_mut().expect("just pushed");
        *count += 1;
        body
    }

    /// One mktdata datagram, and whatever is due after it.
    fn trade(&mut self) {
        let (sequence, now_ns, has_depth) =
            (self.sequences[0], self.now_ns, self.plan.feed != Feed::TopOfBook);
        let some_id = self.rng.u32(..self.plan.instruments);
        match self.rng.u16(..1000) {
            ..20 => {
                _ = Heartbeat::encode(self.room(PortRole::Mktdata))
                    .channel_id(CHANNEL_ID)
                    .timestamp(now_ns)
            }
            20..22 if has_depth => {
                InstrumentReset::encode(self.room(PortRole::Mktdata))
                    .instrument_id(some_id)
                    .new_anchor_seq(sequence)
                    .timestamp(now_ns);
                self.snapshot(some_id, sequence);
            }
            // Bursts fill a datagram; otherwise a message or two share one.
            roll => (0..if roll % 4 == 0 { 17 } else { 1 + roll % 2 }).for_each(|_| self.change()),
        }
        if sequence.is_multiple_of(self.plan.snapshot_every) {
            let id =
                (sequence / self.plan.snapshot_every % u64::from(self.plan.instruments)) as u32;
            self.define(id);
            let count = self.plan.instruments;
            ManifestSummary::encode(self.room(PortRole::Refdata))
                .channel_id(CHANNEL_ID)
                .valid(1)
                .manifest_seq(1)
                .instrument_count(count);
            has_depth.then(|| self.snapshot(id, sequence));
        }
    }

    fn define(&mut self, id: u32) {
        let layout = DefinitionLayout::of(self.plan.feed, self.plan.schema_version);
        layout
            .encode(self.room(PortRole::Refdata), id, &format!("SYN-{id}"), (-2, -(id as i8 & 3)))
            .manifest_seq(1);
    }

    /// Adds, cancels or fills one order, and sends what the feed says of that.
    fn change(&mut self) {
        let (rng, now_ns) = (&mut self.rng, self.now_ns);
        // A few instruments make most of the traffic.
        let id = (rng.f32().powi(2) * self.plan.instruments as f32) as u32 % self.plan.instruments;
        let book = &mut self.books[id as usize];
        book.instrument_seq = book.instrument_seq.wrapping_add(1);
        let adds = rng.usize(..2 * self.plan.depth.max(1)) >= book.orders.len();
        if adds {
            let side = rng.usize(..2);
            let price = 10_000 * i64::from(id + 1)
                + [-1, 1][side] * (1 + (rng.f32().powi(2) * 40.0) as i64);
            book.orders.push((self.next_order_id, side, price, rng.u64(1..5000), now_ns));
            self.next_order_id += 1;
        }
        let at = if adds { book.orders.len() - 1 } else { rng.usize(..book.orders.len()) };
        let ((order_id, side, price, resting, _), fills) =
            (book.orders[at], !adds && rng.u8(..5) == 0);
        let moved = if fills { rng.u64(1..=resting) } else { resting };
        let level = book.levels[side].entry(price).or_default();
        *level = if adds { *level + moved } else { *level - moved };
        let (total, seq) = (*level, book.instrument_seq);
        (total == 0).then(|| book.levels[side].remove(&price));
        match (adds, resting - moved) {
            (true, _) => {}
            (false, 0) => _ = book.orders.swap_remove(at),
            (false, left) => book.orders[at].3 = left,
        }

        let ([bid, ask], feed, side) =
            (book.top().map(Option::unwrap_or_default), self.plan.feed, side as u8);
        let out = self.room(PortRole::Mktdata);
        match feed {
            Feed::MarketByPrice => {
                let action = if total == 0 {
                    3
                } else if total == moved && adds {
                    1
                } else {
                    2
                };
                let mut it = LevelUpdate::encode(out);
                it.instrument_id(id).source_id(1).instrument_seq(seq).timestamp(now_ns);
                it.side(side)
                    .action(action)
                    .price(price)
                    .quantity(total)
                    .order_count(u16::MAX)
                    .level_index(u16::MAX);
            }
            Feed::MarketByOrder if adds => {
                let mut it = OrderAdd::encode(out);
                it.instrument_id(id).source_id(1).instrument_seq(seq).timestamp(now_ns);
                it.order_id(order_id).side(side).price(price).quantity(moved);
            }
            Feed::MarketByOrder if fills => {
                let mut it = OrderExecute::encode(out);
                it.instrument_id(id).source_id(1).instrument_seq(seq).timestamp(now_ns);
                it.order_id(order_id)
                    .aggressor_side(2 - side)
                    .flags((moved == resting).into())
                    .price(price)
                    .quantity(moved);
            }
            Feed::MarketByOrder => {
                OrderCancel::encode(out)
                    .instrument_id(id)
                    .source_id(1)
                    .instrument_seq(seq)
                    .timestamp(now_ns)
                    .order_id(order_id)
                    .reason(1);
            }
            _ => {
                let mut it = Quote::encode(out);
                it.instrument_id(id).source_id(1).timestamp(now_ns).venue_update_id(seq);
                it.flags(3 | u8::from(bid.1 == 0) << 2 | u8::from(ask.1 == 0) << 3);
                it.bid_price(bid.0).bid_quantity(bid.1).ask_price(ask.0).ask_quantity(ask.1);
            }
        }
    }

    fn snapshot(&mut self, id: u32, anchor_seq: u64) {
        self.books[id as usize].snapshots += 1;
        let (TrueBook { levels, instrument_seq, orders, snapshots }, role) =
            (self.books[id as usize].clone(), PortRole::Snapshot);
        let (by_price, now_ns) = (self.plan.feed == Feed::MarketByPrice, self.now_ns);
        let begin = |mut it: Encoder<'_, SnapshotBegin<'static>>, total: usize| {
            it.in_snapshot().instrument_id(id).anchor_seq(anchor_seq).total(total as u32);
            it.snapshot_id(snapshots).last_instrument_seq(instrument_seq).timestamp(now_ns);
        };
        if by_price {
            begin(
                SnapshotDepth::encode(self.room(role)).start(),
                levels[0].len() + levels[1].len(),
            );
            for (side, (price, quantity)) in
                (0..).zip(levels).flat_map(|(side, it)| it.into_iter().map(move |it| (side, it)))
            {
                SnapshotLevel::encode(self.room(role))
                    .in_snapshot()
                    .snapshot_id(snapshots)
                    .side(side)
                    .price(price)
                    .quantity(quantity)
                    .order_count(u16::MAX);
            }
        } else {
            begin(SnapshotBegin::encode(self.room(role)), orders.len());
            for (order_id, side, price, quantity, entered_ns) in orders {
                SnapshotOrder::encode(self.room(role))
                    .in_snapshot()
                    .snapshot_id(snapshots)
                    .order_id(order_id)
                    .timestamp(entered_ns)
                    .side(side as u8)
                    .price(price)
                    .quantity(quantity);
            }
        }
        SnapshotEnd::encode(self.room(role))
            .in_snapshot()
            .instrument_id(id)
            .anchor_seq(anchor_seq)
            .snapshot_id(snapshots);
    }
}
