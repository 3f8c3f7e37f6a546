//! Reads several recordings at once, a thread for each, and takes what they yield in one order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use anyhow::anyhow;
use dz_analysis::cross_site::CLOCK_SLACK_NS;
use dz_storage::Recording;

const BATCH_BYTES: usize = 192 << 10;
/// Batches that all the readers together may be ahead by. It keeps the others busy while one
/// checks an object's digest.
const QUEUED_MAX: usize = 96;
/// Up to this many recordings are all opened at once, whatever their clocks say.
const OPENED_AT_ONCE: usize = 32;

/// Items of one recording in their order, each with its receive time, and the bytes they refer to.
#[derive(Clone)]
pub struct Batch<T> {
    pub items: Vec<(u64, T)>,
    pub bytes: Vec<u8>,
}

impl<T> Default for Batch<T> {
    fn default() -> Self {
        Self { items: Vec::new(), bytes: Vec::new() }
    }
}

impl<T> Batch<T> {
    /// Returns where the bytes are.
    #[inline]
    pub fn store(&mut self, bytes: &[u8]) -> Range<usize> {
        self.bytes.extend_from_slice(bytes);
        self.bytes.len() - bytes.len()..self.bytes.len()
    }

    /// In bytes.
    pub fn weight(&self) -> usize {
        self.bytes.len() + size_of_val(&self.items[..])
    }
}

/// Takes the items. A lane is a recording's index.
pub trait Consumer<T> {
    /// Of the lanes' next items, the one of least rank is taken first.
    #[inline]
    fn rank(&mut self, _lane: usize, batch: &Batch<T>, at: usize) -> u64 {
        batch.items[at].0
    }

    fn take(
        &mut self,
        lane: usize,
        rank: u64,
        batch: &Rc<Batch<T>>,
        at: usize,
    ) -> anyhow::Result<()>;
}

/// A reader's way to the consumer.
pub struct Outlet<'a, T> {
    pub batch: Batch<T>,
    queue: SyncSender<Batch<T>>,
    spares: &'a Mutex<Vec<Batch<T>>>,
}

impl<T> Outlet<'_, T> {
    /// Sends the batch on if it is full. Fails once the consumer has stopped.
    pub fn pass(&mut self) -> anyhow::Result<()> {
        if self.batch.weight() < BATCH_BYTES { Ok(()) } else { self.send() }
    }

    fn send(&mut self) -> anyhow::Result<()> {
        let mut spare = self.spares.lock().expect("nothing panics").pop().unwrap_or_default();
        spare.items.clear();
        spare.bytes.clear();
        self.queue.send(std::mem::replace(&mut self.batch, spare)).map_err(|_| anyhow!("stopped"))
    }
}

struct Lane<T> {
    queue: Receiver<Batch<T>>,
    batch: Rc<Batch<T>>,
    at: usize,
    /// Oldest first. The consumer may still hold them.
    used: Vec<Rc<Batch<T>>>,
}

impl<T> Lane<T> {
    /// Moves to the next item, and says whether there is one.
    #[inline]
    fn advance(&mut self, spares: &Mutex<Vec<Batch<T>>>) -> bool {
        self.at += 1;
        if self.at < self.batch.items.len() {
            return true;
        }
        let next = self.queue.recv().unwrap_or_default();
        self.used.push(std::mem::replace(&mut self.batch, Rc::new(next)));
        let free = self.used.extract_if(.., |it| Rc::strong_count(it) == 1);
        spares.lock().expect("nothing panics").extend(free.filter_map(Rc::into_inner));
        self.at = 0;
        !self.batch.items.is_empty()
    }
}

/// Returns what `read` returned for each recording.
///
/// Of many recordings, none is opened until its time comes, so a long series needs few threads.
pub fn interleave<T: Send, R: Send, L: Consumer<T>>(
    recordings: &[Recording],
    read: impl Fn(usize, &mut Outlet<'_, T>) -> anyhow::Result<R> + Sync,
    consumer: &mut L,
) -> anyhow::Result<Vec<R>> {
    let due_ns = |recording: &Recording| {
        let start_ns = recording.inputs.iter().map(|it| it.span_ns.0).min();
        let start_ns = start_ns.filter(|_| recordings.len() > OPENED_AT_ONCE);
        start_ns.unwrap_or(0).saturating_sub(CLOCK_SLACK_NS)
    };
    let mut waiting: Vec<_> = recordings.iter().map(due_ns).zip(0..).collect();
    waiting.sort_by_key(|it| Reverse(*it));
    let depth = (QUEUED_MAX / recordings.len().max(3)).max(1);
    let (spares, read) = (&Mutex::default(), &read);
    std::thread::scope(|scope| {
        let mut lanes: Vec<_> = recordings.iter().map(|_| None::<Lane<T>>).collect();
        let mut readers: Vec<_> = recordings.iter().map(|_| None).collect();
        let (mut results, mut next) = (Vec::new(), BinaryHeap::<Reverse<(u64, usize)>>::new());
        let (mut now_ns, mut started) = (0, Vec::new());
        loop {
            if let Some((due_ns, _)) = waiting.last().filter(|_| next.is_empty()) {
                now_ns = *due_ns;
            }
            while let Some((_, lane)) = waiting.pop_if(|(due_ns, _)| *due_ns <= now_ns) {
                let (sender, queue) = sync_channel(depth);
                let reader = move || {
                    let mut outlet = Outlet { batch: Batch::default(), queue: sender, spares };
                    let result = read(lane, &mut outlet)?;
                    outlet.send().map(|()| result)
                };
                readers[lane] = Some(std::thread::Builder::new().spawn_scoped(scope, reader)?);
                lanes[lane] = Some(Lane { queue, batch: Rc::default(), at: 0, used: Vec::new() });
                started.push(lane);
            }
            // Gives a lane's next rank, or collects its result.
            let mut step = |lanes: &mut [Option<Lane<T>>], consumer: &mut L, index: usize| {
                let lane = lanes[index].as_mut().expect("started");
                if lane.advance(spares) {
                    return anyhow::Ok(Some((consumer.rank(index, &lane.batch, lane.at), index)));
                }
                lanes[index] = None;
                let joined = readers[index].take().expect("started").join();
                results.push((index, joined.unwrap_or_else(|it| std::panic::resume_unwind(it))?));
                Ok(None)
            };
            for index in started.drain(..) {
                next.extend(step(&mut lanes, consumer, index)?.map(Reverse));
            }
            let until_ns = waiting.last().map(|(due_ns, _)| *due_ns);
            while let Some(mut first) = next.peek_mut() {
                let Reverse((rank, index)) = *first;
                let Lane { batch, at, .. } = lanes[index].as_ref().expect("started");
                now_ns = batch.items[*at].0;
                if until_ns.is_some_and(|until_ns| until_ns <= now_ns) {
                    break;
                }
                consumer.take(index, rank, batch, *at)?;
                match step(&mut lanes, consumer, index)? {
                    Some(later) => *first = Reverse(later),
                    None => drop(PeekMut::pop(first)),
                }
            }
            if until_ns.is_none() {
                results.sort_by_key(|(index, _)| *index);
                return Ok(results.into_iter().map(|(_, result)| result).collect());
            }
        }
    })
}
