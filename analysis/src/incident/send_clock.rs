//! Puts the datagrams of several recordings on one clock, in the order that they were sent.
//!
//! Receive times cannot: the paths differ in length and the sites' clocks in truth. Send times
//! are the same everywhere, but each publisher has its own clock, which may step or be absent.

use std::net::Ipv4Addr;

use dz_wire::SECOND;
use foldhash::HashMap;

use crate::cross_site::CLOCK_SLACK_NS;
use crate::loss::{GAP_OPEN_NS, INSTANCES_MAX};

/// Two publishers whose clocks seem this close are taken to agree.
const AGREE_NS: u64 = SECOND / 100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Known {
    /// What to add to the source's send times.
    offset: i64,
    /// What it was before its clock last stepped. Some lane may not have got that far.
    earlier: i64,
    /// A bit for each lane that has had it, modulo 64.
    lanes: u64,
}

/// A lane is one recording.
#[derive(Debug)]
pub struct SendClock {
    sources: HashMap<Ipv4Addr, Known>,
    latest: (Option<Ipv4Addr>, Known),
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

    /// Sets a lane's clock by a source that another lane has, and only then its new sources' by
    /// that. Takes the source, send time and receive time of its first few datagrams.
    pub fn introduce(&mut self, lane: usize, firsts: &[(Ipv4Addr, u64, u64)]) {
        let common = firsts.iter().find(|it| it.1 != 0 && self.sources.contains_key(&it.0));
        for &(source, send_ns, recv_ns) in common.into_iter().chain(firsts) {
            if self.lanes[lane].is_none() || !self.sources.contains_key(&source) {
                self.place(lane, source, send_ns, recv_ns);
            }
        }
    }

    /// Whether any of the lane's datagrams has had a send time.
    #[inline]
    pub fn knows(&self, lane: usize) -> bool {
        self.lanes[lane].is_some()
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
            (Some(latest), known) if latest == source => Some(known),
            _ => self.sources.get(&source).copied(),
        };
        let fits = |offset, slack_ns| {
            send_ns.wrapping_add_signed(offset).abs_diff(estimate_ns) <= slack_ns
        };
        let (is_new, bit) = (self.lanes[lane].is_none(), 1 << (lane % 64));
        let lanes = known.map_or(0, |it| it.lanes);
        // Until two lanes have a source in common, their clocks are only assumed to agree.
        let slack_ns = if lanes & bit == 0 { CLOCK_SLACK_NS } else { GAP_OPEN_NS };
        let other = self.latest.1.offset;
        let offset = match known {
            Some(Known { offset, .. }) if is_new || fits(offset, slack_ns) => offset,
            Some(Known { earlier, .. }) if fits(earlier, GAP_OPEN_NS) => earlier,
            _ if fits(other, if is_new { CLOCK_SLACK_NS } else { AGREE_NS }) => other,
            _ => difference(estimate_ns, send_ns),
        };
        let earlier =
            known.map_or(offset, |it| if it.offset == offset { it.earlier } else { it.offset });
        let now = Known { offset, earlier, lanes: lanes | bit };
        if known != Some(now) && (known.is_some() || self.sources.len() < INSTANCES_MAX) {
            self.sources.insert(source, now);
        }
        let at_ns = send_ns.wrapping_add_signed(offset);
        (self.latest, self.any_lane) = ((Some(source), now), Some(difference(at_ns, recv_ns)));
        self.lanes[lane] = self.any_lane;
        at_ns
    }
}
