//! Holds encoded rows until they are worth a request, and writes the ledger once they are stored.

use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dz_query::Totals;
use dz_runtime::{Context, wall_ns};
use dz_sinks::{Block, RowSink};
use dz_storage::durable;
use dz_storage::ledger::{Entry, Ledger, Receipts};

use crate::lock;

/// Of blocks that wait for the poster, which holds as much again.
const QUEUED_MAX: usize = 32 << 20;
const COMMITS_MAX: usize = 4096;
const TICK: Duration = Duration::from_millis(50);

/// What to do once all the blocks before it are stored.
#[derive(Clone, Debug, Default)]
pub(crate) struct Commit {
    /// A file and its new name, which it gets first.
    pub rename: Option<(PathBuf, PathBuf)>,
    /// Files to remove ahead of the ledger's line.
    pub before: Vec<PathBuf>,
    pub entry: Option<Entry>,
    /// Files to remove after it.
    pub after: Vec<PathBuf>,
    pub totals: Totals,
    pub bytes_read: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Progress {
    pub entries: u64,
    pub totals: Totals,
    pub bytes_read: u64,
    pub failed_posts: u64,
    pub failed_appends: u64,
    /// When, in Unix nanoseconds, and what.
    pub last_failure: Option<(u64, String)>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Pace {
    /// Waits until the rows are worth a request, and tries again for as long as the outbox says.
    #[default]
    Batching,
    /// Posts at once, and gives up when the sink has made all its attempts.
    Flushing,
    /// Gives up at the first failed attempt.
    Stopping,
}

#[derive(Default)]
struct Queue {
    blocks: Vec<Block>,
    bytes: usize,
    /// Oldest first. Each stays until it has been carried out.
    commits: Vec<Commit>,
    since: Option<Instant>,
    pace: Pace,
    given_up: bool,
    /// The latest attempt failed.
    failing: bool,
    /// How many of the commits have their blocks stored.
    acknowledged: usize,
    progress: Progress,
}

pub(crate) struct Outbox {
    pub sink: Arc<dyn RowSink>,
    pub receipts: Option<Receipts>,
    ledger: Option<Mutex<Ledger>>,
    /// How long after a failure to try again. Unset gives up.
    retry_after: Option<Duration>,
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl Outbox {
    pub fn new(
        sink: Arc<dyn RowSink>,
        ledger: Option<Ledger>,
        retry_after: Option<Duration>,
    ) -> Arc<Self> {
        let (receipts, ledger) = (ledger.as_ref().map(Ledger::receipts), ledger.map(Mutex::new));
        let (queue, changed) = Default::default();
        Arc::new(Self { sink, receipts, ledger, retry_after, queue, changed })
    }

    pub fn ledger(&self) -> Option<MutexGuard<'_, Ledger>> {
        self.ledger.as_ref().map(lock)
    }

    /// Waits for room. `None` once the poster has given up.
    fn room(&self) -> Option<MutexGuard<'_, Queue>> {
        let full = |queue: &mut Queue| queue.is_full() && !queue.given_up;
        let waited = self.changed.wait_while(lock(&self.queue), full);
        let mut queue = waited.unwrap_or_else(PoisonError::into_inner);
        queue.since.get_or_insert_with(Instant::now);
        self.changed.notify_all();
        (!queue.given_up).then_some(queue)
    }

    pub fn post(&self, blocks: Vec<Block>) {
        for block in blocks {
            let Some(mut queue) = self.room() else { return };
            queue.bytes += block.bytes.len();
            queue.blocks.push(block);
        }
    }

    pub fn commit(&self, commit: Commit) {
        let Some(mut queue) = self.room() else { return };
        queue.commits.push(commit);
    }

    pub fn set_pace(&self, pace: Pace) {
        lock(&self.queue).pace = pace;
        self.changed.notify_all();
    }

    pub fn has_given_up(&self) -> bool {
        lock(&self.queue).given_up
    }

    pub fn is_failing(&self) -> bool {
        lock(&self.queue).failing
    }

    /// For a sink that stores rows as they are written, and so fails before anything is posted.
    pub fn count_failed_post(&self, error: &anyhow::Error) {
        let progress = &mut lock(&self.queue).progress;
        (progress.failed_posts, progress.last_failure) =
            (progress.failed_posts + 1, Some((wall_ns(), format!("{error:#}"))));
    }

    /// The files that wait only for a ledger line.
    pub fn acknowledged_files(&self) -> Vec<PathBuf> {
        let queue = lock(&self.queue);
        let acknowledged = queue.commits.iter().take(queue.acknowledged);
        acknowledged.flat_map(|commit| commit.after.clone()).collect()
    }

    pub fn progress(&self) -> Progress {
        lock(&self.queue).progress.clone()
    }

    /// The entries that wait for their rows to be stored, oldest first.
    pub fn held(&self, is_wanted: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        let queue = lock(&self.queue);
        queue.commits.iter().flat_map(|it| &it.entry).filter(|it| is_wanted(it)).cloned().collect()
    }
}

impl Queue {
    fn is_full(&self) -> bool {
        self.bytes >= QUEUED_MAX || self.commits.len() >= COMMITS_MAX
    }
}

/// The batch in hand, which outlives a panic.
#[derive(Default)]
pub(crate) struct Poster {
    blocks: Vec<Block>,
    /// How many of the outbox's commits follow only these blocks.
    commits: usize,
    retry_at: Option<Instant>,
}

impl Poster {
    pub fn run(&mut self, outbox: &Outbox, context: &Context) -> anyhow::Result<()> {
        let batching = outbox.sink.batching();
        loop {
            context.fault_point();
            let stopping = context.stop.is_requested();
            let mut queue = lock(&outbox.queue);
            let last_try = stopping || queue.pace != Pace::Batching;
            if self.retry_at.is_none() && self.blocks.is_empty() && self.commits == 0 {
                let rows: u64 = queue.blocks.iter().map(|block| block.rows).sum();
                let worth_it = rows >= batching.min_rows
                    || queue.is_full()
                    || stopping
                    || queue.pace == Pace::Flushing;
                let is_due = |since: &mut Instant| since.elapsed() >= batching.max_delay;
                if queue.since.take_if(|since| worth_it || is_due(since)).is_some() {
                    (self.blocks, queue.bytes) = (std::mem::take(&mut queue.blocks), 0);
                    self.commits = queue.commits.len();
                    outbox.changed.notify_all();
                } else if stopping {
                    return Ok(());
                } else {
                    drop(outbox.changed.wait_timeout(queue, TICK));
                    continue;
                }
            } else if self.retry_at.is_some_and(|at| Instant::now() < at) && !last_try {
                drop(outbox.changed.wait_timeout(queue, TICK));
                continue;
            }
            drop(queue);

            let posted = self.post(outbox);
            let is_posted = posted.is_ok();
            let outcome = posted.and_then(|()| self.commit(outbox));
            self.retry_at = None;
            lock(&outbox.queue).failing = outcome.is_err();
            let Err(error) = outcome else { continue };
            tracing::error!("{error:#}");
            let mut queue = lock(&outbox.queue);
            queue.progress.failed_appends += u64::from(is_posted);
            queue.progress.failed_posts += u64::from(!is_posted);
            queue.progress.last_failure = Some((wall_ns(), format!("{error:#}")));
            let may_retry = queue.pace == Pace::Batching && !stopping;
            self.retry_at = outbox.retry_after.filter(|_| may_retry).map(|it| Instant::now() + it);
            if self.retry_at.is_none() {
                (queue.given_up, queue.blocks, queue.commits) = (true, Vec::new(), Vec::new());
                outbox.changed.notify_all();
                return Ok(());
            }
        }
    }

    fn post(&mut self, outbox: &Outbox) -> anyhow::Result<()> {
        let pause = |wait| {
            let may_retry = |queue: &mut Queue| queue.pace != Pace::Stopping;
            let waited = outbox.changed.wait_timeout_while(lock(&outbox.queue), wait, may_retry);
            waited.is_ok_and(|(_, wait)| wait.timed_out())
        };
        let mut left = self.blocks.clone();
        let outcome = outbox.sink.post(&mut left, &pause);
        self.blocks = left;
        outcome
    }

    fn commit(&mut self, outbox: &Outbox) -> anyhow::Result<()> {
        lock(&outbox.queue).acknowledged = self.commits;
        let commits = lock(&outbox.queue).commits[..self.commits].to_vec();
        for commit in &commits {
            if let Some((from, to)) = &commit.rename {
                durable::if_present(fs_err::rename(from, to))?;
            }
            commit.before.iter().try_for_each(|path| durable::remove(path).map(drop))?;
        }
        let stamped = |entry: Entry| Entry { loaded_at_ns: wall_ns(), ..entry };
        let entries: Vec<_> =
            commits.iter().filter_map(|commit| commit.entry.clone().map(stamped)).collect();
        if let Some(mut ledger) = outbox.ledger().filter(|_| !entries.is_empty()) {
            ledger.append(&entries)?;
        }
        for path in commits.iter().flat_map(|commit| &commit.after) {
            durable::remove(path)?;
        }

        let mut queue = lock(&outbox.queue);
        queue.commits.drain(..std::mem::take(&mut self.commits));
        queue.acknowledged = 0;
        queue.progress.entries += entries.len() as u64;
        for commit in &commits {
            queue.progress.totals.add(&commit.totals);
            queue.progress.bytes_read += commit.bytes_read;
        }
        outbox.changed.notify_all();
        Ok(())
    }
}
