//! Applies a datagram's messages to the channel's books.

use dz_wire::message::{Message, Messages, Quote, Undecodable};

use super::{Channel, Context, INSTRUMENTS_MAX, Place};
use crate::market::arrival::Arrival;
use crate::market::book::{Book, Group};
use crate::market::ladder::{Best, Delta, Ladder};
use crate::market::{Listener, Refusal, SnapshotProgress, TopOrigin, events};

/// Deltas of one channel that wait for snapshots. Past this, the older half goes.
const BUFFERED_MAX: usize = 1 << 19;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Timing {
    InTurn,
    /// Its messages have rows, and change no book.
    Late,
}

impl Channel {
    pub(super) fn read<L: Listener>(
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
                    self.message(
                        (message, payload),
                        Place { arrival: it, index: index as u8 },
                        timing,
                        to,
                    );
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
        (message, payload): (Message<'_>, &[u8]),
        place: Place<'_>,
        timing: Timing,
        to: &mut Context<'_, L>,
    ) {
        let late = timing == Timing::Late;
        let (id, seen) = match message {
            Message::InstrumentDefinition(_) if late => {
                return to.listener.refuse(Refusal::OutOfOrderDefinition);
            }
            Message::InstrumentDefinition(new) => return self.define(new, place, to),
            Message::ManifestSummary(summary) if !late => return self.summary(summary, place, to),
            Message::Unknown(_) => return to.listener.refuse(Refusal::UnknownType),
            Message::SnapshotLevel(level) => {
                let delta = Delta::Level {
                    side: level.side(),
                    price: level.price(),
                    quantity: level.quantity(),
                };
                let Some(gathered) = self.gather(level.snapshot_id(), delta, timing, to.listener)
                else {
                    return;
                };
                gathered
            }
            Message::SnapshotOrder(order) => {
                let delta = Delta::Add {
                    id: order.order_id(),
                    side: order.side(),
                    price: order.price(),
                    quantity: order.quantity(),
                };
                let Some(gathered) = self.gather(order.snapshot_id(), delta, timing, to.listener)
                else {
                    return;
                };
                gathered
            }
            other => {
                let Some(id) = events::instrument_of(other) else { return };
                let seen =
                    self.group.as_ref().filter(|group| group.instrument_id == id).map(|group| {
                        SnapshotProgress { seen: group.seen, timestamp: group.timestamp }
                    });
                if !late {
                    self.change(id, message, place, to);
                }
                (id, seen)
            }
        };
        if to.listener.wants_event(message) {
            self.tell_event(id, (message, payload), place, seen, to);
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
        place: Place<'_>,
        to: &mut Context<'_, L>,
    ) {
        let it = place.arrival;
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
                let (depth_bound, mut ladder) = match message {
                    Message::SnapshotBegin(_, Some(depth)) => {
                        (depth.depth_bound(), Ladder::default())
                    }
                    _ => (0, Ladder::expecting(total)),
                };
                if !L::WANTS_TOPS {
                    ladder.defer_levels();
                }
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
                    send_ns: it.send_ns,
                };
                self.await_anchor(anchor_seq, it.recv_ns);
                return self
                    .group
                    .replace(group)
                    .into_iter()
                    .for_each(|_| to.listener.refuse(Refusal::UnclosedCycle));
            }
            Message::Quote(_) | Message::InstrumentReset(_) | Message::SnapshotEnd(_) => None,
            _ => return,
        };
        let is_building = self.is_building(id);
        let book =
            self.books.entry(id).or_insert_with(|| Book::listed_at(self.definitions.listed_ns(id)));
        let (was_certain, was_buffered) = (book.is_certain(), book.buffered());
        let outcome = match (message, delta) {
            (_, Some((instrument_seq, delta))) => {
                book.delta(instrument_seq, (it.seq, delta), is_building)
            }
            (Message::Quote(m), _) => {
                let side = |gone: u8, price, quantity, count| {
                    let is_there = m.flags() & gone == 0 && (price, quantity) != (0, 0);
                    is_there.then_some(Best { price, quantity, count: Some(count) })
                };
                let bid =
                    side(Quote::BID_GONE, m.bid_price(), m.bid_quantity(), m.bid_source_count());
                let ask =
                    side(Quote::ASK_GONE, m.ask_price(), m.ask_quantity(), m.ask_source_count());
                book.quote([bid, ask], it);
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
                    .and_then(|group| book.anchor(group, it.recv_ns, self.last_gap))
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
            self.tell_top(id, place, TopOrigin { from_anchor, ..Default::default() }, to);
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
}
