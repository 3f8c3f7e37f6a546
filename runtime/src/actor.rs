//! What an actor is, where it runs, and what it may ask of the runtime.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{io, thread};

use futures_lite::future;

use crate::{Inbox, Stop, cpus, executor};

/// An async task that owns its state and takes messages from an [`Inbox`].
pub trait Actor: Send + 'static {
    /// Runs until the work is done, or [`Context::stop`] is requested. After an error or a panic
    /// it is called again, on the state that was left.
    fn run(&mut self, context: &Context) -> impl Future<Output = anyhow::Result<()>>;
}

/// Where an actor runs, which says whether it may block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// On this CPU's executor, ahead of its other actors. It waits for no device, disk or actor,
    /// so one that stops calling [`Context::beat`] is stuck.
    FirstOnCore(usize),
    /// On this CPU's executor. What could block goes through [`Context::unblock`].
    OnCore(usize),
    /// On a thread of its own, where it may block. This needs no io_uring.
    OwnThread,
}

pub struct ActorSpec {
    pub name: String,
    /// Lower stages are stopped first.
    pub stage: usize,
    pub place: Place,
    /// For its own thread, and for its blocking work. Empty leaves them where the process may run.
    pub thread_cpus: Vec<usize>,
    /// Those threads run at a lower priority than their neighbours.
    pub gives_way: bool,
    /// Names actors that are stopped together while the rest go on.
    pub group: Option<String>,
}

impl ActorSpec {
    /// On a thread of its own, anywhere.
    pub fn new(name: impl Into<String>, stage: usize) -> Self {
        Self {
            name: name.into(),
            stage,
            place: Place::OwnThread,
            thread_cpus: Vec::new(),
            gives_way: false,
            group: None,
        }
    }

    pub fn cpus(&self) -> Vec<usize> {
        match self.place {
            Place::FirstOnCore(cpu) | Place::OnCore(cpu) => vec![cpu],
            Place::OwnThread => self.thread_cpus.clone(),
        }
    }

    /// Gives the calling thread the actor's CPUs and priority.
    pub(crate) fn adopt_thread(&self) {
        if self.gives_way {
            cpus::give_way();
        }
        if !self.thread_cpus.is_empty() {
            cpus::pin_or_warn(&self.thread_cpus, &self.name);
        }
    }
}

/// What can be seen of an actor from outside.
pub struct ActorState {
    pub spec: ActorSpec,
    pub(crate) running: AtomicBool,
    pub(crate) restarts: AtomicU64,
    beats: AtomicU64,
}

impl ActorState {
    pub(crate) fn new(spec: ActorSpec) -> Self {
        Self { spec, running: true.into(), restarts: 0.into(), beats: 0.into() }
    }

    pub fn is_running(&self) -> bool {
        self.running.load(Relaxed)
    }

    pub fn restarts(&self) -> u64 {
        self.restarts.load(Relaxed)
    }

    pub(crate) fn beats(&self) -> u64 {
        self.beats.load(Relaxed)
    }
}

/// Why [`Context::next`] returned.
#[derive(Debug, PartialEq, Eq)]
pub enum Wake<T> {
    Message(T),
    Timeout,
    /// The actor is to stop, and its inbox is empty.
    Stop,
}

impl<T> Wake<T> {
    pub fn message(self) -> Option<T> {
        match self {
            Self::Message(message) => Some(message),
            Self::Timeout | Self::Stop => None,
        }
    }
}

/// Handed to each run of an actor.
pub struct Context {
    pub stop: Stop,
    pub state: Arc<ActorState>,
}

impl Context {
    /// Waits for a message, for up to `timeout`.
    pub async fn next<T>(&self, inbox: &Inbox<T>, timeout: Duration) -> Wake<T> {
        let message = async { Wake::Message(inbox.next().await) };
        let stop = async {
            self.stop.requested().await;
            inbox.try_next().map_or(Wake::Stop, Wake::Message)
        };
        executor::within(timeout, future::or(message, stop)).await.unwrap_or(Wake::Timeout)
    }

    /// Sleeps for `duration` or until the request to stop, and says whether that has come.
    pub async fn sleep(&self, duration: Duration) -> bool {
        executor::within(duration, self.stop.requested()).await.is_some()
    }

    /// Runs `work` where it may block. Its panic is the actor's.
    pub async fn unblock<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        if self.state.spec.place == Place::OwnThread {
            return Ok(work());
        }
        // A thread for each call, since a pool's would keep the priority of its lowest user.
        let (state, (done, outcome)) = (self.state.clone(), flume::bounded(1));
        thread::Builder::new().name(state.spec.name.clone()).spawn(move || {
            state.spec.adopt_thread();
            let _ = done.send(catch_unwind(AssertUnwindSafe(work)));
        })?;
        let outcome = outcome.recv_async().await.map_err(io::Error::other)?;
        Ok(outcome.unwrap_or_else(|panic| resume_unwind(panic)))
    }

    /// Shows the supervisor that the actor's loop still turns.
    #[inline]
    pub fn beat(&self) {
        // Only this actor writes it.
        self.state.beats.store(self.state.beats() + 1, Relaxed);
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
