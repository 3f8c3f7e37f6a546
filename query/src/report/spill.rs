//! Keeps rows in a temporary file, so that memory does not grow with the gaps.

use std::borrow::Cow;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use anyhow::Context;
use dz_analysis::cross_site::Reach;

use super::packed::{Pack, Packed};

const CHUNK_ROWS: usize = 4096;

/// Some rows that were found together.
pub struct Chunk<T> {
    pub reach: Reach,
    place: Place<T>,
}

enum Place<T> {
    Memory(Packed<T>),
    File { offset: u64, len: usize },
}

/// It makes no file for less than a chunk.
pub struct Spill<T> {
    pub chunks: Vec<Chunk<T>>,
    /// Those that are in no chunk yet.
    filling: Packed<T>,
    file: Option<File>,
    len: u64,
}

impl<T> Default for Spill<T> {
    fn default() -> Self {
        Self { chunks: Vec::new(), filling: Packed::default(), file: None, len: 0 }
    }
}

impl<T: Pack> Spill<T> {
    pub fn push(&mut self, row: T) -> anyhow::Result<()> {
        self.filling.push(row);
        if self.filling.len() < CHUNK_ROWS {
            return Ok(());
        }
        let place = self.write().with_context(|| {
            let dir = std::env::temp_dir();
            format!("so many gaps need room in {}; set TMPDIR to another place", dir.display())
        })?;
        self.chunks.push(Chunk { reach: Reach::of(self.filling.groups()), place });
        self.filling.clear();
        Ok(())
    }

    /// No more rows will come.
    pub fn finish(&mut self) {
        let rest = std::mem::take(&mut self.filling);
        if rest.len() > 0 {
            self.chunks.push(Chunk { reach: Reach::of(rest.groups()), place: Place::Memory(rest) });
        }
    }

    /// How many rows it has been given, until [`Self::finish`].
    pub fn len(&self) -> usize {
        self.first_of(self.chunks.len()) + self.filling.len()
    }

    /// How many rows come before a chunk.
    pub fn first_of(&self, chunk: usize) -> usize {
        chunk * CHUNK_ROWS
    }

    fn write(&mut self) -> anyhow::Result<Place<T>> {
        let bytes = self.filling.encode()?;
        let file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
        self.file.insert(file).write_all(&bytes)?;
        let offset = self.len;
        self.len += bytes.len() as u64;
        Ok(Place::File { offset, len: bytes.len() })
    }

    pub fn load(&self, chunk: usize) -> anyhow::Result<Cow<'_, Packed<T>>> {
        match self.chunks[chunk].place {
            Place::Memory(ref rows) => Ok(Cow::Borrowed(rows)),
            Place::File { offset, len } => {
                let mut bytes = vec![0; len];
                self.file.as_ref().expect("it was written").read_exact_at(&mut bytes, offset)?;
                Ok(Cow::Owned(Packed::decode(bytes)?))
            }
        }
    }

    /// The indexes of the chunks that may bear on `reach`.
    pub fn meeting(&self, reach: &Reach) -> impl Iterator<Item = usize> {
        (0..self.chunks.len()).filter(|at| self.chunks[*at].reach.meets(reach))
    }
}
