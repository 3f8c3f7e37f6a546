//! Sorts the traffic that was seen into the feeds that a recorder would be told of.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4};

use dz_wire::{Datagram, Feed, PortRole, RoleVotes};
use foldhash::{HashMap, HashSet};

/// Ports, and senders on each, that are told apart.
const SEEN_MAX: usize = 4096;

#[derive(Clone, Debug, Default)]
struct Port {
    datagrams: u64,
    kind: Option<Feed>,
    votes: RoleVotes,
    /// Sources, each with a channel id.
    senders: HashSet<(Ipv4Addr, u8)>,
}

/// One group's ports that have publishers in common.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SeenFeed {
    pub group: Ipv4Addr,
    /// Unset if no magic was known.
    pub kind: Option<Feed>,
    /// In the order of [`PortRole::ALL`].
    pub ports: [Option<u16>; 3],
    pub senders: BTreeSet<(Ipv4Addr, u8)>,
    pub datagrams: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Sightings(HashMap<SocketAddrV4, Port>);

impl Sightings {
    pub fn take(&mut self, datagram: &Datagram<'_>) {
        let Some((instance, header)) = datagram.sequenced() else { return };
        if self.0.len() == SEEN_MAX && !self.0.contains_key(&datagram.dst) {
            return;
        }
        let port = self.0.entry(datagram.dst).or_default();
        port.datagrams += 1;
        port.kind = port.kind.or_else(|| Feed::from_magic(header.magic()));
        if port.senders.len() < SEEN_MAX {
            port.senders.insert((instance.source_addr, instance.channel_id));
        }
        port.votes.add(datagram.payload);
    }

    pub fn absorb(&mut self, other: Self) {
        for (dst, more) in other.0 {
            let port = self.0.entry(dst).or_default();
            (port.datagrams, port.kind) =
                (port.datagrams + more.datagrams, port.kind.or(more.kind));
            port.votes.absorb(more.votes);
            port.senders.extend(more.senders);
        }
    }

    /// `stated` gives the role of a port whose traffic should not decide it.
    pub fn feeds(&self, stated: impl Fn(SocketAddrV4) -> Option<PortRole>) -> Vec<SeenFeed> {
        let mut feeds = Vec::<SeenFeed>::new();
        for (dst, port) in self.0.iter().collect::<BTreeMap<_, _>>() {
            let role = stated(*dst).or(port.votes.leader()).unwrap_or_default() as usize;
            let is_its = |feed: &SeenFeed| {
                (feed.group, feed.kind, feed.ports[role]) == (*dst.ip(), port.kind, None)
                    && port.senders.iter().any(|it| feed.senders.contains(it))
            };
            let at = feeds.iter().position(is_its).unwrap_or_else(|| {
                let (ports, senders, datagrams) = Default::default();
                feeds.push(SeenFeed {
                    group: *dst.ip(),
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
        feeds
    }
}
