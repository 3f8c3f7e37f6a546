//! Puts datagrams on a device with their own addresses, a batch at a time.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use dz_wire::Datagram;
use dz_wire::packet::{ETHERNET_LEN, HEADERS_LEN, Udp};
use socket2::Socket;

use crate::capture::{Device, Netlink, bind_to_device, open_packet_socket, set_option};

/// Frames in one system call. Their bytes stay in cache until the kernel copies them.
pub(crate) const BATCH: usize = 64;
/// Where the IP header ends in a frame.
const IP_END: usize = ETHERNET_LEN + 20;
const MORE_FRAGMENTS: u16 = 0x2000;

/// Needs `CAP_NET_RAW`. Call [`Self::flush`] after the last datagram.
pub struct Sender {
    socket: Socket,
    /// Bytes of each Ethernet frame that the device has no use for.
    skip: usize,
    mtu: usize,
    /// Of the latest datagram that was fragmented.
    ip_id: u16,
    bytes: Vec<u8>,
    frames: Vec<Range<usize>>,
}

impl Sender {
    pub fn open(interface: &str) -> io::Result<Self> {
        Self::on(&Device::named(interface)?)
    }

    pub(crate) fn on(device: &Device) -> io::Result<Self> {
        let ethernet = device.is_ethernet();
        let socket = open_packet_socket(device.starts_at())?;
        socket.set_nonblocking(false)?;
        // A device with no link header must be told the protocol, which also makes it receive.
        bind_to_device(&socket, device.index, if ethernet { 0 } else { libc::ETH_P_IP })?;
        set_option(&socket, libc::SOL_PACKET, libc::PACKET_QDISC_BYPASS, &1)?;
        let skip = if ethernet { 0 } else { ETHERNET_LEN };
        let mtu = device.mtu.max(68) as usize;
        Ok(Self { socket, skip, mtu, ip_id: 0, bytes: Vec::new(), frames: Vec::new() })
    }

    /// Queues a datagram, in fragments if the device needs that.
    #[inline]
    pub fn datagram(&mut self, datagram: &Datagram<'_>) -> io::Result<()> {
        let Datagram { src, dst, ttl, payload, .. } = *datagram;
        let udp = Udp { src, dst, ttl, payload, wire_len: payload.len() as u32 };
        match HEADERS_LEN - ETHERNET_LEN + payload.len() <= self.mtu {
            true => self.frame(&udp.sendable_headers(), payload),
            false => self.fragments(udp.sendable_headers(), payload),
        }
    }

    #[cold]
    fn fragments(&mut self, mut headers: [u8; HEADERS_LEN], payload: &[u8]) -> io::Result<()> {
        let (body, ip_len) = ([&headers[IP_END..], payload].concat(), IP_END - ETHERNET_LEN);
        let piece_len = (self.mtu - ip_len) / 8 * 8;
        self.ip_id = self.ip_id.wrapping_add(1);
        for (at, piece) in (0..).step_by(piece_len).zip(body.chunks(piece_len)) {
            let more = if at + piece.len() < body.len() { MORE_FRAGMENTS } else { 0 };
            let ip = headers[ETHERNET_LEN..].as_chunks_mut().0;
            set_word(ip, 1, (ip_len + piece.len()) as u16);
            set_word(ip, 2, self.ip_id);
            set_word(ip, 3, more | (at / 8) as u16);
            self.frame(&headers[..IP_END], piece)?;
        }
        Ok(())
    }

    /// Queues an Ethernet frame, given in two pieces.
    #[inline]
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

/// Changes one word of an IP header, and mends its checksum as RFC 1624 does.
fn set_word(header: &mut [[u8; 2]], at: usize, value: u16) {
    const CHECKSUM_AT: usize = 5;
    let old = u16::from_be_bytes(std::mem::replace(&mut header[at], value.to_be_bytes()));
    let sum =
        [!old, value].into_iter().fold(!u16::from_be_bytes(header[CHECKSUM_AT]), |sum, it| {
            let (sum, carry) = sum.overflowing_add(it);
            sum + u16::from(carry)
        });
    header[CHECKSUM_AT] = (!sum).to_be_bytes();
}

impl Device {
    /// For a command, to which a missing device is an error.
    pub(crate) fn named(name: &str) -> io::Result<Self> {
        let missing = || io::Error::other(format!("there is no device {name:?}; see `ip link`"));
        Netlink::new()?.by_name(name)?.ok_or_else(missing)
    }
}
