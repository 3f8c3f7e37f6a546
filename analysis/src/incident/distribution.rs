//! A distribution of signed durations.

use dz_wire::SECOND;
use hdrhistogram::Histogram;

/// A first value beyond this is mostly a clock's error, which would swamp the three digits kept.
const OFFSET_FROM_NS: u64 = 10 * SECOND;

/// Nanoseconds, to three digits. The least and the greatest are exact.
#[derive(Clone, Debug)]
pub struct Distribution {
    origin: i64,
    /// Distances below the origin, and from it upward.
    sides: [Histogram<u64>; 2],
    range: Option<(i64, i64)>,
}

impl Default for Distribution {
    fn default() -> Self {
        let sides = [(); 2].map(|()| Histogram::new(3).expect("a valid precision"));
        Self { origin: 0, sides, range: None }
    }
}

impl Distribution {
    #[inline]
    pub fn record(&mut self, ns: i64) {
        if self.range.is_none() && ns.unsigned_abs() > OFFSET_FROM_NS {
            self.origin = ns;
        }
        let (least, greatest) = self.range.unwrap_or((ns, ns));
        self.range = Some((least.min(ns), greatest.max(ns)));
        let distance = ns.abs_diff(self.origin).min(1 << 61);
        self.sides[usize::from(ns >= self.origin)].record(distance).expect("it grows to fit");
    }

    pub fn count(&self) -> u64 {
        self.sides.iter().map(Histogram::len).sum()
    }

    /// The least value that this share of them do not exceed. `None` if there are none.
    pub fn quantile(&self, share: f64) -> Option<i64> {
        let ((least, greatest), [below, above]) = (self.range?, &self.sides);
        let rank = (share * self.count() as f64).ceil() as u64;
        let nth = |side: &Histogram<u64>, nth: u64| {
            side.median_equivalent(side.value_at_quantile((nth as f64 - 0.5) / side.len() as f64))
        };
        let value = match rank {
            ..=1 => least,
            _ if rank >= self.count() => greatest,
            _ if rank > below.len() => {
                self.origin.saturating_add_unsigned(nth(above, rank - below.len()))
            }
            _ => self.origin.saturating_sub_unsigned(nth(below, below.len() + 1 - rank)),
        };
        Some(value.clamp(least, greatest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_within_a_thousandth_on_both_sides_of_zero_and_beside_a_wrong_clock() {
        for (seed, offset) in (0..).zip([0, -400_000, -2_000_000, 100_000_000 * SECOND as i64]) {
            let (mut rng, mut distribution) =
                (fastrand::Rng::with_seed(seed), Distribution::default());
            let mut values: Vec<_> = (0..1000).map(|_| offset + rng.i64(0..1_000_000)).collect();
            values.iter().for_each(|it| distribution.record(*it));
            values.sort_unstable();
            for (share, at) in [(0.0, 0), (0.25, 249), (0.5, 499), (0.99, 989), (1.0, 999)] {
                let error = distribution.quantile(share).unwrap().abs_diff(values[at]);
                assert!(error <= 2000, "seed {seed}, {share}: off by {error}");
            }
        }
    }
}
