//! The recorder's file.
//!
//! Fields are in the order that `config_hash` digests them. A key that the first recorder did not
//! have is left out of the hash while it is unset.

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use dz_actors::{
    AdminSettings, ArchiveSettings, CaptureMode, CaptureSettings, FeedSettings, Settings,
};
use dz_wire::{Identity, SECOND};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::document::{Document, read_secret};
use super::feed::{self, Feed};
use super::units::{Interval, Size};
use crate::logging::LogConfig;

const IDENTITY_MAX: usize = 255;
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
    /// Each feed, or each of its lines.
    #[serde(skip)]
    recorded: Vec<FeedSettings>,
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
        let (file, mut config): (_, Self) = Document::read(path)?;
        for (key, value) in
            [("site", &config.site), ("recorder", &config.recorder), ("env", &config.env)]
        {
            file.require(!value.trim().is_empty(), key, "is blank; give it a name")?;
            file.require(value.len() <= IDENTITY_MAX, key, "is over 255 bytes; shorten it")?;
        }
        config.recorded = feed::recorded(&config.feed, config.capture.mode, &file)?;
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
        let share = staging_max.0 / self.recorded.len() as u64;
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
        let Self { capture, archive, .. } = self;
        Ok(Settings {
            identity,
            feeds: self.recorded.clone(),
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
