//! The report's tables, as text that the terminal and the page each lay out.

use std::cmp::Reverse;

use dz_analysis::incident::Standing;
use dz_query::report::{LineSet, Part};
use dz_storage::format_micros;

use super::account::Report;
use crate::text::{bit_rate, counted, duration, number, series};

/// Rows that are ever shown.
const ROWS_MAX: usize = 200;

pub struct Table {
    pub title: String,
    /// One that starts with `>` is of a column of numbers.
    pub headings: Vec<&'static str>,
    /// Those that matter most come first.
    pub rows: Vec<Vec<String>>,
    /// With those that were left out.
    pub total: u64,
}

impl Table {
    pub fn new<T, const N: usize>(
        title: impl Into<String>,
        headings: [&'static str; N],
        items: &[T],
        row: impl Fn(&T) -> [String; N],
    ) -> Self {
        let rows = items.iter().take(ROWS_MAX).map(|it| row(it).into()).collect();
        Self { title: title.into(), headings: headings.into(), rows, total: items.len() as u64 }
    }

    /// Its title when only `shown` rows are.
    pub fn caption(&self, shown: usize) -> String {
        match shown as u64 {
            all if all >= self.total => self.title.clone(),
            _ => format!("{}, {shown} of {} (--json lists all)", self.title, number(self.total)),
        }
    }
}

pub const INSTANCE: &str = "source/channel:port";

fn latency(ns: Option<i64>) -> String {
    ns.map_or("-".into(), duration)
}

impl Report<'_> {
    fn name(&self, vantage: usize) -> String {
        self.survey.name(vantage).into()
    }

    pub(super) fn gap_table(&self) -> Table {
        let headings = ["after", "site", INSTANCE, "numbers", ">missing", "verdict", "evidence"];
        let counts = if self.unit() == "message" { ", in messages" } else { "" };
        let table =
            Table::new(format!("Gaps{counts}, longest first"), headings, self.worst(), |gap| {
                let row = &gap.row;
                [
                    format_micros(row.before_ts.0),
                    self.name(gap.vantage),
                    self.label((row.instance(), row.group_addr)),
                    format!("{}-{}", row.missing_from, row.missing_to),
                    number(row.missing_count),
                    row.verdict.to_string(),
                    self.evidence(gap),
                ]
            });
        Table { total: self.missing().gaps, ..table }
    }

    pub(super) fn instance_table(&self) -> Table {
        let parts = self.survey.parts();
        let mut all: Vec<_> = parts
            .flat_map(|part| part.reading.instances.iter().map(move |it| (part.vantage, it)))
            .filter(|(_, (_, it))| it.is_present())
            .collect();
        all.sort_by_key(|(_, (_, it))| {
            Reverse((it.missing, it.duplicates + it.reordered + it.late))
        });
        let shared = all.iter().any(|(_, (_, it))| it.shared_counter);
        let note = if shared { " (* shares one counter, so its gaps are listed once)" } else { "" };
        let headings = [
            "site",
            "feed",
            INSTANCE,
            ">datagrams",
            ">missing",
            ">duplicates",
            ">reordered",
            ">eras",
        ];
        Table::new(format!("Channel instances{note}"), headings, &all, |(vantage, (key, it))| {
            [
                self.name(*vantage),
                key.0.to_string(),
                self.label(key.1) + if it.shared_counter { "*" } else { "" },
                number(it.datagrams),
                number(it.missing),
                number(it.duplicates),
                number(it.reordered + it.late),
                number(it.eras),
            ]
        })
    }

    pub(super) fn rate_table(&self) -> Table {
        let mut parts: Vec<_> =
            self.survey.parts().filter(|it| it.reading.span_ns.is_some()).collect();
        parts.sort_by_key(|it| Reverse(it.reading.traffic.peak_millisecond.datagrams));
        let headings = ["site", "feed", ">in 1 ms", ">payload", "at", ">in 1 s", ">payload"];
        Table::new("Peak rates, in datagrams", headings, &parts, |part| {
            let traffic = &part.reading.traffic;
            let (millisecond, second) = (traffic.peak_millisecond, traffic.peak_second);
            [
                self.name(part.vantage),
                series(part.feeds()),
                number(millisecond.datagrams),
                bit_rate(millisecond.bytes as f64 * 1e3),
                format_micros(millisecond.at_ns),
                number(second.datagrams),
                bit_rate(second.bytes as f64),
            ]
        })
    }

    pub(super) fn latency_table(&self) -> Table {
        let mut all: Vec<_> = (self.survey.parts())
            .flat_map(|part| part.reading.traffic.latency.iter().map(move |it| (part, it)))
            .filter(|(_, (_, distribution))| distribution.count() > 0)
            .collect();
        all.sort_by_cached_key(|(_, (_, distribution))| Reverse(distribution.quantile(0.99)));
        let headings = ["site", "feed", "source", ">min", ">p50", ">p99", ">p99.9", ">max"];
        Table::new(
            "Latency, from send to receive",
            headings,
            &all,
            |(part, (source, distribution))| {
                let [a, b, c, d, e] =
                    [0.0, 0.5, 0.99, 0.999, 1.0].map(|it| latency(distribution.quantile(it)));
                let source =
                    if source.is_unspecified() { "others".into() } else { source.to_string() };
                [self.name(part.vantage), series(part.feeds()), source, a, b, c, d, e]
            },
        )
    }

    pub(super) fn race_table(&self) -> Table {
        let race = &self.survey.race;
        let mut all: Vec<_> =
            race.standings.iter().enumerate().filter(|_| race.compared > 0).collect();
        all.sort_by_key(|(_, it)| Reverse(it.lead.count()));
        let title = format!("Who was first, of {} compared", counted(race.compared, "datagram"));
        let headings = ["site", ">first", ">share", ">tied", ">lead p50", ">p99", ">max"];
        Table::new(title, headings, &all, |(vantage, Standing { lead, ties })| {
            let share = format!("{:.1}%", 100.0 * lead.count() as f64 / race.compared as f64);
            let [a, b, c] = [0.5, 0.99, 1.0].map(|it| latency(lead.quantile(it)));
            [self.name(*vantage), number(lead.count()), share, number(*ties), a, b, c]
        })
    }

    pub(super) fn line_table(&self) -> Table {
        let mut sets = Vec::from_iter(&self.line_sets);
        let missing = |set: &LineSet<'_>| set.lines.iter().map(|it| it.instance.missing).max();
        sets.sort_by_key(|it| Reverse((it.missing_after_arbitration, missing(it))));
        let all = Vec::from_iter(
            sets.into_iter().flat_map(|set| set.lines.iter().map(move |it| (set, it))),
        );
        let headings = [
            "site",
            INSTANCE,
            ">missing",
            ">on every line",
            ">first",
            ">tied",
            ">lead p50",
            ">p99",
            ">max",
        ];
        Table::new("Lines", headings, &all, |(set, line)| {
            let none = Standing::default();
            let Standing { lead, ties } = line.standing.unwrap_or(&none);
            let [a, b, c] = [0.5, 0.99, 1.0].map(|it| latency(lead.quantile(it)));
            let [missing, left, first, tied] =
                [line.instance.missing, set.missing_after_arbitration, lead.count(), *ties]
                    .map(number);
            [self.name(set.vantage), self.label(line.stream), missing, left, first, tied, a, b, c]
        })
    }

    pub(super) fn blind_table(&self) -> Table {
        let spans = |part: Part<'_>| part.reading.blind.clone();
        let mut all: Vec<_> = (self.survey.parts())
            .flat_map(|part| spans(part).into_iter().map(move |span| (part, span)))
            .collect();
        all.sort_by_key(|(_, (from_ns, to_ns))| Reverse(to_ns - from_ns));
        let headings = ["site", "feed", ">for", "from"];
        Table::new("Blind intervals", headings, &all, |(part, (from_ns, to_ns))| {
            let length = duration(to_ns - from_ns);
            [self.name(part.vantage), series(part.feeds()), length, format_micros(*from_ns)]
        })
    }

    pub(super) fn silence_table(&self) -> Table {
        let headings = ["site", INSTANCE, ">for", "from", "though heard at"];
        Table::new("Silent channels", headings, &self.silences, |it| {
            let (from_ns, to_ns) = it.span_ns;
            let other = it.heard_at.map(|it| self.name(it)).unwrap_or_default();
            let length = duration(to_ns - from_ns);
            [
                self.name(it.part.vantage),
                self.label(it.stream),
                length,
                format_micros(from_ns),
                other,
            ]
        })
    }

    pub(super) fn era_table(&self) -> Table {
        let mut all: Vec<_> = (self.survey.parts())
            .flat_map(|part| part.reading.restarts.iter().map(move |era| (part.vantage, era)))
            .collect();
        all.sort_by_key(|(_, era)| era.anchor_ts);
        let headings = ["site", INSTANCE, "at", ">with Reset Count", ">from number"];
        let table = Table::new("New eras", headings, &all, |(vantage, era)| {
            [
                self.name(*vantage),
                self.label((era.instance(), era.group_addr)),
                format_micros(era.anchor_ts.0),
                era.reset_count.to_string(),
                era.anchor_seq.to_string(),
            ]
        });
        let later = |it: &dz_query::report::Instance| it.eras.saturating_sub(1);
        Table { total: self.survey.total(|it| it.instances.values().map(later).sum()), ..table }
    }
}
