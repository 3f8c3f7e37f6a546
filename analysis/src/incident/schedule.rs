//! When each datagram of a replay is due.

use dz_wire::SECOND;

/// A stamp this far behind the latest is a clock that stepped back, not a neighbour out of order.
const STEP_BACK_NS: u64 = SECOND;

/// How fast a capture is sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// As it was received, this many times as fast.
    Speed(f64),
    /// Evenly, this many datagrams a second.
    Rate(f64),
    /// As fast as the device takes them.
    Top,
}

/// Gives each datagram its time, in nanoseconds after the first.
#[derive(Clone, Debug)]
pub struct Schedule {
    pace: Pace,
    pause_max_ns: u64,
    /// The latest receive time, and how much of the capture's time has passed up to it.
    latest_ns: Option<u64>,
    passed_ns: u64,
    count: u64,
}

impl Schedule {
    /// A pause in the capture is cut to `pause_max_ns`.
    pub fn new(pace: Pace, pause_max_ns: u64) -> Self {
        Self { pace, pause_max_ns, latest_ns: None, passed_ns: 0, count: 0 }
    }

    /// When the next datagram is due. `None` at top speed.
    #[inline]
    pub fn due_ns(&mut self, recv_ns: u64) -> Option<u64> {
        match self.pace {
            Pace::Top => None,
            Pace::Rate(rate) => {
                self.count += 1;
                Some(((self.count - 1) as f64 * 1e9 / rate) as u64)
            }
            Pace::Speed(speed) => {
                let latest_ns = self.latest_ns.unwrap_or(recv_ns);
                let pause_ns = recv_ns.saturating_sub(latest_ns).min(self.pause_max_ns);
                let is_straggler = recv_ns < latest_ns && latest_ns - recv_ns < STEP_BACK_NS;
                self.latest_ns = Some(if is_straggler { latest_ns } else { recv_ns });
                self.passed_ns = self.passed_ns.saturating_add(pause_ns);
                Some((self.passed_ns as f64 / speed) as u64)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times<const N: usize>(pace: Pace, stamps: [u64; N]) -> [u64; N] {
        let mut schedule = Schedule::new(pace, 1000);
        stamps.map(|it| schedule.due_ns(it).unwrap())
    }

    #[test]
    fn stragglers_and_a_clock_that_steps_neither_stall_nor_rush_what_follows() {
        let base = 10 * SECOND;
        let stamps = [base, base + 100, base + 40, base + 200, 500, 700, 9 * SECOND];
        assert_eq!(times(Pace::Speed(2.0), stamps), [0, 50, 50, 100, 100, 200, 700]);
        assert_eq!(times(Pace::Rate(4.0), [9, 1, 5]), [0, SECOND / 4, SECOND / 2]);
    }
}
