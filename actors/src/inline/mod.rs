//! Inline mode: capture, deriver, spool and poster, with no datagram kept.
//!
//! Each feed has its own of each. Only the step from capture to the deriver can lose anything that
//! the budget has room for, and that is declared like any other drop.

mod batch;
mod metrics;
mod replayer;
mod window;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::bail;
use dz_runtime::wall_ns;
use dz_sinks::RowSink;
use dz_storage::ledger::Ledger;
use dz_storage::spool::Spool;

use crate::load::poster::{Outbox, Pace, Poster};
use crate::recorder::Stage;
use crate::{FeedSettings, lock};
pub(crate) use batch::{BatchWriter, batches};
pub(crate) use metrics::{render, status};
pub(crate) use replayer::Replayer;
pub(crate) use window::Windows;

const RETRY_AFTER: Duration = Duration::from_secs(1);
const SPOOLING_LIMIT: Duration = Duration::from_secs(25);
/// What is not posted by then stays in the spool for the next run.
const POSTING_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct InlineSettings {
    pub window_bytes: u64,
    pub window_interval: Duration,
    pub ring_datagrams: usize,
    pub spool_dir: PathBuf,
    pub spool_max: u64,
    pub ledger: PathBuf,
}

impl InlineSettings {
    /// Refuses a spool that the original recorder has not emptied. Changes nothing.
    pub fn check_spools(&self, feeds: &[FeedSettings]) -> anyhow::Result<()> {
        for feed in feeds {
            if let Some(window) = Spool::foreign_window(&self.spool_dir.join(&feed.spec))? {
                bail!(
                    "{} holds rows that an earlier recorder spooled and never posted\n  fix: drain it by running \
                     that recorder, with insert_min_rows = 1, until no window-* directory is left; or move them away",
                    window.display()
                );
            }
        }
        Ok(())
    }

    /// `<stem>-<feed>.<extension>`.
    fn ledger_of(&self, feed: &str) -> PathBuf {
        let mut name = self.ledger.file_stem().unwrap_or_default().to_owned();
        name.push(format!("-{feed}"));
        Path::with_added_extension(
            &self.ledger.with_file_name(name),
            self.ledger.extension().unwrap_or_default(),
        )
    }
}

/// What one feed's actors share.
pub(crate) struct InlineFeed {
    pub spec: String,
    pub outbox: Arc<Outbox>,
    /// Never held across a request.
    spool: Mutex<Spool>,
    /// For all the feeds, and this one's share.
    spool_max: u64,
    spool_budget: AtomicU64,
    /// Apart from the spool, so that a scrape does not wait for the disk.
    report: Mutex<Report>,
    /// Rises with each request to close the open window.
    rotations: AtomicU64,
    /// The latest write to the spool failed.
    unwritable: AtomicBool,
}

#[derive(Clone, Debug, Default)]
struct Report {
    derived: u64,
    empty: u64,
    rows: crate::derive::Totals,
    evicted: u64,
    discarded: u64,
    spool_bytes: u64,
    spool_windows: u64,
    oldest_ns: Option<u64>,
    /// When, in Unix nanoseconds, and what.
    last_fault: Option<(u64, String)>,
}

pub(crate) struct Opened {
    pub feed: Arc<InlineFeed>,
    pub poster: Poster,
    /// As the previous run left it.
    pub state: Option<Vec<u8>>,
}

impl InlineFeed {
    pub fn open(
        settings: &InlineSettings,
        spec: &str,
        feeds: usize,
        sink: Arc<dyn RowSink>,
    ) -> anyhow::Result<Opened> {
        let ledger = Ledger::open(&settings.ledger_of(spec))?;
        let spool_budget = settings.spool_max / feeds as u64;
        let (spool, state) = Spool::open(&settings.spool_dir.join(spec), spool_budget)?;
        let (report, rotations, unwritable) = Default::default();
        let poster = Poster::new(sink, Some(ledger), Some(RETRY_AFTER))?;
        let feed = Self {
            spec: spec.into(),
            outbox: poster.outbox(),
            spool: Mutex::new(spool),
            spool_max: settings.spool_max,
            spool_budget: spool_budget.into(),
            report,
            rotations,
            unwritable,
        };
        feed.with_spool(|_| ());
        Ok(Opened { feed: Arc::new(feed), poster, state })
    }

    /// It takes effect with the next window.
    pub fn share_spool_among(&self, feeds: usize) {
        self.spool_budget.store(self.spool_max / feeds as u64, Relaxed);
    }

    /// Called as each stage after capture is stopped. Returns how long a shutdown may take.
    pub fn winding_down(&self, stage: usize) -> Duration {
        if stage <= Stage::Cutting as usize {
            return SPOOLING_LIMIT;
        }
        self.outbox.set_pace(Pace::Stopping);
        POSTING_LIMIT
    }

    pub fn rotate(&self) {
        self.rotations.fetch_add(1, Relaxed);
    }

    pub fn is_writable(&self) -> bool {
        !self.unwritable.load(Relaxed)
    }

    fn with_spool<T>(&self, change: impl FnOnce(&mut Spool) -> T) -> T {
        let mut spool = lock(&self.spool);
        spool.budget = self.spool_budget.load(Relaxed);
        let outcome = change(&mut spool);
        let mut report = lock(&self.report);
        (report.spool_bytes, report.spool_windows) = (spool.bytes(), spool.windows().len() as u64);
        (report.evicted, report.oldest_ns) =
            (spool.evicted, spool.windows().next().map(|it| it.start_ns));
        outcome
    }

    fn fault(&self, what: String) {
        tracing::error!("feed {}: {what}", self.spec);
        lock(&self.report).last_fault = Some((wall_ns(), what));
    }

    /// The latest failure, here or in the poster.
    pub fn last_fault(&self) -> Option<(u64, String)> {
        let posting = self.outbox.progress().last_failure;
        lock(&self.report).last_fault.clone().max(posting)
    }

    /// For the line at exit.
    pub fn summary(&self) -> String {
        let (landed, Report { derived, spool_windows, evicted, discarded, .. }) =
            (self.outbox.progress().entries, lock(&self.report).clone());
        format!(
            "{derived} windows derived, {landed} landed, {spool_windows} left in the spool, {evicted} evicted, {discarded} discarded"
        )
    }
}
