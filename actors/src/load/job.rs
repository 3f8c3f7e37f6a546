//! What a load is to do: derive rows, or judge the publisher.
//!
//! Each job has its own scanner, workers, poster, sink and ledger, so neither waits for the other.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use dz_analysis::MarketData;
use dz_analysis::conformance::{Judge, Options, RULE_SET_VERSION, Window};
use dz_query::{Opened, Unit};
use dz_runtime::wall_ns;
use dz_storage::{Manifest, ReadError, staging::Hold};
use dz_wire::Source;

use super::receipt::State;

#[derive(Clone, Debug)]
pub struct LoadSettings {
    pub site: String,
    pub recorder: String,
    pub objects_dir: PathBuf,
    /// Unset scans every directory.
    pub feeds: Option<Vec<String>>,
    /// Unset remembers nothing beyond this run.
    pub ledger: Option<PathBuf>,
    /// Unset makes one pass.
    pub poll_interval: Option<Duration>,
    pub max_objects_per_pass: usize,
    /// Objects to derive again although they are loaded.
    pub reload: Option<Hold>,
    /// By feed.
    pub market_data: BTreeMap<String, MarketData>,
    pub conformance: ConformanceSettings,
    pub metrics_addr: SocketAddr,
}

#[derive(Clone, Debug, Default)]
pub struct ConformanceSettings {
    pub feeds: BTreeMap<String, JudgedFeed>,
    pub ledger: PathBuf,
    pub max_objects_per_pass: usize,
}

#[derive(Clone, Debug)]
pub struct JudgedFeed {
    pub options: Options,
    /// Every rule that ran gets a row, and not only those that were violated.
    pub all_verdicts: bool,
}

/// With the settings of each feed that has any.
pub(super) enum Job {
    Derive(BTreeMap<String, MarketData>),
    Judge(BTreeMap<String, JudgedFeed>),
}

impl Job {
    pub fn takes(&self, feed: &str) -> bool {
        let Self::Judge(feeds) = self else { return true };
        feeds.contains_key(feed)
    }

    /// What is made of a feed besides the transport tables. A new one makes every object stale.
    pub fn recipe(&self, feed: &str) -> String {
        let recipe = match self {
            Self::Derive(feeds) => feeds.get(feed).map(|it| {
                let (magic, levels) = (it.magic.unwrap_or(0), it.snapshot_levels);
                format!("market_data magic={magic:#06x} snapshot_levels={levels}")
            }),
            Self::Judge(feeds) => feeds.get(feed).map(|it| {
                let options = serde_json::to_string(&it.options).expect("plain data");
                format!("{RULE_SET_VERSION} all_verdicts={} {options}", it.all_verdicts)
            }),
        };
        recipe.unwrap_or_default()
    }

    /// Another rule set's state means nothing to this one, which starts cold after it.
    pub fn can_resume(&self, feed: &str, recipe: &str) -> bool {
        matches!(self, Self::Derive(_)) || recipe == self.recipe(feed)
    }

    /// Writes an object's rows, and moves `state` past it. Returns how many datagrams were beyond
    /// a limit of the judge's.
    pub fn run(
        &self,
        state: &mut State,
        manifest: &Manifest,
        mut opened: Opened,
        unit: &mut Unit<'_>,
    ) -> Result<u64, ReadError> {
        let Manifest { feed, start_ns, end_ns, .. } = manifest;
        opened.file.decoder = std::mem::take(&mut state.decoder);
        let unjudged = match self {
            Self::Derive(feeds) => {
                state.deriver.set_market_data(feeds.get(feed).copied());
                unit.derive(&mut state.deriver, &mut opened)?;
                0
            }
            Self::Judge(feeds) => {
                let JudgedFeed { options, all_verdicts } = &feeds[feed];
                let judge = state.judge.get_or_insert_with(|| Judge::new(options.clone()));
                judge.open(&opened.opening);
                opened.file.drain(judge)?;
                let (judgement, span_ns) = (judge.take(), (*start_ns, *end_ns));
                let window = Window { origin: &opened.origin, feed, span_ns, run_ns: wall_ns() };
                judgement.rows(window, *all_verdicts).iter().for_each(|rows| unit.write(rows));
                judgement.refused
            }
        };
        state.decoder = opened.file.decoder;
        Ok(unjudged)
    }
}
