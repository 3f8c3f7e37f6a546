//! A datagram on its way to the books.

use dz_wire::{PortRole, StampKind};
use serde::{Deserialize, Serialize};

/// What is known of a datagram besides its messages.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Arrival {
    pub recv_ns: u64,
    pub send_ns: u64,
    pub stamp_kind: StampKind,
    pub role: PortRole,
    pub dst_port: u16,
    pub seq: u64,
    pub reset_count: u8,
    /// Among the arrivals of its object.
    pub index: u64,
}

/// One that waits for its turn, with its payload.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Held(pub Arrival, #[serde(with = "serde_bytes")] pub Vec<u8>);
