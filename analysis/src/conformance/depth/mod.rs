//! The rules of the two feeds that have books.
//!
//! A snapshot may arrive well before or after the deltas that it includes. So an instrument's book
//! trails its deltas, which wait in a journal, and a snapshot waits until mktdata has passed its
//! anchor. The two then meet at the snapshot's own counter.

mod entry;
mod group;
mod instrument;
mod levels;
mod listings;
mod orders;
mod recovery;
mod rotation;

use std::collections::VecDeque;

use dz_wire::PortRole::{Mktdata, Snapshot};
use dz_wire::message::*;
use dz_wire::{Feed, SECOND};
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::context::RuleContext;
use super::options::INSTRUMENTS_MAX;
use super::refdata::Refdata;
use super::rules::Rule;
use super::tally::{At, Doubt, Outcome, breach};
use crate::loss::GAP_OPEN_NS;
use crate::market::sorted;
use entry::padded;
use group::{Group, Groups};
use instrument::Instrument;
use listings::{Delisting, Listings};
use rotation::Rotation;

/// How long a delta waits for a snapshot from before it, and a snapshot for its deltas.
const PATIENCE_NS: u64 = 30 * SECOND;
/// Deltas of one channel in journals, past which the older half is applied. The first stays in
/// cache. The second is for a channel whose snapshots have come too late for it.
const JOURNALLED_MAX: [usize; 2] = [1 << 15, 1 << 19];
/// Snapshots of one channel that wait, each counted with its records.
const PENDING_MAX: usize = 1 << 20;
/// A snapshot may overtake this many mktdata datagrams inside the publisher, or for this long.
const SEND_QUEUE: (u64, u64) = (8, SECOND / 10);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Depth {
    /// In the order that they were first seen, so that sweeps are repeatable.
    instruments: Vec<Instrument>,
    #[serde(serialize_with = "sorted")]
    index: HashMap<u32, usize>,
    journalled: usize,
    snapshots_lag: bool,
    groups: Groups,
    pending: VecDeque<Group>,
    pending_records: usize,
    rotation: Rotation,
    /// How many batches have closed, and the latest one's id and datagram.
    batches: (u32, Option<(u32, u64)>),
    listings: Option<Listings>,
    /// When the first snapshot was sent.
    first_ns: Option<u64>,
    /// For the instruments that are yet to be seen: when any may last have been delisted.
    floor_ns: u64,
}

impl RuleContext<'_> {
    /// The same rule has an id of its own on each feed.
    #[inline]
    fn either(&self, by_order: Rule, by_price: Rule) -> Rule {
        if self.is_by_order() { by_order } else { by_price }
    }

    #[inline]
    fn is_by_order(&self) -> bool {
        self.feed == Feed::MarketByOrder
    }

    fn audit_rule(&self) -> Rule {
        self.either(Rule::OrdersAudit, Rule::LevelsAudit)
    }
}

impl Depth {
    #[inline(always)]
    fn instrument(&mut self, id: u32) -> Option<&mut Instrument> {
        let index = self.index.get(&id).copied().or_else(|| self.admit(id))?;
        Some(&mut self.instruments[index])
    }

    #[cold]
    fn admit(&mut self, id: u32) -> Option<usize> {
        let index = Some(self.instruments.len()).filter(|it| *it < INSTRUMENTS_MAX)?;
        self.index.insert(id, index);
        self.instruments.push(Instrument::new(id, self.floor_ns));
        Some(index)
    }

    /// `bytes` is the message, and `payload` its datagram.
    #[inline(always)]
    pub fn message(
        &mut self,
        message: Message<'_>,
        (bytes, payload): (&[u8], &[u8]),
        refdata: &Refdata,
        at: &At,
        context: &mut RuleContext<'_>,
    ) {
        let (id, counter, bytes) = match message {
            Message::LevelUpdate(it) => {
                (it.instrument_id(), it.instrument_seq(), padded::<{ LevelUpdate::LEN }>(bytes))
            }
            Message::BookClear(it) => {
                (it.instrument_id(), it.instrument_seq(), padded::<{ BookClear::LEN }>(bytes))
            }
            Message::OrderCancel(it) => {
                (it.instrument_id(), it.instrument_seq(), padded::<{ OrderCancel::LEN }>(bytes))
            }
            Message::OrderAdd(it) => {
                refdata.bounded(Rule::AddPriceBound, it.instrument_id(), it.price(), at, context);
                (it.instrument_id(), it.instrument_seq(), padded::<{ OrderAdd::LEN }>(bytes))
            }
            Message::OrderExecute(it) => {
                refdata.bounded(Rule::FillPriceBound, it.instrument_id(), it.price(), at, context);
                if let Some(own) = self.instrument(it.instrument_id()) {
                    own.trades.fill(it.trade_id(), at);
                }
                (it.instrument_id(), it.instrument_seq(), padded::<{ OrderExecute::LEN }>(bytes))
            }
            Message::SnapshotLevel(it) => return self.groups.level(it, at, context),
            Message::SnapshotOrder(it) => return self.groups.order(it, refdata, at, context),
            _ => return self.other(message, payload, at, context),
        };
        let batches = self.batches.0;
        let Some(instrument) = self.instrument(id) else {
            return context.tallies.doubt(
                context.either(Rule::Density, Rule::LevelDensity),
                at,
                Doubt::Overflow,
            );
        };
        instrument.delta(counter, bytes, batches, at, context);
        self.journalled += 1;
        if self.journalled > self.journal_room() {
            self.shed(context);
        }
    }

    fn other(
        &mut self,
        message: Message<'_>,
        payload: &[u8],
        at: &At,
        context: &mut RuleContext<'_>,
    ) {
        match message {
            Message::Trade(it) if context.is_by_order() => self.trade(it, payload, at, context),
            Message::BatchBoundary(it) if context.is_by_order() => self.batch(it, at, context),
            Message::InstrumentReset(it) => {
                if let Some(own) = self.instrument(it.instrument_id()) {
                    own.reset(it.new_anchor_seq(), at, context);
                }
            }
            Message::SnapshotBegin(it, depth) => {
                self.first_ns.get_or_insert(at.send_ns);
                let depth_bound = depth.map_or(0, |it| it.depth_bound());
                let interrupted = self.groups.begin(it, depth_bound, at, context);
                interrupted.into_iter().for_each(|group| self.queue(group));
                if let Some(own) = self.instrument(it.instrument_id()) {
                    own.begin_snapshot(it, at, context);
                }
            }
            Message::SnapshotEnd(it) => {
                self.groups.end(it, at, context).into_iter().for_each(|group| self.queue(group));
            }
            _ => {}
        }
    }

    fn queue(&mut self, group: Group) {
        self.pending_records += group.weight();
        self.pending.push_back(group);
    }

    fn trade(&mut self, it: Trade<'_>, payload: &[u8], at: &At, context: &mut RuleContext<'_>) {
        let (id, trade_id) = (it.instrument_id(), it.trade_id());
        let Some(instrument) = self.instrument(id).filter(|_| trade_id != 0) else {
            return context.tallies.na(Rule::TradeGrouping, at);
        };
        let is_its_fill =
            |other| matches!(other, Message::OrderExecute(fill) if fill.trade_id() == trade_id);
        let holds = instrument.trades.has(trade_id)
            || Messages::new(payload).into_iter().flatten().any(is_its_fill);
        let doubt = instrument.trades.doubt(at, context.run(Mktdata));
        context.tallies.check_unless(Rule::TradeGrouping, at, holds, doubt, || {
            breach(id, format_args!("a fill of trade {trade_id}"), "none")
        });
    }

    fn batch(&mut self, it: BatchBoundary<'_>, at: &At, context: &mut RuleContext<'_>) {
        let id = it.batch_id();
        if let Some((last, seq)) = self.batches.1.replace((id, at.seq)) {
            let run = context.run(Mktdata);
            let is_ragged =
                run.follows_gap && at.send_ns.saturating_sub(run.from_ns) <= GAP_OPEN_NS;
            let outcome = match run.doubt_since(seq) {
                // A block number that is cut to 32 bits wraps.
                _ if id.wrapping_sub(last) as i32 >= 0 => Outcome::Pass,
                Some(lost) => Outcome::Unverifiable(lost),
                // The spec's checker does not count this on a port that has lost anything.
                None if is_ragged => Outcome::Suspected,
                None => Outcome::Violation,
            };
            context.tallies.record(Rule::BatchOrder, at, outcome, || {
                breach(None, format_args!("{last} or more"), id)
            });
        }
        self.batches.0 = self.batches.0.wrapping_add(1);
    }

    #[inline]
    fn journal_room(&self) -> usize {
        JOURNALLED_MAX[usize::from(self.snapshots_lag)].max(4 * self.instruments.len())
    }

    /// Of the snapshots that have begun and are not judged. Their books must not move on.
    fn in_hand(&self) -> HashSet<u32> {
        self.pending.iter().map(|it| it.instrument_id).chain(self.groups.open_id()).collect()
    }

    /// `journalled` only rises, so this first finds how many there really are.
    #[cold]
    fn shed(&mut self, context: &mut RuleContext<'_>) {
        let count = |all: &[Instrument]| all.iter().map(Instrument::journalled).sum();
        let crowded = self.journal_room() / 4 * 3;
        self.journalled = count(&self.instruments);
        if self.journalled > crowded {
            let spared = if self.snapshots_lag { HashSet::default() } else { self.in_hand() };
            let others = self.instruments.iter_mut().filter(|it| !spared.contains(&it.id));
            others.for_each(|it| it.apply_first(it.journalled().div_ceil(2), context));
            self.journalled = count(&self.instruments);
            self.snapshots_lag |= self.journalled > crowded;
        }
    }

    pub fn after_summary(
        &mut self,
        it: ManifestSummary<'_>,
        at: &At,
        refdata: &Refdata,
        context: &mut RuleContext<'_>,
    ) {
        // Earlier summaries were lost, over more time than a recording's start explains.
        let has_waited = self.first_ns.is_some_and(|ns| at.send_ns.saturating_sub(ns) > 2 * SECOND);
        if self.listings.is_none() && has_waited && context.run(at.role).from > 0 {
            self.delist(Some(Delisting { kept: Default::default(), sent_ns: at.send_ns }), context);
        }
        let listings = self.listings.get_or_insert(Listings::new(it, at));
        let delisting = listings.summary(it, at, refdata, context.run(at.role).from_ns);
        self.delist(delisting, context);
        self.listings.inspect(|it| it.confirm(context));
        if context.is_by_order() {
            self.rotation.judge(refdata, context);
        }
    }

    pub fn after_definition(&mut self, refdata: &Refdata, context: &mut RuleContext<'_>) {
        let delisting = self.listings.as_mut().and_then(|it| it.prune(refdata));
        self.delist(delisting, context);
    }

    fn delist(&mut self, delisting: Option<Delisting>, context: &mut RuleContext<'_>) {
        let Some(delisting) = delisting else { return };
        self.floor_ns = delisting.sent_ns;
        let others = self.instruments.iter_mut().filter(|it| !delisting.kept.contains(&it.id));
        others.for_each(|it| it.end_listing(delisting.sent_ns, context));
        delisting.excuse_held(context);
    }

    #[inline]
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Judges the snapshots that mktdata has caught up with, and those that arrived before `until_ns`.
    pub fn settle(&mut self, until_ns: Option<u64>, context: &mut RuleContext<'_>) {
        while let Some(group) = self.pending.front() {
            let (run, begin) = (*context.run(Mktdata), group.begin);
            let is_overdue =
                until_ns >= Some(group.end.recv_ns) || self.pending_records > PENDING_MAX;
            let anchor = match run.latest {
                _ if run.has_reached(group.awaited_seq()) => Outcome::Pass,
                Some(latest) if is_beyond(group.anchor, &begin, &latest) => Outcome::Violation,
                _ if !is_overdue => return,
                Some(_) => Outcome::Unverifiable(Doubt::Pending),
                None => Outcome::Unverifiable(Doubt::ColdStart),
            };
            let Some(group) = self.pending.pop_front() else { return };
            self.pending_records -= group.weight();
            let Some(instrument) = self.instrument(group.instrument_id) else {
                context.tallies.doubt(context.audit_rule(), &group.end, Doubt::Overflow);
                continue;
            };
            if group.interrupter.is_some() {
                group.judge_interruption(instrument.reset_seq, context);
                continue;
            }
            if context.is_by_order() {
                context.tallies.record(Rule::AnchorExists, &begin, anchor, || {
                    let latest = run.latest.unwrap_or_default().seq;
                    breach(group.instrument_id, format_args!("at most {latest}"), group.anchor)
                });
            }
            let (id, is_regular) = (group.instrument_id, instrument.is_regular(&group, context));
            let is_late = instrument.has_passed(group.anchor);
            instrument.snapshot(group, anchor, context);
            self.snapshots_lag |= is_late;
            self.rotation.snapshot(id, is_regular && anchor == Outcome::Pass, &begin, context);
        }
    }

    pub fn sweep(&mut self, now_ns: u64, context: &mut RuleContext<'_>) {
        let until_ns = now_ns.saturating_sub(PATIENCE_NS);
        self.groups.check_run(context);
        self.settle(Some(until_ns), context);
        let in_hand = self.in_hand();
        for instrument in self.instruments.iter_mut().filter(|it| !in_hand.contains(&it.id)) {
            instrument.sweep(until_ns, self.batches.0, context);
        }
    }

    pub fn finish(&mut self, refdata: &Refdata, context: &mut RuleContext<'_>) {
        let cut_short = self.groups.finish(context);
        self.settle(Some(u64::MAX), context);
        for instrument in &mut self.instruments {
            if cut_short != Some(instrument.id) {
                instrument.sweep(u64::MAX, self.batches.0, context);
            }
            instrument.finish(context);
        }
        if context.is_by_order() && context.run(Snapshot).latest.is_some() {
            self.rotation.finish(refdata, context);
        }
        Listings::finish(self.listings, context);
    }
}

/// Whether `latest`, of mktdata, proves that its port had not reached `anchor` by `begin`.
fn is_beyond(anchor: u64, begin: &At, latest: &At) -> bool {
    let short_by = anchor.saturating_sub(latest.seq);
    match latest.send_ns.checked_sub(begin.send_ns) {
        Some(later_ns @ 1..) => short_by > SEND_QUEUE.0 || short_by > 1 && later_ns > SEND_QUEUE.1,
        // No publisher sends a datagram a nanosecond, even on a clock that ticks by the second.
        _ => short_by > (begin.send_ns - latest.send_ns).saturating_add(SECOND),
    }
}
