//! Classic BPF programs: which packets a socket takes, and which socket of a group takes them.

use std::net::Ipv4Addr;

use dz_storage::pcapng::SNAP_LEN;
use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_IND, BPF_JA, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K,
    BPF_LD, BPF_LDX, BPF_MISC, BPF_MOD, BPF_MSH, BPF_RET, BPF_TAX, BPF_TXA, BPF_W, sock_filter,
};

use super::device::Device;
use super::tunnel::{HeaderField, Tunnel};
use crate::FeedSettings;

const IPV4_LEN: u32 = 20;
/// The first byte of an IP header of that length.
const NO_OPTIONS: u32 = 0x45;
/// Of the IP header's flags and offset.
const LATER_FRAGMENT: u32 = 0x1FFF;
const ANY_FRAGMENT: u32 = 0x3FFF;
const IPV4: u32 = 0x0800;

/// Builds a program back to front, so that every jump's target already exists.
#[derive(Default)]
struct Program(Vec<sock_filter>);

/// An instruction, counted from the end.
type Label = usize;

impl Program {
    fn op(&mut self, code: u32, k: u32) -> Label {
        self.0.push(sock_filter { code: code as u16, jt: 0, jf: 0, k });
        self.0.len()
    }

    fn branch(&mut self, test: u32, k: u32, yes: Label, no: Label) -> Label {
        let [jt, jf] = [yes, no].map(|target| (self.0.len() - target) as u8);
        self.0.push(sock_filter { code: (BPF_JMP | test | BPF_K) as u16, jt, jf, k });
        self.0.len()
    }

    fn jump(&mut self, target: Label) -> Label {
        self.op(BPF_JMP | BPF_JA, (self.0.len() - target) as u32)
    }

    /// Loads a field, and goes to `yes` if it is any of `values`.
    fn if_any(&mut self, load: (u32, u32), values: &[u32], yes: Label, no: Label) -> Label {
        values.iter().fold(no, |no, &value| self.branch(BPF_JEQ, value, yes, no));
        self.op(BPF_LD | load.0, load.1)
    }

    /// Goes on to what follows if `load`, masked, is `value`, and otherwise returns 0.
    fn require(&mut self, load: (u32, u32), mask: u32, value: u32) {
        let next = self.0.len();
        let otherwise = self.op(BPF_RET | BPF_K, 0);
        self.branch(BPF_JEQ, value, next, otherwise);
        if mask != u32::MAX {
            self.op(BPF_ALU | BPF_AND | BPF_K, mask);
        }
        self.op(BPF_LD | load.0, load.1);
    }

    fn finish(mut self) -> Vec<sock_filter> {
        self.0.reverse();
        self.0
    }
}

fn ancillary(field: i32) -> (u32, u32) {
    (BPF_W | BPF_ABS, (libc::SKF_AD_OFF + field) as u32)
}

fn always(result: u32) -> Vec<sock_filter> {
    let mut program = Program::default();
    program.op(BPF_RET | BPF_K, result);
    program.finish()
}

pub(super) fn reject_all() -> Vec<sock_filter> {
    always(0)
}

pub(super) fn accept_all() -> Vec<sock_filter> {
    always(u32::MAX)
}

/// Takes UDP for `group` on `ports`, and every later fragment for `group`, since those have no
/// port. What the host itself sends is taken too, since a ring never sees its looped-back copy.
pub(super) fn feed(group: Ipv4Addr, ports: &[u16], device: &Device) -> Vec<sock_filter> {
    let ports: Vec<u32> = ports.iter().map(|&port| port.into()).collect();
    let mut p = Program::default();
    let (reject, accept) = (p.op(BPF_RET | BPF_K, 0), p.op(BPF_RET | BPF_K, SNAP_LEN));
    let ip_at = |p: &mut Program, at: u32| {
        p.if_any((BPF_H | BPF_IND, at + 2), &ports, accept, reject);
        let port = p.op(BPF_LDX | BPF_B | BPF_MSH, at);
        p.branch(BPF_JSET, LATER_FRAGMENT, accept, port);
        let fragment = p.op(BPF_LD | BPF_H | BPF_ABS, at + 6);
        let udp = p.if_any((BPF_B | BPF_ABS, at + 9), &[17], fragment, reject);
        p.if_any((BPF_W | BPF_ABS, at + 16), &[group.to_bits()], udp, reject)
    };
    let wanted = if device.is_ethernet() {
        // The kernel has lifted out the outer VLAN tag; an inner one is still in the frame.
        let behind_tag = ip_at(&mut p, 18);
        let tagged = p.if_any((BPF_H | BPF_ABS, 16), &[IPV4], behind_tag, reject);
        let not_ip = p.if_any((BPF_H | BPF_ABS, 12), &[0x8100, 0x88A8], tagged, reject);
        let plain = ip_at(&mut p, 14);
        p.if_any((BPF_H | BPF_ABS, 12), &[IPV4], plain, not_ip)
    } else {
        let plain = ip_at(&mut p, 0);
        p.if_any(ancillary(libc::SKF_AD_PROTOCOL), &[IPV4], plain, reject)
    };
    if device.is_loopback() {
        // It shows each packet going out and coming in.
        p.if_any(ancillary(libc::SKF_AD_PKTTYPE), &[libc::PACKET_OUTGOING.into()], reject, wanted);
    }
    p.finish()
}

/// What lies around a feed's packets on some device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Encapsulation {
    pub vlan_id: Option<u16>,
    /// Outermost first.
    pub tunnels: Vec<Tunnel>,
}

/// The sockets that [`by_feed`] chooses among. Each feed's follows these.
pub(super) const OTHER_TRAFFIC: usize = 0;
/// Packets for any feed's group whose port cannot be read: fragments, and those with IP options.
pub(super) const PORTLESS: usize = 1;
pub(super) const FIRST_FEED: usize = 2;

/// Sends each incoming packet to the socket of its feed. A fanout program starts at the IP header,
/// and gives 0 if it reads past the packet's end.
///
/// Only loads from fixed offsets are compiled inline, so a header with IP options is not looked past.
pub(super) fn by_feed(around: &Encapsulation, feeds: &[FeedSettings]) -> Vec<sock_filter> {
    let [byte, half, word] = [BPF_B, BPF_H, BPF_W].map(|size| size | BPF_ABS);
    let outer_len = |tunnel: &Tunnel| IPV4_LEN + tunnel.header_len;
    let mut ip: u32 = around.tunnels.iter().map(outer_len).sum();
    let mut p = Program::default();
    let mut next_feed = p.op(BPF_RET | BPF_K, OTHER_TRAFFIC as u32);
    for (nth, feed) in feeds.iter().enumerate().rev() {
        let ports: Vec<u32> = feed.ports.iter().map(|(_, port)| (*port).into()).collect();
        let chosen = p.op(BPF_RET | BPF_K, (FIRST_FEED + nth) as u32);
        let portless = p.op(BPF_RET | BPF_K, PORTLESS as u32);
        let port = p.if_any((half, ip + IPV4_LEN + 2), &ports, chosen, next_feed);
        p.branch(BPF_JSET, ANY_FRAGMENT, portless, port);
        let fragment = p.op(BPF_LD | half, ip + 6);
        let plain = p.if_any((byte, ip), &[NO_OPTIONS], fragment, portless);
        p.branch(BPF_JEQ, feed.group.to_bits(), plain, next_feed);
        next_feed = p.op(BPF_MISC | BPF_TXA, 0);
    }
    p.op(BPF_MISC | BPF_TAX, 0);
    p.op(BPF_LD | word, ip + 16);
    p.require((byte, ip + 9), u32::MAX, libc::IPPROTO_UDP as u32);

    for tunnel in around.tunnels.iter().rev() {
        ip -= outer_len(tunnel);
        for HeaderField { at, value } in &tunnel.fields {
            p.require((half, ip + IPV4_LEN + at), u32::MAX, (*value).into());
        }
        let is_multicast = tunnel.remote.is_some_and(|it| it.is_multicast());
        let source = tunnel.remote.filter(|_| tunnel.checks_source && !is_multicast);
        for (at, address) in [(12, source), (16, tunnel.local.filter(|_| !is_multicast))] {
            address.inspect(|it| p.require((word, ip + at), u32::MAX, it.to_bits()));
        }
        p.require((byte, ip), u32::MAX, NO_OPTIONS);
        // The fragment offset, the TTL and the protocol.
        p.require((word, ip + 6), LATER_FRAGMENT << 16 | 0xFF, tunnel.protocol.into());
    }
    around.vlan_id.inspect(|id| p.require(ancillary(libc::SKF_AD_VLAN_TAG), 0xFFF, (*id).into()));
    p.require(ancillary(libc::SKF_AD_PROTOCOL), u32::MAX, IPV4);
    let (incoming, other) = (p.0.len(), p.op(BPF_RET | BPF_K, OTHER_TRAFFIC as u32));
    p.if_any(ancillary(libc::SKF_AD_PKTTYPE), &[libc::PACKET_OUTGOING.into()], other, incoming);
    p.finish()
}

/// Where one feed's rings stand among the sockets of a hook.
pub(super) struct RingPlaces {
    pub group: Ipv4Addr,
    /// Each ring's CPU, and its place.
    pub rings: Vec<(usize, usize)>,
}

/// Sends each packet to a ring of its group's feed, and any other to [`OTHER_TRAFFIC`]. The ring's
/// own filter looks at the rest.
pub(super) fn by_group(feeds: &[RingPlaces], device: &Device) -> Vec<sock_filter> {
    let mut p = Program::default();
    let mut next_feed = p.op(BPF_RET | BPF_K, OTHER_TRAFFIC as u32);
    for RingPlaces { group, rings } in feeds {
        let chosen = by_cpu(&mut p, rings);
        // A branch reaches only 255 instructions, which many rings can take.
        let other = if rings.len() == 1 { next_feed } else { p.jump(next_feed) };
        next_feed = p.branch(BPF_JEQ, group.to_bits(), chosen, other);
    }
    let destination_at = |p: &mut Program, ip: i32| {
        p.jump(next_feed);
        p.op(BPF_LD | BPF_W | BPF_ABS, (ip + 16) as u32)
    };
    // A packet that comes in starts after its link header here, and one that leaves starts at it.
    // Offsets from a named header would serve both, but older kernels cannot follow them into a
    // packet's pages, where some drivers leave the IP header.
    let (incoming, outgoing) = if device.is_ethernet() {
        // The kernel has lifted out the outer VLAN tag; an inner one is still in the frame.
        let by_type = |p: &mut Program, ether_type: (u32, u32), ip: i32| {
            let (plain, tagged) = (destination_at(p, ip), destination_at(p, ip + 4));
            p.if_any(ether_type, &[IPV4], plain, tagged)
        };
        let incoming = by_type(&mut p, ancillary(libc::SKF_AD_PROTOCOL), 0);
        (incoming, by_type(&mut p, (BPF_H | BPF_ABS, 12), 14))
    } else {
        (destination_at(&mut p, 0), destination_at(&mut p, libc::SKF_NET_OFF))
    };
    p.if_any(ancillary(libc::SKF_AD_PKTTYPE), &[libc::PACKET_OUTGOING.into()], outgoing, incoming);
    p.finish()
}

/// Chooses the ring of the CPU that received the packet. `PACKET_FANOUT_CPU` would take the CPU's
/// number modulo the rings, which puts CPUs 2 and 4 on the same one of two.
fn by_cpu(p: &mut Program, rings: &[(usize, usize)]) -> Label {
    let choose = |p: &mut Program, value: usize, place: usize| {
        let (otherwise, chosen) = (p.0.len(), p.op(BPF_RET | BPF_K, place as u32));
        p.branch(BPF_JEQ, value as u32, chosen, otherwise);
    };
    let first = p.op(BPF_RET | BPF_K, rings[0].1 as u32);
    if rings.len() == 1 {
        return first;
    }
    // What other CPUs receive is shared out.
    (1..rings.len()).for_each(|nth| choose(p, nth, rings[nth].1));
    p.op(BPF_ALU | BPF_MOD | BPF_K, rings.len() as u32);
    rings.iter().for_each(|&(cpu, place)| choose(p, cpu, place));
    let (load, field) = ancillary(libc::SKF_AD_CPU);
    p.op(BPF_LD | load, field)
}
