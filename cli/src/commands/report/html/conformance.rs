//! Whether the publisher kept to the spec, over the same datagrams.

use dz_analysis::conformance::{Judge, Options, Rule};
use dz_query::report::Part;
use dz_storage::{Window, format_micros};
use dz_wire::{Datagram, Note, Observer, Source};
use maud::{Markup, html};
use rayon::prelude::*;

use super::table::rows;
use crate::commands::conformance::Judged;
use crate::commands::inputs::Inputs;
use crate::commands::report::account::Report;
use crate::commands::report::tables::Table;
use crate::text::{counted, number};

struct Within(Window, Judge);

impl Observer for Within {
    #[inline]
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        if self.0.contains(datagram.recv_ns) {
            self.1.datagram(datagram);
        }
    }

    fn note(&mut self, note: &Note) {
        self.1.note(note);
    }
}

impl Report<'_> {
    /// Reads the window again, since a report without a page decodes no message.
    fn judge(&self, inputs: &Inputs) -> anyhow::Result<Judged> {
        let (window, parts) = (self.survey.window, Vec::from_iter(self.survey.parts()));
        self.problems.expect(
            parts.iter().flat_map(|it| &it.recording.inputs).filter(|it| it.overlaps(window)),
        );
        let judgements = parts.par_iter().map(|&Part { recording, .. }| {
            let finds_roles = inputs.stated_ports.is_empty() && recording.is_foreign();
            let mut within =
                Within(window, Judge::new(Options { finds_roles, ..Default::default() }));
            let files = recording.inputs.iter().filter(|it| it.overlaps(window));
            inputs.read_these(recording, files, self.problems, |_, opened| {
                within.1.open(&opened.opening);
                Ok(opened.file.drain(&mut within)?)
            })?;
            Ok((recording, within.1.finish()))
        });
        Ok(Judged::new(judgements.collect::<anyhow::Result<Vec<_>>>()?, &Options::default()))
    }

    pub(super) fn conformance(&self, inputs: &Inputs) -> anyhow::Result<Markup> {
        let judged = self.judge(inputs)?;
        let headings = ["rule", "severity", ">violations", "it holds when", "for example"];
        let table = Table::new("", headings, &judged.violated(), |&(rule, count): &(Rule, u64)| {
            let first = judged.examples(rule).first().map(|(site, it, example)| {
                let (time, seq) = (format_micros(example.at.recv_ns), example.at.seq);
                format!("{example}: number {seq} of {}, at {site}, {time}", it.instance)
            });
            let (spec, first) = (rule.spec(), first.unwrap_or_default());
            [spec.id.into(), spec.severity.to_string(), number(count), spec.meaning.into(), first]
        });
        Ok(html! { @if !judged.instances.is_empty() { section {
            h2 { "Conformance" }
            p { (judged.headline()) }
            p.note {
                (judged.coverage()) " " (judged.verified())
                @if judged.refused > 0 { " Past the limit on instances, " (counted(judged.refused, "datagram")) " went unjudged." }
                " " code { "dz-recorder conformance" } " gives every rule."
            }
            @if !table.rows.is_empty() { (rows(&table, &table.rows)) }
        } } })
    }
}
