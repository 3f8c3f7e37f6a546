//! Finds capture files, and sorts them into who recorded what.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use dz_wire::{Chain, Feed, Identity, SECOND, Section, SegmentId};
use rayon::prelude::*;
use walkdir::{DirEntry, WalkDir};

use crate::staging::RunId;
use crate::{
    CaptureFile, MANIFEST_SUFFIX, Manifest, ReadError, Stem, Window, durable, manifest_path,
};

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
        let size = || input.path.metadata().map_or(0, |it| it.len());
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

/// One vantage's files of one feed, in order. A foreign file is a recording of its own.
#[derive(Clone, Debug)]
pub struct Recording {
    /// A foreign file's site is its name.
    pub identity: Identity,
    /// Unset if the files do not say.
    pub feed: Option<String>,
    /// Set to read only the datagrams of this feed.
    pub only: Option<Feed>,
    pub inputs: Vec<Listed>,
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
}

impl Found {
    /// `paths` are files of any name, or directories to search.
    pub fn at(paths: &[PathBuf]) -> Self {
        Self::around(paths, Window::ALL, Context::Declared)
    }

    /// Leaves out the objects whose names put them far from `window`.
    pub fn around(paths: &[PathBuf], window: Window, context: Context) -> Self {
        let mut found = Self::default();
        let (mut groups, mut foreign) = (BTreeMap::<_, (_, Vec<Listed>)>::new(), Vec::new());
        let files = near(found.files(paths), window, context);
        for chunk in files.chunks(LOOKED_AT_ONCE) {
            let looked: Vec<_> = chunk.par_iter().map(|it| look_at(it, window, context)).collect();
            for (listings, errors) in looked {
                found.errors.extend(errors);
                for (listed, Section { identity, feed, .. }) in listings {
                    let Some(identity) = identity else {
                        foreign.push(listed);
                        continue;
                    };
                    // The original recorder's objects do not name their feed, but their directory does.
                    let dir = || {
                        let path = std::path::absolute(&listed.path).ok()?;
                        Some(path.parent()?.file_name()?.to_str()?.to_owned())
                    };
                    let feed = feed.or_else(|| listed.stem.and_then(|_| dir()));
                    let Identity { site, recorder, env, .. } = identity.clone();
                    let group = groups.entry((site, recorder, env, feed));
                    group.or_insert((identity, Vec::new())).1.push(listed);
                }
            }
        }
        for ((.., feed), (identity, mut inputs)) in groups {
            inputs.sort_by_key(|it| it.order);
            // A copy of an object is not a second arrival of its datagrams.
            inputs.dedup_by(|a, b| a.stem.is_some() && (a.stem, a.order) == (b.stem, b.order));
            found.recordings.push(Recording { identity, feed, only: None, inputs });
        }
        let name =
            |it: &Listed| it.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let names: HashSet<_> = foreign.iter().map(name).collect();
        let names_differ = names.len() == foreign.len();
        for listed in foreign {
            let site =
                if names_differ { name(&listed) } else { listed.path.to_string_lossy().into() };
            let (identity, inputs) = (Identity { site, ..Default::default() }, vec![listed]);
            found.recordings.push(Recording { identity, feed: None, only: None, inputs });
        }
        found
    }

    /// Every file at `paths`, once, without looking inside any.
    pub fn files(&mut self, paths: &[PathBuf]) -> Vec<PathBuf> {
        let (mut files, mut has_links) = (Vec::new(), false);
        for root in paths {
            let (first, errors) = (files.len(), self.errors.len());
            for entry in walk(root, usize::MAX) {
                let entry = entry.map_err(|error| self.errors.push(io::Error::other(error).into()));
                let Ok(entry) = entry else { continue };
                has_links |= entry.path_is_symlink();
                if entry.file_type().is_dir() {
                    continue;
                }
                let name = entry.file_name().to_string_lossy();
                if Stem::of_manifest(&name).is_some() {
                    match object_of(entry.path()) {
                        Some(object) if entry.depth() == 0 => files.push(object),
                        Some(_) => {}
                        None => self.unpaired.push(entry.into_path()),
                    }
                } else if entry.depth() == 0 || is_capture_name(&name) {
                    files.push(entry.path().to_owned());
                }
            }
            files[first..].sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
            if (first, errors) == (files.len(), self.errors.len()) {
                let why = format!("{}: no objects or capture files here", root.display());
                self.errors.push(io::Error::other(why).into());
            }
        }
        if paths.len() > 1 || has_links {
            let mut seen = HashSet::new();
            files.retain(|it| it.metadata().map_or(true, |it| seen.insert((it.dev(), it.ino()))));
        }
        files
    }
}

/// `root`, and what is up to `depth` levels below it. Follows links, and leaves out what is hidden.
pub fn walk(root: &Path, depth: usize) -> impl Iterator<Item = walkdir::Result<DirEntry>> + use<> {
    let is_visible =
        |it: &DirEntry| it.depth() == 0 || !it.file_name().as_encoded_bytes().starts_with(b".");
    WalkDir::new(root).max_depth(depth).follow_links(true).into_iter().filter_entry(is_visible)
}

/// The object beside a manifest, compressed or not.
pub fn object_of(manifest: &Path) -> Option<PathBuf> {
    let stem = manifest.file_name()?.to_str()?.strip_suffix(MANIFEST_SUFFIX)?;
    let beside = |suffix| manifest.with_file_name(format!("{stem}{suffix}"));
    [".pcapng.zst", ".pcapng"].map(beside).into_iter().find(|it| it.exists())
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

fn is_capture_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let name = name.strip_suffix(".zst").or_else(|| name.strip_suffix(".gz")).unwrap_or(&name);
    // tcpdump numbers its rotated files after the extension. Segments in staging are unfinished.
    let extension = name.trim_end_matches(|it: char| it.is_ascii_digit()).rsplit_once('.');
    matches!(extension, Some((_, "pcap" | "pcapng" | "cap"))) && !name.starts_with("segment-")
}
