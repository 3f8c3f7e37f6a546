//! Where a protocol keeps its numbers, as a user writes it down.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

const OFFSET_MAX: usize = 65_535;
const NAME_MAX: usize = 32;
const SESSION_BYTES_MAX: usize = 32;
/// Of each list, so that a declaration stays small in every object and quick on every datagram.
const LIST_MAX: usize = 16;

/// Offsets count bytes from the start of the UDP payload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Declaration {
    pub name: Cow<'static, str>,
    pub byte_order: ByteOrder,
    pub sequence: Field,
    /// How many numbers the datagram takes, if numbers count messages.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<Field>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub send_time: Option<SendTime>,
    /// Added to `send_time`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub send_time_nanoseconds: Option<Field>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session: Option<Field>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub channel: Option<Field>,
    /// Of the whole payload.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub length: Option<Length>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub messages: Option<Messages>,
    /// Every datagram passes all of these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub require: Vec<Test>,
    /// A datagram that passes any of these takes no number, and carries the next.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub announces_next: Vec<Test>,
    /// Likewise, but it carries the last that was sent.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub announces_last: Vec<Test>,
    /// A datagram that passes any of these is outside the sequence.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unnumbered: Vec<Test>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ByteOrder {
    Big,
    Little,
}

/// An unsigned integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Field {
    pub at: usize,
    pub bytes: usize,
}

/// Since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendTime {
    pub at: usize,
    pub bytes: usize,
    pub unit: TimeUnit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TimeUnit {
    #[serde(rename = "s")]
    Seconds = 1_000_000_000,
    #[serde(rename = "ms")]
    Milliseconds = 1_000_000,
    #[serde(rename = "us")]
    Microseconds = 1000,
    #[serde(rename = "ns")]
    Nanoseconds = 1,
}

/// A field that states a length, less `plus` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Length {
    pub at: usize,
    pub bytes: usize,
    #[serde(default)]
    pub plus: u16,
}

/// They follow one another to the end of the payload. Offsets within count from each one's start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Messages {
    pub from: usize,
    pub length: Length,
    /// Which of them take a number, where no `count` says how many do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counted: Option<Test>,
}

/// Passes if the field has one of the values.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Test {
    pub at: usize,
    pub bytes: usize,
    pub is: Vec<u64>,
}

macro_rules! field_of {
    ($($kind:ty),*) => {$(
        impl $kind {
            #[inline(always)]
            pub(super) fn field(&self) -> Field {
                Field { at: self.at, bytes: self.bytes }
            }
        }
    )*};
}

field_of!(SendTime, Length, Test);

/// Why a declaration cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid {
    pub key: &'static str,
    /// A clause that follows the key.
    pub why: String,
}

impl Declaration {
    /// For a protocol that no declaration describes.
    pub(super) const fn placeholder(name: &'static str) -> Self {
        Self {
            name: Cow::Borrowed(name),
            byte_order: ByteOrder::Little,
            sequence: Field { at: 0, bytes: 8 },
            count: None,
            send_time: None,
            send_time_nanoseconds: None,
            session: None,
            channel: None,
            length: None,
            messages: None,
            require: Vec::new(),
            announces_next: Vec::new(),
            announces_last: Vec::new(),
            unnumbered: Vec::new(),
        }
    }

    pub(super) fn check(&self) -> Result<(), Invalid> {
        let require = |holds: bool, key, why: &str| {
            holds.then_some(()).ok_or_else(|| Invalid { key, why: why.into() })
        };
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        require(
            (1..=NAME_MAX).contains(&self.name.len()) && self.name.bytes().all(is_plain),
            "name",
            "must be 1 to 32 letters, digits, `.`, `_` or `-`",
        )?;
        let is_reserved = matches!(&*self.name, "doublezero" | "opaque");
        require(!is_reserved, "name", "is a built-in protocol's; choose another")?;

        let messages = self.messages.as_ref();
        let counted = messages.and_then(|it| it.counted.as_ref());
        let mut fields = vec![
            ("sequence", Some(self.sequence), 2..=8),
            ("count", self.count, 1..=4),
            ("send_time", self.send_time.map(|it| it.field()), 1..=8),
            ("send_time_nanoseconds", self.send_time_nanoseconds, 1..=4),
            ("session", self.session, 1..=SESSION_BYTES_MAX),
            ("channel", self.channel, 1..=8),
            ("length", self.length.map(|it| it.field()), 1..=4),
            ("messages.length", messages.map(|it| it.length.field()), 1..=4),
        ];
        for (key, tests) in [
            ("require", &self.require[..]),
            ("announces_next", &self.announces_next),
            ("announces_last", &self.announces_last),
            ("unnumbered", &self.unnumbered),
            ("messages.counted", counted.map_or(&[], std::slice::from_ref)),
        ] {
            let is_short = |it: &Test| (1..=LIST_MAX).contains(&it.is.len());
            let why = "takes up to 16 tests, each with 1 to 16 values";
            require(tests.len() <= LIST_MAX && tests.iter().all(is_short), key, why)?;
            fields.extend(tests.iter().map(|it| (key, Some(it.field()), 1..=8)));
        }
        for (key, field, widths) in fields {
            let Some(Field { at, bytes }) = field else { continue };
            let why = format!("must have {} to {} bytes", widths.start(), widths.end());
            require(widths.contains(&bytes), key, &why)?;
            require(at <= OFFSET_MAX, key, "lies beyond any datagram; `at` counts bytes from 0")?;
        }
        let starts_within = messages.is_none_or(|it| it.from <= OFFSET_MAX);
        require(starts_within, "messages.from", "lies beyond any datagram")?;
        let counts_twice = self.count.is_some() && counted.is_some();
        require(!counts_twice, "messages.counted", "cannot stand beside `count`; keep one")?;
        let lacks_seconds = self.send_time_nanoseconds.is_some() && self.send_time.is_none();
        require(!lacks_seconds, "send_time_nanoseconds", "needs a `send_time` to be added to")
    }
}
