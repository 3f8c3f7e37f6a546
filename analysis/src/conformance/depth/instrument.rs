//! One instrument: its counter, its journal, and its book's audit against each snapshot.

use std::collections::VecDeque;

use dz_wire::PortRole::{Mktdata, Snapshot};
use dz_wire::message::{OrderExecute, SnapshotBegin};
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::group::Group;
use super::levels::Levels;
use super::orders::{Orders, Trades};
use super::recovery::Recovery;
use crate::conformance::context::RuleContext;
use crate::conformance::rules::Rule;
use crate::conformance::tally::{At, Doubt, Outcome, breach};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Instrument {
    pub id: u32,
    /// The latest delta, if it has left the journal.
    settled: Option<Entry>,
    journal: VecDeque<Entry>,
    /// The counter that the book stands at.
    applied: Option<u32>,
    /// Set while the book is a snapshot and every delta since: the first number after its anchor.
    whole_from: Option<u64>,
    /// Why it is not whole, once it has been.
    spoiled: Option<Doubt>,
    /// No snapshot anchored before this describes the book.
    floor: u64,
    orders: Orders,
    levels: Levels,
    pub trades: Trades,
    pub reset_seq: Option<u64>,
    /// There has been no delta since that reset.
    is_reset: bool,
    recovery: Option<Box<Recovery>>,
    /// The latest snapshot's anchor, id and datagram.
    snapshot: Option<(u64, u32, u64)>,
    /// Audits running that have failed.
    mismatches: u32,
    /// The snapshot port's number when a snapshot last became the book, unless one has been passed
    /// over since.
    based_at: Option<u64>,
    /// It may have been delisted at this send time, so no earlier snapshot describes the book.
    floor_ns: u64,
    /// No delta has been sent since then, and a new listing may count from the start.
    may_restart: bool,
}

/// How far `new` is after `old`, on a counter that may wrap.
#[inline]
fn step(old: u32, new: u32) -> i32 {
    new.wrapping_sub(old) as i32
}

impl Instrument {
    pub fn new(id: u32, floor_ns: u64) -> Self {
        Self { id, floor_ns, ..Default::default() }
    }

    pub fn journalled(&self) -> usize {
        self.journal.len()
    }

    /// Whether a delta after this number has been applied.
    pub fn has_passed(&self, anchor: u64) -> bool {
        self.settled.is_some_and(|it| it.seq > anchor)
    }

    /// The deltas that are remembered, latest first.
    #[inline]
    fn deltas(&self) -> impl Iterator<Item = &Entry> {
        self.journal.iter().rev().chain(&self.settled)
    }

    #[inline(always)]
    pub fn delta(
        &mut self,
        counter: u32,
        bytes: [u8; OrderExecute::LEN],
        batches: u32,
        at: &At,
        context: &mut RuleContext<'_>,
    ) {
        let unbroken_from = context.run(Mktdata).from;
        let entry =
            Entry { bytes, counter, batches, seq: at.seq, recv_ns: at.recv_ns, unbroken_from };
        let follows = self
            .journal
            .back()
            .or(self.settled.as_ref())
            .is_some_and(|last| last.counter.checked_add(1) == Some(counter));
        if follows && !self.is_reset {
            context.tallies.pass(context.either(Rule::Density, Rule::LevelDensity), at);
            context
                .tallies
                .pass(context.either(Rule::CounterRestart, Rule::LevelCounterRestart), at);
            if context.is_by_order() {
                context.tallies.pass(Rule::CounterWrap, at);
            }
        } else if !self.judge_counter(&entry, at, context) {
            return;
        }
        self.may_restart &= at.send_ns < self.floor_ns;
        self.journal.push_back(entry);
    }

    /// Returns whether the delta is a new one.
    #[cold]
    fn judge_counter(&mut self, entry: &Entry, at: &At, context: &mut RuleContext<'_>) -> bool {
        let (id, counter, is_reset) = (self.id, entry.counter, std::mem::take(&mut self.is_reset));
        if is_reset {
            self.recovery.take_if(|it| it.resume(counter, at, context));
        }
        let density = context.either(Rule::Density, Rule::LevelDensity);
        let Some(&last) = self.deltas().next() else {
            let doubt = (entry.unbroken_from > 0 || context.is_restart).then_some(Doubt::ColdStart);
            if context.is_by_order() {
                let doubt = doubt.or(is_reset.then_some(Doubt::Superseded));
                context.tallies.check_unless(Rule::FirstValue, at, counter == 1, doubt, || {
                    breach(id, 1, counter)
                });
            }
            return true;
        };
        let (next, lost) = (last.counter.wrapping_add(1), entry.doubt_since(last.seq));
        let what = || breach(id, next, counter);
        let back = usize::try_from(-i64::from(step(last.counter, counter))).ok();
        let twin = back.and_then(|back| self.deltas().nth(back.min(self.journal.len() + 1)));
        let is_copy = twin.filter(|it| it.counter == counter).map(|it| it.bytes == entry.bytes);

        if counter == next || last.counter == u32::MAX && counter == 1 {
            context.tallies.pass(density, at);
            if context.is_by_order() {
                context.tallies.check(Rule::CounterWrap, at, last.counter != u32::MAX, || {
                    breach(id, "a new era before the counter overflows", counter)
                });
            }
        } else if is_copy == Some(true) {
            context.is_by_order().then(|| context.tallies.pass(Rule::DivergentDelta, at));
            return false;
        } else if counter == 1 && last.counter > 1 {
            let rule = context.either(Rule::CounterRestart, Rule::LevelCounterRestart);
            context.tallies.check_unless(rule, at, false, lost.or(self.relisting()), what);
        } else if is_copy.is_some() && !is_reset {
            let rule = context.either(Rule::DivergentDelta, Rule::LevelDensity);
            let doubt = lost.or(self.relisting().filter(|_| counter == 1));
            context.tallies.check_unless(rule, at, false, doubt, || {
                breach(id, format_args!("the delta that was number {counter}"), "a different one")
            });
            self.forget_book(context);
            self.floor = at.seq.saturating_add(1);
            return false;
        } else {
            // After a reset, the recovery snapshot says where the counter stands.
            let doubt = lost.or(is_reset.then_some(Doubt::Superseded));
            context.tallies.check_unless(density, at, false, doubt, what);
        }
        if back.is_some() && !is_reset {
            // The journal has to count upwards.
            self.forget_book(context);
            self.floor = at.seq;
        }
        true
    }

    fn clear(&mut self, why: Doubt) {
        self.spoiled = self.whole_from.take().map(|_| why).or(self.spoiled);
        (self.applied, self.mismatches) = (None, 0);
        self.orders.clear();
        self.levels = Levels::default();
    }

    pub fn forget_book(&mut self, context: &mut RuleContext<'_>) {
        self.apply_first(self.journal.len(), context);
        self.clear(Doubt::Untrusted);
    }

    pub fn end_listing(&mut self, sent_ns: u64, context: &mut RuleContext<'_>) {
        self.forget_book(context);
        (self.floor_ns, self.may_restart) = (sent_ns, true);
    }

    fn relisting(&self) -> Option<Doubt> {
        self.may_restart.then_some(Doubt::Transition)
    }

    /// Moves the book on by the journal's first `count` deltas.
    pub fn apply_first(&mut self, count: usize, context: &mut RuleContext<'_>) {
        for _ in 0..count {
            let Some(entry) = self.journal.pop_front() else { break };
            if self.applied.is_some_and(|applied| step(applied, entry.counter) != 1) {
                let since = self.settled.map_or(0, |it| it.seq);
                self.clear(entry.doubt_since(since).unwrap_or(Doubt::Untrusted));
            }
            let is_sound = match context.is_by_order() {
                true => {
                    self.orders.apply(&entry, self.id, self.whole_from.ok_or(self.doubt()), context)
                }
                false => self.whole_from.is_none() || self.levels.apply(&entry),
            };
            if !is_sound {
                self.clear(Doubt::Untrusted);
            }
            (self.applied, self.settled) = (Some(entry.counter), Some(entry));
        }
    }

    /// Why the book is not whole.
    fn doubt(&self) -> Doubt {
        self.spoiled.unwrap_or(Doubt::ColdStart)
    }

    pub fn reset(&mut self, anchor: u64, at: &At, context: &mut RuleContext<'_>) {
        self.forget_book(context);
        (self.floor, self.reset_seq, self.is_reset) = (at.seq.min(anchor), Some(at.seq), true);
        let recovery = context.is_by_order().then(|| Box::new(Recovery::new(self.id, anchor, at)));
        std::mem::replace(&mut self.recovery, recovery)
            .inspect(|it| it.give_up(Doubt::Superseded, context));
    }

    pub fn begin_snapshot(
        &mut self,
        it: SnapshotBegin<'_>,
        at: &At,
        context: &mut RuleContext<'_>,
    ) {
        let (id, anchor, snapshot_id) = (self.id, it.anchor_seq(), it.snapshot_id());
        let earlier = self.snapshot.replace((anchor, snapshot_id, at.seq));
        match earlier {
            _ if !context.is_by_order() => {}
            None => {
                context.tallies.doubt(Rule::AnchorOrder, at, Doubt::ColdStart);
                context.tallies.doubt(Rule::SnapshotIdOrder, at, Doubt::ColdStart);
            }
            Some((last_anchor, last_id, seq)) => {
                let (lost, tallies) =
                    (context.run(Snapshot).doubt_since(seq), &mut *context.tallies);
                tallies.pass(Rule::RepeatSnapshot, at);
                tallies.check_unless(Rule::AnchorOrder, at, anchor >= last_anchor, lost, || {
                    breach(id, format_args!("{last_anchor} or more"), anchor)
                });
                tallies.check_unless(
                    Rule::SnapshotIdOrder,
                    at,
                    step(last_id, snapshot_id) > 0,
                    lost,
                    || breach(id, format_args!("more than {last_id}"), snapshot_id),
                );
            }
        }
    }

    /// Whether the snapshot is certainly one of the rotation, and not a reset's.
    pub fn is_regular(&self, group: &Group, context: &RuleContext<'_>) -> bool {
        let is_recovery = self.recovery.as_ref().is_some_and(|it| it.awaits_snapshot());
        !is_recovery
            && self.reset_seq < Some(group.anchor)
            && context.run(Mktdata).from <= group.anchor
    }

    /// `anchor` is how the check of its anchor ended.
    pub fn snapshot(&mut self, group: Group, anchor: Outcome, context: &mut RuleContext<'_>) {
        let (rule, at) = (context.audit_rule(), group.end);
        let is_recovery = self.recovery.as_ref().is_some_and(|it| it.awaits_snapshot())
            || self.reset_seq == Some(group.anchor);
        self.recovery.take_if(|it| it.snapshot(&group, context));
        let based_at = self.based_at.take();
        let doubt = match anchor {
            _ if group.begin.send_ns < self.floor_ns => Some(Doubt::Transition),
            Outcome::Unverifiable(why) => Some(why),
            _ if anchor == Outcome::Violation || group.anchor < self.floor => {
                Some(Doubt::Superseded)
            }
            _ => None,
        };
        if let Some(why) = doubt {
            context
                .is_by_order()
                .then(|| context.tallies.doubt(Rule::SnapshotCounter, &group.begin, why));
            return context.tallies.doubt(rule, &at, why);
        }
        if !is_recovery && !self.judge_snapshot_counter(&group, context) {
            if context.is_by_order() {
                context.tallies.doubt(rule, &at, Doubt::Superseded);
            }
            return;
        }
        let included = self.journal.partition_point(|it| step(it.counter, group.counter) >= 0);
        let is_behind = self.applied.is_some_and(|applied| step(applied, group.counter) < 0);
        if let Some(why) = group.flaw.or(is_behind.then_some(Doubt::Overflow)) {
            return context.tallies.doubt(rule, &at, why);
        }
        self.apply_first(included, context);
        self.based_at = based_at;
        self.audit(group, is_recovery, context);
    }

    /// Returns whether the book can be lined up by the snapshot's counter.
    fn judge_snapshot_counter(&self, group: &Group, context: &mut RuleContext<'_>) -> bool {
        let (anchor, counter, run) = (group.anchor, group.counter, *context.run(Mktdata));
        let cut = self.journal.partition_point(|it| it.seq <= anchor);
        let before = self.deltas().nth(self.journal.len() - cut).filter(|it| it.seq <= anchor);
        let after = self.journal.get(cut);
        // With no delta before it, the counter is 0 only if the era was seen from its start.
        let (last, since) = before.map_or((0, 0), |it| (it.counter, it.seq));
        let doubt = match before {
            Some(_) => after.map_or(run.doubt_since(since), |it| it.doubt_since(since)),
            None if self.settled.is_some() => Some(Doubt::Overflow),
            None => (run.from > 0 || context.is_restart).then_some(Doubt::ColdStart),
        };
        // A publisher may anchor at the datagram that it has yet to send.
        let is_early = self
            .deltas()
            .skip(self.journal.len() - cut)
            .take_while(|it| it.seq == anchor)
            .any(|it| it.counter == counter.wrapping_add(1));
        let holds = counter == last
            || is_early
            || after.is_some_and(|it| it.counter == counter.wrapping_add(1));
        // Loss can hide deltas, but it cannot invent them.
        let doubt = doubt.filter(|_| before.is_none() || step(last, counter) > 0);
        let doubt = doubt.or(self.relisting());
        if context.is_by_order() {
            let what = || breach(self.id, last, counter);
            context.tallies.check_unless(Rule::SnapshotCounter, &group.begin, holds, doubt, what);
        } else if !holds && doubt.is_none() {
            let what = || breach(self.id, format_args!("Last Instrument Seq {last}"), counter);
            context.tallies.check(Rule::LevelsAudit, &group.end, false, what);
        }
        holds || doubt.is_some()
    }

    /// Compares the book with the snapshot, and then takes the snapshot as the book.
    fn audit(&mut self, mut group: Group, is_recovery: bool, context: &mut RuleContext<'_>) {
        let (rule, at, id) = (context.audit_rule(), group.end, self.id);
        let is_level = self.applied == Some(group.counter);
        let whole_from = self.whole_from.filter(|_| is_level);
        let difference = whole_from.and_then(|_| match context.is_by_order() {
            true => self.orders.difference(&group.orders),
            false => self.levels.difference(&group.levels),
        });
        // The first delta after the anchor knows the gaps up to it, and no later ones.
        let unbroken_from =
            self.journal.front().map_or(context.run(Mktdata).from, |it| it.unbroken_from);
        // A gap that took no delta can hide only a reset. That has a snapshot of its own, anchored in
        // the gap, so this must be the one or that must have been missed.
        let has_anchor =
            unbroken_from <= group.anchor || self.settled.is_some_and(|it| it.seq == group.anchor);
        let has_gap = whole_from.is_some_and(|from| unbroken_from > from);
        let missed_no_snapshot = self.based_at >= Some(context.run(Snapshot).from);
        let may_hide_reset = has_gap && !(has_anchor && missed_no_snapshot);
        let needed = match context.is_by_order() {
            true => context.options.confirm_cycles.max(1 + u32::from(has_gap)),
            false => 1 + u32::from(has_gap),
        };
        let outcome = match (whole_from, &difference) {
            (None, _) if is_recovery => Outcome::Na,
            (None, _) if self.whole_from.is_some() => Outcome::Unverifiable(Doubt::Loss),
            (None, _) => Outcome::Unverifiable(self.doubt()),
            (Some(_), None) => Outcome::Pass,
            _ if may_hide_reset && self.mismatches == 0 => Outcome::Unverifiable(Doubt::Loss),
            _ if may_hide_reset || self.mismatches + 1 < needed => Outcome::Suspected,
            _ => Outcome::Violation,
        };
        self.mismatches = if difference.is_some() { self.mismatches.saturating_add(1) } else { 0 };
        context.tallies.record(rule, &at, outcome, || {
            let (expected, found) = difference.unwrap_or_default();
            breach(id, format_args!("{expected}, from the deltas"), found)
        });
        if outcome == Outcome::Suspected && !may_hide_reset {
            // The book stays as the deltas made it, to see whether the next snapshot differs too.
            return;
        }
        if outcome == Outcome::Violation && !has_gap {
            self.mismatches = 0;
        }
        if is_level {
            group.orders.inherit(&mut self.orders);
        }
        (self.orders, self.levels) = (group.orders, group.levels.into_book());
        (self.applied, self.based_at) = (Some(group.counter), Some(group.end.seq));
        self.whole_from = Some(group.anchor.saturating_add(1));
    }

    /// Applies what arrived before `until_ns`. `batches` is how many have closed.
    pub fn sweep(&mut self, until_ns: u64, batches: u32, context: &mut RuleContext<'_>) {
        self.apply_first(
            self.journal.iter().take_while(|it| it.recv_ns <= until_ns).count(),
            context,
        );
        if self.journal.is_empty() {
            self.journal.shrink_to(4);
            self.orders.close_batches(batches, context.run(Mktdata).from, self.id, context);
        }
        self.recovery.take_if(|it| it.is_missed(context));
    }

    pub fn finish(&mut self, context: &mut RuleContext<'_>) {
        self.apply_first(self.journal.len(), context);
        self.recovery.take().inspect(|it| it.give_up(Doubt::Truncated, context));
    }
}
