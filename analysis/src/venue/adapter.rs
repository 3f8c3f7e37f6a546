//! What a venue implements, and what it can report.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::{Inexact, Number};

/// Turns one venue's messages into events.
///
/// It does no I/O and reads no clock: what it reports depends only on the messages it was given,
/// so an archive gives the same rows whenever it is read. One adapter reads one recording, in order.
pub trait Adapter {
    /// Reports what `payload` says. A refusal costs the rest of this message, and nothing else.
    fn on_payload(&mut self, payload: Payload<'_>, to: &mut dyn Reports) -> Result<(), Refusal>;

    /// Lists the instruments that no message announces. It is called before each message.
    fn poll_listings(&mut self, _to: &mut dyn Reports) {}

    /// Messages are missing before the next one. Every book has been voided already.
    fn on_gap(&mut self) {}
}

/// One message, as it was recorded.
#[derive(Clone, Copy, Debug)]
pub struct Payload<'a> {
    pub bytes: &'a [u8],
    /// Unix nanoseconds on the recorder's clock.
    pub recv_ns: u64,
    pub connection: &'a str,
}

/// Hears an [`Adapter`]. Symbols are spelled as the publisher's definitions spell them.
pub trait Reports {
    /// Listing a symbol again changes nothing, not even its exponents.
    fn list(&mut self, symbol: &str, exponents: Exponents);

    /// Drops its book. Its events are ignored until it is listed again.
    fn delist(&mut self, symbol: &str);

    /// The venue's own numbers for the events that follow in this message.
    fn identify(&mut self, sid: Option<u64>, seq: Option<u64>);

    /// Its book is void until it is stated whole again.
    fn desynchronised(&mut self, symbol: &str);

    /// `timestamp_ns` is the venue's time, in Unix nanoseconds.
    fn event(&mut self, symbol: &str, timestamp_ns: u64, event: Event<'_>);

    /// The message has a key that the adapter does not know, and is read without it.
    fn ignored(&mut self, _key: &str) {}
}

/// A real value is raw × 10^exponent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exponents {
    pub price: i8,
    pub quantity: i8,
}

/// Which of an event's numbers has no raw value, and why.
pub(super) type Unpriced = (&'static str, Inexact);

impl Exponents {
    #[inline]
    pub(super) fn price(self, number: Number<'_>) -> Result<i64, Unpriced> {
        number.price(self.price).map_err(|why| ("price", why))
    }

    #[inline]
    pub(super) fn level(self, price: Number<'_>, size: Number<'_>) -> Result<(i64, u64), Unpriced> {
        Ok((self.price(price)?, size.quantity(self.quantity).map_err(|why| ("quantity", why))?))
    }
}

/// Something that happened to one instrument.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// The best of both sides, which replace the book. `None` is a side that is gone.
    Quote {
        bid: Option<Quoted<'a>>,
        ask: Option<Quoted<'a>>,
        update_id: Option<u64>,
    },
    Trade(Trade<'a>),
    /// The whole quantity at a price. Zero removes the level.
    Level {
        side: Side,
        level: Quoted<'a>,
        presence: Presence,
    },
    /// Empties a side, or with a price only from there outward.
    Clear {
        side: Side,
        from: Option<Number<'a>>,
    },
    /// Empties both sides, so that the levels which follow are the whole book.
    ClearBoth,
    /// The whole book, as a subscription starts with. A publisher is not expected to pass it on.
    Book {
        bids: &'a [Quoted<'a>],
        asks: &'a [Quoted<'a>],
    },
}

/// One level.
#[derive(Clone, Copy, Debug)]
pub struct Quoted<'a> {
    pub price: Number<'a>,
    pub quantity: Number<'a>,
    /// Of the orders or sources there.
    pub count: Option<u16>,
}

#[derive(Clone, Copy, Debug)]
pub struct Trade<'a> {
    pub price: Number<'a>,
    pub quantity: Number<'a>,
    pub aggressor: Aggressor,
    pub id: Option<u64>,
    pub cumulative_volume: Option<Number<'a>>,
    pub block: bool,
    pub sweep: bool,
    pub cross: bool,
}

/// Numbered as on the wire, like the two below.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Bid,
    Ask,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Aggressor {
    #[default]
    Unknown,
    Buy,
    Sell,
}

/// Whether the venue says that a level was there before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Presence {
    #[default]
    Unknown,
    New,
    Change,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    /// It parses, and is not a message that the adapter knows.
    Schema,
    UnknownField,
    Malformed,
    Truncated,
}

/// Why a message gave no events, or not all of them.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub reason: Reason,
    /// For whoever has to fix the adapter.
    pub detail: String,
}

/// For each reason that occurred: how often, and what the first was.
#[derive(Clone, Debug, Default)]
pub struct Refusals(pub BTreeMap<&'static str, (u64, String)>);

impl Refusals {
    pub fn add(&mut self, reason: &'static str, count: u64, first: impl FnOnce() -> String) {
        self.0.entry(reason).or_insert_with(|| (0, first())).0 += count;
    }
}

impl Serialize for Refusals {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self.0.iter().map(|(reason, (count, _))| (reason, count)))
    }
}
