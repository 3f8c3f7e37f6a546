//! From IPv4 packets to whole UDP datagrams: tunnels opened, fragments joined.

use std::collections::VecDeque;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::SECOND;
use crate::packet::{Inspection, Ipv4, Udp};

/// Bounds memory at 16 MiB.
const SETS_MAX: usize = 256;
/// Short, since a busy sender reuses an IP id within seconds.
const SET_LIFE_NS: u64 = SECOND;
const BODY_MAX: usize = 65_535 - 20;
const TUNNELS_MAX: usize = 8;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Set {
    key: (Ipv4Addr, Ipv4Addr, u16, u8),
    opened_ns: u64,
    body: Vec<u8>,
    /// Disjoint byte ranges of `body` that have arrived.
    held: Vec<(usize, usize)>,
    body_len: Option<usize>,
}

/// Holds fragments until their datagram is whole. An incomplete one is never delivered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reassembler {
    sets: VecDeque<Set>,
    abandoned: u64,
}

impl Reassembler {
    /// Calls `deliver` with the UDP packet that this one is, carries or completes. It is inspected
    /// here, unless `inspection` says that it has been.
    #[inline(always)]
    pub fn push(
        &mut self,
        ip: Ipv4<'_>,
        recv_ns: u64,
        inspection: Inspection,
        deliver: impl FnOnce(Udp<'_>, Inspection),
    ) {
        let whole;
        let (ip, udp, inspection) = match ip.udp() {
            Some(udp)
                if !ip.is_fragment() && (!udp.may_be_a_tunnel() || ip.tunnelled().is_none()) =>
            {
                (ip, udp, inspection)
            }
            _ => {
                whole = self.innermost(ip, recv_ns, TUNNELS_MAX);
                let Some(ip) = whole.as_deref().and_then(Ipv4::new) else { return };
                let Some(udp) = ip.udp() else { return };
                (ip, udp, Inspection::NotDone)
            }
        };
        let is_done = inspection != Inspection::NotDone;
        deliver(udp, if is_done { inspection } else { Inspection::by_checksum(ip, udp) });
    }

    /// Packets of which some fragment never came.
    pub fn incomplete(&self) -> u64 {
        self.abandoned + self.sets.len() as u64
    }

    #[cold]
    fn innermost(&mut self, ip: Ipv4<'_>, recv_ns: u64, depth: usize) -> Option<Vec<u8>> {
        let (header, body) = ip.parts();
        if ip.is_fragment() {
            let whole = unfragmented(header, &self.join(ip, recv_ns)?);
            self.innermost(Ipv4::new(&whole)?, recv_ns, depth)
        } else if let Some(inner) = ip.tunnelled() {
            self.innermost(inner, recv_ns, depth.checked_sub(1)?)
        } else {
            ip.udp()?;
            let mut packet = unfragmented(header, body);
            // One that the capture cut short must still say so, or its checksum would look bad.
            let cut = (ip.total_len() - usize::from(header[0] & 0x0F) * 4 - body.len()) as u16;
            let total_len = packet.len() as u16 + cut;
            packet[2..4].copy_from_slice(&total_len.to_be_bytes());
            Some(packet)
        }
    }

    fn join(&mut self, ip: Ipv4<'_>, recv_ns: u64) -> Option<Vec<u8>> {
        let piece = ip.parts().1;
        let (from, to) = (ip.fragment_offset(), ip.fragment_offset() + piece.len());
        if to > BODY_MAX || piece.is_empty() || ip.is_cut_short() {
            return None;
        }
        let before = self.sets.len();
        self.sets.retain(|set| set.opened_ns.abs_diff(recv_ns) <= SET_LIFE_NS);
        let key = ip.fragment_key();
        let found = self.sets.iter().rposition(|set| set.key == key);
        if found.is_none() && self.sets.len() == SETS_MAX {
            self.sets.pop_front();
        }
        self.abandoned += (before - self.sets.len()) as u64;
        let index = found.unwrap_or_else(|| {
            let (body, held) = Default::default();
            self.sets.push_back(Set { key, opened_ns: recv_ns, body, held, body_len: None });
            self.sets.len() - 1
        });

        let set = &mut self.sets[index];
        if set.held.iter().any(|&(start, end)| start < to && from < end) {
            if set.body.get(from..to) == Some(piece) {
                return None;
            }
            // The id was reused; mixing the two would invent a datagram.
            (set.held, set.body_len, set.opened_ns) = (Vec::new(), None, recv_ns);
            set.body.clear();
            self.abandoned += 1;
        }
        set.body.resize(set.body.len().max(to), 0);
        set.body[from..to].copy_from_slice(piece);
        set.held.push((from, to));
        if !ip.more_fragments() {
            set.body_len = Some(to);
        }
        let held: usize = set.held.iter().map(|(start, end)| end - start).sum();
        if set.body_len != Some(held) || set.body.len() != held {
            return None;
        }
        self.sets.remove(index).map(|set| set.body)
    }
}

fn unfragmented(header: &[u8; 20], body: &[u8]) -> Vec<u8> {
    let mut packet = [header, body].concat();
    let total_len = packet.len() as u16;
    packet[0] = 0x45;
    packet[2..4].copy_from_slice(&total_len.to_be_bytes());
    packet[6..8].fill(0);
    packet
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fragments(payload: &[u8], id: u8) -> Vec<Vec<u8>> {
        let (src, dst) = ("192.0.2.1:1".parse().unwrap(), "233.252.0.1:2".parse().unwrap());
        let wire_len = payload.len() as u32;
        let headers = Udp { src, dst, ttl: 1, payload, wire_len }.synthesised_headers();
        let body = [&headers[34..], payload].concat();
        let pieces = body.chunks(1456).enumerate().map(|(i, piece)| {
            let mut packet = [&headers[14..34], piece].concat();
            let more = if (i + 1) * 1456 < body.len() { 0x2000 } else { 0 };
            packet[2..4].copy_from_slice(&(20 + piece.len() as u16).to_be_bytes());
            packet[5] = id;
            packet[6..8].copy_from_slice(&(more | (i * 1456 / 8) as u16).to_be_bytes());
            packet
        });
        pieces.collect()
    }

    fn join(packets: &[Vec<u8>]) -> (Vec<Vec<u8>>, u64) {
        let (mut reassembler, mut out) = (Reassembler::default(), Vec::new());
        for packet in packets {
            let keep = |udp: Udp<'_>, _| out.push(udp.payload.to_vec());
            reassembler.push(Ipv4::new(packet).unwrap(), 0, Inspection::NotDone, keep);
        }
        (out, reassembler.incomplete())
    }

    #[test]
    fn fragments_in_any_order_give_the_datagram_once() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let payload: Vec<u8> = (0..rng.usize(1500..=65_507)).map(|_| rng.u8(..)).collect();
            let mut packets = fragments(&payload, 1);
            rng.shuffle(&mut packets);
            packets.insert(0, packets[0].clone());
            assert_eq!(join(&packets), (vec![payload], 0), "seed {seed}");
        }
    }

    #[test]
    fn a_missing_piece_withholds_the_datagram_and_a_reused_id_does_not_mix() {
        let mut packets = fragments(&[1; 4000], 1);
        packets.remove(1);
        assert_eq!(join(&packets), (vec![], 1));
        packets.extend(fragments(&[2; 4000], 1));
        assert_eq!(join(&packets), (vec![vec![2; 4000]], 1));
    }
}
