//! The part of the graph behind capture, which differs between archive mode and inline mode.

use std::sync::Arc;

use dz_runtime::{ActorSpec, Mailbox, Place, Supervisor};
use dz_storage::Kind;
use dz_storage::staging::RunId;

use super::Stage;
use crate::archive::{Archive, ChunkWriter, Runs};
use crate::board::Store;
use crate::capture::{Capture, Output, Pipe, PipeControl, Tap};
use crate::{FeedSettings, Placement, Settings};
#[cfg(feature = "rows")]
use crate::{dir_lock::DirLock, inline};

/// Each has the mailbox of every capture actor.
pub(super) enum Mode {
    Archive {
        archive: Arc<Archive>,
        captures: Vec<Mailbox<Pipe<ChunkWriter>>>,
    },
    #[cfg(feature = "rows")]
    Inline {
        settings: inline::InlineSettings,
        sink: Arc<dyn dz_sinks::RowSink>,
        captures: Vec<Mailbox<Pipe<inline::BatchWriter>>>,
        _lock: DirLock,
    },
}

/// Gives one ring's tap, with its output, to its capture actor.
pub(super) type Connect = Box<dyn FnOnce(Tap, Arc<PipeControl>) -> anyhow::Result<()> + Send>;

/// A feed's place behind capture, which nothing has been sent to yet.
pub(super) struct Destination {
    pub store: Store,
    pub run: RunId,
    /// The feed was recorded before, so the time since is blind.
    pub is_resumed: bool,
    pub rings: Vec<Connect>,
}

impl Mode {
    pub fn archive(
        settings: &Settings,
        placement: &Placement,
        supervisor: &mut Supervisor,
    ) -> anyhow::Result<Self> {
        let archive = Archive::start(&settings.archive, placement, Runs::OnCores, supervisor)?;
        Ok(Self::Archive { archive, captures: spawn_captures(settings, placement, supervisor)? })
    }

    #[cfg(feature = "rows")]
    pub fn inline(
        settings: &Settings,
        inline: &inline::InlineSettings,
        sink: Arc<dyn dz_sinks::RowSink>,
        placement: &Placement,
        supervisor: &mut Supervisor,
    ) -> anyhow::Result<Self> {
        let _lock = DirLock::take("inline.spool_dir", &inline.spool_dir)?;
        let captures = spawn_captures(settings, placement, supervisor)?;
        Ok(Self::Inline { settings: inline.clone(), sink, captures, _lock })
    }

    pub fn shared_archive(&self) -> Option<Arc<Archive>> {
        match self {
            Self::Archive { archive, .. } => Some(archive.clone()),
            #[cfg(feature = "rows")]
            Self::Inline { .. } => None,
        }
    }

    pub fn placement(&self, settings: &Settings) -> std::io::Result<Placement> {
        match self {
            Self::Archive { .. } => Placement::of(settings),
            #[cfg(feature = "rows")]
            Self::Inline { .. } => Placement::with_whole_feeds(settings),
        }
    }

    /// Opens the files of the `nth` feed, and starts any actors that are its alone.
    #[cfg_attr(
        not(feature = "rows"),
        expect(unused_variables, reason = "only inline mode has any")
    )]
    pub fn open(
        &self,
        recorder: &Settings,
        nth: usize,
        placement: &Placement,
        supervisor: &mut Supervisor,
    ) -> anyhow::Result<Destination> {
        let (feed @ FeedSettings { spec, .. }, actors) =
            (&recorder.feeds[nth], &placement.feeds[nth]);
        let header = feed.object_header(&recorder.identity, recorder.capture.mode.framing());
        match self {
            Self::Archive { archive, captures } => {
                let config_hash = &recorder.identity.config_hash;
                let (files, run) =
                    archive.begin_run(spec, Kind::Datagrams, actors.len(), config_hash)?;
                let ring = |(ring, actor): (usize, &usize)| {
                    let writer = ChunkWriter::new(archive, &files, &run, ring, header.clone())?;
                    anyhow::Ok(connect(writer, &captures[*actor]))
                };
                let rings = actors.iter().enumerate().map(ring).collect::<anyhow::Result<_>>()?;
                Ok(Destination {
                    run: run.id,
                    is_resumed: run.is_resumed,
                    rings,
                    store: Store::Archive { files, run },
                })
            }
            #[cfg(feature = "rows")]
            Self::Inline { settings, sink, captures, .. } => {
                let (run, count) = (RunId(dz_runtime::wall_ns()), recorder.feeds.len());
                let inline::Opened { feed: shared, poster, state } =
                    inline::InlineFeed::open(settings, spec, count, sink.clone())?;
                let (writer, input) = inline::batches(settings.ring_datagrams, feed.protocol);
                let of_feed = |role, stage, gives_way| ActorSpec {
                    gives_way,
                    group: Some(spec.clone()),
                    ..placement.beside_capture(&format!("{role}-{spec}"), stage)
                };
                let is_resumed = state.is_some();
                let windows =
                    inline::Windows::new(shared.clone(), settings, header, input, state, run);
                let replayer = inline::Replayer::new(shared.clone(), &recorder.identity);
                // What is spooled can wait, and what is captured cannot.
                supervisor.spawn(of_feed("deriver", Stage::Cutting, false), windows)?;
                supervisor.spawn(of_feed("poster", Stage::Poster, true), poster)?;
                supervisor.spawn(of_feed("replayer", Stage::Pipeline, true), replayer)?;
                let rings = vec![connect(writer, &captures[actors[0]])];
                Ok(Destination { store: Store::Inline(shared), run, is_resumed, rings })
            }
        }
    }
}

fn connect<O: Output>(output: O, capture: &Mailbox<Pipe<O>>) -> Connect {
    let capture = capture.clone();
    Box::new(move |tap, control| {
        let offered = capture.offer(Pipe::new(tap, output, control));
        offered.map_err(|_| anyhow::anyhow!("a capture actor takes no more rings"))
    })
}

fn spawn_captures<O: Output>(
    settings: &Settings,
    placement: &Placement,
    supervisor: &mut Supervisor,
) -> anyhow::Result<Vec<Mailbox<Pipe<O>>>> {
    let spawn = |(nth, cpu): (usize, &usize)| {
        let (capture, mailbox) = Capture::new(settings.capture.buffer);
        let spec = ActorSpec::new(format!("capture-{nth}"), Stage::Capture as usize);
        supervisor.spawn(ActorSpec { place: Place::FirstOnCore(*cpu), ..spec }, capture)?;
        Ok(mailbox)
    };
    placement.capture_cpus.iter().enumerate().map(spawn).collect()
}
