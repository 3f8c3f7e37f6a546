//! Remembers how long each round of readings took.
//!
//! A round is stamped before it reads anything. If it is then held up, as it is when the host is
//! busy enough to drop, it counts drops that came after its stamp.

use std::collections::VecDeque;

use dz_wire::Loss;

/// More than it takes to confirm a loss.
const ROUNDS_KEPT: usize = 16;

#[derive(Default)]
pub(super) struct Rounds(VecDeque<Round>);

struct Round {
    began_ns: u64,
    ended_ns: u64,
}

impl Rounds {
    pub fn add(&mut self, began_ns: u64, ended_ns: u64) {
        self.0.push_front(Round { began_ns, ended_ns });
        self.0.truncate(ROUNDS_KEPT);
    }

    /// Makes a loss that ends at a round's stamp last until that round was over.
    pub fn extend(&self, loss: &mut Loss) {
        if let Some(round) = self.0.iter().find(|it| it.began_ns == loss.to_ns) {
            loss.to_ns = loss.to_ns.max(round.ended_ns);
        }
    }
}

#[cfg(test)]
mod tests {
    use dz_wire::Cause;

    use super::*;

    #[test]
    fn a_loss_lasts_until_the_round_that_counted_it_was_over() {
        let mut rounds = Rounds::default();
        for (began_ns, ended_ns) in [(100, 101), (200, 900), (1000, 1001), (1100, 50)] {
            rounds.add(began_ns, ended_ns);
        }
        let ends = [200, 1000, 1100].map(|to_ns| {
            let mut loss = Loss::counted(Cause::Interface, 1, 100, to_ns);
            rounds.extend(&mut loss);
            loss.to_ns
        });
        assert_eq!(ends, [900, 1001, 1100], "the last is after the clock stepped back");
    }
}
