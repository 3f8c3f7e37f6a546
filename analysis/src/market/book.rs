//! One instrument's book, and whether it can be believed.

use std::collections::VecDeque;

use dz_schemas::Uncertainty;
use serde::{Deserialize, Serialize};

use super::Refusal;
use super::arrival::Arrival;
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
    /// Of its begin.
    #[serde(default)]
    pub send_ns: u64,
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
    /// The mktdata number of its quote, or its snapshot's anchor. No gap up to that bears on it.
    as_of: Option<u64>,
    /// No snapshot from before this number counts.
    floor: u64,
    /// The unbroken run of deltas up to the latest, with their datagrams' numbers, while a snapshot
    /// may need them.
    buffer: VecDeque<(u64, Delta)>,
    /// No later datagram than this has a delta that it holds.
    #[serde(default)]
    changed_at: Option<u64>,
    /// When its quote or its snapshot was sent.
    #[serde(default)]
    pub(super) based_ns: u64,
    /// When its snapshot had been received.
    #[serde(default)]
    pub(super) anchored_ns: u64,
    /// What was sent before this may be another listing's.
    #[serde(default)]
    floor_ns: u64,
    /// What its latest row said, when that was received, and how many rows had that time before it.
    pub(super) listed: Option<(Listed, u64, u32)>,
}

impl Book {
    pub(super) fn listed_at(floor_ns: u64) -> Self {
        Self { floor_ns, ..Default::default() }
    }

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
    pub(super) fn quote(&mut self, top: Top, arrival: &Arrival) {
        if arrival.send_ns >= self.floor_ns {
            (self.quote, self.established) = (Some(top), true);
            (self.as_of, self.based_ns) = (Some(arrival.seq), arrival.send_ns);
            self.mark(Uncertainty::None, None);
        }
    }

    /// The numbers `missing` went by unseen.
    pub(super) fn lose(&mut self, why: Uncertainty, missing: (u64, u64)) {
        if self.is_certain() && self.as_of < Some(missing.1) {
            self.mark(why, Some(missing.0));
        }
    }

    /// The numbers have run on across a blind time.
    pub(super) fn missed_nothing(&mut self) {
        if self.uncertainty == Uncertainty::Blind {
            self.mark(Uncertainty::None, None);
        }
    }

    /// Its instrument may have been delisted at `sent_ns`, and listed again since.
    pub(super) fn doubt_listing(&mut self, sent_ns: u64) {
        self.floor_ns = self.floor_ns.max(sent_ns);
        if self.based_ns <= sent_ns && (self.is_certain() || self.uncertainty == Uncertainty::Blind)
        {
            self.uncertainty = Uncertainty::Unconfirmed;
        }
    }

    /// Its instrument was delisted at `sent_ns`, or became another.
    pub(super) fn end_listing(&mut self, sent_ns: u64) {
        self.floor_ns = self.floor_ns.max(sent_ns);
        if self.established && self.based_ns <= sent_ns {
            (self.ladder, self.quote, self.established, self.whole) = Default::default();
            self.mark(Uncertainty::NoAnchor, None);
        }
    }

    /// `is_building` is whether a snapshot of it has begun, which this may overtake.
    #[inline]
    pub(super) fn delta(
        &mut self,
        instrument_seq: u32,
        (seq, delta): (u64, Delta),
        is_building: bool,
    ) -> Result<(), Refusal> {
        // Compared as serial numbers, so that a counter may wrap.
        let step = instrument_seq.wrapping_sub(self.instrument_seq) as i32;
        if step <= 0 && self.as_of >= Some(seq) && self.established {
            // A snapshot overtook it.
            return Ok(());
        }
        if step != 1 {
            self.buffer.clear();
            let is_news = matches!(self.uncertainty, Uncertainty::None | Uncertainty::Unconfirmed);
            if std::mem::take(&mut self.whole) && is_news {
                self.mark(Uncertainty::Gap, self.uncertain_since.or(Some(seq)));
            }
        } else if self.whole && !self.is_certain() {
            // No delta was lost, but a reset has no place in that count.
            self.uncertainty = Uncertainty::Unconfirmed;
        }
        (self.instrument_seq, self.changed_at) = (instrument_seq, Some(seq));
        if is_building || !self.is_certain() {
            self.buffer.push_back((seq, delta));
        } else {
            self.buffer.clear();
        }
        if self.established && !self.ladder.apply(delta) {
            return Err(Refusal::MeaninglessDelta);
        }
        Ok(())
    }

    /// Does nothing if a snapshot from after the reset has overtaken it.
    pub(super) fn reset(&mut self, anchor_seq: u64) {
        if !self.whole || self.as_of < Some(anchor_seq) {
            let Self { instrument_seq, listed, floor_ns, .. } = *self;
            *self =
                Self { instrument_seq, listed, floor_ns, floor: anchor_seq, ..Default::default() };
            self.mark(Uncertainty::InstrumentReset, Some(anchor_seq));
        }
    }

    pub(super) fn end_era(&mut self) {
        let why = if self.established { Uncertainty::NewEra } else { Uncertainty::NoAnchor };
        *self = Self { listed: self.listed, uncertainty: why, ..Default::default() };
    }

    /// Where the deltas that `group` lacks start in the buffer. `None` if they are not all there.
    fn replay_start(&self, group: &Group) -> Option<usize> {
        // Version 1 of the saved state does not say when a book last changed.
        let changed_at = self.changed_at.or(self.buffer.back().map(|it| it.0));
        if changed_at.or(self.established.then_some(u64::MAX)) < Some(group.anchor_seq) {
            return Some(self.buffer.len());
        }
        // By the counter, since a publisher may anchor at the datagram that it has yet to send.
        let newer = self.instrument_seq.wrapping_sub(group.last_instrument_seq) as i32;
        let first = self.buffer.len().checked_sub(newer.max(0) as usize)?;
        self.buffer.get(first).is_none_or(|it| it.0 >= group.anchor_seq).then_some(first)
    }

    /// Takes a snapshot that was complete at `recv_ns`. `last_gap` is the channel's latest run of
    /// missing numbers.
    pub(super) fn anchor(
        &mut self,
        group: Group,
        recv_ns: u64,
        last_gap: Option<(u64, u64)>,
    ) -> Result<(), Refusal> {
        if group.anchor_seq < self.floor || group.send_ns < self.floor_ns {
            return Err(Refusal::StaleCycle);
        }
        let is_older = self.whole && Some(group.anchor_seq) < self.as_of;
        let Some(first) = self.replay_start(&group).filter(|_| !is_older) else {
            return if self.is_certain() { Ok(()) } else { Err(Refusal::StaleCycle) };
        };
        let Group { anchor_seq, last_instrument_seq, depth_bound, mut ladder, send_ns, .. } = group;
        // Only now, since a snapshot's levels come in any order.
        ladder.depth_bound = depth_bound;
        self.buffer.drain(..first);
        self.buffer.iter().for_each(|(_, delta)| _ = ladder.apply(*delta));
        self.instrument_seq = last_instrument_seq.wrapping_add(self.buffer.len() as u32);
        self.changed_at = Some(self.buffer.back().map_or(anchor_seq, |it| it.0));
        (self.ladder, self.as_of, self.established, self.whole) =
            (ladder, Some(anchor_seq), true, true);
        (self.based_ns, self.anchored_ns) = (send_ns, recv_ns);
        self.mark(Uncertainty::None, None);
        if let Some(missing) = last_gap {
            let has_gone_on = self.changed_at > Some(missing.1);
            self.lose(
                if has_gone_on { Uncertainty::Unconfirmed } else { Uncertainty::Gap },
                missing,
            );
        }
        if self.is_certain() {
            self.buffer = VecDeque::new();
        }
        Ok(())
    }
}
