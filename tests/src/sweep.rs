//! Runs one seed to its outcome, and many seeds on several threads.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::SECOND;
use crate::check::{Blindness, Failure, Verdict, fail};
use crate::timeline::Detail;
use crate::world::{Counts, World};

#[derive(Default)]
pub struct Outcome {
    pub failure: Option<Box<Failure>>,
    pub counts: Counts,
    /// What the run met that no daemon can know. From then on it was not judged for safety.
    pub deceived: Option<Blindness>,
    pub timeline: String,
}

/// Plays a script in a world. A panic is a failure like any other.
pub fn conduct(mut world: World, script: impl FnOnce(&mut World) -> Verdict) -> Outcome {
    let verdict = panic::catch_unwind(AssertUnwindSafe(|| script(&mut world).and_then(|()| world.checks.conclude())));
    let verdict = verdict.unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
        fail("panic", text.unwrap_or_default().into())
    });
    if let Err(failure) = &verdict {
        world.note(Detail::Story, None, || format!("FAILED {}", failure.kind));
    }
    Outcome {
        failure: verdict.err(),
        counts: world.counts,
        deceived: world.checks.past.deceived,
        timeline: world.timeline.text,
    }
}

pub struct Sweep {
    pub seeds: Range<u64>,
    pub jobs: usize,
    /// No seed begins after this long.
    pub time_limit: Option<Duration>,
    /// No seed begins after a failure whose kind starts like one of these.
    pub until: Vec<String>,
}

#[derive(Default)]
pub struct Summary {
    pub seeds: u64,
    pub counts: Counts,
    pub deceived: BTreeMap<Blindness, u64>,
    /// By kind, then by seed.
    pub failures: BTreeMap<String, BTreeMap<u64, String>>,
}

impl Sweep {
    /// For tests: panics with the timeline of the first seed that fails.
    pub fn assert_passes(&self, what: &str, play: impl Fn(u64, Detail) -> Outcome + Sync) {
        let summary = self.run(|seed| play(seed, Detail::Nothing));
        if let Some(seed) = summary.first_failed_seed() {
            panic!("{}\n{what}: {summary}", play(seed, Detail::Story).timeline);
        }
        println!("{what}: {summary}");
    }

    /// For each seed, a hash of its timeline and of how many packets it took.
    pub fn hashes(&self, play: impl Fn(u64, Detail) -> Outcome + Sync) -> BTreeMap<u64, u64> {
        let hashes = Mutex::new(BTreeMap::new());
        self.run(|seed| {
            let outcome = play(seed, Detail::Story);
            let hash = totem::fingerprint(format!("{}{}", outcome.timeline, outcome.counts.packets).as_bytes());
            hashes.lock().expect("no panic under the lock").insert(seed, hash);
            outcome
        });
        hashes.into_inner().expect("no panic under the lock")
    }

    pub fn run(&self, play: impl Fn(u64) -> Outcome + Sync) -> Summary {
        let (began, next, summary) = (Instant::now(), AtomicU64::new(self.seeds.start), Mutex::new(Summary::default()));
        let work = || {
            while self.time_limit.is_none_or(|limit| began.elapsed() < limit) {
                let seed = next.fetch_add(1, Ordering::Relaxed);
                if seed >= self.seeds.end {
                    break;
                }
                let outcome = play(seed);
                let mut summary = summary.lock().expect("no panic under the lock");
                summary.add(seed, outcome);
                if self.until.iter().any(|kind| summary.failures.keys().any(|found| found.starts_with(kind))) {
                    break;
                }
            }
        };
        thread::scope(|scope| (0..self.jobs).for_each(|_| drop(scope.spawn(work))));
        summary.into_inner().expect("no panic under the lock")
    }
}

impl Summary {
    fn add(&mut self, seed: u64, outcome: Outcome) {
        self.seeds += 1;
        self.counts += outcome.counts;
        outcome.deceived.into_iter().for_each(|kind| *self.deceived.entry(kind).or_default() += 1);
        if let Some(failure) = outcome.failure {
            self.failures.entry(failure.kind).or_default().insert(seed, failure.text);
        }
    }

    pub fn failed(&self) -> usize {
        self.failures.values().map(BTreeMap::len).sum()
    }

    /// Whether only G2 and G3 failed, in at most 1 seed of 10,000.
    pub fn has_only_rare_liveness_failures(&self) -> bool {
        let is_liveness = |kind: &String| kind.starts_with("G2") || kind.starts_with("G3");
        self.failures.keys().all(is_liveness) && self.failed() as u64 <= self.seeds / 10_000
    }

    pub fn first_failed_seed(&self) -> Option<u64> {
        self.failures.values().flat_map(BTreeMap::keys).min().copied()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Counts { time, faults, rings, record_changes, writes, messages, packets, .. } = self.counts;
        let (seeds, failed, hours) = (self.seeds, self.failed(), (time / SECOND) as f64 / 3600.0);
        write!(f, "{seeds} seeds, {failed} failed: {hours:.1} simulated hours, {faults} faults, {rings} rings, ")?;
        write!(f, "{record_changes} record changes, {writes} writes, {messages} messages, {packets} packets")?;
        if !self.deceived.is_empty() {
            write!(f, "; judged only until they met what no daemon can know: {:?}", self.deceived)?;
        }
        for (kind, seeds) in &self.failures {
            let smallest: Vec<_> = seeds.keys().take(8).collect();
            let example = seeds.values().next().and_then(|text| text.lines().next()).unwrap_or_default();
            write!(f, "\n{:>6} x {kind}, seeds {smallest:?}\n         {example}", seeds.len())?;
        }
        Ok(())
    }
}
