//! An `AF_PACKET` socket and its `TPACKET_V3` ring.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use libc::{SOL_PACKET, c_int, sock_filter};
use memmap2::{MmapOptions, MmapRaw};
use socket2::Socket;

use super::device::Device;
use super::filter;
use super::packet_socket::{self, Statistics, open_packet_socket, set_option};
use super::sink::RETIRE_AFTER;

/// Holds the largest packet with room to spare.
const BLOCK_LEN: usize = 128 << 10;
const BLOCKS_MIN: u64 = 4;
/// Of `tpacket_block_desc`: the status word, and where the rest of its header starts.
const STATUS_AT: usize = 8;
pub(super) const BODY_AT: usize = 12;

/// The memory that one ring takes, given `capture.buffer`.
pub fn ring_bytes(buffer: u64) -> u64 {
    (buffer / BLOCK_LEN as u64).max(BLOCKS_MIN) * BLOCK_LEN as u64
}

/// Closing this waits on the kernel, so its hook keeps it alive until the reader has let go.
pub(super) struct RingSocket {
    memory: MmapRaw,
    socket: Socket,
}

impl RingSocket {
    pub fn set_filter(&self, program: Vec<sock_filter>) -> io::Result<()> {
        packet_socket::set_filter(&self.socket, program)
    }

    pub fn as_socket(&self) -> &Socket {
        &self.socket
    }
}

/// The one reader of a ring.
pub(super) struct Ring {
    shared: Arc<RingSocket>,
    /// Blocks released since the ring was opened.
    released: u64,
}

impl Ring {
    /// It rejects everything until it is put on a hook.
    pub fn open(device: &Device, buffer: u64) -> io::Result<Self> {
        let socket = open_packet_socket(device.starts_at())?;
        let len = ring_bytes(buffer) as usize;
        let blocks = (len / BLOCK_LEN) as u32;
        let request = libc::tpacket_req3 {
            tp_block_size: BLOCK_LEN as u32,
            tp_block_nr: blocks,
            tp_frame_size: BLOCK_LEN as u32,
            tp_frame_nr: blocks,
            tp_retire_blk_tov: RETIRE_AFTER.as_millis() as u32,
            tp_sizeof_priv: 0,
            tp_feature_req_word: 0,
        };
        let version = libc::tpacket_versions::TPACKET_V3 as c_int;
        set_option(&socket, SOL_PACKET, libc::PACKET_VERSION, &version)?;
        set_option(&socket, SOL_PACKET, libc::PACKET_RX_RING, &request)?;
        // Has packets stamped on receipt rather than at each ring, so that all readers agree.
        set_option(&socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, &1)?;
        let memory = MmapOptions::new().len(len).map_raw(&socket)?;
        let shared = RingSocket { memory, socket };
        shared.set_filter(filter::reject_all())?;
        Ok(Self { shared: Arc::new(shared), released: 0 })
    }

    pub fn socket(&self) -> &Arc<RingSocket> {
        &self.shared
    }

    pub fn blocks(&self) -> u64 {
        (self.shared.memory.len() / BLOCK_LEN) as u64
    }

    pub fn released(&self) -> u64 {
        self.released
    }

    fn start(&self, ahead: u64) -> *mut u8 {
        let index = ((self.released + ahead) % self.blocks()) as usize;
        self.shared.memory.as_mut_ptr().wrapping_add(index * BLOCK_LEN)
    }

    fn status(&self, ahead: u64) -> &AtomicU32 {
        // SAFETY: the word is aligned and inside the mapping, which outlives `self`. This process
        // only ever touches it through this atomic.
        unsafe { AtomicU32::from_ptr(self.start(ahead).add(STATUS_AT).cast()) }
    }

    /// Whether the kernel has handed over the block this far past the next one.
    pub fn is_ready(&self, ahead: u64) -> bool {
        // Acquire: the block's content was written before its status.
        self.status(ahead).load(Ordering::Acquire) & libc::TP_STATUS_USER != 0
    }

    /// Whether the kernel has begun to fill the next block.
    pub fn has_begun_next(&self) -> bool {
        // SAFETY: as for the status word. The kernel counts packets here as it adds them.
        let packets = unsafe { AtomicU32::from_ptr(self.start(0).add(BODY_AT).cast()) };
        packets.load(Ordering::Relaxed) != 0
    }

    /// The next block from [`BODY_AT`] on, once the kernel has handed it over.
    pub fn block(&self) -> Option<&[u8]> {
        // SAFETY: the range is inside the mapping. The kernel leaves a block alone until its
        // status is cleared, which only `release` does, and that cannot run during this borrow.
        let body = || unsafe {
            std::slice::from_raw_parts(self.start(0).add(BODY_AT), BLOCK_LEN - BODY_AT)
        };
        self.is_ready(0).then(body)
    }

    /// Gives the block from [`Self::block`] back.
    pub fn release(&mut self) {
        // Release: our reads are over before the kernel may write.
        self.status(0).store(libc::TP_STATUS_KERNEL, Ordering::Release);
        self.released += 1;
    }

    /// Reading resets the counters, which is why only the reader may.
    pub fn statistics(&mut self) -> io::Result<Statistics> {
        packet_socket::statistics(&self.shared.socket)
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.socket.as_fd()
    }
}

/// Starts fetching memory that another core wrote, ahead of its use.
#[inline(always)]
pub(super) fn prefetch(bytes: &[u8], at: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes nothing that a program can observe.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(bytes.as_ptr().wrapping_add(at).cast());
    }
    let _ = (bytes, at);
}
