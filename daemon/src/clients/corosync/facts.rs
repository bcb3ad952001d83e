//! The node's report, as corosync's clients are to see it.

use std::net::IpAddr;
use std::sync::Arc;

use quorum::{Host, NodeReport, Report};
use quorumd_config::Loaded;
use quorumd_ipc::corosync::{DeviceFacts, LinkFacts, NodeFacts};

use crate::handle::{Command, Gone, NodeHandle};

pub struct Facts {
    pub report: Report,
    pub loaded: Arc<Loaded>,
    /// For each link.
    own_addresses: Vec<Option<IpAddr>>,
}

impl Facts {
    pub async fn gather(handle: &NodeHandle, loaded: Arc<Loaded>) -> Result<Self, Gone> {
        Ok(Self { own_addresses: handle.ask(Command::OwnAddresses).await?, report: handle.report().await?, loaded })
    }

    pub fn is_local(&self, node: &NodeReport) -> bool {
        node.id == self.report.status.node_id
    }

    /// Pacemaker would fence a witness for not running it, so only a witness's own tools see it.
    pub fn shown(&self) -> impl Iterator<Item = &NodeReport> {
        self.report.nodes.iter().filter(|node| {
            let witness = node.spec.witness || self.report.status.ring.member(node.id).is_some_and(|it| it.witness);
            self.is_local(node) || (!witness && (node.listed || node.absence.is_none()))
        })
    }

    pub fn links(&self, node: &NodeReport) -> Vec<LinkFacts> {
        let local = self.is_local(node);
        let count = node.spec.addresses.len().max(if local { self.own_addresses.len() } else { node.links.len() });
        let link = |(index, number): (usize, u8)| {
            let (path, from) = (node.links.get(index), self.own_addresses.get(index).copied().flatten());
            let in_use = if local { from } else { path.and_then(|path| path.address).map(|address| address.ip()) };
            let written = node.spec.addresses.get(index).and_then(|address| match address.host {
                Host::Ip(ip) => Some(ip),
                Host::Name(_) => None,
            });
            LinkFacts {
                number,
                from,
                to: in_use.or(written),
                // Two members that do not represent their ring may never have tried the paths between them.
                up: local || path.and_then(|path| path.up).unwrap_or(node.absence.is_none()),
                packet_size: path.map_or(0, |path| path.packet_size as u32),
            }
        };
        self.loaded.file.link_numbers(node.id, &node.spec.addresses, count).into_iter().enumerate().map(link).collect()
    }

    pub fn node(&self, id: u32) -> Option<NodeFacts> {
        let node = self.shown().find(|node| node.id.get() == id)?;
        let Report { status, options, two_node, wait_for_all, .. } = &self.report;
        Some(NodeFacts {
            member: node.absence.is_none(),
            votes: node.spec.votes,
            links: self.links(node),
            expected_votes: status.expected_votes,
            total_votes: status.total_votes,
            quorum: status.quorum,
            two_node: *two_node,
            wait_for_all: *wait_for_all,
            last_man_standing: options.last_man_standing.is_some(),
            auto_tie_breaker: options.tie_breaker.is_some(),
            allow_downscale: options.allow_downscale,
            device: self.device(),
        })
    }

    /// pcs adds up the votes of the nodes and the device, to tell whether a stop would cost the quorum.
    fn device(&self) -> Option<DeviceFacts> {
        let witnesses = || self.report.nodes.iter().filter(|it| it.spec.witness && it.listed && !self.is_local(it));
        let votes_now = |node: &NodeReport| node.absence.is_none() && !node.stateless && !node.suspended;
        let present = witnesses().any(votes_now);
        let votes = witnesses().filter(|node| votes_now(node) == present).map(|node| node.spec.votes).sum();
        witnesses().next().map(|_| DeviceFacts { present, votes })
    }
}
