//! Finds a feed's datagrams among a file's packets.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::Path;

use dz_wire::packet::{Inspection, Udp};
use dz_wire::protocol::Fitness;
use dz_wire::{
    Datagram, Ending, Feed, Flaw, Flow, Note, Observer, PortRole, Protocol, Reassembler, Section,
    Source,
};
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::census::{Census, Flaws, Stranger};
use super::copies::Copies;
use super::destinations::{Destinations, Treatment};
use super::{CaptureFile, Packet, PacketObserver};

const DESTINATIONS_MAX: usize = 65_536;
/// How many packets are looked at before a foreign recording is read: at least, and at most if any
/// feed has been found.
const PREVIEW_MIN: u64 = 256;
const PREVIEW_MAX: u64 = 32_768;

/// For a source address and a destination: the source and destination that its datagrams are to have.
pub type Aliases = HashMap<(Ipv4Addr, SocketAddrV4), (SocketAddrV4, SocketAddrV4)>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Decoder {
    fragments: Reassembler,
    /// Of an object's packets, by role.
    #[serde(default)]
    fitness: [Fitness; 3],
    #[serde(skip)]
    stated_protocol: Option<Protocol>,
    #[serde(skip)]
    destinations: Destinations,
    #[serde(skip)]
    copies: Option<Box<Copies>>,
    #[serde(skip)]
    aliases: Aliases,
    /// The feed that is wanted, and the destinations on which it has been seen.
    #[serde(skip)]
    only: Option<(Feed, HashSet<SocketAddrV4>)>,
    #[serde(skip)]
    ignores_checksums: bool,
    #[serde(skip)]
    census: Census,
    /// Of the packets so far.
    #[serde(skip)]
    pub flaws: Flaws,
}

impl Decoder {
    /// Gives these ports these roles in files that name none, whatever their traffic suggests.
    pub fn with_ports(stated: Vec<(u16, PortRole)>) -> Self {
        let mut decoder = Self::default();
        decoder.destinations.stated_roles = stated;
        decoder
    }

    /// Reads every feed as this protocol, whatever the file says or its traffic suggests.
    pub fn reading_as(self, stated_protocol: Option<Protocol>) -> Self {
        Self { stated_protocol, ..self }
    }

    /// Passes over the datagrams of every other feed.
    pub fn keeping(self, only: Option<Feed>) -> Self {
        Self { only: only.map(|feed| (feed, HashSet::default())), ..self }
    }

    /// Believes every datagram, for a file whose addresses were rewritten after it was captured.
    pub fn ignoring_checksums(self, ignores_checksums: bool) -> Self {
        Self { ignores_checksums, ..self }
    }

    /// Makes one line's datagrams pass for another's, so that each fills the other's gaps.
    pub fn readdressing(self, aliases: Aliases) -> Self {
        Self { aliases, ..self }
    }

    /// Looks at the start of a recording, so that its first datagrams are read as the later ones
    /// will be. With `may_have_copies`, also learns whether the capture saw datagrams twice.
    pub fn previewing<'a>(
        self,
        files: impl Iterator<Item = (&'a Path, Option<u32>)>,
        may_have_copies: bool,
    ) -> Self {
        let mut trial = Self { copies: may_have_copies.then(Box::default), ..self.clone() };
        let mut packets = 0;
        for (path, member) in files {
            // Whatever is wrong with a file is told when it is read.
            let Ok(mut file) = CaptureFile::open(path) else { continue };
            file.select(member);
            file.buffer.truncate(32 << 10);
            file.decoder = trial;
            let is_enough = |file: &CaptureFile| {
                let (count, decoder) = (packets + file.packets(), &file.decoder);
                let needed =
                    if decoder.destinations.are_undecided() { PREVIEW_MAX } else { PREVIEW_MIN };
                decoder.census.has_feed && count >= needed
            };
            while !is_enough(&file)
                && matches!(file.poll(&mut |_: &Datagram<'_>| {}), Ok(Flow::More))
            {}
            let is_done = is_enough(&file);
            (packets, trial) = (packets + file.packets(), file.decoder);
            if is_done {
                break;
            }
        }
        trial.destinations.rewind();
        let copies = trial.copies.and_then(|it| it.learned()).map(Box::new);
        Self { destinations: trial.destinations, copies, ..self }
    }

    /// Those that have been found in files that name none.
    pub fn protocols(&self) -> Vec<Protocol> {
        self.destinations.protocols()
    }

    /// Fragmented packets that could not be put together.
    pub fn incomplete(&self) -> u64 {
        self.fragments.incomplete()
    }

    /// How many packets have been passed over as second sightings.
    pub fn copies(&self) -> u64 {
        self.census.copies
    }

    /// Of all the packets, once the last has been given.
    pub fn into_census(mut self) -> Census {
        self.copies.into_iter().for_each(|it| it.finish(&mut self.census));
        self.census
    }

    /// Calls `deliver` with each feed datagram that `packet` holds or completes. Returns why that
    /// was not all of them, or why they have no numbers.
    #[inline(always)]
    pub fn decode(
        &mut self,
        packet: &Packet<'_>,
        mut deliver: impl FnMut(&Datagram<'_>),
    ) -> Option<Flaw> {
        let Some(ip) = packet.link.and_then(|link| link.ipv4(packet.frame)) else {
            self.census.add_unread(packet);
            return None;
        };
        let Packet { recv_ns, stamp_kind, mut drops_before, .. } = *packet;
        let (mut flaw, mut is_udp, outer_dst) = (None, false, ip.dst());
        self.fragments.push(
            ip,
            recv_ns,
            packet.inspection,
            #[inline(always)]
            |mut udp, inspection| {
                is_udp = true;
                let is_in_tunnel = || outer_dst != *udp.dst.ip();
                // A mirror can cut a frame short before it wraps it.
                if udp.payload.len() < udp.wire_len as usize
                    && (packet.frame.len() < packet.wire_len as usize || is_in_tunnel())
                {
                    self.census.add_cut(packet);
                }
                if inspection == Inspection::BadChecksum && !self.ignores_checksums {
                    let is_a_feeds = packet.role.is_some() || self.destinations.recognises(&udp);
                    let is_wanted = |(feed, seen): &(Feed, HashSet<_>)| {
                        seen.contains(&udp.dst) || udp.magic_feed() == Some(*feed)
                    };
                    if !is_a_feeds {
                        self.census.add_stranger(Stranger::BadChecksum);
                    }
                    self.census.has_feed |= is_a_feeds;
                    let counts = is_a_feeds && self.only.as_ref().is_none_or(is_wanted);
                    return flaw = counts.then_some(Flaw::Corrupt);
                }
                let treatment = match (packet.role, self.stated_protocol.or(packet.protocol)) {
                    (Some(role), Some(protocol)) => Some(Treatment {
                        role,
                        protocol,
                        fits: self.fitness[role as usize].admits(protocol, &udp),
                    }),
                    (role, protocol) => self.destinations.take(&udp, role, protocol),
                };
                let Some(Treatment { role, protocol, fits }) = treatment else {
                    return self.census.add_stranger(Stranger::Udp(udp.dst));
                };
                self.census.has_feed = true;
                if let Some((feed, seen)) = &mut self.only
                    && !(protocol.is_doublezero() && is_of(*feed, seen, &udp))
                {
                    return;
                }
                let protocol = if fits { protocol } else { protocol.unfit() };
                if let Some(copies) = &mut self.copies {
                    let whole = udp.received(recv_ns, stamp_kind, role, protocol, 0);
                    if copies.is_copy(packet, &whole, is_in_tunnel(), &mut self.census) {
                        return;
                    }
                }
                if !self.aliases.is_empty() {
                    let alias = self.aliases.get(&(*udp.src.ip(), udp.dst));
                    (udp.src, udp.dst) = alias.copied().unwrap_or((udp.src, udp.dst));
                }
                let mut datagrams = udp.datagrams(protocol, inspection == Inspection::OverMtu);
                for udp in &mut datagrams {
                    let drops_before = std::mem::take(&mut drops_before);
                    deliver(&udp.received(recv_ns, stamp_kind, role, protocol, drops_before));
                }
                flaw = datagrams
                    .has_remainder()
                    .then_some(Flaw::Offload)
                    .or((!fits).then_some(Flaw::Unfit));
            },
        );
        if !is_udp && !ip.is_fragment() {
            self.census.add_unread(packet);
        }
        flaw.inspect(|flaw| self.flaws.count(*flaw))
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
    let Some(named) = udp.magic_feed() else { return seen.contains(&udp.dst) };
    if named == feed && seen.len() < DESTINATIONS_MAX {
        seen.insert(udp.dst);
    }
    named == feed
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
