//! Decides which stream, era and order each datagram has: [`dz_wire::Envelope`]s in, [`Fact`]s out.
//!
//! Everything is decided by arrivals and their stamps, never by where an object ends, so the
//! same traffic gives the same facts however it is cut.
//!
//! ```
//! use dz_sequence::{Engine, Fact, Listener, Stream};
//! use dz_wire::{Envelope, PortRole, Protocol};
//!
//! struct Missing(Vec<(u64, u64)>);
//!
//! impl Listener for Missing {
//!     fn fact(&mut self, _: Stream<'_>, fact: &Fact) {
//!         if let Fact::Gap(gap) = fact {
//!             self.0.push(gap.hole.missing());
//!         }
//!     }
//! }
//!
//! // A protocol whose numbers count messages, with no session and no send time.
//! let envelope = |seq, count| Envelope {
//!     source: "192.0.2.1:1".parse().unwrap(),
//!     destination: "233.252.0.1:2".parse().unwrap(),
//!     channel_id: 0,
//!     role: PortRole::Mktdata,
//!     protocol: Protocol::named("moldudp64").unwrap(),
//!     feed: None,
//!     session: 0,
//!     seq,
//!     count,
//!     send_ns: None,
//!     recv_ns: 0,
//! };
//! let (mut engine, mut missing) = (Engine::default(), Missing(Vec::new()));
//! for (seq, count) in [(1, 3), (4, 2), (9, 1), (12, 0)] {
//!     engine.take(&envelope(seq, count), &mut missing);
//! }
//! engine.finish(&mut missing);
//! assert_eq!(missing.0, [(6, 8), (10, 11)]);
//! ```

mod ambiguity;
mod channel;
mod closing;
mod engine;
mod era;
mod facts;
mod held;
mod limits;
mod mark;
mod reorder;
mod run;
mod series;
mod state;
mod suspects;

pub use facts::{
    Arrivals, ChannelKey, Fact, Fit, Gap, Listener, OpenGap, Placement, Placements, Stream, Taken,
};
pub use limits::{GAP_OPEN_NS, INSTANCES_MAX, REACH_KEPT_NS, STAMPS_DISORDER_NS};
pub use mark::{Hole, Mark, Waypoint};
pub use reorder::{Numbering, Patience, Reorder, Resumed, Step};
pub use run::Run;
pub use state::Engine;
