//! What arrives from the network.

use std::net::SocketAddrV4;

use dz_analysis::conformance::{Judge, Options};
use dz_analysis::loss::Opening;
use dz_analysis::{Deriver, MarketData};
use dz_schemas::{Origin, Rows};
use dz_storage::durable::{pack, unpack};
use dz_wire::message::Messages;
use dz_wire::packet::{Inspection, Link, Udp};
use dz_wire::synth::{GROUP, OTHER_SOURCE_ADDR, PORTS, SOURCE_ADDR, Venue, VenuePlan};
use dz_wire::{
    Datagram, Ending, Feed, HEADER_LEN, Observer, PortRole, Protocol, Reassembler, SECOND,
};

use crate::{part, split};

const LINKS: [Link; 5] =
    [Link::Ethernet, Link::RawIp, Link::Loopback, Link::LinuxCooked, Link::LinuxCooked2];

/// Frames, each tagged with its link type. Whatever is found in them can be framed and found again.
pub fn packet(input: &[u8]) -> usize {
    let (mut fragments, mut found) = (Reassembler::default(), 0);
    for (tag, frame) in split(input) {
        let Some(ip) = LINKS[usize::from(tag) % LINKS.len()].ipv4(frame) else { continue };
        assert!(ip.padding() <= frame.len());
        fragments.push(ip, u64::from(tag) * SECOND / 100, Inspection::NotDone, |udp, _| {
            let separated: u32 =
                udp.datagrams(Protocol::DOUBLEZERO, tag % 2 == 0).map(|it| it.wire_len).sum();
            assert!(separated <= udp.wire_len);
            let frame = [&udp.synthesised_headers()[..], udp.payload].concat();
            let again = Link::Ethernet.ipv4(&frame).and_then(|ip| ip.udp());
            assert_eq!(again, Some(udp));
            found += 1;
        });
    }
    found
}

pub fn packet_seeds() -> Vec<Vec<u8>> {
    let [src, dst] = [SOURCE_ADDR, GROUP].map(|it| SocketAddrV4::new(it, PORTS[0]));
    let payload = &[7; 40][..];
    let headers = Udp { src, dst, ttl: 8, payload, wire_len: 40 }.sendable_headers();
    let frame = [&headers[..], payload].concat();
    let (ip, udp) = (&frame[14..], &frame[34..]);
    let in_ip = |protocol: u8, fragment: u16, body: &[u8]| {
        let mut packet = [&ip[..20], body].concat();
        packet[2..4].copy_from_slice(&(20 + body.len() as u16).to_be_bytes());
        packet[6..8].copy_from_slice(&fragment.to_be_bytes());
        packet[9] = protocol;
        part(1, &packet)
    };
    vec![
        part(0, &frame),
        part(0, &[&frame[..12], &[0x81, 0, 0, 1], &frame[12..]].concat()),
        part(3, &[&[0, 0], &frame[..]].concat()),
        part(0, &[&frame[..12], &[0x88, 0x47, 0, 1, 0, 9, 0, 2, 1, 9], ip].concat()),
        part(0, &[&frame[..12], &[0xD2, 0x8B, 0, 1, 0, 0x10], &[0; 8], &frame[12..]].concat()),
        in_ip(47, 0, &[&[0, 0, 8, 0], ip].concat()),
        in_ip(47, 0, &[&[0x10, 0, 0x88, 0xBE], &[0; 12][..], &frame].concat()),
        in_ip(47, 0, &[&[0x10, 0, 0x22, 0xEB], &[0; 16][..], &frame].concat()),
        in_ip(17, 0, &[&[0, 1, 0x12, 0xB5, 0, 98, 0, 0, 8], &[0; 7][..], &frame].concat()),
        [in_ip(17, 0x2000, &udp[..24]), in_ip(17, 3, &udp[24..])].concat(),
    ]
}

/// Payloads, whose tags give the port, the publisher and the time since the one before.
fn datagrams(input: &[u8]) -> impl Iterator<Item = Datagram<'_>> {
    split(input).scan(VenuePlan::new(Feed::TopOfBook, 0).start_ns, |now_ns, (tag, payload)| {
        let port = usize::from(tag & 3) % PORTS.len();
        let source = if tag & 4 == 0 { SOURCE_ADDR } else { OTHER_SOURCE_ADDR };
        let [src, dst] = [source, GROUP].map(|it| SocketAddrV4::new(it, PORTS[port]));
        *now_ns += (1 << (tag >> 3)) * 1000;
        let udp = Udp { src, dst, ttl: 8, payload, wire_len: payload.len() as u32 };
        Some(udp.received(
            *now_ns,
            Default::default(),
            PortRole::ALL[port],
            Protocol::DOUBLEZERO,
            0,
        ))
    })
}

/// A deriver of every table.
pub fn deriver() -> Deriver {
    let mut deriver = Deriver::default();
    deriver.set_market_data(Some(MarketData { magic: None, snapshot_levels: true }));
    deriver
}

/// Each datagram with a header gets one row, and the state that they leave can be read back.
pub fn message(input: &[u8]) -> usize {
    let (mut deriver, mut rows, mut messages) = (deriver(), 0, 0);
    let count = |batch: &Rows| rows += if batch.table.name == "datagram" { batch.len } else { 0 };
    let mut deriving = deriver.open(&Opening::default(), Origin::default(), count);
    for datagram in datagrams(input) {
        messages += Messages::new(datagram.payload).map_or(0, Iterator::count);
        deriving.datagram(&datagram);
    }
    deriving.end(Ending::Whole);
    deriving.close();
    unpack::<Deriver>(&pack(&deriver).unwrap()).unwrap().finish(|_| ());
    assert_eq!(rows, datagrams(input).filter(|it| it.payload.len() >= HEADER_LEN).count());
    assert!(messages <= input.len() / 4);
    messages
}

/// With every rule on. A judge that is saved and read back between objects judges as one that was not.
pub fn conformance(input: &[u8]) -> usize {
    let (heartbeat_ns, manifest_cadence_ns, definition_cycle_ns) =
        (Some(SECOND), Some(SECOND), Some(SECOND));
    let timed =
        Options { heartbeat_ns, manifest_cadence_ns, definition_cycle_ns, ..Default::default() };
    let mut judge = Judge::new(Options { finds_roles: input.len().is_multiple_of(2), ..timed });
    let half = datagrams(input).count() / 2;
    datagrams(input).take(half).for_each(|it| judge.datagram(&it));
    judge.take();
    let restored: Judge = unpack(&pack(&judge).unwrap()).unwrap();
    let [kept, restored] = [judge, restored].map(|mut judge| {
        datagrams(input).skip(half).for_each(|it| judge.datagram(&it));
        let findings = judge.finish().instances.into_iter().map(|it| format!("{:?}", it.findings));
        findings.collect::<Vec<_>>()
    });
    assert_eq!(kept, restored);
    kept.len()
}

pub fn message_seeds() -> Vec<Vec<u8>> {
    let feeds = [Feed::TopOfBook, Feed::MarketByPrice, Feed::MarketByOrder];
    let seed = |(feed, schema_version)| {
        let plan = VenuePlan { schema_version, instruments: 2, ..VenuePlan::new(feed, 1) };
        let mut venue = Venue::new(VenuePlan { depth: 4, snapshot_every: 3, ..plan });
        let mut next = || {
            let datagram = venue.next_datagram();
            part(datagram.role as u8, datagram.payload)
        };
        (0..24).flat_map(|_| next()).collect()
    };
    feeds.into_iter().flat_map(|feed| [(feed, 1), (feed, 3)]).map(seed).collect()
}
