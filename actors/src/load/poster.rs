//! The poster actor: holds encoded rows until they are worth a request, and writes the ledger once
//! they are stored.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use dz_query::Totals;
use dz_runtime::{Actor, Context, Inbox, Mailbox, Stop, mailbox, wall_ns};
use dz_sinks::{Block, RowSink};
use dz_storage::durable;
use dz_storage::ledger::{Entry, Ledger, Receipts};

use crate::lock;

/// Of the blocks of one request.
const BATCH_BYTES_MAX: usize = 32 << 20;
const BATCH_COMMITS_MAX: usize = 4096;
/// Small blocks share a parcel, so that the mailbox holds about a batch whatever their size.
const PARCEL_BYTES: usize = 512 << 10;
const PARCELS_MAX: usize = 32;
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

enum Parcel {
    Blocks(Vec<Block>),
    Commit(Arc<Commit>),
    /// Only wakes the poster.
    PaceChanged,
}

/// What others may see of the poster's work.
#[derive(Default)]
struct Status {
    /// Sent and not carried out yet, oldest first.
    commits: Vec<Arc<Commit>>,
    /// The files of those whose blocks are stored.
    acknowledged_files: Vec<PathBuf>,
    pace: Pace,
    given_up: bool,
    /// The latest attempt failed.
    failing: bool,
    progress: Progress,
}

/// The way to a poster. Sending waits for room, since nothing that sends here captures.
pub(crate) struct Outbox {
    pub sink: Arc<dyn RowSink>,
    pub receipts: Option<Receipts>,
    ledger: Option<Mutex<Ledger>>,
    mailbox: Mailbox<Parcel>,
    /// Cuts short the pause between a sink's attempts.
    no_more_attempts: Stop,
    status: Mutex<Status>,
}

impl Outbox {
    pub fn ledger(&self) -> Option<MutexGuard<'_, Ledger>> {
        self.ledger.as_ref().map(lock)
    }

    /// Once the poster has given up, it takes nothing.
    pub fn post(&self, blocks: Vec<Block>) {
        let (mut blocks, mut parcel, mut bytes) = (blocks.into_iter().peekable(), Vec::new(), 0);
        while let Some(block) = blocks.next() {
            bytes += block.bytes.len();
            parcel.push(block);
            if bytes >= PARCEL_BYTES || blocks.peek().is_none() {
                let _ = self.mailbox.send_blocking(Parcel::Blocks(std::mem::take(&mut parcel)));
                bytes = 0;
            }
        }
    }

    pub fn commit(&self, commit: Commit) {
        let (commit, mut status) = (Arc::new(commit), lock(&self.status));
        if !status.given_up {
            status.commits.push(commit.clone());
            drop(status);
            let _ = self.mailbox.send_blocking(Parcel::Commit(commit));
        }
    }

    pub fn set_pace(&self, pace: Pace) {
        if std::mem::replace(&mut lock(&self.status).pace, pace) != pace {
            self.mailbox.hint(Parcel::PaceChanged);
        }
        if pace == Pace::Stopping {
            self.no_more_attempts.request();
        }
    }

    pub fn has_given_up(&self) -> bool {
        lock(&self.status).given_up
    }

    pub fn is_failing(&self) -> bool {
        lock(&self.status).failing
    }

    /// For a sink that stores rows as they are written, and so fails before anything is posted.
    pub fn count_failed_post(&self, error: &anyhow::Error) {
        let progress = &mut lock(&self.status).progress;
        progress.failed_posts += 1;
        progress.last_failure = Some((wall_ns(), format!("{error:#}")));
    }

    /// The files that wait only for a ledger line.
    pub fn acknowledged_files(&self) -> Vec<PathBuf> {
        lock(&self.status).acknowledged_files.clone()
    }

    pub fn progress(&self) -> Progress {
        lock(&self.status).progress.clone()
    }

    /// The entries that wait for their rows to be stored, oldest first.
    pub fn held(&self, is_wanted: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        let status = lock(&self.status);
        status.commits.iter().flat_map(|it| &it.entry).filter(|it| is_wanted(it)).cloned().collect()
    }
}

/// The blocks of one request, and the commits that follow only those.
#[derive(Default)]
struct Batch {
    blocks: Vec<Block>,
    commits: Vec<Arc<Commit>>,
    bytes: usize,
    rows: u64,
    /// When it was given its first parcel.
    since: Option<Instant>,
}

impl Batch {
    fn is_full(&self) -> bool {
        self.bytes >= BATCH_BYTES_MAX || self.commits.len() >= BATCH_COMMITS_MAX
    }

    fn add(&mut self, parcel: Parcel) {
        match parcel {
            Parcel::Blocks(blocks) => {
                self.bytes += blocks.iter().map(|block| block.bytes.len()).sum::<usize>();
                self.rows += blocks.iter().map(|block| block.rows).sum::<u64>();
                self.blocks.extend(blocks);
            }
            Parcel::Commit(commit) => self.commits.push(commit),
            Parcel::PaceChanged => return,
        }
        self.since.get_or_insert_with(Instant::now);
    }
}

pub(crate) struct Poster {
    outbox: Arc<Outbox>,
    inbox: Inbox<Parcel>,
    /// How long after a failure to try again. Unset gives up.
    retry_after: Option<Duration>,
    next: Batch,
    /// It has been tried, and takes no more, so that each attempt is the same request.
    in_hand: Option<Batch>,
    retry_at: Option<Instant>,
}

impl Poster {
    pub fn new(
        sink: Arc<dyn RowSink>,
        ledger: Option<Ledger>,
        retry_after: Option<Duration>,
    ) -> io::Result<Self> {
        let (receipts, ledger) = (ledger.as_ref().map(Ledger::receipts), ledger.map(Mutex::new));
        let ((mailbox, inbox), no_more_attempts) = (mailbox(PARCELS_MAX), Stop::new()?);
        let outbox =
            Outbox { sink, receipts, ledger, mailbox, no_more_attempts, status: Mutex::default() };
        let (outbox, next) = (Arc::new(outbox), Batch::default());
        Ok(Self { outbox, inbox, retry_after, next, in_hand: None, retry_at: None })
    }

    pub fn outbox(&self) -> Arc<Outbox> {
        self.outbox.clone()
    }

    /// Whether a batch is in hand that should be posted now.
    fn is_due(&mut self, pace: Pace, is_stopping: bool) -> bool {
        if self.in_hand.is_some() {
            let is_last_try = is_stopping || pace != Pace::Batching;
            return is_last_try || self.retry_at.is_none_or(|at| at <= Instant::now());
        }
        let (batching, Some(since)) = (self.outbox.sink.batching(), self.next.since) else {
            return false;
        };
        let is_worth_it = self.next.rows >= batching.min_rows || self.next.is_full();
        if is_worth_it
            || is_stopping
            || pace == Pace::Flushing
            || since.elapsed() >= batching.max_delay
        {
            self.in_hand = Some(std::mem::take(&mut self.next));
        }
        self.in_hand.is_some()
    }

    /// False if that failed.
    fn post(&mut self) -> bool {
        let (outbox, batch) = (&*self.outbox, self.in_hand.as_mut().expect("it is due"));
        // A copy, so that a panic in the sink loses none.
        let mut left = batch.blocks.clone();
        let posted = outbox.sink.post(&mut left, &|wait| !outbox.no_more_attempts.sleep(wait));
        batch.blocks = left;
        let is_posted = posted.is_ok();
        let outcome = posted.and_then(|()| carry_out(&batch.commits, outbox));
        let mut status = lock(&outbox.status);
        status.failing = outcome.is_err();
        let Err(error) = outcome else {
            self.in_hand = None;
            return true;
        };
        tracing::error!("{error:#}");
        status.progress.failed_appends += u64::from(is_posted);
        status.progress.failed_posts += u64::from(!is_posted);
        status.progress.last_failure = Some((wall_ns(), format!("{error:#}")));
        false
    }
}

impl Actor for Poster {
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        loop {
            context.fault_point();
            // Read before the mailbox is emptied: all that was sent before either is then in it.
            let (is_stopping, pace) = (context.stop.is_requested(), lock(&self.outbox.status).pace);
            while !self.next.is_full()
                && let Some(parcel) = self.inbox.try_next()
            {
                self.next.add(parcel);
            }
            if !self.is_due(pace, is_stopping) {
                if is_stopping {
                    return Ok(());
                } else if self.next.is_full() {
                    context.sleep(TICK).await;
                } else if let Some(parcel) = context.next(&self.inbox, TICK).await.message() {
                    self.next.add(parcel);
                }
            } else if !self.post() {
                let mut status = lock(&self.outbox.status);
                let may_retry = status.pace == Pace::Batching && !is_stopping;
                self.retry_at =
                    self.retry_after.filter(|_| may_retry).map(|it| Instant::now() + it);
                if self.retry_at.is_none() {
                    (status.given_up, status.commits) = (true, Vec::new());
                    return Ok(());
                }
            }
        }
    }
}

fn carry_out(commits: &[Arc<Commit>], outbox: &Outbox) -> anyhow::Result<()> {
    let files_after = || commits.iter().flat_map(|commit| &commit.after);
    lock(&outbox.status).acknowledged_files = files_after().cloned().collect();
    for commit in commits {
        if let Some((from, to)) = &commit.rename {
            durable::if_present(fs_err::rename(from, to))?;
        }
        commit.before.iter().try_for_each(|path| durable::remove(path).map(drop))?;
    }
    let stamped = |entry: Entry| Entry { loaded_at_ns: wall_ns(), ..entry };
    let entries = Vec::from_iter(commits.iter().filter_map(|it| it.entry.clone().map(stamped)));
    if let Some(mut ledger) = outbox.ledger().filter(|_| !entries.is_empty()) {
        ledger.append(&entries)?;
    }
    files_after().try_for_each(|path| durable::remove(path).map(drop))?;

    let mut status = lock(&outbox.status);
    let done = std::collections::HashSet::<_>::from_iter(commits.iter().map(Arc::as_ptr));
    status.commits.retain(|commit| !done.contains(&Arc::as_ptr(commit)));
    status.acknowledged_files.clear();
    status.progress.entries += entries.len() as u64;
    for commit in commits {
        status.progress.totals.add(&commit.totals);
        status.progress.bytes_read += commit.bytes_read;
    }
    Ok(())
}
