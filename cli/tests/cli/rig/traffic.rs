//! Numbered datagrams, and the record of when each was sent.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use dz_actors::Sender;
use dz_runtime::wall_ns;
use dz_wire::packet::{ETHERNET_LEN, Udp};
use dz_wire::{HEADER_LEN, HeaderFields};

pub struct Numbered {
    pub src: SocketAddrV4,
    pub dst: SocketAddrV4,
    pub channel_id: u8,
    len: usize,
    rng: fastrand::Rng,
    /// By sequence number: the times between which it reached the device.
    pub sent: Vec<(u64, u64)>,
}

impl Numbered {
    /// To the `nth` feed, in payloads of `len` bytes that do not compress.
    pub fn to(nth: u8, len: usize) -> Self {
        let dst = SocketAddrV4::new(Ipv4Addr::new(233, 252, 0, 10 + nth), 40000);
        let (src, rng) =
            ("192.0.2.10:50000".parse().unwrap(), fastrand::Rng::with_seed(nth.into()));
        Self { src, dst, channel_id: 1, len, rng, sent: Vec::new() }
    }

    pub fn payload(&mut self) -> Vec<u8> {
        let send_ns = wall_ns();
        let header = HeaderFields {
            magic: 0x445A,
            schema_version: 3,
            channel_id: self.channel_id,
            sequence: self.sent.len() as u64,
            send_ns,
            message_count: 1,
            reset_count: 0,
            declared_len: self.len as u16,
        };
        self.sent.push((send_ns, u64::MAX));
        let mut payload = header.encode().to_vec();
        payload.resize(self.len, 0);
        self.rng.fill(&mut payload[HEADER_LEN..]);
        payload
    }

    pub fn frame(&mut self) -> Vec<u8> {
        let payload = &self.payload();
        let udp = Udp { src: self.src, dst: self.dst, ttl: 8, payload, wire_len: self.len as u32 };
        [&udp.sendable_headers()[..], payload].concat()
    }

    /// As [`Self::frame`], with its UDP checksum filled in.
    pub fn checksummed_frame(&mut self) -> Vec<u8> {
        with_udp_checksum(self.frame())
    }

    /// All so far have reached the device.
    pub fn settle(&mut self) {
        let now_ns = wall_ns();
        self.sent.iter_mut().rev().take_while(|it| it.1 == u64::MAX).for_each(|it| it.1 = now_ns);
    }

    pub fn send(&mut self, sender: &mut Sender, count: usize) {
        (0..count).for_each(|_| sender.frame(&self.frame(), &[]).unwrap());
        sender.flush().unwrap();
        self.settle();
    }

    pub fn send_on(&mut self, interface: &str, count: usize) {
        self.send(&mut Sender::open(interface).unwrap(), count);
    }

    /// Sends `count` on `pub0` every millisecond, for at most five minutes.
    pub fn in_background(mut self, count: usize) -> Background {
        let (stop, deadline) =
            (Arc::new(AtomicBool::new(false)), Instant::now() + Duration::from_secs(300));
        let (stopped, mut sender) = (stop.clone(), Sender::open("pub0").unwrap());
        let thread = std::thread::spawn(move || {
            while !stopped.load(Relaxed) && Instant::now() < deadline {
                self.send(&mut sender, count);
                super::pause(1);
            }
            self
        });
        Background { stop, thread: Some(thread) }
    }
}

/// `frame` is Ethernet, IPv4 without options, and UDP with no checksum.
pub fn with_udp_checksum(mut frame: Vec<u8>) -> Vec<u8> {
    let pseudo_header = [&frame[26..34], &[0, 17], &frame[38..40]].concat();
    let checksum = dz_wire::internet_checksum(&[&pseudo_header, &frame[34..]].concat());
    frame[40..42].copy_from_slice(&if checksum == [0; 2] { [0xFF; 2] } else { checksum });
    frame
}

pub struct Background {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Numbered>>,
}

impl Background {
    pub fn finish(mut self) -> Numbered {
        self.stop.store(true, Relaxed);
        self.thread.take().unwrap().join().unwrap()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}

/// A device with no link header that calls itself GRE. Dropping this deletes it.
pub struct Tun(File);

impl Tun {
    pub fn create(name: &str) -> Option<Self> {
        let Ok(file) = File::options().read(true).write(true).open("/dev/net/tun") else {
            return super::skip("/dev/net/tun");
        };
        // SAFETY: all zeros is a valid `ifreq`, and it outlives the call that is given it.
        unsafe {
            let mut request: libc::ifreq = std::mem::zeroed();
            request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from as _);
            request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as _;
            // A child that another test is starting may still hold the previous one open.
            super::wait_until("the name is free", || {
                libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request) == 0
            });
            assert_eq!(
                libc::ioctl(file.as_raw_fd(), libc::TUNSETLINK, libc::ARPHRD_IPGRE as libc::c_long),
                0
            );
        }
        super::sh(&format!("ip link set {name} mtu 1476 up"));
        Some(Self(file))
    }

    /// Takes an Ethernet frame, and delivers the packet inside.
    pub fn deliver(&mut self, frame: &[u8]) {
        assert!(self.offer(frame), "the device is down");
    }

    /// False if the device refused it.
    pub fn offer(&mut self, frame: &[u8]) -> bool {
        self.0.write_all(&frame[ETHERNET_LEN..]).is_ok()
    }

    pub fn send(&mut self, feed: &mut Numbered, count: usize) {
        for _ in 0..count {
            self.deliver(&feed.frame());
            feed.settle();
        }
    }
}
