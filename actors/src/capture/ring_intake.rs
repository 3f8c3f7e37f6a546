//! Walks a ring's blocks, handing each packet on as the archive will hold it.

use std::io;
use std::mem::offset_of;
use std::net::Ipv4Addr;

use dz_storage::pcapng::{PacketBlock, inspection_comment};
use dz_wire::packet::{BLANK_ETHERNET, ETHERNET_LEN, Inspection, Ipv4, Link};
use dz_wire::{Cause, PortRole, StampKind};
use libc::{tpacket_hdr_variant1, tpacket3_hdr};

use super::delivery::Delivery;
use super::device::Device;
use super::holes::Holes;
use super::ring::{BODY_AT, Ring, prefetch};
use super::sink::{Captured, Drained, Sink};

/// After this many, the actor's other feeds and its disk have a turn.
const BLOCKS_PER_TURN: usize = 8;
const PREFETCH_AHEAD: usize = 1024;
const MACS_LEN: usize = 12;

type PacketHeader = [u8; size_of::<tpacket3_hdr>()];

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(std::array::from_fn(|i| bytes[at + i]))
}

#[inline(always)]
fn half(bytes: &[u8], at: usize) -> u16 {
    u16::from_ne_bytes([bytes[at], bytes[at + 1]])
}

pub(super) struct RingIntake {
    pub ring: Ring,
    holes: Holes,
    /// In the current block: the next packet's offset, and how many are left.
    cursor: Option<(usize, u32)>,
    /// Packets in the blocks that were released.
    consumed: u64,
    framer: Framer,
}

impl RingIntake {
    pub fn new(ring: Ring, ports: &[(PortRole, u16)], device: &Device) -> Self {
        let port_of = |role| ports.iter().find(|(it, _)| *it == role).map_or(0, |(_, port)| *port);
        let ports = PortRole::ALL.map(port_of);
        let (ethernet, mtu) = (device.is_ethernet(), device.mtu as usize);
        let mut checksum_settled = libc::TP_STATUS_CSUMNOTREADY;
        if device.verifies_the_feeds_checksum() {
            checksum_settled |= libc::TP_STATUS_CSUM_VALID;
        }
        let framer = Framer { ports, ethernet, mtu, checksum_settled, fragmented: None };
        Self { ring, holes: Holes::default(), cursor: None, consumed: 0, framer }
    }

    pub fn set_mtu(&mut self, mtu: u32) {
        self.framer.mtu = mtu as usize;
    }

    pub fn drain<S: Sink>(&mut self, delivery: &mut Delivery<'_, S>) -> io::Result<Drained> {
        for _ in 0..BLOCKS_PER_TURN {
            let Some(block) = self.ring.block() else { return Ok(Drained::Empty) };
            let packets = word(block, 0);
            let (mut at, mut left) =
                self.cursor.unwrap_or((word(block, 4) as usize - BODY_AT, packets));
            // Should this block cause a panic, the next run skips it instead of repeating that.
            self.cursor = Some((0, 0));
            while left > 0 {
                let header: &PacketHeader = block[at..].first_chunk().expect("the kernel's layout");
                prefetch(block, at + PREFETCH_AHEAD);
                if !self.framer.deliver(header, &block[at..], delivery) {
                    self.cursor = Some((at, left));
                    return Ok(Drained::Blocked);
                }
                at += word(header, offset_of!(tpacket3_hdr, tp_next_offset)) as usize;
                left -= 1;
            }
            self.cursor = None;
            self.consumed += u64::from(packets);
            self.ring.release();
            self.observe()?;

            let boundary = self.holes.boundary(self.ring.released(), self.consumed);
            if boundary.doubt {
                delivery.doubt();
            }
            if boundary.opens {
                delivery.may_have_lost(Cause::Ring);
            }
            delivery.lost(Cause::Ring, None, boundary.settles);
        }
        Ok(Drained::Busy)
    }

    fn observe(&mut self) -> io::Result<()> {
        let statistics = self.ring.statistics()?;
        let ahead = self.ring.blocks() - 1;
        self.holes.observe(statistics, self.ring.released() + ahead, self.ring.is_ready(ahead));
        Ok(())
    }

    /// Once nothing more can arrive: whether all that did has been handed on.
    pub fn is_exhausted(&mut self) -> io::Result<bool> {
        self.observe()?;
        Ok(self.consumed >= self.holes.accepted())
    }

    /// Declares the drops not yet reached, and a block that the kernel never handed over.
    pub fn write_off<S: Sink>(&mut self, delivery: &mut Delivery<'_, S>) {
        let left = self.holes.accepted().saturating_sub(self.consumed);
        delivery.lost(Cause::Ring, None, self.holes.take_all() + left);
    }

    /// The share of the blocks that wait to be read.
    pub fn fill(&self) -> f64 {
        let blocks = self.ring.blocks();
        (0..blocks).take_while(|&ahead| self.ring.is_ready(ahead)).count() as f64 / blocks as f64
    }
}

/// Turns what the ring holds into an Ethernet frame with a port role.
struct Framer {
    /// By role; 0 where there is none.
    ports: [u16; 3],
    ethernet: bool,
    mtu: usize,
    /// The status bits that say a checksum was verified, or was left unfinished by this host.
    checksum_settled: u32,
    /// The role of the latest first fragment, which the later ones do not state.
    fragmented: Option<((Ipv4Addr, Ipv4Addr, u16, u8), PortRole)>,
}

impl Framer {
    /// False if the packet must stay in the ring.
    #[inline(always)]
    fn deliver<S: Sink>(
        &mut self,
        header: &PacketHeader,
        slot: &[u8],
        to: &mut Delivery<'_, S>,
    ) -> bool {
        let kept = word(header, offset_of!(tpacket3_hdr, tp_snaplen));
        let frame =
            &slot[usize::from(half(header, offset_of!(tpacket3_hdr, tp_mac)))..][..kept as usize];
        let ip = if self.ethernet { Link::Ethernet.ipv4(frame) } else { Ipv4::new(frame) };
        let frame = &frame[..frame.len() - ip.map_or(0, Ipv4::padding)];
        let udp = ip.and_then(Ipv4::udp);
        let mut role = match udp.map(|udp| udp.dst.port()) {
            Some(port) if port == self.ports[1] => PortRole::Refdata,
            Some(port) if port == self.ports[2] => PortRole::Snapshot,
            _ => PortRole::Mktdata,
        };
        let mut fragment = None;
        if let Some(ip) = ip.filter(|ip| ip.is_fragment()) {
            role = self.fragment_role(ip, udp.map(|_| role));
            fragment = frame.get(frame.len().saturating_sub(ip.total_len())..);
        }

        let mut tagged = [0; ETHERNET_LEN + 2];
        let status = word(header, offset_of!(tpacket3_hdr, tp_status));
        let (head, body): (&[u8], _) = if !self.ethernet {
            (&BLANK_ETHERNET, frame)
        } else if status & libc::TP_STATUS_VLAN_VALID == 0 {
            (&[], frame)
        } else {
            restore_tag(header, status, frame, &mut tagged);
            (&tagged, &frame[MACS_LEN..])
        };
        let mut inspection = match ip.zip(udp) {
            Some((ip, udp)) if status & self.checksum_settled == 0 => {
                Inspection::by_checksum(ip, udp)
            }
            _ => Inspection::Passed,
        };
        // Offload joined several datagrams, or the device let a giant through.
        if inspection == Inspection::Passed && ip.is_some_and(|ip| ip.total_len() > self.mtu) {
            inspection = Inspection::OverMtu;
        }
        let seconds = u64::from(word(header, offset_of!(tpacket3_hdr, tp_sec)));
        let nanos = u64::from(word(header, offset_of!(tpacket3_hdr, tp_nsec)));
        let block = PacketBlock {
            role,
            recv_ns: seconds * dz_wire::SECOND + nanos,
            head,
            body,
            cut: word(header, offset_of!(tpacket3_hdr, tp_len)).saturating_sub(kept),
            drops_before: 0,
            comment: inspection_comment(inspection),
        };
        let stamp_kind = StampKind::KernelSoftware;
        to.packet(&Captured { block, stamp_kind, udp, fragment, inspection })
    }

    #[cold]
    fn fragment_role(&mut self, ip: Ipv4<'_>, stated: Option<PortRole>) -> PortRole {
        self.fragmented = stated.map(|role| (ip.fragment_key(), role)).or(self.fragmented);
        let known = self.fragmented.filter(|(key, _)| *key == ip.fragment_key());
        known.map_or(PortRole::Mktdata, |(_, role)| role)
    }
}

/// Writes the frame's MACs and the VLAN tag that the kernel lifted out from behind them.
#[inline]
fn restore_tag(header: &PacketHeader, status: u32, frame: &[u8], out: &mut [u8; ETHERNET_LEN + 2]) {
    let variant = &header[offset_of!(tpacket3_hdr, hv1)..];
    let protocol = match status & libc::TP_STATUS_VLAN_TPID_VALID {
        0 => 0x8100,
        _ => half(variant, offset_of!(tpacket_hdr_variant1, tp_vlan_tpid)),
    };
    let tag = word(variant, offset_of!(tpacket_hdr_variant1, tp_vlan_tci)) as u16;
    out[..MACS_LEN].copy_from_slice(&frame[..MACS_LEN]);
    out[MACS_LEN..].copy_from_slice([protocol, tag].map(u16::to_be_bytes).as_flattened());
}
