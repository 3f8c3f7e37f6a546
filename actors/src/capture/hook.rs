//! One packet hook for each device, however many feeds it carries.
//!
//! The kernel runs every packet socket's hook on every packet, unless the sockets are a fanout
//! group, where one program picks the ring. That program knows a socket only by its place in the
//! group. A socket joins at the end, and when one is closed the last takes its place. So a socket
//! that receives nothing is put last before a ring is closed, and no other ring ever moves.

use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use socket2::Socket;

use super::device::Device;
use super::filter::{self, OTHER_TRAFFIC, RingPlaces};
use super::packet_socket::{
    bind_to_device, close_together, join_fanout, open_packet_socket, set_fanout_program,
    set_filter, start_fanout,
};
use super::ring::RingSocket;
use crate::{FeedSettings, lock};

/// A group has at most 256, and closing a ring takes one.
const SOCKETS_MAX: usize = 255;

/// Every hook of one recorder. All of this can block.
#[derive(Default)]
pub(crate) struct Hooks(Mutex<Vec<Arc<Hook>>>);

pub(super) struct Hook {
    device: Device,
    /// At [`OTHER_TRAFFIC`].
    first: Socket,
    fanout: u32,
    is_broken: Mutex<bool>,
    /// The places after the first.
    slots: Mutex<Vec<Slot>>,
}

enum Slot {
    Ring { socket: Arc<RingSocket>, group: Ipv4Addr, cpu: usize },
    Vacant(#[expect(dead_code, reason = "it keeps the place")] Socket),
}

impl Hooks {
    /// Makes `rings` receive the feed, each what its CPU does.
    pub(super) fn add(
        &self,
        device: &Device,
        feed: &FeedSettings,
        rings: &[(Arc<RingSocket>, usize)],
    ) -> io::Result<Arc<Hook>> {
        let mut hooks = lock(&self.0);
        let fits = |it: &&Arc<Hook>| {
            it.device.index == device.index && it.can_take(feed.group, rings.len())
        };
        let hook = match hooks.iter().find(fits) {
            Some(hook) => hook.clone(),
            None => Arc::new(Hook::open(device)?),
        };
        if !hooks.iter().any(|it| Arc::ptr_eq(it, &hook)) {
            hooks.push(hook.clone());
        }
        let ports = Vec::from_iter(feed.ports.iter().map(|(_, port)| *port));
        let mut slots = lock(&hook.slots);
        for (socket, cpu) in rings {
            hook.join(socket.as_socket())?;
            slots.push(Slot::Ring { socket: socket.clone(), group: feed.group, cpu: *cpu });
            if let Some(vacant) = slots.iter().position(|it| matches!(it, Slot::Vacant(_))) {
                slots.swap_remove(vacant);
            }
            // Only now: until it has joined, a socket sees every packet.
            socket.set_filter(filter::feed(feed.group, &ports, device))?;
        }
        set_fanout_program(&hook.first, filter::by_group(&places(&slots), device))?;
        drop(slots);
        Ok(hook)
    }

    /// Closes the rings that nobody reads any more, and the hooks that are left with none.
    pub fn sweep(&self) {
        let mut hooks = lock(&self.0);
        let unused = Vec::from_iter(
            hooks.extract_if(.., |hook| lock(&hook.slots).iter().all(Slot::is_unused)),
        );
        let others = hooks.clone();
        drop(hooks);
        drop(unused);
        // One that cannot be closed now is tried again.
        others.iter().for_each(|hook| drop(hook.close_unused()));
    }
}

impl Slot {
    fn is_unused(&self) -> bool {
        match self {
            Self::Ring { socket, .. } => Arc::strong_count(socket) == 1,
            Self::Vacant(_) => true,
        }
    }
}

fn places(slots: &[Slot]) -> Vec<RingPlaces> {
    let mut feeds = Vec::<RingPlaces>::new();
    for (place, slot) in (OTHER_TRAFFIC + 1..).zip(slots) {
        let Slot::Ring { group, cpu, .. } = *slot else { continue };
        match feeds.iter_mut().find(|it| it.group == group) {
            Some(feed) => feed.rings.push((cpu, place)),
            None => feeds.push(RingPlaces { group, rings: vec![(cpu, place)] }),
        }
    }
    // So that what another CPU receives stays on its ring when the places change.
    feeds.iter_mut().for_each(|feed| feed.rings.sort_unstable());
    feeds
}

/// A socket that receives nothing.
fn deaf_socket(device: &Device) -> io::Result<Socket> {
    let socket = open_packet_socket(device.starts_at())?;
    set_filter(&socket, filter::reject_all())?;
    Ok(socket)
}

/// Binds `socket`, and has `join` put it in a group.
fn bind_and<T>(
    socket: &Socket,
    device: &Device,
    join: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    // With ETH_P_IP the kernel would discard the VLAN tag first.
    bind_to_device(socket, device.index, libc::ETH_P_ALL)?;
    // A group refuses a socket whose device is down as invalid, and the socket knows better.
    join().map_err(|error| socket.take_error().ok().flatten().unwrap_or(error))
}

impl Hook {
    fn open(device: &Device) -> io::Result<Self> {
        let first = deaf_socket(device)?;
        let fanout = bind_and(&first, device, || start_fanout(&first, 0))?;
        Ok(Self {
            device: device.clone(),
            first,
            fanout,
            is_broken: false.into(),
            slots: Mutex::default(),
        })
    }

    /// The device has been down since the hook was made. That lets go of every socket, and takes
    /// them back in another order, so the rings no longer get their packets.
    pub fn is_broken(&self) -> bool {
        let mut is_broken = lock(&self.is_broken);
        *is_broken = *is_broken || !matches!(self.first.take_error(), Ok(None));
        *is_broken
    }

    /// Feeds that share a group cannot share a hook, since a later fragment has no port and must
    /// reach them all.
    fn can_take(&self, group: Ipv4Addr, rings: usize) -> bool {
        let slots = lock(&self.slots);
        let is_taken = |slot: &Slot| matches!(slot, Slot::Ring { group: it, .. } if *it == group);
        !self.is_broken() && 1 + slots.len() + rings <= SOCKETS_MAX && !slots.iter().any(is_taken)
    }

    fn join(&self, socket: &Socket) -> io::Result<()> {
        bind_and(socket, &self.device, || join_fanout(socket, self.fanout))
    }

    fn close_unused(&self) -> io::Result<()> {
        let is_unused_ring = |it: &Slot| matches!(it, Slot::Ring { .. }) && it.is_unused();
        let mut slots = lock(&self.slots);
        while let Some(unused) = slots.iter().position(is_unused_ring).filter(|_| !self.is_broken())
        {
            let vacant = deaf_socket(&self.device)?;
            self.join(&vacant)?;
            slots[unused] = Slot::Vacant(vacant);
        }
        Ok(())
    }
}

impl Drop for Hook {
    fn drop(&mut self) {
        close_together(lock(&self.slots).drain(..));
    }
}
