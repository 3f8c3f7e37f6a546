//! Whether a port's traffic is of the protocol that it is said to be.
//!
//! Numbers that are read from another protocol's bytes look like enormous gaps, so they must never
//! reach the engine.

use std::net::{Ipv4Addr, SocketAddrV4};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{Declaration, Protocol};
use crate::packet::Udp;
use crate::sequence::WINDOW;
use crate::{Feed, HEADER_LEN, Header};

/// So many datagrams in a row that do not fit end the benefit of the doubt.
const SCORE_MAX: i8 = 8;
const STREAMS_MAX: usize = 4096;

/// A saturating count of the datagrams that fit, less those that do not.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Fitness {
    score: i8,
    /// The number that each source, destination and channel should send next.
    #[serde(skip)]
    expected: HashMap<(Ipv4Addr, SocketAddrV4, u8), u64>,
}

impl Udp<'_> {
    /// The feed that its first two bytes name, if it is long enough to be of one.
    #[inline]
    pub fn magic_feed(&self) -> Option<Feed> {
        let magic = self.payload.first_chunk().filter(|_| self.wire_len as usize >= HEADER_LEN)?;
        Feed::from_magic(u16::from_le_bytes(*magic))
    }

    /// Whether it states its own length where DoubleZero does.
    #[inline(always)]
    pub fn has_doublezero_length(&self) -> bool {
        Header::new(self.payload).is_some_and(|it| it.declared_len() == self.wire_len as usize)
    }
}

impl Fitness {
    /// Whether `udp` can be read as `protocol`.
    #[inline(always)]
    pub fn admits(&mut self, protocol: Protocol, udp: &Udp<'_>) -> bool {
        if protocol.is_doublezero() {
            return self.score == SCORE_MAX && udp.has_doublezero_length()
                || self.admits_as_doublezero(udp);
        }
        match protocol.declaration() {
            Some(it) if it.has_framing() => it.fits(udp.payload, udp.wire_len as usize),
            Some(it) => it.fits(udp.payload, udp.wire_len as usize) && self.runs_on(it, udp),
            None => true,
        }
    }

    /// Whether most of the latest datagrams have fitted.
    pub fn is_favourable(&self) -> bool {
        self.score > 0
    }

    fn vote(&mut self, fits: bool) {
        self.score = (self.score + if fits { 1 } else { -1 }).clamp(-SCORE_MAX, SCORE_MAX);
    }

    /// A publisher may have its magic or its length wrong, and now and then both. Any other protocol
    /// has one of them right by chance.
    fn admits_as_doublezero(&mut self, udp: &Udp<'_>) -> bool {
        if (udp.wire_len as usize) < HEADER_LEN {
            return true;
        }
        let (has_magic, has_length) = (udp.magic_feed().is_some(), udp.has_doublezero_length());
        self.vote(has_magic || has_length);
        self.is_favourable() || (has_magic && has_length)
    }

    /// With no framing to go by, only the numbers can show it.
    fn runs_on(&mut self, declaration: &Declaration, udp: &Udp<'_>) -> bool {
        let Some(own) = declaration.numbers(udp.payload, udp.wire_len as usize) else {
            return true;
        };
        if self.expected.len() == STREAMS_MAX {
            self.expected.clear();
        }
        let (key, end) =
            ((*udp.src.ip(), udp.dst, own.channel_id), own.seq.wrapping_add(own.count.into()));
        if let Some(expected) = self.expected.insert(key, end) {
            let off_by = own.seq.wrapping_sub(expected).wrapping_add(WINDOW);
            self.vote(off_by & declaration.number_mask() <= 2 * WINDOW);
        }
        self.score >= 0
    }
}
