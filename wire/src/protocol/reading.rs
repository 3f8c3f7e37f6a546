//! Reads a payload as its protocol's declaration says.

use super::declaration::{ByteOrder, Declaration, Field, Length, Messages, Test};

/// What a declared header says about order. The fields are those of an envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Numbers {
    pub channel_id: u8,
    pub session: u64,
    pub seq: u64,
    pub count: u32,
    pub send_ns: Option<u64>,
}

impl Field {
    #[inline(always)]
    fn of(self, payload: &[u8]) -> Option<&[u8]> {
        payload.get(self.at..self.at + self.bytes)
    }
}

/// Any number of bytes as one word, whose lowest byte depends on all of them, since tables keep only
/// that one. A value under 256 stays as it is.
fn folded<'a>(most_significant_first: impl Iterator<Item = &'a u8>) -> u64 {
    most_significant_first.fold(0, |sum, byte| sum.wrapping_mul(257).wrapping_add((*byte).into()))
}

/// The last eight bytes, with zeros before them if there are fewer.
#[inline(always)]
fn padded(bytes: &[u8]) -> [u8; 8] {
    let short =
        || bytes.iter().fold(0, |word: u64, byte| word << 8 | u64::from(*byte)).to_be_bytes();
    bytes.last_chunk().copied().unwrap_or_else(short)
}

impl Declaration {
    #[inline(always)]
    fn read(&self, field: Field, payload: &[u8]) -> Option<u64> {
        let (end, unused_bits) = (field.at + field.bytes, 64 - 8 * field.bytes as u32);
        // One load, of the eight bytes that start with the field or else end with it.
        let (word, before_bits) = match payload.get(field.at..)?.first_chunk() {
            Some(word) => (*word, 0),
            None => (padded(payload.get(..end)?), unused_bits),
        };
        Some(match self.byte_order {
            ByteOrder::Big => u64::from_be_bytes(word) << before_bits >> unused_bits,
            ByteOrder::Little => u64::from_le_bytes(word) >> before_bits & u64::MAX >> unused_bits,
        })
    }

    /// Adds to a field, and lets it wrap.
    fn add(&self, field: Field, payload: &mut [u8], more: u64) {
        let Some(value) = self.read(field, payload) else { return };
        let bytes = &mut payload[field.at..][..field.bytes];
        bytes.copy_from_slice(&value.wrapping_add(more).to_le_bytes()[..field.bytes]);
        if self.byte_order == ByteOrder::Big {
            bytes.reverse();
        }
    }

    #[inline(always)]
    fn passes(&self, test: &Test, payload: &[u8]) -> bool {
        let Some(value) = self.read(test.field(), payload) else { return false };
        test.is.iter().fold(false, |is_any, it| is_any | (*it == value))
    }

    #[inline(always)]
    fn passes_any(&self, tests: &[Test], payload: &[u8]) -> bool {
        !tests.is_empty() && tests.iter().any(|test| self.passes(test, payload))
    }

    #[inline(always)]
    fn stated_len(&self, length: Length, bytes: &[u8]) -> Option<usize> {
        Some(self.read(length.field(), bytes)? as usize + usize::from(length.plus))
    }

    /// Calls `visit` with each message's offset, and returns where the last whole length led.
    #[inline(always)]
    fn walk(&self, messages: &Messages, payload: &[u8], mut visit: impl FnMut(usize)) -> usize {
        let mut at = messages.from;
        while let Some(len) = payload.get(at..).and_then(|it| self.stated_len(messages.length, it))
        {
            if len < messages.length.at + messages.length.bytes {
                return usize::MAX;
            }
            visit(at);
            at += len;
        }
        at
    }

    /// The greatest sequence number. The next is 0.
    pub(crate) fn number_mask(&self) -> u64 {
        u64::MAX >> (64 - 8 * self.sequence.bytes)
    }

    pub(crate) fn counts_messages(&self) -> bool {
        self.count.is_some() || self.messages.as_ref().is_some_and(|it| it.counted.is_some())
    }

    /// Whether it says enough of a datagram to tell it from another protocol's.
    pub(crate) fn has_framing(&self) -> bool {
        self.length.is_some() || self.messages.is_some() || !self.require.is_empty()
    }

    /// Whether the framing is this protocol's, as far as it was captured, and the numbers can be read.
    #[inline]
    pub(crate) fn fits(&self, payload: &[u8], wire_len: usize) -> bool {
        let ends_with_a_message = |messages: &Messages| {
            let end = self.walk(messages, payload, drop);
            end == wire_len
                || wire_len <= messages.from
                || (payload.len() < wire_len && end < wire_len)
        };
        self.require.iter().all(|test| self.passes(test, payload))
            && self.length.is_none_or(|it| self.stated_len(it, payload) == Some(wire_len))
            && self.messages.as_ref().is_none_or(ends_with_a_message)
            && (payload.len() >= wire_len.max(self.header_len())
                || self.is_readable(payload, wire_len))
    }

    /// Where the last of the fields that give an envelope ends.
    #[inline(always)]
    fn header_len(&self) -> usize {
        let end = |field: Option<Field>| field.map_or(0, |it| it.at + it.bytes);
        let times = end(self.send_time.map(|it| it.field())).max(end(self.send_time_nanoseconds));
        let stream = end(self.session).max(end(self.channel));
        end(Some(self.sequence)).max(end(self.count)).max(times).max(stream)
    }

    /// A heartbeat may lack its count, and a snap length may have spared the header.
    #[cold]
    fn is_readable(&self, payload: &[u8], wire_len: usize) -> bool {
        self.numbers(payload, wire_len).is_some() || self.passes_any(&self.unnumbered, payload)
    }

    /// `None` if it is outside the sequence, or too short.
    #[inline(always)]
    pub(crate) fn numbers(&self, payload: &[u8], wire_len: usize) -> Option<Numbers> {
        if self.passes_any(&self.unnumbered, payload) {
            return None;
        }
        let carries_last = self.passes_any(&self.announces_last, payload);
        let is_announcement = carries_last || self.passes_any(&self.announces_next, payload);
        let count = match (&self.messages, self.count) {
            (Some(messages @ Messages { counted: Some(test), .. }), _) => {
                let mut count = 0;
                let end = self.walk(
                    messages,
                    payload,
                    #[inline(always)]
                    |at| count += u32::from(self.passes(test, &payload[at..])),
                );
                (end == wire_len).then_some(count)?
            }
            _ if is_announcement => 0,
            (_, Some(field)) => self.read(field, payload)? as u32,
            _ => 1,
        };
        let seq = self.read(self.sequence, payload)?.wrapping_add(carries_last.into());
        let channel = self.channel.map_or(Some(0), |field| self.read(field, payload))?;
        let session = match (self.session, self.byte_order) {
            (None, _) => 0,
            (Some(field), ByteOrder::Big) => folded(field.of(payload)?.iter()),
            (Some(field), ByteOrder::Little) => folded(field.of(payload)?.iter().rev()),
        };
        let send_ns = match self.send_time {
            None => None,
            Some(time) => {
                let whole_ns = self.read(time.field(), payload)?.saturating_mul(time.unit as u64);
                let more = self.send_time_nanoseconds.map_or(Some(0), |it| self.read(it, payload));
                Some(whole_ns.saturating_add(more?))
            }
        };
        // Channels that differ only above their lowest byte must not pass for one series.
        let session = session ^ (channel >> 8) << 8;
        Some(Numbers {
            channel_id: channel as u8,
            session,
            seq: seq & self.number_mask(),
            count,
            send_ns,
        })
    }

    /// What two lines have in common, however each packs its messages into datagrams.
    #[inline]
    pub(crate) fn first_message<'a>(&self, payload: &'a [u8]) -> &'a [u8] {
        let first = |Messages { from, length, .. }: &Messages| {
            let rest = payload.get(*from..)?;
            Some(&rest[..self.stated_len(*length, rest)?.min(rest.len())])
        };
        self.messages.as_ref().and_then(first).unwrap_or(payload)
    }

    /// Makes it the datagram that would come `numbers` and `later_ns` later.
    pub(crate) fn advance(&self, payload: &mut [u8], numbers: u64, later_ns: u64) {
        let mut offsets = vec![0];
        // With no header of the datagram's own, each message has its number.
        if let Some(messages) = self.messages.as_ref().filter(|it| it.from == 0) {
            self.walk(messages, payload, |at| offsets.extend((at > 0).then_some(at)));
        }
        offsets.into_iter().for_each(|at| self.add(self.sequence, &mut payload[at..], numbers));
        let Some(time) = self.send_time else { return };
        let unit_ns = time.unit as u64;
        let rest = self.send_time_nanoseconds.and_then(|it| Some((it, self.read(it, payload)?)));
        let sum_ns = later_ns.wrapping_add(rest.map_or(0, |(_, ns)| ns));
        match rest {
            // Rounded up, so that a coarse clock never seems to step back.
            None => self.add(time.field(), payload, sum_ns.div_ceil(unit_ns)),
            Some((field, ns)) => {
                self.add(time.field(), payload, sum_ns / unit_ns);
                self.add(field, payload, (sum_ns % unit_ns).wrapping_sub(ns));
            }
        }
    }
}
