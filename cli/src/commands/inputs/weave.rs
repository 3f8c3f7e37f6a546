//! Reads several recordings at once, a thread for each, and takes what they yield in one order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::rc::Rc;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use anyhow::anyhow;
use dz_analysis::cross_site::CLOCK_SLACK_NS;
use dz_storage::Recording;

/// Batches that a reader may be ahead by.
const QUEUED_MAX: usize = 8;

/// Items of one recording, in their order.
pub trait Batch: Default + Send {
    fn len(&self) -> usize;
    fn recv_ns(&self, at: usize) -> u64;
    fn clear(&mut self);
}

/// Takes the items. A lane is a recording's index.
pub trait Loom<B: Batch> {
    /// Of the lanes' next items, the one of least rank is taken first.
    #[inline]
    fn rank(&mut self, _lane: usize, batch: &B, at: usize) -> u64 {
        batch.recv_ns(at)
    }

    fn take(&mut self, lane: usize, rank: u64, batch: &Rc<B>, at: usize) -> anyhow::Result<()>;
}

/// A reader's way to the loom.
pub struct Outlet<'a, B> {
    queue: SyncSender<B>,
    spares: &'a Mutex<Vec<B>>,
}

impl<B: Batch> Outlet<'_, B> {
    /// Leaves an empty batch in its place. Fails once the loom has stopped.
    pub fn send(&self, batch: &mut B) -> anyhow::Result<()> {
        if batch.len() == 0 {
            return Ok(());
        }
        let mut spare = self.spares.lock().expect("nothing panics").pop().unwrap_or_default();
        spare.clear();
        self.queue.send(std::mem::replace(batch, spare)).map_err(|_| anyhow!("stopped early"))
    }
}

struct Lane<B> {
    queue: Receiver<B>,
    batch: Rc<B>,
    at: usize,
}

impl<B: Batch> Lane<B> {
    /// Moves to the next item, and says whether there is one.
    #[inline]
    fn advance(&mut self, spares: &Mutex<Vec<B>>) -> bool {
        self.at += 1;
        if self.at < self.batch.len() {
            return true;
        }
        let next = self.queue.recv().unwrap_or_default();
        let used = Rc::into_inner(std::mem::replace(&mut self.batch, Rc::new(next)));
        let mut spares = spares.lock().expect("nothing panics");
        if spares.len() < QUEUED_MAX {
            spares.extend(used);
        }
        self.at = 0;
        self.batch.len() > 0
    }
}

/// Returns what `read` returned for each recording.
///
/// A recording is not opened until its time comes, so a long series of files needs few threads.
pub fn weave<B: Batch, R: Send>(
    recordings: &[&Recording],
    read: impl Fn(usize, &Outlet<'_, B>) -> anyhow::Result<R> + Sync,
    loom: &mut impl Loom<B>,
) -> anyhow::Result<Vec<R>> {
    let due_ns = |recording: &Recording| {
        let start_ns = recording.inputs.iter().map(|it| it.span_ns.0).min().unwrap_or(0);
        start_ns.saturating_sub(CLOCK_SLACK_NS)
    };
    let mut waiting: Vec<_> = recordings.iter().map(|it| due_ns(it)).zip(0..).collect();
    waiting.sort_by_key(|it| Reverse(*it));
    let (spares, read) = (&Mutex::default(), &read);
    std::thread::scope(|scope| {
        let mut lanes: Vec<_> = recordings.iter().map(|_| None::<Lane<B>>).collect();
        let mut readers: Vec<_> = recordings.iter().map(|_| None).collect();
        let (mut results, mut next) = (Vec::new(), BinaryHeap::<Reverse<(u64, usize)>>::new());
        let (mut now_ns, mut started) = (0, Vec::new());
        loop {
            if let Some((due_ns, _)) = waiting.last().filter(|_| next.is_empty()) {
                now_ns = due_ns.saturating_add(CLOCK_SLACK_NS);
            }
            while let Some((_, lane)) = waiting.pop_if(|(due_ns, _)| *due_ns <= now_ns) {
                let (sender, queue) = sync_channel(QUEUED_MAX);
                let reader = move || read(lane, &Outlet { queue: sender, spares });
                readers[lane] = Some(std::thread::Builder::new().spawn_scoped(scope, reader)?);
                lanes[lane] = Some(Lane { queue, batch: Rc::default(), at: 0 });
                started.push(lane);
            }
            // Gives a lane's next rank, or collects its result.
            let mut step = |lanes: &mut [Option<Lane<B>>], loom: &mut _, index: usize| {
                let lane = lanes[index].as_mut().expect("started");
                if lane.advance(spares) {
                    return anyhow::Ok(Some((
                        Loom::<B>::rank(loom, index, &lane.batch, lane.at),
                        index,
                    )));
                }
                lanes[index] = None;
                let joined = readers[index].take().expect("started").join();
                results.push((index, joined.unwrap_or_else(|it| std::panic::resume_unwind(it))?));
                Ok(None)
            };
            for index in started.drain(..) {
                next.extend(step(&mut lanes, loom, index)?.map(Reverse));
            }
            let until_ns = waiting.last().map(|(due_ns, _)| *due_ns);
            while let Some(mut first) = next.peek_mut() {
                let Reverse((rank, index)) = *first;
                let Lane { batch, at, .. } = lanes[index].as_ref().expect("started");
                now_ns = batch.recv_ns(*at);
                if until_ns.is_some_and(|until_ns| until_ns <= now_ns) {
                    break;
                }
                loom.take(index, rank, batch, *at)?;
                match step(&mut lanes, loom, index)? {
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
