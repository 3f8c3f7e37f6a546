//! Which CPU each actor runs on, and which capture actors read each feed.

use dz_runtime::ActorSpec;

use crate::capture::{Device, Netlink};
use crate::recorder::Stage;
use crate::{CaptureMode, FeedSettings, Settings};

const COMPRESSORS_MAX: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// One capture actor on each.
    pub capture_cpus: Vec<usize>,
    /// Shared by every other actor.
    pub archive_cpus: Vec<usize>,
    /// For each feed, the capture actor of each of its rings.
    pub feeds: Vec<Vec<usize>>,
}

impl Placement {
    /// Places the actors on this host as it is now.
    pub fn of(settings: &Settings) -> std::io::Result<Self> {
        let netlink = Netlink::new()?;
        let fans_out = |feed: &FeedSettings| {
            let device = feed.interface.as_deref().and_then(|name| netlink.by_name(name).ok()?);
            // A device that is not there yet is most likely the tunnel.
            settings.capture.mode == CaptureMode::Afpacket
                && device.as_ref().is_some_and(Device::receives_on_many_cpus)
        };
        let fanned: Vec<bool> = settings.feeds.iter().map(fans_out).collect();
        let allowed = dz_runtime::cpus::allowed()?;
        Ok(Self::choose(&allowed, &settings.capture.cpus, &settings.archive.cpus, &fanned))
    }

    /// With one ring for each feed, as inline mode needs.
    pub fn with_whole_feeds(settings: &Settings) -> std::io::Result<Self> {
        let (allowed, fanned) = (dz_runtime::cpus::allowed()?, vec![false; settings.feeds.len()]);
        Ok(Self::choose(&allowed, &settings.capture.cpus, &settings.archive.cpus, &fanned))
    }

    fn choose(allowed: &[usize], capture: &[usize], archive: &[usize], fanned: &[bool]) -> Self {
        let outside = |taken: &[usize]| {
            let free: Vec<_> = allowed.iter().copied().filter(|cpu| !taken.contains(cpu)).collect();
            if free.is_empty() { allowed.to_vec() } else { free }
        };
        // The last CPU, since the first tends to carry the host's housekeeping.
        let default_capture = || outside(archive).last().into_iter().copied().collect();
        let capture_cpus = if capture.is_empty() { default_capture() } else { capture.to_vec() };
        let archive_cpus =
            if archive.is_empty() { outside(&capture_cpus) } else { archive.to_vec() };
        let mut turns = (0..capture_cpus.len()).cycle();
        let actors = |&fans_out: &bool| match fans_out {
            true => (0..capture_cpus.len()).collect(),
            false => turns.next().into_iter().collect(),
        };
        let feeds = fanned.iter().map(actors).collect();
        Self { capture_cpus, archive_cpus, feeds }
    }

    /// The last ones, as for capture.
    pub fn compressor_cpus(&self) -> &[usize] {
        &self.archive_cpus[self.archive_cpus.len().saturating_sub(COMPRESSORS_MAX)..]
    }

    /// For an actor that may block: a thread of its own, on the CPUs that capture leaves.
    pub(crate) fn beside_capture(&self, name: &str, stage: Stage) -> ActorSpec {
        ActorSpec { thread_cpus: self.archive_cpus.clone(), ..ActorSpec::new(name, stage as usize) }
    }

    /// The CPU of each of a feed's rings.
    pub fn ring_cpus(&self, feed: usize) -> Vec<usize> {
        self.feeds[feed].iter().map(|&actor| self.capture_cpus[actor]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_capture_has_a_cpu_to_itself_if_there_are_two() {
        let placed = Placement::choose(&[3, 5, 6], &[], &[], &[true]);
        assert_eq!((placed.capture_cpus, placed.archive_cpus), (vec![6], vec![3, 5]));
        let placed = Placement::choose(&[3], &[], &[], &[true]);
        assert_eq!((placed.capture_cpus, placed.archive_cpus), (vec![3], vec![3]));
        assert_eq!(Placement::choose(&[0, 1], &[], &[1], &[]).capture_cpus, [0]);
    }

    #[test]
    fn feeds_that_cannot_fan_out_take_turns() {
        let placed = Placement::choose(&[0, 1, 2], &[1, 2], &[], &[false, true, false, false]);
        assert_eq!(placed.feeds, [vec![0], vec![0, 1], vec![1], vec![0]]);
    }
}
