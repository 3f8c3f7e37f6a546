//! The recorder's file.
//!
//! Fields are in the order that `config_hash` digests them. A key that the first recorder did not
//! have is left out of the hash while it is unset.

use std::collections::{HashMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use dz_actors::{
    AdminSettings, ArchiveSettings, CaptureMode, CaptureSettings, FeedSettings, Settings,
};
use dz_storage::is_directory_name;
use dz_wire::{Identity, PortRole, SECOND};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::document::{Document, read_secret};
use super::units::{Interval, Size};
use crate::logging::LogConfig;

const FEEDS_MAX: usize = 256;
const IDENTITY_MAX: usize = 255;
/// Expected sources times expected channels: their series exist from the start.
const EXPECTED_MAX: usize = 4096;
/// The kernel sizes a ring in 32 bits.
const BUFFER_MAX: u64 = (4 << 30) - 1;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecorderConfig {
    site: String,
    recorder: String,
    env: String,
    #[serde(default)]
    feed: Vec<Feed>,
    #[serde(default)]
    capture: Capture,
    #[serde(default)]
    pub archive: Archive,
    #[serde(default)]
    pub health: Health,
    #[serde(default)]
    metrics: Metrics,
    admin: Option<Admin>,
    pub log: Option<LogConfig>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Feed {
    spec: String,
    multicast_group: Ipv4Addr,
    interface: Option<String>,
    mktdata_port: u16,
    refdata_port: u16,
    snapshot_port: Option<u16>,
    #[serde(default)]
    expected_sources: Vec<Ipv4Addr>,
    #[serde(default)]
    expected_channel_ids: Vec<u8>,
    underlay: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Capture {
    mode: CaptureMode,
    buffer: Size,
    cpus: Option<Vec<usize>>,
}

impl Default for Capture {
    fn default() -> Self {
        let CaptureSettings { mode, buffer, .. } = Default::default();
        Self { mode, buffer: Size(buffer), cpus: None }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Archive {
    pub staging_dir: PathBuf,
    pub completed_dir: PathBuf,
    rotate_bytes: Size,
    rotate_interval: Interval,
    compression: Compression,
    staging_max: Size,
    cpus: Option<Vec<usize>>,
}

impl Default for Archive {
    fn default() -> Self {
        Self {
            staging_dir: PathBuf::new(),
            completed_dir: PathBuf::new(),
            rotate_bytes: Size(256 << 20),
            rotate_interval: Interval(60 * SECOND),
            compression: Compression::Zstd,
            staging_max: Size(64 << 30),
            cpus: None,
        }
    }
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Compression {
    Zstd,
    Gzip,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Health {
    pub walk_messages: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Metrics {
    listen_addr: SocketAddr,
}

impl Default for Metrics {
    fn default() -> Self {
        Self { listen_addr: (Ipv4Addr::LOCALHOST, 9100).into() }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Admin {
    listen_addr: Option<SocketAddr>,
    token_file: Option<PathBuf>,
}

impl RecorderConfig {
    /// Checks all but the choice of mode, and touches nothing but the file.
    pub fn read(path: &Path) -> anyhow::Result<(Document, Self)> {
        let (file, config): (_, Self) = Document::read(path)?;
        for (key, value) in
            [("site", &config.site), ("recorder", &config.recorder), ("env", &config.env)]
        {
            file.require(!value.trim().is_empty(), key, "is blank; give it a name")?;
            file.require(value.len() <= IDENTITY_MAX, key, "is over 255 bytes; shorten it")?;
        }
        config.check_feeds(&file)?;
        file.require(
            config.capture.buffer.0 <= BUFFER_MAX,
            "capture.buffer",
            "must be under 4GiB",
        )?;
        for (key, cpus) in
            [("capture.cpus", &config.capture.cpus), ("archive.cpus", &config.archive.cpus)]
        {
            let Some(cpus) = cpus else { continue };
            file.require(!cpus.is_empty(), key, "is empty; list CPUs, or leave the key out")?;
            file.require(
                HashSet::<_>::from_iter(cpus).len() == cpus.len(),
                key,
                "lists a CPU twice",
            )?;
        }
        Ok((file, config))
    }

    fn check_feeds(&self, file: &Document) -> anyhow::Result<()> {
        file.require(!self.feed.is_empty(), "feed", "is missing; add a [[feed]] table")?;
        file.require(
            self.feed.len() <= FEEDS_MAX,
            "feed",
            "is given over 256 times; run several recorders",
        )?;
        let (mut specs, mut owners) = (HashSet::new(), HashMap::new());
        for (index, feed) in self.feed.iter().enumerate() {
            let Feed { spec, multicast_group: group, .. } = feed;
            let require = |holds, key: &str, why: String| {
                file.require(holds, &format!("feed.{index}.{key}"), why)
            };
            require(
                is_directory_name(spec),
                "spec",
                format!("{spec:?} cannot name a directory; use letters, digits, `.`, `_` and `-`"),
            )?;
            require(specs.insert(spec), "spec", format!("{spec:?} names two feeds; rename one"))?;
            require(
                group.is_multicast(),
                "multicast_group",
                format!("{group} of feed {spec} is not multicast (224.0.0.0 to 239.255.255.255)"),
            )?;
            for (role, port) in feed.ports() {
                let key = format!("{role}_port");
                require(
                    port != 0,
                    &key,
                    format!("of feed {spec} is 0; give the port that the publisher sends to"),
                )?;
                if let Some((other, role)) = owners.insert((group, port), (spec, role)) {
                    require(
                        false,
                        &key,
                        format!(
                            "{port} of feed {spec} is already the {role}_port of feed {other} on {group}; each needs its own"
                        ),
                    )?;
                }
            }
            let expected = feed.expected_sources.len() * feed.expected_channel_ids.len();
            require(
                expected <= EXPECTED_MAX,
                "expected_sources",
                format!(
                    "and expected_channel_ids of feed {spec} make over {EXPECTED_MAX} pairs; list fewer"
                ),
            )?;

            let is_address = |text: &String| text.parse::<Ipv4Addr>().is_ok();
            let names_a_device = feed.interface.as_ref().is_some_and(|it| !is_address(it));
            require(
                names_a_device || self.capture.mode == CaptureMode::Socket,
                "interface",
                format!(
                    "of feed {spec} must name a device, such as \"doublezero1\", while capture.mode is afpacket"
                ),
            )?;
            for (key, name) in [
                ("interface", feed.interface.as_ref().filter(|_| names_a_device)),
                ("underlay", feed.underlay.as_ref()),
            ] {
                let Some(name) = name else { continue };
                let forbidden =
                    |it: char| it.is_whitespace() || it.is_control() || "/:".contains(it);
                let mistyped_address = name.bytes().all(|it| it.is_ascii_digit() || it == b'.');
                let possible = name.len() < 16 && !name.contains(forbidden) && !mistyped_address;
                require(
                    possible,
                    key,
                    format!("{name:?} of feed {spec} cannot be a device's name; see `ip link`"),
                )?;
            }
        }
        Ok(())
    }

    /// The keys that only archive mode reads.
    pub fn check_archive(&self, file: &Document) -> anyhow::Result<()> {
        let Archive { staging_dir, completed_dir, rotate_bytes, staging_max, compression, .. } =
            &self.archive;
        for (key, dir) in
            [("archive.staging_dir", staging_dir), ("archive.completed_dir", completed_dir)]
        {
            let why =
                "is not set; archive mode needs both archive.staging_dir and archive.completed_dir";
            file.require(!dir.as_os_str().is_empty(), key, why)?;
        }
        file.require(
            staging_dir != completed_dir,
            "archive.completed_dir",
            "is the same as archive.staging_dir; choose another",
        )?;
        file.require(
            *compression == Compression::Zstd,
            "archive.compression",
            "cannot be gzip; set it to \"zstd\"",
        )?;
        let share = staging_max.0 / self.feed.len() as u64;
        file.require(
            share >= rotate_bytes.0,
            "archive.staging_max",
            format!("gives each feed {share} bytes, less than archive.rotate_bytes ({rotate_bytes}); raise it, or lower that"),
        )
    }

    /// Without the admin token, which [`Self::token`] reads.
    pub fn settings(&self) -> anyhow::Result<Settings> {
        let identity = Identity {
            site: self.site.clone(),
            recorder: self.recorder.clone(),
            env: self.env.clone(),
            build_version: crate::VERSION.into(),
            build_commit: crate::COMMIT.into(),
            config_hash: hex::encode(Sha256::digest(toml::to_string(self)?)),
        };
        let feed = |feed: &Feed| FeedSettings {
            spec: feed.spec.clone(),
            group: feed.multicast_group,
            interface: feed.interface.clone(),
            underlay: feed.underlay.clone(),
            ports: feed.ports().collect(),
            expected_sources: feed.expected_sources.clone(),
            expected_channel_ids: feed.expected_channel_ids.clone(),
        };
        let Self { capture, archive, .. } = self;
        Ok(Settings {
            identity,
            feeds: self.feed.iter().map(feed).collect(),
            capture: CaptureSettings {
                mode: capture.mode,
                buffer: capture.buffer.0,
                cpus: capture.cpus.clone().unwrap_or_default(),
            },
            archive: ArchiveSettings {
                staging_dir: archive.staging_dir.clone(),
                completed_dir: archive.completed_dir.clone(),
                rotate_bytes: archive.rotate_bytes.0,
                rotate_interval: archive.rotate_interval.duration(),
                staging_max: archive.staging_max.0,
                cpus: archive.cpus.clone().unwrap_or_default(),
            },
            metrics_addr: self.metrics.listen_addr,
            admin: AdminSettings {
                listen_addr: self.admin.as_ref().and_then(|it| it.listen_addr),
                token: None,
            },
        })
    }

    pub fn token(&self, file: &Document) -> anyhow::Result<Option<String>> {
        let Some(path) = self.admin.as_ref().and_then(|it| it.token_file.as_ref()) else {
            return Ok(None);
        };
        let key = "admin.token_file";
        let token = read_secret(path)
            .map_err(|error| file.refuse(key, format!("cannot be read: {error}")))?;
        let token = token.trim();
        let usable = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        file.require(
            usable,
            key,
            format!("{} must hold one word of printable ASCII", path.display()),
        )?;
        Ok(Some(token.into()))
    }
}

impl Feed {
    fn ports(&self) -> impl Iterator<Item = (PortRole, u16)> {
        let ports = [Some(self.mktdata_port), Some(self.refdata_port), self.snapshot_port];
        PortRole::ALL.into_iter().zip(ports.into_iter().flatten())
    }
}
