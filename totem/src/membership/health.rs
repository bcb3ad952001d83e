//! How well the path to one peer works, and what the peer's past faults cost it.

use std::time::Duration;

use crate::BootTime;
use crate::timing::Timing;

/// Answers in a row that make a path good.
const PROOF: u32 = 4;
/// Of the last eight probes: a path that answered this few is poor, and one that answered this many is good.
const POOR: u32 = 2;
const GOOD: u32 = 6;

/// Whether this node is itself the one that loses packets: most of the paths that answer have lost some lately.
pub fn is_self_lossy<'a>(now: BootTime, t: Timing, paths: impl Iterator<Item = &'a Health>) -> bool {
    let answering = paths.filter(|path| path.answered_within(now, t.reach()));
    answering.map(|path| if path.lost_at.is_some_and(|at| now < at + t.loss_memory()) { 1 } else { -1 }).sum::<i32>()
        > 0
}

#[derive(Default)]
pub struct Health {
    /// A bit for each recent probe, set if it was answered.
    answers: u8,
    /// When the oldest unanswered probe went.
    probed_at: Option<BootTime>,
    answered_at: Option<BootTime>,
    /// When it last answered after a silence.
    resumed_at: BootTime,
    good: bool,
    /// When the path last became good or poor.
    quality_since: BootTime,
    trusted_at: BootTime,
    /// When a token or a probe, or its answer, was last lost.
    lost_at: Option<BootTime>,
    /// About the least time that it has lately taken to return a token.
    quickest_return: Option<Duration>,
    /// It held the ring up, and is left out until then.
    shunned_until: BootTime,
    /// When it dropped out of quorate rings lately.
    drops: Vec<BootTime>,
}

impl Health {
    pub fn probed(&mut self, now: BootTime, t: Timing) {
        match self.probed_at {
            Some(at) if now < at + t.probe_patience() => return,
            Some(at) => {
                self.lost_at = self.lost_at.max(Some(at));
                self.count(now, false);
            }
            None => {}
        }
        self.probed_at = Some(now);
    }

    /// True if it was the first answer to a probe, as opposed to a copy from another link.
    pub fn answered(&mut self, now: BootTime, probe_age: Duration, t: Timing) -> bool {
        let shown = if probe_age < t.prompt_answer() { now } else { now - probe_age };
        if !self.answered_within(now, t.timeout) {
            self.quality_since = now;
        }
        if !self.answered_within(now, t.lately()) {
            self.resumed_at = now;
        }
        (self.answered_at, self.trusted_at) = (Some(now), self.trusted_at.max(shown));
        let awaited = self.probed_at.take().is_some();
        if awaited {
            self.count(now, true);
        }
        awaited
    }

    fn count(&mut self, now: BootTime, answered: bool) {
        self.answers = self.answers << 1 | u8::from(answered);
        let ones = self.answers.count_ones();
        let good = if self.good { ones > POOR } else { ones >= GOOD || self.answers.trailing_ones() >= PROOF };
        if good != self.good {
            (self.good, self.quality_since) = (good, now);
        }
    }

    pub fn returned_token(&mut self, now: BootTime, took: Duration, t: Timing) {
        if self.quickest_return.is_some_and(|least| took > least + t.late_return()) {
            self.lost_at = Some(now);
        }
        self.quickest_return = Some(self.quickest_return.map_or(took, |least| took.min(least + t.round_trip_creep())));
    }

    /// On a slow path every token is sent again, though none is lost.
    pub fn owes_token(&mut self, now: BootTime, since: BootTime, t: Timing) {
        if self.quickest_return.is_some_and(|least| now > since + least + t.owed_return()) {
            self.lost_at = Some(now);
        }
    }

    /// A token lists both it and this node. That is an answer from the token's sender, and stands for one from
    /// any other member, unless this node is probing that one itself.
    pub fn listed(&mut self, now: BootTime, is_sender: bool, t: Timing) {
        if is_sender {
            self.answered_at = Some(now);
        }
        if is_sender || !self.is_being_probed(now, t) {
            self.trusted_at = now;
        }
    }

    /// It committed to the ring just installed, which makes a newcomer's path good until probes say otherwise.
    pub fn joined(&mut self, now: BootTime, newcomer: bool) {
        (self.trusted_at, self.shunned_until) = (now, BootTime(0));
        if newcomer {
            (self.good, self.answers, self.probed_at) = (true, u8::MAX, None);
        }
    }

    /// It left the ring, so it must prove its path anew.
    pub fn left(&mut self, now: BootTime, t: Timing, penalised: bool) {
        (self.good, self.answers, self.probed_at, self.quality_since) = (false, 0, None, now);
        self.drops.retain(|at| now < *at + t.drop_memory());
        self.drops.extend(penalised.then_some(now));
    }

    pub fn shun_until(&mut self, until: BootTime) {
        self.shunned_until = until;
    }

    /// This node was not listening for that long, so the peer's silence meanwhile means nothing.
    pub fn excuse(&mut self, now: BootTime, span: Duration) {
        let later = |at: BootTime| (at + span).min(now);
        (self.trusted_at, self.quality_since) = (later(self.trusted_at), later(self.quality_since));
        (self.probed_at, self.answered_at) = (self.probed_at.map(later), self.answered_at.map(later));
    }

    /// The last sign that it belongs in the ring.
    pub fn trusted_at(&self) -> BootTime {
        self.trusted_at
    }

    pub fn answered_within(&self, now: BootTime, span: Duration) -> bool {
        self.answered_at.is_some_and(|at| now < at + span)
    }

    pub fn has_kept_answering(&self, now: BootTime, t: Timing) -> bool {
        self.answered_within(now, t.lately()) && now >= self.resumed_at + t.lately()
    }

    pub fn is_good(&self) -> bool {
        self.good
    }

    pub fn is_reached(&self, now: BootTime, t: Timing) -> bool {
        self.good && self.answered_within(now, t.reach())
    }

    pub fn stays_poor(&self, now: BootTime, t: Timing) -> bool {
        !self.good && now >= self.quality_since + t.timeout
    }

    /// Whether the last probe, at least a round old, is unanswered.
    pub fn is_overdue(&self, now: BootTime, t: Timing) -> bool {
        self.probed_at.is_some_and(|at| now >= at + t.probe_patience() || self.answers & 1 == 0)
    }

    pub fn is_being_probed(&self, now: BootTime, t: Timing) -> bool {
        self.probed_at.is_some_and(|at| now < at + t.two_rounds())
    }

    pub fn has_failed_lately(&self) -> bool {
        self.answers.trailing_zeros() >= 3
    }

    pub fn is_shunned(&self, now: BootTime) -> bool {
        now < self.shunned_until
    }

    pub fn backs_off_until(&self, now: BootTime, t: Timing) -> Option<BootTime> {
        let recent = self.drops.iter().filter(|at| now < **at + t.drop_memory()).count();
        Some(self.quality_since + t.back_off(recent)?).filter(|until| now < *until)
    }
}
