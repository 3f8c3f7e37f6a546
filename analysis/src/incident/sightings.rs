//! Sorts the traffic that was seen into the feeds that a recorder would be told of.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4};

use dz_wire::{ChannelInstance, Datagram, Feed, PortRole, Protocol, RoleVotes};
use foldhash::{HashMap, HashSet};

use crate::lines::{LineRace, Lines, Sighting};

/// Ports, and senders on each, that are told apart.
const SEEN_MAX: usize = 4096;

#[derive(Clone, Debug, Default)]
struct Port {
    datagrams: u64,
    protocol: Protocol,
    kind: Option<Feed>,
    votes: RoleVotes,
    /// Sources, each with a channel id.
    senders: HashSet<(Ipv4Addr, u8)>,
}

/// One group's ports that have publishers in common.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SeenFeed {
    pub group: Ipv4Addr,
    pub protocol: Protocol,
    /// Unset if no magic was known.
    pub kind: Option<Feed>,
    /// In the order of [`PortRole::ALL`].
    pub ports: [Option<u16>; 3],
    pub senders: BTreeSet<(Ipv4Addr, u8)>,
    pub datagrams: u64,
    /// Those that carry the same numbers, and so are lines of one feed, have the same.
    pub id: usize,
}

impl SeenFeed {
    fn streams(&self) -> impl Iterator<Item = super::Stream> {
        self.ports.into_iter().flatten().flat_map(move |dst_port| {
            let senders = self.senders.iter();
            senders.map(move |&(source_addr, channel_id)| {
                (ChannelInstance { source_addr, channel_id, dst_port }, self.group)
            })
        })
    }
}

#[derive(Debug, Default)]
pub struct Sightings {
    ports: HashMap<SocketAddrV4, Port>,
    race: LineRace,
    /// Those that absorbed sightings had found.
    lines: Lines,
}

impl Sightings {
    pub fn take(&mut self, datagram: &Datagram<'_>) {
        let envelope = datagram.envelope();
        let is_known = self.ports.contains_key(&datagram.dst);
        let is_of_a_feed = envelope.is_some() || datagram.protocol == Protocol::OPAQUE;
        if !is_of_a_feed || (self.ports.len() == SEEN_MAX && !is_known) {
            return;
        }
        let port = self.ports.entry(datagram.dst).or_default();
        port.datagrams += 1;
        if port.senders.len() < SEEN_MAX {
            port.senders.insert((*datagram.src.ip(), envelope.map_or(0, |it| it.channel_id)));
        }
        if envelope.is_some() || !is_known {
            port.protocol = datagram.protocol;
        }
        let Some(envelope) = envelope else { return };
        port.kind = port.kind.or(envelope.feed);
        if datagram.protocol.is_doublezero() {
            port.votes.add(datagram.payload);
        }
        Sighting::of(datagram, &envelope).inspect(|it| self.race.take(it));
    }

    pub fn absorb(&mut self, other: Self) {
        other.race.pairs().for_each(|pair| self.lines.join(pair));
        for (dst, more) in other.ports {
            let port = self.ports.entry(dst).or_default();
            port.protocol = more.protocol;
            (port.datagrams, port.kind) =
                (port.datagrams + more.datagrams, port.kind.or(more.kind));
            port.votes.absorb(more.votes);
            port.senders.extend(more.senders);
        }
    }

    /// `stated` gives the role of a port whose traffic should not decide it.
    pub fn feeds(&self, stated: impl Fn(SocketAddrV4) -> Option<PortRole>) -> Vec<SeenFeed> {
        let mut feeds = Vec::<SeenFeed>::new();
        for (dst, port) in self.ports.iter().collect::<BTreeMap<_, _>>() {
            let role = stated(*dst).or(port.votes.leader()).unwrap_or_default() as usize;
            let is_its = |feed: &SeenFeed| {
                (feed.group, feed.kind, feed.ports[role]) == (*dst.ip(), port.kind, None)
                    && (feed.protocol.is_doublezero() && port.protocol.is_doublezero())
                    && port.senders.iter().any(|it| feed.senders.contains(it))
            };
            let at = feeds.iter().position(is_its).unwrap_or_else(|| {
                let (ports, senders, datagrams) = Default::default();
                feeds.push(SeenFeed {
                    group: *dst.ip(),
                    protocol: port.protocol,
                    id: feeds.len(),
                    kind: port.kind,
                    ports,
                    senders,
                    datagrams,
                });
                feeds.len() - 1
            });
            feeds[at].ports[role] = Some(dst.port());
            feeds[at].senders.extend(&port.senders);
            feeds[at].datagrams += port.datagrams;
        }
        let mut lines = self.lines.clone();
        self.race.pairs().for_each(|pair| lines.join(pair));
        for at in 0..feeds.len() {
            let others: Vec<_> = feeds[at].streams().flat_map(|it| lines.others_of(it)).collect();
            let is_another_line = |it: &SeenFeed| it.streams().any(|own| others.contains(&own));
            let first = feeds[..at].iter().find(|it| !others.is_empty() && is_another_line(it));
            feeds[at].id = first.map_or(at, |it| it.id);
        }
        feeds
    }
}
