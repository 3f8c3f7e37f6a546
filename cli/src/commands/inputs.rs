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
use dz_storage::{Flaws, Recording};
use dz_wire::PortRole;

use crate::text::{Progress, counted, plain, say};
pub use narrowing::Narrowing;

#[derive(clap::Args)]
struct Flags {
    /// Objects, directories of them, or any pcap or pcapng files
    #[arg(value_name = "INPUT", required = true)]
    paths: Vec<PathBuf>,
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

/// [`dz_query::Inputs`], as arguments.
pub struct Inputs(pub dz_query::Inputs);

impl clap::Args for Inputs {
    fn augment_args(command: clap::Command) -> clap::Command {
        Flags::augment_args(command)
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Flags::augment_args_for_update(command)
    }
}

impl clap::FromArgMatches for Inputs {
    fn from_arg_matches(matches: &clap::ArgMatches) -> Result<Self, clap::Error> {
        let flags = Flags::from_arg_matches(matches)?;
        let mut inputs = dz_query::Inputs::at(flags.paths);
        inputs.ignore_checksums = flags.ignore_checksums;
        let ports = [flags.mktdata_port, flags.refdata_port, flags.snapshot_port];
        for (role, ports) in PortRole::ALL.into_iter().zip(ports) {
            inputs.stated_ports.extend(ports.into_iter().map(|port| (port, role)));
        }
        Ok(Self(inputs))
    }

    fn update_from_arg_matches(&mut self, matches: &clap::ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|inputs| *self = inputs)
    }
}

impl Deref for Inputs {
    type Target = dz_query::Inputs;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Inputs {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

struct Terminal;

impl Monitor for Terminal {
    fn problem(&self, problem: &str) {
        say(&format!("dz-recorder: {problem}"));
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
pub fn describe(Flaws { corrupt, offload }: Flaws) -> impl Iterator<Item = String> {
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
    corrupt.into_iter().chain(offload)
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
