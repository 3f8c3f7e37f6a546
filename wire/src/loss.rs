//! What a recorder declares about its own blind spots.

use enumset::{EnumSet, EnumSetType};
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr};

use crate::{PortRole, SECOND};

/// How long after a drop a NIC's driver may count it. mlx5, ena and ixgbe poll the hardware.
pub const DRIVER_DELAY_NS: u64 = 3 * SECOND;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    /// The packet ring was full.
    Ring,
    /// A socket's receive queue was full.
    Socket,
    /// There was nowhere to put what had been captured.
    Writer,
    /// A device's `rx_dropped` and overrun counters, which are of any traffic.
    Interface,
    /// Nothing was listening: the link was down, or the process was not running.
    Blind,
    /// This feed's packets were seen at the NIC, and not at the point of capture.
    Host,
    /// Likewise, but they may have been damaged or incomplete when they came, or another feed's.
    HostInexact,
    /// A device's `rx_errors`, which is of any traffic.
    InterfaceErrors,
    /// Packets of any traffic that IP received and did not deliver.
    IpDiscards,
    /// Datagrams of any traffic that UDP discarded for their checksums.
    UdpChecksum,
    /// Traffic came back as soon as the membership was announced again. It has no count.
    Membership,
}

impl Cause {
    /// Whether this is a counted drop of the recorder's own.
    pub fn is_capture_drop(self) -> bool {
        matches!(self, Self::Ring | Self::Socket | Self::Writer)
    }

    /// Whether it is found by polling, so that its times place it and its position does not.
    pub fn is_polled(self) -> bool {
        !self.is_capture_drop() && self != Self::Blind
    }
}

/// A place in the host where a datagram could be dropped without the recorder knowing.
#[derive(Debug, EnumSetType, Display, EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Unwatched {
    Xdp,
    TcIngress,
    NetfilterIngress,
    Underlay,
    Route,
    Offload,
    Counters,
}

impl Unwatched {
    /// Whether it is known to lie in the feed's way. If not, nothing says that it exists.
    pub fn withholds(self) -> bool {
        self != Self::NetfilterIngress
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::Xdp => "an XDP program",
            Self::TcIngress => "a tc ingress filter",
            Self::NetfilterIngress => "any netfilter ingress hook",
            Self::Underlay => "the NIC, which was not found",
            Self::Route => "a NIC that the route does not name",
            Self::Offload => "packets that offload joined inside the host",
            Self::Counters => "counters that could not be read",
        }
    }
}

/// A time for which every drop that the host counted has been declared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watch {
    pub from_ns: u64,
    pub to_ns: u64,
    pub except: EnumSet<Unwatched>,
}

/// Why a packet that was captured gives no datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Flaw {
    /// Its checksum is wrong, so none of its bytes can be believed.
    Corrupt,
    /// Offload joined several datagrams, and they cannot all be told apart.
    Offload,
    /// It does not fit its feed's protocol, so its number is not known.
    Unfit,
}

/// A declared loss. Times are Unix nanoseconds on the recorder's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loss {
    pub from_ns: u64,
    pub to_ns: u64,
    pub cause: Cause,
    /// Packets lost, if they were counted.
    #[serde(default)]
    pub count: Option<u64>,
    /// Set if only this role's socket was affected.
    #[serde(default)]
    pub role: Option<PortRole>,
    /// Of an interface's drops, those in its missed, FIFO or overrun counter. The rest may
    /// be traffic that nobody wanted.
    #[serde(default)]
    pub overruns: Option<u64>,
}

impl Loss {
    pub fn counted(cause: Cause, count: u64, from_ns: u64, to_ns: u64) -> Self {
        Self { cause, count: Some(count), ..Self::blind(from_ns, to_ns) }
    }

    pub fn blind(from_ns: u64, to_ns: u64) -> Self {
        let (from_ns, to_ns) = (from_ns.min(to_ns), from_ns.max(to_ns));
        Self { from_ns, to_ns, cause: Cause::Blind, count: None, role: None, overruns: None }
    }

    /// The count if these are the recorder's own drops, else 0.
    pub fn capture_drops(&self) -> u64 {
        self.count.filter(|_| self.cause.is_capture_drop()).unwrap_or(0)
    }

    /// Grows to cover `other` as well.
    pub fn absorb(&mut self, other: &Self) {
        let sum = |a: Option<u64>, b: Option<u64>| a.map(|a| a.saturating_add(b.unwrap_or(0)));
        self.from_ns = self.from_ns.min(other.from_ns);
        self.to_ns = self.to_ns.max(other.to_ns);
        self.count = sum(self.count, other.count);
        self.overruns = sum(self.overruns, other.overruns);
        self.role = self.role.filter(|_| self.role == other.role);
    }
}

/// Pairs a [`Note::Opens`] with the [`Note::Loss`] that ends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SpanKey {
    /// Which of the feed's rings.
    pub ring: u16,
    pub cause: Cause,
    pub role: Option<PortRole>,
}

/// A statement placed among the datagrams.
///
/// Its position is the evidence, since stamps can run backwards. Only what is noticed late, such
/// as interface drops, is placed by its times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// A loss lies between here and the next [`Note::Loss`] with this key.
    Opens { key: SpanKey, at_ns: u64 },
    /// A loss, exactly here unless it was opened earlier.
    Loss { ring: u16, loss: Loss },
    /// A few of the drops declared elsewhere may have fallen here instead.
    Doubt { at_ns: u64 },
    /// Follows every loss of the time that it speaks for.
    Watched { watch: Watch, at_ns: u64 },
    /// In place of a packet's datagrams.
    Unreadable { flaw: Flaw, at_ns: u64 },
}

impl Note {
    /// Its place when several rings are merged by time.
    pub fn at_ns(&self) -> u64 {
        match *self {
            Self::Opens { at_ns, .. }
            | Self::Doubt { at_ns }
            | Self::Watched { at_ns, .. }
            | Self::Unreadable { at_ns, .. } => at_ns,
            Self::Loss { loss, .. } => loss.to_ns,
        }
    }

    /// When the blindness began, if this opens or ends a blind interval.
    pub fn blind_from_ns(&self) -> Option<u64> {
        let from_ns = if let Self::Loss { loss, .. } = self { loss.from_ns } else { self.at_ns() };
        self.key().filter(|key| key.cause == Cause::Blind).map(|_| from_ns)
    }

    pub fn key(&self) -> Option<SpanKey> {
        match *self {
            Self::Opens { key, .. } => Some(key),
            Self::Loss { ring, loss } => Some(SpanKey { ring, cause: loss.cause, role: loss.role }),
            Self::Doubt { .. } | Self::Watched { .. } | Self::Unreadable { .. } => None,
        }
    }
}
