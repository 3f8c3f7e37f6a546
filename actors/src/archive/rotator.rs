//! Looks at the directories: offers sealed segments to the next actor, and enforces the budget.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use dz_runtime::Context;
use dz_storage::staging::budget::{self, Item};
use dz_storage::staging::{Completed, Hold, Leftover, Listing, Pending, Stage};
use dz_storage::{Stem, durable};

use super::{Archive, FeedArchive, Job};
use crate::lock;

const SCAN_EVERY: Duration = Duration::from_secs(1);
/// Offered again after this long, in case the message was lost or the step failed.
const OFFER_AGAIN_AFTER: Duration = Duration::from_millis(900);
/// At shutdown, a step that has failed this many more times is left to the next run.
const FAILURES_WHILE_STOPPING: u64 = 2;
const SEGMENT_MIN: u64 = 1 << 20;
/// A full disk takes unpublished segments only from a backlog longer than this.
const BACKLOG_KEPT: usize = 3;

/// What an [`Item`] stands for.
enum Victim<'a> {
    Object(Stem),
    Leftover(&'a Leftover),
    Unpublished(&'a Pending),
}

pub(crate) struct Rotator {
    archive: Arc<Archive>,
    completed: Vec<Completed>,
    offered: HashMap<(Job, Stage), Instant>,
}

impl Rotator {
    pub fn new(archive: Arc<Archive>) -> Self {
        let completed = archive.feeds.iter().map(|it| Completed::of_kind(it.dirs.kind)).collect();
        Self { archive, completed, offered: HashMap::new() }
    }

    pub fn run(&mut self, context: &Context) {
        let archive = self.archive.clone();
        while !context.stop.is_requested() {
            context.fault_point();
            let started = Instant::now();
            self.scan();
            // With very many objects, scanning must not become all that this CPU does.
            context.stop.sleep((started.elapsed() * 4).min(SCAN_EVERY));
            archive
                .to_rotator
                .inbox
                .next_within(SCAN_EVERY.saturating_sub(started.elapsed()), &context.stop);
        }
        let failures = |feed: &FeedArchive| lock(&feed.report).publication_failures;
        let limits: Vec<_> =
            archive.feeds.iter().map(|it| failures(it) + FAILURES_WHILE_STOPPING).collect();
        loop {
            let unpublished = self.scan();
            let feeds = archive.feeds.iter().zip(&limits).zip(unpublished);
            if feeds.into_iter().all(|((feed, limit), left)| left == 0 || failures(feed) >= *limit)
            {
                return;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Returns how many sealed segments each feed has yet to publish.
    fn scan(&mut self) -> Vec<usize> {
        let archive = self.archive.clone();
        let mut listings = Vec::new();
        for (feed, completed) in archive.feeds.iter().zip(&mut self.completed) {
            let errno =
                feed.writers.iter().map(|writer| writer.errno.load(Relaxed)).find(|it| *it != 0);
            if let Some(error) = errno.map(io::Error::from_raw_os_error) {
                feed.fault(format!("cannot write to {}: {error}", feed.dirs.staging.display()));
            }
            listings.push(list(&archive, feed, completed));
        }
        self.offer(&listings);
        self.enforce(&listings);
        listings.iter().map(|(listing, _)| listing.pending.len()).collect()
    }

    fn offer(&mut self, listings: &[(Listing, u64)]) {
        let (archive, now) = (&self.archive, Instant::now());
        self.offered.retain(|_, at| now < *at + OFFER_AGAIN_AFTER);
        // While a queue is not empty, what it lacks can wait: repeating it would crowd it.
        let idle = [&archive.to_compressors, &archive.to_hasher].map(|to| to.mailbox.is_empty());
        let mut jobs = Vec::new();
        for (feed, (listing, _)) in listings.iter().enumerate() {
            jobs.extend(
                listing.pending.iter().enumerate().map(|(nth, pending)| (nth, feed, pending)),
            );
        }
        archive
            .backlog
            .store(jobs.iter().filter(|(.., it)| it.stage == Stage::Captured).count(), Relaxed);
        // Each feed's oldest first, so that a busy feed does not hold the others up.
        jobs.sort_by_key(|&(nth, feed, _)| (nth, feed));
        for (nth, feed, &Pending { segment, stage, .. }) in jobs.into_iter().take(128) {
            let job = Job { feed, segment };
            let due = match stage {
                // A run's first object names where the previous run ended, so that comes first.
                Stage::Captured => idle[0] && (segment.seq > 0 || nth == 0),
                Stage::Compressed => idle[1],
                Stage::Hashed => nth == 0,
            };
            if due && !archive.is_claimed(job) && !self.offered.contains_key(&(job, stage)) {
                self.offered.insert((job, stage), now);
                match stage {
                    Stage::Captured => archive.to_compressors.mailbox.hint(job),
                    Stage::Compressed => archive.to_hasher.mailbox.hint(job),
                    Stage::Hashed => archive.to_publisher.mailbox.hint(feed),
                }
            }
        }
    }

    /// Returns how much space the filesystem lacks for the segments that are being written.
    fn fit_to_disk(&self, ours: u64, open_feeds: u64) -> u64 {
        let archive = &self.archive;
        let Ok(stats) = nix::sys::statvfs::statvfs(&archive.settings.staging_dir) else { return 0 };
        let free = stats.blocks_available() * stats.fragment_size();
        archive.free_bytes.store(free, Relaxed);
        // A segment that fills the disk could be neither closed nor compressed.
        let within_reach = (free + ours) / 8 / open_feeds.max(1);
        let limit = archive.settings.rotate_bytes.min(within_reach.max(SEGMENT_MIN));
        archive.feeds.iter().for_each(|feed| feed.cuts.size_limit.store(limit, Relaxed));
        let reserve = 2 * limit.max(SEGMENT_MIN) * open_feeds.max(1);
        reserve.min(stats.blocks() * stats.fragment_size() / 4).saturating_sub(free)
    }

    fn enforce(&mut self, listings: &[(Listing, u64)]) {
        let archive = self.archive.clone();
        let holds = archive.holds.list().unwrap_or_else(|error| {
            tracing::error!(
                "a hold cannot be read, so the oldest objects are held instead: {error}"
            );
            vec![Hold { from_ns: 0, to_ns: u64::MAX, feed: None }]
        });
        let (mut items, mut victims, mut ours) = (Vec::new(), Vec::new(), 0);
        for (index, (listing, open_bytes)) in listings.iter().enumerate() {
            let candidates = self.candidates(index, listing, &holds);
            let next = candidates.iter().find(|it| !it.0.held && matches!(it.1, Victim::Object(_)));
            lock(&archive.feeds[index].report).oldest_unheld_ns = next.map(|it| it.0.start_ns);
            let (feed_items, feed_victims) = candidates.into_iter().unzip();
            items.push(feed_items);
            victims.push(feed_victims);
            ours += self.publish_usage(index, listing, *open_bytes);
        }
        let open_feeds = listings.iter().filter(|(_, open_bytes)| *open_bytes > 0).count();
        let shortfall = self.fit_to_disk(ours, open_feeds as u64);
        let (items, victims): (Vec<Vec<Item>>, Vec<Vec<Victim>>) = (items, victims);
        let plan = budget::plan(&items, archive.settings.staging_max, shortfall);
        archive.held_bytes.store(plan.held_bytes, Relaxed);
        if plan.unprotected_bytes > 0 {
            tracing::warn!(
                "holds exceed half of archive.staging_max; their newest objects may be evicted"
            );
        }
        for &(index, item) in &plan.evict {
            if let Err(error) = self.evict(index, &victims[index][item]) {
                archive.feeds[index].fault(format!("cannot evict: {error}"));
            }
        }
        if !plan.evict.is_empty() {
            archive.wake_rotator();
        }
    }

    /// What the feed could give up, in the order that it would.
    fn candidates<'a>(
        &self,
        feed: usize,
        listing: &'a Listing,
        holds: &[Hold],
    ) -> Vec<(Item, Victim<'a>)> {
        let spec = &self.archive.feeds[feed].spec;
        let item = |bytes, span: (u64, u64), yields_space| {
            let held = holds.iter().any(|hold| hold.covers(spec, span));
            Item { bytes, start_ns: span.0, held, yields_space }
        };
        let objects = self.completed[feed].objects.iter();
        let mut all: Vec<_> = objects
            .map(|(stem, bytes)| {
                (item(*bytes, (stem.start_ns, stem.end_ns), true), Victim::Object(*stem))
            })
            .collect();
        // A segment that was not published is known only by when it was last written.
        let interval_ns = self.archive.settings.rotate_interval.as_nanos() as u64;
        let span = |modified_ns: u64| (modified_ns.saturating_sub(interval_ns), modified_ns);
        let leftovers = listing.leftovers.iter();
        all.extend(
            leftovers.map(|it| (item(it.bytes, span(it.modified_ns), true), Victim::Leftover(it))),
        );
        // The newest, and any being worked on, are about to shrink and are not counted.
        for (later, pending) in listing.pending.iter().rev().enumerate().skip(1).rev() {
            if !self.archive.is_claimed(Job { feed, segment: pending.segment }) {
                let item = item(pending.bytes, span(pending.modified_ns), later >= BACKLOG_KEPT);
                all.push((item, Victim::Unpublished(pending)));
            }
        }
        all
    }

    fn publish_usage(&self, index: usize, listing: &Listing, open_bytes: u64) -> u64 {
        let objects = &self.completed[index].objects;
        let mut report = lock(&self.archive.feeds[index].report);
        report.bytes = open_bytes
            + objects.values().sum::<u64>()
            + listing.leftovers.iter().map(|it| it.bytes).sum::<u64>()
            + listing.pending.iter().map(|it| it.bytes).sum::<u64>();
        report.retained = objects.len() as u64;
        report.unpublished = listing.pending.len() as u64;
        report.oldest_ns = objects.first_key_value().map(|(stem, _)| stem.start_ns);
        report.bytes
    }

    fn evict(&mut self, index: usize, victim: &Victim<'_>) -> io::Result<()> {
        let (archive, feed) = (&self.archive, &self.archive.feeds[index]);
        let deleted = match victim {
            Victim::Object(stem) => {
                self.completed[index].objects.remove(stem);
                feed.dirs.evict(stem)?
            }
            Victim::Leftover(leftover) => durable::remove(&leftover.path)?,
            Victim::Unpublished(Pending { segment, .. }) => {
                let Some(_claim) = archive.claim(Job { feed: index, segment: *segment }) else {
                    return Ok(());
                };
                let Some(pending) = Listing::find(&feed.dirs.staging, *segment)? else {
                    return Ok(());
                };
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
}

/// The feed's sealed segments, and the size of those still open.
fn list(archive: &Archive, feed: &FeedArchive, completed: &mut Completed) -> (Listing, u64) {
    // Read first: a segment sealed after the listing would be listed with parts missing.
    let ended = archive.capture_ended.load(Acquire);
    let sealed_below = if ended { u64::MAX } else { feed.cuts.sealed_below() };
    let (staging, published) =
        (Listing::of(&feed.dirs.staging), completed.refresh(&feed.dirs.completed));
    if let Some(error) = staging.as_ref().err().or(published.as_ref().err()) {
        feed.fault(error.to_string());
        // Someone may have deleted a directory. If not, this fails as the listing did.
        drop(feed.dirs.create());
    }
    let mut listing = staging.unwrap_or_default();
    let is_open =
        |it: &mut Pending| it.segment.run == archive.run && it.segment.seq >= sealed_below;
    let open_bytes = listing.pending.extract_if(.., is_open).map(|open| open.bytes).sum();
    (listing, open_bytes)
}
