//! What a host's file says, once it is parsed and checked.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use totem::{Key, NodeId};

pub const MIN_TOKEN_TIMEOUT: Duration = Duration::from_millis(50);
pub const MAX_TOKEN_TIMEOUT: Duration = Duration::from_secs(300);
pub const MAX_STOP_GRACE: Duration = Duration::from_secs(3600);
/// The most votes that one node may have.
pub const MAX_VOTES: u32 = 65_535;
pub const MAX_EXPECTED_VOTES: u32 = MAX_VOTES * totem::MAX_NODES as u32;
/// The longest name of a cluster, node or host, in bytes.
pub const MAX_NAME: usize = 255;

/// All that a node needs to start.
#[derive(Clone, Debug)]
pub struct Config {
    /// This node; `settings.nodes` holds it.
    pub id: NodeId,
    pub cluster_name: String,
    pub key: Key,
    /// This host never founds the cluster.
    pub join_only: bool,
    /// The port of every address that carries none.
    pub port: u16,
    /// The group, under the multicast transport.
    pub multicast: Option<SocketAddr>,
    pub settings: Settings,
}

/// The part of the file that seeds the record, and that a reload may change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub options: Options,
    /// Whether the file has a node list. Without one, `nodes` holds this host alone.
    pub listed: bool,
    pub nodes: BTreeMap<NodeId, NodeSpec>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    pub token_timeout: Duration,
    pub stop_grace: Duration,
    /// As written. Below the listed votes it is only the floor of `allow_downscale`.
    pub expected_votes: Option<u32>,
    /// Set when `auto_tie_breaker` is on. It overrides `two_node`, as in votequorum.
    pub tie_breaker: Option<TieBreaker>,
    /// The window, when `last_man_standing` is on.
    pub last_man_standing: Option<Duration>,
    /// As written; unset, it follows `two_node`.
    pub wait_for_all: Option<bool>,
    pub two_node: bool,
    pub allow_downscale: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            token_timeout: Duration::from_secs(3),
            stop_grace: Duration::ZERO,
            expected_votes: None,
            tie_breaker: None,
            last_man_standing: None,
            wait_for_all: None,
            two_node: false,
            allow_downscale: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TieBreaker {
    Lowest,
    Highest,
    List(Vec<NodeId>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeSpec {
    pub name: Option<String>,
    /// One for each link.
    pub addresses: Vec<Address>,
    pub votes: u32,
    pub witness: bool,
    /// At an election the highest wins, then the lowest id.
    pub priority: u32,
}

impl Default for NodeSpec {
    fn default() -> Self {
        Self { name: None, addresses: Vec::new(), votes: 1, witness: false, priority: 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Address {
    pub host: Host,
    pub port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Host {
    Ip(IpAddr),
    Name(String),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.host, self.port) {
            (Host::Ip(ip), Some(port)) => SocketAddr::new(*ip, port).fmt(f),
            (Host::Ip(ip), None) => ip.fmt(f),
            (Host::Name(name), Some(port)) => write!(f, "{name}:{port}"),
            (Host::Name(name), None) => name.fmt(f),
        }
    }
}
