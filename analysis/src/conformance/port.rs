//! One instance's datagrams as they are judged: since when none has been missed, and what the
//! latest held.

use std::hash::BuildHasher;

use serde::{Deserialize, Serialize};

use super::tally::{At, Doubt};

/// Datagrams whose digests are kept, to tell a copy from a different datagram.
const DIGESTS: usize = 1024;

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

/// Each number with its digest, at the number modulo [`DIGESTS`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Digests(Vec<(u64, u64)>);

/// 0 stands for one that the capture cut short, which equals any other.
#[inline]
fn digest(payload: &[u8], wire_len: u32) -> u64 {
    let whole = payload.len() >= wire_len as usize;
    if whole { foldhash::fast::FixedState::default().hash_one(payload) | 1 } else { 0 }
}

impl Held {
    /// One that the capture cut short equals any other.
    pub fn is_copy(&self, other: &Self) -> bool {
        let is_cut = |it: &Self| it.payload.len() < it.wire_len as usize;
        self.payload == other.payload || is_cut(self) || is_cut(other)
    }
}

impl Digests {
    #[inline]
    pub fn remember(&mut self, seq: u64, payload: &[u8], wire_len: u32) {
        if self.0.is_empty() {
            // No slot holds a number that belongs in it.
            self.0 = (1..=DIGESTS as u64).map(|other| (other, 0)).collect();
        }
        self.0[seq as usize % DIGESTS] = (seq, digest(payload, wire_len));
    }

    /// Whether it equals the datagram that had its number, if that is remembered.
    pub fn is_copy(&self, held: &Held) -> Option<bool> {
        let slot = self.0.get(held.at.seq as usize % DIGESTS);
        let (_, earlier) = *slot.filter(|(seq, _)| *seq == held.at.seq)?;
        let own = digest(&held.payload, held.wire_len);
        Some(earlier == own || earlier == 0 || own == 0)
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
