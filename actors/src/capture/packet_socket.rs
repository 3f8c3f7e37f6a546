//! `AF_PACKET` sockets, and the socket options that no library wraps.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use libc::{SOL_PACKET, c_int, sock_filter};
use socket2::{Domain, Socket, Type};

/// From Linux 6.2. Earlier kernels ignore it.
pub(super) const FANOUT_IGNORE_OUTGOING: u32 = 0x4000;

/// The first header of the packets that a socket carries.
#[derive(Clone, Copy)]
pub(crate) enum StartsAt {
    Ethernet,
    /// Whatever the device puts before it.
    Ip,
}

/// Protocol 0 takes no packets until the socket is bound.
pub(crate) fn open_packet_socket(starts_at: StartsAt) -> io::Result<Socket> {
    let kind = match starts_at {
        StartsAt::Ethernet => Type::RAW,
        StartsAt::Ip => Type::DGRAM,
    };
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

/// Reading resets the counters.
pub(super) fn statistics(socket: &Socket) -> io::Result<Statistics> {
    let [packets, drops, freezes] = get_option(socket, SOL_PACKET, libc::PACKET_STATISTICS)?;
    let accepted = packets.wrapping_sub(drops).into();
    Ok(Statistics { accepted, drops: drops.into(), freezes: freezes.into() })
}

fn set_program(
    socket: &Socket,
    level: c_int,
    name: c_int,
    mut program: Vec<sock_filter>,
) -> io::Result<()> {
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    set_option(socket, level, name, &program)
}

pub(super) fn set_filter(socket: &Socket, program: Vec<sock_filter>) -> io::Result<()> {
    set_program(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, program)
}

/// Starts a fanout group, whose sockets share one hook, and returns what others join it by.
pub(super) fn start_fanout(socket: &Socket, flags: u32) -> io::Result<u32> {
    let kind = (libc::PACKET_FANOUT_CBPF | flags) << 16;
    // A fixed id would split the traffic with any other process that chose the same.
    join_fanout(socket, kind | libc::PACKET_FANOUT_FLAG_UNIQUEID << 16)?;
    let [word] = get_option(socket, SOL_PACKET, libc::PACKET_FANOUT)?;
    Ok(kind | word & 0xFFFF)
}

/// `socket` is bound as the group's others are, and becomes its last.
pub(super) fn join_fanout(socket: &Socket, group: u32) -> io::Result<()> {
    set_option(socket, SOL_PACKET, libc::PACKET_FANOUT, &group)
}

/// `program` gives the place in the group of each packet's socket.
pub(super) fn set_fanout_program(member: &Socket, program: Vec<sock_filter>) -> io::Result<()> {
    set_program(member, SOL_PACKET, libc::PACKET_FANOUT_DATA, program)
}

/// Closes them together, since each close waits for the kernel.
pub(super) fn close_together<T: Send>(sockets: impl IntoIterator<Item = T>) {
    std::thread::scope(|scope| {
        for socket in sockets {
            // If there is no thread to be had, it is closed here.
            let _ = std::thread::Builder::new().spawn_scoped(scope, move || drop(socket));
        }
    });
}
