//! Starts feeds, whether at the start or on a reload.

use std::sync::Arc;

use dz_runtime::ActorSpec;

use super::mode::{Connect, Destination};
use super::{Recorder, Stage};
use crate::board::FeedBoard;
use crate::capture::{Link, PipeControl, Tap, Watched};
use crate::{Placement, lock};

pub(super) struct RunningFeed {
    pub board: Arc<FeedBoard>,
    pub watched: Watched,
    /// One for each ring.
    pub pipes: Vec<Arc<PipeControl>>,
    /// A reload has told it to stop.
    pub is_stopping: bool,
}

impl RunningFeed {
    pub fn spec(&self) -> &str {
        &self.board.settings.spec
    }

    pub fn has_drained(&self) -> bool {
        self.pipes.iter().all(|pipe| pipe.has_ended())
    }
}

/// A feed that has its files, and has not joined.
pub(super) struct NewFeed {
    pub running: RunningFeed,
    link: Link,
    rings: Vec<(Tap, Connect)>,
    started_ns: u64,
    is_resumed: bool,
}

impl NewFeed {
    /// Joins it, and has it captured. If it cannot join, it is blind until its link succeeds.
    fn join(mut self) -> (RunningFeed, Link, anyhow::Result<()>) {
        let mut outcome = self.link.check();
        for ((mut tap, connect), control) in self.rings.into_iter().zip(&self.running.pipes) {
            if self.is_resumed || !self.link.is_attached() {
                tap.blind_from(self.started_ns);
            }
            outcome = outcome.and(connect(tap, control.clone()));
        }
        (self.running, self.link, outcome)
    }
}

impl Recorder {
    /// The feeds of the settings that are not running. Each fails alone.
    pub(super) fn prepare_missing(
        &mut self,
        placement: &Placement,
    ) -> Vec<anyhow::Result<NewFeed>> {
        let is_missing =
            |nth: &usize| self.feeds.iter().all(|it| it.spec() != self.settings.feeds[*nth].spec);
        let missing = Vec::from_iter((0..self.settings.feeds.len()).filter(is_missing));
        missing.into_iter().map(|nth| self.prepare(nth, placement)).collect()
    }

    fn prepare(&mut self, nth: usize, placement: &Placement) -> anyhow::Result<NewFeed> {
        let Self { settings, mode, supervisor, hooks, .. } = self;
        let feed = &settings.feeds[nth];
        let (link, taps) =
            Link::new(feed, &settings.capture, placement.ring_cpus(nth), hooks.clone())?;
        let Destination { store, run, is_resumed, rings } =
            mode.open(settings, nth, placement, supervisor)?;
        let board = Arc::new(FeedBoard {
            settings: feed.clone(),
            run,
            link: link.report.clone(),
            taps: taps.iter().map(Tap::shared_report).collect(),
            store,
        });
        let (watched, pipes) = (Watched::of(&link), taps.iter().map(|_| Arc::default()).collect());
        let running = RunningFeed { board, watched, pipes, is_stopping: false };
        let rings = taps.into_iter().zip(rings).collect();
        Ok(NewFeed { running, link, rings, started_ns: run.0, is_resumed })
    }

    /// Returns once each whose device is up is being captured, with the first error if any.
    pub(super) fn launch(
        &mut self,
        new: Vec<NewFeed>,
        placement: &Placement,
    ) -> anyhow::Result<()> {
        // Together, since the kernel takes tens of milliseconds to make a ring.
        let joined = std::thread::scope(|scope| {
            let threads = Vec::from_iter(new.into_iter().map(|feed| scope.spawn(|| feed.join())));
            Vec::from_iter(threads.into_iter().map(|it| it.join().expect("joining does not panic")))
        });
        let mut outcome = Ok(());
        for (running, link, has_joined) in joined {
            let spec = placement.beside_capture(&format!("link-{}", running.spec()), Stage::Link);
            let spec = ActorSpec { group: Some(running.spec().into()), ..spec };
            outcome = outcome.and(has_joined).and(self.supervisor.spawn(spec, link).map(drop));
            self.feeds.push(running);
        }
        self.show_feeds();
        outcome
    }

    /// In the order of the settings.
    pub(super) fn show_feeds(&mut self) {
        let order = &self.settings.feeds;
        self.feeds.sort_by_cached_key(|feed| order.iter().position(|it| it.spec == feed.spec()));
        *lock(&self.board.feeds) = self.feeds.iter().map(|it| it.board.clone()).collect();
    }
}
