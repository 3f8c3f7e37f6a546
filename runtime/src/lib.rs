//! Actors, their mailboxes and supervisor, pinned executors and io_uring files. Knows no feed.

mod actor;
pub mod append;
mod buffer;
pub mod cpus;
mod disk;
pub mod executor;
mod mailbox;
pub mod namespace;
mod stop;
mod supervisor;

pub use actor::{Actor, ActorSpec, ActorState, Context, Place, Wake};
pub use buffer::Buffer;
pub use mailbox::{Inbox, Mailbox, mailbox};
pub use stop::Stop;
pub use supervisor::{Roster, Supervisor};

/// Unix nanoseconds, on the clock that stamps packets.
pub fn wall_ns() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64)
}
