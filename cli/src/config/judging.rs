//! What the rules can be told, on the command line and in the loader's file.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use dz_analysis::conformance::Options;

use super::document::read_text;
use super::units::Interval;

/// Durations are nanoseconds, and 0 is the same as none.
#[derive(clap::Args, Default)]
pub struct Judging {
    /// Wait for a missing datagram until at least this many more have come [default: 8]
    #[arg(long, value_name = "DATAGRAMS")]
    pub reorder_window: Option<u16>,
    /// Snapshots running that a market-by-order book must differ from [default: 2]
    #[arg(long, value_name = "COUNT")]
    pub oracle_confirm_cycles: Option<NonZeroU32>,
    /// The permitted source ids, as JSON [default: {"ranges": [[1, 1023]]}]
    #[arg(long, value_name = "FILE")]
    pub source_registry: Option<PathBuf>,
    /// The longest silence on a mktdata port, such as 1s
    #[arg(long, value_name = "DURATION", value_parser = nanoseconds)]
    pub expect_heartbeat: Option<u64>,
    /// The longest time between manifest summaries
    #[arg(long, value_name = "DURATION", value_parser = nanoseconds)]
    pub expect_manifest_cadence: Option<u64>,
    /// The time within which every definition is repeated
    #[arg(long, value_name = "DURATION", value_parser = nanoseconds)]
    pub expect_definition_cycle: Option<u64>,
}

fn nanoseconds(text: &str) -> Result<u64, String> {
    text.parse().map(|Interval(ns)| ns)
}

impl Judging {
    pub fn options(&self) -> anyhow::Result<Options> {
        let (default, set) = (Options::default(), |ns: Option<u64>| ns.filter(|it| *it > 0));
        Ok(Options {
            reorder_window: self.reorder_window.map_or(default.reorder_window, Into::into),
            confirm_cycles: self.oracle_confirm_cycles.map_or(default.confirm_cycles, Into::into),
            source_ids: self.source_registry.as_deref().map_or(Ok(default.source_ids), ranges)?,
            heartbeat_ns: set(self.expect_heartbeat),
            manifest_cadence_ns: set(self.expect_manifest_cadence),
            definition_cycle_ns: set(self.expect_definition_cycle),
            ..default
        })
    }
}

fn ranges(path: &Path) -> anyhow::Result<Vec<(u16, u16)>> {
    #[derive(serde::Deserialize)]
    struct Registry {
        ranges: Vec<(u16, u16)>,
    }
    let hint = || format!(r#"{}: write it as {{"ranges": [[1, 1023]]}}"#, path.display());
    let Registry { ranges } =
        serde_json::from_str(read_text(path)?.trim_start_matches('\u{FEFF}')).with_context(hint)?;
    ensure!(
        !ranges.is_empty() && ranges.iter().all(|(from, to)| from <= to),
        "{}: give at least one range, each with its lower end first",
        path.display()
    );
    Ok(ranges)
}
