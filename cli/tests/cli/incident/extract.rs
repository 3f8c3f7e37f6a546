//! Cutting and merging.

use dz_wire::{Header, PortRole};
use serde_json::json;

use super::*;

fn seq((_, payload): &Sent) -> u64 {
    Header::new(payload).unwrap().sequence()
}

#[test]
fn three_sites_merge_into_what_was_sent_less_what_none_saw() {
    let (rig, mut rng) = (Rig::offline(), rng());
    let second = if rng.bool() { Fault::NewSource } else { Fault::SourceDisappears };
    // With no step, the whole feed is one burst under one send time.
    for (round, (count, step_ns)) in [(40_000, MILLISECOND), (900, 0)].into_iter().enumerate() {
        let faults = if step_ns > 0 { &[Fault::Reset, second][..] } else { &[] };
        let (sent, mut seen) = (publish(count, step_ns, faults), vec![false; count as usize]);
        let mut dirs = String::new();
        for site in ["ams", "fra", "nyc"] {
            let (dir, delay_ns, loss) =
                (format!("{site}{round}"), rng.u64(..30 * SECOND), rng.u8(9..90));
            let outage = rng.usize(..sent.len());
            record(&rig, (&dir, site), (&sent, rng.usize(5000..20_000)), |nth| {
                if nth == 300
                    || rng.u8(..) < loss
                    || (outage..outage + sent.len() / 5).contains(&nth)
                {
                    return if rng.bool() { Fate::Lost } else { Fate::Dropped };
                }
                seen[nth] = true;
                Fate::Arrives(delay_ns)
            });
            dirs += &format!(" {dir}");
        }
        let said = rig.run(&format!("extract --merge -o whole.pcapng --force {dirs}")).ok().out;
        let expected = sent.iter().zip(&seen).filter(|(_, seen)| **seen).map(|(it, _)| it);
        assert_same_payloads(&datagrams_in(&rig.path("whole.pcapng")), expected);
        assert!(said.contains("Still missing: ") && said.contains("All copies agree"), "{said}");
    }
}

#[test]
fn publishers_whose_clocks_differ_or_go_wild_still_merge_each_in_its_order() {
    let (rig, mut rng) = (Rig::offline(), rng());
    let mut sent = publish(60_000, MILLISECOND, &[Fault::SourceDisappears]);
    let behind_ns = rng.choice([3, 30, 86_400]).unwrap() * SECOND;
    let is_other = |it: &Sent| *it.0.src.ip() == dz_wire::synth::OTHER_SOURCE_ADDR;
    for (nth, it) in sent.iter_mut().enumerate() {
        let send_ns = it.0.recv_ns - if is_other(it) { behind_ns } else { 0 };
        it.1[12..20].copy_from_slice(&if nth == 5000 { u64::MAX } else { send_ns }.to_le_bytes());
    }
    for (own, site) in ["ams", "fra", "nyc"].into_iter().enumerate() {
        let arrives = Fate::Arrives(rng.u64(..25 * SECOND));
        record(&rig, (site, site), (&sent, 60_000), |nth| {
            if nth % 3 == own { Fate::Lost } else { arrives }
        });
    }
    rig.run("extract ams fra nyc --merge -o whole.pcapng").ok();
    let (others, main): (Vec<_>, Vec<_>) =
        datagrams_in(&rig.path("whole.pcapng")).into_iter().partition(is_other);
    assert_same_payloads(&others, sent.iter().filter(|it| is_other(it)));
    assert_same_payloads(&main, sent.iter().filter(|it| !is_other(it)));
}

#[test]
fn a_merge_names_what_is_still_missing_and_keeps_the_copy_that_most_sites_hold() {
    let (rig, sent) = (Rig::offline(), publish(500, MILLISECOND, &[]));
    let mut garbled = sent.clone();
    garbled[77].1[40] ^= 1;
    for (site, sent, delay_ns) in [("ams", &garbled, 1), ("fra", &sent, 2), ("nyc", &sent, 3)] {
        let fate =
            |nth| if (200..203).contains(&nth) { Fate::Lost } else { Fate::Arrives(delay_ns) };
        record(&rig, (site, site), (sent, 500), fate);
    }
    let said = rig.run("extract ams fra nyc --merge -o whole.pcap").ok().out;
    for words in
        ["3 datagrams, in 1 gap", "200-202", "differ 1 time", "77  ams/synth and fra/synth"]
    {
        assert!(said.contains(words), "{said}");
    }
    assert_same_payloads(
        &datagrams_in(&rig.path("whole.pcap")),
        sent[..200].iter().chain(&sent[203..]),
    );
}

#[test]
fn one_second_of_a_day_opens_only_the_objects_that_overlap_it() {
    let (rig, sent) = (Rig::offline(), publish(4 * 86_400, SECOND / 4, &[]));
    record(&rig, ("day", "ams"), (&sent, 14_400), |_| Fate::Arrives(0));
    let from_ns = START_NS + 7 * 3600 * SECOND - SECOND / 2;
    assert_eq!(spoil_outside(&rig, "day", (from_ns, from_ns + SECOND)), 2);
    let window =
        format!("day --from {} --to {}", dz_storage::format_time(from_ns), from_ns + SECOND);
    rig.run(&format!("extract {window} -o second.pcapng")).ok();
    assert_same_payloads(&datagrams_in(&rig.path("second.pcapng")), &sent[7 * 14_400 - 2..][..4]);
    assert_eq!(rig.run(&format!("report {window} --json")).ok().json()["datagrams"], 4);
    rig.run("extract day -o all.pcapng").refused(&["not a pcap"]);
}

#[test]
fn each_option_selects_exactly_its_datagrams_in_every_format() {
    let rig = Rig::offline();
    rig.run("synth -o mbp.pcapng -n 3000 --feed mbp").ok();
    rig.run("synth -o two.pcapng -n 3000 --quotes 1 --fault new-source").ok();
    let (mbp, two) = (datagrams_in(&rig.path("mbp.pcapng")), datagrams_in(&rig.path("two.pcapng")));
    let check = |line: &str, out: &str, all: &[Sent], is_wanted: fn(&Sent) -> bool| {
        rig.run(&format!("extract {line} -o {out}")).ok();
        assert!(all.iter().any(is_wanted), "{line}");
        assert_same_payloads(&datagrams_in(&rig.path(out)), all.iter().filter(|it| is_wanted(it)));
    };
    check("mbp.pcapng --role snapshot", "a.pcap", &mbp, |it| it.0.role == PortRole::Snapshot);
    check("two.pcapng --source 192.0.2.11", "b.pcap.gz", &two, |it| {
        it.0.src.ip().octets()[3] == 11
    });
    check("two.pcapng --channel 1,9 --seq 40-60", "c.pcapng.zst", &two, |it| {
        (40..=60).contains(&seq(it))
    });
    check("mbp.pcapng two.pcapng --feed tob", "d.pcapng", &two, |_| true);
    assert!(
        rig.run("extract two.pcapng --channel 9 -o e.pcap").ok().out.contains("Nothing matches")
    );
    assert_eq!(rig.sh("head -c 4 a.pcap | od -An -tx1"), " 4d 3c b2 a1\n");

    let filtered = |expression| {
        Ran::of(rig.command(RECORDER, "extract mbp.pcapng -o f.pcap --filter").arg(expression))
    };
    if cfg!(feature = "libpcap") {
        filtered("udp prot 1").refused(&["--filter"]);
        filtered("udp dst port 40002").ok();
        assert_eq!(rig.sh("cmp a.pcap f.pcap"), "");
    } else {
        filtered("udp").refused(&["libpcap"]);
    }
}

#[test]
fn an_excerpt_keeps_sites_and_losses_and_never_passes_for_a_whole_object() {
    let (rig, sent) = (Rig::offline(), publish(1000, MILLISECOND, &[]));
    for (site, lost) in [("ams", Fate::Dropped), ("fra", Fate::Lost)] {
        let fate = |nth| if [100, 500, 501].contains(&nth) { lost } else { Fate::Arrives(0) };
        record(&rig, (site, site), (&sent, 300), fate);
    }
    rig.run(&format!("extract ams fra --from {} -o cut.pcapng", START_NS + 400 * MILLISECOND)).ok();
    rig.run("verify cut.pcapng").ok();
    let report = rig.run("report cut.pcapng --json").ok().json();
    assert_eq!(
        columns(&report["gaps"], &["site", "missing_from", "missing_to", "reason"]),
        json!([["ams", 500, 501, "own_loss"], ["fra", 500, 501, "incomplete_capture"]])
    );
    assert_eq!(columns(&report["losses"], &["site", "count"]), json!([["ams", 2]]));
}

#[test]
fn no_file_is_replaced_unless_asked_and_never_an_input() {
    let rig = Rig::offline();
    rig.run("synth -o in.pcapng").ok();
    rig.write("out.pcap", "precious");
    rig.run("extract in.pcapng -o out.pcap").refused(&["out.pcap exists", "--force"]);
    rig.run("extract absent -o out.pcap --force").refused(&["absent"]);
    rig.run("extract in.pcapng -o in.pcapng --force").refused(&["one of the inputs"]);
    rig.run("report --html out.pcap in.pcapng").refused(&["out.pcap exists and is not a page"]);
    assert_eq!(rig.sh("cat out.pcap"), "precious");
    rig.run("extract in.pcapng -o out.pcap --force").ok();
    assert_eq!(datagrams_in(&rig.path("out.pcap")).len(), 1000);
    rig.run("extract in.pcapng -o /dev/full").refused(&["/dev/full", "No space"]);
}

#[test]
fn tshark_reads_the_real_captures_from_stdout_unchanged() {
    let Some(captures) = tools(&["tshark"]).and_then(|()| shared("captures")) else { return };
    let (rig, fields) = (Rig::offline(), "-T fields -e frame.time_epoch -e ip.src -e udp.payload");
    for (name, options) in [("nonconformant_mbp", ""), ("mbp_sharded", "--format pcap --merge")] {
        let path = captures.join(format!("{name}.pcap")).display().to_string();
        let ours =
            rig.sh(&format!("{RECORDER} extract {path} {options} -o - | tshark -r - {fields}"));
        assert!(
            ours == rig.sh(&format!("tshark -r {path} {fields}")) && !ours.is_empty(),
            "{name}"
        );
    }
}
