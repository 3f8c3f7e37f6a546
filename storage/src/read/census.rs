//! What a file held besides sound datagrams of a feed.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddrV4;

use dz_wire::Flaw;
use dz_wire::packet::{HEADERS_LEN, Ipv4};

use super::Packet;

/// Destinations that are counted apart.
const STRANGERS_MAX: usize = 256;
const KINDS_NAMED: usize = 5;
const IP_IN_IP: u8 = 4;
const UDP: u8 = 17;
const GRE: u8 = 47;

/// How many of a feed's packets had each [`Flaw`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flaws {
    pub corrupt: u64,
    pub offload: u64,
    pub unfit: u64,
}

impl Flaws {
    pub fn count(&mut self, flaw: Flaw) {
        match flaw {
            Flaw::Corrupt => self.corrupt += 1,
            Flaw::Offload => self.offload += 1,
            Flaw::Unfit => self.unfit += 1,
        }
    }
}

impl std::iter::Sum for Flaws {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            corrupt: a.corrupt + b.corrupt,
            offload: a.offload + b.offload,
            unfit: a.unfit + b.unfit,
        })
    }
}

/// A packet that is no feed's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stranger {
    /// By its link type, which cannot be read.
    Link(u16),
    NotIpv4,
    /// By its protocol number.
    Ip(u8),
    /// Cut short by the snap length, within its headers.
    Cut,
    /// UDP that is not believed, to a destination that has had no feed.
    BadChecksum,
    Udp(SocketAddrV4),
    /// Past the destinations that are counted apart.
    OtherUdp,
}

impl fmt::Display for Stranger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Link(number) => {
                let name = match number {
                    9 | 50 | 51 => " (PPP)",
                    104 => " (Cisco HDLC)",
                    105 | 119 | 127 => " (802.11 wireless)",
                    189 | 220 => " (USB)",
                    192 => " (PPI)",
                    197 => " (ERF)",
                    229 => " (raw IPv6)",
                    239 => " (NFLOG)",
                    247 => " (InfiniBand)",
                    _ => "",
                };
                write!(f, "of link type {number}{name}, which cannot be read")
            }
            Self::NotIpv4 => f.write_str("not IPv4 (IPv6, ARP or the like)"),
            Self::Ip(1) => f.write_str("ICMP"),
            Self::Ip(2) => f.write_str("IGMP"),
            Self::Ip(6) => f.write_str("TCP"),
            Self::Ip(GRE) => f.write_str("GRE with no UDP in it"),
            Self::Ip(number) => write!(f, "of IP protocol {number}"),
            Self::Cut => f.write_str("cut too short to read"),
            Self::BadChecksum => f.write_str("UDP with a bad checksum (see --ignore-checksums)"),
            Self::Udp(destination) => write!(f, "UDP to {destination}"),
            Self::OtherUdp => f.write_str("UDP to other addresses"),
        }
    }
}

/// Of the packets so far.
#[derive(Clone, Debug, Default)]
pub struct Census {
    /// Whether any was a feed's, wanted or not.
    pub(super) has_feed: bool,
    strangers: BTreeMap<Stranger, u64>,
    /// Those that the capture cut short, and the most that it kept of any.
    cut_short: u64,
    snap_len: usize,
    /// Second sightings of a datagram.
    pub(super) copies: u64,
    /// Datagrams that were seen within a tunnel's packets only, where others were seen outside too.
    pub(super) tunnel_only: u64,
    /// The first of those, in words.
    pub(super) tunnel_only_named: Vec<String>,
}

impl Census {
    #[cold]
    pub(super) fn add_cut(&mut self, packet: &Packet<'_>) {
        self.cut_short += 1;
        self.snap_len = self.snap_len.max(packet.frame.len());
    }

    /// Of a packet in which no UDP datagram was found.
    #[cold]
    pub(super) fn add_unread(&mut self, packet: &Packet<'_>) {
        let ip = packet.link.and_then(|link| link.ipv4(packet.frame));
        let innermost = std::iter::successors(ip, |it| it.tunnelled()).last();
        let is_cut = packet.frame.len() < packet.wire_len as usize;
        let stranger = match innermost.map(Ipv4::protocol) {
            _ if packet.link.is_none() => Stranger::Link(packet.link_type),
            None if is_cut && packet.frame.len() < HEADERS_LEN => Stranger::Cut,
            None => Stranger::NotIpv4,
            Some(UDP | IP_IN_IP | GRE) if is_cut => Stranger::Cut,
            Some(number) => Stranger::Ip(number),
        };
        if stranger == Stranger::Cut {
            self.add_cut(packet);
        }
        self.add_stranger(stranger);
    }

    #[cold]
    pub(super) fn add_stranger(&mut self, stranger: Stranger) {
        let is_full =
            self.strangers.len() >= STRANGERS_MAX && !self.strangers.contains_key(&stranger);
        let is_pooled = is_full && matches!(stranger, Stranger::Udp(_));
        *self
            .strangers
            .entry(if is_pooled { Stranger::OtherUdp } else { stranger })
            .or_default() += 1;
    }

    /// The commonest kinds among those that `is_wanted`.
    fn kinds(&self, is_wanted: impl Fn(&Stranger) -> bool) -> Option<String> {
        let mut kinds: Vec<_> = self.strangers.iter().filter(|it| is_wanted(it.0)).collect();
        kinds.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        let rest: u64 = kinds.iter().skip(KINDS_NAMED).map(|it| it.1).sum();
        let named = kinds.iter().take(KINDS_NAMED).map(|(kind, count)| format!("{count} {kind}"));
        named
            .chain((rest > 0).then(|| format!("{rest} more")))
            .reduce(|all, it| format!("{all}, {it}"))
    }

    /// If there were packets and none was a feed's: what they were, as a clause.
    pub fn nothing_usable(&self) -> Option<String> {
        let kinds = self.kinds(|_| !self.has_feed)?;
        let has_udp = self.strangers.keys().any(|it| matches!(it, Stranger::Udp(_)));
        let hint =
            if has_udp { "; if that is a feed, name its protocol with --protocol" } else { "" };
        Some(format!("no packet is of a known feed: {kinds}{hint}"))
    }

    /// Whatever else limits what the packets say, as sentences.
    pub fn remarks(&self) -> Vec<String> {
        let Self { cut_short, snap_len, copies, tunnel_only, .. } = *self;
        let may_be_a_feeds = |it: &Stranger| match it {
            Stranger::Udp(destination) => destination.ip().is_multicast(),
            Stranger::Link(_) | Stranger::Cut | Stranger::OtherUdp => true,
            Stranger::NotIpv4 | Stranger::Ip(_) | Stranger::BadChecksum => false,
        };
        let others = self.kinds(|it| self.has_feed && may_be_a_feeds(it));
        let more =
            if tunnel_only > self.tunnel_only_named.len() as u64 { ", and more" } else { "" };
        let remarks = [
            (tunnel_only > 0).then(|| {
                format!(
                    "{tunnel_only} of the datagrams reached the NIC, inside the tunnel's packets, and \
                     not the tunnel's device, so the host or the capture dropped them: {}{more}.",
                    self.tunnel_only_named.join(", ")
                )
            }),
            (copies > 0).then(|| {
                format!(
                    "The capture saw datagrams twice, as `tcpdump -i any` does on two devices and a \
                     SPAN on two ports. Its {copies} copies are not counted as the feed's duplicates."
                )
            }),
            (cut_short > 0).then(|| {
                format!(
                    "A snap length of {snap_len} bytes cut {cut_short} of the packets short, and \
                     what lay beyond it is not known. Capture with `-s 0`."
                )
            }),
            others.map(|kinds| format!("Left out, as of no known feed: {kinds}. See --protocol.")),
        ];
        remarks.into_iter().flatten().collect()
    }

    /// Whether datagrams were lost in the capturing host, though no number is missing from the file.
    pub fn shows_host_loss(&self) -> bool {
        self.tunnel_only > 0
    }
}
