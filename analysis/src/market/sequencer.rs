//! Puts one channel's datagrams in the order that they were sent, each once.
//!
//! While a number is missing, all that follows waits for it, on every port, as long as a gap stays
//! open. So reordering changes no book, and nor does where an object ends.

use std::collections::VecDeque;

use dz_wire::sequence::WINDOW;
use dz_wire::{PortRole, StampKind};
use serde::{Deserialize, Serialize};

use crate::loss::GAP_OPEN_NS;

/// Gaps that are remembered, to tell a late arrival from a duplicate.
const GAPS_MAX: usize = 64;
/// How far back in the queue a number that was out of order looks for its place.
const SEARCH_MAX: usize = 4096;

/// What is known of a datagram besides its messages.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Arrival {
    pub recv_ns: u64,
    pub send_ns: u64,
    pub stamp_kind: StampKind,
    pub role: PortRole,
    pub dst_port: u16,
    pub seq: u64,
    pub reset_count: u8,
    /// Among the arrivals of its object.
    pub index: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Waiting {
    Datagram(Arrival, #[serde(with = "serde_bytes")] Vec<u8>),
    /// With when it began.
    Blind(u64),
}

/// Where a datagram stands in its series.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Next,
    /// These numbers before it are missing.
    After(u64, u64),
    /// The first that is seen of its port, so whatever came before is unknown.
    First,
    NewEra,
    Late,
    Duplicate,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Counter {
    /// `None` until it is known.
    next: Option<u64>,
    send_ns: u64,
    /// The previous datagram had an old number and a new send time.
    went_back: bool,
    gaps: VecDeque<(u64, u64)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Sequencer {
    /// The Reset Count, and the send time of the era's first datagram.
    era: Option<(u8, u64)>,
    /// By port role.
    counters: [Counter; 3],
    /// The publisher numbers all ports from one counter.
    pub shared: bool,
    pub queue: VecDeque<Waiting>,
    pub queued_bytes: usize,
}

impl Sequencer {
    #[inline]
    pub fn place(&self, it: &Arrival) -> Place {
        let Some((reset_count, began_ns)) = self.era else { return Place::First };
        if it.reset_count != reset_count {
            let straggles = it.send_ns < began_ns && began_ns - it.send_ns <= GAP_OPEN_NS;
            return if straggles { Place::Late } else { Place::NewEra };
        }
        let counter = &self.counters[it.role as usize];
        let next = if self.shared {
            self.counters.iter().filter_map(|it| it.next).max()
        } else {
            counter.next
        };
        let Some(next) = next else { return Place::First };
        if it.seq >= next {
            return if it.seq == next { Place::Next } else { Place::After(next, it.seq - 1) };
        }
        // A restart with no new Reset Count. Mistaking one costs certainty, and missing one truth.
        if it.send_ns > counter.send_ns
            && counter.next.is_some_and(|own| it.seq < own)
            && (counter.went_back || next - it.seq > WINDOW)
        {
            return Place::NewEra;
        }
        let was_missed = self
            .counters
            .iter()
            .filter(|other| self.shared || std::ptr::eq(*other, counter))
            .flat_map(|it| &it.gaps);
        if was_missed.into_iter().any(|(from, to)| (*from..=*to).contains(&it.seq)) {
            Place::Late
        } else {
            Place::Duplicate
        }
    }

    /// Whether to wait for what is missing before this datagram.
    pub fn must_wait(&self, it: &Arrival, now_ns: u64) -> bool {
        matches!(self.place(it), Place::After(..)) && now_ns.abs_diff(it.recv_ns) <= GAP_OPEN_NS
    }

    /// A new era's numbers start at 0.
    pub fn begin_era(&mut self, it: &Arrival) {
        self.era = Some((it.reset_count, it.send_ns));
        self.counters = std::array::from_fn(|_| Counter { next: Some(0), ..Default::default() });
    }

    #[inline]
    pub fn advance(&mut self, it: &Arrival, place: Place) {
        let reset_count = self.era.get_or_insert((it.reset_count, it.send_ns)).0;
        let counter = &mut self.counters[it.role as usize];
        match place {
            Place::Late | Place::Duplicate => {
                counter.went_back |= it.reset_count == reset_count
                    && it.send_ns > counter.send_ns
                    && place == Place::Duplicate;
                return;
            }
            Place::After(from, to) => counter.gaps.push_back((from, to)),
            Place::First => counter.gaps.extend(it.seq.checked_sub(1).map(|to| (0, to))),
            _ => {}
        }
        if counter.gaps.len() > GAPS_MAX {
            counter.gaps.pop_front();
        }
        (counter.next, counter.send_ns, counter.went_back) =
            (Some(it.seq.saturating_add(1)), it.send_ns, false);
    }

    /// Queues a datagram ahead of those that were numbered and sent after it.
    pub fn enqueue(&mut self, it: Arrival, payload: &[u8]) {
        let mut at = self.queue.len();
        for (index, waiting) in self.queue.iter().enumerate().rev().take(SEARCH_MAX) {
            let Waiting::Datagram(other, _) = waiting else { continue };
            let same_series =
                other.reset_count == it.reset_count && (self.shared || other.role == it.role);
            if !same_series {
                at = if other.reset_count != it.reset_count && other.send_ns > it.send_ns {
                    index
                } else {
                    at
                };
            } else if other.seq > it.seq
                && (other.send_ns >= it.send_ns || other.seq - it.seq < other.seq.min(WINDOW) / 2)
            {
                at = index;
            } else {
                break;
            }
        }
        // One that is just what the head waits for goes first, however long the queue is.
        let fills_head = self.place(&it) == Place::Next;
        let head_waits_for_it = matches!(self.queue.front(), Some(Waiting::Datagram(head, _)) if head.role == it.role && head.reset_count == it.reset_count && head.send_ns >= it.send_ns);
        self.queue.insert(
            if fills_head && head_waits_for_it { 0 } else { at },
            Waiting::Datagram(it, payload.into()),
        );
        self.queued_bytes += payload.len();
    }
}
