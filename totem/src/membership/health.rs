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
pub fn is_self_lossy<'a>(now: BootTime, t: Timing, paths: impl Iterator<Item = &'a Health> + Clone) -> bool {
    // Counted from when the first member fell silent, so that the answer stands until the next ring has formed.
    let since = paths.clone().map(|path| path.trusted_at).fold(now, BootTime::min) - t.loss_memory();
    let answering = paths.filter(|path| path.answered_within(now, t.reach()));
    answering.clone().filter(|path| path.lost_at > Some(since)).count() * 2 > answering.count()
}

#[derive(Default)]
pub struct Health {
    /// A bit for each recent probe, set if it was answered.
    answers: u8,
    /// When the oldest unanswered probe went.
    probed_at: Option<BootTime>,
    /// When the first of the probes went that it has failed to answer in a row.
    failing_since: Option<BootTime>,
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
    /// The least round trips of this period and of the one before, and when this one ends.
    least_round_trips: ([Option<Duration>; 2], BootTime),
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
        self.failing_since.get_or_insert(now);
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
        self.failing_since = None;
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

    pub fn note_round_trip(&mut self, now: BootTime, took: Duration, t: Timing) {
        let ([current, previous], ends_at) = &mut self.least_round_trips;
        if now >= *ends_at {
            (*previous, *ends_at) = (current.take(), now + t.round_trip_memory());
        }
        *current = Some(current.map_or(took, |least| least.min(took)));
    }

    pub fn least_round_trip(&self) -> Option<Duration> {
        self.least_round_trips.0.into_iter().flatten().min()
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
        self.failing_since = self.failing_since.map(later);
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

    /// Whether every probe has gone unanswered for that long.
    pub fn has_failed_for(&self, now: BootTime, span: Duration) -> bool {
        self.failing_since.is_some_and(|since| now >= since + span)
    }

    pub fn is_being_probed(&self, now: BootTime, t: Timing) -> bool {
        self.probed_at.is_some_and(|at| now < at + t.two_rounds())
    }

    pub fn lost_at(&self) -> Option<BootTime> {
        self.lost_at
    }

    pub fn is_shunned(&self, now: BootTime) -> bool {
        now < self.shunned_until
    }

    pub fn backs_off_until(&self, now: BootTime, t: Timing) -> Option<BootTime> {
        let recent = self.drops.iter().filter(|at| now < **at + t.drop_memory()).count();
        Some(self.quality_since + t.back_off(recent)?).filter(|until| now < *until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::membership::tests::{T, TIMING, at};

    /// After a probe in each round: `+` is answered and `-` is not. Also returns when the last round ends.
    fn probed(rounds: &str) -> (Health, BootTime) {
        let mut health = Health::default();
        for (round, outcome) in (0..).zip(rounds.chars()) {
            health.probed(at(100 * round), TIMING);
            if outcome == '+' {
                health.answered(at(100 * round + 1), Duration::from_millis(1), TIMING);
            }
        }
        let end = at(100 * rounds.len() as u64);
        health.probed(end, TIMING);
        (health, end)
    }

    #[test]
    fn a_path_is_reached_by_its_last_eight_probes() {
        for (rounds, reached) in [
            ("+++", false),
            ("++++", true),
            ("+++-+++", true),
            ("++-++-+", false),
            ("++++-----", true),
            ("++++---+--+-", false),
            ("++++------+++", false),
        ] {
            let (health, now) = probed(rounds);
            assert_eq!(health.is_reached(now, TIMING), reached, "{rounds}");
        }
    }

    #[test]
    fn this_node_is_the_lossy_one_if_most_paths_that_answer_lose_packets() {
        let (clean, lossy, cut) = ("++++++++++", "++++-+++++", "++--------");
        for (paths, is_lossy) in [
            (vec![], false),
            (vec![lossy], true),
            (vec![lossy, clean], false),
            (vec![lossy, lossy, clean], true),
            (vec![cut, cut, clean], false),
            (vec![cut, cut, lossy], true),
        ] {
            let health: Vec<Health> = paths.iter().map(|rounds| probed(rounds).0).collect();
            assert_eq!(is_self_lossy(at(1000), TIMING, health.iter()), is_lossy, "{paths:?}");
        }
        let ((old_loss, now), (silent, _)) = (probed(&format!("-{}", "+".repeat(30))), probed(cut));
        assert!(!is_self_lossy(now, TIMING, [&old_loss].into_iter()), "an old loss is forgotten");
        assert!(is_self_lossy(now, TIMING, [&old_loss, &silent].into_iter()), "but not while a member stays silent");
    }

    #[test]
    fn a_token_is_lost_only_if_its_path_is_known_to_be_quicker() {
        for (usual, owed_for, lost) in
            [(None, 35, false), (Some(1), 35, true), (Some(60), 35, false), (Some(60), 70, true)]
        {
            let (mut health, now) = probed("++++");
            usual.into_iter().for_each(|took| health.returned_token(now, Duration::from_millis(took), TIMING));
            health.owes_token(now + Duration::from_millis(owed_for), now, TIMING);
            assert_eq!(health.lost_at.is_some(), lost, "usually {usual:?} ms, now {owed_for} ms");
        }
    }

    #[test]
    fn a_token_that_lists_this_node_is_an_answer_from_its_sender() {
        for is_sender in [true, false] {
            let (mut health, now) = probed("++++----------");
            health.listed(now, is_sender, TIMING);
            assert_eq!(health.answered_within(now, TIMING.reach()), is_sender);
        }
    }

    #[test]
    fn repeated_drops_cost_a_growing_wait() {
        for (drops, timeouts) in [(2, None), (3, Some(2)), (4, Some(4)), (5, Some(8)), (9, Some(8))] {
            let mut health = Health::default();
            (0..drops).for_each(|_| health.left(at(0), TIMING, true));
            assert_eq!(health.backs_off_until(at(0), TIMING), timeouts.map(|count| at(0) + T * count), "{drops} drops");
        }
    }

    #[test]
    fn a_stall_of_this_node_counts_against_nobody() {
        let (mut health, now) = probed("++++");
        health.excuse(now + 5 * T, 5 * T);
        assert!(health.is_reached(now + 5 * T, TIMING) && health.trusted_at() > now + 4 * T);
    }
}
