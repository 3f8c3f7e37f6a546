//! The loader's decisions: what is stale, what to retract, and what to forget. No clock, file or lock.
//!
//! An entry records the state that its object was derived from. So an object that arrives out of
//! turn, or is derived differently, makes its successor stale, and so on until the states agree.

use std::collections::HashSet;
use std::ops::RangeBounds;

use dz_schemas::Rows;
use dz_storage::Manifest;
use dz_storage::ledger::{Derived, Entry, Index, Order};
use dz_wire::SECOND;

/// What the names of objects' receipts start with.
pub const OBJECT: &str = "object-";
/// With an object's fingerprint, names the receipt that marks it as damaged.
pub const DAMAGED: &str = "damaged-";

/// What this run knows of an object, as long as its files stay the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Found,
    /// To be derived even if it is loaded.
    Reload,
    Derived,
    /// It is damaged or gone, and has been reported.
    PassedOver,
}

/// An object that a scan found.
#[derive(Clone, Copy)]
pub struct Seen<'a> {
    pub manifest: &'a Manifest,
    pub order: Order,
    pub status: Status,
}

/// Decides for one feed.
pub struct Planner<'a> {
    pub feed: &'a str,
    /// What is derived besides the transport tables.
    pub recipe: &'a str,
    /// Unset if nothing is remembered beyond this run.
    pub ledger: Option<&'a Index>,
    /// The feed's entries that wait for their rows to be stored, oldest first.
    pub held: &'a [Entry],
}

/// A feed's first objects, which a pass need not look at.
#[derive(Debug, PartialEq, Eq)]
pub struct Skipped {
    /// Those that are held, loaded or passed over.
    pub objects: usize,
    pub held: usize,
    pub loaded: usize,
}

/// What an object must have to count as loaded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Awaited {
    Entry,
    /// The rows of its feed's recipe, if there is one.
    Recipe,
}

impl Planner<'_> {
    /// A held entry supersedes the ledger's at the same place.
    fn last_entry(&self, range: impl RangeBounds<Order>) -> Option<&Entry> {
        let order = |entry: &&Entry| entry.derived.as_ref().map(|it| it.order);
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        let written = self.ledger.and_then(|it| it.chain(self.feed, bounds).next_back());
        let held = self.held.iter().filter(|it| order(it).is_some_and(|it| range.contains(&it)));
        written.into_iter().chain(held).max_by_key(order)
    }

    /// The last derivation whose place is in `range`.
    pub fn last(&self, range: impl RangeBounds<Order>) -> Option<Derived> {
        self.last_entry(range)?.derived.clone()
    }

    /// Whether it needs deriving, given all that has been derived before it.
    pub fn is_stale(&self, Seen { manifest, order, status }: Seen<'_>) -> bool {
        let (Some(ledger), Status::Found | Status::Derived) = (self.ledger, status) else {
            return matches!(status, Status::Found | Status::Reload);
        };
        let Manifest { object_key, sha256, .. } = manifest;
        let own = self.last_entry(order..=order).filter(|it| {
            it.object_key == *object_key && it.object_sha256.eq_ignore_ascii_case(sha256)
        });
        match own.and_then(|it| it.derived.as_ref()) {
            Some(own) if !self.recipe.is_empty() && own.recipe != self.recipe => true,
            Some(own) => self.last(..order).is_some_and(|before| before.state != own.from_state),
            // The original recorder's entries have no place, and only the transport tables.
            None => !self.recipe.is_empty() || ledger.get(object_key, sha256).is_none(),
        }
    }

    /// A pass starts at the first stale object, since deriving that can make the rest stale.
    pub fn skipped<'a>(&self, objects: impl Iterator<Item = Seen<'a>>) -> Skipped {
        let fresh: Vec<_> = objects.take_while(|it| !self.is_stale(*it)).collect();
        let held = self.held.len().min(fresh.len());
        let sound = fresh.iter().filter(|it| it.status != Status::PassedOver).count();
        Skipped { objects: fresh.len(), held, loaded: sound.saturating_sub(held) }
    }

    /// The end time of each object whose rows are not stored yet.
    pub fn unloaded<'a>(&self, seen: impl Iterator<Item = Seen<'a>>, awaited: Awaited) -> Vec<u64> {
        let held: HashSet<_> = self.held.iter().map(|it| &it.object_key).collect();
        let has_recipe = |it: &Entry| it.derived.iter().any(|it| it.recipe == self.recipe);
        let suffices = |entry| awaited == Awaited::Entry || has_recipe(entry);
        let waits = |&Seen { manifest, status, .. }: &Seen<'_>| match (status, self.ledger) {
            _ if awaited == Awaited::Recipe && self.recipe.is_empty() => false,
            (Status::PassedOver, _) => false,
            _ if held.contains(&manifest.object_key) => true,
            (Status::Reload, _) => true,
            (_, Some(it)) => !it.get(&manifest.object_key, &manifest.sha256).is_some_and(suffices),
            (_, None) => status != Status::Derived,
        };
        seen.filter(waits).map(|it| it.manifest.end_ns).collect()
    }
}

/// Whether to stop waiting for the successor that could fill `newest`'s last gaps, and post them.
pub fn is_overdue(newest: &Manifest, now_ns: u64) -> bool {
    let lasted_ns = newest.end_ns.saturating_sub(newest.start_ns);
    now_ns.saturating_sub(newest.end_ns) > (2 * lasted_ns).clamp(10 * SECOND, 600 * SECOND)
}

/// The keys of the units just derived. A row can move to an earlier unit when a feed is derived
/// again, and must then outlast the retraction of the unit that it came from.
#[derive(Default)]
pub struct Current(HashSet<u64>);

impl Current {
    pub fn of(keys: &[Rows]) -> Self {
        Self(keys.iter().flat_map(Rows::key_hashes).collect())
    }

    /// What withdraws the `posted` rows that a unit with `keys` replaces and does not repeat.
    /// `later` is any derivation after it, for whose sake its keys are kept.
    pub fn retract<'a>(
        &mut self,
        keys: &[Rows],
        posted: impl Iterator<Item = &'a Rows>,
        later: Option<&Derived>,
    ) -> Vec<Rows> {
        let mut posted = posted.peekable();
        if posted.peek().is_some() || later.is_some() {
            self.0.extend(keys.iter().flat_map(Rows::key_hashes));
        }
        let retractions = posted.map(|it| it.retraction(|key| !self.0.contains(&key))).collect();
        if later.is_none() {
            *self = Self::default();
        }
        retractions
    }
}

/// What a scan that could list every directory found.
pub struct Compaction<'a> {
    pub objects: Vec<Seen<'a>>,
    /// Of all objects, damaged ones included.
    pub fingerprints: HashSet<String>,
    /// The feeds that it looked for. Unset is all.
    pub scanned: Option<&'a [String]>,
    /// Nothing is being derived or held, so no receipt is about to get an entry.
    pub is_settled: bool,
}

pub struct Obsolete {
    /// By [`Entry::id`].
    pub entries: HashSet<(String, String)>,
    pub receipts: Vec<String>,
}

impl Compaction<'_> {
    /// Forgets objects that are gone, but for those whose state a later one starts from.
    pub fn obsolete(&self, ledger: &Index, mut receipts: Vec<String>) -> Obsolete {
        let feeds: HashSet<_> = ledger.entries().map(|it| &it.feed).collect();
        let newest = feeds.into_iter().filter_map(|feed| ledger.chain(feed, ..).next_back());
        let before = |it: &Seen<'_>| ledger.chain(&it.manifest.feed, ..it.order).next_back();
        let starts = self.objects.iter().filter_map(before).chain(newest).map(|it| &it.object_key);
        let wanted: HashSet<_> =
            self.objects.iter().map(|it| &it.manifest.object_key).chain(starts).collect();
        let (gone, kept): (Vec<_>, Vec<_>) = ledger.entries().partition(|it| {
            self.scanned.is_none_or(|feeds| feeds.contains(&it.feed))
                && !wanted.contains(&it.object_key)
        });

        let named: HashSet<_> =
            kept.iter().flat_map(|it| &it.derived).map(|it| &it.receipt).collect();
        receipts.retain(|name| match name.strip_prefix(DAMAGED) {
            Some(fingerprint) => !self.fingerprints.contains(fingerprint),
            None => self.is_settled && name.starts_with(OBJECT) && !named.contains(name),
        });
        receipts.extend(gone.iter().flat_map(|it| &it.derived).map(|it| it.receipt.clone()));
        Obsolete { entries: gone.into_iter().map(Entry::id).collect(), receipts }
    }
}

#[cfg(test)]
mod tests;
