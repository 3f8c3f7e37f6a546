//! `dz-recorder-load`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use dz_actors::load::{ConformanceSettings, LoadSettings, LoadSummary, Loader};
use dz_analysis::conformance::RULE_SET_VERSION;
use dz_schemas::CONFORMANCE_TABLES;
use dz_sinks::{DryRun, RowSink};
use dz_storage::staging::Hold;
use dz_storage::{durable, parse_time};

use crate::config::{Document, loader::LoaderConfig};
use crate::logging::{self, LIFECYCLE};
use crate::notify::Manager;
use crate::signals::Signals;
use crate::text::plain;

/// Loads a recorder's objects into ClickHouse, or into Parquet or JSON Lines files.
#[derive(clap::Parser)]
#[command(args_override_self = true)]
#[command(group = clap::ArgGroup::new("mode").args(["once", "watch", "check"]))]
#[command(group = clap::ArgGroup::new("work").args(["once", "watch", "check", "reload"]).required(true).multiple(true))]
#[command(after_help = "Examples:
  dz-recorder-load --config loader.toml --check
  dz-recorder-load --config loader.toml --watch
  dz-recorder-load --config loader.toml --once --reload --from 2027-01-15T14:00:00Z")]
pub struct Cli {
    /// The loader's TOML file
    #[arg(long, value_name = "PATH")]
    config: PathBuf,
    /// Load what is there, and exit
    #[arg(long)]
    once: bool,
    /// Keep loading, until a signal
    #[arg(long)]
    watch: bool,
    /// Validate the file and the destination, and exit
    #[arg(long, conflicts_with_all = ["dry_run", "reload"])]
    check: bool,
    /// Append the rows to DIR/<table>.jsonl instead, and leave the ledger alone
    #[arg(long, value_name = "DIR")]
    dry_run: Option<PathBuf>,
    /// Derive objects that are loaded again, and supersede their rows
    #[arg(long)]
    reload: bool,
    /// Reload only from this time: RFC 3339, or Unix nanoseconds
    #[arg(long, value_name = "TIME", value_parser = parse_time, requires = "reload")]
    from: Option<u64>,
    /// Reload only up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_time, requires = "reload")]
    to: Option<u64>,
    /// Reload only this feed
    #[arg(long, requires = "reload")]
    feed: Option<String>,
}

impl Cli {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (file, config) = Document::read::<LoaderConfig>(&self.config)?;
        let (mut settings, destination) = (config.settings(&file)?, config.destination(&file)?);
        let mut summary = summary(&settings, destination.summary());
        summary.extend(config.names_a_tool().then(|| {
            format!("conformance: the built-in rules {RULE_SET_VERSION} run; tool, rule_set_version and conformance_scratch are not used")
        }));
        let judges = !settings.conformance.feeds.is_empty();
        let ledgers = [
            ("loader.ledger", settings.ledger.as_ref()),
            ("loader.conformance_ledger", judges.then_some(&settings.conformance.ledger)),
        ];
        for (key, ledger) in ledgers.into_iter().filter(|_| self.dry_run.is_none()) {
            let Some(dir) =
                ledger.and_then(|it| std::path::absolute(it).ok()?.parent().map(PathBuf::from))
            else {
                continue;
            };
            let why = format!("cannot be written in {}; let this user write there", dir.display());
            file.require(durable::can_write_in(&dir), key, why)?;
        }
        if self.check {
            let sink = destination.sink()?;
            let (answer, mut out) = (sink.check()?, crate::text::stdout());
            sink.check_tables(if judges { CONFORMANCE_TABLES } else { &[] })?;
            summary
                .iter()
                .chain([&answer])
                .try_for_each(|line| writeln!(out, "{}", plain(line)))?;
            writeln!(out, "configuration is valid")?;
            out.flush()?;
            return Ok(ExitCode::SUCCESS);
        }

        let (from_ns, to_ns) = (self.from.unwrap_or(0), self.to.unwrap_or(u64::MAX));
        anyhow::ensure!(from_ns <= to_ns, "--from is after --to; swap them");
        settings.reload = self.reload.then_some(Hold { from_ns, to_ns, feed: self.feed });
        settings.poll_interval = settings.poll_interval.filter(|_| self.watch);
        settings.ledger = settings.ledger.filter(|_| self.dry_run.is_none());
        // The limit paces a backlog. A reload that it cut short would not be resumed.
        settings.max_objects_per_pass *= usize::from(self.watch || !self.reload);
        settings.conformance.max_objects_per_pass *= usize::from(self.watch || !self.reload);
        let sink = || match &self.dry_run {
            Some(dir) => Ok(Arc::new(DryRun::new(dir)?) as Arc<dyn RowSink>),
            None => destination.sink(),
        };
        logging::start("dz-recorder-load", config.log)?;
        let (signals, loader) = (Signals::listen()?, Loader::start(&settings, sink)?);
        summary.iter().for_each(|line| tracing::info!(target: LIFECYCLE, "{line}"));
        tracing::info!(target: LIFECYCLE, "metrics on http://{}/metrics", loader.metrics_addr());
        let manager = Manager::ready();
        let tick = if self.watch { manager.period } else { Duration::from_millis(5) };
        // `poll_done` takes the locks that the actors share, so a deadlock there trips the watchdog.
        while !loader.poll_done() && !signals.stop_within(tick) {
            manager.alive();
        }
        manager.stopping();
        let LoadSummary { objects, judged, rows, unloaded, damaged, failures } = loader.stop();
        if judges {
            tracing::info!(target: LIFECYCLE, "{judged} objects judged");
        }
        tracing::info!(target: LIFECYCLE, "{objects} objects loaded, {rows} rows, {unloaded} not loaded yet, {damaged} damaged, {failures} failures");
        Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn summary(settings: &LoadSettings, destination: String) -> Vec<String> {
    let LoadSettings { site, recorder, objects_dir, feeds, ledger, metrics_addr, .. } = settings;
    let lines = [
        Some(format!("site={site} recorder={recorder}")),
        Some(format!("objects={}", objects_dir.display())),
        feeds.as_ref().map(|feeds| format!("feeds={}", feeds.join(","))),
        ledger.as_ref().map(|ledger| format!("ledger={}", ledger.display())),
        Some(destination),
        Some(format!("metrics={metrics_addr}")),
    ];
    let market_data = settings.market_data.iter().map(|(feed, how)| {
        let levels = if how.snapshot_levels { "persisted" } else { "consumed" };
        format!(
            "market_data feed={feed} magic={:#06x} snapshot_levels={levels}",
            how.magic.unwrap_or(0)
        )
    });
    let ConformanceSettings { feeds, ledger, .. } = &settings.conformance;
    let judged = feeds.iter().map(|(feed, how)| {
        let verdicts = if how.all_verdicts { "all" } else { "violations" };
        format!("conformance feed={feed} rule_set_version={RULE_SET_VERSION} verdicts={verdicts}")
    });
    let ledger = (!feeds.is_empty()).then(|| format!("conformance_ledger={}", ledger.display()));
    lines.into_iter().flatten().chain(judged).chain(ledger).chain(market_data).collect()
}
