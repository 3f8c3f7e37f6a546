//! The loader's file.

use std::collections::{BTreeMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use dz_actors::load::{ConformanceSettings, JudgedFeed, LoadSettings};
use dz_analysis::MarketData;
use dz_analysis::conformance::Options;
use dz_storage::is_feed_directory;
use dz_wire::Feed;
use serde::Deserialize;

use super::destination::{ClickHouseConfig, Destination, FilesConfig, SECONDS_MAX};
use super::document::Document;
use super::judging::Judging;
use super::units::Interval;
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
    conformance: Vec<ConformanceFeed>,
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
    conformance_max_objects_per_pass: Option<usize>,
    conformance_ledger: Option<PathBuf>,
    conformance_scratch: Option<PathBuf>,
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

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct ConformanceFeed {
    feed: String,
    rule_set_feed: Option<String>,
    tool: Option<PathBuf>,
    rule_set_version: Option<String>,
    #[serde(default)]
    verdicts: Verdicts,
    reorder_window: Option<u16>,
    oracle_confirm_cycles: Option<NonZeroU32>,
    source_registry: Option<PathBuf>,
    expect_heartbeat: Option<Interval>,
    expect_manifest_cadence: Option<Interval>,
    expect_definition_cycle: Option<Interval>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Verdicts {
    #[default]
    Violations,
    All,
}

impl ConformanceFeed {
    /// `key` is the table's own.
    fn judged(&self, file: &Document, key: &str) -> anyhow::Result<JudgedFeed> {
        let refuse = |name, why: String| file.refuse(&format!("{key}.{name}"), why);
        let feed = self.rule_set_feed.as_deref().map(|it| Feed::from_str(it.trim())).transpose();
        let feed = feed.map_err(|why| refuse("rule_set_feed", format!("is {why}")))?;
        let judging = Judging {
            reorder_window: self.reorder_window,
            oracle_confirm_cycles: self.oracle_confirm_cycles,
            source_registry: self.source_registry.clone(),
            expect_heartbeat: self.expect_heartbeat.map(|it| it.0),
            expect_manifest_cadence: self.expect_manifest_cadence.map(|it| it.0),
            expect_definition_cycle: self.expect_definition_cycle.map(|it| it.0),
        };
        let options = judging
            .options()
            .map_err(|why| refuse("source_registry", format!("is unusable: {why:#}")))?;
        let options = Options { magic: feed.map(Feed::magic), ..options };
        Ok(JudgedFeed { options, all_verdicts: self.verdicts == Verdicts::All })
    }
}

fn names_a_file(path: &Path) -> bool {
    path.file_name().is_some() && !path.is_dir()
}

/// With links resolved, as far as the path exists.
fn resolved(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or(path.into());
    let real = path
        .ancestors()
        .find_map(|it| Some(it.canonicalize().ok()?.join(path.strip_prefix(it).ok()?)));
    real.unwrap_or(path)
}

impl LoaderConfig {
    /// Whether a key asks for the original's external checker.
    pub fn names_a_tool(&self) -> bool {
        let names = |it: &ConformanceFeed| it.tool.is_some() || it.rule_set_version.is_some();
        self.conformance.iter().any(|it| names(it) || self.loader.conformance_scratch.is_some())
    }

    /// Of the `feed` key of a table that can stand once for each feed.
    fn check_feed(
        &self,
        file: &Document,
        key: &str,
        feed: &String,
        is_new: bool,
    ) -> anyhow::Result<()> {
        let (key, is_scanned) =
            (format!("{key}.feed"), self.loader.feeds.as_ref().is_none_or(|it| it.contains(feed)));
        file.require(is_feed_directory(feed), &key, format!("{feed:?} cannot be a feed's name"))?;
        file.require(is_scanned, &key, format!("{feed:?} is not in loader.feeds; add it there"))?;
        file.require(is_new, &key, format!("{feed:?} is listed twice"))
    }

    fn conformance(&self, file: &Document) -> anyhow::Result<ConformanceSettings> {
        let (loader, mut feeds) = (&self.loader, BTreeMap::new());
        for (index, it) in self.conformance.iter().enumerate() {
            let key = format!("conformance.{index}");
            let is_new = feeds.insert(it.feed.clone(), it.judged(file, &key)?).is_none();
            self.check_feed(file, &key, &it.feed, is_new)?;
        }
        let beside = || loader.ledger.with_added_extension("conformance");
        let ledger = loader.conformance_ledger.clone().unwrap_or_else(beside);
        if !feeds.is_empty() {
            let require = |holds, why| file.require(holds, "loader.conformance_ledger", why);
            require(names_a_file(&ledger), "must name a file")?;
            let is_own = resolved(&ledger) != resolved(&loader.ledger);
            require(is_own, "is loader.ledger too; give it a file of its own")?;
            let is_inside = resolved(&ledger).starts_with(resolved(&loader.objects_dir));
            let why = "is inside loader.objects_dir, which is the recorder's; put it beside loader.ledger";
            require(!is_inside || loader.conformance_ledger.is_none(), why)?;
        }
        let max_objects_per_pass =
            loader.conformance_max_objects_per_pass.unwrap_or(loader.max_objects_per_pass);
        Ok(ConformanceSettings { feeds, ledger, max_objects_per_pass })
    }

    pub fn destination(&self, file: &Document) -> anyhow::Result<Destination<'_>> {
        Destination::choose(file, &self.clickhouse, &self.files)
    }

    /// For a loader that watches.
    pub fn settings(&self, file: &Document) -> anyhow::Result<LoadSettings> {
        let Loader { site, recorder, objects_dir, feeds, ledger, max_objects_per_pass, .. } =
            &self.loader;
        let poll_interval = self.loader.poll_interval.unwrap_or(30);
        let require = |holds, key, why: &str| file.require(holds, &format!("loader.{key}"), why);
        require(!site.trim().is_empty(), "site", "is blank; give the recorder's")?;
        require(!recorder.trim().is_empty(), "recorder", "is blank; give the recorder's")?;
        let dir = objects_dir.display();
        let why = format!("{dir} is not a directory; give the recorder's archive.completed_dir");
        require(objects_dir.is_dir(), "objects_dir", &why)?;
        require(names_a_file(ledger), "ledger", "must name a file")?;
        let is_in_range = (1..=SECONDS_MAX).contains(&poll_interval);
        require(is_in_range, "poll_interval", "must be from 1 second to a year")?;
        let why = "is empty; list feeds, or leave the key out to load all";
        require(feeds.as_ref().is_none_or(|it| !it.is_empty()), "feeds", why)?;
        let mut seen = HashSet::new();
        for feed in feeds.iter().flatten() {
            let why = format!("lists {feed:?}, which cannot name a feed's directory");
            require(is_feed_directory(feed), "feeds", &why)?;
            require(seen.insert(feed), "feeds", &format!("lists {feed:?} twice"))?;
        }
        let mut market_data = BTreeMap::new();
        for (index, MarketDataFeed { feed, magic, persist_snapshot_levels }) in
            self.market_data.iter().enumerate()
        {
            let how = MarketData { magic: Some(*magic), snapshot_levels: *persist_snapshot_levels };
            let key = format!("market_data.{index}");
            self.check_feed(file, &key, feed, market_data.insert(feed.clone(), how).is_none())?;
            file.require(Feed::from_magic(*magic).is_some(), &format!("{key}.magic"), format!(
                "{magic:#06x} is no feed's; top-of-book's is 0x445A, market-by-price's 0x4442 and market-by-order's 0x4444"
            ))?;
        }
        let metrics_addr = self.metrics.as_ref().and_then(|it| it.listen_addr);
        Ok(LoadSettings {
            market_data,
            conformance: self.conformance(file)?,
            site: site.clone(),
            recorder: recorder.clone(),
            objects_dir: objects_dir.clone(),
            feeds: feeds.clone(),
            ledger: Some(ledger.clone()),
            poll_interval: Some(Duration::from_secs(poll_interval)),
            max_objects_per_pass: *max_objects_per_pass,
            reload: None,
            metrics_addr: metrics_addr.unwrap_or((Ipv4Addr::LOCALHOST, 9101).into()),
        })
    }
}
