//! Which streams are lines of each other.
//!
//! The view `other_lines` states the rule for named lines in SQL.

use std::collections::{BTreeMap, BTreeSet};

use dz_wire::PortRole;

use crate::incident::Stream;

/// A stream that a recorder heard on one of a feed's lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NamedLine<'a> {
    pub env: &'a str,
    pub feed: &'a str,
    pub role: PortRole,
    pub stream: Stream,
}

#[derive(Clone, Debug, Default)]
pub struct Lines {
    others: BTreeMap<Stream, BTreeSet<Stream>>,
}

impl Lines {
    /// Each of `a`'s lines becomes one of `b`'s too.
    pub fn join(&mut self, [a, b]: [Stream; 2]) {
        let all: BTreeSet<_> =
            [a, b].into_iter().chain(self.others_of(a)).chain(self.others_of(b)).collect();
        for own in &all {
            self.others.insert(*own, all.iter().copied().filter(|it| it != own).collect());
        }
    }

    /// Pairs each stream with those of its role and channel on the feed's other lines. Several
    /// publishers each have numbers of their own, so a source that is on both lines pairs only with itself.
    pub fn add_named<'a>(&mut self, named: impl Iterator<Item = NamedLine<'a>>) {
        let mut channels = BTreeMap::<_, BTreeSet<Stream>>::new();
        for NamedLine { env, feed, role, stream } in named {
            channels.entry((env, feed, role, stream.0.channel_id)).or_default().insert(stream);
        }
        let destination = |(instance, group): Stream| (group, instance.dst_port);
        for streams in channels.values() {
            let sent: BTreeSet<_> =
                streams.iter().map(|it| (it.0.source_addr, destination(*it))).collect();
            let is_on =
                |of: Stream, line: Stream| sent.contains(&(of.0.source_addr, destination(line)));
            for &own in streams {
                let is_line = |other: &Stream| {
                    let is_same_source = own.0.source_addr == other.0.source_addr;
                    destination(own) != destination(*other)
                        && (is_same_source || !(is_on(own, *other) || is_on(*other, own)))
                };
                let others: Vec<_> = streams.iter().copied().filter(is_line).collect();
                if !others.is_empty() {
                    self.others.entry(own).or_default().extend(others);
                }
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.others.is_empty()
    }

    /// Each stream with each of its other lines.
    pub fn pairs(&self) -> impl Iterator<Item = [Stream; 2]> {
        self.others.iter().flat_map(|(own, others)| others.iter().map(|other| [*own, *other]))
    }

    /// The other streams that carry the numbers of this one.
    pub fn others_of(&self, stream: Stream) -> impl Iterator<Item = Stream> + use<'_> {
        self.others.get(&stream).into_iter().flatten().copied()
    }

    /// The one that stands for all of a stream's lines: the least by group and port.
    pub fn first_of(&self, stream: Stream) -> Stream {
        let order = |(instance, group): &Stream| (*group, instance.dst_port, instance.source_addr);
        self.others_of(stream).chain([stream]).min_by_key(order).unwrap_or(stream)
    }
}
