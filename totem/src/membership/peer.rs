//! What membership knows of one other node: how well it answers, and what it last said.

use std::time::Duration;

use super::wire::Standing;
use crate::{BootTime, Incarnation, NodeId};

/// Answers in a row that make a path count as reached.
const PROOF: u32 = 4;
/// Of the last eight probes: a path that answered this few is lost, and one that answered this many is reached.
const POOR: u32 = 2;
const GOOD: u32 = 6;
const FREE_DROPS: usize = 2;

pub struct Peer<C> {
    pub incarnation: Incarnation,
    pub standing: Option<Standing<C>>,
    /// A bit for each recent probe, set if it was answered.
    answers: u8,
    /// When the oldest unanswered probe went.
    probed_at: Option<BootTime>,
    pub answered_at: Option<BootTime>,
    /// When it last answered after half a timeout of silence.
    resumed_at: BootTime,
    /// When the path last became good or poor.
    quality_since: BootTime,
    good: bool,
    /// The last sign that it belongs in the ring: its answer or, while it is not probed, its place in a token.
    pub trusted_at: BootTime,
    /// It is looking for a ring, so it is probed until then.
    pub seeking_until: BootTime,
    /// When a token or a probe, or its answer, was last lost.
    lost_at: Option<BootTime>,
    /// About the least time that it has lately taken to return a token.
    quickest_return: Option<Duration>,
    /// It has given up every attempt that is numbered below this.
    pub first_live_attempt: u64,
    pub stopped_at: Option<BootTime>,
    /// It held the ring up, and is left out until then.
    pub shunned_until: BootTime,
    /// When it dropped out of quorate rings lately.
    drops: Vec<BootTime>,
    pub hears_multicast: bool,
    pub unreached: Vec<NodeId>,
}

impl<C> Peer<C> {
    pub fn new(incarnation: Incarnation) -> Self {
        Self {
            incarnation,
            standing: None,
            answers: 0,
            probed_at: None,
            answered_at: None,
            resumed_at: BootTime(0),
            quality_since: BootTime(0),
            good: false,
            trusted_at: BootTime(0),
            seeking_until: BootTime(0),
            lost_at: None,
            quickest_return: None,
            first_live_attempt: 0,
            stopped_at: None,
            shunned_until: BootTime(0),
            drops: Vec::new(),
            hears_multicast: true,
            unreached: Vec::new(),
        }
    }

    pub fn probed(&mut self, now: BootTime, timeout: Duration) {
        match self.probed_at {
            // Repeats within one round are one probe.
            Some(at) if now < at + timeout / 12 => return,
            Some(at) => {
                self.lost_at = self.lost_at.max(Some(at));
                self.count(now, false);
            }
            None => {}
        }
        self.probed_at = Some(now);
    }

    /// True if it was the first answer to a probe, as opposed to a copy from another link.
    pub fn answered(&mut self, now: BootTime, probe_age: Duration, timeout: Duration) -> bool {
        // An answer that was long on its way shows only that the peer was there then.
        let shown = if probe_age < timeout / 8 { now } else { now - probe_age };
        if !self.answered_within(now, timeout) {
            self.quality_since = now;
        }
        if !self.answered_within(now, timeout / 2) {
            self.resumed_at = now;
        }
        (self.answered_at, self.trusted_at) = (Some(now), self.trusted_at.max(shown));
        let awaited = self.probed_at.take().is_some();
        if awaited {
            self.count(now, true);
        }
        awaited
    }

    pub fn returned_token(&mut self, now: BootTime, took: Duration, timeout: Duration) {
        // So late, it is the answer to a resend.
        if self.quickest_return.is_some_and(|least| took > least + timeout / 40) {
            self.lost_at = Some(now);
        }
        // It creeps up, so as to follow a path that has become slower.
        self.quickest_return = Some(self.quickest_return.map_or(took, |least| took.min(least + timeout / 500)));
    }

    /// On a slow path every token is sent again, though none is lost.
    pub fn owes_token(&mut self, now: BootTime, since: BootTime, timeout: Duration) {
        if now > since + self.quickest_return.unwrap_or_default() + timeout / 120 {
            self.lost_at = Some(now);
        }
    }

    pub fn has_lost_within(&self, now: BootTime, span: Duration) -> bool {
        self.lost_at.is_some_and(|at| now < at + span)
    }

    fn count(&mut self, now: BootTime, answered: bool) {
        self.answers = self.answers << 1 | u8::from(answered);
        let ones = self.answers.count_ones();
        let good = if self.good { ones > POOR } else { ones >= GOOD || self.answers.trailing_ones() >= PROOF };
        if good != self.good {
            (self.good, self.quality_since) = (good, now);
        }
    }

    /// It committed to the ring just installed, which vouches for a newcomer until probes say otherwise.
    pub fn joined(&mut self, now: BootTime, newcomer: bool) {
        (self.trusted_at, self.shunned_until) = (now, BootTime(0));
        if newcomer {
            (self.good, self.answers, self.probed_at) = (true, u8::MAX, None);
        }
    }

    /// It left the ring, so it must prove its path anew.
    pub fn left(&mut self, now: BootTime, timeout: Duration, penalised: bool) {
        (self.good, self.answers, self.probed_at, self.quality_since) = (false, 0, None, now);
        self.drops.retain(|at| now < *at + timeout * 60);
        if penalised {
            self.drops.push(now);
        }
    }

    pub fn answered_within(&self, now: BootTime, span: Duration) -> bool {
        self.answered_at.is_some_and(|at| now < at + span)
    }

    pub fn has_kept_answering(&self, now: BootTime, timeout: Duration) -> bool {
        self.answered_within(now, timeout / 2) && now >= self.resumed_at + timeout / 2
    }

    /// Whether it answered most recent probes.
    pub fn is_reached(&self, now: BootTime, timeout: Duration) -> bool {
        self.good && self.stopped_at.is_none() && self.answered_within(now, timeout * 7 / 10)
    }

    pub fn is_proving(&self) -> bool {
        !self.good && self.stopped_at.is_none()
    }

    /// Whether the last probe, at least a round old, is unanswered.
    pub fn is_overdue(&self, now: BootTime, timeout: Duration) -> bool {
        self.probed_at.is_some_and(|at| now >= at + timeout / 12 || self.answers & 1 == 0)
    }

    pub fn is_being_probed(&self, now: BootTime, timeout: Duration) -> bool {
        self.probed_at.is_some_and(|at| now < at + timeout / 4)
    }

    pub fn has_failed_lately(&self) -> bool {
        self.answers.trailing_zeros() >= 3
    }

    pub fn is_poor_for(&self, now: BootTime, span: Duration) -> bool {
        !self.good && now >= self.quality_since + span
    }

    /// A node that keeps dropping out must first stay reached for 2, 4, then 8 timeouts.
    pub fn backs_off_until(&self, now: BootTime, timeout: Duration) -> Option<BootTime> {
        let recent = self.drops.iter().filter(|at| now < **at + timeout * 60).count();
        let excess = recent.checked_sub(FREE_DROPS).filter(|excess| *excess > 0)?;
        Some(self.quality_since + timeout * (1 << excess.min(3))).filter(|until| now < *until)
    }

    /// This node was not listening for that long, so the peer's silence meanwhile means nothing.
    pub fn excuse(&mut self, now: BootTime, span: Duration) {
        self.trusted_at = (self.trusted_at + span).min(now);
        self.quality_since = (self.quality_since + span).min(now);
        self.probed_at = self.probed_at.map(|at| (at + span).min(now));
        self.answered_at = self.answered_at.map(|at| (at + span).min(now));
    }
}
