//! Whether counted drops cover everything that was missing where they fell.

use dz_wire::PortRole;
use serde::{Deserialize, Serialize};

/// Numbers that went missing somewhere in a range, both ends included.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    pub range: (u64, u64),
    pub count: u64,
    /// `None` if they could have come on any port.
    pub role: Option<PortRole>,
    /// If not, it only competes for the supplies, and is charged nothing.
    pub due: bool,
}

/// Something declared over a range, both ends included.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Supply<K> {
    pub kind: K,
    pub range: (u64, u64),
    pub count: u64,
    /// What no closed gap has taken.
    pub left: u64,
    /// `None` if it concerns every port.
    pub role: Option<PortRole>,
}

/// Finds the supplies that touch a claim. They must be in order of their ends.
pub(super) struct Lookup<'a, K> {
    supplies: &'a [Supply<K>],
    /// For each, the least start from there on.
    floors: Vec<u64>,
}

impl<'a, K> Lookup<'a, K> {
    pub fn new(supplies: &'a [Supply<K>]) -> Self {
        let mut floors: Vec<_> = supplies.iter().map(|supply| supply.range.0).collect();
        (1..floors.len()).rev().for_each(|at| floors[at - 1] = floors[at - 1].min(floors[at]));
        Self { supplies, floors }
    }

    pub fn touching(&self, claim: Claim) -> impl Iterator<Item = (usize, &'a Supply<K>)> {
        let first = self.supplies.partition_point(|supply| supply.range.1 < claim.range.0);
        let end = self.floors.partition_point(|floor| *floor <= claim.range.1).max(first);
        (first..).zip(&self.supplies[first..end]).filter(move |(_, supply)| {
            let same_port = supply.role.zip(claim.role).is_none_or(|(a, b)| a == b);
            supply.range.0 <= claim.range.1 && same_port
        })
    }
}

/// Matches intervals greedily, and joins by union-find the supplies that one claim touches. Charges
/// the supplies for the claims that are due.
///
/// A claim is covered only if all that compete with it, at any remove, are covered too: otherwise
/// nobody knows whose numbers the drops were. Also returns what no claim needs of each supply.
pub(super) fn cover<K>(supplies: &mut [Supply<K>], claims: &[Claim]) -> (Vec<bool>, Vec<u64>) {
    let mut surplus: Vec<_> = supplies.iter().map(|supply| supply.left).collect();
    if surplus.iter().all(|left| *left == 0) {
        return (vec![false; claims.len()], surplus);
    }
    let mut order: Vec<_> = (0..claims.len()).filter(|&it| claims[it].count > 0).collect();
    // Earliest end first, from the earliest supply: for ranges, no other way covers more.
    order.sort_by_key(|&it| claims[it].range.1);
    let mut groups: Vec<_> = (0..supplies.len()).collect();
    let (mut short, mut charged) = (vec![false; supplies.len()], vec![0; supplies.len()]);
    let mut group_of = vec![None; claims.len()];
    let lookup = Lookup::new(supplies);
    for index in order {
        let claim = claims[index];
        let (mut needed, mut group) = (claim.count, None);
        for (at, _) in lookup.touching(claim).filter(|(_, supply)| supply.left > 0) {
            let taken = needed.min(surplus[at]);
            (needed, surplus[at]) = (needed - taken, surplus[at] - taken);
            charged[at] += if claim.due { taken } else { 0 };
            let other = root(&mut groups, at);
            let joined = *group.get_or_insert(other);
            (groups[other], short[joined]) = (joined, short[joined] | short[other]);
        }
        group.inspect(|&group| short[group] |= needed > 0);
        group_of[index] = group;
    }
    for (at, supply) in supplies.iter_mut().enumerate() {
        // A group that fell short keeps nothing, or a gap that closes later would seem covered.
        let spoiled = charged[at] > 0 && short[root(&mut groups, at)];
        supply.left = if spoiled { 0 } else { supply.left - charged[at] };
    }
    let covered = |group: Option<usize>| group.is_some_and(|it| !short[root(&mut groups, it)]);
    (group_of.into_iter().map(covered).collect(), surplus)
}

fn root(groups: &mut [usize], mut at: usize) -> usize {
    while groups[at] != at {
        groups[at] = groups[groups[at]];
        at = groups[at];
    }
    at
}
