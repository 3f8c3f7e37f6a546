//! Finds a feed's datagrams among a file's packets.

use std::collections::hash_map::Entry;
use std::net::SocketAddrV4;

use dz_wire::packet::{Inspection, Udp};
use dz_wire::{
    Datagram, Ending, Feed, Flaw, Header, Note, Observer, PortRole, Reassembler, RoleVotes, Section,
};
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::{Packet, PacketObserver};

const DESTINATIONS_MAX: usize = 65_536;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Decoder {
    fragments: Reassembler,
    #[serde(skip)]
    roles: Roles,
    /// The feed that is wanted, and the destinations on which it has been seen.
    #[serde(skip)]
    only: Option<(Feed, HashSet<SocketAddrV4>)>,
    #[serde(skip)]
    ignores_checksums: bool,
    /// Of the packets so far.
    #[serde(skip)]
    pub flaws: Flaws,
}

/// How many of a feed's packets had each [`Flaw`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flaws {
    pub corrupt: u64,
    pub offload: u64,
}

impl Flaws {
    pub fn count(&mut self, flaw: Flaw) {
        match flaw {
            Flaw::Corrupt => self.corrupt += 1,
            Flaw::Offload => self.offload += 1,
        }
    }
}

impl std::iter::Sum for Flaws {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            corrupt: a.corrupt + b.corrupt,
            offload: a.offload + b.offload,
        })
    }
}

#[derive(Clone, Debug, Default)]
struct Roles {
    stated: Vec<(u16, PortRole)>,
    /// Destinations on which a feed has been seen.
    learned: Option<HashMap<SocketAddrV4, RoleVotes>>,
    /// The latest whose role is settled.
    latest: Option<(SocketAddrV4, PortRole)>,
}

impl Decoder {
    /// Gives these ports these roles in files that name none, whatever their traffic suggests.
    pub fn with_ports(stated: Vec<(u16, PortRole)>) -> Self {
        Self { roles: Roles { stated, ..Default::default() }, ..Default::default() }
    }

    /// Passes over the datagrams of every other feed.
    pub fn keeping(self, only: Option<Feed>) -> Self {
        Self { only: only.map(|feed| (feed, HashSet::default())), ..self }
    }

    /// Believes every datagram, for a file whose addresses were rewritten after it was captured.
    pub fn ignoring_checksums(self, ignores_checksums: bool) -> Self {
        Self { ignores_checksums, ..self }
    }

    /// Fragmented packets that could not be put together.
    pub fn incomplete(&self) -> u64 {
        self.fragments.incomplete()
    }

    /// Calls `deliver` with each feed datagram that `packet` holds or completes. Returns why that
    /// was not all of them, if it was not.
    #[inline(always)]
    pub fn decode(
        &mut self,
        packet: &Packet<'_>,
        mut deliver: impl FnMut(&Datagram<'_>),
    ) -> Option<Flaw> {
        let ip = packet.link?.ipv4(packet.frame)?;
        let Packet { recv_ns, stamp_kind, mut drops_before, .. } = *packet;
        let mut flaw = None;
        self.fragments.push(ip, recv_ns, packet.inspection, |udp, inspection| {
            if inspection == Inspection::BadChecksum && !self.ignores_checksums {
                let is_a_feeds = packet.role.is_some() || self.roles.recognises(&udp);
                let is_wanted = |(feed, seen): &(Feed, HashSet<_>)| {
                    seen.contains(&udp.dst) || feed_of(&udp) == Some(*feed)
                };
                let counts = is_a_feeds && self.only.as_ref().is_none_or(is_wanted);
                return flaw = counts.then_some(Flaw::Corrupt);
            }
            let Some(role) = packet.role.or_else(|| self.roles.of(&udp)) else { return };
            if self.only.as_mut().is_none_or(|(feed, seen)| is_of(*feed, seen, &udp)) {
                let mut datagrams = udp.datagrams(inspection == Inspection::OverMtu);
                for udp in &mut datagrams {
                    let drops_before = std::mem::take(&mut drops_before);
                    deliver(&udp.received(recv_ns, stamp_kind, role, drops_before));
                }
                flaw = datagrams.has_remainder().then_some(Flaw::Offload);
            }
        });
        flaw.inspect(|flaw| self.flaws.count(*flaw))
    }

    pub(super) fn feeding<'a>(
        &'a mut self,
        observer: &'a mut impl Observer,
    ) -> impl PacketObserver {
        Feeding(self, observer)
    }
}

fn feed_of(udp: &Udp<'_>) -> Option<Feed> {
    Feed::from_magic(Header::new(udp.payload)?.magic())
}

/// A datagram whose magic is broken still counts, or its number would look missing.
fn is_of(feed: Feed, seen: &mut HashSet<SocketAddrV4>, udp: &Udp<'_>) -> bool {
    let Some(named) = feed_of(udp) else { return seen.contains(&udp.dst) };
    if named == feed && seen.len() < DESTINATIONS_MAX {
        seen.insert(udp.dst);
    }
    named == feed
}

impl Roles {
    /// `None` for traffic that is no feed's, such as DNS.
    #[inline]
    fn of(&mut self, udp: &Udp<'_>) -> Option<PortRole> {
        match self.latest {
            Some((dst, role)) if dst == udp.dst => Some(role),
            _ => self.look_up(udp),
        }
    }

    /// Whether it is a feed's. Nothing is learned from it.
    fn recognises(&self, udp: &Udp<'_>) -> bool {
        feed_of(udp).is_some()
            || self.stated.iter().any(|(port, _)| *port == udp.dst.port())
            || self.learned.as_ref().is_some_and(|learned| learned.contains_key(&udp.dst))
    }

    fn look_up(&mut self, udp: &Udp<'_>) -> Option<PortRole> {
        if let Some((_, role)) = self.stated.iter().find(|(port, _)| *port == udp.dst.port()) {
            self.latest = Some((udp.dst, *role));
            return Some(*role);
        }
        let (learned, mut unkept) = (self.learned.get_or_insert_default(), RoleVotes::default());
        let has_room = learned.len() < DESTINATIONS_MAX;
        let votes = match learned.entry(udp.dst) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(_) if !is_plausible(udp) => return None,
            Entry::Vacant(new) if has_room => new.insert(unkept),
            Entry::Vacant(_) => &mut unkept,
        };
        if !votes.is_settled() {
            votes.add(udp.payload);
        }
        let role = votes.leader().unwrap_or_default();
        self.latest = votes.is_settled().then_some((udp.dst, role));
        Some(role)
    }
}

/// A publisher that has its magic wrong is still one, if its length field is right.
fn is_plausible(udp: &Udp<'_>) -> bool {
    let has_its_length = |header: Header<'_>| header.declared_len() == udp.wire_len as usize;
    feed_of(udp).is_some()
        || udp.dst.ip().is_multicast() && Header::new(udp.payload).is_some_and(has_its_length)
}

struct Feeding<'a, O>(&'a mut Decoder, &'a mut O);

impl<O: Observer> PacketObserver for Feeding<'_, O> {
    fn begin(&mut self, section: &Section) {
        self.1.begin(section);
    }

    #[inline(always)]
    fn packet(&mut self, packet: &Packet<'_>) {
        if let Some(flaw) = self.0.decode(packet, |datagram| self.1.datagram(datagram)) {
            self.1.note(&Note::Unreadable { flaw, at_ns: packet.recv_ns });
        }
    }

    fn note(&mut self, note: &Note) {
        self.1.note(note);
    }

    fn end(&mut self, ending: Ending) {
        self.1.end(ending);
    }
}
