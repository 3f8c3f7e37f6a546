//! How a tunnel's packets look on the device below it.

use std::net::Ipv4Addr;

use super::attributes::{attribute, field, word};

/// Attribute numbers from `linux/if_tunnel.h` and `linux/if_link.h`.
mod gre {
    pub const LINK: u16 = 1;
    pub const IFLAGS: u16 = 2;
    pub const IKEY: u16 = 4;
    pub const LOCAL: u16 = 6;
    pub const REMOTE: u16 = 7;
    /// Each of these flags adds four bytes to the header, in this order.
    pub const CHECKSUM: u16 = 0x8000;
    pub const KEY: u16 = 0x2000;
    pub const SEQUENCE: u16 = 0x1000;
}

mod ipip {
    pub const LINK: u16 = 1;
    pub const LOCAL: u16 = 2;
    pub const REMOTE: u16 = 3;
}

mod vxlan {
    pub const ID: u16 = 1;
    pub const REMOTE: u16 = 2;
    pub const LINK: u16 = 3;
    pub const LOCAL: u16 = 4;
    pub const PORT: u16 = 15;
}

/// Kinds of device whose packets cannot be recognised on the NIC.
pub(super) const OPAQUE_KINDS: &[&str] = &[
    "bareudp",
    "erspan",
    "geneve",
    "ip6erspan",
    "ip6gre",
    "ip6gretap",
    "ip6tnl",
    "ovpn",
    "sit",
    "vti",
    "vti6",
    "wireguard",
    "xfrm",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Tunnel {
    pub local: Option<Ipv4Addr>,
    pub remote: Option<Ipv4Addr>,
    /// The device that it is bound to, whatever the routes say.
    pub bound_to: Option<u32>,
    /// It takes packets from `remote` only.
    pub checks_source: bool,
    /// Its own header may have a checksum.
    pub has_checksum: bool,
    /// Of the outer IP header.
    pub protocol: u8,
    /// What the tunnel's own header must hold.
    pub fields: Vec<HeaderField>,
    /// From the end of the outer IP header to the start of the inner one.
    pub header_len: u32,
}

/// Two bytes in network order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct HeaderField {
    pub at: u32,
    pub value: u16,
}

impl Tunnel {
    /// `data` is the device's `IFLA_INFO_DATA`.
    pub fn parse(kind: &str, data: &[u8]) -> Option<Self> {
        let four = |kind| attribute(data, kind).and_then(|it| field::<4>(it, 0));
        let be16 = |kind| field(attribute(data, kind)?, 0).map(u16::from_be_bytes);
        let address = |kind| four(kind).map(Ipv4Addr::from).filter(|it| !it.is_unspecified());
        let between = |local, remote, link| Self {
            local: address(local),
            remote: address(remote),
            bound_to: attribute(data, link).and_then(|it| word(it, 0)).filter(|it| *it != 0),
            checks_source: true,
            has_checksum: false,
            protocol: 0,
            fields: Vec::new(),
            header_len: 0,
        };
        let mut tunnel;
        match kind {
            "ipip" => {
                tunnel = between(ipip::LOCAL, ipip::REMOTE, ipip::LINK);
                tunnel.protocol = libc::IPPROTO_IPIP as u8;
            }
            "gre" | "gretap" => {
                tunnel = between(gre::LOCAL, gre::REMOTE, gre::LINK);
                tunnel.protocol = libc::IPPROTO_GRE as u8;
                let flags = be16(gre::IFLAGS)? & (gre::CHECKSUM | gre::KEY | gre::SEQUENCE);
                tunnel.expect(flags);
                tunnel.expect(if kind == "gre" { libc::ETH_P_IP as u16 } else { 0x6558 });
                tunnel.has_checksum = flags & gre::CHECKSUM != 0;
                tunnel.header_len += if tunnel.has_checksum { 4 } else { 0 };
                if flags & gre::KEY != 0 {
                    tunnel.expect_word(u32::from_be_bytes(four(gre::IKEY)?));
                }
                tunnel.header_len += if flags & gre::SEQUENCE == 0 { 0 } else { 4 };
                if kind == "gretap" {
                    tunnel.expect_ethernet();
                }
            }
            "vxlan" => {
                tunnel = between(vxlan::LOCAL, vxlan::REMOTE, vxlan::LINK);
                (tunnel.protocol, tunnel.checks_source) = (libc::IPPROTO_UDP as u8, false);
                tunnel.has_checksum = true;
                // The source port; then the length, the checksum and VXLAN's flags.
                tunnel.header_len += 2;
                tunnel.expect(be16(vxlan::PORT)?);
                tunnel.header_len += 8;
                tunnel.expect_word(u32::from_ne_bytes(four(vxlan::ID)?) << 8);
                tunnel.expect_ethernet();
            }
            _ => return None,
        }
        Some(tunnel)
    }

    /// Adds a field to the end of the header.
    fn expect(&mut self, value: u16) {
        self.fields.push(HeaderField { at: self.header_len, value });
        self.header_len += 2;
    }

    fn expect_word(&mut self, value: u32) {
        self.expect((value >> 16) as u16);
        self.expect(value as u16);
    }

    fn expect_ethernet(&mut self) {
        self.header_len += 12;
        self.expect(libc::ETH_P_IP as u16);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn data(attributes: &[(u16, &[u8])]) -> Vec<u8> {
        let encode = |(kind, value): &(u16, &[u8])| {
            let mut bytes = [4 + value.len() as u16, *kind].map(u16::to_ne_bytes).concat();
            bytes.extend(*value);
            bytes.resize(bytes.len().next_multiple_of(4), 0);
            bytes
        };
        attributes.iter().flat_map(encode).collect()
    }

    fn header(tunnel: &Tunnel) -> (Vec<(u32, u16)>, u32) {
        (tunnel.fields.iter().map(|it| (it.at, it.value)).collect(), tunnel.header_len)
    }

    #[test]
    fn gre_has_the_header_of_rfc_2890() {
        let ends = [(1, &[0; 4][..]), (6, &[192, 0, 2, 1]), (7, &[192, 0, 2, 2])];
        let plain = Tunnel::parse("gre", &data(&[&ends[..], &[(2, &[0, 0])]].concat())).unwrap();
        assert_eq!((plain.remote, plain.bound_to), (Some([192, 0, 2, 2].into()), None));
        assert_eq!((plain.protocol, header(&plain)), (47, (vec![(0, 0), (2, 0x800)], 4)));

        let keyed = data(&[(2, &[0xB0, 0]), (4, &[0, 1, 0, 2])]);
        let fields = vec![(0, 0xB000), (2, 0x6558), (8, 1), (10, 2), (28, 0x800)];
        assert_eq!(header(&Tunnel::parse("gretap", &keyed).unwrap()), (fields, 30));
    }
}
