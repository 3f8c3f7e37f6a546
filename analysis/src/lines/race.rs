//! Finds the streams that carry the same datagrams, and which had each first.

use std::collections::hash_map::Entry;
use std::hash::BuildHasher;
use std::net::SocketAddrV4;

use dz_wire::{ChannelInstance, Datagram, Envelope, Protocol};
use foldhash::HashMap;
use foldhash::quality::FixedState;

use crate::incident::{RACE_NS, Standing, Stream};
use crate::loss::INSTANCES_MAX;

/// Past this many in [`RACE_NS`], a datagram is forgotten sooner.
const REMEMBERED_MAX: usize = 1 << 18;
/// Without a send time, a few first messages could be alike by chance.
const UNTIMED_MATCHES_MIN: u64 = 3;
/// Of the smaller line's datagrams, one in this many must match. Where numbers count messages it is
/// fewer, since lines that pack them differently match only where both start a datagram.
const MATCHING_SHARE: u64 = 4;
const MATCHING_SHARE_OF_MESSAGES: u64 = 20;

/// One arrival, and what it would have in common with its copy on another line.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    stream: Stream,
    source_port: u16,
    protocol: Protocol,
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
            protocol: datagram.protocol,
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
    protocol: Protocol,
    has_send_time: bool,
}

impl LineStanding {
    /// Two DoubleZero feeds can have the same definitions, so all of a channel's ports are one line.
    fn channel(&self) -> Stream {
        let (instance, group) = self.stream;
        let dst_port = if self.protocol.is_doublezero() { 0 } else { instance.dst_port };
        (ChannelInstance { dst_port, ..instance }, group)
    }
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
        let Sighting { stream, source_port, protocol, has_send_time, digest, recv_ns } = *sighting;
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
                    protocol,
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
        let lines = |&(a, b): &(u32, u32)| [a, b].map(|it| &self.lines[it as usize]);
        let channels = |[a, b]: [&LineStanding; 2]| {
            (a.channel().min(b.channel()), a.channel().max(b.channel()))
        };
        let (mut datagrams, mut matches) =
            (HashMap::<_, u64>::default(), HashMap::<_, u64>::default());
        self.lines
            .iter()
            .for_each(|it| *datagrams.entry(it.channel()).or_default() += it.datagrams);
        self.matches
            .iter()
            .for_each(|(pair, count)| *matches.entry(channels(lines(pair))).or_default() += count);
        let is_proved = move |[a, b]: &[&LineStanding; 2]| {
            let count = matches[&channels([a, b])];
            let share = if a.protocol.counts_messages() {
                MATCHING_SHARE_OF_MESSAGES
            } else {
                MATCHING_SHARE
            };
            (a.has_send_time || count >= UNTIMED_MATCHES_MIN)
                && count * share >= datagrams[&a.channel()].min(datagrams[&b.channel()])
        };
        self.matches.keys().map(lines).filter(is_proved).map(|pair| pair.map(|it| it.stream))
    }
}
