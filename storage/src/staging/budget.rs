//! Chooses what to evict. Arithmetic only.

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

/// `feeds` lists each feed's items in the order that it would give them up. `shortfall` is how
/// much more space the filesystem needs.
///
/// The largest feed pays first, so a busy one borrows what the quiet ones leave unused and
/// never takes what they do use of their share.
pub fn plan(feeds: &[Vec<Item>], budget: u64, shortfall: u64) -> Plan {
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
    while freed < excess.max(shortfall) {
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
        assert_eq!(plan(&[items(1), items(9)], 100, 0).evict, []);
        assert_eq!(plan(&[items(3), items(9)], 100, 0).evict, [(1, 0), (1, 1)]);
    }

    #[test]
    fn holds_protect_their_oldest_objects_up_to_half_the_budget() {
        let mut feed = items(12);
        feed[..7].iter_mut().for_each(|item| item.held = true);
        let expected = Plan { evict: vec![(0, 5), (0, 6)], held_bytes: 50, unprotected_bytes: 20 };
        assert_eq!(plan(&[feed], 100, 0), expected);
    }

    #[test]
    fn a_full_filesystem_takes_only_what_yields() {
        let mut feed = items(4);
        (feed[0].held, feed[3].yields_space) = (true, false);
        assert_eq!(plan(&[feed.clone()], 100, 5).evict, [(0, 1)]);
        assert_eq!(plan(&[feed], 100, 1000).evict, [(0, 1), (0, 2)]);
    }
}
