//! The books alone, with no rows.

use dz_wire::{Datagram, Ending, Header, Note, Observer};

use super::{Listener, MarketFold};
use crate::loss::{LossFold, Opening};

/// Reads a feed into its books. The loss fold says where the chain breaks and how ports are numbered.
#[derive(Clone, Default)]
pub struct Books<L = ()> {
    pub market: MarketFold,
    pub listener: L,
    loss: LossFold,
}

impl<L: Listener> Books<L> {
    pub fn new(listener: L) -> Self {
        Self { market: MarketFold::default(), listener, loss: LossFold::default() }
    }

    /// Call before each object's first datagram.
    pub fn open(&mut self, opening: &Opening) {
        self.loss.findings = Default::default();
        if self.loss.open(opening) {
            self.market.blind(0, &mut self.listener);
        }
    }

    /// The input has ended.
    pub fn finish(&mut self) {
        self.market.finish(&mut self.listener);
    }
}

impl<L: Listener> Observer for Books<L> {
    #[inline]
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        if let Some(header) = Header::new(datagram.payload) {
            self.market.take(
                datagram,
                header,
                self.loss.take(datagram, header),
                &mut self.listener,
            );
            if self.loss.findings.runs.len() > 4096 {
                self.loss.findings = Default::default();
            }
        }
    }

    fn note(&mut self, note: &Note) {
        note.blind_from_ns()
            .into_iter()
            .for_each(|from_ns| self.market.blind(from_ns, &mut self.listener));
    }

    fn end(&mut self, ending: Ending) {
        self.loss.end(ending);
    }
}
