//! Configuration files. A refusal names the file, the line and the key.

#[cfg(feature = "rows")]
pub mod destination;
mod document;
mod feed;
#[cfg(feature = "rows")]
pub mod inline;
pub mod judging;
#[cfg(feature = "rows")]
pub mod loader;
mod protocol;
pub mod recorder;
mod units;

pub use document::{Document, read_text};
pub use protocol::read_protocol;
pub use units::{Interval, Size};
