//! Everything that the actors publish about themselves, for metrics, status and the summary.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use dz_runtime::ActorState;
use dz_wire::Identity;

use crate::archive::Archive;
use crate::capture::{LinkReport, TapReport};
use crate::{CaptureMode, FeedSettings, lock};

pub(crate) struct Board {
    pub identity: Identity,
    pub mode: CaptureMode,
    pub started_ns: u64,
    pub feeds: Vec<FeedBoard>,
    pub archive: Arc<Archive>,
    /// Set once all have been started.
    pub actors: OnceLock<Vec<Arc<ActorState>>>,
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

    pub fn is_writable(&self, feed: usize) -> bool {
        let mut writers = self.archive.feeds[feed].writers.iter();
        writers.all(|writer| writer.errno.load(Relaxed) == 0 && !writer.stalled.load(Relaxed))
            && self.archive.free_bytes.load(Relaxed) > 0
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
            reasons.extend((!self.is_writable(index)).then(|| because("cannot be written")));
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
