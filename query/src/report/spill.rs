//! Keeps rows in a temporary file, so that memory does not grow with the gaps.

use std::borrow::Cow;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use anyhow::Context;
use dz_analysis::cross_site::{Numbered, Reach};
use serde::Serialize;
use serde::de::DeserializeOwned;

const CHUNK_ROWS: usize = 4096;

/// Some rows that were found together.
pub struct Chunk<T> {
    pub reach: Reach,
    place: Place<T>,
}

enum Place<T> {
    Memory(Vec<T>),
    File { offset: u64, len: usize },
}

/// It makes no file for less than a chunk.
pub struct Spill<T> {
    pub chunks: Vec<Chunk<T>>,
    file: Option<File>,
    len: u64,
}

impl<T> Default for Spill<T> {
    fn default() -> Self {
        Self { chunks: Vec::new(), file: None, len: 0 }
    }
}

impl<T: Numbered + Clone + Serialize + DeserializeOwned> Spill<T> {
    /// Takes whole chunks from the front of `rows`.
    pub fn take(&mut self, rows: &mut Vec<T>) -> anyhow::Result<()> {
        let (whole, _) = rows.as_chunks::<CHUNK_ROWS>();
        for rows in whole {
            let place = self.write(rows).with_context(|| {
                let dir = std::env::temp_dir();
                format!("so many gaps need room in {}; set TMPDIR to another place", dir.display())
            })?;
            self.chunks.push(Chunk { reach: Reach::of(rows), place });
        }
        rows.drain(..whole.len() * CHUNK_ROWS);
        Ok(())
    }

    /// Takes the last rows, which are less than a chunk.
    pub fn finish(&mut self, rest: Vec<T>) {
        if !rest.is_empty() {
            self.chunks.push(Chunk { reach: Reach::of(&rest), place: Place::Memory(rest) });
        }
    }

    fn write(&mut self, rows: &[T]) -> anyhow::Result<Place<T>> {
        let bytes = postcard::to_stdvec(rows)?;
        let file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
        self.file.insert(file).write_all(&bytes)?;
        let offset = self.len;
        self.len += bytes.len() as u64;
        Ok(Place::File { offset, len: bytes.len() })
    }

    pub fn load(&self, chunk: usize) -> anyhow::Result<Cow<'_, [T]>> {
        match self.chunks[chunk].place {
            Place::Memory(ref rows) => Ok(rows.into()),
            Place::File { offset, len } => {
                let mut bytes = vec![0; len];
                self.file.as_ref().expect("it was written").read_exact_at(&mut bytes, offset)?;
                Ok(postcard::from_bytes::<Vec<T>>(&bytes)?.into())
            }
        }
    }

    /// The indexes of the chunks that may bear on `reach`.
    pub fn meeting(&self, reach: &Reach) -> impl Iterator<Item = usize> {
        (0..self.chunks.len()).filter(|at| self.chunks[*at].reach.meets(reach))
    }
}
