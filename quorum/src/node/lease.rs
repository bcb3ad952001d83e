//! Until when the promises that this node holds give it quorum, and by when its holders will have stopped.

use std::time::Duration;

use totem::{BootTime, Held, Totem};

use super::situation::Situation;
use super::view::RingView;
use crate::electorate::Electorate;
use crate::voter_set::VoterSet;
use crate::{Claim, Holders, Lease, timing};

pub struct LeaseTracker {
    lease: Held,
    /// Each member's promise, by position, as of that revision.
    promises: Vec<Held>,
    promises_revision: u64,
    holders: Holders,
    /// The latest times that holders of quorum, and of leadership, were ever given to stop by.
    quorum_stop_by: BootTime,
    leader_stop_by: BootTime,
}

impl LeaseTracker {
    /// Holders may have outlived an earlier run, until `stop_by`.
    pub fn new(stop_by: BootTime) -> Self {
        Self {
            lease: Held::default(),
            promises: Vec::new(),
            promises_revision: 0,
            holders: Holders::default(),
            quorum_stop_by: stop_by,
            leader_stop_by: stop_by,
        }
    }

    /// The votes count otherwise now, so the lease must be found anew.
    pub fn forget(&mut self) {
        (self.lease, self.promises_revision) = (Held::default(), 0);
    }

    /// True if the lease moved. `serving` is false once this node has withdrawn from its clients.
    pub fn refresh(&mut self, now: BootTime, view: &RingView, totem: &Totem<Electorate>, serving: bool) -> bool {
        let (before, revision, timeout) = (self.lease, totem.held_revision(), totem.timeout());
        if view.passes_alone() {
            // It needs nobody's promise, but its clients must still notice if it freezes.
            if before.until < now + timing::lone_lease_renewal(timeout) {
                let until = now + timeout;
                self.lease = Held { until, stop_by: until + view.rules().voter_set.options.stop_grace };
            }
        } else if view.passes() && self.promises_revision != revision && view.ring().id == totem.ring().id {
            self.promises_revision = revision;
            self.promises.clear();
            self.promises.extend(totem.held());
            // Most returns of a round move nothing, which is quicker to see than the lease is to find.
            let (held, tally, until) = (&self.promises, view.tally(), before.until);
            if !tally.passes(|at| held[at].until >= until) || tally.passes(|at| held[at].until > until) {
                self.lease = tally.lease(held);
            }
        }
        if serving && self.runs(now, view) {
            self.quorum_stop_by = self.quorum_stop_by.max(self.lease.stop_by);
            if self.for_clients(view, totem, None).leader == Some(view.me()) {
                self.leader_stop_by = self.leader_stop_by.max(self.lease.stop_by);
            }
        }
        self.lease != before
    }

    pub fn until(&self) -> BootTime {
        self.lease.until
    }

    pub fn runs(&self, now: BootTime, view: &RingView) -> bool {
        view.is_entitled() && now < self.lease.until
    }

    /// What clients are told while this node is quorate.
    pub fn for_clients(&self, view: &RingView, totem: &Totem<Electorate>, giving_up: Option<Claim>) -> Lease {
        Lease {
            giving_up,
            until: self.lease.until,
            grace: self.lease.stop_by - self.lease.until,
            leader: view.ring().leader.filter(|_| !totem.has_resigned()),
            term: view.rules().term(view.ring().id.seq),
        }
    }

    /// Whether this node has only just joined its ring, and has had no lease from it yet.
    pub fn is_awaited(&self, now: BootTime, view: &RingView, timeout: Duration) -> bool {
        self.lease.until <= view.entered_at() && now < view.entered_at() + timing::first_lease(timeout)
    }

    pub fn set_holders(&mut self, holders: Holders) {
        self.holders = holders;
    }

    pub fn holders(&self) -> Holders {
        self.holders
    }

    /// When all local holders will have stopped, at the latest.
    pub fn holders_stop_by(&self) -> BootTime {
        if self.holders != Holders::default() { self.quorum_stop_by } else { BootTime(0) }
    }

    pub fn leader_holders_stop_by(&self) -> BootTime {
        if self.holders.of_leadership.is_some() { self.leader_stop_by } else { BootTime(0) }
    }
}

/// Whether the promises that this node holds pass that voter set, with time to spare.
pub fn would_survive(voter_set: &VoterSet, situation: Situation, view: &RingView, totem: &Totem<Electorate>) -> bool {
    // A node that was removed is about to end for good, so no voter set may come to need it.
    if voter_set.votes_of(view.me()) > 0 && situation.removed {
        return false;
    }
    let held: Vec<Held> = totem.held().collect();
    let needed_until = situation.now + timing::lease_check_margin(situation.timeout);
    view.tally_of([voter_set]).passes(|at| held[at].until > needed_until)
}
