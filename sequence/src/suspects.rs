//! Arrivals whose send times contradict their numbers. What follows them shows whether they are a
//! restart, or only strays and repeats.

use dz_wire::sequence::{JUMP_MAX, WINDOW};
use serde::{Deserialize, Serialize};

use crate::era::Era;
use crate::limits::is_due;
use crate::mark::Mark;

/// This many prove a restart, whatever follows.
const RESTART_PROOF: usize = 32;

/// What a later arrival makes of the suspects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sequel {
    /// It is a straggler, which says nothing about them.
    Unrelated,
    /// It is one more of them.
    Suspect,
    /// The old numbers have resumed, so they were no restart.
    Resumption,
    /// Nothing more can be learned of them: a new session began, or they caught up.
    End,
}

/// Of the newest era's session.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Suspects {
    pub marks: Vec<Mark>,
    /// When the first came, on the engine's clock.
    since_ns: u64,
    /// The last that nothing followed in time. On a slow port the next may still bear it out.
    #[serde(default)]
    pub lone: Option<Mark>,
}

fn follows(earlier: &Mark, later: &Mark) -> bool {
    later.seq.wrapping_sub(earlier.end()) < WINDOW
}

impl Suspects {
    /// True once there are enough to be judged.
    pub fn add(&mut self, mark: Mark, now_ns: u64) -> bool {
        if self.marks.is_empty() {
            self.since_ns = now_ns;
        }
        self.marks.push(mark);
        self.marks.len() >= RESTART_PROOF
    }

    pub fn are_due(&self, era: &Era, now_ns: u64) -> bool {
        let Some(first) = self.marks.first() else { return false };
        // A stray must be known for one before its hole becomes a gap.
        is_due(era.made_by_stray(first).map_or(self.since_ns, |hole| hole.opened_ns), now_ns)
    }

    pub fn sequel(&self, era: &Era, session: u64, mark: &Mark) -> Sequel {
        let Some(first) = self.marks.first() else { return Sequel::Unrelated };
        let (is_earlier, is_same_session) = (mark.send_ns < first.send_ns, era.session == session);
        if is_earlier && (!is_same_session || mark.send_ns <= era.high.send_ns) {
            return Sequel::Unrelated;
        }
        if !is_same_session {
            return Sequel::End;
        }
        // A stray amid a restart must not pass for the old numbers resuming.
        let resumes_within = if self.marks.len() > 1 { WINDOW } else { JUMP_MAX };
        let skipped = mark.seq.wrapping_sub(era.high.end());
        if skipped >= resumes_within {
            return Sequel::Suspect;
        }
        // Old numbers that resume do so exactly, but for a loss just then.
        let slack = if skipped == 0 { self.marks.len() as u64 } else { WINDOW };
        let reach = self.marks.iter().map(Mark::end).max().unwrap_or(0);
        if mark.seq.saturating_sub(reach) < slack {
            Sequel::End
        } else if is_earlier {
            Sequel::Unrelated
        } else {
            Sequel::Resumption
        }
    }

    /// Takes the lone one, unless `era` has moved on since.
    pub fn take_lone(&mut self, era: &Era) -> Option<Mark> {
        self.lone.take().filter(|it| it.position > era.high.position)
    }
}

/// If most of `marks` follow the one before, as a counter's do: where the first such pair starts.
pub(crate) fn counter_start(marks: &[Mark]) -> Option<usize> {
    let rising = || marks.windows(2).map(|pair| follows(&pair[0], &pair[1]));
    let count = rising().filter(|it| *it).count();
    rising().position(|it| it).filter(|_| 2 * count + 1 >= marks.len())
}
