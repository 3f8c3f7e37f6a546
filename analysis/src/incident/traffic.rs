//! How fast, how late and how steadily one recording's datagrams came.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use dz_wire::{Datagram, Envelope, PortRole, SECOND};
use foldhash::HashMap;

use super::{Distribution, Stream};
use crate::loss::INSTANCES_MAX;

const MILLISECOND: u64 = 1_000_000;
const CELLS_MAX: usize = 1024;
/// Sources whose latency is kept apart. Later ones share one entry, under 0.0.0.0.
const SOURCES_MAX: usize = 64;
const PAUSES_KEPT: usize = 8;
/// A pause is a silence from this length, or from the shorter one if it is ten times the usual.
const SILENT_ALWAYS_NS: u64 = 30 * SECOND;
/// Some venues send a heartbeat only every 30 s or 60 s.
const OTHERS_SILENT_ALWAYS_NS: u64 = 90 * SECOND;
const SILENT_UNUSUAL_NS: u64 = SECOND / 4;

/// What arrived in a stretch of time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cell {
    pub datagrams: u64,
    pub bytes: u64,
    /// Datagrams that had a send time.
    timed: u64,
    latency_sum_ns: i128,
    pub latency_max_ns: i64,
}

impl Default for Cell {
    fn default() -> Self {
        Self { datagrams: 0, bytes: 0, timed: 0, latency_sum_ns: 0, latency_max_ns: i64::MIN }
    }
}

impl Cell {
    pub fn latency_mean_ns(&self) -> Option<i64> {
        self.latency_sum_ns.checked_div(self.timed.into()).map(|mean| mean as i64)
    }

    fn absorb(&mut self, other: &Self) {
        self.datagrams += other.datagrams;
        self.bytes += other.bytes;
        self.timed += other.timed;
        self.latency_sum_ns += other.latency_sum_ns;
        self.latency_max_ns = self.latency_max_ns.max(other.latency_max_ns);
    }
}

/// Cells of equal width, which doubles whenever there are too many.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    doublings: u32,
    /// By their start, in units of the width.
    pub cells: BTreeMap<u64, Cell>,
    /// The one being filled, which is not among them yet. A slow feed adds to it for each datagram.
    latest: (u64, Cell),
}

impl Timeline {
    pub fn width_ns(&self) -> u64 {
        MILLISECOND << self.doublings
    }

    pub fn coarsen(&mut self) {
        self.doublings += 1;
        for (at, cell) in std::mem::take(&mut self.cells) {
            self.cells.entry(at / 2).or_default().absorb(&cell);
        }
    }

    #[inline]
    fn add(&mut self, millisecond: u64, cell: &Cell) {
        if millisecond >> self.doublings != self.latest.0 {
            self.flush();
            self.latest.0 = millisecond >> self.doublings;
        }
        self.latest.1.absorb(cell);
    }

    fn flush(&mut self) {
        let (at, cell) = std::mem::take(&mut self.latest);
        if cell.datagrams > 0 {
            self.cells.entry(at).or_default().absorb(&cell);
        }
        while self.cells.len() > CELLS_MAX {
            self.coarsen();
        }
    }
}

/// The most that arrived in one of the clock's milliseconds, or seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Peak {
    pub datagrams: u64,
    /// When that one began.
    pub at_ns: u64,
    /// Of payload, perhaps in another.
    pub bytes: u64,
}

impl Peak {
    fn consider(&mut self, at_ns: u64, cell: &Cell) {
        if cell.datagrams > self.datagrams {
            (self.datagrams, self.at_ns) = (cell.datagrams, at_ns);
        }
        self.bytes = self.bytes.max(cell.bytes);
    }
}

/// When one instance was heard from.
#[derive(Clone, Debug)]
pub struct Presence {
    pub stream: Stream,
    pub role: PortRole,
    pub first_ns: u64,
    pub last_ns: u64,
    next_seq: u64,
    silent_always_ns: u64,
    /// The length and start of the longest waits for the next number, longest first.
    pauses: [(u64, u64); PAUSES_KEPT],
    source: usize,
}

impl Presence {
    /// When it sent nothing for unusually long, up to `end_ns`. Only mktdata has heartbeats, so
    /// no other port is ever silent. A stretch in which numbers went missing is a gap instead.
    pub fn silences(&self, end_ns: u64) -> impl Iterator<Item = (u64, u64)> {
        let limit_ns = match self.pauses[PAUSES_KEPT - 1].0 {
            0 => self.silent_always_ns,
            usual_ns => usual_ns.saturating_mul(10).clamp(SILENT_UNUSUAL_NS, self.silent_always_ns),
        };
        let last = (end_ns.saturating_sub(self.last_ns), self.last_ns);
        let has_heartbeats = self.role == PortRole::Mktdata;
        (self.pauses.into_iter().chain([last]))
            .filter(move |(length_ns, _)| has_heartbeats && *length_ns >= limit_ns)
            .map(|(length_ns, from_ns)| (from_ns, from_ns + length_ns))
    }
}

/// Call [`Self::finish`] before reading it.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub total: Cell,
    pub timeline: Timeline,
    pub peak_millisecond: Peak,
    pub peak_second: Peak,
    /// From send to receive, for each source, since each has its own clock.
    pub latency: Vec<(Ipv4Addr, Distribution)>,
    pub instances: Vec<Presence>,
    index: HashMap<Stream, usize>,
    latest: usize,
    /// The ones being filled, with their starts.
    millisecond: (u64, Cell),
    second: (u64, Cell),
    /// The starts of the millisecond that was filled last, and of the greatest.
    last_millisecond_ns: u64,
    greatest_millisecond_ns: u64,
}

impl Traffic {
    #[inline(always)]
    pub fn take(&mut self, datagram: &Datagram<'_>, envelope: Option<&Envelope>) {
        let recv_ns = datagram.recv_ns;
        if recv_ns.wrapping_sub(self.millisecond.0) >= MILLISECOND {
            self.roll(recv_ns);
        }
        self.millisecond.1.datagrams += 1;
        self.millisecond.1.bytes += u64::from(datagram.wire_len);

        let Some(envelope) = envelope else { return };
        let stream = (envelope.instance(), *datagram.dst.ip());
        if self.instances.get(self.latest).is_none_or(|it| it.stream != stream) {
            let known = self.index.get(&stream).copied();
            let Some(index) = known.or_else(|| self.add(stream, *envelope)) else { return };
            self.latest = index;
        }
        let presence = &mut self.instances[self.latest];
        let pause_ns = recv_ns.saturating_sub(presence.last_ns);
        let shortest = &mut presence.pauses[PAUSES_KEPT - 1];
        if pause_ns > shortest.0 && envelope.seq <= presence.next_seq {
            *shortest = (pause_ns, presence.last_ns);
            presence.pauses.sort_unstable_by(|a, b| b.cmp(a));
        }
        (presence.last_ns, presence.next_seq) = (recv_ns, envelope.end());

        if let Some(send_ns @ 1..) = envelope.send_ns {
            let (latency_ns, cell) =
                (recv_ns.wrapping_sub(send_ns) as i64, &mut self.millisecond.1);
            self.latency[presence.source].1.record(latency_ns);
            cell.timed += 1;
            cell.latency_sum_ns += i128::from(latency_ns);
            cell.latency_max_ns = cell.latency_max_ns.max(latency_ns);
        }
    }

    pub fn finish(&mut self) {
        self.roll(0);
        self.timeline.flush();
    }

    /// When listening ended, given the greatest time that the input speaks of. That is earlier if
    /// the clock stepped back and had not caught up.
    pub fn listened_until_ns(&self, greatest_ns: u64) -> u64 {
        let is_an_arrival = greatest_ns.wrapping_sub(self.greatest_millisecond_ns) < MILLISECOND;
        let has_stepped_back = self.last_millisecond_ns < self.greatest_millisecond_ns;
        if is_an_arrival && has_stepped_back { self.last_millisecond_ns } else { greatest_ns }
    }

    pub fn presence(&self, stream: &Stream) -> Option<&Presence> {
        self.index.get(stream).map(|index| &self.instances[*index])
    }

    #[cold]
    fn add(&mut self, stream: Stream, first: Envelope) -> Option<usize> {
        if self.instances.len() == INSTANCES_MAX {
            return None;
        }
        let known = self.latency.iter().position(|(addr, _)| *addr == stream.0.source_addr);
        let source = known.unwrap_or(self.latency.len().min(SOURCES_MAX));
        if source == self.latency.len() {
            let addr =
                if source < SOURCES_MAX { stream.0.source_addr } else { Ipv4Addr::UNSPECIFIED };
            self.latency.push((addr, Distribution::default()));
        }
        self.index.insert(stream, self.instances.len());
        self.instances.push(Presence {
            stream,
            role: first.role,
            first_ns: first.recv_ns,
            last_ns: first.recv_ns,
            next_seq: first.end(),
            silent_always_ns: if first.protocol.is_doublezero() {
                SILENT_ALWAYS_NS
            } else {
                OTHERS_SILENT_ALWAYS_NS
            },
            pauses: Default::default(),
            source,
        });
        Some(self.instances.len() - 1)
    }

    fn roll(&mut self, recv_ns: u64) {
        let next = (recv_ns - recv_ns % MILLISECOND, Cell::default());
        let (at_ns, cell) = std::mem::replace(&mut self.millisecond, next);
        if cell.datagrams == 0 {
            return;
        }
        self.last_millisecond_ns = at_ns;
        self.greatest_millisecond_ns = self.greatest_millisecond_ns.max(at_ns);
        if at_ns.wrapping_sub(self.second.0) >= SECOND {
            self.second = (at_ns - at_ns % SECOND, Cell::default());
        }
        self.second.1.absorb(&cell);
        self.total.absorb(&cell);
        self.peak_millisecond.consider(at_ns, &cell);
        self.peak_second.consider(self.second.0, &self.second.1);
        self.timeline.add(at_ns / MILLISECOND, &cell);
    }
}
