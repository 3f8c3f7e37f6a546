//! The built-in adapter. `docs/venue.md` describes the form.

use std::borrow::Cow;
use std::str::FromStr;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::error::Category;
use serde_json::value::RawValue;

use super::{
    Adapter, Aggressor, Event, Exponents, Number, Payload, Presence, Quoted, Reason, Refusal,
    Reports, Side, Trade,
};

/// Reads messages that are each a JSON object, or an array of them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct JsonLines;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Listing,
    Delisting,
    Quote,
    Trade,
    Level,
    Clear,
    Book,
    Desync,
    Heartbeat,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Sides {
    Bid,
    Ask,
    Both,
}

/// Flat, since serde would buffer a tagged enum, and round its numbers.
#[derive(Deserialize)]
#[serde(expecting = "an object with a `type`")]
struct Member<'a> {
    #[serde(rename = "type")]
    kind: Kind,
    #[serde(borrow)]
    symbol: Option<Text<'a>>,
    ts: Option<Whole>,
    sid: Option<Whole>,
    seq: Option<Whole>,
    price_exp: Option<Whole<i8>>,
    qty_exp: Option<Whole<i8>>,
    #[serde(borrow, default, deserialize_with = "stated")]
    bid: Option<Option<Level<'a>>>,
    #[serde(borrow, default, deserialize_with = "stated")]
    ask: Option<Option<Level<'a>>>,
    update_id: Option<Whole>,
    #[serde(borrow)]
    bids: Option<Vec<Level<'a>>>,
    #[serde(borrow)]
    asks: Option<Vec<Level<'a>>>,
    side: Option<Sides>,
    #[serde(borrow)]
    px: Option<&'a RawValue>,
    #[serde(borrow)]
    qty: Option<&'a RawValue>,
    count: Option<Whole<u16>>,
    presence: Option<Presence>,
    aggressor: Option<Aggressor>,
    trade_id: Option<Whole>,
    #[serde(borrow)]
    cumulative_volume: Option<&'a RawValue>,
    block: Option<bool>,
    sweep: Option<bool>,
    cross: Option<bool>,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
#[serde(expecting = "`px` and `qty`, in an object or an array")]
struct Level<'a> {
    #[serde(borrow)]
    px: &'a RawValue,
    #[serde(borrow)]
    qty: &'a RawValue,
    #[serde(default)]
    count: Option<Whole<u16>>,
}

/// May be quoted, since JavaScript's numbers cannot hold a time in nanoseconds.
#[derive(Clone, Copy)]
struct Whole<T = u64>(T);

impl<'de, T: FromStr> Deserialize<'de> for Whole<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = <&RawValue>::deserialize(from)?.get();
        let refuse = |_| Error::custom(format_args!("{text:.40} is not a whole number in range"));
        let digits = text.trim_matches('"');
        digits.strip_suffix(".0").unwrap_or(digits).parse().map(Self).map_err(refuse)
    }
}

fn whole<T>(number: Option<Whole<T>>) -> Option<T> {
    number.map(|it| it.0)
}

/// Tells a null from a key that was left out.
fn stated<'de, T: Deserialize<'de>, D: Deserializer<'de>>(from: D) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}

fn number(raw: &RawValue) -> Number<'_> {
    let text = raw.get();
    if let Some(quoted) = text.strip_prefix('"') {
        return Number::Text(quoted.strip_suffix('"').unwrap_or(quoted));
    }
    // Most JSON writers put a small number this way, as in 1e-05.
    let scientific = || {
        let (digits, power) = text.split_once(['e', 'E'])?;
        let places = i8::try_from(digits.split_once('.').map_or(0, |it| it.1.len())).ok()?;
        let exponent = power.parse::<i8>().ok()?.checked_sub(places)?;
        Some(Number::Scaled { mantissa: Number::Text(digits).price(-places).ok()?, exponent })
    };
    scientific().unwrap_or(Number::Text(text))
}

impl<'a> Level<'a> {
    fn quoted(&self) -> Quoted<'a> {
        Quoted { price: number(self.px), quantity: number(self.qty), count: whole(self.count) }
    }
}

fn schema(detail: String) -> Refusal {
    Refusal { reason: Reason::Schema, detail }
}

fn need<T>(value: Option<T>, key: &str) -> Result<T, Refusal> {
    value.ok_or_else(|| schema(format!("missing field `{key}`")))
}

impl<'a> Member<'a> {
    fn level(&self) -> Result<Quoted<'a>, Refusal> {
        let (px, qty) = (need(self.px, "px")?, need(self.qty, "qty")?);
        Ok(Level { px, qty, count: self.count }.quoted())
    }

    fn side(&self) -> Result<Side, Refusal> {
        match need(self.side, "side")? {
            Sides::Bid => Ok(Side::Bid),
            Sides::Ask => Ok(Side::Ask),
            Sides::Both => Err(schema("`side` can be both only in a clear with no `px`".into())),
        }
    }

    fn report(&self, to: &mut dyn Reports) -> Result<(), Refusal> {
        let symbol = need(self.symbol.as_ref().map(|it| &*it.0), "symbol");
        let (bids, asks): (Vec<_>, Vec<_>);
        let event = match self.kind {
            Kind::Heartbeat => return Ok(()),
            Kind::Delisting => return symbol.map(|symbol| to.delist(symbol)),
            Kind::Desync => return symbol.map(|symbol| to.desynchronised(symbol)),
            Kind::Listing => {
                let price = need(self.price_exp, "price_exp")?.0;
                let quantity = need(self.qty_exp, "qty_exp")?.0;
                return symbol.map(|symbol| to.list(symbol, Exponents { price, quantity }));
            }
            Kind::Quote => Event::Quote {
                bid: need(self.bid.as_ref(), "bid")?.as_ref().map(Level::quoted),
                ask: need(self.ask.as_ref(), "ask")?.as_ref().map(Level::quoted),
                update_id: whole(self.update_id),
            },
            Kind::Trade => {
                let Quoted { price, quantity, .. } = self.level()?;
                Event::Trade(Trade {
                    price,
                    quantity,
                    aggressor: self.aggressor.unwrap_or_default(),
                    id: whole(self.trade_id),
                    cumulative_volume: self.cumulative_volume.map(number),
                    block: self.block == Some(true),
                    sweep: self.sweep == Some(true),
                    cross: self.cross == Some(true),
                })
            }
            Kind::Level => Event::Level {
                side: self.side()?,
                level: self.level()?,
                presence: self.presence.unwrap_or_default(),
            },
            Kind::Clear if matches!((self.side, self.px), (Some(Sides::Both), None)) => {
                Event::ClearBoth
            }
            Kind::Clear => Event::Clear { side: self.side()?, from: self.px.map(number) },
            Kind::Book => {
                bids = need(self.bids.as_ref(), "bids")?.iter().map(Level::quoted).collect();
                asks = need(self.asks.as_ref(), "asks")?.iter().map(Level::quoted).collect();
                Event::Book { bids: &bids, asks: &asks }
            }
        };
        to.identify(whole(self.sid), whole(self.seq));
        to.event(symbol?, need(self.ts, "ts")?.0, event);
        Ok(())
    }
}

fn report(object: &str, to: &mut dyn Reports) -> Result<(), Refusal> {
    let mut parser = serde_json::Deserializer::from_str(object);
    let member: Member<'_> = serde_ignored::deserialize(&mut parser, |path| {
        if let serde_ignored::Path::Map { key, .. } = path {
            to.ignored(&key);
        }
    })?;
    parser.end()?;
    member.report(to)
}

/// For any adapter that parses JSON.
impl From<serde_json::Error> for Refusal {
    fn from(error: serde_json::Error) -> Self {
        let detail = error.to_string().replace(" at line 1 column", " at column");
        let reason = match error.classify() {
            Category::Data if detail.starts_with("unknown field") => Reason::UnknownField,
            Category::Data => Reason::Schema,
            Category::Eof => Reason::Truncated,
            Category::Syntax | Category::Io => Reason::Malformed,
        };
        Self { reason, detail: detail.chars().take(400).collect() }
    }
}

impl Adapter for JsonLines {
    fn on_payload(&mut self, payload: Payload<'_>, to: &mut dyn Reports) -> Result<(), Refusal> {
        let text = str::from_utf8(payload.bytes)
            .map_err(|_| Refusal { reason: Reason::Malformed, detail: "not UTF-8".into() })?;
        match text.trim_start_matches('\u{FEFF}').trim_ascii_start() {
            "" => Ok(()),
            array if array.starts_with('[') => {
                let mut members = serde_json::from_str::<Vec<&RawValue>>(array)?.into_iter();
                members.try_for_each(|it| report(it.get(), to))
            }
            object => report(object, to),
        }
    }
}
