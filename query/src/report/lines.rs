//! How each of a feed's lines did at a vantage, and what none of them had.

use std::collections::BTreeMap;
use std::iter::once;

use dz_analysis::cross_site::{Comparison, Numbered, Reach};
use dz_analysis::incident::{Standing, Stream};
use dz_analysis::lines::{LineRace, Lines, NamedLine};
use dz_schemas::GapRow;
use dz_storage::Recording;
use rayon::prelude::*;

use super::reading::{Instance, Reading};
use super::survey::Survey;

pub struct Line<'a> {
    pub feed: &'a str,
    pub stream: Stream,
    pub instance: &'a Instance,
    /// Against the other lines, if it had anything.
    pub standing: Option<&'a Standing>,
}

/// The lines of one channel at one vantage.
pub struct LineSet<'a> {
    pub vantage: usize,
    pub lines: Vec<Line<'a>>,
    /// The numbers that none of them had.
    pub missing_after_arbitration: u64,
}

/// Those that recorders name, and those that foreign files show.
pub(super) fn find_lines(
    recordings: &[Recording],
    readings: &[Reading],
    owners: &[usize],
    races: &[LineRace],
) -> Lines {
    let mut lines = Lines::default();
    let mut foreign: Vec<_> =
        recordings.iter().zip(owners).filter(|it| it.0.is_foreign()).map(|it| *it.1).collect();
    foreign.dedup();
    foreign
        .into_iter()
        .flat_map(|vantage| races[vantage].pairs())
        .for_each(|pair| lines.join(pair));
    let named = recordings.iter().zip(readings).filter_map(|(recording, reading)| {
        let (env, (feed, _)) = (&*recording.identity.env, recording.line()?);
        Some(reading.streams.iter().map(move |(&stream, &(_, role))| NamedLine {
            env,
            feed,
            role,
            stream,
        }))
    });
    lines.add_named(named.flatten());
    lines
}

/// By vantage, and by the first of the lines.
type Missing = BTreeMap<(usize, Stream), u64>;

impl Survey {
    /// Where a vantage has two or more lines of a channel.
    pub fn line_sets(&self) -> anyhow::Result<Vec<LineSet<'_>>> {
        let (lines, mut sets) = (&self.sites.lines, BTreeMap::<_, Vec<_>>::new());
        if lines.is_empty() {
            return Ok(Vec::new());
        }
        for part in self.parts() {
            let standings: BTreeMap<_, _> = self.line_races[part.vantage]
                .lines
                .iter()
                .map(|it| (it.stream, &it.standing))
                .collect();
            for ((feed, stream), instance) in
                part.reading.instances.iter().filter(|it| it.1.is_present())
            {
                let line = Line {
                    feed,
                    stream: *stream,
                    instance,
                    standing: standings.get(stream).copied(),
                };
                sets.entry((part.vantage, lines.first_of(*stream))).or_default().push(line);
            }
        }
        sets.retain(|_, lines| lines.len() > 1);
        let missing = self.missing_on_every_line()?;
        let set = |(key, lines): ((usize, Stream), _)| LineSet {
            vantage: key.0,
            lines,
            missing_after_arbitration: missing.get(&key).copied().unwrap_or(0),
        };
        Ok(sets.into_iter().map(set).collect())
    }

    /// Summed over the vantages. A stream with no other line lacks all that it lacks.
    pub fn missing_after_arbitration(&self, sets: &[LineSet<'_>]) -> u64 {
        let sum = |counts: &mut dyn Iterator<Item = u64>| counts.fold(0, u64::saturating_add);
        let all = self.total(|it| sum(&mut it.instances.values().map(|it| it.missing)));
        let on_lines = sum(&mut sets.iter().flat_map(|it| &it.lines).map(|it| it.instance.missing));
        (all - on_lines)
            .saturating_add(sum(&mut sets.iter().map(|it| it.missing_after_arbitration)))
    }

    fn missing_on_every_line(&self) -> anyhow::Result<Missing> {
        let of_chunk = |(at, chunk): (usize, usize)| {
            let gaps = self.readings[at].load_gaps(chunk)?;
            self.unarbitrated(self.owners[at], &gaps, &self.reach((at, chunk)))
        };
        let of_edges = |vantage| {
            let gaps = Vec::from_iter(self.edges_at(vantage).cloned());
            let reach = Reach::of(gaps.iter().map(|it| (it.series(), once(it.extent()))));
            self.unarbitrated(vantage, &gaps, &reach.of_any_series())
        };
        let all = self
            .chunks()
            .into_par_iter()
            .map(of_chunk)
            .chain((0..self.vantages.len()).into_par_iter().map(of_edges));
        let all = all.collect::<anyhow::Result<Vec<_>>>()?;
        let mut totals = Missing::new();
        for (key, count) in all.into_iter().flatten() {
            totals.entry(key).and_modify(|it| *it = it.saturating_add(count)).or_insert(count);
        }
        Ok(totals)
    }

    fn edges_at(&self, vantage: usize) -> impl Iterator<Item = &GapRow> {
        self.edges.iter().filter(move |it| it.vantage == vantage).map(|it| &it.row)
    }

    /// Of some of a vantage's gaps. Only rows that meet `reach` can bear on them.
    fn unarbitrated(
        &self,
        vantage: usize,
        gaps: &[GapRow],
        reach: &Reach,
    ) -> anyhow::Result<Missing> {
        let mut comparison = Comparison::new(&self.sites, vantage, gaps);
        self.edges_at(vantage).for_each(|it| comparison.add_counted(it.series(), &[it.extent()]));
        for reading in self.parts().filter(|it| it.vantage == vantage).map(|it| it.reading) {
            for chunk in reading.runs.meeting(reach) {
                let runs = reading.runs.load(chunk)?;
                runs.groups().for_each(|(series, runs)| comparison.add_held(vantage, series, runs));
            }
            for chunk in reading.gaps.meeting(reach) {
                let others = reading.gaps.load(chunk)?;
                others.groups().for_each(|(series, gaps)| {
                    comparison.add_counted(series, &Vec::from_iter(gaps))
                });
            }
        }
        let mut missing = Missing::new();
        for (index, gap) in
            gaps.iter().enumerate().filter(|it| self.window.touches(it.1.times().received()))
        {
            let first = self.sites.lines.first_of((gap.instance(), gap.group_addr));
            let own = missing.entry((vantage, first)).or_default();
            *own = own.saturating_add(comparison.unarbitrated(index));
        }
        Ok(missing)
    }
}
