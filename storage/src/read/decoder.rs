//! Finds a feed's datagrams among a file's packets.

use std::net::SocketAddrV4;

use dz_wire::packet::Udp;
use dz_wire::{Datagram, Ending, Feed, Header, Note, Observer, PortRole, Reassembler, Section};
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
}

#[derive(Clone, Debug, Default)]
struct Roles {
    stated: Vec<(u16, PortRole)>,
    /// Destinations on which a feed has been seen.
    learned: Option<HashMap<SocketAddrV4, PortRole>>,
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

    /// Fragmented packets that could not be put together.
    pub fn incomplete(&self) -> u64 {
        self.fragments.incomplete()
    }

    /// Calls `deliver` with the feed datagram that `packet` is or completes.
    #[inline(always)]
    pub fn decode(&mut self, packet: &Packet<'_>, deliver: impl FnOnce(&Datagram<'_>)) {
        let Some(ip) = packet.link.and_then(|link| link.ipv4(packet.frame)) else { return };
        let Packet { recv_ns, stamp_kind, drops_before, .. } = *packet;
        self.fragments.push(ip, recv_ns, |udp| {
            let Some(role) = packet.role.or_else(|| self.roles.of(&udp)) else { return };
            if self.only.as_mut().is_none_or(|(feed, seen)| is_of(*feed, seen, &udp)) {
                deliver(&udp.received(recv_ns, stamp_kind, role, drops_before));
            }
        });
    }

    pub(super) fn feeding<'a>(
        &'a mut self,
        observer: &'a mut impl Observer,
    ) -> impl PacketObserver {
        Feeding(self, observer)
    }
}

/// A datagram whose magic is broken still counts, or its number would look missing.
fn is_of(feed: Feed, seen: &mut HashSet<SocketAddrV4>, udp: &Udp<'_>) -> bool {
    let Some(named) = Header::new(udp.payload).and_then(|it| Feed::from_magic(it.magic())) else {
        return seen.contains(&udp.dst);
    };
    if named == feed && seen.len() < DESTINATIONS_MAX {
        seen.insert(udp.dst);
    }
    named == feed
}

impl Roles {
    /// `None` for traffic that is no feed's, such as DNS.
    #[inline]
    fn of(&mut self, udp: &Udp<'_>) -> Option<PortRole> {
        if self.latest.is_none_or(|(dst, _)| dst != udp.dst) {
            self.latest = Some((udp.dst, self.look_up(udp)?));
        }
        self.latest.map(|(_, role)| role)
    }

    fn look_up(&mut self, udp: &Udp<'_>) -> Option<PortRole> {
        let learned = self.learned.get_or_insert_default();
        let stated = self.stated.iter().find(|(port, _)| *port == udp.dst.port());
        if let Some(role) = stated.map(|(_, role)| role).or_else(|| learned.get(&udp.dst)) {
            return Some(*role);
        }
        // A publisher that has its magic wrong is still one, if its length field is right.
        let header = Header::new(udp.payload)?;
        let plausible =
            udp.dst.ip().is_multicast() && header.declared_len() == udp.wire_len as usize;
        if Feed::from_magic(header.magic()).is_none() && !plausible {
            return None;
        }
        let role = PortRole::implied_by(udp.payload);
        if learned.len() < DESTINATIONS_MAX {
            learned.insert(udp.dst, role);
        }
        Some(role)
    }
}

struct Feeding<'a, O>(&'a mut Decoder, &'a mut O);

impl<O: Observer> PacketObserver for Feeding<'_, O> {
    fn begin(&mut self, section: &Section) {
        self.1.begin(section);
    }

    #[inline(always)]
    fn packet(&mut self, packet: &Packet<'_>) {
        self.0.decode(packet, |datagram| self.1.datagram(datagram));
    }

    fn note(&mut self, note: &Note) {
        self.1.note(note);
    }

    fn end(&mut self, ending: Ending) {
        self.1.end(ending);
    }
}
