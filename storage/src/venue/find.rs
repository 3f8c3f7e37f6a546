//! Finds upstream-message objects, and puts them in the order that they were recorded.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::{Fault, Header, Manifest, ReadError, Reader};
use crate::staging::RunId;
use crate::{Kind, MANIFEST_SUFFIX, Stem, durable};

#[derive(Clone, Debug)]
pub struct Object {
    pub path: PathBuf,
    pub manifest: Option<Manifest>,
}

/// One observation's objects of one feed, in order.
#[derive(Clone, Debug)]
pub struct Recording {
    /// Without its connections. Objects with no manifest say nothing but, by their directory, the
    /// feed.
    pub header: Header,
    pub objects: Vec<Object>,
}

#[derive(Debug, Default)]
pub struct Found {
    pub recordings: Vec<Recording>,
    /// Of files that could not be looked at. The others are still listed.
    pub errors: Vec<ReadError>,
}

/// Without the path, which the errors of `fs_err` hold and [`ReadError`] adds.
fn io_fault(error: io::Error, path: &Path) -> Fault {
    Fault::Io(error.to_string().replace(&format!(" `{}`", path.display()), ""))
}

fn same<T: PartialEq + ToString>(key: &'static str, found: T, stated: T) -> Result<(), Fault> {
    if found == stated {
        return Ok(());
    }
    Err(Fault::Mismatch { key, found: found.to_string(), stated: stated.to_string() })
}

impl Object {
    pub fn at(path: &Path) -> Result<Self, ReadError> {
        let manifest = durable::read_json(&path.with_added_extension(&MANIFEST_SUFFIX[1..]));
        let manifest = durable::if_present(manifest).map_err(|it| Fault::from(it).at(path))?;
        Ok(Self { path: path.into(), manifest })
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into()
    }

    pub fn stem(&self) -> Option<Stem> {
        self.manifest.as_ref().map(Manifest::stem).or_else(|| Kind::Upstream.stem_of(&self.name()))
    }

    /// Sorts one recording's objects, whatever the clock did within a run.
    pub fn order(&self) -> (u64, u64) {
        let run = self.manifest.as_ref().and_then(|it| RunId::parse(&it.run_id));
        self.stem().map_or((0, 0), |it| (run.map_or(it.start_ns, |run| run.0), it.segment_seq))
    }

    /// Its run, which the original recorder's objects leave empty, and its number in that.
    pub fn segment(&self) -> Option<(String, u64)> {
        let run_id = self.manifest.as_ref().map(|it| it.run_id.clone());
        Some((run_id.unwrap_or_default(), self.stem()?.segment_seq))
    }

    /// The segment that it follows with nothing lost between, if there is one.
    pub fn continues(&self) -> Option<(String, u64)> {
        let is_unbroken = self.manifest.as_ref().is_none_or(|it| it.losses.is_empty());
        let (run_id, seq) = self.segment().filter(|_| is_unbroken)?;
        Some((run_id, seq.checked_sub(1)?))
    }

    /// Holds the stored bytes against the manifest, if there is one. Also returns their digest.
    pub fn open(&self) -> Result<(Reader, String), ReadError> {
        let path = &self.path;
        let check = || {
            let (len, sha256) = durable::digest(path).map_err(|it| io_fault(it, path))?;
            if let Some(manifest) = &self.manifest {
                same("byte_count", len, manifest.byte_count)?;
                same("sha256", &sha256, &manifest.sha256.to_ascii_lowercase())?;
            }
            Ok((std::fs::File::open(path)?, sha256))
        };
        let (file, sha256) = check().map_err(|fault: Fault| fault.at(path))?;
        let reader = Reader::new(path, file)?;
        if let Some(manifest) = &self.manifest {
            let names = |of: &[super::Connection]| {
                format!("{:?}", of.iter().map(|it| &it.name).collect::<Vec<_>>())
            };
            same("connections", names(reader.connections()), names(&manifest.header.connections))
                .map_err(|fault| fault.at(path))?;
        }
        Ok((reader, sha256))
    }

    /// Holds what `reader` gave, to its end, against the manifest.
    pub fn check_count(&self, reader: &Reader) -> Result<(), ReadError> {
        let Some(manifest) = &self.manifest else { return Ok(()) };
        same("message_count", reader.messages_read(), manifest.message_count)
            .map_err(|fault| fault.at(&self.path))
    }
}

impl Found {
    /// `paths` are files of any name, or directories to search.
    pub fn at(paths: &[PathBuf]) -> Self {
        let (mut found, mut groups) = (Self::default(), BTreeMap::<_, Vec<Object>>::new());
        for path in found.files(paths) {
            let Ok(object) = Object::at(&path).map_err(|error| found.errors.push(error)) else {
                continue;
            };
            let dir = || Some(std::path::absolute(&path).ok()?.parent()?.file_name()?.to_owned());
            let unnamed = || Header {
                feed: dir().unwrap_or_default().to_string_lossy().into(),
                observation: "venue".into(),
                ..Default::default()
            };
            let Header { feed, observation, env, site, recorder, .. } =
                object.manifest.as_ref().map_or_else(unnamed, |it| it.header.clone());
            groups.entry([feed, observation, env, site, recorder]).or_default().push(object);
        }
        for ([feed, observation, env, site, recorder], mut objects) in groups {
            objects.sort_by_cached_key(|it| (it.order(), it.stem()));
            // A copy of an object is not a second arrival of its messages.
            objects.dedup_by(|a, b| {
                a.stem().is_some() && (a.stem(), a.order()) == (b.stem(), b.order())
            });
            let header = Header { feed, observation, env, site, recorder, connections: Vec::new() };
            found.recordings.push(Recording { header, objects });
        }
        found
    }

    fn files(&mut self, paths: &[PathBuf]) -> Vec<PathBuf> {
        let (mut files, mut seen) = (Vec::new(), HashSet::new());
        for root in paths {
            let before = files.len() + self.errors.len();
            let walk = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
            let visible = |entry: &walkdir::DirEntry| {
                entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
            };
            for entry in walk.filter_entry(visible) {
                let entry = entry.map_err(|error| {
                    let why = error.io_error().map_or(error.to_string(), ToString::to_string);
                    self.errors.push(Fault::Io(why).at(error.path().unwrap_or(root)))
                });
                let Some(entry) = entry.ok().filter(|it| !it.file_type().is_dir()) else {
                    continue;
                };
                let name = entry.file_name().to_string_lossy();
                if entry.depth() == 0 {
                    let object = name.strip_suffix(MANIFEST_SUFFIX).unwrap_or(&name);
                    files.push(entry.path().with_file_name(object));
                } else if name.trim_end_matches(".zst").ends_with(".dzus") {
                    files.push(entry.into_path());
                }
            }
            if before == files.len() + self.errors.len() {
                self.errors.push(Fault::Io("no upstream-message objects here".into()).at(root));
            }
        }
        files.retain(|path| seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())));
        files
    }
}
