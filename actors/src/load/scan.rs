//! The loader actor: on each pass, finds the objects and says which need a deriver's attention.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use dz_query::plan::{Compaction, Status, is_overdue};
use dz_runtime::{Actor, Context, Inbox, Mailbox, Wake, mailbox, wall_ns};
use dz_storage::{Input, MANIFEST_SUFFIX, Manifest, durable, object_of, walk};
use fs_err as fs;

use super::job::{Job, LoadSettings};
use super::receipt::short_digest;
use super::shared::{Fault, Load, Skip};
use super::work::{LentTurn, Object, Objects, Schedule, Step, Turn};
use crate::lock;

const ONE_PASS_TICK: Duration = Duration::from_secs(1);

/// What a manifest turned out to be, while its fingerprint stays the same.
#[derive(Clone)]
enum Known {
    Ours(Arc<Object>),
    /// Another host's, or of a feed that this load does not judge.
    Foreign,
    Unreadable,
}

pub(super) struct Scanner {
    load: Arc<Load>,
    known: HashMap<String, Known>,
    passes: u64,
    schedule: Schedule,
    derivers: usize,
    to_derivers: Mailbox<LentTurn>,
    back: Mailbox<Turn>,
    returned: Inbox<Turn>,
}

impl Actor for Scanner {
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        let load = self.load.clone();
        loop {
            context.fault_point();
            self.pass(&load);
            let next_pass = load.settings.poll_interval.map(|wait| Instant::now() + wait);
            while next_pass.is_none_or(|at| Instant::now() < at) {
                self.give_out_turns();
                let wait = next_pass
                    .map_or(ONE_PASS_TICK, |at| at.saturating_duration_since(Instant::now()));
                match context.next(&self.returned, wait).await {
                    Wake::Message(turn) => self.schedule.take_back(turn),
                    Wake::Timeout => {}
                    Wake::Stop => return Ok(()),
                }
            }
            compact(&load);
        }
    }
}

impl Scanner {
    /// With the inbox that the derivers share.
    pub fn new(load: Arc<Load>, derivers: usize) -> (Self, Inbox<LentTurn>) {
        let ((to_derivers, turns), (back, returned)) = (mailbox(derivers), mailbox(derivers));
        let (known, passes, schedule) = Default::default();
        (Self { load, known, passes, schedule, derivers, to_derivers, back, returned }, turns)
    }

    fn give_out_turns(&mut self) {
        while self.schedule.turns_out() < self.derivers {
            if self.load.is_closing.load(Relaxed) {
                return;
            }
            let Some(turn) = self.schedule.next() else { break };
            self.to_derivers.hint(LentTurn { turn: Some(turn), back: self.back.clone() });
        }
        lock(&self.load.report).is_idle = self.schedule.turns_out() == 0;
    }

    fn pass(&mut self, load: &Load) {
        // The judging load finds the same, and says nothing.
        let warns = self.passes == 0 && matches!(load.job, Job::Derive(_));
        let Listing { manifests, absent, is_complete } = list(load);
        for dir in absent.iter().filter(|_| warns) {
            tracing::warn!("{} does not exist yet", dir.display());
        }
        let (mut known, mut feeds) = (HashMap::new(), Objects::new());
        let (mut present, mut foreign, mut damaged) = (0, 0, 0);
        for path in manifests {
            let looked = self.look(load, &path).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => load.skip(Skip::Vanished, 1),
                _ => load.fault(Fault::Io, error),
            });
            let Ok(Some((fingerprint, it))) = looked else { continue };
            present += 1;
            match &it {
                Known::Ours(object) => {
                    damaged += u64::from(*lock(&object.status) == Status::PassedOver);
                    feeds.entry(object.manifest().feed.clone()).or_default().push(object.clone());
                }
                Known::Foreign => foreign += 1,
                Known::Unreadable => damaged += 1,
            }
            known.insert(fingerprint, it);
        }
        load.skip(Skip::ForeignHost, foreign);
        if warns && foreign > 0 && feeds.is_empty() {
            tracing::warn!(
                "all {foreign} objects are another host's; check loader.site and loader.recorder"
            );
        }
        let fingerprints = is_complete.then(|| known.keys().cloned().collect());
        (self.known, self.passes) = (known, self.passes + 1);

        feeds.values_mut().for_each(|it| it.sort_by_cached_key(|object| object.input.order()));
        let steps = feeds.iter().map(|(feed, it)| (feed.clone(), steps(load, feed, it))).collect();
        self.schedule.replace(steps, load.settings.max_objects_per_pass);
        let mut report = lock(&load.report);
        (report.objects, report.is_idle) = (Arc::new(feeds), false);
        (report.passes, report.last_pass_ns, report.present) = (self.passes, wall_ns(), present);
        (report.damaged, report.absent_feeds) = (damaged, absent.len() as u64);
        report.fingerprints = fingerprints;
    }

    /// `None` if the manifest has no object yet.
    fn look(&self, load: &Load, path: &Path) -> io::Result<Option<(String, Known)>> {
        let Some((meta, object)) = object_of(path).and_then(|it| Some((it.metadata().ok()?, it)))
        else {
            load.skip(Skip::Unpaired, 1);
            return Ok(None);
        };
        let stem = path.to_string_lossy();
        let stem = stem.strip_suffix(MANIFEST_SUFFIX).unwrap_or(&stem);
        let stamps = [meta, fs::metadata(path)?].map(|it| (it.len(), it.ctime(), it.ctime_nsec()));
        let fingerprint = short_digest(format!("{stem} {stamps:?}"));
        if let Some(known) = self.known.get(&fingerprint) {
            return Ok(Some((fingerprint, known.clone())));
        }

        let LoadSettings { site, recorder, reload, .. } = &load.settings;
        let mut manifest = match Manifest::read(path) {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                load.damaged(&fingerprint, Fault::Manifest, &error.to_string());
                return Ok(Some((fingerprint, Known::Unreadable)));
            }
            other => other?,
        };
        let is_ours = (&manifest.site, &manifest.recorder) == (site, recorder);
        if !is_ours || !load.job.takes(&manifest.feed) {
            return Ok(Some((fingerprint, Known::Foreign)));
        }
        let span_ns = (manifest.start_ns, manifest.end_ns);
        let status = match reload {
            Some(it) if self.passes == 0 && it.covers(&manifest.feed, span_ns) => Status::Reload,
            _ if load.is_known_damaged(&fingerprint) => Status::PassedOver,
            _ => Status::Found,
        };
        // There can be very many objects, and these are most of a manifest.
        (manifest.instances, manifest.losses) = Default::default();
        let input = Input::of_object(object, manifest);
        let object = Object { input, fingerprint: fingerprint.clone(), status: status.into() };
        Ok(Some((fingerprint, Known::Ours(Arc::new(object)))))
    }
}

struct Listing {
    manifests: Vec<PathBuf>,
    /// Feeds' directories.
    absent: Vec<PathBuf>,
    /// Every directory could be listed, so an object that is not here is gone.
    is_complete: bool,
}

fn list(load: &Load) -> Listing {
    let LoadSettings { objects_dir, feeds, .. } = &load.settings;
    let (roots, depth) = match feeds {
        Some(feeds) => (feeds.iter().map(|feed| objects_dir.join(feed)).collect(), 1),
        None => (vec![objects_dir.clone()], 2),
    };
    let mut found = Listing { manifests: Vec::new(), absent: Vec::new(), is_complete: true };
    // With a slash at its end, a root that is a file is an error and not an empty directory.
    for entry in roots.iter().flat_map(|root| walk(&root.join(""), depth)) {
        let path = entry.as_ref().map_or_else(|it| it.path(), |it| Some(it.path()));
        let path = path.unwrap_or(objects_dir).to_owned();
        // A link that leads nowhere hides no objects.
        match entry.err().filter(|it| it.depth() == 0 || !path.is_symlink() || path.is_dir()) {
            None if path.to_string_lossy().ends_with(MANIFEST_SUFFIX) => found.manifests.push(path),
            None => {}
            Some(error) => {
                found.is_complete = false;
                match error.io_error().map(io::Error::kind) {
                    Some(io::ErrorKind::NotFound) if path != *objects_dir => {
                        found.absent.push(path)
                    }
                    _ => load.fault(Fault::Io, error),
                }
            }
        }
    }
    found
}

fn steps(load: &Load, feed: &str, objects: &[Arc<Object>]) -> VecDeque<Step> {
    let skipped = load.plan(feed, |plan| plan.skipped(objects.iter().map(|it| it.seen())));
    load.skip(Skip::Held, skipped.held as u64);
    load.skip(Skip::AlreadyLoaded, skipped.loaded as u64);
    // A silent feed's empty objects keep coming, and fill nothing.
    let newest = objects.iter().map(|it| it.manifest()).rfind(|it| it.datagram_count > 0);
    let has_ended =
        load.settings.poll_interval.is_none() || newest.is_none_or(|it| is_overdue(it, wall_ns()));
    let steps = objects[skipped.objects..].iter().cloned().map(Step::Object);
    steps.chain(has_ended.then_some(Step::Tail)).collect()
}

pub(super) fn compact(load: &Load) {
    let Some(fingerprints) = lock(&load.report).fingerprints.take() else { return };
    let (objects, is_idle) = (load.objects(), lock(&load.report).is_idle);
    let compaction = Compaction {
        objects: objects.values().flatten().map(|it| it.seen()).collect(),
        fingerprints,
        scanned: load.settings.feeds.as_deref(),
        is_settled: is_idle && load.outbox.held(|_| true).is_empty(),
    };
    let Some(mut ledger) = load.outbox.ledger() else { return };
    let receipts = ledger.receipts();
    let compacted = receipts.names().and_then(|names| {
        let obsolete = compaction.obsolete(&ledger, names);
        ledger.compact(|entry| !obsolete.entries.contains(&entry.id()))?;
        obsolete.receipts.iter().try_for_each(|it| durable::remove(&receipts.path(it)).map(drop))
    });
    compacted.unwrap_or_else(|error| load.fault(Fault::Ledger, error));
}
