//! Rotated sets, pipes, compressions, mirrors and copies.

use serde_json::Value;

use super::{Frame, frames, listed, pcap};
use crate::rig::*;

type Rewrite = fn(&[u8]) -> Vec<u8>;

/// With `clean.pcap`, which has one gap, and its frames.
fn rig() -> (Rig, Vec<Frame>) {
    let rig = Rig::offline();
    rig.run("synth -o ours.pcapng --count 600 --quotes 2 --fault sequence-gap").ok();
    let all = frames(&rig.path("ours.pcapng"));
    rig.write("clean.pcap", pcap(&all));
    (rig, all)
}

/// What does not depend on how it was captured.
fn answer(report: &Value) -> [Vec<String>; 2] {
    [
        listed(report, "gaps", "dst_port missing_from missing_to"),
        listed(report, "instances", "group_addr dst_port datagrams duplicates eras"),
    ]
}

#[track_caller]
fn assert_clean_answer(rig: &Rig, inputs: &str) -> Value {
    let [clean, found] =
        ["clean.pcap", inputs].map(|it| rig.run(&format!("report --json {it}")).ok().json());
    assert_eq!((answer(&found), answer(&clean)[0].len()), (answer(&clean), 1), "{inputs}");
    found
}

fn recordings(rig: &Rig, inputs: &str) -> Vec<String> {
    listed(&rig.run(&format!("report --json {inputs}")).ok().json(), "recordings", "site files")
}

#[test]
fn files_that_follow_one_another_are_one_recording_whatever_their_names() {
    let (rig, all) = rig();
    rig.sh("mkdir set ams fra both; echo notes > set/README; mkfifo set/pipe");
    for (name, part) in ["z", "10.log", "2", "cap.pcap7"].into_iter().zip(all.chunks(150)) {
        rig.write(&format!("set/{name}"), pcap(part));
    }
    rig.write("set/empty.pcap", pcap([]));
    rig.sh("bzip2 set/2; xz set/z");
    let report = assert_clean_answer(&rig, "set");
    assert_eq!(listed(&report, "recordings", "site files"), ["set 5"]);
    assert!(
        ["set/README", "set/pipe"].iter().all(|it| report["warnings"].to_string().contains(it))
    );
    assert_clean_answer(&rig, "set/cap.pcap7 set/2.bz2 set/z.xz set/10.log");
    assert!(
        rig.run("report set")
            .ok()
            .out
            .contains("Grouped: 5 files in a row, z.xz to empty.pcap, as set.")
    );
    rig.run("rows set --out tables --format jsonl").ok();
    assert_eq!(rig.sh("cat tables/datagram/* | wc -l").trim(), all.len().to_string());

    for (site, cut) in [("ams", 100), ("fra", 400)] {
        for (nth, part) in [&all[..cut], &all[cut..]].into_iter().enumerate() {
            rig.write(&format!("{site}/cap{nth}"), pcap(part));
            rig.write(&format!("both/{site}{nth}"), pcap(part));
        }
    }
    for (pause_s, count, blind) in [(59, 1, 0), (61, 1, 1), (86_401, 2, 0)] {
        let later = all[300..].iter().map(|(ns, it)| (ns + pause_s * dz_wire::SECOND, it.clone()));
        rig.write("early", pcap(&all[..300]));
        rig.write("late", pcap(&Vec::from_iter(later)));
        let report = rig.run("report early late --json").ok().json();
        assert_eq!(
            ["recordings", "blind"].map(|it| listed(&report, it, "site").len()),
            [count, blind]
        );
    }
    assert_eq!(recordings(&rig, "ams fra"), ["ams 2", "fra 2"]);
    assert_eq!(recordings(&rig, "both"), ["ams0 2", "fra0 2"]);
    assert_eq!(recordings(&rig, "ams/cap0 both/ams1"), ["ams1 1", "cap0 1"]);
    assert_clean_answer(&rig, "--site x=ams/cap0 --site x=both/ams1");
    assert_eq!(recordings(&rig, "--site x=ams/cap0 --site y=ams/cap1"), ["x 1", "y 1"]);
}

#[test]
fn every_reading_command_takes_a_pipe() {
    let (rig, _) = rig();
    for command in [
        "report",
        "verify",
        "book",
        "conformance",
        "sizing",
        "init",
        "rows --out tables",
        "extract -o /dev/null",
    ] {
        let run = |script: String| rig.sh(&format!("bash -c '{script}; echo $?' 2>&1"));
        let plain = run(format!("{RECORDER} {command} clean.pcap"));
        let stdin = run(format!("gzip < clean.pcap | {RECORDER} {command} -"));
        let fifo = run(format!("{RECORDER} {command} <(cat clean.pcap)"));
        let numbers = |text: &str| {
            text.replace("clean.pcap", "")
                .replace("/dev/fd/", "")
                .replace("63", "")
                .replace(|it: char| !it.is_ascii_digit(), "")
        };
        assert_eq!(
            [numbers(&stdin), numbers(&fifo)],
            [numbers(&plain), numbers(&plain)],
            "{plain}{stdin}{fifo}"
        );
    }
    assert!(rig.sh(&format!("yes | {RECORDER} report - 2>&1 || true")).contains("-: not a pcap"));
}

#[test]
fn joined_streams_are_read_to_the_end_and_what_cannot_be_read_is_named() {
    let (rig, all) = rig();
    for tool in ["xz", "bzip2", "gzip"] {
        rig.sh(&format!(
            "(head -c 9000 clean.pcap | {tool}; tail -c +9001 clean.pcap | {tool}) > joined"
        ));
        assert_clean_answer(&rig, "joined");
        rig.sh("head -c -30 joined > cut");
        rig.run("report cut").refused(&["cut: "]);
    }
    rig.sh("tar cf all.tar clean.pcap");
    rig.run("report all.tar").refused(&["all.tar", "a tar archive"]);
    let mut wireless = pcap(&all);
    wireless[20] = 127;
    rig.write("wireless.pcap", wireless);
    let tcp = all.iter().map(|(ns, frame)| (*ns, [&frame[..23], &[6], &frame[24..]].concat()));
    rig.write("tcp.pcap", pcap(&Vec::from_iter(tcp)));
    for command in ["report", "book", "rows --out tables", "extract -o /dev/null"] {
        rig.run(&format!("{command} wireless.pcap")).refused(&["link type 127 (802.11"]);
        rig.run(&format!("{command} tcp.pcap")).refused(&[&format!("{} TCP", all.len())]);
    }
}

fn in_ip(protocol: u8, head: &[u8], inner: &[u8]) -> Vec<u8> {
    let [high, low] = ((20 + head.len() + inner.len()) as u16).to_be_bytes();
    let ip = [0x45, 0, high, low, 0, 0, 0, 0, 64, protocol, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2];
    [&[2; 12][..], &[8, 0], &ip, head, inner].concat()
}

fn in_vxlan(frame: &[u8]) -> Vec<u8> {
    let [high, low] = (16 + frame.len() as u16).to_be_bytes();
    in_ip(17, &[9, 9, 0x12, 0xB5, high, low, 0, 0, 8, 0, 0, 0, 0, 0, 7, 0], frame)
}

fn in_erspan_3(frame: &[u8]) -> Vec<u8> {
    in_ip(
        47,
        &[&[0x10, 0, 0x22, 0xEB, 0, 0, 0, 1, 0x20][..], &[0; 10], &[1], &[0; 8]].concat(),
        frame,
    )
}

/// With `tag` before its ethertype.
fn tagged(frame: &[u8], tag: &[u8]) -> Vec<u8> {
    [&frame[..12], tag, &frame[12..]].concat()
}

#[test]
fn mirrors_labels_and_stamps_are_unwrapped_however_they_nest() {
    const LABELS: [u8; 10] = [0x88, 0x47, 0, 1, 0, 9, 0, 2, 1, 9];
    let (rig, all) = rig();
    let wrappers: [Rewrite; 12] = [
        |it| in_ip(47, &[0, 0, 0x88, 0xBE], it),
        |it| in_ip(47, &[0x10, 0, 0x88, 0xBE, 0, 0, 0, 1, 0x10, 0, 0, 1, 0, 0, 0, 0], it),
        in_erspan_3,
        in_vxlan,
        |it| [&it[..12], &LABELS, &it[14..]].concat(),
        |it| [&it[..12], &LABELS, it].concat(),
        |it| [&it[..12], &LABELS, &[0; 4], it].concat(),
        |it| tagged(it, &[0xD2, 0x8B, 0, 1, 0, 0x10, 1, 2, 3, 4, 5, 6, 7, 8]),
        |it| tagged(it, &[0x81, 0, 0, 5, 0xD2, 0x8B, 0, 1, 1, 0x20, 1, 2, 3, 4, 5, 6]),
        |it| [&it[..16], &[0, 0], &it[18..]].concat(),
        |it| in_erspan_3(&in_vxlan(&tagged(it, &[0x81, 0, 0, 5]))),
        |it| in_vxlan(&in_vxlan(&[&it[..12], &LABELS, &it[14..]].concat())),
    ];
    for (nth, wrap) in wrappers.into_iter().enumerate() {
        rig.write("wrapped", pcap(&Vec::from_iter(all.iter().map(|(ns, it)| (*ns, wrap(it))))));
        for flags in ["", "--merge", "--role mktdata"] {
            rig.run(&format!("extract wrapped -o cut{nth} --force {flags}")).ok();
            assert_clean_answer(&rig, &format!("cut{nth}"));
        }
        assert_clean_answer(&rig, "wrapped");
    }
}

#[test]
fn a_spans_copies_are_the_captures_and_a_feeds_duplicate_is_still_counted() {
    let (rig, mut all) = rig();
    all.insert(50, all[50].clone());
    rig.write("clean.pcap", pcap(&all));
    let egress: [Rewrite; 2] = [|it| it.into(), |it| tagged(it, &[0x81, 0, 0, 5])];
    for copy in egress {
        let both = all.iter().flat_map(|(ns, it)| [(*ns, it.clone()), (ns + 300, copy(it))]);
        rig.write("span", pcap(&Vec::from_iter(both)));
        let report = assert_clean_answer(&rig, "span");
        assert!(report["warnings"].to_string().contains(&format!("Its {} copies", all.len())));
        assert_eq!(report["instances"][0]["duplicates"], 1);
    }
}

#[test]
fn objects_that_were_cut_or_merged_by_other_tools_are_not_trusted() {
    let (rig, Some(())) = (Rig::offline(), tools(&["editcap", "mergecap", "zstd"])) else { return };
    rig.run("demo --out demo").ok();
    rig.sh("first() { find demo -path \"*$1*\" -name '*.pcapng.zst' | sort | head -n 1; }
        zstd -qdc $(first ams) > ams; zstd -qdc $(first fra) > fra; mergecap -w both ams fra
        mkdir cut; object=$(first ams); cp $(dirname $object)/$(basename $object .pcapng.zst).manifest.json cut
        editcap -r ams part 1-20; zstd -qc part > cut/$(basename $object)");
    for command in ["report", "book", "rows --out tables", "extract -o /dev/null"] {
        rig.run(&format!("{command} cut")).refused(&["byte_count", "its manifest says"]);
    }
    assert_eq!(
        listed(&rig.run("report both --json").ok().json(), "recordings", "site recorder"),
        ["both "]
    );
    rig.run("report --site nyc=ams").refused(&["is from \"ams\""]);
}

#[test]
fn each_reference_file_gives_its_answer() {
    let (rig, Some(dir)) = (Rig::offline(), shared("faults/files")) else { return };
    rig.sh(&format!("ln -s {}/* .", dir.display()));
    let books =
        |input: &str| rig.run(&format!("book {input} --json --symbol SYM0-USD")).ok().json();
    let tops = |input: &str| {
        listed(
            &serde_json::json!({ "all": books(input) }),
            "all",
            "group_addr book_certain bid_px_raw",
        )
    };
    for input in [
        "rotated",
        "odd-names",
        "erspan2.pcap",
        "vxlan.pcap",
        "mpls.pcap",
        "clean.pcap.xz",
        "any-gre.pcap",
        "offload.pcap",
    ] {
        assert_eq!(assert_clean_answer(&rig, input)["datagrams"], 197);
        assert_eq!(tops(input), ["233.252.0.10 true 10196"]);
        rig.run(&format!("conformance {input}")).ok();
    }
    for length in [64, 96] {
        let report = assert_clean_answer(&rig, &format!("snaplen-{length}.pcap"));
        assert!(report["warnings"].to_string().contains(&format!("snap length of {length}")));
    }
    let said = rig.run("report any-lost-in-host.pcap").ok().out;
    assert!(
        said.starts_with("No gap was found, but some datagrams reached the NIC")
            && said.contains("5 of the datagrams")
    );
    assert_eq!(tops("ab-lines.pcap"), ["233.252.0.10 true 10196"]);
    assert_eq!(tops("two-groups.pcap"), ["233.252.0.10 true 10196", "233.252.0.11 true 90196"]);
    for (input, lines, left) in [("ab-lines", 4, 0), ("two-groups", 0, 5)] {
        let report = rig.run(&format!("report {input}.pcap --json")).ok().json();
        assert_eq!(
            (listed(&report, "lines", "set").len(), &report["missing_after_arbitration"]),
            (lines, &left.into())
        );
    }
}
