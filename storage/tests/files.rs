//! Writing, reading, tearing and salvaging real files.

use std::io::{Cursor, Write};

use dz_storage::pcapng::PacketBlock;
use dz_storage::staging::{FeedDirs, Listing, RunId, Segment, part};
use dz_storage::{ArchiveWriter, CaptureFile, ObjectHeader, ReadError, verify};
use dz_wire::packet::Udp;
use dz_wire::synth::{Fault, Plan, Publisher};
use dz_wire::{Cause, Datagram, Source};
use strum::IntoEnumIterator;

type Owned = (Datagram<'static>, Vec<u8>);

fn collect<S: Source>(mut source: S) -> (Vec<Owned>, Result<(), S::Error>) {
    let mut all = Vec::new();
    let outcome = source.drain(&mut |it: &Datagram| {
        all.push((Datagram { payload: &[], ..*it }, it.payload.to_vec()))
    });
    (all, outcome)
}

fn read(bytes: &[u8]) -> (Vec<Owned>, Result<(), ReadError>) {
    collect(CaptureFile::from_reader("test".as_ref(), Cursor::new(bytes.to_vec())).unwrap())
}

fn headers((it, payload): &Owned) -> [u8; 42] {
    Udp { src: it.src, dst: it.dst, ttl: it.ttl, payload, wire_len: it.wire_len }
        .synthesised_headers()
}

fn object(plan: Plan) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    let mut archive = ArchiveWriter::new(dir.path(), ObjectHeader::synthetic("ams")).unwrap();
    Publisher::new(plan).drain(&mut |it: &Datagram| archive.datagram(it).unwrap()).unwrap();
    let path = archive.rotate().unwrap().unwrap();
    verify(&path).unwrap();
    std::fs::read(path).unwrap()
}

#[test]
fn every_fault_survives_the_round_trip_exactly() {
    for fault in Fault::iter() {
        let plan = Plan { faults: vec![fault], ..Plan::new(200) };
        let (found, outcome) = read(&object(plan.clone()));
        assert!(outcome.is_ok() && found == collect(Publisher::new(plan)).0, "{fault}");
    }
}

#[test]
fn a_file_cut_anywhere_gives_its_whole_packets_and_says_where() {
    let packed = object(Plan::new(8));
    let plain = zstd::decode_all(&packed[..]).unwrap();
    let (all, mut counts) = (read(&plain).0, Vec::new());
    for (len, zeros) in (4..plain.len()).flat_map(|len| [(len, 0), (len, 4096)]) {
        let (found, outcome) = read(&[&plain[..len], &vec![0; zeros]].concat());
        assert!(all.starts_with(&found), "{len}");
        match outcome {
            Err(ReadError::Torn { offset, packets, .. }) => {
                assert!(offset <= len as u64 + 3 && packets == found.len() as u64)
            }
            Ok(()) => assert!(zeros == 0 && len % 4 == 0, "{len}"),
            Err(other) => assert!(zeros > 0, "{len}: {other}"),
        }
        counts.push(found.len());
    }
    assert!((0..=8).all(|count| counts.contains(&count)));
    assert!((4..packed.len()).all(|len| read(&packed[..len]).1.is_err()));
}

#[test]
fn no_damage_makes_the_reader_panic_or_run_away() {
    let (plain, mut rng) =
        (zstd::decode_all(&object(Plan::new(20))[..]).unwrap(), fastrand::Rng::with_seed(1));
    let refused = (0..3000).filter(|_| {
        let mut bytes = plain.clone();
        (0..rng.u8(1..8)).for_each(|_| {
            bytes[rng.usize(..plain.len())] = rng.choice([0, 1, 0x7F, 0xFF]).unwrap()
        });
        let (found, outcome) = read(&bytes);
        assert!(found.len() <= 20);
        outcome.is_err()
    });
    assert!(refused.count() > 100);
}

#[test]
fn every_link_type_byte_order_and_compression_gives_the_same_datagrams() {
    let sent = collect(Publisher::new(Plan::new(3))).0;
    let ethernet = |tags: &[u8]| [&[0; 12][..], tags, &[8, 0]].concat();
    let outer = [0x45, 0, 0, 92, 0, 0, 0, 0, 64, 47, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2, 0, 0, 8, 0];
    for (link_type, lead) in [
        (1_u32, ethernet(&[])),
        (1, ethernet(&[0x88, 0xA8, 0, 1, 0x81, 0, 0, 2])),
        (1, [&ethernet(&[])[..], &outer].concat()),
        (101, Vec::new()),
        (113, [&[0; 14][..], &[8, 0]].concat()),
        (276, [&[8, 0][..], &[0; 18]].concat()),
    ] {
        for word in [u32::to_le_bytes, u32::to_be_bytes] {
            let mut file = [0xA1B2_3C4D, 0, 0, 0, 65_535, link_type].map(word).concat();
            for it in &sent {
                let frame = [&lead[..], &headers(it)[14..], &it.1].concat();
                let (seconds, nanos, len) = (
                    (it.0.recv_ns / 1_000_000_000) as u32,
                    (it.0.recv_ns % 1_000_000_000) as u32,
                    frame.len() as u32,
                );
                file.extend([seconds, nanos, len, len].map(word).concat());
                file.extend(frame);
            }
            let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            gzip.write_all(&file).unwrap();
            let two_frames =
                [&file[..50], &file[50..]].map(|it| zstd::encode_all(it, 1).unwrap()).concat();
            for bytes in [gzip.finish().unwrap(), two_frames, file] {
                let brief = |(it, payload): &Owned| (it.recv_ns, it.src, it.dst, payload.clone());
                let (found, outcome) = read(&bytes);
                assert!(
                    outcome.is_ok() && found.iter().map(brief).eq(sent.iter().map(brief)),
                    "{link_type}"
                );
            }
        }
    }
}

/// A part of three chunks, and where each packet ends in it.
fn part_of(sent: &[Owned], run: RunId) -> (Vec<u8>, Vec<usize>) {
    let (mut bytes, mut ends) = (part::preamble(&ObjectHeader::synthetic("ams")), Vec::new());
    for (nth, chunk) in sent.chunks(sent.len() / 3).enumerate() {
        bytes.extend(part::marker(run, 0));
        for it in chunk {
            let (role, recv_ns) = (it.0.role, it.0.recv_ns);
            PacketBlock {
                role,
                recv_ns,
                head: &headers(it),
                body: &it.1,
                cut: 0,
                drops_before: 0,
                comment: None,
            }
            .push_to(&mut bytes);
            ends.push(bytes.len());
        }
        let len = bytes.len();
        bytes.resize(len + 2 * part::ALIGN, 0);
        let padded = part::pad(&mut bytes, len, nth == 2);
        bytes.truncate(padded);
    }
    (bytes, ends)
}

fn salvage(bytes: &[u8], run: RunId) -> Option<(Vec<u64>, dz_storage::Manifest)> {
    let dir = tempfile::tempdir().unwrap();
    let (dirs, segment) =
        (FeedDirs::new(&dir.path().join("s"), &dir.path().join("c"), "f"), Segment { run, seq: 0 });
    dirs.create().unwrap();
    std::fs::write(dirs.part_path(segment, 0, 1), bytes).unwrap();
    let pending = || Listing::find(&dirs.staging, segment).unwrap().unwrap();
    dirs.compress(&pending(), 1).unwrap().then(|| {
        dirs.hash(&pending()).unwrap();
        let path = dirs.completed.join(dirs.publish(&pending()).unwrap().stem().object_name());
        let found = collect(CaptureFile::open(&path).unwrap()).0;
        (found.iter().map(|(it, _)| it.recv_ns).collect(), verify(&path).unwrap().manifest.unwrap())
    })
}

#[test]
fn a_segment_cut_anywhere_or_with_a_hole_is_salvaged_and_says_so() {
    let (sent, run) = (collect(Publisher::new(Plan::new(9))).0, RunId(1_700_000_000_000_000_000));
    let ((bytes, ends), times) =
        (part_of(&sent, run), sent.iter().map(|(it, _)| it.recv_ns).collect::<Vec<_>>());
    let (found, manifest) = salvage(&bytes, run).unwrap();
    assert!(found == times && !manifest.recovered && manifest.losses.is_empty());
    // Every offset of one packet, and a stride through the rest: each salvage syncs several files.
    for len in (ends[3]..=ends[4]).chain((ends[0] - 130..bytes.len() - 4).step_by(211)) {
        let padded = [&bytes[..len], &vec![0; len % 2 * 5000]].concat();
        let whole = ends.iter().filter(|end| padded.get(..**end) == Some(&bytes[..**end])).count();
        let (found, manifest) = salvage(&padded, run).unwrap();
        assert!(found == times[..whole] && manifest.recovered, "{len}");
    }
    assert!(salvage(&bytes[..100], run).is_none());

    let mut holed = bytes.clone();
    holed[part::ALIGN..2 * part::ALIGN].fill(0);
    let (found, manifest) = salvage(&holed, run).unwrap();
    assert_eq!(found, [&times[..3], &times[6..]].concat());
    assert_eq!(
        manifest.losses.iter().map(|it| (it.cause, it.from_ns, it.to_ns)).collect::<Vec<_>>(),
        [(Cause::Blind, times[2], times[6])]
    );
}
