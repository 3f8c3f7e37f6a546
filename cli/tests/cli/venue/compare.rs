//! `venue compare`, against publishers whose faults are known.

use dz_analysis::loss::Opening;
use dz_analysis::venue::relower::Archived;
use dz_storage::CaptureFile;
use dz_wire::{Feed, PortRole, Source};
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
    assert_eq!(ran.code, i32::from(report["clean"] == false));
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
    assert!(ran.code == 1 && ran.out.starts_with("Not clean: nothing was compared."), "{ran:?}");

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

    sent[1].2[24 + 8] = 9;
    archive(&rig, &sent);
    rig.run("venue compare --venue venue ams").refused(&["Source IDs [7, 9]"]);
    archive(&rig, &world.sent(&world.steps));
    std::fs::write(&objects[1], "changed").unwrap();
    rig.run("venue compare --venue venue ams").refused(&["dzus.zst: byte_count is 7"]);
}

#[test]
fn the_archive_side_offers_every_message_of_a_real_capture_with_its_place() {
    let Some(path) = shared("captures/mbp_sharded.pcap") else { return };
    let expected: Value =
        dz_storage::durable::read_json(&path.with_extension("expected.json")).unwrap();
    let count = |names: &[&str]| {
        names.iter().filter_map(|it| expected["messages"][it].as_u64()).sum::<u64>()
    };
    let mut archived = Archived::new(0..u64::MAX);
    archived.open(&Opening::default());
    CaptureFile::open(&path).unwrap().drain(&mut archived).unwrap();
    archived.finish().unwrap();
    assert_eq!(
        [
            archived.messages().count(),
            archived.state_messages().count(),
            archived.reference_messages().count()
        ],
        [
            count(&["Trade", "LevelUpdate", "BookClear"]),
            count(&["SnapshotBegin", "SnapshotLevel", "SnapshotEnd", "InstrumentReset"]),
            count(&["InstrumentDefinition", "ManifestSummary"]),
        ]
        .map(|it| it as usize)
    );
    let places = archived
        .messages()
        .map(|(at, _)| (at.channel, at.dst_port, at.sequence_number, at.message_index));
    assert_eq!(places.collect::<std::collections::HashSet<_>>().len(), archived.messages().count());
}
