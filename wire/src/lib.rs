//! Bytes to views and back, for DoubleZero Edge feeds and the sequence headers of others.
//! Nothing here does I/O or reads a clock.
#![forbid(unsafe_code)]

mod checksum;
mod datagram;
mod encapsulation;
mod envelope;
mod feed;
mod header;
mod loss;
pub mod message;
mod offload;
pub mod packet;
pub mod protocol;
mod reassembly;
mod role;
pub mod sequence;
mod source;
pub mod synth;

pub use checksum::internet_checksum;
pub use datagram::{ChannelInstance, Datagram, PortRole, StampKind};
pub use envelope::Envelope;
pub use feed::Feed;
pub use header::{DATAGRAM_CAP, HEADER_LEN, Header, HeaderFields};
pub use loss::{Cause, DRIVER_DELAY_NS, Flaw, Loss, Note, SpanKey, Unwatched, Watch};
pub use offload::Datagrams;
pub use protocol::Protocol;
pub use reassembly::Reassembler;
pub use role::RoleVotes;
pub use source::{
    Chain, DropScope, Ending, Flow, Identity, LinkHeaders, Observer, Section, SegmentId, Source,
};

/// Each of a feed's lines is recorded as a feed named with this between the two, as in `cme@a`.
pub const LINE_SEPARATOR: char = '@';
/// Nanoseconds in a second.
pub const SECOND: u64 = 1_000_000_000;
