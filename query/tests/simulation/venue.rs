//! Another venue's publisher, on one or two lines, and the sites that record it.
//!
//! Its headers are written here byte by byte, from the protocols' layouts and not from declarations.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Range;
use std::path::Path;

use dz_storage::{ArchiveWriter, ObjectHeader};
use dz_wire::packet::Udp;
use dz_wire::*;
use fastrand::Rng;

use super::world::{START_NS, bursts};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    Mdp3,
    Mold,
    Pitch,
    Xdp,
    /// A user's own, with 16-bit numbers and nothing else.
    Short,
}

impl Wire {
    pub const ALL: [Self; 5] = [Self::Mdp3, Self::Mold, Self::Pitch, Self::Xdp, Self::Short];

    pub fn protocol(self) -> Protocol {
        let own = r#"{"name": "short", "byte_order": "big", "sequence": {"at": 1, "bytes": 2}}"#;
        let name = ["mdp3", "moldudp64", "pitch", "xdp"].get(self as usize);
        name.map_or_else(|| serde_json::from_str(own).unwrap(), |it| Protocol::named(it).unwrap())
    }

    pub fn counts_messages(self) -> bool {
        matches!(self, Self::Mold | Self::Pitch | Self::Xdp)
    }

    /// Each message holds its number. With no numbers, it is a heartbeat.
    pub fn payload(self, numbers: Range<u64>, send_ns: u64) -> Vec<u8> {
        let (seq, count) = (numbers.start, numbers.end - numbers.start);
        let messages = |head: &[u8]| {
            Vec::from_iter(numbers.clone().flat_map(|it| [head, &it.to_le_bytes()].concat()))
        };
        let narrow = (seq as u32).to_le_bytes();
        match self {
            Self::Mdp3 => [&narrow[..], &send_ns.to_le_bytes(), &messages(&[10, 0])].concat(),
            Self::Mold => {
                [&b"SESSION 17"[..], &seq.to_be_bytes(), &[0, count as u8], &messages(&[0, 8])]
                    .concat()
            }
            Self::Pitch => {
                [&[8 + 9 * count as u8, 0, count as u8, 3][..], &narrow, &messages(&[9])].concat()
            }
            Self::Xdp => {
                let head = [16 + 10 * count as u8, 0, if count == 0 { 1 } else { 11 }, count as u8];
                let [seconds, rest] =
                    [send_ns / SECOND, send_ns % SECOND].map(|it| (it as u32).to_le_bytes());
                [&head[..], &narrow, &seconds, &rest, &messages(&[10, 0])].concat()
            }
            Self::Short => [&[7][..], &(seq as u16).to_be_bytes(), &messages(&[])].concat(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Kept,
    NeverSent,
    LostOnPath,
    Dropped,
    Blind,
}

/// Its numbers count on where the wire's wrap.
#[derive(Clone, Debug)]
pub struct Packet {
    pub numbers: Range<u64>,
    pub send_ns: u64,
    pub fate: Fate,
}

/// What became of one line's packets at one site.
pub struct Route {
    pub site: usize,
    pub line: u8,
    pub packets: Vec<Packet>,
}

pub struct Venue {
    pub wire: Wire,
    /// Of the first line. The second's is the next address.
    pub group: Ipv4Addr,
    pub has_lines: bool,
    /// Recorders drop, and go blind.
    pub has_own_loss: bool,
    pub routes: Vec<Route>,
}

/// The first and the last of a line's packets always arrive, unless the line has died.
const SPARED: usize = 3;

impl Venue {
    pub fn new(seed: u64, group: Ipv4Addr) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let (wire, has_lines, has_own_loss) =
            (rng.choice(Wire::ALL).unwrap(), rng.bool(), rng.bool());
        let (count, step_ns) =
            (rng.u64(200..700), rng.choice([20_000, 3_000_000, 20_000_000]).unwrap());
        // PITCH gives 0 another meaning, so it never wraps.
        let wraps = !matches!(wire, Wire::Mold | Wire::Pitch) && rng.bool();
        let first = if wraps {
            wire.protocol().number_mask() - rng.u64(..count)
        } else {
            rng.u64(1..50_000)
        };
        let mut skips = bursts(rng.fork(), 70);
        let skipped =
            Vec::from_iter((0..count).map(|nth| (20..count - 20).contains(&nth) && skips()));
        let line = |_| {
            let (mut packets, mut nth) = (Vec::new(), 0);
            while nth < count {
                let most = if wire.counts_messages() { rng.usize(..5) } else { 1 };
                let is_skipped = skipped[nth as usize];
                let alike = skipped[nth as usize..].iter().take_while(|it| **it == is_skipped);
                let end = nth + alike.take(most.max(usize::from(nth == 0))).count() as u64;
                let fate = if is_skipped { Fate::NeverSent } else { Fate::Kept };
                // Lines that pack differently send a message at slightly different times.
                let send_ns = START_NS
                    + nth * step_ns
                    + (end - nth).min(1)
                        * rng.u64(..=u64::from(wire.counts_messages()) * step_ns / 2);
                packets.push(Packet { numbers: first + nth..first + end, send_ns, fate });
                nth = end;
            }
            packets
        };
        let lines = Vec::from_iter((0..1 + u8::from(has_lines)).map(line));
        let mut routes = Vec::new();
        for site in 0..rng.usize(2..=3) {
            for (line, mut packets) in (0..).zip(lines.clone()) {
                let mut troubles =
                    [(Fate::LostOnPath, 40), (Fate::Dropped, 120), (Fate::Blind, 300)]
                        .map(|(fate, every)| (fate, bursts(rng.fork(), every)));
                let end = packets.len() - SPARED;
                for packet in packets[SPARED..end].iter_mut().filter(|it| it.fate == Fate::Kept) {
                    for (fate, strikes) in
                        troubles.iter_mut().take(if has_own_loss { 3 } else { 1 })
                    {
                        packet.fate = if strikes() { *fate } else { packet.fate };
                    }
                }
                if line == 1 && rng.u8(..6) == 0 {
                    packets[end / 2..].iter_mut().for_each(|it| it.fate = Fate::LostOnPath);
                }
                routes.push(Route { site, line, packets });
            }
        }
        Self { wire, group, has_lines, has_own_loss, routes }
    }

    pub fn destination(&self, line: u8) -> SocketAddrV4 {
        SocketAddrV4::new(
            Ipv4Addr::from_bits(self.group.to_bits() + u32::from(line)),
            14_000 + u16::from(line),
        )
    }

    /// Writes each route's objects, cut where `rng` says. The recorders and the feed are named for the group.
    pub fn write(&self, dir: &Path, rng: &mut Rng) -> std::io::Result<()> {
        let end_ns =
            self.routes.iter().flat_map(|it| &it.packets).map(|it| it.send_ns).max().unwrap();
        for (nth, Route { site, line, packets }) in self.routes.iter().enumerate() {
            let (dst, protocol) = (self.destination(*line), self.wire.protocol());
            let mut header =
                ObjectHeader { protocol, ..ObjectHeader::synthetic(&format!("s{site}")) };
            header.identity.recorder = format!("r{site}-{}", self.group);
            header.feed = self.group.to_string()
                + if self.has_lines { ["@a", "@b"][usize::from(*line)] } else { "" };
            header.roles_joined.truncate(1);
            (header.roles_joined[0].group, header.roles_joined[0].port) = (*dst.ip(), dst.port());
            let (mut archive, every) = (
                ArchiveWriter::new(&dir.join(nth.to_string()), header)?,
                rng.choice([50, 1000]).unwrap(),
            );
            let latency_ns = *site as u64 * SECOND + 1000 * u64::from(*line);
            let src = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 1 + line), 1);
            let mut latest_ns = 0;
            for Packet { numbers, send_ns, fate } in packets {
                let recv_ns = send_ns + latency_ns;
                if rng.u32(..every) == 0 {
                    archive.rotate()?;
                }
                let payload = &self.wire.payload(numbers.clone(), *send_ns);
                let udp = Udp { src, dst, ttl: 1, payload, wire_len: payload.len() as u32 };
                let loss = |loss| Note::Loss { ring: 0, loss };
                match fate {
                    Fate::Kept => archive.datagram(&udp.received(
                        recv_ns,
                        Default::default(),
                        PortRole::Mktdata,
                        protocol,
                        0,
                    ))?,
                    Fate::Dropped => {
                        archive.note(&loss(Loss::counted(Cause::Ring, 1, recv_ns, recv_ns)))?
                    }
                    Fate::Blind => archive.note(&loss(Loss::blind(recv_ns, recv_ns)))?,
                    Fate::NeverSent | Fate::LostOnPath => continue,
                }
                latest_ns = recv_ns;
            }
            archive.rotate()?;
            archive.silence(latest_ns, end_ns + latency_ns + SECOND)?;
        }
        Ok(())
    }
}
