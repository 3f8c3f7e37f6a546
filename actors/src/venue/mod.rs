//! Records a venue's messages.

mod intake;
mod recorder;
mod writer;

pub use recorder::{Summary, VenueRecorder};
