//! The assembler, hasher and manifest actors. Each does one step of one segment at a time.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dz_runtime::{Actor, Context, Inbox};
use dz_storage::staging::{Listing, Pending, Published, Segment, Stage};
use dz_storage::{DEFAULT_LEVEL, Manifest, durable};

use super::stream::{State, StreamGuard};
use super::{Archive, FeedStore, Job};
use crate::lock;

/// The zstd level while compression is behind. Those below it gain little more speed, and can
/// double what the disk is given.
pub(super) const HURRIED_LEVEL: i32 = -1;
/// Of segments for each assembler, beyond which it hurries.
const BACKLOG_MAX: usize = 2;
const IDLE_WAKE: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_millis(200);

/// Runs `step` on each job, where it may block.
async fn serve(
    archive: &Arc<Archive>,
    inbox: &Inbox<Job>,
    context: &Context,
    step: impl Fn(&Archive, Job) + Copy + Send + 'static,
) -> anyhow::Result<()> {
    while !context.stop.is_requested() {
        let job = context.next(inbox, IDLE_WAKE).await.message();
        context.fault_point();
        if let Some(job) = job {
            let archive = archive.clone();
            context.unblock(move || step(&archive, job)).await?;
        }
    }
    Ok(())
}

/// Runs `step` if the segment is still at `stage` and nobody else has it. True if that succeeded.
fn advance(job: &Job, stage: Stage, step: impl FnOnce(&Pending) -> io::Result<()>) -> bool {
    let Job { feed, segment } = job;
    let Some(_claim) = feed.claim(*segment) else { return false };
    let outcome = Listing::find(&feed.dirs.staging, *segment).and_then(|pending| {
        let Some(pending) = pending.filter(|it| it.stage == stage) else { return Ok(false) };
        let outcome = step(&pending);
        if outcome.as_ref().is_err_and(|error| is_beyond_use(&pending, error)) {
            feed.set_aside(&pending);
        }
        outcome.map(|()| true)
    });
    let verb = match stage {
        Stage::Captured => "compress",
        Stage::Compressed => "hash",
        Stage::Hashed => "publish",
    };
    outcome.inspect_err(|error| failed(feed, verb, error)).unwrap_or(false)
}

fn failed(feed: &FeedStore, verb: &str, error: &io::Error) {
    lock(&feed.report).publication_failures += 1;
    feed.fault(format!("cannot {verb} a segment: {error}"));
}

/// Whether `error`, which a step gave, is one that no later try can get past.
fn is_beyond_use(pending: &Pending, error: &io::Error) -> bool {
    const TRIES: usize = 3;
    use io::ErrorKind::{InvalidData, NotFound, QuotaExceeded, StorageFull};
    let stays_unreadable = |path| {
        (0..TRIES).all(|_| {
            let read =
                std::fs::File::open(path).and_then(|mut it| io::copy(&mut it, &mut io::sink()));
            let is_damaged = read.is_err_and(|error| error.raw_os_error().is_some_and(is_damage));
            std::thread::sleep(if is_damaged { RETRY_AFTER } else { Duration::ZERO });
            is_damaged
        })
    };
    match error.kind() {
        StorageFull | QuotaExceeded | NotFound => false,
        InvalidData => true,
        _ => pending.files.iter().any(stays_unreadable),
    }
}

/// As opposed to an error of this process's own, such as having no descriptor left.
fn is_damage(errno: i32) -> bool {
    matches!(errno, libc::EIO | libc::EBADMSG | libc::EUCLEAN | libc::ENODATA | libc::EILSEQ)
}

/// Makes objects of the segments that were spilled, or that an earlier run left unfinished.
pub(super) struct Assembler {
    pub archive: Arc<Archive>,
    pub assemblers: usize,
}

impl Actor for Assembler {
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        let assemblers = self.assemblers;
        let assemble = move |archive: &Archive, job: Job| {
            // A backlog is uncompressed, and evicts history.
            let is_behind = archive.backlog.load(Relaxed) > BACKLOG_MAX * assemblers;
            let (feed, level) = (&job.feed, if is_behind { HURRIED_LEVEL } else { DEFAULT_LEVEL });
            let step = |pending: &Pending| {
                if !feed.dirs.compress(pending, level)? && pending.bytes > 0 {
                    feed.fault(format!("{} has no readable header, and is set aside", job.segment));
                }
                Ok(())
            };
            if advance(&job, Stage::Captured, step) {
                let _ = archive.backlog.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1));
                archive.to_hasher.mailbox.hint(job);
                archive.wake_rotator();
            }
        };
        serve(&self.archive, &self.archive.to_assemblers.inbox, context, assemble).await
    }
}

/// Digests what the assemblers make. A compressor digests its own bytes as it makes them.
pub(super) struct Hasher(pub Arc<Archive>);

impl Actor for Hasher {
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        let hash = |archive: &Archive, job: Job| {
            if advance(&job, Stage::Compressed, |pending| job.feed.dirs.hash(pending)) {
                archive.to_publisher.mailbox.hint(Publication::Ready(job.feed));
            }
        };
        serve(&self.0, &self.0.to_hasher.inbox, context, hash).await
    }
}

pub(super) enum Publication {
    /// A compressor's object is durable, and lacks only this.
    Finished { stream: StreamGuard, manifest: Box<Manifest> },
    /// The feed's oldest segment may be ready.
    Ready(Arc<FeedStore>),
}

/// The manifest actor.
pub(super) struct Publisher(pub Arc<Archive>);

impl Actor for Publisher {
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        // Finished objects whose manifests the disk had no room for.
        let mut postponed = VecDeque::new();
        while !context.stop.is_requested() {
            let wait = if postponed.is_empty() { IDLE_WAKE } else { RETRY_AFTER };
            let message = context.next(&self.0.to_publisher.inbox, wait).await.message();
            context.fault_point();
            let (archive, mut due) = (self.0.clone(), std::mem::take(&mut postponed));
            due.extend(message);
            if !due.is_empty() {
                let work = move || due.into_iter().filter_map(|it| attend(&archive, it)).collect();
                postponed = context.unblock(work).await?;
            }
        }
        Ok(())
    }
}

/// Hands `publication` back if it is to be tried again.
fn attend(archive: &Archive, publication: Publication) -> Option<Publication> {
    match &publication {
        Publication::Ready(feed) => match publish_ready(feed) {
            Ok(0) => {}
            Ok(_) => archive.wake_rotator(),
            Err(error) => failed(feed, "publish", &error),
        },
        Publication::Finished { stream: StreamGuard(stream), manifest } => {
            // Under the claim, since a stream that has failed is the assembler's.
            let _claim =
                stream.feed.claim(stream.segment).filter(|_| stream.state() == State::Open)?;
            let outcome = stream.feed.dirs.commit_frame(stream.segment, manifest);
            match durable::if_room(outcome.inspect_err(|it| failed(&stream.feed, "publish", it))) {
                Ok(Some(())) => stream.end(State::Done),
                Err(error) if error.kind() == io::ErrorKind::NotFound => stream.end(State::Deleted),
                Err(_) => stream.end(State::Failed),
                Ok(None) => {
                    drop(_claim);
                    return Some(publication);
                }
            }
        }
    }
    None
}

/// Publishes the feed's oldest segments, up to the first that is not ready.
fn publish_ready(feed: &Arc<FeedStore>) -> io::Result<usize> {
    let first_open = feed.first_open();
    let is_published = |pending: &Pending| {
        let job = Job { feed: feed.clone(), segment: pending.segment };
        let step = |pending: &Pending| {
            feed.dirs.release(pending).map(|published| count(feed, pending.segment, published))
        };
        pending.segment < first_open && advance(&job, Stage::Hashed, step)
    };
    Ok(feed.list()?.pending.into_iter().take_while(is_published).count())
}

fn count(feed: &FeedStore, segment: Segment, published: Published) {
    let Published { name, chain_end, holds: (held, what), recovered } = published;
    if recovered {
        tracing::warn!("feed {}: recovered {held} {what} into {name}", feed.spec);
    }
    *lock(&feed.chain_end) = Some(chain_end);
    if let Some(run) = feed.latest_run().filter(|run| run.id == segment.run) {
        run.published.fetch_add(held, Relaxed);
    }
    let mut report = lock(&feed.report);
    report.published += 1;
    report.recovered += u64::from(recovered);
}
