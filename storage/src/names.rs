//! The names of published files, and the key under which an object is shipped.

use std::fmt;
use std::path::{Path, PathBuf};

use dz_wire::Identity;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub const MANIFEST_SUFFIX: &str = ".manifest.json";
const NOT_IN_KEYS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

/// What an object holds. The kinds differ in their names and their content, and in nothing else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Datagrams,
    /// A venue's messages.
    Upstream,
}

impl Kind {
    /// Of an object that is not compressed.
    fn suffix(self) -> &'static str {
        match self {
            Self::Datagrams => ".pcapng",
            Self::Upstream => ".dzus",
        }
    }

    /// From the name of an object, compressed or not.
    pub fn stem_of(self, name: &str) -> Option<Stem> {
        Stem::parse(name.strip_suffix(".zst").unwrap_or(name).strip_suffix(self.suffix())?)
    }

    pub fn object_name(self, stem: Stem) -> String {
        self.plain_name(stem) + ".zst"
    }

    pub(crate) fn plain_name(self, stem: Stem) -> String {
        format!("{stem}{}", self.suffix())
    }

    /// `object` is the name of the object with this stem.
    pub(crate) fn manifest_name(self, stem: Stem, object: &str) -> String {
        match self {
            Self::Datagrams => stem.manifest_name(),
            Self::Upstream => format!("{object}{MANIFEST_SUFFIX}"),
        }
    }

    pub(crate) fn object_key(self, stem: Stem, feed: &str, identity: &Identity) -> String {
        let start = jiff::Timestamp::from_nanosecond(stem.start_ns.into()).unwrap_or_default();
        let (when, name) = (start.strftime("date=%Y-%m-%d/hour=%H"), self.object_name(stem));
        format!("{}/{when}/{name}", key_prefix(feed, identity))
    }
}

/// `<start_ns>-<end_ns>-<segment_seq>`. Ordered oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Stem {
    pub start_ns: u64,
    pub segment_seq: u64,
    pub end_ns: u64,
}

impl Stem {
    /// From the name of an object, compressed or not.
    pub fn of_object(name: &str) -> Option<Self> {
        Kind::Datagrams.stem_of(name)
    }

    pub fn of_manifest(name: &str) -> Option<Self> {
        Self::parse(name.strip_suffix(MANIFEST_SUFFIX)?)
    }

    fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split('-').map(|number| number.parse().ok());
        let (start_ns, end_ns, segment_seq) =
            (numbers.next()??, numbers.next()??, numbers.next()??);
        Some(Self { start_ns, segment_seq, end_ns }).filter(|stem| stem.to_string() == text)
    }

    pub fn object_name(&self) -> String {
        Kind::Datagrams.object_name(*self)
    }

    pub fn manifest_name(&self) -> String {
        format!("{self}{MANIFEST_SUFFIX}")
    }

    pub(crate) fn object_key(&self, feed: &str, identity: &Identity) -> String {
        Kind::Datagrams.object_key(*self, feed, identity)
    }
}

impl fmt::Display for Stem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.start_ns, self.end_ns, self.segment_seq)
    }
}

/// The part of a key that says who recorded what.
pub fn key_prefix(feed: &str, identity: &Identity) -> String {
    let [feed, env, site, recorder] = [feed, &identity.env, &identity.site, &identity.recorder]
        .map(|value| utf8_percent_encode(value, NOT_IN_KEYS));
    format!("feed={feed}/env={env}/site={site}/recorder={recorder}")
}

/// Where the manifest of the object at `path` would be.
pub fn manifest_path(object: &Path) -> Option<PathBuf> {
    let stem = Stem::of_object(object.file_name()?.to_str()?)?;
    Some(object.with_file_name(stem.manifest_name()))
}

/// Whether `name` can name a feed, and so a directory.
pub fn is_directory_name(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    !matches!(name, "" | "." | "..") && name.len() <= 255 && name.bytes().all(allowed)
}

/// A feed's name, or that and one of its lines', as in `cme@a`.
pub fn is_feed_directory(name: &str) -> bool {
    name.len() <= 255 && name.splitn(2, dz_wire::LINE_SEPARATOR).all(is_directory_name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identity_cannot_add_a_level_to_the_key() {
        let stem = Stem::of_object("1800000000000000001-1800000002000000003-4.pcapng.zst").unwrap();
        let (site, recorder, env) = ("../a b".into(), "r=1".into(), "prod".into());
        assert_eq!(
            stem.object_key("tob", &Identity { site, recorder, env, ..Default::default() }),
            "feed=tob/env=prod/site=..%2Fa%20b/recorder=r%3D1/date=2027-01-15/hour=08/\
             1800000000000000001-1800000002000000003-4.pcapng.zst"
        );
    }

    #[test]
    fn only_exact_names_are_ours() {
        for name in
            ["1-2.pcapng", "1-2-3-4.pcapng", "01-2-3.pcapng", "1-2-3.dzus.zst", "+1-2-3.pcapng"]
        {
            assert_eq!(Stem::of_object(name), None, "{name}");
        }
    }
}
