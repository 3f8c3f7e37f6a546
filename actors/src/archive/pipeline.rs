//! The compressor, hasher and manifest actors. Each does one step of one segment at a time.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dz_runtime::{Context, Inbox};
use dz_storage::DEFAULT_LEVEL;
use dz_storage::staging::{Listing, Pending, Published, Stage};

use super::{Archive, FeedArchive, Job};
use crate::lock;

const IDLE_WAKE: Duration = Duration::from_secs(1);

/// Trades size for speed as segments pile up, since a backlog is uncompressed and evicts history.
fn level_for(backlog_per_compressor: usize) -> i32 {
    match backlog_per_compressor {
        ..=2 => DEFAULT_LEVEL,
        3..=4 => -1,
        5..=8 => -3,
        _ => -7,
    }
}

fn serve<T>(inbox: &Inbox<T>, context: &Context, mut handle: impl FnMut(T)) {
    while !context.stop.is_requested() {
        let message = inbox.next_within(IDLE_WAKE, &context.stop);
        context.fault_point();
        message.map(&mut handle);
    }
}

fn failed(feed: &FeedArchive, step: &str, error: &io::Error) {
    lock(&feed.report).publication_failures += 1;
    feed.fault(format!("cannot {step} a segment, and will try again: {error}"));
}

/// Runs `step` if the segment is still at `stage` and nobody else has it. True if that succeeded.
fn advance(
    archive: &Archive,
    job: Job,
    (stage, name): (Stage, &str),
    step: impl FnOnce(&FeedArchive, &Pending) -> io::Result<()>,
) -> bool {
    let (feed, Some(_claim)) = (&archive.feeds[job.feed], archive.claim(job)) else { return false };
    let outcome = Listing::find(&feed.dirs.staging, job.segment).and_then(|pending| {
        pending.filter(|it| it.stage == stage).map(|pending| step(feed, &pending)).transpose()
    });
    outcome.inspect_err(|error| failed(feed, name, error)).is_ok_and(|done| done.is_some())
}

pub(crate) fn compress(archive: &Archive, compressors: usize, context: &Context) {
    serve(&archive.to_compressors.inbox, context, |job| {
        let level = level_for(archive.backlog.load(Relaxed) / compressors);
        let step = |feed: &FeedArchive, pending: &Pending| {
            if !feed.dirs.compress(pending, level)? && pending.bytes > 0 {
                feed.fault(format!("{} has no readable header, and is set aside", pending.segment));
            }
            Ok(())
        };
        if advance(archive, job, (Stage::Captured, "compress"), step) {
            let _ =
                archive.backlog.fetch_update(Relaxed, Relaxed, |waiting| waiting.checked_sub(1));
            archive.to_hasher.mailbox.hint(job);
            archive.wake_rotator();
        }
    });
}

pub(crate) fn hash(archive: &Archive, context: &Context) {
    serve(&archive.to_hasher.inbox, context, |job| {
        if advance(archive, job, (Stage::Compressed, "hash"), |feed, pending| {
            feed.dirs.hash(pending)
        }) {
            archive.to_publisher.mailbox.hint(job.feed);
        }
    });
}

pub(crate) fn publish(archive: &Archive, context: &Context) {
    serve(&archive.to_publisher.inbox, context, |index| match publish_ready(archive, index) {
        Ok(0) => {}
        Ok(_) => archive.wake_rotator(),
        Err(error) => failed(&archive.feeds[index], "publish", &error),
    });
}

/// Publishes the feed's oldest segments, up to the first that is not ready.
fn publish_ready(archive: &Archive, index: usize) -> io::Result<usize> {
    let (feed, mut count) = (&archive.feeds[index], 0);
    for Pending { segment, stage, .. } in Listing::of(&feed.dirs.staging)?.pending {
        let claim = (stage == Stage::Hashed).then(|| archive.claim(Job { feed: index, segment }));
        let Some(_claim) = claim.flatten() else { break };
        // It may have been evicted since the listing.
        if Listing::find(&feed.dirs.staging, segment)?.is_none() {
            continue;
        }
        let Published { name, holds: (held, what), recovered } = feed.dirs.release(segment)?;
        if recovered {
            tracing::warn!("feed {}: recovered {held} {what} into {name}", feed.spec);
        }
        let mut report = lock(&feed.report);
        report.published += 1;
        report.recovered += u64::from(recovered);
        count += 1;
    }
    Ok(count)
}
