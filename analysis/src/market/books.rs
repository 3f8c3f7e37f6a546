//! The books alone, with no rows.

use dz_sequence::{ChannelKey, Engine, Placements};
use dz_wire::{Datagram, Ending, Note, Observer, SegmentId};

use super::{Listener, MarketFold};
use crate::loss::Opening;

/// Reads a feed into its books.
#[derive(Clone, Default)]
pub struct Books<L = ()> {
    pub market: MarketFold,
    pub listener: L,
    engine: Engine,
    placements: Placements,
    last_segment: Option<SegmentId>,
    /// That object lacks its end.
    was_cut_short: bool,
}

impl<L: Listener> Books<L> {
    pub fn new(listener: L) -> Self {
        let (market, engine, placements, last_segment) = Default::default();
        Self { market, listener, engine, placements, last_segment, was_cut_short: false }
    }

    /// Call before each object's first datagram.
    pub fn open(&mut self, opening: &Opening) {
        if std::mem::take(&mut self.was_cut_short) || !opening.follows(self.last_segment.as_ref()) {
            self.blind(0);
        }
        self.last_segment = opening.chain.as_ref().map(|chain| chain.id.clone());
        self.engine.open(opening.feed.clone());
    }

    /// Returns the datagram's channel, unless it has no number or that is beyond the cap.
    #[inline]
    pub fn take(&mut self, datagram: &Datagram<'_>) -> Option<ChannelKey> {
        let Self { market, listener, engine, placements, .. } = self;
        let envelope = datagram.envelope()?;
        let taken = engine.take(&envelope, placements);
        market.take(datagram, &envelope, taken, engine, listener);
        market.place(placements, engine.now_ns(), listener);
        taken.map(|it| it.channel)
    }

    /// The same, with another listener.
    pub(super) fn with_listener<M>(&self, listener: M) -> Books<M> {
        let Self { market, engine, placements, last_segment, was_cut_short, .. } = self;
        Books {
            market: market.clone(),
            listener,
            engine: engine.clone(),
            placements: placements.clone(),
            last_segment: last_segment.clone(),
            was_cut_short: *was_cut_short,
        }
    }

    fn blind(&mut self, from_ns: u64) {
        self.market.blind(self.engine.slot(), from_ns, &mut self.listener);
    }

    /// The input has ended.
    pub fn finish(&mut self) {
        self.engine.finish(&mut self.placements);
        self.market.place(&mut self.placements, self.engine.now_ns(), &mut self.listener);
        self.market.finish(&mut self.listener);
    }
}

impl<L: Listener> Observer for Books<L> {
    #[inline]
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        if datagram.protocol.is_doublezero() {
            self.take(datagram);
        }
    }

    fn note(&mut self, note: &Note) {
        if let Some(from_ns) = note.blind_from_ns() {
            self.blind(from_ns);
        }
    }

    fn end(&mut self, ending: Ending) {
        self.was_cut_short = ending != Ending::Whole && self.last_segment.is_some();
    }
}
