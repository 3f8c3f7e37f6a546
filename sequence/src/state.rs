//! All that the engine carries from one arrival to the next.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::channel::Channel;
use crate::limits::is_due;
use crate::series::Turn;

/// A source, a destination and a channel id.
pub(crate) type Address = (Ipv4Addr, SocketAddrV4, u8);

/// Sequences the streams of one vantage. Serialise it between objects to carry on later.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Engine {
    pub(crate) channels: Vec<Channel>,
    /// The index of each instance's channel, and of its port there.
    #[serde(skip)]
    pub(crate) index: HashMap<Address, (usize, usize)>,
    /// The index of the latest arrival's channel.
    pub(crate) latest: usize,
    pub(crate) instances: usize,
    /// Of the latest arrival; the first is 1.
    pub(crate) position: u64,
    /// The greatest receive time so far.
    pub(crate) now_ns: u64,
    pub(crate) next_check_ns: u64,
    /// Since the last check.
    pub(crate) irregular: u32,
    /// Some gap is open, or some arrival undecided.
    pub(crate) unsettled: bool,
    pub(crate) reach: Reach,
    pub(crate) unwatched_slot: u64,
    /// The first arrival after that slot.
    pub(crate) watched_since_ns: Option<u64>,
    /// The ordinal of the object being read, from 1.
    pub(crate) object: u64,
    /// The name of every channel's feed. Unset, each one's first envelope names it.
    pub(crate) feed: Option<Arc<str>>,
    /// Kept for its allocation.
    #[serde(skip)]
    pub(crate) spare: Turn,
}

/// How many positions out of order anything has arrived, and when anything last did.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Reach {
    pub positions: u64,
    pub at_ns: u64,
}

impl Engine {
    /// The slot before the next arrival.
    pub fn slot(&self) -> u64 {
        self.position + 1
    }

    /// The greatest receive time so far.
    pub fn now_ns(&self) -> u64 {
        self.now_ns
    }

    /// Put it back in `spare` afterwards.
    pub(crate) fn turn(&mut self) -> Turn {
        let Self { now_ns, object, unwatched_slot, .. } = *self;
        let watched_long = self.watched_since_ns.is_some_and(|since| is_due(since, now_ns));
        Turn { now_ns, object, unwatched_slot, watched_long, ..std::mem::take(&mut self.spare) }
    }

    /// Catches the index up after channels were evicted, or the engine was deserialised.
    pub(crate) fn reindex(&mut self) {
        if self.index.len() == self.instances {
            return;
        }
        self.index.clear();
        for (at, Channel { key, ports, .. }) in self.channels.iter().enumerate() {
            for (port, it) in ports.iter().enumerate() {
                let destination = SocketAddrV4::new(key.group_addr, it.number);
                self.index.insert((key.source_addr, destination, key.channel_id), (at, port));
            }
        }
    }
}
