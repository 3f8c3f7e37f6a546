//! Counts the numbers that stay missing, from samples of the instance tables.
//!
//! A gap on arrival is often no loss: the datagram comes a moment later, on another ring, or on
//! another port that shares the counter. So this compares a channel's arrivals with the span of
//! its numbers, and believes a shortfall only once it has lasted.

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use dz_wire::{ChannelInstance, PortRole};

use super::InstanceHealth;

/// As long as a gap stays open for a verdict.
const LASTS: Duration = Duration::from_nanos(dz_analysis::loss::GAP_OPEN_NS);

#[derive(Default)]
pub(crate) struct StayMissing {
    /// By source and channel id.
    channels: BTreeMap<(Ipv4Addr, u8), History>,
}

#[derive(Default)]
struct History {
    shortfalls: VecDeque<(Instant, u64)>,
    counted: u64,
}

/// Some numbers of one counter.
#[derive(Clone, Copy)]
struct Span {
    first: u64,
    last: u64,
    arrived: i128,
}

impl Span {
    fn of(health: &InstanceHealth) -> Self {
        let (first, last) = (health.era.first, health.highest);
        let arrived = i128::from(last) - i128::from(first) + 1 - i128::from(health.era.outstanding);
        Self { first, last, arrived }
    }

    fn with(self, other: Self) -> Self {
        let (first, last) = (self.first.min(other.first), self.last.max(other.last));
        Self { first, last, arrived: self.arrived + other.arrived }
    }

    /// `None` if more arrived than it has numbers, so that it is not of one counter.
    fn shortfall(self) -> Option<u64> {
        (i128::from(self.last) - i128::from(self.first) + 1 - self.arrived).try_into().ok()
    }
}

/// `parts` are a channel's ports, each as every ring has seen it.
fn shortfall(parts: &[(u16, InstanceHealth)]) -> u64 {
    let Some((_, newest)) = parts.iter().max_by_key(|(_, it)| it.era.began_ns) else { return 0 };
    let mut ports = BTreeMap::<u16, Span>::new();
    for (port, health) in parts {
        let has_restarted = newest.eras > 1 && health.latest_ns < newest.era.began_ns;
        if health.era.reset_count == newest.era.reset_count && !has_restarted {
            let span = Span::of(health);
            ports.entry(*port).and_modify(|it| *it = it.with(span)).or_insert(span);
        }
    }
    let apart = ports.values().filter_map(|it| it.shortfall()).fold(0, u64::saturating_add);
    let shared = ports.into_values().reduce(Span::with).and_then(Span::shortfall);
    shared.map_or(apart, |shared| shared.min(apart))
}

impl StayMissing {
    /// Takes every ring's instances, and returns how many more numbers have stayed missing.
    pub fn sample(
        &mut self,
        instances: impl Iterator<Item = (ChannelInstance, PortRole, InstanceHealth)>,
        now: Instant,
    ) -> u64 {
        let mut channels = BTreeMap::<_, Vec<_>>::new();
        for (instance, _, health) in instances.filter(|(.., health)| health.eras > 0) {
            let parts = channels.entry((instance.source_addr, instance.channel_id)).or_default();
            parts.push((instance.dst_port, health));
        }
        self.channels.retain(|key, _| channels.contains_key(key));
        let mut more = 0_u64;
        for (key, parts) in channels {
            let History { shortfalls, counted } = self.channels.entry(key).or_default();
            shortfalls.push_back((now, shortfall(&parts)));
            while shortfalls.get(1).is_some_and(|(at, _)| *at + LASTS <= now) {
                shortfalls.pop_front();
            }
            if shortfalls[0].0 + LASTS <= now {
                let lasting = shortfalls.iter().map(|(_, it)| *it).min().unwrap_or(0);
                more = more.saturating_add(lasting.saturating_sub(*counted));
                // It falls again with a new era.
                *counted = lasting;
            }
        }
        more
    }
}

#[cfg(test)]
mod tests {
    use dz_wire::Envelope;

    use super::super::Instances;
    use super::super::instances::tests::envelope;
    use super::*;
    use crate::FeedSettings;

    struct Sent {
        ring: usize,
        port: u16,
        sequence: u64,
        reset_count: u8,
    }

    const PLAIN: Sent = Sent { ring: 0, port: 1, sequence: 0, reset_count: 0 };

    /// Sends 3,000 at 100 a second, leaving out those that `nth` has none for.
    fn stay_missing(nth: impl Fn(u64) -> Option<Sent>) -> u64 {
        let feed = FeedSettings::new("tob", Ipv4Addr::LOCALHOST, "lo", &[1, 2]);
        let mut rings = [Instances::new(&feed), Instances::new(&feed)];
        let (mut counter, start, mut total) = (StayMissing::default(), Instant::now(), 0);
        for at in 0..3000 {
            if let Some(Sent { ring, port: dst_port, sequence, reset_count }) = nth(at) {
                let first = envelope(feed.group, dst_port, at + 1);
                rings[ring].observe(
                    &Envelope { seq: sequence, session: reset_count.into(), ..first },
                    false,
                );
            }
            if at % 100 == 99 {
                let instances = rings.iter().flat_map(Instances::iter);
                total += counter.sample(instances, start + Duration::from_millis(10 * at));
            }
        }
        total
    }

    #[test]
    fn only_numbers_that_never_come_are_counted_and_each_once() {
        type Traffic = fn(u64) -> Sent;
        let kinds: [(&str, Traffic); 6] = [
            ("plain", |at| Sent { sequence: at, ..PLAIN }),
            ("reordered", |at| Sent { sequence: at ^ 1, ..PLAIN }),
            ("two rings", |at| Sent { sequence: at, ring: at as usize / 250 % 2, ..PLAIN }),
            ("one counter", |at| Sent { sequence: at, port: 1 + u16::from(at % 90 == 7), ..PLAIN }),
            ("two counters", |at| Sent { sequence: at / 2, port: 1 + (at % 2) as u16, ..PLAIN }),
            ("a reset", |at| {
                let (port, reset_count) = (1 + u16::from(at % 90 == 7), (at / 1500) as u8);
                Sent { sequence: at % 1500, port, reset_count, ..PLAIN }
            }),
        ];
        for (name, traffic) in kinds {
            let clean = stay_missing(|at| Some(traffic(at)));
            let lossy = stay_missing(|at| (![20, 21, 1800].contains(&at)).then(|| traffic(at)));
            assert_eq!((clean, lossy), (0, 3), "{name}");
        }
    }
}
