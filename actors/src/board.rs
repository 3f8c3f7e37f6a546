//! Everything that the actors publish about themselves, for metrics, status and the summary.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use dz_runtime::ActorState;
use dz_storage::staging::RunId;
use dz_wire::{Identity, PortRole, SECOND};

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

    /// Each port that is configured.
    pub fn ports(&self, now_ns: u64) -> Vec<PortStatus> {
        let joined_ns = self.link.joined_ns.load(Relaxed);
        let status = |&(role, port): &(PortRole, u16)| {
            let of_tap = |tap: &Arc<_>| {
                lock::<TapReport>(tap).health.counters.roles[role as usize].latest_ns
            };
            let latest_ns = self.taps.iter().map(of_tap).max().filter(|ns| *ns > 0);
            let is_recent = |ns: u64| now_ns.saturating_sub(ns) < silence_limit_ns(role);
            let is_receiving = latest_ns.is_some_and(is_recent);
            let has_had_time =
                latest_ns >= Some(joined_ns) || now_ns.saturating_sub(joined_ns) >= FIRST_WITHIN_NS;
            let is_overdue = !is_receiving && has_had_time;
            PortStatus { role, port, latest_ns, is_receiving, is_overdue }
        };
        self.settings.ports.iter().map(status).collect()
    }
}

/// How long a subscription may take to bring a port's first datagram.
const FIRST_WITHIN_NS: u64 = 30 * SECOND;

/// Twice the longest heartbeat interval in use, or twice the specs' snapshot cycle.
fn silence_limit_ns(role: PortRole) -> u64 {
    if role == PortRole::Snapshot { 30 * SECOND } else { 10 * SECOND }
}

pub(crate) struct PortStatus {
    pub role: PortRole,
    pub port: u16,
    pub latest_ns: Option<u64>,
    pub is_receiving: bool,
    /// It is not, and has been before, or has had time to be.
    pub is_overdue: bool,
}

/// The ports that a live publisher would have been heard on by now. Mktdata gets no time to start
/// once another port is heard, since the feed is of no use without it.
fn silent(ports: &[PortStatus]) -> impl Iterator<Item = &PortStatus> {
    let any_is_heard = ports.iter().any(|it| it.is_receiving);
    ports.iter().filter(move |it| {
        it.is_overdue || (it.role == PortRole::Mktdata && any_is_heard && !it.is_receiving)
    })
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
    pub fn problems(&self) -> Vec<String> {
        let mut reasons = self.unhealthy();
        reasons.extend(self.actors.get().is_none().then(|| "starting".to_owned()));
        for (index, FeedBoard { settings, link, .. }) in self.feeds.iter().enumerate() {
            let because = |why| format!("feed {} {why}", settings.spec);
            reasons.extend((!link.is_joined()).then(|| because("is not joined")));
            reasons.extend((!self.store.is_writable(index)).then(|| because("cannot be written")));
        }
        reasons
    }

    /// Those, and each port that is silent.
    pub fn unready(&self) -> Vec<String> {
        let mut reasons = self.problems();
        for feed in self.feeds.iter().filter(|feed| feed.link.is_joined()) {
            let spec = &feed.settings.spec;
            for PortStatus { role, port, .. } in silent(&feed.ports(dz_runtime::wall_ns())) {
                reasons.push(format!("feed {spec} hears nothing on its {role} port, {port}"));
            }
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
