//! Applies reference data: a book lasts no longer than its instrument's listing.

use dz_wire::message::{Definition, ManifestSummary};

use super::{Channel, Context, INSTRUMENTS_MAX, Place};
use crate::market::book::Book;
use crate::market::definitions::{Definitions, Omitted};
use crate::market::{Listener, Refusal, TopOrigin};

impl Channel {
    pub(super) fn summary<L: Listener>(
        &mut self,
        it: ManifestSummary<'_>,
        place: Place<'_>,
        to: &mut Context<'_, L>,
    ) {
        self.advance(|own| own.summary(it, place.arrival.send_ns), place, to);
        let delisted = self.definitions.take_delisted();
        self.change_omitted(delisted, Book::end_listing, place, to);
        self.tell_awaited(Some(place.arrival.recv_ns), to);
    }

    pub(super) fn define<L: Listener>(
        &mut self,
        it: Definition<'_>,
        place: Place<'_>,
        to: &mut Context<'_, L>,
    ) {
        let (id, known) = (it.instrument_id(), &self.definitions.by_id);
        if known.len() >= INSTRUMENTS_MAX && !known.contains_key(&id) {
            return to.listener.refuse(Refusal::TooManyInstruments);
        }
        self.advance(|own| own.advance(it.manifest_seq(), None, place.arrival.send_ns), place, to);
        let defined = self.definitions.take(it, place.arrival);
        defined.unlisted.iter().for_each(|old| to.listener.instrument(self, id, old));
        defined.book_ends_ns.inspect(|sent_ns| self.undefined.doubt_tops(id, *sent_ns, *sent_ns));
        let overdue_ns = self.definitions.overdue_ns();
        for waiting in self.undefined.remove(id, |it| it.send_ns <= overdue_ns) {
            let is_covered = self.definitions.covers(&defined, waiting.manifest_seq);
            let own = self.definitions.look_up(id, waiting.arrival.send_ns).statement;
            self.tell_waiting(id, &waiting, own.filter(|_| is_covered), to.listener);
        }
        if let Some(sent_ns) = defined.book_ends_ns {
            self.change_listing(id, sent_ns, Book::end_listing, place, to);
        }
        let delisted = self.definitions.take_delisted();
        self.change_omitted(delisted, Book::end_listing, place, to);
    }

    fn advance<L: Listener>(
        &mut self,
        step: impl FnOnce(&mut Definitions) -> Option<Omitted>,
        place: Place<'_>,
        to: &mut Context<'_, L>,
    ) {
        let (earlier, doubted) = (self.definitions.manifest_seq(), step(&mut self.definitions));
        if self.definitions.manifest_seq() != earlier {
            self.undefined.move_to(self.definitions.manifest_seq(), place.arrival.send_ns);
        }
        self.change_omitted(doubted, Book::doubt_listing, place, to);
    }

    fn change_omitted<L: Listener>(
        &mut self,
        omitted: Option<Omitted>,
        change: fn(&mut Book, u64),
        place: Place<'_>,
        to: &mut Context<'_, L>,
    ) {
        let Some(omitted) = omitted else { return };
        self.definitions.remember(omitted);
        let ids = self.books.keys().copied().filter(|id| self.definitions.omits(omitted, *id));
        let mut ids = Vec::from_iter(ids);
        ids.sort_unstable();
        for id in ids {
            self.undefined.doubt_tops(id, omitted.sent_ns, omitted.relisted_ns);
            self.change_listing(id, omitted.sent_ns, change, place, to);
        }
    }

    fn change_listing<L: Listener>(
        &mut self,
        id: u32,
        sent_ns: u64,
        change: fn(&mut Book, u64),
        place: Place<'_>,
        to: &mut Context<'_, L>,
    ) {
        self.books.get_mut(&id).into_iter().for_each(|book| change(book, sent_ns));
        self.tell_top(id, place, TopOrigin::default(), to);
    }
}
