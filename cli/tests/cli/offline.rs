//! `synth`, `verify` and `report`, on files.

use serde_json::{Value, json};

use crate::rig::*;

fn gaps(report: &Value) -> Value {
    let brief =
        |gap: &Value| json!([gap["site"], gap["missing_from"], gap["missing_to"], gap["reason"]]);
    report["gaps"].as_array().unwrap().iter().map(brief).collect()
}

#[test]
fn every_sample_of_other_software_gives_its_listed_packet_count() {
    let Some(samples) = shared("pcapng-samples") else { return };
    let (rig, listing) =
        (Rig::offline(), std::fs::read_to_string(samples.join("README.md")).unwrap());
    let rows = listing.lines().map(|line| line.split('|').map(str::trim).collect::<Vec<_>>());
    let rows: Vec<_> = rows.filter(|row| row.len() > 3 && row[1].contains(".pcap")).collect();
    assert_eq!(rows.len(), 17);
    for row in rows {
        let dirs: &[_] = if row[2].contains('/') { &["le", "be"] } else { &["."] };
        for (dir, count) in dirs.iter().zip(row[2].split(" / ")) {
            let ran =
                rig.run(&format!("report --json {}", samples.join(dir).join(row[1]).display()));
            if count != "0" {
                ran.refused(&["no packet is of a known feed"]);
            }
            let report = ran.json();
            assert_eq!(
                (report["packets"].to_string(), &report["datagrams"]),
                (count.into(), &0.into()),
                "{row:?}"
            );
        }
    }
}

#[test]
fn real_captures_give_their_expected_counts_and_no_blame() {
    let Some(captures) = shared("captures") else { return };
    let rig = Rig::offline();
    let paths = captures.read_dir().unwrap().map(|it| it.unwrap().path());
    for path in paths.filter(|it| it.extension().is_some_and(|it| it == "pcap")) {
        let expected: Value =
            dz_storage::durable::read_json(&path.with_extension("expected.json")).unwrap();
        let report = rig.run(&format!("report --json {}", path.display())).ok().json();
        let (found, wanted) =
            (report["instances"].as_array().unwrap(), expected["instances"].as_array().unwrap());
        assert_eq!(found.len(), wanted.len(), "{path:?}");
        let one_counter = path.to_str().unwrap().contains("tob_btc");
        for want in wanted {
            let same = |it: &&Value| {
                [("source_addr", "source"), ("channel_id", "channel"), ("dst_port", "port")]
                    .iter()
                    .all(|(ours, theirs)| it[ours] == want[theirs])
            };
            let it = found.iter().find(same).unwrap_or_else(|| panic!("{want}"));
            let missing = match found
                .iter()
                .find(|other| other["source_addr"] == it["source_addr"] && *other != it)
            {
                Some(_) if one_counter && it["dst_port"].as_u64().unwrap() % 2 == 0 => 0,
                Some(refdata) if one_counter => {
                    want["missing"].as_u64().unwrap() - refdata["datagrams"].as_u64().unwrap()
                }
                _ => want["missing"].as_u64().unwrap(),
            };
            assert_eq!(
                json!([it["datagrams"], it["missing"], it["duplicates"], it["shared_counter"]]),
                json!([want["datagrams"], missing, want["duplicates"], one_counter]),
                "{path:?} {it}"
            );
        }
        assert!(
            report["gaps"]
                .as_array()
                .unwrap()
                .iter()
                .all(|gap| gap["reason"] == "incomplete_capture")
        );
    }
}

#[test]
fn synth_says_what_it_injected_and_report_finds_just_that_however_it_is_stored() {
    let (rig, seed) = (Rig::offline(), rng().u64(..));
    for out in ["one.pcapng", "one.pcapng.zst", "many"] {
        let made = rig
            .run(&format!("synth -o {out} -n 3000 --fault all --seed {seed} --rotate-bytes 9KiB"))
            .ok()
            .json();
        let lost = made["injected"].as_array().unwrap().iter().filter(|it| it["missing"] == 7);
        let expected = lost.zip(["single_site", "own_loss"]).map(|(it, reason)| {
            json!(["synth", it["sequence"], it["sequence"].as_u64().unwrap() + 6, reason])
        });
        rig.run(&format!("verify {out}")).ok();
        let report = rig.run(&format!("report {out} {out} --json")).ok().json();
        assert_eq!((gaps(&report), &report["datagrams"]), (expected.collect(), &made["datagrams"]));
        let first = &report["instances"][0];
        assert_eq!(
            json!([first["duplicates"], first["reordered"], first["eras"]]),
            json!([2, 1, 2])
        );
    }
    rig.run("synth -o one.pcapng").refused(&["one.pcapng exists"]);
}

#[test]
fn damage_is_named_and_the_rest_is_still_reported() {
    let rig = Rig::offline();
    rig.run("synth -o a -n 6000 --quotes 1 --rotate-bytes 100KiB").ok();
    let objects = rig.names("a", ".zst");
    let path = |nth: usize| rig.path("a").join(&objects[nth]);
    let (mut flipped, cut) = (std::fs::read(path(1)).unwrap(), std::fs::read(path(3)).unwrap());
    flipped[2000] ^= 1;
    std::fs::write(path(1), flipped).unwrap();
    std::fs::write(path(3), &cut[..cut.len() / 2]).unwrap();
    std::fs::remove_file(path(5)).unwrap();
    rig.run("verify a").refused(&[
        &objects[1],
        &objects[3],
        "torn at offset",
        "its object is missing",
    ]);
    let report = rig.run("report a --json");
    report.refused(&[&objects[1], "sha256", &objects[3]]);
    assert!(
        report.json()["gaps"].as_array().unwrap().iter().map(|it| &it["reason"]).eq(["blind"; 3])
    );

    rig.write("junk.pcap", "not a capture");
    rig.write("empty.pcap", "");
    rig.sh("mkdir nothing");
    for input in ["junk.pcap", "empty.pcap", "nothing", "absent"] {
        rig.run(&format!("report {input}")).refused(&[input]);
        rig.run(&format!("verify {input}")).refused(&[input]);
    }
}

#[test]
fn an_object_that_wireshark_filtered_proves_arrivals_only() {
    let Some(()) = tools(&["editcap"]) else { return };
    let rig = Rig::offline();
    for site in ["ams", "fra"] {
        rig.run(&format!("synth -o {site}.pcapng --site {site} -n 20000 --fault sequence-gap"))
            .ok();
    }
    let report = |inputs| gaps(&rig.run(&format!("report --json {inputs}")).ok().json());
    assert_eq!(
        report("ams.pcapng fra.pcapng"),
        json!([
            ["ams", 10000, 10006, "missed_everywhere"],
            ["fra", 10000, 10006, "missed_everywhere"]
        ])
    );
    rig.sh("editcap fra.pcapng filtered.pcapng 101-103");
    assert_eq!(
        report("ams.pcapng filtered.pcapng"),
        json!([
            ["fra", 100, 102, "incomplete_capture"],
            ["ams", 10000, 10006, "site_withholds"],
            ["fra", 10000, 10006, "incomplete_capture"]
        ])
    );
}
