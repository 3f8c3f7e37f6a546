//! Announces a group membership again, without leaving the group.
//!
//! Joining twice sends nothing, and leaving first makes a switch with fast-leave stop the feed.
#![allow(unsafe_code)]

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};

use dz_wire::internet_checksum;
use libc::IPPROTO_IP;
use socket2::{Domain, Protocol, Socket, Type};

use super::packet_socket::set_option;
use super::sockets::Member;

const ROUTER_ALERT: [u8; 4] = [0x94, 4, 0, 0];
const IGMPV3_ROUTERS: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 22);
/// An address for documentation, which no publisher has.
const NO_SOURCE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 255);

pub(super) fn announce(member: &Member) -> io::Result<()> {
    match Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::from(libc::IPPROTO_IGMP))) {
        Ok(raw) => send_report(&raw, member),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => touch_filter(member),
        Err(error) => Err(error),
    }
}

fn send_report(raw: &Socket, member: &Member) -> io::Result<()> {
    let table = std::fs::read_to_string("/proc/thread-self/net/igmp")?;
    let (to, message) = report(querier_version(&table, member.device_index), member.group);
    let device = libc::ip_mreqn {
        imr_multiaddr: libc::in_addr { s_addr: 0 },
        imr_address: libc::in_addr { s_addr: 0 },
        imr_ifindex: member.device_index as i32,
    };
    set_option(raw, IPPROTO_IP, libc::IP_MULTICAST_IF, &device)?;
    set_option(raw, IPPROTO_IP, libc::IP_OPTIONS, &ROUTER_ALERT)?;
    // The host would take its own report for another's, and keep quiet at the next query.
    raw.set_multicast_loop_v4(false)?;
    raw.set_nonblocking(true)?;
    raw.send_to(&message, &SocketAddrV4::new(to, 0).into()).map(drop)
}

/// The IGMP version that the kernel speaks on a device, from `/proc/net/igmp`.
fn querier_version(table: &str, device_index: u32) -> &str {
    let of_device = table.lines().find_map(|line| line.strip_prefix(&format!("{device_index}\t")));
    of_device.and_then(|line| line.split_whitespace().last()).unwrap_or("V3")
}

/// Where the report goes, and its bytes: RFC 1112, 2236 or 3376.
fn report(version: &str, group: Ipv4Addr) -> (Ipv4Addr, Vec<u8>) {
    let (to, head) = match version {
        "V1" => (group, &[0x12, 0, 0, 0][..]),
        "V2" => (group, &[0x16, 0, 0, 0][..]),
        // One record: the mode is to exclude no source.
        _ => (IGMPV3_ROUTERS, &[0x22, 0, 0, 0, 0, 0, 0, 1, 2, 0, 0, 0][..]),
    };
    let mut message = [head, &group.octets()].concat();
    let checksum = internet_checksum(&message);
    message[2..4].copy_from_slice(&checksum);
    (to, message)
}

/// All that needs no privilege: a change to the source filter makes the kernel send IGMPv3 reports
/// that name the group.
fn touch_filter(member: &Member) -> io::Result<()> {
    let storage = |address: Ipv4Addr| {
        let address = socket2::SockAddr::from(SocketAddrV4::new(address, 0));
        // SAFETY: a `SockAddr` holds an initialised `sockaddr_storage`.
        unsafe { address.as_ptr().cast::<libc::sockaddr_storage>().read() }
    };
    let request = libc::group_source_req {
        gsr_interface: member.device_index,
        gsr_group: storage(member.group),
        gsr_source: storage(NO_SOURCE),
    };
    set_option(&member.socket, IPPROTO_IP, libc::MCAST_BLOCK_SOURCE, &request)?;
    set_option(&member.socket, IPPROTO_IP, libc::MCAST_UNBLOCK_SOURCE, &request)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_report_is_of_the_version_that_the_device_speaks() {
        let table = "Idx\tDevice    : Count Querier\n1\tlo        :     1      V3\n\
                     12\teth0      :     2      V2\n\t\t\t\t010000E0     1 0:00000000\t\t0\n";
        assert_eq!([1, 12, 2].map(|index| querier_version(table, index)), ["V3", "V2", "V3"]);
        let group = Ipv4Addr::new(233, 252, 0, 10);
        assert_eq!(report("V2", group), (group, vec![0x16, 0, 0xFF, 0xF8, 233, 252, 0, 10]));
        assert_eq!(report("V3", group).1[..4], [0x22, 0, 0xF1, 0xF7]);
    }
}
