//! Where to dial each node: the record's addresses and the file's, so that a cluster can be renumbered.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use totem::{BootTime, MAX_LINKS, NodeId};

use super::Node;
use crate::{Event, Host, NodeSpec};

/// Of a name with more, the first few are dialled.
const ADDRESSES_PER_NAME: usize = 4;

impl Node {
    fn specs(&self) -> impl Iterator<Item = (NodeId, &NodeSpec)> {
        let recorded =
            self.electorate.rules().rolls().flat_map(|roll| &roll.voters).map(|(id, voter)| (*id, &voter.spec));
        recorded.chain(self.config.settings.nodes.iter().map(|(id, spec)| (*id, spec)))
    }

    /// The names that the caller is to keep resolving.
    pub fn host_names(&self) -> BTreeSet<String> {
        let name = |host: &Host| if let Host::Name(name) = host { Some(name.clone()) } else { None };
        self.specs().flat_map(|(_, spec)| &spec.addresses).filter_map(|address| name(&address.host)).collect()
    }

    /// What one of `host_names` resolves to now.
    pub fn handle_resolved(&mut self, now: BootTime, name: &str, addresses: &[IpAddr]) {
        self.input(now, |node| {
            let addresses: Vec<IpAddr> = addresses.iter().copied().take(ADDRESSES_PER_NAME).collect();
            if node.resolved.get(name) != Some(&addresses) {
                node.resolved.insert(name.to_owned(), addresses);
                node.publish_addresses(now);
            }
        });
    }

    pub(super) fn publish_addresses(&mut self, now: BootTime) {
        let mut all: BTreeMap<NodeId, Vec<Vec<SocketAddr>>> = BTreeMap::new();
        for (id, spec) in self.specs() {
            let links = all.entry(id).or_default();
            links.resize(links.len().max(spec.addresses.len().min(MAX_LINKS)), Vec::new());
            for (link, address) in links.iter_mut().zip(&spec.addresses) {
                let ips = match &address.host {
                    Host::Ip(ip) => std::slice::from_ref(ip),
                    Host::Name(name) => self.resolved.get(name).map_or(&[][..], Vec::as_slice),
                };
                for ip in ips {
                    let socket = SocketAddr::new(*ip, address.port.unwrap_or(self.config.port));
                    if !link.contains(&socket) {
                        link.push(socket);
                    }
                }
            }
        }
        self.totem.set_addresses(now, all);
        let names = self.host_names();
        self.resolved.retain(|name, _| names.contains(name));
        if names.iter().any(|name| !self.resolved.contains_key(name)) {
            self.resolved.extend(
                names
                    .into_iter()
                    .filter(|name| !self.resolved.contains_key(name))
                    .map(|name| (name, Vec::new()))
                    .collect::<Vec<_>>(),
            );
            self.events.push_back(Event::Settings { changes: Vec::new() });
        }
    }
}
