//! A delta in an instrument's journal.

use dz_wire::PortRole::Mktdata;
use dz_wire::message::OrderExecute;
use serde::{Deserialize, Serialize};

use crate::conformance::tally::{At, Doubt};

/// A delta, as it waits to be applied.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    /// The longest delta fits. A shorter one is padded with zeros.
    #[serde(with = "serde_bytes")]
    pub bytes: [u8; OrderExecute::LEN],
    pub counter: u32,
    /// How many batches had closed before it.
    pub batches: u32,
    pub seq: u64,
    pub recv_ns: u64,
    /// No datagram was missed from this number up to it.
    pub unbroken_from: u64,
}

/// A message's first `LEN` bytes, for an [`Entry`]. A copy of a fixed length is far quicker.
#[inline(always)]
pub(super) fn padded<const LEN: usize>(message: &[u8]) -> [u8; OrderExecute::LEN] {
    let mut bytes = [0; OrderExecute::LEN];
    bytes[..LEN].copy_from_slice(&message[..LEN]);
    bytes
}

impl Entry {
    pub fn at(&self) -> At {
        At { role: Mktdata, seq: self.seq, recv_ns: self.recv_ns, send_ns: 0 }
    }

    /// A gap may hide a reset of the instrument, which takes no counter value.
    #[inline]
    pub fn doubt_since(&self, seq: u64) -> Option<Doubt> {
        (self.unbroken_from > seq).then_some(Doubt::Loss)
    }
}
