//! Other venues' feeds, in files.

use std::collections::BTreeSet;
use std::net::SocketAddrV4;
use std::ops::Range;

use dz_storage::{ArchiveWriter, ObjectHeader};
use dz_wire::packet::{Link, Udp};
use dz_wire::synth::{GROUP, SOURCE_ADDR};
use dz_wire::{PortRole, Protocol, SECOND};
use serde_json::Value;

use super::{Frame, frames, listed, pcap};
use crate::rig::*;
use crate::view::venue::Wire;

const START_NS: u64 = 1_800_000_000 * SECOND;

fn udp(port: u16, payload: &[u8]) -> Udp<'_> {
    let [src, dst] = [SOURCE_ADDR, GROUP].map(|it| SocketAddrV4::new(it, port));
    Udp { src, dst, ttl: 8, payload, wire_len: payload.len() as u32 }
}

fn frame(port: u16, after_ns: u64, payload: &[u8]) -> Frame {
    (START_NS + after_ns, [&udp(port, payload).synthesised_headers()[..], payload].concat())
}

fn report(rig: &Rig, inputs: &str) -> Value {
    rig.run(&format!("report --json {inputs}")).ok().json()
}

/// Each with its group.
fn missing(report: &Value) -> BTreeSet<(String, u64)> {
    let numbers = |gap: &Value| {
        let [from, to] = ["missing_from", "missing_to"].map(|it| gap[it].as_u64().unwrap());
        let group = gap["group_addr"].as_str().unwrap().to_owned();
        (from..=to).map(move |number| (group.clone(), number))
    };
    report["gaps"].as_array().unwrap().iter().flat_map(numbers).collect()
}

/// The numbers that a real packet takes, read with none of the product's declarations.
fn numbers(protocol: &str, payload: &[u8]) -> Range<u64> {
    let big = |at: usize, len: usize| {
        payload[at..at + len].iter().fold(0, |sum, it| sum << 8 | u64::from(*it))
    };
    let little = |at: usize, len: usize| big(at, len).swap_bytes() >> (64 - 8 * len);
    let (first, count) = match protocol {
        "mdp3" => (little(0, 4), 1),
        "deribit" => (little(4, 4), 1),
        "xdp" => (little(4, 4), little(3, 1)),
        "iex-tp" => (little(24, 8), little(14, 2)),
        "impact" => (big(2, 4), big(6, 2)),
        _ => {
            let next =
                |at: &usize| Some(at + little(at + 8, 2) as usize).filter(|it| *it < payload.len());
            (
                little(0, 8),
                std::iter::successors(Some(0), next).filter(|at| payload[at + 10] == 3).count()
                    as u64,
            )
        }
    };
    first..first + count
}

#[test]
fn real_captures_are_recognised_and_what_is_taken_out_of_them_is_exactly_what_is_missing() {
    let (rig, mut rng, Some(dir)) = (Rig::offline(), rng(), shared("venues")) else { return };
    for (name, protocol, packets) in [
        ("mdp3-lines.pcapng.zst", "mdp3", 10_000),
        ("iex-tp.pcapng.gz", "iex-tp", 13_022),
        ("xdp.pcap.zst", "xdp", 11_819),
        ("mach.pcap.zst", "mach", 20_560),
        ("impact.pcap.zst", "impact", 8680),
        ("deribit.pcapng", "deribit", 1277),
    ] {
        let path = dir.join(name);
        let whole = report(&rig, path.to_str().unwrap());
        assert_eq!(
            (&whole["datagrams"], &whole["unjudged_datagrams"], missing(&whole).len()),
            (&packets.into(), &0.into(), 0)
        );
        assert!(
            listed(&whole, "instances", "protocol duplicates eras")
                .iter()
                .all(|it| *it == format!("{protocol} 0 1"))
        );
        for command in ["book", "conformance", "sizing"] {
            let ran = rig.run(&format!("{command} {}", path.display()));
            assert!(
                ran.code != 0
                    && ran.err.contains(&format!("the protocol {protocol}, whose messages")),
                "{ran:?}"
            );
        }

        let all = frames(&path);
        let found = |(_, frame): &Frame| {
            let udp = Link::Ethernet.ipv4(frame).unwrap().udp().unwrap();
            (udp.dst.ip().to_string(), numbers(protocol, udp.payload))
        };
        let all = Vec::from_iter(all.iter().map(|it| (it, found(it))));
        // Nothing shows the loss of a stream's first or last.
        let groups = BTreeSet::from_iter(all.iter().map(|it| &it.1.0));
        let of = |group: &String| {
            Vec::from_iter(
                (0..all.len()).filter(|at| all[*at].1.0 == *group && !all[*at].1.1.is_empty()),
            )
        };
        let ends =
            Vec::from_iter(groups.into_iter().map(of).flat_map(|own| [own[0], own[own.len() - 1]]));
        for share in [0.001, 0.05, 0.5] {
            let (gone, kept): (Vec<_>, Vec<_>) =
                (0..all.len()).partition(|at| rng.f64() < share && !ends.contains(at));
            rig.write("holed", pcap(kept.iter().map(|at| all[*at].0)));
            let expected = gone
                .iter()
                .map(|at| &all[*at].1)
                .flat_map(|(group, own)| own.clone().map(|it| (group.clone(), it)));
            assert_eq!(missing(&report(&rig, "holed")), expected.collect(), "{name} {share}");
        }
    }
    for (protocol, packets) in
        [("eobi", 9), ("memx", 9), ("moldudp64", 9), ("opra", 4), ("pitch", 18), ("umdf", 7)]
    {
        let path = dir.join(format!("single/{protocol}.pcap")).display().to_string();
        rig.run(&format!("report {path}")).refused(&["UDP to", "--protocol"]);
        let found = report(&rig, &format!("{path} --protocol {protocol}"));
        assert_eq!([&found["datagrams"], &found["unjudged_datagrams"]], [packets, 0]);
    }
}

#[test]
fn real_lines_are_found_raced_and_arbitrated() {
    let (rig, Some(dir)) = (Rig::offline(), shared("venues")) else { return };
    rig.sh(&format!("ln -s {}/* .", dir.display()));
    let whole = report(&rig, "mdp3-lines.pcapng.zst");
    assert_eq!(listed(&whole, "lines", "dst_port missing first"), ["14340 0 193", "15340 0 4807"]);
    assert!(
        rig.run("report mdp3-lines.pcapng.zst --html page.html")
            .ok()
            .out
            .starts_with("No sequence number is missing.")
    );
    assert!(rig.sh("cat page.html").contains("4,807"));

    let holed = report(&rig, "mdp3-gaps.pcap");
    assert_eq!(
        listed(&holed, "gaps", "dst_port missing_from missing_count"),
        ["14315 1160085 1", "14360 911523 1", "14361 1028099 1", "15348 579465 1"]
    );
    assert_eq!(
        (listed(&holed, "lines", "set").len(), &holed["missing_after_arbitration"]),
        (18, &0.into())
    );
    rig.run("extract mdp3-gaps.pcap --merge -o merged").ok();
    let merged = report(&rig, "merged");
    assert_eq!(
        (&merged["datagrams"], listed(&merged, "instances", "missing duplicates")),
        (&52.into(), vec!["0 0".into(); 9])
    );

    rig.write(
        "recorder.toml",
        rig.run("init mdp3-gaps.pcap --interface lo").ok().out.replace("/var/lib/dz-recorder/", ""),
    );
    let config = rig.sh("cat recorder.toml");
    assert_eq!(
        ["[[feed]]", "[[feed.line]]", "refdata"].map(|it| config.matches(it).count()),
        [9, 18, 0]
    );
    assert!(!rig.run("--config recorder.toml --check").err.contains("recorder.toml:"));
}

#[test]
fn lines_that_pack_their_messages_differently_are_merged_by_number() {
    let rig = Rig::offline();
    let line = |port: u16, size: u64, lost: [u64; 2]| {
        let firsts = (1..601).step_by(size as usize).filter(move |it| !lost.contains(it));
        firsts.map(move |it| {
            frame(
                port,
                1000 * (it + size) + u64::from(port),
                &Wire::Pitch.payload(it..it + size, 0),
            )
        })
    };
    let mut all = Vec::from_iter(line(1, 2, [101, 301]).chain(line(20_000, 3, [202, 301])));
    all.sort();
    rig.write("lines", pcap(&all));
    let found = report(&rig, "lines");
    assert_eq!(
        listed(&found, "lines", "dst_port missing missing_after_arbitration"),
        ["1 4 2", "20000 6 2"]
    );
    assert!(rig.run("report lines").ok().out.starts_with("10 messages missing in 4 gaps."));
    assert!(
        rig.run("extract lines --merge -o merged").ok().out.contains("Still missing: 2 messages")
    );
    let merged = report(&rig, "merged");
    assert_eq!(listed(&merged, "gaps", "missing_from missing_to unit"), ["301 302 message"]);
    assert_eq!(listed(&merged, "instances", "dst_port duplicates reordered"), ["1 0 0"]);
}

#[test]
fn a_heartbeat_shows_a_lost_tail_and_a_restart_with_no_send_time_is_an_era() {
    let rig = Rig::offline();
    let day = |from_s: u64, last: u64| {
        let data = (1..last - 5).map(move |it| (it, it..it + 1)).chain([(last, last..last)]);
        data.map(move |(at, numbers)| {
            frame(1, from_s * SECOND + 1000 * at, &Wire::Mold.payload(numbers, 0))
        })
    };
    rig.write("days", pcap(&Vec::from_iter(day(0, 300).chain(day(20, 100)))));
    let found = report(&rig, "days");
    assert_eq!(
        listed(&found, "gaps", "era_index missing_from missing_to"),
        ["1 295 299", "2 95 99"]
    );
}

#[test]
fn a_users_own_protocol_is_carried_by_objects_and_excerpts() {
    let rig = Rig::offline();
    let declared = "name = \"mine\"\nbyte_order = \"big\"\nsequence = { at = 10, bytes = 8 }\n\
        count = { at = 18, bytes = 2 }\nsend_time = { at = 20, bytes = 8, unit = \"ms\" }\n";
    rig.write("mine.toml", declared);
    let payload = |nth: u64| {
        [
            &[0; 10][..],
            &(3 * nth).to_be_bytes(),
            &[0, 3],
            &(START_NS / 1_000_000 + nth).to_be_bytes(),
        ]
        .concat()
    };
    let kept = || (0..100).filter(|it| *it != 40);
    rig.write(
        "mine.pcap",
        pcap(&Vec::from_iter(kept().map(|it| frame(1, 1_000_000 * it + 7, &payload(it))))),
    );
    let protocol = Protocol::declare(toml::from_str(declared).unwrap()).unwrap();
    let header = ObjectHeader { protocol, ..ObjectHeader::synthetic("ams") };
    let mut archive = ArchiveWriter::new(&rig.path("objects"), header).unwrap();
    for nth in kept() {
        let (payload, recv_ns) = (payload(nth), START_NS + 1_000_000 * nth + 7);
        archive
            .datagram(&udp(1, &payload).received(
                recv_ns,
                Default::default(),
                PortRole::Mktdata,
                protocol,
                0,
            ))
            .unwrap();
    }
    archive.rotate().unwrap();
    rig.run("verify objects").ok();
    rig.run("extract mine.pcap --protocol mine.toml -o excerpt").ok();
    for inputs in ["mine.pcap --protocol mine.toml", "objects", "excerpt"] {
        let found = report(&rig, inputs);
        assert_eq!(
            listed(&found, "gaps", "missing_from missing_to unit"),
            ["120 122 message"],
            "{inputs}"
        );
        assert_eq!(found["latency"][0]["ns"]["max"], 7);
    }
    assert!(
        rig.run("report mine.pcap --protocol opaque")
            .ok()
            .out
            .starts_with("99 datagrams came, with no numbers")
    );
    assert!(
        rig.run("extract mine.pcap --protocol opaque -o all")
            .ok()
            .out
            .starts_with("Wrote 99 packets")
    );

    for (old, new, expected) in [
        ("bytes = 8 }", "bytes = 9 }", "mine.toml:3: sequence must have 2 to 8 bytes"),
        ("\"ms\"", "\"min\"", "mine.toml:5: send_time.unit: unknown variant"),
        ("count", "cuont", "mine.toml:4: cuont: unknown field"),
        ("\"mine\"", "\"../x\"", "mine.toml:1: name must be"),
    ] {
        rig.write("mine.toml", declared.replacen(old, new, 1));
        let ran = rig.run("report mine.pcap --protocol mine.toml");
        assert!(ran.code == 2 && ran.err.contains(expected), "{ran:?}");
    }
    assert!(
        rig.run("report mine.pcap --protocol itch")
            .err
            .contains("the protocols are doublezero, mdp3,")
    );
}

#[test]
fn a_feed_that_was_recorded_as_the_wrong_protocol_is_not_judged_until_it_is_named() {
    let (rig, mut rng) = (Rig::offline(), rng());
    // These numbers pass through three of DoubleZero's magics.
    let payloads = Vec::from_iter((0x1_4400..0x1_4500).map(|it| {
        [
            Wire::Mdp3.payload(it..it + 1, START_NS + it),
            vec![12, 0],
            Vec::from_iter((0..10).map(|_| rng.u8(1..))),
        ]
        .concat()
    }));
    let own = r#"{"name": "own", "byte_order": "little", "sequence": {"at": 26, "bytes": 4}}"#;
    let wrong = [Protocol::DOUBLEZERO, Wire::Mold.protocol(), serde_json::from_str(own).unwrap()];
    for (nth, protocol) in wrong.into_iter().enumerate() {
        let header = ObjectHeader { protocol, ..ObjectHeader::synthetic("ams") };
        let mut archive = ArchiveWriter::new(&rig.path(&nth.to_string()), header).unwrap();
        for (payload, recv_ns) in payloads.iter().zip(START_NS..) {
            archive
                .datagram(&udp(1, payload).received(
                    recv_ns,
                    Default::default(),
                    PortRole::Mktdata,
                    protocol,
                    0,
                ))
                .unwrap();
        }
        archive.rotate().unwrap();
        let found = report(&rig, &nth.to_string());
        assert!(
            missing(&found).is_empty() && found["unjudged_datagrams"].as_u64() >= Some(255),
            "{found}"
        );
        assert!(!rig.run(&format!("report {nth}")).out.contains("No sequence number is missing"));
        assert_eq!(
            listed(
                &report(&rig, &format!("{nth} --protocol mdp3")),
                "instances",
                "datagrams missing"
            ),
            ["256 0"]
        );
    }
}

#[test]
fn datagrams_that_only_look_alike_are_no_copies() {
    let rig = Rig::offline();
    rig.write("same", pcap(&Vec::from_iter((0..1000).map(|nth| frame(1, 1000 * nth, b"hello")))));
    assert_eq!(report(&rig, "same --protocol opaque")["datagrams"], 1000);

    let cut = (1..1000).map(|nth| frame(1, 1000 * nth, &Wire::Mold.payload(nth..nth + 1, 0)));
    rig.write("cut", pcap(&Vec::from_iter(cut.map(|(ns, it)| (ns, it[..64].to_vec())))));
    assert_eq!(listed(&report(&rig, "cut"), "instances", "datagrams missing"), ["999 0"]);
}
