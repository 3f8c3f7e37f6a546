//! What is compared of a message, whichever side it is from.

use dz_wire::message::Message;
use strum::IntoStaticStr;

use super::doubts::Point;
use super::{Difference, Key};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr)]
pub(super) enum Kind {
    Quote,
    Trade,
    LevelUpdate,
    BookClear,
}

/// An instrument's messages that share a key space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stream {
    Depth,
    Quotes,
    Trades,
}

impl Stream {
    pub const ALL: [Self; 3] = [Self::Depth, Self::Quotes, Self::Trades];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Body {
    pub kind: Kind,
    pub timestamp: u64,
    /// In two's complement, as [`Kind::fields`] names them.
    values: [u64; 9],
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Item {
    pub body: Body,
    /// Its Update Flags, Trade ID or Per-Instrument Seq.
    pub number: u64,
    pub point: Point,
}

macro_rules! compared {
    ($($kind:ident by $number:ident { $($name:ident: $field:ident),* })*) => {
        impl Kind {
            fn fields(self) -> &'static [&'static str] {
                match self {
                    $(Self::$kind => &["source_id", $(stringify!($name)),*],)*
                }
            }
        }

        impl Item {
            /// With its instrument's id. `None` if it is of a type that is not compared.
            pub fn of(message: Message<'_>, point: Point) -> Option<(u32, Self)> {
                match message {
                    $(Message::$kind(it) => {
                        let stated = [it.source_id().into(), $(i128::from(it.$field()) as u64),*];
                        let values = std::array::from_fn(|at| stated.get(at).copied().unwrap_or(0));
                        let body = Body { kind: Kind::$kind, timestamp: it.timestamp(), values };
                        let number = i128::from(it.$number()) as u64;
                        Some((it.instrument_id(), Self { body, number, point }))
                    })*
                    _ => None,
                }
            }
        }
    };
}

compared! {
    Quote by flags {
        bid_price: bid_price, bid_qty: bid_quantity, ask_price: ask_price, ask_qty: ask_quantity,
        bid_source_count: bid_source_count, ask_source_count: ask_source_count,
        venue_update_id: venue_update_id
    }
    Trade by trade_id {
        aggressor_side: aggressor_side, trade_flags: flags, trade_price: price, trade_qty: quantity,
        cumulative_volume: cumulative_volume
    }
    LevelUpdate by instrument_seq {
        side: side, action: action, price_raw: price, qty_raw: quantity, order_count: order_count,
        level_index: level_index, update_reason: reason, level_flags: flags
    }
    BookClear by instrument_seq {
        clear_side: side, scope: scope, from_price_raw: from_price, clear_reason: reason
    }
}

impl Body {
    pub fn source_id(&self) -> u16 {
        self.values[0] as u16
    }

    pub fn stream(&self) -> Stream {
        match self.kind {
            Kind::Quote => Stream::Quotes,
            Kind::Trade => Stream::Trades,
            Kind::LevelUpdate | Kind::BookClear => Stream::Depth,
        }
    }

    /// How many fields differ, the timestamp apart.
    pub fn distance(&self, other: &Self) -> usize {
        let unequal = self.values.iter().zip(&other.values).filter(|(a, b)| a != b).count();
        if self.kind == other.kind { unequal } else { self.values.len() + 1 }
    }

    pub fn differences(&self, wire: &Self) -> Vec<Difference> {
        if self.kind != wire.kind {
            let [re_lowered, on_wire] = [self, wire].map(|it| <&str>::from(it.kind).into());
            return vec![Difference { field: "message_type", re_lowered, on_wire }];
        }
        let values = self.values.into_iter().zip(wire.values);
        let fields = self.kind.fields().iter().copied().zip(values);
        let all = fields.chain([("timestamp_ns", (self.timestamp, wire.timestamp))]);
        let difference = |(field, (ours, theirs)): (&'static str, (u64, u64))| {
            let shown =
                |it: u64| if field.contains("price") { (it as i64).into() } else { it.into() };
            (ours != theirs).then(|| Difference {
                field,
                re_lowered: shown(ours),
                on_wire: shown(theirs),
            })
        };
        all.filter_map(difference).collect()
    }
}

impl Item {
    pub fn key(&self, instrument_id: u32) -> Key {
        let (number, timestamp_ns) = (self.number, self.body.timestamp);
        match self.body.stream() {
            Stream::Depth => Key::Depth { instrument_id, per_instrument_seq: number },
            Stream::Quotes => Key::Quote { instrument_id, timestamp_ns, update_flags: number },
            Stream::Trades => Key::Trade { instrument_id, timestamp_ns, trade_id: number },
        }
    }
}
