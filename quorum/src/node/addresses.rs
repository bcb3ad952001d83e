//! Where to dial each node: the record's addresses and the file's, so that a cluster can be renumbered.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use totem::{MAX_LINKS, NodeId};

use super::outbox::Outbox;
use crate::rules::Rules;
use crate::{Config, Event, Host, NodeSpec};

/// Of a name with more, the first few are dialled.
const ADDRESSES_PER_NAME: usize = 4;

/// For each node, and each of its links, the addresses to try.
type AddressTable = BTreeMap<NodeId, Vec<Vec<SocketAddr>>>;

#[derive(Default)]
pub struct Addresses {
    resolved: BTreeMap<String, Vec<IpAddr>>,
}

fn specs<'a>(rules: &'a Rules, config: &'a Config) -> impl Iterator<Item = (NodeId, &'a NodeSpec)> {
    let recorded = rules.voter_sets().flat_map(|voter_set| &voter_set.voters).map(|(id, voter)| (*id, &voter.spec));
    recorded.chain(config.settings.nodes.iter().map(|(id, spec)| (*id, spec)))
}

pub fn host_names(rules: &Rules, config: &Config) -> BTreeSet<String> {
    let name = |host: &Host| if let Host::Name(name) = host { Some(name.clone()) } else { None };
    specs(rules, config).flat_map(|(_, spec)| &spec.addresses).filter_map(|address| name(&address.host)).collect()
}

impl Addresses {
    /// True if that is news.
    pub fn learn(&mut self, name: &str, addresses: &[IpAddr]) -> bool {
        let addresses = &addresses[..addresses.len().min(ADDRESSES_PER_NAME)];
        self.resolved.insert(name.to_owned(), addresses.to_vec()).is_none_or(|known| known != addresses)
    }

    /// The table for these rules and this file. If they bring new names, the caller is told to resolve them.
    pub fn refresh(&mut self, rules: &Rules, config: &Config, outbox: &mut Outbox) -> AddressTable {
        let names = host_names(rules, config);
        self.resolved.retain(|name, _| names.contains(name));
        if self.resolved.len() < names.len() {
            for name in names {
                self.resolved.entry(name).or_default();
            }
            outbox.event(Event::Settings { changes: Vec::new() });
        }

        let mut table = AddressTable::new();
        for (id, spec) in specs(rules, config) {
            let links = table.entry(id).or_default();
            links.resize(links.len().max(spec.addresses.len().min(MAX_LINKS)), Vec::new());
            for (link, address) in links.iter_mut().zip(&spec.addresses) {
                let ips = match &address.host {
                    Host::Ip(ip) => std::slice::from_ref(ip),
                    Host::Name(name) => self.resolved.get(name).map_or(&[][..], Vec::as_slice),
                };
                for ip in ips {
                    let socket = SocketAddr::new(*ip, address.port.unwrap_or(config.port));
                    if !link.contains(&socket) {
                        link.push(socket);
                    }
                }
            }
        }
        table
    }
}
