//! Questions to routing netlink. Unlike sysfs, it follows the thread's network namespace, and it
//! answers without any privilege.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::sys::socket::{NetlinkAddr, bind};
use socket2::{Domain, Socket, Type};

use super::attributes::{LINK_HEADER_LEN, attribute, field, word};
use super::device::Device;
use crate::FeedSettings;

const MESSAGE_HEADER_LEN: usize = 16;
const ROUTE_HEADER_LEN: usize = 12;
const QDISC_HEADER_LEN: usize = 20;
/// The kernel puts no more than this in one read.
const BUFFER_LEN: usize = 32 << 10;
const TC_H_INGRESS: u32 = 0xFFFF_FFF1;

fn push_attribute(request: &mut Vec<u8>, kind: u16, value: &[u8]) {
    request.extend([4 + value.len() as u16, kind].map(u16::to_ne_bytes).as_flattened());
    request.extend(value);
    request.resize(request.len().next_multiple_of(4), 0);
}

/// The type and the body of each message in one read.
fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (len, kind) = (word(bytes, 0)? as usize, u16::from_ne_bytes(field(bytes, 4)?));
        let body = bytes.get(MESSAGE_HEADER_LEN..len)?;
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((kind, body))
    })
}

/// How the kernel would send to an address.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub device_index: u32,
    pub source: Option<Ipv4Addr>,
    /// The address is this host's own.
    pub is_local: bool,
}

/// What has happened to devices since they were last asked about.
#[derive(Default)]
pub(super) struct Changes {
    pub any: bool,
    /// As each change left its device. By the time that it is asked, it may have changed back.
    pub devices: Vec<Device>,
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

    pub(super) fn changes(&self) -> Changes {
        let (mut changes, mut buffer) = (Changes::default(), [0; BUFFER_LEN]);
        loop {
            match (&self.0).read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return changes,
                Ok(len) => {
                    let links = messages(&buffer[..len]).filter(|it| it.0 == libc::RTM_NEWLINK);
                    changes.devices.extend(links.filter_map(|(_, body)| Device::parse(body)));
                }
                // After an overflow, the carrier's change counter still shows a flap.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {}
                Err(_) => return Changes { any: true, ..changes },
            }
            changes.any = true;
        }
    }

    pub fn by_name(&self, name: &str) -> io::Result<Option<Device>> {
        let mut request = vec![0; LINK_HEADER_LEN];
        push_attribute(&mut request, libc::IFLA_IFNAME, format!("{name:.255}\0").as_bytes());
        Ok(self.ask(libc::RTM_GETLINK, 0, &request, Device::parse)?.pop())
    }

    pub fn by_index(&self, index: u32) -> io::Result<Option<Device>> {
        let mut request = [0; LINK_HEADER_LEN];
        request[4..8].copy_from_slice(&index.to_ne_bytes());
        Ok(self.ask(libc::RTM_GETLINK, 0, &request, Device::parse)?.pop())
    }

    /// The ports of a bridge or a bond.
    pub(super) fn members(&self, master: u32) -> io::Result<Vec<Device>> {
        let mut request = vec![0; LINK_HEADER_LEN];
        push_attribute(&mut request, libc::IFLA_MASTER, &master.to_ne_bytes());
        self.ask(libc::RTM_GETLINK, libc::NLM_F_DUMP, &request, Device::parse)
    }

    /// The device that `feed.interface` means.
    pub fn device_of(&self, feed: &FeedSettings) -> io::Result<Option<Device>> {
        match feed.interface.as_deref().map(|text| (text, text.parse())) {
            Some((_, Ok(Ipv4Addr::UNSPECIFIED))) | None => self.routed_device(feed.group),
            Some((name, Err(_))) => self.by_name(name),
            Some((_, Ok(address))) => self.device_with(address),
        }
    }

    fn device_with(&self, address: Ipv4Addr) -> io::Result<Option<Device>> {
        let owner = addresses()?.into_iter().find(|(_, it)| *it == address);
        owner.map_or(Ok(None), |(name, _)| self.by_name(&name))
    }

    /// The device that the routing table gives a group. Connecting sends nothing.
    fn routed_device(&self, group: Ipv4Addr) -> io::Result<Option<Device>> {
        let probe = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        if probe.connect((group, 1)).is_err() {
            return Ok(None);
        }
        match probe.local_addr()?.ip() {
            IpAddr::V4(address) if !address.is_unspecified() => self.device_with(address),
            // Only the loopback device has no address that it would send from.
            _ => self.by_name("lo"),
        }
    }

    pub(super) fn route(&self, to: Ipv4Addr, from: Option<Ipv4Addr>) -> io::Result<Option<Route>> {
        let mut request = vec![0; ROUTE_HEADER_LEN];
        request[..3].copy_from_slice(&[libc::AF_INET as u8, 32, from.map_or(0, |_| 32)]);
        push_attribute(&mut request, libc::RTA_DST, &to.octets());
        from.inspect(|from| push_attribute(&mut request, libc::RTA_SRC, &from.octets()));
        let parse = |body: &[u8]| {
            let value = |kind| field::<4>(attribute(body.get(ROUTE_HEADER_LEN..)?, kind)?, 0);
            Some(Route {
                device_index: u32::from_ne_bytes(value(libc::RTA_OIF)?),
                source: value(libc::RTA_PREFSRC).map(Ipv4Addr::from),
                is_local: *body.get(7)? == libc::RTN_LOCAL,
            })
        };
        Ok(self.ask(libc::RTM_GETROUTE, 0, &request, parse)?.pop())
    }

    /// The indexes of the devices that have an `ingress` or `clsact` qdisc.
    pub(super) fn ingress_filtered(&self) -> io::Result<Vec<u32>> {
        let parse = |body: &[u8]| word(body, 4).filter(|_| word(body, 12) == Some(TC_H_INGRESS));
        self.ask(libc::RTM_GETQDISC, libc::NLM_F_DUMP, &[0; QDISC_HEADER_LEN], parse)
    }

    /// What `parse` makes of each answer. A refusal, such as "no such device", is no answer.
    fn ask<T>(
        &self,
        kind: u16,
        flags: libc::c_int,
        body: &[u8],
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut request = ((MESSAGE_HEADER_LEN + body.len()) as u32).to_ne_bytes().to_vec();
        let kind_and_flags = [kind, (libc::NLM_F_REQUEST | flags) as u16];
        request.extend(kind_and_flags.map(u16::to_ne_bytes).as_flattened());
        request.resize(MESSAGE_HEADER_LEN, 0);
        request.extend(body);
        // The kernel answers before the send returns, and continues a dump before a read does.
        self.0.send(&request)?;
        let (mut answers, mut buffer) = (Vec::new(), [0; BUFFER_LEN]);
        loop {
            let len = (&self.0).read(&mut buffer)?;
            for (kind, body) in messages(&buffer[..len]) {
                if matches!(kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                    return Ok(answers);
                }
                answers.extend(parse(body));
            }
            if flags & libc::NLM_F_DUMP == 0 {
                return Ok(answers);
            }
        }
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
    fn the_loopback_device_is_found_by_name_and_by_route() {
        let netlink = Netlink::new().unwrap();
        let device = netlink.by_name("lo").unwrap().unwrap();
        assert_eq!((device.index, device.name.as_str(), device.is_ethernet()), (1, "lo", true));
        assert!(device.mtu > 0 && netlink.by_index(u32::MAX >> 1).unwrap().is_none());
        let route = netlink.route(Ipv4Addr::LOCALHOST, None).unwrap().unwrap();
        assert!(route.is_local && route.device_index == 1);
        assert!(netlink.members(1).unwrap().is_empty());
    }
}
