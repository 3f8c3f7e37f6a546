//! What any protocol says about a datagram's order.

use std::net::SocketAddrV4;

use crate::{ChannelInstance, Datagram, Feed, HEADER_LEN, Header, PortRole, Protocol};

/// Of DoubleZero's header. Only the length comes after these bytes.
const ORDER_LEN: usize = 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub source: SocketAddrV4,
    pub destination: SocketAddrV4,
    /// 0 in a protocol that has no channels.
    pub channel_id: u8,
    pub role: PortRole,
    pub protocol: Protocol,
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
            protocol: Protocol::DOUBLEZERO,
            feed: Feed::from_magic(header.magic()),
            session: header.reset_count().into(),
            seq: header.sequence(),
            count: 1,
            send_ns: Some(header.send_ns()),
            recv_ns: datagram.recv_ns,
        }
    }

    /// Of a datagram that has no whole DoubleZero header.
    #[inline]
    pub(crate) fn of_other(datagram: &Datagram<'_>) -> Option<Self> {
        let Datagram { src, dst, role, protocol, payload, wire_len, recv_ns, .. } = *datagram;
        if protocol.is_doublezero() {
            // A snap length of 64 keeps just this much.
            let kept = payload.get(..ORDER_LEN).filter(|_| wire_len as usize >= HEADER_LEN)?;
            let mut whole = [0; HEADER_LEN];
            whole[..ORDER_LEN].copy_from_slice(kept);
            return Some(Self::of(datagram, Header::new(&whole)?));
        }
        let numbers = protocol.declaration()?.numbers(payload, wire_len as usize)?;
        Some(Self {
            source: src,
            destination: dst,
            channel_id: numbers.channel_id,
            role,
            protocol,
            feed: None,
            session: numbers.session,
            seq: numbers.seq,
            count: numbers.count,
            send_ns: numbers.send_ns,
            recv_ns,
        })
    }

    #[inline(always)]
    pub fn instance(&self) -> ChannelInstance {
        let (source_addr, dst_port) = (*self.source.ip(), self.destination.port());
        ChannelInstance { source_addr, channel_id: self.channel_id, dst_port }
    }

    /// The number that the next datagram should start with.
    #[inline(always)]
    pub fn end(&self) -> u64 {
        self.seq.saturating_add(self.count.into())
    }
}
