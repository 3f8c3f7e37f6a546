//! A stream: one segment on its way from its rings to a compressor, in memory.
//!
//! Chunks go by mailbox. What comes back is counters, so that it can neither be refused nor wake
//! capture. A ring keeps each chunk until it is in the object's file.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};
use std::time::Instant;

use dz_storage::ObjectHeader;
use dz_storage::staging::{Opening, Segment};
use strum::FromRepr;

use super::chunks::Chunk;
use super::feed::WriterReport;
use super::{Channel, FeedStore};

/// With less than this waiting, a compressor takes new segments.
const ROOM_BELOW: usize = 4 << 20;
/// With more than this waiting for all of them, the rest of the memory is left for a spill.
pub(super) const OVERFLOW_ABOVE: usize = 28 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub(super) enum State {
    Open,
    /// The object is durable and committed.
    Done,
    /// The rings spill what they still hold, and the segment is salvaged.
    Failed,
    /// What it had written is gone.
    Deleted,
}

pub(super) struct Stream {
    pub feed: Arc<FeedStore>,
    pub segment: Segment,
    pub header: ObjectHeader,
    pub opening: Opening,
    pub rings: Vec<RingProgress>,
    /// Every ring's traffic up to this time is durable.
    pub synced_ns: AtomicU64,
    /// Of the object's file.
    pub writing: WriterReport,
    pub compressor: Arc<CompressorQueue>,
    state: AtomicU8,
}

#[derive(Default)]
#[repr(align(128))]
pub(super) struct RingProgress {
    /// Chunks that the ring has sent.
    pub sent: AtomicU64,
    /// Those that it has yet to send hold nothing from this time or before.
    pub passed_ns: AtomicU64,
    /// Chunks that are wholly in the object's file.
    pub written: AtomicU64,
}

impl Stream {
    pub fn new(
        feed: &Arc<FeedStore>,
        segment: Segment,
        header: &ObjectHeader,
        opening: Opening,
        rings: usize,
        compressor: &Arc<CompressorQueue>,
    ) -> Arc<Self> {
        Arc::new(Self {
            feed: feed.clone(),
            segment,
            header: header.clone(),
            opening,
            rings: (0..rings).map(|_| RingProgress::default()).collect(),
            synced_ns: 0.into(),
            writing: WriterReport::default(),
            compressor: compressor.clone(),
            state: (State::Open as u8).into(),
        })
    }

    pub fn state(&self) -> State {
        State::from_repr(self.state.load(Acquire)).expect("only states are stored")
    }

    /// The first outcome stands.
    pub fn end(&self, outcome: State) {
        let _ = self.state.compare_exchange(State::Open as u8, outcome as u8, AcqRel, Acquire);
    }
}

/// Fails the stream if it is dropped before that is done, as it is in a panic.
pub(super) struct StreamGuard(pub Arc<Stream>);

impl Drop for StreamGuard {
    fn drop(&mut self) {
        self.0.end(State::Failed);
    }
}

/// A ring's next chunk.
pub(super) struct Delivery {
    pub stream: Arc<Stream>,
    pub ring: usize,
    pub chunk: Arc<Chunk>,
    /// When it was given its first packet.
    pub started: Instant,
}

/// A compressor's mailbox, and how far behind it is.
pub(super) struct CompressorQueue {
    channel: Channel<Delivery>,
    bytes: AtomicUsize,
}

impl Default for CompressorQueue {
    fn default() -> Self {
        Self { channel: Channel::new(8192), bytes: 0.into() }
    }
}

impl CompressorQueue {
    /// False if the mailbox is full.
    pub fn offer(&self, delivery: Delivery) -> bool {
        self.bytes.fetch_add(delivery.chunk.len, Relaxed);
        self.channel.mailbox.offer(delivery).map_err(|refused| self.taken(refused)).is_ok()
    }

    pub fn try_next(&self) -> Option<Delivery> {
        self.channel.inbox.try_next().map(|delivery| self.taken(delivery))
    }

    pub async fn next(&self) -> Delivery {
        self.taken(self.channel.inbox.next().await)
    }

    fn taken(&self, delivery: Delivery) -> Delivery {
        self.bytes.fetch_sub(delivery.chunk.len, Relaxed);
        delivery
    }

    pub fn has_room(&self) -> bool {
        self.bytes.load(Relaxed) < ROOM_BELOW
    }

    pub fn is_pressed(&self) -> bool {
        self.bytes.load(Relaxed) > OVERFLOW_ABOVE / 2
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub fn drops(&self) -> u64 {
        self.channel.mailbox.drops()
    }
}
