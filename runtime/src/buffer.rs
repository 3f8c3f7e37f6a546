//! Page-aligned buffers, cut from one mapping.
#![allow(unsafe_code)]

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};

/// Its pages take no memory until they are touched.
pub struct Buffer {
    memory: Arc<MmapRaw>,
    /// No other buffer's overlaps it.
    range: Range<usize>,
}

impl Buffer {
    /// In the order of their addresses. `len` is a multiple of the alignment wanted, up to a page.
    pub fn many(count: usize, len: usize) -> io::Result<Vec<Self>> {
        let memory = Arc::new(MmapRaw::from(MmapOptions::new().len(count * len).map_anon()?));
        // Huge pages make a direct write one segment instead of hundreds. Only speed depends on it.
        let _ = memory.advise(Advice::HugePage);
        let nth = |nth| Self { memory: memory.clone(), range: nth * len..(nth + 1) * len };
        Ok((0..count).map(nth).collect())
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let Range { start, end } = self.range;
        // SAFETY: the range is inside the mapping, which `self` keeps, and only `self` reaches it.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().add(start), end - start) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let Range { start, end } = self.range;
        // SAFETY: as above, and `&mut self` makes this the only reference.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_mut_ptr().add(start), end - start) }
    }
}
