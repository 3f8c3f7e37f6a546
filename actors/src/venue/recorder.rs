//! The graph of `venue record`: a reader and a writer before the archive's usual actors.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use dz_runtime::{ActorSpec, ActorState, Supervisor, mailbox};
use dz_storage::Kind;
use dz_storage::venue::Header;

use super::intake::{Intake, READS_MAX};
use super::writer::{Counts, Writer};
use crate::archive::{Archive, FeedRun, FeedStore, Runs};
use crate::recorder::{SHUTDOWN_LIMIT, Stage};
use crate::{ArchiveSettings, Placement, lock};

const LAST_MOMENT: Duration = Duration::from_millis(100);
/// After the end of the input, nobody is waiting for the process to go.
const BACKLOG_LIMIT: Duration = Duration::from_secs(3600);

/// Archives each line of its input as one message.
pub struct VenueRecorder {
    supervisor: Supervisor,
    feed: Arc<FeedStore>,
    run: Arc<FeedRun>,
    counts: Arc<Counts>,
    reader: Arc<ActorState>,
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
        let (mut supervisor, cpus) = (Supervisor::default(), dz_runtime::cpus::allowed()?);
        let placement =
            Placement { capture_cpus: cpus.clone(), archive_cpus: cpus, feeds: Vec::new() };
        let archive = Archive::start(settings, &placement, Runs::OnThreads, &mut supervisor)?;
        let (feed, run) = archive.begin_run(&header.feed, Kind::Upstream, 1, "")?;
        let (counts, (to_writer, reads)) = (Arc::<Counts>::default(), mailbox(READS_MAX));
        let writer = Writer::new(archive, feed.clone(), run.clone(), header, counts.clone(), reads);
        supervisor.spawn(ActorSpec::new("writer", Stage::Capture as usize), writer)?;
        let intake = Intake { input, to_writer, counts: counts.clone() };
        let reader = supervisor.spawn(ActorSpec::new("reader", Stage::Link as usize), intake)?;
        Ok(Self { supervisor, feed, run, counts, reader })
    }

    /// The input has ended.
    pub fn has_ended(&self) -> bool {
        !self.reader.is_running()
    }

    /// Ends the open segment now.
    pub fn rotate(&self) {
        self.run.rotate();
    }

    /// Writes what has arrived, and publishes it. Before the input's end, that has 30 seconds.
    pub fn stop(mut self) -> Summary {
        let deadline =
            Instant::now() + if self.has_ended() { BACKLOG_LIMIT } else { SHUTDOWN_LIMIT };
        let deadline = |_| deadline.max(Instant::now() + LAST_MOMENT);
        if self.supervisor.stop(|spec| spec.stage <= Stage::Capture as usize, deadline).is_empty() {
            self.run.end();
        }
        self.supervisor.stop(|_| true, deadline);
        let (report, lost) = (lock(&self.feed.report).clone(), self.counts.lost.load(Relaxed));
        Summary {
            archived: self.counts.received.load(Relaxed).saturating_sub(lost),
            lost,
            published: report.published,
            evicted: report.evicted,
            is_finished: self.feed.is_all_published() && !self.counts.read_failed.load(Relaxed),
        }
    }
}
