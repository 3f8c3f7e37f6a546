//! Copies one ring's packets into chunks, once, and cuts them into parts where the feed's
//! segments end.

use std::collections::VecDeque;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use dz_runtime::append::{Appender, Caching, Lost};
use dz_storage::pcapng::FRAMING_LEN;
use dz_storage::staging::Segment;
use dz_storage::staging::part::{self, ChunkPlace, Coverage};
use dz_storage::{Framing, ObjectHeader};
use dz_wire::{Cause, Note, SpanKey};

use super::chunks::{CHUNK_LEN, Chunk, ChunkPool};
use super::open_part::{Filled, OpenPart, Progress, Trouble};
use super::stream::{OVERFLOW_ABOVE, StreamGuard};
use super::{Archive, Cuts, FeedRun, FeedStore};
use crate::capture::{Captured, Drained, Full, LINGER, Now, Output, Sink, Turned};

/// A chunk that is not full is handed on after this long. Each costs a write.
pub(super) const HAND_ON_AFTER: Duration = Duration::from_millis(80);
/// Likewise where the compressor merges several rings, and so waits for each to say how far it is.
const MERGED_HAND_ON_AFTER: Duration = Duration::from_millis(20);
/// A spilled segment is cut, for the next to be streamed, once it holds this much.
const SPILLED_MIN: u64 = 8 << 20;
const STREAMS_MAX: usize = 8;
const PARTS_MAX: usize = 64;

pub(crate) struct ChunkWriter {
    archive: Arc<Archive>,
    feed: Arc<FeedStore>,
    run: Arc<FeedRun>,
    ring: usize,
    header: ObjectHeader,
    pool: ChunkPool,
    /// The one being filled.
    chunk: Option<Chunk>,
    chunk_started: Instant,
    /// Bytes used of it; 0 if there is none.
    len: usize,
    /// A packet that would take `len` past this, or is later than `end_ns`, takes the slow path.
    room: usize,
    end_ns: u64,
    /// Those that are not safe yet, oldest first. While `opened` is set, the last is the segment's.
    parts: VecDeque<OpenPart>,
    segment: u64,
    opened: Option<Instant>,
    /// A packet has taken the slow path into the part. Until then its size does not end it, or a
    /// limit below the preamble's length would make empty objects without end.
    may_be_full: bool,
    /// The part's size without the current chunk, and without padding.
    earlier_bytes: u64,
    /// When the segment was first seen to be cut.
    cut_seen: Option<Instant>,
    latest_ns: u64,
    /// Every packet from before this has been taken.
    drained_ns: u64,
    /// Where the time that this segment covers begins.
    covers_from_ns: u64,
    /// When the tap last said that it was listening.
    listened_ns: u64,
    /// Repeated at the start of each part, so that every object stands alone.
    open_spans: Vec<(SpanKey, u64)>,
    /// The latest [`Note::Watched`], repeated likewise.
    watched: Option<Note>,
    now: Now,
    scratch: Vec<u8>,
}

impl ChunkWriter {
    pub fn new(
        archive: &Arc<Archive>,
        feed: &Arc<FeedStore>,
        run: &Arc<FeedRun>,
        ring: usize,
        header: ObjectHeader,
    ) -> io::Result<Self> {
        let now = Now::read();
        Ok(Self {
            archive: archive.clone(),
            feed: feed.clone(),
            run: run.clone(),
            ring,
            header,
            pool: ChunkPool::new(archive.spare_chunks.clone())?,
            chunk: None,
            chunk_started: now.instant,
            len: 0,
            room: 0,
            end_ns: u64::MAX,
            parts: VecDeque::new(),
            segment: 0,
            opened: None,
            may_be_full: false,
            earlier_bytes: 0,
            cut_seen: None,
            latest_ns: 0,
            drained_ns: 0,
            covers_from_ns: now.wall_ns,
            listened_ns: now.wall_ns,
            open_spans: Vec::new(),
            watched: None,
            now,
            scratch: Vec::with_capacity(512),
        })
    }

    fn cuts(&self) -> &Cuts {
        &self.run.cuts
    }

    fn is_alone(&self) -> bool {
        self.cuts().rings.len() == 1
    }

    fn part(&self) -> Option<&OpenPart> {
        self.parts.back().filter(|_| self.opened.is_some())
    }

    fn durable_ns(&self) -> u64 {
        self.cuts().rings[self.ring].durable_ns.load(Relaxed)
    }

    /// Moves to the next segment, leaving what was written of this one to be salvaged.
    fn abandon_segment(&mut self) {
        self.chunk.take().map(|chunk| self.pool.lend(chunk));
        (self.len, self.room) = (0, 0);
        if self.opened.is_some() {
            self.cuts().cut(self.segment, self.now.wall_ns);
            self.covers_from_ns = self.now.wall_ns;
            self.next_segment();
        }
    }

    fn next_segment(&mut self) {
        self.segment += 1;
        (self.opened, self.cut_seen, self.earlier_bytes) = (None, None, 0);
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
        let in_chunk = if self.len == 0 { 0 } else { CHUNK_LEN - FRAMING_LEN };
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
            self.cut_if_due()?;
            while self.cuts().end_ns(self.segment).is_some_and(|end_ns| recv_ns > end_ns) {
                self.close_part()?;
            }
        }
        if self.len > 0 && self.len + len + FRAMING_LEN > CHUNK_LEN {
            self.hand_on(false);
        }
        self.start_chunk()?;
        self.may_be_full |= recv_ns.is_some();
        self.set_limits();
        Ok(())
    }

    /// A segment ends when it is full, and when the next should take the other way to the disk.
    fn cut_if_due(&mut self) -> Result<(), Full> {
        let (Some(part), Some(left)) = (self.part(), self.bytes_left()) else { return Ok(()) };
        let changes_way = match part.stream() {
            Some(stream) => {
                // The second is for chunks that wait for the disk or for another ring.
                let is_behind = self.archive.is_behind(&stream.compressor)
                    || part.unwritten_bytes() > OVERFLOW_ABOVE;
                is_behind && self.pool.is_overdrawn() && self.bytes() >= SPILLED_MIN / 2
            }
            None => {
                self.bytes() >= SPILLED_MIN
                    && self.may_stream()
                    && self.archive.compressor_with_room().is_some()
            }
        };
        if changes_way || (self.may_be_full && left == 0) {
            // With no other ring to wait for, the cut is here, whatever the stamps do.
            self.cuts().cut(self.segment, self.latest_ns);
            if self.is_alone() {
                self.close_part()?;
            }
        }
        Ok(())
    }

    /// A stream waits for its manifest, and a spill only for its own sync. So where segments come
    /// faster than manifests can be written, they queue on disk.
    fn may_stream(&self) -> bool {
        self.parts.len() < STREAMS_MAX
    }

    fn start_chunk(&mut self) -> Result<(), Full> {
        if self.len > 0 {
            return Ok(());
        }
        if self.chunk.is_none() {
            self.chunk = Some(self.pool.take().ok_or(Full)?);
        }
        let start = if self.opened.is_none() { self.open_part()? } else { Vec::new() };
        let part = self.part().expect("just opened");
        // A floor speaks for parts, and says nothing of a frame.
        let floor_ns = if part.was_streamed { 0 } else { self.cuts().floor_ns() };
        let place = ChunkPlace { number: part.chunks, previous_ns: self.latest_ns };
        self.chunk_started = self.now.instant;
        self.put(&part::marker(self.run.id, floor_ns));
        self.put(&place.encode());
        self.put(&start);
        Ok(())
    }

    /// Returns what its first chunk starts with.
    fn open_part(&mut self) -> Result<Vec<u8>, Full> {
        if self.parts.len() >= PARTS_MAX {
            return Err(Full);
        }
        let compressor = self.archive.compressor_with_room().filter(|_| self.may_stream()).cloned();
        let Self { feed, run, header, segment: seq, ring, covers_from_ns, .. } = self;
        let (segment, rings) = (Segment { run: run.id, seq: *seq }, run.writers.len() as u16);
        let path = feed.dirs.part_path(segment, *ring as u16, rings);
        let file = Appender::create(&path, Caching::Direct, self.now.instant).map_err(|_| Full)?;
        let stream = run.route(*seq, header, feed, compressor)?.map(StreamGuard);
        let coverage = Coverage { from_ns: *covers_from_ns, to_ns: *covers_from_ns }.encode();
        let head = [&part::preamble(header)[..], &coverage].concat();
        let part = OpenPart::new(*seq, *ring, *covers_from_ns, file, &head, stream);
        self.parts.push_back(part.map_err(|_| Full)?);
        (self.opened, self.may_be_full) = (Some(self.now.instant), false);
        self.cuts().mark_used(self.segment);

        let mut start = coverage.to_vec();
        for &(key, at_ns) in &self.open_spans {
            part::push_note(&mut start, &Note::Opens { key, at_ns });
        }
        self.watched.inspect(|note| part::push_note(&mut start, note));
        Ok(start)
    }

    #[inline(always)]
    fn claim(&mut self, len: usize) -> &mut [u8] {
        let at = self.len;
        self.len = at + len;
        &mut self.chunk.as_mut().expect("room was made").buffer[at..at + len]
    }

    fn put(&mut self, bytes: &[u8]) {
        self.claim(bytes.len()).copy_from_slice(bytes);
    }

    fn hand_on(&mut self, ends_part: bool) {
        let mut chunk = self.chunk.take().expect("it holds something");
        chunk.len = part::pad(&mut chunk.buffer, self.len, ends_part);
        let (chunk, started, latest_ns) =
            (self.pool.lend(chunk), self.chunk_started, self.latest_ns);
        let part = self.parts.back_mut().expect("a chunk is started in a part");
        part.push(Filled { chunk, started, latest_ns });
        if ends_part {
            part.end();
        }
        self.earlier_bytes += (self.len - 2 * part::MARKER_LEN) as u64;
        (self.len, self.room) = (0, 0);
    }

    /// When the chunk is to be handed on unfilled. While the disk is behind, that would only waste
    /// the room that is left.
    fn hand_on_at(&self) -> Option<Instant> {
        let is_behind = self.part()?.is_spill_behind() && self.pool.is_overdrawn();
        let after = if self.is_merged() { MERGED_HAND_ON_AFTER } else { HAND_ON_AFTER };
        (self.len > 0 && !is_behind).then(|| self.chunk_started + after)
    }

    fn is_merged(&self) -> bool {
        !self.is_alone() && self.part().is_some_and(|part| part.stream().is_some())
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
        self.hand_on(true);
        // A stamp in the future is from before the clock stepped back.
        self.covers_from_ns = coverage.to_ns.max(self.latest_ns.min(dz_runtime::wall_ns()));
        self.next_segment();
        Ok(())
    }

    fn follow_cuts(&mut self, drained: Drained) -> Result<(), Full> {
        self.cut_if_due()?;
        let Now { instant, wall_ns } = self.now;
        let age = self.opened.map(|opened| instant - opened);
        if age.is_some_and(|age| age >= self.archive.limits.rotate_interval()) {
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

    /// Forgets the parts that are safe or lost. Returns the time since which the latter may be.
    fn tend_parts(&mut self) -> Option<u64> {
        let (mut lost_since, mut nth) = (None::<u64>, 0);
        while let Some(part) = self.parts.get_mut(nth) {
            let progress = part.tend(self.now.instant);
            if let failures @ 1.. = part.take_failures() {
                self.feed.write_failures.fetch_add(failures, Relaxed);
            }
            if progress == Progress::Open {
                nth += 1;
                continue;
            }
            let part = self.parts.remove(nth).expect("just tended");
            let Progress::Lost(why) = progress else { continue };
            let since_ns = if why == Lost::Deleted { part.covers_from_ns } else { u64::MAX };
            lost_since = Some(lost_since.unwrap_or(self.durable_ns()).min(since_ns));
            self.archive.file_lost(
                &self.feed,
                Segment { run: self.run.id, seq: part.segment },
                why,
            );
            if part.segment == self.segment {
                self.abandon_segment();
            }
        }
        self.pool.reclaim();
        lost_since
    }

    /// Tells the other rings, the rotator and the metrics how far this ring has got.
    fn share(&mut self) {
        let (share, report) = (&self.cuts().rings[self.ring], &self.run.writers[self.ring]);
        share.segment.store(self.segment, Relaxed);
        share.bytes.store(self.bytes(), Relaxed);
        let watched_ns = self.watched.map_or(0, |note| note.at_ns());
        share.latest_ns.store(self.latest_ns.max(watched_ns), Relaxed);
        if self.len == 0 && self.parts.iter().all(OpenPart::is_durable) {
            share.durable_ns.store(self.drained_ns.max(self.run.id.0), Relaxed);
        } else if let Some(oldest) = self.parts.front() {
            share.durable_ns.fetch_max(oldest.durable_ns(), Relaxed);
        }

        self.part().inspect(|part| report.buffered.store(part.is_buffered(), Relaxed));
        let troubles = self.parts.iter().map(|part| part.trouble(self.now.instant));
        let is_news = troubles.fold(Trouble::default(), Trouble::with).publish(report);
        let closed_below = self.parts.front().map_or(self.segment, |part| part.segment);
        // Release: the rotator must find the files as they were left.
        if share.closed_below.swap(closed_below, Release) != closed_below || is_news {
            self.archive.wake_rotator();
        }
    }
}

impl Sink for ChunkWriter {
    #[inline(always)]
    fn packet(&mut self, packet: &Captured<'_>) -> Result<(), Full> {
        let (block, len) = (&packet.block, packet.block.encoded_len());
        if self.len + len > self.room || block.recv_ns > self.end_ns {
            self.prepare(len, Some(block.recv_ns))?;
        }
        block.encode(self.claim(len));
        self.latest_ns = block.recv_ns;
        Ok(())
    }

    fn note(&mut self, note: &Note) -> Result<(), Full> {
        let mut note = *note;
        // After a kill, its place shows how long the feed had been silent.
        if let Note::Watched { at_ns, .. } = &mut note {
            let end_ns = self.cuts().end_ns(self.segment).unwrap_or(u64::MAX);
            *at_ns = self.drained_ns.min(end_ns).max(*at_ns);
        }
        let mut block = std::mem::take(&mut self.scratch);
        block.clear();
        part::push_note(&mut block, &note);
        // A loss goes into the segment of the packet that follows it, which carries its count.
        let has_follower = matches!(note, Note::Loss { loss, .. } if !loss.cause.is_polled());
        let follower_ns = has_follower.then(|| note.at_ns());
        let outcome = self.prepare(block.len(), follower_ns).map(|()| self.put(&block));
        self.scratch = block;
        outcome?;
        self.open_spans.retain(|(key, _)| Some(*key) != note.key());
        match note {
            Note::Opens { key, at_ns } => self.open_spans.push((key, at_ns)),
            Note::Watched { .. } => self.watched = Some(note),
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

impl Output for ChunkWriter {
    fn restart(&mut self, now: Now) -> Option<u64> {
        self.now = now;
        self.abandon_segment();
        self.parts.clear();
        Some(self.durable_ns())
    }

    fn begin_turn(&mut self, now: Now) {
        self.now = now;
        self.set_limits();
    }

    fn end_turn(&mut self, Turned { drained, passed_ns }: Turned) -> Option<u64> {
        if drained == Drained::Empty {
            self.drained_ns = self.now.wall_ns - LINGER.as_nanos() as u64;
        }
        // With no room the part stays open, and this is tried again next turn.
        let _ = self.follow_cuts(drained);
        if self.hand_on_at().is_some_and(|at| at <= self.now.instant) {
            self.hand_on(false);
        }
        if self.len == 0 && self.is_merged() {
            self.part().inspect(|part| part.pass(passed_ns));
        }
        let lost_since = self.tend_parts();
        self.share();
        lost_since
    }

    fn deadline(&self) -> Option<Instant> {
        let passes = self.is_merged().then(|| self.now.instant + MERGED_HAND_ON_AFTER);
        let of_parts = self.parts.iter().filter_map(|part| part.deadline(self.now.instant));
        of_parts.chain(self.hand_on_at()).chain(passes).min()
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
        self.parts.is_empty() && self.pool.is_all_back()
    }
}
