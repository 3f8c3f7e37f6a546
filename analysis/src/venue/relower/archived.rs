//! The archive's side: each datagram once, in the order sent, and where some may be missing.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::Arc;

use dz_wire::message::{Message, Messages};
use dz_wire::{Datagram, Ending, Feed, Note, Observer, PortRole};
use foldhash::{HashMap, HashSet};
use serde::Serialize;

use super::body::{Item, Stream};
use super::doubts::{Doubts, Point};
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
    /// It is needed before anything can be compared.
    Context,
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
                (Class::Context, &mut self.reference_data)
            }
            M::SnapshotBegin(..) | M::SnapshotLevel(_) | M::SnapshotEnd(_) => {
                (Class::Other, &mut self.snapshot)
            }
            M::InstrumentReset(_) => (Class::Context, &mut self.reset),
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

/// An archive is read twice, since a message's definition may come long after it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    /// For what is needed before anything can be compared.
    Context,
    Messages,
}

/// A message that is compared.
pub(super) struct Sent {
    pub instrument_id: u32,
    pub item: Item,
}

/// What is kept of one feed.
struct Kept {
    feed: Feed,
    window: Range<u64>,
    reading: Reading,
    /// Those with definitions, summaries or resets.
    context: Vec<(Position, Vec<u8>)>,
    /// The instruments that each channel has messages of.
    streams: HashSet<(ChannelKey, u32, Stream)>,
    sent: Vec<Sent>,
    lanes: HashMap<ChannelKey, Lane>,
    skipped: Skipped,
    taken: u64,
}

/// One reading of an archive. Give it each object's datagrams as an [`Observer`].
pub struct Archived {
    /// Apart, since two feeds can use one channel id on one group.
    feeds: Vec<Books<Kept>>,
    pub(super) window: Range<u64>,
    unread: Skipped,
}

impl Archived {
    /// The feeds that carry messages which events lower to.
    const FEEDS: [Feed; 3] = [Feed::TopOfBook, Feed::MarketByPrice, Feed::MarketByOrder];

    /// Of what arrived within `window` of receive time, and of all reference data.
    pub fn new(window: Range<u64>, reading: Reading) -> Self {
        let books = |&feed| {
            let (context, streams, sent, lanes, skipped, taken) = Default::default();
            let window = window.clone();
            Books::new(Kept {
                feed,
                window,
                reading,
                context,
                streams,
                sent,
                lanes,
                skipped,
                taken,
            })
        };
        Self { feeds: Self::FEEDS.iter().map(books).collect(), window, unread: Skipped::default() }
    }

    /// Call before each object's first datagram.
    pub fn open(&mut self, opening: &Opening) {
        self.feeds.iter_mut().for_each(|it| it.open(opening));
    }

    /// The input has ended, so datagrams that waited for a missing one are offered too.
    pub fn finish(&mut self) -> Skipped {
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
        total
    }

    /// Those that have come since the last call. Each channel's are in the order sent.
    pub(super) fn take_sent(&mut self) -> impl Iterator<Item = Sent> {
        self.feeds.iter_mut().flat_map(|it| it.listener.sent.drain(..))
    }

    /// Definitions, summaries and resets, and whatever shared a datagram with them.
    pub(super) fn context(&self) -> impl Iterator<Item = (Position, Message<'_>)> {
        self.feeds.iter().flat_map(|it| &it.listener.context).flat_map(|(start, payload)| {
            let messages = Messages::new(payload).into_iter().flatten().enumerate();
            messages.map(|(index, it)| (start.of_message(start.point.member(index)), it))
        })
    }

    /// In order.
    pub(super) fn streams(&self) -> impl Iterator<Item = (Feed, (ChannelKey, u32, Stream))> {
        self.feeds.iter().flat_map(|Books { listener: kept, .. }| {
            BTreeSet::from_iter(&kept.streams).into_iter().map(|it| (kept.feed, *it))
        })
    }

    fn kept(&self, feed: Feed) -> &Kept {
        self.feeds.iter().map(|it| &it.listener).find(|it| it.feed == feed).expect("one of ours")
    }

    pub(super) fn lane(&self, feed: Feed, channel: ChannelKey) -> Option<&Lane> {
        self.kept(feed).lanes.get(&channel)
    }

    pub(super) fn lanes(&self, feed: Feed, of: Ipv4Addr) -> impl Iterator<Item = (u8, &Lane)> {
        let lanes = self.kept(feed).lanes.iter().filter(move |(key, _)| key.source_addr == of);
        lanes.map(|(key, lane)| (key.channel_id, lane))
    }
}

impl Position {
    /// From a datagram's, that of its message at `point`.
    pub(super) fn of_message(&self, point: Point) -> Self {
        Self { message_index: point.indexes().1 as usize, point, ..*self }
    }
}

impl Observer for Archived {
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        let is_inside = u64::from(self.window.contains(&datagram.recv_ns));
        let Some(header) = datagram.header() else {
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
        let (mut has, mut skipped) = ([false; 3], self.skipped);
        match Messages::new(payload) {
            Ok(messages) => messages.for_each(|it| has[skipped.classify(it) as usize] = true),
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
            if arrival.role == PortRole::Mktdata || has[Class::Compared as usize] {
                lane.doubts.end(point);
                lane.watched = point.last();
            }
            if skipped.undecodable > self.skipped.undecodable {
                lane.doubts.add(point, point.last());
            }
            (lane.latest, self.skipped) = (point.last(), skipped);
        } else if lane.watched > Point::FIRST {
            lane.doubts.begin(lane.watched);
        }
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
        if has[Class::Context as usize] && self.reading == Reading::Context {
            self.context.push((start, payload.into()));
        }
        if !(has[Class::Compared as usize] && is_inside) {
            return;
        }
        let datagram = (self.reading == Reading::Messages).then(|| Arc::new(start));
        for (index, message) in Messages::new(payload).into_iter().flatten().enumerate() {
            let Some((instrument_id, item)) = Item::of(message, point.member(index)) else {
                continue;
            };
            match self.reading {
                Reading::Context => {
                    _ = self.streams.insert((channel.key, instrument_id, item.body.stream()))
                }
                Reading::Messages => self.sent.push(Sent {
                    instrument_id,
                    item: Item { datagram: datagram.clone(), ..item },
                }),
            }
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
