//! Takes new settings while recording. Only the feeds that they change are stopped.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use dz_runtime::ActorSpec;

use super::feeds::RunningFeed;
use super::{FeedSummary, Recorder, Stage};
use crate::{Settings, lock};

/// For a feed's rings to be drained, and then again for its own actors to end.
const STOP_LIMIT: Duration = Duration::from_secs(8);
const PUBLICATION_LIMIT: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(2);

/// What a reload did, by the feeds' names.
#[derive(Clone, Debug, Default)]
pub struct Reloaded {
    pub added: Vec<String>,
    pub changed: Vec<String>,
    pub removed: Vec<String>,
    /// Of the runs that it ended.
    pub summaries: Vec<FeedSummary>,
}

impl fmt::Display for Reloaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [added, changed, removed] =
            [&self.added, &self.changed, &self.removed].map(|it| it.join(", "));
        write!(f, "added=[{added}] changed=[{changed}] removed=[{removed}]")
    }
}

impl Recorder {
    /// What `POST /reload` does. It is called on the admin endpoint's thread, and may block.
    pub fn serve_reloads(
        &self,
        reload: impl Fn() -> Result<Reloaded, String> + Send + Sync + 'static,
    ) {
        self.board.reload.get_or_init(|| Box::new(reload));
    }

    /// For the metrics, since a file can be refused before [`Self::reload`] sees it.
    pub fn report_reload(&self, has_succeeded: bool) {
        self.board.reload_failed.store(!has_succeeded, Relaxed);
    }

    /// The key of a setting that `new` changes and that only a restart can.
    pub fn needs_restart(&self, new: &Settings) -> Option<&'static str> {
        let old = &self.settings;
        let keys = [
            ("site", old.identity.site == new.identity.site),
            ("recorder", old.identity.recorder == new.identity.recorder),
            ("env", old.identity.env == new.identity.env),
            ("capture.mode", old.capture.mode == new.capture.mode),
            ("capture.buffer", old.capture.buffer == new.capture.buffer),
            ("capture.cpus", old.capture.cpus == new.capture.cpus),
            ("archive.staging_dir", old.archive.staging_dir == new.archive.staging_dir),
            ("archive.completed_dir", old.archive.completed_dir == new.archive.completed_dir),
            ("archive.cpus", old.archive.cpus == new.archive.cpus),
            ("metrics.listen_addr", old.metrics_addr == new.metrics_addr),
            ("admin.listen_addr", old.admin.addr() == new.admin.addr()),
        ];
        keys.into_iter().find(|(_, is_same)| !is_same).map(|(key, _)| key)
    }

    /// Adds, changes and removes feeds. A changed feed begins a new run, and is blind in between.
    /// After an error, a later call does what is left.
    pub fn reload(&mut self, settings: &Settings) -> anyhow::Result<Reloaded> {
        if let Some(key) = self.needs_restart(settings) {
            return Err(anyhow!("{key} can be changed only by a restart"));
        }
        let placement = self.mode.placement(settings)?;
        let mut done = Reloaded::default();
        for feed in &mut self.feeds {
            feed.is_stopping |= !settings.feeds.contains(&feed.board.settings);
            let stays = settings.feeds.iter().any(|it| it.spec == feed.spec());
            let list = if stays { &mut done.changed } else { &mut done.removed };
            list.extend(feed.is_stopping.then(|| feed.spec().to_owned()));
        }
        let is_new = |spec: &String| self.feeds.iter().all(|it| it.spec() != spec);
        done.added = settings.feeds.iter().map(|it| it.spec.clone()).filter(is_new).collect();

        self.settings = settings.clone();
        *lock(&self.board.identity) = settings.identity.clone();
        *lock(&self.board.token) = settings.admin.token.clone();
        self.board.archive.iter().for_each(|archive| archive.limits.set(&settings.archive));
        done.summaries = self.stop_feeds();
        self.feeds.iter().for_each(|feed| feed.board.store.reloaded(settings));

        let (mut new, mut outcome) = (Vec::new(), Ok(()));
        for prepared in self.prepare_missing(&placement) {
            outcome = outcome.and(prepared.map(|feed| new.push(feed)));
        }
        let feeds = self.feeds.iter().chain(new.iter().map(|it| &it.running));
        // It empties its mailbox ten times a second.
        self.to_host_watch.hint(feeds.map(|it| it.watched.clone()).collect());
        outcome.and(self.launch(new, &placement))?;
        match self.feeds.iter().find(|it| it.is_stopping) {
            Some(feed) => Err(anyhow!(
                "feed {} is stopped, and cannot finish writing; reload again once its disk works",
                feed.spec()
            )),
            None => Ok(done),
        }
    }

    /// Stops those that are to stop, and forgets the ones that manage to.
    fn stop_feeds(&mut self) -> Vec<FeedSummary> {
        let is_of = |feeds: &[RunningFeed], spec: &ActorSpec| {
            feeds.iter().any(|it| it.is_stopping && spec.group.as_deref() == Some(it.spec()))
        };
        let (deadline, asked_ns) = (Instant::now() + STOP_LIMIT, dz_runtime::wall_ns());
        let links =
            |spec: &ActorSpec| spec.stage == Stage::Link as usize && is_of(&self.feeds, spec);
        self.supervisor.stop(links, |_| deadline);
        for feed in self.feeds.iter().filter(|it| it.is_stopping) {
            feed.board.link.joined.store(false, Relaxed);
            feed.pipes.iter().for_each(|pipe| pipe.stop());
        }
        wait_until(deadline, || self.feeds.iter().all(|it| !it.is_stopping || it.has_drained()));

        let stopped =
            Vec::from_iter(self.feeds.extract_if(.., |it| it.is_stopping && it.has_drained()));
        self.show_feeds();
        stopped.iter().for_each(|feed| feed.board.store.capture_ended());
        let deadline = Instant::now() + STOP_LIMIT;
        self.supervisor.stop(
            |spec| is_of(&stopped, spec),
            |stage| {
                stopped.iter().for_each(|feed| _ = feed.board.store.winding_down(stage));
                deadline
            },
        );
        self.hooks.sweep();
        let deadline = Instant::now() + PUBLICATION_LIMIT;
        wait_until(deadline, || stopped.iter().all(|feed| !feed.board.store.is_publishing()));
        let finish = |feed: RunningFeed| {
            feed.board.store.stopped(Some(asked_ns));
            FeedSummary::of(&feed.board)
        };
        stopped.into_iter().map(finish).collect()
    }
}

fn wait_until(deadline: Instant, holds: impl Fn() -> bool) {
    while !holds() && Instant::now() < deadline {
        std::thread::sleep(LOOK_EVERY);
    }
}
