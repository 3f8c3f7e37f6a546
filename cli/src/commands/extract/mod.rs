//! `dz-recorder extract`.

mod cutter;
mod merging;
mod output;
mod selection;

use std::io::Write;
use std::process::ExitCode;
use std::rc::Rc;

use anyhow::ensure;
use dz_query::interleave::{Batch, Consumer, Outlet, interleave};
use dz_storage::excerpt::{ExcerptWriter, MEMBERS_MAX, Member};
use dz_storage::{Context, Recording};
use dz_wire::{Section, StampKind};

use super::inputs::{Inputs, Narrowing, exit_code, told_problems};
use crate::text::{counted, plain, say};
use cutter::{Cutter, Item, Request};
use merging::Merging;
use output::Output;
use selection::Selection;

/// Cut a capture out of the inputs, or merge several sites into the most complete one
#[derive(clap::Args)]
#[command(after_help = "pcapng keeps who recorded each packet and what they declared lost. \
Classic pcap has no room for either.

Examples:
  dz-recorder extract ams/ --from 2027-01-15T14:02:00Z --to 2027-01-15T14:02:01Z -o cut.pcapng
  dz-recorder extract ams/ fra/ nyc/ --merge -o whole.pcap
  dz-recorder extract /srv/completed --channel 1 --seq 5000-5100 -o - | tshark -r -")]
pub struct Args {
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    output: Output,
    /// Write each datagram once, in the order sent, from whichever site or line has it
    #[arg(long)]
    merge: bool,
    #[command(flatten)]
    narrowing: Narrowing,
    #[command(flatten)]
    selection: Selection,
}

/// Writes every recording's packets and notes as they come.
struct Copying<W> {
    writer: ExcerptWriter<W>,
    packets: u64,
}

impl<W: Write> Consumer<Item> for Copying<W> {
    #[inline]
    fn take(
        &mut self,
        lane: usize,
        _: u64,
        batch: &Rc<Batch<Item>>,
        at: usize,
    ) -> anyhow::Result<()> {
        if let Item::Note(note) = &batch.items[at].1 {
            self.writer.note(lane, note)?;
        } else if let Some(packet) = cutter::packet_at(batch, at) {
            self.writer.packet(lane, &packet)?;
            self.packets += 1;
        }
        Ok(())
    }
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let problems = told_problems();
        self.selection.matcher()?;
        let mut recordings =
            self.inputs.find_in(&self.narrowing.scope()?, Context::Declared, &problems)?;
        self.output.check(recordings.iter().flat_map(|it| &it.inputs).map(|it| &*it.path))?;
        if recordings.is_empty() && !problems.list().is_empty() {
            return Ok(exit_code(&problems));
        }
        ensure!(
            self.merge || recordings.len() <= MEMBERS_MAX,
            "one file holds at most {MEMBERS_MAX} recordings; give fewer inputs, or pass --merge"
        );
        let window = self.narrowing.window();
        let has_lines = self.merge && self.inputs.join_lines(&mut recordings, window, u64::MAX)?;
        let files = || recordings.iter().flat_map(|it| &it.inputs);
        problems.expect(files().filter(|it| it.overlaps(window)));

        let (mut packets, mut strangers, mut merged) = (0, 0, String::new());
        let made_by = self.description();
        let request = Request {
            inputs: &self.inputs,
            window,
            selection: &self.selection,
            merging: self.merge,
        };
        self.output.write(|out, format| {
            let read = |lane: usize, outlet: &mut Outlet<'_, _>| {
                Cutter::read(&request, &recordings[lane], &problems, outlet)
            };
            let members: Vec<_> = recordings.iter().map(|it| member(it, &self.inputs)).collect();
            let writer = if self.merge {
                let writer =
                    ExcerptWriter::new(out, format, &[merging::member(&members)], &made_by);
                let mut consumer = Merging::new(writer, recordings.len(), has_lines);
                strangers = interleave(&recordings, read, &mut consumer)?.into_iter().sum();
                let (writer, outcome) = consumer.finish()?;
                (packets, merged) = (outcome.datagrams, outcome.describe(&recordings));
                writer
            } else {
                let writer = ExcerptWriter::new(out, format, &members, &made_by);
                let mut consumer = Copying { writer, packets: 0 };
                strangers = interleave(&recordings, read, &mut consumer)?.into_iter().sum();
                packets = consumer.packets;
                consumer.writer
            };
            Ok(writer.finish().map(drop)?)
        })?;

        let noun = if self.merge { "datagram" } else { "packet" };
        let mut summary = format!(
            "Wrote {} to {}, from {} of {}.\n",
            counted(packets, noun),
            plain(&self.output.name()),
            counted(files().filter(|it| it.overlaps(window)).count() as u64, "file"),
            counted(recordings.len() as u64, "recording"),
        );
        if strangers > 0 {
            summary += &format!("Left out {} of other traffic.\n", counted(strangers, "packet"));
        }
        summary += match packets {
            0 => "Nothing matches; `dz-recorder report` shows what the inputs hold.\n",
            _ => &merged,
        };
        if self.output.is_stdout() {
            say(&summary);
        } else {
            std::io::stdout().write_all(summary.as_bytes())?;
        }
        Ok(exit_code(&problems))
    }

    /// How the packets were chosen. It names no path, since the file may be sent to others.
    fn description(&self) -> String {
        let merge = self.merge.then(|| "--merge".to_owned());
        let words = merge.into_iter().chain(self.narrowing.words()).chain(self.selection.words());
        words.fold("extract".into(), |line, word| format!("{line} {word}"))
    }
}

fn member(recording: &Recording, inputs: &Inputs) -> Member {
    let first = recording.inputs.first().and_then(|it| it.input().ok());
    let section = Section {
        identity: Some(recording.identity.clone()),
        feed: recording.feed.clone(),
        // Several are recognised again when it is read.
        protocol: Some(inputs.protocols(recording)).filter(|it| it.len() == 1).map(|it| it[0]),
        chain: None,
        ..first.map(|it| it.section).unwrap_or_default()
    };
    let stamp_kind = match recording.is_foreign() {
        true => StampKind::ApplicationFallback,
        false => StampKind::KernelSoftware,
    };
    Member { section, stamp_kind }
}
