//! `conformance`, and the loader's judging.
