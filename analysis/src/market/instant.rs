//! The books at one instant. What came after it shows whether anything was missing then.

use std::collections::BTreeMap;

use dz_schemas::Uncertainty;
use dz_sequence::GAP_OPEN_NS;
use dz_wire::{Datagram, Ending, Note, Observer, PortRole, SECOND};

use super::{Arrival, Books, Channel, ChannelKey, Listener};
use crate::loss::Opening;

/// How far past the instant a channel's next datagram is looked for.
const SEQUEL_MAX_NS: u64 = 60 * SECOND;

/// What is known of the time from a channel's last datagram before the instant.
#[derive(Clone, Copy, Default)]
struct Sequel {
    may_have_missed: bool,
    /// Its next datagram has come.
    is_settled: bool,
}

struct Sequels {
    at_ns: u64,
    of_channel: BTreeMap<ChannelKey, Sequel>,
}

impl Listener for Sequels {
    fn datagram(&mut self, channel: &Channel, arrival: &Arrival, _: &[u8]) {
        let shows_loss = arrival.role == PortRole::Mktdata || channel.shares_counter();
        match self.of_channel.get_mut(&channel.key).filter(|it| shows_loss && !it.is_settled) {
            Some(it) if arrival.recv_ns > self.at_ns => it.is_settled = true,
            Some(it) => it.may_have_missed = false,
            None => {}
        }
    }

    fn unseen(&mut self, channel: &Channel) {
        self.of_channel.entry(channel.key).and_modify(|it| it.may_have_missed |= !it.is_settled);
    }
}

/// Give it a recording from its start, for as long as it [wants more](Self::wants_more).
pub struct BooksAt<L> {
    at_ns: u64,
    books: Books<L>,
    /// A copy that reads on, once the instant has passed.
    later: Option<Books<Sequels>>,
    /// The greatest receive time that the input is known to cover.
    covered_ns: u64,
}

impl<L: Listener> BooksAt<L> {
    pub fn new(at_ns: u64, listener: L) -> Self {
        Self { at_ns, books: Books::new(listener), later: None, covered_ns: 0 }
    }

    fn later(&mut self) -> &mut Books<Sequels> {
        self.later.get_or_insert_with(|| {
            let channels = self.books.market.channels().iter();
            let of_channel = channels.map(|it| (it.key, Sequel::default())).collect();
            self.books.with_listener(Sequels { at_ns: self.at_ns, of_channel })
        })
    }

    /// Call before each object's first datagram.
    pub fn open(&mut self, opening: &Opening) {
        if self.covered_ns < self.at_ns {
            self.books.open(opening);
        }
        if self.later.is_some() || self.covered_ns >= self.at_ns {
            self.later().open(opening);
        }
    }

    /// Call after each object's last datagram, with the end that its name gives.
    pub fn close(&mut self, end_ns: u64) {
        self.covered_ns = self.covered_ns.max(end_ns);
    }

    pub fn wants_more(&self) -> bool {
        let is_settled =
            |it: &Books<Sequels>| it.listener.of_channel.values().all(|it| it.is_settled);
        let reach_ns = if self.later.as_ref().is_some_and(is_settled) { 0 } else { SEQUEL_MAX_NS };
        self.covered_ns <= self.at_ns.saturating_add(reach_ns)
    }

    pub fn finish(mut self) -> Books<L> {
        self.later().finish();
        let Self { at_ns, mut books, later, covered_ns } = self;
        let sequels = later.map(|it| it.listener.of_channel).unwrap_or_default();
        books.finish();
        for index in 0..books.market.channels().len() {
            books.market.with(index, &mut books.listener, |channel, to| {
                let sequel = sequels.get(&channel.key).copied().unwrap_or_default();
                let latest_ns = channel.books().map(|it| channel.as_of_ns(it.1)).max().unwrap_or(0);
                // A channel that is alive sends heartbeats.
                let fell_silent =
                    !sequel.is_settled && covered_ns.abs_diff(latest_ns) > GAP_OPEN_NS;
                if at_ns > covered_ns {
                    channel.lose_what_follows(Uncertainty::NotCovered, to);
                } else if at_ns > latest_ns && (sequel.may_have_missed || fell_silent) {
                    channel.lose_what_follows(Uncertainty::Gap, to);
                }
            });
        }
        books
    }
}

impl<L: Listener> Observer for BooksAt<L> {
    #[inline]
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        let is_later = datagram.recv_ns > self.at_ns;
        if (is_later || self.later.is_some()) && self.wants_more() {
            self.later().datagram(datagram);
        }
        if !is_later {
            self.books.datagram(datagram);
        }
        self.covered_ns = self.covered_ns.max(datagram.recv_ns);
    }

    fn note(&mut self, note: &Note) {
        if note.blind_from_ns().is_some_and(|from_ns| from_ns < self.at_ns) {
            self.books.note(note);
        }
    }

    fn end(&mut self, ending: Ending) {
        self.books.end(ending);
    }
}
