//! What is carried from one of a feed's objects to the next.

use dz_analysis::Deriver;
use dz_analysis::conformance::Judge;
use dz_query::plan::Current;
use dz_schemas::Rows;
use dz_storage::Decoder;
use dz_wire::SegmentId;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct State {
    pub deriver: Deriver,
    pub decoder: Decoder,
    /// In the judging load, which leaves the deriver idle.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub judge: Option<Judge>,
}

impl State {
    pub fn last_segment(&self) -> Option<&SegmentId> {
        self.judge.as_ref().map_or(self.deriver.last_segment(), Judge::last_segment)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Receipt {
    pub state: State,
    /// What would retract the unit's rows, since the loader's account cannot read them.
    pub keys: Vec<Rows>,
}

/// The receipt of a tail that may have been posted.
pub(super) struct Tail {
    pub name: String,
    pub keys: Vec<Rows>,
}

impl Tail {
    pub fn prefix(feed: &str) -> String {
        format!("tail-{}-", short_digest(feed))
    }
}

/// Where a feed's derivation stands. All of it can be read again from the receipts.
#[derive(Default)]
pub(super) struct Cursor {
    pub state: State,
    /// Of the state. Empty before the first object.
    pub digest: String,
    pub current: Current,
    /// `None` until they are read.
    pub tails: Option<Vec<Tail>>,
    /// Objects that were gone when their turn came, since the last that was derived.
    pub counted_gone: u64,
}

pub(super) fn short_digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(&Sha256::digest(bytes)[..12])
}
