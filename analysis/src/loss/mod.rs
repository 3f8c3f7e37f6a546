//! From one vantage's arrivals and declared losses to rows: eras, gaps and their verdicts.
//!
//! `dz-sequence` finds the gaps. This holds them against what the recorder declared.

mod cover;
mod evidence;
mod fold;
mod host;
mod listening;
mod opening;
mod rows;
mod ruling;
mod saved;
mod wrapping;

pub use dz_sequence::{GAP_OPEN_NS, INSTANCES_MAX, REACH_KEPT_NS};
pub use fold::{LossFold, retract};
pub use listening::JOIN_NS;
pub use opening::Opening;
pub use rows::Findings;
