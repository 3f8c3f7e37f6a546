//! A market-by-price book, and how deep it can be compared.

use dz_wire::message::{BookClear, LevelUpdate, SnapshotLevel};
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::orders::ORDERS_MAX;
use crate::market::{Delta, Ladder};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Levels {
    ladder: Ladder,
    depth_bound: u32,
    /// By side. A level that is worse than this has been outside the bound, where it changes unseen.
    horizon: [Option<i64>; 2],
}

/// Orders one side's prices, best first.
fn rank(side: usize, price: i64) -> i128 {
    i128::from(price) * if side == 0 { -1 } else { 1 }
}

impl Levels {
    pub fn bounded(depth_bound: u32) -> Self {
        Self { depth_bound, ..Default::default() }
    }

    /// Returns whether that made a new level.
    #[inline]
    pub fn list(&mut self, it: SnapshotLevel<'_>) -> bool {
        let (before, side, price, quantity) =
            (self.ladder.level_count(), it.side(), it.price(), it.quantity());
        self.ladder.apply(Delta::Level { side, price, quantity });
        self.ladder.level_count() > before
    }

    /// Once all of a snapshot's levels are listed, since they come in any order.
    pub fn into_book(mut self) -> Self {
        self.ladder.depth_bound = self.depth_bound;
        self.horizon = [0, 1].map(|side| self.edge(side));
        self
    }

    /// The worst price of a side that is as deep as its bound.
    fn edge(&self, side: usize) -> Option<i64> {
        let (count, worst) = self.ladder.worst(side).filter(|_| self.depth_bound > 0)?;
        (count >= self.depth_bound as usize).then_some(worst)
    }

    /// False if the book can no longer be followed.
    #[inline]
    pub fn apply(&mut self, entry: &Entry) -> bool {
        let delta = match entry.bytes[0] {
            0x40 => LevelUpdate::new(&entry.bytes).map(Delta::from),
            _ => BookClear::new(&entry.bytes).map(Delta::from),
        };
        let is_meaningful = delta.is_some_and(|delta| self.ladder.apply(delta));
        for side in (0..2).filter(|_| self.depth_bound > 0) {
            let both = [self.horizon[side], self.edge(side)];
            self.horizon[side] = both.into_iter().flatten().min_by_key(|price| rank(side, *price));
        }
        is_meaningful && self.ladder.level_count() <= ORDERS_MAX
    }

    /// The best level that differs, as this book and as the snapshot has it.
    pub fn difference(&self, snapshot: &Self) -> Option<(String, String)> {
        (0..2).find_map(|side| {
            let limit = [self.horizon[side], snapshot.edge(side)]
                .into_iter()
                .flatten()
                .map(|it| rank(side, it))
                .min();
            let is_known =
                |(price, _): &(i64, u64)| limit.is_none_or(|limit| rank(side, *price) <= limit);
            let [mut ours, mut theirs] =
                [self, snapshot].map(|it| it.ladder.side(side).take_while(is_known));
            let pairs = std::iter::repeat_with(|| [ours.next(), theirs.next()]);
            let pair = pairs.take_while(|pair| *pair != [None; 2]).find(|[a, b]| a != b)?;
            let price =
                pair.iter().flatten().map(|(price, _)| *price).min_by_key(|it| rank(side, *it))?;
            let [ours, theirs] = pair.map(|level| {
                let quantity =
                    level.filter(|(own, _)| *own == price).map_or(0, |(_, quantity)| quantity);
                format!("{quantity} {} at {price}", ["bid", "offered"][side])
            });
            Some((ours, theirs))
        })
    }
}
