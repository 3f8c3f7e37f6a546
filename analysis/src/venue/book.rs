//! One instrument's book, as the venue's events give it.

use serde::{Deserialize, Serialize};

use super::adapter::Unpriced;
use super::{Event, Exponents, Quoted, Side};
use crate::market::{Best, Delta, Ladder, Top};

/// The default is void: nothing is known of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Book {
    ladder: Ladder,
    /// The levels that a quote stated, until a delta touches them. Only these have a count.
    quoted: Top,
    /// By side: all of its content is known.
    is_known: [bool; 2],
    /// What its latest row said.
    listed: Top,
}

impl Book {
    pub fn is_whole(&self) -> bool {
        self.is_known == [true; 2]
    }

    /// After an error the book is as it was.
    #[inline]
    pub fn apply(&mut self, event: Event<'_>, exponents: Exponents) -> Result<(), Unpriced> {
        let raw = |it: Quoted<'_>| exponents.level(it.price, it.quantity);
        match event {
            Event::Trade(_) => {}
            Event::Quote { bid, ask, .. } => {
                let best = |it: Quoted<'_>| {
                    let count = it.count.filter(|count| *count > 0);
                    raw(it).map(|(price, quantity)| Best { price, quantity, count })
                };
                self.replace([bid.map(best).transpose()?, ask.map(best).transpose()?]);
            }
            Event::ClearBoth => self.replace([None; 2]),
            Event::Book { bids, asks } => {
                let mut ladder = Ladder::default();
                for (side, levels) in [(0, bids), (1, asks)] {
                    for level in levels {
                        let (price, quantity) = raw(*level)?;
                        ladder.apply(Delta::Level { side, price, quantity });
                    }
                }
                self.replace([None; 2]);
                self.ladder = ladder;
            }
            Event::Level { side, level, .. } => {
                let (price, quantity) = raw(level)?;
                if self.is_known[side as usize] {
                    self.quoted[side as usize].take_if(|it| it.price == price);
                    self.ladder.apply(Delta::Level { side: side as u8, price, quantity });
                }
            }
            Event::Clear { side, from } => {
                let from = from.map(|it| exponents.price(it)).transpose()?;
                let stays = |it: &Best| from.is_some_and(|from| is_better(side, it.price, from));
                self.quoted[side as usize].take_if(|it| !stays(it));
                self.ladder.apply(Delta::Clear { side: side as u8, from });
                self.is_known[side as usize] |= from.is_none();
            }
        }
        Ok(())
    }

    #[inline]
    fn replace(&mut self, quoted: Top) {
        self.ladder.apply(Delta::Clear { side: 2, from: None });
        (self.quoted, self.is_known) = (quoted, [true; 2]);
    }

    /// The top, if it is known and not what this last returned.
    #[inline]
    pub fn new_top(&mut self) -> Option<Top> {
        let deep = self.ladder.top();
        let top = [Side::Bid, Side::Ask].map(|side| {
            let deep = deep[side as usize];
            let is_best = |it: &Best| deep.is_none_or(|deep| is_better(side, it.price, deep.price));
            self.quoted[side as usize].filter(is_best).or(deep)
        });
        (self.is_whole() && std::mem::replace(&mut self.listed, top) != top).then_some(top)
    }
}

fn is_better(side: Side, price: i64, than: i64) -> bool {
    if side == Side::Bid { price > than } else { price < than }
}
