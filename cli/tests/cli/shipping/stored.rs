//! What an earlier release left on disk opens whole, and its work is carried on.
//!
//! `tests/stored/<version>` was written by that release: an archiving recorder and an inline one
//! that were killed, and a loader that stopped one object short, with a gap open. `expected` is
//! what the same release then made of it. Add a directory when a format changes, and edit none.

use serde_json::Value;

use crate::loader::{load, rows};
use crate::rig::*;

const RELEASES: [&str; 1] = ["0.1.0"];

fn restore(rig: &Rig, release: &str) {
    rig.sh(&format!("cp -R {}/tests/stored/{release}/. .", env!("CARGO_MANIFEST_DIR")));
}

/// Whether `now` has all that `then` had. It may have gained keys.
fn keeps(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            then.iter().all(|(key, then)| now.get(key).is_some_and(|now| keeps(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| keeps(now, then))
        }
        _ => now == then,
    }
}

/// A row of 0.1.0, whose books were certain again once their deltas ran on after the gap at 261.
fn unconfirmed(row: &Value) -> Value {
    let mut row = row.clone();
    if row["sequence_number"].as_u64() > Some(261) && row["book_certain"] == 1 {
        (row["book_certain"], row["uncertain_since"]) = (0.into(), 261.into());
        row["uncertain_reason"] = "unconfirmed".into();
    } else if row["status_after"] == "ready" {
        row["status_after"] = "gap".into();
    }
    row
}

#[track_caller]
fn assert_tables_as_expected(rig: &Rig, dir: &str) {
    let names = rig.names("expected", ".jsonl.gz");
    let tables: Vec<_> = names.iter().filter_map(|it| it.strip_prefix(dir)).collect();
    assert!(tables.len() >= 5, "{names:?}");
    for table in tables {
        let now = rows(rig, dir, table.trim_start_matches('-').trim_end_matches(".jsonl.gz"));
        let then = rig.sh(&format!("zcat expected/{dir}{table}"));
        assert_eq!(now.len(), then.lines().count(), "{table}");
        for line in then.lines() {
            let then = serde_json::from_str(line).unwrap();
            let is_kept = |now| keeps(now, &then) || keeps(now, &unconfirmed(&then));
            assert!(now.iter().any(is_kept), "{table} lacks {line}");
        }
    }
}

#[test]
fn objects_and_manifests_verify_and_give_the_same_report() {
    for release in RELEASES {
        let rig = Rig::offline();
        restore(&rig, release);
        rig.run("verify completed").ok();
        let now = rig.run("report completed --json").ok().json();
        let then = serde_json::from_str(&rig.sh("cat expected/report.json")).unwrap();
        assert!(keeps(&now, &then), "{now:#}");
        let holds = rig.run("hold --config recorder.toml --list").ok().out;
        assert!(holds.contains("2027-01-05"), "{holds}");
    }
}

#[test]
fn the_loader_carries_on_from_the_ledger_with_its_open_gaps_and_books() {
    for release in RELEASES {
        let rig = Rig::offline();
        restore(&rig, release);
        let log = load(&rig, "--once").ok().err;
        assert!(log.contains(": 1 objects loaded"), "{log}");
        assert_tables_as_expected(&rig, "tables");
    }
}

#[test]
fn the_spool_is_posted_and_the_unfinished_segment_is_salvaged() {
    for release in RELEASES {
        let Some(rig) = Rig::new() else { return };
        restore(&rig, release);
        let line = "--config inline-recorder.toml --inline-config inline.toml --run-for 1s";
        let log = rig.run(line).ok().err;
        assert!(log.contains(" 0 left in the spool, 0 evicted, 0 discarded"), "{log}");
        assert_tables_as_expected(&rig, "live");

        rig.run("--config recorder.toml --run-for 1s").ok();
        let archive = Archive::read(&rig.path("completed/mbp"));
        let salvaged = &archive.manifests[3];
        assert_eq!((salvaged.recovered, salvaged.datagram_count), (true, 60));
        assert_eq!(salvaged.predecessor, Some(archive.manifests[2].id()));
    }
}

/// `0.1.0-host` is what that release recorded at two sites whose MTU was too low for 10 to 19, which
/// it blamed on the publisher. Number 30 came corrupt, and 40 to 43 as one packet.
#[test]
fn stored_objects_verify_as_they_were_counted_and_their_hosts_drops_now_withhold() {
    let rig = Rig::offline();
    restore(&rig, "0.1.0-host");
    rig.run("verify ams fra").ok();
    let report = rig.run("report ams fra --json").ok().json();
    let gaps = report["gaps"].as_array().unwrap().iter();
    let mut gaps =
        Vec::from_iter(gaps.map(|it| format!("{} {}", it["missing_from"], it["reason"])));
    gaps.sort();
    let expected = ["10 \"interface_drops\"", "30 \"corrupt_datagram\""];
    assert_eq!(gaps, expected.map(|it| [it; 2]).concat());
    assert_eq!(report["datagrams"], 2 * (50 - 11));
}
