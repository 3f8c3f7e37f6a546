//! Reads how far a channel had got, as version 1 of receipts and spools saved it.

use dz_sequence::{Numbering, Reorder, Resumed};
use dz_wire::PortRole;
use serde::Deserialize;

use super::arrival::{Arrival, Held};

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Sequencer {
    /// The Reset Count, and the send time of the era's first datagram.
    era: Option<(u8, u64)>,
    /// By port role.
    counters: [Counter; 3],
    queue: Vec<Waiting>,
}

#[derive(Clone, Debug, Deserialize)]
struct Counter {
    next: Option<u64>,
}

#[derive(Clone, Debug, Deserialize)]
enum Waiting {
    Datagram(Arrival, #[serde(with = "serde_bytes")] Vec<u8>),
    Blind(u64),
}

impl From<Sequencer> for Reorder<Held> {
    fn from(Sequencer { era, counters, queue }: Sequencer) -> Self {
        let Some((reset_count, began_ns)) = era else { return Self::default() };
        let roles = PortRole::ALL.into_iter().zip(counters);
        let next = roles.filter_map(|(role, counter)| Some((role, counter.next?)));
        let mut reorder = Self::resuming(reset_count.into(), Some(began_ns), next);
        for waiting in queue {
            match waiting {
                Waiting::Datagram(it, payload) => {
                    let numbering = Numbering {
                        port: it.dst_port,
                        role: it.role,
                        session: it.reset_count.into(),
                        seq: it.seq,
                        end: it.seq.saturating_add(1),
                        send_ns: Some(it.send_ns),
                    };
                    let (since_ns, bytes) = (it.recv_ns, payload.len());
                    reorder.resume(Resumed { numbering, since_ns, bytes, item: Held(it, payload) });
                }
                // Its place among the others is not known, so it stands both before and after them.
                Waiting::Blind(from_ns) => (0..=1).for_each(|slot| reorder.blind(slot, from_ns)),
            }
        }
        reorder
    }
}
