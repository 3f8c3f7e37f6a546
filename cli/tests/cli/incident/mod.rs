//! `report`, `extract`, `replay` and `init`, on archives whose losses are known.

mod agreement;
mod extract;
mod live;
mod page;
mod report;
mod sequences;

use std::path::Path;

use dz_storage::{ArchiveWriter, CaptureFile, ObjectHeader};
use dz_wire::synth::{Content, Fault, Plan, Publisher};
use dz_wire::{Datagram, SECOND, Source};
use serde_json::Value;

use crate::rig::*;

const START_NS: u64 = 1_800_000_000 * SECOND;
const MILLISECOND: u64 = SECOND / 1000;

/// A datagram as it was sent, with its payload beside it.
type Sent = (Datagram<'static>, Vec<u8>);

fn publish(count: u64, step_ns: u64, faults: &[Fault]) -> Vec<Sent> {
    let (faults, content) = (faults.into(), Content::Quotes(1));
    let plan = Plan { faults, content, start_ns: START_NS, step_ns, ..Plan::new(count) };
    let mut sent = Vec::new();
    let Ok(()) = Publisher::new(plan).drain(&mut |it: &Datagram| sent.push(owned(it)));
    sent
}

fn owned(datagram: &Datagram<'_>) -> Sent {
    (Datagram { payload: &[], ..*datagram }, datagram.payload.into())
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    /// This long after it was sent, by the site's clock.
    Arrives(u64),
    Lost,
    /// By the recorder, which says so.
    Dropped,
}

/// Writes the directory `dir`, with `per_object` of the sent datagrams to an object.
fn record(
    rig: &Rig,
    (dir, site): (&str, &str),
    (sent, per_object): (&[Sent], usize),
    mut fate: impl FnMut(usize) -> Fate,
) {
    let mut archive = ArchiveWriter::new(&rig.path(dir), ObjectHeader::synthetic(site)).unwrap();
    let (mut arrivals, mut drops) = (Vec::new(), 0);
    for (nth, (datagram, payload)) in sent.iter().enumerate() {
        match fate(nth) {
            Fate::Arrives(delay_ns) => {
                let (recv_ns, drops_before) =
                    (datagram.recv_ns + delay_ns, std::mem::take(&mut drops));
                arrivals.push(Datagram { recv_ns, drops_before, payload, ..*datagram });
            }
            Fate::Dropped => drops += 1,
            Fate::Lost => {}
        }
    }
    arrivals.sort_by_key(|it| it.recv_ns);
    for object in arrivals.chunks(per_object) {
        object.iter().for_each(|it| archive.datagram(it).unwrap());
        archive.rotate().unwrap();
    }
}

fn datagrams_in(path: &Path) -> Vec<Sent> {
    let mut all = Vec::new();
    CaptureFile::open(path).unwrap().drain(&mut |it: &Datagram| all.push(owned(it))).unwrap();
    all
}

#[track_caller]
fn assert_same_payloads<'a>(found: &[Sent], expected: impl IntoIterator<Item = &'a Sent>) {
    let expected: Vec<_> = expected.into_iter().collect();
    let first_wrong =
        found.iter().zip(&expected).position(|(a, b)| (a.0.src, &a.1) != (b.0.src, &b.1));
    assert_eq!((found.len(), first_wrong), (expected.len(), None));
}

/// Makes every object unreadable but those that overlap these times. Returns how many those are.
fn spoil_outside(rig: &Rig, dir: &str, (from_ns, to_ns): (u64, u64)) -> usize {
    let is_kept = |name: &String| {
        let stem = dz_storage::Stem::of_object(name).unwrap();
        stem.start_ns < to_ns && from_ns <= stem.end_ns
    };
    let (kept, others): (Vec<_>, Vec<_>) = rig.names(dir, ".zst").into_iter().partition(is_kept);
    others.iter().for_each(|name| rig.write(&format!("{dir}/{name}"), "spoiled"));
    kept.len()
}

/// These keys of each item of one of a report's lists.
fn columns(list: &Value, keys: &[&str]) -> Value {
    let row = |item: &Value| keys.iter().map(|key| item[key].clone()).collect::<Value>();
    list.as_array().unwrap().iter().map(row).collect()
}

#[test]
fn the_commands_of_the_how_to_run_and_say_what_it_claims() {
    let Some(rig) = tools(&["tshark", "unshare"]).and_then(|()| Rig::new()) else { return };
    let page = include_str!("../../../../docs/incident.md");
    let page = page.split("\n## Reference").next().unwrap();
    let (bin, mut said, mut ran) = (Path::new(RECORDER).parent().unwrap(), String::new(), 0);
    for (kind, body) in page.split("```").skip(1).step_by(2).filter_map(|it| it.split_once('\n')) {
        if kind == "sh" {
            (said, ran) = (rig.sh(&format!("PATH={}:$PATH\n{body}", bin.display())), ran + 1);
            continue;
        }
        // An ellipsis stands for what differs from run to run.
        let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
        for piece in body.lines().flat_map(|line| line.split('…')) {
            assert!(words(&said).contains(&words(piece)), "{piece:?} is not in\n{said}");
        }
    }
    assert!(ran >= 6 && rig.path("incident.html").exists(), "{ran}");
}

#[test]
fn the_demo_leaves_a_page_and_rows_and_its_three_suggestions_work() {
    let Some(rig) = Rig::new() else { return };
    let said = Ran::of(rig.command(RECORDER, "demo --out").arg("it's here")).ok().out;
    assert!(rig.sh("cat it*/report.html").contains("by the publisher"));
    assert_eq!(
        rig.names("it's here/tables/sequence_gap", ".parquet").is_empty(),
        !cfg!(feature = "rows")
    );
    let suggestions: Vec<_> = said.split("\nTry:\n").nth(1).unwrap().lines().collect();
    assert_eq!(suggestions.len(), 3);
    for line in suggestions {
        assert_ne!(rig.sh(&line.replacen("dz-recorder", RECORDER, 1)), "");
    }
}

#[test]
fn every_offline_command_has_examples_survives_damage_and_ends_quietly_on_a_closed_pipe() {
    let rig = Rig::offline();
    rig.run("synth -o a -n 9000 --feed tob --rotate-bytes 400KiB").ok();
    rig.sh("cp -r a b");
    let damaged = &rig.names("b", ".zst")[1];
    rig.write(&format!("b/{damaged}"), "spoiled");
    let mut lines =
        vec!["report", "report --json", "verify", "book", "sizing", "init", "extract -o -"];
    lines.extend(cfg!(feature = "rows").then_some("rows --out tables"));
    for line in lines {
        assert!(rig.run(&format!("{line} --help")).ok().out.contains("Examples:\n  dz-recorder"));
        let ran = rig.run(&format!("{line} b"));
        ran.refused(&[damaged]);
        assert_ne!(ran.out, "", "{line}");

        let closed = std::io::pipe().unwrap().1;
        assert_eq!(
            Ran::of(rig.command(RECORDER, &format!("{line} a")).stdout(closed)).ok().err,
            ""
        );
    }
}
