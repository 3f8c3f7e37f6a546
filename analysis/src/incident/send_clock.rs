//! Puts the datagrams of several recordings on one clock, in the order that they were sent.
//!
//! Receive times cannot: the paths differ in length and the sites' clocks in truth. Send times
//! are the same everywhere, but each publisher has its own clock, which may step or be absent.

use std::net::Ipv4Addr;

use dz_wire::SECOND;
use foldhash::HashMap;

use crate::loss::{GAP_OPEN_NS, INSTANCES_MAX};

/// Two publishers whose clocks seem this close are taken to agree.
const AGREE_NS: u64 = SECOND / 100;

#[derive(Debug)]
pub struct SendClock {
    /// What to add to each source's send times.
    sources: HashMap<Ipv4Addr, i64>,
    latest: (Option<Ipv4Addr>, i64),
    /// What to add to each lane's receive times, as of its latest datagram.
    lanes: Vec<Option<i64>>,
    /// That of any lane, for one that has only just begun.
    any_lane: Option<i64>,
}

fn difference(a: u64, b: u64) -> i64 {
    a.wrapping_sub(b) as i64
}

impl SendClock {
    pub fn new(lanes: usize) -> Self {
        let (sources, latest, any_lane) = Default::default();
        Self { sources, latest, lanes: vec![None; lanes], any_lane }
    }

    /// The time of something that has no send time.
    #[inline]
    pub fn estimate(&self, lane: usize, recv_ns: u64) -> u64 {
        recv_ns.saturating_add_signed(self.lanes[lane].or(self.any_lane).unwrap_or(0))
    }

    #[inline]
    pub fn place(&mut self, lane: usize, source: Ipv4Addr, send_ns: u64, recv_ns: u64) -> u64 {
        let estimate_ns = self.estimate(lane, recv_ns);
        if send_ns == 0 {
            return estimate_ns;
        }
        let known = match self.latest {
            (Some(latest), offset) if latest == source => Some(offset),
            _ => self.sources.get(&source).copied(),
        };
        let fits = |offset, slack_ns| {
            send_ns.wrapping_add_signed(offset).abs_diff(estimate_ns) <= slack_ns
        };
        let offset = match known {
            Some(offset) if self.lanes[lane].is_none() || fits(offset, GAP_OPEN_NS) => offset,
            _ if fits(self.latest.1, AGREE_NS) => self.latest.1,
            _ => difference(estimate_ns, send_ns),
        };
        if known != Some(offset) && (known.is_some() || self.sources.len() < INSTANCES_MAX) {
            self.sources.insert(source, offset);
        }
        let at_ns = send_ns.wrapping_add_signed(offset);
        (self.latest, self.any_lane) = ((Some(source), offset), Some(difference(at_ns, recv_ns)));
        self.lanes[lane] = self.any_lane;
        at_ns
    }
}
