//! Network devices, as routing netlink describes them. Unlike sysfs, it follows the thread's
//! network namespace.

use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::sys::socket::{NetlinkAddr, bind};
use socket2::{Domain, Socket, Type};

const MESSAGE_HEADER_LEN: usize = 16;
const LINK_HEADER_LEN: usize = 16;
const BUFFER_LEN: usize = 32 << 10;
/// Indexes into `rtnl_link_stats64`.
const RX_DROPPED: usize = 6;
const RX_OVER: usize = 11;
const RX_FIFO: usize = 14;
const RX_MISSED: usize = 15;

#[derive(Clone, Debug, Default)]
pub(crate) struct Device {
    pub index: u32,
    pub name: String,
    flags: u32,
    pub hardware_type: u16,
    /// The driver, for a virtual device.
    pub kind: String,
    rx_queues: u32,
    pub mtu: u32,
    pub carrier_changes: u32,
    /// The device that it is stacked on, in this namespace.
    lower: Option<u32>,
    pub drops: DropCounters,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct DropCounters {
    /// Also counts packets that nothing on the host wanted.
    pub dropped: u64,
    /// Missed, FIFO and overrun errors.
    pub overruns: [u64; 3],
}

impl DropCounters {
    /// (all drops, overruns) since `earlier`. Drivers often put one loss in several of the
    /// overrun counters, so the largest stands for them.
    pub fn since(&self, earlier: &Self) -> (u64, u64) {
        let risen =
            self.overruns.iter().zip(earlier.overruns).map(|(now, then)| now.saturating_sub(then));
        let overruns = risen.max().unwrap_or(0);
        (self.dropped.saturating_sub(earlier.dropped) + overruns, overruns)
    }
}

impl Device {
    pub fn is_up(&self) -> bool {
        self.flags & libc::IFF_UP as u32 != 0
    }

    pub fn has_carrier(&self) -> bool {
        self.flags & libc::IFF_LOWER_UP as u32 != 0
    }

    pub fn is_ethernet(&self) -> bool {
        matches!(self.hardware_type, libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK)
    }

    /// Virtual Ethernet devices have one queue, but receive on whichever CPU hands them a packet.
    pub fn receives_on_many_cpus(&self) -> bool {
        let is_virtual = self.kind == "veth" || self.lower.is_some();
        self.is_ethernet()
            && (self.rx_queues > 1 || is_virtual || self.hardware_type == libc::ARPHRD_LOOPBACK)
    }

    pub fn underlay(&self) -> Option<u32> {
        // A veth names its peer in the same attribute.
        self.lower.filter(|_| self.kind != "veth")
    }

    fn parse(message: &[u8]) -> Option<Self> {
        let mut device = Self {
            hardware_type: u16::from_ne_bytes(field(message, 2)?),
            index: word(message, 4)?,
            flags: word(message, 8)?,
            ..Self::default()
        };
        let text = |value: &[u8]| String::from_utf8_lossy(value).trim_end_matches('\0').to_owned();
        let mut lower_is_elsewhere = false;
        for (kind, value) in attributes(message.get(LINK_HEADER_LEN..)?) {
            match kind {
                libc::IFLA_IFNAME => device.name = text(value),
                libc::IFLA_MTU => device.mtu = word(value, 0)?,
                libc::IFLA_NUM_RX_QUEUES => device.rx_queues = word(value, 0)?,
                libc::IFLA_CARRIER_CHANGES => device.carrier_changes = word(value, 0)?,
                libc::IFLA_LINK => {
                    device.lower = word(value, 0).filter(|it| ![0, device.index].contains(it))
                }
                libc::IFLA_LINK_NETNSID => lower_is_elsewhere = true,
                libc::IFLA_LINKINFO => {
                    let kind = attributes(value).find(|(kind, _)| *kind == libc::IFLA_INFO_KIND);
                    device.kind = kind.map(|(_, name)| text(name)).unwrap_or_default();
                }
                libc::IFLA_STATS64 => {
                    let counter =
                        |index: usize| field(value, 8 * index).map_or(0, u64::from_ne_bytes);
                    let overruns = [RX_MISSED, RX_FIFO, RX_OVER].map(counter);
                    device.drops = DropCounters { dropped: counter(RX_DROPPED), overruns };
                }
                _ => {}
            }
        }
        device.lower = device.lower.filter(|_| !lower_is_elsewhere);
        Some(device)
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    field(bytes, at).map(u32::from_ne_bytes)
}

fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let len = usize::from(u16::from_ne_bytes(field(bytes, 0)?));
        let kind = u16::from_ne_bytes(field(bytes, 2)?) & libc::NLA_TYPE_MASK as u16;
        let value = bytes.get(4..len)?;
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((kind, value))
    })
}

pub(crate) struct Netlink(Socket);

impl Netlink {
    pub fn new() -> io::Result<Self> {
        Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW.nonblocking(), None).map(Self)
    }

    /// A socket that hears of every change to a device or its IPv4 addresses.
    pub fn watching() -> io::Result<Self> {
        let netlink = Self::new()?;
        let groups = (libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR) as u32;
        bind(netlink.0.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(netlink)
    }

    /// Reads the pending changes. Returns whether there were any, and whether device `index`
    /// was down in one: by the time it is asked, it may be up again.
    pub fn changes(&self, index: Option<u32>) -> (bool, bool) {
        let (mut any, mut was_down) = (false, false);
        loop {
            match self.receive() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return (any, was_down),
                Ok((libc::RTM_NEWLINK, message)) => {
                    let device = Device::parse(&message).filter(|it| Some(it.index) == index);
                    was_down |= device.is_some_and(|device| !device.is_up());
                }
                // After an overflow, the carrier's change counter still shows a flap.
                Err(error) if error.raw_os_error() != Some(libc::ENOBUFS) => {
                    return (true, was_down);
                }
                _ => {}
            }
            any = true;
        }
    }

    pub fn by_name(&self, name: &str) -> io::Result<Option<Device>> {
        nix::net::if_::if_nametoindex(name).map_or(Ok(None), |index| self.by_index(index))
    }

    pub fn by_index(&self, index: u32) -> io::Result<Option<Device>> {
        let len = (MESSAGE_HEADER_LEN + LINK_HEADER_LEN) as u32;
        let mut request = [0; MESSAGE_HEADER_LEN + LINK_HEADER_LEN];
        request[..4].copy_from_slice(&len.to_ne_bytes());
        request[4..6].copy_from_slice(&libc::RTM_GETLINK.to_ne_bytes());
        request[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
        request[MESSAGE_HEADER_LEN + 4..][..4].copy_from_slice(&index.to_ne_bytes());
        // The kernel answers before the send returns.
        self.0.send(&request)?;
        let (kind, message) = self.receive()?;
        Ok(Device::parse(&message).filter(|_| kind == libc::RTM_NEWLINK))
    }

    fn receive(&self) -> io::Result<(u16, Vec<u8>)> {
        let mut buffer = [0; BUFFER_LEN];
        let len = (&self.0).read(&mut buffer)?;
        let body = buffer.get(MESSAGE_HEADER_LEN..len).unwrap_or_default();
        Ok((u16::from_ne_bytes([buffer[4], buffer[5]]), body.to_vec()))
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Every IPv4 address with its device's name, each device's first address first.
pub(super) fn addresses() -> io::Result<Vec<(String, Ipv4Addr)>> {
    let ipv4 = nix::ifaddrs::getifaddrs()?.filter_map(|entry| {
        // An alias is listed as `eth0:1`.
        let name = entry.interface_name.split(':').next()?.to_owned();
        Some((name, entry.address?.as_sockaddr_in()?.ip()))
    });
    Ok(ipv4.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_overrun_in_two_counters_is_one_and_a_reset_counter_is_none() {
        let earlier = DropCounters { dropped: 10, overruns: [5, 5, 9] };
        assert_eq!(DropCounters { dropped: 12, overruns: [8, 8, 0] }.since(&earlier), (5, 3));
    }

    #[test]
    fn the_loopback_device_is_found_by_name() {
        let netlink = Netlink::new().unwrap();
        let device = netlink.by_name("lo").unwrap().unwrap();
        assert_eq!((device.index, device.name.as_str(), device.is_ethernet()), (1, "lo", true));
        assert!(device.mtu > 0 && netlink.by_index(u32::MAX >> 1).unwrap().is_none());
    }
}
