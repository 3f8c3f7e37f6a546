//! Which objects wait to be derived. A feed is with one deriver at a time, and feeds take turns.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use dz_query::plan::{Seen, Status};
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

#[derive(Default)]
struct State {
    objects: Arc<Objects>,
    feeds: BTreeMap<String, Feed>,
    turns: u64,
    /// Objects that this pass may still derive.
    allowance: usize,
    closed: bool,
}

#[derive(Default)]
pub(super) struct Work {
    state: Mutex<State>,
    changed: Condvar,
}

/// One step of one feed. Dropping it gives the feed back, without its cursor after a panic.
pub(super) struct Turn<'a> {
    work: &'a Work,
    pub feed: String,
    pub step: Step,
    pub cursor: Cursor,
    /// Unset gives the pass its allowance back.
    pub derived: bool,
}

impl State {
    fn next_feed(&mut self) -> Option<(&String, &mut Feed)> {
        let ready = |(_, feed): &(_, &mut Feed)| {
            !feed.busy && feed.waiting.front().is_some_and(|it| it.cost() <= self.allowance)
        };
        self.feeds.iter_mut().filter(ready).min_by_key(|(_, feed)| feed.turn)
    }
}

impl Work {
    /// Starts a pass, in place of what is left of the one before.
    pub fn replace(&self, found: Objects, steps: Vec<(String, VecDeque<Step>)>, allowance: usize) {
        let mut state = lock(&self.state);
        state.feeds.values_mut().for_each(|feed| feed.waiting.clear());
        for (name, steps) in steps {
            state.feeds.entry(name).or_default().waiting = steps;
        }
        state.objects = Arc::new(found);
        state.allowance = if allowance == 0 { usize::MAX / 2 } else { allowance };
        self.changed.notify_all();
    }

    /// Waits for a feed with something to do. `None` once closed.
    pub fn next(&self) -> Option<Turn<'_>> {
        let idle = |state: &mut State| !state.closed && state.next_feed().is_none();
        let waited = self.changed.wait_while(lock(&self.state), idle);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        state.turns += 1;
        let (turn, closed) = (state.turns, state.closed);
        let (name, feed) = state.next_feed().filter(|_| !closed)?;
        (feed.busy, feed.turn) = (true, turn);
        let step = feed.waiting.pop_front()?;
        let (feed, cursor) = (name.clone(), std::mem::take(&mut feed.cursor));
        state.allowance -= step.cost();
        Some(Turn { work: self, feed, step, cursor, derived: false })
    }

    pub fn is_idle(&self) -> bool {
        let mut state = lock(&self.state);
        state.feeds.values().all(|feed| !feed.busy) && state.next_feed().is_none()
    }

    pub fn close(&self) {
        lock(&self.state).closed = true;
        self.changed.notify_all();
    }

    pub fn objects(&self) -> Arc<Objects> {
        lock(&self.state).objects.clone()
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.work.state);
        state.allowance += if self.derived { 0 } else { self.step.cost() };
        let feed = state.feeds.entry(std::mem::take(&mut self.feed)).or_default();
        feed.busy = false;
        if !std::thread::panicking() {
            feed.cursor = std::mem::take(&mut self.cursor);
        }
        self.work.changed.notify_all();
    }
}
