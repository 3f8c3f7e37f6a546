//! Separates datagrams that receive or segmentation offload (GRO, GSO) shows as one packet.
//!
//! A capture does not say where they were joined. Each datagram's header states its length, so a
//! boundary is where that length ends and another header of the same feed begins.

use crate::packet::Udp;
use crate::{Feed, HEADER_LEN, Header, Protocol, SECOND};

/// Datagrams that were joined were sent within this of each other.
const SENT_WITHIN_NS: u64 = 60 * SECOND;

/// The datagrams of one UDP packet, as far as they can be told apart.
pub struct Datagrams<'a> {
    rest: Option<Udp<'a>>,
    joining: Joining,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Joining {
    None,
    /// Several DoubleZero datagrams, of which the first has this magic.
    Of {
        magic: u16,
    },
    Unknown,
}

impl<'a> Udp<'a> {
    /// `is_over_mtu` says that the packet cannot have come in one frame.
    #[inline(always)]
    pub fn datagrams(self, protocol: Protocol, is_over_mtu: bool) -> Datagrams<'a> {
        if !protocol.is_doublezero() {
            // Nothing says where its datagrams end, and the first must not pass for all of them.
            let joining =
                if is_over_mtu && protocol.is_judged() { Joining::Unknown } else { Joining::None };
            return Datagrams { rest: Some(self), joining };
        }
        let first = Header::new(self.payload);
        let unfit = first.filter(|it| it.declared_len() != self.wire_len as usize);
        let joined = unfit.filter(|first| is_over_mtu || shows_joining(*first, self));
        let joining = joined.map_or(Joining::None, |first| Joining::Of { magic: first.magic() });
        Datagrams { rest: Some(self), joining }
    }
}

/// Whether a packet whose first header does not state its length holds more datagrams, rather than
/// one whose publisher got the length wrong.
#[cold]
fn shows_joining(first: Header<'_>, udp: Udp<'_>) -> bool {
    let header_at = |at: usize| udp.payload.get(at..).and_then(Header::new);
    let is_of_feed = |next: &Header<'_>| next.magic() == first.magic();
    let is_contemporary = |next: Header<'_>| {
        next.schema_version() == first.schema_version()
            && next.send_ns().abs_diff(first.send_ns()) <= SENT_WITHIN_NS
    };
    let end = first.declared_len();
    let has_room = end >= HEADER_LEN && end + HEADER_LEN <= udp.wire_len as usize;
    let is_another = |next: Header<'_>| is_of_feed(&next) && next.sequence() != first.sequence();
    if has_room && header_at(end).is_some_and(is_another) {
        return true;
    }
    let is_hidden_by_snap_length = has_room && header_at(end).is_none();
    let follows_elsewhere =
        || (HEADER_LEN..).map_while(header_at).filter(is_of_feed).any(is_contemporary);
    Feed::from_magic(first.magic()).is_some() && (is_hidden_by_snap_length || follows_elsewhere())
}

impl<'a> Datagrams<'a> {
    pub fn are_joined(&self) -> bool {
        self.joining != Joining::None
    }

    /// After the last item: whether bytes are left in which no datagram could be found.
    pub fn has_remainder(&self) -> bool {
        self.rest.is_some()
    }

    #[cold]
    fn split_off(&mut self, magic: u16) -> Option<Udp<'a>> {
        let rest = self.rest?;
        let first = Header::new(rest.payload).filter(|it| it.magic() == magic)?;
        let len = first.declared_len();
        let left = rest.wire_len.checked_sub(len as u32).filter(|_| len >= HEADER_LEN)?;
        let (payload, later) = rest.payload.split_at(len.min(rest.payload.len()));
        // Only what follows shows that the stated length is the true one.
        let is_followed = match Header::new(later) {
            Some(next) => next.magic() == magic,
            None => left == 0 || left as usize >= HEADER_LEN,
        };
        if !is_followed {
            return None;
        }
        self.rest = (left > 0).then_some(Udp { payload: later, wire_len: left, ..rest });
        Some(Udp { payload, wire_len: len as u32, ..rest })
    }
}

impl<'a> Iterator for Datagrams<'a> {
    type Item = Udp<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Udp<'a>> {
        match self.joining {
            Joining::None => self.rest.take(),
            Joining::Of { magic } => self.split_off(magic),
            Joining::Unknown => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::HeaderFields;

    /// Each datagram has its true length and the one that it states.
    fn joined(lengths: &[(usize, u16)]) -> Vec<u8> {
        let datagram = |(&(len, declared_len), sequence): (&(usize, u16), u64)| {
            let magic = Feed::TopOfBook.magic();
            let header = HeaderFields { magic, sequence, declared_len, ..Default::default() };
            let mut bytes = header.encode().to_vec();
            bytes.resize(len, 7);
            bytes
        };
        lengths.iter().zip(0..).flat_map(datagram).collect()
    }

    /// The lengths that are found in the first `kept` bytes, and whether any bytes are left over.
    fn separate(bytes: &[u8], kept: usize, is_over_mtu: bool) -> (Vec<u32>, bool) {
        let addr = "192.0.2.1:1".parse().unwrap();
        let (payload, wire_len) = (&bytes[..kept.min(bytes.len())], bytes.len() as u32);
        let mut datagrams = Udp { src: addr, dst: addr, ttl: 1, payload, wire_len }
            .datagrams(Protocol::DOUBLEZERO, is_over_mtu);
        (datagrams.by_ref().map(|it| it.wire_len).collect(), datagrams.has_remainder())
    }

    #[test]
    fn joined_datagrams_come_apart_with_a_shorter_last_one() {
        let bytes = joined(&[(84, 84), (84, 84), (40, 40)]);
        assert_eq!(separate(&bytes, usize::MAX, false), (vec![84, 84, 40], false));
    }

    #[test]
    fn one_datagram_with_a_wrong_length_stays_the_publishers_fault() {
        for stated in [0, 24, 40, 199, 201] {
            assert_eq!(separate(&joined(&[(200, stated)]), 200, false), (vec![200], false));
        }
    }

    #[test]
    fn what_cannot_be_told_apart_is_left_over() {
        let three = joined(&[(84, 84); 3]);
        assert_eq!(separate(&three, 60, false), (vec![84], true));
        assert_eq!(separate(&three, 120, false), (vec![84, 84], true));
        assert_eq!(separate(&three[..230], 230, false), (vec![84, 84], true));
        assert_eq!(separate(&joined(&[(84, 0); 3]), 252, false), (vec![], true));
        assert_eq!(separate(&joined(&[(84, 50); 3]), 252, false), (vec![], true));
        assert_eq!(separate(&joined(&[(3000, 1000)]), 3000, true), (vec![], true));
    }
}
