//! Everything that the actors publish about themselves, for metrics, status and the summary.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use dz_runtime::ActorState;
use dz_storage::staging::RunId;
use dz_wire::Identity;

use crate::archive::Archive;
use crate::capture::{LinkReport, TapReport};
use crate::{CaptureMode, FeedSettings, lock};

pub(crate) struct Board {
    pub identity: Identity,
    pub mode: CaptureMode,
    /// Also the time that it started.
    pub run: RunId,
    pub feeds: Vec<FeedBoard>,
    pub store: Store,
    /// Set once all have been started.
    pub actors: OnceLock<Vec<Arc<ActorState>>>,
}

/// Where the datagrams go.
pub(crate) enum Store {
    Archive(Arc<Archive>),
    #[cfg(feature = "rows")]
    Inline(Vec<Arc<crate::inline::InlineFeed>>),
}

impl Store {
    pub fn archive(&self) -> Option<&Archive> {
        match self {
            Self::Archive(archive) => Some(archive),
            #[cfg(feature = "rows")]
            Self::Inline(_) => None,
        }
    }

    pub fn rotate(&self) {
        match self {
            Self::Archive(archive) => archive.rotate(),
            #[cfg(feature = "rows")]
            Self::Inline(feeds) => feeds.iter().for_each(|feed| feed.rotate()),
        }
    }

    pub fn is_writable(&self, feed: usize) -> bool {
        match self {
            Self::Archive(archive) => {
                let mut writers = archive.feeds[feed].writers.iter();
                writers
                    .all(|writer| writer.errno.load(Relaxed) == 0 && !writer.stalled.load(Relaxed))
                    && archive.free_bytes.load(Relaxed) > 0
            }
            #[cfg(feature = "rows")]
            Self::Inline(feeds) => feeds[feed].is_writable(),
        }
    }

    /// When, in Unix nanoseconds, and what.
    pub fn last_fault(&self, feed: usize) -> Option<(u64, String)> {
        match self {
            Self::Archive(archive) => lock(&archive.feeds[feed].report).last_fault.clone(),
            #[cfg(feature = "rows")]
            Self::Inline(feeds) => feeds[feed].last_fault(),
        }
    }
}

pub(crate) struct FeedBoard {
    pub settings: FeedSettings,
    pub link: Arc<LinkReport>,
    pub taps: Vec<Arc<Mutex<TapReport>>>,
}

impl FeedBoard {
    /// Copies, so that no lock is held while they are read.
    pub fn taps(&self) -> Vec<TapReport> {
        self.taps.iter().map(|tap| lock(tap).clone()).collect()
    }
}

impl Board {
    pub fn actors(&self) -> &[Arc<ActorState>] {
        self.actors.get().map_or(&[], Vec::as_slice)
    }

    pub fn capture_actors(&self) -> impl Iterator<Item = &Arc<ActorState>> {
        self.actors().iter().filter(|actor| actor.spec.name.starts_with("capture-"))
    }

    /// What keeps the process from being healthy.
    pub fn unhealthy(&self) -> Vec<String> {
        let down = self.actors().iter().filter(|actor| !actor.is_running());
        down.map(|actor| format!("actor {} is not running", actor.spec.name)).collect()
    }

    /// What keeps it from recording every feed.
    pub fn unready(&self) -> Vec<String> {
        let mut reasons = self.unhealthy();
        reasons.extend(self.actors.get().is_none().then(|| "starting".to_owned()));
        for (index, FeedBoard { settings, link, .. }) in self.feeds.iter().enumerate() {
            let because = |why| format!("feed {} {why}", settings.spec);
            reasons.extend((!link.joined.load(Relaxed)).then(|| because("is not joined")));
            reasons.extend((!self.store.is_writable(index)).then(|| because("cannot be written")));
        }
        reasons
    }
}

/// The time that the blindest ring has been blind, the present interval included.
pub(crate) fn blind_seconds(taps: &[TapReport]) -> f64 {
    let now_ns = dz_runtime::wall_ns();
    let of = |tap: &TapReport| {
        tap.blind_ns + tap.blind_since_ns.map_or(0, |since| now_ns.saturating_sub(since))
    };
    taps.iter().map(of).max().unwrap_or(0) as f64 / 1e9
}
