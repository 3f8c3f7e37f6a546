//! The feeds that a magic can name.

use strum::{Display, EnumIter, FromRepr, IntoStaticStr};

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
