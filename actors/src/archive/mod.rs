//! From a tap's packets to published objects.
//!
//! Between these actors the staging directory is the truth and a message is only a hint: the
//! rotator offers again whatever is still waiting.

mod cuts;
mod part_writer;
mod pipeline;
mod rotator;

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use dz_runtime::{Inbox, Mailbox, mailbox};
use dz_storage::staging::{FeedDirs, Holds, RunId, Segment};

use crate::{ArchiveSettings, lock};
pub(crate) use cuts::Cuts;
pub(crate) use part_writer::{PartWriter, WriterReport};
pub(crate) use pipeline::{compress, hash, publish};
pub(crate) use rotator::Rotator;

/// What the archive's actors share.
pub(crate) struct Archive {
    pub settings: ArchiveSettings,
    pub run: RunId,
    pub feeds: Vec<FeedArchive>,
    pub holds: Holds,
    /// Every segment of this run is as closed as it will ever be.
    pub capture_ended: AtomicBool,
    /// Sealed segments that wait for a compressor.
    pub backlog: AtomicUsize,
    pub free_bytes: AtomicU64,
    pub held_bytes: AtomicU64,
    pub evicted: AtomicU64,
    claims: Mutex<HashSet<Job>>,
    pub to_rotator: Channel<()>,
    pub to_compressors: Channel<Job>,
    pub to_hasher: Channel<Job>,
    /// Carries the feed, whose segments are published in order.
    pub to_publisher: Channel<usize>,
}

pub(crate) struct FeedArchive {
    pub spec: String,
    pub dirs: FeedDirs,
    pub cuts: Cuts,
    /// One for each ring.
    pub writers: Vec<WriterReport>,
    pub report: Mutex<ArchiveReport>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct ArchiveReport {
    pub published: u64,
    pub recovered: u64,
    pub evicted: u64,
    /// Evicted before they could be published.
    pub evicted_unpublished: u64,
    pub publication_failures: u64,
    pub retained: u64,
    pub unpublished: u64,
    pub oldest_ns: Option<u64>,
    /// The start of the object that eviction would take next.
    pub oldest_unheld_ns: Option<u64>,
    pub bytes: u64,
    /// When, in Unix nanoseconds, and what.
    pub last_fault: Option<(u64, String)>,
}

/// One segment of the feed with this index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Job {
    pub feed: usize,
    pub segment: Segment,
}

pub(crate) struct Channel<T> {
    pub mailbox: Mailbox<T>,
    pub inbox: Inbox<T>,
}

impl<T> Channel<T> {
    fn new(capacity: usize) -> Self {
        let (mailbox, inbox) = mailbox(capacity);
        Self { mailbox, inbox }
    }
}

/// Keeps other actors off a segment. Released on a panic too.
struct Claim<'a>(&'a Archive, Job);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        lock(&self.0.claims).remove(&self.1);
    }
}

impl Archive {
    /// `feeds` gives each feed's name, directories and number of rings.
    pub fn new(
        settings: &ArchiveSettings,
        run: RunId,
        feeds: Vec<(String, FeedDirs, usize)>,
    ) -> Arc<Self> {
        let feed = |(spec, dirs, rings): (String, FeedDirs, usize)| FeedArchive {
            spec,
            dirs,
            cuts: Cuts::new(rings, settings.rotate_bytes, run.0),
            writers: (0..rings).map(|_| WriterReport::default()).collect(),
            report: Mutex::default(),
        };
        Arc::new(Self {
            settings: settings.clone(),
            run,
            feeds: feeds.into_iter().map(feed).collect(),
            holds: Holds::new(&settings.staging_dir),
            capture_ended: false.into(),
            backlog: 0.into(),
            free_bytes: 0.into(),
            held_bytes: 0.into(),
            evicted: 0.into(),
            claims: Mutex::default(),
            to_rotator: Channel::new(1024),
            to_compressors: Channel::new(256),
            to_hasher: Channel::new(256),
            to_publisher: Channel::new(256),
        })
    }

    /// Ends every open segment now.
    pub fn rotate(&self) {
        self.feeds.iter().for_each(|feed| feed.cuts.cut_if_used(dz_runtime::wall_ns()));
    }

    pub fn feed_dirs(&self) -> Vec<(String, FeedDirs)> {
        self.feeds.iter().map(|feed| (feed.spec.clone(), feed.dirs.clone())).collect()
    }

    fn wake_rotator(&self) {
        if self.to_rotator.mailbox.is_empty() {
            self.to_rotator.mailbox.hint(());
        }
    }

    fn claim(&self, job: Job) -> Option<Claim<'_>> {
        let free = lock(&self.claims).insert(job);
        free.then(|| Claim(self, job))
    }

    fn is_claimed(&self, job: Job) -> bool {
        lock(&self.claims).contains(&job)
    }
}

impl FeedArchive {
    /// Remembers a fault, and logs it unless it repeats the last.
    fn fault(&self, what: String) {
        let previous = lock(&self.report).last_fault.replace((dz_runtime::wall_ns(), what.clone()));
        if previous.is_none_or(|(_, previous)| previous != what) {
            tracing::error!("feed {}: {what}", self.spec);
        }
    }
}
