//! Finds the streams that carry the same datagrams, and which had each first.

use std::collections::hash_map::Entry;
use std::hash::BuildHasher;
use std::net::SocketAddrV4;

use dz_wire::{Datagram, Envelope};
use foldhash::HashMap;
use foldhash::quality::FixedState;

use crate::incident::{RACE_NS, Standing, Stream};
use crate::loss::INSTANCES_MAX;

/// Past this many in [`RACE_NS`], a datagram is forgotten sooner.
const REMEMBERED_MAX: usize = 1 << 18;
/// Without a send time, a few first messages could be alike by chance.
const UNTIMED_MATCHES_MIN: u64 = 3;
/// Of the smaller stream's datagrams, one in this many must match. Lines that pack their messages
/// differently match only where both start a datagram.
const MATCHING_SHARE: u64 = 20;

/// One arrival, and what it would have in common with its copy on another line.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    stream: Stream,
    source_port: u16,
    has_send_time: bool,
    digest: u64,
    recv_ns: u64,
}

impl Sighting {
    /// `None` for a heartbeat that takes no number, since many are alike.
    #[inline]
    pub fn of(datagram: &Datagram<'_>, envelope: &Envelope) -> Option<Self> {
        let Envelope {
            source, destination, channel_id, session, seq, count, send_ns, recv_ns, ..
        } = *envelope;
        let shared = datagram.protocol.shared_between_lines(datagram.payload);
        (count > 0).then(|| Self {
            stream: (envelope.instance(), *destination.ip()),
            source_port: source.port(),
            has_send_time: send_ns.is_some_and(|ns| ns > 0),
            digest: FixedState::default().hash_one((channel_id, session, seq, send_ns, shared)),
            recv_ns,
        })
    }
}

/// One stream's results, over the datagrams that another had too.
#[derive(Clone, Debug)]
pub struct LineStanding {
    pub stream: Stream,
    /// Of its first datagram.
    pub source: SocketAddrV4,
    pub standing: Standing,
    datagrams: u64,
    has_send_time: bool,
}

/// A datagram's first arrival.
#[derive(Clone, Copy, Debug)]
struct First {
    recv_ns: u64,
    /// The index of its stream.
    line: u32,
    is_decided: bool,
}

/// Takes one vantage's arrivals in order of receive time.
#[derive(Debug, Default)]
pub struct LineRace {
    /// In the order first heard.
    pub lines: Vec<LineStanding>,
    index: HashMap<Stream, u32>,
    /// By digest: those since `began_ns`, and those of the stretch before.
    recent: HashMap<u64, First>,
    earlier: HashMap<u64, First>,
    began_ns: u64,
    /// By the indexes of two streams, the lesser first.
    matches: HashMap<(u32, u32), u64>,
}

impl LineRace {
    pub fn take(&mut self, sighting: &Sighting) {
        let Sighting { stream, source_port, has_send_time, digest, recv_ns } = *sighting;
        let line = match self.index.entry(stream) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(_) if self.lines.len() == INSTANCES_MAX => return,
            Entry::Vacant(new) => {
                let (source, standing) =
                    (SocketAddrV4::new(stream.0.source_addr, source_port), Standing::default());
                self.lines.push(LineStanding {
                    stream,
                    source,
                    standing,
                    datagrams: 0,
                    has_send_time,
                });
                *new.insert(self.lines.len() as u32 - 1)
            }
        };
        self.lines[line as usize].datagrams += 1;
        if recv_ns.abs_diff(self.began_ns) > RACE_NS || self.recent.len() == REMEMBERED_MAX {
            std::mem::swap(&mut self.recent, &mut self.earlier);
            self.recent.clear();
            self.began_ns = recv_ns;
        }
        let first = match self.recent.entry(digest) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => match self
                .earlier
                .get_mut(&digest)
                .filter(|it| it.recv_ns.abs_diff(recv_ns) <= RACE_NS)
            {
                Some(first) => first,
                None => {
                    new.insert(First { recv_ns, line, is_decided: false });
                    return;
                }
            },
        };
        let (instance, group) = self.lines[first.line as usize].stream;
        if (group, instance.dst_port) == (stream.1, stream.0.dst_port) {
            return;
        }
        *self.matches.entry((first.line.min(line), first.line.max(line))).or_default() += 1;
        if std::mem::replace(&mut first.is_decided, true) {
            return;
        }
        // Stamps can run backwards, so the first to be taken need not be the first.
        let winner = if recv_ns < first.recv_ns { line } else { first.line };
        match recv_ns.abs_diff(first.recv_ns) {
            0 => {
                [line, first.line].iter().for_each(|it| self.lines[*it as usize].standing.ties += 1)
            }
            lead_ns => self.lines[winner as usize].standing.lead.record(lead_ns as i64),
        }
    }

    /// The streams that have proved to be lines of one feed.
    pub fn pairs(&self) -> impl Iterator<Item = [Stream; 2]> {
        self.matches.iter().filter_map(|(&(a, b), &matches)| {
            let [a, b] = [a, b].map(|it| &self.lines[it as usize]);
            let is_enough = a.has_send_time || matches >= UNTIMED_MATCHES_MIN;
            let is_usual = matches * MATCHING_SHARE >= a.datagrams.min(b.datagrams);
            (is_enough && is_usual).then_some([a.stream, b.stream])
        })
    }
}
