//! Sizes and durations: digits, then a unit.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

macro_rules! quantity {
    ($name:ident, $example:literal, [$base:literal $(, $unit:literal = $factor:expr)*]) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(pub u64);

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                parse(text, &[($base, 1), $(($unit, $factor)),*], $example).map(Self)
            }
        }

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
                let unquoted = |_| de::Error::custom(concat!("needs quotes and a unit, as in \"", $example, "\""));
                String::deserialize(deserializer).map_err(unquoted)?.parse().map_err(de::Error::custom)
            }
        }
    };
}

quantity!(Size, "64MiB", ["B", "KiB" = 1 << 10, "MiB" = 1 << 20, "GiB" = 1 << 30, "TiB" = 1 << 40]);
quantity!(
    Interval,
    "60s",
    [
        "ns",
        "us" = 1_000,
        "ms" = 1_000_000,
        "s" = 1_000_000_000,
        "m" = 60_000_000_000,
        "h" = 3_600_000_000_000
    ]
);

impl Interval {
    pub fn duration(self) -> Duration {
        Duration::from_nanos(self.0)
    }
}

fn parse(text: &str, units: &[(&str, u64)], example: &str) -> Result<u64, String> {
    let trimmed = text.trim();
    let unit = trimmed.trim_start_matches(|it: char| it.is_ascii_digit());
    let digits = &trimmed[..trimmed.len() - unit.len()];
    let Some((_, factor)) = units.iter().find(|(name, _)| *name == unit && !digits.is_empty())
    else {
        let names: Vec<_> = units.iter().map(|(name, _)| *name).collect();
        return Err(format!(
            "{text:?} is not digits and then one of {}, as in \"{example}\"",
            names.join(", ")
        ));
    };
    let value = digits.parse::<u64>().ok().and_then(|value| value.checked_mul(*factor));
    value.ok_or_else(|| format!("{text:?} is too large"))
}
