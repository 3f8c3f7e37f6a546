//! Counts each feed's packets where they enter the host, and again where they are captured.
//!
//! A packet socket whose queue is full counts what it is offered and copies nothing, so the
//! recorder does no work for each packet, and the kernel little.

use std::io;

use libc::c_int;
use socket2::Socket;

use super::ingress::{Ingress, Nic};
use crate::capture::device::Device;
use crate::capture::filter::{self, Encapsulation, FIRST_FEED, OTHER_TRAFFIC, PORTLESS};
use crate::capture::packet_socket::{
    FANOUT_IGNORE_OUTGOING, StartsAt, bind_to_device, close_together, join_fanout,
    open_packet_socket, set_fanout_program, set_filter, start_fanout, statistics,
};
use crate::{CaptureMode, FeedSettings};

/// A fanout group has at most 256 sockets.
pub(super) const FEEDS_MAX: usize = 256 - FIRST_FEED;
/// What a switch sends to any host: LLDP, 802.2 (STP and CDP), LACP, PTP, EAPOL and keepalives.
const LINK_CONTROL: [c_int; 6] = [0x88CC, libc::ETH_P_802_2, 0x8809, 0x88F7, 0x888E, 0x9000];

/// Packet sockets that are closed together.
#[derive(Default)]
pub(super) struct Sockets(Vec<Socket>);

impl Drop for Sockets {
    fn drop(&mut self) {
        close_together(self.0.drain(..));
    }
}

impl Sockets {
    fn add(&mut self, device_index: u32, protocol: c_int) -> io::Result<&Socket> {
        let socket = open_packet_socket(StartsAt::Ip)?;
        socket.set_recv_buffer_size(0)?;
        bind_to_device(&socket, device_index, protocol)?;
        self.0.push(socket);
        Ok(&self.0[self.0.len() - 1])
    }

    /// The kernel counts a frame that nothing listens for in `rx_dropped`, where it would pass for
    /// a datagram that the NIC lost. These listen, and discard.
    pub fn for_link_control(ingress: &Ingress) -> io::Result<Self> {
        let mut sockets = Self::default();
        for device in ingress.devices.iter().filter(|it| it.is_ethernet() && !it.is_loopback()) {
            for protocol in LINK_CONTROL {
                set_filter(sockets.add(device.index, protocol)?, filter::reject_all())?;
            }
        }
        Ok(sockets)
    }
}

/// What is counted apart.
#[derive(Clone, Copy)]
pub(super) enum Traffic {
    Feed(usize),
    /// See [`PORTLESS`].
    Portless,
}

pub(super) struct PacketCounts {
    /// A fanout group of `group_len` for the captured device, and then one for each NIC.
    sockets: Sockets,
    group_len: usize,
    /// For each socket of a group: its packets at the NICs, less those at the captured device.
    differences: Vec<i64>,
}

impl PacketCounts {
    pub fn open(ingress: &Ingress, feeds: &[FeedSettings], mode: CaptureMode) -> io::Result<Self> {
        // A ring sees a packet before the device's ingress filters do, and IP sees it after them.
        let protocol = if mode == CaptureMode::Socket { libc::ETH_P_IP } else { libc::ETH_P_ALL };
        let bare = Encapsulation::default();
        let captured = (ingress.devices[0].index, protocol, &bare);
        // Older kernels refuse a fanout on a device that is down.
        let is_up = |nic: &&Nic| ingress.device(nic.index).is_some_and(Device::is_up);
        let nics =
            ingress.nics.iter().filter(is_up).map(|nic| (nic.index, libc::ETH_P_ALL, &nic.around));
        let (mut sockets, group_len) = (Sockets::default(), FIRST_FEED + feeds.len());
        for (index, protocol, around) in [captured].into_iter().chain(nics) {
            (0..group_len).try_for_each(|_| sockets.add(index, protocol).map(drop))?;
            let group: Vec<_> = sockets.0[sockets.0.len() - group_len..].iter().collect();
            set_filter(group[OTHER_TRAFFIC], filter::reject_all())?;
            let fanout = start_fanout(group[0], FANOUT_IGNORE_OUTGOING)?;
            group[1..].iter().try_for_each(|socket| join_fanout(socket, fanout))?;
            set_fanout_program(group[0], filter::by_feed(around, feeds))?;
        }
        Ok(Self { sockets, group_len, differences: vec![0; group_len] })
    }

    /// Packets that have entered and not come out, from an arbitrary start. It is never too low,
    /// since the entries are counted last.
    pub fn difference(&mut self, traffic: Traffic) -> io::Result<i64> {
        let at = match traffic {
            Traffic::Feed(nth) => FIRST_FEED + nth,
            Traffic::Portless => PORTLESS,
        };
        for (nth, group) in self.sockets.0.chunks(self.group_len).enumerate() {
            let offered = statistics(&group[at]).map(|it| (it.accepted + it.drops) as i64)?;
            self.differences[at] += if nth == 0 { -offered } else { offered };
        }
        Ok(self.differences[at])
    }
}
