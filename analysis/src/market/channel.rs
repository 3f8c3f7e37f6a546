//! One publisher's channel: applies its messages to its definitions and books.

use std::sync::Arc;

use dz_schemas::Uncertainty;
use dz_sequence::{Numbering, Reorder, Step, Taken};
use dz_wire::PortRole;
use dz_wire::message::{Message, Messages, Undecodable};
use foldhash::HashMap;
use serde::{Deserialize, Deserializer, Serialize};

use super::arrival::{Arrival, Held};
use super::book::{Book, Group};
use super::definitions::{Definitions, Statement};
use super::ladder::{Best, Delta, Ladder};
use super::{Cause, ChannelKey, Event, Listener, Refusal, SnapshotProgress, events, version1};

/// Instruments of one channel.
const INSTRUMENTS_MAX: usize = 1 << 18;
/// Deltas of one channel that wait for snapshots. Past this, the older half goes.
const BUFFERED_MAX: usize = 1 << 19;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Channel {
    pub key: ChannelKey,
    pub feed: Arc<str>,
    pub(super) definitions: Definitions,
    #[serde(default)]
    pub(super) reorder: Reorder<Held>,
    /// Stands in its place until [`migrated`].
    #[serde(default, skip_serializing)]
    sequencer: Option<Box<version1::Sequencer>>,
    /// The publisher numbers all ports from one counter.
    #[serde(default)]
    shares_counter: bool,
    #[serde(serialize_with = "super::sorted")]
    books: HashMap<u32, Book>,
    /// Holds every certain book, so that a gap need not look at the others.
    believed: Vec<u32>,
    group: Option<Group>,
    last_gap: Option<(u64, u64)>,
    buffered: usize,
    /// The latest mktdata datagram, and the latest receive time of all that was applied.
    latest: (Arrival, u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Timing {
    InTurn,
    /// Its messages have rows, and change no book.
    Late,
}

/// The same publisher's other channels, and who is told what happens.
pub(super) struct Context<'a, L> {
    pub others: [&'a [Channel]; 2],
    pub listener: &'a mut L,
}

pub(super) fn migrated<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Channel>, D::Error> {
    let mut channels = Vec::<Channel>::deserialize(from)?;
    for channel in &mut channels {
        if let Some(sequencer) = channel.sequencer.take() {
            channel.reorder = (*sequencer).into();
        }
    }
    Ok(channels)
}

impl Channel {
    pub(super) fn new(key: ChannelKey, feed: Arc<str>) -> Self {
        let (definitions, reorder, books, believed, group, last_gap, buffered, latest) =
            Default::default();
        Self {
            key,
            feed,
            definitions,
            reorder,
            sequencer: None,
            shares_counter: false,
            books,
            believed,
            group,
            last_gap,
            buffered,
            latest,
        }
    }

    pub fn books(&self) -> impl Iterator<Item = (u32, &Book)> {
        self.books.iter().map(|(id, book)| (*id, book))
    }

    /// A channel with no reference data uses its publisher's other channels', if they agree.
    #[inline]
    pub(super) fn definition<'a>(
        &'a self,
        id: u32,
        others: [&'a [Channel]; 2],
    ) -> Option<&'a Statement> {
        if self.definitions.is_own {
            return self.definitions.by_id.get(&id);
        }
        let siblings = others
            .into_iter()
            .flatten()
            .filter(|it| it.key.source_addr == self.key.source_addr && it.feed == self.feed);
        let mut stated = siblings.filter_map(|it| it.definitions.by_id.get(&id));
        stated.next().filter(|first| stated.all(|other| other.agrees_with(first)))
    }

    #[inline]
    pub(super) fn take<L: Listener>(
        &mut self,
        it: Arrival,
        payload: &[u8],
        numbering: Numbering,
        taken: &Taken,
        to: &mut Context<'_, L>,
    ) {
        self.shares_counter = taken.shares_counter;
        if self.reorder.pass(&numbering, taken) {
            return self.apply(&it, payload, to);
        }
        self.reorder.hold(numbering, taken, payload.len(), Held(it, payload.into()));
        if taken.next_in_era.is_some() {
            self.release(Some(taken.now_ns), to);
        }
    }

    /// Applies what need not wait any longer; with no time, everything.
    pub(super) fn release<L: Listener>(&mut self, now_ns: Option<u64>, to: &mut Context<'_, L>) {
        if now_ns.is_some_and(|now_ns| self.reorder.is_stalled(now_ns)) {
            return;
        }
        let mut reorder = std::mem::take(&mut self.reorder);
        reorder.release(now_ns, |step| match step {
            Step::NewEra(Held(first, _)) => self.end_era(*first, to),
            Step::Gap { missing, before: Held(it, _) } => {
                self.latest.1 = self.latest.1.max(it.recv_ns);
                self.lose_numbers(missing, it, to);
            }
            Step::Datagram(Held(it, payload)) => self.apply(&it, &payload, to),
            Step::Late(Held(it, payload)) => {
                to.listener.refuse(Refusal::LateDatagram);
                self.read(&it, &payload, Timing::Late, to);
            }
            Step::Duplicate { .. } | Step::OldCopy(_) | Step::Stray(_) => {
                to.listener.refuse(Refusal::DuplicateDatagram)
            }
            Step::Blind { from_ns } => {
                let (latest, missing_from) = (self.latest.0, self.latest.0.seq.saturating_add(1));
                self.latest.1 = self.latest.1.max(from_ns);
                self.lose(Uncertainty::Blind, (missing_from, u64::MAX), latest, to);
            }
        });
        self.reorder = reorder;
    }

    fn end_era<L: Listener>(&mut self, first: Arrival, to: &mut Context<'_, L>) {
        to.listener.unseen(self);
        self.latest.1 = self.latest.1.max(first.recv_ns);
        let mut ids: Vec<_> = self.books.keys().copied().collect();
        ids.sort_unstable();
        for id in ids {
            self.books.entry(id).or_default().end_era();
            self.list(id, &first, 0, false, to);
        }
        self.list_definitions(to.listener);
        self.definitions = Definitions { is_own: self.definitions.is_own, ..Default::default() };
        (self.believed, self.group, self.last_gap, self.buffered) = Default::default();
    }

    fn lose<L: Listener>(
        &mut self,
        why: Uncertainty,
        missing: (u64, u64),
        at: Arrival,
        to: &mut Context<'_, L>,
    ) {
        to.listener.unseen(self);
        let mut believed = std::mem::take(&mut self.believed);
        believed.sort_unstable();
        believed.dedup();
        for id in believed {
            let book = self.books.entry(id).or_default();
            book.lose(why, missing);
            self.believed.extend(book.is_certain().then_some(id));
            self.list(id, &at, 0, false, to);
        }
    }

    fn lose_numbers<L: Listener>(
        &mut self,
        missing: (u64, u64),
        at: &Arrival,
        to: &mut Context<'_, L>,
    ) {
        if at.role == PortRole::Mktdata || self.shares_counter {
            self.last_gap = Some(missing);
            self.lose(Uncertainty::Gap, missing, *at, to);
        }
        // Ids repeat between instruments, so what follows a hole may be another group's.
        if (at.role == PortRole::Snapshot || self.shares_counter) && self.group.take().is_some() {
            to.listener.refuse(Refusal::IncompleteCycle);
        }
    }

    #[inline]
    fn apply<L: Listener>(&mut self, it: &Arrival, payload: &[u8], to: &mut Context<'_, L>) {
        if it.role == PortRole::Mktdata {
            self.latest.0 = *it;
        }
        self.latest.1 = self.latest.1.max(it.recv_ns);
        to.listener.datagram(self, it, payload);
        self.read(it, payload, Timing::InTurn, to);
    }

    fn read<L: Listener>(
        &mut self,
        it: &Arrival,
        payload: &[u8],
        timing: Timing,
        to: &mut Context<'_, L>,
    ) {
        let mut unread = None;
        match Messages::new(payload) {
            Ok(messages) => {
                for (index, message) in messages.enumerate().take(256) {
                    if let Message::Malformed = message {
                        unread = Some(Refusal::MalformedMessage);
                    }
                    self.message(message, (it, index as u8), timing, to);
                }
            }
            Err(Undecodable::Magic) => unread = Some(Refusal::ForeignMagic),
            Err(Undecodable::Schema) => unread = Some(Refusal::UnknownSchema),
        }
        // What could not be read is as good as lost.
        if let Some(why) = unread {
            to.listener.refuse(why);
            if timing == Timing::InTurn {
                self.lose_numbers((it.seq, it.seq.saturating_add(1)), it, to);
            }
        }
    }

    #[inline(always)]
    fn message<L: Listener>(
        &mut self,
        message: Message<'_>,
        (it, index): (&Arrival, u8),
        timing: Timing,
        to: &mut Context<'_, L>,
    ) {
        let late = timing == Timing::Late;
        let (id, seen) = match message {
            Message::InstrumentDefinition(_) if late => {
                return to.listener.refuse(Refusal::OutOfOrderDefinition);
            }
            Message::InstrumentDefinition(new)
                if self.definitions.by_id.len() < INSTRUMENTS_MAX =>
            {
                let replaced = self.definitions.take(new, it).filter(|it| it.unlisted);
                return replaced
                    .into_iter()
                    .for_each(|old| to.listener.instrument(self, new.instrument_id(), &old));
            }
            Message::InstrumentDefinition(_) => {
                return to.listener.refuse(Refusal::TooManyInstruments);
            }
            Message::ManifestSummary(summary) if !late => {
                self.definitions.is_own |= summary.instrument_count() > 0;
                self.definitions.declared_count = (summary.valid() != 0)
                    .then(|| summary.instrument_count())
                    .or(self.definitions.declared_count);
                return;
            }
            Message::Unknown(_) => return to.listener.refuse(Refusal::UnknownType),
            Message::SnapshotLevel(level) => {
                let delta = Delta::Level {
                    side: level.side(),
                    price: level.price(),
                    quantity: level.quantity(),
                };
                let Some(place) = self.gather(level.snapshot_id(), delta, timing, to.listener)
                else {
                    return;
                };
                place
            }
            Message::SnapshotOrder(order) => {
                let delta = Delta::Add {
                    id: order.order_id(),
                    side: order.side(),
                    price: order.price(),
                    quantity: order.quantity(),
                };
                let Some(place) = self.gather(order.snapshot_id(), delta, timing, to.listener)
                else {
                    return;
                };
                place
            }
            other => {
                let Some(id) = events::instrument_of(other) else { return };
                let seen =
                    self.group.as_ref().filter(|group| group.instrument_id == id).map(|group| {
                        SnapshotProgress { seen: group.seen, timestamp: group.timestamp }
                    });
                if !late {
                    self.change(id, message, (it, index), to);
                }
                (id, seen)
            }
        };
        if to.listener.wants_event(message) {
            let is_building = self.group.as_ref().is_some_and(|group| group.instrument_id == id);
            let cause = Cause {
                channel: self,
                arrival: it,
                index,
                instrument_id: id,
                definition: self.definition(id, to.others),
            };
            let book = self.books.get(&id);
            to.listener.event(Event { cause, message, book, is_building, snapshot: seen });
        }
    }

    /// Adds to the open snapshot. Returns its instrument, and how far it has got.
    #[inline]
    fn gather(
        &mut self,
        snapshot_id: u32,
        delta: Delta,
        timing: Timing,
        listener: &mut impl Listener,
    ) -> Option<(u32, Option<SnapshotProgress>)> {
        let Some(group) = self
            .group
            .as_mut()
            .filter(|group| group.snapshot_id == snapshot_id && timing == Timing::InTurn)
        else {
            listener.refuse(Refusal::OrphanSnapshotLevel);
            return None;
        };
        group.seen = group.seen.saturating_add(1);
        if group.seen <= group.total && !group.ladder.apply(delta) {
            listener.refuse(Refusal::MeaninglessDelta);
        }
        Some((
            group.instrument_id,
            Some(SnapshotProgress { seen: group.seen, timestamp: group.timestamp }),
        ))
    }

    #[inline(always)]
    fn change<L: Listener>(
        &mut self,
        id: u32,
        message: Message<'_>,
        (it, index): (&Arrival, u8),
        to: &mut Context<'_, L>,
    ) {
        if self.books.len() >= INSTRUMENTS_MAX && !self.books.contains_key(&id) {
            return to.listener.refuse(Refusal::TooManyInstruments);
        }
        let delta = match message {
            Message::LevelUpdate(m) => Some((m.instrument_seq(), m.into())),
            Message::BookClear(m) => Some((m.instrument_seq(), m.into())),
            Message::OrderAdd(m) => Some((
                m.instrument_seq(),
                Delta::Add {
                    id: m.order_id(),
                    side: m.side(),
                    price: m.price(),
                    quantity: m.quantity(),
                },
            )),
            Message::OrderCancel(m) => {
                Some((m.instrument_seq(), Delta::Take { id: m.order_id(), quantity: u64::MAX }))
            }
            Message::OrderExecute(m) => Some((
                m.instrument_seq(),
                Delta::Take {
                    id: m.order_id(),
                    quantity: if m.flags() & 1 == 1 { u64::MAX } else { m.quantity() },
                },
            )),
            Message::SnapshotBegin(m, _) => {
                let (snapshot_id, anchor_seq, total) = (m.snapshot_id(), m.anchor_seq(), m.total());
                let (last_instrument_seq, timestamp) = (m.last_instrument_seq(), m.timestamp());
                let (depth_bound, ladder) = match message {
                    Message::SnapshotBegin(_, Some(depth)) => {
                        (depth.depth_bound(), Ladder::default())
                    }
                    _ => (0, Ladder::expecting(total)),
                };
                let group = Group {
                    instrument_id: id,
                    snapshot_id,
                    anchor_seq,
                    last_instrument_seq,
                    timestamp,
                    total,
                    seen: 0,
                    depth_bound,
                    ladder,
                };
                return self
                    .group
                    .replace(group)
                    .into_iter()
                    .for_each(|_| to.listener.refuse(Refusal::UnclosedCycle));
            }
            Message::Quote(_) | Message::InstrumentReset(_) | Message::SnapshotEnd(_) => None,
            _ => return,
        };
        let book = self.books.entry(id).or_default();
        let (was_certain, was_buffered) = (book.is_certain(), book.buffered());
        let outcome = match (message, delta) {
            (_, Some((instrument_seq, delta))) => book.delta(instrument_seq, it.seq, delta),
            (Message::Quote(m), _) => {
                let side = |price, quantity, count| {
                    ((price, quantity) != (0, 0)).then_some(Best {
                        price,
                        quantity,
                        count: Some(count),
                    })
                };
                let bid = side(m.bid_price(), m.bid_quantity(), m.bid_source_count());
                book.quote(
                    [bid, side(m.ask_price(), m.ask_quantity(), m.ask_source_count())],
                    it.seq,
                );
                Ok(())
            }
            (Message::InstrumentReset(m), _) => {
                book.reset(m.new_anchor_seq());
                Ok(())
            }
            (Message::SnapshotEnd(m), _) => {
                let is_whole = |it: &Group| {
                    (it.instrument_id, it.snapshot_id, it.anchor_seq, it.seen)
                        == (id, m.snapshot_id(), m.anchor_seq(), it.total)
                };
                self.group
                    .take()
                    .filter(is_whole)
                    .ok_or(Refusal::IncompleteCycle)
                    .and_then(|group| book.anchor(group, self.last_gap))
            }
            _ => Ok(()),
        };
        self.believed.extend((book.is_certain() && !was_certain).then_some(id));
        self.buffered = self.buffered + book.buffered() - was_buffered;
        let from_anchor = matches!(message, Message::SnapshotEnd(_));
        if let Err(why) = outcome {
            to.listener.refuse(why);
        }
        if outcome.is_ok() || !from_anchor {
            self.list(id, it, index, from_anchor, to);
        }
        if self.buffered > BUFFERED_MAX || self.believed.len() > 2 * INSTRUMENTS_MAX {
            self.tidy(to.listener);
        }
    }

    #[cold]
    fn tidy(&mut self, listener: &mut impl Listener) {
        if self.buffered > BUFFERED_MAX {
            self.books.values_mut().for_each(Book::shed_buffer);
            self.buffered = self.books.values().map(Book::buffered).sum();
            listener.refuse(Refusal::BufferOverflow);
        }
        self.believed.sort_unstable();
        self.believed.dedup();
    }

    /// Gives the book a row if its top or its certainty is not as its last row says.
    #[inline]
    fn list<L: Listener>(
        &mut self,
        id: u32,
        it: &Arrival,
        index: u8,
        from_anchor: bool,
        to: &mut Context<'_, L>,
    ) {
        let Some(book) = self.books.get_mut(&id).filter(|_| L::WANTS_TOPS) else { return };
        let (state, recv_ns) =
            ((book.top(), book.uncertainty, book.uncertain_since), self.latest.1);
        if book.listed.is_some_and(|(listed, ..)| listed == state) {
            return;
        }
        let change_index = book
            .listed
            .filter(|(_, at_ns, _)| *at_ns == recv_ns)
            .map_or(0, |(.., nth)| nth.wrapping_add(1));
        let same_top = book
            .listed
            .replace((state, recv_ns, change_index))
            .map_or([None; 2], |(listed, ..)| listed.0)
            == state.0;
        let arrival = &Arrival { recv_ns, ..*it };
        let cause = Cause {
            channel: self,
            arrival,
            index,
            instrument_id: id,
            definition: self.definition(id, to.others),
        };
        let change =
            super::TopChange { cause, from_anchor, certainty_only: same_top, change_index };
        to.listener.top_changed(change, state);
    }

    /// Gives a row to each statement that was made since its last.
    pub(super) fn list_definitions(&mut self, listener: &mut impl Listener) {
        let repeated = self
            .definitions
            .by_id
            .iter_mut()
            .filter_map(|(id, it)| std::mem::take(&mut it.unlisted).then_some(*id));
        let mut ids: Vec<_> = repeated.collect();
        ids.sort_unstable();
        ids.into_iter().for_each(|id| listener.instrument(self, id, &self.definitions.by_id[&id]));
    }
}
