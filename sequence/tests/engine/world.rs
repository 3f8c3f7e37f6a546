//! A publisher of any protocol, and a path that loses, delays and copies its datagrams.

use dz_wire::{Envelope, PortRole};
use fastrand::Rng;

use crate::vantage::{MILLISECOND, START_NS, envelope};

#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub envelope: Envelope,
    /// From 0.
    pub era: u32,
}

#[derive(Debug)]
pub struct World {
    pub shares_counter: bool,
    pub sent: Vec<Sent>,
    /// Each with its index among those sent.
    pub arrivals: Vec<(usize, Envelope)>,
}

/// Runs `check` on each seed, and names the one that fails.
pub fn each_seed(check: impl Fn(u64) + std::panic::RefUnwindSafe) {
    let number = |name| std::env::var(name).ok().map(|it| it.parse::<u64>().unwrap());
    let first = number("SEED").unwrap_or_else(|| fastrand::u64(..u64::MAX / 2));
    for seed in (first..).take(number("SCENARIOS").unwrap_or(300) as usize) {
        assert!(std::panic::catch_unwind(|| check(seed)).is_ok(), "SEED={seed}");
    }
}

impl World {
    /// With `counts_messages`, a datagram takes up to five numbers. Each era's first datagrams are
    /// left alone, since nothing can be said of a counter until some have come.
    pub fn new(seed: u64, counts_messages: bool) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let step_ns = rng.choice([20_000, 3 * MILLISECOND, 400 * MILLISECOND]).unwrap();
        let (ports, has_clock) = (rng.usize(1..=3), rng.u8(..4) > 0);
        let shares_counter = ports > 1 && has_clock && rng.bool();
        let (mut sent, mut arrivals, mut now_ns) = (Vec::new(), Vec::new(), START_NS);
        for era in 0..rng.u32(1..=3) {
            let mut next = [0; 3];
            for nth in 0..rng.usize(60..600) {
                let is_spared = nth < 12;
                let port =
                    if is_spared { nth % ports } else { rng.usize(..ports) * rng.usize(..2) };
                // Counters that run in step would read as one.
                let extra = if is_spared && !shares_counter && port == 0 { 3 } else { 0 };
                for _ in 0..=extra {
                    now_ns += step_ns;
                    let next = &mut next[if shares_counter { 0 } else { port }];
                    let envelope = Envelope {
                        session: u64::from(era) << 40,
                        count: if counts_messages { rng.u32(1..=5) } else { 1 },
                        send_ns: has_clock.then_some(now_ns),
                        ..envelope(PortRole::ALL[port], *next, now_ns)
                    };
                    *next = envelope.end();
                    let copies = [0, 2, 1][rng.usize(..40).min(2)];
                    for _ in 0..if is_spared { 1 } else { copies } {
                        let is_delayed = !is_spared && rng.u8(..30) == 0;
                        let delay_ns = if is_delayed { rng.u64(..4 * step_ns) } else { 0 };
                        let recv_ns = now_ns + delay_ns;
                        arrivals.push((sent.len(), Envelope { recv_ns, ..envelope }));
                    }
                    sent.push(Sent { envelope, era });
                }
            }
            now_ns += 4 * step_ns;
        }
        arrivals.sort_by_key(|(_, it)| it.recv_ns);
        Self { shares_counter, sent, arrivals }
    }

    pub fn envelopes(&self) -> Vec<Envelope> {
        self.arrivals.iter().map(|(_, it)| *it).collect()
    }

    /// The numbers that were lost between two that arrived, as the sender knows them.
    pub fn gaps(&self) -> Vec<(u64, u64)> {
        let counter =
            |it: &Sent| (it.era, if self.shares_counter { 0 } else { it.envelope.role as u8 });
        let mut arrived: Vec<_> = self.arrivals.iter().map(|(at, _)| self.sent[*at]).collect();
        arrived.sort_by_key(|it| (counter(it), it.envelope.seq));
        let pairs = arrived.windows(2).filter(|it| counter(&it[0]) == counter(&it[1]));
        let ends = pairs.map(|it| (it[0].envelope.end(), it[1].envelope.seq));
        let mut gaps: Vec<_> =
            ends.filter(|(from, to)| from < to).map(|it| (it.0, it.1 - 1)).collect();
        gaps.sort_unstable();
        gaps
    }
}
