//! The installed ring, as the vote rules see it.

use std::sync::Arc;

use totem::{BootTime, NodeId, Ring, Route};

use super::outbox::Outbox;
use crate::electorate::Electorate;
use crate::message::{Edit, RingMessage};
use crate::replica::Replica;
use crate::rules::Rules;
use crate::tally::Tally;
use crate::version::RecordVersion;
use crate::voter_set::VoterSet;
use crate::voter_state::Verdict;
use crate::{Lease, Obstacle, Refusal, Status, edit};

pub struct RingView {
    me: NodeId,
    ring: Arc<Ring>,
    entered_at: BootTime,
    verdict: Verdict,
    rules: Rules,
    /// This host may have been reverted to an earlier moment of the ring, and so lack committed entries.
    in_doubt: bool,
    count: Count,
}

/// What follows from the ring and the rules.
#[derive(Default)]
struct Count {
    tally: Tally,
    expected_votes: u32,
    total_votes: u32,
    quorum: u32,
    entitled: bool,
    passes_alone: bool,
    can_commit: bool,
}

impl RingView {
    /// The ring of one in which every run begins.
    pub fn at_start(now: BootTime, ring: &Arc<Ring>, rules: &Rules) -> Self {
        let me = ring.id.representative;
        let verdict = Verdict {
            obstacle: Some(Obstacle::Forming),
            source: me,
            version: RecordVersion::default(),
            refused: Vec::new(),
            rules: None,
            stateless: Vec::new(),
            claimed_votes: 0,
            unbound: Vec::new(),
            newcomers: Vec::new(),
            ready: Vec::new(),
        };
        Self {
            me,
            ring: ring.clone(),
            entered_at: now,
            verdict,
            rules: rules.clone(),
            in_doubt: false,
            count: Count::default(),
        }
    }

    /// `recount` must follow.
    pub fn enter(&mut self, now: BootTime, ring: &Arc<Ring>, mut verdict: Verdict, own_rules: &Rules) {
        self.rules = verdict.rules.take().and_then(|whole| whole.apply([])).unwrap_or_else(|| own_rules.clone());
        if verdict.refused.contains(&self.me) {
            verdict.obstacle = Some(Obstacle::NotListed);
        }
        (self.ring, self.entered_at, self.verdict) = (ring.clone(), now, verdict);
        self.in_doubt = false;
    }

    /// No quorum until the next ring. `recount` must follow.
    pub fn doubt(&mut self) {
        self.in_doubt = true;
    }

    /// To be called when the ring or this node's rules have changed.
    pub fn recount(&mut self, electorate: &Electorate) {
        if self.is_adopted_by(&electorate.replica) || !self.passes() {
            self.rules = electorate.rules().clone();
        }
        let (ring, rules, voter_set) = (&self.ring, &self.rules, &self.rules.voter_set);
        let named: u32 = ring.ids().map(|id| voter_set.votes_of(id)).fold(0, u32::saturating_add);
        let tally = self.tally_of(rules.voter_sets());
        // A later ring that finds no host on this voter's bound disk must be able to tell that it may have a lease.
        let known = rules.departing.contains(&self.me) || self.is_bound(self.me);
        // A lone `two_node` founder can commit nothing, and has waived what the wait is for.
        let lone_founder = voter_set.is_two_node() && (ring.members.len() == 1 || self.count.entitled);
        // Until a force has committed, its members may yet go back to the old record, and to lower terms. A node
        // that has both quorum and the forced record, as the survivor of a pair does, keeps its quorum.
        let replica = &electorate.replica;
        let known_epoch = if self.count.entitled { replica.version().epoch } else { replica.committed_epoch() };
        let force_stands = known_epoch >= replica.version().epoch.max(self.verdict.version.epoch);
        self.count = Count {
            expected_votes: voter_set.expected_votes(),
            total_votes: if rules.founded || voter_set.listed { named } else { named.max(self.verdict.claimed_votes) },
            quorum: voter_set.threshold().quorum(),
            entitled: self.passes() && (rules.founded || lone_founder) && known && force_stands && !self.in_doubt,
            passes_alone: self.passes() && tally.passes(|at| ring.members[at].id == self.me),
            can_commit: self.passes() && tally.commits(|_| true),
            tally,
        };
        // The ring may have failed by a corosync.conf, whose figures corosync's tools then expect.
        if let (Some(_), Some(Obstacle::TooFewVotes { have, need, expected })) =
            (electorate.governing, &self.verdict.obstacle)
        {
            (self.count.total_votes, self.count.quorum, self.count.expected_votes) = (*have, *need, *expected);
        }
    }

    pub fn me(&self) -> NodeId {
        self.me
    }

    pub fn ring(&self) -> &Arc<Ring> {
        &self.ring
    }

    pub fn entered_at(&self) -> BootTime {
        self.entered_at
    }

    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    /// In a ring that passes, the ring's; otherwise this node's own.
    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    pub fn tally(&self) -> &Tally {
        &self.count.tally
    }

    /// This ring's members under other voter sets.
    pub fn tally_of<'a>(&self, voter_sets: impl IntoIterator<Item = &'a VoterSet>) -> Tally {
        Tally::new(voter_sets, self.ring.ids(), &self.verdict.unbound)
    }

    /// Whether that member is a voter, on the disk that the record binds.
    pub fn is_bound(&self, id: NodeId) -> bool {
        self.rules.voter_set.binds_member(id, &self.verdict.unbound)
    }

    /// Whether only an edited corosync.conf admits that member so far.
    pub fn is_newcomer(&self, id: NodeId) -> bool {
        self.verdict.newcomers.contains(&id) && !self.rules.counts_on(id)
    }

    /// Whether the ring was judged to have the votes for quorum.
    pub fn passes(&self) -> bool {
        self.verdict.obstacle.is_none()
    }

    /// Whether this node's votes suffice by themselves.
    pub fn passes_alone(&self) -> bool {
        self.count.passes_alone
    }

    /// Whether the ring and the rules let this node report quorum, given promises enough.
    pub fn is_entitled(&self) -> bool {
        self.count.entitled
    }

    /// False in a ring that fails, and for one node of a `two_node` pair.
    pub fn can_commit(&self) -> bool {
        self.count.can_commit
    }

    /// Whether that copy of the record is the one that this ring works on.
    pub fn is_adopted_by(&self, replica: &Replica) -> bool {
        self.passes() && replica.version().is_of(self.ring.id)
    }

    /// Whether a member other than that one could lead.
    pub fn has_successor_to(&self, leader: NodeId) -> bool {
        self.ring
            .members
            .iter()
            .any(|it| it.id != leader && !it.witness && self.rules.voter_set.voters.contains_key(&it.id))
    }

    /// Where to send a message for that member. Only the representative is sure to reach them all.
    pub fn next_hop(&self, to: NodeId) -> NodeId {
        let representative = self.ring.id.representative;
        if to == self.me || self.me == representative { to } else { representative }
    }

    /// On the representative, passes on a message for another member.
    pub fn relay(&self, to: NodeId, message: RingMessage, outbox: &mut Outbox) {
        if self.me == self.ring.id.representative && self.ring.contains(to) {
            outbox.send_in_ring(self.ring.id, vec![to], Route::AllLinks, message);
        }
    }

    /// The voters after that edit, or why this ring must refuse it.
    pub fn edited_voter_set(&self, edit: &Edit) -> Result<VoterSet, Refusal> {
        let counts = |id: &NodeId| !self.rules.removed.contains(id) && !self.is_newcomer(*id);
        let present: Vec<NodeId> = self.ring.ids().filter(counts).collect();
        edit::apply(&self.rules.voter_set, edit, &present)
    }

    pub fn status(&self, lease: Option<Lease>) -> Status {
        let Count { expected_votes, total_votes, quorum, .. } = self.count;
        Status { node_id: self.me, ring: self.ring.clone(), expected_votes, total_votes, quorum, lease }
    }
}
