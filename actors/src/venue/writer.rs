//! Cuts the input into lines, and writes them into segments. What it cannot write, it declares.

use std::io::{self, BufRead};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use dz_runtime::{Actor, Context, Inbox, Wake};
use dz_storage::durable;
use dz_storage::staging::Segment;
use dz_storage::venue::{Header, MESSAGE_MAX, PartWriter, Record};
use dz_wire::{Cause, Loss};

use super::intake::Stamped;
use crate::archive::{Archive, FeedRun, FeedStore};

/// What a power cut can cost.
const SYNC_EVERY: Duration = Duration::from_secs(1);
const TURN: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Counts {
    pub received: AtomicU64,
    pub lost: AtomicU64,
    /// The weight of the reads that wait for the writer.
    pub backlog: AtomicUsize,
    pub read_failed: AtomicBool,
}

struct Open {
    part: PartWriter,
    seq: u64,
    opened: Instant,
    synced: (Instant, u64),
    /// The first stamp, and how many messages it was given.
    taken: (u64, u64),
    /// What its header declares.
    declares: Option<Loss>,
}

pub(super) struct Writer {
    archive: Arc<Archive>,
    feed: Arc<FeedStore>,
    run: Arc<FeedRun>,
    reads: Inbox<Stamped>,
    header: Header,
    counts: Arc<Counts>,
    open: Option<Open>,
    /// The start of a line whose end has not come. It grows little past the limit.
    partial: Vec<u8>,
    /// For the next segment to declare.
    owed: Option<Loss>,
    retry_at: Instant,
    latest_ns: u64,
}

impl Actor for Writer {
    /// The reader is stopped first, so the mailbox then holds all that there is.
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        let mut settled = Instant::now();
        loop {
            context.fault_point();
            match context.next(&self.reads, TURN).await {
                Wake::Message(read) => {
                    self.counts.backlog.fetch_sub(read.weight(), Relaxed);
                    self.take(&read);
                }
                Wake::Timeout => {}
                Wake::Stop => {
                    self.finish();
                    return Ok(());
                }
            }
            if self.reads.is_empty() || settled.elapsed() >= TURN {
                self.settle();
                settled = Instant::now();
            }
        }
    }
}

impl Writer {
    pub fn new(
        archive: Arc<Archive>,
        feed: Arc<FeedStore>,
        run: Arc<FeedRun>,
        header: Header,
        counts: Arc<Counts>,
        reads: Inbox<Stamped>,
    ) -> Self {
        let ((open, partial, owed, latest_ns), retry_at) = (Default::default(), Instant::now());
        Self { archive, feed, run, reads, header, counts, open, partial, owed, retry_at, latest_ns }
    }

    fn take(&mut self, Stamped { recv_ns, bytes }: &Stamped) {
        let (mut partial, mut rest) = (std::mem::take(&mut self.partial), &bytes[..]);
        // The last line needs no line break.
        if bytes.is_empty() && !partial.is_empty() {
            self.message(&std::mem::take(&mut partial));
        }
        self.latest_ns = *recv_ns;
        while !rest.is_empty() {
            let piece = rest;
            let mut line = &piece[..rest.skip_until(b'\n').unwrap_or(piece.len())];
            let is_whole = line.ends_with(b"\n");
            if !(is_whole && partial.is_empty()) {
                partial.truncate(MESSAGE_MAX + 2);
                partial.extend_from_slice(line);
                line = &partial;
            }
            if is_whole {
                let line = &line[..line.len() - 1];
                self.message(line.strip_suffix(b"\r").unwrap_or(line));
                partial.clear();
            }
        }
        self.partial = partial;
    }

    fn message(&mut self, bytes: &[u8]) {
        let recv_ns = self.latest_ns;
        self.counts.received.fetch_add(1, Relaxed);
        if bytes.len() > MESSAGE_MAX {
            tracing::error!("a line of over 8 MiB is dropped, and declared");
            // A loss ends a segment, so that it has an exact place.
            self.close();
            return self.lose(1, recv_ns);
        }
        if self.open.is_none() && Instant::now() >= self.retry_at {
            self.open = self.create().map_err(|error| self.failed(&error)).ok();
        }
        let limit = self.run.cuts.size_limit.load(Relaxed);
        let Some(open) = &mut self.open else { return self.lose(1, recv_ns) };
        open.taken.1 += 1;
        match open.part.message(Record { connection: 0, recv_ns, bytes }) {
            Ok(()) if open.part.bytes() >= limit => self.close(),
            Ok(()) => {}
            Err(error) => self.end(Err(error)),
        }
    }

    fn create(&mut self) -> io::Result<Open> {
        let (seq, now) = (self.run.cuts.newest(), Instant::now());
        let path = self.feed.dirs.part_path(Segment { run: self.run.id, seq }, 0, 1);
        let part = PartWriter::create(&path, &self.header, self.owed.as_slice())?;
        self.run.cuts.mark_used(seq);
        let (taken, declares) = ((self.latest_ns, 0), self.owed.take());
        Ok(Open { part, seq, opened: now, synced: (now, 0), taken, declares })
    }

    /// Call when nothing waits, and ten times a second at least.
    fn settle(&mut self) {
        let (newest, now) = (self.run.cuts.newest(), Instant::now());
        let Some(open) = &mut self.open else { return };
        if open.seq != newest || now - open.opened >= self.archive.limits.rotate_interval() {
            return self.close();
        }
        let outcome = if now - open.synced.0 >= SYNC_EVERY && open.synced.1 != open.taken.1 {
            open.synced = (now, open.taken.1);
            open.part.sync()
        } else {
            open.part.flush()
        };
        if outcome.is_err() {
            self.end(outcome);
        }
    }

    /// A line that was cut off is not a message.
    fn finish(&mut self) {
        self.close();
        if !std::mem::take(&mut self.partial).is_empty() {
            tracing::warn!("stopped in the middle of a line, which is not kept");
        }
    }

    fn close(&mut self) {
        if let Some(outcome) = self.open.as_mut().map(|it| it.part.close()) {
            self.end(outcome);
        }
    }

    /// Hands the open segment to the rotator, which salvages one that failed.
    fn end(&mut self, outcome: io::Result<()>) {
        let Some(Open { part, seq, taken: (first_ns, taken), declares, .. }) = self.open.take()
        else {
            return;
        };
        let unwritten = part.unflushed();
        if let Err(error) = outcome {
            self.failed(&error);
            let path = self.feed.dirs.part_path(Segment { run: self.run.id, seq }, 0, 1);
            // It will give no object, so the next one declares what it would have.
            let is_withdrawn = unwritten == taken && durable::remove(&path).is_ok();
            self.owed = declares.filter(|_| is_withdrawn);
            self.lose(unwritten, first_ns);
            if is_withdrawn {
                return;
            }
        }
        self.run.cuts.cut(seq, self.latest_ns);
        self.run.cuts.rings[0].closed_below.store(seq + 1, Release);
        self.archive.wake_rotator();
    }

    fn failed(&mut self, error: &io::Error) {
        tracing::error!("messages are dropped, and declared: {error}");
        self.retry_at = Instant::now() + RETRY_AFTER;
    }

    fn lose(&mut self, count: u64, from_ns: u64) {
        let loss = Loss::counted(Cause::Writer, count, from_ns, self.latest_ns);
        self.owed.get_or_insert(Loss { count: Some(0), ..loss }).absorb(&loss);
        self.counts.lost.fetch_add(count, Relaxed);
    }
}
