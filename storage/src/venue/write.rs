//! Writes upstream-message objects.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use dz_wire::{Chain, StampKind};

use super::{CONNECTIONS_MAX, FORMAT_VERSION, Header, MAGIC, MESSAGE_MAX, Manifest, Record};
use crate::archive::{ChainDir, Compressed};
use crate::{Kind, Stem};

fn require(holds: bool, why: &'static str) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::new(io::ErrorKind::InvalidInput, why)) }
}

impl Header {
    /// What an object starts with. Fails where a reader would.
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        require(self.connections.len() <= CONNECTIONS_MAX, "there are over 256 connections")?;
        let (mut out, mut names) = (MAGIC.to_vec(), HashSet::new());
        out.extend(FORMAT_VERSION.to_le_bytes());
        out.extend((self.connections.len() as u16).to_le_bytes());
        for it in &self.connections {
            require(names.insert(&it.name), "two connections have one name")?;
            require(it.name.len() <= u16::MAX.into(), "a connection's name is over 65,535 bytes")?;
            out.extend((it.name.len() as u16).to_le_bytes());
            out.push((it.recv_ts_kind == StampKind::ApplicationFallback).into());
            out.extend(it.name.bytes());
        }
        Ok(out)
    }

    fn check(&self, record: &Record<'_>) -> io::Result<()> {
        let is_declared = usize::from(record.connection) < self.connections.len();
        require(is_declared, "a message's connection is not in the header")?;
        require(record.bytes.len() <= MESSAGE_MAX, "a message is over 8 MiB")
    }
}

/// Writes one object, uncompressed.
pub struct ObjectWriter<W> {
    out: W,
    header: Header,
    count: u64,
    /// The least and greatest receive time.
    span: (u64, u64),
}

impl<W: Write> ObjectWriter<W> {
    pub fn new(mut out: W, header: Header) -> io::Result<Self> {
        out.write_all(&header.encode()?)?;
        Ok(Self { out, header, count: 0, span: (u64::MAX, 0) })
    }

    #[inline]
    pub fn message(&mut self, record: Record<'_>) -> io::Result<()> {
        self.header.check(&record)?;
        self.out.write_all(&record.head())?;
        self.out.write_all(record.bytes)?;
        self.count += 1;
        self.span = (self.span.0.min(record.recv_ns), self.span.1.max(record.recv_ns));
        Ok(())
    }

    /// The manifest still lacks the stored file's size and digest.
    pub fn finish(self, chain: Chain) -> (W, Manifest) {
        let Self { out, header, count, span: (least, end_ns) } = self;
        let stem = Stem { start_ns: least.min(end_ns), end_ns, segment_seq: chain.id.segment_seq };
        let manifest = Manifest {
            format_version: FORMAT_VERSION,
            object_key: Kind::Upstream.object_key(stem, &header.feed, &header.identity()),
            header,
            segment_seq: stem.segment_seq,
            start_ns: stem.start_ns,
            end_ns,
            message_count: count,
            sha256: String::new(),
            byte_count: 0,
            run_id: chain.id.run_id,
            predecessor: chain.predecessor,
            recovered: chain.recovered,
            losses: Vec::new(),
        };
        (out, manifest)
    }
}

/// Writes objects and manifests into one directory. Each ends at a call of [`Self::rotate`].
pub struct ArchiveWriter {
    chain_dir: ChainDir,
    header: Header,
    open: Option<ObjectWriter<Compressed>>,
}

impl ArchiveWriter {
    pub fn new(dir: &Path, header: Header) -> io::Result<Self> {
        header.encode()?;
        Ok(Self { chain_dir: ChainDir::new(dir)?, header, open: None })
    }

    pub fn message(&mut self, record: Record<'_>) -> io::Result<()> {
        self.header.check(&record)?;
        if self.open.is_none() {
            self.open = Some(ObjectWriter::new(self.chain_dir.create()?, self.header.clone())?);
        }
        self.open.as_mut().expect("just opened").message(record)
    }

    /// Publishes what has been written, if anything, and returns the object's path.
    pub fn rotate(&mut self) -> io::Result<Option<PathBuf>> {
        let finished = self.open.take().map(|writer| writer.finish(self.chain_dir.next.clone()));
        finished.map(|it| self.chain_dir.publish(Ok(it))).transpose()
    }
}
