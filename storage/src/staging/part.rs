//! A part: what one ring captured for one segment.
//!
//! It is a pcapng file written in aligned chunks. Each chunk starts with a marker and ends with
//! padding, both in blocks that other readers skip, so that it can be written with `O_DIRECT`
//! and found again after a hole.

use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use dz_wire::{Cause, Loss, Note, SpanKey};
use memmap2::{Advice, MmapMut};
use nix::fcntl::OFlag;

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

pub const ALIGN: usize = 4096;
pub const MARKER_LEN: usize = FRAMING_LEN + 16;
/// Above the largest packet block.
pub const BLOCK_MAX: usize = 68 << 10;
const READ_LEN: usize = (4 << 20) - BLOCK_MAX;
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
    let mut out = [0; MARKER_LEN];
    frame(&mut out, MARKER);
    out[8..16].copy_from_slice(&run.0.to_le_bytes());
    out[16..24].copy_from_slice(&floor_ns.to_le_bytes());
    out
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
        let mut out = [0; FRAMING_LEN + 16];
        frame(&mut out, COVERAGE);
        out[8..16].copy_from_slice(&self.from_ns.to_le_bytes());
        out[16..24].copy_from_slice(&self.to_ns.to_le_bytes());
        out
    }

    fn decode(block: &[u8]) -> Option<Self> {
        Some(Self { from_ns: Order::Little.u64(block, 8)?, to_ns: Order::Little.u64(block, 16)? })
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

/// What a [`PartReader`] has next.
#[derive(Clone, Copy, Debug)]
pub(super) enum Next {
    Packet { recv_ns: u64 },
    Note(Note),
    End,
}

/// Reads every whole block of a part, and says where some are missing.
pub(super) struct PartReader {
    file: std::fs::File,
    run: RunId,
    ring: u16,
    /// Room for a block that straddles two reads, then the aligned area that is read into.
    buffer: MmapMut,
    unread: Range<usize>,
    /// Of the next read; `None` after the end of the file.
    offset: Option<u64>,
    /// A hole was stepped over, and ends at the next packet or note.
    hole_from_ns: Option<u64>,
    next: Option<Next>,
    pub header: Option<ObjectHeader>,
    pub latest_ns: Option<u64>,
    pub floor_ns: u64,
    /// Unset in the parts of release 0.1.0.
    pub coverage: Option<Coverage>,
    pub closed: bool,
    pub had_hole: bool,
}

impl PartReader {
    pub fn open(path: &Path, run: RunId, ring: u16) -> io::Result<Self> {
        // Capture wrote it past the page cache, and it is read once: caching would only cost.
        let direct = OFlag::O_DIRECT.bits();
        let file = std::fs::OpenOptions::new().read(true).custom_flags(direct).open(path);
        let file = file.or_else(|_| fs_err::File::open(path).map(Into::into))?;
        let buffer = MmapMut::map_anon(BLOCK_MAX + READ_LEN)?;
        if file.metadata()?.len() >= READ_LEN as u64 {
            let _ = buffer.advise(Advice::HugePage);
        }
        Ok(Self {
            file,
            run,
            ring,
            buffer,
            unread: 0..0,
            offset: Some(0),
            hole_from_ns: None,
            next: None,
            header: None,
            latest_ns: None,
            floor_ns: 0,
            coverage: None,
            closed: false,
            had_hole: false,
        })
    }

    pub fn peek(&mut self) -> io::Result<Next> {
        while self.next.is_none() {
            self.next = self.step()?;
        }
        Ok(self.next.expect("just found"))
    }

    /// Consumes the note that was peeked.
    pub fn take_note(&mut self) {
        self.next = None;
    }

    /// Consumes the packet that was peeked, and those after it that are not later than `until_ns`.
    pub fn take_packets(&mut self, until_ns: u64) -> &[u8] {
        self.next = None;
        let start = self.unread.start;
        let bytes = &self.buffer[self.unread.clone()];
        let mut len = 0;
        while let Some((block, recv_ns)) = whole_block(&bytes[len..]).and_then(packet_in) {
            if len > 0 && (recv_ns > until_ns || len >= RUN_MAX) {
                break;
            }
            self.latest_ns = Some(recv_ns);
            len += block.len();
        }
        self.unread.start += len;
        &self.buffer[start..start + len]
    }

    /// Looks at one block. `None` if that was not enough to know what is next.
    fn step(&mut self) -> io::Result<Option<Next>> {
        if self.unread.len() < BLOCK_MAX {
            self.refill()?;
        }
        let Some(block) = whole_block(&self.buffer[self.unread.clone()]) else {
            return self.step_over_hole();
        };
        let block_type = Order::Little.u32(block, 0);
        let next = match (packet_in(block), block_type) {
            (Some((_, recv_ns)), _) => Some(Next::Packet { recv_ns }),
            (None, Some(PACKET)) => return self.step_over_hole(),
            (None, Some(STATISTICS)) => note_in(block, Order::Little).map(Next::Note),
            _ => None,
        };
        if let Some((to_ns, from_ns)) = next.and_then(Next::at_ns).zip(self.hole_from_ns) {
            self.hole_from_ns = None;
            let loss = Loss::blind(from_ns, to_ns);
            return Ok(Some(Next::Note(Note::Loss { ring: self.ring, loss })));
        }
        match block_type {
            Some(PACKET) => return Ok(next),
            Some(HEADER) => self.header = serde_json::from_slice(&block[8..block.len() - 4]).ok(),
            Some(MARKER) => self.floor_ns = Order::Little.u64(block, 16).unwrap_or(0),
            Some(COVERAGE) => self.coverage = Coverage::decode(block),
            Some(LAST_PADDING) => self.closed = true,
            _ => {}
        }
        self.latest_ns = self.latest_ns.or(next.and_then(Next::at_ns));
        self.unread.start += block.len();
        Ok(next)
    }

    /// Moves to the next chunk that reached the disk, if any did.
    fn step_over_hole(&mut self) -> io::Result<Option<Next>> {
        let wanted = marker(self.run, 0);
        loop {
            self.unread.start =
                (self.unread.start + 1).next_multiple_of(ALIGN).min(self.unread.end);
            if self.unread.is_empty() && !self.refill()? {
                return Ok(Some(Next::End));
            }
            if self.buffer[self.unread.clone()].starts_with(&wanted[..16]) {
                let at_ns = self.latest_ns.unwrap_or(self.floor_ns.max(self.run.0));
                self.hole_from_ns = Some(at_ns);
                self.had_hole = true;
                let key = SpanKey { ring: self.ring, cause: Cause::Blind, role: None };
                return Ok(Some(Next::Note(Note::Opens { key, at_ns })));
            }
        }
    }

    fn refill(&mut self) -> io::Result<bool> {
        let Some(offset) = self.offset else { return Ok(false) };
        let start = BLOCK_MAX - self.unread.len();
        self.buffer.copy_within(self.unread.clone(), start);
        let read = self.file.read_at(&mut self.buffer[BLOCK_MAX..], offset)?;
        self.unread = start..BLOCK_MAX + read;
        self.offset = (read > 0 && read % ALIGN == 0).then_some(offset + read as u64);
        Ok(read > 0)
    }
}

impl Next {
    pub fn at_ns(self) -> Option<u64> {
        match self {
            Self::Packet { recv_ns } => Some(recv_ns),
            Self::Note(note) => Some(note.at_ns()),
            Self::End => None,
        }
    }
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
