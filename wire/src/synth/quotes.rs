//! A market whose quotes compress about as well as a real venue's.

use crate::message::Quote;

const INSTRUMENTS: usize = 200;

struct Top {
    tick: i64,
    /// In ticks.
    bid: i64,
    quantities: [u64; 2],
    source_counts: [u16; 2],
}

pub(super) struct Market {
    rng: fastrand::Rng,
    tops: Vec<Top>,
}

impl Market {
    pub(super) fn new(mut rng: fastrand::Rng) -> Self {
        let tops = (0..INSTRUMENTS).map(|_| Top {
            tick: 10_i64.pow(rng.u32(2..=8)),
            bid: rng.i64(10_000..100_000),
            quantities: [rng.u64(1..100_000), rng.u64(1..100_000)],
            source_counts: [1, 1],
        });
        Self { tops: tops.collect(), rng }
    }

    /// Moves one instrument, and appends its Quote message.
    pub(super) fn quote(&mut self, now_ns: u64, out: &mut Vec<u8>) {
        let rng = &mut self.rng;
        // A few instruments make most of the traffic.
        let instrument = (rng.f32().powi(3) * INSTRUMENTS as f32) as usize % INSTRUMENTS;
        let top = &mut self.tops[instrument];
        if rng.u8(..8) == 0 {
            top.bid = (top.bid + rng.i64(-2..=2)).max(1);
        }
        let side = rng.usize(..2);
        let size_bits = rng.u32(8..22);
        top.quantities[side] = rng.u64(1..1 << size_bits);
        top.source_counts[side] = rng.u16(1..12);

        let mut quote = Quote::encode(out);
        // Venues stamp in milliseconds.
        quote
            .instrument_id(instrument as u32)
            .source_id(1)
            .flags(3)
            .timestamp(now_ns - now_ns % 1_000_000);
        quote
            .bid_price(top.bid * top.tick)
            .bid_quantity(top.quantities[0])
            .bid_source_count(top.source_counts[0]);
        quote
            .ask_price((top.bid + 1) * top.tick)
            .ask_quantity(top.quantities[1])
            .ask_source_count(top.source_counts[1]);
    }
}
