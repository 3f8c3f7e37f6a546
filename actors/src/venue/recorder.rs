//! The graph of `venue record`: a reader and a writer before the archive's usual actors.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use dz_runtime::{ActorSpec, ActorState, Context, Supervisor, SystemClock, wall_ns};
use dz_storage::Kind;
use dz_storage::staging::{FeedDirs, Listing, RunId};
use dz_storage::venue::Header;
use flume::RecvTimeoutError;

use super::intake::{Intake, Stamped};
use super::writer::{Counts, Writer};
use crate::archive::Archive;
use crate::recorder::archive_mode::{SHUTDOWN_LIMIT, archive_actors, take_over};
use crate::recorder::{Stage, lock_dir};
use crate::{ArchiveSettings, Placement, lock};

const TURN: Duration = Duration::from_millis(100);
/// After the end of the input, nobody is waiting for the process to go.
const BACKLOG_LIMIT: Duration = Duration::from_secs(3600);

/// Archives each line of its input as one message.
pub struct VenueRecorder {
    supervisor: Supervisor,
    archive: Arc<Archive>,
    intake: Arc<Intake>,
    counts: Arc<Counts>,
    /// The reader and the writer.
    first_actors: Vec<Arc<ActorState>>,
    _locks: [File; 2],
}

/// A run's totals.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub archived: u64,
    pub lost: u64,
    pub published: u64,
    pub evicted: u64,
    /// The input was read without an error, and no segment is left for the next run.
    pub is_finished: bool,
}

impl VenueRecorder {
    /// `header` has one connection. Whatever an earlier run left in staging is published first.
    pub fn start(header: Header, settings: &ArchiveSettings, input: File) -> anyhow::Result<Self> {
        header.encode()?;
        let (staging, completed) = (&settings.staging_dir, &settings.completed_dir);
        let _locks = [lock_dir("directory", staging)?, lock_dir("directory", completed)?];
        let dirs =
            FeedDirs { kind: Kind::Upstream, ..FeedDirs::new(staging, completed, &header.feed) };
        let mut run = RunId(wall_ns());
        take_over(&dirs, &mut run)?;
        let archive = Archive::new(settings, run, vec![(header.feed.clone(), dirs, 1)]);
        let (intake, counts) = (Arc::<Intake>::default(), Arc::<Counts>::default());
        let (mut supervisor, (sender, reads)) = (Supervisor::new(SystemClock), flume::unbounded());

        let shared = intake.clone();
        supervisor.spawn(Stage::Link as usize, ActorSpec::new("reader", &[]), move |context| {
            shared.run(&input, &sender, &context.stop);
            Ok(())
        })?;
        let (mut writer, shared) =
            (Writer::new(archive.clone(), header, counts.clone()), intake.clone());
        supervisor.spawn(
            Stage::Capture as usize,
            ActorSpec::new("writer", &[]),
            move |context| {
                write(&mut writer, (&reads, &shared), context);
                Ok(())
            },
        )?;
        let first_actors = supervisor.actors().to_vec();
        // With the same CPUs for both, compression gives way to reading.
        let cpus = dz_runtime::cpus::allowed()?;
        let placement =
            Placement { capture_cpus: cpus.clone(), archive_cpus: cpus, feeds: Vec::new() };
        for (stage, spec, mut step) in archive_actors(&placement, &archive) {
            let archive = archive.clone();
            supervisor.spawn(stage as usize, spec, move |context| {
                step(&archive, context);
                Ok(())
            })?;
        }
        Ok(Self { supervisor, archive, intake, counts, first_actors, _locks })
    }

    /// The input has ended.
    pub fn has_ended(&self) -> bool {
        !self.first_actors[0].is_running()
    }

    /// Ends the open segment now.
    pub fn rotate(&self) {
        self.archive.rotate();
    }

    /// Writes what has arrived, and publishes it. Before the input's end, that has 30 seconds.
    pub fn stop(self) -> Summary {
        let deadline =
            Instant::now() + if self.has_ended() { BACKLOG_LIMIT } else { SHUTDOWN_LIMIT };
        self.supervisor.shut_down(|_| {
            self.archive.capture_ended.store(!self.first_actors[1].is_running(), Release);
            deadline.max(Instant::now() + TURN)
        });
        let (feed, lost) = (&self.archive.feeds[0], self.counts.lost.load(Relaxed));
        let report = lock(&feed.report).clone();
        let is_published = Listing::of(&feed.dirs.staging).is_ok_and(|it| it.pending.is_empty());
        Summary {
            archived: self.counts.received.load(Relaxed).saturating_sub(lost),
            lost,
            published: report.published,
            evicted: report.evicted,
            is_finished: is_published && !self.intake.failed.load(Relaxed),
        }
    }
}

/// Ends when the reader has.
fn write(
    writer: &mut Writer,
    (reads, intake): (&flume::Receiver<Stamped>, &Intake),
    context: &Context,
) {
    let mut settled = Instant::now();
    loop {
        context.fault_point();
        match reads.recv_timeout(TURN) {
            Ok(read) => {
                intake.backlog.fetch_sub(read.weight(), Relaxed);
                writer.take(&read);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return writer.finish(),
        }
        if reads.is_empty() || settled.elapsed() >= TURN {
            writer.settle();
            settled = Instant::now();
        }
    }
}
