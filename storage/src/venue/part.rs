//! A segment of messages while it is in staging.
//!
//! It is a series of chunks, each after its length and CRC, so that a tail which a crash tore or
//! filled with zeros is never taken for messages. The first chunk is JSON, an empty one closes
//! the part, and those between hold records as the object will.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use dz_wire::Loss;
use fs_err as fs;

use super::{Header, MESSAGE_MAX, Manifest, ObjectWriter, RECORD_HEAD_LEN, Record};
use crate::staging::{FeedDirs, Pending};
use crate::{compressor, durable};

const FRAME_LEN: usize = 8;
/// A chunk is written once it holds this much.
const CHUNK_LEN: usize = 256 << 10;

fn checksum(content: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(&(content.len() as u32).to_le_bytes());
    crc.update(content);
    crc.sum()
}

/// After an error, abandon it: what was flushed before is recovered.
pub struct PartWriter {
    file: fs::File,
    /// Starts with room for its frame.
    chunk: Vec<u8>,
    len: u64,
    taken: u64,
    flushed: u64,
}

impl PartWriter {
    /// `losses` are those since the previous segment.
    pub fn create(path: &Path, header: &Header, losses: &[Loss]) -> io::Result<Self> {
        let (file, chunk) = (fs::File::create(path)?, vec![0; FRAME_LEN]);
        let mut part = Self { file, chunk, len: 0, taken: 0, flushed: 0 };
        serde_json::to_writer(&mut part.chunk, &(header, losses))?;
        part.write_chunk().inspect_err(|_| drop(durable::remove(path)))?;
        path.parent().map(durable::sync_dir).transpose()?;
        Ok(part)
    }

    /// About how large its object is so far, before compression.
    pub fn bytes(&self) -> u64 {
        self.len
    }

    /// Messages that the kernel has not been given, and that an error therefore costs.
    pub fn unflushed(&self) -> u64 {
        self.taken - self.flushed
    }

    /// The message must not exceed [`MESSAGE_MAX`].
    #[inline]
    pub fn message(&mut self, record: Record<'_>) -> io::Result<()> {
        assert!(record.bytes.len() <= MESSAGE_MAX);
        self.chunk.extend(record.head());
        self.chunk.extend_from_slice(record.bytes);
        self.len += (RECORD_HEAD_LEN + record.bytes.len()) as u64;
        self.taken += 1;
        if self.chunk.len() >= CHUNK_LEN { self.write_chunk() } else { Ok(()) }
    }

    /// From here on, what it was given survives a kill.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.unflushed() > 0 { self.write_chunk() } else { Ok(()) }
    }

    /// And a power cut.
    pub fn sync(&mut self) -> io::Result<()> {
        self.flush()?;
        self.file.sync_data()
    }

    pub fn close(&mut self) -> io::Result<()> {
        self.flush()?;
        self.write_chunk()?;
        self.sync()
    }

    fn write_chunk(&mut self) -> io::Result<()> {
        let (frame, content) = self.chunk.split_at_mut(FRAME_LEN);
        let fields = [content.len() as u32, checksum(content)];
        frame.copy_from_slice(fields.map(u32::to_le_bytes).as_flattened());
        self.file.write_all(&self.chunk)?;
        self.chunk.truncate(FRAME_LEN);
        self.flushed = self.taken;
        Ok(())
    }
}

/// False at the end of the file, and at damage.
fn read_chunk(file: &mut impl Read, chunk: &mut Vec<u8>) -> io::Result<bool> {
    let mut take = |len: usize, into: &mut Vec<u8>| {
        into.clear();
        file.by_ref().take(len as u64).read_to_end(into)
    };
    take(FRAME_LEN, chunk)?;
    let ([len, crc], _) = chunk.as_chunks() else { return Ok(false) };
    let (len, crc) = (u32::from_le_bytes(*len) as usize, u32::from_le_bytes(*crc));
    Ok(len <= 4 * MESSAGE_MAX && take(len, chunk)? == len && checksum(chunk) == crc)
}

/// Returns the manifest without its digest, or `None` if the part holds no message.
pub(crate) fn assemble(
    dirs: &FeedDirs,
    pending: &Pending,
    object: &Path,
    level: i32,
) -> io::Result<Option<Manifest>> {
    let part = durable::if_present(fs::File::open(dirs.part_path(pending.segment, 0, 1)))?;
    let (Some(mut part), mut chunk) = (part.map(BufReader::new), Vec::new()) else {
        return Ok(None);
    };
    let start = read_chunk(&mut part, &mut chunk)?.then(|| serde_json::from_slice(&chunk).ok());
    let Some((header, mut losses)): Option<(Header, Vec<Loss>)> = start.flatten() else {
        return Ok(None);
    };
    let mut is_whole = read_chunk(&mut part, &mut chunk)?;
    if !is_whole || chunk.is_empty() {
        return Ok(None);
    }
    let out = BufWriter::with_capacity(128 << 10, compressor(fs::File::create(object)?, level)?);
    let mut writer = ObjectWriter::new(out, header)?;
    while is_whole && !chunk.is_empty() {
        let mut rest = &chunk[..];
        while let Some((head, after)) = rest.split_first_chunk() {
            let (connection, recv_ns, len) = Record::parse_head(head);
            let (bytes, after) = after.split_at(len.min(after.len()));
            writer.message(Record { connection, recv_ns, bytes })?;
            rest = after;
        }
        is_whole = read_chunk(&mut part, &mut chunk)?;
    }
    let (out, manifest) = writer.finish(dirs.chain(pending.segment, !is_whole));
    out.into_inner().map_err(|error| error.into_error())?.finish()?.sync_all()?;
    let previous_run = dirs.chain_end().filter(|_| pending.segment.seq == 0);
    losses.splice(..0, previous_run.map(|end| Loss::blind(end.until_ns, manifest.start_ns)));
    Ok(Some(Manifest { losses, ..manifest }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kind;
    use crate::staging::{Listing, RunId, Segment};
    use crate::venue::Connection;

    #[test]
    fn a_part_cut_anywhere_and_padded_with_zeros_gives_its_whole_chunks_and_says_so() {
        let dir = tempfile::tempdir().unwrap();
        let dirs = FeedDirs { kind: Kind::Upstream, ..FeedDirs::new(dir.path(), dir.path(), "f") };
        dirs.create().unwrap();
        let path = dirs.part_path(Segment { run: RunId(1), seq: 0 }, 0, 1);
        let header = Header::new("f", "s", "r", "e", vec![Connection::stamped_by_us("ws")]);
        let (mut part, mut ends) = (PartWriter::create(&path, &header, &[]).unwrap(), Vec::new());
        for recv_ns in 1..=3 {
            part.message(Record { connection: 0, recv_ns, bytes: b"abc" }).unwrap();
            part.flush().unwrap();
            ends.push(path.metadata().unwrap().len() as usize);
        }
        part.close().unwrap();
        let whole = fs::read(&path).unwrap();
        let pending = Listing::of(&dirs.staging).unwrap().pending.remove(0);
        for len in ends[0] - 30..=whole.len() {
            fs::write(&path, [&whole[..len], &[0; 64][..len % 2 * 64]].concat()).unwrap();
            let made = assemble(&dirs, &pending, &dir.path().join("object"), 1).unwrap();
            let count = ends.iter().filter(|end| **end <= len).count() as u64;
            let expected = (count > 0).then_some((count, len < whole.len()));
            assert_eq!(made.map(|it| (it.message_count, it.recovered)), expected, "{len}");
        }
    }
}
