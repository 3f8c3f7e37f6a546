//! Listens to multicast groups on every port, to learn what they carry.

use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, ensure};
use dz_storage::{Decoder, Packet};
use dz_wire::packet::{Inspection, Link};
use dz_wire::{Flow, Observer, Source, StampKind};
use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use crate::capture::{Device, StartsAt, bind_to_device, open_packet_socket};

const WAIT: Duration = Duration::from_millis(50);
const QUEUE_BYTES: usize = 8 << 20;

/// A sample of the groups' traffic: at a high rate it drops, and does not say so. It never ends.
pub struct Listener {
    socket: Socket,
    groups: Vec<Ipv4Addr>,
    /// One for each group, since a socket can join only twenty.
    _memberships: Vec<Socket>,
    decoder: Decoder,
    buffer: Vec<u8>,
}

impl Listener {
    /// Joins the groups. It needs `CAP_NET_RAW`.
    pub fn open(interface: &str, groups: &[Ipv4Addr], decoder: Decoder) -> anyhow::Result<Self> {
        let device = Device::named(interface)?;
        ensure!(device.is_up(), "{interface} is down; run `ip link set {interface} up`");
        let socket =
            open_packet_socket(StartsAt::Ip).context("listening needs root, or CAP_NET_RAW")?;
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(WAIT))?;
        socket.set_recv_buffer_size(QUEUE_BYTES)?;
        bind_to_device(&socket, device.index, libc::ETH_P_IP)?;
        let join = |group: &Ipv4Addr| {
            let member = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
            let joined =
                member.join_multicast_v4_n(group, &InterfaceIndexOrAddress::Index(device.index));
            joined.map(|()| member).with_context(|| format!("joining {group} on {interface}"))
        };
        let _memberships = groups.iter().map(join).collect::<anyhow::Result<_>>()?;
        Ok(Self { socket, groups: groups.into(), _memberships, decoder, buffer: vec![0; 1 << 16] })
    }
}

impl Source for Listener {
    type Error = io::Error;

    /// Waits up to 50 ms for one packet.
    fn poll(&mut self, observer: &mut impl Observer) -> io::Result<Flow> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        let frame = match self.socket.read(&mut self.buffer) {
            Ok(len) => &self.buffer[..len],
            Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => &[],
            Err(error) => return Err(error),
        };
        if Link::RawIp.ipv4(frame).is_some_and(|ip| self.groups.contains(&ip.dst())) {
            let packet = Packet {
                recv_ns: dz_runtime::wall_ns(),
                stamp_kind: StampKind::ApplicationFallback,
                link: Some(Link::RawIp),
                frame,
                wire_len: frame.len() as u32,
                link_type: 101,
                role: None,
                protocol: None,
                drops_before: 0,
                inspection: Inspection::NotDone,
            };
            self.decoder.decode(&packet, |datagram| observer.datagram(datagram));
        }
        Ok(Flow::More)
    }
}
