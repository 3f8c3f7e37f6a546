//! What is compared of a message, whichever side it is from.

use std::sync::Arc;

use dz_wire::message::{Message, Quote};
use strum::IntoStaticStr;

use super::doubts::Point;
use super::{Difference, Key, Position};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr)]
pub(super) enum Kind {
    Quote,
    Trade,
    LevelUpdate,
    BookClear,
}

/// An instrument's messages that share a key space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Stream {
    Depth,
    Quotes,
    Trades,
}

/// What every event of its kind states.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Body {
    pub kind: Kind,
    pub timestamp: u64,
    /// In two's complement, as [`Kind::fields`] names them.
    values: [u64; 4],
}

/// What either side may leave unstated, as [`Kind::details`] names them. Each is 0 if it does.
pub(super) type Details = [u64; 5];

#[derive(Clone, Debug)]
pub(super) struct Item {
    pub body: Body,
    pub details: Details,
    /// Its Update Flags, Trade ID or Per-Instrument Seq.
    pub number: u64,
    pub point: Point,
    /// Of its datagram, if it was on the wire.
    pub datagram: Option<Arc<Position>>,
    /// How far its side had got, on the venue's clock.
    pub reached_ns: u64,
    /// It has been judged, and is kept as a neighbour of others.
    pub is_counted: bool,
}

impl Kind {
    fn fields(self) -> &'static [&'static str] {
        match self {
            Self::Quote => &["bid_price", "bid_qty", "ask_price", "ask_qty"],
            Self::Trade => &["trade_price", "trade_qty"],
            Self::LevelUpdate => &["side", "price_raw", "qty_raw"],
            Self::BookClear => &["clear_side", "scope", "from_price_raw"],
        }
    }

    fn details(self) -> &'static [&'static str] {
        match self {
            Self::Quote => {
                &["source_id", "bid_source_count", "ask_source_count", "venue_update_id"]
            }
            Self::Trade => {
                &["source_id", "trade_id", "aggressor_side", "cumulative_volume", TRADE_FLAGS]
            }
            Self::LevelUpdate => &["source_id", "action", ORDER_COUNT],
            Self::BookClear => &["source_id"],
        }
    }
}

const TRADE_FLAGS: &str = "trade_flags";
/// It is kept one higher, since the wire's count of 0 is a real one.
const ORDER_COUNT: &str = "order_count";

/// A subscriber takes a value that the spec does not name as unknown.
fn named(value: u8, last: u8) -> u64 {
    if value <= last { value.into() } else { 0 }
}

impl Item {
    /// With its instrument's id. `None` if it is of a type that is not compared.
    pub fn of(message: Message<'_>, point: Point) -> Option<(u32, Self)> {
        macro_rules! item {
            ($it:ident: $kind:ident, $number:expr, $values:expr, [$($detail:expr),*]) => {{
                let body = Body { kind: Kind::$kind, timestamp: $it.timestamp(), values: $values };
                let details = [$it.source_id().into(), $($detail),*];
                let (number, (datagram, reached_ns, is_counted)) = ($number, Default::default());
                Some(($it.instrument_id(), Self { body, details, number, point, datagram, reached_ns, is_counted }))
            }};
        }
        match message {
            Message::Quote(it) => {
                let side = |gone: u8, price: i64, quantity, count: u16| match it.flags() & gone {
                    0 => [price as u64, quantity, count.into()],
                    _ => [0; 3],
                };
                let bid =
                    side(Quote::BID_GONE, it.bid_price(), it.bid_quantity(), it.bid_source_count());
                let ask =
                    side(Quote::ASK_GONE, it.ask_price(), it.ask_quantity(), it.ask_source_count());
                let (values, update_id) =
                    ([bid[0], bid[1], ask[0], ask[1]], it.venue_update_id().into());
                item!(it: Quote, it.flags().into(), values, [bid[2], ask[2], update_id, 0])
            }
            Message::Trade(it) => {
                let values = [it.price() as u64, it.quantity(), 0, 0];
                let (aggressor, volume) = (named(it.aggressor_side(), 2), it.cumulative_volume());
                item!(it: Trade, it.trade_id(), values, [it.trade_id(), aggressor, volume, it.flags().into()])
            }
            Message::LevelUpdate(it) => {
                let values = [it.side().into(), it.price() as u64, it.quantity(), 0];
                let (action, count) =
                    (named(it.action(), 3), it.order_count().wrapping_add(1).into());
                item!(it: LevelUpdate, it.instrument_seq().into(), values, [action, count, 0, 0])
            }
            Message::BookClear(it) => {
                let from = if it.scope() == 0 { 0 } else { it.from_price() as u64 };
                let values = [it.side().into(), it.scope().into(), from, 0];
                item!(it: BookClear, it.instrument_seq().into(), values, [0, 0, 0, 0])
            }
            _ => None,
        }
    }

    /// The fields in which `wire` contradicts this event, each with the two values.
    fn contradictions(&self, wire: &Self) -> impl Iterator<Item = (&'static str, u64, u64)> {
        let (kind, [own, other]) = (self.body.kind, [self, wire].map(|it| it.body));
        let named = |names: &'static [&'static str], ours, theirs| {
            names.iter().zip(ours).zip(theirs).map(|((name, a), b)| (*name, a, b))
        };
        let fields = kind.fields().iter().zip(own.values).zip(other.values);
        let fields = fields.map(|((name, a), b)| (*name, a, b)).filter(|(_, a, b)| a != b);
        let details = named(kind.details(), self.details, wire.details);
        fields.chain(details.filter(|&(name, a, b): &(_, u64, u64)| match name {
            TRADE_FLAGS => a & !b != 0,
            _ => a != b && a.min(b) != 0,
        }))
    }

    /// How many fields `wire` contradicts, the timestamp apart.
    pub fn distance(&self, wire: &Self) -> usize {
        if self.body.kind == wire.body.kind {
            self.contradictions(wire).count()
        } else {
            usize::MAX
        }
    }

    #[inline]
    pub fn is_borne_out_by(&self, wire: &Self) -> bool {
        self.body == wire.body && (self.details == wire.details || self.distance(wire) == 0)
    }

    pub fn differences(&self, wire: &Self) -> Vec<Difference> {
        if self.body.kind != wire.body.kind {
            let [re_lowered, on_wire] = [self, wire].map(|it| <&str>::from(it.body.kind).into());
            return vec![Difference { field: "message_type", re_lowered, on_wire }];
        }
        let times = ("timestamp_ns", self.body.timestamp, wire.body.timestamp);
        let difference = |(field, ours, theirs): (&'static str, u64, u64)| {
            let shown = |it: u64| match field {
                ORDER_COUNT => (it - 1).into(),
                _ if field.contains("price") => (it as i64).into(),
                _ => it.into(),
            };
            Difference { field, re_lowered: shown(ours), on_wire: shown(theirs) }
        };
        self.contradictions(wire)
            .chain((times.1 != times.2).then_some(times))
            .map(difference)
            .collect()
    }

    /// Of a quote: the bits for the sides that have changed since `before`, and that it does not flag.
    pub fn unflagged_since(&self, before: &Self) -> u8 {
        let sides = [
            (0..2, Quote::BID_UPDATED, Quote::BID_GONE),
            (2..4, Quote::ASK_UPDATED, Quote::ASK_GONE),
        ];
        let unflagged = sides.into_iter().filter(|(at, updated, gone)| {
            self.number as u8 & (updated | gone) == 0
                && self.body.values[at.clone()] != before.body.values[at.clone()]
        });
        unflagged.map(|(_, updated, _)| updated).sum()
    }

    pub fn key(&self, instrument_id: u32) -> Key {
        let (number, timestamp_ns) = (self.number, self.body.timestamp);
        match self.body.stream() {
            Stream::Depth => Key::Depth { instrument_id, per_instrument_seq: number },
            Stream::Quotes => Key::Quote { instrument_id, timestamp_ns, update_flags: number },
            Stream::Trades => Key::Trade { instrument_id, timestamp_ns, trade_id: number },
        }
    }
}

impl Body {
    pub fn stream(&self) -> Stream {
        match self.kind {
            Kind::Quote => Stream::Quotes,
            Kind::Trade => Stream::Trades,
            Kind::LevelUpdate | Kind::BookClear => Stream::Depth,
        }
    }
}
