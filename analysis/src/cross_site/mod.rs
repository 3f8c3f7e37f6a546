//! Holds each vantage's gaps against what the others received.
//!
//! The view `sequence_gap_cross_site` states the same rule in SQL, and a test holds the two equal.

mod comparison;
mod extent;
mod piece;
mod sites;

pub use comparison::Comparison;
pub use extent::{CLOCK_SLACK_NS, Extent, LINE_SLACK_NS, Numbered, Reach, Series, Times};
pub use piece::Piece;
pub use sites::Sites;
