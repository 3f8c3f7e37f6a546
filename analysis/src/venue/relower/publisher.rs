//! One publisher of one feed: its instruments, what it sent of each, and what it should have.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use dz_wire::Feed;
use dz_wire::message::{Definition, Message};
use foldhash::HashMap;

use super::body::{Item, Stream};
use super::doubts::{Doubts, Point};
use super::lower::{Terms, lower};
use super::{Archived, Caveat, Error, Report};
use crate::market::ChannelKey;
use crate::venue::{Event, Exponents};

pub(super) struct Instrument {
    /// `None` if it has messages and no definition.
    pub symbol: Option<String>,
    pub id: u32,
    exponents: Exponents,
    /// The first channel that named it.
    pub home: ChannelKey,
    /// Its id or its scale changed, so its messages cannot be held to the first definition.
    pub is_unsound: bool,
    pub sent: BTreeMap<(Stream, ChannelKey), Vec<Item>>,
    pub resets: HashMap<ChannelKey, Doubts>,
    /// By [`Stream`].
    pub expected: [Vec<Item>; 3],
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
    source_id: u16,
    by_symbol: HashMap<String, usize>,
    by_id: HashMap<(ChannelKey, u32), usize>,
    /// For a channel with no reference data. `None` where the others disagree.
    by_id_alone: HashMap<u32, Option<usize>>,
    /// How many ids each channel defines.
    defined: HashMap<ChannelKey, u32>,
    /// Those of its definitions, and those of its messages.
    source_ids: [BTreeSet<u16>; 2],
    /// The Manifest Seq and the count of each channel's newest valid summary.
    manifests: BTreeMap<ChannelKey, (u16, u32)>,
    scratch: Vec<u8>,
}

impl Publisher {
    /// Those that sent anything to compare.
    pub fn all_in(archived: &Archived, report: &mut Report) -> Result<Vec<Self>, Error> {
        let mut all = BTreeMap::new();
        let key = |at: &super::Position| (at.feed.magic(), at.channel.source_addr);
        for (at, message) in archived.reference_messages() {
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
        for (at, message) in archived.messages() {
            let Some((id, item)) = Item::of(message, at.point) else { continue };
            let publisher = all.entry(key(&at)).or_insert_with(|| Self::new(at.feed, at.channel));
            publisher.source_ids[1].insert(item.body.source_id());
            let index = publisher.index_of(at.channel, id);
            let index = index.unwrap_or_else(|| publisher.add(at.channel, id, None));
            let sent = &mut publisher.instruments[index].sent;
            sent.entry((item.body.stream(), at.channel)).or_default().push(item);
        }
        for (at, message) in archived.state_messages() {
            if let (Message::InstrumentReset(it), Some(publisher)) =
                (message, all.get_mut(&key(&at)))
                && let Some(index) = publisher.index_of(at.channel, it.instrument_id())
            {
                let resets = publisher.instruments[index].resets.entry(at.channel).or_default();
                resets.add(at.point, at.point.next());
            }
        }
        let has_spoken =
            |it: &Self| it.source_ids[0].iter().any(|id| *id != 0) || !it.source_ids[1].is_empty();
        all.into_values().filter(has_spoken).map(|it| it.settle(archived, report)).collect()
    }

    fn new(feed: Feed, channel: ChannelKey) -> Self {
        Self {
            feed,
            source_addr: channel.source_addr,
            instruments: Vec::new(),
            knows_every_instrument: false,
            source_id: 0,
            by_symbol: HashMap::default(),
            by_id: HashMap::default(),
            by_id_alone: HashMap::default(),
            defined: HashMap::default(),
            source_ids: Default::default(),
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
            sent: BTreeMap::new(),
            resets: HashMap::default(),
            expected: Default::default(),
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
        self.source_ids[0].insert(it.source_id());
        *self.defined.entry(channel).or_default() +=
            u32::from(!self.by_id.contains_key(&(channel, id)));
        let known = self.by_symbol.get(&*symbol).copied();
        let index = known.unwrap_or_else(|| self.add(channel, id, Some((&symbol, exponents))));
        self.by_id_alone.entry(id).or_insert(Some(index)).take_if(|other| *other != index);
        let owner = *self.by_id.entry((channel, id)).or_insert(index);
        let first = &self.instruments[index];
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

    fn settle(mut self, archived: &Archived, report: &mut Report) -> Result<Self, Error> {
        let (feed, source_addr) = (self.feed, self.source_addr);
        self.source_ids.iter_mut().for_each(|ids| _ = ids.remove(&0));
        let ids = &self.source_ids[usize::from(self.source_ids[0].is_empty())];
        self.source_id = match Vec::from_iter(ids.iter().copied()) {
            found if found.len() == 1 => found[0],
            found => return Err(Error::SourceId { source_addr, feed, found }),
        };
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
        Ok(self)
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

    /// False if the symbol is not defined.
    pub fn expect(
        &mut self,
        symbol: &str,
        event: (u64, Event<'_>),
        at: Point,
        report: &mut Report,
    ) -> bool {
        let Some(&index) = self.by_symbol.get(symbol) else { return false };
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
            source_id: self.source_id,
            exponents: it.exponents,
            instrument_seq: it.expected[Stream::Depth as usize].len() as u32 + 1,
        };
        let (reason, field) = match lower(event, terms, &mut self.scratch) {
            _ if it.is_delisted => ("unknown_instrument", "symbol"),
            Err((field, why)) => (why.into(), field),
            Ok(message) => {
                if let Some((_, item)) = message.and_then(|message| Item::of(message, at)) {
                    it.expected[item.body.stream() as usize].push(item);
                    report.summary.re_lowered += 1;
                }
                return true;
            }
        };
        *report.lowering_refusals.entry(reason).or_default().entry(field).or_default() += 1;
        true
    }
}

impl Instrument {
    pub fn name(&self) -> String {
        self.symbol.clone().unwrap_or_else(|| format!("instrument {}", self.id))
    }
}
