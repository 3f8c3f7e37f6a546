//! What the offline commands share: their input arguments, and telling a terminal how reading goes.

mod narrowing;

use std::fs::{File, Permissions};
use std::io::Write;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context as _;
use dz_query::{Monitor, Problems};
use dz_storage::{Flaws, Recording, Site};
use dz_wire::{PortRole, Protocol};

use crate::config::read_protocol;
use crate::text::{Progress, counted, plain, say};
pub use narrowing::Narrowing;

#[derive(clap::Args)]
struct Flags {
    /// Objects, any pcap or pcapng files, directories of either, pipes, or - for stdin
    #[arg(value_name = "INPUT", required = true)]
    paths: Vec<PathBuf>,
    #[arg(long, value_name = "NAME|FILE", value_parser = parse_protocol, help = protocol_help())]
    protocol: Option<StatedProtocol>,
    /// In a foreign file, this port is mktdata whatever it carries
    #[arg(long, value_name = "PORT")]
    mktdata_port: Vec<u16>,
    /// Likewise refdata
    #[arg(long, value_name = "PORT")]
    refdata_port: Vec<u16>,
    /// Likewise snapshot
    #[arg(long, value_name = "PORT")]
    snapshot_port: Vec<u16>,
    /// Believe datagrams whose UDP checksums are wrong, as in a file whose addresses were rewritten
    #[arg(long)]
    ignore_checksums: bool,
}

#[derive(Clone)]
struct StatedProtocol {
    text: String,
    protocol: Protocol,
}

fn parse_protocol(text: &str) -> Result<StatedProtocol, String> {
    let protocol =
        read_protocol(text).map_err(|why| plain(&format!("{why:#}").replace("\n ", ":")))?;
    Ok(StatedProtocol { text: text.into(), protocol })
}

fn protocol_help() -> String {
    let names = Vec::from_iter(Protocol::all().map(Protocol::name)).join(", ");
    format!(
        "Read every feed as this: {names}, or a file that declares one [default: as recorded, or as recognised]"
    )
}

#[derive(clap::Args)]
#[command(mut_arg("paths", |it| it.required(false).required_unless_present("site")))]
struct SiteFlags {
    /// Read PATH too, and take all of its foreign files as captured at the site NAME. May be repeated
    #[arg(long, value_name = "NAME=PATH", value_parser = parse_site)]
    site: Vec<Site>,
}

fn parse_site(text: &str) -> Result<Site, &'static str> {
    let halves =
        text.split_once('=').filter(|(name, path)| !name.trim().is_empty() && !path.is_empty());
    let (name, path) = halves.ok_or("give a name and a path, as in ams=captures/ams")?;
    Ok(Site { name: name.trim().into(), path: path.into() })
}

/// [`dz_query::Inputs`], as arguments. A command that has its own `--site` takes no sites.
pub struct Inputs<const TAKES_SITES: bool = true> {
    inputs: dz_query::Inputs,
    /// As `--protocol` gave it.
    pub stated_protocol: Option<String>,
}

impl From<dz_query::Inputs> for Inputs {
    fn from(inputs: dz_query::Inputs) -> Self {
        Self { inputs, stated_protocol: None }
    }
}

impl<const TAKES_SITES: bool> clap::Args for Inputs<TAKES_SITES> {
    fn augment_args(command: clap::Command) -> clap::Command {
        let command = Flags::augment_args(command);
        if TAKES_SITES { SiteFlags::augment_args(command) } else { command }
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl<const TAKES_SITES: bool> clap::FromArgMatches for Inputs<TAKES_SITES> {
    fn from_arg_matches(matches: &clap::ArgMatches) -> Result<Self, clap::Error> {
        let flags = Flags::from_arg_matches(matches)?;
        let mut inputs = dz_query::Inputs::at(flags.paths);
        if TAKES_SITES {
            inputs.sites = SiteFlags::from_arg_matches(matches)?.site;
        }
        inputs.protocol = flags.protocol.as_ref().map(|it| it.protocol);
        inputs.ignore_checksums = flags.ignore_checksums;
        let ports = [flags.mktdata_port, flags.refdata_port, flags.snapshot_port];
        for (role, ports) in PortRole::ALL.into_iter().zip(ports) {
            inputs.stated_ports.extend(ports.into_iter().map(|port| (port, role)));
        }
        Ok(Self { inputs, stated_protocol: flags.protocol.map(|it| it.text) })
    }

    fn update_from_arg_matches(&mut self, matches: &clap::ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|inputs| *self = inputs)
    }
}

impl<const TAKES_SITES: bool> Deref for Inputs<TAKES_SITES> {
    type Target = dz_query::Inputs;

    fn deref(&self) -> &Self::Target {
        &self.inputs
    }
}

impl DerefMut for Inputs {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.inputs
    }
}

struct Terminal;

impl Monitor for Terminal {
    fn problem(&self, problem: &str) {
        say(&format!("dz-recorder: {problem}"));
    }

    fn remark(&self, remark: &str) {
        say(&format!("dz-recorder: {}", plain(remark)));
    }

    fn left_out(&self, recording: &Recording, flaws: Flaws) {
        let site = plain(&recording.identity.site);
        describe(flaws).for_each(|it| say(&format!("dz-recorder: {site}: {it}")));
    }

    fn expect(&self, bytes: u64) {
        Progress::expect(bytes);
    }

    fn progress(&self) -> dz_query::Progress {
        let shown = Progress::shown();
        Arc::new(move |bytes| shown.counter()(bytes))
    }
}

/// Says each problem on stderr at once.
pub fn told_problems() -> Problems {
    Problems::new(Terminal)
}

pub fn exit_code(problems: &Problems) -> ExitCode {
    if problems.list().is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// A sentence for each kind of packet that gave no datagram.
pub fn describe(Flaws { corrupt, offload, unfit }: Flaws) -> impl Iterator<Item = String> {
    let corrupt = (corrupt > 0).then(|| {
        format!(
            "{} had a bad checksum, and did not count as arriving. If the capture was rewritten, \
             pass --ignore-checksums.",
            counted(corrupt, "datagram")
        )
    });
    let offload = (offload > 0).then(|| {
        let packets = counted(offload, "packet");
        format!("In {packets}, offload joined datagrams that cannot be told apart.")
    });
    let unfit = (unfit > 0).then(|| {
        let datagrams = counted(unfit, "datagram");
        format!("{datagrams} did not fit the feed's protocol, and went unjudged. --protocol names another.")
    });
    corrupt.into_iter().chain(offload).chain(unfit)
}

/// Writes a file that appears whole or not at all. A device or a pipe is written directly.
pub fn replace_file(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let write = || {
        if path.metadata().is_ok_and(|it| !it.is_file()) {
            return fill(&mut File::options().write(true).open(path)?);
        }
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let mut part = tempfile::Builder::new()
            .prefix(".dz-recorder-")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(path.parent().unwrap_or(&path))?;
        fill(part.as_file_mut())?;
        Ok(part.persist(&path).map(drop)?)
    };
    write().with_context(|| format!("writing {}", path.display()))
}
