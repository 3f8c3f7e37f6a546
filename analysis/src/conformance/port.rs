//! Puts one instance's datagrams in the order that they were numbered, each once, and knows since
//! when none has been missed. Each port waits alone: no rule depends on how ports interleave.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use serde::{Deserialize, Serialize};

use super::tally::{At, Doubt};
use crate::loss::GAP_OPEN_NS;

/// Datagrams whose digests are kept, to tell a copy from a different datagram.
const DIGESTS: usize = 1024;
/// A number that is used again this near the highest is a repeat, and further back a restart.
const REPEAT_MAX: u64 = 16;
/// Of datagrams that wait for a missing one. Past this and the window, it is given up early.
const QUEUED_MAX: usize = 2 << 20;
const SPARES_MAX: usize = 4096;

/// The datagrams that have been judged with none missed between them, up to the latest.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Run {
    pub from: u64,
    /// The send time of `from`; 0 if the run began with the era.
    pub from_ns: u64,
    /// It began after a gap, and not with the recording or the era.
    pub follows_gap: bool,
    pub latest: Option<At>,
}

impl Run {
    /// Set if something from this number on may have been missed.
    #[inline]
    pub fn doubt_since(&self, seq: u64) -> Option<Doubt> {
        (self.from > seq).then_some(Doubt::Loss)
    }

    pub fn has_reached(&self, seq: u64) -> bool {
        self.latest.is_some_and(|it| it.seq >= seq)
    }

    /// Whether nothing that was sent between these times was missed.
    pub fn covers(&self, from_ns: u64, to_ns: u64) -> bool {
        (self.from == 0 || self.from_ns < from_ns)
            && self.latest.is_some_and(|it| it.send_ns > to_ns)
    }

    /// Part of this datagram could not be read, which is as bad as losing it.
    pub fn break_after(&mut self, at: &At) {
        (self.from, self.from_ns) = (at.seq.saturating_add(1), at.send_ns);
    }

    #[inline]
    pub fn advance(&mut self, at: &At) {
        if at.seq != self.next() {
            (self.from, self.from_ns, self.follows_gap) =
                (at.seq, at.send_ns, self.latest.is_some());
        }
        self.latest = Some(*at);
    }

    #[inline]
    fn next(&self) -> u64 {
        self.latest.map_or(0, |it| it.seq.wrapping_add(1))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Held {
    pub at: At,
    #[serde(with = "serde_bytes")]
    pub payload: Vec<u8>,
    pub wire_len: u32,
}

/// Where a datagram stands on arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// It can be judged at once.
    Next,
    /// It waits for its turn.
    Ahead,
    Copy,
    /// Another datagram had its number.
    Divergent,
    /// Its turn has passed.
    Late,
    /// It has an old number and was sent after the highest, which no network does.
    Restart {
        highest: u64,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Port {
    /// The number and send time of the highest that has arrived.
    highest: Option<(u64, u64)>,
    /// Each number with its digest, at the number modulo [`DIGESTS`].
    digests: Vec<(u64, u64)>,
    queue: VecDeque<Held>,
    queued_bytes: usize,
    #[serde(skip)]
    spare: Vec<Vec<u8>>,
}

/// 0 stands for one that the capture cut short, which equals any other.
#[inline]
pub(super) fn digest(payload: &[u8], wire_len: u32) -> u64 {
    let whole = payload.len() >= wire_len as usize;
    if whole { foldhash::fast::FixedState::default().hash_one(payload) | 1 } else { 0 }
}

impl Port {
    #[inline]
    pub fn place(&mut self, run: &Run, at: &At, digest: u64) -> Place {
        let (highest, highest_ns) = self.highest.unwrap_or_default();
        if at.seq > highest || self.highest.is_none() {
            self.highest = Some((at.seq, at.send_ns));
            self.remember(at.seq, digest);
            return if at.seq == run.next() && self.queue.is_empty() {
                Place::Next
            } else {
                Place::Ahead
            };
        }
        self.place_behind(run, at, digest, (highest, at.send_ns > highest_ns))
    }

    #[cold]
    fn place_behind(
        &mut self,
        run: &Run,
        at: &At,
        digest: u64,
        (highest, newer): (u64, bool),
    ) -> Place {
        let slot = self.digests.get(at.seq as usize % DIGESTS).filter(|(seq, _)| *seq == at.seq);
        let earlier = slot.map(|(_, digest)| *digest).or_else(|| {
            let index = self.queue.binary_search_by_key(&at.seq, |it| it.at.seq).ok()?;
            Some(self::digest(&self.queue[index].payload, self.queue[index].wire_len))
        });
        let is_near = highest - at.seq < REPEAT_MAX;
        // Before anything has been judged, nothing says that a number far back is awaited.
        let awaited =
            if run.latest.is_some() { !run.has_reached(at.seq) } else { is_near || !newer };
        match earlier {
            Some(earlier) if earlier == digest || earlier == 0 || digest == 0 => Place::Copy,
            Some(_) if is_near || !newer => Place::Divergent,
            None if awaited || !newer => {
                if highest - at.seq < DIGESTS as u64 {
                    self.remember(at.seq, digest);
                }
                if awaited { Place::Ahead } else { Place::Late }
            }
            _ => Place::Restart { highest },
        }
    }

    #[inline]
    fn remember(&mut self, seq: u64, digest: u64) {
        if self.digests.is_empty() {
            // No slot holds a number that belongs in it.
            self.digests = (1..=DIGESTS as u64).map(|other| (other, 0)).collect();
        }
        self.digests[seq as usize % DIGESTS] = (seq, digest);
    }

    pub fn hold(&mut self, at: At, payload: &[u8], wire_len: u32) {
        let mut buffer = self.spare.pop().unwrap_or_default();
        payload.clone_into(&mut buffer);
        self.queued_bytes += size_of::<Held>() + payload.len();
        let held = Held { at, payload: buffer, wire_len };
        if self.queue.back().is_none_or(|last| last.at.seq < at.seq) {
            self.queue.push_back(held);
        } else {
            self.queue.insert(self.queue.partition_point(|it| it.at.seq < at.seq), held);
        }
    }

    /// The next that need not wait any longer. With no time, nothing waits.
    pub fn release(&mut self, run: &Run, now_ns: Option<u64>, window: usize) -> Option<Held> {
        let head = self.queue.front()?.at;
        // At a cold start nothing is known to be missing, so only the window is waited for.
        let is_due = |now_ns: u64| {
            let has_waited = run.latest.is_none() || now_ns.abs_diff(head.recv_ns) > GAP_OPEN_NS;
            self.queue.len() > window && (has_waited || self.queued_bytes > QUEUED_MAX)
        };
        if head.seq != run.next() && !now_ns.is_none_or(is_due) {
            return None;
        }
        let held = self.queue.pop_front()?;
        self.queued_bytes -= size_of::<Held>() + held.payload.len();
        Some(held)
    }

    pub fn recycle(&mut self, held: Held) {
        if self.spare.len() < SPARES_MAX {
            self.spare.push(held.payload);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn digests_are_saved_so_a_new_hash_needs_a_new_rule_set_version() {
        let bytes: Vec<u8> = (0..200).collect();
        assert_eq!(
            [super::digest(&bytes[..84], 84), super::digest(&bytes, 200)],
            [6246253824403300969, 292281804526107679]
        );
    }
}
