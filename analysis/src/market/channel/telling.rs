//! Tells the listener of events, tops and definitions, each with the definition that it is under.

use dz_schemas::Uncertainty;
use dz_wire::HEADER_LEN;
use dz_wire::message::{Message, Messages};

use super::{Channel, Context, Place};
use crate::market::arrival::Arrival;
use crate::market::definitions::{Lookup, Statement};
use crate::market::undefined::{Telling, WAITING_MAX, Waiting};
use crate::market::{
    Aftermath, Cause, Event, Listener, SnapshotProgress, Status, TopChange, TopOrigin,
};

impl Channel {
    /// A channel with no reference data uses its publisher's other channels', if they agree.
    #[inline]
    pub(in crate::market) fn look_up<'a>(
        &'a self,
        id: u32,
        send_ns: u64,
        others: [&'a [Channel]; 2],
    ) -> Lookup<'a> {
        if self.definitions.is_own {
            return self.definitions.look_up(id, send_ns);
        }
        let siblings = others
            .into_iter()
            .flatten()
            .filter(|it| it.key.source_addr == self.key.source_addr && it.feed == self.feed);
        let mut stated = siblings.filter_map(|it| it.definitions.look_up(id, send_ns).statement);
        let statement = stated.next().filter(|first| stated.all(|other| other.agrees_with(first)));
        Lookup { statement, is_final: statement.is_some() }
    }

    /// `None` if the message should wait for a definition.
    #[inline(always)]
    fn cause<'a>(
        &'a self,
        instrument_id: u32,
        Place { arrival, index }: Place<'a>,
        others: [&'a [Channel]; 2],
    ) -> Option<Cause<'a>> {
        let Lookup { statement, is_final } = self.look_up(instrument_id, arrival.send_ns, others);
        let cause = Cause { channel: self, arrival, index, instrument_id, definition: statement };
        let is_in_doubt = !is_final || arrival.send_ns > self.definitions.overdue_ns();
        (!self.undefined.holds_back(instrument_id, is_in_doubt)).then_some(cause)
    }

    #[inline(always)]
    pub(super) fn tell_event<L: Listener>(
        &mut self,
        id: u32,
        (message, payload): (Message<'_>, &[u8]),
        place: Place<'_>,
        snapshot: Option<SnapshotProgress>,
        to: &mut Context<'_, L>,
    ) {
        let book = self.books.get(&id);
        let status = match book {
            Some(book) if book.is_certain() => Status::Ready,
            Some(book) if book.established => Status::Gap,
            _ if self.is_building(id) => Status::BuildingSnapshot,
            Some(book) if book.uncertainty == Uncertainty::InstrumentReset => {
                Status::AwaitingSnapshot
            }
            _ => Status::Unknown,
        };
        let levels = book.map_or(0, |book| book.ladder.level_count() as u32);
        let aftermath = Aftermath { levels, status, snapshot };
        match self.cause(id, place, to.others) {
            Some(cause) => to.listener.event(Event { cause, message, aftermath }),
            None => {
                let message = Messages::bytes_of(payload, place.index.into());
                let bytes = [&payload[..HEADER_LEN], message].concat();
                self.await_definition(id, place, Telling::Event { bytes, aftermath }, to);
            }
        }
    }

    /// Gives the book a row if its top or its certainty is not as its last row says.
    #[inline]
    pub(super) fn tell_top<L: Listener>(
        &mut self,
        id: u32,
        place: Place<'_>,
        mut origin: TopOrigin,
        to: &mut Context<'_, L>,
    ) {
        if !L::WANTS_TOPS {
            return;
        }
        let Some(book) = self.books.get_mut(&id) else { return };
        let (state, recv_ns) =
            ((book.top(), book.uncertainty, book.uncertain_since), self.latest.1);
        if book.listed.is_some_and(|(listed, ..)| listed == state) {
            return;
        }
        let at_same_time = book.listed.filter(|(_, at_ns, _)| *at_ns == recv_ns);
        origin.change_index = at_same_time.map_or(0, |(.., nth)| nth.wrapping_add(1));
        let earlier = book.listed.replace((state, recv_ns, origin.change_index));
        origin.certainty_only = earlier.map_or([None; 2], |(listed, ..)| listed.0) == state.0;
        let (place, based_ns) =
            (Place { arrival: &Arrival { recv_ns, ..*place.arrival }, ..place }, book.based_ns);
        match self.cause(id, place, to.others) {
            Some(cause) => to.listener.top_changed(TopChange { cause, origin }, state),
            None => self.await_definition(id, place, Telling::Top { origin, state, based_ns }, to),
        }
    }

    #[cold]
    fn await_definition<L: Listener>(
        &mut self,
        id: u32,
        Place { arrival, index }: Place<'_>,
        telling: Telling,
        to: &mut Context<'_, L>,
    ) {
        let manifest_seq = self.definitions.manifest_seq_at(arrival.send_ns);
        self.undefined.add(id, Waiting { arrival: *arrival, index, manifest_seq, telling });
        if self.undefined.len() > WAITING_MAX {
            self.tell_awaited(None, to);
        }
    }

    /// Tells what has waited too long for its definition, with no time everything, and what need
    /// not wait any longer.
    pub(in crate::market) fn tell_awaited<L: Listener>(
        &mut self,
        now_ns: Option<u64>,
        to: &mut Context<'_, L>,
    ) {
        let (mut all, mut undefined) = (Vec::new(), std::mem::take(&mut self.undefined));
        for (id, has_waited) in undefined.awaited(now_ns) {
            let is_known = |it: &Arrival| {
                it.send_ns <= self.definitions.overdue_ns()
                    && self.look_up(id, it.send_ns, to.others).is_final
            };
            let own =
                if has_waited { undefined.give_up_on(id) } else { undefined.remove(id, is_known) };
            all.extend(own.into_iter().map(|it| (id, it)));
        }
        self.undefined = undefined;
        all.sort_by_key(|(_, it)| it.arrival.recv_ns);
        for (id, it) in all {
            let definition = self.look_up(id, it.arrival.send_ns, to.others).statement;
            self.tell_waiting(id, &it, definition, to.listener);
        }
    }

    pub(super) fn tell_waiting(
        &self,
        instrument_id: u32,
        Waiting { arrival, index, telling, .. }: &Waiting,
        definition: Option<&Statement>,
        listener: &mut impl Listener,
    ) {
        let cause = Cause { channel: self, arrival, index: *index, instrument_id, definition };
        match *telling {
            Telling::Top { origin, state, .. } => {
                listener.top_changed(TopChange { cause, origin }, state)
            }
            Telling::Event { ref bytes, aftermath } => {
                if let Some(message) = Messages::new(bytes).ok().and_then(|mut it| it.next()) {
                    listener.event(Event { cause, message, aftermath });
                }
            }
        }
    }

    /// Gives a row to each statement that was made since its last.
    pub(in crate::market) fn list_definitions(&mut self, listener: &mut impl Listener) {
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
