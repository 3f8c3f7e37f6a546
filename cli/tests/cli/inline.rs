//! Inline mode, beside archive mode and with a destination that misbehaves.

use dz_actors::Sender;
use dz_wire::synth::{Fault, Plan, Publisher};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use strum::IntoEnumIterator;

use crate::loader::rows;
use crate::rig::store::{Store, Trouble, proxy};
use crate::rig::*;

const FILES: &str = "[files]\ndir = \"tables\"\nformat = \"jsonl\"\n";
const LINE: &str = "--config recorder.toml --inline-config inline.toml";

fn configure(rig: &Rig, capture: &str, inline: &str, destination: &str) {
    rig.sh("mkdir -p spool");
    rig.write(
        "recorder.toml",
        config(&feed(0, "sub0"), capture, "").split("[archive]").next().unwrap(),
    );
    rig.write(
        "inline.toml",
        format!(
            "[inline]\nspool_dir = \"spool\"\nledger = \"ledger.jsonl\"\n{inline}\n{destination}"
        ),
    );
}

fn start(rig: &Rig) -> Process {
    let recorder = Process::spawn(&mut rig.command(RECORDER, &format!("{LINE} --run-for 5m")));
    recorder.wait_for_log(" recording to ");
    recorder
}

/// An archiving recorder that leaves the usual ports to the inline one.
fn start_archive(rig: &Rig) -> Process {
    let ports =
        "[metrics]\nlisten_addr = \"127.0.0.1:9200\"\n[admin]\nlisten_addr = \"127.0.0.1:9202\"";
    let recorder = rig.record(&config(&feed(0, "sub0"), "", ports));
    // The kernel turns receive stamps on in the background.
    pause(100);
    recorder
}

fn without(mut rows: Vec<Value>, columns: &[&str]) -> Vec<String> {
    for row in &mut rows {
        columns.iter().for_each(|column| _ = row.as_object_mut().unwrap().remove(*column));
    }
    let mut rows: Vec<_> = rows.iter().map(Value::to_string).collect();
    rows.sort();
    rows
}

/// How many gaps it leaves. A new fault does not compile until it is listed.
fn gaps_of(fault: Fault) -> usize {
    use Fault::*;
    match fault {
        SequenceGap | Starvation => 1,
        BackwardMotion
        | Reset
        | NewSource
        | Duplicate
        | ReorderedPair
        | OversizedDeclaredLength
        | UnknownSchemaVersion
        | SilentChannel
        | SourceDisappears => 0,
    }
}

#[test]
fn both_modes_give_the_same_rows_for_every_fault_when_cut_at_the_same_points() {
    for fault in Fault::iter().map(Some).chain([None]) {
        let (Some(rig), archive) = (Rig::new(), Rig::offline()) else { return };
        configure(&rig, "", "window_interval = \"1h\"", FILES);
        let recorders = [start(&rig), start_archive(&archive)];
        let mut publisher =
            Publisher::new(Plan { faults: fault.into_iter().collect(), ..Plan::new(100) });
        let (mut sender, mut sent) = (Sender::open("pub0").unwrap(), 0.0);
        while let Some(datagram) = publisher.next_datagram() {
            sender.datagram(&datagram).and_then(|()| sender.flush()).unwrap();
            sent += 1.0;
            // Inside whatever the fault does.
            if sent == 51.0 {
                let archived = || {
                    metric(
                        &http("127.0.0.1:9200", "GET /metrics", "").1,
                        "dz_recorder_datagrams_total",
                        "",
                    )
                };
                wait_until("both have it", || {
                    scraped("datagrams_total") == sent && archived() == sent
                });
                pause(150);
                recorders.iter().for_each(|it| it.signal(Signal::SIGUSR1));
                wait_until("both cut", || {
                    scraped("inline_windows_derived_total") == 1.0
                        && !archive.names("disk/completed/f0", ".zst").is_empty()
                });
            }
        }
        drop(recorders.map(Process::stop));
        archive.run("rows disk/completed --out tables --format jsonl").ok();
        // Two recorders never listen for quite the same time.
        for table in dz_schemas::TRANSPORT_TABLES.iter().filter(|it| it.name != "listening") {
            let [live, archived] = [&rig, &archive].map(|it| rows(it, "tables", table.name));
            assert!(live.iter().all(|row| {
                row["derivation"] == "live"
                    && row.get("object_sha256").is_none_or(|it| it == "")
                    && row["object_key"].as_str().unwrap().starts_with("live/feed=f0/env=test/")
            }));
            assert!(table.name != "sequence_gap" || live.len() == fault.map_or(0, gaps_of));
            let provenance = ["derivation", "object_key", "object_sha256", "config_hash"];
            assert_eq!(
                without(live, &provenance),
                without(archived, &provenance),
                "{fault:?} {}",
                table.name
            );
        }
    }
}

#[test]
fn cut_anywhere_both_modes_rows_collapse_into_one_in_clickhouse() {
    let (Some(rig), archive) = (Rig::new(), Rig::offline()) else { return };
    let Some(store) = Store::with_schema(&rig) else { return };
    let (mut rng, destination) = (rng(), store.table(&store.endpoint));
    configure(&rig, "", &format!("window_bytes = \"{}B\"", rng.u32(500..9000)), &destination);
    assert!(
        rig.run(&format!("{LINE} --check"))
            .ok()
            .out
            .ends_with("destination answered: 1\nconfiguration is valid\n")
    );
    let recorders = [start(&rig), start_archive(&archive)];
    let mut publisher = Publisher::new(Plan {
        faults: Fault::iter().collect(),
        seed: Some(rng.u64(..)),
        ..Plan::new(2000)
    });
    let mut sender = Sender::open("pub0").unwrap();
    while let Some(datagram) = publisher.next_datagram() {
        sender.datagram(&datagram).unwrap();
    }
    sender.flush().unwrap();
    drop(recorders.map(Process::stop));

    let standing = || {
        let provenance = "derivation, object_key, object_sha256, segment_seq, loaded_ts";
        ["datagram", "sequence_gap"].map(|it| store.query(&format!("SELECT count(), sum(cityHash64(toString(tuple(* EXCEPT ({provenance}))))) FROM db.{it} FINAL")))
    };
    let live = standing();
    assert!(live[0].starts_with("1994\t") && live[1].starts_with("2\t"), "{live:?}");
    let loader = "[loader]\nsite = \"ams\"\nrecorder = \"r1\"\nobjects_dir = \"disk/completed\"\nledger = \"ledger\"\n";
    archive.write("loader.toml", loader.to_owned() + &destination);
    assert!(crate::loader::load(&archive, "--once").ok().err.contains(": 1 objects loaded"));
    assert_eq!(standing(), live);
}

#[test]
fn a_destination_that_hangs_or_is_down_costs_no_datagram_even_across_a_restart() {
    let Some(rig) = Rig::new() else { return };
    let Some(store) = Store::with_schema(&rig) else { return };
    let (endpoint, script) = proxy(&store);
    configure(
        &rig,
        "",
        "window_interval = \"100ms\"",
        &(store.table(&endpoint) + "timeout = 1\nattempts = 1\ninsert_max_delay = 0"),
    );
    let (recorder, traffic) = (start(&rig), Numbered::to(0, 100).in_background(5));
    for (nth, trouble) in
        [Trouble::Hang, Trouble::DropReply, Trouble::Answer("503 Unavailable\r\n\r\n".into())]
            .into_iter()
            .enumerate()
    {
        script.lock().unwrap().always = Some(trouble);
        wait_until("it fails", || {
            scraped("inline_posts_failed_total") > nth as f64
                && scraped("inline_spool_windows") > 10.0
        });
    }
    let sent = traffic.finish();
    assert!(
        scraped("inline_oldest_unposted_age_seconds") > 1.0
            && scraped("inline_last_error_info") == 1.0
    );
    assert!(status()["last_errors"][0]["error"].as_str().unwrap().contains("cannot insert into"));
    recorder.stop();

    let recorder = start(&rig);
    wait_until("it fails again", || scraped("inline_posts_failed_total") > 0.0);
    script.lock().unwrap().always = None;
    wait_until("all has landed", || scraped("inline_spool_windows") == 0.0);
    assert_eq!(scraped("inline_oldest_unposted_age_seconds"), 0.0);
    if tools(&["promtool"]).is_some() {
        rig.write("metrics.txt", http(METRICS, "GET /metrics", "").1);
        rig.sh("promtool check metrics < metrics.txt");
    }
    recorder.stop();
    assert_eq!(
        (store.query("SELECT count() FROM db.datagram FINAL"), store.gaps()),
        (sent.sent.len().to_string(), String::new())
    );
}

fn gaps(rig: &Rig) -> Vec<Value> {
    let mut gaps = rows(rig, "tables", "sequence_gap");
    gaps.sort_by_key(|it| it["missing_from"].as_u64());
    gaps.iter()
        .map(|it| json!([it["missing_from"], it["missing_to"], it["reason"], it["anchor_certain"]]))
        .collect()
}

#[test]
fn a_kill_costs_the_open_window_and_a_quiet_feeds_gap_lands_by_itself() {
    let Some(rig) = Rig::new() else { return };
    configure(&rig, "", "window_bytes = \"1000B\"\nwindow_interval = \"1h\"", FILES);
    let (recorder, mut sent) = (start(&rig), Numbered::to(0, 100));
    sent.send_on("pub0", 25);
    wait_until("two windows", || {
        scraped("inline_windows_landed_total") == 2.0 && scraped("datagrams_total") == 25.0
    });
    drop(recorder);
    sent.send_on("pub0", 5);
    configure(&rig, "", "window_interval = \"200ms\"", FILES);
    let recorder = start(&rig);
    sent.send_on("pub0", 20);
    sent.payload();
    sent.send_on("pub0", 20);
    wait_until("both gaps", || gaps(&rig).len() == 2);
    assert_eq!(gaps(&rig), [json!([20, 29, "blind", 0]), json!([50, 50, "single_site", 0])]);
    assert!(scraped("inline_windows_empty_total") > 10.0);
    recorder.stop();
    assert_eq!((rows(&rig, "tables", "datagram").len(), gaps(&rig).len()), (60, 2));
}

#[test]
fn an_overrun_or_a_panic_in_any_stage_is_only_ever_the_recorders_fault() {
    let Some(((), mut rig)) = tools(&["fsfreeze"]).zip(Rig::new()) else { return };
    let Some(()) = rig.mount("ext4", 100) else { return };
    rig.sh("mkdir disk/spool; ln -s disk/spool spool");
    configure(&rig, "", "window_interval = \"100ms\"\nring_datagrams = 64", FILES);
    let (recorder, traffic) = (start(&rig), Numbered::to(0, 100).in_background(2));
    wait_until("a window", || scraped("inline_windows_landed_total") > 0.0);
    rig.sh("fsfreeze -f disk");
    let stalled = std::panic::catch_unwind(|| {
        wait_until("drops", || scraped("inline_ring_dropped_total") > 100.0)
    });
    rig.sh("fsfreeze -u disk");
    stalled.unwrap();
    pause(500);
    let dropped = scraped("inline_ring_dropped_total");
    for (nth, actor) in
        ["deriver-f0", "replayer-f0", "poster-f0", "capture-0"].into_iter().enumerate()
    {
        rig.write(&format!("panics/{actor}"), "");
        wait_until("a restart", || scraped("actor_restarts_total") > nth as f64);
    }
    assert_eq!(scraped("inline_stage_restarts_total"), 3.0);
    pause(500);
    let sent = traffic.finish();
    recorder.stop();

    let (gaps, coverage) =
        (rows(&rig, "tables", "sequence_gap"), rows(&rig, "tables", "segment_coverage"));
    assert!(
        gaps.iter().all(|it| it["verdict"] == "recorder")
            && gaps.iter().any(|it| it["reason"] == "own_loss"),
        "{gaps:?}"
    );
    let sum = |rows: &[Value], column: &str| {
        rows.iter().map(|it| it[column].as_u64().unwrap()).sum::<u64>()
    };
    assert_eq!(
        rows(&rig, "tables", "datagram").len() as u64 + sum(&gaps, "missing_count"),
        sent.sent.len() as u64
    );
    assert!(sum(&coverage, "capture_drop_total") >= dropped as u64);
}

#[test]
fn a_full_spool_evicts_its_oldest_and_a_damaged_window_is_discarded() {
    let Some(rig) = Rig::new() else { return };
    let limits = "window_bytes = \"1000B\"\nspool_max = \"64KiB\"";
    configure(
        &rig,
        "",
        limits,
        "[clickhouse]\nendpoint = \"http://127.0.0.1:1\"\ndatabase = \"d\"",
    );
    rig.write("spool/f0/notes.txt", "");
    let (recorder, mut sent) = (start(&rig), Numbered::to(0, 100));
    sent.send_on("pub0", 400);
    wait_until("forty windows", || {
        scraped("inline_windows_evicted_total") + scraped("inline_spool_windows") == 40.0
    });
    recorder.stop();
    assert!(
        rig.sh("du -cB1 spool/f0/* | tail -1 | cut -f1").trim().parse::<u32>().unwrap() <= 64 << 10
    );

    let windows = rig.names("spool/f0", ".dzw");
    rig.sh(&format!("printf x | dd of=spool/f0/{} bs=1 seek=300 conv=notrunc 2>&1", windows[1]));
    configure(&rig, "", limits, FILES);
    let recorder = start(&rig);
    wait_until("it drains", || scraped("inline_spool_windows") == 0.0);
    assert_eq!(scraped("inline_windows_discarded_total"), 1.0);
    recorder.stop();
    let landed = rows(&rig, "tables", "datagram");
    // One is damaged, and the last holds only the rows that shutdown brought.
    assert!(
        landed.len() == 10 * (windows.len() - 2)
            && landed.iter().any(|it| it["sequence_number"] == 399)
    );
    assert_eq!(rig.names("spool/f0", ""), ["notes.txt", "state.dzs"]);
}

#[test]
fn a_disk_that_the_spool_has_filled_empties_again_and_costs_only_what_is_declared() {
    let Some(mut rig) = Rig::new() else { return };
    let Some((store, ())) = Store::with_schema(&rig).zip(rig.mount("tmpfs", 1)) else { return };
    let (endpoint, script) = proxy(&store);
    script.lock().unwrap().always = Some(Trouble::Answer("503 Unavailable\r\n\r\n".into()));
    rig.sh("mkdir disk/spool; ln -s disk/spool spool; fallocate -l 900K disk/other");
    let destination = store.table(&endpoint) + "attempts = 1\ninsert_max_delay = 0";
    configure(&rig, "", "window_interval = \"50ms\"\nring_datagrams = 64", &destination);
    rig.sh("sed -i s,ledger.jsonl,disk/ledger, inline.toml");
    let (recorder, traffic) = (start(&rig), Numbered::to(0, 100).in_background(1));
    wait_until("drops", || scraped("inline_ring_dropped_total") > 0.0);
    rig.sh("cat /dev/zero >> disk/other 2>/dev/null || true");
    assert_eq!(scraped("writable"), 0.0);
    script.lock().unwrap().always = None;
    wait_until("it has room", || scraped("writable") == 1.0);
    let mut sent = traffic.finish();
    wait_until("one follows the last drop", || {
        let dropped = scraped("inline_ring_dropped_total");
        sent.send_on("pub0", 1);
        pause(200);
        scraped("inline_ring_dropped_total") == dropped
    });
    wait_until("it lands", || scraped("inline_spool_windows") == 0.0);
    recorder.stop();
    let sum = "(SELECT count() FROM db.datagram FINAL) + sumIf(missing_count, reason = 'own_loss')";
    assert_eq!(
        store.query(&format!("SELECT {sum} FROM db.sequence_gap FINAL")),
        sent.sent.len().to_string()
    );
}

#[test]
fn check_names_the_mode_first_and_validates_both_files() {
    let Some(rig) = Rig::new() else { return };
    let check = || rig.run(&format!("{LINE} --check"));
    configure(&rig, "", "", FILES);
    let out = check().ok().out;
    assert!(
        out.starts_with("mode=inline: ")
            && out.contains("market_data=none")
            && out.matches("site=").count() == 1
            && !out.contains("staging")
    );
    assert_eq!(rig.sh("ls . spool | xargs"), ".: inline.toml recorder.toml spool spool:\n");
    for (inline, destination, expected) in [
        ("window_bytes = \"0B\"", FILES.into(), "inline.toml:4: inline.window_bytes"),
        ("ring_datagrams = 0", FILES.into(), "inline.toml:4: inline.ring_datagrams"),
        ("site = \"x\"", FILES.into(), "inline.toml:4: inline.site: unknown field"),
        (
            "",
            format!("{FILES}[[market_data]]\nfeed = \"f0\"\nmagic = 1"),
            "market_data asks for event, instrument and book_top rows for feed \"f0\"",
        ),
        (
            "",
            "[clickhouse]\nendpoint = \"http://127.0.0.1:1\"\ndatabase = \"d\"".into(),
            "Connection refused",
        ),
    ] {
        configure(&rig, "", inline, &destination);
        check().refused(&[expected]);
    }
    for (edit, expected) in [
        ("sed -i 's|ledger.jsonl|spool/ledger|' inline.toml", "inline.ledger is inside"),
        ("sed -i 's|233.252|10.0|' recorder.toml", "feed.multicast_group"),
        ("rmdir spool", "inline.spool_dir"),
        ("mkdir -p spool/f0/window-00000000000000000001-00000000000000ff", "fix: drain it"),
    ] {
        configure(&rig, "", "", FILES);
        rig.sh(edit);
        check().refused(&[expected]);
    }
    rig.run(&format!("{LINE} --run-for 1s")).refused(&["fix: drain it"]);
    assert_eq!(rig.run(&format!("{LINE} --archive")).code, 2);
}
