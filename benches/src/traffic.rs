//! What is sent or read, written out as objects. Each call makes a fresh market.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::Path;

use anyhow::ensure;
use dz_storage::{ArchiveWriter, CaptureFile, Found, ObjectHeader};
use dz_wire::synth::{Content, Fault, GROUP, PORTS, Plan, Publisher, Venue, VenuePlan};
use dz_wire::{Datagram, Feed, HeaderFields, Source};

use crate::Bench;

/// `zstd -3` looks back 2 MiB.
const LOOP_MIN: usize = 4 << 20;
/// What a capture file adds to a datagram.
const FRAMING: u64 = 76;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Small,
    Large,
    Real,
    Depth(Feed),
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Small => "84 B",
            Self::Large => "1,224 B",
            Self::Real => "real",
            Self::Depth(feed) => feed.into(),
        }
    }

    /// The first for small datagrams and the second for large. The others have no target.
    pub fn pick(self, [small, large]: [f64; 2]) -> f64 {
        match self {
            Self::Small => small,
            Self::Large => large,
            _ => 0.0,
        }
    }
}

/// The group of a recorder's `nth` feed.
pub fn group(nth: u8) -> Ipv4Addr {
    Ipv4Addr::from_bits(GROUP.to_bits() + u32::from(nth))
}

/// One site's objects.
pub struct Objects {
    writer: ArchiveWriter,
    pub now_ns: u64,
    pub datagrams: u64,
    pub messages: u64,
    pub bytes: u64,
}

impl Objects {
    pub fn at(dir: &Path) -> anyhow::Result<Self> {
        Self::of_feed(dir, 0)
    }

    pub fn of_feed(dir: &Path, nth: u8) -> anyhow::Result<Self> {
        Self::with(dir, ObjectHeader { feed: format!("f{nth}"), ..ObjectHeader::synthetic("ams") })
    }

    pub fn with(dir: &Path, header: ObjectHeader) -> anyhow::Result<Self> {
        let (writer, now_ns) = (ArchiveWriter::new(dir, header)?, dz_runtime::wall_ns());
        Ok(Self { writer, now_ns, datagrams: 0, messages: 0, bytes: 0 })
    }

    pub fn push(&mut self, datagram: &Datagram<'_>) -> anyhow::Result<()> {
        // Real stamps jitter, and so cost more to encode.
        self.now_ns += fastrand::u64(1000..3000);
        self.datagrams += 1;
        self.messages += datagram.sequenced().map_or(0, |(_, it)| it.message_count().into());
        self.bytes += FRAMING + datagram.payload.len() as u64;
        Ok(self.writer.datagram(&Datagram { recv_ns: self.now_ns, ..*datagram })?)
    }

    pub fn rotate(&mut self) -> anyhow::Result<()> {
        Ok(self.writer.rotate().map(drop)?)
    }

    /// `count` datagrams, from each plan in turn.
    pub fn publish(
        &mut self,
        plans: impl IntoIterator<Item = Plan>,
        count: u64,
    ) -> anyhow::Result<()> {
        let mut publishers: Vec<_> = plans.into_iter().map(Publisher::new).collect();
        for nth in (0..publishers.len()).cycle().take(count as usize) {
            publishers[nth].next_datagram().map(|it| self.push(&it)).transpose()?;
        }
        self.rotate()
    }

    pub fn trade(&mut self, plan: VenuePlan, bytes: u64) -> anyhow::Result<()> {
        let mut venue = Venue::new(plan);
        while self.bytes < bytes {
            self.push(&venue.next_datagram())?;
        }
        self.rotate()
    }

    /// All the captures, again and again, with each pass a new era. Each of `feeds` feeds gets
    /// all of them, and with 0 they keep their own groups.
    fn repeat(&mut self, captures: &Path, bytes: u64, feeds: u8) -> anyhow::Result<()> {
        let mut pass = Vec::new();
        for path in Found::default().files(&[captures.into()]) {
            let mut keep = |it: &Datagram<'_>| {
                pass.push((Datagram { payload: &[], ..*it }, it.payload.to_vec()))
            };
            CaptureFile::open(&path)?.drain(&mut keep)?;
        }
        let len: usize = pass.iter().map(|(_, payload)| payload.len()).sum();
        ensure!(
            len >= LOOP_MIN,
            "{}: under 4 MiB of datagrams would repeat within zstd's window",
            captures.display()
        );
        while self.bytes < bytes {
            for (datagram, payload) in &mut pass {
                for nth in 0..feeds.max(1) {
                    let of_feed = SocketAddrV4::new(group(nth), PORTS[datagram.role as usize]);
                    let dst = if feeds == 0 { datagram.dst } else { of_feed };
                    self.push(&Datagram { payload, dst, ..*datagram })?;
                }
                let Some(header) = dz_wire::Header::new(payload).map(HeaderFields::from) else {
                    continue;
                };
                let (reset_count, send_ns) =
                    (header.reset_count.wrapping_add(1), header.send_ns + 3600 * dz_wire::SECOND);
                let header = HeaderFields { reset_count, send_ns, ..header }.encode();
                payload[..header.len()].copy_from_slice(&header);
            }
        }
        self.rotate()
    }
}

pub fn quotes(kind: Kind, count: u64) -> Plan {
    let content = Content::Quotes(if kind == Kind::Large { 20 } else { 1 });
    Plan { seed: Some(fastrand::u64(..)), content, step_ns: 2_003, ..Plan::new(count) }
}

impl Bench {
    pub fn kinds(&self) -> impl Iterator<Item = Kind> {
        [Kind::Small, Kind::Large].into_iter().chain(self.captures.as_ref().map(|_| Kind::Real))
    }

    pub fn count(&self, kind: Kind) -> u64 {
        (self.mebibytes << 20) / (FRAMING + if kind == Kind::Large { 1224 } else { 84 })
    }

    /// To be sent to a recorder of `feeds` feeds, or with 0 to be read, and with gaps.
    pub fn write(&self, kind: Kind, dir: &Path, feeds: u8) -> anyhow::Result<Objects> {
        let (mut objects, bytes, count) =
            (Objects::at(dir)?, self.mebibytes << 20, self.count(kind));
        match (kind, &self.captures) {
            (Kind::Real, Some(captures)) => objects.repeat(captures, bytes, feeds)?,
            (Kind::Depth(feed), _) => {
                let plan = VenuePlan::new(feed, fastrand::u64(..));
                objects.trade(
                    VenuePlan {
                        instruments: 200,
                        depth: 500,
                        snapshot_every: 1000,
                        step_ns: 2000,
                        ..plan
                    },
                    bytes / 2,
                )?
            }
            _ => {
                let faults = vec![Fault::SequenceGap; if feeds == 0 { 1000 } else { 0 }];
                let plan = |nth| Plan {
                    dst: SocketAddrV4::new(group(nth), PORTS[0]),
                    faults: faults.clone(),
                    ..quotes(kind, count)
                };
                objects.publish((0..feeds.max(1)).map(plan), count)?
            }
        }
        Ok(objects)
    }
}
