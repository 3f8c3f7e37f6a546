//! One publisher's channel: takes its datagrams in order, and knows which books a loss bears on.

mod listings;
mod messages;
mod telling;

use std::sync::Arc;

use dz_schemas::Uncertainty;
use dz_sequence::{GAP_OPEN_NS, Numbering, Reorder, Step, Taken};
use dz_wire::PortRole;
use foldhash::HashMap;
use serde::{Deserialize, Deserializer, Serialize};

use super::arrival::{Arrival, Held};
use super::book::{Book, Group};
use super::definitions::Definitions;
use super::undefined::Undefined;
use super::{ChannelKey, Listener, Refusal, TopOrigin, version1};
use messages::Timing;

/// Instruments of one channel.
const INSTRUMENTS_MAX: usize = 1 << 18;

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
    /// The number after the latest mktdata datagram's in this era, or 0.
    #[serde(default)]
    next_seq: u64,
    /// Snapshots are anchored at numbers that mktdata has not brought.
    #[serde(default)]
    awaited: Option<AwaitedAnchors>,
    /// The books that were certain until a blind time, after which no mktdata has come.
    #[serde(default)]
    blinded: Vec<u32>,
    #[serde(default)]
    pub(super) undefined: Undefined,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct AwaitedAnchors {
    first: u64,
    since_ns: u64,
    latest: u64,
}

/// A message's datagram, and its index there.
#[derive(Clone, Copy)]
struct Place<'a> {
    arrival: &'a Arrival,
    index: u8,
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
            next_seq: 0,
            awaited: None,
            blinded: Vec::new(),
            undefined: Undefined::default(),
        }
    }

    pub fn books(&self) -> impl Iterator<Item = (u32, &Book)> {
        self.books.iter().map(|(id, book)| (*id, book))
    }

    pub(super) fn sum_levels(&mut self) {
        self.books.values_mut().for_each(|it| it.ladder.sum_levels());
    }

    /// The receive time of the latest datagram that bears on `book`.
    pub fn as_of_ns(&self, book: &Book) -> u64 {
        self.latest.0.recv_ns.max(book.anchored_ns)
    }

    /// The publisher numbers all ports from one counter.
    pub(super) fn shares_counter(&self) -> bool {
        self.shares_counter
    }

    #[inline]
    fn is_building(&self, id: u32) -> bool {
        self.group.as_ref().is_some_and(|group| group.instrument_id == id)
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
                self.latest.1 = self.latest.1.max(from_ns);
                let is_certain = |id: &&u32| self.books.get(id).is_some_and(Book::is_certain);
                self.blinded.extend(self.believed.iter().filter(is_certain));
                self.lose_what_follows(Uncertainty::Blind, to);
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
            self.tell_top(id, Place { arrival: &first, index: 0 }, TopOrigin::default(), to);
        }
        self.tell_awaited(None, to);
        self.list_definitions(to.listener);
        self.definitions = self.definitions.next_era();
        (self.next_seq, self.awaited, self.blinded, self.undefined) = Default::default();
        (self.believed, self.group, self.last_gap, self.buffered) = Default::default();
    }

    /// Anything may have been missed since the latest mktdata datagram.
    pub(super) fn lose_what_follows<L: Listener>(
        &mut self,
        why: Uncertainty,
        to: &mut Context<'_, L>,
    ) {
        let latest = self.latest.0;
        self.lose(why, (latest.seq.saturating_add(1), u64::MAX), latest, to);
    }

    fn await_anchor(&mut self, anchor: u64, recv_ns: u64) {
        if anchor >= self.next_seq && !self.shares_counter {
            let first = AwaitedAnchors { first: anchor, since_ns: recv_ns, latest: anchor };
            let earlier = self.awaited.filter(|it| it.first >= self.next_seq);
            self.awaited = Some(AwaitedAnchors { latest: anchor, ..earlier.unwrap_or(first) });
        }
    }

    /// An anchor proves that its numbers were sent. They are awaited as a gap's are, and with no time
    /// not at all.
    pub(super) fn lose_anchored<L: Listener>(
        &mut self,
        now_ns: Option<u64>,
        to: &mut Context<'_, L>,
    ) {
        let is_due = |it: &mut AwaitedAnchors| {
            now_ns
                .is_none_or(|ns| ns.abs_diff(it.since_ns) > GAP_OPEN_NS && self.reorder.is_empty())
        };
        let Some(AwaitedAnchors { first, latest, .. }) = self.awaited.take_if(is_due) else {
            return;
        };
        match now_ns {
            Some(now_ns) if first < self.next_seq => self.await_anchor(latest, now_ns),
            _ if first.max(latest) < self.next_seq || self.shares_counter => {}
            _ => {
                self.blinded.clear();
                self.lose(Uncertainty::Gap, (self.next_seq, first.max(latest)), self.latest.0, to);
            }
        }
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
            self.tell_top(id, Place { arrival: &at, index: 0 }, TopOrigin::default(), to);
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
            self.blinded.clear();
            self.lose(Uncertainty::Gap, missing, *at, to);
        }
        if at.role == PortRole::Refdata || self.shares_counter {
            self.definitions.lose();
        }
        // Ids repeat between instruments, so what follows a hole may be another group's.
        if (at.role == PortRole::Snapshot || self.shares_counter) && self.group.take().is_some() {
            to.listener.refuse(Refusal::IncompleteCycle);
        }
    }

    /// No gap came between the blind time and `next`.
    #[cold]
    fn restore_blinded<L: Listener>(&mut self, next: &Arrival, to: &mut Context<'_, L>) {
        let mut ids = std::mem::take(&mut self.blinded);
        ids.sort_unstable();
        for id in ids {
            self.books.entry(id).or_default().missed_nothing();
            self.believed.push(id);
            self.tell_top(id, Place { arrival: next, index: 0 }, TopOrigin::default(), to);
        }
    }

    #[inline]
    fn apply<L: Listener>(&mut self, it: &Arrival, payload: &[u8], to: &mut Context<'_, L>) {
        self.latest.1 = self.latest.1.max(it.recv_ns);
        if it.role == PortRole::Mktdata {
            (self.latest.0, self.next_seq) = (*it, it.seq.saturating_add(1));
            if !self.blinded.is_empty() {
                self.restore_blinded(it, to);
            }
        }
        to.listener.datagram(self, it, payload);
        self.read(it, payload, Timing::InTurn, to);
    }
}
