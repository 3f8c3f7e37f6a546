//! The staging directory, which is the truth about what remains to be published.
//!
//! A segment moves through [`Stage`]s. Each step commits by a rename and can be repeated, so a
//! dropped message, a panic and a kill all recover the same way: look at the files, carry on.

mod assemble;
pub mod budget;
mod frame;
mod growing;
mod holds;
mod listing;
mod merge;
pub mod part;
mod part_reader;

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};

use dz_wire::{Chain, Loss, SegmentId};
use fs_err as fs;
use serde::{Deserialize, Serialize};

use crate::manifest::Describes;
use crate::{Kind, Manifest, Stem, durable, venue};
pub use growing::{Advance, GrowingObject};
pub use holds::{Hold, Holds};
pub use listing::{Completed, Leftover, Listing, Pending, Stage};
pub use merge::Opening;

/// Names a run of the recorder: its start in Unix nanoseconds, raised if need be above the
/// runs that came before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunId(pub u64);

impl RunId {
    pub fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16).map(Self)
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// One segment of one feed. Ordered as it must be published.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Segment {
    pub run: RunId,
    pub seq: u64,
}

impl Segment {
    pub fn id(self) -> SegmentId {
        SegmentId { run_id: self.run.to_string(), segment_seq: self.seq }
    }
}

impl fmt::Display for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "segment-{}.{}", self.seq, self.run)
    }
}

/// Where a feed's published chain ends. Kept in staging, since a shipper empties `completed`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChainEnd {
    pub last: Option<SegmentId>,
    /// Everything before this is archived or declared.
    pub until_ns: u64,
}

impl ChainEnd {
    fn after(manifest: &impl Describes) -> Self {
        let (stem, id, _) = manifest.place();
        Self { last: Some(id), until_ns: stem.end_ns }
    }
}

const CHAIN_END: &str = ".chain-end";

/// One feed's two directories.
#[derive(Clone, Debug)]
pub struct FeedDirs {
    pub staging: PathBuf,
    pub completed: PathBuf,
    pub kind: Kind,
}

/// What a log says of an object that was just published.
#[derive(Clone, Debug)]
pub struct Published {
    pub name: String,
    pub chain_end: ChainEnd,
    /// Datagrams or messages, with the word for them.
    pub holds: (u64, &'static str),
    pub recovered: bool,
}

impl Published {
    fn of(manifest: &impl Describes, holds: (u64, &'static str), recovered: bool) -> Self {
        Self { name: manifest.names().0, chain_end: ChainEnd::after(manifest), holds, recovered }
    }
}

impl FeedDirs {
    pub fn new(staging_dir: &Path, completed_dir: &Path, feed: &str) -> Self {
        let (staging, completed) = (staging_dir.join(feed), completed_dir.join(feed));
        Self { staging, completed, kind: Kind::Datagrams }
    }

    pub fn create(&self) -> io::Result<()> {
        fs::create_dir_all(&self.staging)?;
        fs::create_dir_all(&self.completed)
    }

    /// The file that `ring`, of the feed's `rings`, writes for `segment`.
    pub fn part_path(&self, segment: Segment, ring: u16, rings: u16) -> PathBuf {
        self.staging.join(format!("{segment}.{ring}-{rings}.{}", self.part_extension()))
    }

    /// Where the segment's object grows while it is compressed from memory.
    pub fn frame_path(&self, segment: Segment) -> PathBuf {
        self.work_path(segment, listing::FRAME)
    }

    fn part_extension(&self) -> &'static str {
        listing::PARTS[self.kind as usize]
    }

    /// Whether it holds what was captured, before that is a finished object.
    fn is_source(&self, path: &Path) -> bool {
        path.extension().is_some_and(|it| it == self.part_extension() || it == listing::FRAME)
    }

    pub(crate) fn chain(&self, segment: Segment, recovered: bool) -> Chain {
        Chain { recovered, ..Opening::of(segment, self.chain_end()).chain }
    }

    fn work_path(&self, segment: Segment, suffix: &str) -> PathBuf {
        self.staging.join(format!(".{segment}.{suffix}"))
    }

    /// `None` if there is none, or it is damaged: the next object then has no predecessor.
    pub fn chain_end(&self) -> Option<ChainEnd> {
        durable::read_json(&self.staging.join(CHAIN_END)).ok()
    }

    pub fn set_chain_end(&self, end: &ChainEnd) -> io::Result<()> {
        let path = self.staging.join(CHAIN_END);
        durable::write_json(&path.with_extension("tmp"), &path, end)
    }

    /// Writes it only if there is none, so that it never undoes a publication's.
    pub fn restore_chain_end(&self, end: &ChainEnd) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::with_prefix_in(CHAIN_END, &self.staging)?;
        serde_json::to_writer(&mut file, end)?;
        file.as_file().sync_all()?;
        file.persist_noclobber(self.staging.join(CHAIN_END)).map(drop).map_err(|it| it.error)
    }

    /// Where the chain ends going by the newest object, for a directory with no record of it.
    pub fn chain_end_of_objects(&self) -> io::Result<Option<ChainEnd>> {
        let mut completed = Completed::of_kind(self.kind);
        completed.refresh(&self.completed)?;
        Ok(completed.objects.last_key_value().map(|(stem, _)| {
            let name = self.kind.manifest_name(*stem, &self.kind.object_name(*stem));
            // The original recorder's manifests name no run.
            let last = durable::read_json::<SegmentId>(&self.completed.join(name)).ok();
            ChainEnd { last: last.filter(|it| !it.run_id.is_empty()), until_ns: stem.end_ns }
        }))
    }

    /// [`Stage::Captured`] to [`Stage::Compressed`]. False if nothing could be salvaged.
    pub fn compress(&self, pending: &Pending, level: i32) -> io::Result<bool> {
        match self.kind {
            Kind::Datagrams => self.compress_with(assemble::assemble, pending, level),
            Kind::Upstream => self.compress_with(venue::assemble, pending, level),
        }
    }

    fn compress_with<M: Describes>(
        &self,
        assemble: fn(&Self, &Pending, &Path, i32) -> io::Result<Option<M>>,
        pending: &Pending,
        level: i32,
    ) -> io::Result<bool> {
        let segment = pending.segment;
        let object = self.work_path(segment, listing::OBJECT);
        let attempt = || {
            let Some(draft) = assemble(self, pending, &object, level)? else {
                self.set_aside(pending)?;
                return Ok(false);
            };
            let temporary = self.work_path(segment, listing::TEMPORARY);
            durable::write_json(&temporary, &self.work_path(segment, listing::DRAFT), &draft)?;
            Ok(true)
        };
        // A half-written object must not keep a full disk full.
        attempt().inspect_err(|_| {
            if !self.work_path(segment, listing::DRAFT).exists() {
                drop(durable::remove(&object));
            }
        })
    }

    /// Keeps what the segment's files hold, under names that are never published. A crash halfway
    /// leaves it at an earlier stage.
    pub fn set_aside(&self, pending: &Pending) -> io::Result<()> {
        let Segment { run, seq } = pending.segment;
        self.remove_commits(pending.segment)?;
        for (nth, path) in (run.0..).zip(&pending.files) {
            let is_object = *path == self.work_path(pending.segment, listing::OBJECT);
            let is_kept = self.is_source(path) || (is_object && pending.stage > Stage::Captured);
            if is_kept && durable::if_present(fs::metadata(path))?.is_some_and(|it| it.len() > 0) {
                let name = format!("segment-{seq}.recovered-{nth}.{}", self.part_extension());
                fs::rename(path, self.staging.join(name))?;
            } else {
                durable::remove(path)?;
            }
        }
        Ok(())
    }

    /// [`Stage::Captured`] to [`Stage::Hashed`], for a [`GrowingObject`] that is finished and synced.
    pub fn commit_frame(&self, segment: Segment, manifest: &Manifest) -> io::Result<()> {
        let path = |suffix| self.work_path(segment, suffix);
        fs::metadata(path(listing::FRAME))?;
        durable::write_json(&path(listing::TEMPORARY), &path(listing::READY), manifest)
    }

    /// [`Stage::Compressed`] to [`Stage::Hashed`], from the bytes that the disk holds.
    pub fn hash(&self, pending: &Pending) -> io::Result<()> {
        match self.kind {
            Kind::Datagrams => self.hash_as::<Manifest>(pending),
            Kind::Upstream => self.hash_as::<venue::Manifest>(pending),
        }
    }

    fn hash_as<M: Describes>(&self, pending: &Pending) -> io::Result<()> {
        let path = |suffix| self.work_path(pending.segment, suffix);
        // The object is durable by now, and a full disk needs the room for what follows.
        self.remove_sources(pending)?;
        let mut manifest: M = durable::read_json(&path(listing::DRAFT))?;
        manifest.set_digest(durable::digest(&path(listing::OBJECT))?);
        durable::write_json(&path(listing::TEMPORARY), &path(listing::READY), &manifest)?;
        durable::remove(&path(listing::DRAFT)).map(drop)
    }

    fn remove_sources(&self, pending: &Pending) -> io::Result<()> {
        let mut sources = pending.files.iter().filter(|file| self.is_source(file));
        sources.try_for_each(|file| durable::remove(file).map(drop))
    }

    fn remove_commits(&self, segment: Segment) -> io::Result<()> {
        durable::remove(&self.work_path(segment, listing::READY))?;
        durable::remove(&self.work_path(segment, listing::DRAFT)).map(drop)
    }

    /// Publishes a [`Stage::Hashed`] segment: manifest first, as shippers expect.
    pub fn release(&self, pending: &Pending) -> io::Result<Published> {
        Ok(match self.kind {
            Kind::Datagrams => {
                let it = self.publish(pending)?;
                Published::of(&it, (it.datagram_count, "datagrams"), it.recovered)
            }
            Kind::Upstream => {
                let it: venue::Manifest = self.publish_as(pending)?;
                Published::of(&it, (it.message_count, "messages"), it.recovered)
            }
        })
    }

    /// [`Self::release`] for a segment of datagrams, with its whole manifest.
    pub fn publish(&self, pending: &Pending) -> io::Result<Manifest> {
        self.publish_as(pending)
    }

    fn publish_as<M: Describes>(&self, pending: &Pending) -> io::Result<M> {
        let path = |suffix| self.work_path(pending.segment, suffix);
        let mut manifest: M = durable::read_json(&path(listing::READY))?;
        let (stem, _, predecessor) = manifest.place();
        let staged = [listing::OBJECT, listing::FRAME].map(path).into_iter().find(|it| it.exists());
        if let Some(staged) = staged {
            // What came between was evicted or lost before it could be published.
            if let Some(end) = self.chain_end().filter(|end| end.last != predecessor) {
                manifest.losses_mut().insert(0, Loss::blind(end.until_ns, stem.start_ns));
            }
            fs::create_dir_all(&self.completed)?;
            let (object, placed) = manifest.names();
            let [object, placed] = [object, placed].map(|name| self.completed.join(name));
            durable::write_json(&path(listing::TEMPORARY), &placed, &manifest)?;
            fs::rename(staged, &object).inspect_err(|_| drop(durable::remove(&placed)))?;
            durable::sync_dir(&self.completed)?;
        }
        // Before the commit goes, or they would be taken for a segment to salvage.
        self.remove_sources(pending)?;
        self.set_chain_end(&ChainEnd::after(&manifest))?;
        durable::remove(&path(listing::DRAFT))?;
        durable::remove(&path(listing::READY))?;
        Ok(manifest)
    }

    /// Deletes a segment that was never published. A crash halfway leaves it at an earlier stage.
    pub fn discard(&self, pending: &Pending) -> io::Result<()> {
        self.remove_commits(pending.segment)?;
        pending.files.iter().try_for_each(|path| durable::remove(path).map(drop))
    }

    /// Deletes a published object, then its manifest. False if it was already gone.
    pub fn evict(&self, stem: &Stem) -> io::Result<bool> {
        let names = [self.kind.object_name(*stem), self.kind.plain_name(*stem)];
        let mut deleted = false;
        for name in &names {
            deleted |= durable::remove(&self.completed.join(name))?;
        }
        for name in &names {
            durable::remove(&self.completed.join(self.kind.manifest_name(*stem, name)))?;
        }
        Ok(deleted)
    }
}
