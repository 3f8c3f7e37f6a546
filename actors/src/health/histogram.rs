//! Fixed-bucket histograms of nanoseconds.

const MICROSECOND: u64 = 1_000;
const MILLISECOND: u64 = 1_000_000;

const LATENCY_US: [u64; 19] = [
    10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000,
    500_000, 1_000_000, 2_500_000, 5_000_000, 10_000_000,
];
const HEARTBEAT_MS: [u64; 12] =
    [100, 250, 500, 1_000, 2_000, 5_000, 10_000, 15_000, 30_000, 60_000, 120_000, 300_000];

#[derive(Clone, Copy, Debug)]
pub struct Histogram {
    bounds: &'static [u64],
    unit_ns: u64,
    /// One more than there are bounds is used.
    counts: [u64; LATENCY_US.len() + 1],
    sum_ns: u128,
    /// The previous sample's bucket and its range, since the next most often shares it.
    latest: (usize, u64, u64),
}

impl Histogram {
    pub fn latency() -> Self {
        Self::new(&LATENCY_US, MICROSECOND)
    }

    pub fn heartbeat() -> Self {
        Self::new(&HEARTBEAT_MS, MILLISECOND)
    }

    fn new(bounds: &'static [u64], unit_ns: u64) -> Self {
        Self { bounds, unit_ns, counts: Default::default(), sum_ns: 0, latest: (0, 0, 0) }
    }

    #[inline]
    pub fn record(&mut self, ns: u64) {
        if !(self.latest.1..=self.latest.2).contains(&ns) {
            let bucket = self.bounds.partition_point(|bound| bound * self.unit_ns < ns);
            let least =
                bucket.checked_sub(1).map_or(0, |below| self.bounds[below] * self.unit_ns + 1);
            let greatest = self.bounds.get(bucket).map_or(u64::MAX, |bound| bound * self.unit_ns);
            self.latest = (bucket, least, greatest);
        }
        self.counts[self.latest.0] += 1;
        self.sum_ns += u128::from(ns);
    }

    pub fn merge(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        self.sum_ns += other.sum_ns;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn sum_seconds(&self) -> f64 {
        self.sum_ns as f64 / 1e9
    }

    /// Each finite upper bound in seconds, with the samples at or below it.
    pub fn cumulative(&self) -> impl Iterator<Item = (f64, u64)> {
        self.bounds.iter().zip(self.counts).scan(0, |below, (bound, count)| {
            *below += count;
            Some(((bound * self.unit_ns) as f64 / 1e9, *below))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_includes_its_upper_bound() {
        let mut histogram = Histogram::latency();
        [0, 10_000, 10_001, 10_000, 25_000, 25_001, u64::MAX]
            .into_iter()
            .for_each(|ns| histogram.record(ns));
        let first: Vec<_> = histogram.cumulative().take(3).collect();
        assert_eq!(first, [(0.00001, 3), (0.000025, 5), (0.00005, 6)]);
        assert_eq!((histogram.cumulative().last(), histogram.count()), (Some((10.0, 6)), 7));
    }
}
