//! Sizes and durations, as configs and options spell them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::SignedDuration;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const SIZE_UNITS: [(&str, u64); 5] =
    [("B", 1), ("KiB", 1 << 10), ("MiB", 1 << 20), ("GiB", 1 << 30), ("TiB", 1 << 40)];

macro_rules! quantity {
    ($name:ident, $base:literal, $example:literal) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(pub u64);

        /// In the base unit, which is the form that `config_hash` digests.
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}{}", self.0, $base)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let unquoted = |_| {
                    de::Error::custom(concat!("needs quotes and a unit, as in \"", $example, "\""))
                };
                String::deserialize(deserializer)
                    .map_err(unquoted)?
                    .parse()
                    .map_err(de::Error::custom)
            }
        }
    };
}

quantity!(Size, "B", "64MiB");
quantity!(Interval, "ns", "60s");

impl Interval {
    pub fn duration(self) -> Duration {
        Duration::from_nanos(self.0)
    }
}

impl FromStr for Interval {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = match text.trim() {
            "0" => Some(SignedDuration::ZERO),
            trimmed => trimmed.parse().ok().filter(|it: &SignedDuration| !it.is_negative()),
        };
        let parsed = parsed
            .ok_or_else(|| format!("{text:?} is not a duration such as 500ms, 1.5s or 1m30s"))?;
        parsed.as_nanos().try_into().map(Self).map_err(|_| format!("{text:?} is too large"))
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let trimmed = text.trim();
        let unit = trimmed.trim_start_matches(|it: char| it.is_ascii_digit());
        let digits = &trimmed[..trimmed.len() - unit.len()];
        let known = SIZE_UNITS.iter().find(|(name, _)| *name == unit && !digits.is_empty());
        let Some((_, factor)) = known else {
            let names = SIZE_UNITS.map(|(name, _)| name).join(", ");
            return Err(format!("{text:?} is not digits and then one of {names}, as in \"64MiB\""));
        };
        let value = digits.parse::<u64>().ok().and_then(|value| value.checked_mul(*factor));
        value.map(Self).ok_or_else(|| format!("{text:?} is too large"))
    }
}
