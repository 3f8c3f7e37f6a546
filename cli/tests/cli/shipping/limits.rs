//! Bombs, impossible lengths endless instances and a server that never answers.

use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::time::Duration;

use dz_storage::{ArchiveWriter, ObjectHeader};
use dz_wire::synth::{Plan, Publisher};
use dz_wire::{Cause, Datagram, Loss, Note};

use crate::loader::{archive, configure, load, recently};
use crate::rig::store::LOADER;
use crate::rig::*;

const READERS: [&str; 4] = ["report", "verify", "book", "rows --market-data --out rows"];
const CLASSIC: &[u8] = b"\xd4\xc3\xb2\xa1\x02\0\x04\0\0\0\0\0\0\0\0\0\xff\xff\0\0\x01\0\0\0";
const FILES: &str = "[files]\ndir = \"tables\"";

/// With 256 MiB for its heap and stacks, and 20 s of CPU.
fn confined(rig: &Rig, program: &str, line: &str) -> Ran {
    let line = format!("--data={} --cpu=20 {program} {line}", 256 << 20);
    Ran::of(rig.command("prlimit", &line).env("RAYON_NUM_THREADS", "2"))
}

/// One zstd frame, of `start` and then 64 GiB of `byte`.
fn bomb(start: &[u8], byte: u8) -> Vec<u8> {
    let block = |kind: u32, len: usize| (kind | (len as u32) << 3).to_le_bytes()[..3].to_vec();
    let repeated = [block(2, 128 << 10), vec![byte]].concat().repeat(1 << 19);
    [b"\x28\xb5\x2f\xfd\0\x38", &block(0, start.len())[..], start, &repeated, &block(1, 0)].concat()
}

#[test]
fn a_capture_that_is_a_bomb_or_claims_gigabytes_is_refused() {
    let rig = Rig::offline();
    let section = b"\x0a\x0d\x0d\x0a\xfc\xff\xff\x7f\x4d\x3c\x2b\x1a";
    for (content, why) in [
        (bomb(b"", 0), "not a pcap"),
        (bomb(CLASSIC, 0), "torn at offset 24"),
        (bomb(CLASSIC, 0x7F), "over 16 MiB"),
        (bomb(section, 0), "impossible length"),
        // Its window is 2 GiB.
        (b"\x28\xb5\x2f\xfd\0\xa8\x01\0\0".to_vec(), "too much memory"),
    ] {
        rig.write("input", content);
        for reader in READERS {
            confined(&rig, RECORDER, &format!("{reader} input")).refused(&["input: ", why]);
        }
    }
}

#[test]
fn endless_instances_are_capped_and_counted_and_endless_notes_take_no_memory() {
    let rig = Rig::offline();
    let mut writer = ArchiveWriter::new(&rig.path("many"), ObjectHeader::synthetic("ams")).unwrap();
    let mut publisher = Publisher::new(Plan::new(100_000));
    for nth in 0..100_000 {
        let src = SocketAddrV4::new(Ipv4Addr::from_bits(10 << 24 | nth), 1);
        writer.datagram(&Datagram { src, ..publisher.next_datagram().unwrap() }).unwrap();
    }
    writer.rotate().unwrap();
    let report = confined(&rig, RECORDER, "report --json many").ok().json();
    assert_eq!(report["untracked_datagrams"], 100_000 - dz_analysis::loss::INSTANCES_MAX);
    confined(&rig, RECORDER, "rows --market-data --out rows many").ok();

    let mut fold = dz_analysis::loss::LossFold::default();
    let sizes = [100_000, 100_000].map(|notes| {
        for cause in [Cause::Ring, Cause::Interface].repeat(notes) {
            let note = Note::Loss { ring: 0, loss: Loss::counted(cause, 1, 5, 5) };
            dz_wire::Observer::note(&mut fold, &note);
        }
        serde_json::to_vec(&fold).unwrap().len()
    });
    assert_eq!(sizes[0], sizes[1]);
}

#[test]
fn a_receipt_that_is_a_bomb_is_passed_over_and_a_ledger_with_no_end_is_refused() {
    let rig = Rig::offline();
    let last = archive(&rig, "ams", recently(), 0..0).pop().unwrap().display().to_string();
    configure(&rig, "ams", "", FILES);
    rig.sh(&format!("mv {last} later"));
    load(&rig, "--once").ok();
    rig.write("bomb", [&b"DZP\x01"[..], &bomb(b"", 0)].concat());
    let latest = "$(tail -1 state/ams.jsonl | grep -o 'object-[0-9a-f]*')";
    rig.sh(&format!("mv later {last}; cp bomb state/ams.jsonl.receipts/{latest}"));
    let log = confined(&rig, LOADER, "--config loader.toml --once").err;
    assert!(log.contains("over 1 GiB") && log.contains(" 0 not loaded yet"), "{log}");

    rig.sh("truncate -s 64G state/ams.jsonl");
    confined(&rig, LOADER, "--config loader.toml --once").refused(&["ams.jsonl:", "over 16 MiB"]);
}

#[test]
fn a_request_that_is_never_answered_has_its_connection_closed() {
    let (rig, server) = (Rig::offline(), TcpListener::bind("127.0.0.1:0").unwrap());
    archive(&rig, "ams", recently(), 0..0);
    let table = format!(
        "[clickhouse]\nendpoint = \"http://{}\"\ndatabase = \"d\"\ntimeout = 1\ninsert_min_rows = 1",
        server.local_addr().unwrap()
    );
    configure(&rig, "ams", "", &table);
    let _loader = Process::spawn(&mut rig.command(LOADER, "--config loader.toml --watch"));
    // The second shows that the loader outlived the first.
    for mut request in server.incoming().flatten().take(2) {
        request.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        assert!(std::io::copy(&mut request, &mut std::io::sink()).unwrap() > 0);
    }
}
