//! Finds capture files, and sorts them into who recorded what.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use dz_wire::{Chain, Feed, Identity, Protocol, SECOND, Section, SegmentId};
use rayon::prelude::*;

use crate::grouping::{self, Foreign};
use crate::staging::RunId;
use crate::{Aliases, CaptureFile, Manifest, ReadError, Stem, Window, durable, manifest_path};

/// How far from a window manifests are read, to find a gap that runs into it.
const CONTEXT_NS: u64 = 3600 * SECOND;
/// Files whose manifests are in memory at once.
const LOOKED_AT_ONCE: usize = 256;

/// One file, as far as it is known without reading its packets.
#[derive(Clone, Debug)]
pub struct Input {
    pub path: PathBuf,
    pub manifest: Option<Manifest>,
    /// From the manifest if there is one.
    pub section: Section,
}

impl Input {
    pub fn of(path: &Path) -> Result<Self, ReadError> {
        Ok(match manifest_of(path)? {
            Some(manifest) => Self::of_object(path.into(), manifest),
            None => {
                Self { path: path.into(), manifest: None, section: CaptureFile::section(path)? }
            }
        })
    }

    pub fn of_object(path: PathBuf, manifest: Manifest) -> Self {
        let (id, predecessor) = (manifest.id(), manifest.predecessor.clone());
        let section = Section {
            identity: Some(manifest.identity()),
            feed: Some(manifest.feed.clone()),
            protocol: Some(manifest.protocol),
            chain: (manifest.format_version > 0).then_some(Chain {
                id,
                predecessor,
                recovered: manifest.recovered,
            }),
            link_headers: Some(manifest.link_headers),
            drop_scope: Some(manifest.capture_drop_scope),
            watches_host: manifest.watches_host,
        };
        Self { path, manifest: Some(manifest), section }
    }

    pub fn stem(&self) -> Option<Stem> {
        let named = || Stem::of_object(self.path.file_name()?.to_str()?);
        self.manifest.as_ref().map(Manifest::stem).or_else(named)
    }

    /// Its place among its neighbours. The original recorder's objects show it only by number.
    pub fn chain(&self) -> Option<Chain> {
        let numbered = || {
            let id = |segment_seq| SegmentId { run_id: String::new(), segment_seq };
            let seq = self.stem().filter(|_| self.section.identity.is_some())?.segment_seq;
            Some(Chain { id: id(seq), predecessor: seq.checked_sub(1).map(id), recovered: false })
        };
        self.section.chain.clone().or_else(numbered)
    }

    /// Sorts one feed's objects as they were recorded, whatever the clock did within a run.
    pub fn order(&self) -> (u64, u64) {
        let run = self.section.chain.as_ref().and_then(|it| RunId::parse(&it.id.run_id));
        let start_ns = self.stem().map_or(0, |stem| stem.start_ns);
        (run.map_or(start_ns, |run| run.0), self.chain().map_or(0, |chain| chain.id.segment_seq))
    }
}

pub(crate) fn manifest_of(path: &Path) -> io::Result<Option<Manifest>> {
    let manifest = manifest_path(path).map(|path| durable::if_present(Manifest::read(&path)));
    Ok(manifest.transpose()?.flatten())
}

/// A file in a recording. It is kept small, since a directory can hold very many.
#[derive(Clone, Debug)]
pub struct Listed {
    pub path: PathBuf,
    /// As stored.
    pub bytes: u64,
    /// The time that it speaks for. Only an object says where that ends.
    pub span_ns: (u64, u64),
    /// Which of an excerpt's recordings this is, if it has several.
    pub member: Option<u32>,
    stem: Option<Stem>,
    order: (u64, u64),
    /// Unset if a manifest says it.
    section: Option<Box<Section>>,
}

impl Listed {
    fn new(input: &Input, first_ns: u64, member: Option<u32>) -> Self {
        let (stem, manifest) = (input.stem(), input.manifest.as_ref());
        let named = stem.map_or((first_ns, u64::MAX), |stem| (stem.start_ns, stem.end_ns));
        let size = || crate::pipes::stored_at(&input.path).metadata().map_or(0, |it| it.len());
        Self {
            path: input.path.clone(),
            bytes: manifest.map_or_else(size, |it| it.byte_count),
            span_ns: manifest.map_or(named, Manifest::span_ns),
            member,
            stem,
            order: Some(input.order()).filter(|it| it.0 > 0).unwrap_or((first_ns, input.order().1)),
            section: manifest.is_none().then(|| input.section.clone().into()),
        }
    }

    pub fn stem(&self) -> Option<Stem> {
        self.stem
    }

    /// Whether it may have packets in `window`. Only an object's name rules that out, since a
    /// clock can step back within any file.
    pub fn overlaps(&self, window: Window) -> bool {
        self.stem.is_none_or(|stem| window.touches((stem.start_ns, stem.end_ns)))
    }

    /// Reads its manifest, and never the file itself unless that has gone.
    pub fn input(&self) -> Result<Input, ReadError> {
        let Some(section) = self.section.clone() else { return Input::of(&self.path) };
        Ok(Input { path: self.path.clone(), manifest: None, section: *section })
    }
}

/// One vantage's files of one feed, in order.
#[derive(Clone, Debug)]
pub struct Recording {
    /// Foreign files have a site, which is their name or their directory's, and nothing else.
    pub identity: Identity,
    /// Unset if the files do not say.
    pub feed: Option<String>,
    /// Set to read only the datagrams of this feed.
    pub only: Option<Feed>,
    /// Those that its files name.
    pub protocols: Vec<Protocol>,
    /// Set them to read a feed's lines as one.
    pub aliases: Aliases,
    pub inputs: Vec<Listed>,
}

impl Recording {
    pub(crate) fn new(identity: Identity, feed: Option<String>) -> Self {
        let (only, protocols, aliases, inputs) = Default::default();
        Self { identity, feed, only, protocols, aliases, inputs }
    }

    /// Whether something other than a recorder captured it.
    pub fn is_foreign(&self) -> bool {
        self.identity.recorder.is_empty()
    }

    /// The name of the feed of which it is one line, and the line's.
    pub fn line(&self) -> Option<(&str, &str)> {
        self.feed.as_deref()?.split_once(dz_wire::LINE_SEPARATOR)
    }
}

/// The foreign files at `path` were captured at the site `name`.
#[derive(Clone, Debug)]
pub struct Site {
    pub name: String,
    pub path: PathBuf,
}

/// Which objects outside a window are listed too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Context {
    /// The next on each side, whose manifests may declare a loss within it.
    Declared,
    /// Also those of an hour on each side, where a gap across it may have its ends.
    Sequences,
}

#[derive(Debug, Default)]
pub struct Found {
    pub recordings: Vec<Recording>,
    /// Of files that could not be looked at. The others are still listed.
    pub errors: Vec<ReadError>,
    /// Manifests in a directory whose objects are not there.
    pub unpaired: Vec<PathBuf>,
    /// Files in a directory that are no captures, each with what it is.
    pub skipped: Vec<(PathBuf, String)>,
}

impl Found {
    /// `paths` are files of any name, or directories to search.
    pub fn at(paths: &[PathBuf]) -> Self {
        Self::around(paths, Window::ALL, Context::Declared)
    }

    /// Leaves out the objects whose names put them far from `window`.
    pub fn around(paths: &[PathBuf], window: Window, context: Context) -> Self {
        Self::with_sites(paths, &[], window, context)
    }

    /// Likewise, with the files of `sites` too.
    pub fn with_sites(paths: &[PathBuf], sites: &[Site], window: Window, context: Context) -> Self {
        let mut found = Self::default();
        let (mut groups, mut foreign) = (BTreeMap::<_, Recording>::new(), Vec::new());
        let paths = Vec::from_iter(sites.iter().map(|it| &it.path).chain(paths).cloned());
        let files = near(found.files(&paths), window, context);
        for chunk in files.chunks(LOOKED_AT_ONCE) {
            let looked: Vec<_> = chunk.par_iter().map(|it| look_at(it, window, context)).collect();
            for (listings, errors) in looked {
                found.errors.extend(errors);
                for (listed, Section { identity, feed, protocol, .. }) in listings {
                    let stated = sites.iter().filter(|it| listed.path.starts_with(&it.path));
                    let stated =
                        stated.max_by_key(|it| it.path.as_os_str().len()).map(|it| it.name.clone());
                    let Some(identity) = identity else {
                        foreign.push(Foreign { listed, site: stated, protocol });
                        continue;
                    };
                    // One recorder under two names would bear itself out.
                    if let Some(name) = stated.filter(|it| *it != identity.site) {
                        let (path, own) = (listed.path.display(), &identity.site);
                        let why = format!(
                            "{path}: it is from {own:?}, not {name:?}; --site is for foreign files"
                        );
                        found.errors.push(io::Error::other(why).into());
                    }
                    // The original recorder's objects do not name their feed, but their directory does.
                    let dir = || {
                        let path = std::path::absolute(&listed.path).ok()?;
                        Some(path.parent()?.file_name()?.to_str()?.to_owned())
                    };
                    let feed = feed.or_else(|| listed.stem.and_then(|_| dir()));
                    let Identity { site, recorder, env, .. } = identity.clone();
                    let group = groups.entry((site, recorder, env, feed.clone()));
                    let recording = group.or_insert_with(|| Recording::new(identity, feed));
                    recording
                        .protocols
                        .extend(protocol.filter(|it| !recording.protocols.contains(it)));
                    recording.inputs.push(listed);
                }
            }
        }
        for mut recording in groups.into_values() {
            let inputs = &mut recording.inputs;
            inputs.sort_by_key(|it| it.order);
            // A copy of an object is not a second arrival of its datagrams.
            inputs.dedup_by(|a, b| a.stem.is_some() && (a.stem, a.order) == (b.stem, b.order));
            found.recordings.push(recording);
        }
        found.recordings.extend(grouping::recordings(foreign));
        found
    }
}

fn named_span(path: &Path) -> Option<(u64, u64)> {
    Stem::of_object(path.file_name()?.to_str()?).map(|stem| (stem.start_ns, stem.end_ns))
}

/// Keeps what is within reach of `window`, and in each directory the next object on each side.
fn near(mut files: Vec<PathBuf>, window: Window, context: Context) -> Vec<PathBuf> {
    let reach = window.widened(if context == Context::Sequences { CONTEXT_NS } else { 0 });
    let is_far = |span: &(u64, u64)| !reach.touches(*span);
    let mut nearest = BTreeMap::<_, (u64, PathBuf)>::new();
    for path in files.extract_if(.., |path| named_span(path).is_some_and(|it| is_far(&it))) {
        let (start_ns, end_ns) = named_span(&path).expect("just read");
        let is_before = end_ns < reach.from_ns;
        let distance_ns = if is_before { reach.from_ns - end_ns } else { start_ns - reach.to_ns };
        let side = (path.parent().map(Path::to_owned), is_before);
        if nearest.get(&side).is_none_or(|(least_ns, _)| distance_ns < *least_ns) {
            nearest.insert(side, (distance_ns, path));
        }
    }
    files.extend(nearest.into_values().map(|(_, path)| path));
    files
}

/// The recordings in a file, and what is wrong with it.
fn look_at(
    path: &Path,
    window: Window,
    context: Context,
) -> (Vec<(Listed, Section)>, Vec<ReadError>) {
    let is_asked_for = named_span(path).is_none_or(|span| window.touches(span));
    let (mut listings, mut errors) = (Vec::new(), Vec::new());
    // A damaged manifest is reported, and its object still speaks for itself.
    match manifest_of(path).unwrap_or_else(|error| {
        errors.push(error.into());
        None
    }) {
        Some(manifest) => {
            let input = Input::of_object(path.into(), manifest);
            listings.push((Listed::new(&input, 0, None), input.section));
        }
        None if !is_asked_for && context == Context::Declared => {}
        None => match CaptureFile::head(path) {
            Ok((sections, first_ns)) => {
                let has_several = sections.len() > 1;
                for (member, section) in (0..).zip(sections) {
                    let input = Input { path: path.into(), manifest: None, section };
                    let listed = Listed::new(&input, first_ns, has_several.then_some(member));
                    listings.push((listed, input.section));
                }
            }
            Err(error) => errors.push(error),
        },
    }
    errors.retain(|_| is_asked_for);
    (listings, errors)
}
