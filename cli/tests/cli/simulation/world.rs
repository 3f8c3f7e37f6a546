//! A publisher, its paths and its recorders, with the truth of what happened.

use std::net::{Ipv4Addr, SocketAddrV4};

use dz_analysis::cross_site::Vantage;
use dz_analysis::loss::{Findings, LossFold, Opening};
use dz_storage::durable;
use dz_wire::*;
use fastrand::Rng;

#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub channel: u8,
    /// Unique within the scenario.
    pub era: usize,
    pub reset_count: u8,
    pub seq: u64,
    pub send_ns: u64,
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

pub struct Site {
    pub name: String,
    pub recorder: String,
    pub arrivals: Vec<Arrival>,
    /// A filtered capture, which declares nothing.
    pub foreign: bool,
}

pub struct World {
    pub source_addr: Ipv4Addr,
    pub sent: Vec<Sent>,
    pub sites: Vec<Site>,
    /// Nothing is reordered or duplicated.
    pub orderly: bool,
}

/// True for runs of a few, which start once in `every`.
fn bursts(mut rng: Rng, every: u32) -> impl FnMut() -> bool {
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
            channel: era as u8,
            era,
            reset_count: rng.u8(253..),
            seq: rng.u64(..3) * 1_000_000,
            send_ns: 0,
        };
        let mut next: Vec<_> = (0..1 + seed as usize % 2).map(first).collect();
        let (mut sent, mut ages, mut eras) = (Vec::new(), [0; 2], 2);
        let (mut skips, mut now_ns, count) =
            (bursts(rng.fork(), 60), 1_800_000_000 * SECOND, rng.usize(100..700));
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
                sent.push(Sent { send_ns: now_ns, ..*it });
            }
            (it.seq, ages[channel]) = (it.seq + 1, ages[channel] + 1);
        }
        let names = (0..rng.usize(2..=4)).chain((rng.u8(..4) == 0).then_some(0));
        let sites = names.enumerate().map(|(nth, site)| {
            let (offset_ns, foreign) = (rng.u64(..4 * SECOND), rng.u8(..12) == 0);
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
            Site { name: format!("s{site}"), recorder: format!("r{nth}"), arrivals, foreign }
        });
        let sites = sites.collect();
        Self { source_addr, sent, sites, orderly }
    }

    /// Folds one site's traffic, cut into objects where `rng` says.
    pub fn record(&self, site: &Site, rng: &mut Rng) -> Vantage {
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
        for (nth, Arrival { sent, recv_ns, fate }) in site.arrivals.iter().copied().enumerate() {
            if rng.u32(..every) == 0 {
                cut(&mut fold, false, rng.u32(..60) < every);
            }
            let loss = |cause| Loss::counted(cause, 1, recv_ns, recv_ns);
            match fate {
                Fate::Kept => self.deliver(self.sent[sent], recv_ns, &mut fold),
                _ if site.foreign => {}
                Fate::Dropped => fold.note(&Note::Loss { ring: 0, loss: loss(Cause::Ring) }),
                Fate::Overrun => fold.note(&Note::Loss {
                    ring: 0,
                    loss: Loss { overruns: Some(1), ..loss(Cause::Interface) },
                }),
                Fate::Unwatched if nth % 2 == 0 => cut(&mut fold, true, false),
                Fate::Unwatched => {
                    fold.note(&Note::Loss { ring: 0, loss: Loss::blind(recv_ns, recv_ns) })
                }
            }
        }
        fold.close();
        fold.finish();
        findings.append(fold.findings);
        Vantage { site: (*site.name).into(), recorder: (*site.recorder).into(), findings }
    }

    fn deliver(&self, sent: Sent, recv_ns: u64, fold: &mut LossFold) {
        let Sent { channel: channel_id, reset_count, seq: sequence, send_ns, .. } = sent;
        let header = HeaderFields {
            channel_id,
            reset_count,
            sequence,
            send_ns,
            declared_len: 24,
            ..Default::default()
        };
        fold.datagram(&Datagram {
            recv_ns,
            stamp_kind: StampKind::KernelSoftware,
            src: SocketAddrV4::new(self.source_addr, 1),
            dst: SocketAddrV4::new(synth::GROUP, 2),
            role: PortRole::Mktdata,
            ttl: 1,
            payload: &header.encode(),
            wire_len: 24,
            drops_before: 0,
        });
    }
}
