//! The report's windows, its measures, and its length.

use serde_json::json;

use super::*;

const GAP: [&str; 6] = ["site", "source_addr", "missing_from", "missing_to", "reason", "seen_at"];

#[test]
fn a_window_gives_the_gaps_and_verdicts_that_the_whole_report_has_there() {
    let (rig, mut rng) = (Rig::offline(), rng());
    let step_ns = 50 * MILLISECOND;
    let sent = publish(6000, step_ns, &[Fault::SequenceGap, Fault::Reset, Fault::NewSource]);
    for site in ["ams", "fra", "nyc"] {
        let (delay_ns, mut spell) = (rng.u64(..40 * SECOND), (Fate::Lost, 0));
        record(&rig, (site, site), (&sent, rng.usize(150..400)), |_| {
            spell = match (spell, rng.u16(..1000)) {
                ((fate, left @ 1..), _) => (fate, left - 1),
                (_, 0) => (Fate::Lost, rng.usize(..200)),
                (_, 1 | 2) => (Fate::Dropped, rng.usize(..5)),
                (_, 3..6) => (Fate::Arrives(delay_ns + rng.u64(..8 * SECOND)), 0),
                _ => (Fate::Arrives(delay_ns), 0),
            };
            spell.0
        });
    }
    let whole = rig.run("report ams fra nyc --json").ok().json();
    let gaps = whole["gaps"].as_array().unwrap();
    let times = |gap: &Value| ["before_ts", "after_ts"].map(|key| gap[key].as_u64().unwrap());
    for _ in 0..25 {
        let from_ns = times(&gaps[rng.usize(..gaps.len())])[0] + rng.u64(..2 * SECOND) - SECOND;
        let to_ns = from_ns + rng.u64(1..3 * SECOND);
        let line = format!("report ams fra nyc --json --from {from_ns} --to {to_ns}");
        let touches = |gap: &&Value| {
            times(gap).iter().any(|it| *it < to_ns) && times(gap).iter().any(|it| *it >= from_ns)
        };
        let expected: Value = gaps.iter().filter(touches).cloned().collect();
        assert_eq!(
            columns(&rig.run(&line).ok().json()["gaps"], &GAP),
            columns(&expected, &GAP),
            "{line}"
        );
    }
}

#[test]
fn a_window_opens_no_object_beyond_the_wait_of_its_gaps() {
    let (rig, sent) = (Rig::offline(), publish(6000, 10 * MILLISECOND, &[]));
    record(&rig, ("ams", "ams"), (&sent, 200), |nth| {
        if nth == 3050 { Fate::Lost } else { Fate::Arrives(0) }
    });
    record(&rig, ("fra", "fra"), (&sent, 200), |_| Fate::Arrives(0));
    let from_ns = START_NS + 30 * SECOND + 400 * MILLISECOND;
    for site in ["ams", "fra"] {
        assert_eq!(
            spoil_outside(&rig, site, (from_ns, from_ns + 5 * SECOND + 200 * MILLISECOND)),
            3
        );
    }
    let line =
        format!("report ams fra --json --from {from_ns} --to {}", from_ns + 200 * MILLISECOND);
    let report = rig.run(&line).ok().json();
    assert_eq!(columns(&report["gaps"], &["missing_from", "verdict"]), json!([[3050, "path"]]));
    assert_eq!(columns(&report["instances"], &["datagrams", "missing"]), json!([[19, 1], [20, 0]]));
}

#[test]
fn gaps_beyond_what_memory_holds_keep_their_verdicts_and_their_order_and_fit_one_screen() {
    let (rig, sent) = (Rig::offline(), publish(60_001, MILLISECOND, &[]));
    for (site, also) in [("ams", 3), ("fra", 5)] {
        let fate = |nth| if [1, also].contains(&(nth % 6)) { Fate::Lost } else { Fate::Arrives(0) };
        record(&rig, (site, site), (&sent, 15_000), fate);
    }
    let report = rig.run("report ams fra --json").ok().json();
    let expected = (0..60_000).flat_map(|seq| match seq % 6 {
        1 => vec![json!(["ams", seq, "publisher"]), json!(["fra", seq, "publisher"])],
        3 => vec![json!(["ams", seq, "path"])],
        5 => vec![json!(["fra", seq, "path"])],
        _ => vec![],
    });
    assert!(
        columns(&report["gaps"], &["site", "missing_from", "verdict"])
            == expected.collect::<Value>()
    );
    let said = rig.run("report ams fra").ok().out;
    assert!(said.starts_with("30,000 datagrams missing in 30,000 gaps"), "{said}");
    assert!(said.contains("10,000 by the publisher"), "{said}");
    assert!(said.contains("20,000 on the path") && said.lines().count() <= 48, "{said}");

    // Only an object's end shows that it was cut, by when its gaps have left memory.
    rig.sh("cat ams/*.zst > cut.pcapng.zst; truncate -s -40 cut.pcapng.zst");
    let cut = rig.run("report cut.pcapng.zst fra --json").json();
    let of_ams = cut["gaps"].as_array().unwrap().iter().filter(|it| it["site"] == "ams");
    assert!(
        of_ams.clone().count() > 19_000
            && of_ams.rev().take(4000).all(|it| it["verdict"] == "unverifiable")
    );
}

#[test]
fn latency_peaks_and_the_race_are_what_was_arranged() {
    let (rig, sent) = (Rig::offline(), publish(10_000, 200_000, &[]));
    // fra is 30 µs behind, but for every tenth, which it has 20 µs sooner.
    record(&rig, ("ams", "ams"), (&sent, 4000), |_| Fate::Arrives(50_000));
    record(&rig, ("fra", "fra"), (&sent, 3000), |nth| {
        Fate::Arrives(if nth % 10 == 0 { 30_000 } else { 80_000 })
    });
    let report = rig.run("report ams fra --json").ok().json();
    let pick = |list: &str, paths: &[&str]| -> Value {
        let row =
            |it: &Value| paths.iter().map(|path| it.pointer(path).cloned()).collect::<Value>();
        report[list].as_array().unwrap().iter().map(row).collect()
    };
    assert_eq!(
        pick("first_arrivals", &["/site", "/first", "/lead_ns/p50"]),
        json!([["ams", 9000, 30_000], ["fra", 1000, 20_000]])
    );
    assert_eq!(
        pick("latency", &["/ns/min", "/ns/max"]),
        json!([[50_000, 50_000], [30_000, 80_000]])
    );
    assert_eq!(
        pick(
            "rates",
            &["/peak_millisecond/datagrams", "/peak_millisecond/bytes", "/peak_second/datagrams"]
        ),
        json!([[5, 420, 5000], [5, 420, 5000]])
    );
    assert_eq!(report["warnings"], json!([]));

    record(&rig, ("nyc", "nyc"), (&sent, 10_000), |_| Fate::Arrives(2 * SECOND));
    let said = rig.run("report ams nyc").ok().out;
    assert!(said.contains("The clocks disagree: nyc stamps about 2.00 s later than ams"), "{said}");
}

#[test]
fn what_leaves_no_gap_between_arrivals_is_still_told() {
    let rig = Rig::offline();
    let sent = publish(3000, 10 * MILLISECOND, &[Fault::SourceDisappears, Fault::Reset]);
    let is_other = |nth: usize| *sent[nth].0.src.ip() == dz_wire::synth::OTHER_SOURCE_ADDR;
    record(&rig, ("ams", "ams"), (&sent, 200), |_| Fate::Arrives(0));
    record(&rig, ("fra", "fra"), (&sent[..1500], 3000), |nth| {
        if is_other(nth) { Fate::Lost } else { Fate::Arrives(0) }
    });
    let report = rig.run("report ams fra --json").ok().json();
    assert_eq!(
        columns(&report["gaps"], &["site", "source_addr", "verdict", "at_edge"]),
        json!([["fra", "192.0.2.11", "path", true]])
    );
    assert_eq!(
        columns(&report["silences"], &["site", "source_addr", "heard_at"]),
        json!([["ams", "192.0.2.11", null], ["fra", "192.0.2.11", "ams"]])
    );
    assert_eq!(columns(&report["new_eras"], &["site", "reset_count"]), json!([["ams", 1]]));
    assert!(
        report["warnings"][0]
            .as_str()
            .unwrap()
            .contains("nothing at fra after 2027-01-15T08:00:14")
    );

    // A window that lies wholly where an object has been evicted.
    rig.sh(&format!("rm ams/{}-*", START_NS + 14 * SECOND));
    let (from_ns, to_ns) = (START_NS + 15 * SECOND, START_NS + 15 * SECOND + 1);
    let said = rig.run(&format!("report ams --from {from_ns} --to {to_ns}")).ok().out;
    assert!(
        said.contains("lost by the recorder") && said.contains("at ams for 2.01 s from"),
        "{said}"
    );
    rig.run("report ams --feed nonesuch").refused(&["nonesuch", "synthetic"]);
    rig.run(&format!("report ams --from {to_ns} --to {from_ns}")).refused(&["--to", "later"]);
}
