//! Which objects wait to be derived. A feed is with one deriver at a time, and feeds take turns.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use dz_query::plan::{Seen, Status};
use dz_runtime::Mailbox;
use dz_storage::{Input, Manifest};

use super::receipt::Cursor;
use crate::lock;

/// One of this host's objects, as long as its files stay the same.
pub(super) struct Object {
    pub input: Input,
    /// Names these files with their sizes and times.
    pub fingerprint: String,
    pub status: Mutex<Status>,
}

impl Object {
    pub fn manifest(&self) -> &Manifest {
        self.input.manifest.as_ref().expect("objects are found by their manifests")
    }

    pub fn seen(&self) -> Seen<'_> {
        Seen { manifest: self.manifest(), order: self.input.order(), status: *lock(&self.status) }
    }
}

/// Each feed's objects, in order.
pub(super) type Objects = BTreeMap<String, Vec<Arc<Object>>>;

pub(super) enum Step {
    Object(Arc<Object>),
    /// The rows that would come if nothing followed the latest object.
    Tail,
}

impl Step {
    /// How much of a pass's allowance it takes.
    fn cost(&self) -> usize {
        usize::from(matches!(self, Self::Object(_)))
    }
}

#[derive(Default)]
struct Feed {
    /// What this pass has yet to do.
    waiting: VecDeque<Step>,
    cursor: Cursor,
    busy: bool,
    /// When it last had a turn.
    turn: u64,
}

/// Whose turn is next. It does no I/O.
#[derive(Default)]
pub(super) struct Schedule {
    feeds: BTreeMap<String, Feed>,
    turns: u64,
    /// Objects that this pass may still derive.
    allowance: usize,
}

/// One step of one feed, on its way to a deriver and back.
pub(super) struct Turn {
    pub feed: String,
    pub step: Step,
    pub cursor: Cursor,
    /// Unset gives the pass its allowance back.
    pub derived: bool,
}

/// Sends the turn back when it is dropped, without its cursor after a panic.
pub(super) struct LentTurn {
    pub turn: Option<Turn>,
    pub back: Mailbox<Turn>,
}

impl Drop for LentTurn {
    fn drop(&mut self) {
        let Some(mut turn) = self.turn.take() else { return };
        if std::thread::panicking() {
            turn.cursor = Cursor::default();
        }
        // It has room for every turn that is out.
        self.back.hint(turn);
    }
}

impl Schedule {
    /// Starts a pass, in place of what is left of the one before.
    pub fn replace(&mut self, steps: Vec<(String, VecDeque<Step>)>, allowance: usize) {
        self.feeds.values_mut().for_each(|feed| feed.waiting.clear());
        for (name, steps) in steps {
            self.feeds.entry(name).or_default().waiting = steps;
        }
        self.allowance = if allowance == 0 { usize::MAX / 2 } else { allowance };
    }

    /// The step of the feed that has waited longest, if any has something to do.
    pub fn next(&mut self) -> Option<Turn> {
        let is_ready = |(_, feed): &(_, &mut Feed)| {
            !feed.busy && feed.waiting.front().is_some_and(|it| it.cost() <= self.allowance)
        };
        let (name, feed) =
            self.feeds.iter_mut().filter(is_ready).min_by_key(|(_, feed)| feed.turn)?;
        let (step, cursor) = (feed.waiting.pop_front()?, std::mem::take(&mut feed.cursor));
        self.turns += 1;
        (feed.busy, feed.turn) = (true, self.turns);
        self.allowance -= step.cost();
        Some(Turn { feed: name.clone(), step, cursor, derived: false })
    }

    pub fn take_back(&mut self, Turn { feed, step, cursor, derived }: Turn) {
        self.allowance += if derived { 0 } else { step.cost() };
        let feed = self.feeds.entry(feed).or_default();
        (feed.busy, feed.cursor) = (false, cursor);
    }

    pub fn turns_out(&self) -> usize {
        self.feeds.values().filter(|feed| feed.busy).count()
    }
}
