//! One ring's part of one segment, until all of it is safe: each chunk goes to the compressor, or
//! to the part's file, or to both if the first is late.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use dz_runtime::append::{Appender, Caching, Lost};
use dz_storage::pcapng::FRAMING_LEN;
use dz_storage::staging::part;

use super::chunks::{CHUNK_LEN, Chunk};
use super::feed::WriterReport;
use super::stream::{Delivery, State, Stream, StreamGuard};

/// Of the 250 ms that a kill may cost, the ring has had 50, and the spill needs the rest.
const SPILL_AFTER: Duration = Duration::from_millis(150);
/// How often to look whether a stream that has all its chunks is done.
const ENDED_TICK: Duration = Duration::from_millis(10);

/// A filled chunk.
pub(super) struct Filled {
    pub chunk: Arc<Chunk>,
    pub started: Instant,
    /// The stamp of the ring's latest packet so far.
    pub latest_ns: u64,
}

pub(super) struct OpenPart {
    pub segment: u64,
    ring: usize,
    /// Where the time that it covers begins.
    pub covers_from_ns: u64,
    file: Appender,
    /// Set for as long as the segment's compressor is at work on it.
    stream: Option<StreamGuard>,
    pub was_streamed: bool,
    /// How many it has been given.
    pub chunks: u64,
    /// The latest of those, which are neither in the object's file nor spilled.
    held: VecDeque<Filled>,
    is_ended: bool,
}

/// What has become of a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    Open,
    Safe,
    Lost(Lost),
}

impl OpenPart {
    /// `head` is what a reader of the file needs before any chunk.
    pub fn new(
        segment: u64,
        ring: usize,
        covers_from_ns: u64,
        mut file: Appender,
        head: &[u8],
        stream: Option<StreamGuard>,
    ) -> io::Result<Self> {
        let mut chunk = Chunk::with_room((head.len() + FRAMING_LEN).next_multiple_of(part::ALIGN))?;
        chunk.buffer[..head.len()].copy_from_slice(head);
        chunk.len = part::pad(&mut chunk.buffer, head.len(), false);
        file.append(Arc::new(chunk), 0);
        let (was_streamed, held) = (stream.is_some(), VecDeque::new());
        Ok(Self {
            segment,
            ring,
            covers_from_ns,
            file,
            stream,
            was_streamed,
            chunks: 0,
            held,
            is_ended: false,
        })
    }

    pub fn stream(&self) -> Option<&Arc<Stream>> {
        self.stream.as_ref().map(|guard| &guard.0)
    }

    pub fn push(&mut self, filled: Filled) {
        self.chunks += 1;
        let Some(StreamGuard(stream)) = &self.stream else { return self.spill(filled) };
        let Filled { chunk, started, latest_ns } = &filled;
        let (ring, chunk, started) = (self.ring, chunk.clone(), *started);
        stream.rings[ring].sent.store(self.chunks, Release);
        stream.rings[ring].passed_ns.store(latest_ns.saturating_sub(1), Release);
        if !stream.compressor.offer(Delivery { stream: stream.clone(), ring, chunk, started }) {
            stream.end(State::Failed);
        }
        self.held.push_back(filled);
    }

    /// The chunk just pushed was the last.
    pub fn end(&mut self) {
        self.is_ended = true;
        if self.stream.is_none() {
            self.file.finish();
        }
    }

    /// Tells the compressor that the other rings' packets up to `passed_ns` need not wait.
    pub fn pass(&self, passed_ns: u64) {
        self.stream().inspect(|it| it.rings[self.ring].passed_ns.store(passed_ns, Release));
    }

    fn spill(&mut self, filled: Filled) {
        self.file.append(filled.chunk, filled.latest_ns);
    }

    pub fn tend(&mut self, now: Instant) -> Progress {
        if let Some(stream) = self.stream().cloned() {
            match stream.state() {
                State::Done => return Progress::Safe,
                State::Deleted => return Progress::Lost(Lost::Deleted),
                State::Open => self.follow(stream.rings[self.ring].written.load(Acquire), now),
                State::Failed => self.stop_streaming(),
            }
        }
        self.file.pump(now);
        match self.file.lost() {
            Some(why) => Progress::Lost(why),
            None if self.is_ended && self.is_durable() => Progress::Safe,
            None => Progress::Open,
        }
    }

    /// Lets go of the chunks that are written, and spills those that are late.
    fn follow(&mut self, written: u64, now: Instant) {
        while let Some(first) = self.held.front() {
            let is_written = self.chunks - (self.held.len() as u64) < written;
            // Should the object still fail, the last chunk tells the salvage how far it went.
            let is_last = self.is_ended && self.held.len() == 1;
            if is_written && !is_last {
                self.held.pop_front();
            } else if !is_written && now >= first.started + SPILL_AFTER {
                let late = self.held.pop_front().expect("just seen");
                self.spill(late);
            } else {
                break;
            }
        }
    }

    fn stop_streaming(&mut self) {
        self.stream = None;
        std::mem::take(&mut self.held).into_iter().for_each(|filled| self.spill(filled));
        if self.is_ended {
            self.file.finish();
        }
    }

    /// All that it was given is in its own file, and synced.
    pub fn is_durable(&self) -> bool {
        self.stream.is_none() && self.file.is_durable()
    }

    /// All that the ring received before this is durable.
    pub fn durable_ns(&self) -> u64 {
        self.stream().map_or(self.file.synced_mark(), |it| it.synced_ns.load(Relaxed))
    }

    /// Of the chunks that the compressor was given and has not written.
    pub fn unwritten_bytes(&self) -> usize {
        let written =
            self.stream().map_or(self.chunks, |it| it.rings[self.ring].written.load(Relaxed));
        (self.chunks - written) as usize * CHUNK_LEN
    }

    pub fn is_spill_behind(&self) -> bool {
        self.file.unwritten_bytes() > 0
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let of_stream = match self.held.front() {
            _ if self.is_ended && self.stream.is_some() => Some(now + ENDED_TICK),
            first => first.map(|it| it.started + SPILL_AFTER),
        };
        of_stream.into_iter().chain(self.file.deadline()).min()
    }

    pub fn take_failures(&mut self) -> u64 {
        self.file.take_failures()
    }

    /// Of its own file and of the object's.
    pub fn trouble(&self, now: Instant) -> Trouble {
        let of_object = self.stream().map(|it| Trouble::read(&it.writing));
        Trouble::of(&self.file, now).with(of_object.unwrap_or_default())
    }

    pub fn is_buffered(&self) -> bool {
        self.file.caching() == Caching::Buffered
    }
}

/// What is wrong with writing some files.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Trouble {
    errno: i32,
    blocked_bytes: u64,
    is_stalled: bool,
}

impl Trouble {
    pub fn of(file: &Appender, now: Instant) -> Self {
        let errno = file.failing().map_or(0, |it| it.errno);
        let blocked_bytes = if errno == 0 { 0 } else { file.unwritten_bytes() };
        Self { errno, blocked_bytes, is_stalled: file.is_stalled(now) }
    }

    pub fn with(self, other: Self) -> Self {
        Self {
            errno: self.errno.max(other.errno),
            blocked_bytes: self.blocked_bytes + other.blocked_bytes,
            is_stalled: self.is_stalled || other.is_stalled,
        }
    }

    fn read(report: &WriterReport) -> Self {
        Self {
            errno: report.errno.load(Relaxed),
            blocked_bytes: report.blocked_bytes.load(Relaxed),
            is_stalled: report.stalled.load(Relaxed),
        }
    }

    /// True if the error is another than before.
    pub fn publish(self, report: &WriterReport) -> bool {
        report.blocked_bytes.store(self.blocked_bytes, Relaxed);
        report.stalled.store(self.is_stalled, Relaxed);
        report.errno.swap(self.errno, Relaxed) != self.errno
    }
}
