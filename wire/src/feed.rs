//! The feeds that a magic can name.

use std::str::FromStr;

use strum::{Display, EnumIter, FromRepr, IntoEnumIterator, IntoStaticStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumIter, FromRepr, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
#[repr(u16)]
pub enum Feed {
    TopOfBook = 0x445A,
    Midpoint = 0x4D44,
    MarketByPrice = 0x4442,
    MarketByOrder = 0x4444,
    OrderIntent = 0x494F,
    PerpStats = 0x4450,
    /// The synthetic publisher's heartbeats, which no real subscriber accepts.
    Synthetic = 0x5A53,
}

impl Feed {
    pub fn from_magic(magic: u16) -> Option<Self> {
        Self::from_repr(magic)
    }

    pub fn magic(self) -> u16 {
        self as u16
    }
}

/// From its name, its short name or its magic.
impl FromStr for Feed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let short =
            [("tob", Self::TopOfBook), ("mbp", Self::MarketByPrice), ("mbo", Self::MarketByOrder)];
        let mut names = Self::iter().map(|feed| (feed.into(), feed)).chain(short);
        let named = names.find(|(name, _): &(&str, _)| name.eq_ignore_ascii_case(text));
        let magic = match text.to_lowercase().strip_prefix("0x") {
            Some(hex) => u16::from_str_radix(hex, 16).ok(),
            None => text.parse().ok(),
        };
        (named.map(|(_, feed)| feed).or(magic.and_then(Self::from_magic)))
            .ok_or("not a feed; try top-of-book, market-by-price or market-by-order")
    }
}
