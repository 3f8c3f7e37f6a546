//! What the actors of one load share.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use dz_query::plan::{Awaited, DAMAGED, Planner};
use strum::{Display, EnumIter};

use super::job::{Job, LoadSettings};
use super::poster::Outbox;
use super::work::Objects;
use crate::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Fault {
    Digest,
    Manifest,
    Replay,
    Scope,
    Sink,
    Ledger,
    Io,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Skip {
    AlreadyLoaded,
    ForeignHost,
    Unpaired,
    Held,
    Evicted,
    Vanished,
}

#[derive(Default)]
pub(super) struct Report {
    pub faults: BTreeMap<Fault, u64>,
    pub last_fault_ns: u64,
    pub skipped: BTreeMap<Skip, u64>,
    /// As the latest pass found them.
    pub objects: Arc<Objects>,
    /// The latest pass has nothing more for the derivers to do.
    pub is_idle: bool,
    pub passes: u64,
    pub last_pass_ns: u64,
    pub present: u64,
    pub damaged: u64,
    pub absent_feeds: u64,
    /// Of instances beyond the judge's limit.
    pub unjudged_datagrams: u64,
    /// Of every object, if the latest pass could list them all and nothing has been compacted since.
    pub fingerprints: Option<HashSet<String>>,
}

pub(super) struct Load {
    pub job: Job,
    pub settings: LoadSettings,
    pub outbox: Arc<Outbox>,
    /// No new turn is to be given out.
    pub is_closing: AtomicBool,
    pub report: Mutex<Report>,
}

impl Load {
    pub fn objects(&self) -> Arc<Objects> {
        lock(&self.report).objects.clone()
    }

    /// The ledger is locked while `ask` runs.
    pub fn plan<T>(&self, feed: &str, ask: impl FnOnce(Planner<'_>) -> T) -> T {
        // Held ones first: one that moves to the ledger meanwhile is then seen twice, not missed.
        let held = &self.outbox.held(|entry| entry.feed == feed);
        let (recipe, ledger) = (&self.job.recipe(feed), self.outbox.ledger());
        ask(Planner { feed, recipe, ledger: ledger.as_deref().map(|it| &**it), held })
    }

    /// The end time of each object that waits to be loaded.
    pub fn unloaded(&self, awaited: Awaited) -> Vec<u64> {
        let mut ends_ns = Vec::new();
        for (feed, objects) in &*self.objects() {
            let seen = objects.iter().map(|it| it.seen());
            ends_ns.extend(self.plan(feed, |plan| plan.unloaded(seen, awaited)));
        }
        ends_ns
    }

    pub fn is_done(&self) -> bool {
        let passed = lock(&self.report).is_idle;
        self.settings.poll_interval.is_none() && (passed || self.outbox.has_given_up())
    }

    pub fn skip(&self, reason: Skip, count: u64) {
        *lock(&self.report).skipped.entry(reason).or_default() += count;
    }

    pub fn fault(&self, kind: Fault, what: impl Display) {
        match self.job {
            Job::Derive(_) => tracing::error!("{what}"),
            Job::Judge(_) => tracing::error!("conformance: {what}"),
        }
        let mut report = lock(&self.report);
        *report.faults.entry(kind).or_default() += 1;
        report.last_fault_ns = dz_runtime::wall_ns();
    }

    pub fn is_known_damaged(&self, fingerprint: &str) -> bool {
        let name = format!("{DAMAGED}{fingerprint}");
        self.outbox.receipts.as_ref().is_some_and(|it| it.path(&name).exists())
    }

    /// Reports it, unless an earlier run has.
    pub fn damaged(&self, fingerprint: &str, kind: Fault, why: &str) {
        if !self.is_known_damaged(fingerprint) || self.settings.reload.is_some() {
            self.fault(kind, format_args!("{why}; it is left out until it changes"));
            drop(self.write_receipt(&format!("{DAMAGED}{fingerprint}"), why.as_bytes()));
        }
    }

    pub fn write_receipt(&self, name: &str, bytes: &[u8]) -> std::io::Result<()> {
        self.outbox.receipts.as_ref().map_or(Ok(()), |it| it.write(name, bytes))
    }
}
