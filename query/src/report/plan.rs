//! Which objects a window needs, so that its gaps get the verdicts that a whole report gives them.
//!
//! Names and manifests decide it. No object is opened to find out.

use std::ops::Range;

use dz_analysis::cross_site::{CLOCK_SLACK_NS, Numbered, Sites};
use dz_analysis::lines::Lines;
use dz_analysis::loss::{GAP_OPEN_NS, REACH_KEPT_NS};
use dz_analysis::overruns::RIVALS_WITHIN_NS;
use dz_schemas::GapRow;
use dz_storage::{InstanceCoverage, Listed, Manifest, Recording, Window};
use dz_wire::ChannelInstance;
use foldhash::HashMap;

use super::span::{Span, hull};
use crate::declared_around;

fn manifest(listed: &Listed) -> Option<Manifest> {
    listed.input().ok()?.manifest
}

/// The fold needs an unbroken series of files.
fn covering(indexes: impl IntoIterator<Item = usize>) -> Range<usize> {
    let ranges = indexes.into_iter().map(|at| at..at + 1);
    ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
}

/// The files that overlap the window, and those at the ends of a gap that may run into it. Also
/// tells `sites` what the others recorded.
pub fn first_files(
    recording: &Recording,
    window: Window,
    (sites, vantage): (&mut Sites, usize),
) -> Range<usize> {
    let files = &recording.inputs;
    if window == Window::ALL {
        return 0..files.len();
    }
    let touches = |first: usize, last: usize| {
        window.touches((files[first].span_ns.0, files[last.min(files.len() - 1)].span_ns.1))
    };
    let (mut needed, mut latest) = (Vec::new(), HashMap::default());
    for (at, listed) in files.iter().enumerate() {
        needed.extend(listed.overlaps(window).then_some(at));
        let Some(Manifest { instances, roles_joined, start_ns, .. }) = manifest(listed) else {
            needed.extend(touches(at.saturating_sub(1), at + 1).then_some(at));
            continue;
        };
        for it in instances {
            let joined = roles_joined.iter().filter(|joined| joined.port == it.dst_port);
            joined
                .for_each(|joined| sites.record(vantage, (it.instance(), joined.group), start_ns));
            if let Some((earlier, last_seq)) = latest.insert(it.instance(), (at, it.last_seq))
                && last_seq.wrapping_add(1) != it.first_seq
                && touches(earlier, at)
            {
                needed.extend([earlier, at]);
            }
        }
    }
    covering(needed)
}

/// What has been read of a recording.
pub struct Read {
    pub files: Range<usize>,
    /// In the window or not: the recorder says that some gap is not its own.
    pub has_clean_gap: bool,
}

/// For each instance, the numbers and the times that its gaps in the window lie between.
#[derive(Default)]
pub struct Sought(HashMap<ChannelInstance, (Span, Span)>);

impl Sought {
    /// They must be of one instance.
    pub fn add<'a>(&mut self, mut gaps: impl Iterator<Item = &'a GapRow> + Clone) {
        let neighbours =
            |it: &GapRow| (it.missing_from.saturating_sub(1), it.missing_to.saturating_add(1));
        let seqs = hull(gaps.clone().map(neighbours));
        let times = hull(gaps.clone().map(|it| it.times().received()));
        if let Some((gap, spans)) = gaps.next().zip(seqs.zip(times)) {
            self.widen(gap.instance(), spans);
        }
    }

    /// A vantage heard nothing of `instance` between these times, so any number may be missing.
    pub fn add_silence(&mut self, instance: ChannelInstance, times: Span) {
        self.widen(instance, ((0, u64::MAX), times));
    }

    pub fn absorb(&mut self, other: &Self) {
        other.0.iter().for_each(|(instance, spans)| self.widen(*instance, *spans));
    }

    /// What one line lacks is sought on the others.
    pub fn spread_over(&mut self, lines: &Lines) {
        for [(own, _), (other, _)] in lines.pairs() {
            self.0.get(&own).copied().into_iter().for_each(|spans| self.widen(other, spans));
        }
    }

    fn widen(&mut self, instance: ChannelInstance, new: (Span, Span)) {
        let (seqs, times) = self.0.entry(instance).or_insert(new);
        (*seqs, *times) = hull([*seqs, new.0]).zip(hull([*times, new.1])).unwrap_or(new);
    }

    /// The files that were read, and those that may hold a missing number or prove that it did
    /// not come.
    pub fn files(&self, recording: &Recording, read: &Read) -> Range<usize> {
        let files = &read.files;
        let Some((from_ns, to_ns)) = hull(self.0.values().map(|(_, times)| *times)) else {
            return files.clone();
        };
        let reach = Window { from_ns, to_ns }.widened(CLOCK_SLACK_NS);
        // How near its own loss a vantage can be clean depends on how disordered the feed has been.
        let needs_history = read.has_clean_gap
            && files.len() < recording.inputs.len()
            && !declared_around(recording, reach, |_| false).is_empty();
        let history = Window { from_ns: from_ns.saturating_sub(REACH_KEPT_NS), to_ns };
        // The host's counters are declared late, and its other feeds may need the same overruns.
        let polled = Window { from_ns, to_ns }.widened(RIVALS_WITHIN_NS);
        let is_needed = |(at, listed): &(usize, &Listed)| {
            let bears = |manifest: Manifest| {
                let knows_the_host = manifest.watches_host || manifest.interface_drop_total > 0;
                (knows_the_host && listed.overlaps(polled))
                    || manifest.instances.iter().any(|it| self.bears(it, listed))
            };
            files.contains(at)
                || (needs_history && listed.overlaps(history))
                || (listed.overlaps(reach) && manifest(listed).is_none_or(bears))
        };
        covering(recording.inputs.iter().enumerate().filter(is_needed).map(|(at, _)| at))
    }

    fn bears(&self, held: &InstanceCoverage, object: &Listed) -> bool {
        let Some(&(seqs, (from_ns, to_ns))) = self.0.get(&held.instance()) else { return false };
        let while_open = Window { from_ns, to_ns: to_ns.saturating_add(GAP_OPEN_NS) };
        let InstanceCoverage { first_seq, last_seq, count, .. } = *held;
        let is_one_era = held.reset_counts_seen.len() == 1 && first_seq <= last_seq;
        // A late arrival shows only as a count that does not fit the first and last number.
        !is_one_era
            || (first_seq <= seqs.1 && seqs.0 <= last_seq)
            || object.overlaps(while_open)
            || last_seq - first_seq != count.wrapping_sub(1)
    }
}
