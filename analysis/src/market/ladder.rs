//! The levels and orders of one book, and the deltas that change them.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use dz_wire::message::{BookClear, LevelUpdate};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

/// One side's best level. Only a quote has a count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Best {
    pub price: i64,
    pub quantity: u64,
    pub count: Option<u16>,
}

/// The bid, then the ask.
pub type Top = [Option<Best>; 2];

/// Sides are as on the wire: 0 is the bid, and 1 the ask.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Delta {
    Level {
        side: u8,
        price: i64,
        quantity: u64,
    },
    /// Side 2 is both. With a price, only from there outward.
    Clear {
        side: u8,
        from: Option<i64>,
    },
    Add {
        id: u64,
        side: u8,
        price: i64,
        quantity: u64,
    },
    /// A cancel or a full fill takes `u64::MAX`.
    Take {
        id: u64,
        quantity: u64,
    },
}

impl From<LevelUpdate<'_>> for Delta {
    #[inline]
    fn from(it: LevelUpdate<'_>) -> Self {
        Self::Level { side: it.side(), price: it.price(), quantity: it.quantity() }
    }
}

impl From<BookClear<'_>> for Delta {
    fn from(it: BookClear<'_>) -> Self {
        Self::Clear { side: it.side(), from: (it.scope() == 1).then(|| it.from_price()) }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ladder {
    levels: [BTreeMap<i64, u64>; 2],
    /// Each order's side, price and quantity.
    #[serde(serialize_with = "super::sorted")]
    orders: HashMap<u64, (u8, i64, u64)>,
    /// Levels on each side beyond which nothing is known; 0 for a whole book.
    pub(crate) depth_bound: u32,
    /// Set if nobody looks until the end. The levels are then not kept up, and the orders change in
    /// batches, which miss the cache less.
    #[serde(skip)]
    deferred: Option<Vec<Delta>>,
}

impl Ladder {
    /// With room for a snapshot's orders. The count is the wire's, so it is believed only so far.
    pub(crate) fn expecting(orders: u32) -> Self {
        let mut ladder = Self::default();
        ladder.orders.reserve(orders.min(1024) as usize);
        ladder
    }

    /// Its orders will have no levels until [`Self::sum_levels`].
    pub(crate) fn defer_levels(&mut self) {
        self.deferred = Some(Vec::new());
    }

    pub(crate) fn sum_levels(&mut self) {
        self.apply_deferred();
        if self.deferred.take().is_some() {
            let orders = Vec::from_iter(self.orders.values().copied());
            orders.into_iter().for_each(|(side, price, quantity)| self.add(side, price, quantity));
        }
    }

    /// One side's prices and quantities, best first.
    pub fn side(&self, side: usize) -> Box<dyn Iterator<Item = (i64, u64)> + '_> {
        let levels = self.levels[side].iter().map(|(price, quantity)| (*price, *quantity));
        if side == 0 { Box::new(levels.rev()) } else { Box::new(levels) }
    }

    /// How many levels a side has, and the price of the last.
    pub(crate) fn worst(&self, side: usize) -> Option<(usize, i64)> {
        let mut prices = self.levels[side].keys();
        Some((prices.len(), *if side == 0 { prices.next() } else { prices.next_back() }?))
    }

    pub fn level_count(&self) -> usize {
        self.levels[0].len() + self.levels[1].len()
    }

    #[inline]
    pub(crate) fn top(&self) -> Top {
        let best = |(&price, &quantity)| Best { price, quantity, count: None };
        [self.levels[0].last_key_value().map(best), self.levels[1].first_key_value().map(best)]
    }

    /// False if the delta means nothing: it names no side, or is a ranged clear of both.
    #[inline]
    pub(crate) fn apply(&mut self, delta: Delta) -> bool {
        match (&mut self.deferred, delta) {
            (Some(deferred), Delta::Add { side: 0..=1, .. } | Delta::Take { .. }) => {
                deferred.push(delta);
                if deferred.len() > 2 * self.orders.len() + 16 {
                    self.apply_deferred();
                }
                true
            }
            _ => self.apply_now(delta),
        }
    }

    #[inline(never)]
    fn apply_deferred(&mut self) {
        let Some(mut deferred) = self.deferred.as_mut().map(std::mem::take) else { return };
        // One pass in order fetches the table far sooner than the deltas would, each at random.
        std::hint::black_box(self.orders.keys().fold(0, |all, id| all ^ id));
        deferred.drain(..).for_each(|delta| _ = self.apply_now(delta));
        self.deferred = Some(deferred);
    }

    #[inline(always)]
    fn apply_now(&mut self, delta: Delta) -> bool {
        match delta {
            Delta::Level { side: side @ 0..=1, price, quantity } => {
                self.set(side.into(), price, quantity)
            }
            Delta::Clear { side: 2, from: None } => self.levels = Default::default(),
            Delta::Clear { side: side @ 0..=1, from } => {
                let stays = |price: &i64| {
                    from.is_some_and(|from| if side == 0 { *price > from } else { *price < from })
                };
                self.levels[usize::from(side)].retain(|price, _| stays(price));
            }
            Delta::Add { id, side: side @ 0..=1, price, quantity } => {
                if let Some((side, price, earlier)) =
                    self.orders.insert(id, (side, price, quantity))
                {
                    self.lessen(side, price, earlier);
                }
                self.add(side, price, quantity);
            }
            Delta::Take { id, quantity } => {
                let Entry::Occupied(mut order) = self.orders.entry(id) else { return true };
                let (side, price, resting) = *order.get();
                if quantity < resting {
                    order.get_mut().2 -= quantity;
                } else {
                    order.remove();
                }
                self.lessen(side, price, quantity.min(resting));
            }
            _ => return false,
        }
        true
    }

    #[inline]
    fn set(&mut self, side: usize, price: i64, quantity: u64) {
        let levels = &mut self.levels[side];
        if quantity == 0 {
            levels.remove(&price);
        } else if levels.insert(price, quantity).is_none()
            && self.depth_bound > 0
            && levels.len() > self.depth_bound as usize
        {
            // A level that is pushed past the bound gets no delete. One that enters there stays.
            let worst = if side == 0 { levels.first_entry() } else { levels.last_entry() };
            worst.filter(|worst| *worst.key() != price).map(|worst| worst.remove());
        }
    }

    #[inline]
    fn add(&mut self, side: u8, price: i64, quantity: u64) {
        if quantity > 0 && self.deferred.is_none() {
            let level = self.levels[usize::from(side)].entry(price).or_default();
            *level = level.saturating_add(quantity);
        }
    }

    #[inline]
    fn lessen(&mut self, side: u8, price: i64, by: u64) {
        if self.deferred.is_none()
            && let std::collections::btree_map::Entry::Occupied(mut level) =
                self.levels[usize::from(side)].entry(price)
        {
            match level.get().saturating_sub(by) {
                0 => _ = level.remove(),
                left => *level.get_mut() = left,
            }
        }
    }
}

/// FNV-1a over big-endian integers, as every reader of the tables computes it.
fn key(prefix: &[u8], top: &Top, zero_is_a_count: bool) -> u64 {
    let mut hash = 0xCBF2_9CE4_8422_2325_u64;
    let mut eat = |bytes: &[u8]| {
        bytes.iter().for_each(|byte| hash = (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01B3))
    };
    eat(prefix);
    for side in top {
        eat(&[side.is_some().into()]);
        let Some(Best { price, quantity, count }) = side else { continue };
        let count = count.filter(|count| *count > 0 || zero_is_a_count);
        eat(&price.to_be_bytes());
        eat(&quantity.to_be_bytes());
        eat(&[count.is_some().into()]);
        count.inspect(|count| eat(&count.to_be_bytes()));
    }
    hash
}

/// Equal where two observers of one channel see the same top.
pub fn state_key(channel_id: u8, instrument_id: u32, top: &Top) -> u64 {
    let [a, b, c, d] = instrument_id.to_be_bytes();
    key(&[channel_id, a, b, c, d], top, true)
}

/// Equal where any two sources of one instrument do.
pub fn book_key(top: &Top) -> u64 {
    key(&[], top, false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keys_are_the_published_vectors() {
        let bid = |count| Some(Best { price: 9950, quantity: 12, count });
        let ask = |count| Some(Best { price: 10_050, quantity: 7, count });
        for (channel, instrument, top, state, book) in [
            (7, 42, [bid(Some(2)), ask(Some(3))], 0x0285_0BE3_1923_8C7F, 0xE262_FFA6_6427_DB4A),
            (7, 42, [None, ask(Some(3))], 0xDB20_22AA_76B0_FB0B, 0x5580_3A14_5759_B864),
            (1, 11, [bid(Some(0)), ask(Some(0))], 0xF7C2_E99F_A4F4_714D, 0x01BE_5E07_5CD1_DE15),
            (7, 42, [bid(None), ask(None)], 0xA460_7FB4_A9FC_14A4, 0x01BE_5E07_5CD1_DE15),
            (7, 42, [None, None], 0x70BB_E976_7B7B_BF78, 0x0832_8807_B4EB_6FED),
        ] {
            assert_eq!((state_key(channel, instrument, &top), book_key(&top)), (state, book));
        }
    }

    #[test]
    fn a_ranged_clear_takes_the_worse_levels_and_a_bound_drops_what_is_pushed_out() {
        let mut ladder = Ladder { depth_bound: 3, ..Default::default() };
        for (side, price) in [(0, 5), (0, 6), (0, 7), (0, 8), (1, 10), (1, 11), (1, 12)] {
            ladder.apply(Delta::Level { side, price, quantity: 1 });
        }
        assert!(
            ladder.apply(Delta::Clear { side: 1, from: Some(11) })
                && !ladder.apply(Delta::Clear { side: 2, from: Some(7) })
        );
        assert_eq!(
            [0, 1].map(|side| ladder.side(side).map(|it| it.0).collect::<Vec<_>>()),
            [vec![8, 7, 6], vec![10]]
        );
    }
}
