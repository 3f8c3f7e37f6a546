//! A request to stop that can be checked, slept on, awaited or polled as a descriptor.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

#[derive(Clone)]
pub struct Stop(Arc<Inner>);

struct Inner {
    requested: AtomicBool,
    /// Dropping these ends wakes everyone who waits on the other ends.
    open_ends: Mutex<Option<(flume::Sender<()>, PipeWriter)>>,
    channel: flume::Receiver<()>,
    pipe: PipeReader,
}

impl Stop {
    pub fn new() -> io::Result<Self> {
        let (sender, channel) = flume::bounded(0);
        let (pipe, writer) = io::pipe()?;
        let open_ends = Mutex::new(Some((sender, writer)));
        Ok(Self(Arc::new(Inner { requested: false.into(), open_ends, channel, pipe })))
    }

    pub fn request(&self) {
        self.0.requested.store(true, Ordering::Release);
        self.0.open_ends.lock().unwrap_or_else(PoisonError::into_inner).take();
    }

    pub fn is_requested(&self) -> bool {
        self.0.requested.load(Ordering::Acquire)
    }

    /// Sleeps for `duration` or until the request, and says whether it has come.
    pub fn sleep(&self, duration: Duration) -> bool {
        let _ = self.0.channel.recv_timeout(duration);
        self.is_requested()
    }

    pub async fn requested(&self) {
        let _ = self.0.channel.recv_async().await;
    }
}

/// Readable once the request has come.
impl AsFd for Stop {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.pipe.as_fd()
    }
}
