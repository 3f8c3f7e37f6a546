//! Where a feed's segments end, agreed between its rings without a lock.
//!
//! A cut is a receive time. Each ring ends its part when it gets there, so the parts of a
//! segment cover the same stretch of traffic however far one ring lags.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

/// A ring that lags by more segments than this ends its parts at once.
const REMEMBERED: u64 = 64;

/// What one ring tells the others. Written once a turn, never for each packet.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct RingShare {
    /// Bytes of its part of the newest segment.
    pub bytes: AtomicU64,
    /// The segment that `bytes` belongs to.
    pub segment: AtomicU64,
    /// The latest stamp that it has written.
    pub latest_ns: AtomicU64,
    /// All that it received before this is durable.
    pub durable_ns: AtomicU64,
    /// It will write no more to segments numbered below this.
    pub closed_below: AtomicU64,
    /// It has written its last packet.
    pub finished: AtomicBool,
}

pub(crate) struct Cuts {
    newest: AtomicU64,
    /// One above the newest segment that holds anything.
    used_below: AtomicU64,
    ends_ns: [AtomicU64; REMEMBERED as usize],
    /// `rotate_bytes`, or less on a small filesystem.
    pub size_limit: AtomicU64,
    pub rings: Vec<RingShare>,
}

impl Cuts {
    pub fn new(rings: usize, size_limit: u64, start_ns: u64) -> Self {
        Self {
            newest: 0.into(),
            used_below: 0.into(),
            ends_ns: std::array::from_fn(|_| 0.into()),
            size_limit: size_limit.into(),
            rings: (0..rings)
                .map(|_| RingShare { durable_ns: start_ns.into(), ..Default::default() })
                .collect(),
        }
    }

    pub fn newest(&self) -> u64 {
        self.newest.load(Acquire)
    }

    /// The last receive time that belongs in `segment`, once it has been cut.
    pub fn end_ns(&self, segment: u64) -> Option<u64> {
        match self.newest() - segment {
            0 => None,
            1..REMEMBERED => Some(self.ends_ns[(segment % REMEMBERED) as usize].load(Relaxed)),
            _ => Some(0),
        }
    }

    /// Ends `segment` at `at_ns` or the latest stamp written, unless someone already has.
    pub fn cut(&self, segment: u64, at_ns: u64) {
        if self.newest() == segment {
            let written = self.rings.iter().map(|ring| ring.latest_ns.load(Relaxed));
            self.ends_ns[(segment % REMEMBERED) as usize]
                .store(written.fold(at_ns, u64::max), Relaxed);
            // Release: whoever sees the new number sees the time. Of two rivals, either time serves.
            let _ = self.newest.compare_exchange(segment, segment + 1, AcqRel, Acquire);
        }
    }

    pub fn cut_if_used(&self, at_ns: u64) {
        let newest = self.newest();
        if self.is_used(newest) {
            self.cut(newest, at_ns);
        }
    }

    pub fn mark_used(&self, segment: u64) {
        self.used_below.fetch_max(segment + 1, Release);
    }

    pub fn is_used(&self, segment: u64) -> bool {
        segment < self.used_below.load(Acquire)
    }

    /// How much the rings other than `ring` have put in `segment`.
    pub fn bytes_of_others(&self, ring: usize, segment: u64) -> u64 {
        let others = self.rings.iter().enumerate().filter(|(other, _)| *other != ring);
        let here = others.filter(|(_, share)| share.segment.load(Relaxed) == segment);
        here.map(|(_, share)| share.bytes.load(Relaxed)).sum()
    }

    /// All that any ring received before this is durable.
    pub fn floor_ns(&self) -> u64 {
        self.rings.iter().map(|ring| ring.durable_ns.load(Relaxed)).min().unwrap_or(0)
    }

    /// Every ring has stopped in good order, and closed all that it wrote.
    pub fn is_complete(&self) -> bool {
        self.rings.iter().all(|ring| ring.finished.load(Acquire))
            && !self.is_used(self.sealed_below())
    }

    /// Segments numbered below this are complete on disk.
    pub fn sealed_below(&self) -> u64 {
        self.rings.iter().map(|ring| ring.closed_below.load(Acquire)).min().unwrap_or(0)
    }
}
