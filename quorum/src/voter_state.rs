//! What a node says of itself to those who may judge a ring with it, and the verdict that comes back.

use minicbor::{Decode, Encode};
use totem::{NodeId, codec};

use crate::Obstacle;
use crate::amendment::Amendment;
use crate::disk::DiskId;
use crate::lineage::Point;
use crate::threshold::Threshold;
use crate::version::RecordVersion;

/// A file with more gaps among its ids is told by its first ids, and by the sum of its votes.
pub const MAX_RUNS: usize = 16;

pub type Ballot<'a> = totem::Ballot<'a, VoterState>;

pub fn claimed_votes(ballots: &[&Ballot<'_>]) -> u32 {
    ballots.iter().fold(0, |sum, ballot| sum.saturating_add(ballot.voter_state.votes))
}

pub fn is_present(ballots: &[&Ballot<'_>], id: NodeId) -> bool {
    ballots.binary_search_by_key(&id, |ballot| ballot.id).is_ok()
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct VoterState {
    /// 0 without a record.
    #[n(0)]
    pub cluster: u64,
    #[n(1)]
    pub founded: bool,
    #[n(2)]
    pub version: RecordVersion,
    /// The fingerprint of its record's rules, or else of its file's.
    #[n(3)]
    pub rules: u64,
    /// The mark of the last use of force that its record knows.
    #[n(4)]
    pub fork: u64,
    #[n(5)]
    pub votes: u32,
    /// Set until its record is founded.
    #[n(6)]
    pub file: Option<FileTerms>,
    /// It has just started, and may have forgotten promises.
    #[n(7)]
    pub in_restart_wait: bool,
    /// It has been quorate since it started, or was told not to wait for all.
    #[n(8)]
    pub unblocked: bool,
    #[n(9)]
    pub stopping: bool,
    /// The term and leader of the last quorate ring that it was in.
    #[n(10)]
    pub leader: Option<(u64, NodeId)>,
    /// A leader that is to step down.
    #[n(11)]
    pub deposes: Option<NodeId>,
    #[n(12)]
    pub disk: DiskId,
    /// The highest of its record's high-water marks.
    #[n(13)]
    pub high_water: RecordVersion,
    /// It has not yet listened for long enough to know that no cluster calls it.
    #[n(14)]
    pub listening: bool,
    /// The newest founded record that it has heard of from a node that its own record does not name, and from whom.
    #[n(15)]
    pub hears: Option<(RecordVersion, NodeId)>,
    /// The nodes in its file that no founded record of its own knows.
    #[n(16)]
    pub unrecorded: Vec<IdRun>,
    /// The feature level that it understands, and the one that its record needs.
    #[n(17)]
    pub feature_level: u32,
    #[n(18)]
    pub needed_level: u32,
    /// Set if a corosync.conf governs it.
    #[n(19)]
    pub governing: Option<FileState>,
}

/// What a host that a corosync.conf governs says in addition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct FileState {
    /// The fingerprint of the file that it runs with.
    #[n(0)]
    pub settings: u64,
    /// Its votes by that file.
    #[n(1)]
    pub votes: u32,
    /// What the file demands, until the host has been in a ring that passed.
    #[n(2)]
    pub demands: Option<FileTerms>,
    /// It runs with an edit that its record lacks.
    #[n(3)]
    pub edited: bool,
    /// It wants that edit forced.
    #[n(4)]
    pub insists: bool,
    /// Its ring cannot commit, it has listened, and it hears nobody else who may have quorum.
    #[n(5)]
    pub may_force: bool,
    /// It is at work in a ring that can commit.
    #[n(6)]
    pub commits: bool,
    #[cbor(n(7), skip_if = "codec::is_default")]
    pub last_write: Point,
}

/// A member that said `may_force`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Ready {
    #[n(0)]
    pub id: NodeId,
    #[n(1)]
    pub settings: u64,
    #[n(2)]
    pub insists: bool,
}

impl Ready {
    pub fn of(ballot: &Ballot<'_>) -> Option<Self> {
        let FileState { settings, insists, .. } = ballot.voter_state.governing.filter(|file| file.may_force)?;
        Some(Self { id: ballot.id, settings, insists })
    }
}

/// Consecutive node ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct IdRun {
    #[n(0)]
    first: NodeId,
    #[n(1)]
    count: u16,
}

impl IdRun {
    pub fn of(sorted: &[NodeId]) -> Vec<Self> {
        let runs = sorted.chunk_by(|a, b| a.get() + 1 == b.get());
        runs.take(MAX_RUNS).map(|run| Self { first: run[0], count: run.len() as u16 }).collect()
    }

    pub fn ids(self) -> impl Iterator<Item = NodeId> {
        (0..self.count).filter_map(move |nth| self.first.get().checked_add(nth.into()).and_then(NodeId::new))
    }

    /// Ballots are sorted, so it is enough to find both ends in their places.
    pub fn is_within(self, ballots: &[&Ballot<'_>]) -> bool {
        let Ok(at) = ballots.binary_search_by_key(&self.first, |ballot| ballot.id) else { return false };
        let span = self.count.saturating_sub(1);
        ballots.get(at + usize::from(span)).is_some_and(|last| last.id.get() - self.first.get() == span.into())
    }
}

/// Whether a blank host may found a cluster without every listed node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Permit {
    #[default]
    #[n(0)]
    None,
    /// From `found`: an operator has said that no cluster exists yet.
    #[n(1)]
    AtOnce,
    /// From `init`, which is also run when a host of a running cluster is rebuilt.
    #[n(2)]
    AfterListening,
}

/// What a host's own file demands of a founding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct FileTerms {
    #[n(0)]
    pub join_only: bool,
    #[n(1)]
    pub threshold: Threshold,
    /// The votes of all the nodes that it lists; without a list, the expected votes.
    #[n(2)]
    pub all: u32,
    #[n(3)]
    pub waits_for_all: bool,
    #[n(4)]
    pub permit: Permit,
    /// The host was in a cluster once, so it founds only by a permit.
    #[n(5)]
    pub was_reset: bool,
    #[n(6)]
    pub listed: bool,
}

impl FileTerms {
    /// Why members with these votes do not pass the file.
    pub fn objection(self, votes: u32, is_here: impl Fn(NodeId) -> bool, unblocked: bool) -> Option<Obstacle> {
        if !self.threshold.is_cleared(votes, self.threshold.tie_breaker.is_some_and(is_here)) {
            return Some(self.threshold.shortfall(votes));
        }
        (self.waits_for_all && votes < self.all && !unblocked).then_some(Obstacle::WaitForAll)
    }
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Verdict {
    /// `None` if the ring passes.
    #[cbor(n(0), with = "codec::strict")]
    pub obstacle: Option<Obstacle>,
    /// Who holds the newest record.
    #[n(1)]
    pub source: NodeId,
    #[n(2)]
    pub version: RecordVersion,
    /// Members whose voter states changed after they were ready, so that they do not belong. The next ring drops them.
    #[n(3)]
    pub refused: Vec<NodeId>,
    /// The rules of a ring that passes. They are whole except in a packet.
    #[cbor(n(4), with = "codec::strict")]
    pub rules: Option<Amendment>,
    /// In a ring that fails: the members without a record.
    #[n(5)]
    pub stateless: Vec<NodeId>,
    /// The members' votes by their own account.
    #[n(6)]
    pub claimed_votes: u32,
    /// The members on disks that the rules did not bind, sorted.
    #[n(7)]
    pub unbound: Vec<(NodeId, DiskId)>,
    /// The members that only an edited corosync.conf admits.
    #[cbor(n(8), skip_if = "codec::is_default")]
    pub newcomers: Vec<NodeId>,
    #[cbor(n(9), skip_if = "codec::is_default")]
    pub ready: Vec<Ready>,
}
