//! Hands out contiguous regions of a buffer, as near its start as it can. Arithmetic only.
//!
//! So the pages that only a stalled disk needs stay untouched, and the rest stay in cache.

use std::ops::Range;

/// The first free region that is long enough. `busy` is in any order, and is left sorted.
pub(super) fn next_region(
    capacity: usize,
    busy: &mut [Range<usize>],
    lengths: &Range<usize>,
) -> Option<Range<usize>> {
    busy.sort_unstable_by_key(|it| it.start);
    let starts = [0].into_iter().chain(busy.iter().map(|it| it.end));
    let ends = busy.iter().map(|it| it.start).chain([capacity]);
    let mut free = starts.zip(ends).map(|(start, end)| start..end.min(start + lengths.end));
    // A short region costs a write of its own, so it is the last resort.
    let long = free.clone().find(|it| it.len() >= lengths.start.max(lengths.end / 2));
    long.or_else(|| free.find(|it| it.len() >= lengths.start))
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
            match next_region(100, &mut Vec::from(busy.clone()), &(5..30)) {
                Some(region) => {
                    assert!((5..=30).contains(&region.len()) && region.end <= 100);
                    assert!(busy.iter().all(|b| b.end <= region.start || region.end <= b.start));
                    busy.push_back(region.start..region.start + 1 + noise % region.len());
                }
                None => refusals += 1,
            }
            if noise % 2 == 0 {
                busy.pop_front();
            }
        }
        assert!((1..9_000).contains(&refusals));
    }

    #[test]
    fn a_disk_that_keeps_up_leaves_the_end_untouched() {
        let mut busy = VecDeque::new();
        for _ in 0..100 {
            busy.push_back(next_region(1000, &mut Vec::from(busy.clone()), &(5..30)).unwrap());
            assert!(busy.iter().all(|it| it.end <= 90));
            busy.drain(..busy.len().saturating_sub(2));
        }
    }
}
