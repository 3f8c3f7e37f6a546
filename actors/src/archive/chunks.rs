//! The memory between capture and the disk: a little for each ring, and more that they share.

use std::io;
use std::sync::{Arc, Mutex};

use dz_runtime::Buffer;

/// Holds the largest packet with room to spare.
pub(super) const CHUNK_LEN: usize = 256 << 10;
const OWN_CHUNKS: usize = (4 << 20) / CHUNK_LEN;
const SPARE_CHUNKS: usize = (44 << 20) / CHUNK_LEN;

/// A buffer that is being filled, or is being read by the compressor, the disk or both.
pub(super) struct Chunk {
    pub buffer: Buffer,
    /// Of what is in use, once it is filled.
    pub len: usize,
    is_spare: bool,
}

impl Chunk {
    /// Of its own, outside any pool.
    pub fn with_room(len: usize) -> io::Result<Self> {
        Ok(Self { buffer: Buffer::many(1, len)?.remove(0), len: 0, is_spare: false })
    }
}

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        &self.buffer[..self.len]
    }
}

/// Last in, first out, so that only a real backlog touches the far pages.
/// The lock is only ever tried.
pub(super) struct SpareChunks(Mutex<Vec<Buffer>>);

impl SpareChunks {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Mutex::new(stack_of(SPARE_CHUNKS)?)))
    }

    fn try_with<T>(&self, change: impl FnOnce(&mut Vec<Buffer>) -> T) -> Option<T> {
        self.0.try_lock().ok().map(|mut free| change(&mut free))
    }
}

fn stack_of(count: usize) -> io::Result<Vec<Buffer>> {
    Ok(Buffer::many(count, CHUNK_LEN)?.into_iter().rev().collect())
}

/// One ring's. A chunk comes back once nobody else holds it, so no drop or panic loses one.
pub(super) struct ChunkPool {
    free: Vec<Buffer>,
    lent: Vec<Arc<Chunk>>,
    spare: Arc<SpareChunks>,
    /// Spare ones, on their way back.
    owed: Vec<Buffer>,
}

impl ChunkPool {
    pub fn new(spare: Arc<SpareChunks>) -> io::Result<Self> {
        Ok(Self { free: stack_of(OWN_CHUNKS)?, lent: Vec::new(), spare, owed: Vec::new() })
    }

    pub fn take(&mut self) -> Option<Chunk> {
        self.reclaim();
        let is_spare = self.free.is_empty();
        let buffer = self.free.pop().or_else(|| self.spare.try_with(Vec::pop)?)?;
        Some(Chunk { buffer, len: 0, is_spare })
    }

    pub fn lend(&mut self, chunk: Chunk) -> Arc<Chunk> {
        self.lent.push(Arc::new(chunk));
        self.lent[self.lent.len() - 1].clone()
    }

    /// It has had to borrow.
    pub fn is_overdrawn(&self) -> bool {
        self.lent.len() >= OWN_CHUNKS
    }

    pub fn is_all_back(&self) -> bool {
        self.lent.is_empty() && self.owed.is_empty()
    }

    pub fn reclaim(&mut self) {
        let returned = self.lent.extract_if(.., |chunk| Arc::strong_count(chunk) == 1);
        for Chunk { buffer, is_spare, .. } in returned.filter_map(Arc::into_inner) {
            if is_spare { &mut self.owed } else { &mut self.free }.push(buffer);
        }
        if !self.owed.is_empty() {
            self.spare.try_with(|free| free.append(&mut self.owed));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_ring_borrows_all_that_is_spare_and_gives_it_back_once_nobody_holds_it() {
        let spare = Arc::new(SpareChunks::new().unwrap());
        let [mut busy, mut quiet] = [(); 2].map(|()| ChunkPool::new(spare.clone()).unwrap());
        let take_all = |pool: &mut ChunkPool| {
            Vec::from_iter(std::iter::from_fn(|| pool.take().map(|chunk| pool.lend(chunk))))
        };
        let held = take_all(&mut busy);
        assert_eq!(held.len(), OWN_CHUNKS + SPARE_CHUNKS);
        assert_eq!(take_all(&mut quiet).len(), OWN_CHUNKS);

        drop(held);
        busy.reclaim();
        assert!(busy.is_all_back());
        assert_eq!(take_all(&mut quiet).len(), OWN_CHUNKS + SPARE_CHUNKS);
    }
}
