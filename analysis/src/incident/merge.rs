//! Joins several recordings' copies into one series, with each datagram once.

use std::cmp::{Ordering, Reverse};
use std::collections::{BinaryHeap, VecDeque};
use std::hash::BuildHasher;

use dz_wire::{ChannelInstance, Datagram, Envelope};
use foldhash::HashMap;
use foldhash::quality::RandomState;

use super::Stream;

/// Datagrams that wait, for other copies and for those that were sent before them.
const HELD: usize = 16_384;
/// Datagrams whose later copies are still recognised.
const REMEMBERED: usize = 131_072;
/// Past this many versions of one datagram, the header plainly identifies nothing.
const VERSIONS_MAX: usize = 8;
/// How far back among datagrams of one send time a hole is looked for.
const BURST_MAX: usize = 1024;
const DIFFERENCES_KEPT: usize = 100;

/// What copies of one datagram have in common, even if they differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Key {
    stream: Stream,
    seq: u64,
    send_ns: u64,
    session: u64,
    /// A heartbeat can have the number of the datagram after it.
    count: u32,
}

/// One lane's copy of a datagram. `T` is the caller's handle on its bytes.
#[derive(Debug)]
pub struct Copy<T> {
    pub lane: usize,
    pub handle: T,
}

/// The copies that have the same bytes.
#[derive(Debug)]
struct Version<T> {
    /// Unset if the capture cut it short, which makes it a copy of any other.
    digest: Option<u64>,
    /// A bit for each lane, modulo 64.
    lanes: u64,
    /// The earliest, until it is given out.
    copy: Option<Copy<T>>,
    recv_ns: u64,
    first_lane: u32,
}

#[derive(Debug)]
struct Entry<T> {
    key: Key,
    /// Once it has been given out, the one that was chosen.
    first: Version<T>,
    others: Vec<Version<T>>,
}

/// Two lanes hold different bytes under one number and send time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Difference {
    pub instance: ChannelInstance,
    pub seq: u64,
    pub lanes: [usize; 2],
}

/// How many of the merged datagrams one lane had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holding {
    pub held: u64,
    /// Those that no other lane had.
    pub alone: u64,
}

#[derive(Debug)]
pub struct Merger<T> {
    pub holdings: Vec<Holding>,
    /// Copies that differ from the first, and the earliest of those.
    pub differing: u64,
    pub differences: Vec<Difference>,
    /// In order of arrival. An entry's id is its ordinal.
    entries: VecDeque<Entry<T>>,
    forgotten: u64,
    /// Of the entries from `indexed.0` to `indexed.1`. It is caught up only when it is needed.
    index: HashMap<Key, u64>,
    indexed: (u64, u64),
    newest_send_ns: u64,
    /// Ranks and ids of what waits: what came in order, and what did not.
    orderly: VecDeque<(u64, u64)>,
    stragglers: BinaryHeap<Reverse<(u64, u64)>>,
    hasher: RandomState,
}

impl<T> Merger<T> {
    pub fn new(lanes: usize) -> Self {
        Self {
            holdings: vec![Holding::default(); lanes],
            differing: 0,
            differences: Vec::new(),
            entries: VecDeque::new(),
            forgotten: 0,
            index: HashMap::default(),
            indexed: (0, 0),
            newest_send_ns: 0,
            orderly: VecDeque::new(),
            stragglers: BinaryHeap::new(),
            hasher: RandomState::default(),
        }
    }

    /// Datagrams are given out in order of `rank`, which should mostly rise.
    #[inline]
    pub fn offer(&mut self, rank: u64, datagram: &Datagram<'_>, copy: Copy<T>) {
        let Datagram { src, dst, payload, recv_ns, .. } = *datagram;
        let (digest, lane) = (self.hasher.hash_one(payload), copy.lane);
        // What has no number is known only by its bytes.
        let key = match datagram.envelope() {
            Some(it @ Envelope { seq, session, count, .. }) => Key {
                stream: (it.instance(), *dst.ip()),
                seq,
                send_ns: it.send_ns.unwrap_or(0),
                session,
                count,
            },
            None => {
                let instance =
                    ChannelInstance { source_addr: *src.ip(), channel_id: 0, dst_port: dst.port() };
                Key { stream: (instance, *dst.ip()), seq: digest, send_ns: 0, session: 0, count: 0 }
            }
        };
        let version = Version {
            digest: (payload.len() >= datagram.wire_len as usize).then_some(digest),
            lanes: 1 << (lane % 64),
            copy: Some(copy),
            recv_ns,
            first_lane: lane as u32,
        };
        match self.find(&key) {
            Some(id) => self.join(rank, id, version),
            None => {
                self.entries.push_back(Entry { key, first: version, others: Vec::new() });
                self.newest_send_ns = self.newest_send_ns.max(key.send_ns);
                self.holdings[lane].held += 1;
                self.holdings[lane].alone += 1;
                self.wait(rank, self.next_id() - 1);
            }
        }
    }

    /// Gives out what has waited long enough, or with `all` everything.
    #[inline]
    pub fn release<E>(
        &mut self,
        all: bool,
        mut give: impl FnMut(Copy<T>) -> Result<(), E>,
    ) -> Result<(), E> {
        while self.orderly.len() + self.stragglers.len() > if all { 0 } else { HELD } {
            let straggler = self.stragglers.peek().map(|it| it.0);
            let next = self.orderly.pop_front_if(|first| straggler.is_none_or(|it| *first < it));
            let (_, id) = next.or_else(|| self.stragglers.pop().map(|it| it.0)).expect("counted");
            if let Some(at) = id.checked_sub(self.forgotten) {
                self.entries[at as usize].settle(&mut give)?;
            }
        }
        while self.entries.len() > REMEMBERED {
            // Only a rank far in the future keeps one waiting for so long.
            self.entries.pop_front().expect("counted").settle(&mut give)?;
            self.forgotten += 1;
        }
        Ok(())
    }

    fn next_id(&self) -> u64 {
        self.forgotten + self.entries.len() as u64
    }

    fn wait(&mut self, rank: u64, id: u64) {
        match self.orderly.back().map(|(last, _)| last.cmp(&rank)) {
            Some(Ordering::Greater) => self.stragglers.push(Reverse((rank, id))),
            Some(Ordering::Equal) => self.orderly.insert(self.place_in_burst(rank, id), (rank, id)),
            _ => self.orderly.push_back((rank, id)),
        }
    }

    /// A burst may share one send time. What fills a hole in it goes before the higher numbers.
    fn place_in_burst(&self, rank: u64, id: u64) -> usize {
        let key = |id: u64| Some(self.entries.get(id.checked_sub(self.forgotten)? as usize)?.key);
        let Some(new) = key(id) else { return self.orderly.len() };
        let burst = self.orderly.iter().enumerate().rev().take(BURST_MAX);
        let burst =
            burst.take_while(|(_, it)| it.0 == rank).filter_map(|(at, it)| Some((at, key(it.1)?)));
        let own = burst.filter(|(_, it)| (it.stream, it.session) == (new.stream, new.session));
        own.take_while(|(_, it)| it.seq > new.seq).last().map_or(self.orderly.len(), |(at, _)| at)
    }

    #[inline]
    fn find(&mut self, key: &Key) -> Option<u64> {
        let id = match self.entries.back()? {
            latest if latest.key == *key => self.next_id() - 1,
            _ if key.send_ns > self.newest_send_ns => return None,
            _ => self.look_up(key)?,
        };
        let entry = &self.entries[id.checked_sub(self.forgotten)? as usize];
        (entry.others.len() + 1 < VERSIONS_MAX).then_some(id)
    }

    fn look_up(&mut self, key: &Key) -> Option<u64> {
        if self.indexed.0 + (REMEMBERED as u64) < self.forgotten {
            self.index.retain(|_, id| *id >= self.forgotten);
            self.indexed.0 = self.forgotten;
        }
        for id in self.indexed.1.max(self.forgotten)..self.next_id() {
            self.index.insert(self.entries[(id - self.forgotten) as usize].key, id);
        }
        self.indexed.1 = self.next_id();
        self.index.get(key).copied()
    }

    fn join(&mut self, rank: u64, id: u64, new: Version<T>) {
        let Entry { key, first, others } = &mut self.entries[(id - self.forgotten) as usize];
        let (lanes, lane) =
            (others.iter().fold(first.lanes, |all, it| all | it.lanes), new.first_lane as usize);
        if lanes & new.lanes == 0 {
            self.holdings[lane].held += 1;
            self.holdings[first.first_lane as usize].alone -= u64::from(lanes.is_power_of_two());
        }
        let (is_given, first_lane) = (first.copy.is_none(), first.first_lane as usize);
        let is_same = |it: &&mut Version<T>| it.digest.zip(new.digest).is_none_or(|(a, b)| a == b);
        if let Some(same) = std::iter::once(first).chain(&mut *others).find(is_same) {
            let merit = |it: &Version<T>| (it.digest.is_some(), Reverse(it.recv_ns));
            if same.copy.is_some() && merit(&new) > merit(same) {
                (same.digest, same.copy, same.recv_ns) = (new.digest, new.copy, new.recv_ns);
            }
            same.lanes |= new.lanes;
            return;
        }
        if lanes & new.lanes == 0 {
            self.differing += 1;
            if self.differences.len() < DIFFERENCES_KEPT {
                let (instance, seq) = (key.stream.0, key.seq);
                self.differences.push(Difference { instance, seq, lanes: [first_lane, lane] });
            }
        }
        others.push(new);
        if is_given {
            self.wait(rank, id);
        }
    }
}

impl<T> Entry<T> {
    /// Gives out the version that most lanes hold, and any other that one of those lanes holds
    /// too, since then both were sent.
    #[inline]
    fn settle<E>(&mut self, give: &mut impl FnMut(Copy<T>) -> Result<(), E>) -> Result<(), E> {
        let merit = |it: &Version<T>| it.lanes.count_ones();
        for other in &mut self.others {
            if self.first.copy.is_some() && merit(other) > merit(&self.first) {
                std::mem::swap(&mut self.first, other);
            }
        }
        self.first.copy.take().map_or(Ok(()), &mut *give)?;
        for other in &mut self.others {
            let copy = other.copy.take().filter(|_| other.lanes & self.first.lanes != 0);
            copy.map_or(Ok(()), &mut *give)?;
        }
        Ok(())
    }
}
