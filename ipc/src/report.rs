//! The full report: a reason for every state.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{NodeSpec, Status};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    #[serde(flatten)]
    pub status: Status,
    pub cluster: Cluster,
    /// Why there is no quorum.
    pub obstacle: Option<Reason>,
    pub options: Options,
    /// The node that holds the tie-breaker now.
    pub tie_breaker: Option<u32>,
    /// Expected votes that no known node fills.
    pub empty_seats: u32,
    /// How many votes can be lost, whoever holds them, with quorum kept.
    pub spare_votes: u32,
    /// Every known node, this one too, sorted by id.
    pub nodes: Vec<NodeReport>,
    /// Pairs of members, of which the first gets no answers from the second.
    pub cuts: Vec<(u32, u32)>,
    /// For each cause that an operator can fix, the last packet that was ignored lately.
    pub ignored: Vec<Ignored>,
    /// A change of the voters is between its two log entries.
    pub changing: bool,
    /// What this node's wish to leave is waiting for.
    pub leaving: Option<String>,
    /// What a planned stop or hand-over is waiting for.
    #[serde(default)]
    pub planned_stop: Option<String>,
    /// How this host's file differs from what is in force, a line each.
    pub file_differences: Vec<String>,
    /// The edits among those, which wait for a reload or for every member to run with them.
    pub pending_edit: Vec<String>,
    /// Why the next start would refuse this host's file, as it is now.
    pub file_error: Option<String>,
    /// Saved states of this host, with acknowledged changes that the cluster lacks.
    pub diverged_states: Vec<String>,
    /// Whether this ring knows of a founded cluster.
    pub founded: bool,
    /// This blank host may found its cluster with a majority.
    pub permit: bool,
    /// For a new node: no node has ever had it.
    pub unused_id: u32,
    /// What every voter's release understands.
    pub feature_level: u32,
    pub disk_sick: bool,
    /// Members that multicast does not reach, so that they are served by unicast.
    pub multicast_missing: Vec<u32>,
    /// Names the key in use without giving it away.
    pub key_id: String,
    pub attr_count: usize,
    pub attr_bytes: usize,
    pub counters: Counters,
}

impl Report {
    pub fn node(&self, id: u32) -> Option<&NodeReport> {
        self.nodes.binary_search_by_key(&id, |node| node.spec.id).ok().map(|index| &self.nodes[index])
    }

    /// A node's id, with its name if it has one: `2 (birch)`.
    pub fn label(&self, id: u32) -> String {
        match self.node(id).and_then(|node| node.spec.name.as_ref()) {
            Some(name) => format!("{id} ({name})"),
            None => id.to_string(),
        }
    }
}

/// What the daemon was started with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cluster {
    pub name: String,
    pub config_file: PathBuf,
    pub key_file: PathBuf,
    /// Whether `config_file` is a corosync.conf.
    #[serde(default)]
    pub corosync_conf: bool,
}

/// Why a node has no quorum, or why a peer is absent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reason {
    /// A fixed word for programs, such as `too_few_votes` or `wrong_key`.
    pub cause: String,
    /// The same for people, with the figures.
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ignored {
    #[serde(flatten)]
    pub reason: Reason,
    /// The sender's address; for a duplicate of this node's own id, it may be that of the peer that said so.
    pub from: String,
    pub claimed_id: Option<u32>,
}

/// The options in force.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    pub token_timeout_ms: u64,
    pub stop_grace_ms: u64,
    /// As written in the file that set it.
    pub expected_votes: Option<u32>,
    pub auto_tie_breaker: Option<TieBreaker>,
    pub last_man_standing_window_ms: Option<u64>,
    pub wait_for_all: bool,
    pub two_node: bool,
    pub allow_downscale: bool,
    #[serde(default)]
    pub full_mesh: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TieBreaker {
    Lowest,
    Highest,
    List(Vec<u32>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    #[serde(flatten)]
    pub spec: NodeSpec,
    /// Whether it is one of the cluster's nodes, and not only heard or named in this host's file.
    pub listed: bool,
    /// Its votes are out of the count until it returns.
    pub suspended: bool,
    /// `None` for a member of the ring.
    pub absence: Option<Reason>,
    /// How long ago it stopped, or fell silent.
    pub absent_ms: Option<u64>,
    /// Its state is lost, new or restored, so it has no vote until a quorate ring gives it the record.
    pub stateless: bool,
    /// It is a member whose state disk fails or is slow.
    pub disk_sick: bool,
    /// It is a member that is being sent what it lacks of the record. Only it and its representative know.
    pub catching_up: Option<Transfer>,
    pub links: Vec<LinkReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    pub bytes: u64,
    pub total_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkReport {
    pub link: u8,
    pub address: Option<String>,
    /// Whether it answers in both directions; `None` before the first probe.
    pub up: Option<bool>,
    pub round_trip_us: Option<u64>,
    /// The share of recent probes that went unanswered, from 0 to 1.
    pub loss: f32,
    /// The largest datagram that is known to pass.
    pub packet_size: usize,
    pub last_heard_ms_ago: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub packets_sent: u64,
    pub packets_received: u64,
    /// Ignored packets, by cause.
    pub rejected: std::collections::BTreeMap<String, u64>,
    pub rings: u64,
    pub longest_stall_ms: u64,
}
