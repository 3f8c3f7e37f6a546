//! From a tap's packets to published objects.
//!
//! Capture hands chunks to a compressor in memory. Where that cannot be, they are spilled to
//! staging, and from there on the directory is the truth and a message is only a hint: the rotator
//! offers again whatever is still waiting.

mod chunk_writer;
mod chunks;
mod compressor;
mod cuts;
mod eviction;
mod feed;
mod open_part;
mod pipeline;
mod rotator;
mod stream;

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dz_runtime::append::Lost;
use dz_runtime::{ActorSpec, Inbox, Mailbox, Place, Supervisor, mailbox};
use dz_storage::staging::{FeedDirs, Holds, Segment};

use crate::dir_lock::DirLock;
use crate::recorder::Stage;
use crate::{ArchiveSettings, Placement, lock};
pub(crate) use chunk_writer::ChunkWriter;
use chunks::SpareChunks;
use compressor::Compressor;
pub(crate) use cuts::Cuts;
pub(crate) use feed::{FeedRun, FeedStore};
use pipeline::{Assembler, Hasher, Publication, Publisher};
use rotator::{Notice, Rotator};
use stream::{CompressorQueue, OVERFLOW_ABOVE};

/// What the archive's actors share.
pub(crate) struct Archive {
    pub staging_dir: PathBuf,
    completed_dir: PathBuf,
    pub limits: Limits,
    /// Every feed recorded since the start. One that was removed keeps its place in the budget.
    feeds: Mutex<Vec<Arc<FeedStore>>>,
    pub holds: Holds,
    /// Without the lock, another recorder could take the directory.
    locks: Mutex<[DirLock; 2]>,
    spare_chunks: Arc<SpareChunks>,
    compressors: Vec<Arc<CompressorQueue>>,
    /// Of the compressors, the one to try first for the next segment.
    next_compressor: AtomicUsize,
    /// Sealed segments that wait to be assembled.
    pub backlog: AtomicUsize,
    pub free_bytes: AtomicU64,
    pub held_bytes: AtomicU64,
    pub evicted: AtomicU64,
    to_rotator: Channel<Notice>,
    to_assemblers: Channel<Job>,
    to_hasher: Channel<Job>,
    to_publisher: Channel<Publication>,
}

/// The settings that a reload can change.
#[derive(Default)]
pub(crate) struct Limits {
    rotate_bytes: AtomicU64,
    rotate_interval_ns: AtomicU64,
    staging_max: AtomicU64,
}

impl Limits {
    pub fn set(&self, settings: &ArchiveSettings) {
        self.rotate_bytes.store(settings.rotate_bytes, Relaxed);
        self.rotate_interval_ns.store(settings.rotate_interval.as_nanos() as u64, Relaxed);
        self.staging_max.store(settings.staging_max, Relaxed);
    }

    pub fn rotate_bytes(&self) -> u64 {
        self.rotate_bytes.load(Relaxed)
    }

    pub fn rotate_interval(&self) -> Duration {
        Duration::from_nanos(self.rotate_interval_ns.load(Relaxed))
    }

    pub fn staging_max(&self) -> u64 {
        self.staging_max.load(Relaxed)
    }
}

/// One segment of one feed.
#[derive(Clone)]
struct Job {
    feed: Arc<FeedStore>,
    segment: Segment,
}

struct Channel<T> {
    mailbox: Mailbox<T>,
    inbox: Inbox<T>,
}

impl<T> Channel<T> {
    fn new(capacity: usize) -> Self {
        let (mailbox, inbox) = mailbox(capacity);
        Self { mailbox, inbox }
    }
}

/// How the archive's actors are run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Runs {
    OnCores,
    /// With no io_uring, and so no compressor: every segment is assembled from its file.
    OnThreads,
}

impl Archive {
    /// Takes the two directories, and starts every actor behind capture.
    pub fn start(
        settings: &ArchiveSettings,
        placement: &Placement,
        runs: Runs,
        supervisor: &mut Supervisor,
    ) -> anyhow::Result<Arc<Self>> {
        let cpus = placement.compressor_cpus();
        let compressors = if runs == Runs::OnCores { cpus.len() } else { 0 };
        let archive = Arc::new(Self {
            staging_dir: settings.staging_dir.clone(),
            completed_dir: settings.completed_dir.clone(),
            limits: Limits::default(),
            feeds: Mutex::default(),
            holds: Holds::new(&settings.staging_dir),
            locks: Mutex::new([
                DirLock::take("archive.staging_dir", &settings.staging_dir)?,
                DirLock::take("archive.completed_dir", &settings.completed_dir)?,
            ]),
            spare_chunks: Arc::new(SpareChunks::new()?),
            compressors: (0..compressors).map(|_| Arc::default()).collect(),
            next_compressor: 0.into(),
            backlog: 0.into(),
            free_bytes: 0.into(),
            held_bytes: 0.into(),
            evicted: 0.into(),
            to_rotator: Channel::new(1024),
            to_assemblers: Channel::new(256),
            to_hasher: Channel::new(256),
            to_publisher: Channel::new(256),
        });
        archive.limits.set(settings);

        let spec = |name: &str, stage: Stage, nth: usize| ActorSpec {
            place: if runs == Runs::OnCores { Place::OnCore(cpus[nth]) } else { Place::OwnThread },
            thread_cpus: placement.archive_cpus.clone(),
            ..ActorSpec::new(name, stage as usize)
        };
        // What is on disk can wait, and what is in memory cannot.
        let patient =
            |name: &str, nth| ActorSpec { gives_way: true, ..spec(name, Stage::Pipeline, nth) };
        supervisor.spawn(spec("rotator", Stage::Cutting, 0), Rotator(archive.clone()))?;
        supervisor.spawn(patient("hasher", 0), Hasher(archive.clone()))?;
        supervisor.spawn(spec("manifest", Stage::Pipeline, 0), Publisher(archive.clone()))?;
        for nth in 0..cpus.len() {
            let assembler = Assembler { archive: archive.clone(), assemblers: cpus.len() };
            supervisor.spawn(patient(&format!("assembler-{nth}"), nth), assembler)?;
        }
        for (nth, queue) in archive.compressors.iter().enumerate() {
            let compressor = Compressor::new(archive.clone(), queue.clone());
            supervisor
                .spawn(spec(&format!("compressor-{nth}"), Stage::Pipeline, nth), compressor)?;
        }
        Ok(archive)
    }

    pub fn feeds(&self) -> Vec<Arc<FeedStore>> {
        lock(&self.feeds).clone()
    }

    pub fn feed_dirs(&self) -> Vec<(String, FeedDirs)> {
        self.feeds().iter().map(|feed| (feed.spec.clone(), feed.dirs.clone())).collect()
    }

    /// Of each kind of mailbox, how many messages it has refused.
    pub fn mailbox_drops(&self) -> [(&'static str, u64); 5] {
        [
            ("rotator", self.to_rotator.mailbox.drops()),
            ("compressor", self.compressors.iter().map(|it| it.drops()).sum()),
            ("assembler", self.to_assemblers.mailbox.drops()),
            ("hasher", self.to_hasher.mailbox.drops()),
            ("manifest", self.to_publisher.mailbox.drops()),
        ]
    }

    pub fn wake_rotator(&self) {
        if self.to_rotator.mailbox.is_empty() {
            self.to_rotator.mailbox.hint(Notice::Changed);
        }
    }

    /// Has the rotator report it, since an actor on a core takes no lock that others hold.
    fn file_lost(&self, feed: &Arc<FeedStore>, segment: Segment, why: Lost) {
        self.to_rotator.mailbox.hint(Notice::FileLost(Job { feed: feed.clone(), segment }, why));
    }

    fn is_behind(&self, compressor: &CompressorQueue) -> bool {
        !compressor.has_room()
            && self.compressors.iter().map(|it| it.bytes()).sum::<usize>() > OVERFLOW_ABOVE
    }

    /// One that can take a new segment, if any can.
    fn compressor_with_room(&self) -> Option<&Arc<CompressorQueue>> {
        let count = self.compressors.len();
        let first = self.next_compressor.fetch_add(1, Relaxed);
        let mut in_turn = (0..count).map(|nth| &self.compressors[(first % count + nth) % count]);
        in_turn.find(|it| it.has_room())
    }
}
