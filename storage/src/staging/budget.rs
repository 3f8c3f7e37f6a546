//! Chooses what to evict. Arithmetic only.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

/// Something that counts against the budget and can be deleted.
#[derive(Clone, Copy, Debug)]
pub struct Item {
    pub bytes: u64,
    /// When its content starts, in Unix nanoseconds.
    pub start_ns: u64,
    pub held: bool,
    /// Whether it may go when the filesystem, rather than the budget, runs short.
    pub yields_space: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// (feed, index of the item), in the order to delete them.
    pub evict: Vec<(usize, usize)>,
    pub held_bytes: u64,
    /// Under a hold, but beyond the half of the budget that holds may use.
    pub unprotected_bytes: u64,
}

/// What the filesystem lacks for our writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shortfall {
    pub bytes: u64,
    /// Each frees an inode at least.
    pub items: u64,
}

/// One look at a filesystem's space, or at its inodes.
#[derive(Clone, Copy, Debug)]
pub struct Supply {
    /// How far what is free falls short of what we would like to be.
    pub lacking: u64,
    /// What our files take.
    pub ours: u64,
    /// What our writes need before the next look.
    pub wanted: u64,
    /// A write is failing for want of it.
    pub is_blocking: bool,
}

/// Keeps another program's appetite from costing our history: while the filesystem is short, our
/// files may not grow, and need not shrink.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shortage(Option<Ceiling>);

#[derive(Clone, Copy, Debug)]
struct Ceiling {
    ours: u64,
    /// When it was last lowered, and how long it stays after that.
    lowered: Instant,
    stays: Duration,
}

impl Shortage {
    const STAYS: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(30);

    /// How much to give up now.
    pub fn to_free(&mut self, supply: Supply, now: Instant) -> u64 {
        let Supply { lacking, ours, wanted, is_blocking } = supply;
        if lacking == 0 && !is_blocking {
            // What we gave up may be about to be taken too.
            self.0.take_if(|it| now > it.lowered + it.stays + *Self::STAYS.end());
            return 0;
        }
        let ceiling =
            self.0.get_or_insert(Ceiling { ours, lowered: now, stays: *Self::STAYS.start() });
        // What we freed went to someone else. Only trying again shows whether they have had enough.
        if is_blocking && ours + wanted <= ceiling.ours && now >= ceiling.lowered + ceiling.stays {
            *ceiling =
                Ceiling { ours, lowered: now, stays: *Self::STAYS.end().min(&(ceiling.stays * 2)) };
        }
        (ours + wanted).saturating_sub(ceiling.ours).min(lacking.max(wanted))
    }
}

/// `feeds` lists each feed's items in the order that it would give them up.
///
/// The largest feed pays first, so a busy one borrows what the quiet ones leave unused and
/// never takes what they do use of their share.
pub fn plan(feeds: &[Vec<Item>], budget: u64, shortfall: Shortfall) -> Plan {
    let mut plan = Plan::default();
    let mut kept: Vec<Vec<bool>> = feeds.iter().map(|items| vec![false; items.len()]).collect();
    let mut held: Vec<_> = (0..feeds.len())
        .flat_map(|feed| feeds[feed].iter().enumerate().map(move |(index, it)| (it, feed, index)))
        .filter(|(item, ..)| item.held)
        .collect();
    held.sort_by_key(|(item, ..)| item.start_ns);
    for (item, feed, index) in held {
        kept[feed][index] = plan.held_bytes + item.bytes <= budget / 2;
        *(if kept[feed][index] { &mut plan.held_bytes } else { &mut plan.unprotected_bytes }) +=
            item.bytes;
    }

    let mut used: Vec<u64> =
        feeds.iter().map(|items| items.iter().map(|it| it.bytes).sum()).collect();
    let excess = used.iter().sum::<u64>().saturating_sub(budget);
    let (mut cursors, mut freed) = (vec![0; feeds.len()], 0);
    while freed < excess.max(shortfall.bytes) || (plan.evict.len() as u64) < shortfall.items {
        for (feed, cursor) in cursors.iter_mut().enumerate() {
            let stays = |(index, item): &(usize, &Item)| {
                kept[feed][*index] || (freed >= excess && !item.yields_space)
            };
            *cursor += (*cursor..).zip(&feeds[feed][*cursor..]).take_while(stays).count();
        }
        let candidates = (0..feeds.len()).filter(|&feed| cursors[feed] < feeds[feed].len());
        let Some(feed) = candidates.max_by_key(|&feed| used[feed]) else { break };
        let bytes = feeds[feed][cursors[feed]].bytes;
        plan.evict.push((feed, cursors[feed]));
        (used[feed], freed, cursors[feed]) = (used[feed] - bytes, freed + bytes, cursors[feed] + 1);
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::*;

    fn items(count: u64) -> Vec<Item> {
        (0..count)
            .map(|start_ns| Item { bytes: 10, start_ns, held: false, yields_space: true })
            .collect()
    }

    #[test]
    fn a_busy_feed_borrows_and_then_pays_alone_oldest_first() {
        assert_eq!(plan(&[items(1), items(9)], 100, Shortfall::default()).evict, []);
        assert_eq!(plan(&[items(3), items(9)], 100, Shortfall::default()).evict, [(1, 0), (1, 1)]);
    }

    #[test]
    fn holds_protect_their_oldest_objects_up_to_half_the_budget() {
        let mut feed = items(12);
        feed[..7].iter_mut().for_each(|item| item.held = true);
        let expected = Plan { evict: vec![(0, 5), (0, 6)], held_bytes: 50, unprotected_bytes: 20 };
        assert_eq!(plan(&[feed], 100, Shortfall::default()), expected);
    }

    #[test]
    fn a_full_filesystem_takes_only_what_yields() {
        let mut feed = items(4);
        (feed[0].held, feed[3].yields_space) = (true, false);
        assert_eq!(plan(&[feed.clone()], 100, Shortfall { bytes: 5, items: 0 }).evict, [(0, 1)]);
        assert_eq!(plan(&[feed], 100, Shortfall { bytes: 0, items: 9 }).evict, [(0, 1), (0, 2)]);
    }

    /// We have 80 objects of 1,000, and write 100 a second when there is room. Another program
    /// takes all that is free for `greedy_seconds`, and keeps it. Returns how many objects have
    /// gone after `seconds`, and for how many of those our writes failed.
    fn share_a_disk(greedy_seconds: u64, seconds: u64) -> (u64, u64) {
        let (mut shortage, start) = (Shortage::default(), Instant::now());
        let (mut ours, mut free, mut evicted, mut blocked) = (80_000, 0_u64, 0, 0);
        for second in 0..seconds {
            let (lacking, is_blocking) = (20_000_u64.saturating_sub(free), free < 100);
            let supply = Supply { lacking, ours, wanted: 200, is_blocking };
            let objects =
                shortage.to_free(supply, start + Duration::from_secs(second)).div_ceil(1000);
            (ours, free, evicted) =
                (ours - 1000 * objects, free + 1000 * objects, evicted + objects);
            free = if second < greedy_seconds { 0 } else { free };
            match free.checked_sub(100) {
                Some(left) => (ours, free) = (ours + 100, left),
                None => blocked += 1,
            }
        }
        (evicted, blocked)
    }

    #[test]
    fn a_disk_that_another_program_fills_costs_what_we_write_and_little_more() {
        assert_eq!(share_a_disk(0, 100), (11, 0));
        assert_eq!(share_a_disk(10, 10), (4, 10));
        assert_eq!(share_a_disk(10, 100), (13, 15));
    }
}
