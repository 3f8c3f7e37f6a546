//! Other venues' feeds, on two lines to two recorders.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Range;

use dz_actors::Sender;
use dz_wire::packet::{Link, Udp};

use super::{frames, listed};
use crate::loader::load;
use crate::rig::store::Store;
use crate::rig::*;
use crate::view::venue::Wire;

const SITES: [&str; 2] = ["ams", "fra"];

fn destination(line: u8) -> SocketAddrV4 {
    SocketAddrV4::new(Ipv4Addr::new(233, 252, 0, 10 + line), 14_340 + 1000 * u16::from(line))
}

/// Site 0 is on `sub0`, and serves its metrics at the default address.
fn site_config(site: usize, protocol: &str) -> String {
    let line = |(nth, name): (u8, &str)| {
        let (group, port) = (*destination(nth).ip(), destination(nth).port());
        format!(
            "[[feed.line]]\nname = \"{name}\"\nmulticast_group = \"{group}\"\nmktdata_port = {port}\n"
        )
    };
    let lines = [(0, "a"), (1, "b")].map(line).concat();
    let feed = format!(
        "[[feed]]\nspec = \"x\"\nprotocol = \"{protocol}\"\ninterface = \"sub{site}\"\n{lines}"
    );
    let metrics = format!("[metrics]\nlisten_addr = \"127.0.0.1:{}\"", 9100 + 100 * site);
    config(&feed, "", &metrics)
        .replace("ams", SITES[site])
        .replace("disk/", &format!("{}/", SITES[site]))
}

/// Sends each of `payloads[range]` on each line to each site, unless `is_lost(nth, site, line)`.
fn send(payloads: &[Vec<u8>], range: Range<usize>, is_lost: impl Fn(usize, usize, u8) -> bool) {
    let mut senders = ["pub0", "pub1"].map(|it| Sender::open(it).unwrap());
    for nth in range {
        for (site, sender) in senders.iter_mut().enumerate() {
            for line in (0..2).filter(|line| !is_lost(nth, site, *line)) {
                let (src, payload) =
                    (SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 1 + line), 1), &payloads[nth]);
                let udp = Udp {
                    src,
                    dst: destination(line),
                    ttl: 1,
                    payload,
                    wire_len: payload.len() as u32,
                };
                sender.frame(&udp.sendable_headers(), payload).unwrap();
            }
            sender.flush().unwrap();
        }
        if nth % 100 == 0 {
            pause(5);
        }
    }
}

/// `numbers` gives the first and last that some of the 5,000 payloads take.
fn each_loss_gets_its_verdict(
    protocol: &str,
    payloads: &[Vec<u8>],
    numbers: impl Fn(Range<u64>) -> (u64, u64),
) {
    let Some(rig) = Rig::new() else { return };
    let Some(store) = Store::with_schema(&rig) else { return };
    sh("ip link add pub1 type veth peer name sub1; ip addr add 192.0.2.51/24 dev sub1
        ip link set pub1 up; ip link set sub1 up");
    let [ams, fra] = [0, 1].map(|site| rig.record(&site_config(site, protocol)));
    pause(500);
    send(payloads, 0..3000, |nth, site, line| match nth {
        500..503 => (site, line) == (0, 0),
        1000..1004 => true,
        1500..1502 => site == 1,
        2000..2005 => line == 1,
        _ => false,
    });
    let [from, to] = <[u64; 2]>::from(numbers(500..503));
    let counted = || {
        metric(
            &http("127.0.0.1:9100", "GET /metrics", "").1,
            "dz_recorder_missing_datagrams_on_arrival_total",
            "feed=\"x@a\"",
        )
    };
    let [first, last] = <[u64; 2]>::from(numbers(1000..1004));
    wait_until("the gaps in the metrics", || counted() == (to - from + last - first + 2) as f64);
    // The host's counters may be this late.
    pause(4000);
    fra.stop();
    send(payloads, 3000..4000, |_, _, _| false);
    let fra = rig.record(&site_config(1, protocol));
    pause(500);
    send(payloads, 4000..5000, |_, _, _| false);
    pause(300);
    ams.stop();
    fra.stop();

    let mut expected = Vec::new();
    for (places, lost, verdict) in [
        ("ams x@a", 500..503, "path"),
        ("ams x@a,ams x@b,fra x@a,fra x@b", 1000..1004, "publisher"),
        ("fra x@a,fra x@b", 1500..1502, "path"),
        ("ams x@b,fra x@b", 2000..2005, "path"),
        ("fra x@a,fra x@b", 3000..4000, "recorder"),
    ] {
        let (from, to) = numbers(lost);
        expected.extend(places.split(',').map(|place| format!("{place} {from} {to} {verdict}")));
    }
    expected.sort();
    let report = rig.run("report ams/completed fra/completed --feed x --json").ok().json();
    assert_eq!(listed(&report, "gaps", "site feed missing_from missing_to verdict"), expected);
    let count = |lost| {
        <[u64; 2]>::from(numbers(lost)).into_iter().reduce(|from, to| to - from + 1).unwrap()
    };
    assert_eq!(
        report["missing_after_arbitration"],
        2 * count(1000..1004) + count(1500..1502) + count(3000..4000)
    );
    rig.run("verify ams/completed fra/completed").ok();
    let merged = rig.run("extract ams/completed fra/completed --merge -o merged").ok().out;
    assert!(merged.starts_with("Wrote 4,996 datagrams"), "{merged}");

    for site in SITES {
        let head = format!(
            "[loader]\nsite = \"{site}\"\nrecorder = \"r1\"\nobjects_dir = \"{site}/completed\"\nledger = \"{site}/ledger\"\n"
        );
        rig.write("loader.toml", head + &store.table(&store.endpoint));
        load(&rig, "--once").ok();
    }
    let ruled = store.query(
        "SELECT format('{} {} {} {} {}', site, feed, missing_from, missing_to, verdict) AS gap
         FROM db.sequence_gap_cross_site ORDER BY gap",
    );
    assert_eq!(ruled, expected.join("\n"));
}

#[test]
fn the_cme_capture_gets_the_right_verdicts_locally_and_in_clickhouse() {
    let Some(path) = shared("venues/mdp3-lines.pcapng.zst") else { return };
    let all = frames(&path);
    let udp = all.iter().map(|(_, frame)| Link::Ethernet.ipv4(frame).unwrap().udp().unwrap());
    let payloads =
        Vec::from_iter(udp.filter(|it| it.dst.port() == 14_340).map(|it| it.payload.to_vec()));
    each_loss_gets_its_verdict("mdp3", &payloads, |it| (5615 + it.start, 5614 + it.end));
}

#[test]
fn a_moldudp64_feed_gets_the_right_verdicts_locally_and_in_clickhouse() {
    let payloads =
        Vec::from_iter((0..5000).map(|nth| Wire::Mold.payload(3 * nth + 1..3 * nth + 4, 0)));
    each_loss_gets_its_verdict("moldudp64", &payloads, |it| (3 * it.start + 1, 3 * it.end));
}

#[test]
fn traffic_of_another_protocol_is_kept_and_warned_of() {
    let Some(rig) = Rig::new() else { return };
    let recorder = rig.record(&config(&feed(0, "sub0"), "", ""));
    let mut sender = Sender::open("pub0").unwrap();
    for nth in 0..200 {
        let payload = &Wire::Mold.payload(2 * nth..2 * nth + 2, 0);
        let [src, dst] = [dz_wire::synth::SOURCE_ADDR, *destination(0).ip()]
            .map(|it| SocketAddrV4::new(it, 40_000));
        let udp = Udp { src, dst, ttl: 1, payload, wire_len: payload.len() as u32 };
        sender.frame(&udp.sendable_headers(), payload).unwrap();
    }
    sender.flush().unwrap();
    recorder.wait_for_log("does not fit the protocol doublezero");
    wait_until("the metric", || scraped("unreadable_datagrams_total") == 200.0);
    recorder.stop();
    assert!(
        rig.run("report disk/completed")
            .ok()
            .out
            .starts_with("200 datagrams came, with no numbers")
    );
    assert!(
        rig.run("report disk/completed --protocol moldudp64")
            .ok()
            .out
            .starts_with("No sequence number is missing.")
    );
}
