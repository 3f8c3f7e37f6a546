//! Link, IPv4 and UDP headers.

use std::net::{Ipv4Addr, SocketAddrV4};

use crate::encapsulation::{VXLAN_PORTS, by_ethertype, in_gre, in_vxlan};
use crate::{Datagram, PortRole, Protocol, StampKind, internet_checksum};

pub const ETHERNET_LEN: usize = 14;
const IPV4_LEN: usize = 20;
const UDP_LEN: usize = 8;
/// Ethernet, IPv4 and UDP headers without options.
pub const HEADERS_LEN: usize = ETHERNET_LEN + IPV4_LEN + UDP_LEN;
/// Stands in for the Ethernet header of a device that has none.
pub const BLANK_ETHERNET: [u8; ETHERNET_LEN] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x08, 0x00];

const PROTOCOL_UDP: u8 = 17;
const PROTOCOL_IPIP: u8 = 4;
const PROTOCOL_GRE: u8 = 47;

/// The link layers that can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Ethernet,
    RawIp,
    /// BSD loopback: four bytes of address family.
    Loopback,
    LinuxCooked,
    LinuxCooked2,
}

impl Link {
    /// From a capture file's link type.
    pub fn from_type(link_type: u32) -> Option<Self> {
        match link_type {
            0 | 108 => Some(Self::Loopback),
            1 => Some(Self::Ethernet),
            12 | 14 | 101 | 228 => Some(Self::RawIp),
            113 => Some(Self::LinuxCooked),
            276 => Some(Self::LinuxCooked2),
            _ => None,
        }
    }

    /// The IPv4 packet that `frame` carries, below any tags and labels.
    #[inline(always)]
    pub fn ipv4(self, frame: &[u8]) -> Option<Ipv4<'_>> {
        Ipv4::new(match self {
            Self::Ethernet => by_ethertype(be16(frame, 12)?, frame.get(ETHERNET_LEN..)?)?,
            Self::RawIp => frame,
            Self::Loopback => frame.get(4..)?,
            Self::LinuxCooked => by_ethertype(be16(frame, 14)?, frame.get(16..)?)?,
            Self::LinuxCooked2 => by_ethertype(be16(frame, 0)?, frame.get(20..)?)?,
        })
    }
}

#[inline]
pub(crate) fn be16(bytes: &[u8], at: usize) -> Option<u16> {
    bytes.get(at..)?.first_chunk().copied().map(u16::from_be_bytes)
}

/// A view of an IPv4 packet.
#[derive(Clone, Copy, Debug)]
pub struct Ipv4<'a> {
    header: &'a [u8; IPV4_LEN],
    /// Without link padding; short if the capture cut it.
    body: &'a [u8],
    padding: usize,
}

impl<'a> Ipv4<'a> {
    #[inline(always)]
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        let header: &[u8; IPV4_LEN] = bytes.first_chunk()?;
        let header_len = usize::from(header[0] & 0x0F) * 4;
        if header[0] >> 4 != 4 || header_len < IPV4_LEN {
            return None;
        }
        let end = match u16::from_be_bytes([header[2], header[3]]) {
            // Segmentation offload leaves the length for the NIC to fill in.
            0 => bytes.len().min(u16::MAX.into()),
            stated => bytes.len().min(stated.into()),
        };
        Some(Self { header, body: bytes.get(header_len..end)?, padding: bytes.len() - end })
    }

    #[inline]
    pub fn src(self) -> Ipv4Addr {
        Ipv4Addr::new(self.header[12], self.header[13], self.header[14], self.header[15])
    }

    #[inline]
    pub fn dst(self) -> Ipv4Addr {
        Ipv4Addr::new(self.header[16], self.header[17], self.header[18], self.header[19])
    }

    #[inline]
    pub fn ttl(self) -> u8 {
        self.header[8]
    }

    /// The number of the protocol that it carries.
    pub fn protocol(self) -> u8 {
        self.header[9]
    }

    /// Header and body as sent.
    #[inline]
    pub fn total_len(self) -> usize {
        match u16::from_be_bytes([self.header[2], self.header[3]]) {
            0 => usize::from(self.header[0] & 0x0F) * 4 + self.body.len(),
            stated => stated.into(),
        }
    }

    /// Bytes that the link added after the packet.
    #[inline]
    pub fn padding(self) -> usize {
        self.padding
    }

    #[inline]
    pub fn is_fragment(self) -> bool {
        self.more_fragments() || self.fragment_offset() != 0
    }

    #[inline]
    pub(crate) fn more_fragments(self) -> bool {
        self.header[6] & 0x20 != 0
    }

    #[inline]
    pub(crate) fn fragment_offset(self) -> usize {
        usize::from(u16::from_be_bytes([self.header[6] & 0x1F, self.header[7]])) * 8
    }

    /// What the fragments of one packet have in common.
    pub fn fragment_key(self) -> (Ipv4Addr, Ipv4Addr, u16, u8) {
        let id = u16::from_be_bytes([self.header[4], self.header[5]]);
        (self.src(), self.dst(), id, self.header[9])
    }

    #[inline]
    pub(crate) fn parts(self) -> (&'a [u8; IPV4_LEN], &'a [u8]) {
        (self.header, self.body)
    }

    #[inline]
    pub(crate) fn is_cut_short(self) -> bool {
        usize::from(self.header[0] & 0x0F) * 4 + self.body.len() < self.total_len()
    }

    /// The UDP datagram, or as much of it as a first fragment holds.
    #[inline(always)]
    pub fn udp(self) -> Option<Udp<'a>> {
        if self.header[9] != PROTOCOL_UDP || self.fragment_offset() != 0 {
            return None;
        }
        let (header, rest) = self.body.split_first_chunk::<UDP_LEN>()?;
        let field = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
        let wire_len = usize::from(field(4)).checked_sub(UDP_LEN)?;
        Some(Udp {
            src: SocketAddrV4::new(self.src(), field(0)),
            dst: SocketAddrV4::new(self.dst(), field(2)),
            ttl: self.ttl(),
            payload: &rest[..rest.len().min(wire_len)],
            wire_len: wire_len as u32,
        })
    }

    /// The packet inside this one, if this is GRE, ERSPAN, VXLAN or IP in IP.
    pub fn tunnelled(self) -> Option<Self> {
        match self.header[9] {
            PROTOCOL_IPIP => Self::new(self.body),
            PROTOCOL_GRE => in_gre(self.body),
            _ => in_vxlan(self.udp().filter(Udp::may_be_a_tunnel)?.payload),
        }
    }
}

/// What the recorder found when it captured a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Inspection {
    /// Nobody has looked.
    #[default]
    NotDone,
    Passed,
    BadChecksum,
    /// Longer than one frame, so offload may have joined several datagrams.
    OverMtu,
}

impl Inspection {
    /// Of `udp`, which is what `ip` holds.
    #[inline(always)]
    pub fn by_checksum(ip: Ipv4<'_>, udp: Udp<'_>) -> Self {
        // Joined datagrams have no checksum of their own. The kernel checked each before joining.
        let are_joined = || {
            udp.payload.len() == udp.wire_len as usize
                && udp.datagrams(Protocol::DOUBLEZERO, false).are_joined()
        };
        if ip.has_bad_udp_checksum() && !are_joined() { Self::BadChecksum } else { Self::Passed }
    }
}

/// A UDP datagram with its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Udp<'a> {
    pub src: SocketAddrV4,
    pub dst: SocketAddrV4,
    pub ttl: u8,
    pub payload: &'a [u8],
    /// The payload's length as sent.
    pub wire_len: u32,
}

impl<'a> Udp<'a> {
    #[inline(always)]
    pub(crate) fn may_be_a_tunnel(&self) -> bool {
        VXLAN_PORTS.contains(&self.dst.port())
    }

    /// With what only its receiver knows.
    #[inline(always)]
    pub fn received(
        self,
        recv_ns: u64,
        stamp_kind: StampKind,
        role: PortRole,
        protocol: Protocol,
        drops_before: u64,
    ) -> Datagram<'a> {
        let Self { src, dst, ttl, payload, wire_len } = self;
        Datagram {
            recv_ns,
            stamp_kind,
            src,
            dst,
            role,
            protocol,
            ttl,
            payload,
            wire_len,
            drops_before,
        }
    }

    /// Headers for a payload received without them. MACs, IP id and checksums are zero.
    #[inline]
    pub fn synthesised_headers(&self) -> [u8; HEADERS_LEN] {
        let length = |headers: usize| {
            u16::try_from(self.wire_len as usize + headers).unwrap_or(u16::MAX).to_be_bytes()
        };
        let mut out = [0; HEADERS_LEN];
        out[..ETHERNET_LEN].copy_from_slice(&BLANK_ETHERNET);
        out[14] = 0x45;
        out[16..18].copy_from_slice(&length(IPV4_LEN + UDP_LEN));
        out[22] = self.ttl;
        out[23] = PROTOCOL_UDP;
        out[26..30].copy_from_slice(&self.src.ip().octets());
        out[30..34].copy_from_slice(&self.dst.ip().octets());
        out[34..36].copy_from_slice(&self.src.port().to_be_bytes());
        out[36..38].copy_from_slice(&self.dst.port().to_be_bytes());
        out[38..40].copy_from_slice(&length(UDP_LEN));
        out
    }

    /// Headers that a receiving network stack accepts: real MACs and an IP checksum.
    pub fn sendable_headers(&self) -> [u8; HEADERS_LEN] {
        let mut out = self.synthesised_headers();
        let [_, b, c, d] = self.dst.ip().octets();
        let to =
            if self.dst.ip().is_multicast() { [1, 0, 0x5E, b & 0x7F, c, d] } else { [0xFF; 6] };
        out[..6].copy_from_slice(&to);
        out[6] = 0x02;
        out[8..12].copy_from_slice(&self.src.ip().octets());
        let checksum = internet_checksum(&out[ETHERNET_LEN..][..IPV4_LEN]);
        out[24..26].copy_from_slice(&checksum);
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn udp(payload: &[u8]) -> Udp<'_> {
        Udp {
            src: "192.0.2.10:50000".parse().unwrap(),
            dst: "233.252.0.10:40000".parse().unwrap(),
            ttl: 8,
            payload,
            wire_len: payload.len() as u32,
        }
    }

    fn ip_packet() -> Vec<u8> {
        [&udp(b"hello").synthesised_headers()[ETHERNET_LEN..], b"hello"].concat()
    }

    #[test]
    fn synthesised_headers_have_the_documented_bytes() {
        let after_macs = [
            8, 0, 0x45, 0, 0, 33, 0, 0, 0, 0, 8, 17, 0, 0, 192, 0, 2, 10, 233, 252, 0, 10, 0xC3,
            0x50, 0x9C, 0x40, 0, 13, 0, 0,
        ];
        assert_eq!(udp(b"hello").synthesised_headers()[..], [&[0; 12][..], &after_macs].concat());
    }

    #[test]
    fn every_link_type_yields_the_datagram_without_padding() {
        let macs = [0; 12];
        for (link, head) in [
            (Link::Ethernet, BLANK_ETHERNET.to_vec()),
            (Link::Ethernet, [&macs[..], &[0x88, 0xA8, 0, 1, 0x81, 0, 0, 2, 8, 0]].concat()),
            (Link::RawIp, vec![]),
            (Link::Loopback, vec![2, 0, 0, 0]),
            (Link::LinuxCooked, [&[0; 14][..], &[8, 0]].concat()),
            (Link::LinuxCooked2, [&[8, 0][..], &[0; 18]].concat()),
        ] {
            let frame = [head, ip_packet(), vec![0; 7]].concat();
            let ip = link.ipv4(&frame).unwrap();
            assert_eq!((ip.udp(), ip.padding()), (Some(udp(b"hello")), 7), "{link:?}");
        }
    }

    #[test]
    fn gre_with_a_key_is_unwrapped() {
        let mut outer = ip_packet()[..IPV4_LEN].to_vec();
        outer.extend([0x20, 0, 8, 0, 1, 2, 3, 4]);
        outer.extend(ip_packet());
        (outer[3], outer[9]) = (outer.len() as u8, PROTOCOL_GRE);
        let outer = Ipv4::new(&outer).unwrap();
        assert_eq!(outer.udp(), None);
        assert_eq!(outer.tunnelled().unwrap().udp(), Some(udp(b"hello")));
    }

    #[test]
    fn a_cut_packet_keeps_its_wire_length_or_is_nothing() {
        let packet = ip_packet();
        for len in 0..packet.len() {
            let found = Ipv4::new(&packet[..len]).and_then(Ipv4::udp);
            let expected = len.checked_sub(28).map(|kept| (kept, 5));
            assert_eq!(found.map(|udp| (udp.payload.len(), udp.wire_len)), expected);
        }
    }
}
