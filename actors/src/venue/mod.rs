//! Records and derives what a venue said.
