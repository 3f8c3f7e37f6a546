//! What is read from disk.

use std::fs;
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};

use dz_analysis::Deriver;
use dz_analysis::loss::Opening;
use dz_schemas::{Origin, Rows};
use dz_storage::durable::unpack;
use dz_storage::ledger::{Entry, Ledger};
use dz_storage::spool::Spool;
use dz_storage::venue::{Connection, Header, ObjectWriter, Reader, Record};
use dz_storage::{CaptureFile, Input, MANIFEST_SUFFIX};
use dz_wire::{Datagram, Source};
use sha2::{Digest, Sha256};

use crate::traffic::deriver;
use crate::{part, split};

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../cli/tests/stored/0.1.0");
const PACKED_MAGIC: &[u8] = b"DZP\x01";

/// Of the files that the first release wrote.
fn stored_paths(dir: &str, suffix: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(Path::new(STORED).join(dir)).unwrap().map(|it| it.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|it| it.to_string_lossy().ends_with(suffix)).collect();
    paths.sort();
    paths
}

fn stored(dir: &str, suffix: &str) -> Vec<Vec<u8>> {
    stored_paths(dir, suffix).iter().map(|it| fs::read(it).unwrap()).collect()
}

/// Any capture file. It gives the same datagrams wherever a read ends, and they can be derived.
pub fn object(input: &[u8]) -> usize {
    let open = |at: usize| {
        let (front, back) = input.split_at(at.max(4).min(input.len()));
        let reader = Cursor::new(front.to_vec()).chain(Cursor::new(back.to_vec()));
        CaptureFile::from_reader(Path::new("input"), reader).unwrap()
    };
    let stamps = |at| {
        let mut stamps = Vec::new();
        open(at).drain(&mut |it: &Datagram| stamps.push(it.recv_ns)).ok().map(|()| stamps)
    };
    let whole = stamps(input.len());
    assert_eq!(whole, stamps(input.len() / 3));

    let (mut deriver, opening) = (deriver(), Opening { complete: true, ..Default::default() });
    let mut deriving = deriver.open(&opening, Origin::default(), |_| ());
    assert_eq!(open(input.len()).drain(&mut deriving).is_ok(), whole.is_some());
    deriving.close();
    deriver.finish(|_| ());
    whole.map_or(0, |it| it.len())
}

pub fn object_seeds() -> Vec<Vec<u8>> {
    let mut seeds = stored("completed/mbp", ".zst");
    let plain: Vec<_> = seeds.iter().map(|it| zstd::decode_all(&it[..]).unwrap()).collect();
    seeds.extend(plain);
    seeds
}

/// The manifest of a sound object.
pub fn manifest(input: &[u8]) -> usize {
    let (dir, sound) = (tempfile::tempdir().unwrap(), &stored_paths("completed/mbp", ".zst")[1]);
    let object = dir.path().join(sound.file_name().unwrap());
    std::os::unix::fs::symlink(sound, &object).unwrap();
    fs::write(dz_storage::manifest_path(&object).unwrap(), input).unwrap();
    let Ok(found) = Input::of(&object) else { return 0 };
    std::hint::black_box((found.order(), found.chain(), found.manifest.map(|it| it.span_ns())));
    dz_storage::verify(&object).map_or(0, |it| it.packets as usize)
}

pub fn manifest_seeds() -> Vec<Vec<u8>> {
    vec![stored("completed/mbp", MANIFEST_SUFFIX).remove(1)]
}

/// A venue object. What is accepted of it is written again byte for byte.
pub fn venue(input: &[u8]) -> usize {
    let compressed = input.starts_with(&[0x28, 0xB5]);
    let name = Path::new(if compressed { "input.zst" } else { "input" });
    let Ok(mut reader) = Reader::new(name, Cursor::new(input.to_vec())) else { return 0 };
    let header = Header { connections: reader.connections().into(), ..Default::default() };
    let mut again = Vec::new();
    let mut writer = ObjectWriter::new(&mut again, header).unwrap();
    while let Ok(Some(record)) = reader.next_record() {
        writer.message(record).unwrap();
    }
    if !compressed {
        assert!(input.starts_with(&again));
        assert_eq!(reader.next_record().is_ok(), input.len() == again.len());
    }
    reader.messages_read() as usize
}

pub fn venue_seeds() -> Vec<Vec<u8>> {
    let connections = ["ws", "rest"].map(Connection::stamped_by_us).into();
    let mut plain = Vec::new();
    let header = Header { connections, ..Default::default() };
    let mut writer = ObjectWriter::new(&mut plain, header).unwrap();
    for connection in [0, 1, 0] {
        writer.message(Record { connection, recv_ns: 1 << 60, bytes: b"{}" }).unwrap();
    }
    vec![zstd::encode_all(&plain[..], 1).unwrap(), plain]
}

/// A window's sections, given their checksums so that they are parsed. One with an odd tag goes
/// into the file as it is.
pub fn spool(input: &[u8]) -> usize {
    let (dir, mut file) = (tempfile::tempdir().unwrap(), Vec::new());
    for (tag, bytes) in split(input).take(16) {
        if tag % 2 == 0 {
            let packed = [PACKED_MAGIC, &zstd::bulk::compress(bytes, -7).unwrap()].concat();
            file.extend((packed.len() as u64).to_le_bytes().into_iter().chain(packed));
        } else {
            file.extend(bytes);
        }
    }
    file.extend(Sha256::digest(&file));
    fs::write(dir.path().join(format!("window-{:020}-{:016x}.dzw", 1, 1)), file).unwrap();
    let (spool, state) = Spool::open(dir.path(), 1 << 20).unwrap();
    let states = state.and_then(|it| unpack::<Deriver>(&it).ok()).into_iter().count();
    let sections = spool.windows().next().unwrap().read().map_or(Vec::new(), |it| it.1);
    states + sections.iter().filter_map(|it| unpack::<Rows>(it).ok()).count()
}

pub fn spool_seeds() -> Vec<Vec<u8>> {
    let (spool, _) = Spool::open(&Path::new(STORED).join("spool/mbp"), 0).unwrap();
    let plain = |it: &Vec<u8>| part(0, &zstd::decode_all(&it[PACKED_MAGIC.len()..]).unwrap());
    let windows = spool.windows().map(|window| {
        let (head, sections) = window.read().unwrap();
        let head = dz_storage::durable::pack(&head).unwrap();
        [head].iter().chain(&sections).flat_map(plain).collect()
    });
    windows.collect()
}

/// A ledger. Whatever it held, appending and compacting lose no entry.
pub fn ledger(input: &[u8]) -> usize {
    let dir = tempfile::tempdir().unwrap();
    let (path, added) = (dir.path().join("ledger"), Entry::new("added", "00", "feed"));
    let ids = |ledger: &Ledger| {
        ledger.entries().map(Entry::id).collect::<std::collections::BTreeSet<_>>()
    };
    fs::write(&path, input).unwrap();
    let mut ledger = Ledger::open(&path).unwrap();
    ledger.append(&[added]).unwrap();
    let expected = ids(&ledger);
    for _ in 0..2 {
        drop(ledger);
        ledger = Ledger::open(&path).unwrap();
        assert_eq!(ids(&ledger), expected);
        ledger.compact(|_| true).unwrap();
    }
    expected.len() - 1
}

pub fn ledger_seeds() -> Vec<Vec<u8>> {
    stored("", ".jsonl")
}
