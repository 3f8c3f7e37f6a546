//! Runs each actor on its own thread, restarts it when it fails, and stops actors upstream first.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::{Stop, cpus};

const FIRST_WAIT: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const TRIES_WHILE_STOPPING: u32 = 2;

pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Time as the supervisor sees it, so that tests can jump it.
pub trait Clock: Send + Sync + 'static {
    fn now(&self) -> Instant;
    fn sleep(&self, duration: Duration, stop: &Stop);
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn sleep(&self, duration: Duration, stop: &Stop) {
        stop.sleep(duration);
    }
}

/// How long a failed actor waits before its next run.
#[derive(Default)]
struct Pacing {
    last_wait: Duration,
    tries_while_stopping: u32,
}

impl Pacing {
    /// `None` means give up.
    fn after_failure(&mut self, ran_for: Duration, stopping: bool) -> Option<Duration> {
        if stopping {
            self.tries_while_stopping += 1;
            return (self.tries_while_stopping <= TRIES_WHILE_STOPPING).then_some(Duration::ZERO);
        }
        let doubled = if ran_for > LONGEST_WAIT { Duration::ZERO } else { self.last_wait * 2 };
        self.last_wait = doubled.clamp(FIRST_WAIT, LONGEST_WAIT);
        Some(self.last_wait)
    }
}

pub struct ActorSpec {
    pub name: String,
    /// Empty leaves the thread where its parent may run.
    pub cpus: Vec<usize>,
    /// Runs at a lower priority than its neighbours.
    pub gives_way: bool,
}

impl ActorSpec {
    pub fn new(name: impl Into<String>, cpus: &[usize]) -> Self {
        Self { name: name.into(), cpus: cpus.to_vec(), gives_way: false }
    }
}

/// What can be seen of an actor from outside.
pub struct ActorState {
    pub spec: ActorSpec,
    running: AtomicBool,
    restarts: AtomicU64,
    beats: AtomicU64,
}

impl ActorState {
    pub fn is_running(&self) -> bool {
        self.running.load(Ordering::Relaxed)
    }

    pub fn restarts(&self) -> u64 {
        self.restarts.load(Ordering::Relaxed)
    }

    /// How often it has called [`Context::beat`].
    pub fn beats(&self) -> u64 {
        self.beats.load(Ordering::Relaxed)
    }
}

/// Handed to each run of an actor.
pub struct Context {
    pub stop: Stop,
    pub state: Arc<ActorState>,
}

impl Context {
    /// Shows a watchdog that the actor's loop still turns.
    #[inline]
    pub fn beat(&self) {
        // Only this thread writes it.
        self.state.beats.store(self.state.beats() + 1, Ordering::Relaxed);
    }

    /// With the `fault-injection` feature, panics once for each file that is given the actor's
    /// name in the directory `DZ_RECORDER_PANIC_DIR`. Otherwise nothing.
    #[inline]
    pub fn fault_point(&self) {
        #[cfg(feature = "fault-injection")]
        if let Some(dir) = std::env::var_os("DZ_RECORDER_PANIC_DIR") {
            let trigger = std::path::Path::new(&dir).join(&self.state.spec.name);
            assert!(std::fs::remove_file(trigger).is_err(), "injected fault");
        }
    }
}

struct Stage {
    stop: Stop,
    /// Each thread holds a sender, so the channel closes when the last one ends.
    alive: flume::Sender<()>,
    ended: flume::Receiver<()>,
}

pub struct Supervisor {
    clock: Arc<dyn Clock>,
    stages: Vec<Stage>,
    actors: Vec<Arc<ActorState>>,
}

impl Supervisor {
    pub fn new(clock: impl Clock) -> Self {
        Self { clock: Arc::new(clock), stages: Vec::new(), actors: Vec::new() }
    }

    pub fn actors(&self) -> &[Arc<ActorState>] {
        &self.actors
    }

    /// Runs `body` until it returns `Ok`, again after each error or panic. At shutdown, lower
    /// stages are stopped first.
    pub fn spawn(
        &mut self,
        stage: usize,
        spec: ActorSpec,
        mut body: impl FnMut(&Context) -> Result<(), Failure> + Send + 'static,
    ) -> io::Result<()> {
        while self.stages.len() <= stage {
            let (alive, ended) = flume::bounded(0);
            self.stages.push(Stage { stop: Stop::new()?, alive, ended });
        }
        let builder = thread::Builder::new().name(spec.name.clone());
        let state = Arc::new(ActorState {
            spec,
            running: true.into(),
            restarts: 0.into(),
            beats: 0.into(),
        });
        self.actors.push(state.clone());
        let context = Context { stop: self.stages[stage].stop.clone(), state };
        let (alive, clock) = (self.stages[stage].alive.clone(), self.clock.clone());
        builder.spawn(move || {
            if context.state.spec.gives_way {
                cpus::give_way();
            }
            supervise(&context, &*clock, &mut body);
            // What the actor owned is released before the next stage hears of its end.
            drop(body);
            drop(alive);
        })?;
        Ok(())
    }

    /// Stops each stage in turn, waiting for it until `deadline(stage)`. Returns the names of
    /// the actors that were left running.
    pub fn shut_down(self, mut deadline: impl FnMut(usize) -> Instant) -> Vec<String> {
        for (index, Stage { stop, alive, ended }) in self.stages.into_iter().enumerate() {
            stop.request();
            drop(alive);
            let _ = ended.recv_deadline(deadline(index));
        }
        let running = self.actors.iter().filter(|actor| actor.is_running());
        running.map(|actor| actor.spec.name.clone()).collect()
    }
}

fn supervise(
    context: &Context,
    clock: &dyn Clock,
    body: &mut dyn FnMut(&Context) -> Result<(), Failure>,
) {
    let ActorState { spec, running, restarts, .. } = &*context.state;
    let mut pacing = Pacing::default();
    loop {
        let started = clock.now();
        running.store(true, Ordering::Relaxed);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            // A cpuset can shrink under a running process; an unpinned actor beats none.
            if let Some(Err(error)) = (!spec.cpus.is_empty()).then(|| cpus::pin(&spec.cpus)) {
                tracing::warn!("actor {} cannot use CPUs {:?}: {error}", spec.name, spec.cpus);
            }
            body(context)
        }));
        running.store(false, Ordering::Relaxed);
        let why = match outcome {
            Ok(Ok(())) => return,
            Ok(Err(error)) => format!("{error:#}"),
            Err(panic) => format!("panicked: {}", panic_text(&*panic)),
        };
        let Some(wait) = pacing.after_failure(clock.now() - started, context.stop.is_requested())
        else {
            return tracing::error!("actor {} failed and is given up: {why}", spec.name);
        };
        tracing::error!("actor {} failed and restarts in {wait:?}: {why}", spec.name);
        restarts.fetch_add(1, Ordering::Relaxed);
        clock.sleep(wait, &context.stop);
    }
}

fn panic_text(panic: &dyn Any) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    /// Moves only when slept on or told to.
    #[derive(Clone)]
    struct JumpingClock(Arc<Mutex<(Instant, Vec<u128>)>>);

    impl JumpingClock {
        fn new() -> Self {
            Self(Arc::new(Mutex::new((Instant::now(), Vec::new()))))
        }

        fn slept_ms(&self) -> Vec<u128> {
            self.0.lock().unwrap().1.clone()
        }
    }

    impl Clock for JumpingClock {
        fn now(&self) -> Instant {
            self.0.lock().unwrap().0
        }

        fn sleep(&self, duration: Duration, _: &Stop) {
            let mut state = self.0.lock().unwrap();
            state.0 += duration;
            state.1.push(duration.as_millis());
        }
    }

    #[test]
    fn waits_double_to_five_seconds_and_a_long_run_resets_them() {
        let clock = JumpingClock::new();
        let mut supervisor = Supervisor::new(clock.clone());
        let (done, finished) = flume::bounded(1);
        let (mut run, time) = (0, clock.clone());
        let body = move |_: &Context| {
            run += 1;
            match run {
                ..=9 => panic!("run {run}"),
                10 => time.0.lock().unwrap().0 += Duration::from_millis(5001),
                11 => {}
                _ => return Ok(done.send(())?),
            }
            Err("an error is a failure too".into())
        };
        supervisor.spawn(0, ActorSpec::new("flaky", &[]), body).unwrap();
        finished.recv().unwrap();
        assert_eq!(clock.slept_ms(), [50, 100, 200, 400, 800, 1600, 3200, 5000, 5000, 50, 100]);
        assert_eq!(supervisor.actors()[0].restarts(), 11);
    }

    #[test]
    fn an_actor_that_fails_while_stopping_gets_two_more_tries_with_no_wait() {
        let clock = JumpingClock::new();
        let mut supervisor = Supervisor::new(clock.clone());
        let runs = Arc::new(AtomicU64::new(0));
        let counter = runs.clone();
        let body = move |context: &Context| {
            context.stop.sleep(HOUR);
            panic!("run {}", counter.fetch_add(1, Ordering::Relaxed));
        };
        supervisor.spawn(0, ActorSpec::new("doomed", &[]), body).unwrap();
        assert!(supervisor.shut_down(|_| Instant::now() + HOUR).is_empty());
        assert_eq!((runs.load(Ordering::Relaxed), clock.slept_ms()), (3, vec![0, 0]));
    }

    #[test]
    fn a_stage_is_told_to_stop_only_after_the_one_before_has_ended() {
        let mut supervisor = Supervisor::new(JumpingClock::new());
        let (order, stopped) = flume::unbounded();
        for stage in [2, 0, 1, 0] {
            let order = order.clone();
            let body = move |context: &Context| {
                context.stop.sleep(HOUR);
                Ok(order.send(stage)?)
            };
            supervisor.spawn(stage, ActorSpec::new("actor", &[]), body).unwrap();
        }
        supervisor.shut_down(|_| Instant::now() + HOUR);
        assert_eq!(stopped.drain().collect::<Vec<_>>(), [0, 0, 1, 2]);
    }

    #[test]
    fn a_stuck_actor_is_named_at_the_deadline_and_runs_where_it_was_placed() {
        let mut supervisor = Supervisor::new(JumpingClock::new());
        let last_cpu = [*cpus::allowed().unwrap().last().unwrap()];
        let (report, placed) = flume::bounded(1);
        let (_release, released) = flume::bounded::<()>(0);
        let body = move |_: &Context| {
            report.send(cpus::allowed()?)?;
            let _ = released.recv();
            Ok(())
        };
        supervisor.spawn(0, ActorSpec::new("stuck", &last_cpu), body).unwrap();
        assert_eq!(placed.recv().unwrap(), last_cpu);
        assert_eq!(supervisor.shut_down(|_| Instant::now()), ["stuck"]);
    }
}
