//! The deriver actor: cuts one feed into windows, derives each as an object would be, and spools it.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::derive::Totals;
use dz_analysis::Deriver;
use dz_analysis::loss::Opening;
use dz_runtime::{Actor, Context, Wake, wall_ns};
use dz_schemas::{Derivation, Origin, Rows};
use dz_storage::spool::Window;
use dz_storage::staging::RunId;
use dz_storage::{ObjectHeader, durable, key_prefix};
use dz_wire::{Chain, Datagram, Observer, SegmentId};

use super::batch::{Batch, Batches, Item};
use super::{InlineFeed, InlineSettings, RETRY_AFTER};
use crate::lock;

/// A window is held in memory, so it also closes when its packed rows reach this.
const PACKED_MAX: u64 = 32 << 20;
const TICK: Duration = Duration::from_millis(50);

pub(crate) struct Windows {
    feed: Arc<InlineFeed>,
    settings: InlineSettings,
    header: ObjectHeader,
    input: Input,
    /// As of the last spooled window, packed.
    state: Option<Vec<u8>>,
    number: u64,
    /// The latest window, unless something may have been lost since.
    predecessor: Option<SegmentId>,
    run: RunId,
}

/// The items, one at a time.
struct Input {
    batches: Batches,
    batch: Batch,
    next: usize,
}

#[derive(PartialEq, Eq)]
enum Flow {
    More,
    End,
}

impl Input {
    #[inline]
    fn peek(&self) -> Option<Item> {
        self.batch.items.get(self.next).copied()
    }

    /// Waits a moment for the next batch.
    async fn refill(&mut self, context: &Context) -> Flow {
        context.fault_point();
        // Capture has stopped by the time that this is asked to, so what is queued is all there is.
        let fresh = match context.next(&self.batches.full, TICK).await {
            Wake::Message(fresh) => fresh,
            Wake::Timeout => return Flow::More,
            Wake::Stop => return Flow::End,
        };
        let mut spent = std::mem::replace(&mut self.batch, fresh);
        spent.items.clear();
        spent.bytes.clear();
        self.batches.spent.hint(spent);
        self.next = 0;
        Flow::More
    }
}

/// A window's rows, packed as they come.
#[derive(Default)]
struct Packed {
    sections: Vec<Vec<u8>>,
    totals: Totals,
}

impl Packed {
    fn add(&mut self, rows: &Rows) {
        let section = durable::pack(rows).expect("packing into memory cannot fail");
        *self.totals.rows.entry(rows.table.name).or_default() += rows.len as u64;
        self.totals.bytes += section.len() as u64;
        self.sections.push(section);
    }
}

impl Actor for Windows {
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        let (mut deriver, mut idle_since) = (self.resume(), Instant::now());
        loop {
            match self.input.peek() {
                Some(Item::Datagram(first, ..)) => {
                    self.window(&mut deriver, first.recv_ns, context).await;
                    idle_since = Instant::now();
                }
                Some(Item::Note(note)) => {
                    self.input.next += 1;
                    deriver.note(&note);
                }
                Some(Item::Quiet(now_ns)) => {
                    self.input.next += 1;
                    self.between_windows(&mut deriver, context, |it, emit| {
                        it.pass_time(now_ns, emit)
                    });
                }
                None if self.input.refill(context).await == Flow::End => {
                    self.between_windows(&mut deriver, context, |it, emit| _ = it.finish(emit));
                    return Ok(());
                }
                None if idle_since.elapsed() < self.settings.window_interval => {}
                None => {
                    lock(&self.feed.report).empty += 1;
                    idle_since = Instant::now();
                }
            }
        }
    }
}

impl Windows {
    pub fn new(
        feed: Arc<InlineFeed>,
        settings: &InlineSettings,
        header: ObjectHeader,
        batches: Batches,
        state: Option<Vec<u8>>,
        run: RunId,
    ) -> Self {
        let input = Input { batches, batch: Batch::default(), next: 0 };
        Self {
            feed,
            settings: settings.clone(),
            header,
            input,
            state,
            number: 0,
            predecessor: None,
            run,
        }
    }

    /// Goes back to the last window that was spooled. What came since is lost, and so is blind.
    fn resume(&mut self) -> Deriver {
        self.predecessor = None;
        let resumed = self.state.as_deref().map(durable::unpack).transpose();
        let resumed = resumed.inspect_err(|error| {
            self.feed.fault(format!("the spool's state is unreadable: {error}"))
        });
        resumed.ok().flatten().unwrap_or_default()
    }

    async fn window(&mut self, deriver: &mut Deriver, start_ns: u64, context: &Context) {
        let ObjectHeader { identity, feed, framing, roles_joined, watches_host, .. } = &self.header;
        let id = SegmentId { run_id: self.run.to_string(), segment_seq: self.number };
        let object_key = format!("live/{}/{start_ns}-{}", key_prefix(feed, identity), self.number);
        self.number += 1;
        let chain =
            Chain { id: id.clone(), predecessor: self.predecessor.take(), recovered: false };
        let drop_scope = Some(framing.drop_scope());
        let opening = Opening {
            feed: Some(feed.as_str().into()),
            chain: Some(chain),
            complete: true,
            watches_host: *watches_host,
            drop_scope,
            span_ns: None,
            joined: roles_joined.iter().map(|it| (it.role, it.group, it.port)).collect(),
        };
        let origin = Origin {
            segment_seq: id.segment_seq,
            drop_scope,
            roles_joined: opening.joined.clone(),
            object_key: object_key.clone(),
            ..Origin::of(identity, Derivation::Live)
        };

        let packed = RefCell::new(Packed::default());
        let mut deriving = deriver.open(&opening, origin, |rows| packed.borrow_mut().add(rows));
        let (opened, rotations, mut bytes) = (Instant::now(), self.feed.rotations.load(Relaxed), 0);
        while bytes < self.settings.window_bytes {
            match self.input.peek() {
                Some(item) => {
                    self.input.next += 1;
                    match item {
                        Item::Datagram(datagram, start, end) => {
                            deriving.datagram(&Datagram {
                                payload: &self.input.batch.bytes[start..end],
                                ..datagram
                            });
                            bytes += (end - start) as u64;
                        }
                        Item::Note(note) => deriving.note(&note),
                        Item::Quiet(_) => {}
                    }
                }
                None if self.input.refill(context).await == Flow::End => break,
                None => {
                    let packed_max = PACKED_MAX.min(self.feed.spool_budget.load(Relaxed) / 4);
                    let asked = self.feed.rotations.load(Relaxed) != rotations;
                    if asked
                        || opened.elapsed() >= self.settings.window_interval
                        || packed.borrow().totals.bytes >= packed_max
                    {
                        break;
                    }
                }
            }
        }
        deriving.close();
        lock(&self.feed.report).derived += 1;
        self.predecessor = Some(id);
        self.spool(deriver, (&object_key, start_ns), packed.into_inner(), context);
    }

    /// Spools the rows that time alone brings. They name the latest window.
    fn between_windows(
        &mut self,
        deriver: &mut Deriver,
        context: &Context,
        step: impl FnOnce(&mut Deriver, &mut dyn FnMut(&Rows)),
    ) {
        let mut packed = Packed::default();
        step(deriver, &mut |rows| packed.add(rows));
        if !packed.sections.is_empty() {
            let (now_ns, prefix) =
                (wall_ns(), key_prefix(&self.header.feed, &self.header.identity));
            self.spool(
                deriver,
                (&format!("live/{prefix}/{now_ns}-quiet"), now_ns),
                packed,
                context,
            );
        }
    }

    /// Waits for a disk that cannot be written, while capture drops and declares.
    fn spool(
        &mut self,
        deriver: &mut Deriver,
        (object_key, start_ns): (&str, u64),
        mut packed: Packed,
        context: &Context,
    ) {
        let state = durable::pack(deriver).expect("packing into memory cannot fail");
        packed.sections.insert(0, state);
        lock(&self.feed.report).rows.add(&packed.totals);
        loop {
            let acknowledged = self.feed.outbox.acknowledged_files();
            let (stored, kept, evicted) = self.feed.with_spool(|spool| {
                let (before, goes_last) =
                    (spool.evicted, |it: &Window| acknowledged.contains(&it.path));
                let stored = spool.store(object_key, start_ns, &packed.sections, goes_last);
                (stored, spool.holds_latest(), spool.evicted - before)
            });
            self.feed.unwritable.store(stored.is_err(), Relaxed);
            if let Err(error) = &stored {
                self.feed.fault(format!("cannot spool a window: {error}"));
            } else if evicted > 0 {
                self.feed.fault(format!("the spool is full; windows evicted: {evicted}"));
            }
            if kept {
                self.state = Some(packed.sections.swap_remove(0));
                return;
            }
            // On a full disk, only deleting windows that the sink has makes room for their ledger
            // lines. The poster's next try then comes first.
            let delete = |path: &&PathBuf| durable::remove(path).unwrap_or(false);
            let freed = stored.is_err() && acknowledged.iter().filter(delete).count() > 0;
            let wait = if freed { RETRY_AFTER * 2 } else { RETRY_AFTER / 2 };
            if stored.is_ok() || context.stop.sleep(wait) {
                lock(&self.feed.report).discarded += u64::from(stored.is_err());
                *deriver = self.resume();
                return;
            }
        }
    }
}
