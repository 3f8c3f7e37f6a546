//! One glommio executor for each core, and waits that work both there and on an actor's own thread.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::pin::Pin;
use std::time::Duration;
use std::{io, thread};

use futures_lite::future;
use glommio::io::{PollState, PollableFd};
use glommio::{Latency, LocalExecutorBuilder, Placement, Shares, TaskQueueHandle};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::{cpus, disk};

/// The longest that a busy actor keeps the core while the first one has work.
const TIME_SLICE: Duration = Duration::from_millis(2);
/// On a starved CPU, glommio has been seen to sleep through its own timer and never wake. So a
/// timer of the kernel's ends any wait.
const BACKSTOP_EVERY: Duration = Duration::from_millis(500);
/// glommio refuses to start with less.
const MEMLOCK_MIN: u64 = 512 << 10;

/// Why no executor can run here.
#[derive(Debug, thiserror::Error)]
pub enum Denied {
    #[error(
        "io_uring is not available: {0}\n  fix: allow io_uring_setup, io_uring_enter and \
         io_uring_register in the seccomp profile (Docker's default denies them), and set the \
         sysctl kernel.io_uring_disabled to 0"
    )]
    IoUring(io::Error),
    #[error(
        "RLIMIT_MEMLOCK is {} KiB, and io_uring needs more locked memory than that\n  fix: set \
         LimitMEMLOCK=64M in the systemd unit, or run `ulimit -l 65536`",
        .0 >> 10
    )]
    LockedMemory(u64),
    #[error("the executor did not start: {0}")]
    Other(String),
}

/// Finds what would keep an executor from starting, which glommio reports badly or by panicking.
pub fn probe() -> Result<(), Denied> {
    let (memlock, _) = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap_or_default();
    let ring = io_uring::IoUring::new(2)
        .and_then(|ring| ring.submitter().register_probe(&mut io_uring::Probe::new()));
    match ring {
        Err(error) if error.kind() != io::ErrorKind::OutOfMemory => Err(Denied::IoUring(error)),
        Ok(()) if memlock >= MEMLOCK_MIN => Ok(()),
        _ => Err(Denied::LockedMemory(memlock)),
    }
}

thread_local! {
    static IS_ON_CORE: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn is_on_core() -> bool {
    IS_ON_CORE.get()
}

/// Who gets a core that both want.
#[derive(Clone, Copy)]
pub(crate) enum Priority {
    First,
    Ordinary,
}

/// Called on the core, so that the future need not be `Send`.
type MakeTask = Box<dyn FnOnce() -> Pin<Box<dyn Future<Output = ()>>> + Send>;

/// A pinned thread with an executor. It ends when this is dropped.
pub(crate) struct Core(flume::Sender<(Priority, MakeTask)>);

impl Core {
    pub fn start(cpu: usize) -> anyhow::Result<Self> {
        probe()?;
        let ((core, tasks), (report, started)) = (flume::unbounded(), flume::bounded(1));
        let name = format!("core-{cpu}");
        thread::Builder::new().name(name.clone()).spawn(move || {
            cpus::pin_or_warn(&[cpu], &name);
            IS_ON_CORE.set(true);
            // Files bring their own buffers, so glommio's locked ones stay at their minimum.
            let builder = LocalExecutorBuilder::new(Placement::Unbound).io_memory(0);
            let outcome = match builder.preempt_timer(TIME_SLICE).make() {
                Ok(executor) => executor.run(serve(&tasks, || drop(report.send(Ok(()))))),
                Err(error) => Err(io::Error::other(error.to_string())),
            };
            let _ = report.try_send(outcome);
        })?;
        started.recv()?.map_err(|error| Denied::Other(error.to_string()))?;
        Ok(Self(core))
    }

    pub fn spawn<F: Future<Output = ()> + 'static>(
        &self,
        priority: Priority,
        make: impl FnOnce() -> F + Send + 'static,
    ) -> anyhow::Result<()> {
        let sent = self.0.send((priority, Box::new(|| Box::pin(make()))));
        sent.map_err(|_| anyhow::anyhow!("the executor has ended"))
    }
}

async fn serve(
    tasks: &flume::Receiver<(Priority, MakeTask)>,
    started: impl FnOnce(),
) -> io::Result<()> {
    let queue = |shares, name| {
        glommio::executor().create_task_queue(Shares::Static(shares), Latency::NotImportant, name)
    };
    let (first, ordinary) = (queue(1000, "first"), queue(20, "ordinary"));
    spawn_into(first, disk::open()?);
    spawn_into(first, backstop()?);
    started();
    while let Ok((priority, make)) = tasks.recv_async().await {
        match priority {
            Priority::First => spawn_into(first, make()),
            Priority::Ordinary => spawn_into(ordinary, make()),
        }
    }
    Ok(())
}

fn spawn_into(queue: TaskQueueHandle, task: impl Future<Output = ()> + 'static) {
    glommio::spawn_local_into(task, queue).expect("no queue is ever removed").detach();
}

fn backstop() -> io::Result<impl Future<Output = ()>> {
    let flags = TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC;
    let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
    timer.set(Expiration::Interval(BACKSTOP_EVERY.into()), TimerSetTimeFlags::empty())?;
    let mut expiry = Readable::new(timer.as_fd().as_raw_fd())?;
    Ok(async move {
        loop {
            expiry.wait().await;
            // Reading clears it, and fails only if it is clear already.
            let _ = timer.wait();
        }
    })
}

pub async fn sleep(duration: Duration) {
    if is_on_core() {
        glommio::timer::sleep(duration).await;
    } else {
        async_io::Timer::after(duration).await;
    }
}

/// `None` if `work` took longer than `limit`.
pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let expiry = async {
        sleep(limit).await;
        None
    };
    future::or(async { Some(work.await) }, expiry).await
}

/// Lets the core's other actors run, if this one has had its time slice. It costs one load if not.
pub async fn share_core() {
    if is_on_core() {
        glommio::yield_if_needed().await;
    }
}

/// A standing interest, on a core, in a descriptor becoming readable.
pub(crate) struct Readable {
    state: PollState,
    fd: PollableFd<RawFd>,
}

impl Readable {
    /// Drop this before closing `fd`.
    pub fn new(fd: RawFd) -> io::Result<Self> {
        Ok(Self { state: PollState::new(), fd: PollableFd::new(fd)? })
    }

    /// Ready on data, hang-up or error alike. If it is dropped unfinished, the next call carries on.
    pub async fn wait(&mut self) {
        let _ = future::poll_fn(|context| self.fd.poll_readable(context, &mut self.state)).await;
    }
}

/// Wakes an actor on a core when anything new comes to any of its descriptors.
///
/// Unlike a wait in io_uring it keeps no descriptor open, so closing one takes effect at once.
pub struct Arrivals {
    /// First, so that it is dropped before `epoll` closes.
    readable: Readable,
    epoll: Epoll,
}

impl Arrivals {
    pub fn new() -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        Ok(Self { readable: Readable::new(epoll.0.as_raw_fd())?, epoll })
    }

    /// Watches `fd` until it is closed.
    pub fn watch(&self, fd: impl AsFd) -> io::Result<()> {
        // By edge, since a socket whose device is down stays readable.
        Ok(self.epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?)
    }

    pub async fn next(&mut self) {
        self.readable.wait().await;
        // What is left over only ends the next wait at once.
        let _ = self.epoll.wait(&mut [EpollEvent::empty(); 64], EpollTimeout::ZERO);
    }
}
