//! What the engine finds, and how it is told.

use std::net::Ipv4Addr;
use std::sync::Arc;

use dz_wire::{PortRole, Protocol};
use serde::{Deserialize, Serialize};

use crate::mark::{Hole, Mark, Waypoint};

/// One publisher's channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ChannelKey {
    pub source_addr: Ipv4Addr,
    pub group_addr: Ipv4Addr,
    pub channel_id: u8,
    /// Tells apart the feeds that share all of these, from 0 in order of arrival.
    #[serde(default)]
    pub nth_feed: u8,
}

/// What a fact is about: one port of a channel, or all of its ports if they share a counter.
#[derive(Clone, Copy, Debug)]
pub struct Stream<'a> {
    pub channel: ChannelKey,
    pub feed: &'a Arc<str>,
    /// Where its numbers wrap, those in facts count on past [`Protocol::number_mask`].
    pub protocol: Protocol,
    /// For a fact about a shared counter, the first port by role and number.
    pub port: u16,
    pub role: PortRole,
    pub shares_counter: bool,
}

/// What an arrival turned out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fit {
    /// The highest of its era so far.
    InOrder,
    /// It came after a higher number, while its gap was still open.
    Reordered,
    /// It came after its gap had closed.
    Late,
    Duplicate,
    /// Its number belongs to no era.
    Stray,
}

/// Where an arrival stands among those of its port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub position: u64,
    /// The era's ordinal, from 1.
    pub era: u32,
    pub fit: Fit,
    /// Its era is not the newest of its port.
    pub is_superseded: bool,
}

/// What is known of an arrival at once.
#[derive(Clone, Copy, Debug)]
pub struct Taken {
    pub channel: ChannelKey,
    pub shares_counter: bool,
    pub position: u64,
    /// The engine's clock.
    pub now_ns: u64,
    /// Its era, if it simply follows the highest number. Any other gets a [`Fact::Placed`].
    pub next_in_era: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fact {
    /// An arrival that could be a restart is placed only when later ones show what it was. One that
    /// was in order is placed again if they show that it was a stray.
    Placed(Placement),
    /// An era's first arrival in this object.
    Era {
        session: u64,
        anchor: Mark,
        certain: bool,
        continuation: bool,
    },
    /// These two arrived, and every number between them.
    Held {
        session: u64,
        first: Mark,
        last: Mark,
        /// Of those between: the first of each second, and both sides of a pause or a step back.
        waypoints: Vec<Waypoint>,
    },
    /// This arrived apart from any run, as one that is late does.
    HeldAlone {
        session: u64,
        mark: Mark,
    },
    Gap(Gap),
    /// Something arrived between these receive times that no [`Fact::Held`] may cover.
    Unaccounted {
        from_ns: u64,
        to_ns: u64,
    },
    Arrivals(Arrivals),
}

/// Numbers that did not come while they were awaited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gap {
    pub hole: Hole,
    pub session: u64,
    /// The era's ordinal, from 1.
    pub era: u32,
    /// When the era's first datagram arrived on the stream's port.
    pub era_anchor_ns: u64,
    /// The era's beginning was watched, and nothing since has gone unwatched.
    pub era_certain: bool,
    /// Numbers spanned by all of the stream's eras so far.
    pub spanned: u64,
    /// On another reading of the traffic, these numbers were never due here.
    pub doubtful: bool,
    /// Too many gaps were open for it to wait its full time.
    pub closed_early: bool,
}

/// A gap that has not closed yet.
#[derive(Clone, Copy, Debug)]
pub struct OpenGap<'a> {
    pub hole: &'a Hole,
    /// `None` if its numbers could have come on any port.
    pub role: Option<PortRole>,
    pub closes_now: bool,
}

/// One port's arrivals since they were last told.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Arrivals {
    pub count: u64,
    pub first_seq: u64,
    pub last_seq: u64,
    /// A bit for each session, modulo 256.
    #[serde(rename = "reset_counts")]
    sessions: [u64; 4],
    pub duplicates: u64,
    pub reordered: u64,
    pub late: u64,
}

impl Arrivals {
    #[inline(always)]
    pub(crate) fn add(&mut self, session: u64, seq: u64, count: u64) {
        if self.count == 0 {
            self.first_seq = seq;
        }
        (self.count, self.last_seq) = (self.count + count, seq);
        self.sessions[(session / 64 % 4) as usize] |= 1 << (session % 64);
    }

    /// The lowest byte of each session that was seen.
    pub fn sessions(&self) -> impl Iterator<Item = u8> {
        (0..=u8::MAX).filter(|it| self.sessions[usize::from(it / 64)] >> (it % 64) & 1 == 1)
    }
}

/// Is told what the engine finds.
pub trait Listener {
    /// If not, it is spared the gaps and the runs.
    const WANTS_NUMBERS: bool = true;

    fn fact(&mut self, stream: Stream<'_>, fact: &Fact);

    /// Some of `open` are about to be told as facts, in this order. `slot` is the present one, and
    /// `reach` is how many positions out of order datagrams have been arriving.
    fn gaps_closing<'a>(
        &mut self,
        _open: impl Iterator<Item = OpenGap<'a>>,
        _slot: u64,
        _reach: u64,
    ) {
    }

    /// About once a second. A gap that closes from now on starts and ends at one of `pins`, or
    /// within `reach` of `position`, or later.
    fn checked(&mut self, _pins: impl Iterator<Item = u64>, _position: u64, _reach: u64) {}
}

impl Listener for () {
    const WANTS_NUMBERS: bool = false;

    fn fact(&mut self, _: Stream<'_>, _: &Fact) {}
}

/// Keeps the placements for whoever has a [`Reorder`](crate::Reorder) for each channel.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Placements(pub Vec<(ChannelKey, Placement)>);

impl Listener for Placements {
    const WANTS_NUMBERS: bool = false;

    fn fact(&mut self, stream: Stream<'_>, fact: &Fact) {
        if let Fact::Placed(placement) = fact {
            self.0.push((stream.channel, *placement));
        }
    }
}
