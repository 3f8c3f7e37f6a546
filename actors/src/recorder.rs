//! The record graph: starts every actor, and stops them upstream first.

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use anyhow::bail;
use dz_runtime::{ActorSpec, Context, Supervisor, SystemClock, wall_ns};
use dz_storage::staging::{ChainEnd, FeedDirs, Listing, RunId};
use dz_storage::{ObjectHeader, durable};
use fs_err as fs;

use crate::archive::{self, Archive, PartWriter, Rotator};
use crate::board::{Board, FeedBoard};
use crate::capture::{self, Link, Now, Tap};
use crate::{Placement, Settings, http, lock};

/// What is still uncompressed after this is left to the next run.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(29);
/// Capture that cannot write by now leaves the rest of the time to what it did write.
const CAPTURE_SHUTDOWN_LIMIT: Duration = Duration::from_secs(10);

/// The order in which actors are stopped.
#[derive(Clone, Copy)]
enum Stage {
    Link,
    Capture,
    Rotator,
    Pipeline,
    Http,
}

/// A running recorder.
pub struct Recorder {
    supervisor: Supervisor,
    board: Arc<Board>,
    metrics_addr: SocketAddr,
    _locks: [std::fs::File; 2],
}

/// One feed's totals for a run.
#[derive(Clone, Debug)]
pub struct FeedSummary {
    pub spec: String,
    pub archived: u64,
    pub published: u64,
    pub evicted: u64,
    pub capture_drops: u64,
    pub write_drops: u64,
    pub drained: u64,
    pub last_fault: Option<String>,
}

/// One capture actor's rings: each tap, with its feed, its ring number and its next header.
#[derive(Default)]
struct Assignment {
    taps: Vec<Tap>,
    parts: Vec<(usize, usize, ObjectHeader)>,
    ran_before: bool,
}

impl Recorder {
    /// Returns once every feed whose device is up is being captured.
    pub fn start(settings: &Settings) -> anyhow::Result<Self> {
        let (placement, started_ns) = (Placement::of(settings)?, wall_ns());
        let locks =
            [lock_dir(&settings.archive.staging_dir)?, lock_dir(&settings.archive.completed_dir)?];
        let metrics = http::listen("metrics.listen_addr", settings.metrics_addr)?;
        let admin = settings
            .admin
            .listen_addr
            .map(|addr| http::listen("admin.listen_addr", addr))
            .transpose()?;

        let (mut run, mut feeds, mut resumed) = (RunId(started_ns), Vec::new(), Vec::new());
        for (feed, rings) in settings.feeds.iter().zip(&placement.feeds) {
            let dirs = settings.archive.dirs(feed);
            resumed.push(take_over(&dirs, &mut run)?);
            feeds.push((feed.spec.clone(), dirs, rings.len()));
        }
        let archive = Archive::new(&settings.archive, run, feeds);
        let (links, assignments, boards) = open_feeds(settings, &placement, run, &resumed)?;
        for (feed, _) in archive.feeds.iter().zip(resumed).filter(|(_, resumed)| !resumed) {
            // So that a kill before the first object still leaves a time to be blind from.
            drop(feed.dirs.set_chain_end(&ChainEnd { last: None, until_ns: run.0 }));
        }

        let (identity, mode) = (settings.identity.clone(), settings.capture.mode);
        let board = Board {
            identity,
            mode,
            started_ns,
            feeds: boards,
            archive,
            actors: Default::default(),
        };
        let (supervisor, board) = (Supervisor::new(SystemClock), Arc::new(board));
        let mut recorder =
            Self { supervisor, board, metrics_addr: metrics.local_addr()?, _locks: locks };
        recorder.spawn_capture(settings, &placement, links, assignments)?;
        recorder.spawn_archive(&placement)?;
        let admin = admin.or_else(|| {
            let addr = settings.admin.addr();
            let taken = |_| {
                tracing::warn!(
                    "no admin endpoint: {addr} is taken; set admin.listen_addr to have one"
                )
            };
            http::listen("admin.listen_addr", addr).map_err(taken).ok()
        });
        recorder.spawn_http(settings, &placement, metrics, admin)?;
        recorder.board.actors.get_or_init(|| recorder.supervisor.actors().to_vec());
        Ok(recorder)
    }

    fn spawn(
        &mut self,
        stage: Stage,
        spec: ActorSpec,
        mut body: impl FnMut(&Arc<Board>, &Context) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<()> {
        let board = self.board.clone();
        // With its causes, which a boxed error would not show.
        let body = move |context: &Context| {
            body(&board, context).map_err(|error| format!("{error:#}").into())
        };
        Ok(self.supervisor.spawn(stage as usize, spec, body)?)
    }

    fn spawn_capture(
        &mut self,
        settings: &Settings,
        placement: &Placement,
        links: Vec<Link>,
        assignments: Vec<Assignment>,
    ) -> anyhow::Result<()> {
        let buffer = settings.capture.buffer;
        for (index, mut assignment) in
            assignments.into_iter().enumerate().filter(|(_, it)| !it.taps.is_empty())
        {
            let spec = ActorSpec::new(format!("capture-{index}"), &[placement.capture_cpus[index]]);
            self.spawn(Stage::Capture, spec, move |board, context| {
                assignment.run(&board.archive, buffer, context)
            })?;
        }
        for (feed, mut link) in settings.feeds.iter().zip(links) {
            let spec = ActorSpec::new(format!("link-{}", feed.spec), &placement.archive_cpus);
            self.spawn(Stage::Link, spec, move |_, context| link.run(context))?;
        }
        Ok(())
    }

    fn spawn_archive(&mut self, placement: &Placement) -> anyhow::Result<()> {
        let placed = |name: &str| ActorSpec::new(name, &placement.archive_cpus);
        let heavy = |name: &str| ActorSpec { gives_way: placement.shares_a_cpu(), ..placed(name) };
        let mut rotator = Rotator::new(self.board.archive.clone());
        let compressors = placement.compressors();
        type Step = Box<dyn FnMut(&Archive, &Context) + Send>;
        let mut actors: Vec<(Stage, ActorSpec, Step)> = vec![
            (Stage::Rotator, placed("rotator"), Box::new(move |_, context| rotator.run(context))),
            (Stage::Pipeline, heavy("hasher"), Box::new(archive::hash)),
            (Stage::Pipeline, placed("manifest"), Box::new(archive::publish)),
        ];
        for index in 0..compressors {
            let step = move |archive: &Archive, context: &Context| {
                archive::compress(archive, compressors, context)
            };
            actors.push((Stage::Pipeline, heavy(&format!("compressor-{index}")), Box::new(step)));
        }
        actors.into_iter().try_for_each(|(stage, spec, mut step)| {
            self.spawn(stage, spec, move |board, context| {
                step(&board.archive, context);
                Ok(())
            })
        })
    }

    fn spawn_http(
        &mut self,
        settings: &Settings,
        placement: &Placement,
        metrics: TcpListener,
        admin: Option<TcpListener>,
    ) -> anyhow::Result<()> {
        let spec =
            |name| ActorSpec { gives_way: true, ..ActorSpec::new(name, &placement.archive_cpus) };
        self.spawn(Stage::Http, spec("metrics"), move |board, context| {
            let board = board.clone();
            http::serve(&metrics, context, move |request| http::answer_metrics(&board, request))
        })?;
        let Some(admin) = admin else { return Ok(()) };
        tracing::info!("admin on http://{}/status", admin.local_addr()?);
        let token = settings.admin.token.clone();
        self.spawn(Stage::Http, spec("admin"), move |board, context| {
            let (board, token) = (board.clone(), token.clone());
            http::serve(&admin, context, move |request| {
                http::answer_admin(&board, token.as_deref(), request)
            })
        })
    }

    pub fn metrics_addr(&self) -> SocketAddr {
        self.metrics_addr
    }

    /// Ends every open segment now.
    pub fn rotate(&self) {
        self.board.archive.rotate();
    }

    /// Drains capture and publishes everything, within 30 seconds.
    pub fn stop(self) -> Vec<FeedSummary> {
        let (asked, archive) = (Now::read(), &self.board.archive);
        let is_capturing = || {
            self.board
                .actors()
                .iter()
                .any(|it| it.spec.name.starts_with("capture-") && it.is_running())
        };
        let unfinished = self.supervisor.shut_down(|stage| {
            if stage <= Stage::Capture as usize {
                return asked.instant + CAPTURE_SHUTDOWN_LIMIT;
            }
            archive.capture_ended.store(!is_capturing(), Release);
            // Those that have nothing to finish still get a moment to end.
            (asked.instant + SHUTDOWN_LIMIT).max(Instant::now() + Duration::from_millis(100))
        });
        if !unfinished.is_empty() {
            tracing::warn!(
                "out of time for {}; the next run finishes their work",
                unfinished.join(", ")
            );
        }
        for feed in &archive.feeds {
            let all_published =
                Listing::of(&feed.dirs.staging).is_ok_and(|it| it.pending.is_empty());
            let complete = unfinished.is_empty() && all_published && feed.cuts.is_complete();
            // The quiet time since the last object was watched too, so it is not blind.
            if let Some(end) = feed.dirs.chain_end().filter(|_| complete) {
                drop(
                    feed.dirs.set_chain_end(&ChainEnd {
                        until_ns: asked.wall_ns.max(end.until_ns),
                        ..end
                    }),
                );
            }
        }
        (0..archive.feeds.len()).map(|index| FeedSummary::of(&self.board, index)).collect()
    }
}

impl Assignment {
    fn run(&mut self, archive: &Archive, buffer: u64, context: &Context) -> anyhow::Result<()> {
        let restarted = std::mem::replace(&mut self.ran_before, true);
        let mut writers = Vec::new();
        // The rings outlive a failure, but what was on its way to the disk does not.
        for (tap, (feed, ring, header)) in self.taps.iter_mut().zip(&mut self.parts) {
            let mut writer = PartWriter::new(archive, *feed, *ring, header)?;
            if restarted {
                tap.lost_since(writer.start_afresh(), Now::read());
            }
            writers.push(writer);
        }
        capture::run(&mut self.taps, writers, buffer, context)
    }
}

/// Joins every feed, and deals the taps out to the capture actors.
fn open_feeds(
    settings: &Settings,
    placement: &Placement,
    run: RunId,
    resumed: &[bool],
) -> anyhow::Result<(Vec<Link>, Vec<Assignment>, Vec<FeedBoard>)> {
    let open = |(index, feed)| {
        let (mut link, taps) = Link::new(feed, &settings.capture, placement.ring_cpus(index))?;
        link.check().map(|()| (link, taps))
    };
    // Together, since a ring takes tens of milliseconds and the first must not overflow meanwhile.
    let opened: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            settings.feeds.iter().enumerate().map(|it| scope.spawn(move || open(it))).collect();
        threads.into_iter().map(|thread| thread.join().expect("opening does not panic")).collect()
    });
    let mut assignments: Vec<_> =
        placement.capture_cpus.iter().map(|_| Assignment::default()).collect();
    let (mut links, mut boards) = (Vec::new(), Vec::new());
    for (index, (feed, opened)) in settings.feeds.iter().zip(opened).enumerate() {
        let (link, taps) = opened?;
        let reports = taps.iter().map(Tap::shared_report).collect();
        boards.push(FeedBoard { settings: feed.clone(), link: link.report.clone(), taps: reports });
        for (ring, (mut tap, &actor)) in taps.into_iter().zip(&placement.feeds[index]).enumerate() {
            if resumed[index] || !link.is_attached() {
                tap.blind_from(run.0);
            }
            let header = feed.object_header(&settings.identity, settings.capture.mode.framing());
            assignments[actor].taps.push(tap);
            assignments[actor].parts.push((index, ring, header));
        }
        links.push(link);
    }
    Ok((links, assignments, boards))
}

/// The lock is on the directory itself, so it leaves no file and dies with the process.
fn lock_dir(dir: &Path) -> anyhow::Result<std::fs::File> {
    fs::create_dir_all(dir)?;
    let handle: std::fs::File = fs::File::open(dir)?.into();
    match crate::patiently(|| handle.try_lock()) {
        Ok(()) => Ok(handle),
        Err(std::fs::TryLockError::Error(error)) => bail!("cannot lock {}: {error}", dir.display()),
        Err(_) => bail!(
            "another recorder is using {}\n  fix: stop it, or give this one its own \
             archive.staging_dir and archive.completed_dir",
            dir.display()
        ),
    }
}

/// Prepares a feed's directories, and raises `run` above the runs found there. True if the feed
/// was recorded before, so that the time since is blind.
fn take_over(dirs: &FeedDirs, run: &mut RunId) -> anyhow::Result<bool> {
    dirs.create()?;
    let listing = Listing::of(&dirs.staging)?;
    listing.litter.iter().try_for_each(|path| durable::remove(path).map(drop))?;
    if let Some(newest) = listing.pending.last() {
        *run = RunId(run.0.max(newest.segment.run.0 + 1));
    }
    if dirs.chain_end().is_some() {
        return Ok(true);
    }
    let found = dirs.chain_end_of_objects()?;
    // On a full disk the predecessor goes unnamed, which readers take as a break.
    found.as_ref().inspect(|end| drop(dirs.set_chain_end(end)));
    Ok(found.is_some() || !listing.pending.is_empty())
}

impl FeedSummary {
    fn of(board: &Board, index: usize) -> Self {
        let (taps, report) =
            (board.feeds[index].taps(), lock(&board.archive.feeds[index].report).clone());
        let counters = || taps.iter().map(|tap| &tap.health.counters);
        Self {
            spec: board.feeds[index].settings.spec.clone(),
            archived: counters().map(|it| it.datagrams().saturating_sub(it.writer_drops)).sum(),
            published: report.published,
            evicted: report.evicted,
            capture_drops: counters().map(|it| it.ring_drops + it.socket_drops()).sum(),
            write_drops: counters().map(|it| it.writer_drops).sum(),
            drained: taps.iter().map(|tap| tap.drained).sum(),
            last_fault: report.last_fault.map(|(_, what)| what),
        }
    }
}

impl fmt::Display for FeedSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            spec, archived, published, evicted, capture_drops, write_drops, drained, ..
        } = self;
        // No queue stands between capture and the writer; the field is kept for log parsers.
        write!(
            f,
            "feed {spec}: {archived} datagrams archived, {published} published segments, {evicted} evicted, \
             {capture_drops} capture drops, 0 queue drops, {write_drops} write drops, {drained} drained at shutdown"
        )?;
        self.last_fault.iter().try_for_each(|fault| write!(f, "; last archive fault: {fault}"))
    }
}
