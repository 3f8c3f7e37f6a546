//! `dz-recorder conformance`, and `[[conformance]]` in the loader.

use std::collections::BTreeMap;
use std::path::PathBuf;

use dz_storage::{ArchiveWriter, ObjectHeader};
use dz_wire::synth::{Venue, VenuePlan};
use dz_wire::{Datagram, Feed, HEADER_LEN, PortRole};
use serde_json::{Value, json};

use crate::loader::{configure, load, recently, rows, toggle, watch};
use crate::rig::store::Store;
use crate::rig::*;

const DENSITY: &str = "MBP.DELTA.PERINSTR_DENSITY";

/// Of the rules that the specs' checker has too.
fn violations(report: &Value) -> BTreeMap<String, u64> {
    let entry =
        |it: &Value| Some((it["rule_id"].as_str()?.into(), it["counts"]["violation"].as_u64()?));
    let is_shared = |it: &&Value| !it["rule_id"].as_str().unwrap().starts_with("RECORDER.");
    report["rules"].as_array().unwrap().iter().filter(is_shared).filter_map(entry).collect()
}

/// Four objects. The first delta of the third has its counter raised, which takes state to see.
fn archive(rig: &Rig, is_broken: bool) -> Vec<PathBuf> {
    let plan = VenuePlan {
        start_ns: recently(),
        instruments: 2,
        snapshot_every: 40,
        ..VenuePlan::new(Feed::MarketByPrice, 1)
    };
    let mut writer =
        ArchiveWriter::new(&rig.path("ams/synthetic"), ObjectHeader::synthetic("ams")).unwrap();
    let (mut venue, mut objects, mut raised) = (Venue::new(plan), Vec::new(), None);
    for index in 0..2000 {
        let datagram = venue.next_datagram();
        let (mut payload, mut at) = (datagram.payload.to_vec(), HEADER_LEN);
        // From then on the instrument counts from there, in its deltas and its snapshots.
        while at < payload.len() && index >= 1000 && is_broken {
            let counter_at = [(0x40, 12), (0x20, 24)].into_iter().find(|it| it.0 == payload[at]);
            raised = raised.or((datagram.role == PortRole::Mktdata && counter_at.is_some())
                .then(|| payload[at + 4]));
            if let Some((_, offset)) = counter_at.filter(|_| raised == Some(payload[at + 4])) {
                payload[at + offset + 2] = 1;
            }
            at += usize::from(payload[at + 1]);
        }
        writer.datagram(&Datagram { payload: &payload, ..datagram }).unwrap();
        objects.extend((index % 500 == 499).then(|| writer.rotate().unwrap().unwrap()));
    }
    objects
}

#[test]
fn real_captures_have_the_violations_that_the_specs_checker_finds() {
    let (Some(dir), rig) = (shared("captures"), Rig::offline()) else { return };
    let answers =
        std::fs::read_dir(&dir).unwrap().map(|it| it.unwrap().path().display().to_string());
    let names: Vec<_> =
        answers.filter_map(|it| Some(it.strip_suffix(".conformance.json")?.to_owned())).collect();
    assert!(names.len() >= 10);
    for name in names {
        let answer: Value =
            serde_json::from_slice(&std::fs::read(format!("{name}.conformance.json")).unwrap())
                .unwrap();
        let runs = answer["runs"].as_array().unwrap();
        // The later checker misreads the first schema.
        let commit = &runs.iter().find(|it| it["checker_commit"] == "fb48bf1").unwrap_or(&runs[0])
            ["checker_commit"];
        let (mut expected, mut code) = (BTreeMap::new(), 0);
        for run in runs.iter().filter(|it| it["checker_commit"] == *commit) {
            let flags = run["flags"].as_str().unwrap();
            let ran =
                rig.run(&format!("conformance --pcap {name}.pcap {flags} --json-report out.json"));
            let report =
                serde_json::from_slice(&std::fs::read(rig.path("out.json")).unwrap()).unwrap();
            assert_eq!(
                (violations(&report), Some(ran.code.into())),
                (violations(&run["report"]), run["exit_code"].as_i64()),
                "{name} {flags}"
            );
            violations(&run["report"])
                .into_iter()
                .for_each(|(rule, count)| *expected.entry(rule).or_default() += count);
            code = code.max(ran.code);
        }
        let ran = rig.run(&format!("conformance {name}.pcap --json"));
        assert_eq!((violations(&ran.json()), ran.code), (expected, code), "{name}");
    }
}

#[test]
fn a_violation_is_shown_with_its_evidence_and_what_did_not_run() {
    let rig = Rig::offline();
    archive(&rig, true);
    let ran = rig.run("conformance ams --json-report out.json");
    assert_eq!(ran.code, 1);
    for words in [
        "The publisher broke 1 rule: 1 must.\nJudged 2,000 datagrams of market-by-price, from 1 publisher on 3 channel instances.",
        "MBP.DELTA.PERINSTR_DENSITY (must): 1 violation",
        "192.0.2.10 channel 1 port 40000, number ",
        "Not run, since --expect-heartbeat is not set:\n  HEARTBEAT.CADENCE",
    ] {
        assert!(ran.out.contains(words), "{}", ran.out);
    }
    let report = rig.run("conformance ams --json").json();
    assert_eq!(rig.sh("cat out.json").parse::<Value>().unwrap(), report);
    assert_eq!(violations(&report), [(DENSITY.into(), 1)].into());
    let unseen = rig.run("conformance ams --json --mktdata-port 40000").json();
    assert!(
        unseen["rules"]
            .as_array()
            .unwrap()
            .contains(&json!({"rule_id": "MBP.SNAP.GROUP_STRUCTURE", "counts": {"na": 1}}))
    );
}

#[test]
fn the_status_tells_a_must_from_a_should_and_from_our_own_failure() {
    let rig = Rig::offline();
    let objects = archive(&rig, false);
    rig.write("registry.json", "\u{FEFF}{\"ranges\": [[2, 9]]}\r\n");
    rig.write("backwards.json", r#"{"ranges": [[9, 2]]}"#);
    for (flags, code, words) in [
        ("", 0, "No violation"),
        (
            "--strict --feed synthetic --source-registry registry.json -v --log-throttle 1s",
            0,
            "FRAME.MAGIC_MISMATCH",
        ),
        ("--expect-heartbeat 1.5us --strict", 0, "HEARTBEAT.CADENCE (info)"),
        ("--expect-manifest-cadence 1ms", 1, "REFDATA.MANIFEST_CADENCE (must)"),
        ("--feed tob", 1, "expected 0x445a (top-of-book), found 0x4442"),
        ("--mktdata-port 9", 2, "nothing to judge"),
        ("--group 233.252.0.99", 2, "nothing to judge"),
        ("--feed nothing", 2, "--feed"),
        ("--expect-heartbeat 1", 2, "such as 500ms"),
        ("--source-registry backwards.json", 2, "backwards.json"),
        ("--json-report no/such/dir.json", 2, "no/such/dir.json"),
        ("absent.pcap", 2, "absent.pcap"),
    ] {
        let ran = rig.run(format!("conformance ams {flags}").trim());
        assert!(
            ran.code == code && (ran.out.clone() + &ran.err).contains(words),
            "{flags}: {:?} {}{}",
            ran.code,
            ran.out,
            ran.err
        );
    }
    std::fs::write(&objects[1], "damaged").unwrap();
    let ran = rig.run("conformance ams");
    assert!(
        ran.code == 2 && ran.out.starts_with("No violation was found.\nJudged 1,500"),
        "{}{}",
        ran.out,
        ran.err
    );

    let mut writer =
        ArchiveWriter::new(&rig.path("should"), ObjectHeader::synthetic("fra")).unwrap();
    let mut venue = Venue::new(VenuePlan::new(Feed::TopOfBook, 1));
    for _ in 0..20 {
        let datagram = venue.next_datagram();
        let mut payload = datagram.payload.to_vec();
        payload[HEADER_LEN + 10] *= u8::from(payload[HEADER_LEN] != 3);
        writer.datagram(&Datagram { payload: &payload, ..datagram }).unwrap();
    }
    writer.rotate().unwrap();
    assert_eq!(
        ["conformance should", "conformance should --strict"].map(|it| rig.run(it).code),
        [0, 1]
    );
}

#[test]
fn the_rules_are_the_contracts_and_the_manual_lists_them() {
    let rig = Rig::offline();
    let listed = rig.run("conformance --list").ok().out;
    assert!(
        include_str!("../../../docs/conformance-rules.md").ends_with(&listed),
        "paste in `conformance --list`"
    );
    let Some(contract) = shared("contract/conformance-rules.md") else { return };
    let contract = std::fs::read_to_string(contract).unwrap();
    let cells = contract
        .lines()
        .map(|line| line.split('|').collect::<Vec<_>>())
        .filter(|it| it.len() == 7 && it[1].contains('.'));
    let long = |short| {
        dz_wire::Feed::to_string(&match short {
            "tob" => Feed::TopOfBook,
            "mbo" => Feed::MarketByOrder,
            "mbp" => Feed::MarketByPrice,
            _ => Feed::Midpoint,
        })
    };
    let rule = |it: Vec<_>| {
        let feeds = if it[4] == "all" {
            "all".into()
        } else {
            str::split(it[4], ' ').rev().map(long).collect::<Vec<_>>().join(", ")
        };
        format!("| `{}` | {} | {feeds} |", it[1], it[2])
    };
    let rules: Vec<_> = cells.map(rule).collect();
    assert_eq!(rules.len(), 88);
    rules.iter().for_each(|rule| assert!(listed.contains(rule), "{rule}"));
}

#[test]
fn the_loader_judges_across_objects_and_restarts_and_a_query_finds_the_newest_judgement() {
    let rig = Rig::offline();
    let Some(store) = Store::with_schema(&rig) else { return };
    let objects = archive(&rig, true);
    let with = |keys: &str| {
        let table = format!(
            "{}[[conformance]]\nfeed = \"synthetic\"\n{keys}",
            store.table(&store.endpoint)
        );
        configure(&rig, "ams", "conformance_scratch = \"scratch\"", &table);
    };
    with(
        "rule_set_feed = \"mbp\"\ntool = \"/usr/bin/dz-conformance\"\nrule_set_version = \"0.3+abc\"\nexpect_heartbeat = \"1us\"",
    );
    assert_eq!(load(&rig, "--check").ok().out.matches("the built-in rules").count(), 1);
    objects[2..].iter().for_each(|it| toggle(it));
    assert!(load(&rig, "--once").ok().err.contains("2 objects judged"));
    objects[2..].iter().for_each(|it| toggle(it));
    assert!(load(&rig, "--once").ok().err.contains("2 objects judged"));
    assert!(load(&rig, "--once").ok().err.contains("0 objects judged"));
    let found = "SELECT rule_id, count() FROM db.conformance_finding_latest GROUP BY rule_id ORDER BY rule_id";
    assert_eq!(store.query(found), format!("HEARTBEAT.CADENCE\t4\n{DENSITY}\t1"));

    // As an earlier release would have left it, with state that this one cannot read.
    rig.sh("sed -i 's|dz-recorder/[0-9]*|dz-recorder/0|' state/ams.jsonl.conformance; for it in state/*.conformance.receipts/*; do echo old > $it; done");
    let ran = load(&rig, "--once").ok();
    assert!(
        ran.err.contains("4 objects judged") && ran.err.contains(": 0 objects loaded"),
        "{}",
        ran.err
    );
    with("");
    assert!(load(&rig, "--once").ok().err.contains("4 objects judged"));
    assert_eq!(store.query(found), format!("{DENSITY}\t1"));
    let judged = "SELECT count(), uniq(object_key), sum(violation_must), min(pass) > 0 FROM db.conformance_judged_latest";
    assert_eq!(store.query(judged), "12\t4\t1\t1");
}

#[test]
fn transport_rows_are_loaded_while_judging_is_stuck() {
    let rig = Rig::offline();
    let Some(store) = Store::with_schema(&rig) else { return };
    archive(&rig, true);
    let table = store.table(&store.endpoint);
    configure(
        &rig,
        "ams",
        "",
        &format!("{table}insert_min_rows = 1\n[[conformance]]\nfeed = \"synthetic\""),
    );
    store.execute("ALTER TABLE db.conformance_judged ADD CONSTRAINT no CHECK site = ''");
    let (_loader, metric) = watch(&rig);
    wait_until("loading", || {
        metric("objects_loaded_total", "") == 4.0
            && metric("conformance_refused_total", "failed") > 0.0
    });
    assert_eq!(metric("conformance_unjudged_objects", ""), 4.0);
    assert!(metric("conformance_oldest_unjudged_age_seconds", "") > 1000.0);
    store.execute("ALTER TABLE db.conformance_judged DROP CONSTRAINT no");
    wait_until("judging", || metric("conformance_objects_judged_total", "") == 4.0);
    assert_eq!(metric("conformance_unjudged_objects", ""), 0.0);
}

#[test]
fn files_take_every_verdict_beside_the_transport_rows_and_bad_keys_are_refused() {
    let rig = Rig::offline();
    archive(&rig, true);
    let files = "[files]\ndir = \"tables\"\nformat = \"jsonl\"\n[[conformance]]\nfeed = \"synthetic\"\nverdicts = \"all\"";
    configure(&rig, "ams", "", files);
    load(&rig, "--once").ok();
    let findings = rows(&rig, "tables", "conformance_finding");
    let violated: Vec<_> = findings
        .iter()
        .filter(|it| it["verdict"] == "violation")
        .map(|it| &it["rule_id"])
        .collect();
    assert_eq!((violated, rows(&rig, "tables", "datagram").len()), (vec![&json!(DENSITY)], 2000));
    assert!(findings.iter().any(|it| it["verdict"] == "pass"));

    for (loader, keys, words) in [
        ("conformance_ledger = \"state/../state/ams.jsonl\"", "", "a file of its own"),
        ("conformance_ledger = \"ams/judged\"", "", "inside loader.objects_dir"),
        ("feeds = [\"other\"]", "", "not in loader.feeds"),
        ("", "rule_set_feed = \"quotes\"", "rule_set_feed"),
        ("", "source_registry = \"absent.json\"", "absent.json"),
        ("", "[[conformance]]\nfeed = \"synthetic\"", "listed twice"),
    ] {
        configure(&rig, "ams", loader, &format!("{files}\n{keys}"));
        load(&rig, "--check").refused(&["loader.toml:", words]);
    }
}
