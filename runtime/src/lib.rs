//! Pinned executors, lossy mailboxes, a supervisor and io_uring files. Knows no feed.

pub mod append;
pub mod cpus;
pub mod executor;
mod mailbox;
pub mod namespace;
mod stop;
mod supervisor;

pub use mailbox::{Inbox, Mailbox, mailbox};
pub use stop::Stop;
pub use supervisor::{ActorSpec, ActorState, Clock, Context, Failure, Supervisor, SystemClock};

/// Unix nanoseconds, on the clock that stamps packets.
pub fn wall_ns() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64)
}
