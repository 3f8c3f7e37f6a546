//! What differs in the load that judges the publisher instead of deriving rows.
//!
//! It has its own scanner, workers, poster, sink and ledger, so the transport rows never wait for it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::derive::{Opened, Unit};
use dz_analysis::conformance::{Judge, Options, RULE_SET_VERSION, Window};
use dz_runtime::wall_ns;
use dz_storage::{Manifest, ReadError};
use dz_wire::Source;

use super::LoadSettings;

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

impl LoadSettings {
    /// Of the judging load, if a feed is judged.
    pub(super) fn for_judging(&self) -> Option<Self> {
        let ConformanceSettings { feeds, ledger, max_objects_per_pass } = &self.conformance;
        (!feeds.is_empty()).then(|| Self {
            ledger: self.ledger.as_ref().map(|_| ledger.clone()),
            max_objects_per_pass: *max_objects_per_pass,
            ..self.clone()
        })
    }
}

impl JudgedFeed {
    /// When this changes, the retained objects are judged again.
    pub(super) fn recipe(&self) -> String {
        let options = serde_json::to_string(&self.options).expect("plain data");
        format!("{RULE_SET_VERSION} all_verdicts={} {options}", self.all_verdicts)
    }

    /// Writes the object's rows. Returns how many datagrams were beyond a limit.
    pub(super) fn judge(
        &self,
        judge: &mut Option<Judge>,
        manifest: &Manifest,
        opened: &mut Opened,
        unit: &mut Unit<'_>,
    ) -> Result<u64, ReadError> {
        let judge = judge.get_or_insert_with(|| Judge::new(self.options.clone()));
        judge.open(&opened.opening);
        opened.file.drain(judge)?;
        let (judgement, span_ns) = (judge.take(), (manifest.start_ns, manifest.end_ns));
        let window =
            Window { origin: &opened.origin, feed: &manifest.feed, span_ns, run_ns: wall_ns() };
        judgement.rows(window, self.all_verdicts).iter().for_each(|rows| unit.write(rows));
        Ok(judgement.refused)
    }
}
