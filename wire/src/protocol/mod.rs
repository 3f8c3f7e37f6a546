//! The protocols whose order can be read: DoubleZero's, and any that a short declaration describes.
//!
//! ```
//! use dz_wire::Protocol;
//!
//! let declared = r#"
//!     name = "mine"
//!     byte_order = "big"
//!     sequence = { at = 0, bytes = 4 }
//!     count = { at = 4, bytes = 1 }
//! "#;
//! let mine = Protocol::declare(toml::from_str(declared)?).expect("it is sound");
//! assert!(mine.counts_messages() && mine != Protocol::named("mdp3").unwrap());
//! # Ok::<(), toml::de::Error>(())
//! ```

mod declaration;
mod fitness;
mod reading;
mod recognition;

use std::borrow::Cow;
use std::fmt;
use std::sync::{LazyLock, Mutex};

use serde::{Deserialize, Serialize};

pub use declaration::{Declaration, Invalid};
pub use fitness::Fitness;
pub use recognition::{Candidates, Recogniser};

/// Declarations in one process, since each is kept until it ends.
const DECLARED_MAX: usize = 1024;

static DOUBLEZERO: Declaration = Declaration::placeholder("doublezero");
static MISFIT: Declaration = Declaration::placeholder("doublezero");
static OPAQUE: Declaration = Declaration::placeholder("opaque");
static DECLARED: Mutex<Vec<&'static Declaration>> = Mutex::new(Vec::new());

static BUILT_IN: LazyLock<Vec<Protocol>> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct File {
        protocol: Vec<Declaration>,
    }
    let File { protocol } = toml::from_str(include_str!("built_in.toml")).expect("tested");
    protocol.into_iter().map(|it| Protocol(Box::leak(it.into()))).collect()
});

/// A handle that is as cheap to copy and compare as a pointer.
#[derive(Clone, Copy)]
pub struct Protocol(&'static Declaration);

impl Protocol {
    pub const DOUBLEZERO: Self = Self(&DOUBLEZERO);
    /// Kept and counted, but with no numbers to judge.
    pub const OPAQUE: Self = Self(&OPAQUE);
    /// Came on a DoubleZero feed amid traffic that is not DoubleZero's. It has no numbers to judge,
    /// but it breaks the feed's rules.
    pub const MISFIT: Self = Self(&MISFIT);

    /// Those that have names.
    pub fn all() -> impl Iterator<Item = Self> {
        [Self::DOUBLEZERO].into_iter().chain(BUILT_IN.iter().copied()).chain([Self::OPAQUE])
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|it| it.name().eq_ignore_ascii_case(name))
    }

    /// Equal declarations give equal protocols.
    pub fn declare(declaration: Declaration) -> Result<Self, Invalid> {
        declaration.check()?;
        let mut declared = DECLARED.lock().expect("nothing panics");
        let mut known = BUILT_IN.iter().map(|it| it.0).chain(declared.iter().copied());
        if let Some(same) = known.find(|it| **it == declaration) {
            return Ok(Self(same));
        } else if declared.len() == DECLARED_MAX {
            return Err(Invalid {
                key: "name",
                why: "is one protocol over the limit of 1,024".into(),
            });
        }
        let kept = Box::leak(declaration.into());
        declared.push(kept);
        Ok(Self(kept))
    }

    pub fn name(self) -> &'static str {
        &self.0.name
    }

    #[inline(always)]
    pub fn is_doublezero(&self) -> bool {
        *self == Self::DOUBLEZERO
    }

    /// Whether DoubleZero's rules apply to it, however badly it keeps them.
    #[inline(always)]
    pub fn is_meant_as_doublezero(self) -> bool {
        self.is_doublezero() || self == Self::MISFIT
    }

    /// Whether its datagrams have numbers.
    #[inline(always)]
    pub fn is_judged(self) -> bool {
        self != Self::OPAQUE && self != Self::MISFIT
    }

    /// What a datagram becomes that does not fit it.
    pub fn unfit(self) -> Self {
        if self.is_doublezero() { Self::MISFIT } else { Self::OPAQUE }
    }

    /// If not, its numbers count datagrams.
    pub fn counts_messages(self) -> bool {
        self.0.counts_messages()
    }

    /// The greatest sequence number. Unless that has 64 bits, the next is 0.
    #[inline(always)]
    pub fn number_mask(self) -> u64 {
        self.0.number_mask()
    }

    #[inline(always)]
    pub(crate) fn declaration(self) -> Option<&'static Declaration> {
        (self.is_judged() && !self.is_doublezero()).then_some(self.0)
    }

    /// Whether a payload has the declared framing. One that no declaration describes fits.
    pub fn fits(self, payload: &[u8], wire_len: u32) -> bool {
        self.declaration().is_none_or(|it| it.fits(payload, wire_len as usize))
    }

    /// The bytes that a datagram has in common with the one that starts at its number on another line.
    #[inline]
    pub fn shared_between_lines(self, payload: &[u8]) -> &[u8] {
        self.0.first_message(payload)
    }

    /// Makes a payload of a declared protocol the one that would come `numbers` and `later_ns` later.
    pub fn advance(self, payload: &mut [u8], numbers: u64, later_ns: u64) {
        self.declaration().inspect(|it| it.advance(payload, numbers, later_ns));
    }
}

impl Default for Protocol {
    fn default() -> Self {
        Self::DOUBLEZERO
    }
}

impl PartialEq for Protocol {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Protocol {}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A declaration is stored whole, so that what was recorded reads the same in every release.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored<'a> {
    Name(Cow<'a, str>),
    Declared(Box<Cow<'a, Declaration>>),
}

impl Serialize for Protocol {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let declared = self.declaration().map(|it| Stored::Declared(Cow::Borrowed(it).into()));
        declared.unwrap_or(Stored::Name(self.name().into())).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Protocol {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let protocol = match Stored::deserialize(deserializer)? {
            Stored::Name(name) => {
                Self::named(&name).ok_or(format!("no protocol is named {name:?}"))
            }
            Stored::Declared(declaration) => Self::declare(declaration.into_owned())
                .map_err(|Invalid { key, why }| format!("the protocol's {key} {why}")),
        };
        protocol.map_err(serde::de::Error::custom)
    }
}
