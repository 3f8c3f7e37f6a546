//! The JSON file beside each object.

use std::io;
use std::net::Ipv4Addr;
use std::path::Path;

use dz_wire::{ChannelInstance, DropScope, Identity, LinkHeaders, Loss, Protocol, SegmentId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Kind, RoleJoined, Stem, durable};

/// Of objects and manifests. The original recorder's have none, which reads as 0.
pub const FORMAT_VERSION: u32 = 2;

/// What publishing needs of either kind of manifest.
pub(crate) trait Describes: Serialize + DeserializeOwned {
    const KIND: Kind;

    /// The object's name, its segment, and the one before.
    fn place(&self) -> (Stem, SegmentId, Option<SegmentId>);

    fn losses_mut(&mut self) -> &mut Vec<Loss>;

    /// Takes the stored object's length and digest.
    fn set_digest(&mut self, digest: (u64, String));

    /// The names of the object and of this.
    fn names(&self) -> (String, String) {
        let stem = self.place().0;
        let object = Self::KIND.object_name(stem);
        let manifest = Self::KIND.manifest_name(stem, &object);
        (object, manifest)
    }
}

impl Describes for Manifest {
    const KIND: Kind = Kind::Datagrams;

    fn place(&self) -> (Stem, SegmentId, Option<SegmentId>) {
        (self.stem(), self.id(), self.predecessor.clone())
    }

    fn losses_mut(&mut self) -> &mut Vec<Loss> {
        &mut self.losses
    }

    fn set_digest(&mut self, digest: (u64, String)) {
        (self.byte_count, self.sha256) = digest;
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub site: String,
    pub recorder: String,
    pub env: String,
    pub feed: String,
    pub build_version: String,
    pub build_commit: String,
    pub config_hash: String,
    pub segment_seq: u64,
    /// The least and greatest receive time, in Unix nanoseconds. With no packets, the time that
    /// the object covers.
    pub start_ns: u64,
    pub end_ns: u64,
    /// Packet blocks: each IP fragment counts.
    pub datagram_count: u64,
    pub payload_byte_count: u64,
    pub object_key: String,
    /// Size and digest of the compressed object.
    pub byte_count: u64,
    pub sha256: String,
    pub instances: Vec<InstanceCoverage>,
    pub short_datagrams: u64,
    /// Datagrams of instances that did not fit in `instances`.
    pub instances_dropped: u64,
    pub capture_drop_total: u64,
    pub capture_drop_scope: DropScope,
    pub interface_drop_total: u64,
    pub roles_joined: Vec<RoleJoined>,
    pub link_headers: LinkHeaders,
    pub link_header_exceptions: u64,
    #[serde(default)]
    pub format_version: u32,
    #[serde(default)]
    pub run_id: String,
    #[serde(default)]
    pub predecessor: Option<SegmentId>,
    #[serde(default)]
    pub recovered: bool,
    #[serde(default)]
    pub losses: Vec<Loss>,
    /// See [`dz_wire::Section::watches_host`].
    #[serde(default)]
    pub watches_host: bool,
    /// Packets whose checksums are wrong. They count in `datagram_count` and nowhere else.
    #[serde(default)]
    pub corrupt_datagrams: u64,
    #[serde(default, skip_serializing_if = "Protocol::is_doublezero")]
    pub protocol: Protocol,
}

/// One channel instance's arrivals in one object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InstanceCoverage {
    pub source: Ipv4Addr,
    pub channel_id: u8,
    pub dst_port: u16,
    /// By arrival, not least and greatest.
    pub first_seq: u64,
    pub last_seq: u64,
    pub count: u64,
    pub reset_counts_seen: Vec<u8>,
}

impl InstanceCoverage {
    pub fn instance(&self) -> ChannelInstance {
        let (channel_id, dst_port) = (self.channel_id, self.dst_port);
        ChannelInstance { source_addr: self.source, channel_id, dst_port }
    }
}

impl Manifest {
    pub fn read(path: &Path) -> io::Result<Self> {
        durable::read_json(path)
    }

    pub fn stem(&self) -> Stem {
        Stem { start_ns: self.start_ns, segment_seq: self.segment_seq, end_ns: self.end_ns }
    }

    pub fn id(&self) -> SegmentId {
        SegmentId { run_id: self.run_id.clone(), segment_seq: self.segment_seq }
    }

    pub fn identity(&self) -> Identity {
        Identity {
            site: self.site.clone(),
            recorder: self.recorder.clone(),
            env: self.env.clone(),
            build_version: self.build_version.clone(),
            build_commit: self.build_commit.clone(),
            config_hash: self.config_hash.clone(),
        }
    }

    /// The time that the object speaks for, losses included.
    pub fn span_ns(&self) -> (u64, u64) {
        let widen =
            |(from, to): (u64, u64), loss: &Loss| (from.min(loss.from_ns), to.max(loss.to_ns));
        self.losses.iter().fold((self.start_ns, self.end_ns), widen)
    }
}
