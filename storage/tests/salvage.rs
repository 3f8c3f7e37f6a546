//! An object that was growing from memory when everything stopped.

use std::sync::Arc;

use dz_storage::pcapng::PacketBlock;
use dz_storage::staging::part::{self, ChunkPlace, Coverage};
use dz_storage::staging::{FeedDirs, GrowingObject, Listing, Opening, RunId, Segment};
use dz_storage::{CaptureFile, Manifest, ObjectHeader, Packet, PacketObserver, verify};
use dz_wire::{Flow, PortRole};

const START_NS: u64 = 1_700_000_000_000_000_000;
/// Longer than the margin that a salvage leaves around several rings.
const STEP_NS: u64 = 200_000_000;
const SEGMENT: Segment = Segment { run: RunId(START_NS), seq: 1 };
const COVERAGE: Coverage = Coverage { from_ns: START_NS, to_ns: START_NS };

#[derive(Clone)]
struct Chunk {
    stamps: Vec<u64>,
    bytes: Vec<u8>,
}

fn padded(mut bytes: Vec<u8>, is_last: bool) -> Vec<u8> {
    let len = bytes.len();
    bytes.resize(len + 2 * part::ALIGN, 0);
    let padded = part::pad(&mut bytes, len, is_last);
    bytes[..padded].into()
}

/// Each ring's chunks, of 200 packets in all.
fn capture(rng: &mut fastrand::Rng, rings: usize) -> Vec<Vec<Chunk>> {
    let mut stamps = vec![vec![Vec::new()]; rings];
    for nth in 1..=200 {
        let ring = &mut stamps[rng.usize(..rings)];
        ring.last_mut().unwrap().push(START_NS + nth * STEP_NS);
        ring.extend((rng.u8(..8) == 0).then(Vec::new));
    }
    let encode = |chunks: Vec<Vec<u64>>| {
        let (count, mut previous_ns) = (chunks.len() as u64, 0);
        let chunk = |(number, stamps): (u64, Vec<u64>)| {
            let mut bytes =
                [part::marker(SEGMENT.run, 0), ChunkPlace { number, previous_ns }.encode()]
                    .concat();
            for &recv_ns in &stamps {
                let (body, role) = (&recv_ns.to_le_bytes().repeat(8), PortRole::Mktdata);
                PacketBlock {
                    role,
                    recv_ns,
                    head: &[],
                    body,
                    cut: 0,
                    drops_before: 0,
                    comment: None,
                }
                .push_to(&mut bytes);
                previous_ns = recv_ns;
            }
            Chunk { stamps, bytes: padded(bytes, number + 1 == count) }
        };
        (0..).zip(chunks).map(chunk).collect()
    };
    stamps.into_iter().map(encode).collect()
}

struct Stamps(Vec<u64>);

impl PacketObserver for Stamps {
    fn packet(&mut self, packet: &Packet<'_>) {
        self.0.push(packet.recv_ns);
    }
}

fn publish(dirs: &FeedDirs) -> (Vec<u64>, Manifest) {
    let pending = Listing::find(&dirs.staging, SEGMENT).unwrap().unwrap();
    let path = dirs.completed.join(dirs.publish(&pending).unwrap().stem().object_name());
    let (mut file, mut stamps) = (CaptureFile::open(&path).unwrap(), Stamps(Vec::new()));
    while file.poll_packets(&mut stamps).unwrap() == Flow::More {}
    (stamps.0, verify(&path).unwrap().manifest.unwrap())
}

/// The frame after a write.
struct Written {
    frame: Vec<u8>,
    /// How many of each ring's it holds.
    chunks: Vec<usize>,
}

/// Gives the rings' chunks to an object in a random order, writing after each.
fn grow(rng: &mut fastrand::Rng, rings: &[Vec<Chunk>]) -> (Vec<Written>, Manifest) {
    let (header, opening) = (ObjectHeader::synthetic("ams"), Opening::of(SEGMENT, None));
    let mut object = GrowingObject::new(header, opening, rings.len(), 1).unwrap();
    let (mut frame, mut writes) =
        (Vec::new(), vec![Written { frame: Vec::new(), chunks: vec![0; rings.len()] }]);
    let mut turns = Vec::from_iter((0..rings.len()).flat_map(|ring| vec![ring; rings[ring].len()]));
    rng.shuffle(&mut turns);
    for ring in turns {
        let chunk = &rings[ring][object.chunks_pushed(ring) as usize];
        object.push(ring, Arc::new(chunk.bytes.clone()));
        chunk.stamps.last().inspect(|latest_ns| object.pass(ring, **latest_ns));
        object.advance(u64::MAX).unwrap();
        frame.extend(object.take_output().unwrap());
        let chunks = (0..rings.len()).map(|it| object.chunks_consumed(it) as usize).collect();
        writes.push(Written { frame: frame.clone(), chunks });
    }
    let (rest, manifest) = object.finish().unwrap();
    writes.push(Written {
        frame: [frame, rest].concat(),
        chunks: rings.iter().map(Vec::len).collect(),
    });
    (writes, manifest)
}

#[test]
fn a_frame_torn_anywhere_and_any_spill_give_each_packet_once_or_declare_it() {
    let seed = std::env::var("SEED").map_or_else(|_| fastrand::u64(..), |it| it.parse().unwrap());
    println!("SEED={seed}");
    let (mut rng, header) = (fastrand::Rng::with_seed(seed), ObjectHeader::synthetic("ams"));
    for _ in 0..150 {
        let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let dirs = FeedDirs::new(&dir.path().join("s"), &dir.path().join("c"), "f");
        dirs.create().unwrap();
        let count = rng.usize(1..=3);
        let rings = capture(&mut rng, count);
        let all = Vec::from_iter((1..=200).map(|nth| START_NS + nth * STEP_NS));
        let (writes, manifest) = grow(&mut rng, &rings);
        std::fs::write(dirs.frame_path(SEGMENT), &writes[writes.len() - 1].frame).unwrap();
        dirs.commit_frame(SEGMENT, &manifest).unwrap();
        assert_eq!(publish(&dirs), (all.clone(), manifest));

        // A write was under way. A power cut can also have taken what the rings were told was written.
        let nth = rng.usize(..writes.len() - 1);
        let (Written { frame: whole, chunks: written }, longer) =
            (&writes[nth], &writes[nth + 1].frame);
        std::fs::write(dirs.frame_path(SEGMENT), &longer[..rng.usize(whole.len()..=longer.len())])
            .unwrap();
        let mut on_disk = Vec::new();
        for (ring, chunks) in rings.iter().enumerate() {
            let mut file =
                padded([&part::preamble(&header)[..], &COVERAGE.encode()].concat(), false);
            let (spilled_below, is_whole) = (rng.usize(..=chunks.len()), rng.bool());
            for (number, chunk) in chunks.iter().enumerate() {
                let is_spilled =
                    number < spilled_below && (rng.bool() || (is_whole && number >= written[ring]));
                file.extend(chunk.bytes.iter().filter(|_| is_spilled));
                on_disk
                    .extend(chunk.stamps.iter().filter(|_| is_spilled || number < written[ring]));
            }
            std::fs::write(dirs.part_path(SEGMENT, ring as u16, count as u16), file).unwrap();
        }
        // The next segment got as far as its head.
        let next = Coverage { from_ns: all[199], to_ns: all[199] };
        let head = padded([&part::preamble(&header)[..], &next.encode()].concat(), false);
        std::fs::write(dirs.part_path(Segment { seq: 2, ..SEGMENT }, 0, count as u16), head)
            .unwrap();

        let pending = || Listing::find(&dirs.staging, SEGMENT).unwrap().unwrap();
        assert!(dirs.compress(&pending(), 1).unwrap());
        dirs.hash(&pending()).unwrap();
        let (found, manifest) = publish(&dirs);
        assert!(manifest.recovered && found.windows(2).all(|it| it[0] < it[1]), "{found:?}");
        assert!(on_disk.iter().all(|stamp: &u64| found.contains(stamp)));
        let is_declared =
            |ns: &u64| manifest.losses.iter().any(|it| (it.from_ns..=it.to_ns).contains(ns));
        assert!(
            all.iter().all(|ns| found.contains(ns) || is_declared(ns)),
            "{:?}",
            manifest.losses
        );
    }
}
