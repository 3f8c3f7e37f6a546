//! `dz-recorder-load` and `rows`, against the real engine and real files.

use std::path::PathBuf;

use dz_storage::{ArchiveWriter, ObjectHeader};
use dz_wire::synth::{Fault, Plan, Publisher};
use dz_wire::{Datagram, SECOND};
use serde_json::{Value, json};

use crate::rig::store::{LOADER, Store, Trouble, proxy, python};
use crate::rig::*;

const FILES: &str = "[files]\ndir = \"tables\"\nformat = \"jsonl\"\n";
/// The first datagram of each object after the first. The pair at 4000 is reordered across a cut.
const CUTS: [u64; 5] = [1000, 2000, 3000, 4001, 5000];

/// Six objects of 10 s each. The publisher skips 2000-2006, on a cut, and the path loses `lost`.
pub fn archive(rig: &Rig, site: &str, start_ns: u64, lost: std::ops::Range<u64>) -> Vec<PathBuf> {
    let plan = Plan {
        faults: vec![Fault::SequenceGap, Fault::ReorderedPair],
        start_ns,
        step_ns: SECOND / 100,
        ..Plan::new(6000)
    };
    let mut writer =
        ArchiveWriter::new(&rig.path(&format!("{site}/synthetic")), ObjectHeader::synthetic(site))
            .unwrap();
    let (mut publisher, mut objects) = (Publisher::new(plan), Vec::new());
    for index in 0..6000 {
        let datagram: Datagram = publisher.next_datagram().unwrap();
        objects.extend(CUTS.contains(&index).then(|| writer.rotate().unwrap().unwrap()));
        // The same stamp twice, as a coarse clock gives a duplicate.
        for _ in 0..usize::from(!lost.contains(&index)) + usize::from(index == 10) {
            writer.datagram(&datagram).unwrap();
        }
    }
    objects.extend(writer.rotate().unwrap());
    objects
}

/// Within every table's TTL, and long enough ago that no successor is awaited.
pub fn recently() -> u64 {
    dz_runtime::wall_ns() - 1800 * SECOND
}

pub fn configure(rig: &Rig, site: &str, loader: &str, destination: &str) {
    let head = format!(
        "[loader]\nsite = \"{site}\"\nrecorder = \"synth\"\nobjects_dir = \"{site}\"\nledger = \"state/{site}.jsonl\"\npoll_interval = 1\n"
    );
    rig.write(
        "loader.toml",
        format!("{head}{loader}\n[metrics]\nlisten_addr = \"127.0.0.1:0\"\n{destination}"),
    );
}

pub fn load(rig: &Rig, flags: &str) -> Ran {
    Ran::of(&mut rig.command(LOADER, &format!("--config loader.toml {flags}")))
}

/// Also returns a way to read its metrics.
pub fn watch(rig: &Rig) -> (Process, impl Fn(&str, &str) -> f64 + use<>) {
    let loader = Process::spawn(&mut rig.command(LOADER, "--config loader.toml --watch"));
    loader.wait_for_log("/metrics");
    let addr = loader
        .log()
        .split("metrics on http://")
        .nth(1)
        .unwrap()
        .split('/')
        .next()
        .unwrap()
        .to_owned();
    (loader, move |name: &str, labels: &str| {
        metric(&http(&addr, "GET /metrics", "").1, &format!("dz_loader_{name}"), labels)
    })
}

/// Takes an object out of sight, or brings it back.
pub fn toggle(object: &std::path::Path) {
    let manifest = dz_storage::manifest_path(object).unwrap();
    let hidden = manifest.with_extension("hidden");
    if manifest.exists() {
        std::fs::rename(manifest, hidden)
    } else {
        std::fs::rename(hidden, manifest)
    }
    .unwrap();
}

pub fn rows(rig: &Rig, dir: &str, table: &str) -> Vec<Value> {
    let text =
        rig.sh(&format!("cat {dir}/{table}/*.jsonl {dir}/{table}.jsonl 2>/dev/null || true"));
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines.into_iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn gaps(rig: &Rig) -> Value {
    let mut gaps = rows(rig, "tables", "sequence_gap");
    gaps.sort_by_key(|it| it["missing_from"].as_u64());
    gaps.iter().map(|it| json!([it["missing_from"], it["missing_to"], it["reason"]])).collect()
}

#[test]
fn a_site_withholds_publisher_until_its_rows_have_landed() {
    let (rig, start_ns) = (Rig::offline(), recently());
    let Some(store) = Store::with_schema(&rig) else { return };
    archive(&rig, "ams", start_ns, 1995..2000);
    let objects = archive(&rig, "fra", start_ns, 5990..5993);
    objects[1..].iter().for_each(|it| toggle(it));
    for site in ["ams", "fra"] {
        configure(&rig, site, "", &store.table(&store.endpoint));
        assert!(
            load(&rig, "--check")
                .ok()
                .out
                .ends_with("destination answered: 1\nconfiguration is valid\n")
        );
        load(&rig, "--once").ok();
    }
    assert_eq!(store.gaps(), "ams\t1995\t2006\tunverifiable");
    objects[1..].iter().for_each(|it| toggle(it));
    load(&rig, "--once").ok();
    assert_eq!(
        store.gaps(),
        "ams\t1995\t1999\tpath\nams\t2000\t2006\tpublisher\nfra\t2000\t2006\tpublisher\nfra\t5997\t5999\tpath"
    );
    assert_eq!(
        store.query("SELECT count(), countIf(sequence_number = 10) FROM db.datagram FINAL"),
        "11994\t4"
    );
    let sent = "SELECT toUnixTimestamp64Nano(sent_from_ts), seen_at FROM db.sequence_gap_cross_site WHERE missing_from = 5997";
    assert_eq!(store.query(sent), format!("{}\t[('ams','synth')]", start_ns + 5990 * SECOND / 100));
    for view in store
        .query(&format!(
            "SELECT name FROM system.tables WHERE database = '{}' AND engine = 'View' AND NOT match(name, 'book|conformance|venue|race|edge_gap|other_lines')",
            store.database
        ))
        .lines()
    {
        assert_ne!(store.query(&format!("SELECT * FROM db.{view} LIMIT 1")), "", "{view}");
    }
}

#[test]
fn a_tail_whose_first_post_failed_is_still_retracted() {
    let rig = Rig::offline();
    let Some(store) = Store::with_schema(&rig) else { return };
    let objects = archive(&rig, "ams", recently(), 0..0);
    objects[4..].iter().for_each(|it| toggle(it));
    configure(&rig, "ams", "", &store.table(&store.endpoint));
    store.execute("ALTER TABLE db.sequence_gap ADD CONSTRAINT no CHECK site = ''");
    load(&rig, "--once").refused(&["sequence_gap"]);
    assert!(rig.sh("find state").contains(".unposted"));
    store.execute("ALTER TABLE db.sequence_gap DROP CONSTRAINT no");

    load(&rig, "--once").ok();
    assert!(store.gaps().contains("4007"));
    objects[4..].iter().for_each(|it| toggle(it));
    load(&rig, "--once").ok();
    assert_eq!(store.gaps(), "ams\t2000\t2006\tunverifiable");
}

#[test]
fn kills_repeats_and_objects_out_of_turn_leave_the_rows_of_one_clean_load() {
    let (rig, mut rng) = (Rig::offline(), rng());
    let Some(mut store) = Store::with_schema(&rig) else { return };
    let objects = archive(&rig, "ams", recently(), 5990..5993);
    configure(
        &rig,
        "ams",
        "",
        &(store.table(&store.endpoint)
            + "insert_min_rows = 1\ninsert_concurrency = 2\ninsert_max_rows = 1"),
    );
    load(&rig, "--once").ok();
    let clean = store.contents();
    assert!(load(&rig, "--once").ok().err.contains("0 objects loaded, 0 rows"));
    load(&rig, "--once --reload").ok();
    assert_eq!(store.contents(), clean);

    dz_schemas::TRANSPORT_TABLES
        .iter()
        .for_each(|table| store.execute(&format!("TRUNCATE TABLE db.{}", table.name)));
    rig.sh("rm -r state");
    objects.iter().for_each(|it| toggle(it));
    // Stopping after the fourth finds a gap that the fifth fills, and skipping the third a blind one.
    for nth in [0, 1, 3, 4, 2, 5] {
        toggle(&objects[nth]);
        for _ in 0..4 {
            let loader = Process::spawn(&mut rig.command(LOADER, "--config loader.toml --once"));
            pause(rng.u64(0..120));
            (nth == 4 && rng.bool()).then(|| store.crash());
            drop(loader);
        }
        rig.sh("printf '{\"object_key\":\"torn' >> state/ams.jsonl || true");
        load(&rig, "--once").ok();
        assert!(
            nth != 3 || store.gaps() == "ams\t2000\t3006\trecorder\nams\t4007\t4007\tunverifiable",
            "{}",
            store.gaps()
        );
    }
    assert_eq!(store.contents(), clean);
    assert_eq!(rig.sh("wc -l < state/ams.jsonl").trim(), "6");
}

#[test]
fn a_reload_gets_past_deduplication_and_retracts_gaps_that_no_longer_exist() {
    let (rig, start_ns) = (Rig::offline(), recently());
    let Some(store) = Store::with_schema(&rig) else { return };
    store.execute(
        "ALTER TABLE db.datagram MODIFY SETTING non_replicated_deduplication_window = 100",
    );
    let objects = archive(&rig, "ams", start_ns, 1100..1105);
    configure(&rig, "ams", "", &store.table(&store.endpoint));
    load(&rig, "--once").ok();
    store.execute("DELETE FROM db.datagram WHERE 1");
    let range = format!(
        "--once --reload --from {} --to {}",
        start_ns + 11 * SECOND,
        start_ns + 12 * SECOND
    );
    assert!(load(&rig, &format!("{range} --feed other")).ok().err.contains(": 0 objects loaded"));
    assert!(load(&rig, &range).ok().err.contains(": 1 objects loaded"));
    assert_eq!(store.query("SELECT count() FROM db.datagram FINAL"), "995");

    // The same segment, as a better reader would see it.
    let (other, run) = (
        Rig::offline(),
        dz_storage::Manifest::read(&dz_storage::manifest_path(&objects[1]).unwrap()).unwrap(),
    );
    let whole = &archive(&other, "ams", start_ns, 0..0)[1];
    let mut manifest =
        dz_storage::Manifest::read(&dz_storage::manifest_path(whole).unwrap()).unwrap();
    (manifest.run_id, manifest.predecessor) = (run.run_id, run.predecessor);
    std::fs::copy(whole, &objects[1]).unwrap();
    std::fs::write(
        dz_storage::manifest_path(&objects[1]).unwrap(),
        serde_json::to_vec(&manifest).unwrap(),
    )
    .unwrap();
    load(&rig, &range).ok();
    assert_eq!(store.gaps(), "ams\t2000\t2006\tunverifiable");
}

#[test]
fn nothing_reaches_the_ledger_until_the_server_has_really_acknowledged_it() {
    let rig = Rig::offline();
    let Some(store) = Store::with_schema(&rig) else { return };
    let (endpoint, script) = proxy(&store);
    archive(&rig, "ams", recently(), 0..0);
    configure(&rig, "ams", "", &(store.table(&endpoint) + "attempts = 2\ntimeout = 2"));
    let exception = |code| {
        format!(
            "Code: {code}. DB::Exception: hunter2 is no good. (version 26.1.1 (official build))\n"
        )
    };
    rig.write("password", "hunter2\r\n");
    let run = |password_file| {
        Ran::of(
            rig.command(LOADER, "--config loader.toml --once")
                .env("DZ_LOADER_CLICKHOUSE_PASSWORD_FILE", password_file),
        )
    };
    run("absent").refused(&["DZ_LOADER_CLICKHOUSE_PASSWORD_FILE", "absent"]);
    for (trouble, said, requests) in [
        (Trouble::Hang, "no answer in 2s", 2),
        (
            Trouble::Answer(format!(
                "200 OK\r\nX-ClickHouse-Exception-Code: 241\r\n\r\n{}",
                exception(241)
            )),
            "Code: 241",
            2,
        ),
        (Trouble::Answer(format!("200 OK\r\n\r\n{}", exception(241))), "Code: 241", 2),
        (Trouble::Answer(format!("403 Forbidden\r\n\r\n{}", exception(516))), "Code: 516", 1),
    ] {
        *script.lock().unwrap() = store::Script { always: Some(trouble), ..Default::default() };
        let ran = run("password");
        ran.refused(&["cannot insert into datagram", said]);
        let seen = &script.lock().unwrap().seen;
        assert!(
            !ran.err.contains("hunter2")
                && seen.len() == requests
                && seen[0].contains("x-clickhouse-key: hunter2\r\n")
        );
        assert_eq!(rig.sh("cat state/ams.jsonl"), "");
    }

    *script.lock().unwrap() =
        store::Script { next: [Trouble::DropReply].into(), ..Default::default() };
    load(&rig, "--once").ok();
    let tokens: Vec<_> = script
        .lock()
        .unwrap()
        .seen
        .iter()
        .map(|it| it.split("token=").nth(1).unwrap()[..32].to_owned())
        .collect();
    // One request for each of six tables, whatever the number of objects, and one retry. Then the
    // `listening` row that only the end of the input brings: a failed run's is withdrawn for this one's.
    assert!(
        tokens.len() == 9 && tokens[0] == tokens[1] && tokens[1] != tokens[2],
        "{:#?}",
        script.lock().unwrap().seen
    );
    assert_eq!(store.query("SELECT count() FROM db.datagram FINAL"), "6001");
}

#[test]
fn a_watching_loader_shows_its_lag_and_outlasts_too_many_parts() {
    let rig = Rig::offline();
    let Some(store) = Store::with_schema(&rig) else { return };
    let objects = archive(&rig, "ams", recently(), 0..0);
    objects[1..].iter().for_each(|it| toggle(it));
    store.execute("ALTER TABLE db.datagram MODIFY SETTING parts_to_throw_insert = 1");
    configure(
        &rig,
        "ams",
        "",
        &(store.table(&store.endpoint) + "insert_max_delay = 0\nattempts = 1"),
    );
    let (loader, metric) = watch(&rig);
    wait_until("the first is loaded", || metric("objects_loaded_total", "") == 1.0);
    objects[1..].iter().for_each(|it| toggle(it));
    wait_until("a failure", || {
        metric("batches_failed_total", "") > 0.0 && metric("unloaded_objects", "") == 5.0
    });
    assert!(metric("oldest_unloaded_age_seconds", "") > 1700.0 && metric("held_objects", "") > 0.0);
    store.execute("ALTER TABLE db.datagram RESET SETTING parts_to_throw_insert");
    wait_until("all are loaded", || metric("objects_loaded_total", "") == 6.0);
    assert_eq!(
        [metric("oldest_unloaded_age_seconds", ""), metric("rows_written_total", "\"datagram\"")],
        [0.0, 6001.0]
    );
    loader.signal(nix::sys::signal::Signal::SIGTERM);
    let (code, log) = loader.wait();
    assert!(code == Some(1) && log.contains("Code: 252"), "{log}");
    assert_eq!(store.gaps(), "ams\t2000\t2006\tunverifiable");
}

#[test]
fn rows_that_the_ttl_will_drop_are_warned_of() {
    let rig = Rig::offline();
    let Some(store) = Store::with_schema(&rig) else { return };
    archive(&rig, "ams", recently() - 5 * 86_400 * SECOND, 0..0);
    configure(&rig, "ams", "", &store.table(&store.endpoint));
    assert!(
        load(&rig, "--once")
            .ok()
            .err
            .contains("rows of datagram are up to 120 hours old, and its TTL is 48 hours")
    );
    store.execute("ALTER TABLE db.datagram MODIFY TTL toDateTime(recv_ts) + INTERVAL 1 WEEK");
    assert!(!load(&rig, "--once --reload").ok().err.contains("TTL"));
}

#[test]
fn a_damaged_object_is_reported_once_and_an_evicted_one_is_counted() {
    let rig = Rig::offline();
    let objects = archive(&rig, "ams", recently(), 0..0);
    let sound = std::fs::read(&objects[1]).unwrap();
    std::fs::write(&objects[1], [&sound[..99], &[!sound[99]], &sound[100..]].concat()).unwrap();
    configure(&rig, "ams", "max_objects_per_pass = 2", FILES);
    load(&rig, "--once").refused(&["sha256", "2 objects loaded", "3 not loaded yet, 1 damaged"]);
    assert_eq!(rows(&rig, "tables", "datagram").len(), 2001);

    toggle(&objects[3]);
    let (loader, metric) = watch(&rig);
    wait_until("the rest are loaded", || {
        metric("objects_loaded_total", "") == 2.0 && metric("passes_total", "") > 2.0
    });
    let counts = [
        ("objects_skipped_total", "evicted"),
        ("damaged_objects", ""),
        ("errors_total", ""),
        ("oldest_unloaded_age_seconds", ""),
    ];
    assert_eq!(counts.map(|(name, labels)| metric(name, labels)), [1.0, 1.0, 0.0, 0.0]);
    assert_eq!(
        gaps(&rig),
        json!([[1000, 2006, "blind"], [3007, 4006, "blind"], [4008, 4008, "near_own_loss"]])
    );
    load(&rig, "--once").refused(&["another process is using the ledger"]);

    std::fs::write(&objects[1], sound).unwrap();
    toggle(&objects[3]);
    wait_until("all is whole", || {
        gaps(&rig) == json!([[2000, 2006, "single_site"]]) && metric("unloaded_objects", "") == 0.0
    });
    loader.stop();
    objects[..5].iter().for_each(|it| toggle(it));
    load(&rig, "--once").ok();
    assert_eq!(rig.sh("wc -l < state/ams.jsonl; ls state/ams.jsonl.receipts | wc -l"), "2\n3\n");
    assert_eq!(rows(&rig, "tables", "datagram").len(), 6001);
}

#[test]
fn only_feeds_directories_are_scanned_and_one_that_cannot_be_listed_is_not_forgotten() {
    let rig = Rig::offline();
    archive(&rig, "ams", recently(), 0..0);
    rig.sh("cd ams; mkdir -p old/deeper; mv synthetic/*-5.* old/deeper; ln -s nowhere dangling");
    configure(&rig, "ams", "", FILES);
    assert!(load(&rig, "--once").ok().err.contains(": 5 objects loaded"));
    let entries = || rig.sh("wc -l < state/ams.jsonl");

    configure(&rig, "ams", "feeds = [\"synthetic\"]", FILES);
    rig.sh("mv ams/synthetic away");
    assert!(load(&rig, "--once").ok().err.contains("does not exist yet"));
    rig.sh("touch ams/synthetic");
    load(&rig, "--once").refused(&["ams/synthetic", "Not a directory"]);
    assert_eq!(entries(), "5\n");

    configure(&rig, "ams", "", FILES);
    load(&rig, "--once").ok();
    assert_eq!(entries(), "1\n");
}

#[test]
fn the_first_recorders_ledger_is_honoured() {
    let rig = Rig::offline();
    let line = |object: &PathBuf| {
        let manifest =
            dz_storage::Manifest::read(&dz_storage::manifest_path(object).unwrap()).unwrap();
        let trailer = json!({ "segment_seq": manifest.segment_seq, "interface_drop_total": 0, "instances": [] });
        format!(
            "{}\r\n",
            json!({ "object_key": manifest.object_key, "object_sha256": manifest.sha256.to_uppercase(), "loaded_at_ns": 1, "trailer": trailer })
        )
    };
    rig.write(
        "state/ams.jsonl",
        archive(&rig, "ams", recently(), 0..0)[..4].iter().map(line).collect::<String>(),
    );
    configure(&rig, "ams", "feeds = [\"synthetic\", \"absent\"]", FILES);
    assert!(load(&rig, "--once").ok().err.contains(": 2 objects loaded"));
    assert!(load(&rig, "--once").ok().err.contains(": 0 objects loaded"));
    assert_eq!(rows(&rig, "tables", "datagram").len(), 1999);
}

#[test]
fn every_way_to_files_gives_the_same_rows_and_pyarrow_reads_the_right_types() {
    let (rig, Some(python)) = (Rig::offline(), python()) else { return };
    archive(&rig, "ams", recently(), 5990..5993);
    rig.run(&format!(
        "synth -o other -n 20000 --fault all --site \"'\\é --seed {} --step 1h",
        rng().u64(..)
    ))
    .ok();
    configure(&rig, "ams", "", FILES);
    load(&rig, "--once --dry-run dry").ok();
    assert!(!rig.path("state").exists());
    load(&rig, "--once").ok();
    for line in [
        "ams --out offline --format jsonl",
        "ams --out offline --format jsonl",
        "ams other --out both --format jsonl",
        "ams other --out both",
    ] {
        rig.run(&format!("rows {line}")).ok();
    }
    rig.write("read.py", include_str!("read_parquet.py"));
    for table in dz_schemas::TRANSPORT_TABLES {
        let loaded = rows(&rig, "tables", table.name);
        assert!(
            !loaded.is_empty()
                && loaded == rows(&rig, "dry", table.name)
                && loaded == rows(&rig, "offline", table.name)
        );
        let types = rig.sh(&format!("{python} read.py both/{}", table.name));
        let expected: &[&str] = match table.name {
            "datagram" => &[
                "recv_ts: timestamp[ns, tz=UTC] not null",
                "source_addr: string",
                "channel_id: uint8",
                "sequence_number: uint64",
            ],
            "sequence_gap" => &["unexplained_count: uint64\n", "era_index: uint32 not null"],
            "segment_coverage" => &["reset_counts_seen: list<element: uint8 not null>"],
            "listening" => &["state: string", "port: uint16"],
            _ => &["dst_port: uint16"],
        };
        assert!(expected.iter().all(|it| types.contains(it)), "{types}");
    }
}

#[test]
fn the_loaders_refusals_name_the_key_and_bad_usage_exits_with_two() {
    let rig = Rig::offline();
    rig.sh("mkdir ams");
    let server = "[clickhouse]\nendpoint = \"http://127.0.0.1:1\"\ndatabase = \"d\"\n";
    for (loader, destination, expected) in [
        ("feeds = []", FILES.into(), ":7: loader.feeds is empty"),
        ("feeds = [\"../x\"]", FILES.into(), ":7: loader.feeds lists"),
        ("colour = 1", FILES.into(), ":7: loader.colour: unknown field"),
        ("", String::new(), "add a [clickhouse] or a [files] table"),
        ("", format!("{server}{FILES}"), "keep one"),
        ("", FILES.replace("jsonl", "csv"), ":12: files.format: unknown variant"),
        ("", server.replace("http://", ""), ":11: clickhouse.endpoint must start"),
        ("", server.replace("//", "//me:secret@"), ":11: clickhouse.endpoint must be only"),
        ("", format!("{server}attempts = 0"), ":13: clickhouse.attempts"),
        ("", format!("{server}insert_min_rows = 2000000"), ":13: clickhouse.insert_min_rows"),
        ("", server.into(), "http://127.0.0.1:1: Connection refused"),
    ] {
        configure(&rig, "ams", loader, &destination);
        load(&rig, "--check").refused(&["dz-recorder-load: ", expected]);
    }
    for flags in ["", "--once --watch", "--check --dry-run d", "--once --from 0", "--nope"] {
        assert_eq!(load(&rig, flags).code, 2, "{flags}");
    }
}
