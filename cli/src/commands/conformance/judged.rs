//! The findings of several recordings together.

use std::collections::BTreeMap;

use dz_analysis::conformance::{Example, InstanceFindings, Judgement, Options, Rule, Standing};
use dz_storage::Recording;

const EXAMPLES_SHOWN: usize = 3;

/// What was found in some recordings.
#[derive(Default)]
pub struct Judged {
    /// Each with its site.
    pub instances: Vec<(String, InstanceFindings)>,
    /// Every rule of the feeds that were seen.
    pub standings: BTreeMap<Rule, Standing>,
    /// Datagrams of instances beyond the limit.
    pub refused: u64,
    /// Datagrams that were not asked for, or are no feed's.
    pub left_out: u64,
}

impl Judged {
    pub fn new<'a>(
        judgements: impl IntoIterator<Item = (&'a Recording, Judgement)>,
        options: &Options,
    ) -> Self {
        let mut all = Self::default();
        for (recording, Judgement { instances, refused }) in judgements {
            all.instances
                .extend(instances.into_iter().map(|it| (recording.identity.site.clone(), it)));
            all.refused += refused;
        }
        all.standings = Judgement::standings(all.instances.iter().map(|(_, it)| it), options);
        all
    }

    /// With their counts, the gravest first.
    pub fn violated(&self) -> Vec<(Rule, u64)> {
        let ran =
            self.standings.iter().filter_map(|(rule, it)| Some((*rule, it.counts()?.violation)));
        let mut violated: Vec<_> = ran.filter(|(_, count)| *count > 0).collect();
        violated.sort_by_key(|(rule, count)| (rule.spec().severity, std::cmp::Reverse(*count)));
        violated
    }

    /// The earliest that were kept, each with its site and instance.
    pub fn examples(&self, rule: Rule) -> Vec<(&str, &InstanceFindings, &Example)> {
        let found = self
            .instances
            .iter()
            .filter_map(|(site, it)| Some((site, it, it.findings.get(&rule)?)));
        let mut all: Vec<_> = found
            .flat_map(|(site, it, found)| found.examples.iter().map(move |one| (&**site, it, one)))
            .collect();
        all.sort_by_key(|(.., example)| example.at.recv_ns);
        all.truncate(EXAMPLES_SHOWN);
        all
    }
}
