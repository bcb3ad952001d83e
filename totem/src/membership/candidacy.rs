//! What this node remembers between choices of a ring, and when it chooses next.

use std::cmp::Reverse;
use std::time::Duration;

use super::wire::Score;
use crate::timing::Timing;
use crate::{BootTime, NodeId};

pub struct Candidacy {
    score: Score,
    choose_at: BootTime,
    /// Joiners that answer close together share one ring change: when the first answered, and when to stop waiting.
    joiners: Option<(BootTime, BootTime)>,
    /// Since when this node would make a better representative than the one that it has.
    better_since: Option<BootTime>,
    /// Until then any other candidate that passes goes before this node.
    doubted_until: BootTime,
    /// Until then any other candidate with as many votes does.
    unsteady_until: BootTime,
}

/// The score of a node that backs nobody.
pub fn no_score(me: NodeId) -> Score {
    let (passes, credible, steady, keeps_leader) = (false, false, false, false);
    Score { passes, credible, votes: 0, steady, members: 0, keeps_leader, incumbent: 0, candidate: Reverse(me) }
}

impl Candidacy {
    pub fn new(me: NodeId) -> Self {
        let (doubted_until, unsteady_until) = (BootTime(0), BootTime(0));
        let choose_at = BootTime::NEVER;
        Self { score: no_score(me), choose_at, joiners: None, better_since: None, doubted_until, unsteady_until }
    }

    pub fn score(&self) -> Score {
        self.score
    }

    pub fn deadline(&self) -> BootTime {
        self.choose_at.min(self.joiners.map_or(BootTime::NEVER, |(_, until)| until))
    }

    pub fn choose_by(&mut self, at: BootTime) {
        self.choose_at = self.choose_at.min(at);
    }

    pub fn begin_choice(&mut self, now: BootTime) {
        self.choose_at = BootTime::NEVER;
        self.joiners.take_if(|(_, until)| now >= *until);
    }

    pub fn end_choice(&mut self, score: Score, better_since: Option<BootTime>, again_at: BootTime) {
        (self.score, self.better_since, self.choose_at) = (score, better_since, again_at);
    }

    pub fn better_since(&self) -> Option<BootTime> {
        self.better_since
    }

    pub fn set_better_since(&mut self, since: Option<BootTime>) {
        self.better_since = since;
    }

    pub fn await_joiners(&mut self, now: BootTime, t: Timing, nodes: usize) {
        let (first, (for_next, for_all)) = (self.joiners.map_or(now, |(first, _)| first), t.joiner_waits(nodes));
        self.joiners = Some((first, (now + for_next).min(first + for_all)));
    }

    pub fn awaits_joiners(&self) -> bool {
        self.joiners.is_some()
    }

    pub fn note_doubted(&mut self, now: BootTime, t: Timing) {
        self.doubted_until = now + t.doubt();
    }

    pub fn note_unsteady(&mut self, now: BootTime, t: Timing) {
        self.unsteady_until = now + t.doubt();
    }

    pub fn is_credible(&self, now: BootTime) -> bool {
        now >= self.doubted_until
    }

    pub fn is_steady(&self, now: BootTime) -> bool {
        now >= self.unsteady_until
    }

    pub fn begin_ring(&mut self) {
        (self.better_since, self.doubted_until, self.unsteady_until) = (None, BootTime(0), BootTime(0));
    }

    pub fn excuse(&mut self, now: BootTime, span: Duration) {
        self.better_since = self.better_since.map(|since| (since + span).min(now));
    }
}
