//! Lines: streams that carry the same numbers by different routes, such as an exchange's A and B.
//!
//! A recorder is told which they are. In a foreign file they are found by what they carry.

mod race;
mod sets;

pub use race::{LineRace, LineStanding, Sighting};
pub use sets::{Lines, NamedLine};
