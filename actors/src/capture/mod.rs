//! From the kernel to a [`Sink`], with every loss declared where it happened.
//!
//! A [`Link`] does everything that can block: it follows the device, opens rings or sockets and
//! joins the group. It hands each intake to a [`Tap`], which never waits. One [`HostWatch`] tells
//! every feed's taps what the host dropped before they could see it.

mod actor;
mod attributes;
mod delivery;
mod device;
mod filter;
mod holes;
mod hook;
mod host;
mod host_notes;
mod link;
mod live;
mod membership;
mod netlink;
mod packet_socket;
mod ring;
mod ring_intake;
mod sink;
mod snmp;
mod socket_intake;
mod sockets;
mod tap;
mod tunnel;
mod undeclared;

pub(crate) use actor::{Capture, Output, Pipe, PipeControl};
pub(crate) use delivery::TapReport;
pub(crate) use device::Device;
pub(crate) use hook::Hooks;
pub(crate) use host::{HostWatch, Watched, describe_watch};
pub(crate) use link::{Link, LinkReport};
pub use live::LiveCapture;
#[cfg(feature = "rows")]
pub(crate) use live::LiveDecoder;
pub(crate) use netlink::Netlink;
pub(crate) use packet_socket::{StartsAt, bind_to_device, open_packet_socket, set_option};
pub use ring::ring_bytes;
pub(crate) use sink::{Captured, Drained, Full, LINGER, Now, Sink, Turned};
pub(crate) use sockets::receive_buffer_cap;
pub(crate) use tap::Tap;
