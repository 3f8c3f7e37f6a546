//! What a datagram's number means on arrival, in constant time and space.
//!
//! This feeds health metrics. Verdicts need hindsight, and come from `dz-analysis`.

use crate::Header;

/// How far behind the highest number a datagram is still told from a duplicate.
pub const WINDOW: u64 = 1024;
/// A step beyond this is a broken number, not that much loss.
pub const JUMP_MAX: u64 = 1 << 32;
/// Consecutive out-of-place numbers that prove a restart with no new Reset Count.
const RESTART_RUN: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    InOrder,
    Gap {
        missing: u64,
    },
    Duplicate,
    Reordered,
    Backward,
    ForwardJump,
    /// The Reset Count changed.
    Reset,
    /// The numbers began again under the same Reset Count.
    Restart,
}

/// One channel instance's place in its sequence series.
#[derive(Clone, Debug)]
pub struct Tracker {
    reset_count: u8,
    highest: u64,
    highest_send_ns: u64,
    /// Bit `n % WINDOW` is set if `n` arrived.
    seen: [u64; (WINDOW / 64) as usize],
    /// The latest number and the length of a run that does not fit the era.
    stray: (u64, u32),
}

impl Tracker {
    pub fn new(header: Header<'_>) -> Self {
        let mut tracker = Self {
            reset_count: header.reset_count(),
            highest: header.sequence(),
            highest_send_ns: header.send_ns(),
            seen: Default::default(),
            stray: (0, 0),
        };
        tracker.mark(tracker.highest, true);
        tracker
    }

    pub fn highest(&self) -> u64 {
        self.highest
    }

    #[inline]
    pub fn track(&mut self, header: Header<'_>) -> Arrival {
        let next = self.highest.checked_add(1) == Some(header.sequence());
        if next && header.reset_count() == self.reset_count {
            self.advance(header);
            return Arrival::InOrder;
        }
        self.track_irregular(header)
    }

    #[inline]
    fn advance(&mut self, header: Header<'_>) {
        (self.highest, self.highest_send_ns) = (header.sequence(), header.send_ns());
        self.stray.1 = 0;
        self.mark(self.highest, true);
    }

    #[cold]
    fn track_irregular(&mut self, header: Header<'_>) -> Arrival {
        let sequence = header.sequence();
        if header.reset_count() != self.reset_count {
            *self = Self::new(header);
            return Arrival::Reset;
        }
        let arrival = match sequence.checked_sub(self.highest) {
            Some(step) if step > JUMP_MAX => Arrival::ForwardJump,
            Some(step @ 2..) => {
                (1..step.min(WINDOW + 1)).for_each(|back| self.mark(sequence - back, false));
                self.advance(header);
                return Arrival::Gap { missing: step - 1 };
            }
            _ if self.highest - sequence >= WINDOW => Arrival::Backward,
            _ if self.is_seen(sequence) => Arrival::Duplicate,
            _ => {
                self.mark(sequence, true);
                Arrival::Reordered
            }
        };

        // A copy made by the network keeps its send time; a restarted publisher's is new.
        let newly_sent = header.send_ns() > self.highest_send_ns;
        let near_start = sequence <= self.highest / 2;
        let out_of_place = matches!(arrival, Arrival::Backward | Arrival::ForwardJump);
        if newly_sent && (near_start || out_of_place) {
            let continues = (1..=2).contains(&sequence.wrapping_sub(self.stray.0));
            self.stray = (sequence, if continues { self.stray.1 + 1 } else { 1 });
            if self.stray.1 >= RESTART_RUN {
                *self = Self::new(header);
                return Arrival::Restart;
            }
        }
        arrival
    }

    #[inline]
    fn mark(&mut self, sequence: u64, seen: bool) {
        let word = &mut self.seen[(sequence % WINDOW / 64) as usize];
        *word = *word & !(1 << (sequence % 64)) | u64::from(seen) << (sequence % 64);
    }

    fn is_seen(&self, sequence: u64) -> bool {
        self.seen[(sequence % WINDOW / 64) as usize] >> (sequence % 64) & 1 == 1
    }
}

#[cfg(test)]
mod tests {
    use super::Arrival::*;
    use super::*;
    use crate::HeaderFields;

    /// Tracks (reset count, sequence, send time); the first opens the instance.
    fn track(arrivals: &[(u8, u64, u64)]) -> Vec<Arrival> {
        let encode = |&(reset_count, sequence, send_ns): &(u8, u64, u64)| {
            HeaderFields { reset_count, sequence, send_ns, ..Default::default() }.encode()
        };
        let mut tracker = Tracker::new(Header::new(&encode(&arrivals[0])).unwrap());
        arrivals[1..].iter().map(|a| tracker.track(Header::new(&encode(a)).unwrap())).collect()
    }

    fn numbers(sequences: &[u64]) -> Vec<Arrival> {
        track(&sequences.iter().map(|&n| (0, n, n)).collect::<Vec<_>>())
    }

    #[test]
    fn gaps_duplicates_and_reordering_are_told_apart() {
        let expected = [InOrder, Gap { missing: 2 }, Reordered, Duplicate, Duplicate, InOrder];
        assert_eq!(numbers(&[5, 6, 9, 7, 7, 9, 10]), expected);
    }

    #[test]
    fn the_window_and_the_jump_limit_are_exact() {
        let expected = [Gap { missing: 1999 }, Reordered, Backward, ForwardJump];
        assert_eq!(numbers(&[0, 2000, 977, 976, 2001 + JUMP_MAX]), expected);
        assert_eq!(numbers(&[0, JUMP_MAX]), [Gap { missing: JUMP_MAX - 1 }]);
        assert_eq!(numbers(&[u64::MAX, 0]), [Backward]);
    }

    #[test]
    fn a_number_skipped_a_window_later_is_not_taken_as_seen() {
        assert_eq!(numbers(&[1, 1026, 1025])[1], Reordered);
    }

    #[test]
    fn any_change_of_reset_count_is_a_reset() {
        assert_eq!(track(&[(255, 9, 0), (0, 0, 1), (0, 1, 2)]), [Reset, InOrder]);
    }

    #[test]
    fn gaps_are_seen_again_after_a_restart_without_a_new_count() {
        let restarted = [(0, 5000, 1), (0, 0, 2), (0, 1, 3), (0, 2, 4), (0, 3, 5), (0, 6, 6)];
        assert_eq!(track(&restarted)[3..], [Restart, Gap { missing: 2 }]);
        assert_eq!(numbers(&[5000, 0, 1, 2, 3, 4]), [Backward; 5], "old copies are no restart");
    }
}
