//! Keeps the archive within its budget, and leaves the filesystem room for what is being written.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use dz_storage::staging::budget::{self, Item, Shortage, Shortfall, Supply};
use dz_storage::staging::{Hold, Listing, Segment};
use dz_storage::{Stem, durable};
use nix::sys::statvfs::statvfs;

use super::Archive;
use super::rotator::Scanned;
use crate::lock;

const SEGMENT_MIN: u64 = 1 << 20;
/// A full disk takes unpublished segments only from a backlog longer than this.
const BACKLOG_KEPT: usize = 3;
/// What publishing one object needs beyond its own bytes.
const PUBLICATION_BYTES: u64 = 16 << 10;
/// Once this much of a blocked write is through, the rest shows up as growth.
const BLOCKED_BYTES_MAX: u64 = 1 << 20;
/// For one segment's files, and those that publish the one before.
const INODES_PER_FEED: u64 = 6;

/// What an [`Item`] stands for.
enum Victim {
    Object(Stem),
    Leftover(std::path::PathBuf),
    Unpublished(Segment),
}

#[derive(Default)]
pub(super) struct Eviction {
    space: Shortage,
    inodes: Shortage,
    /// What our files took after the last look.
    bytes: Option<u64>,
    publication_failures: u64,
}

impl Eviction {
    pub fn enforce(&mut self, archive: &Archive, feeds: &mut [Scanned]) {
        let holds = archive.holds.list().unwrap_or_else(|error| {
            tracing::error!(
                "a hold cannot be read, so the oldest objects are held instead: {error}"
            );
            vec![Hold { from_ns: 0, to_ns: u64::MAX, feed: None }]
        });
        let (mut items, mut victims) = (Vec::<Vec<Item>>::new(), Vec::<Vec<Victim>>::new());
        for scanned in feeds.iter() {
            let candidates = candidates(archive, scanned, &holds);
            let next = candidates.iter().find(|it| !it.0.held && matches!(it.1, Victim::Object(_)));
            report_usage(scanned, next.map(|it| it.0.start_ns));
            let (feed_items, feed_victims) = candidates.into_iter().unzip();
            items.push(feed_items);
            victims.push(feed_victims);
        }
        let shortfall = self.fit_to_disk(archive, feeds);
        let plan = budget::plan(&items, archive.limits.staging_max(), shortfall);
        archive.held_bytes.store(plan.held_bytes, Relaxed);
        if plan.unprotected_bytes > 0 {
            tracing::warn!(
                "holds exceed half of archive.staging_max; their newest objects may be evicted"
            );
        }
        let mut freed = 0;
        for &(index, item) in &plan.evict {
            match evict(archive, &mut feeds[index], &victims[index][item]) {
                Ok(()) => freed += items[index][item].bytes,
                Err(error) => feeds[index].feed.fault(format!("cannot evict: {error}")),
            }
        }
        self.bytes = self.bytes.map(|bytes| bytes.saturating_sub(freed));
        if !plan.evict.is_empty() {
            archive.wake_rotator();
            if shortfall != Shortfall::default() {
                let (count, dir) = (plan.evict.len(), archive.staging_dir.display());
                let what = if shortfall.bytes > 0 { "space" } else { "inodes" };
                tracing::warn!("{dir} is short of {what}: evicted {count} objects, {freed} bytes");
            }
        }
    }

    /// Sizes the segments to the filesystem, and returns what to give up for those being written.
    fn fit_to_disk(&mut self, archive: &Archive, feeds: &[Scanned]) -> Shortfall {
        let Ok(stats) = statvfs(&archive.staging_dir) else { return Shortfall::default() };
        let free = stats.blocks_available() * stats.fragment_size();
        archive.free_bytes.store(free, Relaxed);
        let ours: u64 = feeds.iter().map(bytes_of).sum();
        let open_feeds = feeds.iter().filter(|it| !it.open.is_empty()).count().max(1) as u64;
        // A segment that fills the disk could be neither closed nor compressed.
        let limit =
            archive.limits.rotate_bytes().min(((free + ours) / 8 / open_feeds).max(SEGMENT_MIN));
        let runs = Vec::from_iter(feeds.iter().filter_map(|it| it.feed.latest_run()));
        runs.iter().for_each(|run| run.cuts.size_limit.store(limit, Relaxed));

        let failures = feeds.iter().map(|it| lock(&it.feed.report).publication_failures).sum();
        let cannot_publish =
            std::mem::replace(&mut self.publication_failures, failures) != failures;
        let is_failing = cannot_publish || runs.iter().any(|run| run.write_error().is_some());
        let blocked =
            runs.iter().flat_map(|run| &run.writers).map(|it| it.blocked_bytes.load(Relaxed));
        let blocked: u64 = blocked.map(|bytes| bytes.min(BLOCKED_BYTES_MAX)).sum();
        // An object is rarely larger than the files that it is made from.
        let oldest = feeds.iter().filter_map(|it| it.listing.pending.first()).map(|it| it.bytes);
        let to_assemble = oldest.max().filter(|_| cannot_publish).unwrap_or(0);
        let growth = ours.saturating_sub(self.bytes.replace(ours).unwrap_or(ours));
        let reserve = 2 * limit.max(SEGMENT_MIN) * open_feeds;
        let lacking = reserve.min(stats.blocks() * stats.fragment_size() / 4).saturating_sub(free);
        let space = Supply {
            lacking,
            ours,
            wanted: 2 * growth + blocked + to_assemble + PUBLICATION_BYTES * open_feeds,
            is_blocking: is_failing && lacking > 0 && free < blocked + to_assemble + SEGMENT_MIN,
        };

        let wanted = INODES_PER_FEED * open_feeds;
        // Some filesystems have no count of inodes.
        let lacking =
            if stats.files() == 0 { 0 } else { wanted.saturating_sub(stats.files_available()) };
        let ours = feeds.iter().map(inodes_of).sum();
        let inodes =
            Supply { lacking, ours, wanted: lacking, is_blocking: is_failing && lacking > 0 };
        let now = Instant::now();
        // An object frees its manifest's too.
        let items = self.inodes.to_free(inodes, now).div_ceil(2);
        Shortfall { bytes: self.space.to_free(space, now), items }
    }
}

fn bytes_of(Scanned { completed, listing, open, .. }: &Scanned) -> u64 {
    completed.objects.values().sum::<u64>()
        + listing.leftovers.iter().map(|it| it.bytes).sum::<u64>()
        + listing.pending.iter().chain(open).map(|it| it.bytes).sum::<u64>()
}

fn inodes_of(Scanned { completed, listing, open, .. }: &Scanned) -> u64 {
    let staged: usize = listing.pending.iter().chain(open).map(|it| it.files.len()).sum();
    (2 * completed.objects.len() + listing.leftovers.len() + staged) as u64
}

fn report_usage(scanned: &Scanned, oldest_unheld_ns: Option<u64>) {
    let (objects, mut report) = (&scanned.completed.objects, lock(&scanned.feed.report));
    report.bytes = bytes_of(scanned);
    report.retained = objects.len() as u64;
    report.unpublished = scanned.listing.pending.len() as u64;
    report.oldest_ns = objects.first_key_value().map(|(stem, _)| stem.start_ns);
    report.oldest_unheld_ns = oldest_unheld_ns;
}

/// What the feed could give up, in the order that it would.
fn candidates(archive: &Archive, scanned: &Scanned, holds: &[Hold]) -> Vec<(Item, Victim)> {
    let Scanned { feed, completed, listing, .. } = scanned;
    let item = |bytes, span: (u64, u64), yields_space| {
        let held = holds.iter().any(|hold| hold.covers(&feed.spec, span));
        Item { bytes, start_ns: span.0, held, yields_space }
    };
    let mut all = Vec::new();
    for (stem, bytes) in &completed.objects {
        all.push((item(*bytes, (stem.start_ns, stem.end_ns), true), Victim::Object(*stem)));
    }
    // A segment that was not published is known only by when it was last written.
    let interval_ns = archive.limits.rotate_interval().as_nanos() as u64;
    let span = |modified_ns: u64| (modified_ns.saturating_sub(interval_ns), modified_ns);
    for it in &listing.leftovers {
        all.push((item(it.bytes, span(it.modified_ns), true), Victim::Leftover(it.path.clone())));
    }
    // The newest, and any being worked on, are about to shrink and are not counted.
    for (later, pending) in listing.pending.iter().rev().enumerate().skip(1).rev() {
        if !feed.is_claimed(pending.segment) {
            let item = item(pending.bytes, span(pending.modified_ns), later >= BACKLOG_KEPT);
            all.push((item, Victim::Unpublished(pending.segment)));
        }
    }
    all
}

fn evict(archive: &Archive, scanned: &mut Scanned, victim: &Victim) -> io::Result<()> {
    let feed = &scanned.feed;
    let deleted = match victim {
        Victim::Object(stem) => {
            scanned.completed.objects.remove(stem);
            feed.dirs.evict(stem)?
        }
        Victim::Leftover(path) => durable::remove(path)?,
        Victim::Unpublished(segment) => {
            let Some(_claim) = feed.claim(*segment) else { return Ok(()) };
            let Some(pending) = Listing::find(&feed.dirs.staging, *segment)? else { return Ok(()) };
            feed.dirs.discard(&pending)?;
            lock(&feed.report).evicted_unpublished += 1;
            feed.fault(format!("{segment} was evicted before it could be published"));
            true
        }
    };
    lock(&feed.report).evicted += u64::from(deleted);
    archive.evicted.fetch_add(deleted.into(), Relaxed);
    Ok(())
}
