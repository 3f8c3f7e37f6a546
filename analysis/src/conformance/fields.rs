//! The rules that one message decides.

use dz_wire::message::{Message, Messages, Midpoint, MidpointWindow, Quote};
use dz_wire::{Feed, Header, PortRole};

use super::options::Options;
use super::rules::Rule;
use super::tally::{At, Tallies, breach};

const SPARE_ORDER_FLAGS: u8 = 0xE0;
const DELETE: u8 = 3;
/// A midpoint's methods that read trades.
const LAST_TRADE: u8 = 4;
const VWAP: u8 = 5;

/// `None` for a message that a subscriber would step over.
#[inline(always)]
pub(super) fn judge<'a>(
    (bytes, decoder): (&'a [u8], &Messages<'a>),
    header: Header<'_>,
    at: &At,
    options: &Options,
    tallies: &mut Tallies,
) -> Option<Message<'a>> {
    let (feed, type_id) = (decoder.feed, bytes[0]);
    let Some(message) = decoder.decode(bytes) else {
        too_short(bytes, decoder, at, tallies);
        return Some(Message::Malformed);
    };
    let is_reserved = matches!(type_id, 3 | 5);
    if feed == Feed::MarketByOrder {
        let what = || breach(None, "another type", format_args!("type {type_id}"));
        tallies.check(Rule::ReservedType, at, !is_reserved, what).then_some(())?;
    }
    if let Message::Unknown(_) = message {
        tallies.pass(Rule::UnknownType, at);
        return None;
    }
    tallies.pass(Rule::MessageLength, at);
    let (role, name) = (PortRole::of_type(type_id), || decoder.layout_of(type_id).0);
    let is_placed = tallies.check(Rule::Placement, at, role == at.role, || {
        breach(None, format_args!("{} on {role}", name()), format_args!("on {}", at.role))
    });
    if feed == Feed::MarketByPrice {
        let (flag, wanted) = (bytes[2] & 1, u8::from(at.role == PortRole::Snapshot));
        tallies.check(Rule::SnapshotFlag, at, flag == wanted, || {
            breach(None, format_args!("{wanted} on a {} of the {} port", name(), at.role), flag)
        });
    }

    // `rule: holds, expected, found`, of one instrument.
    macro_rules! check {
        ($id:expr; $($rule:ident: $holds:expr, $expected:expr, $found:expr;)*) => {{
            $(tallies.check(Rule::$rule, at, $holds, || breach($id, $expected, $found));)*
        }};
    }
    match message {
        Message::Quote(it) => quote(it, at, options, tallies),
        Message::Heartbeat(it) => check!(None;
            HeartbeatChannel: it.channel_id() == header.channel_id(), header.channel_id(), it.channel_id();
        ),
        Message::Trade(it) if feed == Feed::TopOfBook => check!(it.instrument_id();
            TradeFields: it.aggressor_side() <= 2 && it.flags() < 8 && options.permits(it.source_id()),
                "aggressor 0 to 2, flags below 0x08 and a permitted source id",
                format_args!("aggressor {}, flags {:#04x}, source id {}", it.aggressor_side(), it.flags(), it.source_id());
        ),
        Message::Trade(it) if feed == Feed::MarketByOrder => check!(it.instrument_id();
            Aggressor: it.aggressor_side() <= 2, "0 to 2", it.aggressor_side();
        ),
        Message::Midpoint(it, window) => {
            let unnamed = VWAP + u8::from(window.is_some())..255;
            unnamed.contains(&it.method()).then(|| tallies.pass(Rule::MethodRange, at));
            window.inspect(|window| derived_price(it, *window, at, tallies));
            tallies.pass(Rule::MidpointLength, at);
            check!(it.instrument_id();
                QualityFlags: it.flags() < 0x10, "below 0x10", format_args!("{:#04x}", it.flags());
                ComputeTime: it.compute_timestamp() >= it.timestamp(),
                    format_args!("{} or later", it.timestamp()), it.compute_timestamp();
            )
        }
        Message::OrderAdd(it) => check!(it.instrument_id();
            Side: it.side() <= 1, "0 or 1", it.side();
            AddQuantity: it.quantity() > 0, "above 0", 0;
            ReservedBits: it.flags() & SPARE_ORDER_FLAGS == 0, "below 0x20", format_args!("{:#04x}", it.flags());
        ),
        Message::OrderExecute(it) => check!(it.instrument_id();
            Aggressor: it.aggressor_side() <= 2, "0 to 2", it.aggressor_side();
            ReservedBits: it.flags() < 4, "below 0x04", format_args!("{:#04x}", it.flags());
        ),
        Message::InstrumentReset(it) => check!(it.instrument_id();
            ResetAnchor: it.new_anchor_seq() == at.seq, at.seq, it.new_anchor_seq();
        ),
        Message::SnapshotOrder(it) => check!(None;
            SnapshotOrderFields: it.side() <= 1 && it.flags() & SPARE_ORDER_FLAGS == 0 && it.quantity() > 0,
                "side 0 or 1, flags below 0x20 and a quantity",
                format_args!("order {}: side {}, flags {:#04x}, quantity {}", it.order_id(), it.side(), it.flags(), it.quantity());
        ),
        Message::LevelUpdate(it) => check!(it.instrument_id();
            AbsoluteApply: (it.quantity() == 0) == (it.action() == DELETE), "action 3 with quantity 0, or neither",
                format_args!("action {} with quantity {}", it.action(), it.quantity());
        ),
        Message::BookClear(it) => check!(it.instrument_id();
            AbsoluteApply: (it.scope(), it.side()) != (1, 2), "one side in a clear from a price", "both";
        ),
        _ => {}
    }
    is_placed.then_some(message)
}

/// What schema 3 adds to a midpoint.
fn derived_price(it: Midpoint<'_>, window: MidpointWindow<'_>, at: &At, tallies: &mut Tallies) {
    let (id, method, flags) = (it.instrument_id(), it.method(), it.flags());
    let (length_ms, volume) = (window.window_ms(), window.volume());
    tallies.check(Rule::MethodStated, at, method != 0, || breach(id, "a method", 0));
    let (holds, expected) = match method {
        VWAP => (length_ms > 0, "a window"),
        _ => ((length_ms, volume) == (0, 0), "no window and no volume"),
    };
    tallies.check(Rule::WindowFields, at, holds, || {
        breach(
            id,
            expected,
            format_args!("method {method}, {length_ms} ms and a volume of {volume}"),
        )
    });
    let flagged = |expected| move || breach(id, expected, format_args!("flags {flags:#04x}"));
    if (method, volume) == (VWAP, 0) {
        tallies.check(Rule::EmptyWindow, at, flags & 8 != 0, flagged("bit 3"));
    }
    if matches!(method, LAST_TRADE | VWAP) {
        tallies.check(
            Rule::TradeMethodFlags,
            at,
            flags & 6 == 0,
            flagged("neither bit 1 nor bit 2"),
        );
    }
}

#[inline(always)]
fn quote(it: Quote<'_>, at: &At, options: &Options, tallies: &mut Tallies) {
    let (id, flags, bid, ask) = (it.instrument_id(), it.flags(), it.bid_price(), it.ask_price());
    tallies.pass(Rule::QuoteLength, at);
    for (gone, price, count, side) in [
        (flags & Quote::BID_GONE != 0, bid, it.bid_source_count(), "bid"),
        (flags & Quote::ASK_GONE != 0, ask, it.ask_source_count(), "ask"),
    ] {
        if gone {
            let what = || breach(id, format_args!("0 for a gone {side}"), price);
            tallies.check(Rule::GonePrice, at, price == 0, what);
        } else if price != 0 && count == 0 {
            tallies.pass(Rule::SourceCount, at);
        }
    }
    if flags & 0x0C == 0 {
        let what = || breach(id, format_args!("a bid below the ask of {ask}"), bid);
        tallies.check(Rule::Crossed, at, bid < ask, what);
    }
    tallies.check(Rule::UpdateFlags, at, flags & 0x0F != 0, || {
        breach(id, "one of bits 0 to 3", format_args!("{flags:#04x}"))
    });
    tallies.check(Rule::QuoteSource, at, options.permits(it.source_id()), || {
        let ranges = options.source_ids.iter().map(|(from, to)| format!("{from} to {to}"));
        breach(id, ranges.collect::<Vec<_>>().join(" or "), it.source_id())
    });
}

#[cold]
fn too_short(bytes: &[u8], decoder: &Messages<'_>, at: &At, tallies: &mut Tallies) {
    let what = || {
        let (name, len) = decoder.layout_of(bytes[0]);
        breach(None, format_args!("{len} bytes of {name}"), bytes.len())
    };
    let own = match (decoder.feed, bytes[0]) {
        (Feed::TopOfBook, 3) => Some(Rule::QuoteLength),
        (Feed::Midpoint, 3) => Some(Rule::MidpointLength),
        _ => None,
    };
    for rule in [Rule::MessageLength].into_iter().chain(own) {
        tallies.check(rule, at, false, what);
    }
}
