//! Whether this node has quorum, and until when.

use std::sync::Arc;
use std::time::Duration;

use totem::{BootTime, Held, Ring, Terms};

use super::{Node, Phase};
use crate::card::Verdict;
use crate::record::Stamp;
use crate::rules::Rules;
use crate::tally::Tally;
use crate::{Lease, Obstacle, Status};

/// The installed ring, as the vote rules see it.
pub struct View {
    pub ring: Arc<Ring>,
    entered_at: BootTime,
    pub verdict: Verdict,
    /// In a ring that passes, the ring's; otherwise this node's own.
    pub rules: Rules,
    tally: Tally,
    /// Expected votes, total votes and quorum.
    figures: (u32, u32, u32),
    /// Whether the ring and the rules let this node report quorum, given promises enough.
    entitled: bool,
    passes_alone: bool,
    pub lease: Held,
    held: Vec<Held>,
    held_revision: u64,
    /// The latest times that holders of quorum, and of leadership, were ever given to stop by.
    pub quorum_stop_by: BootTime,
    leader_stop_by: BootTime,
}

impl View {
    pub fn at_start(rules: &Rules, ring: &Arc<Ring>, now: BootTime, horizon: Terms) -> Self {
        let source = ring.id.representative;
        let obstacle = Some(rules.tally(ring.ids()).shortfall(|_| true).unwrap_or(Obstacle::Forming));
        // Holders may have outlived an earlier run.
        let stop_by = now + horizon.binds_for();
        Self {
            ring: ring.clone(),
            entered_at: now,
            verdict: Verdict {
                obstacle,
                source,
                stamp: Stamp::default(),
                refused: Vec::new(),
                rules: None,
                stateless: Vec::new(),
                claimed_votes: 0,
            },
            rules: rules.clone(),
            tally: Tally::default(),
            figures: (0, 0, 0),
            entitled: false,
            passes_alone: false,
            lease: Held::default(),
            held: Vec::new(),
            held_revision: 0,
            quorum_stop_by: stop_by,
            leader_stop_by: stop_by,
        }
    }

    pub fn enter(&mut self, now: BootTime, ring: &Arc<Ring>, verdict: Verdict, rules: Rules) {
        (self.ring, self.entered_at, self.verdict, self.rules) = (ring.clone(), now, verdict, rules);
    }

    /// A node that has just joined gets its lease from the ring's first three tokens.
    pub fn awaits_first_lease(&self, now: BootTime, timeout: Duration) -> bool {
        self.lease.until <= self.entered_at && now < self.entered_at + timeout / 2
    }

    pub fn passes(&self) -> bool {
        self.verdict.obstacle.is_none()
    }
}

impl Node {
    /// Whether this node's record is the one that its ring works on.
    pub(super) fn has_adopted(&self) -> bool {
        self.view.passes() && self.electorate.replica.stamp().is_of(self.view.ring.id)
    }

    /// False in a ring that fails, and for one node of a `two_node` pair.
    pub(super) fn can_commit(&self) -> bool {
        self.view.passes() && self.view.tally.commits(|_| true)
    }

    pub(super) fn refresh_view(&mut self, now: BootTime) {
        if self.has_adopted() || !self.view.passes() {
            self.view.rules = self.electorate.rules().clone();
        }
        let view = &mut self.view;
        let (rules, roll) = (&view.rules, &view.rules.roll);
        let named: u32 = view.ring.ids().map(|id| roll.votes_of(id)).fold(0, u32::saturating_add);
        let total = if rules.founded || roll.listed { named } else { named.max(view.verdict.claimed_votes) };
        view.figures = (roll.expected_votes(), total, roll.bar().quorum());
        view.tally = rules.tally(view.ring.ids());
        // A lone `two_node` founder can commit nothing, and has waived what the wait is for.
        let lone_founder = roll.is_two_node() && (view.ring.members.len() == 1 || view.entitled);
        view.entitled = view.passes() && (rules.founded || lone_founder) && rules.counts_on(self.config.id);
        view.passes_alone = view.passes() && view.tally.passes(|at| view.ring.members[at].id == self.config.id);
        (view.lease, view.held_revision) = (Held::default(), 0);
        self.refresh_lease(now);
    }

    /// True if the lease moved.
    pub(super) fn refresh_lease(&mut self, now: BootTime) -> bool {
        let (before, view) = (self.view.lease, &mut self.view);
        let (revision, timeout) = (self.totem.held_revision(), self.totem.timeout());
        if view.passes_alone {
            // It needs nobody's promise, but its clients must still notice if it freezes.
            if view.lease.until < now + timeout * 17 / 20 {
                view.lease = Held { until: now + timeout, stop_by: now + timeout + view.rules.roll.options.stop_grace };
            }
        } else if view.passes() && view.held_revision != revision && view.ring.id == self.totem.ring().id {
            view.held_revision = revision;
            view.held.clear();
            view.held.extend(self.totem.held());
            // Most returns of a round move nothing, which is quicker to see than the lease is to find.
            let (held, until) = (&view.held, before.until);
            if !view.tally.passes(|at| held[at].until >= until) || view.tally.passes(|at| held[at].until > until) {
                view.lease = view.tally.lease(held);
            }
        }
        self.totem.set_lease(self.view.lease.until);

        if let Some(lease) = self.lease(now) {
            let view = &mut self.view;
            view.quorum_stop_by = view.quorum_stop_by.max(view.lease.stop_by);
            if lease.leader == Some(self.config.id) {
                view.leader_stop_by = view.leader_stop_by.max(view.lease.stop_by);
            }
        }
        self.electorate.leader_holders_stop_by =
            if self.holders.of_leadership { self.view.leader_stop_by } else { BootTime(0) };
        self.view.lease != before
    }

    pub(super) fn is_quorate(&self, now: BootTime) -> bool {
        self.view.entitled
            && now < self.view.lease.until
            && matches!(self.phase, Phase::Running | Phase::HandingOn { .. })
    }

    fn lease(&self, now: BootTime) -> Option<Lease> {
        let View { lease, ring, .. } = &self.view;
        self.is_quorate(now).then(|| Lease {
            until: lease.until,
            grace: lease.stop_by - lease.until,
            leader: ring.leader.filter(|_| !self.totem.has_resigned()),
            term: ring.id.seq.0,
        })
    }

    pub fn status(&self, now: BootTime) -> Status {
        let (expected_votes, total_votes, quorum) = self.view.figures;
        let (node_id, ring) = (self.config.id, self.view.ring.clone());
        Status { node_id, ring, expected_votes, total_votes, quorum, lease: self.lease(now) }
    }
}
