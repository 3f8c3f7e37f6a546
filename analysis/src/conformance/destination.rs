//! Which feed a group and port carries, and in which role.
//!
//! Its first datagrams vote, so that one bad header or one stray message cannot set either.

use std::net::Ipv4Addr;

use dz_wire::{Datagram, Feed, Header, PortRole, RoleVotes};
use serde::{Deserialize, Serialize};

use super::options::Options;
use super::port::Held;
use super::tally::At;

/// The first to have this many votes wins.
const VOTES: usize = 3;
const BALLOTS_MAX: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Destination {
    /// Its first datagrams, with their sources.
    Undecided(Vec<(Ipv4Addr, Held)>),
    /// Its magic, which is 0 for as long as none has been a feed's, and the role that was found.
    Carries(u16, Option<PortRole>),
}

fn magic_of(payload: &[u8]) -> Option<u16> {
    Feed::from_magic(Header::new(payload)?.magic()).map(Feed::magic)
}

fn role_votes(held: &[(Ipv4Addr, Held)]) -> RoleVotes {
    let mut votes = RoleVotes::default();
    held.iter().for_each(|(_, it)| votes.add(&it.payload));
    votes
}

/// The commonest magic, the earliest on a tie, and its count.
fn leading_magic(held: &[(Ipv4Addr, Held)]) -> Option<(u16, usize)> {
    let votes = || held.iter().filter_map(|(_, it)| magic_of(&it.payload));
    let counted = votes().map(|own| (own, votes().filter(|it| *it == own).count()));
    counted.rev().max_by_key(|(_, count)| *count)
}

impl Destination {
    pub fn new(options: &Options) -> Self {
        let stated = options.magic.filter(|_| !options.finds_roles);
        stated.map_or(Self::Undecided(Vec::new()), |magic| Self::Carries(magic, None))
    }

    /// The magic and role that `datagram` is judged by, once they are decided.
    pub fn carries(&mut self, datagram: &Datagram<'_>) -> Option<(u16, PortRole)> {
        let Self::Carries(magic, role) = self else { return None };
        if *magic == 0 {
            *magic = magic_of(datagram.payload).unwrap_or(0);
        }
        Some((*magic, role.unwrap_or(datagram.role)))
    }

    /// Returns whether that settles the vote.
    pub fn hold(&mut self, datagram: &Datagram<'_>, options: &Options) -> bool {
        let Self::Undecided(held) = self else { return true };
        let Datagram { role, recv_ns, payload, wire_len, .. } = *datagram;
        let at = At { role, recv_ns, ..Default::default() };
        held.push((*datagram.src.ip(), Held { at, payload: payload.into(), wire_len }));
        let has_role = !options.finds_roles || role_votes(held).is_settled();
        has_role && leading_magic(held).is_some_and(|it| it.1 >= VOTES) || held.len() == BALLOTS_MAX
    }

    /// Closes the vote, and returns the datagrams that waited for it.
    pub fn decide(&mut self, options: &Options) -> Vec<(Ipv4Addr, Held)> {
        let Self::Undecided(held) = self else { return Vec::new() };
        let held = std::mem::take(held);
        let magic = options.magic.or(leading_magic(&held).map(|it| it.0)).unwrap_or(0);
        *self = Self::Carries(magic, role_votes(&held).leader().filter(|_| options.finds_roles));
        held
    }
}
