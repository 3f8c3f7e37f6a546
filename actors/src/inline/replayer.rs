//! Hands spooled windows to the poster, oldest first, and forgets those that have landed.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::derive::{Unit, UnitNames};
use dz_runtime::{Actor, Context};
use dz_schemas::Rows;
use dz_storage::durable;
use dz_storage::ledger::Entry;
use dz_storage::spool::Window;
use dz_wire::Identity;

use super::InlineFeed;
use crate::load::poster::Commit;
use crate::lock;

const TICK: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// An entry matters only until its window is deleted.
const ENTRIES_MAX: usize = 4096;

pub(crate) struct Replayer {
    feed: Arc<InlineFeed>,
    names: UnitNames,
    /// The keys of the windows that the poster has, by ordinal.
    handed_on: HashMap<u64, String>,
}

impl Actor for Replayer {
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        let feed = &*self.feed.clone();
        loop {
            context.fault_point();
            let stopping = context.stop.is_requested();
            // While the sink is failing, windows wait on disk rather than in memory.
            let next = |spool: &mut dz_storage::spool::Spool| {
                spool.windows().find(|it| !self.handed_on.contains_key(&it.ordinal)).cloned()
            };
            let next = feed.with_spool(next).filter(|_| !feed.outbox.is_failing());
            let outcome = next.as_ref().map_or(Ok(()), |window| self.hand_on(feed, window));
            let outcome = outcome.and_then(|()| self.forget_landed(feed));
            let pause = if outcome.is_err() { RETRY_AFTER } else { TICK };
            let done =
                outcome.map_err(|error| feed.fault(format!("{error:#}"))).is_ok() && next.is_some();
            if !done && stopping {
                return Ok(());
            } else if !done {
                context.sleep(pause).await;
            }
        }
    }
}

impl Replayer {
    pub fn new(feed: Arc<InlineFeed>, identity: &Identity) -> Self {
        Self { names: UnitNames::of(identity, Some(&feed.spec)), feed, handed_on: HashMap::new() }
    }

    fn hand_on(&mut self, feed: &InlineFeed, window: &Window) -> anyhow::Result<()> {
        let outbox = &*feed.outbox;
        let discard = |why: io::Error| {
            feed.with_spool(|spool| spool.remove(window.ordinal))?;
            lock(&feed.report).discarded += 1;
            feed.fault(format!("a window is discarded: {why}"));
            Ok(())
        };
        let (head, sections) = match window.read() {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => return discard(error),
            // It was evicted meanwhile, or else someone deleted it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let listed =
                    feed.with_spool(|spool| spool.windows().any(|it| it.ordinal == window.ordinal));
                return if listed { discard(error) } else { Ok(()) };
            }
            other => other?,
        };
        if outbox.ledger().is_some_and(|ledger| ledger.get(&head.object_key, "").is_none()) {
            let post = |blocks| outbox.post(blocks);
            let name = self.names.part(format_args!("live-{}-{}", head.start_ns, head.ordinal));
            let mut unit = Unit::new(&*outbox.sink, &name, &post);
            for section in sections.iter().skip(1) {
                match durable::unpack::<Rows>(section) {
                    Ok(rows) => unit.write(&rows),
                    Err(error) => return discard(error),
                }
            }
            let totals = unit.finish().inspect_err(|error| outbox.count_failed_post(error))?;
            let entry = Entry::new(&head.object_key, "", &feed.spec);
            outbox.commit(Commit {
                entry: Some(entry),
                after: vec![window.path.clone()],
                totals,
                ..Default::default()
            });
        }
        self.handed_on.insert(window.ordinal, head.object_key);
        Ok(())
    }

    fn forget_landed(&mut self, feed: &InlineFeed) -> anyhow::Result<()> {
        let Some(mut ledger) = feed.outbox.ledger() else { return Ok(()) };
        let landed: Vec<_> = self
            .handed_on
            .iter()
            .filter(|(_, key)| ledger.get(key, "").is_some())
            .map(|(it, _)| *it)
            .collect();
        if ledger.entries().len() > ENTRIES_MAX + self.handed_on.len() {
            let wanted: std::collections::HashSet<_> = self.handed_on.values().collect();
            ledger.compact(|entry| wanted.contains(&entry.object_key))?;
        }
        drop(ledger);
        for ordinal in landed {
            feed.with_spool(|spool| spool.remove(ordinal))?;
            self.handed_on.remove(&ordinal);
        }
        Ok(())
    }
}

impl InlineFeed {
    /// Catches up with what the poster deleted after the replayer had stopped.
    pub fn recount(&self) {
        self.with_spool(|spool| {
            let gone: Vec<_> =
                spool.windows().filter(|it| !it.path.exists()).map(|it| it.ordinal).collect();
            gone.into_iter().for_each(|ordinal| drop(spool.remove(ordinal)));
        });
    }
}
