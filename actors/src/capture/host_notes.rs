//! Writes what is known of the host among one feed's packets.
//!
//! A watch says that every loss of its time has been written, so it must never overtake one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dz_runtime::Inbox;
use dz_wire::{Cause, Loss, Note, SECOND, Watch};

use super::sink::{Full, LINGER, Sink};
use super::undeclared::Next;

/// What a kill leaves unproved, beyond the packets that it costs.
const WRITE_EVERY: Duration = Duration::from_millis(250);
/// Likewise on an idle feed, where each costs a write and a sync of its own.
const IDLE_WRITE_EVERY: Duration = Duration::from_secs(1);
/// Traffic that comes back this soon after a membership is renewed may have been waiting for it.
const RENEWAL_TAKES_NS: u64 = 2 * SECOND;
const LOSSES_MAX: usize = 64;
const WATCHES_MAX: usize = 16;

/// Losses and watches that are on their way to a sink, in bounded memory.
#[derive(Clone, Debug, Default)]
pub(super) struct HostNews {
    losses: Vec<Loss>,
    watches: Vec<Watch>,
    /// When the membership of a silent group was announced again.
    renewed_ns: Option<u64>,
}

impl HostNews {
    pub fn of_renewal(at_ns: u64) -> Self {
        Self { renewed_ns: Some(at_ns), ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.losses.is_empty() && self.watches.is_empty()
    }

    pub fn add_loss(&mut self, loss: Loss) {
        let is_full = self.losses.len() >= LOSSES_MAX;
        match self.losses.iter_mut().rev().find(|it| it.cause == loss.cause) {
            Some(latest) if is_full || loss.from_ns <= latest.to_ns => latest.absorb(&loss),
            _ => self.losses.push(loss),
        }
    }

    /// A watch that is forgotten leaves its time unproved.
    pub fn add_watch(&mut self, watch: Watch) {
        self.watches.pop_if(|it| it.from_ns == watch.from_ns);
        self.watches.push(watch);
        self.watches.drain(..self.watches.len().saturating_sub(WATCHES_MAX));
    }
}

pub(super) struct HostNotes {
    inbox: Inbox<HostNews>,
    /// Its losses are later than packets that have yet to be written.
    early: Option<HostNews>,
    waiting: HostNews,
    /// The latest stamp on any of the feed's rings.
    feed_latest_ns: Arc<AtomicU64>,
    /// That stamp as of the last watch written, if the watch reached it.
    covered_ns: Option<u64>,
    written_at: Option<Instant>,
    /// The tap has stopped, and all that was known by then is written. After a reload news keeps
    /// coming, and each piece would open another segment.
    is_finished: bool,
}

impl HostNotes {
    pub fn new(inbox: Inbox<HostNews>, feed_latest_ns: Arc<AtomicU64>) -> Self {
        let (early, waiting, written_at, is_finished) = Default::default();
        Self { inbox, early, waiting, feed_latest_ns, covered_ns: Some(0), written_at, is_finished }
    }

    fn is_due(&self, now: Instant) -> bool {
        let is_covered = self.covered_ns == Some(self.feed_latest_ns.load(Relaxed));
        let is_idle = is_covered && self.waiting.losses.is_empty();
        let interval = if is_idle { IDLE_WRITE_EVERY } else { WRITE_EVERY };
        self.written_at.is_none_or(|at| now >= at + interval)
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// `latest_ns` is the stamp of the last packet that `sink` took.
    pub fn turn(&mut self, next: Next, latest_ns: u64, now: Instant, sink: &mut impl Sink) {
        if !self.is_finished {
            self.pass_on(next, latest_ns, now, sink);
            self.is_finished = matches!(next, Next::End(_)) && self.waiting.is_empty();
        }
    }

    fn pass_on(&mut self, next: Next, latest_ns: u64, now: Instant, sink: &mut impl Sink) {
        // A loss that went ahead of its packets could land in an earlier object, and be evicted.
        let passed_ns = match next {
            Next::End(_) => u64::MAX,
            Next::Quiet(now) => latest_ns.max(now.wall_ns - LINGER.as_nanos() as u64),
            Next::Packet { .. } | Next::Unknown => latest_ns,
        };
        while let Some(news) = self.early.take().or_else(|| self.inbox.try_next()) {
            // One from the far future is from before the clock stepped back.
            let ahead = passed_ns.saturating_add(1)..=dz_runtime::wall_ns();
            if news.losses.iter().any(|loss| ahead.contains(&loss.to_ns)) {
                self.early = Some(news);
                break;
            }
            news.losses.into_iter().for_each(|loss| self.waiting.add_loss(loss));
            news.watches.into_iter().for_each(|watch| self.waiting.add_watch(watch));
            self.waiting.renewed_ns = news.renewed_ns.or(self.waiting.renewed_ns);
        }
        self.follow_renewal(passed_ns);
        let is_due = self.is_due(now) || sink.is_closing();
        let at_ns = match next {
            _ if self.waiting.is_empty() => return,
            Next::End(now) => now.wall_ns,
            _ if is_due && sink.is_open() => latest_ns,
            _ => return,
        };
        if self.write(at_ns, sink).is_ok() {
            self.written_at = Some(now);
        }
    }

    /// If traffic follows a renewal at once, the network may have forgotten this host.
    fn follow_renewal(&mut self, passed_ns: u64) {
        let Some(at_ns) = self.waiting.renewed_ns else { return };
        let is_followed = self.feed_latest_ns.load(Relaxed) >= at_ns;
        if is_followed {
            self.waiting.add_loss(Loss { cause: Cause::Membership, ..Loss::blind(at_ns, at_ns) });
        }
        if is_followed || passed_ns > at_ns + RENEWAL_TAKES_NS {
            self.waiting.renewed_ns = None;
        }
    }

    fn write(&mut self, at_ns: u64, sink: &mut impl Sink) -> Result<(), Full> {
        while let Some(&loss) = self.waiting.losses.first() {
            sink.note(&Note::Loss { ring: 0, loss })?;
            self.waiting.losses.remove(0);
        }
        let latest_ns = self.feed_latest_ns.load(Relaxed);
        while let Some(&watch) = self.waiting.watches.first() {
            sink.note(&Note::Watched { watch, at_ns })?;
            self.waiting.watches.remove(0);
            self.covered_ns = (watch.to_ns >= latest_ns).then_some(latest_ns);
        }
        Ok(())
    }
}
