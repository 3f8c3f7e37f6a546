//! What passes between an intake and whatever takes its packets.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use dz_storage::Framing;
use dz_storage::pcapng::PacketBlock;
use dz_wire::packet::{Inspection, Udp};
use dz_wire::{Note, StampKind};

/// A block that is not full is handed over after this long. Longer gives a slow feed more
/// headroom and an idle one fewer interrupts.
pub(super) const RETIRE_AFTER: Duration = Duration::from_millis(50);
/// The longest that a packet stays out of sight. Older kernels need two retire periods.
pub(crate) const LINGER: Duration = Duration::from_millis(120);

/// One reading of both clocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub instant: Instant,
    pub wall_ns: u64,
}

impl Now {
    pub fn read() -> Self {
        Self { instant: Instant::now(), wall_ns: dz_runtime::wall_ns() }
    }
}

/// A packet, still in the kernel's buffer.
pub(crate) struct Captured<'a> {
    pub block: PacketBlock<'a>,
    pub stamp_kind: StampKind,
    /// `None` for a later fragment, or a packet whose lengths make no sense.
    pub udp: Option<Udp<'a>>,
    /// The IP packet, if it is one fragment of several.
    pub fragment: Option<&'a [u8]>,
    pub inspection: Inspection,
}

/// The sink has no room just now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Full;

/// Where a tap's packets go.
pub(crate) trait Sink {
    fn packet(&mut self, packet: &Captured<'_>) -> Result<(), Full>;

    fn note(&mut self, note: &Note) -> Result<(), Full>;

    /// What follows was captured this way, having joined on `local_addr`.
    fn attached(&mut self, _framing: Framing, _local_addr: Option<Ipv4Addr>) -> Result<(), Full> {
        Ok(())
    }

    /// The feed can be heard and every known loss is declared, so silence is worth recording.
    fn listening(&mut self) {}

    /// Whether a note would join others, rather than start an object of its own.
    fn is_open(&self) -> bool {
        true
    }

    /// Whether the object that is open is about to be closed.
    fn is_closing(&self) -> bool {
        false
    }
}

/// How a tap's turn ended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turned {
    pub drained: Drained,
    /// Packets that are still to come will be stamped later than this.
    pub passed_ns: u64,
}

/// Why an intake stopped handing over packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Drained {
    Empty,
    /// It has had its share of this turn.
    Busy,
    /// The sink is full. The packet stays where it is.
    Blocked,
}
