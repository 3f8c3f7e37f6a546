//! A venue and its publisher, each written out from the same raw numbers.

use std::net::SocketAddrV4;

use dz_storage::venue::{self, Connection, Record};
use dz_storage::{ArchiveWriter, ObjectHeader};
use dz_wire::message::*;
use dz_wire::*;
use serde_json::json;

use crate::rig::Rig;

pub const SYMBOLS: [&str; 3] = ["BTC-USD", "ETH-USD", "SOL-USD"];
/// From the venue's arrival to the publisher's.
pub const DELAY_NS: u64 = 2_500_000;

/// One event, as each side says it.
#[derive(Clone)]
pub struct Step {
    pub ns: u64,
    pub line: String,
    pub message: Vec<u8>,
}

/// When a datagram arrives, on which port, and its payload.
pub type Sent = (u64, PortRole, Vec<u8>);

pub struct World {
    pub feed: Feed,
    pub start_ns: u64,
    pub steps: Vec<Step>,
}

impl World {
    /// Six steps share each tick of the clock, and many a state comes again.
    pub fn new(rng: &mut fastrand::Rng, feed: Feed, count: u64) -> Self {
        Self::ticking(rng, feed, count, 1_000_000)
    }

    pub fn ticking(rng: &mut fastrand::Rng, feed: Feed, count: u64, tick_ns: u64) -> Self {
        let start_ns = dz_runtime::wall_ns() / (3600 * SECOND) * 3600 * SECOND - 1800 * SECOND;
        let step = |nth| Self::step(rng, feed, (nth, start_ns + (1 + nth / 6) * tick_ns));
        Self { feed, start_ns, steps: (0..count).map(step).collect() }
    }

    fn step(rng: &mut fastrand::Rng, feed: Feed, (nth, ns): (u64, u64)) -> Step {
        let (id, ts, mut message) = (rng.u32(..3), ns - 7_000_000, Vec::new());
        let (price, side) = (9950 + rng.i64(0..2), rng.u8(..2));
        let quantity = if rng.bool() { 1 } else { rng.u64(2..100_000) };
        let px = |raw: i64| format!("{}.{:02}", raw / 100, raw % 100);
        let mut line = match (feed, rng.u8(..20)) {
            (_, 0..3) => {
                let mut it = Trade::encode(&mut message);
                it.instrument_id(id).source_id(7).timestamp(ts).aggressor_side(2).flags(2);
                it.price(price).quantity(quantity).trade_id(nth);
                json!({"type": "trade", "px": px(price), "qty": quantity, "trade_id": nth, "aggressor": "sell", "sweep": true})
            }
            (Feed::TopOfBook, pick) => {
                let mut it = Quote::encode(&mut message);
                it.instrument_id(id).source_id(7).timestamp(ts).flags(0x09);
                it.bid_price(price).bid_quantity(quantity).bid_source_count(2);
                let ask = (pick > 3).then(|| {
                    it.flags(0x03).ask_price(10_050).ask_quantity(7);
                    json!(["100.5", "7"])
                });
                json!({"type": "quote", "bid": {"px": px(price), "qty": quantity, "count": 2}, "ask": ask})
            }
            (_, 3) => {
                let mut it = BookClear::encode(&mut message);
                it.instrument_id(id).source_id(7).timestamp(ts).scope(1).from_price(price);
                json!({"type": "clear", "side": "bid", "px": px(price)})
            }
            (_, pick) => {
                let (price, quantity) =
                    (price + 100 * i64::from(side), quantity * u64::from(pick > 8));
                let mut it = LevelUpdate::encode(&mut message);
                it.instrument_id(id).source_id(7).timestamp(ts).side(side);
                it.action(if quantity == 0 { 3 } else { 0 }).price(price).quantity(quantity);
                it.order_count(0xFFFF).level_index(0xFFFF);
                let side = ["bid", "ask"][usize::from(side)];
                json!({"type": "level", "side": side, "px": px(price), "qty": quantity})
            }
        };
        (line["symbol"], line["ts"]) = (SYMBOLS[id as usize].into(), ts.into());
        Step { ns, line: line.to_string(), message }
    }

    /// The listings and empty books, then `steps`.
    pub fn said(&self, steps: &[Step]) -> Vec<(u64, String)> {
        let listings = SYMBOLS
            .map(|it| json!({"type": "listing", "symbol": it, "price_exp": -2, "qty_exp": 0}));
        let books = SYMBOLS
            .map(|it| json!({"type": "book", "symbol": it, "ts": 0, "bids": [], "asks": []}));
        let opening = [listings, books].map(|it| (self.start_ns, json!(it).to_string()));
        opening.into_iter().chain(steps.iter().map(|it| (it.ns, it.line.clone()))).collect()
    }

    /// The definitions and empty snapshots, then a datagram for each of `steps`.
    pub fn sent(&self, steps: &[Step]) -> Vec<Sent> {
        let (mut bodies, mut numbers, mut sequences) = (Vec::new(), [0_u32; 3], [0; 3]);
        for (id, symbol) in (0..).zip(SYMBOLS) {
            let (mut definition, mut snapshot) = (Vec::new(), Vec::new());
            DefinitionLayout::of(self.feed, 3).encode(&mut definition, id, symbol, (-2, 0));
            definition[8] = 7;
            bodies.push((self.start_ns, PortRole::Refdata, definition));
            SnapshotDepth::encode(&mut snapshot).start().instrument_id(id);
            SnapshotEnd::encode(&mut snapshot).instrument_id(id);
            let is_depth = self.feed == Feed::MarketByPrice;
            bodies.extend(is_depth.then_some((self.start_ns, PortRole::Snapshot, snapshot)));
        }
        for Step { ns, mut message, .. } in steps.iter().cloned() {
            if matches!(message[0], 0x40 | 0x41) {
                let number = &mut numbers[usize::from(message[4])];
                *number += 1;
                message[12..16].copy_from_slice(&number.to_le_bytes());
            }
            bodies.push((ns, PortRole::Mktdata, message));
        }
        let datagram = |(ns, role, body): Sent| {
            sequences[role as usize] += 1;
            let header = HeaderFields {
                magic: self.feed.magic(),
                schema_version: 3,
                sequence: sequences[role as usize] - 1,
                send_ns: ns,
                declared_len: (HEADER_LEN + body.len()) as u16,
                ..Default::default()
            };
            (ns + DELAY_NS, role, [&header.encode()[..], &body].concat())
        };
        bodies.into_iter().map(datagram).collect()
    }
}

/// Into `venue/`, with `each` messages to an object. Returns the objects' paths.
pub fn record(rig: &Rig, said: &[(u64, String)], each: usize) -> Vec<std::path::PathBuf> {
    rig.sh("rm -rf venue");
    let header =
        venue::Header::new("synthetic", "ams", "v", "test", vec![Connection::stamped_by_us("ws")]);
    let mut writer = venue::ArchiveWriter::new(&rig.path("venue"), header).unwrap();
    let object = |messages: &[(u64, String)]| {
        for (recv_ns, line) in messages {
            writer
                .message(Record { connection: 0, recv_ns: *recv_ns, bytes: line.as_bytes() })
                .unwrap();
        }
        writer.rotate().unwrap().unwrap()
    };
    said.chunks(each).map(object).collect()
}

/// Into `ams/synthetic/`, in several objects.
pub fn archive(rig: &Rig, sent: &[Sent]) {
    rig.sh("rm -rf ams");
    let writer = ArchiveWriter::new(&rig.path("ams/synthetic"), ObjectHeader::synthetic("ams"));
    let mut writer = writer.unwrap().rotating_at(50_000);
    for (recv_ns, role, payload) in sent {
        let datagram = Datagram {
            protocol: Default::default(),
            recv_ns: *recv_ns,
            stamp_kind: StampKind::KernelSoftware,
            src: SocketAddrV4::new(synth::SOURCE_ADDR, 1),
            dst: SocketAddrV4::new(synth::GROUP, synth::PORTS[*role as usize]),
            role: *role,
            ttl: 1,
            payload,
            wire_len: payload.len() as u32,
            drops_before: 0,
        };
        writer.datagram(&datagram).unwrap();
    }
    writer.rotate().unwrap();
}
