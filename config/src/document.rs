//! What a config says, as written: a key that it leaves out is `None`.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use quorum::{Address, Host, NodeSpec, Options, Settings, TieBreaker};
use totem::NodeId;

use super::Access;

pub const DEFAULT_PORT: u16 = 5405;
const DEFAULT_WINDOW: Duration = Duration::from_secs(10);

/// The interfaces that link-local addresses name, by node (none for `[local]`) and link.
pub type Zones = BTreeMap<(Option<NodeId>, usize), String>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Document {
    pub cluster_name: String,
    pub key_file: Option<PathBuf>,
    pub join_only: bool,
    pub transport: Transport,
    pub port: Option<u16>,
    pub token_timeout: Option<Duration>,
    pub full_mesh: bool,
    pub multicast_group: Option<IpAddr>,
    /// For each link, as far as it is written.
    pub link_priority: Vec<u8>,
    pub quorum: QuorumTable,
    pub nodes: BTreeMap<NodeId, NodeSpec>,
    pub local: Option<Local>,
    pub zones: Zones,
    pub access: Access,
    pub metrics: Option<SocketAddr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    #[default]
    Unicast,
    Multicast,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QuorumTable {
    pub expected_votes: Option<u32>,
    pub auto_tie_breaker: Option<bool>,
    pub auto_tie_breaker_node: Option<TieBreaker>,
    pub last_man_standing: Option<bool>,
    pub last_man_standing_window: Option<Duration>,
    pub wait_for_all: Option<bool>,
    pub two_node: Option<bool>,
    pub allow_downscale: Option<bool>,
    pub expected_votes_tracking: Option<bool>,
    pub stop_grace: Option<Duration>,
}

/// How a host describes itself when there is no node list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Local {
    /// Unset, it is derived from the first address.
    pub id: Option<NodeId>,
    pub clear_node_high_bit: bool,
    pub addresses: Vec<LocalAddress>,
    /// All but the addresses.
    pub spec: NodeSpec,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LocalAddress {
    /// This host's address or, like corosync's `bindnetaddr`, another in the network of one of its interfaces.
    Plain(Address),
    Subnet {
        network: IpAddr,
        prefix: u8,
        port: Option<u16>,
    },
}

impl LocalAddress {
    pub fn ip(&self) -> Option<IpAddr> {
        match self {
            Self::Plain(address) => literal_ip(address),
            Self::Subnet { network, .. } => Some(*network),
        }
    }
}

pub(super) fn literal_ip(address: &Address) -> Option<IpAddr> {
    match address.host {
        Host::Ip(ip) => Some(ip),
        Host::Name(_) => None,
    }
}

/// The id that corosync gives a node that has none.
pub fn id_from_address(address: Ipv4Addr, clear_high_bit: bool) -> Option<NodeId> {
    NodeId::new(address.to_bits() & if clear_high_bit { u32::MAX >> 1 } else { u32::MAX })
}

impl Document {
    pub fn new(cluster_name: impl Into<String>) -> Self {
        Self { cluster_name: cluster_name.into(), ..Self::default() }
    }

    pub fn port(&self) -> u16 {
        self.port.unwrap_or(DEFAULT_PORT)
    }

    /// The multicast group in force. The default is organisation-local or site-local, in the first link's family.
    pub fn group(&self) -> Option<IpAddr> {
        let derived = || {
            let [a, b, c, d, ..] = totem::fingerprint(self.cluster_name.as_bytes()).to_le_bytes();
            match self.first_link_ips().next() {
                Some(IpAddr::V6(_)) => Ipv6Addr::from([0xff, 0x15, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, a, b, c, d]).into(),
                // 239.x.0.y shares its Ethernet address with groups that switches flood.
                _ => Ipv4Addr::new(239, 192 | (a & 3), b.max(1), c).into(),
            }
        };
        (self.transport == Transport::Multicast).then(|| self.multicast_group.unwrap_or_else(derived))
    }

    pub(super) fn first_link_ips(&self) -> impl Iterator<Item = IpAddr> {
        let listed = self.nodes.values().filter_map(|node| literal_ip(node.addresses.first()?));
        listed.chain(self.local.iter().filter_map(|local| local.addresses.first()?.ip()))
    }

    pub fn listed_votes(&self) -> u32 {
        self.nodes.values().map(|node| node.votes).sum()
    }

    /// The expected votes of a cluster that is founded from this file.
    pub fn expected_votes(&self) -> u32 {
        self.listed_votes().max(self.quorum.expected_votes.unwrap_or(0))
    }

    /// Whether `two_node` is set, and nothing in the file keeps it from taking effect.
    pub fn is_two_node(&self) -> bool {
        let options = self.options();
        let voters = match self.nodes.len() as u32 {
            0 => self.expected_votes(),
            listed => listed + self.expected_votes() - self.listed_votes(),
        };
        options.two_node && options.tie_breaker.is_none() && voters == 2
    }

    pub fn options(&self) -> Options {
        let (table, defaults) = (&self.quorum, Options::default());
        let on = |option: Option<bool>| option == Some(true);
        Options {
            token_timeout: self.token_timeout.unwrap_or(defaults.token_timeout),
            stop_grace: table.stop_grace.unwrap_or(defaults.stop_grace),
            expected_votes: table.expected_votes,
            tie_breaker: on(table.auto_tie_breaker)
                .then(|| table.auto_tie_breaker_node.clone().unwrap_or(TieBreaker::Lowest)),
            last_man_standing: on(table.last_man_standing)
                .then(|| table.last_man_standing_window.unwrap_or(DEFAULT_WINDOW)),
            wait_for_all: table.wait_for_all,
            two_node: on(table.two_node),
            allow_downscale: on(table.allow_downscale),
            full_mesh: self.full_mesh,
        }
    }

    /// Takes on a running cluster's options and, if it has one, its node list. Defaults stay unwritten.
    pub fn set_settings(&mut self, settings: &Settings) {
        let (options, defaults) = (&settings.options, Options::default());
        self.token_timeout = Some(options.token_timeout).filter(|&timeout| timeout != defaults.token_timeout);
        self.full_mesh = options.full_mesh;
        self.quorum = QuorumTable {
            expected_votes: options.expected_votes,
            auto_tie_breaker: options.tie_breaker.is_some().then_some(true),
            auto_tie_breaker_node: options.tie_breaker.clone().filter(|rule| *rule != TieBreaker::Lowest),
            last_man_standing: options.last_man_standing.is_some().then_some(true),
            last_man_standing_window: options.last_man_standing.filter(|&window| window != DEFAULT_WINDOW),
            wait_for_all: options.wait_for_all,
            two_node: options.two_node.then_some(true),
            allow_downscale: options.allow_downscale.then_some(true),
            expected_votes_tracking: None,
            stop_grace: Some(options.stop_grace).filter(|&grace| grace != defaults.stop_grace),
        };
        if settings.listed {
            let stays = |id, link| {
                let [old, new] = [&self.nodes, &settings.nodes].map(|nodes| nodes.get(&id)?.addresses.get(link));
                old == new
            };
            self.zones.retain(|&(id, link), _| id.is_some_and(|id| stays(id, link)));
            (self.nodes, self.local) = (settings.nodes.clone(), None);
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unicast => "unicast",
            Self::Multicast => "multicast",
        })
    }
}

impl fmt::Display for LocalAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(address) => address.fmt(f),
            Self::Subnet { network, prefix, port: None } => write!(f, "{network}/{prefix}"),
            Self::Subnet { network, prefix, port: Some(port) } => write!(f, "{network}/{prefix}:{port}"),
        }
    }
}
