//! Sequence health for each channel instance, in a table that no sender can grow without bound.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use dz_wire::sequence::{Arrival, Tracker};
use dz_wire::{ChannelInstance, Envelope, PortRole, SECOND};
use foldhash::HashMap;

use super::Histogram;
use crate::FeedSettings;

const INSTANCES_MAX: usize = 4096;
const IDLE_NS: u64 = 60 * SECOND;

#[derive(Clone, Copy, Debug, Default)]
pub struct InstanceHealth {
    pub gaps: u64,
    /// Not reduced by late arrivals.
    pub missing: u64,
    pub duplicates: u64,
    pub reordered: u64,
    pub backward: u64,
    pub forward_jumps: u64,
    pub resets: u64,
    /// Resets, restarts and openings: also the ordinal of the current era.
    pub eras: u64,
    pub highest: u64,
    pub latest_ns: u64,
    pub heartbeat_ns: u64,
    pub era: EraHealth,
}

/// Of an instance's current era.
#[derive(Clone, Copy, Debug, Default)]
pub struct EraHealth {
    pub reset_count: u8,
    pub first: u64,
    pub began_ns: u64,
    /// Numbers above `first` that were skipped and have not come since.
    pub outstanding: u64,
}

impl EraHealth {
    fn beginning(first: &Envelope) -> Self {
        Self {
            reset_count: first.session as u8,
            first: first.seq,
            began_ns: first.recv_ns,
            outstanding: 0,
        }
    }
}

#[derive(Clone, Debug)]
struct Entry {
    instance: ChannelInstance,
    role: PortRole,
    declared: bool,
    tracker: Tracker,
    health: InstanceHealth,
}

#[derive(Clone, Debug)]
pub struct Instances {
    entries: Vec<Entry>,
    index: HashMap<ChannelInstance, usize>,
    latest: usize,
    /// Declared instances keep their series while they are not tracked.
    resting: BTreeMap<ChannelInstance, (PortRole, InstanceHealth)>,
    /// Pooled over the publishers of a role and channel.
    pub heartbeats: BTreeMap<(PortRole, u8), Histogram>,
    expected_sources: Vec<Ipv4Addr>,
    expected_channel_ids: Vec<u8>,
    /// Before this, no search for room can succeed: for an undeclared and a declared newcomer.
    full_until_ns: [u64; 2],
    pub opened: u64,
    pub evicted: u64,
    pub declared_evicted: u64,
    pub refused: u64,
}

impl Instances {
    pub(super) fn new(feed: &FeedSettings) -> Self {
        let (mut resting, mut heartbeats) = (BTreeMap::new(), BTreeMap::new());
        for &(role, dst_port) in &feed.ports {
            for &channel_id in &feed.expected_channel_ids {
                heartbeats.insert((role, channel_id), Histogram::heartbeat());
                resting.extend(feed.expected_sources.iter().map(|&source_addr| {
                    (
                        ChannelInstance { source_addr, channel_id, dst_port },
                        (role, InstanceHealth::default()),
                    )
                }));
            }
        }
        Self {
            entries: Vec::new(),
            index: HashMap::default(),
            latest: 0,
            resting,
            heartbeats,
            expected_sources: feed.expected_sources.clone(),
            expected_channel_ids: feed.expected_channel_ids.clone(),
            full_until_ns: [0; 2],
            opened: 0,
            evicted: 0,
            declared_evicted: 0,
            refused: 0,
        }
    }

    pub fn tracked(&self) -> usize {
        self.entries.len()
    }

    /// Every instance that has a series.
    pub fn iter(&self) -> impl Iterator<Item = (ChannelInstance, PortRole, InstanceHealth)> {
        let tracked = self.entries.iter().map(|entry| (entry.instance, entry.role, entry.health()));
        tracked.chain(
            self.resting.iter().map(|(instance, (role, health))| (*instance, *role, *health)),
        )
    }

    #[inline(always)]
    pub(super) fn observe(&mut self, envelope: &Envelope, heartbeat: bool) {
        let (instance, Envelope { role, recv_ns, .. }) = (envelope.instance(), *envelope);
        let mut opened = false;
        if self.entries.get(self.latest).is_none_or(|entry| entry.instance != instance) {
            let known = self.index.get(&instance).copied();
            opened = known.is_none();
            let Some(at) = known.or_else(|| self.open(*envelope)) else {
                return self.refused += 1;
            };
            self.latest = at;
        }
        let Entry { tracker, health, .. } = &mut self.entries[self.latest];
        match if opened { Arrival::InOrder } else { tracker.track(envelope) } {
            Arrival::InOrder => {}
            Arrival::Gap { missing } => {
                (health.gaps, health.missing) = (health.gaps + 1, health.missing + missing);
                health.era.outstanding += missing;
            }
            Arrival::Duplicate => health.duplicates += 1,
            Arrival::Reordered => {
                health.reordered += 1;
                let fills = if tracker.number(envelope) > health.era.first {
                    envelope.count.into()
                } else {
                    0
                };
                health.era.outstanding = health.era.outstanding.saturating_sub(fills);
            }
            Arrival::Backward => health.backward += 1,
            Arrival::ForwardJump => health.forward_jumps += 1,
            arrival @ (Arrival::Reset | Arrival::Restart) => {
                health.resets += u64::from(arrival == Arrival::Reset);
                (health.eras, health.era) = (health.eras + 1, EraHealth::beginning(envelope));
            }
        }
        health.latest_ns = recv_ns;
        if heartbeat {
            let previous_ns = std::mem::replace(&mut health.heartbeat_ns, recv_ns);
            let intervals = self.heartbeats.entry((role, instance.channel_id));
            let intervals = intervals.or_insert_with(Histogram::heartbeat);
            if previous_ns != 0 && !opened {
                recv_ns.checked_sub(previous_ns).inspect(|interval| intervals.record(*interval));
            }
        }
    }

    #[cold]
    fn open(&mut self, first: Envelope) -> Option<usize> {
        let (instance, Envelope { role, recv_ns: now_ns, .. }) = (first.instance(), first);
        let channels = &self.expected_channel_ids;
        let declared = self.expected_sources.contains(&instance.source_addr)
            && (channels.is_empty() || channels.contains(&instance.channel_id));
        if self.entries.len() == INSTANCES_MAX {
            let victim = self.victim(declared, now_ns)?;
            self.evict(victim);
        }
        let mut health = self.resting.remove(&instance).unwrap_or((role, Default::default())).1;
        (health.eras, health.era) = (health.eras + 1, EraHealth::beginning(&first));
        self.opened += 1;
        self.index.insert(instance, self.entries.len());
        self.entries.push(Entry {
            instance,
            role,
            declared,
            tracker: Tracker::new(&first),
            health,
        });
        Some(self.entries.len() - 1)
    }

    fn victim(&mut self, for_declared: bool, now_ns: u64) -> Option<usize> {
        // A flood of newcomers must not cost a search each.
        let full_until_ns = &mut self.full_until_ns[usize::from(for_declared)];
        if (full_until_ns.saturating_sub(IDLE_NS)..*full_until_ns).contains(&now_ns) {
            return None;
        }
        let eligible =
            self.entries.iter().enumerate().filter(|(_, entry)| for_declared || !entry.declared);
        let least_recent =
            eligible.min_by_key(|(_, entry)| (entry.declared, entry.health.latest_ns));
        let idle_at_ns = least_recent.map_or(now_ns, |(_, entry)| entry.health.latest_ns) + IDLE_NS;
        let victim = least_recent
            .filter(|(_, entry)| now_ns >= idle_at_ns || (for_declared && !entry.declared));
        if victim.is_none() {
            *full_until_ns = idle_at_ns;
        }
        victim.map(|(at, _)| at)
    }

    fn evict(&mut self, at: usize) {
        let entry = self.entries.swap_remove(at);
        self.index.remove(&entry.instance);
        self.index.extend(self.entries.get(at).map(|moved| (moved.instance, at)));
        self.evicted += 1;
        let pool = (entry.role, entry.instance.channel_id);
        if entry.declared {
            self.declared_evicted += 1;
            self.resting.insert(entry.instance, (entry.role, entry.health()));
        } else if !self.expected_channel_ids.contains(&pool.1)
            && !self.iter().any(|(instance, role, _)| (role, instance.channel_id) == pool)
        {
            self.heartbeats.remove(&pool);
        }
    }
}

impl Entry {
    fn health(&self) -> InstanceHealth {
        InstanceHealth { highest: self.tracker.highest(), ..self.health }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::net::SocketAddrV4;

    use dz_wire::Protocol;

    use super::*;

    const DECLARED: u32 = 1_000_000;

    /// Number 0 of channel 0.
    pub fn envelope(source: Ipv4Addr, dst_port: u16, recv_ns: u64) -> Envelope {
        Envelope {
            source: SocketAddrV4::new(source, 1),
            destination: SocketAddrV4::new(Ipv4Addr::LOCALHOST, dst_port),
            channel_id: 0,
            role: PortRole::Mktdata,
            protocol: Protocol::DOUBLEZERO,
            feed: None,
            session: 0,
            seq: 0,
            count: 1,
            send_ns: Some(0),
            recv_ns,
        }
    }

    fn arrive(table: &mut Instances, source: u32, seconds: u64) {
        table.observe(&envelope(source.into(), 1, seconds * SECOND), false);
    }

    #[test]
    fn a_full_table_gives_way_only_to_the_declared_or_after_a_minute() {
        let mut feed = FeedSettings::new("tob", Ipv4Addr::LOCALHOST, "lo", &[1]);
        feed.expected_sources = vec![DECLARED.into()];
        let mut table = Instances::new(&feed);
        (0..4096).for_each(|source| arrive(&mut table, source, 100 + u64::from(source != 7)));

        arrive(&mut table, 5000, 159);
        assert_eq!((table.refused, table.evicted), (1, 0));
        arrive(&mut table, 5000, 160);
        assert_eq!((table.refused, table.evicted), (1, 1));
        assert!(!table.iter().any(|(instance, ..)| instance.source_addr.to_bits() == 7));
        arrive(&mut table, 5001, 160);
        arrive(&mut table, DECLARED, 160);
        assert_eq!((table.refused, table.evicted, table.tracked()), (2, 2, 4096));
    }
}
