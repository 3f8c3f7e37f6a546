//! Inputs that could pass for something else: joined objects, excerpts, a site's two spellings.

use serde_json::json;

use super::*;

fn without(lost: std::ops::Range<usize>) -> impl Fn(usize) -> Fate {
    move |nth| if lost.contains(&nth) { Fate::Lost } else { Fate::Arrives(0) }
}

#[test]
fn objects_joined_into_one_file_are_blind_where_one_is_missing() {
    let (rig, sent) = (Rig::offline(), publish(3000, 10 * MILLISECOND, &[]));
    for site in ["ams", "fra"] {
        record(&rig, (site, site), (&sent, 200), without(2500..2501));
        rig.sh(&format!("rm {site}/{}-*", START_NS + 14 * SECOND));
        rig.sh(&format!("cat {site}/*.zst > {site}.pcapng.zst"));
    }
    for inputs in ["ams fra", "ams.pcapng.zst fra.pcapng.zst"] {
        let report = rig.run(&format!("report {inputs} --json")).ok().json();
        let (evicted, skipped) = (json!([200, "blind"]), json!([1, "missed_everywhere"]));
        assert_eq!(
            columns(&report["gaps"], &["missing_count", "reason"]),
            json!([evicted, evicted, skipped, skipped]),
            "{inputs}"
        );
        let blind = json!([START_NS + 13_990 * MILLISECOND, START_NS + 16 * SECOND]);
        assert_eq!(columns(&report["blind"], &["from_ns", "to_ns"]), json!([blind, blind]));
    }
}

#[test]
fn a_site_that_is_spelt_in_two_ways_is_one_site() {
    let (rig, sent) = (Rig::offline(), publish(3000, 10 * MILLISECOND, &[]));
    let sites = [("a", "fra"), ("b", "FRA")];
    sites.into_iter().for_each(|it| record(&rig, it, (&sent, 200), without(1000..1005)));
    let report = rig.run("report a b --json").ok().json();
    assert_eq!(columns(&report["gaps"], &["reason"]), json!([["single_site"], ["single_site"]]));

    #[cfg(feature = "rows")]
    if let Some(store) = crate::rig::store::Store::with_schema(&rig) {
        for (dir, site) in sites {
            let recorder = ObjectHeader::synthetic(site).identity.recorder;
            let file = format!(
                "[loader]\nsite = {site:?}\nrecorder = {recorder:?}\nobjects_dir = {dir:?}\n\
                 ledger = \"{dir}.jsonl\"\n[metrics]\nlisten_addr = \"127.0.0.1:0\"\n{}",
                store.table(&store.endpoint)
            );
            rig.write("loader.toml", file);
            let mut loader = rig.command(crate::rig::store::LOADER, "--config loader.toml --once");
            Ran::of(&mut loader).ok();
        }
        let reasons = store.query("SELECT reason FROM db.sequence_gap_cross_site");
        assert_eq!(reasons, "single_site\nsingle_site");
    }
}

#[test]
fn a_clock_that_steps_back_makes_no_silence() {
    let Some(file) = shared("faults/files/clock-stepped.pcap") else { return };
    let report = Rig::offline().run(&format!("report {} --json", file.display())).ok().json();
    assert_eq!((report["gaps"].as_array().unwrap().len(), &report["silences"]), (1, &json!([])));
}

#[cfg(feature = "rows")]
#[test]
fn two_excerpts_of_one_recording_each_keep_their_rows() {
    let (rig, sent) = (Rig::offline(), publish(3000, 10 * MILLISECOND, &[]));
    record(&rig, ("ams", "ams"), (&sent, 3000), |nth| {
        if nth % 1000 == 50 { Fate::Lost } else { Fate::Arrives(0) }
    });
    for (name, from_ns) in [("a", START_NS), ("b", START_NS + 10 * SECOND)] {
        let window = format!("--from {from_ns} --to {}", from_ns + SECOND);
        rig.run(&format!("extract ams {window} -o {name}.pcapng")).ok();
    }
    let count = |table: &str| -> usize {
        let files = rig.path(table).read_dir().unwrap();
        files.map(|it| std::fs::read_to_string(it.unwrap().path()).unwrap().lines().count()).sum()
    };
    for name in ["a", "b", "a"] {
        rig.run(&format!("rows {name}.pcapng --format jsonl --out apart")).ok();
    }
    rig.run("rows a.pcapng b.pcapng --format jsonl --out together").ok();
    let tables = ["apart/datagram", "together/datagram", "apart/sequence_gap"];
    assert_eq!(tables.map(count), [198, 198, 2]);
}

#[test]
fn a_site_that_stops_hearing_while_another_goes_on_gets_no_all_clear() {
    let (rig, sent) = (Rig::offline(), publish(3000, 10 * MILLISECOND, &[]));
    for (site, lost) in [("ams", 0..0), ("fra", 1000..3000), ("nyc", 0..0)] {
        record(&rig, (site, site), (&sent, 200), without(lost));
    }
    let said = rig.run("report ams fra").ok().out;
    assert!(said.starts_with("No gap was found, but") && said.contains("nothing at fra"), "{said}");
    assert!(rig.run("report ams nyc").ok().out.starts_with("No sequence number is missing."));
}

#[test]
fn neither_a_false_shared_counter_nor_an_old_eras_copy_changes_a_book() {
    let cases = [
        ("tob-false-shared-counter", &["9.92", "10.07"][..]),
        ("tob-old-era-copy", &["9.97", "10.05", "9.98", "10.03"]),
    ];
    for (name, prices) in cases {
        let Some(file) = shared(&format!("faults/books/{name}.pcap")) else { return };
        let said = Rig::offline().run(&format!("book {}", file.display())).ok().out;
        assert!(prices.iter().all(|it| said.contains(it)), "{said}");
    }
}

/// Listens for 60 s, and hears the first `heard` of `sent`.
fn listen(rig: &Rig, site: &str, sent: &[Sent], heard: usize) {
    let mut archive = ArchiveWriter::new(&rig.path(site), ObjectHeader::synthetic(site)).unwrap();
    for (datagram, payload) in &sent[..heard] {
        archive.datagram(&Datagram { payload, ..*datagram }).unwrap();
    }
    archive.silence(sent[heard - 1].0.recv_ns, START_NS + 60 * SECOND).unwrap();
}

#[test]
fn a_dead_path_is_blamed_to_the_end_and_a_dead_publisher_leads_the_report() {
    let (rig, sent) = (Rig::offline(), publish(2200, 10 * MILLISECOND, &[]));
    for (site, heard) in [("ams", 2200), ("fra", 2200), ("nyc", 500)] {
        listen(&rig, site, &sent, heard);
    }
    let said = rig.run("report ams fra").ok().out;
    assert!(said.starts_with("192.0.2.10/1:40000 was silent at every site for 38.0 s"), "{said}");
    let report = rig.run("report ams fra nyc --json").ok().json();
    assert_eq!(
        columns(&report["gaps"], &["site", "missing_from", "missing_to", "verdict"]),
        json!([["nyc", 500, 2199, "path"]])
    );
}

#[test]
fn instances_that_differ_only_by_group_are_named_with_it() {
    let (rig, mut sent) = (Rig::offline(), publish(100, MILLISECOND, &[]));
    let on_other_group = |(datagram, payload): &Sent| {
        let dst = std::net::SocketAddrV4::new([233, 252, 0, 99].into(), datagram.dst.port());
        (Datagram { dst, ..*datagram }, payload.clone())
    };
    sent.extend(Vec::from_iter(sent.iter().map(on_other_group)));
    record(&rig, ("ams", "ams"), (&sent, 1000), without(150..151));
    let said = rig.run("report ams").ok().out;
    let gap = said.lines().find(|it| it.contains("50-50")).unwrap();
    assert!(gap.contains("192.0.2.10/1:40000 to 233.252.0.99"), "{said}");
}
