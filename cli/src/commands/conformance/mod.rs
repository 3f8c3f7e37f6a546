//! `dz-recorder conformance`.

mod json;
mod judged;
mod prose;

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::str::FromStr;

use anyhow::{anyhow, bail};
use dz_analysis::conformance::{Judge, Options, Severity};
use dz_query::Problems;
use dz_storage::Recording;
use dz_wire::{Datagram, Feed, Note, Observer, Source};
use rayon::prelude::*;

use super::inputs::{Inputs, told_problems};
use crate::config::judging::Judging;
use crate::text::say;
pub use judged::Judged;

/// Judge the publisher against the spec
#[derive(clap::Args)]
#[command(mut_arg("paths", |it| it.required(false).required_unless_present_any(["pcap", "list"])))]
#[command(
    after_help = "Exit status: 1 if a `must` rule was violated, 2 if the input could not be judged whole.

Examples:
  dz-recorder conformance /srv/completed
  dz-recorder conformance capture.pcap --strict --json-report report.json
  dz-recorder conformance /srv/completed/tob --expect-heartbeat 1s
  dz-recorder conformance --list"
)]
pub struct Args {
    #[command(flatten)]
    inputs: Inputs,
    /// Another way to give an INPUT
    #[arg(long, value_name = "FILE")]
    pcap: Vec<PathBuf>,
    /// Only this feed: its name in the recorder's config, or a kind such as tob or mbo
    #[arg(long, value_name = "NAME")]
    feed: Option<String>,
    /// Only this group. Likewise, if any port is given, only the given ports are judged
    #[arg(long, value_name = "ADDR")]
    group: Option<Ipv4Addr>,
    #[command(flatten)]
    judging: Judging,
    /// Fail on a violation of a `should` rule too
    #[arg(long)]
    strict: bool,
    /// Write the report as JSON to this file too
    #[arg(long, value_name = "FILE")]
    json_report: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Print every rule's counts, and not only the violated rules'
    #[arg(short, long)]
    verbose: bool,
    /// Print the rules, as a Markdown table or with --json, and exit
    #[arg(long)]
    list: bool,
    /// The spec's checker takes these two, and neither changes a judgement
    #[arg(long, hide = true)]
    expect_snapshot_cycle: Option<String>,
    #[arg(long, hide = true)]
    log_throttle: Option<String>,
}

/// Passes on the datagrams that were asked for.
struct Reader<'a> {
    judge: Judge,
    group: Option<Ipv4Addr>,
    ports: &'a [u16],
    left_out: u64,
}

impl Observer for Reader<'_> {
    #[inline(always)]
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        let is_wanted = self.group.is_none_or(|it| it == *datagram.dst.ip())
            && (self.ports.is_empty() || self.ports.contains(&datagram.dst.port()));
        if is_wanted { self.judge.datagram(datagram) } else { self.left_out += 1 }
    }

    fn note(&mut self, note: &Note) {
        self.judge.note(note);
    }
}

impl Args {
    /// Status 1 blames the publisher, so a failure of ours is 2.
    pub fn run(mut self) -> anyhow::Result<ExitCode> {
        self.inputs.paths.append(&mut self.pcap);
        Ok(ExitCode::from(self.status().unwrap_or_else(|error| {
            say(&format!("dz-recorder: {error:#}"));
            2
        })))
    }

    fn status(&self) -> anyhow::Result<u8> {
        if self.list {
            return print(&if self.json {
                format!("{:#}\n", json::rules())
            } else {
                prose::rules()
            })
            .map(|()| 0);
        }
        let problems = told_problems();
        let judged = self.judge(&problems)?;
        if judged.refused > 0 {
            problems.add(format_args!(
                "{} datagrams were not judged, since one recording has over {} instances; narrow it with --group or the ports",
                judged.refused,
                dz_analysis::conformance::INSTANCES_MAX
            ));
        }
        let report = format!("{:#}\n", json::report(&judged, &problems.list()));
        self.json_report.as_ref().map(|path| fs_err::write(path, &report)).transpose()?;
        print(&if self.json { report } else { prose::report(&judged, self.verbose) })?;
        let fails_on = if self.strict { Severity::Should } else { Severity::Must };
        let fails = judged.violated().iter().any(|(rule, _)| rule.spec().severity <= fails_on);
        Ok(if problems.list().is_empty() { fails.into() } else { 2 })
    }

    fn judge(&self, problems: &Problems) -> anyhow::Result<Judged> {
        let (options, mut recordings) =
            (self.judging.options()?, self.inputs.find_decodable(problems)?);
        let has_name = |it: &Recording| it.feed.is_some() && it.feed == self.feed;
        let is_named = recordings.iter().any(has_name);
        recordings.retain(|it| !is_named || has_name(it));
        let kind = match self.feed.as_deref().map(Feed::from_str) {
            Some(Err(why)) if !is_named => {
                bail!("no input has the feed that --feed names, which is {why}")
            }
            parsed => parsed.and_then(Result::ok).filter(|_| !is_named),
        };
        // A kind picks its feed out of several. Given ports, or an input without it, must carry it.
        let magic = kind.filter(|_| !self.inputs.stated_ports.is_empty()).map(Feed::magic);
        let mut judged =
            self.read(&recordings, &Options { magic, ..options.clone() }, kind, problems)?;
        if let Some(kind) =
            kind.filter(|_| magic.is_none() && judged.instances.is_empty() && judged.left_out > 0)
        {
            judged = self.read(
                &recordings,
                &Options { magic: Some(kind.magic()), ..options },
                None,
                problems,
            )?;
        }
        match judged.left_out {
            _ if !judged.instances.is_empty() => Ok(judged),
            0 => Err(anyhow!("nothing to judge: the input holds no datagram of a feed")),
            count => Err(anyhow!(
                "nothing to judge: none of the input's {count} datagrams is of a feed on the group and ports given"
            )),
        }
    }

    fn read<'a>(
        &self,
        recordings: &'a [Recording],
        options: &Options,
        only: Option<Feed>,
        problems: &Problems,
    ) -> anyhow::Result<Judged> {
        let ports: Vec<_> =
            self.inputs.stated_ports.clone().into_iter().map(|(port, _)| port).collect();
        let read = |recording: &'a Recording| {
            let judge = Judge::new(Options {
                finds_roles: ports.is_empty() && recording.is_foreign(),
                ..options.clone()
            });
            let mut reader = Reader { judge, group: self.group, ports: &ports, left_out: 0 };
            self.inputs.read(recording, problems, |_, opened| {
                reader.judge.open(&opened.opening);
                Ok(opened.file.drain(&mut reader)?)
            })?;
            let mut judgement = reader.judge.finish();
            let others = judgement.instances.extract_if(.., |it| only.is_some() && it.feed != only);
            let left_out = reader.left_out + others.map(|it| it.datagrams).sum::<u64>();
            anyhow::Ok(((recording, judgement), left_out))
        };
        let (judgements, left_out): (Vec<_>, Vec<u64>) =
            recordings.par_iter().map(read).collect::<anyhow::Result<_>>()?;
        Ok(Judged { left_out: left_out.iter().sum(), ..Judged::new(judgements, options) })
    }
}

/// The status still counts when whoever was reading has seen enough.
fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
