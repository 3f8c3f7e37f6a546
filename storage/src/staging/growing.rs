//! An object that is made from chunks in memory as they are captured. It does no I/O: its owner
//! appends what it gives to the segment's frame file.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;

use dz_wire::Note;
use sha2::{Digest, Sha256};

use super::frame::FrameEncoder;
pub use super::merge::Advance;
use super::merge::{Merge, Next, Opening, Part, common_coverage};
use super::part::{self, Block, Coverage, Packets};
use crate::manifest::Describes;
use crate::{Manifest, ObjectHeader};

type Chunk = Arc<dyn AsRef<[u8]> + Send + Sync>;

pub struct GrowingObject {
    merge: Merge<FrameEncoder<Vec<u8>>>,
    /// By ring.
    parts: Vec<ChunkQueue>,
    given: Digested,
}

#[derive(Default)]
struct Digested {
    hasher: Sha256,
    len: u64,
}

impl Digested {
    fn add(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.len += bytes.len() as u64;
    }
}

impl GrowingObject {
    pub fn new(
        header: ObjectHeader,
        opening: Opening,
        rings: usize,
        level: i32,
    ) -> io::Result<Self> {
        let merge = Merge::new(FrameEncoder::new(Vec::new(), level)?, header, opening)?;
        let parts = (0..rings).map(|_| ChunkQueue::default()).collect();
        Ok(Self { merge, parts, given: Digested::default() })
    }

    /// Takes the ring's next chunk, padding included.
    pub fn push(&mut self, ring: usize, chunk: Chunk) {
        self.parts[ring].chunks.push_back(chunk);
    }

    /// The ring's chunks that are still to come hold nothing from `passed_ns` or before.
    pub fn pass(&mut self, ring: usize, passed_ns: u64) {
        self.parts[ring].passed_ns = passed_ns;
    }

    /// Compresses up to about `bytes_max` of what is in order.
    pub fn advance(&mut self, bytes_max: u64) -> io::Result<Advance> {
        self.merge.run(&mut self.parts, bytes_max)
    }

    pub fn chunks_pushed(&self, ring: usize) -> u64 {
        self.parts[ring].consumed + self.parts[ring].chunks.len() as u64
    }

    /// Those that are wholly compressed.
    pub fn chunks_consumed(&self, ring: usize) -> u64 {
        self.parts[ring].consumed
    }

    /// Every ring's traffic up to this time is compressed.
    pub fn complete_until_ns(&self) -> u64 {
        let reached_ns = self.parts.iter().map(|part| part.reached_ns).max();
        complete_until_ns(reached_ns.unwrap_or(0), self.parts.len())
    }

    /// Of compressed bytes that wait to be taken.
    pub fn output_len(&mut self) -> usize {
        self.merge.writer.out_mut().out.len()
    }

    /// The next bytes of the object. With them, all that was consumed can be decompressed.
    pub fn take_output(&mut self) -> io::Result<Vec<u8>> {
        let encoder = self.merge.writer.out_mut();
        encoder.flush()?;
        let next = Vec::with_capacity(encoder.out.len() * 5 / 4);
        let output = std::mem::replace(&mut encoder.out, next);
        self.given.add(&output);
        Ok(output)
    }

    /// The object's last bytes, and its manifest.
    pub fn finish(mut self) -> io::Result<(Vec<u8>, Manifest)> {
        let stated = Vec::from_iter(self.parts.iter().filter_map(|part| part.coverage));
        self.merge.writer.coverage = common_coverage(&stated, None);
        let (encoder, mut manifest) = self.merge.writer.finish()?;
        let output = encoder.finish()?;
        self.given.add(&output);
        manifest.set_digest((self.given.len, hex::encode(self.given.hasher.finalize())));
        Ok((output, manifest))
    }
}

/// The time up to which a merge that has reached `reached_ns` lacks nothing. A packet can come to
/// its ring a while after its stamp, by when the merge has gone on with another ring's.
pub(super) fn complete_until_ns(reached_ns: u64, rings: usize) -> u64 {
    const STAMP_TO_RING_NS: u64 = 100_000_000;
    reached_ns.saturating_sub(if rings > 1 { STAMP_TO_RING_NS } else { 0 })
}

/// Of the notes, only a watch stands at a time that its ring has passed.
pub(super) fn reached_by(note: &Note) -> u64 {
    if let Note::Watched { at_ns, .. } = note { *at_ns } else { 0 }
}

#[derive(Default)]
struct ChunkQueue {
    chunks: VecDeque<Chunk>,
    /// In the first of them.
    at: usize,
    /// The note there, and the length of its block.
    note: Option<(Note, usize)>,
    consumed: u64,
    passed_ns: u64,
    reached_ns: u64,
    coverage: Option<Coverage>,
    is_closed: bool,
}

impl Part for ChunkQueue {
    fn peek(&mut self) -> io::Result<Next> {
        while let (Some(chunk), None) = (self.chunks.front(), self.note) {
            let unread = &(**chunk).as_ref()[self.at..];
            if unread.is_empty() {
                self.chunks.pop_front();
                (self.at, self.consumed) = (0, self.consumed + 1);
                continue;
            }
            let damaged = || io::Error::new(io::ErrorKind::InvalidData, "a chunk is damaged");
            let (block, len) = part::first_block(unread).ok_or_else(damaged)?;
            match block {
                Block::Packet { recv_ns } => return Ok(Next::Packet { recv_ns }),
                Block::Note(note) => self.note = Some((note, len)),
                Block::Coverage(coverage) => self.coverage = Some(coverage),
                Block::Last => self.is_closed = true,
                _ => {}
            }
            self.at += if self.note.is_none() { len } else { 0 };
        }
        Ok(match self.note {
            Some((note, _)) => Next::Note(note),
            None if self.is_closed => Next::End,
            None => Next::Later { than_ns: self.passed_ns },
        })
    }

    fn take_note(&mut self) {
        if let Some((note, len)) = self.note.take() {
            self.at += len;
            self.reached_ns = self.reached_ns.max(reached_by(&note));
        }
    }

    fn take_packets(&mut self, until_ns: u64) -> Packets<'_> {
        let packets = part::first_packets(&(*self.chunks[0]).as_ref()[self.at..], until_ns);
        self.at += packets.blocks.len();
        self.reached_ns = packets.latest_ns;
        packets
    }
}
