//! Reads objects and capture files into the folds of `dz-analysis`.

mod source;

pub use source::{Opened, open};
