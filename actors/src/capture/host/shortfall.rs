//! Finds loss in the difference between two counters of the same packets. Arithmetic only.
//!
//! The difference also holds the packets that are between the two counters just then. Those leave
//! it again, and lost ones never do.

use std::collections::VecDeque;
use std::io;

use dz_wire::{Cause, Loss};

/// A rise is a loss once this many readings in a row have had it.
const READINGS_TO_CONFIRM: usize = 5;
/// Tries at catching the way between the counters empty.
const SAMPLES_MAX: usize = 16;

pub(super) struct Shortfall {
    /// The difference with nothing in flight, as far as it has been declared.
    declared: i64,
    /// Every loss up to this time has been declared.
    pub settled_ns: u64,
    /// The readings since then, all above `declared`, each with its time.
    raised: VecDeque<(i64, u64)>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Change {
    None,
    Lost(Loss),
    /// More came out than went in, so the first counter misses some and proves nothing.
    Surplus,
}

/// The least of several samples, unless one is as `expected`.
fn least(expected: Option<i64>, mut sample: impl FnMut() -> io::Result<i64>) -> io::Result<i64> {
    let mut samples = Vec::new();
    while samples.len() < SAMPLES_MAX {
        let value = sample()?;
        if Some(value) == expected {
            return Ok(value);
        }
        samples.push(value);
    }
    // Not the very least, which a packet that passed between reading the two counters can lower.
    Ok(*samples.select_nth_unstable(1).1)
}

impl Shortfall {
    pub fn new(now_ns: u64, sample: impl FnMut() -> io::Result<i64>) -> io::Result<Self> {
        Ok(Self { declared: least(None, sample)?, settled_ns: now_ns, raised: VecDeque::new() })
    }

    /// `now_ns` is from before the samples.
    pub fn read(
        &mut self,
        cause: Cause,
        now_ns: u64,
        sample: impl FnMut() -> io::Result<i64>,
    ) -> io::Result<Change> {
        let difference = least(Some(self.declared), sample)?;
        if difference <= self.declared {
            let has_fallen = difference < self.declared;
            (self.declared, self.settled_ns) = (difference, now_ns);
            self.raised.clear();
            return Ok(if has_fallen { Change::Surplus } else { Change::None });
        }
        self.raised.push_back((difference, now_ns));
        let is_confirmed = self.raised.len() >= READINGS_TO_CONFIRM;
        Ok(is_confirmed.then(|| self.confirm(cause)).flatten().map_or(Change::None, Change::Lost))
    }

    /// Takes the oldest rise as far as every later reading bears it out.
    pub fn confirm(&mut self, cause: Cause) -> Option<Loss> {
        let lasting = self.raised.iter().map(|(difference, _)| *difference).min()?;
        // What a reading shows may only have been queued, and others dropped as the queue drained.
        let pairs = self.raised.iter().zip(self.raised.iter().skip(1));
        let mut falls = pairs.filter(|(earlier, later)| earlier.0 > lasting && later.0 == lasting);
        let drained_ns = falls.next_back().map(|(_, (_, at_ns))| *at_ns);
        let (_, at_ns) = self.raised.pop_front()?;
        let (count, to_ns) = ((lasting - self.declared) as u64, drained_ns.unwrap_or(at_ns));
        let loss = Loss::counted(cause, count, self.settled_ns, to_ns);
        (self.declared, self.settled_ns) = (lasting, at_ns);
        while let Some((_, at_ns)) = self.raised.front().copied() {
            // A later reading that is no higher leaves no room for a loss before it.
            if self.raised.iter().all(|(difference, _)| *difference > lasting) {
                break;
            }
            self.settled_ns = at_ns;
            self.raised.pop_front();
        }
        Some(loss)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The losses in readings that are one nanosecond apart, as (count, from, to).
    fn losses(readings: &[i64]) -> (Vec<(u64, u64, u64)>, u64) {
        let mut shortfall = Shortfall::new(0, || Ok(readings[0])).unwrap();
        let read = |(at_ns, value)| match shortfall.read(Cause::Host, at_ns, || Ok(value)) {
            Ok(Change::Lost(loss)) => Some((loss.count.unwrap(), loss.from_ns, loss.to_ns)),
            _ => None,
        };
        let found = (1..).zip(readings[1..].iter().copied()).filter_map(read).collect();
        (found, shortfall.settled_ns)
    }

    #[test]
    fn a_queue_that_drains_is_no_loss_and_a_lasting_rise_spans_the_queue() {
        assert_eq!(losses(&[7, 90, 400, 30, 8, 7]), (vec![], 5));
        assert_eq!(losses(&[7, 7, 10, 50, 10, 10, 10]), (vec![(3, 1, 4)], 6));
        assert_eq!(losses(&[7, 7, 10, 10]), (vec![], 1), "it is not settled yet");
    }

    #[test]
    fn without_queues_each_loss_is_declared_whole_in_its_own_interval() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut lost: Vec<_> = (0..50).map(|_| rng.u64(..4) * u64::from(rng.bool())).collect();
            lost.extend([0; 2 * READINGS_TO_CONFIRM]);
            let mut readings = vec![0];
            lost.iter().for_each(|it| readings.push(readings[readings.len() - 1] + *it as i64));
            let expected = (0..).zip(&lost).filter(|(_, it)| **it > 0);
            let expected: Vec<_> = expected.map(|(at, count)| (*count, at, at + 1)).collect();
            assert_eq!(losses(&readings), (expected, lost.len() as u64), "seed {seed}");
        }
    }

    #[test]
    fn behind_a_queue_each_drop_is_within_a_loss_or_a_time_that_proves_nothing() {
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut shortfall = Shortfall::new(0, || Ok(0)).unwrap();
            let (mut lost, mut unexplained) = (0, Vec::new());
            let busy_until_ns = rng.u64(2..20);
            for now_ns in 1..40 {
                let is_busy = now_ns < busy_until_ns;
                if now_ns <= busy_until_ns && rng.bool() {
                    lost += rng.i64(1..1_000_000);
                    unexplained.push(now_ns);
                }
                let difference = lost + if is_busy { rng.i64(0..3_000_000) } else { 0 };
                let settled_ns = shortfall.settled_ns;
                let explained = match shortfall.read(Cause::Host, now_ns, || Ok(difference)) {
                    Ok(Change::Lost(loss)) => loss.from_ns + 1..=loss.to_ns,
                    Ok(Change::Surplus) => settled_ns + 1..=now_ns,
                    _ => continue,
                };
                unexplained.retain(|it| !explained.contains(it));
            }
            assert!(unexplained.is_empty(), "seed {seed}: {unexplained:?}");
        }
    }

    #[test]
    fn more_out_than_in_is_a_surplus_and_one_low_sample_is_not() {
        let mut shortfall = Shortfall::new(0, || Ok(5)).unwrap();
        let mut samples = [4].into_iter().chain(std::iter::repeat(5)).map(Ok);
        let mut read = |sample: &mut dyn FnMut() -> _| shortfall.read(Cause::Host, 1, sample);
        assert_eq!(read(&mut || samples.next().unwrap()).unwrap(), Change::None);
        assert_eq!(read(&mut || Ok(4)).unwrap(), Change::Surplus);
    }
}
