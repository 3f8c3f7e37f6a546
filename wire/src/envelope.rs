//! What any protocol says about a datagram's order.

use std::net::SocketAddrV4;

use crate::{Datagram, Feed, Header, PortRole};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub source: SocketAddrV4,
    pub destination: SocketAddrV4,
    /// 0 in a protocol that has no channels.
    pub channel_id: u8,
    pub role: PortRole,
    /// The feed that the header names, if it names one.
    pub feed: Option<Feed>,
    /// The session or Reset Count; 0 in a protocol that has neither.
    pub session: u64,
    /// The first number that it takes.
    pub seq: u64,
    /// How many numbers it takes. A heartbeat that only announces the next takes none.
    pub count: u32,
    /// On the publisher's clock.
    pub send_ns: Option<u64>,
    /// On the recorder's clock.
    pub recv_ns: u64,
}

impl Envelope {
    /// Of a DoubleZero datagram, which takes one number.
    #[inline(always)]
    pub fn of(datagram: &Datagram<'_>, header: Header<'_>) -> Self {
        Self {
            source: datagram.src,
            destination: datagram.dst,
            channel_id: header.channel_id(),
            role: datagram.role,
            feed: Feed::from_magic(header.magic()),
            session: header.reset_count().into(),
            seq: header.sequence(),
            count: 1,
            send_ns: Some(header.send_ns()),
            recv_ns: datagram.recv_ns,
        }
    }

    /// The number that the next datagram should start with.
    #[inline(always)]
    pub fn end(&self) -> u64 {
        self.seq.saturating_add(self.count.into())
    }
}
