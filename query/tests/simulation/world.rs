//! A publisher, its paths and its recorders, with the truth of what happened.

use std::net::{Ipv4Addr, SocketAddrV4};

use dz_analysis::loss::{Findings, LossFold, Opening};
use dz_storage::durable;
use dz_wire::*;
use fastrand::Rng;

pub const START_NS: u64 = 1_800_000_000 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    InSequence,
    /// The publisher used up its number, and sent nothing.
    Skipped,
    Stray,
    /// A second publisher's, from another source port.
    Rival,
}

#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub kind: Kind,
    pub channel: u8,
    pub role: PortRole,
    /// Unique within the scenario.
    pub era: usize,
    pub reset_count: u8,
    pub seq: u64,
    pub send_ns: u64,
    /// When it was really sent.
    pub at_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Kept,
    Dropped,
    Overrun,
    /// The recorder was restarting, or the object was evicted.
    Unwatched,
}

/// A datagram that reached a vantage's device.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// Its index among those sent.
    pub sent: usize,
    pub recv_ns: u64,
    pub fate: Fate,
}

impl Arrival {
    /// What the recorder writes in place of the `nth`. With none, it is kept or its object is evicted.
    pub fn note(&self, nth: usize) -> Option<Note> {
        let counted = |cause| Loss::counted(cause, 1, self.recv_ns, self.recv_ns);
        let loss = match self.fate {
            Fate::Dropped => counted(Cause::Ring),
            Fate::Overrun => Loss { overruns: Some(1), ..counted(Cause::Interface) },
            Fate::Unwatched if nth % 2 == 1 => Loss::blind(self.recv_ns, self.recv_ns),
            Fate::Unwatched | Fate::Kept => return None,
        };
        Some(Note::Loss { ring: nth as u16 % 3, loss })
    }
}

/// When a site really listened, and what its own clock said at the start and the end.
#[derive(Clone, Copy, Debug)]
pub struct Listened {
    pub from_ns: u64,
    pub to_ns: u64,
    pub stamps_ns: (u64, u64),
}

pub struct Site {
    pub name: String,
    pub recorder: String,
    pub arrivals: Vec<Arrival>,
    /// A filtered capture, which declares nothing.
    pub foreign: bool,
    /// If unset, from its first arrival to its last.
    pub listened: Option<Listened>,
}

pub struct World {
    pub source_addr: Ipv4Addr,
    pub group: Ipv4Addr,
    pub sent: Vec<Sent>,
    pub sites: Vec<Site>,
    /// Nothing is reordered or duplicated.
    pub orderly: bool,
    pub shares_counter: bool,
}

/// True for runs of a few, which start once in `every`.
pub fn bursts(mut rng: Rng, every: u32) -> impl FnMut() -> bool {
    let mut left = 0_u32;
    move || {
        left =
            if left == 0 && rng.u32(..every) == 0 { rng.u32(1..6) } else { left.saturating_sub(1) };
        left > 0
    }
}

impl World {
    pub fn new(seed: u64, source_addr: Ipv4Addr) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let (step_ns, orderly) =
            (rng.choice([20_000, 3_000_000, 60_000_000]).unwrap(), rng.u8(..4) > 0);
        let first = |era| Sent {
            kind: Kind::InSequence,
            channel: era as u8,
            role: PortRole::Mktdata,
            era,
            reset_count: rng.u8(253..),
            seq: rng.u64(..3) * 1_000_000,
            send_ns: 0,
            at_ns: 0,
        };
        let mut next: Vec<_> = (0..1 + seed as usize % 2).map(first).collect();
        let (mut sent, mut ages, mut eras) = (Vec::new(), [0; 2], 2);
        let (mut skips, mut now_ns, count) =
            (bursts(rng.fork(), 60), START_NS, rng.usize(100..700));
        while sent.len() < count {
            let channel = rng.usize(..next.len());
            let it = &mut next[channel];
            now_ns += rng.u64(step_ns / 2..step_ns);
            // A restart with no new count shows only in the numbers, so both eras need some.
            if ages[channel] > 150 && rng.u8(..60) == 0 {
                let same_count = rng.bool() && count - sent.len() > 150;
                (it.era, it.seq, it.reset_count) =
                    (eras, 0, it.reset_count.wrapping_add(u8::from(!same_count)));
                (eras, ages[channel]) = (eras + 1, 0);
            }
            if !skips() {
                sent.push(Sent { send_ns: now_ns, at_ns: now_ns, ..*it });
            }
            (it.seq, ages[channel]) = (it.seq + 1, ages[channel] + 1);
        }
        let names = (0..rng.usize(2..=4)).chain((rng.u8(..4) == 0).then_some(0));
        let sites = names.enumerate().map(|(nth, site)| {
            // A file is named for its site, so a site has one at most.
            let (offset_ns, foreign) = (rng.u64(..4 * SECOND), rng.u8(..12) == 0 && nth == site);
            let (mut lost, mut arrivals) = (bursts(rng.fork(), 70), Vec::new());
            for (index, it) in sent.iter().enumerate().filter(|_| !lost()) {
                for _ in 0..1 + usize::from(!orderly && rng.u8(..40) == 0) {
                    let late_ns =
                        if !orderly && rng.u8(..25) == 0 { rng.u64(..3 * step_ns) } else { 0 };
                    arrivals.push(Arrival {
                        sent: index,
                        recv_ns: it.send_ns + offset_ns + late_ns,
                        fate: Fate::Kept,
                    });
                }
            }
            arrivals.sort_by_key(|it| it.recv_ns);
            let mut troubles = [(Fate::Dropped, 90), (Fate::Unwatched, 300), (Fate::Overrun, 900)]
                .map(|(fate, every)| (fate, bursts(rng.fork(), every)));
            for arrival in &mut arrivals {
                troubles.iter_mut().for_each(|(fate, strikes)| {
                    arrival.fate = if strikes() { *fate } else { arrival.fate }
                });
            }
            Site {
                name: format!("s{site}"),
                recorder: format!("r{nth}"),
                arrivals,
                foreign,
                listened: None,
            }
        });
        let sites = sites.collect();
        Self { source_addr, group: synth::GROUP, sent, sites, orderly, shares_counter: false }
    }

    /// Folds one site's traffic, cut into objects where `rng` says.
    pub fn fold(&self, site: &Site, rng: &mut Rng) -> Findings {
        let (mut fold, mut findings) = (LossFold::default(), Findings::default());
        let id = |segment_seq| SegmentId { run_id: "run".into(), segment_seq };
        let (mut segment, every) = (0, rng.choice([3, 40, 1000]).unwrap());
        let mut cut = |fold: &mut LossFold, evicted: bool, saved: bool| {
            fold.close();
            findings.append(std::mem::take(&mut fold.findings));
            if saved {
                *fold = durable::unpack(&durable::pack(fold).unwrap()).unwrap();
            }
            segment += 1 + u64::from(evicted);
            let chain =
                Chain { id: id(segment), predecessor: Some(id(segment - 1)), recovered: false };
            fold.open(&Opening {
                feed: Some("f".into()),
                chain: Some(chain).filter(|_| !site.foreign),
                complete: !site.foreign,
                ..Default::default()
            });
        };
        cut(&mut fold, false, false);
        for (nth, it) in site.arrivals.iter().enumerate() {
            if rng.u32(..every) == 0 {
                cut(&mut fold, false, rng.u32(..60) < every);
            }
            match it.note(nth) {
                None if it.fate == Fate::Kept => self.deliver(it, |it| fold.datagram(&it)),
                _ if site.foreign => {}
                Some(note) => fold.note(&note),
                None => cut(&mut fold, true, false),
            }
        }
        fold.close();
        fold.finish();
        findings.append(fold.findings);
        findings
    }

    pub fn deliver(&self, arrival: &Arrival, take: impl FnOnce(Datagram<'_>)) {
        let (sent, recv_ns) = (self.sent[arrival.sent], arrival.recv_ns);
        let Sent { channel: channel_id, reset_count, seq: sequence, send_ns, .. } = sent;
        let header = HeaderFields {
            channel_id,
            reset_count,
            sequence,
            send_ns,
            declared_len: 24,
            ..Default::default()
        };
        take(Datagram {
            recv_ns,
            stamp_kind: StampKind::KernelSoftware,
            src: SocketAddrV4::new(self.source_addr, if sent.kind == Kind::Rival { 2 } else { 1 }),
            dst: SocketAddrV4::new(self.group, synth::PORTS[sent.role as usize]),
            role: sent.role,
            protocol: Protocol::DOUBLEZERO,
            ttl: 1,
            payload: &header.encode(),
            wire_len: 24,
            drops_before: 0,
        });
    }
}
