//! Finds a port's role from its traffic, where nobody has stated it.

use crate::message::{Message, Messages};
use crate::{HEADER_LEN, PortRole};

/// So many votes settle it, so that one stray message cannot.
const SETTLED_AT: u64 = 3;

/// Each datagram votes for the role on which the specs send its first message.
#[derive(Clone, Copy, Debug, Default)]
pub struct RoleVotes([u64; 3]);

impl RoleVotes {
    pub fn add(&mut self, payload: &[u8]) {
        let first = Messages::new(payload).into_iter().flatten().next();
        // Some publishers send heartbeats on every port, and an unknown type may be on any.
        if first.is_some_and(|it| {
            !matches!(it, Message::Heartbeat(_) | Message::Unknown(_) | Message::Malformed)
        }) {
            self.0[PortRole::of_type(payload[HEADER_LEN]) as usize] += 1;
        }
    }

    pub fn absorb(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, votes)| *sum += votes);
    }

    /// `None` until something has voted. A tie goes to the first of [`PortRole::ALL`].
    pub fn leader(&self) -> Option<PortRole> {
        let voted = PortRole::ALL.into_iter().rev().filter(|it| self.0[*it as usize] > 0);
        voted.max_by_key(|it| self.0[*it as usize])
    }

    pub fn is_settled(&self) -> bool {
        self.0.iter().any(|votes| *votes >= SETTLED_AT)
    }
}
