//! A NIC's overruns are declared to every feed on it, and each explains one datagram only.

use std::collections::BTreeMap;
use std::sync::Arc;

use dz_schemas::{GapRow, Verdict};
use dz_wire::SECOND;

use crate::cross_site::Numbered;

/// Two gaps further apart than this cannot be explained by one reading of the counters.
pub const RIVALS_WITHIN_NS: u64 = 5 * SECOND;

/// What each feed at each vantage missed while its NIC overran.
#[derive(Clone, Debug, Default)]
pub struct OverrunClaims(BTreeMap<usize, BTreeMap<Arc<str>, FeedClaims>>);

/// The gaps' missing counts at their first and at their last times.
#[derive(Clone, Debug, Default)]
struct FeedClaims {
    starts: Vec<(u64, u128)>,
    ends: Vec<(u64, u128)>,
}

/// [`OverrunClaims`] in order of time, each count with all those before it added.
#[derive(Clone, Debug, Default)]
pub struct Rivals(OverrunClaims);

impl OverrunClaims {
    pub fn add(&mut self, vantage: usize, gap: &GapRow) {
        if gap.spare_overruns.is_some() && gap.verdict != Verdict::Recorder {
            let claims = self.0.entry(vantage).or_default().entry(gap.feed.clone()).or_default();
            let (from_ns, to_ns) = gap.times().received();
            claims.starts.push((from_ns, gap.missing_count.into()));
            claims.ends.push((to_ns, gap.missing_count.into()));
        }
    }
}

impl FromIterator<OverrunClaims> for Rivals {
    fn from_iter<I: IntoIterator<Item = OverrunClaims>>(parts: I) -> Self {
        let mut all = OverrunClaims::default();
        for (vantage, feeds) in parts.into_iter().flat_map(|it| it.0) {
            for (feed, more) in feeds {
                let claims = all.0.entry(vantage).or_default().entry(feed).or_default();
                claims.starts.extend(more.starts);
                claims.ends.extend(more.ends);
            }
        }
        let feeds = all.0.values_mut().flat_map(BTreeMap::values_mut);
        for counts in feeds.flat_map(|it| [&mut it.starts, &mut it.ends]) {
            counts.sort_unstable();
            (1..counts.len()).for_each(|at| counts[at].1 += counts[at - 1].1);
        }
        Self(all)
    }
}

impl Rivals {
    /// Whether the vantage's other feeds missed more around `gap` than its own feed left of the
    /// overruns. Then nobody knows whose datagrams they were.
    pub fn contest(&self, vantage: usize, gap: &GapRow) -> bool {
        let total_before = |counts: &[(u64, u128)], ns: u64| {
            counts[..counts.partition_point(|it| it.0 < ns)].last().map_or(0, |it| it.1)
        };
        let (from_ns, to_ns) = gap.times().received();
        let nearby = |claims: &FeedClaims| {
            total_before(&claims.starts, to_ns + RIVALS_WITHIN_NS + 1)
                - total_before(&claims.ends, from_ns.saturating_sub(RIVALS_WITHIN_NS))
        };
        let feeds = self.0.0.get(&vantage).into_iter().flatten();
        let others = feeds.filter(|(feed, _)| **feed != gap.feed);
        let missing: u128 = others.map(|(_, claims)| nearby(claims)).sum();
        missing > gap.spare_overruns.unwrap_or(0).into()
    }
}
