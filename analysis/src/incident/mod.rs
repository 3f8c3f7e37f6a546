//! The folds that settle an incident: rates, latency, silences, races, merging and looping.

mod arbitration;
mod distribution;
mod merge;
mod race;
mod renumbering;
mod schedule;
mod send_clock;
mod sightings;
mod traffic;

pub use arbitration::{Arbiter, NumberOrder};
pub use distribution::Distribution;
pub use merge::{Copy, Difference, Holding, Merger};
pub use race::{Arrival, RACE_NS, Race, Standing};
pub use renumbering::Renumbering;
pub use schedule::{Pace, Schedule};
pub use send_clock::SendClock;
pub use sightings::{SeenFeed, Sightings};
pub use traffic::{Cell, Peak, Presence, Timeline, Traffic};

use std::net::Ipv4Addr;

use dz_wire::ChannelInstance;

/// A channel instance, and the group that it is sent to.
pub type Stream = (ChannelInstance, Ipv4Addr);
