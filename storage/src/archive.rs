//! Makes a chain of published objects with no actors.

use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use dz_wire::{Chain, Datagram, Note, SegmentId};
use fs_err as fs;

use crate::manifest::Describes;
use crate::staging::RunId;
use crate::staging::part::Coverage;
use crate::{DEFAULT_LEVEL, ObjectHeader, ObjectWriter, compressor, durable};

pub(crate) type Compressed = BufWriter<zstd::Encoder<'static, fs::File>>;

/// The directory that a chain of either kind of object is published in, and how far it has got.
pub(crate) struct ChainDir {
    dir: PathBuf,
    pub next: Chain,
}

impl ChainDir {
    pub fn new(dir: &Path) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        let run = RunId(UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64);
        let id = SegmentId { run_id: run.to_string(), segment_seq: 0 };
        Ok(Self { dir: dir.into(), next: Chain { id, predecessor: None, recovered: false } })
    }

    fn temporary(&self, kind: &str) -> PathBuf {
        self.dir.join(format!(".{}.{kind}.part", self.next.id.run_id))
    }

    pub fn create(&self) -> io::Result<Compressed> {
        let out = compressor(fs::File::create(self.temporary("object"))?, DEFAULT_LEVEL)?;
        Ok(BufWriter::with_capacity(128 << 10, out))
    }

    /// Returns the object's path.
    pub fn publish(
        &mut self,
        finished: io::Result<(Compressed, impl Describes)>,
    ) -> io::Result<PathBuf> {
        let (temporary, manifest_temporary) = (self.temporary("object"), self.temporary("json"));
        // The number is used up even on failure, so that the next object shows the break.
        self.next.predecessor = Some(self.next.id.clone());
        self.next.id.segment_seq += 1;

        let (out, mut manifest) = finished?;
        out.into_inner().map_err(|error| error.into_error())?.finish()?.sync_all()?;
        manifest.set_digest(durable::digest(&temporary)?);
        let (object, name) = manifest.names();
        durable::write_json(&manifest_temporary, &self.dir.join(name), &manifest)?;
        let object = self.dir.join(object);
        durable::rename(&temporary, &object)?;
        Ok(object)
    }
}

/// Writes objects and manifests into one directory. Call [`Self::rotate`] to publish the last.
pub struct ArchiveWriter {
    chain_dir: ChainDir,
    header: ObjectHeader,
    rotate_bytes: u64,
    open: Option<ObjectWriter<Compressed>>,
}

impl ArchiveWriter {
    pub fn new(dir: &Path, header: ObjectHeader) -> io::Result<Self> {
        Ok(Self { chain_dir: ChainDir::new(dir)?, header, rotate_bytes: 256 << 20, open: None })
    }

    /// Publishes each object once it holds this much, before compression.
    pub fn rotating_at(mut self, bytes: u64) -> Self {
        self.rotate_bytes = bytes;
        self
    }

    /// Names the run, which is otherwise the time. A fixed name makes the output repeatable.
    pub fn in_run(mut self, run: RunId) -> Self {
        self.chain_dir.next.id.run_id = run.to_string();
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

    /// Publishes what has been written, and then an object that says that nothing came in this time.
    pub fn silence(&mut self, from_ns: u64, to_ns: u64) -> io::Result<()> {
        self.rotate()?;
        self.writer()?.coverage = Some(Coverage { from_ns, to_ns });
        self.rotate().map(drop)
    }

    /// Publishes what has been written, if anything, and returns the object's path.
    pub fn rotate(&mut self) -> io::Result<Option<PathBuf>> {
        self.open.take().map(|writer| self.chain_dir.publish(writer.finish())).transpose()
    }

    fn writer(&mut self) -> io::Result<&mut ObjectWriter<Compressed>> {
        if self.open.is_none() {
            let (out, chain) = (self.chain_dir.create()?, self.chain_dir.next.clone());
            self.open = Some(ObjectWriter::new(out, self.header.clone(), chain)?);
        }
        Ok(self.open.as_mut().expect("just opened"))
    }
}
