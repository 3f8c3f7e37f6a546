//! Puts datagrams on a device with their own addresses, a batch at a time.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use dz_wire::Datagram;
use dz_wire::packet::{ETHERNET_LEN, Udp};
use socket2::Socket;

use crate::capture::{Netlink, bind_to_device, open_packet_socket, set_option};

const BATCH: usize = 256;

/// Needs `CAP_NET_RAW`. Call [`Self::flush`] after the last datagram.
pub struct Sender {
    socket: Socket,
    /// Bytes of each Ethernet frame that the device has no use for.
    skip: usize,
    bytes: Vec<u8>,
    frames: Vec<Range<usize>>,
}

impl Sender {
    pub fn open(interface: &str) -> io::Result<Self> {
        let missing = || io::Error::other(format!("there is no device {interface:?}"));
        let device = Netlink::new()?.by_name(interface)?.ok_or_else(missing)?;
        let ethernet = device.is_ethernet();
        let socket = open_packet_socket(ethernet)?;
        socket.set_nonblocking(false)?;
        // A device with no link header must be told the protocol, which also makes it receive.
        bind_to_device(&socket, device.index, if ethernet { 0 } else { libc::ETH_P_IP })?;
        set_option(&socket, libc::SOL_PACKET, libc::PACKET_QDISC_BYPASS, &1)?;
        let skip = if ethernet { 0 } else { ETHERNET_LEN };
        Ok(Self { socket, skip, bytes: Vec::new(), frames: Vec::new() })
    }

    pub fn datagram(&mut self, datagram: &Datagram<'_>) -> io::Result<()> {
        let Datagram { src, dst, ttl, payload, .. } = *datagram;
        let udp = Udp { src, dst, ttl, payload, wire_len: payload.len() as u32 };
        self.frame(&udp.sendable_headers(), payload)
    }

    /// Queues an Ethernet frame, given in two pieces.
    pub fn frame(&mut self, head: &[u8], body: &[u8]) -> io::Result<()> {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(head);
        self.bytes.extend_from_slice(body);
        self.frames.push((start + self.skip).min(self.bytes.len())..self.bytes.len());
        if self.frames.len() < BATCH { Ok(()) } else { self.flush() }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let mut vectors: Vec<_> = (self.frames.drain(..))
            .map(|frame| libc::iovec {
                iov_len: frame.len(),
                iov_base: self.bytes[frame].as_mut_ptr().cast(),
            })
            .collect();
        let header = |vector: &mut libc::iovec| {
            // SAFETY: a C structure of integers and pointers, for which zero is valid.
            let mut header: libc::mmsghdr = unsafe { std::mem::zeroed() };
            (header.msg_hdr.msg_iov, header.msg_hdr.msg_iovlen) = (vector, 1);
            header
        };
        let mut headers: Vec<_> = vectors.iter_mut().map(header).collect();
        let (mut rest, mut refusals, mut outcome) = (&mut headers[..], 0, Ok(()));
        while !rest.is_empty() && outcome.is_ok() {
            // SAFETY: each header points at its vector, and each vector into `bytes`, all of which
            // outlive the call.
            let sent = unsafe {
                libc::sendmmsg(self.socket.as_raw_fd(), rest.as_mut_ptr(), rest.len() as u32, 0)
            };
            match (usize::try_from(sent), io::Error::last_os_error()) {
                (Ok(sent), _) => (rest, refusals) = (&mut rest[sent..], 0),
                // The device's queue is full, or for good if its peer is down.
                (_, error)
                    if matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::EINTR))
                        && refusals < 10_000 =>
                {
                    refusals += 1;
                    std::thread::sleep(std::time::Duration::from_micros(20));
                }
                (_, error) => outcome = Err(error),
            }
        }
        self.bytes.clear();
        outcome
    }
}
