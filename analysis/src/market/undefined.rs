//! What would be told of instruments whose definitions are awaited.

use std::collections::BTreeMap;

use dz_schemas::Uncertainty;
use dz_wire::SECOND;
use serde::{Deserialize, Serialize};

use super::arrival::Arrival;
use super::{Aftermath, Listed, TopOrigin};

/// Of one feed. Past this, all are told with what is known.
pub(super) const WAITING_MAX: usize = 1 << 19;
/// Ten definition cycles, at the length that the spec recommends.
const PATIENCE_NS: u64 = 300 * SECOND;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Telling {
    Event {
        /// A datagram's header, and the message.
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
        aftermath: Aftermath,
    },
    Top {
        origin: TopOrigin,
        state: Listed,
        /// The send time of the quote or the snapshot that the book was built on.
        based_ns: u64,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Waiting {
    pub arrival: Arrival,
    pub index: u8,
    /// The channel's, when it came.
    pub manifest_seq: Option<u16>,
    pub telling: Telling,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Undefined {
    /// By instrument, in order. An empty one has been waited for in vain, and is not again.
    by_id: BTreeMap<u32, Vec<Waiting>>,
    len: usize,
}

impl Undefined {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether something of this instrument should wait, given whether its definition is in doubt.
    #[inline]
    pub fn holds_back(&self, id: u32, is_in_doubt: bool) -> bool {
        (is_in_doubt || self.len > 0)
            && self.by_id.get(&id).map_or(is_in_doubt, |it| !it.is_empty())
    }

    pub fn add(&mut self, id: u32, it: Waiting) {
        self.by_id.entry(id).or_default().push(it);
        self.len += 1;
    }

    /// Removes the first ones, whose definition `is_known`.
    pub fn remove(&mut self, id: u32, is_known: impl Fn(&Arrival) -> bool) -> Vec<Waiting> {
        let mut known = self.by_id.remove(&id).unwrap_or_default();
        let count = known.iter().take_while(|it| is_known(&it.arrival)).count();
        let later = if count == 0 { std::mem::take(&mut known) } else { known.split_off(count) };
        self.by_id.extend((!later.is_empty()).then_some((id, later)));
        self.len -= known.len();
        known
    }

    pub fn give_up_on(&mut self, id: u32) -> Vec<Waiting> {
        let all = self.remove(id, |_| true);
        self.by_id.insert(id, Vec::new());
        all
    }

    /// What was sent from `sent_ns` on had overtaken the news of this manifest.
    pub fn move_to(&mut self, manifest_seq: Option<u16>, sent_ns: u64) {
        for all in self.by_id.values_mut() {
            let later = all.iter_mut().rev().take_while(|it| it.arrival.send_ns >= sent_ns);
            later.for_each(|it| it.manifest_seq = manifest_seq);
        }
    }

    /// Each instrument that something waits for, and whether that has been for too long by `now_ns`.
    pub fn awaited(&self, now_ns: Option<u64>) -> Vec<(u32, bool)> {
        let is_overdue =
            |it: &Waiting| now_ns.is_none_or(|ns| ns.abs_diff(it.arrival.recv_ns) > PATIENCE_NS);
        let awaited = self.by_id.iter().take_while(|_| self.len > 0);
        awaited.filter_map(|(id, all)| Some((*id, is_overdue(all.first()?)))).collect()
    }

    /// The book that was built by `sent_ns` may be another listing's from `relisted_ns`.
    pub fn doubt_tops(&mut self, id: u32, sent_ns: u64, relisted_ns: u64) {
        for it in self.by_id.get_mut(&id).into_iter().flatten() {
            if let Telling::Top { state: (_, why @ Uncertainty::None, _), based_ns, .. } =
                &mut it.telling
                && *based_ns <= sent_ns
                && relisted_ns <= it.arrival.send_ns
            {
                *why = Uncertainty::Unconfirmed;
            }
        }
    }
}
