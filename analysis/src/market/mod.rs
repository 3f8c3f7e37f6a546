//! From a feed's messages to its definitions and books, and whether to believe them.

mod book;
mod books;
mod channel;
mod definitions;
mod events;
mod ladder;
mod rows;
mod sequencer;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use dz_wire::message::Message;
use dz_wire::{Datagram, Header, SECOND};
use foldhash::HashMap;
use serde::{Deserialize, Serialize, Serializer};
use strum::{EnumCount, EnumIter, IntoStaticStr};

pub use book::{Book, Listed};
pub use books::Books;
pub use channel::Channel;
use channel::Context;
pub use definitions::Statement;
pub(crate) use ladder::Delta;
pub use ladder::{Best, Ladder, Top, book_key, state_key};
pub(crate) use rows::{MarketRows, flush};
pub use sequencer::Arrival;
use sequencer::Waiting;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ChannelKey {
    pub source_addr: Ipv4Addr,
    pub group_addr: Ipv4Addr,
    pub channel_id: u8,
}

impl ChannelKey {
    #[inline]
    pub fn of(datagram: &Datagram<'_>, header: Header<'_>) -> Self {
        Self {
            source_addr: *datagram.src.ip(),
            group_addr: *datagram.dst.ip(),
            channel_id: header.channel_id(),
        }
    }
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

pub struct TopChange<'a> {
    pub cause: Cause<'a>,
    pub from_anchor: bool,
    /// The prices and sizes are as they were.
    pub certainty_only: bool,
    /// Orders a book's changes that share a receive time.
    pub change_index: u32,
}

/// Is told what the fold does. `()` hears nothing, for those who only want the books.
pub trait Listener {
    const WANTS_TOPS: bool = false;

    fn wants_event(&self, _message: Message<'_>) -> bool {
        false
    }

    /// `book` is as the message left it, with whether its snapshot is open. `group` is that
    /// snapshot's count so far and its time.
    fn event(
        &mut self,
        _cause: Cause<'_>,
        _message: Message<'_>,
        _book: (Option<&Book>, bool),
        _group: Option<(u32, u64)>,
    ) {
    }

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
    channels: Vec<Channel>,
    latest: usize,
    next_check_ns: u64,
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
        channel.definition(id, [&self.channels, &[]])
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

    /// `feed` names it, and `shared` says that its ports are numbered from one counter.
    #[inline]
    pub fn take(
        &mut self,
        datagram: &Datagram<'_>,
        header: Header<'_>,
        (feed, shared): (&str, bool),
        listener: &mut impl Listener,
    ) {
        let (key, recv_ns) = (ChannelKey::of(datagram, header), datagram.recv_ns);
        if recv_ns >= self.next_check_ns || recv_ns + 2 * SECOND < self.next_check_ns {
            self.next_check_ns = (recv_ns / SECOND + 1).saturating_mul(SECOND);
            self.release(Some(recv_ns), listener);
        }
        if self.channels.get(self.latest).is_none_or(|channel| channel.key != key) {
            self.latest = match self.channels.binary_search_by_key(&key, |channel| channel.key) {
                Ok(index) => index,
                Err(_) if self.channels.len() == CHANNELS_MAX => {
                    return listener.refuse(Refusal::TooManyChannels);
                }
                Err(index) => {
                    self.channels.insert(index, Channel::new(key, feed.into()));
                    index
                }
            };
        }
        let arrival = Arrival {
            recv_ns,
            send_ns: header.send_ns(),
            stamp_kind: datagram.stamp_kind,
            role: datagram.role,
            dst_port: datagram.dst.port(),
            seq: header.sequence(),
            reset_count: header.reset_count(),
            index: self.arrivals,
        };
        self.arrivals += 1;
        self.with(self.latest, listener, |channel, to| {
            channel.sequencer.shared = shared;
            channel.take(arrival, datagram.payload, to);
        });
    }

    /// Nothing was watched from `from_ns` until here.
    pub fn blind(&mut self, from_ns: u64, listener: &mut impl Listener) {
        for index in 0..self.channels.len() {
            self.with(index, listener, |channel, to| {
                let queue = &mut channel.sequencer.queue;
                if !matches!(queue.back(), Some(Waiting::Blind(_))) {
                    queue.push_back(Waiting::Blind(from_ns));
                }
                if queue.len() == 1 {
                    channel.release(None, to);
                }
            });
        }
    }

    fn release(&mut self, now_ns: Option<u64>, listener: &mut impl Listener) {
        (0..self.channels.len()).for_each(|index| {
            self.with(index, listener, |channel, to| channel.release(now_ns, to))
        });
    }

    /// Call after each object's last datagram.
    pub fn close(&mut self, listener: &mut impl Listener) {
        self.channels.iter_mut().for_each(|channel| channel.list_definitions(listener));
        self.arrivals = 0;
    }

    /// The input has ended: nothing waits any longer.
    pub fn finish(&mut self, listener: &mut impl Listener) {
        self.release(None, listener);
        self.close(listener);
    }
}
