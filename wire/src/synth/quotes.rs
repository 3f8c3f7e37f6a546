//! A market whose quotes compress about as well as a real venue's.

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

        out.extend([0x03, 60, 0, 0]);
        out.extend((instrument as u32).to_le_bytes());
        out.extend([1, 0, 0x03, 0]);
        // Venues stamp in milliseconds.
        out.extend((now_ns - now_ns % 1_000_000).to_le_bytes());
        for (ticks, quantity) in [top.bid, top.bid + 1].into_iter().zip(top.quantities) {
            out.extend((ticks * top.tick).to_le_bytes());
            out.extend(quantity.to_le_bytes());
        }
        top.source_counts.iter().for_each(|count| out.extend(count.to_le_bytes()));
        out.extend([0; 4]);
    }
}
