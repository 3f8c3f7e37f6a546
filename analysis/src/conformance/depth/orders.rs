//! The life of each order.
//!
//! An order that was seen to be added can be followed in a book that is not whole. Only calling
//! one unknown takes a snapshot, since orders outlive eras.

use std::collections::VecDeque;
use std::collections::hash_map::Entry as Slot;
use std::fmt;

use dz_wire::message::{OrderAdd, OrderCancel, OrderExecute, SnapshotOrder};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use crate::conformance::context::RuleContext;
use crate::conformance::port::Run;
use crate::conformance::rules::Rule;
use crate::conformance::tally::{At, Doubt, Tallies, breach};
use crate::loss::GAP_OPEN_NS;
use crate::market::sorted;

/// Of one book or snapshot.
pub(super) const ORDERS_MAX: usize = 1 << 22;
/// Of one instrument's removed orders, and of its trades.
const REMEMBERED: usize = 256;
const HIDDEN: u8 = 4;
const FULL_FILL: u8 = 1;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Order {
    side: u8,
    flags: u8,
    /// 0 if it is not known.
    source_id: u16,
    price: i64,
    quantity: u64,
    entered_ns: u64,
    /// The datagram of its add; 0 if it came from a snapshot.
    added_seq: u64,
}

impl Order {
    fn is_hidden(&self) -> bool {
        self.flags & HIDDEN != 0
    }

    fn terms(&self) -> (u8, u8, i64, u64, u64) {
        (self.side, self.flags, self.price, self.quantity, self.entered_ns)
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (side, flags, price, quantity, entered_ns) = self.terms();
        write!(f, "side {side}, {quantity} at {price}, flags {flags:#04x}, entered {entered_ns}")
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Orders {
    #[serde(serialize_with = "sorted")]
    resting: HashMap<u64, Order>,
    /// The latest to go: each one's id, and the datagram that removed it unless it was hidden.
    removed: VecDeque<(u64, Option<u64>)>,
    /// Filled to nothing and not removed: each one's id, how many batches had closed, and the fill.
    emptied: Vec<(u64, u32, At)>,
}

impl Orders {
    /// The count is the wire's, so it is believed only so far.
    pub fn expecting(count: u32) -> Self {
        let mut orders = Self::default();
        orders.resting.reserve(count.min(1024) as usize);
        orders
    }

    pub fn clear(&mut self) {
        // Clearing a large table for each of many gaps would cost its size each time.
        *self = Self::default();
    }

    /// Returns whether the id is new.
    #[inline]
    pub fn list(&mut self, it: SnapshotOrder<'_>) -> bool {
        let (side, flags, price, quantity) = (it.side(), it.flags(), it.price(), it.quantity());
        let order = Order {
            side,
            flags,
            source_id: 0,
            price,
            quantity,
            entered_ns: it.timestamp(),
            added_seq: 0,
        };
        self.resting.insert(it.order_id(), order).is_none()
    }

    /// Keeps what the deltas knew and a snapshot does not say.
    pub fn inherit(&mut self, book: &mut Self) {
        for (id, known) in &book.resting {
            match self.resting.entry(*id) {
                Slot::Occupied(listed) => listed.into_mut().source_id = known.source_id,
                Slot::Vacant(slot) if known.is_hidden() => _ = slot.insert(*known),
                Slot::Vacant(_) => {}
            }
        }
        self.removed = std::mem::take(&mut book.removed);
    }

    /// The least order that differs, as this book and as the snapshot has it.
    pub fn difference(&self, snapshot: &Self) -> Option<(String, String)> {
        let shown = |book: &Self, id: &u64| book.resting.get(id).copied();
        let differs = |id: &&u64| match [self, snapshot].map(|book| shown(book, id)) {
            both if both.iter().flatten().any(Order::is_hidden) => false,
            [ours, theirs] => ours.map(|it| it.terms()) != theirs.map(|it| it.terms()),
        };
        let is_same = self.resting.len() == snapshot.resting.len()
            && self.resting.iter().all(|(id, it)| {
                shown(snapshot, id).is_some_and(|other| other.terms() == it.terms())
            });
        let id = (!is_same)
            .then(|| self.resting.keys().chain(snapshot.resting.keys()).filter(differs).min())??;
        let describe = |book| {
            shown(book, id).map_or(format!("no order {id}"), |it| format!("order {id}: {it}"))
        };
        Some((describe(self), describe(snapshot)))
    }

    /// `whole` is the number from which the book is whole, or why it is not. False past the limit.
    #[inline]
    pub fn apply(
        &mut self,
        entry: &Entry,
        instrument_id: u32,
        whole: Result<u64, Doubt>,
        context: &mut RuleContext<'_>,
    ) -> bool {
        if !self.emptied.is_empty() {
            self.close_batches(entry.batches, entry.unbroken_from, instrument_id, context);
        }
        let (bytes, tallies) = (&entry.bytes[..], &mut *context.tallies);
        let mut case = Case { entry, at: entry.at(), instrument_id, whole, tallies };
        match bytes[0] {
            0x10 => OrderAdd::new(bytes).map(|it| self.add(it, &mut case)),
            0x11 => OrderCancel::new(bytes).map(|it| self.cancel(it, &mut case)),
            _ => OrderExecute::new(bytes).map(|it| self.fill(it, &mut case)),
        };
        self.resting.len() <= ORDERS_MAX
    }

    #[inline(always)]
    fn add(&mut self, it: OrderAdd<'_>, case: &mut Case<'_>) {
        let (id, side, flags, source_id) = (it.order_id(), it.side(), it.flags(), it.source_id());
        let (price, quantity, entered_ns) = (it.price(), it.quantity(), it.timestamp());
        let order =
            Order { side, flags, source_id, price, quantity, entered_ns, added_seq: case.at.seq };
        match (self.resting.insert(id, order), case.whole) {
            // An iceberg's new tip may come as another add.
            (Some(old), _) if old.is_hidden() || order.is_hidden() => {
                case.tallies.na(Rule::DuplicateAdd, &case.at)
            }
            (Some(old), _) => case.check(Rule::DuplicateAdd, &old, false, || {
                ("a new id".into(), format!("resting order {id}"))
            }),
            (None, Ok(_)) => case.tallies.pass(Rule::DuplicateAdd, &case.at),
            (None, Err(why)) => case.tallies.doubt(Rule::DuplicateAdd, &case.at, why),
        }
    }

    #[inline(always)]
    fn cancel(&mut self, it: OrderCancel<'_>, case: &mut Case<'_>) {
        let Some(order) = self.resting.remove(&it.order_id()) else {
            return self.unknown(Rule::DanglingCancel, it.order_id(), case);
        };
        case.known(Rule::DanglingCancel, &order, it.source_id());
        self.remember(it.order_id(), &order, case);
    }

    #[inline]
    fn fill(&mut self, it: OrderExecute<'_>, case: &mut Case<'_>) {
        let (id, quantity, is_full) = (it.order_id(), it.quantity(), it.flags() & FULL_FILL != 0);
        let Slot::Occupied(mut slot) = self.resting.entry(id) else {
            return self.unknown(Rule::DanglingFill, id, case);
        };
        let order = *slot.get();
        case.known(Rule::DanglingFill, &order, it.source_id());
        match (it.aggressor_side(), order.side) {
            (aggressor @ 1..=2, side @ 0..=1) => {
                case.check(Rule::AggressorSide, &order, aggressor == 2 - side, || {
                    (format!("aggressor {} against order {id}", 2 - side), aggressor.to_string())
                })
            }
            _ => case.tallies.na(Rule::AggressorSide, &case.at),
        }
        let left = order.quantity.checked_sub(quantity);
        if order.is_hidden() {
            case.tallies.na(Rule::Overfill, &case.at);
            case.tallies.na(Rule::FullFillFlag, &case.at);
        } else {
            case.check(Rule::Overfill, &order, left.is_some(), || {
                (format!("at most {} of order {id}", order.quantity), quantity.to_string())
            });
            match left {
                None => case.tallies.doubt(Rule::FullFillFlag, &case.at, Doubt::Superseded),
                Some(left) => {
                    case.check(Rule::FullFillFlag, &order, is_full == (left == 0), || {
                        (
                            format!("flag {} with {left} of order {id} left", u8::from(left == 0)),
                            u8::from(is_full).to_string(),
                        )
                    })
                }
            }
        }
        slot.get_mut().quantity = left.unwrap_or(0);
        if is_full {
            slot.remove();
            self.remember(id, &order, case);
            (case.entry.batches > 0).then(|| case.tallies.pass(Rule::BatchAtomicity, &case.at));
        } else if left == Some(0)
            && !order.is_hidden()
            && self.emptied.len() < REMEMBERED
            && case.doubt(&order).is_none()
        {
            self.emptied.push((id, case.entry.batches, case.at));
        }
    }

    #[inline(always)]
    fn remember(&mut self, id: u64, order: &Order, case: &Case<'_>) {
        if self.removed.len() == REMEMBERED {
            self.removed.pop_front();
        }
        self.removed.push_back((id, (!order.is_hidden()).then_some(case.at.seq)));
    }

    fn unknown(&mut self, rule: Rule, id: u64, case: &mut Case<'_>) {
        let Case { entry, at, instrument_id, .. } = *case;
        let found = format_args!("order {id}");
        let (rule, doubt, expected) = match self.removed.iter().rfind(|(other, _)| *other == id) {
            Some((_, None)) => return case.tallies.na(rule, &at),
            Some((_, Some(seq))) => {
                (Rule::AfterRemoval, entry.doubt_since(*seq), "an order that has not gone")
            }
            None => (
                rule,
                case.whole.map_or_else(Some, |from| entry.doubt_since(from)),
                "an order that was added",
            ),
        };
        case.tallies
            .check_unless(rule, &at, false, doubt, || breach(instrument_id, expected, found));
    }

    /// Judges the emptied orders whose batch is among the `batches` that have closed.
    pub fn close_batches(
        &mut self,
        batches: u32,
        unbroken_from: u64,
        instrument_id: u32,
        context: &mut RuleContext<'_>,
    ) {
        for (id, _, at) in self.emptied.extract_if(.., |(_, then, _)| *then != batches) {
            let holds = self.resting.get(&id).is_none_or(|it| it.quantity > 0);
            let lost = (unbroken_from > at.seq).then_some(Doubt::Loss);
            context.tallies.check_unless(Rule::BatchAtomicity, &at, holds, lost, || {
                breach(
                    instrument_id,
                    format_args!("order {id} to have gone"),
                    "it resting with nothing left",
                )
            });
        }
    }
}

/// One delta as it is applied.
struct Case<'a> {
    entry: &'a Entry,
    at: At,
    instrument_id: u32,
    whole: Result<u64, Doubt>,
    tallies: &'a mut Tallies,
}

impl Case<'_> {
    #[inline(always)]
    fn doubt(&self, order: &Order) -> Option<Doubt> {
        self.entry.doubt_since(order.added_seq.max(self.whole.unwrap_or(0)))
    }

    #[inline(always)]
    fn check(
        &mut self,
        rule: Rule,
        order: &Order,
        holds: bool,
        what: impl FnOnce() -> (String, String),
    ) {
        let (doubt, id) = (self.doubt(order), self.instrument_id);
        self.tallies.check_unless(rule, &self.at, holds, doubt, || {
            let (expected, found) = what();
            (Some(id), expected, found)
        });
    }

    /// The delta is of a resting order.
    #[inline(always)]
    fn known(&mut self, rule: Rule, order: &Order, source_id: u16) {
        self.tallies.pass(rule, &self.at);
        self.tallies.pass(Rule::AfterRemoval, &self.at);
        match (order.source_id, source_id) {
            (0, _) => self.tallies.doubt(Rule::OrderSource, &self.at, Doubt::ColdStart),
            (_, 0) => self.tallies.na(Rule::OrderSource, &self.at),
            (added, _) => self.check(Rule::OrderSource, order, added == source_id, || {
                (added.to_string(), source_id.to_string())
            }),
        }
    }
}

/// The trades that an instrument's latest fills named.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Trades {
    /// Each id, with the send time of its first fill.
    ids: VecDeque<(u64, u64)>,
    /// The send time of the latest that was forgotten.
    forgotten_ns: Option<u64>,
}

impl Trades {
    #[inline]
    pub fn fill(&mut self, id: u64, at: &At) {
        if id != 0 && self.ids.back().is_none_or(|(last, _)| *last != id) {
            if self.ids.len() == REMEMBERED {
                self.forgotten_ns = self.ids.pop_front().map(|(_, send_ns)| send_ns);
            }
            self.ids.push_back((id, at.send_ns));
        }
    }

    pub fn has(&self, id: u64) -> bool {
        self.ids.iter().rev().any(|(other, _)| *other == id)
    }

    /// Why a fill shortly before this trade might not be known.
    pub fn doubt(&self, trade: &At, mktdata: &Run) -> Option<Doubt> {
        let is_recent = |send_ns: u64| trade.send_ns.saturating_sub(send_ns) <= GAP_OPEN_NS;
        let lost = (mktdata.from > 0 && is_recent(mktdata.from_ns)).then_some(Doubt::Loss);
        lost.or(self.forgotten_ns.is_some_and(is_recent).then_some(Doubt::Overflow))
    }
}
