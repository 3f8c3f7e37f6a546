//! The report as one page, with no script and nothing fetched.
//!
//! All text goes through `maud`, which escapes it. Only the style sheet does not.

mod axis;
mod conformance;
mod plot;
mod table;
mod timeline;

use std::io::Read;
use std::path::Path;

use anyhow::ensure;
use dz_query::report::Part;
use dz_storage::{Listed, durable, format_micros, pipes};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use rayon::prelude::*;

use super::account::{Finding, Report};
use crate::commands::inputs::{Inputs, replace_file};
use crate::text::{counted, number, plain};
use table::{UNFOLDED_MAX, chip, folded, grid, section};

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";
/// An earlier page may be replaced. Anything else is most likely an input, given by mistake.
pub fn check_path(path: &Path) -> anyhow::Result<()> {
    let mut start = Vec::new();
    if path.is_file() {
        fs_err::File::open(path)?.take(DOCTYPE.0.len() as u64).read_to_end(&mut start)?;
    }
    let is_named_a_page = path.extension().is_some_and(|it| it == "html" || it == "htm");
    ensure!(
        start.is_empty() || is_named_a_page || start == DOCTYPE.0.as_bytes(),
        "{} exists and is not a page; --html takes the file to write",
        path.display()
    );
    Ok(())
}

impl Report<'_> {
    pub fn write_page(&self, path: &Path, inputs: &Inputs) -> anyhow::Result<()> {
        let page = self.page(self.conformance(inputs)?);
        replace_file(path, |out| Ok(out.write_all(page.0.as_bytes())?))
    }

    fn page(&self, conformance: Markup) -> Markup {
        let (objects, [covered, when]) = (self.objects(), self.covered());
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content=(POLICY);
                    title { "Feed report: " (plain(&self.headline())) }
                    style { (PreEscaped(include_str!("style.css"))) }
                }
                body {
                    header {
                        p.kicker { "Feed report" }
                        h1 { (plain(&self.headline())) }
                        @if let Some(blame) = self.blame() { p.blame { (blame) } }
                        @if let Some(left) = self.arbitration() { p.blame { (left) } }
                        @if let Some(grouping) = self.grouping() { p.note { (plain(&grouping)) } }
                        p.note { (plain(&covered)) " " (when) " " (self.declared().unwrap_or_default()) }
                    }
                    div.findings {
                        @for Finding { reason, count, places } in self.findings() {
                            div class={ "finding " (reason.verdict()) } {
                                p { b { (number(count.missing)) } (chip(reason.verdict().into())) }
                                p { (sentence(reason.meaning())) }
                                p.note { (plain(&places)) ", in " (counted(count.gaps, "gap")) }
                            }
                        }
                    }
                    @for warning in self.warnings() { p.warning { (plain(&warning)) } }
                    @for problem in self.problems.list().iter().take(UNFOLDED_MAX) {
                        p.warning { (plain(problem)) }
                    }
                    (self.timeline())
                    (self.plots())
                    (section(&self.gap_table()))
                    (section(&self.blind_table()))
                    (section(&self.silence_table()))
                    (section(&self.instance_table()))
                    (section(&self.line_table()))
                    (section(&self.era_table()))
                    (section(&self.race_table()))
                    (section(&self.latency_table()))
                    (section(&self.rate_table()))
                    (conformance)
                    (objects)
                    footer.note {
                        "Times are UTC, on each recorder's clock. "
                        "Made by dz-recorder " (crate::VERSION) "."
                    }
                }
            }
        }
    }

    /// Every file that was opened. A digest is its manifest's, which reading checked, or else its own.
    fn objects(&self) -> Markup {
        let files: Vec<_> = (self.survey.parts())
            .flat_map(|part| {
                part.recording.inputs[part.reading.files.clone()].iter().map(move |it| (part, it))
            })
            .collect();
        let row = |(part, listed): &(Part<'_>, &Listed)| {
            let is_damaged = self.problems.is_damaged(listed);
            let stated = listed.input().ok().and_then(|it| it.manifest).filter(|_| !is_damaged);
            let own = || Some(durable::digest(&pipes::stored_at(&listed.path)).ok()?.1);
            let digest = stated.map(|it| it.sha256).or_else(own).unwrap_or_default();
            let name = listed.path.file_name().unwrap_or_default().to_string_lossy();
            let start = listed.stem().map(|it| format_micros(it.start_ns)).unwrap_or_default();
            html! {
                tr {
                    td { (plain(self.survey.name(part.vantage))) }
                    td { (start) }
                    td.number data-label="bytes" { (number(listed.bytes)) }
                    td.digest {
                        (plain(&name)) @if is_damaged { " " b { "damaged" } }
                        br; span.note { (plain(&digest)) }
                    }
                }
            }
        };
        let rows: Vec<_> = files.par_iter().map(row).collect();
        let body = html! { @for row in &rows { (row) } };
        let headings = ["site", "from", ">bytes", "file, and its SHA-256"];
        html! { section { h2 { "Evidence" } (folded(rows.len(), grid(&headings, body))) } }
    }
}

fn sentence(clause: &str) -> String {
    let mut letters = clause.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}
