//! Finds capture files, and sorts them into who recorded what.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use dz_wire::{Chain, Identity, Section, SegmentId};
use walkdir::WalkDir;

use crate::staging::RunId;
use crate::{CaptureFile, Manifest, ReadError, Stem, durable, manifest_path};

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
        let manifest = manifest_path(path).map(|path| durable::if_present(Manifest::read(&path)));
        match manifest.transpose()?.flatten() {
            Some(manifest) => Ok(Self::of_object(path.into(), manifest)),
            None => Self::alone(path),
        }
    }

    fn alone(path: &Path) -> Result<Self, ReadError> {
        Ok(Self { path: path.into(), manifest: None, section: CaptureFile::section(path)? })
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

/// One vantage's files of one feed, in order. A foreign file is a recording of its own.
#[derive(Clone, Debug)]
pub struct Recording {
    /// A foreign file's site is its name.
    pub identity: Identity,
    /// Unset if the files do not say.
    pub feed: Option<String>,
    pub inputs: Vec<Input>,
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
        let mut found = Self::default();
        let (mut groups, mut foreign) = (BTreeMap::<_, Vec<Input>>::new(), Vec::new());
        for path in found.files(paths) {
            // A damaged manifest is reported, and its object still speaks for itself.
            let input = Input::of(&path).or_else(|error| match manifest_path(&path) {
                Some(manifest) if manifest.exists() => {
                    found.errors.push(error);
                    Input::alone(&path)
                }
                _ => Err(error),
            });
            let Ok(input) = input.map_err(|error| found.errors.push(error)) else { continue };
            let Some(Identity { site, recorder, env, .. }) = input.section.identity.clone() else {
                foreign.push(input);
                continue;
            };
            // The original recorder's objects do not name their feed, but their directory does.
            let dir = || {
                Some(std::path::absolute(&path).ok()?.parent()?.file_name()?.to_str()?.to_owned())
            };
            let feed = input.section.feed.clone().or_else(|| input.stem().and_then(|_| dir()));
            groups.entry((site, recorder, env, feed)).or_default().push(input);
        }
        for ((.., feed), mut inputs) in groups {
            inputs.sort_by_cached_key(Input::order);
            // A copy of an object is not a second arrival of its datagrams.
            inputs.dedup_by(|a, b| {
                a.stem().is_some() && (a.stem(), a.chain()) == (b.stem(), b.chain())
            });
            let identity = inputs[0].section.identity.clone().unwrap_or_default();
            found.recordings.push(Recording { identity, feed, inputs });
        }
        let name = |input: &Input| {
            input.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
        };
        let names: HashSet<_> = foreign.iter().map(name).collect();
        let names_differ = names.len() == foreign.len();
        for input in foreign {
            let site =
                if names_differ { name(&input) } else { input.path.to_string_lossy().into() };
            let identity = Identity { site, ..Default::default() };
            found.recordings.push(Recording { identity, feed: None, inputs: vec![input] });
        }
        found
    }

    /// Every file at `paths`, once, without looking inside any.
    pub fn files(&mut self, paths: &[PathBuf]) -> Vec<PathBuf> {
        let (mut files, mut seen) = (Vec::new(), HashSet::new());
        for root in paths {
            let before = files.len() + self.errors.len();
            let walk = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
            let visible = |entry: &walkdir::DirEntry| {
                entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
            };
            for entry in walk.filter_entry(visible) {
                let entry = entry.map_err(|error| self.errors.push(io::Error::other(error).into()));
                let Some(entry) = entry.ok().filter(|it| !it.file_type().is_dir()) else {
                    continue;
                };
                let name = entry.file_name().to_string_lossy();
                if let Some(stem) = Stem::of_manifest(&name) {
                    let names = [stem.object_name(), format!("{stem}.pcapng")];
                    match names
                        .map(|name| entry.path().with_file_name(name))
                        .into_iter()
                        .find(|it| it.exists())
                    {
                        Some(object) => files.push(object),
                        None => self.unpaired.push(entry.into_path()),
                    }
                } else if entry.depth() == 0 || is_capture_name(&name) {
                    files.push(entry.into_path());
                }
            }
            if before == files.len() + self.errors.len() {
                let why = format!("{}: no objects or capture files here", root.display());
                self.errors.push(io::Error::other(why).into());
            }
        }
        files.retain(|path| seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())));
        files
    }
}

fn is_capture_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let name = name.strip_suffix(".zst").or_else(|| name.strip_suffix(".gz")).unwrap_or(&name);
    // tcpdump numbers its rotated files after the extension. Segments in staging are unfinished.
    let extension = name.trim_end_matches(|it: char| it.is_ascii_digit()).rsplit_once('.');
    matches!(extension, Some((_, "pcap" | "pcapng" | "cap"))) && !name.starts_with("segment-")
}
