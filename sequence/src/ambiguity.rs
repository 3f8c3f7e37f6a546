//! Notices when a number and a send time stop naming one datagram: a second publisher is behind the
//! same address, or the publisher's clock has stepped back and its times come again.

use dz_wire::SECOND;
use serde::{Deserialize, Serialize};

use crate::facts::Fact;
use crate::held::Doubt;
use crate::limits::STAMPS_DISORDER_NS;
use crate::mark::Mark;

/// How long a second counter is feared after it was last heard, and a step at most.
const FEARED_NS: u64 = 600 * SECOND;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Ambiguity {
    /// The latest arrival that did not simply follow the highest number.
    irregular: Option<Mark>,
    /// When the numbers last went back as the source port changed. A restart does that once.
    went_back_ns: Option<u64>,
    rival_ns: Option<u64>,
    /// The receive times between which the send times are ones that were used before.
    repeats_ns: Option<(u64, u64)>,
    /// The highest of those send times.
    #[serde(default)]
    used_ns: u64,
}

fn is_recent(at_ns: Option<u64>, now_ns: u64) -> bool {
    at_ns.is_some_and(|at_ns| at_ns.abs_diff(now_ns) < FEARED_NS)
}

fn goes_back(mark: &Mark, from: &Mark) -> bool {
    mark.has_other_sender(from) && mark.seq < from.end() && mark.send_ns > from.send_ns
}

impl Ambiguity {
    /// Takes an arrival that does not simply follow `high`.
    pub fn take(&mut self, mark: &Mark, high: &Mark, now_ns: u64) {
        let latest = self.irregular.replace(*mark).filter(|it| it.position > high.position);
        if goes_back(mark, &latest.unwrap_or(*high))
            && is_recent(self.went_back_ns.replace(now_ns), now_ns)
        {
            self.rival_ns = Some(now_ns);
        }
    }

    /// `mark` was no restart, and joins the era whose highest is `high`.
    pub fn joins(&mut self, mark: &Mark, high: &Mark, now_ns: u64) {
        if goes_back(mark, high) {
            self.rival_ns = Some(now_ns);
        }
    }

    /// `next` is the highest number, or the first of an era, after `high`. If the clock has stepped
    /// back, gives the time in which the send times that come again were first used.
    pub fn advances(&mut self, next: &Mark, high: &Mark) -> Option<Fact> {
        let back_ns = high.send_ns.zip(next.send_ns).map_or(0, |(a, b)| a.saturating_sub(b));
        (back_ns > STAMPS_DISORDER_NS).then(|| {
            let back_ns = back_ns.min(FEARED_NS) + STAMPS_DISORDER_NS;
            let to_ns = next.recv_ns.saturating_add(back_ns);
            // An earlier step may bear on runs and gaps that have not been told yet.
            let earlier = self.repeats_ns.filter(|it| is_recent(Some(it.1), high.recv_ns));
            let (from_ns, earlier_ns) = earlier.unwrap_or((high.recv_ns, 0));
            self.repeats_ns = Some((from_ns, to_ns.max(earlier_ns)));
            self.used_ns = high.send_ns.max(earlier.map(|_| self.used_ns)).unwrap_or(0);
            Fact::Unaccounted { from_ns: high.recv_ns.saturating_sub(back_ns), to_ns: next.recv_ns }
        })
    }

    /// What came after `high` was a stray, so its send time showed no step.
    pub fn forget_after(&mut self, high: &Mark) {
        self.repeats_ns.take_if(|it| it.0 == high.recv_ns);
    }

    /// Whether a step has been seen lately. An arrival may then be taken for the wrong era's.
    pub fn has_stepped(&self, now_ns: u64) -> bool {
        is_recent(self.repeats_ns.map(|it| it.1), now_ns)
    }

    /// What a step leaves in doubt of a run that arrived between these times.
    pub fn doubt(&self, from_ns: u64, to_ns: u64) -> Option<Doubt> {
        let window = self.repeats_ns.filter(|_| self.repeats_times(from_ns, to_ns));
        window.map(|it| Doubt::TimesRepeated { from_ns: it.0, used_ns: self.used_ns })
    }

    pub fn has_rival(&self, now_ns: u64) -> bool {
        is_recent(self.rival_ns, now_ns)
    }

    /// Whether send times were used again at some time between these receive times.
    pub fn repeats_times(&self, from_ns: u64, to_ns: u64) -> bool {
        self.repeats_ns.is_some_and(|it| it.0 < to_ns && from_ns <= it.1)
    }
}
