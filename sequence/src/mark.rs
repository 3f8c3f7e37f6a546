//! An arrival's numbers and times, and the numbers that are missing between two arrivals.

use dz_wire::{Envelope, SECOND};
use serde::{Deserialize, Serialize};

/// One arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub seq: u64,
    #[serde(default = "one")]
    pub count: u32,
    /// The source port.
    #[serde(default)]
    pub sender: Option<u16>,
    pub send_ns: Option<u64>,
    pub recv_ns: u64,
    /// Its ordinal among all of the engine's arrivals, from 1.
    pub position: u64,
}

fn one() -> u32 {
    1
}

impl Mark {
    #[inline(always)]
    pub(crate) fn of(envelope: &Envelope, position: u64) -> Self {
        let Envelope { seq, count, send_ns, recv_ns, source, .. } = *envelope;
        Self { seq, count, sender: Some(source.port()), send_ns, recv_ns, position }
    }

    /// The number after its last.
    #[inline(always)]
    pub fn end(&self) -> u64 {
        self.seq.saturating_add(self.count.into())
    }

    pub(crate) fn has_other_sender(&self, other: &Self) -> bool {
        self.sender.zip(other.sender).is_some_and(|(own, other)| own != other)
    }
}

/// A number whose send time is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waypoint {
    pub seq: u64,
    pub send_ns: u64,
}

/// The numbers that are missing between two arrivals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hole {
    pub before: Mark,
    pub after: Mark,
    /// The first and last slot where its numbers would have come. Slot `n` is just before the
    /// arrival at position `n`.
    pub slots: (u64, u64),
    /// On the engine's clock.
    pub opened_ns: u64,
    /// Another port used one of its numbers meanwhile, so the two may share a counter.
    #[serde(default)]
    pub(crate) is_crossed: bool,
}

impl Hole {
    pub(crate) fn between(before: Mark, after: Mark, opened_ns: u64) -> Option<Self> {
        let slots = (before.position.min(after.position) + 1, before.position.max(after.position));
        let hole = Self { before, after, slots, opened_ns, is_crossed: false };
        (after.seq > before.end()).then_some(hole)
    }

    /// Whether `mark` belongs in it, by its send time as well as by its number.
    pub(crate) fn fits(&self, mark: &Mark) -> bool {
        (self.before.end()..self.after.seq).contains(&mark.seq)
            && (self.before.send_ns..self.after.send_ns).contains(&mark.send_ns)
    }

    /// Whether `before` took so much longer to come than `after` that the numbers between them may
    /// have come, and been lost, ahead of it.
    pub(crate) fn follows_a_straggler(&self) -> bool {
        let latency = |it: Mark| it.send_ns.map(|ns| i128::from(it.recv_ns) - i128::from(ns));
        let latencies = latency(self.before).zip(latency(self.after));
        latencies.is_some_and(|(before, after)| before - after > SECOND.into())
    }

    pub fn count(&self) -> u64 {
        self.after.seq - self.before.end()
    }

    /// The first and the last.
    pub fn missing(&self) -> (u64, u64) {
        (self.before.end(), self.after.seq - 1)
    }
}
