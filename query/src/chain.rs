//! How one of a recording's objects joins on to the one that was read before it.

use dz_wire::{Chain, Loss, SegmentId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Link {
    /// Datagrams may have come between the two, unrecorded.
    pub is_broken: bool,
    /// How many objects, at least, came between them.
    pub missed: u64,
}

impl Link {
    /// A file with no `next` place in a chain, such as a foreign one, breaks nothing.
    pub fn between(last: Option<&SegmentId>, next: Option<&Chain>) -> Self {
        let Some(next) = next else { return Self::default() };
        let seq = next.id.segment_seq;
        let missed = match (last, &next.predecessor) {
            (None, _) => 0,
            (Some(last), _) if last.run_id == next.id.run_id => {
                seq.saturating_sub(last.segment_seq + 1)
            }
            // Only a run's first object names the end of the run before.
            (Some(last), Some(end)) if seq == 0 && end.run_id == last.run_id => {
                end.segment_seq.saturating_sub(last.segment_seq)
            }
            (_, Some(end)) if seq == 0 => end.segment_seq + 1,
            _ => seq,
        };
        Self { is_broken: !next.follows(last), missed }
    }

    /// The time from one's end to the other's start, if nothing speaks for it.
    pub fn blind(self, end_ns: u64, start_ns: u64) -> Option<Loss> {
        self.is_broken.then(|| Loss::blind(end_ns, start_ns))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From a run's letter and a segment's number, such as `a3`.
    fn id(text: &str) -> Option<SegmentId> {
        let (run_id, seq) = text.split_at_checked(1)?;
        Some(SegmentId { run_id: run_id.into(), segment_seq: seq.parse().unwrap() })
    }

    #[test]
    fn only_the_next_object_of_the_same_run_joins_on() {
        let broken = |missed| Link { is_broken: true, missed };
        for (last, predecessor, next, expected) in [
            ("a3", "a3", "a4", Link::default()),
            ("", "a3", "a4", broken(0)),
            ("a1", "a3", "a4", broken(2)),
            ("a3", "a3", "b0", broken(0)),
            ("a1", "a3", "b0", broken(2)),
            ("a1", "b4", "c0", broken(5)),
            ("a1", "", "b0", broken(0)),
            ("a1", "b2", "b3", broken(3)),
        ] {
            let chain =
                Chain { id: id(next).unwrap(), predecessor: id(predecessor), recovered: false };
            let link = Link::between(id(last).as_ref(), Some(&chain));
            assert_eq!(link, expected, "{last} to {next}");
            assert_eq!(link.blind(1, 2).is_some(), expected.is_broken);
        }
        assert_eq!(Link::between(id("a1").as_ref(), None), Link::default());
    }
}
