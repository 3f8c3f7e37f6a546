//! Where an excerpt goes, and in what form.

use std::io::{IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use dz_storage::excerpt::Format;
use dz_storage::{DEFAULT_LEVEL, compressor};
use flate2::write::GzEncoder;

use crate::commands::inputs::replace_file;

#[derive(clap::Args)]
pub struct Output {
    /// The file to write, or - for stdout. A name that ends in .zst or .gz is compressed
    #[arg(short, long, visible_alias = "output", value_name = "FILE")]
    out: PathBuf,
    /// [default: pcap for a .pcap or .cap file, else pcapng]
    #[arg(long, value_parser = PossibleValuesParser::new(["pcapng", "pcap"]).map(format_named))]
    format: Option<Format>,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
}

fn format_named(name: String) -> Format {
    if matches!(&*name, "pcap" | "cap") { Format::Pcap } else { Format::Pcapng }
}

impl Output {
    pub fn is_stdout(&self) -> bool {
        self.out == Path::new("-")
    }

    pub fn name(&self) -> String {
        if self.is_stdout() { "stdout".into() } else { self.out.display().to_string() }
    }

    /// Refuses what would lose a file or garble a terminal.
    pub fn check<'a>(&self, mut inputs: impl Iterator<Item = &'a Path>) -> anyhow::Result<()> {
        if self.is_stdout() {
            let why = "stdout is a terminal; pipe it into `tshark -r -`, or give -o a file";
            ensure!(!std::io::stdout().is_terminal(), why);
        } else if let Some(old) = self.out.metadata().ok().filter(|it| it.is_file()) {
            let name = self.name();
            ensure!(self.force, "{name} exists; pass --force to replace it");
            let is_same = |it: std::fs::Metadata| (it.dev(), it.ino()) == (old.dev(), old.ino());
            ensure!(
                !inputs.any(|it| it.metadata().is_ok_and(is_same)),
                "{name} is one of the inputs; write somewhere else"
            );
        }
        Ok(())
    }

    pub fn write(
        &self,
        fill: impl FnOnce(&mut dyn Write, Format) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let name = self.name().to_ascii_lowercase();
        let mut extensions = name.rsplit('.').peekable();
        let packing = extensions.next_if(|it| matches!(*it, "zst" | "gz"));
        let named = || format_named(extensions.next().unwrap_or_default().into());
        let format = self.format.unwrap_or_else(named);
        let fill = |out: &mut dyn Write| match packing {
            Some("zst") => {
                let mut encoder = compressor(out, DEFAULT_LEVEL)?;
                fill(&mut encoder, format)?;
                Ok(encoder.finish().map(drop)?)
            }
            Some(_) => {
                let mut encoder = GzEncoder::new(out, flate2::Compression::fast());
                fill(&mut encoder, format)?;
                Ok(encoder.try_finish()?)
            }
            None => fill(out, format),
        };
        match self.is_stdout() {
            // Stdout itself would search every buffer for line ends.
            true => fill(&mut std::fs::File::from(std::io::stdout().as_fd().try_clone_to_owned()?)),
            false => replace_file(&self.out, fill),
        }
    }
}
