//! The load graph: loader, derivers and poster.
//!
//! The loader finds objects, a deriver turns one feed's next object into rows, and the poster
//! writes the ledger once the sink has them. Nothing here captures, so a slow sink simply makes the
//! derivers wait.

mod feed;
mod job;
mod metrics;
pub(crate) mod poster;
mod receipt;
mod scan;
mod shared;
mod work;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use dz_query::plan::Awaited;
use dz_runtime::{ActorSpec, Supervisor};
use dz_sinks::RowSink;
use dz_storage::ledger::Ledger;

use crate::{http, lock};
use feed::Deriver;
use job::Job;
pub use job::{ConformanceSettings, JudgedFeed, LoadSettings};
use poster::{Pace, Poster};
use scan::Scanner;
use shared::Load;

/// Each holds an object's rows, so memory grows with their number.
const DERIVERS_MAX: usize = 4;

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
        let metrics_addr = listener.local_addr()?;
        let open = |job, settings: LoadSettings| {
            let ledger = settings.ledger.as_deref().map(Ledger::open).transpose()?;
            let poster = Poster::new(sink()?, ledger, settings.poll_interval)?;
            let (outbox, (is_closing, report)) = (poster.outbox(), Default::default());
            anyhow::Ok((Arc::new(Load { job, settings, outbox, is_closing, report }), poster))
        };
        let mut opened = vec![open(Job::Derive(settings.market_data.clone()), settings.clone())?];
        let ConformanceSettings { feeds, ledger, max_objects_per_pass } =
            settings.conformance.clone();
        if !feeds.is_empty() {
            let ledger = settings.ledger.as_ref().map(|_| ledger);
            let settings = LoadSettings { ledger, max_objects_per_pass, ..settings.clone() };
            opened.push(open(Job::Judge(feeds), settings)?);
        }
        let loads = Vec::from_iter(opened.iter().map(|(load, _)| load.clone()));
        let (mut supervisor, shown) = (Supervisor::default(), loads.clone());
        opened.into_iter().try_for_each(|(load, poster)| spawn(&load, poster, &mut supervisor))?;
        let render = move || metrics::render(&shown[0], shown.get(1).map(Arc::as_ref));
        let server =
            http::Server::new(listener, move |request| http::answer_scrape(request, &render))?;
        supervisor.spawn(ActorSpec::new("metrics", 4), server)?;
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
    pub fn stop(mut self) -> LoadSummary {
        let actors = self.supervisor.roster().actors();
        for load in &self.loads {
            load.outbox.set_pace(if load.is_done() { Pace::Flushing } else { Pace::Stopping });
            load.is_closing.store(true, Relaxed);
        }
        self.supervisor.stop(|_| true, |_| Instant::now() + Duration::from_secs(86_400));
        let failures = actors.iter().map(|actor| actor.restarts()).sum();
        let mut summary = LoadSummary { failures, ..Default::default() };
        for load in &self.loads {
            scan::compact(load);
            let unloaded = load.unloaded(Awaited::Entry).len() as u64;
            let (posted, report) = (load.outbox.progress(), lock(&load.report));
            summary.rows += posted.totals.rows.values().sum::<u64>();
            summary.failures +=
                report.faults.values().sum::<u64>() + posted.failed_posts + posted.failed_appends;
            match load.job {
                Job::Derive(_) => {
                    summary.objects = posted.entries;
                    (summary.unloaded, summary.damaged) = (unloaded, report.damaged);
                }
                Job::Judge(_) => summary.judged = posted.entries,
            }
        }
        summary
    }
}

fn spawn(load: &Arc<Load>, poster: Poster, supervisor: &mut Supervisor) -> anyhow::Result<()> {
    let (stage, [scanning, working, posting]) = match load.job {
        Job::Derive(_) => (0, ["loader", "deriver", "poster"]),
        Job::Judge(_) => (2, ["judge-loader", "judge", "judge-poster"]),
    };
    let gives_way = matches!(load.job, Job::Judge(_));
    let spec = |name: &str, stage| ActorSpec { gives_way, ..ActorSpec::new(name, stage) };
    let derivers = dz_runtime::cpus::allowed()?.len().min(DERIVERS_MAX);
    let (scanner, turns) = Scanner::new(load.clone(), derivers);
    supervisor.spawn(spec(scanning, stage), scanner)?;
    for nth in 0..derivers {
        let deriver = Deriver { load: load.clone(), turns: turns.clone() };
        supervisor.spawn(spec(&format!("{working}-{nth}"), stage), deriver)?;
    }
    supervisor.spawn(spec(posting, stage + 1), poster).map(drop)
}
