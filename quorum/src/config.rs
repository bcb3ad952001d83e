//! What a host's file says, once it is parsed and checked.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use minicbor::{Decode, Encode};
use totem::{Key, NodeId, codec};

pub const MIN_TOKEN_TIMEOUT: Duration = Duration::from_millis(50);
pub const MAX_TOKEN_TIMEOUT: Duration = Duration::from_secs(300);
pub const MAX_STOP_GRACE: Duration = Duration::from_secs(3600);
/// The most votes that one node may have.
pub const MAX_VOTES: u32 = 65_535;
pub const MAX_EXPECTED_VOTES: u32 = MAX_VOTES * totem::MAX_NODES as u32;
/// The longest name of a cluster, node or host, in bytes.
pub const MAX_NAME: usize = 255;

/// Rises with each release that adds something to the record, or to packets, that every voter must understand.
pub const FEATURE_LEVEL: u32 = 1;

/// All that a node needs to start.
#[derive(Clone, Debug)]
pub struct Config {
    /// This node; `settings.nodes` holds it.
    pub id: NodeId,
    pub cluster_name: String,
    pub key: Key,
    /// This host never founds the cluster.
    pub join_only: bool,
    /// The file is a corosync.conf, which counts for more against the record.
    pub governs: bool,
    /// The fingerprint of its `cluster_uuid`.
    pub cluster_uuid: Option<u64>,
    /// The port of every address that carries none.
    pub port: u16,
    /// The group, under the multicast transport.
    pub multicast: Option<SocketAddr>,
    pub settings: Settings,
    /// What this node understands: `FEATURE_LEVEL`, unless a test plays another release.
    pub feature_level: u32,
}

/// The part of the file that seeds the record, and that a reload may change.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Settings {
    #[n(0)]
    pub options: Options,
    /// Whether the file has a node list. Without one, `nodes` holds this host alone.
    #[n(1)]
    pub listed: bool,
    #[n(2)]
    pub nodes: BTreeMap<NodeId, NodeSpec>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Options {
    #[n(0)]
    pub token_timeout: Duration,
    #[n(1)]
    pub stop_grace: Duration,
    /// As written. Below the listed votes it is only the floor of `allow_downscale`.
    #[n(2)]
    pub expected_votes: Option<u32>,
    /// Set when `auto_tie_breaker` is on. It overrides `two_node`, as in votequorum.
    #[cbor(n(3), with = "codec::strict")]
    pub tie_breaker: Option<TieBreaker>,
    /// The window, when `last_man_standing` is on.
    #[n(4)]
    pub last_man_standing: Option<Duration>,
    /// As written; unset, it follows `two_node`.
    #[n(5)]
    pub wait_for_all: Option<bool>,
    #[n(6)]
    pub two_node: bool,
    #[n(7)]
    pub allow_downscale: bool,
    /// Every two members must reach each other, witnesses aside.
    #[cbor(n(8), skip_if = "codec::is_default")]
    pub full_mesh: bool,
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
            full_mesh: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum TieBreaker {
    #[n(0)]
    Lowest,
    #[n(1)]
    Highest,
    #[n(2)]
    List(#[n(0)] Vec<NodeId>),
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct NodeSpec {
    #[n(0)]
    pub name: Option<String>,
    /// One for each link.
    #[n(1)]
    pub addresses: Vec<Address>,
    #[n(2)]
    pub votes: u32,
    #[n(3)]
    pub witness: bool,
    /// At an election the highest wins, then the lowest id.
    #[n(4)]
    pub priority: u32,
}

impl Default for NodeSpec {
    fn default() -> Self {
        Self { name: None, addresses: Vec::new(), votes: 1, witness: false, priority: 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Address {
    #[n(0)]
    pub host: Host,
    #[n(1)]
    pub port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum Host {
    #[n(0)]
    Ip(#[n(0)] IpAddr),
    #[n(1)]
    Name(#[n(0)] String),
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
