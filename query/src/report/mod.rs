//! What arrived at each vantage, what did not, and whose fault that was.

mod line_search;
mod lines;
mod packed;
mod plan;
mod reading;
mod rulings;
mod silences;
mod span;
mod spill;
mod survey;

pub use lines::{Line, LineSet};
pub use reading::{Instance, Reading};
pub use rulings::{BINS, Count, GapSummary, Ruled, share};
pub use silences::{PATHS_DIFFER_NS, Silence};
pub use span::{Span, hull};
pub use survey::{Part, Survey, Vantage};
