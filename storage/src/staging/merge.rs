//! Merges the parts of a segment into its object by receive time, whether they are read from
//! memory or from files.

use std::collections::BTreeMap;
use std::io::{self, Write};

use dz_wire::{Cause, Chain, Loss, Note};

use super::part::{Coverage, Packets};
use super::{ChainEnd, Segment};
use crate::{ObjectHeader, ObjectWriter};

/// What an object must be told of those before it.
#[derive(Clone, Debug)]
pub struct Opening {
    pub(super) chain: Chain,
    run_start_ns: u64,
    /// For a run's first segment: when the run before it ended.
    previous_run_until_ns: Option<u64>,
}

impl Opening {
    /// A run's first segment follows `published`. Any other follows the segment before it.
    pub fn of(segment: Segment, published: Option<ChainEnd>) -> Self {
        let published = published.filter(|_| segment.seq == 0);
        let previous_run_until_ns = published.as_ref().map(|end| end.until_ns);
        let predecessor = match segment.seq.checked_sub(1) {
            Some(seq) => Some(Segment { seq, ..segment }.id()),
            None => published.and_then(|end| end.last),
        };
        let chain = Chain { id: segment.id(), predecessor, recovered: false };
        Self { chain, run_start_ns: segment.run.0, previous_run_until_ns }
    }

    /// Capture knows only when its run started. The blindness began when the last one ended.
    pub(super) fn with_downtime(&self, note: Note) -> Note {
        match (note, self.previous_run_until_ns) {
            (Note::Loss { ring, loss }, Some(until_ns))
                if loss.cause == Cause::Blind && loss.from_ns == self.run_start_ns =>
            {
                Note::Loss { ring, loss: Loss::blind(until_ns.min(loss.from_ns), loss.to_ns) }
            }
            _ => note,
        }
    }
}

/// What a [`Part`] has next.
#[derive(Clone, Copy, Debug)]
pub(super) enum Next {
    Packet {
        recv_ns: u64,
    },
    Note(Note),
    /// Nothing yet, and what comes will be later than this.
    Later {
        than_ns: u64,
    },
    End,
}

impl Next {
    /// The earliest time that it can have.
    pub fn at_ns(self) -> Option<u64> {
        match self {
            Self::Packet { recv_ns } => Some(recv_ns),
            Self::Note(note) => Some(note.at_ns()),
            Self::Later { than_ns } => Some(than_ns.saturating_add(1)),
            Self::End => None,
        }
    }
}

/// What one ring captured for the segment, in its order.
pub(super) trait Part {
    fn peek(&mut self) -> io::Result<Next>;

    /// Consumes the note that was peeked.
    fn take_note(&mut self);

    /// Consumes the packet that was peeked, and those after it that are not later than `until_ns`.
    fn take_packets(&mut self, until_ns: u64) -> Packets<'_>;
}

/// Why a merge has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advance {
    /// It has written as much as it was asked to.
    More,
    /// A part may yet bring something earlier than all that the others have.
    Waiting,
    Complete,
}

pub(super) struct Merge<W> {
    pub writer: ObjectWriter<W>,
    pub opening: Opening,
    /// The greatest time of anything written.
    pub latest_ns: u64,
    /// By ring: where a blind interval was opened that has not been closed.
    pub blind_since_ns: BTreeMap<u16, u64>,
}

impl<W: Write> Merge<W> {
    pub fn new(out: W, header: ObjectHeader, opening: Opening) -> io::Result<Self> {
        let writer = ObjectWriter::new(out, header, opening.chain.clone())?;
        Ok(Self { writer, opening, latest_ns: 0, blind_since_ns: BTreeMap::new() })
    }

    /// Takes from whichever part is earliest, so each ring keeps its own order, until about
    /// `bytes_max` more are written.
    pub fn run(&mut self, parts: &mut [impl Part], bytes_max: u64) -> io::Result<Advance> {
        let stop_at = self.writer.written().saturating_add(bytes_max);
        loop {
            let (mut earliest, mut runner_up_ns) = (None::<(u64, usize, Next)>, u64::MAX);
            for (ring, part) in parts.iter_mut().enumerate() {
                let next = part.peek()?;
                let Some(at_ns) = next.at_ns() else { continue };
                if earliest.is_none_or(|(best_ns, ..)| at_ns < best_ns) {
                    let beaten = earliest.replace((at_ns, ring, next));
                    runner_up_ns = beaten.map_or(runner_up_ns, |(beaten_ns, ..)| beaten_ns);
                } else {
                    runner_up_ns = runner_up_ns.min(at_ns);
                }
            }
            match earliest {
                None => return Ok(Advance::Complete),
                Some((.., Next::Later { .. })) => return Ok(Advance::Waiting),
                Some(_) if self.writer.written() >= stop_at => return Ok(Advance::More),
                Some((_, ring, Next::Note(note))) => {
                    parts[ring].take_note();
                    self.note(note)?;
                }
                Some((_, ring, _)) => self.packets(parts[ring].take_packets(runner_up_ns))?,
            }
        }
    }

    pub fn note(&mut self, note: Note) -> io::Result<()> {
        self.latest_ns = self.latest_ns.max(note.at_ns());
        match note {
            Note::Opens { key, at_ns } if key.cause == Cause::Blind => {
                let since_ns = self.blind_since_ns.entry(key.ring).or_insert(at_ns);
                *since_ns = at_ns.min(*since_ns);
            }
            Note::Loss { ring, loss } if loss.cause == Cause::Blind => {
                self.blind_since_ns.remove(&ring);
            }
            _ => {}
        }
        self.writer.note(&self.opening.with_downtime(note))
    }

    pub fn packets(&mut self, packets: Packets<'_>) -> io::Result<()> {
        self.latest_ns = self.latest_ns.max(packets.latest_ns);
        self.writer.packet_blocks(packets.blocks)
    }
}

/// The time that all the parts cover. `to_ns` stands in for their own ends.
pub(super) fn common_coverage(stated: &[Coverage], to_ns: Option<u64>) -> Option<Coverage> {
    let to_ns = to_ns.or(stated.iter().map(|it| it.to_ns).min())?;
    let from_ns = stated.iter().map(|it| it.from_ns).max()?;
    Some(Coverage { from_ns: from_ns.min(to_ns), to_ns })
}
