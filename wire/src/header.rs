//! The 24-byte datagram header.

use std::array;

pub const HEADER_LEN: usize = 24;
/// The largest datagram that the specs allow. Real publishers exceed it.
pub const DATAGRAM_CAP: usize = 1232;

const MAGIC_AT: usize = 0;
const SCHEMA_AT: usize = 2;
const CHANNEL_AT: usize = 3;
const SEQUENCE_AT: usize = 4;
const SEND_AT: usize = 12;
const COUNT_AT: usize = 20;
const RESET_AT: usize = 21;
const LENGTH_AT: usize = 22;

/// A view of a datagram header. Nothing but its length has been checked.
#[derive(Clone, Copy, Debug)]
pub struct Header<'a>(&'a [u8; HEADER_LEN]);

impl<'a> Header<'a> {
    #[inline]
    pub fn new(payload: &'a [u8]) -> Option<Self> {
        payload.first_chunk().map(Self)
    }

    #[inline]
    fn field<const N: usize>(self, at: usize) -> [u8; N] {
        array::from_fn(|i| self.0[at + i])
    }

    #[inline]
    pub fn magic(self) -> u16 {
        u16::from_le_bytes(self.field(MAGIC_AT))
    }

    #[inline]
    pub fn schema_version(self) -> u8 {
        self.0[SCHEMA_AT]
    }

    #[inline]
    pub fn channel_id(self) -> u8 {
        self.0[CHANNEL_AT]
    }

    /// Comparable only within one channel instance and era.
    #[inline]
    pub fn sequence(self) -> u64 {
        u64::from_le_bytes(self.field(SEQUENCE_AT))
    }

    /// Unix nanoseconds on the publisher's clock.
    #[inline]
    pub fn send_ns(self) -> u64 {
        u64::from_le_bytes(self.field(SEND_AT))
    }

    #[inline]
    pub fn message_count(self) -> u8 {
        self.0[COUNT_AT]
    }

    #[inline]
    pub fn reset_count(self) -> u8 {
        self.0[RESET_AT]
    }

    /// What the publisher claims, header included. It may differ from what arrived.
    #[inline]
    pub fn declared_len(self) -> usize {
        u16::from_le_bytes(self.field(LENGTH_AT)).into()
    }
}

/// A header to be written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HeaderFields {
    pub magic: u16,
    pub schema_version: u8,
    pub channel_id: u8,
    pub sequence: u64,
    pub send_ns: u64,
    pub message_count: u8,
    pub reset_count: u8,
    pub declared_len: u16,
}

impl From<Header<'_>> for HeaderFields {
    #[inline]
    fn from(header: Header<'_>) -> Self {
        Self {
            magic: header.magic(),
            schema_version: header.schema_version(),
            channel_id: header.channel_id(),
            sequence: header.sequence(),
            send_ns: header.send_ns(),
            message_count: header.message_count(),
            reset_count: header.reset_count(),
            declared_len: header.declared_len() as u16,
        }
    }
}

impl HeaderFields {
    pub fn encode(&self) -> [u8; HEADER_LEN] {
        let mut out = [0; HEADER_LEN];
        let mut put = |at: usize, bytes: &[u8]| out[at..at + bytes.len()].copy_from_slice(bytes);
        put(MAGIC_AT, &self.magic.to_le_bytes());
        put(SCHEMA_AT, &[self.schema_version]);
        put(CHANNEL_AT, &[self.channel_id]);
        put(SEQUENCE_AT, &self.sequence.to_le_bytes());
        put(SEND_AT, &self.send_ns.to_le_bytes());
        put(COUNT_AT, &[self.message_count]);
        put(RESET_AT, &[self.reset_count]);
        put(LENGTH_AT, &self.declared_len.to_le_bytes());
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: [u8; HEADER_LEN] =
        [0x5A, 0x44, 3, 7, 1, 2, 0, 0, 0, 0, 0, 0, 9, 0, 0, 0, 0, 0, 0, 1, 2, 5, 0xD0, 0x04];

    #[test]
    fn fields_sit_at_the_offsets_of_the_spec() {
        let header = Header::new(&BYTES).unwrap();
        let fields = HeaderFields::from(header);
        assert_eq!((fields.magic, fields.schema_version, fields.channel_id), (0x445A, 3, 7));
        assert_eq!((fields.sequence, fields.send_ns), (0x0201, (1 << 56) + 9));
        assert_eq!((fields.message_count, fields.reset_count, fields.declared_len), (2, 5, 1232));
        assert_eq!(fields.encode(), BYTES);
    }

    #[test]
    fn a_payload_one_byte_short_has_no_header() {
        assert!(Header::new(&BYTES[..HEADER_LEN - 1]).is_none());
    }
}
