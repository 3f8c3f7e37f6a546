//! Tells our files from everyone else's, and what state each is in.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use dz_wire::SECOND;
use fs_err as fs;

use super::{RunId, Segment};
use crate::{Kind, Stem, durable};

pub(super) const OBJECT: &str = "object";
pub(super) const FRAME: &str = "frame";
pub(super) const DRAFT: &str = "draft";
pub(super) const READY: &str = "ready";
pub(super) const TEMPORARY: &str = "tmp";
/// The extensions of parts, by [`Kind`].
pub(super) const PARTS: [&str; 2] = ["pcapng", "dzup"];

/// The last step that a segment has completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    Captured,
    Compressed,
    Hashed,
}

/// A segment that is not published yet.
#[derive(Clone, Debug)]
pub struct Pending {
    pub segment: Segment,
    pub stage: Stage,
    /// How many parts it should have.
    pub rings: u16,
    pub bytes: u64,
    /// When any of its files last changed, in Unix nanoseconds.
    pub modified_ns: u64,
    pub files: Vec<PathBuf>,
}

/// A segment that will never be published: the original recorder's, or one beyond salvage.
#[derive(Clone, Debug)]
pub struct Leftover {
    pub path: PathBuf,
    pub bytes: u64,
    pub modified_ns: u64,
}

/// A feed's staging directory. Both lists are oldest first.
#[derive(Debug, Default)]
pub struct Listing {
    pub pending: Vec<Pending>,
    pub leftovers: Vec<Leftover>,
    /// Half-built files of the original recorder's.
    pub litter: Vec<PathBuf>,
    pub has_chain_end: bool,
}

impl Listing {
    pub fn of(staging: &Path) -> io::Result<Self> {
        Self::matching(staging, None)
    }

    /// Just this segment, as it is now.
    pub fn find(staging: &Path, segment: Segment) -> io::Result<Option<Pending>> {
        Ok(Self::matching(staging, Some(segment))?.pending.pop())
    }

    fn matching(staging: &Path, only: Option<Segment>) -> io::Result<Self> {
        let (mut listing, mut segments) = (Self::default(), BTreeMap::new());
        for entry in fs::read_dir(staging)? {
            let entry = entry?;
            let Ok(name) = entry.file_name().into_string() else { continue };
            listing.has_chain_end |= name == super::CHAIN_END;
            let ours = parse_work_name(&name);
            if only.is_some() && ours.map(|(segment, ..)| segment) != only {
                continue;
            }
            let (bytes, modified_ns) = match durable::if_present(entry.metadata()) {
                Ok(Some(it)) if it.is_file() => {
                    (it.len(), it.mtime().max(0) as u64 * SECOND + it.mtime_nsec() as u64)
                }
                Ok(_) => continue,
                // One bad file must not hide the others. Whatever opens it gets the error.
                Err(_) => (0, 0),
            };
            if let Some((segment, stage, rings)) = ours {
                let files = Vec::new();
                let new = Pending { segment, stage, rings, bytes: 0, modified_ns, files };
                let pending = segments.entry(segment).or_insert(new);
                pending.stage = pending.stage.max(stage);
                pending.rings = pending.rings.max(rings);
                pending.modified_ns = pending.modified_ns.max(modified_ns);
                pending.bytes += bytes;
                pending.files.push(entry.path());
            } else if is_leftover(&name) {
                listing.leftovers.push(Leftover { path: entry.path(), bytes, modified_ns });
            } else if is_litter(&name) {
                listing.litter.push(entry.path());
            }
        }
        listing.pending = segments.into_values().collect();
        listing.leftovers.sort_by_key(|leftover| leftover.modified_ns);
        Ok(listing)
    }
}

fn parse_work_name(name: &str) -> Option<(Segment, Stage, u16)> {
    let mut pieces =
        name.strip_prefix('.').unwrap_or(name).strip_prefix("segment-")?.splitn(3, '.');
    let (seq, run, rest) = (pieces.next()?.parse().ok()?, pieces.next()?, pieces.next()?);
    let run = RunId::parse(run)?;
    let (stage, rings) = match (name.starts_with('.'), rest) {
        (true, OBJECT | FRAME | TEMPORARY) => (Stage::Captured, 0),
        (true, DRAFT) => (Stage::Compressed, 0),
        (true, READY) => (Stage::Hashed, 0),
        (true, _) => return None,
        (false, _) => (Stage::Captured, part_name(rest)?.split_once('-')?.1.parse().ok()?),
    };
    Some((Segment { run, seq }, stage, rings))
}

/// Without its extension.
fn part_name(name: &str) -> Option<&str> {
    name.rsplit_once('.').filter(|(_, extension)| PARTS.contains(extension)).map(|(rest, _)| rest)
}

fn is_leftover(name: &str) -> bool {
    let numbered = name.strip_prefix("segment-").and_then(part_name);
    let numbers = |text: &str| text.splitn(2, ".recovered-").all(|n| n.parse::<u64>().is_ok());
    numbered.is_some_and(numbers) || Stem::of_object(name).is_some()
}

fn is_litter(name: &str) -> bool {
    let built = name.strip_prefix('.').and_then(|rest| rest.strip_suffix(".part"));
    built.is_some_and(|name| Stem::of_object(name).or_else(|| Stem::of_manifest(name)).is_some())
}

/// A feed's published objects, kept between looks because there can be very many.
#[derive(Debug, Default)]
pub struct Completed {
    /// The size of each object with its manifest.
    pub objects: BTreeMap<Stem, u64>,
    /// The directory's time at the last look, if any later change must move it.
    seen: Option<SystemTime>,
    kind: Kind,
}

impl Completed {
    /// The default is of datagram objects.
    pub fn of_kind(kind: Kind) -> Self {
        Self { kind, ..Default::default() }
    }

    /// Catches up with the directory, at the cost of one `stat` if it has not changed.
    pub fn refresh(&mut self, dir: &Path) -> io::Result<()> {
        let modified = fs::metadata(dir)?.modified()?;
        if self.seen == Some(modified) {
            return Ok(());
        }
        // File times are coarse: a change within the same tick would go unnoticed.
        let settled = modified.elapsed().is_ok_and(|age| age > Duration::from_millis(50));
        let mut objects = Vec::with_capacity(self.objects.len());
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            let Ok(name) = entry.file_name().into_string() else { continue };
            let Some(stem) = self.kind.stem_of(&name) else { continue };
            let measure = || {
                let object = entry.metadata().ok().filter(|meta| meta.is_file())?;
                let manifest = fs::symlink_metadata(dir.join(self.kind.manifest_name(stem, &name)));
                Some(object.len() + manifest.map_or(0, |meta| meta.len()))
            };
            objects
                .extend(self.objects.get(&stem).copied().or_else(measure).map(|size| (stem, size)));
        }
        (self.objects, self.seen) = (objects.into_iter().collect(), settled.then_some(modified));
        Ok(())
    }
}
