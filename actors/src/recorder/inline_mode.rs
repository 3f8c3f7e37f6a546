//! Inline mode's part of the record graph.

use std::sync::Arc;
use std::time::Duration;

use dz_runtime::{ActorSpec, wall_ns};
use dz_sinks::RowSink;
use dz_storage::staging::RunId;

use super::{Assignment, Claimed, Joined, Recorder, Stage};
use crate::board::Store;
use crate::capture::{self, Now};
use crate::inline::{InlineFeed, InlineSettings, Replayer, Windows, batches};
use crate::load::poster::{Pace, Poster};
use crate::{Placement, Settings};

/// What is not posted by then stays in the spool for the next run.
const POSTING_LIMIT: Duration = Duration::from_secs(10);
const SPOOLING_LIMIT: Duration = Duration::from_secs(25);

impl Recorder {
    /// Inline mode. Of `settings.archive`, only the CPUs are used.
    pub fn start_inline(
        settings: &Settings,
        inline: &InlineSettings,
        sink: Arc<dyn RowSink>,
    ) -> anyhow::Result<Self> {
        inline.check_spools(&settings.feeds)?;
        let (placement, run, count) =
            (Placement::with_whole_feeds(settings)?, RunId(wall_ns()), settings.feeds.len());
        let claimed = Claimed::take(settings, &[("inline.spool_dir", &inline.spool_dir)])?;
        let open =
            |feed: &crate::FeedSettings| InlineFeed::open(inline, &feed.spec, count, sink.clone());
        let (feeds, states): (Vec<_>, Vec<_>) = settings
            .feeds
            .iter()
            .map(open)
            .collect::<anyhow::Result<Vec<_>>>()?
            .into_iter()
            .unzip();
        let joined = Joined::open(
            settings,
            &placement,
            run,
            &states.iter().map(Option::is_some).collect::<Vec<_>>(),
        )?;

        Self::assemble(
            (settings, &placement),
            (claimed, joined),
            (run, Store::Inline(feeds.clone())),
            |recorder, assignments| {
                let (mut writers, inputs): (Vec<_>, Vec<_>) = settings
                    .feeds
                    .iter()
                    .map(|it| batches(inline.ring_datagrams, it.protocol))
                    .map(|(it, input)| (Some(it), input))
                    .unzip();
                for (spec, Assignment { mut taps, places }) in assignments {
                    let mut writers: Vec<_> =
                        places.iter().filter_map(|(feed, _)| writers[*feed].take()).collect();
                    let buffer = settings.capture.buffer;
                    recorder.spawn(Stage::Capture, spec, move |_, context| {
                        // A block that was being read when this failed is skipped.
                        if context.state.restarts() > 0 {
                            taps.iter_mut()
                                .for_each(|tap| tap.lost_since(tap.latest_ns(), Now::read()));
                        }
                        capture::run(&mut taps, writers.iter_mut().collect(), buffer, context)
                    })?;
                }
                for (((feed, state), input), settings_of) in
                    feeds.into_iter().zip(states).zip(inputs).zip(&settings.feeds)
                {
                    let spec = |role| {
                        ActorSpec::new(format!("{role}-{}", feed.spec), &placement.archive_cpus)
                    };
                    let [deriver, replayer, poster] = ["deriver", "replayer", "poster"].map(spec);
                    let header = settings_of
                        .object_header(&settings.identity, settings.capture.mode.framing());
                    let mut windows =
                        Windows::new(feed.clone(), (inline, count), header, input, state, run);
                    recorder
                        .spawn(Stage::Cutting, deriver, move |_, context| windows.run(context))?;
                    // What is spooled can wait, and what is captured cannot.
                    let [replayer, poster] =
                        [replayer, poster].map(|it| ActorSpec { gives_way: true, ..it });
                    let (outbox, mut posting) = (feed.outbox.clone(), Poster::default());
                    recorder.spawn(Stage::Poster, poster, move |_, context| {
                        posting.run(&outbox, context)
                    })?;
                    let mut replaying = Replayer::new(&settings.identity, &feed.spec);
                    recorder.spawn(Stage::Pipeline, replayer, move |_, context| {
                        replaying.run(&feed, context)
                    })?;
                }
                Ok(())
            },
        )
    }
}

/// Called as each stage after capture is stopped. Returns how long shutdown may take.
pub(super) fn winding_down(feeds: &[Arc<InlineFeed>], stage: usize) -> Duration {
    if stage <= Stage::Cutting as usize {
        return SPOOLING_LIMIT;
    }
    feeds.iter().for_each(|feed| feed.outbox.set_pace(Pace::Stopping));
    POSTING_LIMIT
}
