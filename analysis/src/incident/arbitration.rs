//! What a merge needs besides, where a protocol has no send time or its numbers count messages.

use std::collections::VecDeque;

use dz_sequence::{Engine, Fit, Placements};
use dz_wire::Envelope;
use foldhash::HashMap;

use super::Stream;
use crate::loss::INSTANCES_MAX;

/// Over all streams. Past it, each forgets its oldest.
const RANKS_MAX: usize = 1 << 20;
/// A merge holds no more than this many datagrams back.
const RANKS_KEPT: usize = 16_384;

/// With no send time, only its number says that a datagram goes before some that came earlier.
#[derive(Debug, Default)]
pub struct NumberOrder {
    /// For each stream and session: the first number and the rank of each datagram that was the highest.
    highest: HashMap<(Stream, u64), VecDeque<(u64, u64)>>,
    kept: usize,
}

impl NumberOrder {
    /// `rank` is by its arrival. One that fills a hole gets a rank just before the next number's.
    pub fn rank(&mut self, envelope: &Envelope, rank: u64) -> u64 {
        let key = ((envelope.instance(), *envelope.destination.ip()), envelope.session);
        if self.highest.len() >= INSTANCES_MAX {
            *self = Self::default();
        }
        let known = self.highest.entry(key).or_default();
        let next = known.get(known.partition_point(|(seq, _)| *seq <= envelope.seq));
        match next.map(|(_, next_rank)| *next_rank) {
            Some(next_rank) if rank.saturating_sub(next_rank) <= super::RACE_NS => {
                return rank.min(next_rank.saturating_sub(1));
            }
            // So long after, it is more likely a restart.
            Some(_) => self.kept -= known.drain(..).len(),
            None => {}
        }
        if envelope.count > 0 && known.back().is_none_or(|(seq, _)| *seq < envelope.seq) {
            if known.len() == RANKS_KEPT || self.kept >= RANKS_MAX {
                self.kept -= usize::from(known.pop_front().is_some());
            }
            known.push_back((envelope.seq, rank));
            self.kept += 1;
        }
        rank
    }
}

/// Lines may pack the same messages into datagrams differently, and then no two are copies.
#[derive(Debug, Default)]
pub struct Arbiter {
    engine: Engine,
    placements: Placements,
}

impl Arbiter {
    /// Whether the datagram has any number that none before it had.
    pub fn is_needed(&mut self, envelope: &Envelope) -> bool {
        self.placements.0.clear();
        let position = self.engine.take(envelope, &mut self.placements).map(|it| it.position);
        let mut own = self.placements.0.iter().filter(|(_, it)| Some(it.position) == position);
        !own.any(|(_, it)| it.fit == Fit::Duplicate)
    }
}
