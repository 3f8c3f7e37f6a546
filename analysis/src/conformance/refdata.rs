//! The rules on summaries and definitions, and on market data that depends on them.

use std::collections::BTreeSet;

use dz_wire::PortRole::Refdata as PORT;
use dz_wire::SECOND;
use dz_wire::message::{Definition, ManifestSummary, Midpoint, is_later_manifest};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::context::RuleContext;
use super::options::INSTRUMENTS_MAX;
use super::rules::Rule;
use super::tally::{At, Doubt, Outcome, breach, too_long};
use crate::market::sorted;

/// Messages of unlisted instruments that wait for a summary.
const UNLISTED_MAX: usize = 1 << 16;
/// Market data that a publisher may still flush after it says that it is stopping.
const DRAIN_MAX: u32 = 64;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Terms {
    price_bound: u8,
    /// Only the first midpoint schema has the field.
    default_method: Option<u8>,
    /// The latest, and the one that it replaced. Definitions have none before schema 3.
    source_ids: [u16; 2],
    /// It is in the current manifest's set.
    is_listed: bool,
    /// The definition cycle, and the instant, that last had it.
    cycle: u32,
    send_ns: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub seq: u16,
    count: u32,
    /// Its first and latest summary.
    pub first: At,
    pub latest: At,
    /// It replaced one that was seen.
    pub is_change: bool,
    listed: u32,
    /// As many instruments have been defined as it counts.
    is_complete: bool,
    /// Why a Manifest Seq of 0 may be no fault; `None` inside if it is none.
    zero: Option<Option<Doubt>>,
    /// The time that it has had to become complete has been judged.
    is_timed: bool,
}

/// Summaries running that say Valid 0.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Invalid {
    first_ns: u64,
    /// They withdrew a complete set, which another rule judges.
    is_withdrawal: bool,
    /// The send time of the latest market data since the last of them.
    served_ns: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Refdata {
    /// Of every definition, valid manifest or not: real publishers send Valid = 0 for ever.
    #[serde(serialize_with = "sorted")]
    terms: HashMap<u32, Terms>,
    pub manifest: Option<Manifest>,
    /// Definitions that carry a later Manifest Seq than any summary yet, by that number.
    ahead: Vec<(At, u32, u16)>,
    /// A change of the set may be announced after its first use, so these wait for a summary.
    unlisted: Vec<(At, u32)>,
    /// A summary that withdrew a complete set, and the market data that has been sent since.
    withdrawn: Option<(At, u32)>,
    invalid: Option<Invalid>,
    /// The number of the open definition cycle, and the summary that opened it.
    cycle: (u32, Option<At>),
    /// The latest instant with definitions and how many, and the most at any of this cycle.
    instant: (u64, u32, u32),
}

impl Refdata {
    /// The instruments of the current manifest, once all are known.
    pub fn set(&self) -> Option<BTreeSet<u32>> {
        self.is_complete().then_some(())?;
        Some(self.terms.iter().filter(|(_, it)| it.is_listed).map(|(id, _)| *id).collect())
    }

    pub fn is_complete(&self) -> bool {
        self.manifest.is_some_and(|it| it.is_complete)
    }

    #[inline(always)]
    pub fn priced(&mut self, id: u32, at: &At, context: &mut RuleContext<'_>) {
        let Some(manifest) = self.manifest.as_ref().filter(|it| it.is_complete) else {
            let why = if self.manifest.is_some_and(|it| it.is_change) {
                Doubt::Transition
            } else {
                Doubt::ColdStart
            };
            return context.tallies.doubt(Rule::Listed, at, why);
        };
        if self.terms.get(&id).is_some_and(|it| it.is_listed) {
            context.tallies.pass(Rule::Listed, at);
        } else if at.send_ns <= manifest.first.send_ns {
            // It may have been listed when this was sent.
            context.tallies.doubt(Rule::Listed, at, Doubt::Transition);
        } else if self.unlisted.len() < UNLISTED_MAX {
            self.unlisted.push((*at, id));
            (at.send_ns < manifest.latest.send_ns).then(|| self.judge_unlisted(context));
        } else {
            context.tallies.doubt(Rule::Listed, at, Doubt::Overflow);
        }
    }

    /// Those that were sent before the latest summary, which shows that the set had not changed.
    fn judge_unlisted(&mut self, context: &mut RuleContext<'_>) {
        let Some(Manifest { seq, latest, .. }) = self.manifest else { return };
        for (at, id) in self.unlisted.extract_if(.., |(at, _)| at.send_ns < latest.send_ns) {
            let is_listed = self.terms.get(&id).is_some_and(|it| it.is_listed);
            let what = || breach(id, format_args!("an instrument of manifest {seq}"), "another");
            context.tallies.check_unless(
                Rule::Listed,
                &at,
                false,
                is_listed.then_some(Doubt::Superseded),
                what,
            );
        }
    }

    #[inline(always)]
    pub fn bounded(&self, rule: Rule, id: u32, price: i64, at: &At, context: &mut RuleContext<'_>) {
        match self.terms.get(&id).map(|it| it.price_bound) {
            None => context.tallies.doubt(rule, at, Doubt::ColdStart),
            Some(1 | 2) => {
                _ = context.tallies.check(rule, at, price >= 0, || breach(id, "0 or more", price))
            }
            Some(_) => context.tallies.na(rule, at),
        }
    }

    pub fn midpoint(&self, it: Midpoint<'_>, at: &At, context: &mut RuleContext<'_>) {
        let (id, rule) = (it.instrument_id(), Rule::DefaultMethod);
        self.bounded(Rule::MidpointBound, id, it.price(), at, context);
        match self.terms.get(&id) {
            None => context.tallies.doubt(Rule::MidpointSource, at, Doubt::ColdStart),
            Some(terms) if terms.default_method.is_some() => {
                context.tallies.na(Rule::MidpointSource, at)
            }
            Some(&Terms { source_ids: [own, replaced], .. }) => {
                let found = it.source_id();
                let is_changing = (found == replaced && replaced != 0)
                    || (self.manifest.is_some_and(|it| it.is_change) && !self.is_complete());
                let (doubt, what) =
                    (is_changing.then_some(Doubt::Transition), || breach(id, own, found));
                context.tallies.check_unless(Rule::MidpointSource, at, found == own, doubt, what);
            }
        }
        match self.terms.get(&id).map(|terms| terms.default_method) {
            _ if it.method() != 0 => context.tallies.na(rule, at),
            None => context.tallies.doubt(rule, at, Doubt::ColdStart),
            Some(None) => context.tallies.na(rule, at),
            Some(Some(method)) => {
                context.tallies.check(rule, at, method != 0, || {
                    breach(id, "a method, as there is no default", 0)
                });
            }
        }
    }

    /// Market data was sent.
    #[inline(always)]
    pub fn serving(&mut self, at: &At, context: &mut RuleContext<'_>) {
        self.invalid.iter_mut().for_each(|it| it.served_ns = at.send_ns);
        let Some((summary, since)) = self.withdrawn.as_mut().filter(|it| at.send_ns > it.0.send_ns)
        else {
            return;
        };
        *since += 1;
        if *since > DRAIN_MAX && at.send_ns - summary.send_ns > SECOND {
            self.judge_withdrawal(Outcome::Violation, context);
        }
    }

    pub fn end_session(&mut self, context: &mut RuleContext<'_>) {
        self.judge_withdrawal(Outcome::Pass, context);
        self.forget_manifest(context);
    }

    fn judge_withdrawal(&mut self, outcome: Outcome, context: &mut RuleContext<'_>) {
        let Some((at, _)) = self.withdrawn.take() else { return };
        let what = || breach(None, "Valid 1, as the channel went on", 0);
        context.tallies.record(Rule::ValidWhileServing, &at, outcome, what);
    }

    /// Market data may drain for a moment as a channel stops, but not go on between its summaries.
    fn judge_service(&mut self, valid: u8, at: &At, context: &mut RuleContext<'_>) {
        if valid != 0 {
            self.invalid = None;
            return context.tallies.pass(Rule::ServesWhileInvalid, at);
        }
        let new = Invalid { first_ns: at.send_ns, is_withdrawal: self.is_complete(), served_ns: 0 };
        let it = self.invalid.get_or_insert(new);
        let served_ns = std::mem::take(&mut it.served_ns).min(at.send_ns);
        if !it.is_withdrawal && served_ns.saturating_sub(it.first_ns) > SECOND {
            let what = || breach(None, "Valid 1, as market data is being sent", 0);
            context.tallies.check(Rule::ServesWhileInvalid, at, false, what);
        }
    }

    fn forget_manifest(&mut self, context: &mut RuleContext<'_>) {
        if self.manifest.take().is_some() {
            self.terms.values_mut().for_each(|it| it.is_listed = false);
        }
        self.cycle.1 = None;
        self.unlisted
            .drain(..)
            .for_each(|(at, _)| context.tallies.doubt(Rule::Listed, &at, Doubt::Transition));
    }

    pub fn summary(&mut self, it: ManifestSummary<'_>, at: &At, context: &mut RuleContext<'_>) {
        let (valid, seq, count) = (it.valid(), it.manifest_seq(), it.instrument_count());
        let is_emptied = self
            .manifest
            .is_some_and(|old| (valid, seq, count) == (1, old.seq, 0) && old.count > 0);
        context.tallies.check(Rule::ManifestState, at, valid <= 1 && !is_emptied, || match valid {
            1 => breach(None, format_args!("instruments under Manifest Seq {seq}"), "none"),
            _ => breach(None, "Valid 0 or 1", valid),
        });
        self.judge_service(valid, at, context);
        if valid == 0 {
            self.withdrawn = self.withdrawn.or(self.is_complete().then_some((*at, 0)));
            self.ahead.clear();
            return self.forget_manifest(context);
        } else if valid > 1 {
            return self
                .manifest
                .iter_mut()
                .for_each(|it| it.latest = At { seq: it.latest.seq, ..*at });
        }
        // After a long pause, the end of session that explains it may have been lost.
        if let Some((withdrawal, _)) = self.withdrawn {
            let is_brief = at.send_ns.saturating_sub(withdrawal.send_ns) <= 60 * SECOND;
            self.judge_withdrawal(
                if is_brief {
                    Outcome::Violation
                } else {
                    Outcome::Unverifiable(Doubt::Transition)
                },
                context,
            );
        } else if self.is_complete() {
            context.tallies.pass(Rule::ValidWhileServing, at);
        }

        let old = self.manifest;
        // A lost summary may have withdrawn the manifest, or been any number of changes.
        let lost = old.and_then(|old| context.run(PORT).doubt_since(old.latest.seq));
        let stepped = self.judge_ahead(seq, lost, context);
        if let Some(old) = old {
            self.compare(&old, (seq, count), stepped, lost, at, context);
        }
        if old.is_none_or(|old| old.seq != seq || old.count != count && lost.is_some()) {
            let zero = match old {
                Some(old) if old.seq == u16::MAX || stepped => Some(None),
                Some(_) => lost.map(Some),
                None => (context.run(PORT).from > 0 || context.is_restart)
                    .then_some(Some(Doubt::ColdStart)),
            };
            self.forget_manifest(context);
            let (first, latest, is_change) = (*at, *at, old.is_some());
            let (listed, is_complete, is_timed) = Default::default();
            self.manifest = Some(Manifest {
                seq,
                count,
                first,
                latest,
                is_change,
                listed,
                is_complete,
                zero,
                is_timed,
            });
        }
        let Some(manifest) = &mut self.manifest else { return };
        (manifest.count, manifest.latest) = (count, *at);
        if !is_emptied {
            let holds = count > 0 && (seq != 0 || manifest.zero == Some(None));
            let doubt = manifest.zero.flatten().filter(|_| count > 0);
            context.tallies.check_unless(Rule::ManifestNonzero, at, holds, doubt, || {
                breach(
                    None,
                    "neither to be 0",
                    format_args!("Manifest Seq {seq}, {count} instruments"),
                )
            });
        }
        self.judge_unlisted(context);
        self.judge_readiness(at, context);
        self.judge_cycle(at, context);
    }

    /// Returns whether definitions showed every number between the last summary's and `seq`.
    fn judge_ahead(
        &mut self,
        seq: u16,
        lost: Option<Doubt>,
        context: &mut RuleContext<'_>,
    ) -> bool {
        let tags: BTreeSet<_> = self.ahead.iter().map(|(.., tag)| *tag).collect();
        for (at, id, tag) in self.ahead.drain(..) {
            context.tallies.check_unless(
                Rule::DefinitionTag,
                &at,
                !is_later_manifest(tag, seq),
                lost,
                || breach(id, seq, tag),
            );
        }
        self.manifest.is_some_and(|old| {
            let steps = seq.wrapping_sub(old.seq);
            steps > 1 && (1..steps).all(|step| tags.contains(&old.seq.wrapping_add(step)))
        })
    }

    fn compare(
        &self,
        old: &Manifest,
        (seq, count): (u16, u32),
        stepped: bool,
        lost: Option<Doubt>,
        at: &At,
        context: &mut RuleContext<'_>,
    ) {
        let tallies = &mut *context.tallies;
        let holds = seq == old.seq || is_later_manifest(seq, old.seq);
        tallies.check_unless(Rule::ManifestRegress, at, holds, lost, || {
            breach(None, format_args!("{} or later", old.seq), seq)
        });
        let next = old.seq.wrapping_add(1);
        if seq == old.seq {
            tallies.check_unless(Rule::CountChange, at, count == old.count, lost, || {
                breach(None, old.count, count)
            });
        } else if holds {
            tallies.check_unless(Rule::ManifestStep, at, seq == next || stepped, lost, || {
                breach(None, next, seq)
            });
        }
        if let Some(limit_ns) = context.options.manifest_cadence_ns {
            let apart_ns = at.send_ns.saturating_sub(old.latest.send_ns);
            tallies.check_unless(Rule::ManifestCadence, at, apart_ns <= limit_ns, lost, || {
                too_long(limit_ns, apart_ns)
            });
        }
    }

    fn judge_readiness(&mut self, at: &At, context: &mut RuleContext<'_>) {
        let (Some(limit_ns), Some(manifest)) = (context.options.ready_ns(), &mut self.manifest)
        else {
            return;
        };
        let watched_ns =
            at.send_ns.saturating_sub(manifest.first.send_ns.max(context.run(PORT).from_ns));
        let (listed, count) = (manifest.listed, manifest.count);
        if !manifest.is_timed && (listed >= count || watched_ns >= limit_ns) {
            manifest.is_timed = true;
            context.tallies.check(Rule::ReachesReady, at, listed >= count, || {
                breach(None, format_args!("{count} definitions"), listed)
            });
        }
    }

    /// A cycle closes at the first summary that is a whole period after the one that opened it.
    fn judge_cycle(&mut self, at: &At, context: &mut RuleContext<'_>) {
        let Some(period_ns) = context.options.definition_cycle_ns else { return };
        if let (number, Some(opened)) = self.cycle {
            if at.send_ns.saturating_sub(opened.send_ns) < period_ns {
                return;
            }
            let listed = self.terms.iter().filter(|(_, it)| it.is_listed);
            let omitted =
                listed.clone().filter(|(_, it)| it.cycle != number).map(|(id, _)| *id).min();
            let (lost, count) = (context.run(PORT).doubt_since(opened.seq), listed.count() as u32);
            let tallies = &mut *context.tallies;
            if !self.is_complete() {
                tallies.doubt(Rule::CycleCoverage, at, lost.unwrap_or(Doubt::ColdStart));
                tallies.doubt(Rule::DefinitionBurst, at, lost.unwrap_or(Doubt::ColdStart));
            } else if !tallies.check_unless(
                Rule::CycleCoverage,
                at,
                omitted.is_none(),
                lost,
                || {
                    breach(
                        omitted,
                        format_args!("a definition since number {}", opened.seq),
                        "none",
                    )
                },
            ) {
                tallies.doubt(Rule::DefinitionBurst, at, lost.unwrap_or(Doubt::Superseded));
            } else if count < 2 {
                tallies.na(Rule::DefinitionBurst, at);
            } else {
                tallies.check(Rule::DefinitionBurst, at, self.instant.2 < count, || {
                    breach(
                        None,
                        "definitions spread over the cycle",
                        format_args!("all {count} at once"),
                    )
                });
            }
        }
        (self.cycle, self.instant.2) = ((self.cycle.0.wrapping_add(1), Some(*at)), 0);
    }

    pub fn definition(&mut self, it: Definition<'_>, at: &At, context: &mut RuleContext<'_>) {
        let (id, tag) = (it.instrument_id(), it.manifest_seq());
        if self.terms.len() >= INSTRUMENTS_MAX && !self.terms.contains_key(&id) {
            self.manifest.iter_mut().for_each(|it| it.is_timed = true);
            return context.tallies.doubt(Rule::DefinitionCount, at, Doubt::Overflow);
        }
        let terms = self.terms.entry(id).or_default();
        terms.price_bound = it.price_bound();
        if terms.source_ids[0] != it.source_id() {
            terms.source_ids = [it.source_id(), terms.source_ids[0]];
        }
        terms.default_method = it.has_default_method().then(|| it.default_method());
        let Some(manifest) = &mut self.manifest else {
            return context.tallies.doubt(Rule::DefinitionTag, at, Doubt::ColdStart);
        };
        if is_later_manifest(tag, manifest.seq) {
            // Definitions take a new number at once, and the summary follows.
            return match self.ahead.len() < INSTRUMENTS_MAX {
                true => self.ahead.push((*at, id, tag)),
                false => context.tallies.doubt(Rule::DefinitionTag, at, Doubt::Overflow),
            };
        }
        let lost = context.run(PORT).doubt_since(manifest.latest.seq);
        let (Manifest { seq, count, .. }, tallies) = (*manifest, &mut *context.tallies);
        if !tallies.check_unless(Rule::DefinitionTag, at, tag == seq, lost, || breach(id, seq, tag))
        {
            return;
        }
        let is_new = !std::mem::replace(&mut terms.is_listed, true);
        manifest.listed += u32::from(is_new);
        let listed = manifest.listed;
        tallies.check(Rule::DefinitionCount, at, !is_new || listed <= count, || {
            breach(id, format_args!("{count} instruments"), listed)
        });
        if manifest.is_complete {
            tallies.check(Rule::SetChange, at, !is_new, || {
                breach(id, format_args!("a Manifest Seq after {seq} for a new instrument"), seq)
            });
        } else if listed == count {
            manifest.is_complete = true;
        }
        let (instant_ns, together, most) = &mut self.instant;
        *together *= u32::from(std::mem::replace(instant_ns, at.send_ns) == at.send_ns);
        *together += u32::from(is_new || terms.send_ns != at.send_ns);
        (*most, terms.cycle, terms.send_ns) = (*most.max(together), self.cycle.0, at.send_ns);
    }

    pub fn finish(&mut self, context: &mut RuleContext<'_>) {
        self.judge_withdrawal(Outcome::Unverifiable(Doubt::Truncated), context);
        let tallies = &mut *context.tallies;
        self.unlisted.iter().for_each(|(at, _)| tallies.doubt(Rule::Listed, at, Doubt::Pending));
        self.ahead
            .iter()
            .for_each(|(at, ..)| tallies.doubt(Rule::DefinitionTag, at, Doubt::Transition));
        let Some(manifest) = self.manifest else { return };
        if context.options.ready_ns().is_some() && !manifest.is_timed {
            let (holds, doubt) = (manifest.is_complete, Doubt::InsufficientWindow);
            let outcome = if holds { Outcome::Pass } else { Outcome::Unverifiable(doubt) };
            tallies.record(Rule::ReachesReady, &manifest.latest, outcome, Default::default);
        }
        for rule in [Rule::CycleCoverage, Rule::DefinitionBurst]
            .into_iter()
            .filter(|_| self.cycle.1.is_some())
        {
            tallies.doubt(rule, &manifest.latest, Doubt::InsufficientWindow);
        }
    }
}
