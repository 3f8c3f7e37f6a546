//! The two peers that no package has. Each writes `peer.pcap` from `sub0`, until it is killed.

use std::fs::File;
use std::io::{BufWriter, IoSliceMut, Write};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::mpsc::sync_channel;
use std::time::Duration;

use dz_wire::packet::Udp;
use dz_wire::synth::{GROUP, PORTS};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, setsockopt, sockopt};
use nix::sys::time::TimeSpec;

/// After this long with no packet, what is buffered is written.
const IDLE: Duration = Duration::from_millis(100);
const BUFFER: usize = 64 << 20;

struct Pcap(BufWriter<File>);

impl Pcap {
    fn create() -> anyhow::Result<Self> {
        let mut out = BufWriter::with_capacity(1 << 20, File::create("peer.pcap")?);
        out.write_all(
            [0xA1B2_3C4D_u32, 0x4_0002, 0, 0, 65_535, 1].map(u32::to_le_bytes).as_flattened(),
        )?;
        eprintln!("ready");
        Ok(Self(out))
    }

    fn packet(
        &mut self,
        (seconds, nanos): (i64, i64),
        head: &[u8],
        body: &[u8],
    ) -> std::io::Result<()> {
        let len = (head.len() + body.len()) as u32;
        let record = [seconds as u32, nanos as u32, len, len].map(u32::to_le_bytes);
        [record.as_flattened(), head, body].into_iter().try_for_each(|it| self.0.write_all(it))
    }
}

/// As the original recorder does: one thread copies each packet into a queue, and another writes.
fn libpcap() -> anyhow::Result<()> {
    let capture =
        pcap::Capture::from_device("sub0")?.precision(pcap::Precision::Nano).snaplen(2048);
    let mut capture = capture.buffer_size(BUFFER as i32).timeout(100).open()?;
    capture.filter(&format!("udp and dst host {GROUP}"), true)?;
    let (mut out, (queue, queued)) = (Pcap::create()?, sync_channel(8192));
    std::thread::spawn(move || {
        loop {
            let Ok(packet) = capture.next_packet() else { continue };
            // When the queue is full, the packet is dropped.
            let _ = queue.try_send((
                (packet.header.ts.tv_sec, packet.header.ts.tv_usec),
                packet.data.to_vec(),
            ));
        }
    });
    loop {
        match queued.recv_timeout(IDLE) {
            Ok((stamp, frame)) => out.packet(stamp, &frame, &[])?,
            Err(_) => out.0.flush()?,
        }
    }
}

/// One system call for each datagram, with what an archive needs to know of it.
fn receive() -> anyhow::Result<()> {
    let socket = UdpSocket::bind((GROUP, PORTS[0]))?;
    socket.join_multicast_v4(&GROUP, &Ipv4Addr::new(192, 0, 2, 254))?;
    socket.set_read_timeout(Some(IDLE))?;
    setsockopt(&socket, sockopt::RcvBuf, &BUFFER)?;
    setsockopt(&socket, sockopt::ReceiveTimestampns, &true)?;
    setsockopt(&socket, sockopt::RxqOvfl, &1)?;
    setsockopt(&socket, sockopt::Ipv4RecvTtl, &true)?;
    let (mut out, mut payload, mut control) =
        (Pcap::create()?, vec![0; 65_536], nix::cmsg_space!(TimeSpec, u32, i32));
    loop {
        let mut vectors = [IoSliceMut::new(&mut payload)];
        let Ok(got) = recvmsg::<SockaddrIn>(
            socket.as_raw_fd(),
            &mut vectors,
            Some(&mut control),
            MsgFlags::empty(),
        ) else {
            out.0.flush()?;
            continue;
        };
        let stamp = got.cmsgs()?.find_map(|it| match it {
            ControlMessageOwned::ScmTimestampns(at) => Some((at.tv_sec(), at.tv_nsec())),
            _ => None,
        });
        let (Some(src), len) = (got.address, got.bytes) else { continue };
        let (dst, payload) = (std::net::SocketAddrV4::new(GROUP, PORTS[0]), &payload[..len]);
        let udp = Udp { src: src.into(), dst, ttl: 1, payload, wire_len: len as u32 };
        out.packet(stamp.unwrap_or_default(), &udp.synthesised_headers(), payload)?;
    }
}

fn main() -> anyhow::Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("libpcap") => libpcap(),
        Some("recvmsg") => receive(),
        _ => anyhow::bail!("usage: dz-peer libpcap|recvmsg"),
    }
}
