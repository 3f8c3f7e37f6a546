//! The rotator actor: looks at the directories, offers sealed segments to the next actor, and has
//! the budget enforced.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use dz_runtime::append::Lost;
use dz_runtime::{Actor, Context, executor};
use dz_storage::staging::{Completed, Listing, Pending, Segment, Stage};

use super::eviction::Eviction;
use super::pipeline::Publication;
use super::{Archive, FeedStore, Job};
use crate::lock;

const SCAN_EVERY: Duration = Duration::from_secs(1);
const SCAN_EVERY_WHILE_STOPPING: Duration = Duration::from_millis(10);
/// Offered again after this long, in case the message was lost or the step failed.
const OFFER_AGAIN_AFTER: Duration = Duration::from_millis(900);
const OFFERS_MAX: usize = 128;
/// At shutdown, a step that has failed this many more times is left to the next run.
const FAILURES_WHILE_STOPPING: u64 = 2;

pub(super) enum Notice {
    /// Something is worth a look now.
    Changed,
    FileLost(Job, Lost),
}

pub(super) struct Rotator(pub Arc<Archive>);

impl Actor for Rotator {
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        let (archive, mut scanner) = (&self.0, Scanner::new(self.0.clone()));
        let inbox = &archive.to_rotator.inbox;
        while !context.stop.is_requested() {
            context.fault_point();
            let started = Instant::now();
            scanner = context.unblock(|| scanner.scan()).await?;
            // With very many objects, scanning must not become all that this CPU does.
            context.sleep((started.elapsed() * 4).min(SCAN_EVERY)).await;
            let notice = context.next(inbox, SCAN_EVERY.saturating_sub(started.elapsed())).await;
            scanner.notices.extend(notice.message());
        }

        let failures = |feed: &FeedStore| lock(&feed.report).publication_failures;
        let limits =
            Vec::from_iter(archive.feeds().iter().map(|it| failures(it) + FAILURES_WHILE_STOPPING));
        loop {
            scanner = context.unblock(|| scanner.scan()).await?;
            let is_done = |(it, limit): (&Scanned, &u64)| {
                it.listing.pending.is_empty() || failures(&it.feed) >= *limit
            };
            if scanner.feeds.iter().zip(&limits).all(is_done) {
                return Ok(());
            }
            executor::sleep(SCAN_EVERY_WHILE_STOPPING).await;
        }
    }
}

/// One feed's files, as last seen.
pub(super) struct Scanned {
    pub feed: Arc<FeedStore>,
    pub completed: Completed,
    /// Without the segments that are still open.
    pub listing: Listing,
    pub open: Vec<Pending>,
    offered: HashMap<(Segment, Stage), Instant>,
}

/// The rotator's work, all of which can block.
struct Scanner {
    archive: Arc<Archive>,
    /// In the archive's order.
    feeds: Vec<Scanned>,
    eviction: Eviction,
    notices: Vec<Notice>,
}

impl Scanner {
    fn new(archive: Arc<Archive>) -> Self {
        Self { archive, feeds: Vec::new(), eviction: Eviction::default(), notices: Vec::new() }
    }

    fn scan(mut self) -> Self {
        let queued = std::iter::from_fn(|| self.archive.to_rotator.inbox.try_next());
        for notice in self.notices.drain(..).chain(queued) {
            if let Notice::FileLost(Job { feed, segment }, why) = notice {
                feed.fault(format!(
                    "a file of {segment} is given up, and what it lacks declared: {why}"
                ));
            }
        }
        for lock in &mut *lock(&self.archive.locks) {
            lock.renew().unwrap_or_else(|error| tracing::error!("{error:#}"));
        }
        let new = self.archive.feeds().split_off(self.feeds.len());
        self.feeds.extend(new.into_iter().map(Scanned::new));
        self.feeds.iter_mut().for_each(Scanned::refresh);
        self.offer();
        self.eviction.enforce(&self.archive, &mut self.feeds);
        self
    }

    fn offer(&mut self) {
        let (archive, now) = (&self.archive, Instant::now());
        // While a queue is not empty, what it lacks can wait: repeating it would crowd it.
        let assemblers_are_idle = archive.to_assemblers.mailbox.is_empty();
        let hasher_is_idle = archive.to_hasher.mailbox.is_empty();
        let mut jobs = Vec::new();
        for (index, Scanned { listing, offered, .. }) in self.feeds.iter_mut().enumerate() {
            offered.retain(|_, at| now < *at + OFFER_AGAIN_AFTER);
            // A segment that only waits for an earlier one takes nobody's turn.
            let pending = listing.pending.iter().enumerate();
            let due = pending.filter(|(nth, it)| *nth == 0 || it.stage != Stage::Hashed);
            jobs.extend(due.map(|(nth, it)| (nth, index, it.segment, it.stage)));
        }
        archive
            .backlog
            .store(jobs.iter().filter(|(.., it)| *it == Stage::Captured).count(), Relaxed);
        // Each feed's oldest first, so that a busy feed does not hold the others up.
        jobs.sort();
        for (nth, index, segment, stage) in jobs.into_iter().take(OFFERS_MAX) {
            let Scanned { feed, offered, .. } = &mut self.feeds[index];
            let is_due = match stage {
                // A run's first object names where the previous run ended, so that comes first.
                Stage::Captured => assemblers_are_idle && (segment.seq > 0 || nth == 0),
                Stage::Compressed => hasher_is_idle,
                Stage::Hashed => true,
            };
            if is_due && !feed.is_claimed(segment) && !offered.contains_key(&(segment, stage)) {
                offered.insert((segment, stage), now);
                let feed = feed.clone();
                match stage {
                    Stage::Captured => archive.to_assemblers.mailbox.hint(Job { feed, segment }),
                    Stage::Compressed => archive.to_hasher.mailbox.hint(Job { feed, segment }),
                    Stage::Hashed => archive.to_publisher.mailbox.hint(Publication::Ready(feed)),
                }
            }
        }
    }
}

impl Scanned {
    fn new(feed: Arc<FeedStore>) -> Self {
        let (completed, (listing, open, offered)) =
            (Completed::of_kind(feed.dirs.kind), Default::default());
        Self { feed, completed, listing, open, offered }
    }

    fn refresh(&mut self) {
        let (feed, first_open) = (&self.feed, self.feed.first_open());
        if let Some(error) = feed.latest_run().and_then(|run| run.write_error()) {
            feed.fault(format!("cannot write to {}: {error}", feed.dirs.staging.display()));
        }
        let staging = feed.list();
        let published = self.completed.refresh(&feed.dirs.completed);
        if let Some(error) = staging.as_ref().err().or(published.as_ref().err()) {
            feed.fault(error.to_string());
            // Someone may have deleted a directory. If not, this fails as the listing did.
            drop(feed.dirs.create());
        }
        self.listing = staging.unwrap_or_default();
        self.open = self.listing.pending.extract_if(.., |it| it.segment >= first_open).collect();
        // With it, the next object declares the time of those that were deleted too.
        if let Some(end) = lock(&feed.chain_end).as_ref().filter(|_| !self.listing.has_chain_end) {
            drop(feed.dirs.restore_chain_end(end));
        }
    }
}
