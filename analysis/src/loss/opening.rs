//! What is known of an input before it is read.

use std::net::Ipv4Addr;
use std::sync::Arc;

use dz_wire::{Chain, DropScope, PortRole, SegmentId};

/// What is known of an object, a window or a file before it is read.
#[derive(Clone, Debug, Default)]
pub struct Opening {
    /// Unset lets each channel's magic name its feed.
    pub feed: Option<Arc<str>>,
    pub chain: Option<Chain>,
    /// It holds or declares everything that reached the recorder.
    pub complete: bool,
    pub drop_scope: Option<DropScope>,
    /// Its gaps are clean only in times that it says were watched.
    pub watches_host: bool,
    /// The time that it covers, if its manifest says. It may have no datagram.
    pub span_ns: Option<(u64, u64)>,
    /// The role, group and number of each port that was joined.
    pub joined: Vec<(PortRole, Ipv4Addr, u16)>,
}

impl Opening {
    /// Whether nothing lies between the object `last` and this one.
    pub fn follows(&self, last: Option<&SegmentId>) -> bool {
        self.chain.as_ref().is_none_or(|chain| chain.follows(last))
    }
}
