//! The record graph: starts every actor, and stops them upstream first.

pub(crate) mod archive_mode;
#[cfg(feature = "rows")]
mod inline_mode;

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use dz_runtime::{ActorSpec, Context, Supervisor, SystemClock};
use dz_storage::staging::RunId;
use fs_err as fs;

use crate::board::{Board, FeedBoard, Store};
use crate::capture::{HostWatch, Link, Now, Tap};
use crate::{Placement, Settings, http};

/// Capture that cannot write by now leaves the rest of the time to what it did write.
const CAPTURE_SHUTDOWN_LIMIT: Duration = Duration::from_secs(10);

/// The order in which actors are stopped.
#[derive(Clone, Copy)]
pub(crate) enum Stage {
    Link,
    Capture,
    /// The rotator, or the derivers.
    Cutting,
    /// The steps to publication, or the replayers.
    Pipeline,
    #[cfg(feature = "rows")]
    Poster,
    Http,
}

/// A running recorder.
pub struct Recorder {
    supervisor: Supervisor,
    board: Arc<Board>,
    metrics_addr: SocketAddr,
    /// Of each capture actor, when they were last looked at.
    beats: Vec<u64>,
    _locks: Vec<std::fs::File>,
}

/// One feed's totals for a run.
#[derive(Clone, Debug)]
pub struct FeedSummary {
    pub spec: String,
    pub capture_drops: u64,
    pub write_drops: u64,
    pub drained: u64,
    /// What became of the datagrams that were kept.
    pub outcome: String,
    pub last_fault: Option<String>,
}

/// One capture actor's rings.
#[derive(Default)]
struct Assignment {
    taps: Vec<Tap>,
    /// Each tap's feed and ring number.
    places: Vec<(usize, usize)>,
}

/// What both modes hold before anything is joined.
struct Claimed {
    locks: Vec<std::fs::File>,
    metrics: TcpListener,
    admin: Option<TcpListener>,
}

/// Capture that has joined, and is not being read yet.
struct Joined {
    links: Vec<Link>,
    host: HostWatch,
    assignments: Vec<Assignment>,
    feeds: Vec<FeedBoard>,
}

impl Claimed {
    fn take(settings: &Settings, dirs: &[(&str, &Path)]) -> anyhow::Result<Self> {
        let locks =
            dirs.iter().map(|(key, dir)| lock_dir(key, dir)).collect::<anyhow::Result<_>>()?;
        let metrics = http::listen("metrics.listen_addr", settings.metrics_addr)?;
        let admin = settings.admin.listen_addr.map(|addr| http::listen("admin.listen_addr", addr));
        Ok(Self { locks, metrics, admin: admin.transpose()? })
    }
}

impl Recorder {
    /// `spawn_mode` starts capture on each assignment, and the actors behind it.
    fn assemble(
        (settings, placement): (&Settings, &Placement),
        (claimed, joined): (Claimed, Joined),
        (run, store): (RunId, Store),
        spawn_mode: impl FnOnce(&mut Self, Vec<(ActorSpec, Assignment)>) -> anyhow::Result<()>,
    ) -> anyhow::Result<Self> {
        let (Claimed { locks, metrics, admin }, Joined { links, mut host, assignments, feeds }) =
            (claimed, joined);
        let (identity, mode) = (settings.identity.clone(), settings.capture.mode);
        let board =
            Arc::new(Board { identity, mode, run, feeds, store, actors: Default::default() });
        let (supervisor, metrics_addr) = (Supervisor::new(SystemClock), metrics.local_addr()?);
        let mut recorder =
            Self { supervisor, board, metrics_addr, beats: Vec::new(), _locks: locks };

        let specs = placement
            .capture_cpus
            .iter()
            .enumerate()
            .map(|(index, cpu)| ActorSpec::new(format!("capture-{index}"), &[*cpu]));
        spawn_mode(
            &mut recorder,
            specs.zip(assignments).filter(|(_, it)| !it.taps.is_empty()).collect(),
        )?;
        for (feed, mut link) in settings.feeds.iter().zip(links) {
            let spec = ActorSpec::new(format!("link-{}", feed.spec), &placement.archive_cpus);
            recorder.spawn(Stage::Link, spec, move |_, context| link.run(context))?;
        }
        let spec = ActorSpec::new("host-watch", &placement.archive_cpus);
        recorder.spawn(Stage::Link, spec, move |_, context| host.run(context))?;
        recorder.spawn_http(settings, placement, metrics, admin)?;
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
        let addr = settings.admin.addr();
        let Some(admin) = admin.or_else(|| http::listen("admin.listen_addr", addr).ok()) else {
            tracing::warn!("no admin endpoint: {addr} is taken; set admin.listen_addr to have one");
            return Ok(());
        };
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

    /// What keeps it from recording every feed.
    pub fn problems(&self) -> Vec<String> {
        self.board.problems()
    }

    /// Whether every capture actor has turned since the last call. They do so ten times a second
    /// at least, and wait for no device, disk or server, so one that has not is stuck.
    pub fn has_turned(&mut self) -> bool {
        let beats: Vec<_> = self.board.capture_actors().map(|it| it.beats()).collect();
        let before = std::mem::replace(&mut self.beats, beats);
        before.iter().zip(&self.beats).all(|(before, now)| before != now)
    }

    /// Ends every open segment or window now.
    pub fn rotate(&self) {
        self.board.store.rotate();
    }

    /// Drains capture, and publishes or posts what it can within 30 seconds.
    pub fn stop(self) -> Vec<FeedSummary> {
        let (asked, board) = (Now::read(), &self.board);
        let unfinished = self.supervisor.shut_down(|stage| {
            if stage <= Stage::Capture as usize {
                return asked.instant + CAPTURE_SHUTDOWN_LIMIT;
            }
            let limit = match &board.store {
                Store::Archive(archive) => archive_mode::winding_down(board, archive),
                #[cfg(feature = "rows")]
                Store::Inline(feeds) => inline_mode::winding_down(feeds, stage),
            };
            // Those that have nothing to finish still get a moment to end.
            (asked.instant + limit).max(Instant::now() + Duration::from_millis(100))
        });
        if !unfinished.is_empty() {
            tracing::warn!(
                "out of time for {}; the next run finishes their work",
                unfinished.join(", ")
            );
        }
        match &board.store {
            Store::Archive(archive) if unfinished.is_empty() => {
                archive_mode::watched_until(archive, asked.wall_ns)
            }
            Store::Archive(_) => {}
            #[cfg(feature = "rows")]
            Store::Inline(feeds) => feeds.iter().for_each(|feed| feed.recount()),
        }
        (0..board.feeds.len()).map(|index| FeedSummary::of(board, index)).collect()
    }
}

impl Joined {
    /// Joins every feed, and deals the taps out to the capture actors. `resumed` says of each feed
    /// whether it was recorded before, so that the time since is blind.
    fn open(
        settings: &Settings,
        placement: &Placement,
        run: RunId,
        resumed: &[bool],
    ) -> anyhow::Result<Self> {
        let new = |(index, feed)| Link::new(feed, &settings.capture, placement.ring_cpus(index));
        let mut opened: Vec<_> =
            settings.feeds.iter().enumerate().map(new).collect::<std::io::Result<_>>()?;
        // First, so that it accounts for the first packet's time.
        let links: Vec<_> = opened.iter().map(|(link, _)| link).collect();
        let mut host = HostWatch::new(&links, settings.capture.mode)?;
        host.check()?;
        // Together, since a ring takes tens of milliseconds and the first must not overflow meanwhile.
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                opened.iter_mut().map(|(link, _)| scope.spawn(|| link.check())).collect();
            threads.into_iter().try_for_each(|it| it.join().expect("opening does not panic"))
        })?;
        let assignments = placement.capture_cpus.iter().map(|_| Assignment::default()).collect();
        let mut joined = Self { links: Vec::new(), host, assignments, feeds: Vec::new() };
        for (index, (feed, (link, taps))) in settings.feeds.iter().zip(opened).enumerate() {
            let reports = taps.iter().map(Tap::shared_report).collect();
            joined.feeds.push(FeedBoard {
                settings: feed.clone(),
                link: link.report.clone(),
                taps: reports,
            });
            for (ring, (mut tap, &actor)) in
                taps.into_iter().zip(&placement.feeds[index]).enumerate()
            {
                if resumed[index] || !link.is_attached() {
                    tap.blind_from(run.0);
                }
                joined.assignments[actor].taps.push(tap);
                joined.assignments[actor].places.push((index, ring));
            }
            joined.links.push(link);
        }
        Ok(joined)
    }
}

/// The lock is on the directory itself, so it leaves no file and dies with the process.
pub(crate) fn lock_dir(key: &str, dir: &Path) -> anyhow::Result<std::fs::File> {
    fs::create_dir_all(dir)?;
    let handle: std::fs::File = fs::File::open(dir)?.into();
    match crate::patiently(|| handle.try_lock()) {
        Ok(()) => Ok(handle),
        Err(std::fs::TryLockError::Error(error)) => bail!("cannot lock {}: {error}", dir.display()),
        Err(_) => bail!(
            "another recorder is using {}\n  fix: stop it, or give this one its own {key}",
            dir.display()
        ),
    }
}

impl FeedSummary {
    fn of(board: &Board, index: usize) -> Self {
        let taps = board.feeds[index].taps();
        let counters = || taps.iter().map(|tap| &tap.health.counters);
        let kept: u64 = counters().map(|it| it.datagrams().saturating_sub(it.writer_drops)).sum();
        let outcome = match &board.store {
            Store::Archive(archive) => {
                let report = crate::lock(&archive.feeds[index].report);
                format!(
                    "{kept} datagrams archived, {} published segments, {} evicted",
                    report.published, report.evicted
                )
            }
            #[cfg(feature = "rows")]
            Store::Inline(feeds) => format!("{kept} datagrams derived, {}", feeds[index].summary()),
        };
        Self {
            spec: board.feeds[index].settings.spec.clone(),
            capture_drops: counters().map(|it| it.ring_drops + it.socket_drops()).sum(),
            write_drops: counters().map(|it| it.writer_drops).sum(),
            drained: taps.iter().map(|tap| tap.drained).sum(),
            outcome,
            last_fault: board.store.last_fault(index).map(|(_, what)| what),
        }
    }
}

impl fmt::Display for FeedSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { spec, outcome, capture_drops, write_drops, drained, .. } = self;
        // No queue stands between capture and the writer; the field is kept for log parsers.
        write!(
            f,
            "feed {spec}: {outcome}, {capture_drops} capture drops, 0 queue drops, {write_drops} write drops, {drained} drained at shutdown"
        )?;
        self.last_fault.iter().try_for_each(|fault| write!(f, "; last archive fault: {fault}"))
    }
}
