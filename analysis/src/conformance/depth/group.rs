//! The snapshot port: begins, records and ends.

use dz_wire::PortRole::{Mktdata, Snapshot};
use dz_wire::message::{SnapshotBegin, SnapshotEnd, SnapshotLevel, SnapshotOrder};
use serde::{Deserialize, Serialize};

use super::levels::Levels;
use super::orders::{ORDERS_MAX, Orders};
use crate::conformance::context::RuleContext;
use crate::conformance::refdata::Refdata;
use crate::conformance::rules::Rule;
use crate::conformance::tally::{At, Breach, Doubt, Outcome, breach};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Group {
    pub instrument_id: u32,
    id: u32,
    pub anchor: u64,
    /// Its Last Instrument Seq.
    pub counter: u32,
    total: u32,
    seen: u32,
    pub begin: At,
    pub end: At,
    pub orders: Orders,
    pub levels: Levels,
    /// Why its records are not a book.
    pub flaw: Option<Doubt>,
    /// The instrument and anchor of the begin that came in place of its end.
    pub interrupter: Option<(u32, u64)>,
}

impl Group {
    pub fn weight(&self) -> usize {
        self.seen.min(self.total) as usize + 16
    }

    /// The mktdata number that it cannot be judged without.
    pub fn awaited_seq(&self) -> u64 {
        self.interrupter.map_or(self.anchor, |(_, anchor)| anchor)
    }

    /// A publisher may abandon a snapshot when it resets the instrument, and send a fresh one.
    pub fn judge_interruption(&self, reset_seq: Option<u64>, context: &mut RuleContext<'_>) {
        let (Some((other, anchor)), run) = (self.interrupter, context.run(Mktdata)) else { return };
        let outcome = match run.doubt_since(self.anchor.saturating_add(1)) {
            _ if reset_seq >= Some(self.anchor) => Outcome::Pass,
            _ if other != self.instrument_id => Outcome::Violation,
            Some(lost) => Outcome::Unverifiable(lost),
            None if run.has_reached(anchor) => Outcome::Violation,
            None => Outcome::Unverifiable(Doubt::Pending),
        };
        context.tallies.record(
            context.either(Rule::Grouping, Rule::LevelGrouping),
            &self.end,
            outcome,
            || {
                let found = format_args!("a begin for instrument {other}");
                breach(self.instrument_id, format_args!("the end of snapshot {}", self.id), found)
            },
        );
    }

    /// On market-by-price, every breach is of one rule, which passes once for a whole group.
    #[inline(always)]
    fn check(
        &mut self,
        rule: Rule,
        holds: bool,
        at: &At,
        context: &mut RuleContext<'_>,
        what: impl FnOnce() -> Breach,
    ) {
        if !holds || context.is_by_order() {
            context.tallies.check(context.either(rule, Rule::LevelGrouping), at, holds, what);
        }
        if !holds {
            self.flaw = Some(Doubt::Superseded);
        }
    }

    /// Returns whether to keep the record.
    #[inline(always)]
    fn record(&mut self, tag: u32, at: &At, context: &mut RuleContext<'_>) -> bool {
        let (instrument_id, id) = (self.instrument_id, self.id);
        self.check(Rule::GroupTag, tag == id, at, context, || {
            breach(instrument_id, format_args!("snapshot {id}"), tag)
        });
        self.seen = self.seen.saturating_add(1);
        if self.seen as usize > ORDERS_MAX {
            self.flaw.get_or_insert(Doubt::Overflow);
        }
        self.seen as usize <= ORDERS_MAX
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Groups {
    open: Option<Group>,
    /// The datagram of the latest end, after which only a begin may come.
    ended: Option<u64>,
    /// Records with no begin are going by, and have been counted once.
    is_adrift: bool,
}

impl Groups {
    pub fn open_id(&self) -> Option<u32> {
        self.open.as_ref().map(|it| it.instrument_id)
    }

    /// Ids repeat between instruments, so what follows a hole may be another group's.
    #[inline(always)]
    pub fn check_run(&mut self, context: &mut RuleContext<'_>) {
        if self.open.as_ref().is_some_and(|it| context.run(Snapshot).from > it.begin.seq) {
            self.abandon(Doubt::Loss, context);
        }
    }

    #[cold]
    fn abandon(&mut self, why: Doubt, context: &mut RuleContext<'_>) -> Option<u32> {
        let group = self.open.take()?;
        self.is_adrift = true;
        context.tallies.doubt(
            context.either(Rule::Grouping, Rule::LevelGrouping),
            &group.begin,
            why,
        );
        context.tallies.doubt(context.audit_rule(), &group.begin, why);
        Some(group.instrument_id)
    }

    #[inline(always)]
    fn current(
        &mut self,
        what: &str,
        at: &At,
        context: &mut RuleContext<'_>,
    ) -> Option<&mut Group> {
        self.check_run(context);
        if self.open.is_none() && !std::mem::replace(&mut self.is_adrift, true) {
            let doubt = match self.ended {
                Some(seq) => context.run(Snapshot).doubt_since(seq),
                None => (context.run(Snapshot).from > 0 || context.is_restart)
                    .then_some(Doubt::ColdStart),
            };
            let rule = context.either(Rule::Grouping, Rule::LevelGrouping);
            context.tallies.check_unless(rule, at, false, doubt, || breach(None, "a begin", what));
        }
        self.open.as_mut()
    }

    /// Returns the group that was still open.
    pub fn begin(
        &mut self,
        it: SnapshotBegin<'_>,
        depth_bound: u32,
        at: &At,
        context: &mut RuleContext<'_>,
    ) -> Option<Group> {
        self.check_run(context);
        self.is_adrift = false;
        let group = Group {
            instrument_id: it.instrument_id(),
            id: it.snapshot_id(),
            anchor: it.anchor_seq(),
            counter: it.last_instrument_seq(),
            total: it.total(),
            begin: *at,
            orders: Orders::expecting(if context.is_by_order() { it.total() } else { 0 }),
            levels: Levels::bounded(depth_bound),
            ..Default::default()
        };
        let interrupter = Some((it.instrument_id(), it.anchor_seq()));
        self.open.replace(group).map(|open| Group { interrupter, end: *at, ..open })
    }

    #[inline]
    pub fn order(
        &mut self,
        it: SnapshotOrder<'_>,
        refdata: &Refdata,
        at: &At,
        context: &mut RuleContext<'_>,
    ) {
        let Some(group) = self.current("an order", at, context) else { return };
        let (id, order_id) = (group.instrument_id, it.order_id());
        refdata.bounded(Rule::SnapshotPriceBound, id, it.price(), at, context);
        if group.total == 0 {
            group.check(Rule::EmptyGroup, false, at, context, || {
                breach(id, "no order", format_args!("order {order_id}"))
            });
        }
        if group.record(it.snapshot_id(), at, context) {
            let is_new = group.orders.list(it);
            group.check(Rule::GroupDuplicate, is_new, at, context, || {
                breach(id, "each order once", format_args!("order {order_id} again"))
            });
        }
    }

    #[inline]
    pub fn level(&mut self, it: SnapshotLevel<'_>, at: &At, context: &mut RuleContext<'_>) {
        let Some(group) = self.current("a level", at, context) else { return };
        if group.record(it.snapshot_id(), at, context) {
            let (id, is_new) = (group.instrument_id, group.levels.list(it));
            group.check(Rule::LevelGrouping, is_new, at, context, || {
                let (side, price, quantity) = (it.side(), it.price(), it.quantity());
                breach(
                    id,
                    "a new level with a quantity",
                    format_args!("side {side}, price {price}, quantity {quantity}"),
                )
            });
        }
    }

    pub fn end(
        &mut self,
        it: SnapshotEnd<'_>,
        at: &At,
        context: &mut RuleContext<'_>,
    ) -> Option<Group> {
        self.current("an end", at, context);
        (self.ended, self.is_adrift) = (Some(at.seq), false);
        let mut group = Group { end: *at, ..self.open.take()? };
        let Group { instrument_id, total, seen, .. } = group;
        let (began, ended) = (
            (instrument_id, group.anchor, group.id),
            (it.instrument_id(), it.anchor_seq(), it.snapshot_id()),
        );
        let name = |(id, anchor, snapshot)| {
            format!("instrument {id}, anchor {anchor}, snapshot {snapshot}")
        };
        group.check(Rule::GroupEnd, began == ended, at, context, || {
            breach(instrument_id, name(began), name(ended))
        });
        group.check(Rule::GroupTotal, seen == total, at, context, || {
            breach(instrument_id, format_args!("{total} records"), seen)
        });
        if (total, seen) == (0, 0) {
            group.check(Rule::EmptyGroup, true, at, context, Default::default);
        }
        if context.is_by_order() || group.flaw.is_none() {
            context.tallies.pass(context.either(Rule::Grouping, Rule::LevelGrouping), at);
        }
        Some(group)
    }

    /// Returns the instrument of the group that was still open.
    pub fn finish(&mut self, context: &mut RuleContext<'_>) -> Option<u32> {
        self.check_run(context);
        self.abandon(Doubt::Truncated, context)
    }
}
