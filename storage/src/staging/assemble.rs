//! Makes a segment's object from its files, declaring whatever they lack: first what a torn frame
//! holds, and then what the parts have beyond that.

use std::io::{self, Write};
use std::path::Path;

use dz_wire::{Loss, Note};
use fs_err as fs;

use super::frame::FrameEncoder;
use super::growing::{complete_until_ns, reached_by};
use super::listing::{DRAFT, READY};
use super::merge::{Merge, Next, Opening, Part, common_coverage};
use super::part::Packets;
use super::part_reader::{PartReader, blind_from};
use super::{FeedDirs, Listing, Pending, Segment};
use crate::pcapng::{Order, PacketView};
use crate::{Manifest, durable};

/// Returns the manifest without its digest, or `None` if no part has a readable header.
pub(super) fn assemble(
    dirs: &FeedDirs,
    pending: &Pending,
    object: &Path,
    level: i32,
) -> io::Result<Option<Manifest>> {
    let (segment, frame_path) = (pending.segment, dirs.frame_path(pending.segment));
    // When salvaging: the time up to which no ring lacks anything. An object says up front whether
    // it was recovered. Damage is rare, so it costs a second pass rather than every segment a survey.
    let mut floor_ns = pending.files.contains(&frame_path).then_some(0);
    loop {
        let open = |ring| StoredPart::open(dirs, pending, ring, floor_ns);
        let mut parts = (0..pending.rings).map(open).collect::<io::Result<Vec<_>>>()?;
        let header = readers(&parts).find_map(|part| part.header.clone());
        let Some(header) = header else { return Ok(None) };
        let mut opening = Opening::of(segment, dirs.chain_end());
        opening.chain.recovered = floor_ns.is_some();
        let mut merge =
            Merge::new(FrameEncoder::new(fs::File::create(object)?, level)?, header, opening)?;
        if let Some(frame) = durable::if_present(PartReader::open_frame(&frame_path, segment))? {
            copy_frame(frame, &mut parts, &mut merge)?;
        }
        merge.run(&mut parts, u64::MAX)?;
        if floor_ns.is_none() && parts.iter().any(StoredPart::is_damaged) {
            floor_ns = readers(&parts).map(|part| part.floor_ns).max();
            continue;
        }

        // A part that ended early is blind for as long as any other goes on, and up to the next
        // segment, which can have reached the disk before it.
        let (mut latest_ns, mut ended_early) = (merge.latest_ns, None);
        if parts.iter().any(|part| part.has_ended_early) {
            latest_ns = latest_ns.max(successor_start_ns(dirs, segment)?.unwrap_or(0));
        }
        for StoredPart { ring, .. } in parts.iter().filter(|part| part.has_ended_early) {
            let loss = Loss::blind(merge.blind_since_ns[ring], latest_ns);
            merge.note(Note::Loss { ring: *ring, loss })?;
            ended_early = Some(latest_ns);
        }
        let stated = Vec::from_iter(readers(&parts).filter_map(|part| part.coverage));
        merge.writer.coverage = common_coverage(&stated, ended_early);
        let (out, manifest) = merge.writer.finish()?;
        out.finish()?.sync_all()?;
        return Ok(Some(manifest));
    }
}

/// Of the next segment of the same run that says so. A later run declares the time before it itself.
fn successor_start_ns(dirs: &FeedDirs, segment: Segment) -> io::Result<Option<u64>> {
    let start_ns = |later: &Pending| {
        let stated = |ring| StoredPart::open(dirs, later, ring, None).ok()?.reader?.coverage;
        let of_parts = (0..later.rings).filter_map(stated).map(|it| it.from_ns).max();
        // In the order that a segment being worked on has them.
        let mut manifests = [DRAFT, READY].map(|it| dirs.work_path(later.segment, it)).into_iter();
        of_parts.or_else(|| manifests.find_map(|path| Some(Manifest::read(&path).ok()?.start_ns)))
    };
    let pending = Listing::of(&dirs.staging)?.pending;
    Ok(pending
        .iter()
        .filter(|it| it.segment.run == segment.run && it.segment > segment)
        .find_map(start_ns))
}

fn readers(parts: &[StoredPart]) -> impl Iterator<Item = &PartReader> {
    parts.iter().filter_map(|part| part.reader.as_ref())
}

/// Copies all that `frame` holds, and moves each part past what it repeats of that.
fn copy_frame(
    mut frame: PartReader,
    parts: &mut [StoredPart],
    merge: &mut Merge<impl Write>,
) -> io::Result<()> {
    let mut reached_ns = 0;
    loop {
        let (next, block) = frame.peek_stored()?;
        let mut has_spill = false;
        for reader in parts.iter_mut().filter_map(|part| part.reader.as_mut()) {
            let (spilled, spilled_block) = reader.peek_stored()?;
            has_spill |= spilled.at_ns().is_some();
            let is_repeat = match (next, spilled) {
                (Next::Packet { .. }, Next::Packet { .. }) => is_same_packet(block, spilled_block),
                (Next::Note(note), Next::Note(spilled)) => {
                    note == merge.opening.with_downtime(spilled)
                }
                _ => false,
            };
            if is_repeat {
                reader.skip_stored();
                break;
            }
        }
        match next {
            // One at a time only while there is something to compare with.
            Next::Packet { recv_ns } if has_spill => {
                merge.packets(Packets { blocks: block, latest_ns: recv_ns })?;
                frame.skip_stored();
                reached_ns = recv_ns;
            }
            Next::Packet { .. } => {
                let packets = frame.take_packets(u64::MAX);
                reached_ns = packets.latest_ns;
                merge.packets(packets)?;
            }
            Next::Note(note) => {
                frame.skip_stored();
                reached_ns = reached_ns.max(reached_by(&note));
                merge.note(note)?;
            }
            Next::Later { .. } | Next::End => break,
        }
    }
    let until_ns = complete_until_ns(reached_ns, parts.len());
    parts.iter_mut().for_each(|part| part.carry_on_from(until_ns));
    Ok(())
}

/// The object's copy may have gained a count of drops.
fn is_same_packet(a: &[u8], b: &[u8]) -> bool {
    let [a, b] = [a, b].map(|it| PacketView::new(it, Order::Little).map(|it| (it.stamp, it.data)));
    a == b
}

/// A ring's file, which is declared blind from where it ends early.
struct StoredPart {
    ring: u16,
    /// `None` if the file never appeared.
    reader: Option<PartReader>,
    /// Set when salvaging. Nothing is missing before it.
    floor_ns: Option<u64>,
    run_start_ns: u64,
    /// The note that says so has been taken.
    has_ended_early: bool,
}

impl StoredPart {
    fn open(
        dirs: &FeedDirs,
        pending: &Pending,
        ring: u16,
        floor_ns: Option<u64>,
    ) -> io::Result<Self> {
        let Pending { segment, rings, .. } = *pending;
        let path = dirs.part_path(segment, ring, rings);
        let mut reader = durable::if_present(PartReader::open(&path, segment, ring))?;
        reader.as_mut().map(PartReader::peek).transpose()?;
        Ok(Self { ring, reader, floor_ns, run_start_ns: segment.run.0, has_ended_early: false })
    }

    fn is_damaged(&self) -> bool {
        self.reader.as_ref().is_none_or(|reader| reader.had_hole || !reader.closed)
    }

    /// The frame has all of the ring's traffic up to `until_ns`.
    fn carry_on_from(&mut self, until_ns: u64) {
        self.floor_ns = self.floor_ns.max(Some(until_ns));
        if let Some(reader) = &mut self.reader {
            reader.latest_ns = Some(reader.whole_until_ns().max(until_ns));
        }
    }

    /// When the blindness begins that the part's early end has yet to declare.
    fn ends_early_at_ns(&self) -> Option<u64> {
        let is_closed = self.reader.as_ref().is_some_and(|reader| reader.closed);
        let floor_ns = self.floor_ns.filter(|_| !is_closed && !self.has_ended_early)?;
        Some(
            self.reader
                .as_ref()
                .map_or(self.run_start_ns, PartReader::whole_until_ns)
                .max(floor_ns),
        )
    }

    fn peek_file(&mut self) -> io::Result<Next> {
        self.reader.as_mut().map_or(Ok(Next::End), PartReader::peek)
    }
}

impl Part for StoredPart {
    fn peek(&mut self) -> io::Result<Next> {
        Ok(match (self.peek_file()?, self.ends_early_at_ns()) {
            (Next::End, Some(at_ns)) => Next::Note(blind_from(self.ring, at_ns)),
            (next, _) => next,
        })
    }

    fn take_note(&mut self) {
        match (self.peek_file(), &mut self.reader) {
            (Ok(Next::Note(_)), Some(reader)) => reader.take_note(),
            _ => self.has_ended_early = true,
        }
    }

    fn take_packets(&mut self, until_ns: u64) -> Packets<'_> {
        self.reader.as_mut().expect("only a file has packets").take_packets(until_ns)
    }
}
