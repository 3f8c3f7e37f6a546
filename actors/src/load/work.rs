//! Which objects wait to be derived. A feed is with one deriver at a time, and feeds take turns.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use dz_storage::ledger::Entry;
use dz_storage::{Input, Manifest};

use super::Load;
use super::feed::Cursor;
use crate::lock;

/// One of this host's objects, as long as its files stay the same.
pub(super) struct Object {
    pub input: Input,
    /// Names these files with their sizes and times.
    pub fingerprint: String,
    /// To be derived even if it is loaded.
    pub reload: AtomicBool,
    /// It has been derived in this run.
    pub derived: AtomicBool,
    /// It is damaged or gone, and has been reported.
    pub passed_over: AtomicBool,
}

impl Object {
    pub fn manifest(&self) -> &Manifest {
        self.input.manifest.as_ref().expect("objects are found by their manifests")
    }
}

/// Objects to look at. `None` stands for the tail.
pub(super) type Steps = VecDeque<Option<Arc<Object>>>;

#[derive(Default)]
struct Feed {
    /// Every object, in order.
    objects: Vec<Arc<Object>>,
    /// What this pass has yet to do.
    waiting: Steps,
    cursor: Option<Cursor>,
    busy: bool,
    /// When it last had a turn.
    turn: u64,
}

#[derive(Default)]
struct State {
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
    pub object: Option<Arc<Object>>,
    /// The feed's objects that were passed over just before this one.
    pub after_passed_over: u64,
    pub cursor: Cursor,
    /// Unset gives the pass its allowance back.
    pub derived: bool,
}

impl State {
    fn next_feed(&mut self) -> Option<(&String, &mut Feed)> {
        let allowed = self.allowance > 0;
        let ready = |(_, feed): &(_, &mut Feed)| {
            !feed.busy && feed.waiting.front().is_some_and(|it| allowed || it.is_none())
        };
        self.feeds.iter_mut().filter(ready).min_by_key(|(_, feed)| feed.turn)
    }
}

impl Work {
    /// Starts a pass. Each feed comes with its objects, and the steps that it needs.
    pub fn replace(&self, found: Vec<(String, Vec<Arc<Object>>, Steps)>, allowance: usize) {
        let mut state = lock(&self.state);
        state.feeds.values_mut().for_each(|feed| (feed.objects, feed.waiting) = Default::default());
        for (name, objects, waiting) in found {
            let feed = state.feeds.entry(name).or_default();
            (feed.objects, feed.waiting) = (objects, waiting);
        }
        state.allowance = if allowance == 0 { usize::MAX / 2 } else { allowance };
        self.changed.notify_all();
    }

    /// Waits for a feed with something to do. `None` once closed.
    pub fn next(&self) -> Option<Turn<'_>> {
        let idle = |state: &mut State| !state.closed && state.next_feed().is_none();
        let mut state = self
            .changed
            .wait_while(lock(&self.state), idle)
            .unwrap_or_else(PoisonError::into_inner);
        state.turns += 1;
        let (turn, closed) = (state.turns, state.closed);
        let (name, feed) = state.next_feed().filter(|_| !closed)?;
        (feed.busy, feed.turn) = (true, turn);
        let (name, object, cursor) =
            (name.clone(), feed.waiting.pop_front()?, feed.cursor.take().unwrap_or_default());
        let at = object.as_ref().map_or(0, |it| {
            feed.objects.partition_point(|other| other.input.order() < it.input.order())
        });
        let after_passed_over =
            feed.objects[..at].iter().rev().take_while(|it| it.passed_over.load(Relaxed)).count()
                as u64;
        state.allowance -= usize::from(object.is_some());
        Some(Turn { work: self, feed: name, object, after_passed_over, cursor, derived: false })
    }

    pub fn is_idle(&self) -> bool {
        let mut state = lock(&self.state);
        state.feeds.values().all(|feed| !feed.busy) && state.next_feed().is_none()
    }

    pub fn close(&self) {
        lock(&self.state).closed = true;
        self.changed.notify_all();
    }

    pub fn objects(&self) -> Vec<Arc<Object>> {
        lock(&self.state).feeds.values().flat_map(|feed| feed.objects.iter().cloned()).collect()
    }
}

impl Load {
    /// How many objects are not loaded yet, and the least of their end times. With `by_recipe`,
    /// of those that lack what their feed's recipe derives.
    pub(super) fn lag(&self, by_recipe: bool) -> (u64, Option<u64>) {
        let held: HashSet<_> =
            self.outbox.held().into_iter().map(|entry| entry.object_key).collect();
        let (objects, ledger) = (self.work.objects(), self.outbox.ledger());
        let mut recipes = BTreeMap::new();
        let waits = |object: &&Arc<Object>| {
            let Manifest { feed, object_key, sha256, .. } = object.manifest();
            let recipe = recipes.entry(feed.clone()).or_insert_with(|| self.recipe(feed));
            let has_recipe = |entry: &&Entry| {
                !by_recipe || entry.derived.as_ref().is_some_and(|it| it.recipe == *recipe)
            };
            let loaded = ledger.as_ref().map_or(object.derived.load(Relaxed), |it| {
                it.get(object_key, sha256).filter(has_recipe).is_some()
            });
            let counts = !(object.passed_over.load(Relaxed) || by_recipe && recipe.is_empty());
            counts && (!loaded || held.contains(object_key) || object.reload.load(Relaxed))
        };
        let ends: Vec<_> =
            objects.iter().filter(waits).map(|object| object.manifest().end_ns).collect();
        (ends.len() as u64, ends.into_iter().min())
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.work.state);
        state.allowance += usize::from(self.object.is_some() && !self.derived);
        let feed = state.feeds.entry(std::mem::take(&mut self.feed)).or_default();
        (feed.busy, feed.cursor) =
            (false, Some(std::mem::take(&mut self.cursor)).filter(|_| !std::thread::panicking()));
        self.work.changed.notify_all();
    }
}
