//! The deriver actor: one feed's next object, from the state that the one before it left.
//!
//! An entry records the state that it was derived from. So an object that arrives out of turn, or
//! is derived differently, makes its successors stale, and they are derived again too.

use std::collections::HashSet;
use std::fmt::Display;
use std::io;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::atomic::Ordering::Relaxed;

use crate::derive::{Unit, UnitNames};
use anyhow::Context as _;
use dz_analysis::conformance::Judge;
use dz_analysis::{Deriver, MarketData};
use dz_runtime::{Context, wall_ns};
use dz_schemas::Rows;
use dz_storage::ledger::{Derived, Entry};
use dz_storage::{CaptureFile, Decoder, Manifest, ReadError, VerifyError, durable};
use dz_wire::SegmentId;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::metrics::{Fault, Skip};
use super::poster::Commit;
use super::work::{Object, Turn};
use super::{JudgedFeed, Load};
use crate::lock;

/// What receipts' names start with.
pub(super) const OBJECT: &str = "object-";
pub(super) const DAMAGED: &str = "damaged-";
const UNPOSTED: &str = ".unposted";

#[derive(Clone, Default, Serialize, Deserialize)]
struct State {
    deriver: Deriver,
    decoder: Decoder,
    /// In the judging load, which leaves the deriver idle.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    judge: Option<Judge>,
}

#[derive(Default, Serialize, Deserialize)]
struct Receipt {
    state: State,
    /// What would retract the unit's rows, since the loader's account cannot read them.
    keys: Vec<Rows>,
}

/// Where a feed's derivation stands. All of it can be read again from the receipts.
#[derive(Default)]
pub(super) struct Cursor {
    /// With its digest, which is empty before the first object.
    state: (State, String),
    /// Keys of the units just before, which must outlast the retraction of an older load.
    recent: HashSet<u64>,
    /// The names and keys of the tails that may have been posted; `None` until they are read.
    tails: Option<Vec<(String, Vec<Rows>)>>,
    /// Objects that were gone when their turn came, since the last that was derived.
    counted_gone: u64,
}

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

pub(super) fn short_digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(&Sha256::digest(bytes)[..12])
}

pub(super) fn derive(load: &Load, context: &Context) -> anyhow::Result<()> {
    while let Some(mut turn) = load.work.next() {
        context.fault_point();
        let object = turn.object.clone();
        let outcome = match &object {
            _ if load.outbox.has_given_up() => Ok(()),
            Some(object) if load.needs_deriving(object) => turn.object(load, object),
            Some(_) => Ok(()),
            None => turn.tail(load),
        };
        match (outcome, object) {
            (Err(Refusal::Failed(kind, error)), _) => load.fault(kind, format_args!("{error:#}")),
            (Err(Refusal::Damaged(kind, why)), Some(object)) => {
                object.passed_over.store(true, Relaxed);
                lock(&load.report).damaged += 1;
                load.damaged(&object.fingerprint, kind, why);
            }
            (Err(Refusal::Gone), Some(object)) => {
                object.passed_over.store(true, Relaxed);
                turn.cursor.counted_gone += 1;
                lock(&load.report).skip(Skip::Evicted, 1);
            }
            _ => {}
        }
    }
    Ok(())
}

impl Load {
    pub(super) fn needs_deriving(&self, object: &Object) -> bool {
        let (Manifest { feed, object_key, sha256, .. }, order) =
            (object.manifest(), object.input.order());
        if object.passed_over.load(Relaxed)
            || object.reload.load(Relaxed)
            || self.outbox.receipts.is_none()
        {
            return !object.passed_over.load(Relaxed) && !object.derived.load(Relaxed);
        }
        let own = self.outbox.last_entry(feed, (Included(order), Included(order)));
        let own = own.filter(|it| it.id() == (object_key.clone(), sha256.to_ascii_lowercase()));
        match own.and_then(|entry| entry.derived) {
            Some(own) if own.recipe != self.recipe(feed) && !self.recipe(feed).is_empty() => true,
            Some(own) => {
                self.derived_before(feed, Some(order)).is_some_and(|it| it.state != own.from_state)
            }
            None if !self.recipe(feed).is_empty() => true,
            None => {
                self.outbox.ledger().is_some_and(|ledger| ledger.get(object_key, sha256).is_none())
            }
        }
    }

    /// What is derived of a feed besides the transport tables. A new one is derived of every object.
    pub(super) fn recipe(&self, feed: &str) -> String {
        let describe = |it: &MarketData| {
            format!(
                "market_data magic={:#06x} snapshot_levels={}",
                it.magic.unwrap_or(0),
                it.snapshot_levels
            )
        };
        let market_data = || self.settings.market_data.get(feed).map(describe);
        self.judged(feed).map(JudgedFeed::recipe).or_else(market_data).unwrap_or_default()
    }

    /// Another rule set's state means nothing to this one, which starts cold after it.
    fn receipt_of(&self, feed: &str, derived: Option<&Derived>) -> Result<Receipt, Refusal> {
        let usable = derived.filter(|it| !self.is_judging || it.recipe == self.recipe(feed));
        usable.map_or(Ok(Receipt::default()), |it| self.receipt(&it.receipt))
    }

    fn derived_before(&self, feed: &str, order: Option<(u64, u64)>) -> Option<Derived> {
        self.outbox.last_entry(feed, (Unbounded, order.map_or(Unbounded, Excluded)))?.derived
    }

    pub(super) fn is_known_damaged(&self, fingerprint: &str) -> bool {
        self.outbox
            .receipts
            .as_ref()
            .is_some_and(|it| it.path(&format!("{DAMAGED}{fingerprint}")).exists())
    }

    /// Reports it, unless an earlier run has.
    pub(super) fn damaged(&self, fingerprint: &str, kind: Fault, why: impl Display) {
        if !self.is_known_damaged(fingerprint) || self.settings.reload.is_some() {
            self.fault(kind, format_args!("{why}; it is left out until it changes"));
            let mark = |it: &dz_storage::ledger::Receipts| {
                it.write(&format!("{DAMAGED}{fingerprint}"), why.to_string().as_bytes())
            };
            drop(self.outbox.receipts.as_ref().map(mark));
        }
    }

    /// One that is lost counts as a break in the chain, which blames nobody.
    fn receipt(&self, name: &str) -> Result<Receipt, Refusal> {
        let Some(receipts) = &self.outbox.receipts else { return Ok(Receipt::default()) };
        let bytes = receipts.read(name).map_err(failed(Fault::Ledger))?;
        let receipt = bytes.context("it is missing").and_then(|bytes| Ok(durable::unpack(&bytes)?));
        Ok(receipt.unwrap_or_else(|error| {
            let path = receipts.path(name);
            self.fault(
                Fault::Ledger,
                format_args!("{}: {error}; gaps that were open there are lost", path.display()),
            );
            Receipt::default()
        }))
    }
}

impl Turn<'_> {
    /// Moves the cursor to just after `before`.
    fn seek(&mut self, load: &Load, before: Option<&Derived>) -> Result<(), Refusal> {
        let (cursor, Some(receipts)) = (&mut self.cursor, &load.outbox.receipts) else {
            return Ok(());
        };
        let digest = before.map(|it| it.state.clone()).unwrap_or_default();
        if cursor.state.1 != digest {
            let Receipt { state, keys } = load.receipt_of(&self.feed, before)?;
            (cursor.state, cursor.recent) =
                ((state, digest), keys.iter().flat_map(Rows::key_hashes).collect());
        }
        if cursor.tails.is_none() {
            let names = receipts.names().map_err(failed(Fault::Ledger))?.into_iter();
            let names = names.filter(|name| {
                name.starts_with(&tail_prefix(&self.feed)) && !name.ends_with(".tmp")
            });
            cursor.tails =
                Some(
                    names
                        .map(|name| Ok((name.clone(), load.receipt(&name)?.keys)))
                        .collect::<Result<_, Refusal>>()?,
                );
        }
        Ok(())
    }

    fn object(&mut self, load: &Load, object: &Object) -> Result<(), Refusal> {
        let (input, manifest, order) = (&object.input, object.manifest(), object.input.order());
        self.seek(load, load.derived_before(&self.feed, Some(order)).as_ref())?;
        let mut opened = crate::derive::open(input, &manifest.identity(), Some(&self.feed), false)?;
        let stated = CaptureFile::section(&input.path).map_err(VerifyError::from)?.drop_scope;
        if stated.is_some_and(|scope| scope != manifest.capture_drop_scope) {
            let why = format!("{}: its drop scope is not its manifest's", input.path.display());
            return Err(Refusal::Damaged(Fault::Scope, why));
        }

        let (outbox, names) =
            (&*load.outbox, UnitNames::of(&manifest.identity(), Some(&self.feed)));
        let post = |blocks| outbox.post(blocks);
        let name = names.object(input) + if load.is_judging { "-conformance" } else { "" };
        let mut unit = Unit::new(&*outbox.sink, &name, &post);
        let (State { mut deriver, decoder, mut judge }, from_state) = self.cursor.state.clone();
        let last = judge.as_ref().map_or(deriver.last_segment(), Judge::last_segment);
        let missed = missed_before(last, manifest);
        opened.file.decoder = decoder;
        if let Some(how) = load.judged(&self.feed) {
            let refused = how.judge(&mut judge, manifest, &mut opened, &mut unit);
            lock(&load.report).unjudged_datagrams += refused.map_err(VerifyError::from)?;
        } else {
            deriver.set_market_data(load.settings.market_data.get(&self.feed).copied());
            unit.derive(&mut deriver, &mut opened).map_err(VerifyError::from)?;
        }

        let earlier = outbox
            .last_entry(&self.feed, (Included(order), Included(order)))
            .and_then(|it| it.derived);
        let earlier_keys = load.receipt_of(&self.feed, earlier.as_ref())?.keys;
        let receipt = Receipt {
            state: State { deriver, decoder: opened.file.decoder, judge },
            keys: std::mem::take(&mut unit.keys),
        };
        let is_last = outbox.last_entry(&self.feed, (Excluded(order), Unbounded)).is_none();
        self.retract(&mut unit, &receipt.keys, &earlier_keys, is_last);
        let state = short_digest(durable::pack(&receipt.state).map_err(failed(Fault::Ledger))?);
        let bytes = durable::pack(&receipt).map_err(failed(Fault::Ledger))?;
        let name = format!("{OBJECT}{}", short_digest(&bytes));
        outbox
            .receipts
            .as_ref()
            .map(|it| it.write(&name, &bytes))
            .transpose()
            .map_err(failed(Fault::Ledger))?;
        let totals = unit.finish().map_err(failed(Fault::Sink))?;
        if self.cursor.tails.as_ref().is_some_and(|tails| !tails.is_empty()) {
            Unit::new(&*outbox.sink, &names.tail(), &post).finish().map_err(failed(Fault::Sink))?;
        }

        let superseded = earlier.filter(|it| it.receipt != name).zip(outbox.receipts.as_ref());
        let derived = Derived {
            order,
            from_state,
            state: state.clone(),
            recipe: load.recipe(&self.feed),
            receipt: name,
        };
        let entry = Entry::new(&manifest.object_key, &manifest.sha256, &self.feed);
        outbox.commit(Commit {
            before: self.take_tails(load),
            entry: Some(Entry { derived: Some(derived), ..entry }),
            after: superseded
                .map(|(it, receipts)| receipts.path(&it.receipt))
                .into_iter()
                .collect(),
            totals,
            bytes_read: manifest.byte_count,
        });
        let accounted = self.after_passed_over.max(std::mem::take(&mut self.cursor.counted_gone));
        if let evicted @ 1.. = missed.saturating_sub(accounted) {
            tracing::warn!(
                "feed {}: {evicted} objects before {} were evicted before they were {}",
                self.feed,
                manifest.stem(),
                if load.is_judging { "judged" } else { "loaded" }
            );
            lock(&load.report).skip(Skip::Evicted, evicted);
        }
        object.derived.store(true, Relaxed);
        object.reload.store(false, Relaxed);
        (self.cursor.state, self.derived) = ((receipt.state, state), true);
        Ok(())
    }

    /// Posts the rows that only the end of the input brings, unless they are posted.
    fn tail(&mut self, load: &Load) -> Result<(), Refusal> {
        self.seek(load, load.derived_before(&self.feed, None).as_ref())?;
        let (outbox, (State { deriver, .. }, digest)) = (&*load.outbox, &self.cursor.state);
        let name = format!("{}{digest}", tail_prefix(&self.feed));
        let Some(identity) = deriver.identity() else { return Ok(()) };
        if matches!(self.cursor.tails.as_deref(), Some([(only, _)]) if *only == name) {
            return Ok(());
        }
        let post = |blocks| outbox.post(blocks);
        let mut unit =
            Unit::new(&*outbox.sink, &UnitNames::of(&identity, Some(&self.feed)).tail(), &post);
        unit.derive_tail(&mut deriver.clone());
        let receipt = Receipt { keys: std::mem::take(&mut unit.keys), ..Default::default() };
        self.retract(&mut unit, &receipt.keys, &[], true);
        // Written first, so that whatever reaches the sink can be retracted after a crash. Its name is
        // new, since a commit that is still held may remove an earlier attempt's.
        let unposted = format!("{name}-{}{UNPOSTED}", wall_ns());
        let receipts = outbox.receipts.as_ref();
        let written = receipts.map(|it| it.write(&unposted, &durable::pack(&receipt)?));
        written.transpose().map_err(failed(Fault::Ledger))?;
        let totals = unit.finish().map_err(failed(Fault::Sink))?;

        let mut before: Vec<_> =
            receipts.map(|it| (it.path(&unposted), Some(it.path(&name)))).into_iter().collect();
        self.cursor.tails.iter_mut().for_each(|tails| tails.retain(|(other, _)| *other != name));
        before.extend(self.take_tails(load));
        outbox.commit(Commit { before, totals, ..Default::default() });
        (self.cursor.tails, self.cursor.recent) =
            (Some(vec![(name, receipt.keys)]), HashSet::new());
        Ok(())
    }

    /// Retracts the rows of `earlier` and of the tails that are not among `keys`.
    fn retract(&mut self, unit: &mut Unit<'_>, keys: &[Rows], earlier: &[Rows], is_last: bool) {
        let Cursor { recent, tails, .. } = &mut self.cursor;
        let old: Vec<_> =
            earlier.iter().chain(tails.iter().flatten().flat_map(|(_, keys)| keys)).collect();
        if !old.is_empty() || !is_last {
            recent.extend(keys.iter().flat_map(Rows::key_hashes));
        }
        old.into_iter().for_each(|rows| unit.write(&rows.retraction(|key| !recent.contains(&key))));
        if is_last {
            *recent = HashSet::new();
        }
    }

    fn take_tails(&mut self, load: &Load) -> Vec<(std::path::PathBuf, Option<std::path::PathBuf>)> {
        let names =
            self.cursor.tails.replace(Vec::new()).into_iter().flatten().map(|(name, _)| name);
        names.filter_map(|name| Some((load.outbox.receipts.as_ref()?.path(&name), None))).collect()
    }
}

fn tail_prefix(feed: &str) -> String {
    format!("tail-{}-", short_digest(feed))
}

/// How many objects, at least, came between the last that was derived and this one.
fn missed_before(last: Option<&SegmentId>, manifest: &Manifest) -> u64 {
    match last {
        Some(last) if last.run_id == manifest.run_id => {
            manifest.segment_seq.saturating_sub(last.segment_seq + 1)
        }
        Some(last) if manifest.segment_seq == 0 => match &manifest.predecessor {
            Some(named) if named.run_id == last.run_id => {
                named.segment_seq.saturating_sub(last.segment_seq)
            }
            named => named.as_ref().map_or(0, |it| it.segment_seq + 1),
        },
        Some(_) => manifest.segment_seq,
        None => 0,
    }
}
