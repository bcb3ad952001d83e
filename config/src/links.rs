//! What a file says of links that is for this host alone, and so stays out of the cluster's record.

use std::fmt::Display;
use std::net::IpAddr;

use quorum::{Address, Config, Host};
use totem::{MAX_LINKS, NodeId};

use crate::ConfigFile;

/// As in corosync, where a priority of 0 counts as this too.
pub const LOWEST_LINK_PRIORITY: u8 = 1;
/// The kernel's limit.
const MAX_INTERFACE_NAME: usize = 15;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnLink {
    pub address: Address,
    /// The name or number of the interface.
    pub zone: Option<String>,
    pub priority: u8,
}

impl ConfigFile {
    pub fn own_links(&self, config: &Config) -> Vec<OwnLink> {
        let document = &self.document;
        let owner = document.local.is_none().then_some(config.id);
        let addresses = config.settings.nodes.get(&config.id).into_iter().flat_map(|spec| &spec.addresses);
        let link = |(link, address): (usize, &Address)| OwnLink {
            address: address.clone(),
            zone: document.zones.get(&(owner, link)).cloned(),
            priority: document.link_priority.get(link).copied().unwrap_or(LOWEST_LINK_PRIORITY),
        };
        addresses.enumerate().map(link).collect()
    }

    /// The number that corosync's tools know each of a node's links by: `count` different ones, below `MAX_LINKS`.
    /// The record may differ from the file for a while, so a link is found by its address first.
    pub fn link_numbers(&self, id: NodeId, addresses: &[Address], count: usize) -> Vec<u8> {
        let written = self.document.nodes.get(&id).map_or(&[][..], |spec| &spec.addresses);
        let mut free: Vec<(u8, Option<&Address>)> =
            self.corosync_links.iter().enumerate().map(|(link, number)| (*number, written.get(link))).collect();
        free.extend((0..MAX_LINKS as u8).filter(|number| !self.corosync_links.contains(number)).map(|it| (it, None)));
        let mut take = |address| Some(free.remove(free.iter().position(|(_, its)| *its == Some(address))?).0);
        let found: Vec<_> = (0..count).map(|link| take(addresses.get(link)?)).collect();
        let mut free = free.into_iter().map(|(number, _)| number);
        found.into_iter().filter_map(|number| number.or_else(|| free.next())).collect()
    }
}

/// Takes the zone out of `fe80::1%eth0` or `[fe80::1%eth0]:5405`, and gives the rest to `parse`.
pub fn parse_zoned<T>(text: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<(T, Option<String>), String> {
    let Some((host, rest)) = text.split_once('%') else { return Ok((parse(text)?, None)) };
    let (zone, port) = rest.split_at(rest.find(']').unwrap_or(rest.len()));
    let plain = format!("{host}{port}");
    if !crate::parse_address(&plain).is_ok_and(|address| is_link_local(&address)) {
        return Err(format!("{text:?} has a zone, which only a link-local address such as \"fe80::1%eth0\" takes"));
    }
    let is_odd = |c: char| c.is_whitespace() || c.is_control() || "/:%".contains(c);
    if !(1..=MAX_INTERFACE_NAME).contains(&zone.len()) || zone.contains(is_odd) {
        return Err(format!("{zone:?} is not the name of an interface"));
    }
    Ok((parse(&plain)?, Some(zone.to_owned())))
}

fn is_link_local(address: &Address) -> bool {
    matches!(address.host, Host::Ip(IpAddr::V6(ip)) if ip.is_unicast_link_local())
}

/// The reverse of `parse_zoned`.
pub fn with_zone(address: impl Display, zone: Option<&String>) -> String {
    let mut text = address.to_string();
    if let Some(zone) = zone {
        text.insert_str(text.find(']').unwrap_or(text.len()), &format!("%{zone}"));
    }
    text
}
