//! From a feed's messages to its definitions and books, and whether to believe them.

mod arrival;
mod book;
mod books;
mod channel;
mod definitions;
mod events;
mod instant;
mod ladder;
mod rows;
mod undefined;
mod version1;

use std::collections::BTreeMap;

pub use dz_sequence::ChannelKey;
use dz_sequence::{Engine, Placements, Taken};
use dz_wire::message::Message;
use dz_wire::{Datagram, Envelope, SECOND};
use foldhash::HashMap;
use serde::{Deserialize, Serialize, Serializer};
use strum::{EnumCount, EnumIter, IntoStaticStr};

pub use arrival::Arrival;
pub use book::{Book, Listed};
pub use books::Books;
pub use channel::Channel;
use channel::Context;
pub use definitions::Statement;
pub use instant::BooksAt;
pub(crate) use ladder::Delta;
pub use ladder::{Best, Ladder, Top, book_key, state_key};
pub(crate) use rows::{MarketRows, flush};

const CHANNELS_MAX: usize = 4096;

/// Something that was not used as it stood.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Refusal {
    /// Its row has no symbol or exponents.
    UnresolvedInstrument,
    OrphanSnapshotLevel,
    OutOfOrderDefinition,
    IncompleteCycle,
    StaleCycle,
    UnclosedCycle,
    /// Or a stray, whose number belongs to no era.
    DuplicateDatagram,
    /// Its messages have rows, and change no book.
    LateDatagram,
    ForeignMagic,
    UnknownSchema,
    UnknownType,
    MalformedMessage,
    MeaninglessDelta,
    BufferOverflow,
    TooManyInstruments,
    TooManyChannels,
}

/// The message behind a row.
#[derive(Clone, Copy)]
pub struct Cause<'a> {
    pub channel: &'a Channel,
    pub arrival: &'a Arrival,
    pub index: u8,
    pub instrument_id: u32,
    pub definition: Option<&'a Statement>,
}

pub struct Event<'a> {
    pub cause: Cause<'a>,
    pub message: Message<'a>,
    pub aftermath: Aftermath,
}

/// How a message left its instrument's book.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Aftermath {
    pub levels: u32,
    pub status: Status,
    /// Of the snapshot that the message belongs to.
    pub snapshot: Option<SnapshotProgress>,
}

/// The spec's states of a subscriber's book.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Status {
    Ready,
    Gap,
    BuildingSnapshot,
    AwaitingSnapshot,
    #[strum(serialize = "")]
    Unknown,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SnapshotProgress {
    /// Its levels or orders so far.
    pub seen: u32,
    pub timestamp: u64,
}

pub struct TopChange<'a> {
    pub cause: Cause<'a>,
    pub origin: TopOrigin,
}

/// What kind of change a top's is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TopOrigin {
    pub from_anchor: bool,
    /// The prices and sizes are as they were.
    pub certainty_only: bool,
    /// Orders a book's changes that share a receive time.
    pub change_index: u32,
}

/// Is told what the fold does. `()` hears nothing, for those who only want the books.
pub trait Listener {
    /// If not, a book of orders has its levels only once the input has ended.
    const WANTS_TOPS: bool = false;

    fn wants_event(&self, _message: Message<'_>) -> bool {
        false
    }

    fn event(&mut self, _event: Event<'_>) {}

    /// A book's top, or its certainty, is new.
    fn top_changed(&mut self, _change: TopChange<'_>, _state: Listed) {}

    fn instrument(&mut self, _channel: &Channel, _id: u32, _statement: &Statement) {}

    fn refuse(&mut self, _why: Refusal) {}

    /// Each datagram that is neither a duplicate nor late, in the order sent, before its messages.
    fn datagram(&mut self, _channel: &Channel, _arrival: &Arrival, _payload: &[u8]) {}

    /// Market data may be missing between the channel's latest datagram and its next.
    fn unseen(&mut self, _channel: &Channel) {}
}

impl Listener for () {}

/// The books of one feed at one vantage. Serialise it between objects to carry on later.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MarketFold {
    /// In order of their keys.
    #[serde(deserialize_with = "channel::migrated")]
    channels: Vec<Channel>,
    latest: usize,
    /// The second of the engine's clock in which every channel was last looked at.
    #[serde(default)]
    released_second: u64,
    /// Arrivals of the object being read.
    arrivals: u64,
}

/// So that equal states give equal bytes.
pub(crate) fn sorted<K: Ord + Serialize, V: Serialize, S: Serializer>(
    map: &HashMap<K, V>,
    to: S,
) -> Result<S::Ok, S::Error> {
    map.iter().collect::<BTreeMap<_, _>>().serialize(to)
}

impl MarketFold {
    pub fn channels(&self) -> &[Channel] {
        &self.channels
    }

    /// The definition that is in force for one of `channel`'s instruments.
    pub fn definition<'a>(&'a self, channel: &'a Channel, id: u32) -> Option<&'a Statement> {
        channel.look_up(id, u64::MAX, [&self.channels, &[]]).statement
    }

    /// The symbol that it last had, even if that is no longer believed.
    pub fn last_symbol<'a>(&'a self, channel: &'a Channel, id: u32) -> Option<&'a str> {
        let own = channel.definitions.by_id.get(&id);
        own.or_else(|| self.definition(channel, id)).map(|it| &*it.symbol)
    }

    #[inline(always)]
    fn with<L: Listener>(
        &mut self,
        index: usize,
        listener: &mut L,
        step: impl FnOnce(&mut Channel, &mut Context<'_, L>),
    ) {
        let (before, rest) = self.channels.split_at_mut(index);
        let (channel, after) = rest.split_first_mut().expect("an index of a channel");
        step(channel, &mut Context { others: [before, after], listener });
    }

    /// Takes the datagram that `engine` took last. Call [`Self::place`] next.
    #[inline]
    pub(crate) fn take(
        &mut self,
        datagram: &Datagram<'_>,
        envelope: &Envelope,
        taken: Option<Taken>,
        engine: &Engine,
        listener: &mut impl Listener,
    ) {
        let Some(taken) = taken else { return listener.refuse(Refusal::TooManyChannels) };
        if self.channels.get(self.latest).is_none_or(|channel| channel.key != taken.channel) {
            self.latest = match self.index_of(taken.channel) {
                Ok(index) => index,
                Err(_) if self.channels.len() == CHANNELS_MAX => {
                    return listener.refuse(Refusal::TooManyChannels);
                }
                Err(index) => {
                    let feed = engine.feed_of(envelope).into();
                    self.channels.insert(index, Channel::new(taken.channel, feed));
                    index
                }
            };
        }
        let arrival = Arrival {
            recv_ns: envelope.recv_ns,
            send_ns: envelope.send_ns.unwrap_or(0),
            stamp_kind: datagram.stamp_kind,
            role: envelope.role,
            dst_port: envelope.destination.port(),
            seq: envelope.seq,
            reset_count: envelope.session as u8,
            index: self.arrivals,
        };
        self.arrivals += 1;
        self.with(self.latest, listener, |channel, to| {
            channel.take(arrival, datagram.payload, envelope.into(), &taken, to);
        });
    }

    fn index_of(&self, key: ChannelKey) -> Result<usize, usize> {
        self.channels.binary_search_by_key(&key, |channel| channel.key)
    }

    /// Takes the engine's word on the datagrams that wait, and applies those whose turn has come.
    #[inline(always)]
    pub(crate) fn place(
        &mut self,
        placements: &mut Placements,
        now_ns: u64,
        listener: &mut impl Listener,
    ) {
        if !placements.0.is_empty() || now_ns / SECOND != self.released_second {
            self.place_and_release(placements, now_ns, listener);
        }
    }

    #[cold]
    fn place_and_release(
        &mut self,
        placements: &mut Placements,
        now_ns: u64,
        listener: &mut impl Listener,
    ) {
        for of_channel in placements.0.chunk_by(|a, b| a.0 == b.0) {
            let Ok(index) = self.index_of(of_channel[0].0) else { continue };
            self.with(index, listener, |channel, to| {
                of_channel.iter().for_each(|(_, it)| channel.reorder.place(*it, now_ns));
                channel.release(Some(now_ns), to);
            });
        }
        placements.0.clear();
        if std::mem::replace(&mut self.released_second, now_ns / SECOND) != now_ns / SECOND {
            self.release(Some(now_ns), listener);
        }
    }

    /// Nothing was watched from `from_ns` until the engine's `slot`.
    pub(crate) fn blind(&mut self, slot: u64, from_ns: u64, listener: &mut impl Listener) {
        for index in 0..self.channels.len() {
            self.with(index, listener, |channel, to| {
                let was_empty = channel.reorder.is_empty();
                channel.reorder.blind(slot, from_ns);
                if was_empty {
                    channel.release(None, to);
                }
            });
        }
    }

    fn release(&mut self, now_ns: Option<u64>, listener: &mut impl Listener) {
        for index in 0..self.channels.len() {
            self.with(index, listener, |channel, to| {
                channel.release(now_ns, to);
                channel.lose_anchored(now_ns, to);
            });
        }
        let undefined: usize = self.channels.iter().map(|it| it.undefined.len()).sum();
        let now_ns = now_ns.filter(|_| undefined <= undefined::WAITING_MAX);
        for index in 0..self.channels.len() {
            self.with(index, listener, |channel, to| channel.tell_awaited(now_ns, to));
        }
    }

    /// Call after each object's last datagram.
    pub fn close(&mut self, listener: &mut impl Listener) {
        self.channels.iter_mut().for_each(|channel| channel.list_definitions(listener));
        self.arrivals = 0;
    }

    /// The input has ended: nothing waits any longer.
    pub fn finish(&mut self, listener: &mut impl Listener) {
        self.release(None, listener);
        self.channels.iter_mut().for_each(Channel::sum_levels);
        self.close(listener);
    }
}
