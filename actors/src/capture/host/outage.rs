//! Decides when what carries a feed's device is out of order.

use std::io;

use super::ingress::Ingress;
use crate::capture::device::Device;
use crate::capture::netlink::Netlink;
use crate::capture::tap::Outage;

/// Since when the underlay has been down.
#[derive(Clone, Debug)]
pub(super) struct Down {
    pub outage: Outage,
    /// A packet with a later stamp shows that the feed has found another way.
    pub noticed_ns: u64,
    /// By name, since a device may be deleted and made again.
    pub devices: Vec<String>,
}

/// One look at a feed's ingress, and the one before.
pub(super) struct Looks<'a> {
    pub netlink: &'a Netlink,
    pub now: &'a Ingress,
    pub now_ns: u64,
    pub previous: Option<&'a Ingress>,
    pub previous_ns: u64,
    /// As devices were in between.
    pub changes: &'a [Device],
}

fn carriers(ingress: &Ingress) -> impl Iterator<Item = &Device> {
    ingress.carriers.iter().filter_map(|index| ingress.device(*index))
}

impl Down {
    /// The outage that began between two looks, if one did. A NIC takes its routes down with it,
    /// so it is the previous look that names it.
    pub fn between(looks: &Looks<'_>) -> io::Result<Option<Self>> {
        let (mut devices, mut is_ongoing) = (Vec::new(), true);
        for then in looks.previous.into_iter().flat_map(carriers).filter(|it| it.has_carrier()) {
            let known = looks.now.device(then.index).cloned();
            let now =
                known.map_or_else(|| looks.netlink.by_index(then.index), |it| Ok(Some(it)))?;
            let flaps =
                now.as_ref().map_or(1, |it| it.carrier_changes.wrapping_sub(then.carrier_changes));
            let is_down = !now.is_some_and(|it| it.has_carrier());
            let was_down = looks.changes.iter().any(|it| it.index == then.index && !it.is_up());
            if is_down || was_down || flaps > 0 {
                devices.push(then.name.clone());
                is_ongoing &= is_down && flaps <= 1;
            }
        }
        if looks.previous.is_none() {
            let down = carriers(looks.now).filter(|it| !it.has_carrier());
            devices.extend(down.map(|it| it.name.clone()));
        }
        let lost_address =
            looks.now.lacks_address && !looks.previous.is_some_and(|it| it.lacks_address);
        let outage = Outage { seen_ns: looks.previous_ns, is_ongoing };
        let down = Self { outage, noticed_ns: looks.now_ns, devices };
        Ok((lost_address || !down.devices.is_empty()).then_some(down))
    }

    /// Whether all that failed is back.
    pub fn is_mended(&self, netlink: &Netlink, ingress: &Ingress) -> io::Result<bool> {
        for name in &self.devices {
            if !netlink.by_name(name)?.is_some_and(|it| it.has_carrier()) {
                return Ok(false);
            }
        }
        Ok(!ingress.lacks_address)
    }
}
