//! Who votes, with how many votes, under which options.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};
use totem::{NodeId, Terms, codec};

use crate::disk::DiskId;
use crate::threshold::Threshold;
use crate::{NodeSpec, Options, Settings, TieBreaker};

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Voter {
    #[n(0)]
    pub spec: NodeSpec,
    /// Out of the count until it is back, with the record on its disk.
    #[n(1)]
    pub suspended: bool,
}

impl Voter {
    pub fn votes(&self) -> u32 {
        if self.suspended { 0 } else { self.spec.votes }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct VoterSet {
    #[n(0)]
    pub options: Options,
    /// Without a node list, any node that has the key may join and vote.
    #[n(1)]
    pub listed: bool,
    #[n(2)]
    pub voters: BTreeMap<NodeId, Voter>,
    /// Expected votes that no known voter fills.
    #[n(3)]
    pub empty_seats: u32,
    #[n(4)]
    pub tie_breaker: Option<NodeId>,
    /// Each voter's disk, once it has stored the record. Until then its votes are expected, but nobody can cast them.
    #[cbor(n(5), skip_if = "codec::is_default")]
    pub disks: BTreeMap<NodeId, DiskId>,
}

impl VoterSet {
    /// What a file would found.
    pub fn seed(settings: &Settings) -> Self {
        let voters = settings.nodes.iter().map(|(id, spec)| (*id, Voter { spec: spec.clone(), suspended: false }));
        let mut voter_set = Self {
            options: settings.options.clone(),
            listed: settings.listed,
            voters: voters.collect(),
            empty_seats: 0,
            tie_breaker: None,
            disks: BTreeMap::new(),
        };
        voter_set.fit_seats_to_options();
        // Without a list, each half of a tie would take its own lowest node for the tie-breaker.
        if voter_set.listed {
            voter_set.place_tie_breaker(|_| true);
        }
        voter_set
    }

    pub fn settings(&self) -> Settings {
        let nodes = self.voters.iter().map(|(id, voter)| (*id, voter.spec.clone())).collect();
        Settings { options: self.options.clone(), listed: self.listed, nodes }
    }

    pub fn terms(&self) -> Terms {
        Terms::new(self.options.token_timeout, self.options.stop_grace)
    }

    pub fn fit_seats_to_options(&mut self) {
        self.empty_seats = self.options.expected_votes.unwrap_or(0).saturating_sub(self.named_votes());
    }

    /// Those of suspended voters too.
    pub fn named_votes(&self) -> u32 {
        self.voters.values().fold(0, |sum, voter| sum.saturating_add(voter.spec.votes))
    }

    pub fn expected_votes(&self) -> u32 {
        self.voters.values().fold(self.empty_seats, |sum, voter| sum.saturating_add(voter.votes()))
    }

    pub fn votes_of(&self, id: NodeId) -> u32 {
        self.voters.get(&id).map_or(0, Voter::votes)
    }

    pub fn is_two_node(&self) -> bool {
        self.options.two_node && self.options.tie_breaker.is_none() && self.voters.len() == 2
    }

    pub fn waits_for_all(&self) -> bool {
        let pair = if self.listed { self.voters.len() == 2 } else { self.voters.len() <= 2 };
        self.options.wait_for_all.unwrap_or(self.options.two_node && self.options.tie_breaker.is_none() && pair)
    }

    pub fn threshold(&self) -> Threshold {
        Threshold { expected: self.expected_votes(), two_node: self.is_two_node(), tie_breaker: self.tie_breaker }
    }

    /// Gives a node its votes, from the empty seats as far as they go.
    pub fn name(&mut self, id: NodeId, spec: NodeSpec) {
        self.empty_seats = self.empty_seats.saturating_sub(spec.votes);
        self.voters.insert(id, Voter { spec, suspended: false });
    }

    pub fn remove(&mut self, id: NodeId) {
        self.voters.remove(&id);
        self.disks.remove(&id);
    }

    pub fn bind(&mut self, id: NodeId, disk: DiskId) {
        if self.voters.contains_key(&id) {
            self.disks.insert(id, disk);
        }
    }

    pub fn binds(&self, id: NodeId, disk: DiskId) -> bool {
        self.disks.get(&id) == Some(&disk)
    }

    /// For a member of a ring, given the disks of those that its verdict found unbound.
    pub fn binds_member(&self, id: NodeId, unbound: &[(NodeId, DiskId)]) -> bool {
        match unbound.binary_search_by_key(&id, |(id, _)| *id) {
            Ok(at) => self.binds(id, unbound[at].1),
            Err(_) => self.disks.contains_key(&id),
        }
    }

    pub fn has_seat_for(&self, votes: u32) -> bool {
        self.voters.len() < totem::MAX_NODES && (!self.listed || self.empty_seats >= votes.max(1))
    }

    /// Moves the tie-breaker to the first choice among these voters. If there is none, it stays.
    pub fn place_tie_breaker(&mut self, among: impl Fn(NodeId) -> bool) {
        let fit = |id: &NodeId| self.votes_of(*id) > 0 && among(*id);
        let choice = match &self.options.tie_breaker {
            None => return self.tie_breaker = None,
            Some(TieBreaker::Lowest) => self.voters.keys().copied().find(fit),
            Some(TieBreaker::Highest) => self.voters.keys().copied().rfind(fit),
            Some(TieBreaker::List(ids)) => ids.iter().copied().find(fit),
        };
        self.tie_breaker = choice.or(self.tie_breaker.filter(|id| self.voters.contains_key(id)));
    }

    /// Whether the cluster would have a full node with a vote without this one.
    pub fn has_voter_besides(&self, id: NodeId) -> bool {
        self.voters.iter().any(|(other, voter)| *other != id && voter.spec.votes > 0 && !voter.spec.witness)
    }
}
