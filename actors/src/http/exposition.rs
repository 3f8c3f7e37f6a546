//! One scrape's worth of Prometheus text.
//!
//! Each scrape is written anew from the actors' plain counters. So no hot path touches a shared
//! one, and an evicted instance's series is simply gone.

use std::fmt::{Display, Write};
use std::rc::Rc;

use foldhash::HashMap;

use crate::health::Histogram;

pub(crate) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// As they stand between the braces. A series' many families share the text.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Labels(Rc<str>);

impl Labels {
    pub fn with(&self, key: &'static str, value: impl Display) -> Self {
        let mut text = format!("{}{}{key}=\"", self.0, if self.0.is_empty() { "" } else { "," });
        for character in value.to_string().chars() {
            match character {
                '\n' => text.push_str("\\n"),
                '\\' | '"' => text.extend(['\\', character]),
                _ => text.push(character),
            }
        }
        Self((text + "\"").into())
    }
}

/// A family's name without the prefix, and its help text.
pub(crate) type Family = (&'static str, &'static str);

enum Value {
    Counter(u64),
    Gauge(f64),
    Histogram(Box<Histogram>),
}

struct Written {
    family: Family,
    series: Vec<(Labels, Value)>,
    /// Into `series`.
    index: HashMap<Labels, usize>,
}

pub(crate) struct Exposition {
    prefix: &'static str,
    families: HashMap<&'static str, Written>,
}

impl Exposition {
    pub fn new(prefix: &'static str) -> Self {
        Self { prefix, families: HashMap::default() }
    }

    /// Adds to the series, so that several rings can each give their share.
    pub fn count(&mut self, family: Family, labels: &Labels, value: u64) {
        if let Value::Counter(count) = self.series(family, labels, Value::Counter(0)) {
            *count = count.saturating_add(value);
        }
    }

    pub fn gauge(&mut self, family: Family, labels: &Labels, value: f64) {
        *self.series(family, labels, Value::Gauge(0.0)) = Value::Gauge(value);
    }

    pub fn histogram(&mut self, family: Family, labels: &Labels, histogram: Histogram) {
        self.series(family, labels, Value::Histogram(Box::new(histogram)));
    }

    fn series(&mut self, family: Family, labels: &Labels, new: Value) -> &mut Value {
        let unwritten = || Written { family, series: Vec::new(), index: HashMap::default() };
        let Written { series, index, .. } = self.families.entry(family.0).or_insert_with(unwritten);
        let at = *index.entry(labels.clone()).or_insert_with(|| {
            series.push((labels.clone(), new));
            series.len() - 1
        });
        &mut series[at].1
    }

    pub fn render(self) -> String {
        let mut families = Vec::from_iter(self.families.into_values());
        families.sort_by_key(|it| it.family);
        // Growing would copy megabytes.
        let lines = families.iter().flat_map(|it| &it.series);
        let mut out = String::with_capacity(lines.map(|(labels, _)| labels.0.len() + 96).sum());
        for Written { family: (name, help), series, .. } in families {
            let name = format!("{}{name}", self.prefix);
            let kind = match series[0].1 {
                Value::Counter(_) => "counter",
                Value::Gauge(_) => "gauge",
                Value::Histogram(_) => "histogram",
            };
            let _ = writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}");
            for (labels, value) in series {
                match value {
                    Value::Counter(count) => line(&mut out, [&name, ""], &labels, count),
                    // Whole numbers print alike either way, and far faster as integers.
                    Value::Gauge(value) if value == f64::from(value as u32) => {
                        line(&mut out, [&name, ""], &labels, value as u32)
                    }
                    Value::Gauge(value) => line(&mut out, [&name, ""], &labels, value),
                    Value::Histogram(histogram) => buckets(&mut out, &name, &labels, &histogram),
                }
            }
            out.push('\n');
        }
        out
    }
}

fn line(out: &mut String, [name, suffix]: [&str; 2], labels: &Labels, value: impl Display) {
    out.extend([name, suffix, "{", &labels.0, "} "]);
    let _ = writeln!(out, "{value}");
}

fn buckets(out: &mut String, name: &str, labels: &Labels, histogram: &Histogram) {
    for (bound, count) in histogram.cumulative() {
        line(out, [name, "_bucket"], &labels.with("le", bound), count);
    }
    line(out, [name, "_bucket"], &labels.with("le", "+Inf"), histogram.count());
    line(out, [name, "_sum"], labels, histogram.sum_seconds());
    line(out, [name, "_count"], labels, histogram.count());
}

pub(crate) fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_add_up_the_last_gauge_stands_and_a_label_stays_text() {
        let (mut out, labels) =
            (Exposition::new("x_"), Labels::default().with("a", "\\\"\n").with("b", 1));
        for value in [2, 3] {
            out.gauge(("level", "A level."), &labels, f64::from(value) / 2.0);
            out.count(("events_total", "Events."), &labels, value as u64);
        }
        let expected = r#"# HELP x_events_total Events.
# TYPE x_events_total counter
x_events_total{a="\\\"\n",b="1"} 5

# HELP x_level A level.
# TYPE x_level gauge
x_level{a="\\\"\n",b="1"} 1.5

"#;
        assert_eq!(out.render(), expected);
    }
}
