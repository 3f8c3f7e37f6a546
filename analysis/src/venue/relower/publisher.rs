//! One publisher of one feed: its instruments, what it sent of each, and what it should have.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use dz_wire::Feed;
use dz_wire::message::{Definition, Message};
use foldhash::HashMap;

use super::body::{Item, Stream};
use super::bracket::{Bearings, VENUE, WIRE};
use super::doubts::{Doubts, Point};
use super::lower::{Terms, lower};
use super::{Archived, Caveat, Position, Report};
use crate::market::ChannelKey;
use crate::venue::{Event, Exponents};

/// One stream of one instrument, as one channel carries it: what has yet to be judged.
pub(super) struct Track {
    pub stream: Stream,
    pub channel: ChannelKey,
    /// Expected, then sent.
    pub sides: [Vec<Item>; 2],
    /// The least number on the wire.
    pub lowest: Option<u64>,
}

pub(super) struct Instrument {
    /// `None` if it has messages and no definition.
    pub symbol: Option<String>,
    pub id: u32,
    exponents: Exponents,
    /// The first channel that named it.
    pub home: ChannelKey,
    /// Its id or its scale changed, so its messages cannot be held to the first definition.
    pub is_unsound: bool,
    /// 0 if its definition has none.
    source_id: u16,
    pub tracks: Vec<Track>,
    pub resets: HashMap<ChannelKey, Doubts>,
    /// Levels and clears that have been expected.
    depth_count: u32,
    /// The venue's recording names it.
    pub is_recorded: bool,
    /// The publisher need not have sent what came before this.
    pub listed_at: Option<Point>,
    pub is_delisted: bool,
    pub venue_doubts: Doubts,
    /// Of its latest event.
    pub latest: Point,
}

pub(super) struct Publisher {
    pub feed: Feed,
    pub source_addr: Ipv4Addr,
    pub instruments: Vec<Instrument>,
    /// Its manifests show that every definition was seen.
    pub knows_every_instrument: bool,
    pub bearings: Bearings,
    by_symbol: HashMap<String, usize>,
    by_id: HashMap<(ChannelKey, u32), usize>,
    /// For a channel with no reference data. `None` where the others disagree.
    by_id_alone: HashMap<u32, Option<usize>>,
    /// How many ids each channel defines.
    defined: HashMap<ChannelKey, u32>,
    /// The Manifest Seq and the count of each channel's newest valid summary.
    manifests: BTreeMap<ChannelKey, (u16, u32)>,
    scratch: Vec<u8>,
}

impl Publisher {
    /// Those that sent anything to compare.
    pub fn all_in(archived: &Archived, report: &mut Report) -> Vec<Self> {
        let mut all = BTreeMap::new();
        let key = |at: &Position| (at.feed.magic(), at.channel.source_addr);
        for (at, message) in archived.context() {
            let publisher = all.entry(key(&at)).or_insert_with(|| Self::new(at.feed, at.channel));
            match message {
                Message::InstrumentDefinition(it) => publisher.define(at.channel, it, report),
                Message::ManifestSummary(it) if it.valid() != 0 => {
                    let stated = (it.manifest_seq(), it.instrument_count());
                    let newest = publisher.manifests.entry(at.channel).or_insert(stated);
                    *newest = stated.max(*newest);
                }
                _ => {}
            }
        }
        for (feed, (channel, id, stream)) in archived.streams() {
            let publisher = all.entry((feed.magic(), channel.source_addr));
            let publisher = publisher.or_insert_with(|| Self::new(feed, channel));
            let index = publisher.index_of(channel, id);
            let index = index.unwrap_or_else(|| publisher.add(channel, id, None));
            publisher.instruments[index].add_track(stream, channel);
        }
        for (at, message) in archived.context().filter(|it| archived.window.contains(&it.0.recv_ts))
        {
            if let (Message::InstrumentReset(it), Some(publisher)) =
                (message, all.get_mut(&key(&at)))
                && let Some(index) = publisher.index_of(at.channel, it.instrument_id())
            {
                let resets = publisher.instruments[index].resets.entry(at.channel).or_default();
                resets.add(at.point, at.point.next());
            }
        }
        let has_spoken =
            |it: &Self| it.instruments.iter().any(|it| it.source_id != 0 || !it.tracks.is_empty());
        all.into_values().filter(has_spoken).map(|it| it.settle(archived, report)).collect()
    }

    fn new(feed: Feed, channel: ChannelKey) -> Self {
        Self {
            feed,
            source_addr: channel.source_addr,
            instruments: Vec::new(),
            knows_every_instrument: false,
            bearings: Bearings::default(),
            by_symbol: HashMap::default(),
            by_id: HashMap::default(),
            by_id_alone: HashMap::default(),
            defined: HashMap::default(),
            manifests: BTreeMap::new(),
            scratch: Vec::new(),
        }
    }

    fn index_of(&self, channel: ChannelKey, id: u32) -> Option<usize> {
        let borrowed =
            || *self.by_id_alone.get(&id).filter(|_| !self.defined.contains_key(&channel))?;
        self.by_id.get(&(channel, id)).copied().or_else(borrowed)
    }

    fn add(&mut self, home: ChannelKey, id: u32, terms: Option<(&str, Exponents)>) -> usize {
        let index = self.instruments.len();
        self.instruments.push(Instrument {
            symbol: terms.map(|it| it.0.into()),
            id,
            exponents: terms.map_or(Exponents { price: 0, quantity: 0 }, |it| it.1),
            home,
            is_unsound: false,
            source_id: 0,
            tracks: Vec::new(),
            resets: HashMap::default(),
            depth_count: 0,
            is_recorded: false,
            listed_at: None,
            is_delisted: false,
            venue_doubts: Doubts::default(),
            latest: Point::FIRST,
        });
        self.by_symbol.extend(terms.map(|it| (it.0.into(), index)));
        self.by_id.entry((home, id)).or_insert(index);
        index
    }

    fn define(&mut self, channel: ChannelKey, it: Definition<'_>, report: &mut Report) {
        let (symbol, id) = (String::from_utf8_lossy(it.symbol()), it.instrument_id());
        let exponents = Exponents { price: it.price_exponent(), quantity: it.qty_exponent() };
        *self.defined.entry(channel).or_default() +=
            u32::from(!self.by_id.contains_key(&(channel, id)));
        let known = self.by_symbol.get(&*symbol).copied();
        let index = known.unwrap_or_else(|| self.add(channel, id, Some((&symbol, exponents))));
        self.by_id_alone.entry(id).or_insert(Some(index)).take_if(|other| *other != index);
        let owner = *self.by_id.entry((channel, id)).or_insert(index);
        let first = &mut self.instruments[index];
        // An id that changes is not held to either value.
        if known.is_none() || first.source_id != it.source_id() {
            first.source_id = if known.is_none() { it.source_id() } else { 0 };
        }
        for (holds, caveat) in [
            (first.exponents != exponents, Caveat::ScaleRestated),
            (first.id != id, Caveat::SymbolRepublishedUnderANewId),
            (owner != index, Caveat::IdSharedByTwoSymbols),
        ] {
            for index in [index, owner].into_iter().filter(|_| holds) {
                let instrument = &mut self.instruments[index];
                instrument.is_unsound = true;
                report.caveat(caveat, instrument.name());
            }
        }
        if it.contract_value() != 0 {
            report.caveat(Caveat::ContractFactorNotOnTheWire, symbol.into());
        }
    }

    fn settle(mut self, archived: &Archived, report: &mut Report) -> Self {
        let (feed, source_addr) = (self.feed, self.source_addr);
        self.knows_every_instrument = !self.manifests.is_empty();
        for (channel, (_, count)) in &self.manifests {
            if self.defined.get(channel).unwrap_or(&0) != count {
                self.knows_every_instrument = false;
                let subject = format!("{source_addr} channel {}", channel.channel_id);
                report.caveat(Caveat::ReferenceDataIncomplete, subject);
            }
        }
        for (id, _) in archived.lanes(feed, source_addr).filter(|(_, lane)| lane.changed_era) {
            report.caveat(Caveat::EraChangeInsideWindow, format!("{source_addr} channel {id}"));
        }
        self
    }

    /// Takes a message that the first reading of the archive had too.
    pub fn take_sent(&mut self, channel: ChannelKey, id: u32, item: Item) {
        let tracks = self.index_of(channel, id).map(|index| &mut self.instruments[index].tracks);
        let is_its = |it: &&mut Track| (it.stream, it.channel) == (item.body.stream(), channel);
        if let Some(track) = tracks.into_iter().flatten().find(is_its) {
            track.lowest = Some(track.lowest.map_or(item.number, |it| it.min(item.number)));
            track.sides[WIRE].push(item);
        }
    }

    pub fn instrument(&mut self, symbol: &str) -> Option<&mut Instrument> {
        self.by_symbol.get(symbol).map(|index| &mut self.instruments[*index])
    }

    /// `late_at` is where the listing is, if events have come before it.
    pub fn list(&mut self, symbol: &str, late_at: Option<Point>, report: &mut Report) {
        let Some(it) = self.instrument(symbol) else { return report.undefined(symbol) };
        if it.listed_at.is_none() && late_at.is_some() {
            report.caveat(Caveat::InstrumentAdmittedInsideWindow, symbol.into());
        }
        it.listed_at.get_or_insert(late_at.unwrap_or(Point::FIRST));
        (it.is_recorded, it.is_delisted) = (true, false);
    }

    /// Returns on how many channels it is expected, or `None` if the symbol is not defined.
    pub fn expect(
        &mut self,
        symbol: &str,
        event: (u64, Event<'_>),
        (at, reached_ns): (Point, u64),
        report: &mut Report,
    ) -> Option<usize> {
        let index = *self.by_symbol.get(symbol)?;
        let it = &mut self.instruments[index];
        it.is_recorded = true;
        match event.1 {
            // The publisher may have sent whatever deltas lead to it.
            Event::Book { .. } => it.venue_doubts.begin(it.latest),
            _ => it.venue_doubts.end(at),
        }
        it.latest = at;
        let terms = Terms {
            feed: self.feed,
            instrument_id: it.id,
            source_id: it.source_id,
            exponents: it.exponents,
            instrument_seq: it.depth_count.wrapping_add(1),
        };
        let (reason, field) = match lower(event, terms, &mut self.scratch) {
            _ if it.is_delisted => ("unknown_instrument", "symbol"),
            Err((field, why)) => (why.into(), field),
            Ok(message) => {
                let item = message.and_then(|message| Item::of(message, at));
                return Some(item.map_or(0, |(_, item)| it.expect(Item { reached_ns, ..item })));
            }
        };
        *report.lowering_refusals.entry(reason).or_default().entry(field).or_default() += 1;
        Some(0)
    }
}

impl Instrument {
    fn add_track(&mut self, stream: Stream, channel: ChannelKey) {
        if !self.tracks.iter().any(|it| (it.stream, it.channel) == (stream, channel)) {
            self.tracks.push(Track { stream, channel, sides: Default::default(), lowest: None });
        }
    }

    /// Returns on how many channels it is expected.
    fn expect(&mut self, item: Item) -> usize {
        let stream = item.body.stream();
        self.depth_count = self.depth_count.wrapping_add((stream == Stream::Depth).into());
        if self.tracks.iter().all(|it| it.stream != stream) {
            self.add_track(stream, self.tracks.first().map_or(self.home, |it| it.channel));
        }
        let carriers = self.tracks.iter_mut().filter(|it| it.stream == stream);
        carriers.map(|it| it.sides[VENUE].push(item.clone())).count()
    }

    pub fn name(&self) -> String {
        self.symbol.clone().unwrap_or_else(|| format!("instrument {}", self.id))
    }
}
