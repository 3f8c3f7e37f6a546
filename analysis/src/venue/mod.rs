//! What a venue said: its books, and whether the publisher passed it on faithfully.
//!
//! An [`Adapter`] turns a venue's messages into events. [`VenueFold`] makes rows of them, and
//! [`relower::Comparison`] holds them against an archive.
//!
//! ```
//! use dz_analysis::venue::{JsonLines, Payload, Provenance, VenueFold};
//!
//! let (mut fold, mut adapter) = (VenueFold::default(), JsonLines);
//! let mut deriving = fold.open(&mut adapter, Provenance::default(), |_rows| {});
//! for line in [
//!     r#"{"type":"listing","symbol":"BTC","price_exp":-2,"qty_exp":0}"#,
//!     r#"{"type":"quote","symbol":"BTC","ts":1,"bid":{"px":"99.5","qty":"12"},"ask":null}"#,
//! ] {
//!     deriving.payload(Payload { bytes: line.as_bytes(), recv_ns: 2, connection: "ws" });
//! }
//! assert_eq!(deriving.close().counts.book_top_count, 1);
//! ```

mod adapter;
mod book;
mod fold;
mod json_lines;
mod number;
pub mod relower;

pub use adapter::{
    Adapter, Aggressor, Event, Exponents, Payload, Presence, Quoted, Reason, Refusal, Refusals,
    Reports, Side, Trade,
};
pub use fold::{Derived, Deriving, Provenance, VenueFold};
pub use json_lines::JsonLines;
pub use number::{Inexact, Number};
