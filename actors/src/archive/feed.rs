//! One feed in the archive: its directories, and the run that is being recorded into them.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::sync::{Arc, Mutex, TryLockError};

use dz_runtime::wall_ns;
use dz_storage::staging::{ChainEnd, FeedDirs, Listing, Opening, Pending, RunId, Segment};
use dz_storage::{Kind, ObjectHeader, durable};

use super::stream::{CompressorQueue, Stream};
use super::{Archive, Cuts};
use crate::capture::Full;
use crate::lock;

/// Outlives the feed's runs, as its files do.
pub(crate) struct FeedStore {
    pub spec: String,
    pub dirs: FeedDirs,
    pub report: Mutex<ArchiveReport>,
    /// Failed attempts to create, write or sync a segment's files.
    pub write_failures: AtomicU64,
    latest_run: Mutex<Option<Arc<FeedRun>>>,
    claims: Mutex<HashSet<Segment>>,
    /// Segments that can be neither read nor set aside.
    passed_over: Mutex<HashSet<Segment>>,
    /// As last written, to write again if staging is deleted.
    pub(super) chain_end: Mutex<Option<ChainEnd>>,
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

/// Keeps other actors off a segment. Released on a panic too.
pub(super) struct Claim<'a>(&'a FeedStore, Segment);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        lock(&self.0.claims).remove(&self.1);
    }
}

impl FeedStore {
    pub(super) fn claim(&self, segment: Segment) -> Option<Claim<'_>> {
        let is_free = lock(&self.claims).insert(segment);
        is_free.then(|| Claim(self, segment))
    }

    pub(super) fn is_claimed(&self, segment: Segment) -> bool {
        lock(&self.claims).contains(&segment)
    }

    pub fn latest_run(&self) -> Option<Arc<FeedRun>> {
        lock(&self.latest_run).clone()
    }

    /// Segments before this one will not be written to again. Ask before listing them, or one that
    /// is sealed meanwhile is listed with parts missing.
    pub(super) fn first_open(&self) -> Segment {
        let Some(run) = self.latest_run() else { return Segment { run: RunId(0), seq: 0 } };
        let seq = if run.has_ended.load(Acquire) { u64::MAX } else { run.cuts.sealed_below() };
        Segment { run: run.id, seq }
    }

    pub fn is_all_published(&self) -> bool {
        self.list().is_ok_and(|it| it.pending.is_empty())
    }

    pub(super) fn list(&self) -> io::Result<Listing> {
        let (mut listing, passed_over) =
            (Listing::of(&self.dirs.staging)?, lock(&self.passed_over));
        listing.pending.retain(|it| !passed_over.contains(&it.segment));
        Ok(listing)
    }

    /// Keeps a segment that can never be published from holding up those after it. The next one
    /// declares its time.
    pub(super) fn set_aside(&self, pending: &Pending) {
        if self.dirs.set_aside(pending).is_err() {
            lock(&self.passed_over).insert(pending.segment);
        }
        tracing::error!("feed {}: {} cannot be read, and is set aside", self.spec, pending.segment);
    }

    /// Remembers a fault, and logs it unless it repeats the last.
    pub(super) fn fault(&self, what: String) {
        let previous = lock(&self.report).last_fault.replace((wall_ns(), what.clone()));
        if previous.is_none_or(|(_, previous)| previous != what) {
            tracing::error!("feed {}: {what}", self.spec);
        }
    }

    /// On a full disk this fails. The next predecessor then goes unnamed, which readers take as a break.
    fn try_to_set_chain_end(&self, end: ChainEnd) {
        drop(self.dirs.set_chain_end(&end));
        *lock(&self.chain_end) = Some(end);
    }

    /// Prepares the directories for a new run.
    fn take_over(&self) -> io::Result<Earlier> {
        // The rotator makes them once there is room. Without them, no earlier run can be carried on.
        if durable::if_room(self.dirs.create())?.is_none() {
            return Ok(Earlier::default());
        }
        let listing = Listing::of(&self.dirs.staging)?;
        listing.litter.iter().try_for_each(|path| durable::remove(path).map(drop))?;
        let mut end = self.dirs.chain_end();
        if end.is_none() {
            end = self.dirs.chain_end_of_objects()?;
            end.clone().into_iter().for_each(|end| self.try_to_set_chain_end(end));
        }
        lock(&self.chain_end).clone_from(&end);
        Ok(Earlier { end, unpublished: listing.pending.last().map(|it| it.segment.run) })
    }
}

/// What earlier runs left.
#[derive(Default)]
struct Earlier {
    end: Option<ChainEnd>,
    /// The latest run that has a segment in staging.
    unpublished: Option<RunId>,
}

/// From when a feed is joined until the process stops, or a reload changes the feed.
pub(crate) struct FeedRun {
    pub id: RunId,
    /// The feed was recorded before, so the time since is blind.
    pub is_resumed: bool,
    pub cuts: Cuts,
    /// One for each ring.
    pub writers: Vec<WriterReport>,
    /// Datagrams or messages in its published objects.
    pub published: AtomicU64,
    /// Every segment is as closed as it will ever be.
    has_ended: AtomicBool,
    /// Capture only ever tries this lock.
    routes: Mutex<Routes>,
}

#[derive(Default)]
pub(crate) struct WriterReport {
    /// The error that writes are failing with, or 0.
    pub errno: AtomicI32,
    /// What those writes hold.
    pub blocked_bytes: AtomicU64,
    /// Queued work has made no durable progress for two seconds.
    pub stalled: AtomicBool,
    /// The filesystem or the device refused `O_DIRECT`.
    pub buffered: AtomicBool,
}

/// Which way each segment goes: the first ring to open it decides for all.
struct Routes {
    /// For the objects that are opened from here on.
    config_hash: String,
    /// For the first segment. `None` while the previous run's last object is not known.
    opening: Option<Opening>,
    /// Those that some ring has yet to ask for.
    decided: BTreeMap<u64, Route>,
}

struct Route {
    stream: Option<Arc<Stream>>,
    asked: usize,
}

impl Archive {
    /// Begins a run of the feed `spec`. Its previous one must have ended.
    pub fn begin_run(
        &self,
        spec: &str,
        kind: Kind,
        rings: usize,
        config_hash: &str,
    ) -> io::Result<(Arc<FeedStore>, Arc<FeedRun>)> {
        let known = self.feeds().into_iter().find(|it| it.spec == spec);
        let feed = known.clone().unwrap_or_else(|| {
            let dirs =
                FeedDirs { kind, ..FeedDirs::new(&self.staging_dir, &self.completed_dir, spec) };
            let (report, write_failures, latest_run, claims, passed_over, chain_end) =
                Default::default();
            let spec = spec.into();
            Arc::new(FeedStore {
                spec,
                dirs,
                report,
                write_failures,
                latest_run,
                claims,
                passed_over,
                chain_end,
            })
        });
        let Earlier { end, unpublished } = feed.take_over()?;
        // Readers order runs by their ids, so a clock that was set back must not lower one.
        let published = end.as_ref().and_then(|end| RunId::parse(&end.last.as_ref()?.run_id));
        let earlier = unpublished.max(published).max(feed.latest_run().map(|it| it.id));
        let id = RunId(wall_ns().max(earlier.map_or(0, |it| it.0.saturating_add(1))));
        let is_resumed = end.is_some() || unpublished.is_some();
        if !is_resumed && kind == Kind::Datagrams {
            // So that a kill before the first object still leaves a time to be blind from.
            feed.try_to_set_chain_end(ChainEnd { last: None, until_ns: id.0 });
        }
        let opening = unpublished.is_none().then(|| Opening::of(Segment { run: id, seq: 0 }, end));
        let routes = Routes { config_hash: config_hash.into(), opening, decided: BTreeMap::new() };
        let run = Arc::new(FeedRun {
            id,
            is_resumed,
            cuts: Cuts::new(rings, self.limits.rotate_bytes(), id.0),
            writers: (0..rings).map(|_| WriterReport::default()).collect(),
            published: 0.into(),
            has_ended: false.into(),
            routes: Mutex::new(routes),
        });
        *lock(&feed.latest_run) = Some(run.clone());
        lock(&self.feeds).extend(known.is_none().then(|| feed.clone()));
        self.wake_rotator();
        Ok((feed, run))
    }
}

impl FeedRun {
    /// Call once nothing writes to its segments.
    pub fn end(&self) {
        self.has_ended.store(true, Release);
        lock(&self.routes).decided.clear();
    }

    /// Ends the open segment now.
    pub fn rotate(&self) {
        self.cuts.cut_if_used(wall_ns());
    }

    pub fn set_config_hash(&self, config_hash: &str) {
        config_hash.clone_into(&mut lock(&self.routes).config_hash);
    }

    /// The error that any ring's writes are failing with.
    pub fn write_error(&self) -> Option<io::Error> {
        let errno = self.writers.iter().map(|it| it.errno.load(Relaxed)).find(|it| *it != 0);
        errno.map(io::Error::from_raw_os_error)
    }

    pub fn is_writable(&self) -> bool {
        self.write_error().is_none() && !self.writers.iter().any(|it| it.stalled.load(Relaxed))
    }

    /// The quiet time since the last object was watched too, so it is not blind.
    pub fn watched_until(&self, feed: &FeedStore, until_ns: u64) {
        // If its last segment was lost, the next run must declare that time.
        let last =
            self.cuts.sealed_below().checked_sub(1).map(|seq| Segment { run: self.id, seq }.id());
        let is_whole =
            |end: &ChainEnd| last.as_ref().is_none_or(|last| end.last.as_ref() == Some(last));
        let has_finished = feed.is_all_published() && self.cuts.is_complete();
        if let Some(end) = feed.dirs.chain_end().filter(|end| has_finished && is_whole(end)) {
            feed.try_to_set_chain_end(ChainEnd { until_ns: until_ns.max(end.until_ns), ..end });
        }
    }

    /// The segment's stream, or `None` if it is to be spilled whole. Each ring asks once, and has
    /// its `header` brought up to date.
    pub(super) fn route(
        &self,
        seq: u64,
        header: &mut ObjectHeader,
        feed: &Arc<FeedStore>,
        compressor: Option<Arc<CompressorQueue>>,
    ) -> Result<Option<Arc<Stream>>, Full> {
        let mut routes = match self.routes.try_lock() {
            Ok(routes) => routes,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return Err(Full),
        };
        let (Routes { config_hash, opening, decided }, rings) = (&mut *routes, self.writers.len());
        header.identity.config_hash.clone_from(config_hash);
        let route = decided.entry(seq).or_insert_with(|| {
            let segment = Segment { run: self.id, seq };
            let opening = if seq == 0 { opening.take() } else { Some(Opening::of(segment, None)) };
            let stream = opening.zip(compressor.as_ref()).map(|(opening, compressor)| {
                Stream::new(feed, segment, header, opening, rings, compressor)
            });
            Route { stream, asked: 0 }
        });
        route.asked += 1;
        let stream = route.stream.clone();
        if route.asked == rings {
            decided.remove(&seq);
        }
        Ok(stream)
    }
}
