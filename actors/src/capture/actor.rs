//! The capture actor: one pinned executor that turns its taps and tends their outputs.

use std::io;
use std::os::fd::{AsFd, RawFd};
use std::task::Poll;
use std::time::{Duration, Instant};

use dz_runtime::Context;
use dz_runtime::executor::{self, Readable};
use futures_lite::future;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::sink::{Drained, Now, Sink};
use super::tap::Tap;

const IDLE_TICK: Duration = Duration::from_millis(100);
const UNSETTLED_TICK: Duration = Duration::from_millis(20);
const SHORT_TICK: Duration = Duration::from_millis(2);
/// Packets already on their way when the stop comes are still taken.
const GRACE: Duration = Duration::from_millis(50);
/// Bytes a second that a pause must leave room for: 100 Gbit/s.
const LINE_RATE: f64 = 12.5e9;
const PAUSE_MAX: Duration = Duration::from_millis(4);
const BACKSTOP_EVERY: Duration = Duration::from_millis(500);

/// A sink with I/O of its own, which the actor drives.
pub(crate) trait Output: Sink {
    /// Readable when a turn would make progress.
    fn descriptor(&self) -> Option<RawFd>;

    fn begin_turn(&mut self, now: Now) -> io::Result<()>;

    /// Returns the time since which what it took is lost, if it had to give that up.
    fn end_turn(&mut self, drained: Drained) -> io::Result<Option<u64>>;

    /// When it next needs a turn, whatever arrives.
    fn deadline(&self) -> Option<Instant>;

    /// Called after the last packet, until it says that everything is safe.
    fn finish(&mut self) -> bool;
}

/// `buffer` is the size of each tap's ring or socket queue.
pub(crate) fn run<O: Output>(
    taps: &mut [Tap],
    outputs: Vec<O>,
    buffer: u64,
    context: &Context,
) -> anyhow::Result<()> {
    // Sleeping briefly while traffic flows, instead of waking for every block, spares both this
    // CPU and the one that would have to wake it.
    let pause = Duration::from_secs_f64(buffer as f64 / LINE_RATE).min(PAUSE_MAX);
    let pipes = taps.iter_mut().zip(outputs);
    let pipes = pipes.map(|(tap, output)| Pipe { tap, output, intake: None, completions: None });
    Ok(executor::block_on(turn_pipes(pipes.collect(), pause, context))??)
}

struct Pipe<'a, O> {
    /// With the generation of the tap that they belong to.
    intake: Option<(u64, Vec<Readable>)>,
    completions: Option<Readable>,
    tap: &'a mut Tap,
    output: O,
}

impl<O: Output> Pipe<'_, O> {
    fn turn(&mut self, now: Now) -> io::Result<Drained> {
        self.output.begin_turn(now)?;
        let drained = self.tap.turn(&mut self.output, now)?;
        if let Some(kept_ns) = self.output.end_turn(drained)? {
            self.tap.lost_since(kept_ns, now);
        }
        if self.intake.as_ref().is_none_or(|(generation, _)| *generation != self.tap.generation()) {
            let waits =
                self.tap.descriptors().iter().map(Readable::new).collect::<io::Result<_>>()?;
            self.intake = Some((self.tap.generation(), waits));
        }
        if self.completions.is_none() {
            self.completions = self.output.descriptor().as_ref().map(Readable::new).transpose()?;
        }
        Ok(drained)
    }

    fn poll(&mut self, drained: Drained, context: &mut std::task::Context<'_>) -> bool {
        // A retiring ring is always readable, since its device reports an error.
        let listens = drained == Drained::Empty && !self.tap.is_unsettled();
        let intake = self.intake.iter_mut().filter(|_| listens).flat_map(|(_, waits)| waits);
        intake
            .chain(&mut self.completions)
            .filter_map(|wait| wait.poll(context).is_ready().then_some(()))
            .count()
            > 0
    }
}

/// A timer of the kernel's that ends any wait. On a starved CPU, glommio has been seen to sleep
/// through its own timer and never wake.
struct Backstop {
    /// First, so that it is dropped before the descriptor closes.
    expiry: Readable,
    timer: TimerFd,
}

impl Backstop {
    fn new() -> io::Result<Self> {
        let flags = TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
        timer.set(Expiration::Interval(BACKSTOP_EVERY.into()), TimerSetTimeFlags::empty())?;
        Ok(Self { expiry: Readable::new(&timer.as_fd())?, timer })
    }

    async fn expired(&mut self) {
        future::poll_fn(|context| self.expiry.poll(context)).await;
        // Reading clears it, and fails only if it is clear already.
        let _ = self.timer.wait();
    }
}

async fn turn_pipes<O: Output>(
    mut pipes: Vec<Pipe<'_, O>>,
    pause: Duration,
    context: &Context,
) -> io::Result<()> {
    let mut states = vec![Drained::Empty; pipes.len()];
    let mut backstop = Backstop::new()?;
    let (mut stop_at, mut packets, mut active_at) = (None, 0, None::<Instant>);
    loop {
        context.fault_point();
        context.beat();
        let now = Now::read();
        if context.stop.is_requested() && *stop_at.get_or_insert(now.instant + GRACE) <= now.instant
        {
            pipes.iter_mut().for_each(|pipe| pipe.tap.stop(now));
            let finish =
                |pipe: &mut Pipe<O>| (pipe.tap.is_finished() && pipe.output.finish()).then_some(());
            if pipes.iter_mut().filter_map(finish).count() == pipes.len() {
                pipes.iter_mut().for_each(|pipe| pipe.tap.report_finally(now.instant));
                return Ok(());
            }
        }
        for (pipe, state) in pipes.iter_mut().zip(&mut states) {
            *state = pipe.turn(now)?;
        }
        if states.contains(&Drained::Busy) {
            continue;
        }

        let total = pipes.iter().map(|pipe| pipe.tap.packets()).sum();
        if std::mem::replace(&mut packets, total) != total && !states.contains(&Drained::Blocked) {
            let flowing =
                active_at.replace(now.instant).is_some_and(|at| now.instant - at < 3 * pause);
            if flowing && pause >= Duration::from_millis(1) {
                executor::within(pause, backstop.expired()).await;
                continue;
            }
        }
        let tick = match stop_at {
            Some(_) => SHORT_TICK,
            None if pipes.iter().any(|pipe| pipe.tap.is_unsettled()) => UNSETTLED_TICK,
            None => IDLE_TICK,
        };
        // Room may have been made at the end of a turn, with no completion left to say so.
        let tick = if states.contains(&Drained::Blocked) { SHORT_TICK } else { tick };
        let deadlines = pipes.iter().filter_map(|pipe| pipe.output.deadline());
        let tick =
            deadlines.map(|at| at.saturating_duration_since(now.instant)).fold(tick, Duration::min);
        let ready = future::poll_fn(|context| {
            let pipes = pipes.iter_mut().zip(&states);
            let ready = pipes.filter_map(|(pipe, state)| pipe.poll(*state, context).then_some(()));
            if ready.count() > 0 { Poll::Ready(()) } else { Poll::Pending }
        });
        executor::within(tick, future::or(ready, backstop.expired())).await;
    }
}
