//! The record graph: starts every actor, changes the feeds while they run, and stops them upstream
//! first.

mod feeds;
mod mode;
mod reload;
mod summary;

use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dz_runtime::{ActorSpec, Mailbox, Supervisor, wall_ns};
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};

use crate::board::Board;
use crate::capture::{Hooks, HostWatch, Now, Watched};
use crate::{Placement, Settings, http};
use feeds::RunningFeed;
use mode::Mode;
pub use reload::Reloaded;
pub use summary::FeedSummary;

/// What is still unpublished after this is left to the next run.
pub(crate) const SHUTDOWN_LIMIT: Duration = Duration::from_secs(29);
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
    /// As last loaded.
    settings: Settings,
    mode: Mode,
    feeds: Vec<RunningFeed>,
    hooks: Arc<Hooks>,
    to_host_watch: Mailbox<Vec<Watched>>,
    metrics_addr: SocketAddr,
}

impl Recorder {
    /// Archive mode. Returns once every feed whose device is up is being captured.
    pub fn start(settings: &Settings) -> anyhow::Result<Self> {
        let (placement, mut supervisor) = (Placement::of(settings)?, Supervisor::default());
        let mode = Mode::archive(settings, &placement, &mut supervisor);
        Self::start_in(mode, supervisor, settings, &placement)
    }

    /// Inline mode. Of `settings.archive`, only the CPUs are used.
    #[cfg(feature = "rows")]
    pub fn start_inline(
        settings: &Settings,
        inline: &crate::inline::InlineSettings,
        sink: Arc<dyn dz_sinks::RowSink>,
    ) -> anyhow::Result<Self> {
        inline.check_spools(&settings.feeds)?;
        let (placement, mut supervisor) =
            (Placement::with_whole_feeds(settings)?, Supervisor::default());
        let mode = Mode::inline(settings, inline, sink, &placement, &mut supervisor);
        Self::start_in(mode, supervisor, settings, &placement)
    }

    fn start_in(
        mode: anyhow::Result<Mode>,
        mut supervisor: Supervisor,
        settings: &Settings,
        placement: &Placement,
    ) -> anyhow::Result<Self> {
        // Each feed takes about ten descriptors, and a shell allows a thousand until asked for more.
        let _ = getrlimit(RLIMIT_NOFILE).and_then(|(_, most)| setrlimit(RLIMIT_NOFILE, most, most));
        let open = || {
            let (mode, metrics) =
                (mode?, http::listen("metrics.listen_addr", settings.metrics_addr)?);
            let admin = settings.admin.listen_addr.map(|it| http::listen("admin.listen_addr", it));
            let admin = admin.transpose()?;
            anyhow::Ok((
                mode,
                metrics.local_addr()?,
                metrics,
                admin,
                HostWatch::new(settings.capture.mode)?,
            ))
        };
        let (mode, metrics_addr, metrics, admin, (host_watch, to_host_watch)) = open()
            .inspect_err(|_| {
                drop(supervisor.stop(|_| true, |_| Instant::now() + SHUTDOWN_LIMIT))
            })?;
        let board = Arc::new(Board {
            identity: Mutex::new(settings.identity.clone()),
            token: Mutex::new(settings.admin.token.clone()),
            mode: settings.capture.mode,
            started_ns: wall_ns(),
            feeds: Mutex::default(),
            archive: mode.shared_archive(),
            actors: supervisor.roster().clone(),
            is_stopping: false.into(),
            reload: Default::default(),
            reload_failed: false.into(),
        });
        let (settings, feeds, hooks) = (settings.clone(), Vec::new(), Arc::default());
        let mut recorder =
            Self { supervisor, board, settings, mode, feeds, hooks, to_host_watch, metrics_addr };
        let started = recorder.start_feeds(placement, host_watch);
        match started.and_then(|()| recorder.spawn_http(placement, metrics, admin)) {
            Ok(()) => Ok(recorder),
            Err(error) => {
                recorder.stop();
                Err(error)
            }
        }
    }

    fn start_feeds(
        &mut self,
        placement: &Placement,
        mut host_watch: HostWatch,
    ) -> anyhow::Result<()> {
        let new =
            self.prepare_missing(placement).into_iter().collect::<anyhow::Result<Vec<_>>>()?;
        // First, so that it accounts for the first packet's time.
        host_watch.watch(new.iter().map(|it| it.running.watched.clone()).collect());
        host_watch.check()?;
        self.supervisor.spawn(placement.beside_capture("host-watch", Stage::Link), host_watch)?;
        self.launch(new, placement)
    }

    fn spawn_http(
        &mut self,
        placement: &Placement,
        metrics: TcpListener,
        admin: Option<TcpListener>,
    ) -> anyhow::Result<()> {
        let spec =
            |name| ActorSpec { gives_way: true, ..placement.beside_capture(name, Stage::Http) };
        let board = self.board.clone();
        let server =
            http::Server::new(metrics, move |request| http::answer_metrics(&board, request))?;
        self.supervisor.spawn(spec("metrics"), server)?;
        let addr = self.settings.admin.addr();
        let Some(admin) = admin.or_else(|| http::listen("admin.listen_addr", addr).ok()) else {
            tracing::warn!("no admin endpoint: {addr} is taken; set admin.listen_addr to have one");
            return Ok(());
        };
        tracing::info!("admin on http://{}/status", admin.local_addr()?);
        let board = self.board.clone();
        let server = http::Server::new(admin, move |request| http::answer_admin(&board, request))?;
        self.supervisor.spawn(spec("admin"), server).map(drop)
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
        self.supervisor.have_turned()
    }

    /// Ends every open segment or window now.
    pub fn rotate(&self) {
        self.board.rotate();
    }

    /// Drains capture, and publishes or posts what it can within 30 seconds.
    pub fn stop(mut self) -> Vec<FeedSummary> {
        let asked = Now::read();
        self.board.is_stopping.store(true, Relaxed);
        let captures = |spec: &ActorSpec| spec.stage <= Stage::Capture as usize;
        let mut unfinished =
            self.supervisor.stop(captures, |_| asked.instant + CAPTURE_SHUTDOWN_LIMIT);
        let ended = self.feeds.iter().filter(|it| unfinished.is_empty() || it.has_drained());
        ended.for_each(|it| it.board.store.capture_ended());
        unfinished.extend(self.supervisor.stop(
            |_| true,
            |stage| {
                let limits = self.feeds.iter().map(|it| it.board.store.winding_down(stage));
                // Those that have nothing to finish still get a moment to end.
                let soonest = Instant::now() + Duration::from_millis(100);
                soonest.max(asked.instant + limits.max().unwrap_or(SHUTDOWN_LIMIT))
            },
        ));
        if !unfinished.is_empty() {
            let names = unfinished.join(", ");
            tracing::warn!("out of time for {names}; the next run finishes their work");
        }
        let finish = |feed: &RunningFeed| {
            feed.board.store.stopped(unfinished.is_empty().then_some(asked.wall_ns));
            FeedSummary::of(&feed.board)
        };
        self.feeds.iter().map(finish).collect()
    }
}
