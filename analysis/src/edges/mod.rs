//! Finds the gaps that have no arrival on one side: before an era's first, after its last, or
//! through an outage that never ended. Only another vantage can show that those numbers were sent.
//!
//! The view `sequence_edge_gap` states the same rule in SQL, and a test holds the two equal.

mod heard;
mod search;
mod silence;

pub use heard::Heard;
pub use search::Edges;
pub use silence::EdgeGap;
