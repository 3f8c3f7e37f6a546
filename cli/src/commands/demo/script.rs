//! The demonstration's sites, and what goes wrong at each.

use std::ops::Range;

use dz_wire::Datagram;

pub const SITES: [&str; 2] = ["ams", "fra"];
pub const FEED: &str = "top-of-book";
/// Numbers that the path to the second site loses.
pub const PATH_LOSS: Range<u64> = 1_500..1_512;
/// Numbers during which the first site's recorder is frozen, for longer than its ring lasts.
pub const FROZEN: Range<u64> = 4_000..5_800;

pub fn is_among(datagram: &Datagram<'_>, range: &Range<u64>) -> bool {
    datagram
        .sequenced()
        .is_some_and(|(_, header)| header.reset_count() == 0 && range.contains(&header.sequence()))
}
