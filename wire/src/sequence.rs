//! What a datagram's number means on arrival, in constant time and space.
//!
//! This feeds health metrics. Verdicts need hindsight, and come from `dz-analysis`.

use crate::Envelope;

/// How far behind the highest number a datagram is still told from a duplicate.
pub const WINDOW: u64 = 1024;
/// A step beyond this is a broken number, not that much loss.
pub const JUMP_MAX: u64 = 1 << 32;
/// How many numbers can be lost as a counter wraps, and it still be seen to have wrapped.
const WRAP_REACH: u64 = 1 << 20;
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
    /// The session or Reset Count changed.
    Reset,
    /// The numbers began again under the same Reset Count.
    Restart,
}

/// One channel instance's place in its sequence series.
#[derive(Clone, Debug)]
pub struct Tracker {
    session: u64,
    /// The last number taken. It counts on where a protocol's numbers wrap.
    highest: u64,
    highest_send_ns: Option<u64>,
    /// Bit `n % WINDOW` is set if `n` arrived.
    seen: [u64; (WINDOW / 64) as usize],
    /// Where a run that does not fit the era would go on, and its length.
    stray: (u64, u32),
}

/// A number of `mask`'s width, counted on from `near` if the counter has just wrapped or is about to.
#[inline(always)]
pub fn unwrapped(seq: u64, mask: u64, near: u64) -> u64 {
    if mask == u64::MAX {
        return seq;
    }
    // Any other step back is a restart.
    let reach = (mask / 4).min(WRAP_REACH);
    let (laps, own) = (near & !mask, near & mask);
    match laps | seq {
        same if own > mask - reach && seq < reach => same.saturating_add(mask + 1),
        same if own < reach && seq > mask - reach && laps > 0 => same - (mask + 1),
        same => same,
    }
}

impl Tracker {
    pub fn new(first: &Envelope) -> Self {
        let mut tracker = Self {
            session: first.session,
            highest: 0,
            highest_send_ns: None,
            seen: Default::default(),
            stray: (0, 0),
        };
        tracker.advance(first.seq, first);
        tracker
    }

    pub fn highest(&self) -> u64 {
        self.highest
    }

    /// The first number of `envelope`, as [`Self::highest`] counts.
    #[inline(always)]
    pub fn number(&self, envelope: &Envelope) -> u64 {
        unwrapped(envelope.seq, envelope.protocol.number_mask(), self.highest)
    }

    #[inline(always)]
    pub fn track(&mut self, envelope: &Envelope) -> Arrival {
        if self.highest.checked_add(1) == Some(envelope.seq) && envelope.session == self.session {
            self.advance(envelope.seq, envelope);
            return Arrival::InOrder;
        }
        self.track_irregular(*envelope)
    }

    #[inline(always)]
    fn advance(&mut self, sequence: u64, envelope: &Envelope) {
        self.highest = match envelope.count {
            0 => sequence.saturating_sub(1),
            count => sequence.saturating_add(u64::from(count) - 1),
        };
        (self.highest_send_ns, self.stray.1) = (envelope.send_ns, 0);
        self.mark_all(sequence, envelope.count);
    }

    #[cold]
    fn track_irregular(&mut self, envelope: Envelope) -> Arrival {
        if envelope.session != self.session {
            *self = Self::new(&envelope);
            return Arrival::Reset;
        }
        let sequence = self.number(&envelope);
        let arrival = match sequence.checked_sub(self.highest) {
            Some(step) if step > JUMP_MAX => Arrival::ForwardJump,
            Some(step @ 1..) => {
                (1..step.min(WINDOW + 1)).for_each(|back| self.mark(sequence - back, false));
                self.advance(sequence, &envelope);
                return if step == 1 {
                    Arrival::InOrder
                } else {
                    Arrival::Gap { missing: step - 1 }
                };
            }
            _ if sequence.saturating_add(envelope.count.into()).saturating_sub(1)
                > self.highest =>
            {
                self.advance(sequence, &envelope);
                return Arrival::InOrder;
            }
            _ if self.highest - sequence >= WINDOW => Arrival::Backward,
            _ if self.is_seen(sequence) || envelope.count == 0 => Arrival::Duplicate,
            _ => {
                self.mark_all(sequence, envelope.count);
                Arrival::Reordered
            }
        };

        // A copy made by the network keeps its send time; a restarted publisher's is new.
        let newly_sent = envelope.send_ns.is_none() || envelope.send_ns > self.highest_send_ns;
        let near_start = sequence <= self.highest / 2;
        let out_of_place = matches!(arrival, Arrival::Backward | Arrival::ForwardJump);
        if newly_sent && (near_start || out_of_place) {
            let continues = sequence.wrapping_sub(self.stray.0) <= 1;
            let next = sequence.wrapping_add(envelope.count.into());
            self.stray = (next, if continues { self.stray.1 + 1 } else { 1 });
            if self.stray.1 >= RESTART_RUN {
                *self = Self::new(&envelope);
                return Arrival::Restart;
            }
        }
        arrival
    }

    #[inline(always)]
    fn mark_all(&mut self, first: u64, count: u32) {
        (0..WINDOW.min(count.into())).for_each(|nth| self.mark(first.wrapping_add(nth), true));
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
    use crate::Protocol;

    fn envelope(session: u8, seq: u64, send_ns: u64) -> Envelope {
        let address = "192.0.2.1:1".parse().unwrap();
        Envelope {
            source: address,
            destination: address,
            channel_id: 0,
            role: Default::default(),
            protocol: Protocol::DOUBLEZERO,
            feed: None,
            session: session.into(),
            seq,
            count: 1,
            send_ns: Some(send_ns),
            recv_ns: 0,
        }
    }

    /// The first opens the instance.
    fn track_all(mut envelopes: impl Iterator<Item = Envelope>) -> Vec<Arrival> {
        let mut tracker = Tracker::new(&envelopes.next().unwrap());
        envelopes.map(|it| tracker.track(&it)).collect()
    }

    /// Tracks (reset count, sequence, send time).
    fn track(arrivals: &[(u8, u64, u64)]) -> Vec<Arrival> {
        track_all(arrivals.iter().map(|it| envelope(it.0, it.1, it.2)))
    }

    #[test]
    fn messages_are_counted_through_heartbeats_and_a_wrap() {
        let (top, protocol) = (u64::from(u32::MAX), Protocol::named("xdp").unwrap());
        let arrivals =
            [(top - 9, 3), (top - 6, 0), (top - 4, 0), (top - 4, 4), (2, 5), (7, 1), (top, 3)];
        let each = arrivals.map(|(seq, count)| Envelope { count, protocol, ..envelope(0, seq, 0) });
        let gap = |missing| Gap { missing };
        assert_eq!(
            track_all(each.into_iter()),
            [InOrder, gap(2), InOrder, gap(3), InOrder, Reordered]
        );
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
