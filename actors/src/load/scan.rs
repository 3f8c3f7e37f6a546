//! The loader actor: on each pass, finds the objects and says which need a deriver's attention.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use dz_runtime::{Context, wall_ns};
use dz_storage::ledger::Entry;
use dz_storage::{Input, MANIFEST_SUFFIX, Manifest, durable};
use dz_wire::SECOND;
use fs_err as fs;

use super::feed::{DAMAGED, OBJECT, short_digest};
use super::metrics::{Fault, Skip};
use super::work::{Object, Steps};
use super::{Load, LoadSettings};
use crate::lock;

/// What a manifest turned out to be, while its fingerprint stays the same.
#[derive(Clone)]
enum Known {
    Ours(Arc<Object>),
    /// Another host's, or of a feed that this load does not judge.
    Foreign,
    Unreadable,
}

#[derive(Default)]
pub(super) struct Scanner {
    known: HashMap<String, Known>,
    passes: u64,
}

impl Scanner {
    pub fn run(&mut self, load: &Load, context: &Context) -> anyhow::Result<()> {
        loop {
            context.fault_point();
            self.pass(load);
            if load.settings.poll_interval.is_none_or(|wait| context.stop.sleep(wait)) {
                return Ok(());
            }
            compact(load);
        }
    }

    fn pass(&mut self, load: &Load) {
        let (paths, complete) = list(load);
        let (mut known, mut feeds) = (HashMap::new(), BTreeMap::<String, Vec<Arc<Object>>>::new());
        let mut present = 0;
        for path in paths {
            let looked = self.look(load, &path).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => lock(&load.report).skip(Skip::Vanished, 1),
                _ => load.fault(Fault::Io, error),
            });
            let Ok(Some((fingerprint, it))) = looked else { continue };
            present += 1;
            match &it {
                Known::Ours(object) => {
                    feeds.entry(object.manifest().feed.clone()).or_default().push(object.clone())
                }
                Known::Foreign => lock(&load.report).skip(Skip::ForeignHost, 1),
                Known::Unreadable => {}
            }
            known.insert(fingerprint, it);
        }
        let foreign = known.values().filter(|it| matches!(it, Known::Foreign)).count();
        if self.passes == 0 && !load.is_judging && foreign > 0 && feeds.is_empty() {
            tracing::warn!(
                "all {foreign} objects are another host's; check loader.site and loader.recorder"
            );
        }
        let is_damaged = |it: &&Known| match it {
            Known::Ours(object) => object.passed_over.load(Relaxed),
            other => matches!(other, Known::Unreadable),
        };
        let damaged = known.values().filter(is_damaged).count() as u64;
        let fingerprints = known.keys().cloned().collect();
        (self.known, self.passes) = (known, self.passes + 1);

        let plan = |(feed, mut objects): (String, Vec<Arc<Object>>)| {
            objects.sort_by_cached_key(|object| object.input.order());
            let steps = steps(load, &feed, &objects);
            (feed, objects, steps)
        };
        load.work
            .replace(feeds.into_iter().map(plan).collect(), load.settings.max_objects_per_pass);
        let mut report = lock(&load.report);
        (report.passes, report.last_pass_ns, report.present) = (self.passes, wall_ns(), present);
        (report.damaged, report.fingerprints) = (damaged, Some(fingerprints).filter(|_| complete));
    }

    /// `None` if the manifest has no object yet.
    fn look(&self, load: &Load, path: &Path) -> io::Result<Option<(String, Known)>> {
        let stem = path.to_string_lossy();
        let stem = stem.strip_suffix(MANIFEST_SUFFIX).unwrap_or(&stem);
        let candidates =
            [".pcapng.zst", ".pcapng"].map(|suffix| PathBuf::from(format!("{stem}{suffix}")));
        let Some((meta, object)) =
            candidates.into_iter().find_map(|it| Some((it.metadata().ok()?, it)))
        else {
            lock(&load.report).skip(Skip::Unpaired, 1);
            return Ok(None);
        };
        let stamps = [meta, fs::metadata(path)?].map(|it| (it.len(), it.ctime(), it.ctime_nsec()));
        let fingerprint = short_digest(format!("{stem} {stamps:?}"));
        if let Some(known) = self.known.get(&fingerprint) {
            return Ok(Some((fingerprint, known.clone())));
        }

        let LoadSettings { site, recorder, reload, .. } = &load.settings;
        let mut manifest = match Manifest::read(path) {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                load.damaged(&fingerprint, Fault::Manifest, error);
                return Ok(Some((fingerprint, Known::Unreadable)));
            }
            other => other?,
        };
        let is_wanted = !load.is_judging || load.judged(&manifest.feed).is_some();
        if (&manifest.site, &manifest.recorder) != (site, recorder) || !is_wanted {
            return Ok(Some((fingerprint, Known::Foreign)));
        }
        let span_ns = (manifest.start_ns, manifest.end_ns);
        let reload = self.passes == 0
            && reload.as_ref().is_some_and(|it| it.covers(&manifest.feed, span_ns));
        // There can be very many objects, and these are most of a manifest.
        (manifest.instances, manifest.losses) = Default::default();
        let object = Object {
            input: Input::of_object(object, manifest),
            passed_over: (!reload && load.is_known_damaged(&fingerprint)).into(),
            fingerprint: fingerprint.clone(),
            reload: reload.into(),
            derived: false.into(),
        };
        Ok(Some((fingerprint, Known::Ours(Arc::new(object)))))
    }
}

/// The manifests, and whether every directory could be listed.
fn list(load: &Load) -> (Vec<PathBuf>, bool) {
    let LoadSettings { objects_dir, feeds, .. } = &load.settings;
    let (mut manifests, mut complete, mut absent) = (Vec::new(), true, 0);
    let mut dirs: VecDeque<_> = match feeds {
        Some(feeds) => feeds.iter().map(|feed| objects_dir.join(feed)).collect(),
        None => [objects_dir.clone()].into(),
    };
    while let Some(dir) = dirs.pop_front() {
        let listing =
            fs::read_dir(&dir).and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
        complete &= listing.is_ok();
        let entries = listing.unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::NotFound || dir == *objects_dir {
                load.fault(Fault::Io, error);
            } else {
                absent += 1;
                if lock(&load.report).passes == 0 && !load.is_judging {
                    tracing::warn!("{} does not exist yet", dir.display());
                }
            }
            Vec::new()
        });
        for path in entries
            .iter()
            .filter(|it| !it.file_name().as_encoded_bytes().starts_with(b"."))
            .map(|it| it.path())
        {
            if path.as_os_str().as_encoded_bytes().ends_with(MANIFEST_SUFFIX.as_bytes()) {
                manifests.push(path);
            } else if dir == *objects_dir && path.is_dir() {
                dirs.push_back(path);
            }
        }
    }
    lock(&load.report).absent_feeds = absent;
    (manifests, complete)
}

/// From the first object that needs deriving, since that can change what follows it.
fn steps(load: &Load, feed: &str, objects: &[Arc<Object>]) -> Steps {
    let first =
        objects.iter().position(|object| load.needs_deriving(object)).unwrap_or(objects.len());
    let held = load.outbox.held().iter().filter(|entry| entry.feed == feed).count().min(first);
    let passed_over = objects[..first].iter().filter(|it| it.passed_over.load(Relaxed)).count();
    let mut report = lock(&load.report);
    report.skip(Skip::Held, held as u64);
    report.skip(Skip::AlreadyLoaded, first.saturating_sub(held + passed_over) as u64);

    // A successor may still fill the last gaps. Should one come after all, they are retracted.
    let is_overdue = |newest: &Manifest| {
        let lasted_ns = newest.end_ns.saturating_sub(newest.start_ns);
        wall_ns().saturating_sub(newest.end_ns) > (2 * lasted_ns).clamp(10 * SECOND, 600 * SECOND)
    };
    let ended = load.settings.poll_interval.is_none()
        || objects.last().is_some_and(|it| is_overdue(it.manifest()));
    objects[first..].iter().cloned().map(Some).chain(ended.then_some(None)).collect()
}

/// Forgets objects that are gone, but for those whose state a later one starts from.
pub(super) fn compact(load: &Load) {
    let Some(fingerprints) = lock(&load.report).fingerprints.take() else { return };
    let (objects, settled) =
        (load.work.objects(), load.work.is_idle() && load.outbox.held().is_empty());
    let Some((mut ledger, receipts)) = load.outbox.ledger().zip(load.outbox.receipts.as_ref())
    else {
        return;
    };
    let mut wanted: HashSet<_> =
        objects.iter().map(|it| it.manifest().object_key.clone()).collect();
    let before = |object: &Arc<Object>| {
        ledger.chain(&object.manifest().feed, ..object.input.order()).next_back()
    };
    let feeds: HashSet<_> = ledger.entries().map(|entry| &entry.feed).collect();
    let last = feeds.into_iter().filter_map(|feed| ledger.chain(feed, ..).next_back());
    wanted.extend(
        objects.iter().filter_map(before).chain(last).map(|entry| entry.object_key.clone()),
    );
    let is_scanned =
        |entry: &Entry| load.settings.feeds.as_ref().is_none_or(|it| it.contains(&entry.feed));

    let mut tidy = || {
        let gone = ledger.entries().filter_map(|it| Some((it, it.derived.as_ref()?)));
        let gone: Vec<_> = gone
            .filter(|(it, _)| is_scanned(it) && !wanted.contains(&it.object_key))
            .map(|(_, it)| it.receipt.clone())
            .collect();
        ledger.compact(|entry| !is_scanned(entry) || wanted.contains(&entry.object_key))?;
        // While a deriver is at work, a receipt that no entry names may be about to have one.
        let named: HashSet<_> =
            ledger.entries().filter_map(|it| it.derived.as_ref()).map(|it| &*it.receipt).collect();
        let is_stray = |name: &String| match name.strip_prefix(DAMAGED) {
            Some(fingerprint) => !fingerprints.contains(fingerprint),
            None => settled && name.starts_with(OBJECT) && !named.contains(&**name),
        };
        let strays = receipts.names()?.into_iter().filter(is_stray);
        strays.chain(gone).try_for_each(|name| durable::remove(&receipts.path(&name)).map(drop))
    };
    tidy().unwrap_or_else(|error| load.fault(Fault::Ledger, error));
}
