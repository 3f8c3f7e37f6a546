//! Unix nanoseconds as people write and read them.

use jiff::Timestamp;

/// In nanoseconds this is 1973; below it, a number was surely meant in another unit.
const PLAUSIBLE_NS: u64 = 100_000_000_000_000_000;

/// A stretch of receive time, without its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub from_ns: u64,
    pub to_ns: u64,
}

impl Window {
    pub const ALL: Self = Self { from_ns: 0, to_ns: u64::MAX };

    #[inline]
    pub fn contains(self, ns: u64) -> bool {
        self.touches((ns, ns))
    }

    /// `span_ns` includes both of its ends.
    #[inline]
    pub fn touches(self, span_ns: (u64, u64)) -> bool {
        self.from_ns <= span_ns.1 && (span_ns.0 < self.to_ns || self.to_ns == u64::MAX)
    }

    pub fn widened(self, by_ns: u64) -> Self {
        Self {
            from_ns: self.from_ns.saturating_sub(by_ns),
            to_ns: self.to_ns.saturating_add(by_ns),
        }
    }
}

/// Takes an RFC 3339 time or Unix nanoseconds.
pub fn parse_time(text: &str) -> Result<u64, String> {
    let text = text.trim();
    match (text.parse::<u64>(), text.parse::<Timestamp>()) {
        (Ok(ns @ (0 | PLAUSIBLE_NS..)), _) => Ok(ns),
        (Ok(_), _) => {
            Err(format!("{text} is too small for Unix nanoseconds, which have 19 digits"))
        }
        (_, Ok(time)) => {
            u64::try_from(time.as_nanosecond()).map_err(|_| format!("{text} is out of range"))
        }
        _ => Err(format!(
            "{text:?} is not a time; write 2027-01-15T14:02:00Z, with its zone, or Unix nanoseconds"
        )),
    }
}

/// RFC 3339 in UTC, cut to the microsecond so that a column of them lines up.
pub fn format_micros(ns: u64) -> String {
    format!("{:.6}", Timestamp::from_nanosecond(ns.into()).unwrap_or(Timestamp::MAX))
}

/// RFC 3339, in UTC.
pub fn format_time(ns: u64) -> String {
    Timestamp::from_nanosecond(ns.into()).unwrap_or(Timestamp::MAX).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_exact_or_refused() {
        for text in [
            "2027-01-15T09:00:00.000000001+01:00",
            "2027-01-15 08:00:00.000000001Z",
            "1800000000000000001",
        ] {
            assert_eq!(parse_time(text), Ok(1_800_000_000_000_000_001));
        }
        for text in ["2027-01-15T08:00:00", "1800000000", "14:02", "1960-01-01T00:00:00Z"] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }
}
