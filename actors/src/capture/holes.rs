//! Works out where in a ring's traffic its drops fell. Arithmetic only.
//!
//! The kernel drops only between blocks. Mostly the ring is full and it waits for the oldest
//! block, so the hole comes just before that block's next use: after everything still queued.
//! It can also drop a packet that races with the closing of a block, at any boundary.

use std::collections::VecDeque;

use super::packet_socket::Statistics;

/// Drops between two readings of the statistics.
#[derive(Debug)]
struct Hole {
    count: u64,
    /// Packets accepted at each of the two readings.
    accepted: (u64, u64),
    /// If the ring was full: the first and last block that the hole may come before.
    before_blocks: Option<(u64, u64)>,
}

/// What to declare at one boundary between blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Boundary {
    /// Drops lie here or further on, up to the boundary that settles them.
    pub opens: bool,
    pub settles: u64,
    pub doubt: bool,
}

#[derive(Debug, Default)]
pub(super) struct Holes {
    accepted: u64,
    /// The ring may have filled again before the previous reading.
    was_refilled: bool,
    ahead: VecDeque<Hole>,
    /// Passed, but waiting for an overlapping hole to end.
    unsettled: u64,
}

impl Holes {
    /// Packets that the kernel has put in the ring.
    pub fn accepted(&self) -> u64 {
        self.accepted
    }

    /// Takes the statistics read just after a release. `next_use` numbers that block's next use,
    /// and `refilled` says that it was ours again by the end of the reading.
    pub fn observe(&mut self, statistics: Statistics, next_use: u64, refilled: bool) {
        let accepted = (self.accepted, self.accepted + statistics.accepted);
        let was_full = statistics.freezes > 0 || self.was_refilled;
        (self.accepted, self.was_refilled) = (accepted.1, refilled);
        if statistics.drops > 0 {
            let before_blocks = was_full.then_some((next_use, next_use + u64::from(refilled)));
            self.ahead.push_back(Hole { count: statistics.drops, accepted, before_blocks });
        }
    }

    /// Called once before each block, given how many packets the earlier ones held.
    pub fn boundary(&mut self, block: u64, consumed: u64) -> Boundary {
        let (mut boundary, mut still_open) = (Boundary::default(), false);
        self.ahead.retain(|hole| {
            let (begun, over) = match hole.before_blocks {
                Some((first, last)) => (block >= first, block >= last),
                None => (consumed >= hole.accepted.0, consumed >= hole.accepted.1),
            };
            boundary.opens |= begun;
            boundary.doubt |= !begun && (hole.accepted.0..=hole.accepted.1).contains(&consumed);
            still_open |= begun && !over;
            self.unsettled += if over { hole.count } else { 0 };
            !over
        });
        if !still_open {
            boundary.settles = std::mem::take(&mut self.unsettled);
        }
        Boundary { doubt: boundary.doubt && !boundary.opens, ..boundary }
    }

    /// Every drop that has not been settled.
    pub fn take_all(&mut self) -> u64 {
        std::mem::take(&mut self.unsettled)
            + self.ahead.drain(..).map(|hole| hole.count).sum::<u64>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLOCKS: u64 = 4;
    const PER_BLOCK: u64 = 3;

    /// The kernel's side of a ring.
    #[derive(Default)]
    struct Kernel {
        accepted: u64,
        released: u64,
        unread: Statistics,
        /// The block that each drop came before.
        drops: Vec<u64>,
    }

    impl Kernel {
        fn closed(&self) -> u64 {
            self.accepted / PER_BLOCK
        }

        fn receive(&mut self, packets: u64) {
            for _ in 0..packets {
                if self.closed() == self.released + BLOCKS {
                    self.unread.drops += 1;
                    self.drops.push(self.closed());
                } else {
                    self.accepted += 1;
                    self.unread.accepted += 1;
                    self.unread.freezes += u64::from(self.closed() == self.released + BLOCKS);
                }
            }
        }
    }

    #[test]
    fn every_drop_is_declared_in_a_span_that_holds_it() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut kernel, mut holes) = (Kernel::default(), Holes::default());
            let (mut opened, mut declared) = (None, 0);
            // Odd seeds also receive between the release and the reading.
            let racing = seed % 2 * 5;
            for step in 0..200 {
                let live = u64::from(step < 150);
                kernel.receive(live * rng.u64(..8));
                if kernel.closed() == kernel.released {
                    continue;
                }
                kernel.released += 1;
                kernel.receive(live * rng.u64(..=racing));
                let next_use = kernel.released - 1 + BLOCKS;
                let refilled = kernel.closed() > next_use;
                holes.observe(std::mem::take(&mut kernel.unread), next_use, refilled);

                let here = kernel.released;
                let boundary = holes.boundary(here, here * PER_BLOCK);
                opened = opened.or(boundary.opens.then_some(here));
                if boundary.settles > 0 {
                    let span = opened.take().unwrap()..=here;
                    let drops = &kernel.drops[declared..][..boundary.settles as usize];
                    assert!(
                        drops.iter().all(|at| span.contains(at)),
                        "seed {seed}: {drops:?} {span:?}"
                    );
                    assert!(racing > 0 || span.start() == span.end(), "seed {seed}: not exact");
                    declared += drops.len();
                }
            }
            assert_eq!(declared + holes.take_all() as usize, kernel.drops.len(), "seed {seed}");
        }
    }

    #[test]
    fn a_drop_with_room_in_the_ring_is_placed_by_the_accepted_count() {
        let mut holes = Holes::default();
        holes.observe(Statistics { accepted: 5, drops: 1, freezes: 0 }, 4, false);
        assert_eq!(holes.boundary(1, 3), Boundary { opens: true, settles: 0, doubt: false });
        assert_eq!(holes.boundary(2, 6), Boundary { opens: true, settles: 1, doubt: false });
    }

    #[test]
    fn the_boundaries_ahead_of_an_overflow_are_in_doubt() {
        let mut holes = Holes::default();
        holes.observe(Statistics { accepted: 6, drops: 9, freezes: 1 }, 2, false);
        assert_eq!(holes.boundary(1, 3), Boundary { opens: false, settles: 0, doubt: true });
        assert_eq!(holes.boundary(2, 6), Boundary { opens: true, settles: 9, doubt: false });
    }
}
