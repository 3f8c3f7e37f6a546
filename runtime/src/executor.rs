//! A glommio executor on the calling thread, which stays where the supervisor pinned it.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_lite::future;
use glommio::io::{PollState, PollableFd};
pub use glommio::timer::sleep;
use glommio::{LocalExecutorBuilder, Placement};
use nix::sys::resource::{Resource, getrlimit};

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

/// Runs `main` to its end.
pub fn block_on<T>(main: impl Future<Output = T>) -> Result<T, Denied> {
    probe()?;
    // Files bring their own buffers, so glommio's locked ones stay at their minimum.
    let builder = LocalExecutorBuilder::new(Placement::Unbound).io_memory(0);
    let executor = builder.make().map_err(|error| Denied::Other(error.to_string()))?;
    Ok(executor.run(main))
}

/// `None` if `work` took longer than `limit`.
pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let expiry = async {
        sleep(limit).await;
        None
    };
    future::or(async { Some(work.await) }, expiry).await
}

/// A standing interest in a descriptor becoming readable.
pub struct Readable {
    state: PollState,
    fd: PollableFd<RawFd>,
}

impl Readable {
    /// Drop this before closing `fd`.
    pub fn new(fd: &impl AsRawFd) -> io::Result<Self> {
        Ok(Self { state: PollState::new(), fd: PollableFd::new(fd.as_raw_fd())? })
    }

    /// Ready on data, hang-up or error alike: the next read tells which.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.fd.poll_readable(context, &mut self.state).map(|_| self.state = PollState::new())
    }
}
