//! What totem asks of the layer that knows the vote rules.

use std::fmt::Debug;

use minicbor::{Decode, Encode};

use crate::{BootTime, Incarnation, NodeId};

/// A value that travels in packets.
pub trait Wire: Clone + Debug + Encode<()> + for<'b> Decode<'b, ()> {}

impl<T: Clone + Debug + Encode<()> + for<'b> Decode<'b, ()>> Wire for T {}

/// One node of a ring that is planned or being formed.
#[derive(Debug)]
pub struct Ballot<'a, C> {
    pub id: NodeId,
    pub incarnation: Incarnation,
    pub witness: bool,
    /// Whether its disk covers the ring's sequence, so that a restart cannot make it forget its commitment.
    pub durable: bool,
    pub voter_state: &'a C,
}

#[derive(Clone, Debug, Default)]
pub struct Assessment {
    /// Nodes that do not belong in one ring with the assessing node. The rest is judged without them.
    pub refused: Vec<NodeId>,
    pub passes: bool,
    pub keeps_leader: bool,
    /// The judgement may change when something arrives that the policy has asked for.
    pub provisional: bool,
}

/// Ballots are sorted by id, and include this node's.
pub trait Policy: Debug {
    /// What each node says of itself in every probe, return and reply.
    type VoterState: Wire + PartialEq;
    /// The judgement of a ring, which every member gets with its install.
    type Verdict: Wire;
    type Message: Wire;

    fn voter_state(&self, now: BootTime) -> Self::VoterState;
    /// Called with every voter state that arrives from another node, in whatever order they do.
    fn hear(&mut self, now: BootTime, from: NodeId, voter_state: &Self::VoterState);
    /// Whether every two members of a ring must reach each other, witnesses aside.
    fn needs_full_mesh(&self) -> bool;
    fn weight(voter_state: &Self::VoterState) -> u32;
    fn assess(&mut self, now: BootTime, ballots: &[Ballot<'_, Self::VoterState>]) -> Assessment;
    fn choose_leader(&mut self, ballots: &[Ballot<'_, Self::VoterState>]) -> Option<NodeId>;
    /// `None` until the policy has what it needs.
    fn judge(&mut self, now: BootTime, ballots: &[Ballot<'_, Self::VoterState>]) -> Option<Self::Verdict>;
    /// The verdict without what the holder of this voter state knows already.
    fn abridge(&self, verdict: &Self::Verdict, voter_state: &Self::VoterState) -> Self::Verdict;
    /// The verdict with that put back; `None` if it was abridged for a voter state that is no longer this node's.
    fn complete(&self, verdict: Self::Verdict) -> Option<Self::Verdict>;
    fn passes(verdict: &Self::Verdict) -> bool;
    /// When nothing here will act as leader any longer, given that this node stops claiming now.
    fn resigned_by(&self, now: BootTime) -> BootTime;
}
