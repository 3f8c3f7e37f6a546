//! What a recorder is told to do, already validated.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use dz_storage::staging::FeedDirs;
use dz_storage::{Framing, ObjectHeader, RoleJoined};
use dz_wire::{Identity, PortRole, Protocol};
use serde::{Deserialize, Serialize};
use strum::Display;

#[derive(Clone, Debug)]
pub struct Settings {
    pub identity: Identity,
    pub feeds: Vec<FeedSettings>,
    pub capture: CaptureSettings,
    pub archive: ArchiveSettings,
    pub metrics_addr: SocketAddr,
    pub admin: AdminSettings,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FeedSettings {
    /// A line of a feed is a feed of its own here, named as in `cme@a`.
    pub spec: String,
    pub protocol: Protocol,
    pub group: Ipv4Addr,
    /// A device name, or in socket mode an address. Unset lets the routing table choose.
    pub interface: Option<String>,
    /// The NIC under a tunnel, if the route to the tunnel's remote end does not name it.
    pub underlay: Option<String>,
    /// In the order of [`PortRole::ALL`].
    pub ports: Vec<(PortRole, u16)>,
    pub expected_sources: Vec<Ipv4Addr>,
    pub expected_channel_ids: Vec<u8>,
}

impl FeedSettings {
    /// A feed with no expectations. `ports` are mktdata, refdata and snapshot, or the first of them.
    pub fn new(spec: &str, group: Ipv4Addr, interface: &str, ports: &[u16]) -> Self {
        Self {
            spec: spec.into(),
            protocol: Protocol::DOUBLEZERO,
            group,
            interface: Some(interface.into()),
            underlay: None,
            ports: PortRole::ALL.into_iter().zip(ports.iter().copied()).collect(),
            expected_sources: Vec::new(),
            expected_channel_ids: Vec::new(),
        }
    }

    pub(crate) fn object_header(&self, identity: &Identity, framing: Framing) -> ObjectHeader {
        let joined = |&(role, port)| RoleJoined {
            role,
            group: self.group,
            port,
            interface: self.interface.clone(),
            source: None,
        };
        let roles_joined = self.ports.iter().map(joined).collect();
        let (identity, feed) = (identity.clone(), self.spec.clone());
        ObjectHeader {
            identity,
            feed,
            protocol: self.protocol,
            framing,
            roles_joined,
            watches_host: true,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum CaptureMode {
    #[default]
    Afpacket,
    Socket,
}

impl CaptureMode {
    /// Until a device says otherwise.
    pub fn framing(self) -> Framing {
        match self {
            Self::Afpacket => Framing::Ethernet,
            Self::Socket => Framing::Socket,
        }
    }
}

#[derive(Clone, Debug)]
pub struct CaptureSettings {
    pub mode: CaptureMode,
    /// Of each ring, or of each socket's receive queue.
    pub buffer: u64,
    /// Empty means one actor, on a CPU of the recorder's choosing.
    pub cpus: Vec<usize>,
}

impl Default for CaptureSettings {
    fn default() -> Self {
        Self { mode: CaptureMode::default(), buffer: 64 << 20, cpus: Vec::new() }
    }
}

#[derive(Clone, Debug)]
pub struct ArchiveSettings {
    pub staging_dir: PathBuf,
    pub completed_dir: PathBuf,
    pub rotate_bytes: u64,
    pub rotate_interval: Duration,
    pub staging_max: u64,
    /// Empty means the allowed CPUs that capture leaves.
    pub cpus: Vec<usize>,
}

impl ArchiveSettings {
    pub fn dirs(&self, feed: &FeedSettings) -> FeedDirs {
        FeedDirs::new(&self.staging_dir, &self.completed_dir, &feed.spec)
    }
}

#[derive(Clone, Default)]
pub struct AdminSettings {
    /// Unset means the default address, which may be taken without stopping the recorder.
    pub listen_addr: Option<SocketAddr>,
    /// Without one, nothing that changes state is served.
    pub token: Option<String>,
}

impl AdminSettings {
    pub fn addr(&self) -> SocketAddr {
        self.listen_addr.unwrap_or((Ipv4Addr::LOCALHOST, 9102).into())
    }
}

impl std::fmt::Debug for AdminSettings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AdminSettings")
            .field("listen_addr", &self.listen_addr)
            .finish_non_exhaustive()
    }
}
