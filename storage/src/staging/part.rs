//! A part: what one ring captured for one segment.
//!
//! It is a pcapng file written in aligned chunks. Each chunk starts with a marker and ends with
//! padding, both in blocks that other readers skip, so that it can be written with `O_DIRECT`
//! and found again after a hole. Of a segment that is compressed from memory, the file holds only
//! its head and the chunks that were spilled.

use dz_wire::Note;

use super::RunId;
use crate::ObjectHeader;
pub use crate::comment::push_note;
use crate::pcapng::*;
use crate::read::note_in;

/// Types that pcapng sets aside for local use.
const HEADER: u32 = 0x8044_5A01;
const MARKER: u32 = 0x8044_5A02;
const PADDING: u32 = 0x8044_5A03;
const LAST_PADDING: u32 = 0x8044_5A04;
const COVERAGE: u32 = 0x8044_5A05;
const CHUNK_PLACE: u32 = 0x8044_5A06;

pub const ALIGN: usize = 4096;
pub const MARKER_LEN: usize = FRAMING_LEN + 16;
/// Above the largest packet block.
pub const BLOCK_MAX: usize = 68 << 10;
/// Packets are handed on in runs that stay in cache while they are counted and compressed.
const RUN_MAX: usize = 128 << 10;

/// What a part starts with, ahead of its first marker.
pub fn preamble(header: &ObjectHeader) -> Vec<u8> {
    let mut out = Vec::new();
    header.push_to(&mut out, None);
    let mut json = serde_json::to_vec(header).expect("plain data");
    json.resize(json.len().next_multiple_of(4), b' ');
    push_block(&mut out, HEADER, &json, &[]);
    out
}

/// `floor_ns` is a time up to which every ring of the feed is known to be on disk.
pub fn marker(run: RunId, floor_ns: u64) -> [u8; MARKER_LEN] {
    two_numbers(MARKER, [run.0, floor_ns])
}

fn two_numbers(block_type: u32, numbers: [u64; 2]) -> [u8; FRAMING_LEN + 16] {
    let mut out = [0; FRAMING_LEN + 16];
    frame(&mut out, block_type);
    out[8..24].copy_from_slice(numbers.map(u64::to_le_bytes).as_flattened());
    out
}

/// Follows a chunk's marker, so that a reader can tell which chunks a file lacks.
#[derive(Clone, Copy, Debug)]
pub struct ChunkPlace {
    /// From 0 in each part.
    pub number: u64,
    /// The stamp of the ring's latest packet before this chunk.
    pub previous_ns: u64,
}

impl ChunkPlace {
    pub fn encode(self) -> [u8; FRAMING_LEN + 16] {
        two_numbers(CHUNK_PLACE, [self.number, self.previous_ns])
    }
}

/// The time in which a ring was listening for one segment.
#[derive(Clone, Copy, Debug)]
pub struct Coverage {
    pub from_ns: u64,
    pub to_ns: u64,
}

impl Coverage {
    /// A part states it at its start, and again at its end.
    pub fn encode(self) -> [u8; FRAMING_LEN + 16] {
        two_numbers(COVERAGE, [self.from_ns, self.to_ns])
    }
}

/// Pads a chunk of `len` bytes, which must leave [`FRAMING_LEN`] free, and returns its new length.
pub fn pad(chunk: &mut [u8], len: usize, ends_part: bool) -> usize {
    let padded = (len + FRAMING_LEN).next_multiple_of(ALIGN);
    chunk[len..padded].fill(0);
    frame(&mut chunk[len..padded], if ends_part { LAST_PADDING } else { PADDING });
    padded
}

fn frame(block: &mut [u8], block_type: u32) {
    let len = block.len();
    block[..4].copy_from_slice(&block_type.to_le_bytes());
    block[4..8].copy_from_slice(&(len as u32).to_le_bytes());
    block[len - 4..].copy_from_slice(&(len as u32).to_le_bytes());
}

/// One block of a part, or of an object.
pub(super) enum Block {
    Packet {
        recv_ns: u64,
    },
    Note(Note),
    Header(Option<Box<ObjectHeader>>),
    Marker {
        floor_ns: u64,
    },
    Place(ChunkPlace),
    Coverage(Coverage),
    /// It ends a part that was closed in good order.
    Last,
    Other,
}

/// The block that `bytes` starts with, and its length. `None` if it is cut off or damaged.
pub(super) fn first_block(bytes: &[u8]) -> Option<(Block, usize)> {
    let block = whole_block(bytes)?;
    let number = |nth: usize| Order::Little.u64(block, 8 + 8 * nth);
    let kind = match Order::Little.u32(block, 0)? {
        PACKET => Block::Packet { recv_ns: packet_in(block)?.1 },
        STATISTICS => note_in(block, Order::Little).map_or(Block::Other, Block::Note),
        HEADER => Block::Header(serde_json::from_slice(&block[8..block.len() - 4]).ok()),
        MARKER => Block::Marker { floor_ns: number(1)? },
        CHUNK_PLACE => Block::Place(ChunkPlace { number: number(0)?, previous_ns: number(1)? }),
        COVERAGE => Block::Coverage(Coverage { from_ns: number(0)?, to_ns: number(1)? }),
        LAST_PADDING => Block::Last,
        _ => Block::Other,
    };
    Some((kind, block.len()))
}

/// Consecutive packet blocks.
pub(super) struct Packets<'a> {
    pub blocks: &'a [u8],
    /// The stamp of the last.
    pub latest_ns: u64,
}

/// The packet that `bytes` starts with, and those after it that are not later than `until_ns`.
pub(super) fn first_packets(bytes: &[u8], until_ns: u64) -> Packets<'_> {
    let (mut len, mut latest_ns) = (0, 0);
    while let Some((block, recv_ns)) = whole_block(&bytes[len..]).and_then(packet_in) {
        if len > 0 && (recv_ns > until_ns || len >= RUN_MAX) {
            break;
        }
        latest_ns = recv_ns;
        len += block.len();
    }
    Packets { blocks: &bytes[..len], latest_ns }
}

#[inline]
fn whole_block(bytes: &[u8]) -> Option<&[u8]> {
    let len = Order::Little.u32(bytes, 4)?;
    let block =
        bytes.get(..len as usize).filter(|it| (FRAMING_LEN..=BLOCK_MAX).contains(&it.len()))?;
    (Order::Little.u32(block, block.len() - 4)? == len).then_some(block)
}

#[inline]
fn packet_in(block: &[u8]) -> Option<(&[u8], u64)> {
    let view = PacketView::new(block, Order::Little)?;
    (Order::Little.u32(block, 0)? == PACKET && view.interface < 3).then_some((block, view.stamp))
}
