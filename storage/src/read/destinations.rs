//! Which destinations carry a feed, in which protocol and role, in a file that does not say.

use std::net::SocketAddrV4;

use dz_wire::packet::Udp;
use dz_wire::protocol::{Candidates, Fitness, Recogniser};
use dz_wire::{PortRole, Protocol, RoleVotes};
use foldhash::HashMap;

const DESTINATIONS_MAX: usize = 65_536;

/// How to read one of a feed's packets.
#[derive(Clone, Copy, Debug)]
pub(super) struct Treatment {
    pub role: PortRole,
    pub protocol: Protocol,
    pub fits: bool,
}

#[derive(Clone, Debug, Default)]
struct Destination {
    /// Set once it is beyond doubt.
    protocol: Option<Protocol>,
    candidates: Candidates,
    fitness: Fitness,
    stated_role: Option<PortRole>,
    votes: RoleVotes,
    settled_role: Option<PortRole>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Destinations {
    pub stated_roles: Vec<(u16, PortRole)>,
    all: Vec<Destination>,
    index: HashMap<SocketAddrV4, usize>,
    latest: Option<(SocketAddrV4, usize)>,
    recogniser: Recogniser,
}

impl Destinations {
    /// `None` for traffic that is no feed's, such as DNS. `role` and `protocol` are what the file or
    /// the user says. With a role, it is a feed's whatever it holds.
    #[inline(always)]
    pub fn take(
        &mut self,
        udp: &Udp<'_>,
        role: Option<PortRole>,
        protocol: Option<Protocol>,
    ) -> Option<Treatment> {
        let at = match self.latest {
            Some((latest, at)) if latest == udp.dst => at,
            _ => self.switch(udp.dst),
        };
        let own = &mut self.all[at];
        let role = role.or(own.stated_role);
        if own.protocol.is_none() {
            own.protocol = own.identify(udp, protocol, &mut self.recogniser);
        }
        let read_as = own.protocol.or(protocol).unwrap_or_default();
        let fits = own.fitness.admits(read_as, udp);
        if own.protocol.is_none() && role.is_none() {
            // A publisher that has its magic or its length wrong is still one, if it keeps to that.
            let may_be_one = udp.dst.ip().is_multicast() || udp.magic_feed().is_some();
            (read_as.is_doublezero() && may_be_one && own.fitness.is_favourable()).then_some(())?;
        }
        let role = role.or(own.settled_role).unwrap_or_else(|| own.vote(udp, read_as));
        Some(Treatment { role, protocol: read_as, fits })
    }

    fn switch(&mut self, dst: SocketAddrV4) -> usize {
        let at = self.index.get(&dst).copied().unwrap_or_else(|| {
            // The last place is lent to each destination that is past the limit.
            self.all.truncate(DESTINATIONS_MAX);
            let stated = self.stated_roles.iter().find(|(port, _)| *port == dst.port());
            self.index.extend((self.all.len() < DESTINATIONS_MAX).then_some((dst, self.all.len())));
            self.all.push(Destination { stated_role: stated.map(|it| it.1), ..Default::default() });
            self.all.len() - 1
        });
        self.latest = Some((dst, at));
        at
    }

    /// Whether it is a feed's. Nothing is learned from it.
    pub fn recognises(&self, udp: &Udp<'_>) -> bool {
        let is_a_feeds = |it: &Destination| it.protocol.is_some() || it.fitness.is_favourable();
        udp.magic_feed().is_some()
            || self.stated_roles.iter().any(|(port, _)| *port == udp.dst.port())
            || self.index.get(&udp.dst).is_some_and(|at| is_a_feeds(&self.all[*at]))
    }

    /// Those that have been found, each once.
    pub fn protocols(&self) -> Vec<Protocol> {
        let mut all = Vec::new();
        for it in &self.all {
            let own = it.protocol.or(it.fitness.is_favourable().then_some(Protocol::DOUBLEZERO));
            all.extend(own.filter(|own| !all.contains(own)));
        }
        all
    }

    /// Whether more packets could show a protocol that is not known yet.
    pub fn are_undecided(&self) -> bool {
        self.all.iter().any(|it| it.protocol.is_none() && it.candidates.are_open())
    }

    /// Keeps only what is known of protocols, for the file to be read from its start.
    pub fn rewind(&mut self) {
        for it in &mut self.all {
            (it.votes, it.settled_role) = Default::default();
            if it.protocol.is_some() {
                it.fitness = Fitness::default();
            }
        }
    }
}

impl Destination {
    fn identify(
        &mut self,
        udp: &Udp<'_>,
        stated: Option<Protocol>,
        recogniser: &mut Recogniser,
    ) -> Option<Protocol> {
        let is_plainly_doublezero = udp.magic_feed().is_some() && udp.has_doublezero_length();
        match stated {
            Some(stated) if !stated.is_doublezero() => {
                stated.fits(udp.payload, udp.wire_len).then_some(stated)
            }
            _ if is_plainly_doublezero => Some(Protocol::DOUBLEZERO),
            None if self.stated_role.is_none() => recogniser.take(&mut self.candidates, udp),
            _ => None,
        }
    }

    /// Only DoubleZero's messages are decoded, so any other port counts as mktdata.
    fn vote(&mut self, udp: &Udp<'_>, protocol: Protocol) -> PortRole {
        if protocol.is_doublezero() {
            self.votes.add(udp.payload);
        }
        let role = self.votes.leader().unwrap_or_default();
        let is_settled = self.votes.is_settled() || !protocol.is_doublezero();
        self.settled_role = is_settled.then_some(role);
        role
    }
}
