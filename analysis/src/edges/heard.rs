//! When one vantage listened, and in which stretches of send time it heard each stream.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use dz_schemas::{GapRow, Listened, ListeningRow, Reason, RunRow, Time};
use dz_wire::{ChannelInstance, PortRole};
use foldhash::HashMap;

/// Nanoseconds on either clock, or between them.
pub(super) type Nanos = i128;

/// As the tables hold it.
pub(super) fn nanos(time: Time) -> Nanos {
    time.0.min(i64::MAX as u64).into()
}

/// One publisher's channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Channel {
    pub group_addr: Ipv4Addr,
    pub source_addr: Ipv4Addr,
    pub channel_id: u8,
}

/// A counter of a channel's, as some vantage reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Counter {
    pub dst_port: u16,
    pub is_shared: bool,
}

pub(super) fn address(
    group_addr: Ipv4Addr,
    ChannelInstance { source_addr, channel_id, dst_port }: ChannelInstance,
    is_shared: bool,
) -> (Channel, Counter) {
    (Channel { group_addr, source_addr, channel_id }, Counter { dst_port, is_shared })
}

/// One end of a stretch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct End {
    pub send_ns: Nanos,
    pub recv_ns: Nanos,
    pub reset_count: u8,
    pub latency_ns: Nanos,
}

/// Send time that a vantage's runs and gaps cover without a break. It is usually an era.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stretch {
    pub first: End,
    pub last: End,
    pub lowest: u64,
    pub highest: u64,
}

impl Stretch {
    fn new(reset_count: u8, seqs: (u64, u64), sent: [Time; 2], received: [Time; 2]) -> Self {
        let ([send_a, send_b], [recv_a, recv_b]) = (sent.map(nanos), received.map(nanos));
        let end = |send_ns, recv_ns, latency_ns| End { send_ns, recv_ns, reset_count, latency_ns };
        Self {
            first: end(send_a.min(send_b), recv_a.min(recv_b), recv_a - send_a),
            last: end(send_a.max(send_b), recv_a.max(recv_b), recv_b - send_b),
            lowest: seqs.0,
            highest: seqs.1,
        }
    }

    pub fn of_run(run: &RunRow) -> Self {
        let (sent, received) = ([run.first_send_ts, run.last_send_ts], [run.first_ts, run.last_ts]);
        let mut own = Self::new(run.reset_count, (run.first_seq, run.last_seq), sent, received);
        // The publisher's clock may have stepped back within it.
        for send_ns in run.waypoints.iter().map(|it| nanos(it.send_ts)) {
            own.first.send_ns = own.first.send_ns.min(send_ns);
            own.last.send_ns = own.last.send_ns.max(send_ns);
        }
        own
    }
}

/// Sorts them, and joins those that touch.
fn join(stretches: &mut Vec<Stretch>) {
    stretches.sort_by_key(|it| it.first);
    stretches.dedup_by(|next, own| {
        let touches = next.first.send_ns <= own.last.send_ns;
        if touches {
            own.last = own.last.max(next.last);
            (own.lowest, own.highest) =
                (own.lowest.min(next.lowest), own.highest.max(next.highest));
        }
        touches
    });
}

#[derive(Clone, Debug, Default)]
struct Stretches {
    all: Vec<Stretch>,
    joined_len: usize,
}

/// What a vantage's `listening` rows say of one group and port.
#[derive(Clone, Debug)]
pub(super) struct Port {
    pub feed: Arc<str>,
    pub role: PortRole,
    spans: Vec<(Listened, Nanos, Nanos)>,
}

/// From the first to the last time that a port was listened to.
#[derive(Clone, Copy, Debug)]
pub(super) struct Listen {
    pub from_ns: Nanos,
    pub to_ns: Nanos,
    /// It began with joining the group, and not with an object that follows others.
    pub began_with_join: bool,
}

impl Port {
    fn times(&self, state: Listened) -> impl Iterator<Item = (Nanos, Nanos)> + Clone {
        self.spans.iter().filter(move |it| it.0 == state).map(|it| (it.1, it.2))
    }

    pub fn listen(&self) -> Option<Listen> {
        let listening = self.times(Listened::Listening);
        let from_ns = listening.clone().map(|it| it.0).min()?;
        let began_with_join = self.times(Listened::Joining).any(|it| it.0 <= from_ns);
        Some(Listen { from_ns, to_ns: listening.map(|it| it.1).max()?, began_with_join })
    }

    /// Why what was due between these times may have been lost at the vantage, if it may.
    pub fn trouble(&self, from_ns: Nanos, to_ns: Nanos) -> Option<Reason> {
        let troubles =
            self.spans.iter().filter_map(|(state, own_from_ns, own_to_ns)| match state {
                Listened::Trouble(reason) if *own_from_ns < to_ns && from_ns < *own_to_ns => {
                    Some(*reason)
                }
                _ => None,
            });
        let is_watched = self.times(Listened::Watched).any(|it| it.0 <= from_ns && to_ns <= it.1);
        let first = troubles.min_by_key(|it| (*it != Reason::Blind, <&str>::from(*it)));
        first.or((!is_watched).then_some(Reason::HostUnwatched))
    }
}

/// Give it all of one vantage's rows, in any order.
#[derive(Clone, Debug, Default)]
pub struct Heard {
    /// The vantage's environment, or empty.
    pub env: String,
    channels: HashMap<Channel, Vec<(Counter, Stretches)>>,
    ports: HashMap<SocketAddrV4, Port>,
}

impl Heard {
    pub fn add_run(&mut self, run: &RunRow) {
        self.add(address(run.group_addr, run.instance(), run.shared_counter), Stretch::of_run(run));
    }

    pub fn add_gap(&mut self, gap: &GapRow) {
        let (seqs, sent) =
            ((gap.missing_from, gap.missing_to), [gap.before_send_ts, gap.after_send_ts]);
        let stretch = Stretch::new(gap.reset_count, seqs, sent, [gap.before_ts, gap.after_ts]);
        self.add(address(gap.group_addr, gap.instance(), gap.shared_counter), stretch);
    }

    fn add(&mut self, (channel, counter): (Channel, Counter), stretch: Stretch) {
        let counters = self.channels.entry(channel).or_default();
        let at = counters.iter().position(|it| it.0 == counter).unwrap_or_else(|| {
            counters.push((counter, Stretches::default()));
            counters.len() - 1
        });
        let Stretches { all, joined_len } = &mut counters[at].1;
        all.push(stretch);
        if all.len() > 2 * *joined_len + 64 {
            join(all);
            *joined_len = all.len();
        }
    }

    pub fn add_listening(&mut self, row: &ListeningRow) {
        let span = (row.state, nanos(row.from_ts), nanos(row.to_ts));
        for &(role, group, port) in &row.ports {
            let new = || Port { feed: row.feed.clone(), role, spans: Vec::new() };
            let spans =
                &mut self.ports.entry(SocketAddrV4::new(group, port)).or_insert_with(new).spans;
            // Each object states these again, a little longer.
            let mut recent = spans.iter_mut().rev().take(8);
            match recent.find(|it| (it.0, it.1) == (span.0, span.1)) {
                Some(earlier) => earlier.2 = earlier.2.max(span.2),
                None => spans.push(span),
            }
        }
    }

    /// Takes another of the vantage's recordings.
    pub fn absorb(&mut self, other: Self) {
        for (channel, counters) in other.channels {
            for (counter, stretches) in counters {
                stretches.all.into_iter().for_each(|it| self.add((channel, counter), it));
            }
        }
        for (address, port) in other.ports {
            let known = self.ports.entry(address).and_modify(|it| it.spans.extend(&port.spans));
            known.or_insert(port);
        }
    }

    pub(super) fn counters(&self) -> impl Iterator<Item = (Channel, Counter)> {
        let channels = self.channels.iter();
        channels.flat_map(|(channel, counters)| counters.iter().map(|it| (*channel, it.0)))
    }

    pub(super) fn port(&self, channel: Channel, counter: Counter) -> Option<&Port> {
        self.ports.get(&SocketAddrV4::new(channel.group_addr, counter.dst_port))
    }

    /// In order. Vantages may differ on whether ports share a counter, so if either takes them to,
    /// what was heard on any of them counts.
    pub(super) fn stretches(&self, channel: Channel, counter: Counter) -> Vec<Stretch> {
        let bears = |own: Counter| counter.is_shared || own.is_shared || own == counter;
        let counters = self.channels.get(&channel).into_iter().flatten().filter(|it| bears(it.0));
        let mut all = counters.flat_map(|it| &it.1.all).copied().collect();
        join(&mut all);
        all
    }
}
