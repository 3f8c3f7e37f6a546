//! Inline mode's own file. It is apart from the recorder's, so that it is no part of `config_hash`.

use std::path::{Path, PathBuf};

use dz_actors::inline::InlineSettings;
use dz_storage::durable::can_write_in;
use dz_wire::SECOND;
use serde::Deserialize;

use super::destination::{ClickHouseConfig, Destination, FilesConfig};
use super::document::Document;
use super::units::{Interval, Size};

const RING_MAX: usize = 1 << 24;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InlineConfig {
    inline: Inline,
    clickhouse: Option<ClickHouseConfig>,
    files: Option<FilesConfig>,
    #[serde(default)]
    market_data: Vec<toml::Table>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Inline {
    window_bytes: Option<Size>,
    window_interval: Option<Interval>,
    ring_datagrams: Option<usize>,
    spool_dir: PathBuf,
    spool_max: Option<Size>,
    ledger: PathBuf,
}

impl InlineConfig {
    pub fn read(path: &Path) -> anyhow::Result<(Document, Self)> {
        Document::read(path)
    }

    pub fn destination(&self, file: &Document) -> anyhow::Result<Destination<'_>> {
        Destination::choose(file, &self.clickhouse, &self.files)
    }

    pub fn settings(&self, file: &Document) -> anyhow::Result<InlineSettings> {
        if let Some(entry) = self.market_data.first() {
            let feed =
                entry.get("feed").map(|feed| format!(" for feed {feed}")).unwrap_or_default();
            let why = format!(
                "asks for event, instrument and book_top rows{feed}, which inline mode does not derive; remove [[market_data]], or use archive mode"
            );
            return Err(file.refuse("market_data", why));
        }
        let Inline { spool_dir, ledger, .. } = &self.inline;
        let settings = InlineSettings {
            window_bytes: self.inline.window_bytes.map_or(16 << 20, |it| it.0),
            window_interval: self
                .inline
                .window_interval
                .unwrap_or(Interval(10 * SECOND))
                .duration(),
            ring_datagrams: self.inline.ring_datagrams.unwrap_or(8192),
            spool_dir: spool_dir.clone(),
            spool_max: self.inline.spool_max.map_or(8 << 30, |it| it.0),
            ledger: ledger.clone(),
        };
        let ledger_dir = std::path::absolute(ledger)
            .ok()
            .and_then(|it| it.parent().map(PathBuf::from))
            .unwrap_or_default();
        let in_spool =
            std::path::absolute(spool_dir).is_ok_and(|spool| ledger_dir.starts_with(spool));
        for (holds, key, why) in [
            (settings.window_bytes > 0, "window_bytes", "must be above 0"),
            (!settings.window_interval.is_zero(), "window_interval", "must be above 0"),
            (
                (1..=RING_MAX).contains(&settings.ring_datagrams),
                "ring_datagrams",
                "must be from 1 to 16777216",
            ),
            (settings.spool_max > 0, "spool_max", "must be above 0"),
            (
                spool_dir.is_dir() && can_write_in(spool_dir),
                "spool_dir",
                "must be a directory that exists and that this user can write in",
            ),
            (!in_spool, "ledger", "is inside inline.spool_dir; put it elsewhere"),
            (
                ledger.file_name().is_some() && can_write_in(&ledger_dir),
                "ledger",
                "must name a file in a directory that this user can write in",
            ),
        ] {
            file.require(holds, &format!("inline.{key}"), why)?;
        }
        Ok(settings)
    }
}
