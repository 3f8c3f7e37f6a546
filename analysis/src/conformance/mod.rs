//! Judges a publisher against the specs.
