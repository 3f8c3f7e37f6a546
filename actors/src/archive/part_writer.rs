//! Copies one ring's packets into its parts, once, and queues them for io_uring.

use std::collections::VecDeque;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::time::{Duration, Instant};

use dz_runtime::append::Appender;
use dz_storage::pcapng::FRAMING_LEN;
use dz_storage::staging::Segment;
use dz_storage::staging::part::{self, Coverage};
use dz_storage::{Framing, ObjectHeader};
use dz_wire::{Cause, Note, SpanKey};

use super::{Archive, Cuts, FeedArchive};
use crate::capture::{Captured, Drained, Full, LINGER, Now, Output, Sink};

/// Rides out a slow write. Each ring has the first, and a share of the second. Pages are touched
/// only as far as the disk has fallen behind.
const MEMORY: (usize, usize) = (6 << 20, 44 << 20);
/// The shortest holds a preamble and the largest packet.
const CHUNK_LENGTHS: std::ops::Range<usize> = 96 << 10..2 << 20;
/// Well within the 250 ms that a kill may cost. Each flush is a write, and is padded.
const FLUSH_AFTER: Duration = Duration::from_millis(100);
/// A file whose writes fail for this long, other than for want of space, is given up for a new one.
const ABANDON_AFTER: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct WriterReport {
    pub failures: AtomicU64,
    /// The error that writes are failing with, or 0.
    pub errno: AtomicI32,
    /// Queued work has made no durable progress for two seconds.
    pub stalled: AtomicBool,
    /// The filesystem refused `O_DIRECT`.
    pub buffered: AtomicBool,
}

pub(crate) struct PartWriter<'a> {
    archive: &'a Archive,
    feed: &'a FeedArchive,
    ring: usize,
    header: &'a mut ObjectHeader,
    appender: Appender,
    /// Bytes used of the current chunk; 0 if there is none.
    len: usize,
    /// A packet that would take `len` past this, or is later than `end_ns`, takes the slow path.
    room: usize,
    end_ns: u64,
    segment: u64,
    /// When the segment's part was created.
    opened: Option<Instant>,
    /// A packet has taken the slow path into the part. Until then its size does not end it, or a
    /// limit below the preamble's length would make empty objects without end.
    may_be_full: bool,
    /// The part's size without the current chunk, and without padding.
    earlier_bytes: u64,
    chunk_started: Instant,
    /// When the segment was first seen to be cut.
    cut_seen: Option<Instant>,
    latest_ns: u64,
    /// Where the time that this segment covers begins.
    covers_from_ns: u64,
    /// When the tap last said that it was listening.
    listened_ns: u64,
    /// Repeated at the start of each part, so that every object stands alone.
    open_spans: Vec<(SpanKey, u64)>,
    /// The latest [`Note::Watched`], repeated likewise.
    watched: Option<Note>,
    /// Segments whose close is queued.
    closing: VecDeque<u64>,
    seen: Seen,
    now: Now,
    scratch: Vec<u8>,
}

/// The appender's progress as last passed on.
struct Seen {
    files_closed: u64,
    failures: u64,
    synced_mark: u64,
    moved_at: Instant,
}

impl<'a> PartWriter<'a> {
    /// `header` outlives the writer, since only a new attachment would state it again.
    pub fn new(
        archive: &'a Archive,
        feed: usize,
        ring: usize,
        header: &'a mut ObjectHeader,
    ) -> io::Result<Self> {
        let (feed, now) = (&archive.feeds[feed], Now::read());
        let rings: usize = archive.feeds.iter().map(|feed| feed.writers.len()).sum();
        let memory = (MEMORY.0 + MEMORY.1 / rings).next_multiple_of(CHUNK_LENGTHS.end);
        Ok(Self {
            archive,
            feed,
            ring,
            header,
            appender: Appender::new(memory, CHUNK_LENGTHS)?,
            len: 0,
            room: 0,
            end_ns: u64::MAX,
            segment: 0,
            opened: None,
            may_be_full: false,
            earlier_bytes: 0,
            chunk_started: now.instant,
            cut_seen: None,
            latest_ns: 0,
            covers_from_ns: now.wall_ns,
            listened_ns: now.wall_ns,
            open_spans: Vec::new(),
            watched: None,
            closing: VecDeque::new(),
            seen: Seen { files_closed: 0, failures: 0, synced_mark: 0, moved_at: now.instant },
            now,
            scratch: Vec::with_capacity(512),
        })
    }

    fn cuts(&self) -> &'a Cuts {
        &self.feed.cuts
    }

    /// Leaves whatever this ring had open to be salvaged, and moves to a new segment. Returns the
    /// time from which its packets may be lost.
    pub fn start_afresh(&mut self) -> u64 {
        self.cuts().cut_if_used(self.now.wall_ns);
        (self.segment, self.opened, self.cut_seen) = (self.cuts().newest(), None, None);
        (self.len, self.room, self.earlier_bytes) = (0, 0, 0);
        self.covers_from_ns = self.now.wall_ns;
        self.cuts().rings[self.ring].durable_ns.load(Relaxed)
    }

    fn bytes(&self) -> u64 {
        self.earlier_bytes + self.len as u64
    }

    /// What the segment can still take; `None` once it is cut, when only time decides.
    fn bytes_left(&self) -> Option<u64> {
        let used = self.bytes() + self.cuts().bytes_of_others(self.ring, self.segment);
        let left = self.cuts().size_limit.load(Relaxed).saturating_sub(used);
        (self.cuts().newest() == self.segment).then_some(left)
    }

    fn set_limits(&mut self) {
        let in_chunk = if self.len == 0 { 0 } else { self.appender.region().len() - FRAMING_LEN };
        let in_segment =
            self.bytes_left().map_or(usize::MAX, |left| self.len.saturating_add(left as usize));
        self.room = in_chunk.min(in_segment);
        self.end_ns = self.cuts().end_ns(self.segment).unwrap_or(u64::MAX);
    }

    /// Makes room for `len` more bytes, in the segment that a packet stamped `recv_ns` belongs to.
    #[cold]
    fn prepare(&mut self, len: usize, recv_ns: Option<u64>) -> Result<(), Full> {
        self.room = 0;
        if let Some(recv_ns) = recv_ns {
            self.cut_if_full()?;
            while self.cuts().end_ns(self.segment).is_some_and(|end_ns| recv_ns > end_ns) {
                self.close_part()?;
            }
        }
        if self.len > 0 && self.len + len + FRAMING_LEN > self.appender.region().len() {
            self.flush(false);
        }
        self.start_chunk()?;
        self.may_be_full |= recv_ns.is_some();
        self.set_limits();
        Ok(())
    }

    fn cut_if_full(&mut self) -> Result<(), Full> {
        if self.opened.is_some() && self.may_be_full && self.bytes_left() == Some(0) {
            // With no other ring to wait for, the cut is here, whatever the stamps do.
            let alone = self.cuts().rings.len() == 1;
            self.cuts().cut(self.segment, if alone { 0 } else { self.latest_ns });
            if alone {
                self.close_part()?;
            }
        }
        Ok(())
    }

    fn start_chunk(&mut self) -> Result<(), Full> {
        if self.len > 0 {
            return Ok(());
        }
        self.appender.claim().then_some(()).ok_or(Full)?;
        self.chunk_started = self.now.instant;
        let mut start = Vec::new();
        if self.opened.is_none() {
            let segment = Segment { run: self.archive.run, seq: self.segment };
            let path =
                self.feed.dirs.part_path(segment, self.ring as u16, self.cuts().rings.len() as u16);
            self.appender.create(path).map_err(|_| Full)?;
            self.opened = Some(self.now.instant);
            self.may_be_full = false;
            self.cuts().mark_used(self.segment);
            start = part::preamble(self.header);
            let from_ns = self.covers_from_ns;
            start.extend(Coverage { from_ns, to_ns: from_ns }.encode());
            for &(key, at_ns) in &self.open_spans {
                part::push_note(&mut start, &Note::Opens { key, at_ns });
            }
            self.watched.inspect(|note| part::push_note(&mut start, note));
        }
        self.put(&start);
        self.put(&part::marker(self.archive.run, self.cuts().floor_ns()));
        Ok(())
    }

    fn put(&mut self, bytes: &[u8]) {
        self.appender.region()[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    fn flush(&mut self, ends_part: bool) {
        let padded = part::pad(self.appender.region(), self.len, ends_part);
        self.appender.write(padded, self.latest_ns);
        self.earlier_bytes += (self.len - part::MARKER_LEN) as u64;
        (self.len, self.room) = (0, 0);
    }

    /// Up to the cut, but not into blind time that only a later object will list as a loss.
    fn coverage(&self) -> Coverage {
        let cut_ns = self.cuts().end_ns(self.segment).unwrap_or(0).max(self.covers_from_ns);
        let blind = self.open_spans.iter().filter(|(key, _)| key.cause == Cause::Blind);
        let to_ns = blind.map(|(_, at_ns)| *at_ns).fold(cut_ns.min(self.listened_ns), u64::min);
        Coverage { from_ns: self.covers_from_ns, to_ns }
    }

    /// A ring with nothing for the segment still writes its part, so a missing one means a crash.
    fn close_part(&mut self) -> Result<(), Full> {
        let coverage = self.coverage();
        let block = coverage.encode();
        self.prepare(block.len(), None)?;
        self.put(&block);
        self.flush(true);
        // A stamp in the future is from before the clock stepped back.
        self.covers_from_ns = coverage.to_ns.max(self.latest_ns.min(dz_runtime::wall_ns()));
        self.appender.close();
        self.closing.push_back(self.segment);
        (self.segment, self.opened, self.cut_seen, self.earlier_bytes) =
            (self.segment + 1, None, None, 0);
        Ok(())
    }

    fn follow_cuts(&mut self, drained: Drained) -> Result<(), Full> {
        self.cut_if_full()?;
        let Now { instant, wall_ns } = self.now;
        let age = self.opened.map(|opened| instant - opened);
        if age.is_some_and(|age| age >= self.archive.settings.rotate_interval) {
            self.cuts().cut(self.segment, wall_ns);
        }
        // No later packet has shown that the cut is passed, so time must.
        while let Some(end_ns) = self.cuts().end_ns(self.segment) {
            let waited = instant - *self.cut_seen.get_or_insert(instant) >= LINGER;
            if drained != Drained::Empty || !(waited || wall_ns > end_ns + LINGER.as_nanos() as u64)
            {
                break;
            }
            self.close_part()?;
        }
        Ok(())
    }

    /// Tells the other rings, the rotator and the metrics how far this ring has got.
    fn share(&mut self, drained: Drained) {
        let (share, report) = (&self.cuts().rings[self.ring], &self.feed.writers[self.ring]);
        let progress = self.appender.progress();
        share.segment.store(self.segment, Relaxed);
        share.bytes.store(self.bytes(), Relaxed);
        share.latest_ns.store(self.latest_ns, Relaxed);
        if drained == Drained::Empty && self.len == 0 && self.appender.is_settled() {
            share.durable_ns.store(self.now.wall_ns - LINGER.as_nanos() as u64, Relaxed);
        } else if progress.synced_mark != self.seen.synced_mark {
            share.durable_ns.fetch_max(progress.synced_mark, Relaxed);
        }
        if progress.synced_mark != self.seen.synced_mark || !self.appender.has_queued_work() {
            (self.seen.synced_mark, self.seen.moved_at) = (progress.synced_mark, self.now.instant);
        }

        self.closing.drain(..(progress.files_closed - self.seen.files_closed) as usize);
        self.seen.files_closed = progress.files_closed;
        let closed_below = self.closing.front().copied().unwrap_or(self.segment);
        let failed = std::mem::replace(&mut self.seen.failures, progress.failures);
        report.failures.fetch_add(progress.failures - failed, Relaxed);
        let errno =
            progress.failing.as_ref().and_then(|(error, _)| error.raw_os_error()).unwrap_or(0);
        report
            .stalled
            .store(self.now.instant - self.seen.moved_at > Duration::from_secs(2), Relaxed);
        report.buffered.store(progress.buffered, Relaxed);
        // Release: the rotator must find the files as they were closed.
        let sealed = share.closed_below.swap(closed_below, Release) != closed_below;
        if report.errno.swap(errno, Relaxed) != errno || sealed {
            self.archive.wake_rotator();
        }
    }

    fn is_hopeless(&self) -> bool {
        let lasting = |(error, since): &(io::Error, Instant)| {
            let no_space =
                matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
            !no_space && self.now.instant >= *since + ABANDON_AFTER
        };
        self.appender.has_file() && self.appender.progress().failing.as_ref().is_some_and(lasting)
    }
}

impl Sink for PartWriter<'_> {
    #[inline(always)]
    fn packet(&mut self, packet: &Captured<'_>) -> Result<(), Full> {
        let (block, len) = (&packet.block, packet.block.encoded_len());
        if self.len + len > self.room || block.recv_ns > self.end_ns {
            self.prepare(len, Some(block.recv_ns))?;
        }
        block.encode(&mut self.appender.region()[self.len..][..len]);
        (self.len, self.latest_ns) = (self.len + len, block.recv_ns);
        Ok(())
    }

    fn note(&mut self, note: &Note) -> Result<(), Full> {
        let mut block = std::mem::take(&mut self.scratch);
        block.clear();
        part::push_note(&mut block, note);
        // A loss goes into the segment of the packet that follows it, which carries its count.
        let has_follower = matches!(note, Note::Loss { loss, .. } if !loss.cause.is_polled());
        let follower_ns = has_follower.then(|| note.at_ns());
        let outcome = self.prepare(block.len(), follower_ns).map(|()| self.put(&block));
        self.scratch = block;
        outcome?;
        self.open_spans.retain(|(key, _)| Some(*key) != note.key());
        match *note {
            Note::Opens { key, at_ns } => self.open_spans.push((key, at_ns)),
            Note::Watched { .. } => self.watched = Some(*note),
            _ => {}
        }
        Ok(())
    }

    fn listening(&mut self) {
        self.listened_ns = self.now.wall_ns;
        if self.opened.is_none() {
            // With no room, this is tried again next turn.
            let _ = self.prepare(0, None);
        }
    }

    fn attached(&mut self, framing: Framing, local_addr: Option<Ipv4Addr>) -> Result<(), Full> {
        // An object has one kind of link header. Only a feed with one ring can change kind.
        if framing != self.header.framing && self.opened.is_some() {
            self.cuts().cut(self.segment, self.now.wall_ns);
            self.close_part()?;
        }
        self.header.framing = framing;
        self.header.roles_joined.iter_mut().for_each(|joined| joined.source = local_addr);
        Ok(())
    }

    fn is_open(&self) -> bool {
        self.opened.is_some() || self.cuts().is_used(self.segment)
    }

    fn is_closing(&self) -> bool {
        self.cuts().end_ns(self.segment).is_some()
    }
}

impl Output for PartWriter<'_> {
    fn descriptor(&self) -> Option<RawFd> {
        Some(self.appender.as_raw_fd())
    }

    fn begin_turn(&mut self, now: Now) -> io::Result<()> {
        self.now = now;
        self.appender.pump(now.instant)?;
        self.set_limits();
        Ok(())
    }

    fn end_turn(&mut self, drained: Drained) -> io::Result<Option<u64>> {
        let mut lost_since = None;
        if self.is_hopeless() && self.appender.abandon() {
            self.closing = [self.closing.front().copied().unwrap_or(self.segment)].into();
            lost_since = Some(self.start_afresh());
        }
        // With no room the part stays open, and this is tried again next turn.
        let _ = self.follow_cuts(drained);
        // While the disk is behind, padding would only waste the room that is left.
        let due = self.now.instant >= self.chunk_started + FLUSH_AFTER;
        if self.len > 0 && due && !self.appender.has_queued_work() {
            self.flush(false);
        }
        self.appender.pump(self.now.instant)?;
        self.share(drained);
        Ok(lost_since)
    }

    fn deadline(&self) -> Option<Instant> {
        let flush = (self.len > 0 && !self.appender.has_queued_work())
            .then(|| self.chunk_started + FLUSH_AFTER);
        flush.into_iter().chain(self.appender.deadline()).min()
    }

    fn finish(&mut self) -> bool {
        let rings = &self.cuts().rings;
        rings[self.ring].finished.store(true, Release);
        // Until every ring is done, another may yet start a segment that needs a part from this one.
        if !rings.iter().all(|ring| ring.finished.load(Acquire)) {
            return false;
        }
        while self.cuts().is_used(self.segment) {
            self.cuts().cut(self.segment, self.now.wall_ns);
            if self.close_part().is_err() {
                return false;
            }
        }
        self.appender.is_settled() && self.closing.is_empty()
    }
}
