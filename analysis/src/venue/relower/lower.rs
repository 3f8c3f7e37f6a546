//! From an event to the message that a publisher sends for it.

use dz_wire::Feed;
use dz_wire::message::{BookClear, LevelUpdate, Message, Quote, Trade};

use crate::venue::adapter::Unpriced;
use crate::venue::{Event, Exponents, Quoted};

const NOT_STATED: u16 = 0xFFFF;
const DELETE: u8 = 3;

/// What the publisher adds to an event.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub feed: Feed,
    pub instrument_id: u32,
    pub source_id: u16,
    pub exponents: Exponents,
    /// For a level or a clear.
    pub instrument_seq: u32,
}

/// Encodes it into `out`. `None` if the feed has no message for it.
pub(super) fn lower<'a>(
    (timestamp, event): (u64, Event<'_>),
    Terms { feed, instrument_id, source_id, exponents, instrument_seq }: Terms,
    out: &'a mut Vec<u8>,
) -> Result<Option<Message<'a>>, Unpriced> {
    out.clear();
    macro_rules! begin {
        ($layout:ident) => {
            $layout::encode(out)
                .instrument_id(instrument_id)
                .source_id(source_id)
                .timestamp(timestamp)
        };
    }
    let raw = |it: Quoted<'_>| exponents.level(it.price, it.quantity);
    let (side, from) = match (event, feed) {
        (Event::Quote { bid, ask, update_id }, Feed::TopOfBook) => {
            let flags =
                if bid.is_some() { 0x01 } else { 0x04 } | if ask.is_some() { 0x02 } else { 0x08 };
            let (bid_price, bid_quantity) = bid.map(raw).transpose()?.unwrap_or_default();
            let (ask_price, ask_quantity) = ask.map(raw).transpose()?.unwrap_or_default();
            begin!(Quote)
                .flags(flags)
                .bid_price(bid_price)
                .bid_quantity(bid_quantity)
                .bid_source_count(bid.and_then(|it| it.count).unwrap_or(0))
                .ask_price(ask_price)
                .ask_quantity(ask_quantity)
                .ask_source_count(ask.and_then(|it| it.count).unwrap_or(0))
                .venue_update_id(update_id.unwrap_or(0) as u32);
            return Ok(Quote::new(out).map(Message::Quote));
        }
        (Event::Trade(it), _) => {
            let (price, quantity) = exponents.level(it.price, it.quantity)?;
            let volume = it.cumulative_volume.map(|it| it.quantity(exponents.quantity));
            let volume = volume.transpose().map_err(|why| ("cumulative_volume", why))?;
            begin!(Trade)
                .aggressor_side(it.aggressor as u8)
                .flags(u8::from(it.block) | u8::from(it.sweep) << 1 | u8::from(it.cross) << 2)
                .price(price)
                .quantity(quantity)
                .trade_id(it.id.unwrap_or(0))
                .cumulative_volume(volume.unwrap_or(0));
            return Ok(Trade::new(out).map(Message::Trade));
        }
        (Event::Level { side, level, presence }, Feed::MarketByPrice) => {
            let (price, quantity) = raw(level)?;
            begin!(LevelUpdate)
                .instrument_seq(instrument_seq)
                .side(side as u8)
                .action(if quantity == 0 { DELETE } else { presence as u8 })
                .price(price)
                .quantity(quantity)
                .order_count(level.count.unwrap_or(NOT_STATED))
                .level_index(NOT_STATED);
            return Ok(LevelUpdate::new(out).map(Message::LevelUpdate));
        }
        (Event::Clear { side, from }, Feed::MarketByPrice) => {
            (side as u8, from.map(|it| exponents.price(it)).transpose()?)
        }
        (Event::ClearBoth, Feed::MarketByPrice) => (2, None),
        _ => return Ok(None),
    };
    begin!(BookClear)
        .instrument_seq(instrument_seq)
        .side(side)
        .scope(from.is_some().into())
        .from_price(from.unwrap_or(0));
    Ok(BookClear::new(out).map(Message::BookClear))
}
