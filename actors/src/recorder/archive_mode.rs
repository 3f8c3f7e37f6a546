//! Archive mode's part of the record graph.

use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use dz_runtime::{ActorSpec, Context, wall_ns};
use dz_storage::durable;
use dz_storage::staging::{ChainEnd, FeedDirs, Listing, RunId};

use super::{Assignment, Claimed, Joined, Recorder, Stage};
use crate::archive::{self, Archive, PartWriter, Rotator};
use crate::board::{Board, Store};
use crate::capture::{self, Now};
use crate::{Placement, Settings};

/// What is still uncompressed after this is left to the next run.
pub(crate) const SHUTDOWN_LIMIT: Duration = Duration::from_secs(29);

impl Recorder {
    /// Archive mode. Returns once every feed whose device is up is being captured.
    pub fn start(settings: &Settings) -> anyhow::Result<Self> {
        let (placement, mut run) = (Placement::of(settings)?, RunId(wall_ns()));
        let dirs = [
            ("archive.staging_dir", &*settings.archive.staging_dir),
            ("archive.completed_dir", &settings.archive.completed_dir),
        ];
        let (claimed, mut feeds, mut resumed) =
            (Claimed::take(settings, &dirs)?, Vec::new(), Vec::new());
        for (feed, rings) in settings.feeds.iter().zip(&placement.feeds) {
            let dirs = settings.archive.dirs(feed);
            resumed.push(take_over(&dirs, &mut run)?);
            feeds.push((feed.spec.clone(), dirs, rings.len()));
        }
        let (archive, joined) = (
            Archive::new(&settings.archive, run, feeds),
            Joined::open(settings, &placement, run, &resumed)?,
        );
        for (feed, _) in archive.feeds.iter().zip(resumed).filter(|(_, resumed)| !resumed) {
            // So that a kill before the first object still leaves a time to be blind from.
            drop(feed.dirs.set_chain_end(&ChainEnd { last: None, until_ns: run.0 }));
        }
        Self::assemble(
            (settings, &placement),
            (claimed, joined),
            (run, Store::Archive(archive.clone())),
            |recorder, assignments| {
                for (spec, assignment) in assignments {
                    recorder.spawn_capture(settings, archive.clone(), spec, assignment)?;
                }
                recorder.spawn_archive(&placement, &archive)
            },
        )
    }

    fn spawn_capture(
        &mut self,
        settings: &Settings,
        archive: Arc<Archive>,
        spec: ActorSpec,
        assignment: Assignment,
    ) -> anyhow::Result<()> {
        let Assignment { mut taps, places } = assignment;
        let header = |(feed, _): &(usize, _)| {
            settings.feeds[*feed].object_header(&settings.identity, settings.capture.mode.framing())
        };
        let (mut headers, buffer) =
            (places.iter().map(header).collect::<Vec<_>>(), settings.capture.buffer);
        self.spawn(Stage::Capture, spec, move |_, context| {
            let mut writers = Vec::new();
            for ((tap, header), (feed, ring)) in taps.iter_mut().zip(&mut headers).zip(&places) {
                let mut writer = PartWriter::new(&archive, *feed, *ring, header)?;
                // The rings outlive a failure, but what was on its way to the disk does not.
                if context.state.restarts() > 0 {
                    tap.lost_since(writer.start_afresh(), Now::read());
                }
                writers.push(writer);
            }
            capture::run(&mut taps, writers, buffer, context)
        })
    }

    fn spawn_archive(
        &mut self,
        placement: &Placement,
        archive: &Arc<Archive>,
    ) -> anyhow::Result<()> {
        archive_actors(placement, archive).into_iter().try_for_each(|(stage, spec, mut step)| {
            let archive = archive.clone();
            self.spawn(stage, spec, move |_, context| {
                step(&archive, context);
                Ok(())
            })
        })
    }
}

type Step = Box<dyn FnMut(&Archive, &Context) + Send>;

/// Those that take a sealed segment of either kind to a published object.
pub(crate) fn archive_actors(
    placement: &Placement,
    archive: &Arc<Archive>,
) -> Vec<(Stage, ActorSpec, Step)> {
    let placed = |name: &str| ActorSpec::new(name, &placement.archive_cpus);
    let heavy = |name: &str| ActorSpec { gives_way: placement.shares_a_cpu(), ..placed(name) };
    let (mut rotator, compressors) = (Rotator::new(archive.clone()), placement.compressors());
    let mut actors: Vec<(Stage, ActorSpec, Step)> = vec![
        (Stage::Cutting, placed("rotator"), Box::new(move |_, context| rotator.run(context))),
        (Stage::Pipeline, heavy("hasher"), Box::new(archive::hash)),
        (Stage::Pipeline, placed("manifest"), Box::new(archive::publish)),
    ];
    for index in 0..compressors {
        let step = move |archive: &Archive, context: &Context| {
            archive::compress(archive, compressors, context)
        };
        actors.push((Stage::Pipeline, heavy(&format!("compressor-{index}")), Box::new(step)));
    }
    actors
}

/// Called as each stage after capture is stopped. Returns how long shutdown may take.
pub(super) fn winding_down(board: &Board, archive: &Archive) -> Duration {
    let capturing = board.capture_actors().any(|it| it.is_running());
    archive.capture_ended.store(!capturing, Release);
    SHUTDOWN_LIMIT
}

/// The quiet time since each feed's last object was watched too, so it is not blind.
pub(super) fn watched_until(archive: &Archive, until_ns: u64) {
    for feed in &archive.feeds {
        let all_published = Listing::of(&feed.dirs.staging).is_ok_and(|it| it.pending.is_empty());
        if let Some(end) =
            feed.dirs.chain_end().filter(|_| all_published && feed.cuts.is_complete())
        {
            drop(
                feed.dirs.set_chain_end(&ChainEnd { until_ns: until_ns.max(end.until_ns), ..end }),
            );
        }
    }
}

/// Prepares a feed's directories, and raises `run` above the runs found there. True if the feed
/// was recorded before.
pub(crate) fn take_over(dirs: &FeedDirs, run: &mut RunId) -> anyhow::Result<bool> {
    // The rotator makes them once there is room. Without them, no earlier run can be carried on.
    if durable::if_room(dirs.create())?.is_none() {
        return Ok(false);
    }
    let listing = Listing::of(&dirs.staging)?;
    listing.litter.iter().try_for_each(|path| durable::remove(path).map(drop))?;
    let (mut end, known) = dirs.chain_end().map_or((None, false), |end| (Some(end), true));
    if !known {
        end = dirs.chain_end_of_objects()?;
        // On a full disk the predecessor goes unnamed, which readers take as a break.
        end.as_ref().inspect(|end| drop(dirs.set_chain_end(end)));
    }
    // Readers order runs by their ids, so a clock that was set back must not lower one.
    let published = end.as_ref().and_then(|end| RunId::parse(&end.last.as_ref()?.run_id));
    let earlier = listing.pending.last().map(|it| it.segment.run).max(published);
    *run = earlier.map_or(*run, |it| RunId(run.0.max(it.0.saturating_add(1))));
    Ok(end.is_some() || !listing.pending.is_empty())
}
