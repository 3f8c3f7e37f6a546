//! How long the engine waits, and how much it keeps.

use dz_wire::SECOND;

/// How long a gap waits for its numbers, in receive time.
pub const GAP_OPEN_NS: u64 = 5 * SECOND;
/// Channel instances tracked at once. Datagrams of others are not taken.
pub const INSTANCES_MAX: usize = 16_384;
/// How long an arrival out of order keeps nearby losses suspect.
pub const REACH_KEPT_NS: u64 = 600 * SECOND;
/// A publisher's threads may stamp and number in different orders, but not this far apart.
pub const STAMPS_DISORDER_NS: u64 = SECOND / 100;
/// Of one channel.
pub(crate) const PORTS_MAX: usize = 16;
/// Eras of one series that wait for stragglers at once.
pub(crate) const ERAS_MAX: usize = 64;

pub(crate) fn is_due(opened_ns: u64, now_ns: u64) -> bool {
    now_ns.abs_diff(opened_ns) > GAP_OPEN_NS
}
