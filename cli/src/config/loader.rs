//! The loader's file.

use std::collections::{BTreeMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use dz_actors::load::LoadSettings;
use dz_analysis::MarketData;
use dz_storage::is_directory_name;
use dz_wire::Feed;
use serde::Deserialize;

use super::Document;
use super::destination::{ClickHouseConfig, Destination, FilesConfig, SECONDS_MAX};
use crate::logging::LogConfig;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LoaderConfig {
    loader: Loader,
    clickhouse: Option<ClickHouseConfig>,
    files: Option<FilesConfig>,
    metrics: Option<Metrics>,
    #[serde(default)]
    pub log: LogConfig,
    #[serde(default)]
    market_data: Vec<MarketDataFeed>,
    #[serde(default)]
    conformance: Vec<toml::Table>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Loader {
    site: String,
    recorder: String,
    objects_dir: PathBuf,
    feeds: Option<Vec<String>>,
    ledger: PathBuf,
    poll_interval: Option<u64>,
    #[serde(default)]
    max_objects_per_pass: usize,
    #[serde(rename = "conformance_max_objects_per_pass")]
    _conformance_max_objects_per_pass: Option<usize>,
    #[serde(rename = "conformance_ledger")]
    _conformance_ledger: Option<PathBuf>,
    #[serde(rename = "conformance_scratch")]
    _conformance_scratch: Option<PathBuf>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Metrics {
    listen_addr: Option<SocketAddr>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct MarketDataFeed {
    feed: String,
    magic: u16,
    #[serde(default)]
    persist_snapshot_levels: bool,
}

impl LoaderConfig {
    pub fn read(path: &Path) -> anyhow::Result<(Document, Self)> {
        Document::read(path)
    }

    pub fn destination(&self, file: &Document) -> anyhow::Result<Destination<'_>> {
        Destination::choose(file, &self.clickhouse, &self.files)
    }

    /// For a loader that watches.
    pub fn settings(&self, file: &Document) -> anyhow::Result<LoadSettings> {
        let Loader { site, recorder, objects_dir, feeds, ledger, max_objects_per_pass, .. } =
            &self.loader;
        let poll_interval = self.loader.poll_interval.unwrap_or(30);
        for (holds, key, why) in [
            (!site.trim().is_empty(), "loader.site", "is blank; give the recorder's".into()),
            (
                !recorder.trim().is_empty(),
                "loader.recorder",
                "is blank; give the recorder's".into(),
            ),
            (
                objects_dir.is_dir(),
                "loader.objects_dir",
                format!(
                    "{} is not a directory; give the recorder's archive.completed_dir",
                    objects_dir.display()
                ),
            ),
            (
                ledger.file_name().is_some() && !ledger.is_dir(),
                "loader.ledger",
                "must name a file".into(),
            ),
            (
                (1..=SECONDS_MAX).contains(&poll_interval),
                "loader.poll_interval",
                "must be from 1 second to a year".into(),
            ),
            (
                feeds.as_ref().is_none_or(|it| !it.is_empty()),
                "loader.feeds",
                "is empty; list feeds, or leave the key out to load all".into(),
            ),
            (
                self.conformance.is_empty(),
                "conformance",
                "is not judged by this release; remove the table".into(),
            ),
        ] {
            file.require(holds, key, why)?;
        }
        let mut seen = HashSet::new();
        for feed in feeds.iter().flatten() {
            file.require(
                is_directory_name(feed),
                "loader.feeds",
                format!("lists {feed:?}, which cannot name a feed's directory"),
            )?;
            file.require(seen.insert(feed), "loader.feeds", format!("lists {feed:?} twice"))?;
        }
        let mut market_data = BTreeMap::new();
        for (index, MarketDataFeed { feed, magic, persist_snapshot_levels }) in
            self.market_data.iter().enumerate()
        {
            let how = MarketData { magic: Some(*magic), snapshot_levels: *persist_snapshot_levels };
            for (holds, key, why) in [
                (is_directory_name(feed), "feed", format!("{feed:?} cannot be a feed's name")),
                (
                    feeds.as_ref().is_none_or(|it| it.contains(feed)),
                    "feed",
                    format!("{feed:?} is not in loader.feeds; add it there"),
                ),
                (
                    market_data.insert(feed.clone(), how).is_none(),
                    "feed",
                    format!("{feed:?} is listed twice"),
                ),
                (
                    Feed::from_magic(*magic).is_some(),
                    "magic",
                    format!(
                        "{magic:#06x} is no feed's; top-of-book's is 0x445A, market-by-price's 0x4442 and market-by-order's 0x4444"
                    ),
                ),
            ] {
                file.require(holds, &format!("market_data.{index}.{key}"), why)?;
            }
        }
        Ok(LoadSettings {
            market_data,
            site: site.clone(),
            recorder: recorder.clone(),
            objects_dir: objects_dir.clone(),
            feeds: feeds.clone(),
            ledger: Some(ledger.clone()),
            poll_interval: Some(Duration::from_secs(poll_interval)),
            max_objects_per_pass: *max_objects_per_pass,
            reload: None,
            metrics_addr: self
                .metrics
                .as_ref()
                .and_then(|it| it.listen_addr)
                .unwrap_or((Ipv4Addr::LOCALHOST, 9101).into()),
        })
    }
}
