//! The six feeds' messages: views that copy nothing, and encoders. No input panics.
//!
//! ```
//! use dz_wire::message::{Message, Messages, Quote};
//! use dz_wire::{Feed, HeaderFields};
//!
//! let (magic, declared_len) = (Feed::TopOfBook.magic(), 84);
//! let header = HeaderFields { magic, schema_version: 3, declared_len, ..Default::default() };
//! let mut payload = header.encode().to_vec();
//! Quote::encode(&mut payload).instrument_id(7).bid_price(9950);
//!
//! let Some(Message::Quote(quote)) = Messages::new(&payload).unwrap().next() else { panic!() };
//! assert_eq!((quote.instrument_id(), quote.bid_price()), (7, 9950));
//! ```

mod definition;
mod layout;
mod layouts;

use strum::IntoStaticStr;

use crate::{Feed, HEADER_LEN, Header};
pub use definition::{Definition, DefinitionEncoder, DefinitionLayout};
pub use layout::Encoder;
pub use layouts::*;

/// A variant's name is the spec's name for the message.
#[derive(Clone, Copy, Debug, IntoStaticStr)]
pub enum Message<'a> {
    Heartbeat(Heartbeat<'a>),
    InstrumentDefinition(Definition<'a>),
    EndOfSession(EndOfSession<'a>),
    ManifestSummary(ManifestSummary<'a>),
    StrikeInterval(StrikeInterval<'a>),
    Trade(Trade<'a>),
    Liquidation(Liquidation<'a>),
    Quote(Quote<'a>),
    Midpoint(Midpoint<'a>, Option<MidpointWindow<'a>>),
    OrderAdd(OrderAdd<'a>),
    OrderCancel(OrderCancel<'a>),
    OrderExecute(OrderExecute<'a>),
    BatchBoundary(BatchBoundary<'a>),
    InstrumentReset(InstrumentReset<'a>),
    SnapshotBegin(SnapshotBegin<'a>, Option<SnapshotDepth<'a>>),
    SnapshotOrder(SnapshotOrder<'a>),
    SnapshotEnd(SnapshotEnd<'a>),
    LevelUpdate(LevelUpdate<'a>),
    BookClear(BookClear<'a>),
    SnapshotLevel(SnapshotLevel<'a>),
    OrderNew(OrderIntent<'a>, OrderNew<'a>),
    OrderModify(OrderIntent<'a>, OrderModify<'a>),
    #[strum(serialize = "OrderCancel")]
    CancelById(CancelIntent<'a>, CancelById<'a>),
    OrderCancelByClientId(CancelIntent<'a>, CancelByClientId<'a>),
    ScheduleCancel(CancelIntent<'a>, ScheduleCancel<'a>),
    PerpStats(PerpStats<'a>),
    /// A type that this feed does not have, which is stepped over.
    Unknown(u8),
    /// Too short for its type, or with a length that ends the walk.
    Malformed,
}

/// Why none of a datagram's messages can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undecodable {
    Magic,
    Schema,
}

/// A datagram's messages, in order.
#[derive(Clone, Debug)]
pub struct Messages<'a> {
    pub feed: Feed,
    schema: u8,
    rest: &'a [u8],
    /// The datagram is shorter than it says.
    cut_short: bool,
}

impl Quote<'_> {
    /// The bits of Update Flags.
    pub const BID_UPDATED: u8 = 1;
    pub const ASK_UPDATED: u8 = 2;
    pub const BID_GONE: u8 = 4;
    pub const ASK_GONE: u8 = 8;
}

/// Compares two Manifest Seqs, which wrap.
pub fn is_later_manifest(new: u16, old: u16) -> bool {
    new.wrapping_sub(old) as i16 > 0
}

impl<'a> Messages<'a> {
    /// Datagrams above the spec's size are accepted, since real publishers send them.
    #[inline]
    pub fn new(payload: &'a [u8]) -> Result<Self, Undecodable> {
        let header = Header::new(payload).ok_or(Undecodable::Magic)?;
        let (feed, schema) =
            (Feed::from_magic(header.magic()).ok_or(Undecodable::Magic)?, header.schema_version());
        if !(1..=3).contains(&schema) {
            return Err(Undecodable::Schema);
        }
        let (declared, held) = (header.declared_len(), payload.len());
        let rest = &payload[HEADER_LEN..declared.clamp(HEADER_LEN, held)];
        Ok(Self { feed, schema, rest, cut_short: !(HEADER_LEN..=held).contains(&declared) })
    }

    /// The bytes of a datagram's message with this index, or none.
    pub fn bytes_of(payload: &[u8], index: usize) -> &[u8] {
        let len = |rest: &[u8]| rest.get(1).map_or(0, |len| usize::from(*len)).min(rest.len());
        let all = payload.get(HEADER_LEN..).unwrap_or_default();
        let rest = (0..index).fold(all, |rest, _| &rest[len(rest)..]);
        &rest[..len(rest)]
    }

    /// The name and the least length of one of the feed's types.
    pub fn layout_of(&self, type_id: u8) -> (&'static str, usize) {
        let (blank, decoder) = ([type_id; 255], Messages { rest: &[], ..*self });
        let fits = |len| Some((decoder.decode(&blank[..len])?.into(), len));
        (4..blank.len()).find_map(fits).unwrap_or_default()
    }

    /// One message, which is not empty. `None` if it is too short for its type.
    #[inline(always)]
    pub fn decode(&self, it: &'a [u8]) -> Option<Message<'a>> {
        use Feed::{MarketByOrder as Mbo, MarketByPrice as Mbp, TopOfBook as Tob};
        use Message as M;
        let intents = self.feed == Feed::OrderIntent;
        Some(match (it[0], self.feed) {
            (0x01, _) => M::Heartbeat(Heartbeat::new(it)?),
            (0x02, feed) => M::InstrumentDefinition(Definition::new(
                it,
                DefinitionLayout::of(feed, self.schema),
            )?),
            (0x03, Tob) => M::Quote(Quote::new(it)?),
            (0x03, Feed::Midpoint) if self.schema < 3 => M::Midpoint(Midpoint::new(it)?, None),
            (0x03, Feed::Midpoint) => {
                M::Midpoint(Midpoint::new(it)?, Some(MidpointWindow::new(it)?))
            }
            (0x04, Tob | Mbp | Mbo) => M::Trade(Trade::new(it)?),
            (0x06, _) if !intents => M::EndOfSession(EndOfSession::new(it)?),
            (0x07, _) => M::ManifestSummary(ManifestSummary::new(it)?),
            (0x08, Tob | Mbp | Mbo) => M::Liquidation(Liquidation::new(it)?),
            (0x09, Tob | Mbp) => M::StrikeInterval(StrikeInterval::new(it)?),
            (0x10, Mbo) => M::OrderAdd(OrderAdd::new(it)?),
            (0x11, Mbo) => M::OrderCancel(OrderCancel::new(it)?),
            (0x12, Mbo) => M::OrderExecute(OrderExecute::new(it)?),
            (0x13, Mbp | Mbo) => M::BatchBoundary(BatchBoundary::new(it)?),
            (0x14, Mbp | Mbo) => M::InstrumentReset(InstrumentReset::new(it)?),
            (0x20, Mbo) => M::SnapshotBegin(SnapshotBegin::new(it)?, None),
            (0x20, Mbp) => M::SnapshotBegin(SnapshotBegin::new(it)?, Some(SnapshotDepth::new(it)?)),
            (0x21, Mbo) => M::SnapshotOrder(SnapshotOrder::new(it)?),
            (0x22, Mbp | Mbo) => M::SnapshotEnd(SnapshotEnd::new(it)?),
            (0x30, Feed::PerpStats) => M::PerpStats(PerpStats::new(it)?),
            (0x30, _) if intents => M::OrderNew(OrderIntent::new(it)?, OrderNew::new(it)?),
            (0x31, _) if intents => M::CancelById(CancelIntent::new(it)?, CancelById::new(it)?),
            (0x32, _) if intents => {
                M::OrderCancelByClientId(CancelIntent::new(it)?, CancelByClientId::new(it)?)
            }
            (0x33, _) if intents => M::OrderModify(OrderIntent::new(it)?, OrderModify::new(it)?),
            (0x34, _) if intents => {
                M::ScheduleCancel(CancelIntent::new(it)?, ScheduleCancel::new(it)?)
            }
            (0x40, Mbp) => M::LevelUpdate(LevelUpdate::new(it)?),
            (0x41, Mbp) => M::BookClear(BookClear::new(it)?),
            (0x42, Mbp) => M::SnapshotLevel(SnapshotLevel::new(it)?),
            (other, _) => M::Unknown(other),
        })
    }
}

impl<'a> Iterator for Messages<'a> {
    type Item = Message<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Message<'a>> {
        let len = self.rest.get(1).map_or(0, |len| usize::from(*len));
        let Some((message, rest)) = self.rest.split_at_checked(len).filter(|_| len >= 4) else {
            let broken =
                !std::mem::take(&mut self.rest).is_empty() | std::mem::take(&mut self.cut_short);
            return broken.then_some(Message::Malformed);
        };
        self.rest = rest;
        Some(self.decode(message).unwrap_or(Message::Malformed))
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;
    use crate::HeaderFields;

    fn names(
        feed: Feed,
        schema_version: u8,
        body: &[u8],
        extra_declared: u16,
    ) -> Vec<&'static str> {
        let declared_len = (HEADER_LEN + body.len()) as u16 + extra_declared;
        let header = HeaderFields {
            magic: feed.magic(),
            schema_version,
            declared_len,
            ..Default::default()
        };
        Messages::new(&[&header.encode()[..], body].concat()).unwrap().map(Into::into).collect()
    }

    #[test]
    fn unknown_types_and_appended_fields_are_stepped_over_and_a_bad_length_ends_the_walk() {
        let message = |type_id, len| {
            [vec![type_id, len], vec![0xEE; usize::from(len).saturating_sub(2)]].concat()
        };
        let body = [
            message(0x55, 9),
            message(3, 70),
            message(3, 59),
            message(4, 52),
            message(1, 3),
            message(1, 16),
        ]
        .concat();
        assert_eq!(
            names(Feed::TopOfBook, 1, &body, 0),
            ["Unknown", "Quote", "Malformed", "Trade", "Malformed"]
        );
        assert_eq!(names(Feed::Midpoint, 1, &message(3, 40), 8), ["Midpoint", "Malformed"]);
        assert_eq!(
            [Feed::PerpStats, Feed::OrderIntent]
                .map(|feed| names(feed, 3, &message(0x30, 124), 0)[0]),
            ["PerpStats", "OrderNew"]
        );
    }

    #[test]
    fn each_schemas_definition_has_the_offsets_of_the_spec() {
        let bytes: Vec<u8> = (0..130).collect();
        for (feed, schema, symbol, exponent, bound, manifest) in [
            (Feed::TopOfBook, 1, 8, 41, 77, 78),
            (Feed::TopOfBook, 2, 8, 89, 125, 126),
            (Feed::Midpoint, 3, 10, 91, 127, 128),
            (Feed::Midpoint, 1, 8, 41, 43, 60),
        ] {
            let it = Definition::new(&bytes, DefinitionLayout::of(feed, schema)).unwrap();
            assert_eq!(
                (it.symbol()[0], it.price_exponent(), it.price_bound(), it.manifest_seq() as u8),
                (symbol, exponent, bound, manifest)
            );
        }
    }

    #[test]
    fn random_bytes_give_at_most_a_message_for_every_four() {
        let mut rng = fastrand::Rng::with_seed(1);
        for feed in Feed::iter().cycle().take(20_000) {
            let body: Vec<_> = (0..rng.usize(..400)).map(|_| rng.u8(..0x50)).collect();
            assert!(names(feed, rng.u8(1..=3), &body, rng.u16(..2)).len() <= body.len() / 4 + 1);
        }
    }
}
