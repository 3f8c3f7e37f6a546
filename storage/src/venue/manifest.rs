//! The JSON file beside each upstream-message object.

use dz_wire::{Identity, Loss, SegmentId, StampKind};
use serde::{Deserialize, Serialize};

use crate::manifest::Describes;
use crate::{Kind, Stem};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Connection {
    pub name: String,
    #[serde(with = "token")]
    pub recv_ts_kind: StampKind,
}

impl Connection {
    /// One whose messages are stamped by the program that reads them.
    pub fn stamped_by_us(name: &str) -> Self {
        Self { name: name.into(), recv_ts_kind: StampKind::ApplicationFallback }
    }
}

/// What the writer states of every object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub site: String,
    pub recorder: String,
    pub env: String,
    /// The same as the publisher's archive has, or the two do not race.
    pub feed: String,
    /// Names this point of view in a race.
    pub observation: String,
    pub connections: Vec<Connection>,
}

impl Header {
    /// The observation differs from that of a datagram recorder with the same names.
    pub fn new(
        feed: &str,
        site: &str,
        recorder: &str,
        env: &str,
        connections: Vec<Connection>,
    ) -> Self {
        let observation = format!("venue/{site}/{recorder}");
        let [feed, site, recorder, env] = [feed, site, recorder, env].map(String::from);
        Self { site, recorder, env, feed, observation, connections }
    }

    pub fn identity(&self) -> Identity {
        let Self { site, recorder, env, .. } = self.clone();
        Identity { site, recorder, env, ..Default::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub format_version: u16,
    #[serde(flatten)]
    pub header: Header,
    pub segment_seq: u64,
    /// The least and greatest receive time, in Unix nanoseconds.
    pub start_ns: u64,
    pub end_ns: u64,
    pub message_count: u64,
    pub object_key: String,
    /// Of the object as it is stored.
    pub sha256: String,
    pub byte_count: u64,
    /// Empty in the original recorder's, which also lack what follows.
    #[serde(default)]
    pub run_id: String,
    #[serde(default)]
    pub predecessor: Option<SegmentId>,
    /// Salvaged from a segment that was never closed, so messages may be missing after it.
    #[serde(default)]
    pub recovered: bool,
    /// All are before its first message, since a loss ends a segment.
    #[serde(default)]
    pub losses: Vec<Loss>,
}

impl Manifest {
    pub fn stem(&self) -> Stem {
        Stem { start_ns: self.start_ns, segment_seq: self.segment_seq, end_ns: self.end_ns }
    }
}

impl Describes for Manifest {
    const KIND: Kind = Kind::Upstream;

    fn place(&self) -> (Stem, SegmentId, Option<SegmentId>) {
        let id = SegmentId { run_id: self.run_id.clone(), segment_seq: self.segment_seq };
        (self.stem(), id, self.predecessor.clone())
    }

    fn losses_mut(&mut self) -> &mut Vec<Loss> {
        &mut self.losses
    }

    fn set_digest(&mut self, digest: (u64, String)) {
        (self.byte_count, self.sha256) = digest;
    }
}

mod token {
    use dz_wire::StampKind;
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(kind: &StampKind, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(kind)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<StampKind, D::Error> {
        let token = String::deserialize(from)?;
        token.parse().map_err(|_| Error::custom(format!("{token:?} is not a kind of stamp")))
    }
}
