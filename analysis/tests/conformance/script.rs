//! A synthetic publisher that sends what it is told, one message a datagram, and keeps true books.

use std::collections::BTreeMap;

use dz_wire::PortRole::{self, Mktdata, Refdata, Snapshot};
use dz_wire::message::*;
use dz_wire::{Feed, HEADER_LEN, HeaderFields};

use crate::Arrival;

/// It has a price bound, and a default method.
pub const A: u32 = 1;
pub const B: u32 = 2;
/// It is not listed at first.
pub const C: u32 = 3;
pub const MILLISECOND: u64 = 1_000_000;

#[derive(Clone)]
pub struct Sent {
    pub role: PortRole,
    pub header: HeaderFields,
    pub body: Vec<u8>,
    recv_ns: u64,
}

#[derive(Clone, Default)]
pub struct Book {
    pub counter: u32,
    pub snapshots: u32,
    /// Quantities, by order id or by price. Odd ones are bids.
    pub resting: BTreeMap<u64, u64>,
}

pub struct Script {
    pub feed: Feed,
    pub schema: u8,
    /// Whether the methods that break something do.
    pub is_broken: bool,
    pub sent: Vec<Sent>,
    pub next: [u64; 3],
    pub manifest_seq: u16,
    pub listed: Vec<u32>,
    pub step_ns: u64,
    pub now_ns: u64,
    /// Of prices, for the instruments whose are not 0.
    pub exponents: BTreeMap<u32, i8>,
    reset_count: u8,
    books: BTreeMap<u32, Book>,
}

pub fn side(key: u64) -> u8 {
    u8::from(key.is_multiple_of(2))
}

pub fn price(key: u64) -> i64 {
    100_000 + key as i64 * [-1, 1][usize::from(side(key))]
}

impl Script {
    /// The channel has listed two instruments, and given each an order and a snapshot.
    pub fn new(feed: Feed, schema: u8, is_broken: bool) -> Self {
        let (sent, next, reset_count, books) = Default::default();
        let (manifest_seq, listed, step_ns, now_ns) =
            (5, vec![A, B], MILLISECOND, 1_700_000_000_000_000_000);
        let mut it = Self {
            feed,
            schema,
            is_broken,
            sent,
            next,
            manifest_seq,
            listed,
            step_ns,
            now_ns,
            exponents: BTreeMap::new(),
            reset_count,
            books,
        };
        it.heartbeat().summary().define(A).define(B).summary();
        if it.has_depth() {
            it.add(A, 1).add(B, 1).snapshot(A).snapshot(B);
        }
        it.heartbeat();
        it
    }

    pub fn has_depth(&self) -> bool {
        matches!(self.feed, Feed::MarketByOrder | Feed::MarketByPrice)
    }

    pub fn arrivals(&self) -> Vec<Arrival> {
        let arrival = |Sent { role, header, body, recv_ns }: &Sent| Arrival {
            recv_ns: *recv_ns,
            role: *role,
            payload: [&header.encode()[..], body].concat(),
        };
        self.sent.iter().map(arrival).collect()
    }

    pub fn book(&mut self, id: u32) -> &mut Book {
        self.books.entry(id).or_default()
    }

    pub fn send(&mut self, role: PortRole, encode: impl FnOnce(&mut Vec<u8>)) -> &mut Self {
        let mut body = Vec::new();
        encode(&mut body);
        body[2] = u8::from(role == Snapshot);
        self.now_ns += self.step_ns;
        let header = HeaderFields {
            magic: self.feed.magic(),
            schema_version: self.schema,
            channel_id: 1,
            sequence: self.next[role as usize],
            send_ns: self.now_ns,
            message_count: 1,
            reset_count: self.reset_count,
            declared_len: (HEADER_LEN + body.len()) as u16,
        };
        self.next[role as usize] += 1;
        self.sent.push(Sent { role, header, body, recv_ns: self.now_ns });
        self
    }

    pub fn if_broken(&mut self, act: impl FnOnce(&mut Self)) -> &mut Self {
        self.is_broken.then(|| act(self));
        self
    }

    pub fn if_sound(&mut self, act: impl FnOnce(&mut Self)) -> &mut Self {
        (!self.is_broken).then(|| act(self));
        self
    }

    /// Changes the datagram that is `back` before the latest.
    pub fn spoil(&mut self, back: usize, change: impl FnOnce(&mut Sent)) -> &mut Self {
        self.if_broken(|it| change(it.sent.iter_mut().nth_back(back).unwrap()))
    }

    /// Overwrites a field of the latest message, by the spec's offset.
    pub fn put<const N: usize>(&mut self, at: usize, bytes: [u8; N]) -> &mut Self {
        self.put_back(0, at, bytes)
    }

    pub fn put_back<const N: usize>(
        &mut self,
        back: usize,
        at: usize,
        bytes: [u8; N],
    ) -> &mut Self {
        self.spoil(back, |it| it.body[at..at + N].copy_from_slice(&bytes))
    }

    /// Takes the last four bytes off the latest message.
    pub fn shorten(&mut self) -> &mut Self {
        self.spoil(0, |it| {
            it.body.truncate(it.body.len() - 4);
            (it.body[1], it.header.declared_len) = (it.body[1] - 4, it.header.declared_len - 4);
        })
    }

    /// The latest datagram was never sent.
    pub fn unsend(&mut self) {
        let role = self.sent.pop().unwrap().role;
        self.next[role as usize] -= 1;
    }

    pub fn wait(&mut self, millis: u64) -> &mut Self {
        self.now_ns += millis * MILLISECOND;
        self
    }

    pub fn new_era(&mut self) -> &mut Self {
        (self.reset_count, self.next) = (self.reset_count.wrapping_add(1), [0; 3]);
        self.books.values_mut().for_each(|it| it.counter = 0);
        self
    }

    pub fn heartbeat(&mut self) -> &mut Self {
        self.send(Mktdata, |out| _ = Heartbeat::encode(out).channel_id(1))
    }

    pub fn heartbeats(&mut self, count: usize) -> &mut Self {
        (0..count).fold(self, |it, _| it.heartbeat())
    }

    pub fn end_session(&mut self) -> &mut Self {
        self.send(Mktdata, |out| _ = EndOfSession::encode(out))
    }

    pub fn summary(&mut self) -> &mut Self {
        self.summary_of(1, self.manifest_seq, self.listed.len() as u32)
    }

    pub fn summary_of(&mut self, valid: u8, seq: u16, count: u32) -> &mut Self {
        self.send(Refdata, |out| {
            ManifestSummary::encode(out)
                .channel_id(1)
                .valid(valid)
                .manifest_seq(seq)
                .instrument_count(count);
        })
    }

    /// Moves to the next Manifest Seq.
    pub fn bump(&mut self) -> &mut Self {
        self.manifest_seq = self.manifest_seq.wrapping_add(1);
        self
    }

    pub fn define(&mut self, id: u32) -> &mut Self {
        self.define_under(id, self.manifest_seq)
    }

    pub fn define_under(&mut self, id: u32, tag: u16) -> &mut Self {
        let (layout, is_a) = (DefinitionLayout::of(self.feed, self.schema), u8::from(id == A));
        let exponent = self.exponents.get(&id).copied().unwrap_or(0);
        let has_source = self.schema == 3;
        self.send(Refdata, |out| {
            layout
                .encode(out, id, "SYN", (exponent, 0))
                .manifest_seq(tag)
                .price_bound(2 * is_a)
                .default_method(is_a);
            out[8] |= u8::from(has_source);
        })
    }

    /// A definition, and after it a strike with these flags. Its bounds are 5 and 6, if it has them.
    pub fn strike(&mut self, id: u32, flags: u8) -> &mut Self {
        let sent = self.define(id).sent.last_mut().unwrap();
        let bound = |bit: u8, value| if flags & bit == 0 { 0 } else { value };
        let mut it = StrikeInterval::encode(&mut sent.body);
        it.instrument_id(id).source_id(1).bound_flags(flags);
        it.lower_bound(bound(1, 5)).upper_bound(bound(4, 6));
        sent.header.message_count += 1;
        sent.header.declared_len += StrikeInterval::LEN as u16;
        self
    }

    pub fn quote(&mut self, id: u32) -> &mut Self {
        self.send(Mktdata, |out| {
            let mut it = Quote::encode(out);
            it.instrument_id(id).source_id(1).flags(3).bid_price(99).ask_price(101);
            it.bid_quantity(1).ask_quantity(1).bid_source_count(1).ask_source_count(1);
        })
    }

    pub fn trade(&mut self, id: u32, trade_id: u64) -> &mut Self {
        self.send(Mktdata, |out| {
            _ = Trade::encode(out).instrument_id(id).source_id(1).trade_id(trade_id)
        })
    }

    pub fn midpoint(&mut self, id: u32, method: u8) -> &mut Self {
        let has_window = self.schema == 3;
        self.send(Mktdata, |out| {
            let fill = |mut it: Encoder<'_, Midpoint<'static>>| {
                it.instrument_id(id)
                    .source_id(1)
                    .method(method)
                    .timestamp(5)
                    .compute_timestamp(6)
                    .price(100);
            };
            if has_window {
                fill(MidpointWindow::encode(out).start())
            } else {
                fill(Midpoint::encode(out))
            }
        })
    }

    /// Makes `left` rest at `key`, and returns the counter and what rested before.
    fn change(&mut self, id: u32, key: u64, left: u64) -> (u32, u64) {
        let book = self.book(id);
        book.counter = book.counter.wrapping_add(1);
        let before =
            if left == 0 { book.resting.remove(&key) } else { book.resting.insert(key, left) };
        (book.counter, before.unwrap_or(0))
    }

    fn level(&mut self, id: u32, key: u64, left: u64) -> &mut Self {
        let (counter, before) = self.change(id, key, left);
        let action = if left == 0 { 3 } else { 1 + u8::from(before > 0) };
        self.send(Mktdata, |out| {
            let mut it = LevelUpdate::encode(out);
            it.instrument_id(id).source_id(1).instrument_seq(counter);
            it.side(side(key)).action(action).price(price(key)).quantity(left);
        })
    }

    /// An order of 10, or a level.
    pub fn add(&mut self, id: u32, key: u64) -> &mut Self {
        if self.feed == Feed::MarketByPrice {
            return self.level(id, key, 10);
        }
        let (counter, _) = self.change(id, key, 10);
        self.send(Mktdata, |out| {
            let mut it = OrderAdd::encode(out);
            it.instrument_id(id).source_id(1).instrument_seq(counter);
            it.order_id(key).side(side(key)).price(price(key)).quantity(10);
        })
    }

    pub fn cancel(&mut self, id: u32, key: u64) -> &mut Self {
        if self.feed == Feed::MarketByPrice {
            return self.level(id, key, 0);
        }
        let (counter, _) = self.change(id, key, 0);
        self.send(Mktdata, |out| {
            OrderCancel::encode(out)
                .instrument_id(id)
                .source_id(1)
                .instrument_seq(counter)
                .order_id(key);
        })
    }

    /// Leaves `left` of the order. The trade's id is the order's.
    pub fn fill(&mut self, id: u32, key: u64, left: u64) -> &mut Self {
        if self.feed == Feed::MarketByPrice {
            return self.level(id, key, left);
        }
        let (counter, before) = self.change(id, key, left);
        self.send(Mktdata, |out| {
            let mut it = OrderExecute::encode(out);
            it.instrument_id(id).source_id(1).instrument_seq(counter).order_id(key).trade_id(key);
            it.aggressor_side(2 - side(key))
                .flags((left == 0).into())
                .price(price(key))
                .quantity(before - left);
        })
    }

    /// Of a market-by-price book's bids.
    pub fn clear_bids(&mut self, id: u32) -> &mut Self {
        self.book(id).resting.retain(|key, _| side(*key) == 1);
        let (counter, _) = self.change(id, 0, 0);
        self.send(Mktdata, |out| {
            _ = BookClear::encode(out).instrument_id(id).source_id(1).instrument_seq(counter)
        })
    }

    pub fn batch(&mut self, batch_id: u32) -> &mut Self {
        self.send(Mktdata, |out| _ = BatchBoundary::encode(out).batch_id(batch_id))
    }

    pub fn reset(&mut self, id: u32) -> &mut Self {
        let anchor = self.next[0];
        self.send(Mktdata, |out| {
            _ = InstrumentReset::encode(out).instrument_id(id).new_anchor_seq(anchor)
        })
    }

    pub fn snapshot(&mut self, id: u32) -> &mut Self {
        let taken = self.take_snapshot(id);
        self.send_snapshot(taken)
    }

    /// The instrument, the anchor and the book, to be sent now or later.
    pub fn take_snapshot(&mut self, id: u32) -> (u32, u64, Book) {
        self.book(id).snapshots += 1;
        (id, self.next[0] - 1, self.book(id).clone())
    }

    pub fn send_snapshot(&mut self, taken: (u32, u64, Book)) -> &mut Self {
        self.send_snapshot_amid(taken, |_| {})
    }

    /// Does `meanwhile` before each of its records.
    pub fn send_snapshot_amid(
        &mut self,
        (id, anchor, book): (u32, u64, Book),
        mut meanwhile: impl FnMut(&mut Self),
    ) -> &mut Self {
        let (Book { counter, snapshots, resting }, by_price) =
            (book, self.feed == Feed::MarketByPrice);
        let begin = |mut it: Encoder<'_, SnapshotBegin<'static>>| {
            it.instrument_id(id).anchor_seq(anchor).total(resting.len() as u32);
            it.snapshot_id(snapshots).last_instrument_seq(counter);
        };
        self.send(Snapshot, |out| {
            if by_price {
                begin(SnapshotDepth::encode(out).start())
            } else {
                begin(SnapshotBegin::encode(out))
            }
        });
        for (key, quantity) in resting {
            meanwhile(self);
            let (side, price) = (side(key), price(key));
            self.send(Snapshot, |out| match by_price {
                true => {
                    _ = SnapshotLevel::encode(out)
                        .snapshot_id(snapshots)
                        .side(side)
                        .price(price)
                        .quantity(quantity)
                }
                false => {
                    let mut it = SnapshotOrder::encode(out);
                    it.snapshot_id(snapshots)
                        .order_id(key)
                        .side(side)
                        .price(price)
                        .quantity(quantity);
                }
            });
        }
        self.send(Snapshot, |out| {
            _ = SnapshotEnd::encode(out).instrument_id(id).anchor_seq(anchor).snapshot_id(snapshots)
        })
    }
}
