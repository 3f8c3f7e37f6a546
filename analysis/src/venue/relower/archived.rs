//! The archive's side: each datagram once, in the order sent, and where some may be missing.

use std::net::Ipv4Addr;
use std::ops::Range;

use dz_wire::message::{Message, Messages};
use dz_wire::{Datagram, Ending, Feed, Header, Note, Observer, PortRole};
use foldhash::HashMap;
use serde::Serialize;

use super::doubts::{Doubts, Point};
use super::{Error, MESSAGES_MAX};
use crate::loss::Opening;
use crate::market::{Arrival, Books, Channel, ChannelKey, Listener, Refusal};

/// What is not compared. The first two and the last two count datagrams, and the rest messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Skipped {
    pub foreign_magic: u64,
    /// Also bad messages of a known type.
    pub undecodable: u64,
    pub control: u64,
    pub reference_data: u64,
    pub snapshot: u64,
    pub reset: u64,
    pub unknown_type: u64,
    pub duplicate: u64,
    /// It came after its gap had closed, so it is treated as lost.
    pub late: u64,
}

/// Where a message is: its channel instance, its datagram, and its place in that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Position {
    #[serde(skip)]
    pub feed: Feed,
    #[serde(flatten)]
    pub channel: ChannelKey,
    pub dst_port: u16,
    pub reset_count: u8,
    pub sequence_number: u64,
    pub send_ts: u64,
    pub recv_ts: u64,
    /// Among the arrivals of its feed in the whole input, from 0.
    pub datagram_index: u64,
    pub message_index: usize,
    #[serde(skip)]
    pub(super) point: Point,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Compared,
    State,
    Reference,
    Other,
}

impl Skipped {
    fn classify(&mut self, message: Message<'_>) -> Class {
        use Message as M;
        let (class, count) = match message {
            M::Quote(_) | M::Trade(_) | M::LevelUpdate(_) | M::BookClear(_) => {
                return Class::Compared;
            }
            M::InstrumentDefinition(_) | M::ManifestSummary(_) => {
                (Class::Reference, &mut self.reference_data)
            }
            M::SnapshotBegin(..) | M::SnapshotLevel(_) | M::SnapshotEnd(_) => {
                (Class::State, &mut self.snapshot)
            }
            M::InstrumentReset(_) => (Class::State, &mut self.reset),
            M::Heartbeat(_) | M::EndOfSession(_) => (Class::Other, &mut self.control),
            M::Malformed => (Class::Other, &mut self.undecodable),
            _ => (Class::Other, &mut self.unknown_type),
        };
        *count += 1;
        class
    }
}

/// What was seen of one channel.
#[derive(Default)]
pub(super) struct Lane {
    pub doubts: Doubts,
    latest: Point,
    /// The end of the latest datagram after which a loss would show.
    watched: Point,
    reset_count: Option<u8>,
    pub changed_era: bool,
}

struct Held {
    start: Position,
    bytes: Range<usize>,
    /// By [`Class`]: whether to offer its messages.
    offers: [bool; 4],
}

/// One feed's datagrams.
struct Kept {
    feed: Feed,
    window: Range<u64>,
    datagrams: Vec<Held>,
    bytes: Vec<u8>,
    lanes: HashMap<ChannelKey, Lane>,
    skipped: Skipped,
    compared: u64,
    taken: u64,
}

/// The messages of an archive. Give it each object's datagrams as an [`Observer`].
pub struct Archived {
    /// Apart, since two feeds can use one channel id on one group.
    feeds: Vec<Books<Kept>>,
    pub(super) window: Range<u64>,
    unread: Skipped,
}

impl Archived {
    /// The feeds that carry messages which events lower to.
    const FEEDS: [Feed; 3] = [Feed::TopOfBook, Feed::MarketByPrice, Feed::MarketByOrder];

    /// Keeps what arrived within `window` of receive time, and all reference data.
    pub fn new(window: Range<u64>) -> Self {
        let books = |&feed| {
            let (datagrams, bytes, lanes, skipped, compared, taken) = Default::default();
            let window = window.clone();
            Books::new(Kept { feed, window, datagrams, bytes, lanes, skipped, compared, taken })
        };
        Self { feeds: Self::FEEDS.iter().map(books).collect(), window, unread: Skipped::default() }
    }

    /// Call before each object's first datagram.
    pub fn open(&mut self, opening: &Opening) {
        self.feeds.iter_mut().for_each(|it| it.open(opening));
    }

    /// Fails once it holds more than can be compared.
    pub fn check_size(&self) -> Result<(), Error> {
        let compared: u64 = self.feeds.iter().map(|it| it.listener.compared).sum();
        if compared > MESSAGES_MAX { Err(Error::TooMany) } else { Ok(()) }
    }

    /// The input has ended, so datagrams that waited for a missing one are offered too.
    pub fn finish(&mut self) -> Result<Skipped, Error> {
        let mut total = self.unread;
        for books in &mut self.feeds {
            books.finish();
            let Kept { lanes, skipped, .. } = &mut books.listener;
            lanes.values_mut().for_each(|lane| lane.doubts.begin(lane.watched));
            total.undecodable += skipped.undecodable;
            total.control += skipped.control;
            total.reference_data += skipped.reference_data;
            total.snapshot += skipped.snapshot;
            total.reset += skipped.reset;
            total.unknown_type += skipped.unknown_type;
            total.duplicate += skipped.duplicate;
            total.late += skipped.late;
        }
        self.check_size().map(|()| total)
    }

    /// Quotes, trades, level updates and clears. Each channel's come in the order sent.
    pub fn messages(&self) -> impl Iterator<Item = (Position, Message<'_>)> {
        self.of_class(Class::Compared)
    }

    /// Instrument resets and the parts of snapshots.
    pub fn state_messages(&self) -> impl Iterator<Item = (Position, Message<'_>)> {
        self.of_class(Class::State)
    }

    /// Definitions and manifest summaries.
    pub fn reference_messages(&self) -> impl Iterator<Item = (Position, Message<'_>)> {
        self.of_class(Class::Reference)
    }

    fn of_class(&self, class: Class) -> impl Iterator<Item = (Position, Message<'_>)> {
        self.feeds.iter().flat_map(move |Books { listener: kept, .. }| {
            kept.datagrams.iter().filter(move |it| it.offers[class as usize]).flat_map(
                move |held| {
                    let messages =
                        Messages::new(&kept.bytes[held.bytes.clone()]).into_iter().flatten();
                    let all = messages.enumerate().map(|(index, it)| (held.position(index), it));
                    all.filter(move |(_, it)| Skipped::default().classify(*it) == class)
                },
            )
        })
    }

    fn kept(&self, feed: Feed) -> &Kept {
        self.feeds.iter().map(|it| &it.listener).find(|it| it.feed == feed).expect("one of ours")
    }

    /// Of a message that was offered.
    pub(super) fn position(&self, feed: Feed, point: Point) -> Position {
        let (datagrams, (nth, index)) = (&self.kept(feed).datagrams, point.indexes());
        let at = datagrams.partition_point(|it| it.start.point.indexes().0 < nth);
        datagrams[at].position(index as usize)
    }

    pub(super) fn lane(&self, feed: Feed, channel: ChannelKey) -> Option<&Lane> {
        self.kept(feed).lanes.get(&channel)
    }

    pub(super) fn lanes(&self, feed: Feed, of: Ipv4Addr) -> impl Iterator<Item = (u8, &Lane)> {
        let lanes = self.kept(feed).lanes.iter().filter(move |(key, _)| key.source_addr == of);
        lanes.map(|(key, lane)| (key.channel_id, lane))
    }
}

impl Held {
    fn position(&self, message_index: usize) -> Position {
        Position { message_index, point: self.start.point.member(message_index), ..self.start }
    }
}

impl Observer for Archived {
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        let is_inside = u64::from(self.window.contains(&datagram.recv_ns));
        let Some(header) = Header::new(datagram.payload) else {
            return self.unread.undecodable += is_inside;
        };
        match self.feeds.iter_mut().find(|it| it.listener.feed.magic() == header.magic()) {
            Some(books) => books.datagram(datagram),
            None => self.unread.foreign_magic += is_inside,
        }
    }

    fn note(&mut self, note: &Note) {
        self.feeds.iter_mut().for_each(|it| it.note(note));
    }

    fn end(&mut self, ending: Ending) {
        self.feeds.iter_mut().for_each(|it| it.end(ending));
    }
}

impl Listener for Kept {
    fn datagram(&mut self, channel: &Channel, arrival: &Arrival, payload: &[u8]) {
        let is_inside = self.window.contains(&arrival.recv_ns);
        let (mut offers, mut skipped) = ([false; 4], self.skipped);
        let mut compared = self.compared;
        match Messages::new(payload) {
            Ok(messages) => messages.for_each(|message| {
                let class = skipped.classify(message);
                offers[class as usize] = class == Class::Reference || is_inside;
                compared += u64::from(class == Class::Compared);
            }),
            Err(_) => skipped.undecodable += 1,
        }
        self.taken += 1;
        let lane = self.lanes.entry(channel.key).or_default();
        let point = lane.latest.then(arrival.recv_ns, self.taken);
        if is_inside {
            match lane.reset_count.replace(arrival.reset_count) {
                Some(before) => lane.changed_era |= before != arrival.reset_count,
                None => lane.doubts.add(Point::FIRST, point),
            }
            if arrival.role == PortRole::Mktdata || offers[Class::Compared as usize] {
                lane.doubts.end(point);
                lane.watched = point.last();
            }
            if skipped.undecodable > self.skipped.undecodable {
                lane.doubts.add(point, point.last());
            }
            (lane.latest, self.skipped, self.compared) = (point.last(), skipped, compared);
        } else if lane.watched > Point::FIRST {
            lane.doubts.begin(lane.watched);
        }
        if offers[..Class::Other as usize].contains(&true) && self.compared <= MESSAGES_MAX {
            let start = Position {
                feed: self.feed,
                channel: channel.key,
                dst_port: arrival.dst_port,
                reset_count: arrival.reset_count,
                sequence_number: arrival.seq,
                send_ts: arrival.send_ns,
                recv_ts: arrival.recv_ns,
                datagram_index: arrival.index,
                message_index: 0,
                point,
            };
            let bytes = self.bytes.len()..self.bytes.len() + payload.len();
            self.datagrams.push(Held { start, bytes, offers });
            self.bytes.extend_from_slice(payload);
        }
    }

    fn unseen(&mut self, channel: &Channel) {
        let lane = self.lanes.entry(channel.key).or_default();
        lane.doubts.begin(lane.watched);
    }

    fn refuse(&mut self, why: Refusal) {
        self.skipped.duplicate += u64::from(why == Refusal::DuplicateDatagram);
        self.skipped.late += u64::from(why == Refusal::LateDatagram);
    }
}
