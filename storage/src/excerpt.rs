//! Writes packets that were cut out of recordings.
