//! Takes many arrivals in one step.

use dz_wire::{Envelope, SECOND};

use crate::facts::Listener;
use crate::mark::Mark;
use crate::state::Engine;

/// Consecutive arrivals of one stream, within one second of receive time, as their two ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    first: Envelope,
    last: Envelope,
    datagrams: u64,
}

impl Run {
    pub fn new(first: Envelope) -> Self {
        Self { first, last: first, datagrams: 1 }
    }

    /// False, and nothing changes, unless `next` carries on from the last.
    #[inline]
    pub fn extend(&mut self, next: &Envelope) -> bool {
        let (last, Envelope { seq, count, send_ns, recv_ns, .. }) = (&self.last, *next);
        let carries_on = *next == Envelope { seq, count, send_ns, recv_ns, ..*last }
            && (seq, count > 0, last.count > 0) == (last.end(), true, true)
            && seq < u64::MAX
            && send_ns >= last.send_ns
            && recv_ns >= last.recv_ns
            && recv_ns / SECOND == last.recv_ns / SECOND;
        if carries_on {
            (self.last, self.datagrams) = (*next, self.datagrams + 1);
        }
        carries_on
    }

    /// The `nth` from 0, with the numbers and times between the ends spread evenly.
    fn nth(&self, nth: u64) -> Envelope {
        let Self { first, last, datagrams } = *self;
        if nth == 0 || nth + 1 == datagrams {
            return if nth == 0 { first } else { last };
        }
        let spread = |from: u64, to: u64, step: u64, steps: u64| {
            from + (u128::from(to - from) * u128::from(step) / u128::from(steps)) as u64
        };
        let time = |from, to| spread(from, to, nth, datagrams - 1);
        let [seq, end] = [nth - 1, nth].map(|it| spread(first.end(), last.seq, it, datagrams - 2));
        let send_ns = first.send_ns.zip(last.send_ns).map(|(from, to)| time(from, to));
        let recv_ns = time(first.recv_ns, last.recv_ns);
        Envelope { seq, count: (end - seq) as u32, send_ns, recv_ns, ..first }
    }
}

impl Engine {
    /// Takes a run in one step from where it simply carries its era on. Up to there, as where it
    /// fills a gap, its datagrams are taken one by one. Returns how many were beyond the cap.
    pub fn take_run(&mut self, run: &Run, to: &mut impl Listener) -> u64 {
        let mut untracked = 0;
        for nth in 0..run.datagrams {
            let envelope = run.nth(nth);
            if nth > 0 && self.try_rest(&envelope, &run.last, run.datagrams - nth) {
                break;
            }
            untracked += u64::from(self.take(&envelope, to).is_none());
        }
        untracked
    }

    /// Takes the `count` arrivals from `next` to `last`, if nothing but the highest number changes.
    fn try_rest(&mut self, next: &Envelope, last: &Envelope, count: u64) -> bool {
        let Some(port) = self.latest_port(next) else { return false };
        let (object, session) = (self.object, next.session);
        let (first, high) = (Mark::of(next, self.slot()), Mark::of(last, self.position + count));
        let channel = &mut self.channels[self.latest];
        let own = &mut channel.ports[port];
        let mut eras = [Some(&mut own.series), channel.joint.as_mut()]
            .map(|series| series.map(|it| it.continued_by(session, &first, object)));
        let mut all = eras.iter().flatten();
        if !all.all(|era| era.as_ref().is_some_and(|era| !era.wants_early(&high))) {
            return false;
        }
        eras.iter_mut().flatten().flatten().for_each(|era| era.high = high);
        own.arrivals.add(session, high.seq, count);
        channel.latest.seq = high.end() - 1;
        (self.position, self.now_ns) = (high.position, self.now_ns.max(high.recv_ns));
        true
    }
}
