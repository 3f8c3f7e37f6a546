//! Places each actor, restarts it when it fails, and stops actors upstream first.

use std::any::Any;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;

use crate::executor::{Core, Priority};
use crate::{Actor, ActorSpec, ActorState, Context, Place, Stop};

const FIRST_WAIT: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const TRIES_WHILE_STOPPING: u32 = 2;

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

/// A supervisor's actors as they are now, for any thread to look at.
#[derive(Clone, Default)]
pub struct Roster(Arc<Mutex<Vec<Arc<ActorState>>>>);

impl Roster {
    pub fn actors(&self) -> Vec<Arc<ActorState>> {
        self.lock().clone()
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Arc<ActorState>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Supervised {
    state: Arc<ActorState>,
    stop: Stop,
    /// Closes once the actor has ended and been dropped.
    ended: flume::Receiver<()>,
    /// When it was last looked at.
    beats: Option<u64>,
}

#[derive(Default)]
pub struct Supervisor {
    /// By CPU. Each is started for its first actor.
    cores: BTreeMap<usize, Core>,
    actors: Vec<Supervised>,
    roster: Roster,
}

impl Supervisor {
    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// Runs `actor` until it returns `Ok`, and again after each error or panic.
    pub fn spawn(&mut self, spec: ActorSpec, actor: impl Actor) -> anyhow::Result<Arc<ActorState>> {
        let (state, stop) = (Arc::new(ActorState::new(spec)), Stop::new()?);
        let context = Context { stop: stop.clone(), state: state.clone() };
        let (alive, ended) = flume::bounded::<()>(0);
        let task = async move || {
            supervise(actor, &context).await;
            drop(alive);
        };
        match state.spec.place {
            Place::FirstOnCore(cpu) => self.core(cpu)?.spawn(Priority::First, task)?,
            Place::OnCore(cpu) => self.core(cpu)?.spawn(Priority::Ordinary, task)?,
            Place::OwnThread => {
                let state = state.clone();
                thread::Builder::new().name(state.spec.name.clone()).spawn(move || {
                    state.spec.adopt_thread();
                    async_io::block_on(task());
                })?;
            }
        }
        self.roster.lock().push(state.clone());
        self.actors.push(Supervised { state: state.clone(), stop, ended, beats: None });
        Ok(state)
    }

    fn core(&mut self, cpu: usize) -> anyhow::Result<&Core> {
        Ok(match self.cores.entry(cpu) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Core::start(cpu)?),
        })
    }

    /// Whether every actor that never waits has turned since the last call.
    pub fn have_turned(&mut self) -> bool {
        let mut have_turned = true;
        for Supervised { state, beats, .. } in &mut self.actors {
            if matches!(state.spec.place, Place::FirstOnCore(_)) {
                have_turned &= beats.replace(state.beats()) != *beats;
            }
        }
        have_turned
    }

    /// Stops the chosen actors stage by stage, waiting for each stage until `deadline(stage)`.
    /// Returns the names of those that were left running.
    pub fn stop(
        &mut self,
        is_chosen: impl Fn(&ActorSpec) -> bool,
        mut deadline: impl FnMut(usize) -> Instant,
    ) -> Vec<String> {
        let chosen = Vec::from_iter(self.actors.extract_if(.., |it| is_chosen(&it.state.spec)));
        for stage in BTreeSet::from_iter(chosen.iter().map(|it| it.state.spec.stage)) {
            let actors = || chosen.iter().filter(|it| it.state.spec.stage == stage);
            let deadline = deadline(stage);
            // Off the roster first, so that their end does not look like a failure.
            self.roster.lock().retain(|it| !actors().any(|actor| Arc::ptr_eq(it, &actor.state)));
            actors().for_each(|actor| actor.stop.request());
            actors().for_each(|actor| _ = actor.ended.recv_deadline(deadline));
        }
        let running = chosen.iter().filter(|it| !it.ended.is_disconnected());
        running.map(|it| it.state.spec.name.clone()).collect()
    }
}

async fn supervise(mut actor: impl Actor, context: &Context) {
    let ActorState { spec, running, restarts, .. } = &*context.state;
    let mut pacing = Pacing::default();
    loop {
        let started = Instant::now();
        running.store(true, Relaxed);
        let outcome = AssertUnwindSafe(actor.run(context)).catch_unwind().await;
        running.store(false, Relaxed);
        let why = match outcome {
            Ok(Ok(())) => return,
            Ok(Err(error)) => format!("{error:#}"),
            Err(panic) => format!("panicked: {}", panic_text(&*panic)),
        };
        let Some(wait) = pacing.after_failure(started.elapsed(), context.stop.is_requested())
        else {
            return tracing::error!("actor {} failed and is given up: {why}", spec.name);
        };
        tracing::error!("actor {} failed and restarts in {wait:?}: {why}", spec.name);
        restarts.fetch_add(1, Relaxed);
        context.sleep(wait).await;
    }
}

fn panic_text(panic: &dyn Any) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::{Wake, cpus, executor, mailbox};

    const HOUR: Duration = Duration::from_secs(3600);

    pub struct Scripted<F>(pub F);

    impl<F: AsyncFnMut(&Context) -> anyhow::Result<()> + Send + 'static> Actor for Scripted<F> {
        async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
            self.0(context).await
        }
    }

    fn last_cpu() -> usize {
        *cpus::allowed().unwrap().last().unwrap()
    }

    fn places() -> [Place; 3] {
        [Place::FirstOnCore(last_cpu()), Place::OnCore(last_cpu()), Place::OwnThread]
    }

    fn at(place: Place) -> ActorSpec {
        ActorSpec { place, ..ActorSpec::new("actor", 0) }
    }

    fn stop_all(supervisor: &mut Supervisor) -> Vec<String> {
        supervisor.stop(|_| true, |_| Instant::now() + HOUR)
    }

    /// Runs `test` to its end as an actor on a core.
    pub fn on_a_core(mut test: impl AsyncFnMut() + Send + 'static) {
        let mut supervisor = Supervisor::default();
        let body = async move |_: &Context| {
            test().await;
            Ok(())
        };
        let state = supervisor.spawn(at(Place::OnCore(last_cpu())), Scripted(body)).unwrap();
        assert_eq!((stop_all(&mut supervisor).len(), state.restarts()), (0, 0));
    }

    #[test]
    fn waits_double_to_five_seconds_and_a_long_run_resets_them() {
        let mut pacing = Pacing::default();
        let runs_ms = [0, 0, 0, 0, 0, 0, 0, 0, 5000, 5001, 0];
        let waits = runs_ms.map(|ms| pacing.after_failure(Duration::from_millis(ms), false));
        let waits_ms = waits.map(|wait| wait.unwrap().as_millis());
        assert_eq!(waits_ms, [50, 100, 200, 400, 800, 1600, 3200, 5000, 5000, 50, 100]);
    }

    #[test]
    fn an_actor_keeps_its_state_and_its_messages_through_an_error_and_two_kinds_of_panic() {
        for place in places() {
            let (mut supervisor, (numbers, inbox)) = (Supervisor::default(), mailbox(8));
            let (report, sums) = flume::unbounded();
            let mut sum = 0;
            let body = async move |context: &Context| {
                while let Wake::Message(number) = context.next(&inbox, HOUR).await {
                    sum += number;
                    match number {
                        1 => anyhow::bail!("an error"),
                        2 => panic!("in the actor"),
                        3 => context.unblock(|| panic!("in its blocking work")).await?,
                        _ => report.send(sum)?,
                    }
                }
                Ok(())
            };
            let state = supervisor.spawn(at(place), Scripted(body)).unwrap();
            (1..=4).for_each(|number| numbers.offer(number).unwrap());
            assert_eq!((sums.recv(), state.restarts()), (Ok(10), 3), "{place:?}");
            assert!(stop_all(&mut supervisor).is_empty());
        }
    }

    #[test]
    fn an_actor_that_fails_while_stopping_gets_two_more_tries() {
        let mut supervisor = Supervisor::default();
        let body = async |context: &Context| {
            context.sleep(HOUR).await;
            panic!("every time");
        };
        let state = supervisor.spawn(at(Place::OwnThread), Scripted(body)).unwrap();
        assert_eq!((stop_all(&mut supervisor).len(), state.restarts()), (0, 2));
    }

    #[test]
    fn a_stage_is_told_to_stop_only_after_the_one_before_and_a_group_stops_alone() {
        let (mut supervisor, (order, stopped)) = (Supervisor::default(), flume::unbounded());
        for (stage, place) in [2, 0, 1, 0, 3].into_iter().zip(places().into_iter().cycle()) {
            let order = order.clone();
            let body = async move |context: &Context| {
                context.sleep(HOUR).await;
                Ok(order.send(stage)?)
            };
            let group = (stage == 3).then(|| "feed".to_owned());
            supervisor.spawn(ActorSpec { stage, group, ..at(place) }, Scripted(body)).unwrap();
        }
        supervisor.stop(|spec| spec.group.is_some(), |_| Instant::now() + HOUR);
        assert_eq!(supervisor.roster().actors().len(), 4);
        stop_all(&mut supervisor);
        assert_eq!(Vec::from_iter(stopped.drain()), [3, 0, 0, 1, 2]);
    }

    #[test]
    fn a_stuck_actor_is_noticed_and_named_and_runs_where_it_was_placed() {
        let (mut supervisor, (report, placed)) = (Supervisor::default(), flume::bounded(1));
        let body = async move |_: &Context| {
            report.send(cpus::allowed()?)?;
            std::future::pending().await
        };
        supervisor.spawn(at(Place::FirstOnCore(last_cpu())), Scripted(body)).unwrap();
        assert_eq!(placed.recv().unwrap(), [last_cpu()]);
        assert_eq!([supervisor.have_turned(), supervisor.have_turned()], [true, false]);
        assert_eq!(supervisor.stop(|_| true, |_| Instant::now()), ["actor"]);
    }

    #[test]
    fn neither_a_busy_actor_nor_blocking_work_keeps_the_core_from_the_first() {
        let mut supervisor = Supervisor::default();
        let (release, released) = flume::bounded::<()>(0);
        let blocked = async move |context: &Context| {
            let released = released.clone();
            Ok(context.unblock(move || _ = released.recv()).await?)
        };
        let busy = async |context: &Context| {
            while !context.stop.is_requested() {
                executor::share_core().await;
            }
            Ok(())
        };
        let (report, finished) = flume::bounded(1);
        let first = async move |_: &Context| {
            for _ in 0..20 {
                executor::sleep(Duration::from_millis(1)).await;
            }
            Ok(report.send(())?)
        };
        supervisor.spawn(at(Place::OnCore(last_cpu())), Scripted(blocked)).unwrap();
        supervisor.spawn(at(Place::OnCore(last_cpu())), Scripted(busy)).unwrap();
        supervisor.spawn(at(Place::FirstOnCore(last_cpu())), Scripted(first)).unwrap();
        assert_eq!(finished.recv_timeout(Duration::from_secs(60)), Ok(()));
        drop(release);
        assert!(stop_all(&mut supervisor).is_empty());
    }
}
