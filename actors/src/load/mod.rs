//! The load graph: loader, derivers and poster.
//!
//! The loader finds objects, a deriver turns one feed's next object into rows, and the poster
//! writes the ledger once the sink has them. Nothing here captures, so a slow sink simply makes the
//! derivers wait.

mod feed;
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
use metrics::{Fault, Report};
use poster::{Outbox, Poster};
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
    pub metrics_addr: SocketAddr,
}

/// What the actors share.
struct Load {
    settings: LoadSettings,
    outbox: Arc<Outbox>,
    work: Work,
    report: Mutex<Report>,
}

pub struct Loader {
    supervisor: Supervisor,
    load: Arc<Load>,
    metrics_addr: SocketAddr,
}

/// A run's totals.
#[derive(Clone, Debug)]
pub struct LoadSummary {
    pub objects: u64,
    pub rows: u64,
    pub unloaded: u64,
    pub damaged: u64,
    pub failures: u64,
}

impl Loader {
    pub fn start(settings: &LoadSettings, sink: Arc<dyn RowSink>) -> anyhow::Result<Self> {
        let listener = http::listen("metrics.listen_addr", settings.metrics_addr)?;
        let (metrics_addr, ledger) =
            (listener.local_addr()?, settings.ledger.as_deref().map(Ledger::open).transpose()?);
        let outbox = Outbox::new(sink, ledger, settings.poll_interval);
        let load = Arc::new(Load {
            settings: settings.clone(),
            outbox,
            work: Work::default(),
            report: Mutex::default(),
        });

        let mut supervisor = Supervisor::new(SystemClock);
        type Body = Box<dyn FnMut(&Arc<Load>, &Context) -> anyhow::Result<()> + Send>;
        let mut spawn = |stage, name: String, mut body: Body| {
            let load = load.clone();
            supervisor
                .spawn(stage, ActorSpec::new(name, &[]), move |context| Ok(body(&load, context)?))
        };
        let (mut scanner, mut poster) = (Scanner::default(), Poster::default());
        spawn(0, "loader".into(), Box::new(move |load, context| scanner.run(load, context)))?;
        for index in 0..dz_runtime::cpus::allowed()?.len().min(DERIVERS_MAX) {
            spawn(
                0,
                format!("deriver-{index}"),
                Box::new(|load, context| feed::derive(load, context)),
            )?;
        }
        spawn(
            1,
            "poster".into(),
            Box::new(move |load, context| poster.run(&load.outbox, context)),
        )?;
        let serve = move |load: &Arc<Load>, context: &Context| {
            let load = load.clone();
            http::serve(&listener, context, move |request| {
                http::answer_scrape(request, || metrics::render(&load))
            })
        };
        spawn(2, "metrics".into(), Box::new(serve))?;
        Ok(Self { supervisor, load, metrics_addr })
    }

    pub fn metrics_addr(&self) -> SocketAddr {
        self.metrics_addr
    }

    /// Whether a single pass has nothing more to derive.
    pub fn is_done(&self) -> bool {
        let Load { settings, outbox, work, report } = &*self.load;
        let passed = lock(report).passes > 0 && work.is_idle();
        settings.poll_interval.is_none() && (passed || outbox.has_given_up())
    }

    /// Finishes the objects that are being derived, and posts what is held.
    pub fn stop(self) -> LoadSummary {
        let (load, actors) = (&self.load, self.supervisor.actors().to_vec());
        load.outbox.hurry(self.is_done());
        load.work.close();
        self.supervisor.shut_down(|_| Instant::now() + Duration::from_secs(86_400));
        scan::compact(load);
        let (unloaded, _) = load.lag(false);
        let (posted, report) = (load.outbox.progress(), lock(&load.report));
        let restarts: u64 = actors.iter().map(|actor| actor.restarts()).sum();
        LoadSummary {
            objects: posted.entries,
            rows: posted.totals.rows.values().sum(),
            unloaded,
            damaged: report.damaged,
            failures: report.faults.values().sum::<u64>()
                + posted.failed_posts
                + posted.failed_appends
                + restarts,
        }
    }
}

impl Load {
    fn fault(&self, kind: Fault, what: impl std::fmt::Display) {
        tracing::error!("{what}");
        let mut report = lock(&self.report);
        *report.faults.entry(kind).or_default() += 1;
        report.last_fault_ns = dz_runtime::wall_ns();
    }
}
