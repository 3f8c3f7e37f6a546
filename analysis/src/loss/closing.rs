//! Closes the gaps that have waited long enough, and keeps the fold's memory bounded.

use dz_schemas::Reason;
use dz_wire::SECOND;

use super::channel::Channel;
use super::cover::Claim;
use super::era::Era;
use super::evidence::{Case, Ruling, SURPLUS_REACH};
use super::{INSTANCES_MAX, LossFold, is_due};

/// Past this many open gaps, the older half of each era's is closed early and marked.
const HOLES_MAX: usize = 262_144;
/// Eras of one series that wait for stragglers at once.
pub(super) const ERAS_MAX: usize = 64;
const ERA_KEPT_NS: u64 = 60 * SECOND;
/// When the table is full, a channel that has been silent for this long gives up its place.
const IDLE_NS: u64 = 600 * SECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Which {
    Due,
    All,
}

/// Says how many of an era's holes close now.
struct Schedule {
    which: Which,
    now_ns: u64,
    over_cap: bool,
}

impl Schedule {
    /// Those that are due, and those that close including them. `age` counts from the newest era.
    fn closing(&self, era: &Era, age: usize) -> (usize, usize) {
        let due = match self.which {
            Which::Due => era.holes.partition_point(|hole| is_due(hole.opened_ns, self.now_ns)),
            Which::All => era.holes.len(),
        };
        let forced = match age {
            age if age >= ERAS_MAX / 2 => era.holes.len(),
            _ if self.over_cap => era.holes.len() / 2,
            _ => 0,
        };
        (due, due.max(forced))
    }
}

impl LossFold {
    pub(super) fn close_gaps(&mut self, which: Which) {
        self.irregular = 0;
        if self.unsettled {
            self.settle_suspects(which);
            let holes =
                self.channels.iter().flat_map(eras).map(|era| era.holes.len()).sum::<usize>();
            let schedule = Schedule { which, now_ns: self.now_ns, over_cap: holes > HOLES_MAX };
            let cases = self.cases(&schedule);
            let rulings = match cases.iter().any(|case| case.due) {
                true => self.evidence.judge(&cases, self.slot(), self.reach.0),
                false => Vec::new(),
            };
            self.emit(&schedule, rulings);
        }
        if self.evidence.is_crowded() {
            let series = self.channels.iter().flat_map(|it| it.all().map(|which| it.series(which)));
            let pins = series.flat_map(|series| series.pins()).collect();
            self.evidence
                .compact(pins, self.position.saturating_sub(self.reach.0.max(SURPLUS_REACH)));
        }
        if self.instances == INSTANCES_MAX {
            self.evict_idle();
        }
    }

    fn settle_suspects(&mut self, which: Which) {
        let at = self.moment();
        for channel in &mut self.channels {
            for series in channel.all() {
                let it = channel.series(series);
                if it.suspects_due(at.now_ns) || (which == Which::All && it.has_suspects()) {
                    channel.step(series, &mut self.findings, |it, events| it.settle(at, events));
                }
            }
        }
    }

    /// The real gaps, in the order that [`Self::emit`] meets them.
    fn cases(&self, schedule: &Schedule) -> Vec<Case> {
        let (mut cases, contested) = (Vec::new(), self.evidence.has_counts());
        for channel in &self.channels {
            for which in channel.all().filter(|which| channel.believes(*which)) {
                let role = which.map(|at| channel.ports[at].role);
                for (age, era) in channel.series(which).eras.iter().rev().enumerate().rev() {
                    let (_, closing) = schedule.closing(era, age);
                    let wanted = if contested { era.holes.len() } else { closing };
                    cases.extend(era.holes.iter().take(wanted).enumerate().map(|(nth, hole)| {
                        let (a, b) = (hole.before.recv_ns, hole.after.recv_ns);
                        let claim = Claim { range: hole.slots, count: hole.count(), role };
                        Case { claim, times_ns: (a.min(b), a.max(b)), due: nth < closing }
                    }));
                }
            }
        }
        cases
    }

    fn emit(&mut self, schedule: &Schedule, rulings: Vec<Ruling>) {
        let (mut rulings, out) = (rulings.into_iter(), &mut self.findings);
        self.unsettled = false;
        for channel in &mut self.channels {
            for which in channel.all() {
                let series = channel.series(which);
                let (count, context) = (series.eras.len(), (series.span(), self.drop_scope));
                for index in 0..count {
                    let (due, closing) =
                        schedule.closing(&channel.series(which).eras[index], count - 1 - index);
                    for nth in 0..closing {
                        let (hole, run) =
                            channel.series_mut(which).eras[index].close_hole().expect("counted");
                        let era = &channel.series(which).eras[index];
                        out.runs.extend(
                            run.and_then(|run| channel.run_row(which, era.reset_count, run)),
                        );
                        if channel.believes(which) {
                            let mut ruling =
                                rulings.next().expect("one for each case that was due");
                            if nth >= due {
                                ruling.reason = Reason::Capped;
                            }
                            out.gaps.push(channel.gap_row((which, era), &hole, ruling, context));
                        }
                    }
                }
                while let [oldest, next, ..] = &channel.series(which).eras[..]
                    && oldest.holes.is_empty()
                    && (self.now_ns.abs_diff(next.opened_ns) > ERA_KEPT_NS
                        || channel.series(which).eras.len() > ERAS_MAX / 2)
                {
                    let series = channel.series_mut(which);
                    let mut era = series.eras.remove(0);
                    series.earlier_span = series.earlier_span.saturating_add(era.span());
                    out.runs.extend(
                        era.take_run().and_then(|run| channel.run_row(which, era.reset_count, run)),
                    );
                }
                let series = channel.series(which);
                self.unsettled |= series.has_suspects()
                    || series.eras.len() > 1
                    || series.eras.iter().any(|era| !era.holes.is_empty());
            }
        }
    }

    /// Gives rows to the numbers held so far. A new era waits, since it can still grow downward.
    pub(super) fn take_runs(&mut self, finishing: bool) {
        for channel in &mut self.channels {
            take_runs(channel, &mut self.findings.runs, |era| {
                finishing || is_due(era.opened_ns, self.now_ns)
            });
        }
    }

    fn evict_idle(&mut self) {
        let now_ns = self.now_ns;
        let is_idle = |channel: &mut Channel| {
            eras(channel)
                .all(|era| era.holes.is_empty() && now_ns.abs_diff(era.high.recv_ns) > IDLE_NS)
        };
        for mut channel in self.channels.extract_if(.., is_idle) {
            take_runs(&mut channel, &mut self.findings.runs, |_| true);
            channel.take_coverage(&self.totals, &mut self.findings.coverage);
            self.instances -= channel.ports.len();
        }
        self.reindex();
    }
}

fn eras(channel: &Channel) -> impl Iterator<Item = &Era> {
    channel.all().flat_map(|which| &channel.series(which).eras)
}

fn take_runs(
    channel: &mut Channel,
    out: &mut Vec<dz_schemas::RunRow>,
    is_ready: impl Fn(&Era) -> bool,
) {
    for which in channel.all() {
        for index in 0..channel.series(which).eras.len() {
            let era = &mut channel.series_mut(which).eras[index];
            let (reset_count, run) =
                (era.reset_count, is_ready(era).then(|| era.take_run()).flatten());
            out.extend(run.and_then(|run| channel.run_row(which, reset_count, run)));
        }
    }
}
