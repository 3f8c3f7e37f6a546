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
use std::time::{Duration, Instant};

use dz_query::plan::Awaited;
use dz_runtime::{ActorSpec, Context, Supervisor, SystemClock};
use dz_sinks::RowSink;
use dz_storage::ledger::Ledger;

use crate::{http, lock};
use job::Job;
pub use job::{ConformanceSettings, JudgedFeed, LoadSettings};
use poster::{Outbox, Pace, Poster};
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
            let outbox = Outbox::new(sink()?, ledger, settings.poll_interval);
            let (work, report) = Default::default();
            anyhow::Ok(Arc::new(Load { job, settings, outbox, work, report }))
        };
        let mut loads = vec![open(Job::Derive(settings.market_data.clone()), settings.clone())?];
        let ConformanceSettings { feeds, ledger, max_objects_per_pass } =
            settings.conformance.clone();
        if !feeds.is_empty() {
            let ledger = settings.ledger.as_ref().map(|_| ledger);
            let settings = LoadSettings { ledger, max_objects_per_pass, ..settings.clone() };
            loads.push(open(Job::Judge(feeds), settings)?);
        }
        let mut supervisor = Supervisor::new(SystemClock);
        loads.iter().try_for_each(|load| spawn(load, &mut supervisor))?;
        let shown = loads.clone();
        supervisor.spawn(4, ActorSpec::new("metrics", &[]), move |context| {
            let loads = shown.clone();
            let render = move || metrics::render(&loads[0], loads.get(1).map(Arc::as_ref));
            let answer = move |request: &_| http::answer_scrape(request, &render);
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

fn spawn(load: &Arc<Load>, supervisor: &mut Supervisor) -> anyhow::Result<()> {
    type Body = Box<dyn FnMut(&Load, &Context) -> anyhow::Result<()> + Send>;
    let (stage, [scanning, working, posting]) = match load.job {
        Job::Derive(_) => (0, ["loader", "deriver", "poster"]),
        Job::Judge(_) => (2, ["judge-loader", "judge", "judge-poster"]),
    };
    let gives_way = matches!(load.job, Job::Judge(_));
    let mut spawn = |stage, name: &str, mut body: Body| {
        let (load, spec) = (load.clone(), ActorSpec { gives_way, ..ActorSpec::new(name, &[]) });
        supervisor.spawn(stage, spec, move |context| Ok(body(&load, context)?))
    };
    let (mut scanner, mut poster) = (Scanner::default(), Poster::default());
    spawn(stage, scanning, Box::new(move |load, context| scanner.run(load, context)))?;
    for index in 0..dz_runtime::cpus::allowed()?.len().min(DERIVERS_MAX) {
        spawn(stage, &format!("{working}-{index}"), Box::new(feed::derive))?;
    }
    spawn(stage + 1, posting, Box::new(move |load, context| poster.run(&load.outbox, context)))?;
    Ok(())
}
