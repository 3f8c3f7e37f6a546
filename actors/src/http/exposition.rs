//! One scrape's worth of Prometheus text.
//!
//! Each scrape fills a new registry from the actors' plain counters. So no hot path touches a
//! shared one, and an evicted instance's series is simply gone.

use std::collections::{BTreeMap, HashSet};

use metrics::{Key, Label, Level, Metadata, Recorder, SharedString};
use metrics_exporter_prometheus::formatting::{
    write_help_line, write_metric_line, write_type_line,
};
use metrics_exporter_prometheus::{LabelSet, PrometheusBuilder, PrometheusRecorder};

use crate::health::Histogram;

pub(crate) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
const METADATA: Metadata<'static> = Metadata::new(module_path!(), Level::INFO, None);

#[derive(Clone, Default)]
pub(crate) struct Labels(Vec<Label>);

impl Labels {
    pub fn with(&self, key: &'static str, value: impl ToString) -> Self {
        // The exporter takes a backslash before a quote or a backslash as an escape already made.
        let value: std::sync::Arc<str> = value.to_string().replace('\\', "\\\\").into();
        Self(self.0.iter().cloned().chain([Label::new(key, value)]).collect())
    }
}

/// A family's name without the prefix, and its help text.
pub(crate) type Family = (&'static str, &'static str);

pub(crate) struct Exposition {
    prefix: &'static str,
    recorder: PrometheusRecorder,
    described: HashSet<&'static str>,
    histograms: BTreeMap<Family, Vec<(Labels, Histogram)>>,
}

impl Exposition {
    pub fn new(prefix: &'static str) -> Self {
        let recorder = PrometheusBuilder::new().build_recorder();
        Self { prefix, recorder, described: HashSet::new(), histograms: BTreeMap::new() }
    }

    fn key(&mut self, (name, help): Family, labels: &Labels) -> Key {
        let full_name = format!("{}{name}", self.prefix);
        if self.described.insert(name) {
            // The exporter keeps one description for a name, whatever its type.
            self.recorder.describe_counter(
                full_name.clone().into(),
                None,
                SharedString::const_str(help),
            );
        }
        Key::from_parts(full_name, labels.0.clone())
    }

    /// Adds to the series, so that several rings can each give their share.
    pub fn count(&mut self, family: Family, labels: &Labels, value: u64) {
        let key = self.key(family, labels);
        self.recorder.register_counter(&key, &METADATA).increment(value);
    }

    pub fn gauge(&mut self, family: Family, labels: &Labels, value: f64) {
        let key = self.key(family, labels);
        self.recorder.register_gauge(&key, &METADATA).set(value);
    }

    pub fn histogram(&mut self, family: Family, labels: &Labels, histogram: Histogram) {
        self.histograms.entry(family).or_default().push((labels.clone(), histogram));
    }

    pub fn render(self) -> String {
        let mut out = self.recorder.handle().render();
        // The registry takes samples one at a time, and these are already in buckets.
        for ((name, help), series) in self.histograms {
            let name = format!("{}{name}", self.prefix);
            write_help_line(&mut out, &name, None, None, help);
            write_type_line(&mut out, &name, None, None, "histogram");
            for (labels, histogram) in series {
                let labels = LabelSet::from_key_and_global(
                    &Key::from_parts("", labels.0),
                    &Default::default(),
                );
                let mut line = |suffix, bound: Option<String>, value: String| {
                    write_metric_line(
                        &mut out,
                        &name,
                        Some(suffix),
                        &labels,
                        bound.map(|it| ("le", it)),
                        value,
                        None,
                    );
                };
                for (bound, count) in histogram.cumulative() {
                    line("bucket", Some(bound.to_string()), count.to_string());
                }
                line("bucket", Some("+Inf".into()), histogram.count().to_string());
                line("sum", None, histogram.sum_seconds().to_string());
                line("count", None, histogram.count().to_string());
            }
            out.push('\n');
        }
        out
    }
}

pub(crate) fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}
