//! What a rule may look at, besides the message that it judges.

use dz_wire::{Feed, PortRole};

use super::options::Options;
use super::port::Run;
use super::tally::Tallies;

pub(super) struct RuleContext<'a> {
    pub feed: Feed,
    pub options: &'a Options,
    pub runs: &'a [Run; 3],
    pub is_restart: bool,
    pub tallies: &'a mut Tallies,
}

impl RuleContext<'_> {
    #[inline]
    pub fn run(&self, role: PortRole) -> &Run {
        &self.runs[role as usize]
    }
}
