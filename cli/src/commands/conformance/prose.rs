//! The report for a person, and the list of rules.

use std::collections::{BTreeMap, BTreeSet};

use dz_analysis::conformance::{Counts, Rule, Severity, Standing};
use dz_storage::format_time;
use strum::IntoEnumIterator;

use super::judged::Judged;
use crate::text::{counted, number, plain, table};

pub fn report(judged: &Judged, verbose: bool) -> String {
    let mut lines = vec![judged.headline(), judged.coverage()];
    let sites: BTreeSet<_> = judged.instances.iter().map(|(site, _)| site).collect();
    if sites.len() > 1 {
        lines.push(format!(
            "The counts add up {} sites, so a datagram counts once for each that has it.",
            sites.len()
        ));
    }
    if judged.left_out > 0 {
        lines
            .push(format!("Left out, as not asked for: {}.", counted(judged.left_out, "datagram")));
    }
    let ran = || judged.standings.iter().filter_map(|(rule, it)| Some((*rule, it.counts()?)));
    let suspected = ran().filter(|(_, it)| it.violation == 0 && it.suspected > 0);
    let suspected = suspected
        .map(|(rule, it)| (rule, format!("{}, not confirmed", counted(it.suspected, "suspicion"))));
    let violated =
        judged.violated().into_iter().map(|(rule, count)| (rule, counted(count, "violation")));
    for (rule, count) in violated.chain(suspected) {
        let spec = rule.spec();
        lines.push(format!("\n{} ({}): {count}", spec.id, spec.severity));
        lines.push(format!("  The rule: {}. See \"{}\" in the spec.", spec.meaning, spec.section));
        for (site, it, example) in judged.examples(rule) {
            let (time, seq) = (format_time(example.at.recv_ns), example.at.seq);
            let site = if sites.len() > 1 { format!(" at {}", plain(site)) } else { String::new() };
            lines.push(format!("  {time}{site}, {}, number {seq}:\n    {example}", it.instance));
        }
    }
    lines.push(format!("\n{}", judged.verified()));
    let shown = ran().filter(|(_, it)| verbose || it.unverifiable() > 0).map(|(rule, it)| {
        let why = it.doubts().map(|(why, _)| <&str>::from(why)).collect::<Vec<_>>().join(", ");
        let [pass, violation, unverifiable, na] =
            [it.pass, it.violation, it.unverifiable(), it.na].map(number);
        [rule.spec().id.into(), pass, violation, unverifiable, na, why]
    });
    let shown: Vec<_> = shown.collect();
    if !shown.is_empty() {
        lines.push(
            table(["rule", ">pass", ">violation", ">unverifiable", ">na", "because"], shown)
                .to_string(),
        );
    }
    let doubts = judged.total().doubts();
    lines.extend(doubts.map(|(why, _)| format!("  {}: {}", <&str>::from(why), why.meaning())));
    let mut idle = BTreeMap::<_, Vec<_>>::new();
    for (rule, standing) in &judged.standings {
        standing
            .why_not_run()
            .into_iter()
            .for_each(|why| idle.entry(why).or_default().push(rule.spec().id));
    }
    for (why, ids) in idle {
        let rows = ids.chunks(2).map(|pair| format!("\n  {}", pair.join(", ")));
        lines.push(format!("\nNot run, since {why}:{}", rows.collect::<String>()));
    }
    lines.join("\n") + "\n"
}

impl Judged {
    fn total(&self) -> Counts {
        let mut total = Counts::default();
        self.standings.values().filter_map(Standing::counts).for_each(|it| total.add(it));
        total
    }

    /// The answer, in a sentence.
    pub fn headline(&self) -> String {
        let violated = self.violated();
        let of =
            |severity| violated.iter().filter(|(rule, _)| rule.spec().severity == severity).count();
        let counts = [Severity::Must, Severity::Should, Severity::Info].map(|it| (it, of(it)));
        let counts = counts
            .iter()
            .filter(|(_, count)| *count > 0)
            .map(|(it, count)| format!("{count} {it}"));
        let suspected = self.total().suspected;
        let suspicions = counted(suspected, "suspicion");
        let broken = format!(
            "The publisher broke {}: {}.",
            counted(violated.len() as u64, "rule"),
            counts.collect::<Vec<_>>().join(", ")
        );
        match (violated.len(), suspected) {
            (0, 0) => "No violation was found.".into(),
            (0, _) => format!("{suspicions} could not be confirmed, and no violation was proved."),
            (_, 0) => broken,
            _ => format!("{broken} {suspicions} could not be confirmed."),
        }
    }

    /// What was judged, in a sentence.
    pub fn coverage(&self) -> String {
        let instances = || self.instances.iter().map(|(_, it)| it);
        let feeds: BTreeSet<_> =
            instances().map(|it| it.feed.map_or("no known feed", Into::into)).collect();
        let sources: BTreeSet<_> = instances().map(|it| it.instance.source_addr).collect();
        format!(
            "Judged {} of {}, from {} on {}.",
            counted(instances().map(|it| it.datagrams).sum(), "datagram"),
            feeds.into_iter().collect::<Vec<_>>().join(" and "),
            counted(sources.len() as u64, "publisher"),
            counted(self.instances.len() as u64, "channel instance"),
        )
    }

    /// How much could be decided, in two sentences.
    pub fn verified(&self) -> String {
        let (total, ran) =
            (self.total(), self.standings.values().filter_map(Standing::counts).count());
        let (decided, open) =
            (total.pass + total.violation, total.unverifiable() + total.suspected);
        // Rounded down, so that 100% means all.
        let tenths = 1000 * u128::from(decided) / u128::from(decided + open).max(1);
        format!(
            "{ran} of {} rules ran. Of {}, {}.{}% could be decided{}",
            self.standings.len(),
            counted(decided + open, "check"),
            tenths / 10,
            tenths % 10,
            if open == 0 { ".".into() } else { format!(" and {} could not.", number(open)) },
        )
    }
}

/// As the manual has them.
pub fn rules() -> String {
    let row = |rule: Rule| {
        let it = rule.spec();
        let feeds = if it.feeds.is_empty() {
            "all".into()
        } else {
            it.feed_names().collect::<Vec<_>>().join(", ")
        };
        format!("| `{}` | {} | {feeds} | {} | {} |\n", it.id, it.severity, it.meaning, it.section)
    };
    let head = "| Rule | Severity | Feeds | Holds when | Spec section |\n|---|---|---|---|---|\n";
    head.to_owned() + &Rule::iter().map(row).collect::<String>()
}
