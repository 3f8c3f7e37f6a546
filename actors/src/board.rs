//! Everything that the actors publish about themselves, for metrics, status and the summary.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use dz_runtime::Roster;
use dz_storage::staging::RunId;
use dz_wire::{Identity, PortRole, SECOND};

use crate::archive::Archive;
use crate::capture::{LinkReport, TapReport};
pub(crate) use crate::store::Store;
use crate::{CaptureMode, FeedSettings, Reloaded, lock};

type Reload = Box<dyn Fn() -> Result<Reloaded, String> + Send + Sync>;

pub(crate) struct Board {
    pub identity: Mutex<Identity>,
    /// Without one, the admin endpoint changes nothing.
    pub token: Mutex<Option<String>>,
    pub mode: CaptureMode,
    pub started_ns: u64,
    pub feeds: Mutex<Vec<Arc<FeedBoard>>>,
    /// `None` in inline mode.
    pub archive: Option<Arc<Archive>>,
    pub actors: Roster,
    pub is_stopping: AtomicBool,
    pub reload: OnceLock<Reload>,
    /// The latest did.
    pub reload_failed: AtomicBool,
}

pub(crate) struct FeedBoard {
    pub settings: FeedSettings,
    pub run: RunId,
    pub link: Arc<LinkReport>,
    pub taps: Vec<Arc<Mutex<TapReport>>>,
    pub store: Store,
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
    pub fn feeds(&self) -> Vec<Arc<FeedBoard>> {
        lock(&self.feeds).clone()
    }

    /// Ends every open segment or window now.
    pub fn rotate(&self) {
        self.feeds().iter().for_each(|feed| feed.store.rotate());
    }

    pub fn is_writable(&self, feed: &FeedBoard) -> bool {
        let has_space = self.archive.as_ref().is_none_or(|it| it.free_bytes.load(Relaxed) > 0);
        has_space && feed.store.is_writable()
    }

    /// What keeps the process from being healthy.
    pub fn unhealthy(&self) -> Vec<String> {
        let down = self.actors.actors().into_iter().filter(|actor| !actor.is_running());
        let down = down.map(|actor| format!("actor {} is not running", actor.spec.name));
        down.chain(self.is_stopping.load(Relaxed).then(|| "stopping".into())).collect()
    }

    /// What keeps it from recording every feed.
    pub fn problems(&self) -> Vec<String> {
        let mut reasons = self.unhealthy();
        for feed in self.feeds() {
            let because = |why| format!("feed {} {why}", feed.settings.spec);
            reasons.extend((!feed.link.is_joined()).then(|| because("is not joined")));
            reasons.extend((!self.is_writable(&feed)).then(|| because("cannot be written")));
        }
        reasons
    }

    /// Those, and each port that is silent.
    pub fn unready(&self) -> Vec<String> {
        let mut reasons = self.problems();
        for feed in self.feeds().iter().filter(|feed| feed.link.is_joined()) {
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
