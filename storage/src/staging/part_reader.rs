//! Reads every whole block of a part's file or of a torn frame, and says where some are missing.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use dz_wire::{Cause, Loss, Note, SpanKey};
use memmap2::{Advice, MmapMut};
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::Segment;
use super::merge::{Next, Part};
use super::part::{self, ALIGN, BLOCK_MAX, Block, Coverage, Packets};
use crate::ObjectHeader;

const READ_LEN: usize = (4 << 20) - BLOCK_MAX;

enum Source {
    Part { file: File, offset: u64 },
    Frame(zstd::Decoder<'static, BufReader<File>>),
    Ended,
}

/// Some of the part is missing, up to its next packet or note.
#[derive(Clone, Copy)]
struct Hole {
    /// What is missing reaches at least this far.
    until_ns: u64,
    /// Where it begins, once the note that opens it has been taken.
    opened_ns: Option<u64>,
}

pub(super) struct PartReader {
    source: Source,
    segment: Segment,
    ring: u16,
    /// Room for a block that straddles two reads, then the aligned area that is read into.
    buffer: MmapMut,
    unread: Range<usize>,
    /// What `unread` starts with, and the length of its block.
    next: Option<(Next, usize)>,
    hole: Option<Hole>,
    next_chunk: u64,
    /// Nothing before this is missing, but for the holes that were declared.
    pub latest_ns: Option<u64>,
    pub header: Option<ObjectHeader>,
    pub floor_ns: u64,
    /// Unset in the parts of release 0.1.0.
    pub coverage: Option<Coverage>,
    pub closed: bool,
    pub had_hole: bool,
}

impl PartReader {
    pub fn open(path: &Path, segment: Segment, ring: u16) -> io::Result<Self> {
        // Capture wrote it past the page cache, and it is read once: caching would only cost.
        let file = File::options().read(true).custom_flags(OFlag::O_DIRECT.bits()).open(path);
        let file = file.or_else(|_| fs_err::File::open(path).map(Into::into))?;
        let is_long = file.metadata()?.len() >= READ_LEN as u64;
        let reader = Self::of(Source::Part { file, offset: 0 }, segment, ring)?;
        if is_long {
            let _ = reader.buffer.advise(Advice::HugePage);
        }
        Ok(reader)
    }

    /// The blocks of an object that was never finished, up to the first that is not whole.
    pub fn open_frame(path: &Path, segment: Segment) -> io::Result<Self> {
        let decoder = zstd::Decoder::new(fs_err::File::open(path)?.into())?;
        Self::of(Source::Frame(decoder), segment, 0)
    }

    fn of(source: Source, segment: Segment, ring: u16) -> io::Result<Self> {
        Ok(Self {
            source,
            segment,
            ring,
            buffer: MmapMut::map_anon(BLOCK_MAX + READ_LEN)?,
            unread: 0..0,
            next: None,
            hole: None,
            next_chunk: 0,
            latest_ns: None,
            header: None,
            floor_ns: 0,
            coverage: None,
            closed: false,
            had_hole: false,
        })
    }

    /// When the part's next loss would begin.
    pub fn whole_until_ns(&self) -> u64 {
        // A run's first segment also answers for the time before it was opened.
        let stated = self.coverage.filter(|_| self.segment.seq > 0);
        let began_ns = stated.map_or(self.segment.run.0, |it| it.from_ns);
        self.latest_ns.unwrap_or(self.floor_ns.max(began_ns))
    }

    /// The next packet or note that the file has, whatever it lacks before that.
    pub fn peek_stored(&mut self) -> io::Result<(Next, &[u8])> {
        let (next, len) = loop {
            match self.next {
                Some(next) => break next,
                None => self.next = self.step()?,
            }
        };
        Ok((next, &self.buffer[self.unread.clone()][..len]))
    }

    /// Passes over that, since the frame has it and all that came before it.
    pub fn skip_stored(&mut self) {
        self.unread.start += self.next.take().map_or(0, |(_, len)| len);
        self.hole = None;
    }

    /// Looks at one block. `None` if that was not enough to know what is next.
    fn step(&mut self) -> io::Result<Option<(Next, usize)>> {
        if self.unread.len() < BLOCK_MAX {
            self.refill()?;
        }
        let Some((block, len)) = part::first_block(&self.buffer[self.unread.clone()]) else {
            return Ok((!self.step_over_hole()?).then_some((Next::End, 0)));
        };
        match block {
            Block::Packet { recv_ns } => return Ok(Some((Next::Packet { recv_ns }, len))),
            Block::Note(note) => return Ok(Some((Next::Note(note), len))),
            Block::Header(header) => self.header = header.map(|it| *it),
            Block::Marker { floor_ns } => self.floor_ns = floor_ns,
            Block::Place(place) => {
                if std::mem::replace(&mut self.next_chunk, place.number + 1) != place.number {
                    self.found_hole(place.previous_ns);
                }
            }
            Block::Coverage(coverage) => self.coverage = Some(coverage),
            Block::Last => self.closed = true,
            Block::Other => {}
        }
        self.unread.start += len;
        Ok(None)
    }

    fn found_hole(&mut self, until_ns: u64) {
        (self.hole, self.had_hole) = (Some(Hole { until_ns, opened_ns: None }), true);
    }

    /// Moves to the next chunk that reached the disk. False if none did.
    fn step_over_hole(&mut self) -> io::Result<bool> {
        let wanted = part::marker(self.segment.run, 0);
        loop {
            self.unread.start =
                (self.unread.start + 1).next_multiple_of(ALIGN).min(self.unread.end);
            if self.unread.is_empty() && !self.refill()? {
                return Ok(false);
            }
            if self.buffer[self.unread.clone()].starts_with(&wanted[..16]) {
                self.found_hole(0);
                return Ok(true);
            }
        }
    }

    fn refill(&mut self) -> io::Result<bool> {
        if matches!(self.source, Source::Ended) {
            return Ok(false);
        }
        let start = BLOCK_MAX - self.unread.len();
        self.buffer.copy_within(self.unread.clone(), start);
        let read = self.source.read(&mut self.buffer[BLOCK_MAX..])?;
        self.unread = start..BLOCK_MAX + read;
        Ok(read > 0)
    }
}

impl Source {
    /// Fills `buffer`, or ends.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            let (outcome, is_last) = match self {
                Self::Part { file, offset } => {
                    let read = read_at(file, &mut buffer[filled..], *offset)?;
                    *offset += read as u64;
                    (read, !read.is_multiple_of(ALIGN))
                }
                Self::Frame(decoder) => match decoder.read(&mut buffer[filled..]) {
                    Ok(read) => (read, false),
                    Err(error) if error.raw_os_error().is_some() => return Err(error),
                    // The frame is torn here.
                    Err(_) => (0, true),
                },
                Self::Ended => break,
            };
            filled += outcome;
            if outcome == 0 || is_last {
                *self = Self::Ended;
            }
        }
        Ok(filled)
    }
}

fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    match file.read_at(buffer, offset) {
        // The device's sectors are larger than these reads are aligned to.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            fcntl(file, FcntlArg::F_SETFL(OFlag::empty()))?;
            file.read_at(buffer, offset)
        }
        outcome => outcome,
    }
}

impl Part for PartReader {
    fn peek(&mut self) -> io::Result<Next> {
        let (stored, _) = self.peek_stored()?;
        let Some(Hole { until_ns, opened_ns }) = self.hole else { return Ok(stored) };
        let covered_ns = self.coverage.map_or(0, |it| it.to_ns);
        let to_ns = stored.at_ns().unwrap_or(covered_ns).max(until_ns);
        Ok(Next::Note(match opened_ns {
            None => blind_from(self.ring, self.whole_until_ns()),
            Some(from_ns) => Note::Loss { ring: self.ring, loss: Loss::blind(from_ns, to_ns) },
        }))
    }

    fn take_note(&mut self) {
        let whole_until_ns = self.whole_until_ns();
        match &mut self.hole {
            Some(Hole { opened_ns: opened_ns @ None, .. }) => *opened_ns = Some(whole_until_ns),
            Some(_) => self.hole = None,
            None => {
                self.latest_ns = self.latest_ns.or(self.next.and_then(|(next, _)| next.at_ns()));
                self.skip_stored();
            }
        }
    }

    fn take_packets(&mut self, until_ns: u64) -> Packets<'_> {
        let packets = part::first_packets(&self.buffer[self.unread.clone()], until_ns);
        self.unread.start += packets.blocks.len();
        (self.next, self.latest_ns) = (None, Some(packets.latest_ns));
        packets
    }
}

pub(super) fn blind_from(ring: u16, at_ns: u64) -> Note {
    Note::Opens { key: SpanKey { ring, cause: Cause::Blind, role: None }, at_ns }
}
