//! pcapng blocks: their numbers, and the little-endian encoders.

use dz_wire::PortRole;
use dz_wire::packet::Inspection;

pub const SECTION: u32 = 0x0A0D_0D0A;
pub const INTERFACE: u32 = 1;
pub const OBSOLETE_PACKET: u32 = 2;
pub const SIMPLE_PACKET: u32 = 3;
pub const STATISTICS: u32 = 5;
pub const PACKET: u32 = 6;
pub const BYTE_ORDER_MAGIC: u32 = 0x1A2B_3C4D;

pub const OPT_COMMENT: u16 = 1;
pub const SHB_HARDWARE: u16 = 2;
pub const SHB_OS: u16 = 3;
pub const SHB_APPLICATION: u16 = 4;
pub const IF_NAME: u16 = 2;
pub const IF_DESCRIPTION: u16 = 3;
pub const IF_TSRESOL: u16 = 9;
pub const IF_TSOFFSET: u16 = 14;
pub const EPB_DROPCOUNT: u16 = 4;
pub const ISB_IFRECV: u16 = 4;
pub const ISB_IFDROP: u16 = 5;
pub const ISB_OSDROP: u16 = 7;

/// Above any IPv4 packet with its link header, so nothing is cut.
pub const SNAP_LEN: u32 = 262_144;
/// A block's type and its length at both ends.
pub const FRAMING_LEN: usize = 12;
/// Where a packet block's data starts.
pub const PACKET_DATA_AT: usize = 28;

/// Interfaces that a recording has in a file: one for each port role.
pub const ROLES: u32 = PortRole::ALL.len() as u32;

pub const FALLBACK_COMMENT: &str = "recv_ts_kind=application-fallback";
const BAD_CHECKSUM_COMMENT: &str = "udp_checksum=bad";
const OVER_MTU_COMMENT: &str = "over_mtu=true";

/// The comment that marks a packet, if it did not pass.
#[inline]
pub fn inspection_comment(inspection: Inspection) -> Option<&'static str> {
    match inspection {
        Inspection::NotDone | Inspection::Passed => None,
        Inspection::BadChecksum => Some(BAD_CHECKSUM_COMMENT),
        Inspection::OverMtu => Some(OVER_MTU_COMMENT),
    }
}

/// Appends a block of fixed fields and options.
pub fn push_block(out: &mut Vec<u8>, block_type: u32, fields: &[u8], options: &[(u16, &[u8])]) {
    let start = out.len();
    let pad = |out: &mut Vec<u8>| out.resize(start + (out.len() - start).next_multiple_of(4), 0);
    out.extend(block_type.to_le_bytes());
    out.extend([0; 4]);
    out.extend(fields);
    pad(out);
    for (code, value) in options {
        out.extend(code.to_le_bytes());
        out.extend((value.len() as u16).to_le_bytes());
        out.extend(*value);
        pad(out);
    }
    if !options.is_empty() {
        out.extend([0; 4]);
    }
    let len = ((out.len() - start + 4) as u32).to_le_bytes();
    out.extend(len);
    out[start + 4..start + 8].copy_from_slice(&len);
}

/// Appends the header of a section of unstated length.
pub(crate) fn push_section(out: &mut Vec<u8>, options: &[(u16, &[u8])]) {
    let fields = [BYTE_ORDER_MAGIC, 1, u32::MAX, u32::MAX].map(u32::to_le_bytes);
    push_block(out, SECTION, fields.as_flattened(), options);
}

/// Appends an Ethernet interface that is named for its role and stamps in nanoseconds.
pub(crate) fn push_interface(out: &mut Vec<u8>, role: PortRole, description: &str) {
    let name: &str = role.into();
    let options =
        [(IF_NAME, name.as_bytes()), (IF_DESCRIPTION, description.as_bytes()), (IF_TSRESOL, &[9])];
    push_block(out, INTERFACE, [1, SNAP_LEN].map(u32::to_le_bytes).as_flattened(), &options);
}

/// Appends a statistics block.
pub fn push_statistics(out: &mut Vec<u8>, role: PortRole, at_ns: u64, options: &[(u16, &[u8])]) {
    let fields = [role as u32, (at_ns >> 32) as u32, at_ns as u32].map(u32::to_le_bytes);
    push_block(out, STATISTICS, fields.as_flattened(), options);
}

/// A packet to be written. Its bytes are `head` then `body`, which spares a copy when link
/// headers are synthesised.
#[derive(Clone, Copy, Debug)]
pub struct PacketBlock<'a> {
    pub role: PortRole,
    pub recv_ns: u64,
    pub head: &'a [u8],
    pub body: &'a [u8],
    /// Bytes that were on the wire after `body`.
    pub cut: u32,
    pub drops_before: u64,
    pub comment: Option<&'a str>,
}

impl PacketBlock<'_> {
    #[inline]
    fn has_options(&self) -> bool {
        self.drops_before != 0 || self.comment.is_some()
    }

    #[inline]
    pub fn encoded_len(&self) -> usize {
        let data_len = (self.head.len() + self.body.len()).next_multiple_of(4);
        let drops_len = if self.drops_before == 0 { 0 } else { 12 };
        let comment_len = self.comment.map_or(0, |text| 4 + text.len().next_multiple_of(4));
        let options_len = if self.has_options() { drops_len + comment_len + 4 } else { 0 };
        PACKET_DATA_AT + data_len + options_len + 4
    }

    #[inline]
    fn fields(&self) -> [[u8; 4]; 5] {
        let kept = (self.head.len() + self.body.len()) as u32;
        let (high, low) = ((self.recv_ns >> 32) as u32, self.recv_ns as u32);
        [self.role as u32, high, low, kept, kept.saturating_add(self.cut)].map(u32::to_le_bytes)
    }

    /// Fills `out`, which is exactly [`Self::encoded_len`] long.
    #[inline(always)]
    pub fn encode(&self, out: &mut [u8]) {
        if self.has_options() {
            return self.encode_with_options(out);
        }
        let len = out.len();
        // The padding lies within the data's last word, which is cleared before the copy.
        out[len - 8..].copy_from_slice(&((len as u64) << 32).to_le_bytes());
        out[..8].copy_from_slice(&((len as u64) << 32 | u64::from(PACKET)).to_le_bytes());
        out[8..PACKET_DATA_AT].copy_from_slice(self.fields().as_flattened());
        let (head, rest) = out[PACKET_DATA_AT..].split_at_mut(self.head.len());
        if !head.is_empty() {
            head.copy_from_slice(self.head);
        }
        rest[..self.body.len()].copy_from_slice(self.body);
    }

    #[cold]
    fn encode_with_options(&self, out: &mut [u8]) {
        out.fill(0);
        let len = (out.len() as u32).to_le_bytes();
        let mut at = 0;
        let mut put = |pieces: &[&[u8]]| {
            for piece in pieces {
                out[at..at + piece.len()].copy_from_slice(piece);
                at += piece.len();
            }
            at = at.next_multiple_of(4);
        };
        put(&[&PACKET.to_le_bytes(), &len, self.fields().as_flattened(), self.head, self.body]);
        if self.drops_before != 0 {
            put(&[&EPB_DROPCOUNT.to_le_bytes(), &[8, 0], &self.drops_before.to_le_bytes()]);
        }
        if let Some(text) = self.comment {
            put(&[&OPT_COMMENT.to_le_bytes(), &(text.len() as u16).to_le_bytes(), text.as_bytes()]);
        }
        put(&[&[0; 4], &len]);
    }

    pub fn push_to(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.resize(start + self.encoded_len(), 0);
        self.encode(&mut out[start..]);
    }
}

/// The byte order of a file being read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    Little,
    Big,
}

impl Order {
    #[inline]
    fn bytes<const N: usize>(self, bytes: &[u8], at: usize) -> Option<[u8; N]> {
        let mut value = *bytes.get(at..)?.first_chunk()?;
        if self == Self::Big {
            value.reverse();
        }
        Some(value)
    }

    #[inline]
    pub fn u16(self, bytes: &[u8], at: usize) -> Option<u16> {
        self.bytes(bytes, at).map(u16::from_le_bytes)
    }

    #[inline]
    pub fn u32(self, bytes: &[u8], at: usize) -> Option<u32> {
        self.bytes(bytes, at).map(u32::from_le_bytes)
    }

    #[inline]
    pub fn u64(self, bytes: &[u8], at: usize) -> Option<u64> {
        self.bytes(bytes, at).map(u64::from_le_bytes)
    }

    /// The options in `bytes`, up to the end marker or the first that does not fit.
    pub fn options(self, mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
        std::iter::from_fn(move || {
            let (code, len) = (self.u16(bytes, 0)?, usize::from(self.u16(bytes, 2)?));
            let value = bytes.get(4..4 + len).filter(|_| code != 0)?;
            bytes = bytes.get(4 + len.next_multiple_of(4)..).unwrap_or_default();
            Some((code, value))
        })
    }

    /// What a packet's options mark it as.
    pub fn inspection(self, options: &[u8]) -> Option<Inspection> {
        self.comments(options).find_map(|comment| match comment {
            BAD_CHECKSUM_COMMENT => Some(Inspection::BadChecksum),
            OVER_MTU_COMMENT => Some(Inspection::OverMtu),
            _ => None,
        })
    }

    /// The comments among those options.
    pub fn comments(self, bytes: &[u8]) -> impl Iterator<Item = &str> {
        let comments = self.options(bytes).filter(|(code, _)| *code == OPT_COMMENT);
        comments.filter_map(|(_, text)| str::from_utf8(text).ok())
    }
}

/// A view of an enhanced packet block.
pub(crate) struct PacketView<'a> {
    pub interface: u32,
    /// In the interface's units.
    pub stamp: u64,
    pub data: &'a [u8],
    pub wire_len: u32,
    pub options: &'a [u8],
}

impl<'a> PacketView<'a> {
    /// `block` is whole, from its type to its closing length.
    #[inline(always)]
    pub fn new(block: &'a [u8], order: Order) -> Option<Self> {
        let (fields, rest) = block.split_first_chunk::<PACKET_DATA_AT>()?;
        let rest = rest.split_last_chunk::<4>()?.0;
        let kept = order.u32(fields, 20)? as usize;
        Some(Self {
            interface: order.u32(fields, 8)?,
            stamp: u64::from(order.u32(fields, 12)?) << 32 | u64::from(order.u32(fields, 16)?),
            data: rest.get(..kept)?,
            wire_len: order.u32(fields, 24)?,
            options: rest.get(kept.next_multiple_of(4)..)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_block_has_the_bytes_of_the_standard_whatever_the_buffer_held() {
        let mut packet = PacketBlock {
            role: PortRole::Refdata,
            recv_ns: 0x0000_0002_0000_0003,
            head: b"ab",
            body: b"cde",
            cut: 1,
            drops_before: 0,
            comment: None,
        };
        let encoded = |packet: &PacketBlock| {
            let mut out = vec![0xFF; packet.encoded_len()];
            packet.encode(&mut out);
            out.as_chunks::<4>().0.iter().map(|word| u32::from_le_bytes(*word)).collect::<Vec<_>>()
        };
        assert_eq!(encoded(&packet), [6, 40, 1, 2, 3, 5, 6, 0x6463_6261, 0x65, 40]);
        (packet.drops_before, packet.comment) = (9, Some("x"));
        assert_eq!(
            encoded(&packet)[7..],
            [0x6463_6261, 0x65, 0x8_0004, 9, 0, 0x1_0001, 0x78, 0, 64]
        );
    }
}
