//! The venue half.
