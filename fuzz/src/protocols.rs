//! Other venues' headers, and the declarations that describe them.

use std::net::SocketAddrV4;

use dz_analysis::lines::{LineRace, Sighting};
use dz_analysis::loss::{LossFold, Opening};
use dz_wire::packet::Udp;
use dz_wire::protocol::{Candidates, Fitness, Recogniser};
use dz_wire::sequence::Tracker;
use dz_wire::synth::{GROUP, SOURCE_ADDR};
use dz_wire::{PortRole, Protocol, SECOND};

use crate::{part, split};

/// A protocol as an object carries it, and then payloads. Their tags give the line, the time since
/// the one before, and whether the capture cut them short. Every row's numbers are the protocol's.
pub fn protocol(input: &[u8]) -> usize {
    let mut parts = split(input);
    let Some(Ok(protocol)) = parts.next().map(|(_, json)| serde_json::from_slice::<Protocol>(json))
    else {
        return 0;
    };
    let (mut fold, mut race, mut fitness) =
        (LossFold::default(), LineRace::default(), Fitness::default());
    let (mut recogniser, mut candidates) = (Recogniser::default(), Candidates::default());
    let (mut tracker, mut now_ns, mut numbered) = (None, 1_800_000_000 * SECOND, 0);
    fold.open(&Opening::default());
    for (tag, payload) in parts {
        let [src, dst] = [SOURCE_ADDR, GROUP].map(|it| SocketAddrV4::new(it, u16::from(tag & 1)));
        let udp =
            Udp { src, dst, ttl: 8, payload, wire_len: payload.len() as u32 + u32::from(tag & 2) };
        now_ns += (1 << (tag >> 3)) * 1000;
        recogniser.take(&mut candidates, &udp);
        fitness.admits(protocol, &udp);
        let datagram = udp.received(now_ns, Default::default(), PortRole::Mktdata, protocol, 0);
        let Some(envelope) = datagram.envelope() else { continue };
        fold.take(&envelope);
        tracker.get_or_insert_with(|| Tracker::new(&envelope)).track(&envelope);
        Sighting::of(&datagram, &envelope).inspect(|it| race.take(it));
        protocol.advance(&mut payload.to_vec(), now_ns, now_ns);
        numbered += 1;
    }
    fold.close();
    fold.finish();
    let (gaps, runs) = (fold.findings.gaps.iter(), fold.findings.runs.iter());
    let mut ranges = gaps
        .map(|it| (it.missing_from, it.missing_to))
        .chain(runs.map(|it| (it.first_seq, it.last_seq)));
    assert!(ranges.all(|(first, last)| first <= last && last <= protocol.number_mask()));
    numbered
}

pub fn protocol_seeds() -> Vec<Vec<u8>> {
    let seed = |protocol: Protocol| {
        let mut seed = part(0, &serde_json::to_vec(&protocol).unwrap());
        for nth in 0..8 {
            // With its type and length where MACH has them, which walks its messages to count them.
            let mut payload = [&[0, 0, 0, 0, 1, 0, 0, 0, 48, 0, 3][..], &[0; 37]].concat();
            protocol.advance(&mut payload, 3 * nth, nth * SECOND);
            seed.extend(part(nth as u8 & 1, &payload));
        }
        seed
    };
    Protocol::all().filter(|it| it.is_judged()).map(seed).collect()
}
