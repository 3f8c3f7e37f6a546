//! The instrument definition, the one message whose layout depends on the schema.

use super::layout::{Encoder, Value};
use crate::Feed;

/// Offsets of one schema's definition. All have the id at 4, and the legs after the symbol.
#[derive(Clone, Copy, Debug)]
pub struct DefinitionLayout {
    pub len: usize,
    symbol: (usize, usize),
    /// The first midpoint schema has no quantities.
    is_midpoint: bool,
}

impl DefinitionLayout {
    pub fn of(feed: Feed, schema: u8) -> Self {
        let (len, symbol) = match schema {
            1 if feed == Feed::Midpoint => (64, (8, 16)),
            1 => (80, (8, 16)),
            2 => (128, (8, 64)),
            _ => (130, (10, 64)),
        };
        Self { len, symbol, is_midpoint: len == 64 }
    }

    /// Where the asset class is, which the remaining fields follow.
    fn tail(self) -> usize {
        self.symbol.0 + self.symbol.1 + 16
    }

    /// Appends a definition with the fields that prices depend on.
    pub fn encode<'a>(
        self,
        out: &'a mut Vec<u8>,
        instrument_id: u32,
        symbol: &str,
        exponents: (i8, i8),
    ) -> DefinitionEncoder<'a> {
        let bytes = Encoder::<()>::append(out, 0x02, self.len).bytes;
        instrument_id.put(&mut bytes[4..]);
        bytes[self.symbol.0..][..self.symbol.1]
            .iter_mut()
            .zip(symbol.bytes())
            .for_each(|(to, from)| *to = from);
        let mut encoder = DefinitionEncoder { bytes, layout: self };
        encoder.price_exponent(exponents.0).qty_exponent(exponents.1);
        encoder
    }
}

/// Sets more fields of a definition that was just appended. One that the schema lacks is left out.
pub struct DefinitionEncoder<'a> {
    bytes: &'a mut [u8],
    layout: DefinitionLayout,
}

/// A field that the schema lacks reads as 0.
#[derive(Clone, Copy, Debug)]
pub struct Definition<'a> {
    bytes: &'a [u8],
    layout: DefinitionLayout,
}

/// `field: type = offset after the legs, and in the first midpoint schema`.
macro_rules! tail_fields {
    ($($field:ident: $kind:ty = $usual:expr, $midpoint:expr;)*) => {
        impl Definition<'_> {$(
            pub fn $field(self) -> $kind {
                let at: Option<usize> = if self.layout.is_midpoint { $midpoint } else { $usual };
                at.map_or(0, |at| Value::get(&self.bytes[self.layout.tail() + at..]))
            }
        )*}

        impl DefinitionEncoder<'_> {$(
            pub fn $field(&mut self, value: $kind) -> &mut Self {
                let at: Option<usize> = if self.layout.is_midpoint { $midpoint } else { $usual };
                at.into_iter().for_each(|at| value.put(&mut self.bytes[self.layout.tail() + at..]));
                self
            }
        )*}
    };
}

impl<'a> Definition<'a> {
    pub fn new(message: &'a [u8], layout: DefinitionLayout) -> Option<Self> {
        message.get(..layout.len).map(|bytes| Self { bytes, layout })
    }

    pub fn instrument_id(self) -> u32 {
        Value::get(&self.bytes[4..])
    }

    pub fn source_id(self) -> u16 {
        if self.layout.symbol.0 > 8 { Value::get(&self.bytes[8..]) } else { 0 }
    }

    fn text(self, at: usize, len: usize) -> &'a [u8] {
        self.bytes[at..at + len].split(|byte| *byte == 0).next().unwrap_or_default()
    }

    /// Up to its first NUL. It may be cut short, so it is never a key.
    pub fn symbol(self) -> &'a [u8] {
        self.text(self.layout.symbol.0, self.layout.symbol.1)
    }

    pub fn legs(self) -> [&'a [u8]; 2] {
        [16, 8].map(|back| self.text(self.layout.tail() - back, 8))
    }

    pub fn has_default_method(self) -> bool {
        self.layout.is_midpoint
    }
}

tail_fields! {
    asset_class: u8 = Some(0), Some(0);
    price_exponent: i8 = Some(1), Some(1);
    qty_exponent: i8 = Some(2), None;
    default_method: u8 = None, Some(2);
    market_model: u8 = Some(3), None;
    tick_size: i64 = Some(4), Some(4);
    lot_size: u64 = Some(12), None;
    contract_value: u64 = Some(20), None;
    expiry: u64 = Some(28), Some(12);
    settle_type: u8 = Some(36), None;
    price_bound: u8 = Some(37), Some(3);
    manifest_seq: u16 = Some(38), Some(20);
}
