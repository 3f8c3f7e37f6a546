//! Spares the race between lines the arrivals that cannot be on one.

use std::net::SocketAddrV4;

use dz_wire::Envelope;

/// So many of a channel's first datagrams are raced anyway, since its other line may be a little later.
const RACED_ALONE_MAX: u32 = 4096;

#[derive(Clone)]
pub(super) enum LineSearch {
    Never,
    Always,
    /// By channel id, which lines have in common.
    Where(Box<[Destinations; 256]>),
}

#[derive(Clone, Copy)]
pub(super) enum Destinations {
    None,
    /// With how many datagrams it has had.
    One(SocketAddrV4, u32),
    Several,
}

impl LineSearch {
    /// For a recording that is alone at its vantage.
    pub fn within() -> Self {
        Self::Where(Box::new([Destinations::None; 256]))
    }

    #[inline(always)]
    pub fn wants(&mut self, envelope: &Envelope) -> bool {
        let Self::Where(channels) = self else { return matches!(self, Self::Always) };
        let (seen, mut own) =
            (&mut channels[usize::from(envelope.channel_id)], envelope.destination);
        // A DoubleZero channel has several ports on one group.
        if envelope.protocol.is_doublezero() {
            own.set_port(0);
        }
        *seen = match *seen {
            Destinations::None => Destinations::One(own, 1),
            Destinations::One(only, RACED_ALONE_MAX) if only == own => return false,
            Destinations::One(only, count) if only == own => Destinations::One(only, count + 1),
            _ => Destinations::Several,
        };
        true
    }
}
