//! Configuration files. A refusal names the file, the line and the key.

#[cfg(feature = "rows")]
pub mod destination;
mod document;
#[cfg(feature = "rows")]
pub mod inline;
pub mod judging;
#[cfg(feature = "rows")]
pub mod loader;
pub mod recorder;
mod units;

pub use document::Document;
pub use units::{Interval, Size};
