//! The deriver actor: one feed's next object, from the state that the one before it left.

use std::io;
use std::ops::Bound::{Excluded, Unbounded};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use dz_query::plan::{Current, OBJECT, Status};
use dz_query::{Link, Unit, UnitNames};
use dz_runtime::{Actor, Context, Inbox, wall_ns};
use dz_storage::ledger::{Derived, Entry};
use dz_storage::{CaptureFile, ReadError, VerifyError, durable};

use super::job::Job;
use super::poster::Commit;
use super::receipt::{Cursor, Receipt, Tail, short_digest};
use super::shared::{Fault, Load, Skip};
use super::work::{LentTurn, Object, Step, Turn};
use crate::lock;

const IDLE_WAKE: Duration = Duration::from_secs(60);

/// Why an object was not derived.
enum Refusal {
    Gone,
    Damaged(Fault, String),
    /// It is tried again on the next pass.
    Failed(Fault, anyhow::Error),
}

impl From<VerifyError> for Refusal {
    fn from(error: VerifyError) -> Self {
        match error {
            VerifyError::Io(error) | VerifyError::Read(ReadError::Io(error)) => {
                match error.kind() {
                    io::ErrorKind::NotFound => Self::Gone,
                    _ => Self::Failed(Fault::Io, error.into()),
                }
            }
            VerifyError::Read(ReadError::Newer { .. }) => Self::Failed(Fault::Replay, error.into()),
            VerifyError::Mismatch { .. } => Self::Damaged(Fault::Digest, error.to_string()),
            _ => Self::Damaged(Fault::Replay, error.to_string()),
        }
    }
}

fn failed<E: Into<anyhow::Error>>(kind: Fault) -> impl Fn(E) -> Refusal {
    move |error| Refusal::Failed(kind, error.into())
}

pub(super) struct Deriver {
    pub load: Arc<Load>,
    pub turns: Inbox<LentTurn>,
}

impl Actor for Deriver {
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        while !context.stop.is_requested() {
            if let Some(mut lent) = context.next(&self.turns, IDLE_WAKE).await.message() {
                context.fault_point();
                lent.turn.iter_mut().for_each(|turn| self.take(turn));
            }
        }
        Ok(())
    }
}

impl Deriver {
    fn take(&self, Turn { feed, step, cursor, derived }: &mut Turn) {
        let load = &*self.load;
        let mut worker = Worker { load, feed, cursor };
        let outcome = match &*step {
            _ if load.outbox.has_given_up() => Ok(()),
            Step::Object(object) if load.plan(feed, |plan| plan.is_stale(object.seen())) => {
                worker.object(object).map(|()| *derived = true)
            }
            Step::Object(_) => Ok(()),
            Step::Tail => worker.tail(),
        };
        match (outcome, step) {
            (Err(Refusal::Failed(kind, error)), _) => load.fault(kind, format_args!("{error:#}")),
            (Err(Refusal::Damaged(kind, why)), Step::Object(object)) => {
                *lock(&object.status) = Status::PassedOver;
                lock(&load.report).damaged += 1;
                load.damaged(&object.fingerprint, kind, &why);
            }
            (Err(Refusal::Gone), Step::Object(object)) => {
                *lock(&object.status) = Status::PassedOver;
                cursor.counted_gone += 1;
                load.skip(Skip::Evicted, 1);
            }
            _ => {}
        }
    }
}

struct Worker<'a> {
    load: &'a Load,
    feed: &'a str,
    cursor: &'a mut Cursor,
}

impl Worker<'_> {
    fn object(&mut self, object: &Object) -> Result<(), Refusal> {
        let Self { load, feed, .. } = *self;
        let (input, manifest, order) = (&object.input, object.manifest(), object.input.order());
        self.seek(load.plan(feed, |plan| plan.last(..order)))?;
        // Those that were passed over have been reported already. A later scan may not list them.
        let objects = load.objects();
        let siblings = objects.get(feed).map_or(&[][..], Vec::as_slice);
        let before = siblings[..siblings.partition_point(|it| it.input.order() < order)].iter();
        let passed_over = before.rev().take_while(|it| it.seen().status == Status::PassedOver);
        let reported = self.cursor.counted_gone.max(passed_over.count() as u64);

        let opened = dz_query::open(input, &manifest.identity(), Some(feed), false)?;
        let stated = CaptureFile::section(&input.path).map_err(VerifyError::from)?.drop_scope;
        if stated.is_some_and(|scope| scope != manifest.capture_drop_scope) {
            let why = format!("{}: its drop scope is not its manifest's", input.path.display());
            return Err(Refusal::Damaged(Fault::Scope, why));
        }
        let names = UnitNames::of(&manifest.identity(), Some(feed));
        let (name, done) = match load.job {
            Job::Derive(_) => (names.object(input), "loaded"),
            Job::Judge(_) => (names.object(input) + "-conformance", "judged"),
        };
        let post = |blocks| load.outbox.post(blocks);
        let mut unit = Unit::new(&*load.outbox.sink, &name, &post);
        let mut state = self.cursor.state.clone();
        let link = Link::between(state.last_segment(), opened.opening.chain.as_ref());
        let unjudged = load.job.run(&mut state, manifest, opened, &mut unit);
        lock(&load.report).unjudged_datagrams += unjudged.map_err(VerifyError::from)?;

        let receipt = Receipt { state, keys: std::mem::take(&mut unit.keys) };
        let earlier = load.plan(feed, |plan| plan.last(order..=order));
        let later = load.plan(feed, |plan| plan.last((Excluded(order), Unbounded)));
        let earlier_keys = self.receipt_of(earlier.as_ref())?.keys;
        let Cursor { current, tails, .. } = &mut *self.cursor;
        let posted = earlier_keys.iter().chain(tails.iter().flatten().flat_map(|it| &it.keys));
        current.retract(&receipt.keys, posted, later.as_ref()).iter().for_each(|it| unit.write(it));
        let digest = short_digest(durable::pack(&receipt.state).map_err(failed(Fault::Ledger))?);
        let bytes = durable::pack(&receipt).map_err(failed(Fault::Ledger))?;
        let name = format!("{OBJECT}{}", short_digest(&bytes));
        load.write_receipt(&name, &bytes).map_err(failed(Fault::Ledger))?;
        let totals = unit.finish().map_err(failed(Fault::Sink))?;
        if tails.as_ref().is_some_and(|tails| !tails.is_empty()) {
            let empty_tail = Unit::new(&*load.outbox.sink, &names.tail(), &post);
            empty_tail.finish().map_err(failed(Fault::Sink))?;
        }

        let superseded = earlier.map(|it| it.receipt).filter(|it| *it != name);
        let from_state = std::mem::replace(&mut self.cursor.digest, digest.clone());
        (self.cursor.state, self.cursor.counted_gone) = (receipt.state, 0);
        let recipe = load.job.recipe(feed);
        let derived = Some(Derived { order, from_state, state: digest, recipe, receipt: name });
        let tails = self.cursor.tails.replace(Vec::new()).into_iter().flatten();
        load.outbox.commit(Commit {
            rename: None,
            before: tails.filter_map(|it| self.path(&it.name)).collect(),
            entry: Some(Entry {
                derived,
                ..Entry::new(&manifest.object_key, &manifest.sha256, feed)
            }),
            after: superseded.iter().filter_map(|it| self.path(it)).collect(),
            totals,
            bytes_read: manifest.byte_count,
        });
        *lock(&object.status) = Status::Derived;
        if let evicted @ 1.. = link.missed.saturating_sub(reported) {
            let what = format!("{evicted} objects before {}", manifest.stem());
            tracing::warn!("feed {feed}: {what} were evicted before they were {done}");
            load.skip(Skip::Evicted, evicted);
        }
        Ok(())
    }

    /// Posts the rows that only the end of the input brings, unless they are posted.
    fn tail(&mut self) -> Result<(), Refusal> {
        let Self { load, feed, .. } = *self;
        self.seek(load.plan(feed, |plan| plan.last(..)))?;
        let Cursor { state, digest, current, tails, .. } = &mut *self.cursor;
        let name = format!("{}{digest}", Tail::prefix(feed));
        let Some(identity) = state.deriver.identity() else { return Ok(()) };
        if matches!(tails.as_deref(), Some([only]) if only.name == name) {
            return Ok(());
        }
        let post = |blocks| load.outbox.post(blocks);
        let names = UnitNames::of(&identity, Some(feed));
        let mut unit = Unit::new(&*load.outbox.sink, &names.tail(), &post);
        unit.derive_tail(&mut state.deriver.clone());
        let receipt = Receipt { keys: std::mem::take(&mut unit.keys), ..Default::default() };
        let posted = tails.iter().flatten().flat_map(|it| &it.keys);
        current.retract(&receipt.keys, posted, None).iter().for_each(|it| unit.write(it));
        // Written first, so that whatever reaches the sink can be retracted after a crash. Its name is
        // new, since a commit that is still held may remove an earlier attempt's.
        let unposted = format!("{name}-{}.unposted", wall_ns());
        let written = durable::pack(&receipt).and_then(|it| load.write_receipt(&unposted, &it));
        written.map_err(failed(Fault::Ledger))?;
        let totals = unit.finish().map_err(failed(Fault::Sink))?;

        let older = tails.replace(vec![Tail { name: name.clone(), keys: receipt.keys }]);
        let older = older.into_iter().flatten().filter(|it| it.name != name);
        let before = older.filter_map(|it| self.path(&it.name)).collect();
        let rename = self.path(&unposted).zip(self.path(&name));
        load.outbox.commit(Commit { rename, before, totals, ..Default::default() });
        Ok(())
    }

    /// Moves the cursor to just after `before`.
    fn seek(&mut self, before: Option<Derived>) -> Result<(), Refusal> {
        let Some(receipts) = &self.load.outbox.receipts else { return Ok(()) };
        let digest = before.as_ref().map(|it| it.state.clone()).unwrap_or_default();
        if self.cursor.digest != digest {
            let Receipt { state, keys } = self.receipt_of(before.as_ref())?;
            (self.cursor.state, self.cursor.digest) = (state, digest);
            self.cursor.current = Current::of(&keys);
        }
        if self.cursor.tails.is_none() {
            let (prefix, mut tails) = (Tail::prefix(self.feed), Vec::new());
            for name in receipts.names().map_err(failed(Fault::Ledger))? {
                if name.starts_with(&prefix) && !name.ends_with(".tmp") {
                    tails.push(Tail { keys: self.receipt(&name)?.keys, name });
                }
            }
            self.cursor.tails = Some(tails);
        }
        Ok(())
    }

    fn path(&self, receipt: &str) -> Option<PathBuf> {
        self.load.outbox.receipts.as_ref().map(|it| it.path(receipt))
    }

    fn receipt_of(&self, derived: Option<&Derived>) -> Result<Receipt, Refusal> {
        let usable = derived.filter(|it| self.load.job.can_resume(self.feed, &it.recipe));
        usable.map_or(Ok(Receipt::default()), |it| self.receipt(&it.receipt))
    }

    /// One that is lost counts as a break in the chain, which blames nobody.
    fn receipt(&self, name: &str) -> Result<Receipt, Refusal> {
        let Some(receipts) = &self.load.outbox.receipts else { return Ok(Receipt::default()) };
        let bytes = receipts.read(name).map_err(failed(Fault::Ledger))?;
        let receipt = bytes.context("it is missing").and_then(|bytes| Ok(durable::unpack(&bytes)?));
        Ok(receipt.unwrap_or_else(|error| {
            let path = receipts.path(name);
            let what = format!("{}: {error}; gaps that were open there are lost", path.display());
            self.load.fault(Fault::Ledger, what);
            Receipt::default()
        }))
    }
}
