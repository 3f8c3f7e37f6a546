//! From objects and capture files to answers. It uses blocking I/O and threads, and no actors.
//!
//! [`Inputs`] finds recordings and walks along each, and [`report::Survey`] says what is missing
//! from them and whose fault that was. `examples/report.rs` shows both. [`plan`] says what
//! a loader must do next.
#![forbid(unsafe_code)]

mod chain;
mod inputs;
pub mod interleave;
mod lines;
mod open;
pub mod plan;
mod problems;
pub mod report;
#[cfg(feature = "rows")]
mod unit;
pub mod venue;

pub use chain::Link;
pub use inputs::{Inputs, Scope, declared_around};
pub use open::{Opened, open};
pub use problems::{Monitor, Problems, Progress};
#[cfg(feature = "rows")]
pub use unit::{Totals, Unit, UnitNames};
