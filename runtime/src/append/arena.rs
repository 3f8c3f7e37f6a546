//! Hands out contiguous regions of a circular buffer. Arithmetic only.

use std::ops::Range;

/// The free region that follows `busy`, which is the oldest and the newest region in use.
pub(super) fn next_region(
    capacity: usize,
    busy: Option<(&Range<usize>, &Range<usize>)>,
    lengths: &Range<usize>,
) -> Option<Range<usize>> {
    let free = match busy.map(|(oldest, newest)| (oldest.start, newest.end)) {
        None => 0..capacity,
        Some((tail, head)) if head <= tail => head..tail,
        Some((_, head)) if capacity - head >= lengths.start => head..capacity,
        Some((tail, _)) => 0..tail,
    };
    (free.len() >= lengths.start).then(|| free.start..free.end.min(free.start + lengths.end))
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn a_region_never_overlaps_one_in_use() {
        let mut busy = VecDeque::<Range<usize>>::new();
        let mut refusals = 0;
        for step in 0..10_000_usize {
            let noise = step.wrapping_mul(2_654_435_761) >> 8;
            match next_region(100, busy.front().zip(busy.back()), &(5..30)) {
                Some(region) => {
                    assert!((5..=30).contains(&region.len()) && region.end <= 100);
                    assert!(busy.iter().all(|b| b.end <= region.start || region.end <= b.start));
                    busy.push_back(region.start..region.start + 1 + noise % region.len());
                }
                None => refusals += 1,
            }
            if noise % 5 < 3 {
                busy.pop_front();
            }
        }
        assert!((1..9_000).contains(&refusals));
    }
}
