//! What the specs leave to each publisher, and so must be said.

use serde::{Deserialize, Serialize};

/// Of one channel.
pub(super) const INSTRUMENTS_MAX: usize = 1 << 18;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// The magic that every port must carry. Unset, each port's own traffic decides.
    pub magic: Option<u16>,
    /// Nobody has said which port has which role, so each one's first messages decide.
    pub finds_roles: bool,
    /// A port's first datagram waits for lower numbers until this many more have come.
    pub reorder_window: usize,
    /// Snapshots running that a market-by-order book must differ from, to be a violation.
    pub confirm_cycles: u32,
    /// Inclusive ranges.
    pub source_ids: Vec<(u16, u16)>,
    pub heartbeat_ns: Option<u64>,
    pub manifest_cadence_ns: Option<u64>,
    pub definition_cycle_ns: Option<u64>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            magic: None,
            finds_roles: false,
            reorder_window: 8,
            confirm_cycles: 2,
            source_ids: vec![(1, 1023)],
            heartbeat_ns: None,
            manifest_cadence_ns: None,
            definition_cycle_ns: None,
        }
    }
}

impl Options {
    #[inline]
    pub(super) fn permits(&self, source_id: u16) -> bool {
        source_id != 0
            && self.source_ids.iter().any(|(from, to)| (*from..=*to).contains(&source_id))
    }

    /// How long a new subscriber may have to wait for the whole set.
    pub(super) fn ready_ns(&self) -> Option<u64> {
        Some(self.manifest_cadence_ns?.saturating_add(self.definition_cycle_ns?))
    }
}
