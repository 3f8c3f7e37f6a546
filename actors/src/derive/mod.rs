//! Reads objects and capture files into the folds of `dz-analysis`, and their rows into a sink.

mod source;
#[cfg(feature = "rows")]
mod unit;

pub use source::{Opened, open};
#[cfg(feature = "rows")]
pub use unit::{Totals, Unit, UnitNames};
