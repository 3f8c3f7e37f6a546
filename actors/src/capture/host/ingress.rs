//! Finds the devices that a feed's packets pass, from the NIC up to the one that is captured.

use std::io;

use crate::capture::device::Device;
use crate::capture::filter::Encapsulation;
use crate::capture::netlink::Netlink;
use crate::capture::tunnel::{OPAQUE_KINDS, Tunnel};

/// Stops a tunnel that is routed into itself.
const DEPTH_MAX: usize = 6;

/// A device with nothing below it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Nic {
    pub index: u32,
    pub around: Encapsulation,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Ingress {
    /// The captured device first.
    pub devices: Vec<Device>,
    pub nics: Vec<Nic>,
    /// The devices that get the feed's packets from a lower one.
    stacked: Vec<u32>,
    /// Lower devices that the feed cannot do without. One port of a bond is not among them.
    pub carriers: Vec<u32>,
    /// The NIC is unknown, in another namespace, or carries packets that cannot be recognised.
    pub is_incomplete: bool,
    /// A tunnel's local address is not the host's, so nothing answers ARP for it.
    pub lacks_address: bool,
    /// Each tunnel as it was routed, for a time when there is no route.
    routed: Vec<Routed>,
}

#[derive(Clone, Debug)]
struct Routed {
    tunnel_index: u32,
    tunnel: Tunnel,
    over: String,
}

/// What is needed to walk down from a device.
pub(super) struct Search<'a> {
    pub netlink: &'a Netlink,
    /// `feed.underlay`.
    pub configured: Option<&'a str>,
    pub previous: Option<&'a Ingress>,
}

impl Search<'_> {
    pub fn below(&self, device: Device) -> io::Result<Ingress> {
        let mut ingress = Ingress::default();
        self.descend(&mut ingress, device, Encapsulation::default(), 0)?;
        // Below a device that says nothing of its packets, only the counters can be watched.
        if let Some(device) = self.configured()?.filter(|it| ingress.device(it.index).is_none()) {
            ingress.carriers.push(device.index);
            ingress.devices.push(device);
        }
        Ok(ingress)
    }

    fn configured(&self) -> io::Result<Option<Device>> {
        self.configured.map_or(Ok(None), |name| self.netlink.by_name(name))
    }

    fn descend(
        &self,
        ingress: &mut Ingress,
        device: Device,
        mut around: Encapsulation,
        depth: usize,
    ) -> io::Result<()> {
        if ingress.device(device.index).is_some() {
            return Ok(());
        }
        ingress.devices.push(device.clone());
        let is_foreign = device.lower_is_elsewhere && !device.is_a_pair();
        let is_opaque = OPAQUE_KINDS.contains(&&*device.kind);
        let (mut lower, mut is_nic, as_seen_here) = (Vec::new(), false, around.clone());
        if is_foreign || is_opaque || depth == DEPTH_MAX {
            // Nothing below can be seen.
        } else if let Some(mut tunnel) = device.tunnel.clone() {
            lower.extend(self.under_tunnel(ingress, device.index, &mut tunnel)?);
            lower.extend(self.configured()?.filter(|_| around.tunnels.is_empty()));
            ingress.carriers.extend(lower.iter().map(|it| it.index));
            around.tunnels.insert(0, tunnel);
            // A tag inside a tunnel is not looked past, so those packets show as a surplus.
            around.vlan_id = None;
        } else if let Some(index) = device.lower() {
            lower.extend(self.netlink.by_index(index)?);
            ingress.carriers.push(index);
            around.vlan_id = device.vlan_id.or(around.vlan_id);
        } else if matches!(&*device.kind, "bridge" | "bond" | "team") {
            lower = self.netlink.members(device.index)?;
            lower.retain(|it| it.has_carrier() && !it.is_standby);
            is_nic = lower.is_empty();
        } else {
            is_nic = true;
        }
        if lower.is_empty() {
            ingress.is_incomplete |= !is_nic;
            ingress.nics.push(Nic { index: device.index, around: as_seen_here });
        } else {
            ingress.stacked.push(device.index);
        }
        lower.into_iter().try_for_each(|it| self.descend(ingress, it, around.clone(), depth + 1))
    }

    /// The device that the tunnel sends through, which is taken to be where it receives. Fills in
    /// a local address that the tunnel leaves to the route.
    fn under_tunnel(
        &self,
        ingress: &mut Ingress,
        tunnel_index: u32,
        tunnel: &mut Tunnel,
    ) -> io::Result<Option<Device>> {
        if let Some(local) = tunnel.local.filter(|it| !it.is_multicast()) {
            ingress.lacks_address |=
                !self.netlink.route(local, None)?.is_some_and(|it| it.is_local);
        }
        let route = tunnel.remote.map_or(Ok(None), |to| self.netlink.route(to, tunnel.local))?;
        let mut earlier = self.previous.into_iter().flat_map(|it| &it.routed);
        let earlier = earlier.find(|it| it.tunnel_index == tunnel_index);
        tunnel.local = (tunnel.local.or(route.and_then(|it| it.source)))
            .or(earlier.and_then(|it| it.tunnel.local));
        let over = match tunnel.bound_to.or(route.map(|it| it.device_index)) {
            Some(index) => self.netlink.by_index(index)?,
            None => earlier.map_or(Ok(None), |it| self.netlink.by_name(&it.over))?,
        };
        let name = over.as_ref().map(|it| &it.name).or(earlier.map(|it| &it.over));
        let routed =
            |over: &String| Routed { tunnel_index, tunnel: tunnel.clone(), over: over.clone() };
        ingress.routed.extend(name.map(routed));
        Ok(over.filter(|it| ingress.device(it.index).is_none()))
    }
}

impl Ingress {
    pub fn device(&self, index: u32) -> Option<&Device> {
        self.devices.iter().find(|it| it.index == index)
    }

    pub fn is_above_a_nic(&self, index: u32) -> bool {
        self.stacked.contains(&index)
    }

    /// Whether packets can be dropped between a NIC and the captured device.
    pub fn is_stacked(&self) -> bool {
        !self.stacked.is_empty()
    }

    /// Whether nothing but the drop counters differs, and no device has flapped in between.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let state =
            |it: &Device| (it.index, it.is_up(), it.has_carrier(), it.carrier_changes, it.has_xdp);
        (&self.nics, self.is_incomplete) == (&other.nics, other.is_incomplete)
            && self.devices.iter().map(state).eq(other.devices.iter().map(state))
    }
}
