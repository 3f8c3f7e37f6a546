//! Tells a datagram that a capture saw twice from one that came twice.
//!
//! `tcpdump -i any` sees it on each device that it crosses, and a SPAN on each port.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::BuildHasher;
use std::net::SocketAddrV4;

use dz_wire::packet::Link;
use dz_wire::{Datagram, SECOND};
use foldhash::quality::FixedState;
use foldhash::{HashMap, HashSet};

use super::{Census, Packet};

/// Sightings of one datagram come within this of each other.
const WITHIN_NS: u64 = SECOND / 10;
/// The last moments of a capture may hold only a first sighting.
const UNFINISHED_NS: u64 = SECOND / 1000;
const REMEMBERED_MAX: usize = 65_536;
const NAMED_MAX: usize = 8;

#[derive(Clone, Copy, Debug)]
struct Sightings {
    /// A digest of the link header, the TTL and whether it was tunnelled, as first seen.
    view: u64,
    /// How often it has been seen that way.
    times: u32,
    only_in_tunnel: bool,
    dst: SocketAddrV4,
    seq: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Copies {
    /// Every datagram is seen twice alike, so only a third sighting is a duplicate.
    is_doubled: bool,
    /// The receive times and digests of those that are remembered, oldest first.
    recent: VecDeque<(u64, u64)>,
    sightings: HashMap<u64, Sightings>,
    /// Destinations whose datagrams are seen inside a tunnel, and again outside it.
    untunnelled: HashSet<SocketAddrV4>,
    has_several_devices: bool,
    datagrams: u64,
    /// How many of them have been seen alike twice, and three times.
    seen_twice: u64,
    seen_thrice: u64,
    seen_otherwise: u64,
}

impl Copies {
    /// What to read a capture with, once this has been given its start. `None` if it has no copies.
    pub fn learned(self) -> Option<Self> {
        let is_doubled =
            4 * self.seen_twice > 3 * self.datagrams && 4 * self.seen_thrice < self.datagrams;
        // A network that repeats a few datagrams may do so by another route.
        let has_copies = is_doubled
            || 2 * self.seen_otherwise > self.datagrams
            || self.has_several_devices
            || !self.untunnelled.is_empty();
        has_copies.then(|| Self { is_doubled, ..Self::default() })
    }

    pub fn is_copy(
        &mut self,
        packet: &Packet<'_>,
        datagram: &Datagram<'_>,
        is_in_tunnel: bool,
        census: &mut Census,
    ) -> bool {
        let Datagram { recv_ns, src, dst, ttl, payload, wire_len, .. } = *datagram;
        self.forget(|at_ns| at_ns.abs_diff(recv_ns) > WITHIN_NS, census);
        let link_len = match packet.link {
            Some(Link::Ethernet | Link::LinuxCooked) => 16,
            Some(Link::LinuxCooked2) => 20,
            _ => 0,
        };
        self.has_several_devices |=
            matches!(packet.link, Some(Link::LinuxCooked | Link::LinuxCooked2));
        let view =
            FixedState::default().hash_one((packet.frame.get(..link_len), ttl, is_in_tunnel));
        // A snap length keeps less of a datagram that is in a tunnel, so its numbers stand for it.
        let numbers = datagram.envelope().map(|it| (it.seq, it.channel_id, it.session, it.send_ns));
        let compared = if numbers.is_some() { &[] } else { payload };
        let digest = FixedState::default().hash_one((src, dst, wire_len, numbers, compared));
        let known = match self.sightings.entry(digest) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let seq = numbers.map(|it| it.0);
                new.insert(Sightings { view, times: 1, only_in_tunnel: is_in_tunnel, dst, seq });
                self.recent.push_back((recv_ns, digest));
                self.datagrams += 1;
                return false;
            }
        };
        if known.only_in_tunnel && !is_in_tunnel {
            known.only_in_tunnel = false;
            self.untunnelled.insert(dst);
        }
        let is_alike = known.view == view;
        known.times += u32::from(is_alike);
        match known.times {
            _ if !is_alike => self.seen_otherwise += 1,
            2 => self.seen_twice += 1,
            3 => self.seen_thrice += 1,
            _ => {}
        }
        let is_copy = !is_alike || (self.is_doubled && known.times % 2 == 0);
        census.copies += u64::from(is_copy);
        is_copy
    }

    /// The capture has ended.
    pub fn finish(mut self, census: &mut Census) {
        let last_ns = self.recent.back().map_or(0, |it| it.0);
        self.forget(|at_ns| at_ns.abs_diff(last_ns) > UNFINISHED_NS, census);
    }

    fn forget(&mut self, is_old: impl Fn(u64) -> bool, census: &mut Census) {
        while let Some(&(at_ns, digest)) = self.recent.front()
            && (is_old(at_ns) || self.recent.len() >= REMEMBERED_MAX)
        {
            self.recent.pop_front();
            let is_lost = |it: &Sightings| it.only_in_tunnel && self.untunnelled.contains(&it.dst);
            let Some(Sightings { dst, seq, .. }) = self.sightings.remove(&digest).filter(is_lost)
            else {
                continue;
            };
            census.tunnel_only += 1;
            let named = &mut census.tunnel_only_named;
            if named.len() < NAMED_MAX {
                let number = seq.map_or("one".into(), |seq| format!("number {seq}"));
                named.push(format!("{number} to {dst}"));
            }
        }
    }
}
