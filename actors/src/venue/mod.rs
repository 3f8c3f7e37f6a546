//! Records a venue's messages, and reads them back into the folds of `dz_analysis::venue`.

mod intake;
mod read;
mod recorder;
mod writer;

pub use read::{Progress, compare, read_payloads};
pub use recorder::{Summary, VenueRecorder};
