//! The load graph: loader, derivers and poster.
//!
//! The loader finds objects, a deriver turns one feed's next object into rows, and the poster
//! writes the ledger once the sink has them. Nothing here captures, so a slow sink simply makes the
//! derivers wait.

mod feed;
mod judge;
mod metrics;
pub(crate) mod poster;
mod scan;
mod work;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dz_runtime::{ActorSpec, Context, Supervisor, SystemClock};
use dz_sinks::RowSink;
use dz_storage::ledger::Ledger;
use dz_storage::staging::Hold;

use crate::{http, lock};
pub use judge::{ConformanceSettings, JudgedFeed};
use metrics::{Fault, Report};
use poster::{Outbox, Pace, Poster};
use scan::Scanner;
use work::Work;

/// Each holds an object's rows, so memory grows with their number.
const DERIVERS_MAX: usize = 4;

#[derive(Clone, Debug)]
pub struct LoadSettings {
    pub site: String,
    pub recorder: String,
    pub objects_dir: PathBuf,
    /// Unset scans every directory.
    pub feeds: Option<Vec<String>>,
    /// Unset remembers nothing beyond this run.
    pub ledger: Option<PathBuf>,
    /// Unset makes one pass.
    pub poll_interval: Option<Duration>,
    pub max_objects_per_pass: usize,
    /// Objects to derive again although they are loaded.
    pub reload: Option<Hold>,
    /// By feed.
    pub market_data: std::collections::BTreeMap<String, dz_analysis::MarketData>,
    pub conformance: ConformanceSettings,
    pub metrics_addr: SocketAddr,
}

/// What the actors share.
struct Load {
    /// It judges the `conformance` feeds, and derives nothing else.
    is_judging: bool,
    settings: LoadSettings,
    outbox: Arc<Outbox>,
    work: Work,
    report: Mutex<Report>,
}

pub struct Loader {
    supervisor: Supervisor,
    /// The one that derives rows, and then any that judges.
    loads: Vec<Arc<Load>>,
    metrics_addr: SocketAddr,
}

/// A run's totals.
#[derive(Clone, Debug, Default)]
pub struct LoadSummary {
    pub objects: u64,
    pub judged: u64,
    pub rows: u64,
    pub unloaded: u64,
    pub damaged: u64,
    pub failures: u64,
}

impl Loader {
    /// `sink` is called once for each load.
    pub fn start(
        settings: &LoadSettings,
        sink: impl Fn() -> anyhow::Result<Arc<dyn RowSink>>,
    ) -> anyhow::Result<Self> {
        let listener = http::listen("metrics.listen_addr", settings.metrics_addr)?;
        let (metrics_addr, mut loads) = (listener.local_addr()?, Vec::new());
        for settings in [settings.clone()].into_iter().chain(settings.for_judging()) {
            let ledger = settings.ledger.as_deref().map(Ledger::open).transpose()?;
            let outbox = Outbox::new(sink()?, ledger, settings.poll_interval);
            let (is_judging, (work, report)) = (!loads.is_empty(), Default::default());
            loads.push(Arc::new(Load { is_judging, settings, outbox, work, report }));
        }
        let mut supervisor = Supervisor::new(SystemClock);
        loads.iter().try_for_each(|load| load.spawn(&mut supervisor))?;
        let shown = loads.clone();
        supervisor.spawn(4, ActorSpec::new("metrics", &[]), move |context| {
            let loads = shown.clone();
            let answer =
                move |request: &_| http::answer_scrape(request, || metrics::render(&loads));
            Ok(http::serve(&listener, context, answer)?)
        })?;
        Ok(Self { supervisor, loads, metrics_addr })
    }

    pub fn metrics_addr(&self) -> SocketAddr {
        self.metrics_addr
    }

    /// Whether a single pass has nothing more to do. A load that is done posts what it holds.
    pub fn poll_done(&self) -> bool {
        let done = self.loads.iter().filter(|load| load.is_done());
        done.inspect(|load| load.outbox.set_pace(Pace::Flushing)).count() == self.loads.len()
    }

    /// Finishes the objects that are being derived, and posts what is held.
    pub fn stop(self) -> LoadSummary {
        let actors = self.supervisor.actors().to_vec();
        for load in &self.loads {
            load.outbox.set_pace(if load.is_done() { Pace::Flushing } else { Pace::Stopping });
            load.work.close();
        }
        self.supervisor.shut_down(|_| Instant::now() + Duration::from_secs(86_400));
        let failures = actors.iter().map(|actor| actor.restarts()).sum();
        let mut summary = LoadSummary { failures, ..Default::default() };
        for load in &self.loads {
            scan::compact(load);
            let (unloaded, _) = load.lag(false);
            let (posted, report) = (load.outbox.progress(), lock(&load.report));
            summary.rows += posted.totals.rows.values().sum::<u64>();
            summary.failures +=
                report.faults.values().sum::<u64>() + posted.failed_posts + posted.failed_appends;
            match load.is_judging {
                true => summary.judged = posted.entries,
                false => {
                    (summary.objects, summary.unloaded, summary.damaged) =
                        (posted.entries, unloaded, report.damaged)
                }
            }
        }
        summary
    }
}

impl Load {
    fn spawn(self: &Arc<Self>, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        type Body = Box<dyn FnMut(&Load, &Context) -> anyhow::Result<()> + Send>;
        let (stage, [scanning, working, posting]) = match self.is_judging {
            true => (2, ["judge-loader", "judge", "judge-poster"]),
            false => (0, ["loader", "deriver", "poster"]),
        };
        let mut spawn = |stage, name: &str, mut body: Body| {
            let (load, gives_way) = (self.clone(), self.is_judging);
            let spec = ActorSpec { gives_way, ..ActorSpec::new(name, &[]) };
            supervisor.spawn(stage, spec, move |context| Ok(body(&load, context)?))
        };
        let (mut scanner, mut poster) = (Scanner::default(), Poster::default());
        spawn(stage, scanning, Box::new(move |load, context| scanner.run(load, context)))?;
        for index in 0..dz_runtime::cpus::allowed()?.len().min(DERIVERS_MAX) {
            spawn(stage, &format!("{working}-{index}"), Box::new(feed::derive))?;
        }
        spawn(
            stage + 1,
            posting,
            Box::new(move |load, context| poster.run(&load.outbox, context)),
        )?;
        Ok(())
    }

    fn is_done(&self) -> bool {
        let passed = lock(&self.report).passes > 0 && self.work.is_idle();
        self.settings.poll_interval.is_none() && (passed || self.outbox.has_given_up())
    }

    /// Set in the judging load, for the feeds that it judges.
    fn judged(&self, feed: &str) -> Option<&JudgedFeed> {
        self.settings.conformance.feeds.get(feed).filter(|_| self.is_judging)
    }

    fn fault(&self, kind: Fault, what: impl std::fmt::Display) {
        tracing::error!("{}{what}", if self.is_judging { "conformance: " } else { "" });
        let mut report = lock(&self.report);
        *report.faults.entry(kind).or_default() += 1;
        report.last_fault_ns = dz_runtime::wall_ns();
    }
}
