//! Reads every recording, and races the vantages against each other.

use std::iter::once;
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use dz_analysis::cross_site::{Numbered, Sites};
use dz_analysis::edges::{EdgeGap, Edges, Heard};
use dz_analysis::incident::{Race, Stream};
use dz_analysis::lines::{LineRace, Lines};
use dz_storage::{Context, Recording, Window};
use dz_wire::Protocol;
use rayon::prelude::*;

use super::line_search::LineSearch;
use super::lines::find_lines;
use super::plan::{Read, Sought, first_files};
use super::reading::{Raced, Reading, Task};
use super::span::{Span, hull};
use crate::interleave::{Batch, Consumer, Outlet, interleave};
use crate::lines::may_have_lines;
use crate::{Inputs, Problems, Scope};

/// One recorder at one site, or one series of foreign files.
pub struct Vantage {
    pub site: Arc<str>,
    pub recorder: Arc<str>,
    /// As people call it: by its site, unless that has several.
    pub name: String,
}

/// A recording, and what was found in it.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub vantage: usize,
    pub recording: &'a Recording,
    pub reading: &'a Reading,
}

pub struct Survey {
    pub window: Window,
    pub vantages: Vec<Vantage>,
    pub recordings: Vec<Recording>,
    /// For each recording, its vantage and what it holds.
    pub(super) owners: Vec<usize>,
    pub(super) readings: Vec<Reading>,
    /// The gaps at the edges of eras and of outages that touch the window.
    pub(super) edges: Vec<EdgeGap>,
    pub sites: Sites,
    pub race: Race,
    /// For each vantage.
    pub(super) line_races: Vec<LineRace>,
}

struct Racing<'a> {
    race: &'a mut Race,
    line_races: &'a mut [LineRace],
    owners: &'a [usize],
}

impl Consumer<Raced> for Racing<'_> {
    #[inline]
    fn take(
        &mut self,
        lane: usize,
        _: u64,
        batch: &Rc<Batch<Raced>>,
        at: usize,
    ) -> anyhow::Result<()> {
        match &batch.items[at].1 {
            Raced::Vantages(arrival) => self.race.take(self.owners[lane], arrival),
            Raced::Lines(sighting) => self.line_races[self.owners[lane]].take(sighting),
        }
        Ok(())
    }
}

/// The vantages, and each recording's. One vantage's recordings are found next to each other.
fn vantages(recordings: &[Recording]) -> (Vec<Vantage>, Vec<usize>) {
    let (mut vantages, mut owners) = (Vec::new(), Vec::new());
    for at_site in recordings.chunk_by(|a, b| a.identity.site == b.identity.site) {
        for own in at_site.chunk_by(|a, b| a.identity.recorder == b.identity.recorder) {
            let (site, recorder) = (&*own[0].identity.site, &*own[0].identity.recorder);
            let is_alone = own.len() == at_site.len();
            let name = if is_alone { site.into() } else { format!("{site}/{recorder}") };
            owners.extend(own.iter().map(|_| vantages.len()));
            vantages.push(Vantage { site: site.into(), recorder: recorder.into(), name });
        }
    }
    (vantages, owners)
}

/// Those that touch the window. `owners` has each reading's vantage. The silences there are added to
/// `sought`, since another site's clock may put what fills them outside the window.
fn find_edges(
    recordings: &[Recording],
    readings: &[Reading],
    owners: &[usize],
    window: Window,
    lines: &Lines,
    sought: &mut Sought,
) -> anyhow::Result<Vec<EdgeGap>> {
    let Some(last) = owners.last().filter(|last| **last > 0 || !lines.is_empty()) else {
        return Ok(Vec::new());
    };
    let mut heard = vec![Heard::default(); last + 1];
    readings.iter().zip(owners).for_each(|(it, vantage)| heard[*vantage].absorb(it.heard.clone()));
    for (recording, vantage) in recordings.iter().zip(owners) {
        heard[*vantage].env.clone_from(&recording.identity.env);
    }
    let mut edges = Edges::new(&heard);
    for (instance, (from_ns, to_ns)) in edges.silences().filter(|it| window.touches(it.1)) {
        sought.add_silence(instance, (from_ns.max(window.from_ns), to_ns.min(window.to_ns)));
    }
    for (reading, vantage) in readings.iter().zip(owners) {
        for chunk in 0..reading.runs.chunks.len() {
            reading.runs.load(chunk)?.rows().for_each(|run| edges.add_run(*vantage, &run, lines));
        }
    }
    let mut gaps = edges.finish();
    gaps.retain(|it| window.touches(it.row.times().received()));
    Ok(gaps)
}

impl Survey {
    pub fn of(inputs: &Inputs, scope: &Scope, problems: &Problems) -> anyhow::Result<Self> {
        let window = scope.window;
        let recordings = inputs.find_in(scope, Context::Sequences, problems)?;
        let (vantages, owners) = vantages(&recordings);
        let mut sites = Sites::new(vantages.iter().map(|it| it.site.clone()).collect());
        let closing = &Mutex::new(());
        let task = |(at, files): &(usize, Range<usize>)| {
            let (recording, vantage) = (&recordings[*at], owners[*at]);
            let (files, is_raced) = (files.clone(), vantages.len() > 1);
            let line_search = match owners.iter().filter(|it| **it == vantage).nth(1) {
                _ if !may_have_lines(recording) => LineSearch::Never,
                Some(_) => LineSearch::Always,
                None => LineSearch::within(),
            };
            Task {
                inputs,
                problems,
                window,
                recording,
                vantage,
                files,
                is_raced,
                line_search,
                closing,
            }
        };
        let expect = |plan: &[(usize, Range<usize>)]| {
            problems
                .expect(plan.iter().flat_map(|(at, files)| &recordings[*at].inputs[files.clone()]))
        };
        let read = |plan: &[(usize, Range<usize>)]| -> anyhow::Result<Vec<_>> {
            plan.par_iter().with_max_len(1).map(|it| Reading::of(&task(it), None)).collect()
        };

        // Manifests number an object as the protocol that it was recorded as.
        let is_misdescribed =
            |it: &Recording| inputs.protocol.is_some_and(|stated| it.protocols != [stated]);
        let first = |at: usize| match &recordings[at] {
            recording if is_misdescribed(recording) => (at, 0..recording.inputs.len()),
            recording => (at, first_files(recording, window, (&mut sites, owners[at]))),
        };
        let mut plan: Vec<_> = (0..recordings.len()).map(first).collect();
        let mut race = Race::new(vantages.len());
        let mut line_races = Vec::from_iter(vantages.iter().map(|_| LineRace::default()));
        expect(&plan);
        let mut readings = if vantages.len() > 1 || recordings.iter().any(may_have_lines) {
            let read =
                |at: usize, outlet: &mut Outlet<'_, _>| Reading::of(&task(&plan[at]), Some(outlet));
            interleave(
                &recordings,
                read,
                &mut Racing { race: &mut race, line_races: &mut line_races, owners: &owners },
            )?
        } else {
            read(&plan)?
        };
        // The gaps that were found say which other objects bear on them. Those at edges are followed
        // only once, since each object of an outage leads on to the next.
        let mut sought = Sought::default();
        sites.lines = find_lines(&recordings, &readings, &owners, &line_races);
        let mut edges =
            find_edges(&recordings, &readings, &owners, window, &sites.lines, &mut sought)?;
        edges.iter().for_each(|it| sought.add(once(&it.row)));
        loop {
            readings.iter().for_each(|it| sought.absorb(&it.sought));
            sought.spread_over(&sites.lines);
            let wider = |at: usize| {
                let Reading { ref files, has_clean_gap, .. } = readings[at];
                (at, sought.files(&recordings[at], &Read { files: files.clone(), has_clean_gap }))
            };
            plan = (0..recordings.len()).map(wider).collect();
            plan.retain(|(at, files)| *files != readings[*at].files);
            if plan.is_empty() {
                break;
            }
            expect(&plan);
            for ((at, _), reading) in plan.iter().zip(read(&plan)?) {
                readings[*at] = reading;
            }
            sites.lines = find_lines(&recordings, &readings, &owners, &line_races);
            edges = find_edges(&recordings, &readings, &owners, window, &sites.lines, &mut sought)?;
        }
        readings.iter_mut().for_each(|it| sites.absorb(std::mem::take(&mut it.sites)));
        sites.rivals =
            readings.iter_mut().map(|it| std::mem::take(&mut it.overrun_claims)).collect();
        for EdgeGap { vantage, row, .. } in &edges {
            let own = (0..owners.len()).filter(|at| owners[*at] == *vantage);
            let is_other_feed = |at: &usize| {
                let has_stream =
                    readings[*at].streams.contains_key(&(row.instance(), row.group_addr));
                (recordings[*at].feed.as_deref() != Some(&row.feed), !has_stream)
            };
            let at = own.min_by_key(is_other_feed).expect("it has one");
            readings[at].count(once(row));
        }
        Ok(Self { window, vantages, recordings, owners, readings, edges, sites, race, line_races })
    }

    pub fn parts(&self) -> impl Iterator<Item = Part<'_>> + Clone {
        let all = self.owners.iter().zip(&self.recordings).zip(&self.readings);
        all.map(|((vantage, recording), reading)| Part { vantage: *vantage, recording, reading })
    }

    pub fn total(&self, count: impl Fn(&Reading) -> u64) -> u64 {
        self.readings.iter().map(count).fold(0, u64::saturating_add)
    }

    /// The least and greatest receive time in the window.
    pub fn span_ns(&self) -> Option<Span> {
        hull(self.readings.iter().filter_map(|it| it.span_ns))
    }

    pub fn protocol(&self, stream: Stream) -> Protocol {
        self.readings
            .iter()
            .find_map(|it| it.streams.get(&stream))
            .map(|it| it.0)
            .unwrap_or_default()
    }

    pub fn name(&self, vantage: usize) -> &str {
        &self.vantages[vantage].name
    }
}

impl Part<'_> {
    /// The feeds that it holds in the window, or else the one that it is named for.
    pub fn feeds(&self) -> Vec<&str> {
        let present = self.reading.instances.iter().filter(|(_, it)| it.is_present());
        let mut feeds: Vec<_> = present.map(|((feed, _), _)| &**feed).collect();
        feeds.extend(self.recording.feed.as_deref());
        feeds.dedup();
        feeds
    }
}
