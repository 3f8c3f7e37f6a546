//! Where each vantage is, and which sites are expected to speak of a gap.

use std::net::Ipv4Addr;
use std::sync::Arc;

use dz_schemas::GapRow;
use dz_wire::{ChannelInstance, SECOND};
use foldhash::HashMap;

use crate::lines::Lines;
use crate::overruns::Rivals;

const DAY_NS: u64 = 86_400 * SECOND;

/// A stream, and a day.
pub(super) type Occasion = ((ChannelInstance, Ipv4Addr), u64);

pub(super) fn occasion(gap: &GapRow) -> Occasion {
    ((gap.instance(), gap.group_addr), gap.before_ts.0 / DAY_NS)
}

/// `fra` and `FRA` are one place, which cannot bear itself out.
pub(super) fn is_same_site(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b)
}

/// Where each vantage is, and on which days it recorded what.
#[derive(Clone, Debug, Default)]
pub struct Sites {
    pub(super) names: Vec<Arc<str>>,
    days: HashMap<(ChannelInstance, Ipv4Addr), Vec<(usize, u64)>>,
    /// Set it once every gap is known.
    pub rivals: Rivals,
    pub lines: Lines,
}

impl Sites {
    /// Takes each vantage's site.
    pub fn new(names: Vec<Arc<str>>) -> Self {
        Self { names, ..Self::default() }
    }

    /// `vantage` has some of this instance of a group, in an object that starts at `start_ns`.
    pub fn record(&mut self, vantage: usize, instance: (ChannelInstance, Ipv4Addr), start_ns: u64) {
        let (known, day) = (self.days.entry(instance).or_default(), (vantage, start_ns / DAY_NS));
        if !known.contains(&day) {
            known.push(day);
        }
    }

    pub fn absorb(&mut self, other: Self) {
        for (instance, days) in other.days {
            days.into_iter()
                .for_each(|(vantage, day)| self.record(vantage, instance, day * DAY_NS));
        }
    }

    /// The other sites than `vantage`'s that record the stream about then, in order.
    pub(super) fn others(&self, vantage: usize, (stream, day): Occasion) -> Vec<&Arc<str>> {
        let known = self.days.get(&stream).into_iter().flatten();
        let names =
            known.filter(|it| it.1.abs_diff(day) <= 1).map(|(other, _)| &self.names[*other]);
        let mut sites = Vec::from_iter(names.filter(|it| !is_same_site(it, &self.names[vantage])));
        sites.sort_unstable();
        sites.dedup();
        sites
    }
}
