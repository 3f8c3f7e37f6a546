//! `dz-recorder venue cat`.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use dz_query::venue::read_payloads;
use dz_storage::venue::{Object, ReadError};

use super::objects;
use crate::commands::inputs::{exit_code, told_problems};
use crate::text::plain;

/// Check upstream-message objects, and print their messages, one to a line
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dz-recorder venue cat /srv/venue/completed/tob --stamps | less
  dz-recorder venue cat /srv/venue/completed > /dev/null")]
pub struct Args {
    /// Upstream-message objects, or directories of them
    #[arg(value_name = "INPUT", required = true)]
    paths: Vec<PathBuf>,
    /// Put the receive time and the connection before each, with tabs between
    #[arg(long)]
    stamps: bool,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (problems, mut out) = (told_problems(), crate::text::stdout());
        for object in objects::find(&self.paths, &problems).iter().flat_map(|it| &it.objects) {
            if let Err(error) = self.print(object, &mut out) {
                problems.add(error.downcast::<ReadError>()?);
            }
        }
        out.flush()?;
        Ok(exit_code(&problems))
    }

    fn print(&self, object: &Object, out: &mut impl Write) -> anyhow::Result<()> {
        let is_terminal = std::io::stdout().is_terminal();
        read_payloads(object, object.open()?.0, |it| {
            if self.stamps {
                write!(out, "{}\t{}\t", it.recv_ns, plain(it.connection))?;
            }
            match is_terminal {
                true => out.write_all(plain(&String::from_utf8_lossy(it.bytes)).as_bytes())?,
                false => out.write_all(it.bytes)?,
            }
            Ok(out.write_all(b"\n")?)
        })
    }
}
