//! The capture actor: turns its taps, and tends their outputs.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use dz_runtime::executor::{self, Arrivals};
use dz_runtime::{Actor, Context, Inbox, Mailbox, append, mailbox};
use futures_lite::future;

use super::sink::{Drained, Now, Sink, Turned};
use super::tap::Tap;

const IDLE_TICK: Duration = Duration::from_millis(100);
const UNSETTLED_TICK: Duration = Duration::from_millis(20);
const SHORT_TICK: Duration = Duration::from_millis(2);
/// Packets already on their way when the stop comes are still taken.
const GRACE: Duration = Duration::from_millis(50);
/// Bytes a second that a pause must leave room for: 100 Gbit/s.
const LINE_RATE: f64 = 12.5e9;
const PAUSE_MAX: Duration = Duration::from_millis(4);
const PIPES_MAX: usize = 4096;

/// A sink that has work of its own between packets.
pub(crate) trait Output: Sink + Send + 'static {
    /// The actor has failed. Returns the time since which what this took may be lost, if that is
    /// before the latest packet.
    fn restart(&mut self, now: Now) -> Option<u64>;

    fn begin_turn(&mut self, now: Now);

    /// Returns the time since which what it took is lost, if it had to give that up.
    fn end_turn(&mut self, turned: Turned) -> Option<u64>;

    /// When it next needs a turn, whatever arrives or completes.
    fn deadline(&self) -> Option<Instant>;

    /// Called after the last packet, until it says that everything is safe.
    fn finish(&mut self) -> bool;
}

/// Stops one pipe while the others go on.
#[derive(Default)]
pub(crate) struct PipeControl {
    is_stopping: AtomicBool,
    has_ended: AtomicBool,
}

impl PipeControl {
    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
    }

    /// All that it captured has been handed on, and it has let go of its ring.
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Acquire)
    }
}

/// One tap, and where its packets go.
pub(crate) struct Pipe<O> {
    tap: Tap,
    output: O,
    control: Arc<PipeControl>,
    /// The tap's generation whose descriptors are being watched.
    watched: Option<u64>,
    stop_at: Option<Instant>,
}

impl<O: Output> Pipe<O> {
    pub fn new(tap: Tap, output: O, control: Arc<PipeControl>) -> Self {
        Self { tap, output, control, watched: None, stop_at: None }
    }

    fn turn(&mut self, arrivals: &Arrivals, now: Now) -> io::Result<Drained> {
        self.output.begin_turn(now);
        let drained = self.tap.turn(&mut self.output, now)?;
        let passed_ns = self.tap.passed_ns(drained, now);
        if let Some(kept_ns) = self.output.end_turn(Turned { drained, passed_ns }) {
            self.tap.lost_since(kept_ns, now);
        }
        if self.watched.replace(self.tap.generation()) != self.watched {
            self.tap.descriptors().iter().try_for_each(|it| arrivals.watch(it))?;
        }
        Ok(drained)
    }

    /// Stops it, if that has been asked for. True once it has nothing more to do.
    fn wind_down(&mut self, is_actor_stopping: bool, now: Now) -> bool {
        let is_asked = is_actor_stopping || self.control.is_stopping.load(Relaxed);
        if !is_asked || now.instant < *self.stop_at.get_or_insert(now.instant + GRACE) {
            return false;
        }
        self.tap.stop(now);
        self.tap.is_finished()
            && self.output.finish()
            && self.tap.try_to_report_finally(now.instant)
    }

    /// How long it may be left, if nothing arrives.
    fn patience(&self, now: Instant) -> Duration {
        let tick = match self.stop_at {
            Some(_) => SHORT_TICK,
            None if self.tap.is_unsettled() => UNSETTLED_TICK,
            None => IDLE_TICK,
        };
        self.output.deadline().map_or(tick, |at| tick.min(at.saturating_duration_since(now)))
    }
}

pub(crate) struct Capture<O> {
    /// The rings outlive a failure, but what was on its way to the disk does not.
    pipes: Vec<Pipe<O>>,
    inbox: Inbox<Pipe<O>>,
    /// Sleeping briefly while traffic flows, instead of waking for every block, spares both this
    /// CPU and the one that would have to wake it.
    pause: Duration,
}

impl<O: Output> Capture<O> {
    /// `buffer` is the size of each tap's ring or socket queue.
    pub fn new(buffer: u64) -> (Self, Mailbox<Pipe<O>>) {
        let (mailbox, inbox) = mailbox(PIPES_MAX);
        let pause = Duration::from_secs_f64(buffer as f64 / LINE_RATE).min(PAUSE_MAX);
        (Self { pipes: Vec::new(), inbox, pause }, mailbox)
    }

    fn restart(&mut self, now: Now) {
        for Pipe { tap, output, watched, .. } in &mut self.pipes {
            // A block that was being read is skipped.
            tap.lost_since(output.restart(now).unwrap_or(tap.latest_ns()), now);
            *watched = None;
        }
    }

    fn remove_ended(&mut self, is_stopping: bool, now: Now) {
        for pipe in self.pipes.extract_if(.., |pipe| pipe.wind_down(is_stopping, now)) {
            let control = pipe.control.clone();
            drop(pipe);
            control.has_ended.store(true, Release);
        }
    }
}

impl<O: Output> Actor for Capture<O> {
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        self.restart(Now::read());
        let mut arrivals = Arrivals::new()?;
        let (mut packets, mut active_at) = (0, None::<Instant>);
        loop {
            context.fault_point();
            context.beat();
            let (is_stopping, now) = (context.stop.is_requested(), Now::read());
            self.pipes.extend(std::iter::from_fn(|| self.inbox.try_next()));
            self.remove_ended(is_stopping, now);
            if is_stopping && self.pipes.is_empty() {
                return Ok(());
            }
            let (mut is_busy, mut is_blocked) = (false, false);
            for pipe in &mut self.pipes {
                let drained = pipe.turn(&arrivals, now)?;
                is_busy |= drained == Drained::Busy;
                is_blocked |= drained == Drained::Blocked;
            }
            if is_busy {
                executor::share_core().await;
                continue;
            }

            let total = self.pipes.iter().map(|pipe| pipe.tap.packets()).sum();
            let is_flowing = std::mem::replace(&mut packets, total) != total
                && active_at
                    .replace(now.instant)
                    .is_some_and(|at| now.instant - at < 3 * self.pause);
            if is_blocked {
                // Nothing says when the compressor has made room.
                executor::within(SHORT_TICK, append::next_completion()).await;
            } else if is_flowing && self.pause >= Duration::from_millis(1) {
                executor::sleep(self.pause).await;
            } else {
                let patience = self.pipes.iter().map(|pipe| pipe.patience(now.instant)).min();
                let news = future::or(arrivals.next(), append::next_completion());
                let added = future::or(async { Some(self.inbox.next().await) }, async {
                    news.await;
                    None
                });
                let added = executor::within(patience.unwrap_or(IDLE_TICK), added).await;
                self.pipes.extend(added.flatten());
            }
        }
    }
}
