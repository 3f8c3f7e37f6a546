//! The recorded datagram.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{Ipv4Addr, SocketAddrV4};

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr};

use crate::{Envelope, Header, Protocol};

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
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
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum PortRole {
    #[default]
    Mktdata,
    Refdata,
    Snapshot,
}

impl PortRole {
    /// In the order of an object's interface ids.
    pub const ALL: [Self; 3] = [Self::Mktdata, Self::Refdata, Self::Snapshot];

    /// The role on which the specs send a message type.
    #[inline]
    pub fn of_type(type_id: u8) -> Self {
        match type_id {
            0x02 | 0x07 | 0x09 => Self::Refdata,
            0x20..=0x22 | 0x42 => Self::Snapshot,
            _ => Self::Mktdata,
        }
    }
}

/// Who read the clock when a datagram arrived.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    IntoStaticStr,
)]
#[strum(serialize_all = "kebab-case")]
pub enum StampKind {
    #[default]
    KernelSoftware,
    ApplicationFallback,
}

/// One path's view of one channel: the owner of a sequence series.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ChannelInstance {
    pub source_addr: Ipv4Addr,
    pub channel_id: u8,
    pub dst_port: u16,
}

impl Hash for ChannelInstance {
    // One word rather than three fields: this is hashed for most datagrams.
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let rest = u64::from(self.channel_id) << 16 | u64::from(self.dst_port);
        state.write_u64(u64::from(self.source_addr.to_bits()) << 24 | rest);
    }
}

impl fmt::Display for ChannelInstance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} channel {} port {}", self.source_addr, self.channel_id, self.dst_port)
    }
}

/// One UDP payload, with what was observed of its arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram<'a> {
    /// Unix nanoseconds on the recorder's clock.
    pub recv_ns: u64,
    pub stamp_kind: StampKind,
    pub src: SocketAddrV4,
    pub dst: SocketAddrV4,
    pub role: PortRole,
    pub protocol: Protocol,
    /// 0 if it was not observed.
    pub ttl: u8,
    pub payload: &'a [u8],
    /// The payload's length on the wire; above `payload.len()` if the capture cut it short.
    pub wire_len: u32,
    /// The recorder's own losses since the previous datagram of the drop scope.
    pub drops_before: u64,
}

impl<'a> Datagram<'a> {
    /// What it says about its order. `None` if it has no number, or is too short for one.
    #[inline(always)]
    pub fn envelope(&self) -> Option<Envelope> {
        match self.header() {
            Some(header) => Some(Envelope::of(self, header)),
            None => Envelope::of_other(self),
        }
    }

    /// Calls `take` with that. DoubleZero gets a copy of `take` to itself, in which most of the
    /// envelope is constant, so this is for what runs on every datagram.
    #[inline(always)]
    pub fn with_envelope(&self, take: impl FnOnce(Option<&Envelope>)) {
        #[inline(never)]
        fn of_other(datagram: Datagram<'_>, take: impl FnOnce(Option<&Envelope>)) {
            take(Envelope::of_other(&datagram).as_ref())
        }
        match self.header() {
            Some(header) => take(Some(&Envelope::of(self, header))),
            None => of_other(*self, take),
        }
    }

    /// DoubleZero's header, if it has a whole one.
    #[inline(always)]
    pub fn header(&self) -> Option<Header<'a>> {
        Header::new(self.payload).filter(|_| self.protocol.is_doublezero())
    }

    /// That header, and the instance that it names.
    #[inline]
    pub fn sequenced(&self) -> Option<(ChannelInstance, Header<'a>)> {
        let header = self.header()?;
        let instance = ChannelInstance {
            source_addr: *self.src.ip(),
            channel_id: header.channel_id(),
            dst_port: self.dst.port(),
        };
        Some((instance, header))
    }
}
