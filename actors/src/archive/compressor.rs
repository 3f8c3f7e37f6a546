//! The compressor actor: turns each stream's chunks into its object, which grows on disk.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use dz_runtime::append::{self, Appender, Caching, Lost};
use dz_runtime::{Actor, Context, executor};
use dz_storage::staging::{Advance, GrowingObject};
use dz_storage::{DEFAULT_LEVEL, Manifest};
use futures_lite::future;

use super::Archive;
use super::chunk_writer::HAND_ON_AFTER;
use super::open_part::Trouble;
use super::pipeline::{HURRIED_LEVEL, Publication};
use super::stream::{CompressorQueue, Delivery, State, Stream, StreamGuard};

/// Of chunks, before the core's other actors are given a chance.
const STEP_BYTES: u64 = 256 << 10;
const WRITE_LEN: usize = 512 << 10;
/// While the disk is this far behind, chunks wait as they are.
const UNWRITTEN_MAX: u64 = 2 << 20;
/// How often to look how far a silent ring has got, while another's packets wait for it.
const MERGE_TICK: Duration = Duration::from_millis(10);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// After it was last pressed. A frame cannot change its level, so the next one does.
const HURRIES_FOR: Duration = Duration::from_secs(5);

pub(super) struct Compressor {
    archive: Arc<Archive>,
    queue: Arc<CompressorQueue>,
    /// Kept here, so that a panic does not lose the chunk that would have opened an object.
    delivery: Option<Delivery>,
    hurries_until: Instant,
}

impl Compressor {
    pub fn new(archive: Arc<Archive>, queue: Arc<CompressorQueue>) -> Self {
        Self { archive, queue, delivery: None, hurries_until: Instant::now() }
    }

    fn accept(
        &mut self,
        objects: &mut Vec<Object>,
        delivery: Delivery,
        now: Instant,
    ) -> io::Result<()> {
        let Delivery { stream, ring, chunk, started } = delivery;
        if stream.state() != State::Open {
            return Ok(());
        }
        if self.queue.is_pressed() {
            self.hurries_until = now + HURRIES_FOR;
        }
        let known = objects.iter().position(|it| Arc::ptr_eq(&it.stream.0, &stream));
        if known.is_none() {
            let level = if now < self.hurries_until { HURRIED_LEVEL } else { DEFAULT_LEVEL };
            objects.push(Object::open(StreamGuard(stream), level, now)?);
        }
        let nth = known.unwrap_or(objects.len() - 1);
        let object = &mut objects[nth];
        if let Content::Growing(growing) = &mut object.content {
            growing.push(ring, chunk);
            object.write_by.get_or_insert(started + HAND_ON_AFTER);
        }
        Ok(())
    }
}

impl Actor for Compressor {
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        // After a panic, the rings spill what these had not written.
        let mut objects = Vec::<Object>::new();
        while !context.stop.is_requested() {
            // Here, since a completion between a file's turn and the wait below would wake nobody.
            executor::share_core().await;
            context.fault_point();
            let now = Instant::now();
            self.delivery.take().map(|it| self.accept(&mut objects, it, now)).transpose()?;
            let (mut has_more, mut nth) = (false, 0);
            while let Some(object) = objects.get_mut(nth) {
                has_more |= object.compress(now)? == Advance::More;
                if object.tend_file(now) {
                    nth += 1;
                } else if let Some(refused) = objects.swap_remove(nth).hand_over(&self.archive) {
                    objects.insert(nth, refused);
                    nth += 1;
                }
            }
            if has_more {
                continue;
            }
            // One at a time, so that the mailbox shows how far behind this is.
            self.delivery = self.queue.try_next();
            if self.delivery.is_none() {
                let deadline = objects.iter().filter_map(|it| it.deadline(now)).min();
                let wait =
                    deadline.map_or(IDLE_TICK, |at| at.saturating_duration_since(Instant::now()));
                let other = async {
                    future::or(append::next_completion(), context.stop.requested()).await;
                    None
                };
                let next = future::or(async { Some(self.queue.next().await) }, other);
                self.delivery = executor::within(wait, next).await.flatten();
            }
        }
        Ok(())
    }
}

struct Object {
    stream: StreamGuard,
    content: Content,
    file: Appender,
    /// Set while any chunk is not on its way to the file: when the oldest must be.
    write_by: Option<Instant>,
    /// What each piece of the file completes, from the first that is not synced.
    checkpoints: VecDeque<Checkpoint>,
    /// The file's mark for the first of those.
    first_mark: u64,
    latest: Checkpoint,
}

enum Content {
    Growing(Box<GrowingObject>),
    /// All its bytes are on their way to the file.
    Finished(Box<Manifest>),
    /// Only while one of those is being taken apart.
    Gone,
}

#[derive(Clone, Default, PartialEq, Eq)]
struct Checkpoint {
    /// By ring.
    chunks: Vec<u64>,
    until_ns: u64,
}

impl Object {
    fn open(guard: StreamGuard, level: i32, now: Instant) -> io::Result<Self> {
        let Stream { feed, segment, header, opening, rings, .. } = &*guard.0;
        let growing = GrowingObject::new(header.clone(), opening.clone(), rings.len(), level)?;
        // Its writes are small and end anywhere, which direct I/O would have to pad and repeat.
        let file = Appender::create(&feed.dirs.frame_path(*segment), Caching::Buffered, now)?;
        Ok(Self {
            stream: guard,
            content: Content::Growing(Box::new(growing)),
            file,
            write_by: None,
            checkpoints: VecDeque::new(),
            first_mark: 1,
            latest: Checkpoint::default(),
        })
    }

    fn compress(&mut self, now: Instant) -> io::Result<Advance> {
        let (Content::Growing(growing), Some(write_by)) = (&mut self.content, self.write_by) else {
            return Ok(Advance::Waiting);
        };
        if self.file.unwritten_bytes() >= UNWRITTEN_MAX {
            return Ok(Advance::Waiting);
        }
        let rings = &self.stream.0.rings;
        for (ring, progress) in rings.iter().enumerate() {
            // In this order: the time counts only once the chunks sent before it have come.
            let (passed_ns, sent) = (progress.passed_ns.load(Acquire), progress.sent.load(Acquire));
            if growing.chunks_pushed(ring) >= sent {
                growing.pass(ring, passed_ns);
            }
        }
        let advance = growing.advance(STEP_BYTES)?;
        let is_due = advance == Advance::Waiting && now >= write_by;
        if advance != Advance::Complete && !is_due && growing.output_len() < WRITE_LEN {
            return Ok(advance);
        }

        let chunks = Vec::from_iter((0..rings.len()).map(|ring| growing.chunks_consumed(ring)));
        let has_rest = (0..rings.len()).any(|ring| growing.chunks_pushed(ring) > chunks[ring]);
        self.write_by = has_rest.then(|| now + 2 * MERGE_TICK);
        let checkpoint = Checkpoint { chunks, until_ns: growing.complete_until_ns() };
        let output = match std::mem::replace(&mut self.content, Content::Gone) {
            Content::Growing(growing) if advance == Advance::Complete => {
                let (output, manifest) = growing.finish()?;
                self.content = Content::Finished(Box::new(manifest));
                self.file.finish();
                Some(output)
            }
            Content::Growing(mut growing) => {
                let is_news = checkpoint != self.latest || growing.output_len() > 0;
                let output = is_news.then(|| growing.take_output()).transpose()?;
                self.content = Content::Growing(growing);
                output
            }
            Content::Finished(_) | Content::Gone => None,
        };
        if let Some(output) = output {
            self.file.append(Arc::new(output), self.first_mark + self.checkpoints.len() as u64);
            self.checkpoints.push_back(checkpoint.clone());
            self.latest = checkpoint;
        }
        Ok(advance)
    }

    /// Tells the rings how far the file has got. False once there is no more to do for it.
    fn tend_file(&mut self, now: Instant) -> bool {
        let stream = &*self.stream.0;
        self.file.pump(now);
        if let failures @ 1.. = self.file.take_failures() {
            stream.feed.write_failures.fetch_add(failures, Relaxed);
        }
        Trouble::of(&self.file, now).publish(&stream.writing);
        let written = self.file.written_mark().checked_sub(self.first_mark);
        if let Some(Checkpoint { chunks, .. }) = written.map(|nth| &self.checkpoints[nth as usize])
        {
            stream
                .rings
                .iter()
                .zip(chunks)
                .for_each(|(it, count)| it.written.store(*count, Release));
        }
        while self.first_mark <= self.file.synced_mark() {
            self.checkpoints.pop_front().inspect(|it| stream.synced_ns.store(it.until_ns, Relaxed));
            self.first_mark += 1;
        }
        let is_finished = matches!(self.content, Content::Finished(_)) && self.file.is_durable();
        stream.state() == State::Open && self.file.lost().is_none() && !is_finished
    }

    /// Offers a finished object to the manifest actor, and hands it back if that must wait.
    fn hand_over(mut self, archive: &Archive) -> Option<Self> {
        let stream = self.stream.0.clone();
        match (self.file.lost(), std::mem::replace(&mut self.content, Content::Gone)) {
            (Some(Lost::Deleted), _) => stream.end(State::Deleted),
            (Some(why), _) => archive.file_lost(&stream.feed, stream.segment, why),
            (None, Content::Finished(manifest)) if stream.state() == State::Open => {
                let offer = Publication::Finished { stream: self.stream, manifest };
                if let Err(Publication::Finished { stream, manifest }) =
                    archive.to_publisher.mailbox.offer(offer)
                {
                    return Some(Self { stream, content: Content::Finished(manifest), ..self });
                }
            }
            _ => {}
        }
        None
    }

    fn deadline(&self, now: Instant) -> Option<Instant> {
        let is_merged = self.stream.0.rings.len() > 1;
        let of_content = match (&self.content, self.write_by) {
            (Content::Growing(_), _) if self.file.unwritten_bytes() >= UNWRITTEN_MAX => None,
            (Content::Growing(_), Some(_)) if is_merged => Some(now + MERGE_TICK),
            (Content::Growing(_), write_by) => write_by,
            _ => Some(now + MERGE_TICK),
        };
        of_content.into_iter().chain(self.file.deadline()).min()
    }
}
