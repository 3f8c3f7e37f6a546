//! One instrument's book, and whether it can be believed.

use std::collections::VecDeque;

use dz_schemas::Uncertainty;
use serde::{Deserialize, Serialize};

use super::Refusal;
use super::ladder::{Delta, Ladder, Top};

/// What a row says of a book: its top, why it is uncertain, and since which number.
pub type Listed = (Top, Uncertainty, Option<u64>);

/// A snapshot that is being received.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Group {
    pub instrument_id: u32,
    pub snapshot_id: u32,
    pub anchor_seq: u64,
    pub last_instrument_seq: u32,
    pub timestamp: u64,
    pub total: u32,
    pub seen: u32,
    pub depth_bound: u32,
    pub ladder: Ladder,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Book {
    /// Empty on a feed of quotes.
    pub ladder: Ladder,
    quote: Option<Top>,
    pub uncertainty: Uncertainty,
    /// The mktdata number from which it is uncertain, if there is one.
    pub uncertain_since: Option<u64>,
    /// The number of the latest delta that it holds.
    pub instrument_seq: u32,
    /// A snapshot or a quote has given it content.
    pub established: bool,
    /// It lacks no delta up to `instrument_seq`.
    whole: bool,
    /// It holds all that mktdata datagrams up to this number said.
    as_of: Option<u64>,
    /// No snapshot from before this number counts.
    floor: u64,
    /// The unbroken run of deltas up to the latest, with their datagrams' numbers, while it is not whole.
    buffer: VecDeque<(u64, Delta)>,
    /// What its latest row said, when that was received, and how many rows had that time before it.
    pub(super) listed: Option<(Listed, u64, u32)>,
}

impl Book {
    pub fn is_certain(&self) -> bool {
        self.uncertainty == Uncertainty::None
    }

    #[inline]
    pub fn top(&self) -> Top {
        self.quote.unwrap_or_else(|| self.ladder.top())
    }

    pub(super) fn buffered(&self) -> usize {
        self.buffer.len()
    }

    pub(super) fn shed_buffer(&mut self) {
        self.buffer.drain(..self.buffer.len().div_ceil(2));
        self.buffer.shrink_to_fit();
    }

    fn mark(&mut self, uncertainty: Uncertainty, since: Option<u64>) {
        (self.uncertainty, self.uncertain_since) = (uncertainty, since);
    }

    #[inline]
    pub(super) fn quote(&mut self, top: Top, seq: u64) {
        (self.quote, self.established, self.as_of) = (Some(top), true, Some(seq));
        self.mark(Uncertainty::None, None);
    }

    /// The numbers `missing` went by unseen.
    pub(super) fn lose(&mut self, why: Uncertainty, missing: (u64, u64)) {
        if self.is_certain() && self.as_of < Some(missing.1) {
            self.mark(why, Some(missing.0));
        }
    }

    #[inline]
    pub(super) fn delta(
        &mut self,
        instrument_seq: u32,
        seq: u64,
        delta: Delta,
    ) -> Result<(), Refusal> {
        // Compared as serial numbers, so that a counter may wrap.
        let step = instrument_seq.wrapping_sub(self.instrument_seq) as i32;
        if step <= 0 && self.as_of >= Some(seq) && self.established {
            // A snapshot overtook it.
            return Ok(());
        }
        if step != 1 {
            self.buffer.clear();
            if std::mem::take(&mut self.whole) && self.is_certain() {
                self.mark(Uncertainty::Gap, Some(seq));
            }
        }
        self.instrument_seq = instrument_seq;
        if self.whole {
            self.mark(Uncertainty::None, None);
        } else {
            self.buffer.push_back((seq, delta));
        }
        if self.established && !self.ladder.apply(delta) {
            return Err(Refusal::MeaninglessDelta);
        }
        Ok(())
    }

    /// Does nothing if a snapshot from after the reset has overtaken it.
    pub(super) fn reset(&mut self, anchor_seq: u64) {
        if !self.whole || self.as_of < Some(anchor_seq) {
            let (instrument_seq, listed) = (self.instrument_seq, self.listed);
            *self = Self { instrument_seq, listed, floor: anchor_seq, ..Default::default() };
            self.mark(Uncertainty::InstrumentReset, Some(anchor_seq));
        }
    }

    pub(super) fn end_era(&mut self) {
        let why = if self.established { Uncertainty::NewEra } else { Uncertainty::NoAnchor };
        *self = Self { listed: self.listed, uncertainty: why, ..Default::default() };
    }

    /// Takes a complete snapshot. `last_gap` is the channel's latest run of missing numbers.
    pub(super) fn anchor(
        &mut self,
        group: Group,
        last_gap: Option<(u64, u64)>,
    ) -> Result<(), Refusal> {
        let Group { anchor_seq, last_instrument_seq, depth_bound, mut ladder, .. } = group;
        // Only now, since a snapshot's levels come in any order.
        ladder.depth_bound = depth_bound;
        let newer = self.instrument_seq.wrapping_sub(last_instrument_seq) as i32;
        let newer = if self.established || !self.buffer.is_empty() || self.instrument_seq != 0 {
            newer.max(0) as usize
        } else {
            0
        };
        if anchor_seq < self.floor {
            return Err(Refusal::StaleCycle);
        } else if self.whole && newer > 0 {
            return Ok(());
        }
        let first = self.buffer.len().checked_sub(newer).ok_or(Refusal::StaleCycle)?;
        let mut as_of = anchor_seq;
        for (seq, delta) in self.buffer.range(first..) {
            ladder.apply(*delta);
            as_of = as_of.max(*seq);
        }
        let was_certain = self.is_certain() && last_instrument_seq == self.instrument_seq;
        self.instrument_seq = last_instrument_seq.wrapping_add(newer as u32);
        (self.ladder, self.buffer, self.as_of) = (ladder, VecDeque::new(), Some(as_of));
        (self.established, self.whole) = (true, true);
        self.mark(Uncertainty::None, None);
        last_gap
            .filter(|_| !was_certain)
            .into_iter()
            .for_each(|missing| self.lose(Uncertainty::Gap, missing));
        Ok(())
    }
}
