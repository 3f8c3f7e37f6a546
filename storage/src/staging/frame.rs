//! Writes one checksummed zstd frame, from a buffer that zstd reads in place.
//!
//! zstd's streaming interface keeps a buffer barely longer than its window, so it nearly always
//! searches across the wrap, with a loop that is a sixth slower. This one wraps rarely.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_ulonglong, c_void};
use std::io::{self, Write};
use std::ops::Range;
use std::ptr::NonNull;

use memmap2::MmapMut;
use zstd::zstd_safe::zstd_sys::{ZSTD_CCtx, ZSTD_createCCtx, ZSTD_freeCCtx, ZSTD_isError};
use zstd::zstd_safe::{self, BLOCKSIZE_MAX};

const BLOCK_LEN: usize = BLOCKSIZE_MAX as usize;
const WINDOW_LOG: c_uint = 18;
const INPUT_LEN: usize = 8 << WINDOW_LOG;
const UNKNOWN_SIZE: c_ulonglong = c_ulonglong::MAX;

/// `ZSTD_parameters`.
#[repr(C)]
struct Parameters {
    window_log: c_uint,
    /// From `chainLog` to `strategy`.
    search: [c_uint; 6],
    has_content_size: c_int,
    has_checksum: c_int,
    has_no_dictionary_id: c_int,
}

// The "buffer-less streaming" functions of `zstd.h`, which `zstd-sys` links and does not declare.
unsafe extern "C" {
    safe fn ZSTD_getParams(level: c_int, size: c_ulonglong, dictionary_len: usize) -> Parameters;
    fn ZSTD_compressBegin_advanced(
        context: *mut ZSTD_CCtx,
        dictionary: *const c_void,
        dictionary_len: usize,
        parameters: Parameters,
        size: c_ulonglong,
    ) -> usize;
    fn ZSTD_compressContinue(
        context: *mut ZSTD_CCtx,
        out: *mut u8,
        room: usize,
        input: *const u8,
        len: usize,
    ) -> usize;
    fn ZSTD_compressEnd(
        context: *mut ZSTD_CCtx,
        out: *mut u8,
        room: usize,
        input: *const u8,
        len: usize,
    ) -> usize;
}

type Step = unsafe extern "C" fn(*mut ZSTD_CCtx, *mut u8, usize, *const u8, usize) -> usize;

pub(super) struct FrameEncoder<W> {
    context: Context,
    /// zstd keeps pointers into it. It notices for itself what a wrap has overwritten.
    input: MmapMut,
    /// What is not compressed yet.
    pending: Range<usize>,
    block: Vec<u8>,
    pub out: W,
}

struct Context(NonNull<ZSTD_CCtx>);

// SAFETY: a context belongs to no thread, and is only ever used through `&mut`.
unsafe impl Send for Context {}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: zstd made it, and it is not used again.
        unsafe { ZSTD_freeCCtx(self.0.as_ptr()) };
    }
}

fn checked(code: usize) -> io::Result<usize> {
    // SAFETY: takes no pointers.
    let is_error = unsafe { ZSTD_isError(code) } != 0;
    if is_error { Err(io::Error::other(zstd_safe::get_error_name(code))) } else { Ok(code) }
}

impl<W: Write> FrameEncoder<W> {
    pub fn new(out: W, level: i32) -> io::Result<Self> {
        // SAFETY: takes no pointers.
        let context = NonNull::new(unsafe { ZSTD_createCCtx() });
        let context = Context(context.ok_or(io::ErrorKind::OutOfMemory)?);
        let of_level = ZSTD_getParams(level, 0, 0);
        let parameters =
            Parameters { window_log: WINDOW_LOG, has_content_size: 0, has_checksum: 1, ..of_level };
        // SAFETY: the context is live, and there is no dictionary.
        checked(unsafe {
            ZSTD_compressBegin_advanced(
                context.0.as_ptr(),
                std::ptr::null(),
                0,
                parameters,
                UNKNOWN_SIZE,
            )
        })?;
        // A frame's header and its checksum come on top of the bound.
        let block = vec![0; zstd_safe::compress_bound(BLOCK_LEN) + 64];
        Ok(Self { context, input: MmapMut::map_anon(INPUT_LEN)?, pending: 0..0, block, out })
    }

    fn compress(&mut self, step: Step) -> io::Result<()> {
        let Self { context, input, pending, block, out } = self;
        let (start, room) = (input.as_ptr().wrapping_add(pending.start), block.len());
        // SAFETY: `pending` lies in `input`, which stays where it is, and changes only where the
        // next call's input will be. zstd writes at most `room` bytes to `block`.
        let len = checked(unsafe {
            step(context.0.as_ptr(), block.as_mut_ptr(), room, start, pending.len())
        })?;
        let next = if pending.end + BLOCK_LEN > INPUT_LEN { 0 } else { pending.end };
        *pending = next..next;
        out.write_all(&block[..len])
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.compress(ZSTD_compressEnd)?;
        Ok(self.out)
    }
}

impl<W: Write> Write for FrameEncoder<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().min(BLOCK_LEN - self.pending.len());
        self.input[self.pending.end..][..len].copy_from_slice(&bytes[..len]);
        self.pending.end += len;
        if self.pending.len() == BLOCK_LEN {
            self.compress(ZSTD_compressContinue)?;
        }
        Ok(len)
    }

    /// After this, all that was written can be decompressed from what `out` was given.
    fn flush(&mut self) -> io::Result<()> {
        if !self.pending.is_empty() {
            self.compress(ZSTD_compressContinue)?;
        }
        self.out.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn any_writes_and_flushes_give_one_checksummed_frame_whose_flushed_part_can_be_read() {
        for seed in 0..4 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut encoder, mut plain) =
                (FrameEncoder::new(Vec::new(), [1, -1][seed as usize % 2]).unwrap(), vec![0]);
            encoder.write_all(&plain).unwrap();
            // Repeats from near and far and noise, over several wraps.
            while plain.len() < 3 * INPUT_LEN {
                let longest = if rng.u8(..50) == 0 { 300_000 } else { 100 };
                let (from, len) = (plain.len(), rng.usize(..longest));
                let source = rng.usize(from.saturating_sub(400_000)..from);
                match rng.bool() {
                    true => plain.extend_from_within(source..from.min(source + len)),
                    false => plain.extend(std::iter::repeat_with(|| rng.u8(..)).take(len)),
                }
                encoder.write_all(&plain[from..]).unwrap();
                (rng.u8(..20) == 0).then(|| encoder.flush().unwrap());
            }
            encoder.flush().unwrap();
            let mut read = Vec::new();
            zstd::Decoder::new(&encoder.out[..]).unwrap().read_to_end(&mut read).unwrap_err();
            assert!(read == plain, "seed {seed}");

            let mut frame = encoder.finish().unwrap();
            assert_eq!(zstd_safe::find_frame_compressed_size(&frame), Ok(frame.len()));
            assert!(zstd::decode_all(&frame[..]).unwrap() == plain && frame.len() < plain.len());
            *frame.last_mut().unwrap() ^= 1;
            assert!(zstd::decode_all(&frame[..]).unwrap_err().to_string().contains("checksum"));
        }
    }
}
