//! What a node says about itself: the short status, the full report, and events.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use minicbor::{Decode, Encode};
use totem::{BootTime, Counters, Cut, Departure, KeyId, LinkReport, NodeId, Rejected, Rejection, Ring};

use crate::{Answer, AttrChange, DiskId, NodeSpec, Options, RequestId};

/// The state that clients act on. It is cheap to get and to compare.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    pub node_id: NodeId,
    pub ring: Arc<Ring>,
    pub expected_votes: u32,
    pub total_votes: u32,
    /// The votes needed; a tie-breaker does not lower it.
    pub quorum: u32,
    /// `None` without quorum.
    pub lease: Option<Lease>,
}

/// Quorum, true only while the boot clock is below `until`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub until: BootTime,
    /// How long after `until` the others still wait before they go on without this node.
    pub grace: Duration,
    /// `None` for the moment in which this node hands leadership on, or if only witnesses are here.
    pub leader: Option<NodeId>,
    pub term: u64,
    /// Set during a planned stop or hand-over: holders of it are to stop now, and no new one may start.
    pub giving_up: Option<Claim>,
}

/// What a holder acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    Quorum,
    Leadership,
}

impl Lease {
    /// Whether holders of that claim are asked to stop. Leadership ends with quorum.
    pub fn is_giving_up(&self, claim: Claim) -> bool {
        self.giving_up.is_some_and(|given_up| given_up == claim || given_up == Claim::Quorum)
    }
}

/// Which kinds of local holders, such as `quorumctl run`, have yet to confirm that they stopped; for each, the
/// longest that a planned stop is to wait for one of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holders {
    pub of_quorum: Option<Duration>,
    pub of_leadership: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A ring was installed. A node that restarted is in both lists.
    Ring {
        ring: Arc<Ring>,
        joined: Vec<NodeId>,
        left: Vec<(NodeId, Departure)>,
    },
    Answer {
        request: RequestId,
        answer: Answer,
    },
    /// Committed changes of attributes, in order. A node that was away or far behind gets only the net changes.
    Attrs(Vec<AttrChange>),
    /// The nodes, votes or options changed; a line each, for people. With no lines, only `Node::host_names` has grown.
    Settings {
        changes: Vec<String>,
    },
    /// The cluster's record replaces one that had gone another way since that revision, and has committed changes
    /// that the cluster lacks. So many of its attributes were written since. Its file is about to be set aside.
    Diverged {
        lost_attrs: usize,
        revision: u64,
    },
    /// This node did not run for that long.
    Stalled(Duration),
    /// The boot clock stood still for about that long, so the lease was dropped.
    ClockStopped(Duration),
    /// Ignored packets: at most one event a second for each cause, with the count since the last.
    Rejected {
        cause: Rejection,
        from: SocketAddr,
        claimed_id: Option<NodeId>,
        count: u64,
    },
    /// Something that belongs in the log, in words.
    Notice {
        warning: bool,
        text: String,
    },
    /// Send what is left to transmit, then end the process.
    Exit(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Stopped,
    /// It left the cluster, or was removed from it.
    Removed,
}

/// A reason for every state. It costs O(nodes), so it is made on request.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub status: Status,
    /// `None` with quorum.
    pub obstacle: Option<Obstacle>,
    /// In force: the record's, or the file's before there is a record.
    pub options: Options,
    /// Whether `two_node` and `wait_for_all` apply just now.
    pub two_node: bool,
    pub wait_for_all: bool,
    pub tie_breaker: Option<NodeId>,
    /// Expected votes that no known node fills.
    pub empty_seats: u32,
    /// How many votes can be lost, whoever holds them, with quorum kept and changes still stored.
    pub spare_votes: u32,
    /// Every node in the record or the file, and any other that was heard; this one too. Sorted by id.
    pub nodes: Vec<NodeReport>,
    pub cuts: Vec<Cut>,
    /// For each cause that an operator can fix, the last packet that was ignored lately.
    pub ignored: Vec<Rejected>,
    /// A change of the voters is between its two entries.
    pub changing: bool,
    /// What this node's wish to leave is waiting for.
    pub leaving: Option<String>,
    /// What a planned stop or hand-over is waiting for.
    pub planned_stop: Option<String>,
    /// How this host's file differs from the record, a line each.
    pub file_differences: Vec<String>,
    /// The edits among them, which wait for every member to have them or for a reload.
    pub pending_edit: Vec<String>,
    /// Whether any member has the record of a founded cluster.
    pub founded: bool,
    /// This blank node may found the cluster with any majority.
    pub permit: bool,
    /// What every voter understands.
    pub feature_level: u32,
    /// For a new node: no node has had it, nor does this host's file list it.
    pub unused_id: NodeId,
    /// The last write failed, or has taken over half a timeout.
    pub disk_sick: bool,
    /// Members that multicast does not reach, so that they are served by unicast.
    pub multicast_missing: Vec<NodeId>,
    pub key: KeyId,
    pub attr_count: usize,
    pub attr_bytes: usize,
    pub counters: Counters,
}

/// How one voter set of a record counts votes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seats {
    /// Of every voter that is not suspended.
    pub votes: BTreeMap<NodeId, u32>,
    pub disks: BTreeMap<NodeId, DiskId>,
    pub empty: u32,
    pub tie_breaker: Option<NodeId>,
    pub two_node: bool,
}

/// Why a node has no quorum.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Obstacle {
    /// By the newest record in the ring, which may be newer than this node's.
    #[n(0)]
    TooFewVotes {
        #[n(0)]
        have: u32,
        #[n(1)]
        need: u32,
        #[n(2)]
        expected: u32,
    },
    /// Exactly half of the votes are here, and the tie-breaker is not.
    #[n(1)]
    TieBreakerAbsent(#[n(0)] NodeId),
    /// The votes suffice on one side of an unfinished change only.
    #[n(2)]
    UnfinishedChange {
        #[n(0)]
        have: u32,
        #[n(1)]
        need: u32,
    },
    #[n(3)]
    WaitForAll,
    /// The votes would suffice, but these nodes lost their state or never had any.
    #[n(4)]
    NoState(#[n(0)] Vec<NodeId>),
    /// The votes will suffice once these nodes have waited out the promises that they may have forgotten.
    #[n(5)]
    JustStarted(#[n(0)] Vec<NodeId>),
    /// The votes would suffice, but these nodes cannot write to their disks.
    #[n(6)]
    SickDisks(#[n(0)] Vec<NodeId>),
    /// Nobody here has a record, and too many files say `join_only`.
    #[n(7)]
    JoinOnly,
    /// The first record is on its way to the disks, or a ring is being formed.
    #[n(8)]
    Forming,
    /// The ring has the votes, but too few of its members have answered lately.
    #[n(9)]
    LeaseLapsed,
    /// The record does not name this node.
    #[n(10)]
    NotListed,
    #[n(11)]
    Stopping,
    /// Nobody here has a record. The votes would found a cluster, but listed nodes are absent or a host was reset.
    #[n(12)]
    NeedsPermit,
    /// Every node is here, blank or restored, and they are listening for a cluster that may be running already.
    #[n(13)]
    Listening,
    /// That node has a founded record, newer than any here, or sends packets that may come from one.
    #[n(14)]
    ClusterExists(#[n(0)] NodeId),
    /// The votes would suffice, but these nodes' state was copied or restored, or is not the one that last voted.
    #[n(15)]
    Restored(#[n(0)] Vec<NodeId>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeReport {
    pub id: NodeId,
    pub spec: NodeSpec,
    /// Whether the record, or before founding the file, names it.
    pub listed: bool,
    /// Its votes are out of the count until it returns.
    pub suspended: bool,
    /// `None` for a member of the ring.
    pub absence: Option<Absence>,
    /// Its state is lost, new or restored, so it has no vote until a quorate ring gives it the record.
    pub stateless: bool,
    /// It is a member whose last write failed, or has taken over half a timeout.
    pub disk_sick: bool,
    /// How much it has of the part of the record that it lacks. It and its representative know.
    pub catching_up: Option<totem::Transfer>,
    pub links: Vec<LinkReport>,
}

/// Why a node is not in this node's ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absence {
    NeverHeard,
    /// It does not reach this member, and `full_mesh` is on.
    CutFrom(NodeId),
    /// It has no address, or none of its names resolves.
    NoAddress,
    Stopped {
        at: BootTime,
    },
    Silent {
        since: BootTime,
    },
    /// Its packets arrive, but it does not answer ours.
    OneWay,
    /// It answers too few probes.
    Lossy,
    /// It kept dropping out, and must stay reachable until then.
    BackingOff {
        until: BootTime,
    },
    /// Packets in its name are ignored.
    Rejected(Rejection),
    /// It answers, but is in another ring, or about to join this one.
    InAnotherRing {
        representative: NodeId,
        quorate: bool,
    },
    FoundedApart,
    /// Its side and this one were both forced.
    ForcedApart,
    /// One of the two runs a release that lacks features which the other's record uses.
    OtherFeatureLevel,
    Removed,
    /// It answers, but the record does not name it and has no seat for it.
    NotListed,
}
