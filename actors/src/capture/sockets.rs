//! UDP sockets: group membership, and batched receives with their ancillary data.
#![allow(unsafe_code)]

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsRawFd;

use libc::{IPPROTO_IP, SOL_SOCKET, c_int};
use memmap2::MmapMut;
use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use super::filter;
use super::packet_socket::{get_option, set_filter, set_option};

const BATCH: usize = 64;
/// The largest payload, plus a little so that the slots do not all map to one cache set.
const SLOT_LEN: usize = (64 << 10) + 1344;
const CONTROL_WORDS: usize = 16;
/// Index of the drop counter in `SO_MEMINFO`.
const MEMINFO_DROPS: usize = 8;

/// The most that `SO_RCVBUF` may be here, if that is less than `wanted`.
pub(crate) fn receive_buffer_cap(wanted: u64) -> io::Result<Option<u64>> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    socket.set_recv_buffer_size(wanted.min(c_int::MAX as u64 / 2) as usize)?;
    // The kernel reports double what it granted.
    Ok(Some(socket.recv_buffer_size()? as u64 / 2).filter(|granted| *granted < wanted))
}

/// A socket that is a member of one group, so `igmp_max_memberships` never binds.
pub(super) struct Member {
    pub socket: Socket,
    pub group: Ipv4Addr,
    pub device_index: u32,
}

impl Member {
    /// Holds the membership for a ring. It has no port, so nothing is ever queued on it.
    pub fn silent(group: Ipv4Addr, device_index: u32) -> io::Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None)?;
        Ok(Self { socket, group, device_index })
    }

    /// Receives for one port once joined.
    pub fn receiving(address: SocketAddrV4, device_index: u32, buffer: u64) -> io::Result<Self> {
        let member = Self::silent(*address.ip(), device_index)?;
        let socket = &member.socket;
        socket.set_reuse_address(true)?;
        socket.set_reuse_port(true)?;
        // Sockets that share a port and a device share out what the kernel finds for any of them.
        set_option(socket, SOL_SOCKET, libc::SO_BINDTOIFINDEX, &device_index)?;
        // With a filter, a checksum is verified on arrival. Otherwise it is when the datagram is
        // read, and a bad one would be counted long after its place in the traffic.
        set_filter(socket, filter::accept_all())?;
        // Otherwise another socket's membership, on any device, would feed this one too.
        socket.set_multicast_all_v4(false)?;
        socket.set_recv_buffer_size(buffer.min(c_int::MAX as u64 / 2) as usize)?;
        for (level, name) in [
            (SOL_SOCKET, libc::SO_TIMESTAMPNS),
            (SOL_SOCKET, libc::SO_RXQ_OVFL),
            (IPPROTO_IP, libc::IP_PKTINFO),
            (IPPROTO_IP, libc::IP_RECVTTL),
        ] {
            set_option(socket, level, name, &1)?;
        }
        socket.bind(&address.into())?;
        Ok(member)
    }

    pub fn join(&self) -> io::Result<()> {
        self.socket
            .join_multicast_v4_n(&self.group, &InterfaceIndexOrAddress::Index(self.device_index))
    }

    pub fn leave(&self) -> io::Result<()> {
        self.socket
            .leave_multicast_v4_n(&self.group, &InterfaceIndexOrAddress::Index(self.device_index))
    }

    /// The socket's drops so far, wrapping. Unlike `SO_RXQ_OVFL`, it needs no later datagram.
    pub fn drops(&self) -> io::Result<u32> {
        Ok(get_option::<{ MEMINFO_DROPS + 1 }>(&self.socket, SOL_SOCKET, libc::SO_MEMINFO)?
            [MEMINFO_DROPS])
    }
}

/// What came with one datagram.
#[derive(Clone, Copy, Debug)]
pub(super) struct Received {
    pub len: usize,
    pub src: SocketAddrV4,
    pub dst: Option<Ipv4Addr>,
    pub stamp_ns: Option<u64>,
    pub ttl: u8,
    /// The socket's drops when this was queued, wrapping.
    pub drops: u32,
}

/// The datagrams of one `recvmmsg`.
pub(super) struct Batch {
    /// Only the pages that datagrams reach become resident.
    slots: MmapMut,
    pub received: Vec<Received>,
}

impl Batch {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            slots: MmapMut::map_anon(BATCH * SLOT_LEN)?,
            received: Vec::with_capacity(BATCH),
        })
    }

    pub fn payload(&self, index: usize) -> &[u8] {
        &self.slots[index * SLOT_LEN..][..self.received[index].len]
    }

    /// Replaces the batch with what is queued on `socket`, which may be nothing.
    pub fn receive(&mut self, socket: &Socket) -> io::Result<()> {
        self.received.clear();
        // SAFETY: these are C structures of integers and pointers, for which zero is valid.
        let (mut headers, mut vectors, mut names): (
            [libc::mmsghdr; BATCH],
            [libc::iovec; BATCH],
            [libc::sockaddr_in; BATCH],
        ) = unsafe { std::mem::zeroed() };
        let mut controls = [[0_u64; CONTROL_WORDS]; BATCH];
        let buffers = self.slots.chunks_exact_mut(SLOT_LEN).zip(&mut controls).zip(&mut names);
        for ((header, vector), ((slot, control), name)) in
            headers.iter_mut().zip(&mut vectors).zip(buffers)
        {
            *vector = libc::iovec { iov_base: slot.as_mut_ptr().cast(), iov_len: slot.len() };
            let message = &mut header.msg_hdr;
            (message.msg_iov, message.msg_iovlen) = (vector, 1);
            (message.msg_namelen, message.msg_controllen) =
                (size_of_val(name) as _, size_of_val(control) as _);
            (message.msg_name, message.msg_control) =
                (std::ptr::from_mut(name).cast(), control.as_mut_ptr().cast());
        }
        let (fd, no_timeout) = (socket.as_raw_fd(), std::ptr::null_mut());
        // SAFETY: each header points at its own slot, name and control buffer, with their true
        // sizes, and all of them outlive the call.
        let count =
            unsafe { libc::recvmmsg(fd, headers.as_mut_ptr(), BATCH as u32, 0, no_timeout) };
        let Ok(count) = usize::try_from(count) else {
            let error = io::Error::last_os_error();
            return if error.kind() == io::ErrorKind::WouldBlock { Ok(()) } else { Err(error) };
        };
        for (header, name) in headers[..count].iter().zip(&names) {
            let src = SocketAddrV4::new(address(name.sin_addr), u16::from_be(name.sin_port));
            let len = header.msg_len as usize;
            let mut received = Received { len, src, dst: None, stamp_ns: None, ttl: 0, drops: 0 };
            // SAFETY: the kernel just filled this header's control buffer, which is still alive.
            unsafe { read_ancillary(&header.msg_hdr, &mut received) };
            self.received.push(received);
        }
        Ok(())
    }
}

fn address(raw: libc::in_addr) -> Ipv4Addr {
    Ipv4Addr::from_bits(u32::from_be(raw.s_addr))
}

/// # Safety
/// `message` must describe a live control buffer as the kernel left it.
unsafe fn read_ancillary(message: &libc::msghdr, into: &mut Received) {
    // SAFETY: the macros stay within the control buffer, and the kernel gives each level and
    // type the payload that is read for it here. The buffer fits all four, so none is cut.
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(message);
        while let Some(item) = next.as_ref() {
            let data = libc::CMSG_DATA(next);
            match (item.cmsg_level, item.cmsg_type) {
                (SOL_SOCKET, libc::SCM_TIMESTAMPNS) => {
                    let time = data.cast::<libc::timespec>().read_unaligned();
                    into.stamp_ns =
                        Some(time.tv_sec as u64 * dz_wire::SECOND + time.tv_nsec as u64);
                }
                (SOL_SOCKET, libc::SO_RXQ_OVFL) => into.drops = data.cast::<u32>().read_unaligned(),
                (IPPROTO_IP, libc::IP_TTL) => {
                    into.ttl = data.cast::<c_int>().read_unaligned() as u8
                }
                (IPPROTO_IP, libc::IP_PKTINFO) => {
                    into.dst =
                        Some(address(data.cast::<libc::in_pktinfo>().read_unaligned().ipi_addr));
                }
                _ => {}
            }
            next = libc::CMSG_NXTHDR(message, next);
        }
    }
}
