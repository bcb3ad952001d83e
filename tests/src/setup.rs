//! The hosts, their addresses and their config files.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use quorum::{Address, Config, Host, NodeSpec, Options, Settings};
use totem::{Key, NodeId};

use crate::node;

pub const CLUSTER_NAME: &str = "sim";
const PORT: u16 = 5405;

/// The hosts and how they are wired.
#[derive(Clone, Debug)]
pub struct Layout {
    pub hosts: usize,
    pub links: u8,
    pub ipv6: bool,
    pub multicast: bool,
    /// Files give host names in place of addresses.
    pub named: bool,
    /// The subnet of link 0. Renumbering moves it.
    pub subnet: u8,
}

impl Layout {
    pub fn new(hosts: usize) -> Self {
        Self { hosts, links: 1, ipv6: false, multicast: false, named: false, subnet: 0 }
    }

    pub fn address(&self, id: NodeId, link: u8) -> SocketAddr {
        let (subnet, host) = (self.subnet + link, id.get() as u16);
        let ip = match self.ipv6 {
            true => Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, subnet.into(), host).into(),
            false => Ipv4Addr::new(10, subnet, (host >> 8) as u8, host as u8).into(),
        };
        SocketAddr::new(ip, PORT)
    }

    /// The host and link that have this address now.
    pub fn owner(&self, address: SocketAddr) -> Option<(NodeId, u8)> {
        let [_, subnet, high, low] = match address.ip() {
            IpAddr::V4(ip) => ip.octets(),
            IpAddr::V6(ip) => (ip.to_bits() as u32).to_be_bytes(),
        };
        let (id, link) = (NodeId::new(u16::from_be_bytes([high, low]).into())?, subnet.checked_sub(self.subnet)?);
        let exists = id.get() as usize <= self.hosts && link < self.links;
        (exists && self.address(id, link) == address).then_some((id, link))
    }

    pub fn resolve(&self, name: &str) -> Option<IpAddr> {
        let (id, link) = name.strip_prefix('n')?.split_once(".link")?;
        Some(self.address(id.parse().ok()?, link.parse().ok()?).ip())
    }

    fn group(&self) -> SocketAddr {
        let ip = match self.ipv6 {
            true => Ipv6Addr::new(0xff15, 0, 0, 0, 0, 0, 0, 0x77).into(),
            false => Ipv4Addr::new(239, 77, 0, 1).into(),
        };
        SocketAddr::new(ip, PORT)
    }
}

/// One host's config file.
#[derive(Clone, Debug)]
pub struct File {
    /// `None` without a node list.
    pub listed: Option<BTreeSet<NodeId>>,
    /// Where they are not 1.
    pub votes: BTreeMap<NodeId, u32>,
    pub priorities: BTreeMap<NodeId, u32>,
    pub witnesses: BTreeSet<NodeId>,
    pub options: Options,
    pub join_only: bool,
    /// It is a corosync.conf.
    pub governs: bool,
    /// The id under which the host runs, if that is another host's.
    pub alias: Option<NodeId>,
    pub key: Key,
    /// Of the release that the host runs.
    pub feature_level: u32,
}

impl File {
    /// Lists the first `nodes` hosts, with a timeout of one second.
    pub fn new(nodes: usize) -> Self {
        Self {
            listed: Some((1..=nodes).map(node).collect()),
            votes: BTreeMap::new(),
            priorities: BTreeMap::new(),
            witnesses: BTreeSet::new(),
            options: Options { token_timeout: Duration::from_secs(1), ..Options::default() },
            join_only: false,
            governs: false,
            alias: None,
            feature_level: quorum::FEATURE_LEVEL,
            key: Key::from_material(b"the first key"),
        }
    }

    pub fn votes_of(&self, id: NodeId) -> u32 {
        self.votes.get(&id).copied().unwrap_or(1)
    }

    /// Whether host `id` finds itself here. Its daemon does not start otherwise.
    pub fn covers(&self, id: NodeId) -> bool {
        self.listed.as_ref().is_none_or(|listed| listed.contains(&self.alias.unwrap_or(id)))
    }

    /// The expected votes of a cluster that is founded from this file.
    pub fn expected_votes(&self) -> u32 {
        let listed = self.listed.iter().flatten().map(|&id| self.votes_of(id)).sum();
        self.options.expected_votes.unwrap_or(0).max(listed)
    }

    pub fn spec(&self, id: NodeId, layout: &Layout) -> NodeSpec {
        let host = |link| match layout.named {
            true => Host::Name(format!("n{id}.link{link}")),
            false => Host::Ip(layout.address(id, link).ip()),
        };
        NodeSpec {
            name: Some(format!("n{id}")),
            addresses: (0..layout.links).map(|link| Address { host: host(link), port: None }).collect(),
            votes: self.votes_of(id),
            witness: self.witnesses.contains(&id),
            priority: self.priorities.get(&id).copied().unwrap_or(0),
        }
    }

    pub fn settings(&self, own: NodeId, layout: &Layout) -> Settings {
        let alone = BTreeSet::from([self.alias.unwrap_or(own)]);
        let nodes = self.listed.as_ref().unwrap_or(&alone).iter().map(|&id| (id, self.spec(id, layout))).collect();
        Settings { options: self.options.clone(), listed: self.listed.is_some(), nodes }
    }

    pub fn config(&self, id: NodeId, layout: &Layout) -> Config {
        let id = self.alias.unwrap_or(id);
        Config {
            id,
            cluster_name: CLUSTER_NAME.into(),
            key: self.key.clone(),
            join_only: self.join_only,
            governs: self.governs,
            cluster_uuid: None,
            feature_level: self.feature_level,
            port: PORT,
            multicast: layout.multicast.then(|| layout.group()),
            settings: self.settings(id, layout),
        }
    }
}
