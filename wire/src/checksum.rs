//! The internet checksum (RFC 1071), and what a receiver may conclude from UDP's.

use crate::packet::Ipv4;

/// The ones' complement sum of `bytes` as 16-bit words, not yet folded.
///
/// The sum does not depend on byte order, so words are added as they lie, two at a time.
#[inline]
fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<4>();
    let last = rest.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
    words.iter().map(|word| u64::from(u32::from_le_bytes(*word))).sum::<u64>() + last
}

#[inline]
fn fold(sum: u64) -> [u8; 2] {
    let (half, carry) = (sum as u32).overflowing_add((sum >> 32) as u32);
    let half = half + u32::from(carry);
    let (quarter, carry) = (half as u16).overflowing_add((half >> 16) as u16);
    (quarter + u16::from(carry)).to_le_bytes()
}

/// What goes in the checksum field of `bytes`, in which that field is zero.
pub fn internet_checksum(bytes: &[u8]) -> [u8; 2] {
    fold(sum(bytes)).map(|byte| !byte)
}

impl Ipv4<'_> {
    /// Whether this is a whole UDP packet that its checksum proves to have changed on the way.
    ///
    /// A checksum of 0 was never computed. One that covers only the pseudo-header was left for a
    /// NIC to finish, as in a capture made on loopback or on the sender. Both prove nothing.
    #[inline(always)]
    pub fn has_bad_udp_checksum(self) -> bool {
        let (ip_header, body) = self.parts();
        let Some(&[.., len_high, len_low, high, low]) = body.first_chunk::<8>() else {
            return false;
        };
        let (stated, len) = ([high, low], [len_high, len_low]);
        if stated == [0, 0] || self.is_fragment() || self.is_cut_short() {
            return false;
        }
        let without_len = sum(&ip_header[12..]) + sum(&[0, ip_header[9]]);
        let pseudo_header = without_len + sum(&len);
        let covered = body.get(..u16::from_be_bytes(len).into()).unwrap_or(body);
        fold(pseudo_header + sum(covered)) != [0xFF; 2]
            && stated != fold(pseudo_header)
            // Segmentation offload leaves the length out too.
            && stated != fold(without_len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// "hello" from 192.0.2.10:50000 to 233.252.0.10:40000.
    fn packet(checksum: u16) -> Vec<u8> {
        let ip = [0x45, 0, 0, 33, 0, 0, 0, 0, 8, 17, 0, 0, 192, 0, 2, 10, 233, 252, 0, 10];
        [&ip[..], &[0xC3, 0x50, 0x9C, 0x40, 0, 13], &checksum.to_be_bytes(), b"hello"].concat()
    }

    fn is_bad(packet: &[u8]) -> bool {
        Ipv4::new(packet).unwrap().has_bad_udp_checksum()
    }

    #[test]
    fn the_sum_is_that_of_the_rfc() {
        assert_eq!(internet_checksum(&[0, 1, 0xF2, 3, 0xF4, 0xF5, 0xF6, 0xF7]), [0x22, 0x0D]);
    }

    #[test]
    fn any_flipped_bit_of_the_addresses_or_the_datagram_is_found() {
        let sound = packet(0xB05F);
        assert!(!is_bad(&sound));
        for bit in 12 * 8..sound.len() * 8 {
            let mut flipped = sound.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(is_bad(&flipped), "bit {bit}");
        }
    }

    #[test]
    fn an_absent_or_unfinished_checksum_and_a_cut_packet_prove_nothing() {
        assert!(![0, 0xAC2F, 0xAC22].into_iter().any(|it| is_bad(&packet(it))));
        assert!(is_bad(&packet(1)) && !is_bad(&packet(1)[..32]));
    }
}
