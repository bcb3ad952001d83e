//! The lines on the socket: one JSON object each. A connection's requests are answered one by one, in order.

pub(crate) mod calls;

use std::fmt;

use serde::{Deserialize, Serialize};

/// The longest request, in bytes. It holds a compare-and-set of two of the largest values, however they are escaped.
pub const MAX_LINE: usize = 4 << 20;

/// Unknown fields are refused, so that a misspelt condition cannot turn into an unconditional write.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Answered with [`Status`].
    Status,
    /// Answered with a [`Change`] at once, and with another for every change.
    Watch,
    /// Answered with [`Status`], and with the page's descriptor as `SCM_RIGHTS`.
    Page,
    /// Answered with [`crate::Report`].
    Report,
    /// Answered with [`crate::group::Listings`].
    Groups,
    /// Answered with [`Status`]. After that answer, both sides speak [`crate::group::frame`].
    Group,
    /// Answered with [`crate::History`]: that many of the latest entries, or all.
    History {
        #[serde(default)]
        last: Option<usize>,
    },
    /// Makes this connection a holder. Answered with [`Status`], and with a descriptor to keep until the stop.
    Hold {
        of: crate::Claim,
        /// How long a planned stop waits for this holder, with the lease kept.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        stop_timeout_ms: Option<u64>,
    },
    /// Confirms the holder's stop. Answered with [`Done`].
    Release,
    /// Answered with [`Verdict`].
    OkToStop {
        nodes: Vec<NodeRef>,
    },
    /// Answered with [`Found`].
    AttrGet {
        key: String,
        #[serde(default)]
        stale: bool,
    },
    /// Answered with [`Listing`].
    AttrList {
        #[serde(default)]
        prefix: String,
        #[serde(default)]
        stale: bool,
    },
    /// Answered with [`Written`].
    AttrSet {
        key: String,
        value: String,
        #[serde(default)]
        only_if: Condition,
    },
    /// Answered with [`Written`].
    AttrDel {
        key: String,
        #[serde(default)]
        only_if: Condition,
    },
    /// Answered with a [`Listing`] of what this node holds, and then with an [`AttrChange`] for every later change.
    AttrWatch {
        #[serde(default)]
        prefix: String,
    },
    /// For the compatibility library for corosync's clients.
    #[doc(hidden)]
    Corosync {
        call: calls::Call,
    },
    /// Answered with [`Added`].
    Add {
        node: NodeSpec,
    },
    /// This and all below are answered with [`Done`].
    Remove {
        node: NodeRef,
    },
    Votes {
        node: NodeRef,
        votes: u32,
    },
    ExpectedVotes {
        votes: u32,
        #[serde(default)]
        force: bool,
    },
    Reload {
        #[serde(default)]
        dry_run: bool,
        /// As SIGHUP does it.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        by_signal: bool,
    },
    Leave,
    CancelLeave,
    StepDown,
    Unblock,
    /// Gives this blank host a permit to found its cluster.
    Found,
    /// `key` is the content of the new key file.
    RotateKey {
        key: Secret,
    },
}

/// Bytes that `Debug` does not show.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret(pub Vec<u8>);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

/// A node, by id or by name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a node is given by its id or its name")]
pub enum NodeRef {
    Id(u32),
    Name(String),
}

impl NodeRef {
    /// Picks it from these ids and names. Letter case counts only where it tells two names apart.
    pub fn find<'a>(&self, nodes: impl Iterator<Item = (u32, Option<&'a str>)> + Clone) -> Result<u32, Refusal> {
        let matching = |same: fn(&str, &str) -> bool| -> Vec<_> {
            let is_it = |&(id, name): &(u32, Option<&str>)| match self {
                Self::Id(wanted) => id == *wanted,
                Self::Name(wanted) => name.is_some_and(|name| same(name, wanted)),
            };
            nodes.clone().filter(is_it).map(|(id, _)| id).collect()
        };
        let exact = matching(str::eq);
        let problem = match (if exact.is_empty() { matching(str::eq_ignore_ascii_case) } else { exact })[..] {
            [id] => return Ok(id),
            [] => format!("there is no node {self}; `quorumctl status` lists the nodes"),
            _ => format!("several nodes are named {self}; give an id"),
        };
        Err(RefusalKind::Invalid.because(problem))
    }
}

impl fmt::Display for NodeRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => id.fmt(f),
            Self::Name(name) => write!(f, "{name:?}"),
        }
    }
}

impl From<u32> for NodeRef {
    fn from(id: u32) -> Self {
        Self::Id(id)
    }
}

/// Digits are taken for an id.
impl From<&str> for NodeRef {
    fn from(text: &str) -> Self {
        let text = text.trim();
        text.parse().map_or_else(|_| Self::Name(text.to_owned()), Self::Id)
    }
}

/// A `[[node]]` of the config.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeSpec {
    pub id: u32,
    pub name: Option<String>,
    pub addresses: Vec<String>,
    #[serde(default = "one_vote")]
    pub votes: u32,
    #[serde(default)]
    pub witness: bool,
    #[serde(default)]
    pub priority: u32,
}

fn one_vote() -> u32 {
    1
}

/// What must hold of an attribute for a write to happen.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    #[default]
    Always,
    Absent,
    Value(String),
    Revision(u64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RingId {
    pub seq: u64,
    pub representative: u32,
}

/// The node's state at the moment `clock_ns`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub node_id: u32,
    pub ring_id: RingId,
    pub members: Vec<u32>,
    /// Those of the members that are witnesses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub witnesses: Vec<u32>,
    pub quorate: bool,
    pub expected_votes: u32,
    pub total_votes: u32,
    /// The votes needed; a tie-breaker does not lower it.
    pub quorum: u32,
    pub leader: Option<u32>,
    pub term: Option<u64>,
    /// How long quorum lasts if nothing more is heard.
    pub lease_ms: Option<u64>,
    /// Set during a planned stop or hand-over: holders of it are to stop now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub giving_up: Option<crate::Claim>,
    /// `CLOCK_BOOTTIME` when this was true.
    pub clock_ns: u64,
}

impl Status {
    /// The end of the lease, on the boot clock.
    pub fn deadline_ns(&self) -> Option<u64> {
        self.lease_ms.map(|ms| self.clock_ns.saturating_add(ms.saturating_mul(1_000_000)))
    }

    pub fn is_leader(&self) -> bool {
        self.leader == Some(self.node_id)
    }

    pub(crate) fn lose_quorum(&mut self, now_ns: u64) {
        (self.quorate, self.leader, self.term, self.lease_ms, self.clock_ns) = (false, None, None, None, now_ns);
        self.giving_up = None;
    }
}

/// One line of a watch. The first has every member in `joined`; a node that restarted is in both lists.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    #[serde(flatten)]
    pub status: Status,
    #[serde(default)]
    pub joined: Vec<u32>,
    #[serde(default)]
    pub left: Vec<Left>,
    /// The library reports this loss by itself: the lease ran out, or the daemon went away, with no word from it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lapsed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Left {
    pub id: u32,
    pub reason: Departure,
}

/// Why a node left this node's ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Departure {
    Stopped,
    Silent,
    Unreachable,
    Restarted,
    Stuck,
    Removed,
    /// A reason that is newer than this library.
    #[serde(other)]
    Other,
}

impl fmt::Display for Departure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stopped => "stopped cleanly",
            Self::Silent => "fell silent",
            Self::Unreachable => "not reachable both ways",
            Self::Restarted => "restarted",
            Self::Stuck => "held up the ring",
            Self::Removed => "removed from the cluster",
            Self::Other => "for another reason",
        })
    }
}

/// The last line of a watch, when the daemon ends in good order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Farewell {
    pub exit: Exit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Stopped,
    /// It left the cluster, or was removed from it.
    Removed,
}

/// Whether quorum would outlast the clean stop of `nodes`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub ok: bool,
    pub nodes: Vec<u32>,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attr {
    pub key: String,
    pub value: String,
    /// Of the write that set it. Revisions rise across all keys.
    pub revision: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    pub attr: Option<Attr>,
}

/// Attributes, sorted by key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    pub attrs: Vec<Attr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Written {
    pub revision: u64,
}

/// A committed change of one attribute. After this node was away, only the net changes come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttrChange {
    pub key: String,
    /// `None` is a deletion.
    pub value: Option<String>,
    pub revision: u64,
}

/// What changed, or would under a dry run: a line each, for people. Empty if it was so already.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Done {
    pub changes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Added {
    pub changes: Vec<String>,
    /// The config file for the new host.
    pub config: String,
}

/// The answer to a request that failed. Its line begins with `{"error":`, and no other line does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    /// The cause and what to do, for people.
    #[serde(rename = "error")]
    pub message: String,
    pub kind: RefusalKind,
}

/// Every kind but `Unknown` means that the request changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalKind {
    NoQuorum,
    /// A write's condition did not hold, or the cluster changed a key that a reload would change.
    Conflict,
    /// The same change is under way already.
    InProgress,
    WouldLoseQuorum,
    TooLarge,
    /// Too many requests or clients; try again.
    Busy,
    Invalid,
    /// `[access]` does not let this user do that.
    Denied,
    /// Changes came faster than the daemon could pass them on, so it ends the watch.
    TooSlow,
    /// Quorum or time ran out while it was under way: it may yet take effect.
    #[serde(other)]
    Unknown,
}

impl RefusalKind {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { message: message.into(), kind: self }
    }
}
