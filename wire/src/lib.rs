//! Bytes to views and back, for DoubleZero Edge feeds. Nothing here does I/O or reads a clock.
#![forbid(unsafe_code)]

mod datagram;
mod feed;
mod header;
mod loss;
pub mod message;
pub mod packet;
mod reassembly;
pub mod sequence;
mod source;
pub mod synth;

pub use datagram::{ChannelInstance, Datagram, PortRole, StampKind};
pub use feed::Feed;
pub use header::{DATAGRAM_CAP, HEADER_LEN, Header, HeaderFields};
pub use loss::{Cause, Loss, Note, SpanKey};
pub use reassembly::Reassembler;
pub use source::{
    Chain, DropScope, Ending, Flow, Identity, LinkHeaders, Observer, Section, SegmentId, Source,
};

/// Nanoseconds in a second.
pub const SECOND: u64 = 1_000_000_000;
