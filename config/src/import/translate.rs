//! Corosync's keys as ours. Values stay text, for the config's reader to check.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use quorum::{Address, Host, MAX_TOKEN_TIMEOUT, MAX_VOTES, MIN_TOKEN_TIMEOUT};
use totem::MAX_LINKS;

use super::syntax::{Block, Conf, Entry};
use crate::diagnostic::{Problem, Span};
use crate::host::Machine;
use crate::links::{LOWEST_LINK_PRIORITY, with_zone};
use crate::tree::{Item, Value};
use crate::{DEFAULT_PORT, DEVICE_ID, QNETD_PORT, format_duration, id_from_address, read};

const DEFAULT_TOKEN_MS: u64 = 3000;
const DEFAULT_COEFFICIENT_MS: u64 = 650;
const FALLBACK_NAME: &str = "corosync";

pub struct Translation {
    pub tree: Vec<Item>,
    /// What changes its meaning on the way.
    pub notes: Vec<Problem>,
    /// How long corosync keeps a stalled node under this file.
    pub stall: Duration,
    /// The number of each link that is in use.
    pub links: Vec<u8>,
}

fn text(key: &str, span: &Span, value: impl ToString) -> Item {
    Item::new(key, span.clone(), Value::Text(value.to_string()))
}

fn table(key: &str, span: &Span, items: impl IntoIterator<Item = Option<Item>>) -> Item {
    Item::new(key, span.clone(), Value::Table(items.into_iter().flatten().collect()))
}

fn list(key: &str, items: Vec<Item>) -> Item {
    Item::new(key, items.first().map_or(0..0, |item| item.span.clone()), Value::List(items))
}

fn field<'a>(table: &'a Item, key: &str) -> Option<&'a Item> {
    let Value::Table(items) = &table.value else { return None };
    items.iter().find(|item| item.key == key)
}

fn number(entry: Option<&Entry>) -> Result<Option<u64>, Problem> {
    entry.map(|entry| entry.take().number(0..=u32::MAX).map(u64::from)).transpose()
}

pub fn translate(conf: &Conf, machine: &dyn Machine) -> Result<Translation, Problem> {
    let Some(totem) = conf.blocks("totem").next() else {
        return Err(Problem::new("there is no `totem` section", "check that this is a corosync.conf"));
    };
    let mut translator = Translator::new(conf, machine)?;
    let links = translator.links_in_use();
    let mut nodes = translator.nodes()?;
    let (token_timeout, stall) = translator.timeouts(nodes.len(), totem.span)?;
    let multicast = translator.is_multicast(!nodes.is_empty())?;
    let transport_span = conf.get("totem.transport").map_or(totem.span, |entry| &entry.span);
    let group = translator.link_entry(0, "mcastaddr").filter(|_| multicast);
    let totem_keys = [
        Some(text("transport", transport_span, if multicast { "multicast" } else { "unicast" })),
        translator.link_entry(0, "mcastport").map(|entry| entry.take_as("port")),
        group.map(|entry| entry.take_as("multicast_group")),
        Some(token_timeout),
        translator.link_priority(&links),
        Some(text("full_mesh", totem.span, true)),
    ];
    let mut tree = vec![translator.cluster(totem.span), table("totem", totem.span, totem_keys)];
    tree.push(table("quorum", totem.span, translator.quorum()));
    if nodes.is_empty() {
        tree.extend(translator.local()?);
    } else {
        nodes.extend(translator.witness(&nodes)?);
        tree.push(list("node", nodes));
    }
    Ok(Translation { tree, notes: translator.notes, stall, links })
}

struct Translator<'a> {
    conf: &'a Conf,
    machine: &'a dyn Machine,
    /// The `interface` sections, by link number.
    links: BTreeMap<u64, Vec<Block<'a>>>,
    /// The links whose port is not link 0's.
    own_ports: BTreeMap<u64, u16>,
    clear_high_bit: bool,
    notes: Vec<Problem>,
}

impl<'a> Translator<'a> {
    fn new(conf: &'a Conf, machine: &'a dyn Machine) -> Result<Self, Problem> {
        let high_bit = conf.get("totem.clear_node_high_bit").map(|entry| entry.take().boolean()).transpose()?;
        let (links, own_ports, notes) = Default::default();
        let mut this = Self { conf, machine, links, own_ports, clear_high_bit: high_bit.unwrap_or(false), notes };
        for block in conf.blocks("totem.interface") {
            let written = block.get("linknumber").or_else(|| block.get("ringnumber"));
            let link = written.map(|entry| entry.take().number(0..=MAX_LINKS as u32 - 1)).transpose()?;
            this.links.entry(link.unwrap_or(0).into()).or_default().push(block);
        }
        for link in 0..MAX_LINKS as u64 {
            if let Some(entry) = this.link_entry(link, "mcastport") {
                this.own_ports.insert(link, read::port(&entry.take())?);
            }
        }
        let first = this.own_ports.get(&0).copied().unwrap_or(DEFAULT_PORT);
        this.own_ports.retain(|_, port| *port != first);
        Ok(this)
    }

    fn link_entry(&self, link: u64, key: &str) -> Option<&'a Entry> {
        self.links.get(&link)?.iter().rev().find_map(|block| block.get(key))
    }

    fn links_in_use(&self) -> Vec<u8> {
        let has_list = self.conf.blocks("nodelist.node").next().is_some();
        let is_used = |&link: &u8| match has_list {
            true => self.conf.blocks("nodelist.node").any(|node| node.get(&format!("ring{link}_addr")).is_some()),
            false => self.links.contains_key(&link.into()),
        };
        (0..MAX_LINKS as u8).filter(is_used).collect()
    }

    fn link_priority(&mut self, links: &[u8]) -> Option<Item> {
        let written: Vec<_> = links.iter().map(|&link| self.link_entry(link.into(), "knet_link_priority")).collect();
        let span = &written.iter().flatten().next()?.span;
        let help = "messages take the working link with the highest priority, as before";
        self.note(span.clone(), "`knet_link_priority` becomes `link_priority`", help);
        let or_lowest = |entry: &Option<&Entry>| {
            entry.map_or_else(|| text("link_priority", span, LOWEST_LINK_PRIORITY), Entry::take)
        };
        Some(list("link_priority", written.iter().map(or_lowest).collect()))
    }

    fn note(&mut self, span: impl Into<Option<Span>>, message: impl Into<String>, help: impl Into<String>) {
        self.notes.push(Problem::new(message, help).at(span));
    }

    fn cluster(&mut self, totem: &Span) -> Item {
        let name = self.conf.get("totem.cluster_name").map(|entry| entry.take_as("name"));
        if name.is_none() {
            let message = format!("there is no `cluster_name`, so the cluster is named {FALLBACK_NAME:?}");
            self.note(None, message, "any name will do, if every host has the same");
        }
        let is_name = |entry: &&Entry| entry.had_comment && ["cluster_name", "name"].contains(&entry.key());
        if let Some(entry) = self.conf.entries.iter().find(is_name) {
            let message = "corosync takes a comment after a name for a part of it; here it is left out";
            self.note(entry.span.clone(), message, "move the comment to a line of its own");
        }
        let key_file = self.conf.get("totem.keyfile").map(|entry| entry.take_as("key_file"));
        if let Some(item) = &key_file {
            let help = "the user that runs quorumd must be able to read that file";
            self.note(item.span.clone(), "`keyfile` becomes `key_file`", help);
        }
        table("cluster", totem, [name.or_else(|| Some(text("name", totem, FALLBACK_NAME))), key_file])
    }

    fn is_multicast(&self, has_list: bool) -> Result<bool, Problem> {
        let Some(entry) = self.conf.get("totem.transport") else { return Ok(!has_list) };
        entry.take().parsed("write knet, udpu or udp", |name| match name.to_ascii_lowercase().as_str() {
            "knet" | "udpu" => Ok(false),
            "udp" => Ok(true),
            _ => Err(format!("{name:?} has no equivalent")),
        })
    }

    /// Our `token_timeout`, and how long corosync keeps a stalled node. To corosync, a time of 0 means its default.
    fn timeouts(&mut self, nodes: usize, totem: &Span) -> Result<(Item, Duration), Problem> {
        let token_entry = self.conf.get("totem.token");
        let token = number(token_entry)?.filter(|&ms| ms != 0).unwrap_or(DEFAULT_TOKEN_MS);
        let peek = |path| self.conf.get(path).and_then(|entry| entry.value.parse::<u32>().ok()).map(u64::from);
        let consensus = number(self.conf.get("totem.consensus"))?;
        let with_consensus =
            |token: u64| Duration::from_millis(token + consensus.filter(|&ms| ms != 0).unwrap_or(token * 6 / 5));
        let growth = peek("totem.token_coefficient").unwrap_or(DEFAULT_COEFFICIENT_MS) * nodes.saturating_sub(2) as u64;
        let (sum, stall) = (with_consensus(token), with_consensus(token + growth));
        let span = token_entry.map_or(totem, |entry| &entry.span);
        let timeout = sum.clamp(MIN_TOKEN_TIMEOUT, MAX_TOKEN_TIMEOUT);
        if timeout != sum {
            let message = format!("`token` and `consensus` make {}, which is out of range", format_duration(sum));
            self.note(span.clone(), message, format!("`token_timeout` is {} instead", format_duration(timeout)));
        }
        Ok((text("token_timeout", span, timeout.as_millis()), stall))
    }

    fn quorum(&mut self) -> Vec<Option<Item>> {
        let provider = self.conf.get("quorum.provider");
        match provider.filter(|entry| entry.value.eq_ignore_ascii_case("corosync_votequorum")) {
            Some(entry) => drop(entry.take()),
            None => self.note(
                None,
                "the file does not use votequorum, and quorumd always counts votes",
                "expect hosts without a majority to be inquorate",
            ),
        }
        let options = read::QUORUM_KEYS.iter().filter_map(|key| self.conf.get(&format!("quorum.{key}")));
        let means_unset = |entry: &Entry| entry.key() == "expected_votes" && entry.value == "0";
        options.map(|entry| (!means_unset(entry)).then(|| entry.take())).collect()
    }

    fn address(&self, entry: &Entry, link: u64) -> Result<Item, Problem> {
        let (address, zone) = read::address(&entry.take())?;
        let port = address.port.or(self.own_ports.get(&link).copied());
        Ok(text("addresses", &entry.span, with_zone(Address { port, ..address }, zone.as_ref())))
    }

    fn node(&self, span: &Span, block: Option<Block<'_>>, links: &[(u64, &Entry)]) -> Result<Item, Problem> {
        let Some((_, first)) = links.first() else {
            let help = "give it a `ring0_addr`, or remove it";
            return Err(Problem::new("this node has neither an address nor a name", help).at(span.clone()));
        };
        let carry = |theirs, ours| Some(block?.get(theirs)?.take_as(ours));
        let id = carry("nodeid", "id").map_or_else(|| self.derived_id(first), Ok)?;
        let addresses = links.iter().map(|(link, entry)| self.address(entry, *link)).collect::<Result<_, _>>()?;
        let keys =
            [Some(id), carry("name", "name"), Some(list("addresses", addresses)), carry("quorum_votes", "votes")];
        Ok(table("node", span, keys))
    }

    fn derived_id(&self, entry: &Entry) -> Result<Item, Problem> {
        let ip = match read::address(&entry.take())?.0.host {
            Host::Ip(IpAddr::V4(ip)) => Ok(ip),
            Host::Ip(IpAddr::V6(_)) => Err("one can be derived only from an IPv4 address".to_owned()),
            Host::Name(name) => self.address_of(&name),
        };
        let derive = |ip| id_from_address(ip, self.clear_high_bit).ok_or(format!("{ip} would give it the id 0"));
        ip.and_then(derive).map(|id| text("id", &entry.span, id)).map_err(|cause| {
            let help = "add the `nodeid` that `corosync-quorumtool -l` shows for it";
            Problem::new(format!("this node has no `nodeid`, and {cause}"), help).at(entry.span.clone())
        })
    }

    /// Corosync takes the first IPv4 address. Debian's 127.0.1.1 would give a host an id that no other knows it by.
    fn address_of(&self, name: &str) -> Result<Ipv4Addr, String> {
        let ipv4 = |ip| if let IpAddr::V4(ip) = ip { Some(ip) } else { None };
        let first = self.machine.resolve(name).into_iter().filter_map(ipv4).min_by_key(Ipv4Addr::is_loopback);
        match first {
            Some(ip) if ip.is_loopback() && self.conf.blocks("nodelist.node").count() > 1 => {
                Err(format!("{name} resolves only to {ip} here, so other hosts would derive another"))
            }
            Some(ip) => Ok(ip),
            None => Err(format!("{name} resolves to no IPv4 address to derive one from")),
        }
    }

    fn nodes(&mut self) -> Result<Vec<Item>, Problem> {
        let listed = self.conf.blocks("nodelist.node").map(|block| {
            let numbered =
                (0..MAX_LINKS as u64).filter_map(|link| Some((link, block.get(&format!("ring{link}_addr"))?)));
            let mut links: Vec<_> = numbered.collect();
            if links.is_empty() {
                links.extend(block.get("name").map(|name| (0, name)));
            }
            self.node(block.span, Some(block), &links)
        });
        let listed = listed.collect::<Result<Vec<_>, _>>()?;
        if !listed.is_empty() {
            return Ok(listed);
        }
        let members = self.members()?;
        if let Some(first) = members.first() {
            let message = "each `memberaddr` becomes a node, with an id derived from its address";
            self.note(first.span.clone(), message, "check that every interface lists the members in the same order");
        }
        Ok(members)
    }

    /// The older form of a node list: each interface names the members, in the same order.
    fn members(&self) -> Result<Vec<Item>, Problem> {
        let mut members: BTreeMap<usize, Vec<(u64, &Entry)>> = BTreeMap::new();
        for (&link, blocks) in &self.links {
            for (position, entry) in blocks.iter().flat_map(|block| block.all("member.memberaddr")).enumerate() {
                members.entry(position).or_default().push((link, entry));
            }
        }
        members.values().map(|links| self.node(&links[0].1.span, None, links)).collect()
    }

    fn witness(&mut self, nodes: &[Item]) -> Result<Option<Item>, Problem> {
        let Some(host) = self.conf.get("quorum.device.net.host") else { return Ok(None) };
        let (address, zone) = read::address(&host.take())?;
        let written = self.conf.get("quorum.device.net.witness_port").map(|entry| read::port(&entry.take()));
        // On a node's own address, that node has the cluster's port.
        let is_here = |entry: &Entry| entry.path.starts_with("nodelist.") && entry.value == host.value;
        let port = written.transpose()?.or(self.conf.entries.iter().any(is_here).then_some(QNETD_PORT));
        let address = with_zone(Address { port: address.port.or(port), ..address }, zone.as_ref());
        let votes = nodes.iter().map(|node| field(node, "votes").map_or(Ok(1), |votes| votes.number(0..=MAX_VOTES)));
        let listed_votes: u64 = votes.map(|votes| votes.map(u64::from)).sum::<Result<_, _>>()?;
        // Votequorum's default for a device.
        let votes = number(self.conf.get("quorum.device.votes"))?.unwrap_or(listed_votes.saturating_sub(1));
        let message = format!("the quorum device becomes node {DEVICE_ID}, a witness with `votes = {votes}`");
        self.note(host.span.clone(), message, "it takes the place of qnetd; `quorumctl witness setup` starts it");
        let span = &host.span;
        let keys = [
            text("id", span, DEVICE_ID),
            text("addresses", span, address),
            text("votes", span, votes),
            text("witness", span, true),
        ];
        Ok(Some(table("node", span, keys.map(Some))))
    }

    fn local(&mut self) -> Result<Option<Item>, Problem> {
        let networks: Vec<_> =
            self.links.keys().filter_map(|&link| Some((link, self.link_entry(link, "bindnetaddr")?))).collect();
        let Some(span) = networks.first().map(|(_, entry)| &entry.span) else { return Ok(None) };
        let addresses = networks.iter().map(|(link, entry)| self.address(entry, *link)).collect::<Result<_, _>>()?;
        let id = self.conf.get("totem.nodeid").map(|entry| entry.take_as("id"));
        let help = match id {
            Some(_) => "the id is this host's alone: import each host's own file",
            None => "each host takes its address in that network, and derives its id from it",
        };
        self.note(span.clone(), "there is no node list, so `bindnetaddr` becomes `addresses` under [local]", help);
        let votes = self.conf.get("quorum.votes").map(Entry::take);
        let high_bit = text("clear_node_high_bit", span, self.clear_high_bit);
        Ok(Some(table("local", span, [id, Some(list("addresses", addresses)), votes, Some(high_bit)])))
    }
}
