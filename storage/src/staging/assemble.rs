//! Merges a segment's parts into its object, declaring whatever they lack.

use std::io;
use std::path::Path;

use dz_wire::{Cause, Loss, Note, SpanKey};
use fs_err as fs;

use super::part::{Coverage, Next, PartReader};
use super::{FeedDirs, Pending};
use crate::{Manifest, ObjectWriter, compressor, durable};

/// Returns the manifest without its digest, or `None` if no part has a readable header.
pub(super) fn assemble(
    dirs: &FeedDirs,
    pending: &Pending,
    object: &Path,
    level: i32,
) -> io::Result<Option<Manifest>> {
    // An object says up front whether it was recovered, which is known only at the end. Damage
    // is rare, so it costs a second pass rather than every segment a survey.
    let mut salvage = None;
    loop {
        let mut merge = Merge::open(dirs, pending, salvage)?;
        let mut parts = merge.parts.iter().flatten();
        let Some(header) = parts.find_map(|part| part.header.clone()) else { return Ok(None) };
        let chain = dirs.chain(pending.segment, salvage.is_some());
        let out = compressor(fs::File::create(object)?, level)?;
        let mut writer = ObjectWriter::new(out, header, chain)?;
        merge.run(&mut writer)?;
        if salvage.is_none() && merge.is_damaged() {
            salvage = merge.parts.iter().flatten().map(|part| part.floor_ns).max();
            continue;
        }
        let (out, manifest) = writer.finish()?;
        out.finish()?.sync_all()?;
        return Ok(Some(manifest));
    }
}

struct Merge {
    /// By ring; `None` where the file never appeared.
    parts: Vec<Option<PartReader>>,
    /// When salvaging: the time up to which no ring lacks anything.
    salvage_floor_ns: Option<u64>,
    /// By ring: since when it has been declared blind, having ended early.
    blind_since: Vec<Option<u64>>,
    /// The run's start, and the end of the previous run.
    downtime: Option<(u64, u64)>,
    run_start_ns: u64,
}

impl Merge {
    fn open(dirs: &FeedDirs, pending: &Pending, salvage_floor_ns: Option<u64>) -> io::Result<Self> {
        let Pending { segment, rings, .. } = *pending;
        let open = |ring| {
            let path = dirs.part_path(segment, ring, rings);
            let mut part = durable::if_present(PartReader::open(&path, segment.run, ring))?;
            part.as_mut().map(PartReader::peek).transpose()?;
            Ok(part)
        };
        let previous_run = dirs.chain_end().filter(|_| segment.seq == 0);
        Ok(Self {
            parts: (0..rings).map(open).collect::<io::Result<_>>()?,
            salvage_floor_ns,
            blind_since: vec![None; rings.into()],
            downtime: previous_run.map(|end| (segment.run.0, end.until_ns)),
            run_start_ns: segment.run.0,
        })
    }

    fn is_damaged(&self) -> bool {
        self.parts.iter().any(|part| part.as_ref().is_none_or(|part| part.had_hole || !part.closed))
    }

    fn head(&mut self, ring: usize) -> io::Result<Next> {
        let part = &mut self.parts[ring];
        let next = part.as_mut().map_or(Ok(Next::End), PartReader::peek)?;
        let unfinished = part.as_ref().is_none_or(|part| !part.closed);
        Ok(match (next, self.salvage_floor_ns, self.blind_since[ring]) {
            (Next::End, Some(floor_ns), None) if unfinished => {
                let latest_ns = part.as_ref().and_then(|part| part.latest_ns);
                let at_ns = latest_ns.unwrap_or(self.run_start_ns).max(floor_ns);
                let key = SpanKey { ring: ring as u16, cause: Cause::Blind, role: None };
                Next::Note(Note::Opens { key, at_ns })
            }
            _ => next,
        })
    }

    /// Takes from whichever part is earliest, so each ring keeps its own order.
    fn run(&mut self, writer: &mut ObjectWriter<impl io::Write>) -> io::Result<()> {
        let mut latest_ns = 0;
        loop {
            let (mut earliest, mut runner_up_ns) = (None::<(u64, usize, Next)>, u64::MAX);
            for ring in 0..self.parts.len() {
                let next = self.head(ring)?;
                let Some(at_ns) = next.at_ns() else { continue };
                if earliest.is_none_or(|(best_ns, ..)| at_ns < best_ns) {
                    let beaten = earliest.replace((at_ns, ring, next));
                    runner_up_ns = beaten.map_or(runner_up_ns, |(beaten_ns, ..)| beaten_ns);
                } else {
                    runner_up_ns = runner_up_ns.min(at_ns);
                }
            }
            let Some((at_ns, ring, next)) = earliest else { break };
            latest_ns = latest_ns.max(at_ns);
            let part = self.parts[ring].as_mut();
            let Next::Note(note) = next else {
                let part = part.expect("only a file has packets");
                writer.packet_blocks(part.take_packets(runner_up_ns))?;
                latest_ns = latest_ns.max(part.latest_ns.unwrap_or(0));
                continue;
            };
            match part.map(|part| part.peek().map(|next| (next, part))).transpose()? {
                Some((Next::Note(_), part)) => part.take_note(),
                _ => self.blind_since[ring] = Some(at_ns),
            }
            writer.note(&self.with_downtime(note))?;
        }
        for (ring, since) in (0..).zip(&self.blind_since) {
            let loss = since.map(|from_ns| Loss::blind(from_ns, latest_ns));
            loss.map(|loss| writer.note(&self.with_downtime(Note::Loss { ring, loss })))
                .transpose()?;
        }
        writer.coverage = self.coverage(latest_ns);
        Ok(())
    }

    /// The time that all rings cover. One that ended early is declared blind up to `latest_ns`.
    fn coverage(&self, latest_ns: u64) -> Option<Coverage> {
        let stated = || self.parts.iter().flatten().filter_map(|part| part.coverage);
        let ended_early = self.blind_since.iter().any(Option::is_some);
        let to_ns = if ended_early { latest_ns } else { stated().map(|it| it.to_ns).min()? };
        let from_ns = stated().map(|it| it.from_ns).max()?;
        Some(Coverage { from_ns: from_ns.min(to_ns), to_ns })
    }

    /// Capture knows only when its run started. The blindness began when the last one ended.
    fn with_downtime(&self, note: Note) -> Note {
        match (note, self.downtime) {
            (Note::Loss { ring, loss }, Some((start_ns, until_ns)))
                if loss.cause == Cause::Blind && loss.from_ns == start_ns =>
            {
                Note::Loss { ring, loss: Loss::blind(until_ns.min(start_ns), loss.to_ns) }
            }
            _ => note,
        }
    }
}
