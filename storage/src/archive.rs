//! Makes a chain of published objects with no actors.

use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use dz_wire::{Chain, Datagram, Note, SegmentId};
use fs_err as fs;

use crate::staging::RunId;
use crate::{DEFAULT_LEVEL, ObjectHeader, ObjectWriter, compressor, durable};

type Writer = ObjectWriter<BufWriter<zstd::Encoder<'static, fs::File>>>;

/// Writes objects and manifests into one directory. Call [`Self::rotate`] to publish the last.
pub struct ArchiveWriter {
    dir: PathBuf,
    header: ObjectHeader,
    next: Chain,
    rotate_bytes: u64,
    open: Option<Writer>,
}

impl ArchiveWriter {
    pub fn new(dir: &Path, header: ObjectHeader) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        let run = RunId(UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64);
        let id = SegmentId { run_id: run.to_string(), segment_seq: 0 };
        let next = Chain { id, predecessor: None, recovered: false };
        Ok(Self { dir: dir.into(), header, next, rotate_bytes: 256 << 20, open: None })
    }

    /// Publishes each object once it holds this much, before compression.
    pub fn rotating_at(mut self, bytes: u64) -> Self {
        self.rotate_bytes = bytes;
        self
    }

    /// Names the run, which is otherwise the time. A fixed name makes the output repeatable.
    pub fn in_run(mut self, run: RunId) -> Self {
        self.next.id.run_id = run.to_string();
        self
    }

    pub fn datagram(&mut self, datagram: &Datagram<'_>) -> io::Result<()> {
        let rotate_bytes = self.rotate_bytes;
        let writer = self.writer()?;
        writer.datagram(datagram)?;
        if writer.written() >= rotate_bytes {
            self.rotate()?;
        }
        Ok(())
    }

    pub fn note(&mut self, note: &Note) -> io::Result<()> {
        self.writer()?.note(note)
    }

    /// Publishes what has been written, if anything, and returns the object's path.
    pub fn rotate(&mut self) -> io::Result<Option<PathBuf>> {
        let Some(writer) = self.open.take() else { return Ok(None) };
        let (temporary, manifest_temporary) = (self.temporary("object"), self.temporary("json"));
        // The number is used up even on failure, so that the next object shows the break.
        self.next.predecessor = Some(self.next.id.clone());
        self.next.id.segment_seq += 1;

        let (out, mut manifest) = writer.finish()?;
        out.into_inner().map_err(|error| error.into_error())?.finish()?.sync_all()?;
        (manifest.byte_count, manifest.sha256) = durable::digest(&temporary)?;
        let (stem, dir) = (manifest.stem(), &self.dir);
        durable::write_json(&manifest_temporary, &dir.join(stem.manifest_name()), &manifest)?;
        let object = dir.join(stem.object_name());
        durable::rename(&temporary, &object)?;
        Ok(Some(object))
    }

    fn temporary(&self, kind: &str) -> PathBuf {
        self.dir.join(format!(".{}.{kind}.part", self.next.id.run_id))
    }

    fn writer(&mut self) -> io::Result<&mut Writer> {
        if self.open.is_none() {
            let out = compressor(fs::File::create(self.temporary("object"))?, DEFAULT_LEVEL)?;
            let out = BufWriter::with_capacity(128 << 10, out);
            self.open = Some(ObjectWriter::new(out, self.header.clone(), self.next.clone())?);
        }
        Ok(self.open.as_mut().expect("just opened"))
    }
}
