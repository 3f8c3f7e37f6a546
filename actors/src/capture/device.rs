//! A network device, as routing netlink describes it.

use super::attributes::{LINK_HEADER_LEN, attribute, attributes, field, word};
use super::packet_socket::StartsAt;
use super::tunnel::Tunnel;

/// Indexes into `rtnl_link_stats64`.
const RX_ERRORS: usize = 4;
const RX_DROPPED: usize = 6;
const RX_OVER: usize = 11;
const RX_FIFO: usize = 14;
const RX_MISSED: usize = 15;
/// From `linux/if_link.h`.
const IFLA_XDP_ATTACHED: u16 = 2;
const IFLA_VLAN_ID: u16 = 1;
/// `IFLA_BRPORT_STATE` and `IFLA_BOND_SLAVE_STATE`.
const MEMBER_STATE: u16 = 1;
const BR_STATE_FORWARDING: u8 = 3;
const BOND_STATE_ACTIVE: u8 = 0;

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
    /// What it is stacked on is in another network namespace.
    pub lower_is_elsewhere: bool,
    pub(super) tunnel: Option<Tunnel>,
    pub vlan_id: Option<u16>,
    /// It is a port of a bridge or a bond that discards what it receives.
    pub is_standby: bool,
    pub has_xdp: bool,
    pub drops: DropCounters,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct DropCounters {
    /// Also counts packets that nothing on the host wanted.
    dropped: u64,
    errors: u64,
    /// Missed, FIFO and overrun errors.
    overruns: [u64; 3],
}

/// How far a device's counters rose. No drop is in two of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Drops {
    pub dropped: u64,
    pub errors: u64,
    pub overruns: u64,
}

impl DropCounters {
    /// Drivers often put one loss in several of the overrun counters, and in `rx_errors` too.
    pub fn since(&self, earlier: &Self) -> Drops {
        let risen =
            self.overruns.iter().zip(earlier.overruns).map(|(now, then)| now.saturating_sub(then));
        let overruns = risen.max().unwrap_or(0);
        Drops {
            dropped: self.dropped.saturating_sub(earlier.dropped),
            errors: self.errors.saturating_sub(earlier.errors).saturating_sub(overruns),
            overruns,
        }
    }
}

impl Device {
    pub fn is_up(&self) -> bool {
        self.flags & libc::IFF_UP as u32 != 0
    }

    pub fn has_carrier(&self) -> bool {
        self.flags & libc::IFF_LOWER_UP as u32 != 0
    }

    pub fn is_loopback(&self) -> bool {
        self.hardware_type == libc::ARPHRD_LOOPBACK
    }

    pub fn is_ethernet(&self) -> bool {
        self.hardware_type == libc::ARPHRD_ETHER || self.is_loopback()
    }

    pub fn starts_at(&self) -> StartsAt {
        if self.is_ethernet() { StartsAt::Ethernet } else { StartsAt::Ip }
    }

    pub fn is_hardware(&self) -> bool {
        self.kind.is_empty() && !self.is_loopback()
    }

    /// Whether a ring that calls a checksum valid means the feed's. The kernel leaves that mark on a
    /// packet when it takes off a tunnel's header whose own checksum it has verified.
    pub fn verifies_the_feeds_checksum(&self) -> bool {
        self.is_hardware() || self.tunnel.as_ref().is_some_and(|it| !it.has_checksum)
    }

    /// Virtual Ethernet devices have one queue, but receive on whichever CPU hands them a packet.
    pub fn receives_on_many_cpus(&self) -> bool {
        let is_virtual = self.kind == "veth" || self.lower.is_some();
        self.is_ethernet() && (self.rx_queues > 1 || is_virtual || self.is_loopback())
    }

    /// A veth names its peer in the same attribute.
    pub fn is_a_pair(&self) -> bool {
        matches!(&*self.kind, "veth" | "netkit")
    }

    pub fn lower(&self) -> Option<u32> {
        self.lower.filter(|_| !self.is_a_pair())
    }

    pub(super) fn parse(message: &[u8]) -> Option<Self> {
        let mut device = Self {
            hardware_type: u16::from_ne_bytes(field(message, 2)?),
            index: word(message, 4)?,
            flags: word(message, 8)?,
            ..Self::default()
        };
        for (kind, value) in attributes(message.get(LINK_HEADER_LEN..)?) {
            match kind {
                libc::IFLA_IFNAME => device.name = text(value),
                libc::IFLA_MTU => device.mtu = word(value, 0)?,
                libc::IFLA_NUM_RX_QUEUES => device.rx_queues = word(value, 0)?,
                libc::IFLA_CARRIER_CHANGES => device.carrier_changes = word(value, 0)?,
                libc::IFLA_LINK => {
                    device.lower = word(value, 0).filter(|it| ![0, device.index].contains(it))
                }
                libc::IFLA_LINK_NETNSID => device.lower_is_elsewhere = true,
                libc::IFLA_LINKINFO => device.parse_link_info(value),
                libc::IFLA_XDP => {
                    device.has_xdp = attribute(value, IFLA_XDP_ATTACHED).is_some_and(|it| it != [0])
                }
                libc::IFLA_STATS64 => {
                    let counter =
                        |index: usize| field(value, 8 * index).map_or(0, u64::from_ne_bytes);
                    device.drops = DropCounters {
                        dropped: counter(RX_DROPPED),
                        errors: counter(RX_ERRORS),
                        overruns: [RX_MISSED, RX_FIFO, RX_OVER].map(counter),
                    };
                }
                _ => {}
            }
        }
        device.lower = device.lower.filter(|_| !device.lower_is_elsewhere);
        Some(device)
    }

    fn parse_link_info(&mut self, info: &[u8]) {
        let part = |kind| attribute(info, kind).unwrap_or_default();
        let data = part(libc::IFLA_INFO_DATA);
        self.kind = text(part(libc::IFLA_INFO_KIND));
        self.tunnel = Tunnel::parse(&self.kind, data);
        let vlan_id = attribute(data, IFLA_VLAN_ID).filter(|_| self.kind == "vlan");
        self.vlan_id = vlan_id.and_then(|it| field(it, 0)).map(u16::from_ne_bytes);
        let state = attribute(part(libc::IFLA_INFO_SLAVE_DATA), MEMBER_STATE);
        self.is_standby = match (&*text(part(libc::IFLA_INFO_SLAVE_KIND)), state) {
            ("bridge", Some(state)) => state != [BR_STATE_FORWARDING],
            ("bond", Some(state)) => state != [BOND_STATE_ACTIVE],
            _ => false,
        };
    }
}

fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value).trim_end_matches('\0').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_overrun_in_several_counters_is_one_and_a_reset_counter_is_none() {
        let earlier = DropCounters { dropped: 10, errors: 1, overruns: [5, 5, 9] };
        let now = DropCounters { dropped: 12, errors: 5, overruns: [8, 8, 0] };
        assert_eq!(now.since(&earlier), Drops { dropped: 2, errors: 1, overruns: 3 });
    }
}
