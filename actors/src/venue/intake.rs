//! Reads the input and stamps it. It does nothing else, so that a slow disk delays no stamp.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dz_runtime::{Actor, Context, Mailbox, wall_ns};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::writer::Counts;

const READ_LEN: usize = 64 << 10;
/// With this much unwritten, reading pauses. A pipe then makes its writer wait, and loses nothing.
const BACKLOG_MAX: usize = 64 << 20;
/// Never reached, since each read weighs on the backlog.
pub(super) const READS_MAX: usize = 2 * BACKLOG_MAX / size_of::<Stamped>();
/// Enough to empty the largest pipe, and to stop on one that never empties.
const READS_AT_STOP: u32 = 32;

/// What one read returned.
pub(super) struct Stamped {
    pub recv_ns: u64,
    /// Empty at the end of the input.
    pub bytes: Vec<u8>,
}

impl Stamped {
    pub fn weight(&self) -> usize {
        self.bytes.len() + size_of::<Self>()
    }
}

pub(super) struct Intake {
    pub input: File,
    pub to_writer: Mailbox<Stamped>,
    pub counts: Arc<Counts>,
}

impl Actor for Intake {
    /// Returns at the end of the input, or once what had arrived before the stop is read.
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        let (Self { input, to_writer, counts }, stop) = (self, &context.stop);
        let (mut buffer, mut reads_left, mut has_paused) =
            (vec![0; READ_LEN], READS_AT_STOP, false);
        while reads_left > 0 {
            while counts.backlog.load(Relaxed) > BACKLOG_MAX
                && !stop.sleep(Duration::from_millis(1))
            {
                if !std::mem::replace(&mut has_paused, true) {
                    tracing::warn!("the input outruns the disk, so some messages are stamped late");
                }
            }
            let is_stopping = stop.is_requested();
            let mut fds =
                [input.as_fd(), stop.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
            let polled = poll(&mut fds, PollTimeout::NONE);
            match (fds[0].any() == Some(false), is_stopping && polled.is_ok()) {
                (true, true) => break,
                (true, false) => continue,
                _ => reads_left -= u32::from(is_stopping),
            }
            let len = match input.read(&mut buffer) {
                Ok(len) => len,
                Err(it) if matches!(it.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {
                    continue;
                }
                Err(error) => {
                    counts.read_failed.store(true, Relaxed);
                    tracing::error!("cannot read the input: {error}");
                    break;
                }
            };
            let read = Stamped { recv_ns: wall_ns(), bytes: buffer[..len].into() };
            counts.backlog.fetch_add(read.weight(), Relaxed);
            if to_writer.send_blocking(read).is_err() || len == 0 {
                break;
            }
        }
        Ok(())
    }
}
