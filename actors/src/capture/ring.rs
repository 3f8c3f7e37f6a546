//! An `AF_PACKET` socket and its `TPACKET_V3` ring.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use libc::{SOL_PACKET, c_int, sock_filter};
use memmap2::{MmapOptions, MmapRaw};
use socket2::{Domain, Socket, Type};

use super::{RETIRE_AFTER, filter};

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

/// Protocol 0 takes no packets until the socket is bound.
pub(crate) fn open_packet_socket(ethernet: bool) -> io::Result<Socket> {
    // A datagram socket starts at the IP header, whatever the device puts before it.
    let kind = if ethernet { Type::RAW } else { Type::DGRAM };
    Socket::new(Domain::PACKET, kind.nonblocking(), None)
}

pub(crate) fn bind_to_device(socket: &Socket, index: u32, protocol: c_int) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (protocol as u16).to_be(),
        sll_ifindex: index as c_int,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let (pointer, len) = (std::ptr::from_ref(&address).cast(), size_of_val(&address) as u32);
    // SAFETY: the kernel reads `len` bytes at `pointer` during the call.
    let result = unsafe { libc::bind(socket.as_raw_fd(), pointer, len) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub(crate) fn set_option<T>(
    socket: &Socket,
    level: c_int,
    name: c_int,
    value: &T,
) -> io::Result<()> {
    let (value, len) = (std::ptr::from_ref(value).cast(), size_of::<T>() as u32);
    // SAFETY: the kernel reads `len` bytes at `value`, and whatever they point to, during the call.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub(super) fn get_option<const N: usize>(
    socket: &Socket,
    level: c_int,
    name: c_int,
) -> io::Result<[u32; N]> {
    let (mut words, mut len) = ([0; N], 4 * N as u32);
    // SAFETY: the kernel writes at most `len` bytes, which is the size of `words`.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, words.as_mut_ptr().cast(), &mut len)
    };
    if result == 0 { Ok(words) } else { Err(io::Error::last_os_error()) }
}

/// The kernel's counters since they were last read.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Statistics {
    pub accepted: u64,
    pub drops: u64,
    /// Times that it found the next block still ours.
    pub freezes: u64,
}

/// Closing this waits on the kernel, so the link keeps it alive until the reader has let go.
pub(super) struct RingSocket {
    memory: MmapRaw,
    socket: Socket,
}

impl RingSocket {
    fn set_program(
        &self,
        level: c_int,
        name: c_int,
        mut program: Vec<sock_filter>,
    ) -> io::Result<()> {
        let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
        set_option(&self.socket, level, name, &program)
    }

    pub fn set_filter(&self, program: Vec<sock_filter>) -> io::Result<()> {
        self.set_program(libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, program)
    }

    /// Makes `rings` share one device's packets by the CPU that received them.
    pub fn fan_out(rings: &[Arc<Self>], cpus: &[usize]) -> io::Result<()> {
        let join = |ring: &Self, id: u32, flags: u32| {
            let word = id | (libc::PACKET_FANOUT_CBPF | flags) << 16;
            set_option(&ring.socket, SOL_PACKET, libc::PACKET_FANOUT, &word)
        };
        // A fixed id would split the traffic with any other process that chose the same.
        join(&rings[0], 0, libc::PACKET_FANOUT_FLAG_UNIQUEID)?;
        let [word] = get_option(&rings[0].socket, SOL_PACKET, libc::PACKET_FANOUT)?;
        rings[1..].iter().try_for_each(|ring| join(ring, word & 0xFFFF, 0))?;
        rings[0].set_program(SOL_PACKET, libc::PACKET_FANOUT_DATA, filter::by_cpu(cpus))
    }

    /// Clears a pending `ENETDOWN`, which would otherwise keep the socket readable for ever.
    pub fn clear_error(&self) {
        let _ = self.socket.take_error();
    }
}

/// The one reader of a ring.
pub(super) struct Ring {
    shared: Arc<RingSocket>,
    /// Blocks released since the ring was opened.
    released: u64,
}

impl Ring {
    /// Bound to the device, but rejecting everything until it is given a filter.
    pub fn open(device_index: u32, ethernet: bool, buffer: u64) -> io::Result<Self> {
        let socket = open_packet_socket(ethernet)?;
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
        // Spares the kernel a copy of all that the host sends. The filter is what guarantees it.
        let _ = set_option(&socket, SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, &1);
        let memory = MmapOptions::new().len(len).map_raw(&socket)?;
        let shared = RingSocket { memory, socket };
        shared.set_filter(filter::reject_all())?;

        // With ETH_P_IP the kernel would discard the VLAN tag first.
        bind_to_device(&shared.socket, device_index, libc::ETH_P_ALL)?;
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
        let [packets, drops, freezes] =
            get_option(&self.shared.socket, SOL_PACKET, libc::PACKET_STATISTICS)?;
        let accepted = packets.wrapping_sub(drops).into();
        Ok(Statistics { accepted, drops: drops.into(), freezes: freezes.into() })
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
