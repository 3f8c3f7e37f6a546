//! Worlds in which publishers, paths and clocks do what the specs do not expect.

use std::net::Ipv4Addr;

use dz_wire::{PortRole, SECOND};
use fastrand::Rng;

use super::world::*;

const MILLISECOND: u64 = SECOND / 1000;

/// Each world has a few of these.
#[derive(Clone, Copy, Debug, Default)]
pub struct Troubles {
    pub shared_counter: bool,
    pub strays: bool,
    pub second_publisher: bool,
    pub publisher_clock_steps: bool,
    pub recorder_clock_steps: bool,
    pub very_late: bool,
}

/// A channel's counters, by port.
#[derive(Clone, Copy)]
struct Channel {
    era: usize,
    reset_count: u8,
    next: [u64; 3],
    age: u64,
}

/// Those that were skipped too, which no site gets.
fn publish(rng: &mut Rng, troubles: Troubles, step_ns: u64) -> Vec<Sent> {
    let ports = if troubles.shared_counter { rng.usize(2..=3) } else { rng.usize(1..=3) };
    let first = |era| Channel {
        era,
        reset_count: rng.u8(253..),
        next: [rng.u64(..3) * 1_000_000, 40_000, 90_000],
        age: 0,
    };
    let mut channels: Vec<_> = (0..1 + step_ns as usize / 20_000 % 2).map(first).collect();
    let (mut sent, mut eras, mut rival_next) = (Vec::new(), 2, rng.choice([7, 5_000_000]).unwrap());
    let (mut skips, mut at_ns, mut behind_ns) = (bursts(rng.fork(), 60), START_NS, 0);
    let count = rng.usize(200..900);
    while sent.len() < count {
        let channel = rng.usize(..channels.len());
        let it = &mut channels[channel];
        at_ns += rng.u64(step_ns / 2..step_ns);
        if it.age > 150 && rng.u8(..80) == 0 {
            // With no new count, only the numbers show it, so the new era needs some.
            let keeps_count = rng.bool() && count - sent.len() > 250;
            let reused = it.next.map(|next| next.saturating_sub(60) * u64::from(keeps_count));
            let next = if ports == 1 && rng.bool() { reused } else { [0; 3] };
            let reset_count = it.reset_count.wrapping_add(u8::from(!keeps_count));
            *it = Channel { era: eras, reset_count, next, age: 0 };
            (eras, at_ns) = (eras + 1, at_ns + 50 * MILLISECOND);
        }
        if troubles.publisher_clock_steps && rng.u16(..400) == 0 {
            behind_ns += rng.choice([30 * MILLISECOND, SECOND, 20 * SECOND]).unwrap();
        }
        let port = rng.usize(..ports) * usize::from(rng.u8(..3) == 0);
        let next = &mut it.next[if troubles.shared_counter { 0 } else { port }];
        let own = Sent {
            channel: channel as u8,
            role: PortRole::ALL[port],
            era: it.era,
            reset_count: it.reset_count,
            seq: *next,
            send_ns: at_ns - behind_ns,
            at_ns,
            kind: if skips() { Kind::Skipped } else { Kind::InSequence },
        };
        if troubles.strays && it.age > 20 && rng.u8(..) == 0 {
            // One that is far behind must not be the very number that some site awaits.
            let behind = if own.seq > 1000 { 3 } else { own.seq + 2000 };
            let seq = rng.choice([behind, own.seq + 5000, own.seq + (1 << 28), 1 << 50]).unwrap();
            sent.push(Sent { seq, kind: Kind::Stray, ..own });
        } else if troubles.second_publisher && (channel, port) == (0, 0) && rng.bool() {
            sent.push(Sent { seq: rival_next, era: usize::MAX, kind: Kind::Rival, ..own });
            rival_next += 1;
        } else {
            sent.push(own);
            (*next, it.age) = (*next + 1, it.age + 1);
        }
    }
    sent
}

fn hear(rng: &mut Rng, troubles: Troubles, sent: &[Sent], step_ns: u64, nth: usize) -> Site {
    let (end_ns, offset_ns) = (sent[sent.len() - 1].at_ns, rng.u64(..50 * MILLISECOND));
    let some_time = |rng: &mut Rng| rng.u64(START_NS..end_ns);
    let from_ns = if rng.u8(..5) == 0 { some_time(rng) } else { START_NS - rng.u64(..8 * SECOND) };
    let to_ns = match rng.u8(..5) {
        0 => rng.u64(from_ns.max(START_NS)..=end_ns),
        _ => end_ns + rng.u64(..8 * SECOND),
    };
    let outage = match rng.u8(..8) {
        0 => some_time(rng)..u64::MAX,
        1 => 0..some_time(rng),
        2 | 3 => some_time(rng)..some_time(rng),
        4 if nth > 1 => 0..u64::MAX,
        _ => 0..0,
    };
    // The ends of one era and the start of the next.
    let turns = sent.iter().enumerate().filter(|(_, it)| it.seq == 0).map(|(at, _)| at);
    let turns: Vec<_> = turns.filter(|_| rng.bool()).collect();
    let (before, after) = (rng.usize(..40), rng.usize(..40));
    // Several rings put datagrams a little out of order.
    let disorder_ns = rng.choice([0, 0, (2 * step_ns).min(50 * MILLISECOND)]).unwrap();
    let (mut lost, mut arrivals) = (bursts(rng.fork(), 70), Vec::new());
    let mut troubles_here = [(Fate::Dropped, 400), (Fate::Unwatched, 900)]
        .map(|(fate, every)| (fate, bursts(rng.fork(), every)));
    for (index, it) in sent.iter().enumerate() {
        let is_at_turn =
            turns.iter().any(|at| (at.saturating_sub(before)..at + after).contains(&index));
        if lost() || is_at_turn || outage.contains(&it.at_ns) || it.kind == Kind::Skipped {
            continue;
        }
        let mut fate = Fate::Kept;
        let late_ns = if troubles.very_late && rng.u8(..) < 2 {
            rng.u64(6 * SECOND..8 * SECOND)
        } else if rng.u8(..10) == 0 {
            rng.u64(..=disorder_ns)
        } else {
            troubles_here
                .iter_mut()
                .for_each(|(own, strikes)| fate = if strikes() { *own } else { fate });
            0
        };
        arrivals.push(Arrival { sent: index, recv_ns: it.at_ns + late_ns, fate });
    }
    arrivals.retain(|it| (from_ns..=to_ns).contains(&it.recv_ns));
    arrivals.sort_by_key(|it| it.recv_ns);
    let stepped_at_ns = (troubles.recorder_clock_steps && rng.bool()).then(|| some_time(rng));
    let stamp =
        |ns: u64| ns + offset_ns - 10 * SECOND * u64::from(stepped_at_ns.is_some_and(|at| at < ns));
    arrivals.iter_mut().for_each(|it| it.recv_ns = stamp(it.recv_ns));
    Site {
        name: format!("s{}", nth % 4),
        recorder: format!("r{nth}"),
        arrivals,
        foreign: false,
        listened: Some(Listened { from_ns, to_ns, stamps_ns: (stamp(from_ns), stamp(to_ns)) }),
    }
}

impl World {
    pub fn troubled(seed: u64, source_addr: Ipv4Addr) -> (Self, Troubles) {
        let rng = &mut Rng::with_seed(seed);
        let step_ns = rng.choice([20_000, 3 * MILLISECOND, 60 * MILLISECOND, 2 * SECOND]).unwrap();
        let mut one_in = |count: u8| rng.u8(..count) == 0;
        let troubles = Troubles {
            shared_counter: one_in(4),
            strays: one_in(4),
            second_publisher: one_in(8),
            publisher_clock_steps: one_in(8),
            recorder_clock_steps: one_in(8),
            very_late: one_in(4),
        };
        let sent = publish(rng, troubles, step_ns);
        let sites = (0..rng.usize(2..=5)).map(|nth| hear(rng, troubles, &sent, step_ns, nth));
        let sites = sites.collect();
        (
            Self {
                source_addr,
                group: dz_wire::synth::GROUP,
                sent,
                sites,
                orderly: false,
                shares_counter: troubles.shared_counter,
            },
            troubles,
        )
    }
}
