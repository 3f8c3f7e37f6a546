//! What switches, taps and tunnels put around an IPv4 packet.

use crate::packet::{ETHERNET_LEN, Ipv4, Link, be16};

const IPV4: u16 = 0x0800;
const VLAN_TAGS: [u16; 3] = [0x8100, 0x88A8, 0x9100];
const MPLS: [u16; 2] = [0x8847, 0x8848];
const ARISTA: u16 = 0xD28B;
const BRIDGED: u16 = 0x6558;
const ERSPAN_I_OR_II: u16 = 0x88BE;
const ERSPAN_III: u16 = 0x22EB;
/// IANA's, and Linux's default.
pub(crate) const VXLAN_PORTS: [u16; 2] = [4789, 8472];
/// Labels can carry Ethernet that carries labels. This bounds the recursion.
const NESTING_MAX: u8 = 4;

/// The bytes from the IPv4 header on. A slice comes back in registers, as a parsed header would not.
#[inline(always)]
pub(crate) fn by_ethertype(ethertype: u16, rest: &[u8]) -> Option<&[u8]> {
    if ethertype == IPV4 { Some(rest) } else { below_tags(ethertype, rest, NESTING_MAX) }
}

fn below_tags(mut ethertype: u16, mut rest: &[u8], nesting: u8) -> Option<&[u8]> {
    loop {
        // How many bytes come before the next ethertype.
        let len = match ethertype {
            IPV4 => return Some(rest),
            _ if VLAN_TAGS.contains(&ethertype) => 2,
            _ if MPLS.contains(&ethertype) => return below_labels(rest, nesting.checked_sub(1)?),
            // A subtype, a version and a time. The version's low byte says whether that has 48 bits.
            ARISTA if *rest.get(3)? == 0x20 => 4 + 6,
            ARISTA => 4 + 8,
            _ => return None,
        };
        (ethertype, rest) = (be16(rest, len)?, rest.get(len + 2..)?);
    }
}

/// Labels do not say what they carry: IP, or Ethernet with or without a control word.
fn below_labels(labels: &[u8], nesting: u8) -> Option<&[u8]> {
    let bottom = labels.chunks_exact(4).position(|label| label[2] & 1 == 1)?;
    let carried = &labels[4 * (bottom + 1)..];
    let ethernet_at =
        |at: usize| below_tags(be16(carried, at + 12)?, carried.get(at + ETHERNET_LEN..)?, nesting);
    let is_ip = |bytes: &&[u8]| Ipv4::new(bytes).is_some();
    Some(carried).filter(is_ip).or_else(|| ethernet_at(0).filter(is_ip)).or_else(|| ethernet_at(4))
}

pub(crate) fn in_gre(gre: &[u8]) -> Option<Ipv4<'_>> {
    // Checksum, key and sequence number each add four bytes.
    let flags = *gre.first()?;
    let inner = gre.get(4 + 4 * (flags & 0xB0).count_ones() as usize..)?;
    let is_sequenced = flags & 0x10 != 0;
    match be16(gre, 2)? {
        // Type I is told from type II by having no sequence number, and has no header.
        ERSPAN_I_OR_II if is_sequenced => Link::Ethernet.ipv4(inner.get(8..)?),
        ERSPAN_I_OR_II | BRIDGED => Link::Ethernet.ipv4(inner),
        ERSPAN_III => {
            let flags = be16(inner, 10)?;
            let (has_subheader, is_ip) = (flags & 1 == 1, flags >> 10 & 0x1F == 2);
            let frame = inner.get(if has_subheader { 20 } else { 12 }..)?;
            if is_ip { Ipv4::new(frame) } else { Link::Ethernet.ipv4(frame) }
        }
        ethertype => Ipv4::new(by_ethertype(ethertype, inner)?),
    }
}

pub(crate) fn in_vxlan(payload: &[u8]) -> Option<Ipv4<'_>> {
    let has_network_id = payload.first()? & 0x08 != 0;
    Link::Ethernet.ipv4(payload.get(8..).filter(|_| has_network_id)?)
}
