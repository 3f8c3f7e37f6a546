//! `venue compare`, against publishers whose faults are known.

use dz_analysis::venue::JsonLines;
use dz_query::venue::Sides;
use dz_query::{Inputs, Problems};
use dz_storage::{CaptureFile, Window};
use dz_wire::message::{Message, Messages};
use dz_wire::{Datagram, Feed, PortRole, Source};
use serde_json::{Value, json};

use super::world::*;
use crate::rig::*;

const FEEDS: [Feed; 2] = [Feed::TopOfBook, Feed::MarketByPrice];

fn compare(rig: &Rig, options: &str) -> Value {
    let ran = rig.run(&format!("venue compare --venue venue ams --json {options}"));
    let report = ran.json();
    let count = |key: &str| report["summary"][key].as_u64().unwrap();
    let alone =
        count("re_lowered_not_on_wire") + count("on_wire_not_re_lowered") + count("unverifiable");
    let paired = count("identical") + count("fields_differ");
    assert_eq!(
        count("on_wire") + count("re_lowered"),
        2 * paired + alone,
        "every message is accounted for"
    );
    assert_eq!(
        ran.code,
        if outcomes(&report).is_empty() { 2 * i32::from(count("identical") == 0) } else { 1 }
    );
    report
}

fn outcomes(report: &Value) -> Vec<&str> {
    report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["outcome"].as_str().unwrap())
        .collect()
}

/// Copies some datagrams and swaps others, as a network does.
fn shuffle(rng: &mut fastrand::Rng, sent: &mut Vec<Sent>) {
    for _ in 0..20 {
        let at = rng.usize(10..sent.len() - 2);
        sent.insert(at + 1, sent[at].clone());
        let at = rng.usize(10..sent.len() - 2);
        let (left, right) = sent.split_at_mut(at + 1);
        std::mem::swap(&mut left[at].2, &mut right[0].2);
    }
}

#[test]
fn a_dropped_an_invented_and_an_altered_message_are_one_finding_each_whatever_the_network_does() {
    let (rig, mut rng) = (Rig::offline(), rng());
    for round in 0..12 {
        let world = World::new(&mut rng, FEEDS[round % 2], 2400);
        record(&rig, &world.said(&world.steps), 500);
        let (mut steps, at) = (world.steps.clone(), rng.usize(300..900));
        // The last bytes of a price, in every type of message but a clear.
        let price = if steps[at].message[0] & 0x40 == 0 { 22 } else { 18 };
        let (outcome, [upstream, wire]) = match round / 2 % 3 {
            0 => (steps.remove(at), ("re_lowered_not_on_wire", [true, false])).1,
            1 => {
                steps.insert(at, steps[at].clone());
                steps[at].message[price] = 1;
                ("on_wire_not_re_lowered", [false, true])
            }
            _ => {
                steps[at].message[price] = 1;
                ("fields_differ", [true, true])
            }
        };
        let mut sent = world.sent(&steps);
        sent.drain(1800..1810);
        shuffle(&mut rng, &mut sent);
        archive(&rig, &sent);
        let report = compare(&rig, "");
        assert_eq!(outcomes(&report), [outcome], "{round}: {report}");
        let finding = &report["findings"][0];
        assert_eq!(
            [&finding["upstream"], &finding["wire"]].map(Value::is_object),
            [upstream, wire]
        );
        assert_eq!(finding["symbol"], SYMBOLS[usize::from(world.steps[at].message[4])]);
        assert!(!wire || finding["wire"]["sequence_number"] == at, "{at} {finding}");
        if upstream && wire {
            let [field] = &finding["fields"].as_array().unwrap()[..] else { panic!("{finding}") };
            assert_eq!(field["on_wire"], field["re_lowered"].as_i64().unwrap() + 65_536);
        }
        assert_eq!(report["unverifiable"], json!({"not_in_archive": 10}));
        assert_eq!(report["skipped"]["duplicate"], 20);
        assert!(
            rig.run("venue compare --venue venue ams")
                .out
                .contains(&format!("\n{outcome}: 192.0.2.10 "))
        );
    }
}

#[test]
fn a_faithful_publisher_is_never_charged_with_what_either_recorder_missed() {
    let (rig, mut rng) = (Rig::offline(), rng());
    for round in 0..20 {
        let world = World::new(&mut rng, FEEDS[round % 2], 1500);
        let mut said = world.said(&world.steps[rng.usize(..200)..rng.usize(1300..1500)]);
        // It has listed the instruments long before it is connected.
        said.remove(1);
        said[rng.usize(300..900)].1.truncate(20);
        let objects = record(&rig, &said, rng.usize(60..200));
        std::fs::remove_file(&objects[rng.usize(1..objects.len() - 1)]).unwrap();

        let (mut sent, window) =
            (world.sent(&world.steps), rng.usize(..200)..rng.usize(1300..1500));
        let mut nth = 0..;
        sent.retain(|it| {
            window.contains(&nth.next().unwrap()) && rng.u8(..40) > 0 || it.1 == PortRole::Refdata
        });
        let mut delay_ns = 0;
        for it in &mut sent {
            it.0 = (it.0 + rng.u64(..400_000) * (round as u64 / 10)).max(delay_ns);
            delay_ns = it.0;
        }
        shuffle(&mut rng, &mut sent);
        archive(&rig, &sent);
        let report = compare(&rig, "");
        assert!(
            report["clean"] == true && report["summary"]["identical"].as_u64() > Some(700),
            "{round}: {report}"
        );
        assert_eq!(
            report["adapter_refusals"].as_object().unwrap().keys().find(|it| *it != "truncated"),
            None
        );
        let (from, to) = (world.steps[400].ns, world.steps[1100].ns);
        let part = compare(&rig, &format!("--from {from} --to {to}"));
        assert!(
            part["clean"] == true && part["summary"]["on_wire"].as_u64() < Some(720),
            "{round}: {part}"
        );
    }
}

#[test]
fn faults_are_found_in_a_piped_file_whose_stamps_say_nothing() {
    let (rig, mut rng) = (Rig::offline(), rng());
    let world = World::new(&mut rng, Feed::TopOfBook, 300);
    let is_trade = |it: &Step| it.message[0] == 0x04;
    let quotes: Vec<_> = world.steps.iter().filter(|it| !is_trade(it)).cloned().collect();
    rig.write("lines", world.said(&quotes).into_iter().map(|it| it.1 + "\n").collect::<String>());
    rig.sh(&format!("{RECORDER} venue record --feed tob --out venue < lines 2>&1"));

    let (mut steps, trade) = (quotes, world.steps[100..].iter().find(|it| is_trade(it)).unwrap());
    steps.remove(200);
    steps.insert(steps.partition_point(|it| it.ns < trade.ns), trade.clone());
    steps[0].message[22] = 1;
    archive(&rig, &world.sent(&steps));
    let report = compare(&rig, "");
    let mut found = outcomes(&report);
    found.sort_unstable();
    assert_eq!(
        found,
        ["fields_differ", "on_wire_not_re_lowered", "re_lowered_not_on_wire"],
        "{report}"
    );
}

#[test]
fn comparing_nothing_is_not_clean_and_what_cannot_be_compared_is_named() {
    let rig = Rig::offline();
    let world = World::new(&mut rng(), Feed::TopOfBook, 600);
    let (mut said, mut sent) = (world.said(&world.steps), world.sent(&world.steps));
    archive(&rig, &sent);
    record(&rig, &said[..2], 2);
    let ran = rig.run("venue compare --venue venue ams");
    assert!(ran.code == 2 && ran.out.starts_with("Not clean: nothing was compared."), "{ran:?}");

    let trade = |symbol, px| {
        json!({"type": "trade", "symbol": symbol, "ts": 1, "px": px, "qty": 1}).to_string()
    };
    said.extend([trade("DOGE", "1"), trade("BTC-USD", "1.001")].map(|it| (said[601].0, it)));
    let objects = record(&rig, &said, 300);
    // From here on the publisher has another scale for one symbol, and sends other numbers.
    let (mut restated, mut steps) = (sent[0].clone(), world.steps.clone());
    (restated.2[4], restated.2[24 + 91]) = (3, -3_i8 as u8);
    steps[300..].iter_mut().filter(|it| it.message[4] == 0).for_each(|it| it.message[22] = 1);
    sent = world.sent(&steps);
    sent.insert(303, restated);
    archive(&rig, &sent);
    let report = compare(&rig, "");
    assert_eq!(
        (&report["clean"], &report["caveats"]["ScaleRestated"]),
        (&json!(true), &json!(["BTC-USD"]))
    );
    assert_eq!(report["undefined_symbols"], json!({"DOGE": 1}));
    assert_eq!(report["lowering_refusals"], json!({"too_precise": {"price": 1}}));
    assert_eq!(report["skipped"]["reference_data"], 4);

    archive(&rig, &world.sent(&world.steps));
    std::fs::write(&objects[1], "changed").unwrap();
    let ran = rig.run("venue compare --venue venue ams");
    assert!(ran.code == 2 && ran.err.contains("dzus.zst: byte_count is 7"), "{ran:?}");
}

#[test]
fn what_the_venue_did_not_state_is_no_finding_and_an_altered_key_is_one() {
    let (rig, mut rng) = (Rig::offline(), rng());
    for feed in FEEDS {
        let world = World::new(&mut rng, feed, 900);
        let mut said = world.said(&world.steps);
        said[5].1.insert_str(1, r#""note":{"any":[1]},"#);
        record(&rig, &said, 500);
        let mut steps = world.steps.clone();
        for Step { message: it, .. } in &mut steps {
            match it[0] {
                // An update id, a source count and the quantity of a side that is gone.
                0x03 => (it[56], it[54], it[44]) = (9, 4, if it[10] & 8 == 0 { it[44] } else { 5 }),
                0x04 => it[44] = 9,
                // Its order count, its index, its reason and its flags.
                0x40 => it[40..46].fill(1),
                _ => it[32] = 3,
            }
        }
        archive(&rig, &world.sent(&steps));
        let report = compare(&rig, "");
        assert_eq!(
            (&report["summary"]["identical"], &report["ignored_keys"]),
            (&json!(900), &json!({"note": 1})),
            "{report}"
        );

        let at = 300 + steps[300..].iter().position(|it| it.message[0] == 0x04).unwrap();
        for (offset, field) in [(40, "trade_id"), (12, "timestamp_ns"), (10, "aggressor_side")] {
            let mut steps = steps.clone();
            steps[at].message[offset] ^= 3;
            archive(&rig, &world.sent(&steps));
            let report = compare(&rig, "");
            assert_eq!(outcomes(&report), ["fields_differ"], "{field}: {report}");
            assert_eq!(report["findings"][0]["fields"][0]["field"], field);
        }
    }
}

#[test]
fn a_side_that_changed_must_be_flagged() {
    let rig = Rig::offline();
    let world = World::new(&mut fastrand::Rng::with_seed(1), Feed::TopOfBook, 300);
    let is_kept = |it: &&Step| it.message[0] == 0x03 && it.message[4] == 0 && it.message[10] == 3;
    let mut steps = Vec::from_iter(world.steps.iter().filter(is_kept).cloned());
    record(&rig, &world.said(&steps), 500);
    steps[1..].iter_mut().for_each(|it| it.message[10] = 1);
    archive(&rig, &world.sent(&steps));
    assert_eq!(compare(&rig, "")["clean"], true);
    let at = (9..).find(|at| steps[*at].message[28..36] != steps[at - 1].message[28..36]).unwrap();
    steps[at].message[10] = 2;
    archive(&rig, &world.sent(&steps));
    let fields = json!([{"field": "update_flags", "re_lowered": 3, "on_wire": 2}]);
    assert_eq!(compare(&rig, "")["findings"][0]["fields"], fields);
}

#[test]
fn judging_in_many_rounds_finds_what_one_round_does() {
    let (rig, mut rng) = (Rig::offline(), rng());
    for feed in FEEDS {
        let world = World::ticking(&mut rng, feed, 60_000, 20_000_000);
        record(&rig, &world.said(&world.steps[2000..]), 9000);
        let mut steps = world.steps.clone();
        for nth in (1..10).rev() {
            steps.remove(6000 * nth + rng.usize(..100));
            let altered = &mut steps[6000 * nth - 3000].message;
            let price = if altered[0] & 0x40 == 0 { 22 } else { 18 };
            altered[price] = 1;
        }
        let mut sent = world.sent(&steps);
        sent.drain(40_000..40_050);
        archive(&rig, &sent[..58_000]);
        let (inputs, problems) = (Inputs::at(vec![rig.path("ams")]), Problems::default());
        let venue = &dz_storage::venue::Found::at(&[rig.path("venue")]).recordings[0];
        let sides = Sides {
            venue,
            inputs: &inputs,
            archive: &inputs.find(&problems)[0],
            window: Window::ALL,
        };
        let [one, many] = [1 << 20, 4000]
            .map(|round_len| json!(sides.compare(&mut JsonLines, round_len, &problems).unwrap()));
        assert_eq!(outcomes(&one).len(), 18);
        assert_eq!([&one["summary"], &one["findings"]], [&many["summary"], &many["findings"]]);
    }
}

/// What the venue must have said for one publisher's messages, in raw units.
fn transcript(path: &std::path::Path, source: &str) -> Vec<(u64, String)> {
    let (mut terms, mut events) = (std::collections::HashMap::new(), Vec::new());
    let mut take = |datagram: &Datagram| {
        let messages = Messages::new(datagram.payload).into_iter().flatten();
        for message in messages.filter(|_| datagram.src.ip().to_string() == source) {
            let (id, event) = match message {
                Message::InstrumentDefinition(it) => {
                    let symbol = String::from_utf8_lossy(it.symbol()).into_owned();
                    terms.insert(
                        it.instrument_id(),
                        (symbol, it.price_exponent(), it.qty_exponent()),
                    );
                    continue;
                }
                Message::Quote(it) => (
                    it.instrument_id(),
                    format!(
                        r#""quote","ts":{},"bid":[{}eP,{}eQ],"ask":[{}eP,{}eQ]"#,
                        it.timestamp(),
                        it.bid_price(),
                        it.bid_quantity(),
                        it.ask_price(),
                        it.ask_quantity()
                    ),
                ),
                Message::Trade(it) => (
                    it.instrument_id(),
                    format!(
                        r#""trade","ts":{},"px":{}eP,"qty":{}eQ"#,
                        it.timestamp(),
                        it.price(),
                        it.quantity()
                    ),
                ),
                Message::LevelUpdate(it) => (
                    it.instrument_id(),
                    format!(
                        r#""level","ts":{},"side":"{}","px":{}eP,"qty":{}eQ"#,
                        it.timestamp(),
                        ["bid", "ask"][usize::from(it.side())],
                        it.price(),
                        it.quantity()
                    ),
                ),
                _ => continue,
            };
            events.push((datagram.recv_ns, id, event));
        }
    };
    CaptureFile::open(path).unwrap().drain(&mut take).unwrap();
    let line = |(recv_ns, id, event): &(u64, u32, String)| {
        let (symbol, price, quantity) = terms.get(id)?;
        let event =
            event.replace("eP", &format!("e{price}")).replace("eQ", &format!("e{quantity}"));
        Some((*recv_ns, format!(r#"{{"symbol":{},"type":{event}}}"#, json!(symbol))))
    };
    events.iter().filter_map(line).collect()
}

#[test]
fn a_real_publisher_is_faithful_to_a_transcript_of_itself() {
    let (Some(dir), rig) = (shared("captures"), Rig::offline()) else { return };
    for (name, source, at_least) in [
        ("tob_btc_pub_a", "192.0.2.1", 4000),
        ("tob_btc_dual", "192.0.2.2", 4000),
        ("mbp_sharded", "192.0.2.5", 30),
    ] {
        let path = dir.join(format!("{name}.pcap"));
        record(&rig, &transcript(&path, source), 5000);
        rig.run(&format!("extract {} --source {source} --force -o own.pcapng", path.display()))
            .ok();
        let report = rig.run("venue compare --venue venue own.pcapng --json").ok().json();
        assert!(report["summary"]["identical"].as_u64() > Some(at_least), "{name}: {report}");
    }
    let Some(dir) = shared("faults/venue") else { return };
    for name in ["flags", "reason"].map(|it| format!("{}/venue-update-{it}", dir.display())) {
        rig.sh(&format!("rm -rf v; {RECORDER} venue record --feed f --out v < {name}.jsonl 2>&1"));
        rig.run(&format!("venue compare --venue v/completed {name}.pcap")).ok();
    }
}
