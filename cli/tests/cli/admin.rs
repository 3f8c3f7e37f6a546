//! Metrics, probes, the admin endpoint and logs.

use std::io::Write;
use std::net::TcpStream;

use dz_actors::Sender;
use dz_wire::synth::{Fault, Plan, Publisher};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::rig::*;

#[test]
fn every_family_of_the_contract_is_served_and_passes_promtool() {
    let Some((contract, ())) = shared("contract/metrics.md").zip(tools(&["promtool"])) else {
        return;
    };
    let Some(rig) = Rig::new() else { return };
    let expecting =
        feed(0, "sub0") + "expected_sources = [\"192.0.2.10\"]\nexpected_channel_ids = [1, 2]\n";
    let recorder = rig.record(&config(&expecting, "", ""));
    let idle = http(METRICS, "GET /metrics?x=1", "").1;
    let contract = std::fs::read_to_string(contract).unwrap();
    let rows = contract
        .lines()
        .map(|line| line.split('|').map(|it| it.trim_matches([' ', '`'])).collect::<Vec<_>>());
    let families: Vec<_> = rows
        .filter(|it| it.len() > 3 && ["counter", "gauge", "histogram"].contains(&it[2]))
        .collect();
    assert_eq!(families.len(), 40);
    let always_zero = ["rejoins_total", "datagrams_unexpected_role_total"];
    for row in families {
        let is_served = idle.contains(&format!("# TYPE dz_recorder_{} {}\n", row[1], row[2]));
        assert_eq!(is_served, !always_zero.contains(&row[1]), "{row:?}");
    }

    use Fault::*;
    let faults = vec![
        SequenceGap,
        Duplicate,
        ReorderedPair,
        Reset,
        UnknownSchemaVersion,
        OversizedDeclaredLength,
        NewSource,
    ];
    let (mut publisher, mut sender) =
        (Publisher::new(Plan { faults, ..Plan::new(800) }), Sender::open("pub0").unwrap());
    while let Some(datagram) = publisher.next_datagram() {
        sender.datagram(&datagram).unwrap();
    }
    sender.flush().unwrap();
    wait_until("all arrived", || scraped("datagrams_total") == 801.0);
    let text = http(METRICS, "GET /metrics", "").1;
    for (name, labels, value) in [
        ("sequence_gaps_total", "channel=\"1\"", 2),
        ("sequence_gaps_total", "channel=\"2\"", 0),
        ("missing_datagrams_on_arrival_total", "", 8),
        ("duplicate_datagrams_total", "", 1),
        ("reordered_datagrams_total", "", 1),
        ("resets_total", "", 1),
        ("bytes_total", "mktdata", 801 * 40),
        ("unexpected_source_datagrams_total", "", 50),
        ("datagram_magic_total", "0x5a53", 801),
        ("datagram_schema_version_total", "\"254\"", 81),
        ("declared_length_violations_total", "over_cap", 81),
    ] {
        assert_eq!(
            metric(&text, &format!("dz_recorder_{name}"), labels),
            f64::from(value),
            "{name}"
        );
    }
    rig.write("metrics.txt", text);
    rig.sh("promtool check metrics < metrics.txt");
    recorder.stop();
}

#[test]
fn a_publisher_that_restarts_with_no_new_reset_count_is_still_watched() {
    let Some(rig) = Rig::new() else { return };
    let recorder = rig.record(&config(&feed(0, "sub0"), "", ""));
    Numbered::to(0, 64).send_on("pub0", 5000);
    let mut restarted = Numbered::to(0, 64);
    restarted.send_on("pub0", 50);
    restarted.payload();
    restarted.send_on("pub0", 50);
    wait_until("all arrived", || scraped("datagrams_total") == 5100.0);
    assert_eq!(
        ["missing_datagrams_on_arrival_total", "era_transitions_total"].map(scraped),
        [1.0, 2.0]
    );
    recorder.stop();
    let report = rig.run("report disk/completed --json").ok().json();
    assert_eq!(
        (&report["gaps"][0]["missing_from"], &report["instances"][0]["eras"]),
        (&50.into(), &2.into())
    );
}

#[test]
fn changes_take_the_token_and_the_metrics_port_serves_none_of_it() {
    let Some(rig) = Rig::new() else { return };
    let recorder = rig.record(&config(&feed(0, "sub0"), "", ""));
    assert_eq!(http(ADMIN, "POST /rotate", "anything").0, 403);
    for request in ["GET /status", "POST /rotate", "POST /metrics", "GET /"] {
        assert_eq!(http(METRICS, request, ""), (404, String::new()));
    }
    let feed_status = &status()["feeds"][0];
    assert_eq!((&feed_status["joined"], &feed_status["receiving"]), (&true.into(), &false.into()));
    recorder.stop();

    let rig = Rig::offline();
    rig.write("token", "\u{FEFF}s3cret\r\n");
    let recorder = rig.record(&config(
        &feed(0, "sub0"),
        "",
        "[admin]\ntoken_file = \"token\"\n[log]\nformat = \"json\"",
    ));
    let json =
        |request: &str| serde_json::from_str::<Value>(&http(ADMIN, request, "s3cret").1).unwrap();
    let listed =
        |query: &str| json(&format!("GET /objects{query}"))["objects"].as_array().unwrap().clone();
    let mut sent = Numbered::to(0, 100);
    for count in 1..=2 {
        sent.send_on("pub0", 1);
        wait_until("it arrived", || status()["feeds"][0]["datagrams"] == count);
        match count {
            1 => assert_eq!(
                ["", "s3cre", "s3cret"].map(|token| http(ADMIN, "POST /rotate", token).0),
                [401, 401, 200]
            ),
            _ => recorder.signal(Signal::SIGUSR1),
        }
        wait_until("it rotated", || listed("").len() == count);
    }
    let second = format!("?from={}&to={}", sent.sent[1].0, sent.sent[1].1);
    assert_eq!(http(ADMIN, &format!("POST /holds{second}"), "").0, 401);
    let hold = json(&format!("POST /holds{second}"));
    assert!(
        hold["objects"] == 1 && listed(&second).len() == 1 && listed(&second)[0]["held"] == true
    );
    json(&format!("DELETE /holds/{}", hold["id"].as_str().unwrap()));
    assert_eq!(json("GET /holds"), serde_json::json!([]));
    assert_eq!(http(ADMIN, "GET /objects?from=yesterday", "").0, 400);
    let everything = status().to_string() + &http(METRICS, "GET /metrics", "").1;
    let log = recorder.stop();
    assert!(!(everything + &log).contains("s3cret"));
    assert!(
        log.lines().all(|line| serde_json::from_str::<Value>(line).unwrap()["message"].is_string())
    );
}

#[test]
fn clients_that_never_finish_neither_block_a_scrape_nor_cost_a_datagram() {
    let Some(rig) = Rig::new() else { return };
    let recorder = rig.record(&config(&feed(0, "sub0"), "", ""));
    let traffic = Numbered::to(0, 200).in_background(10);
    let dawdle = |addr| {
        let mut stream = TcpStream::connect(addr).unwrap();
        stream.write_all(b"GET /met").unwrap();
        stream
    };
    let _clients: Vec<_> = (0..200).flat_map(|_| [METRICS, ADMIN].map(dawdle)).collect();
    assert_eq!((http(METRICS, "GET /metrics", "").0, http(ADMIN, "GET /status", "").0), (200, 200));
    let sent = traffic.finish();
    recorder.stop();
    rig.archive(0).assert_whole(&sent);
}

#[test]
fn a_flapping_link_does_not_flood_the_log() {
    let Some(rig) = Rig::new() else { return };
    let recorder = rig.record(&config(&feed(0, "lo"), "mode = \"socket\"", ""));
    let started = std::time::Instant::now();
    sh(
        "for n in $(seq 100); do ip link set lo down; sleep 0.01; ip link set lo up; sleep 0.01; done",
    );
    let (lines, windows) = (
        recorder.stop().matches("is down or gone").count() as u64,
        started.elapsed().as_secs() / 10 + 1,
    );
    assert!((1..=30 * windows).contains(&lines), "{lines}");
}
