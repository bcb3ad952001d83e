//! Checks of one key against another.

use std::net::IpAddr;

use quorum::TieBreaker;
use totem::NodeId;

use super::diagnostic::{Diagnostic, Error, Problem, Source, some_of};
use super::document::literal_ip;
use super::read::Places;
use super::{Document, Transport};

impl Source {
    /// Refuses a file that no cluster can run on, and warns of keys that will not do what they seem to.
    pub fn cross_check(&self, document: &Document, places: &Places) -> Result<Vec<Diagnostic>, Error> {
        let checker = Checker { document, places };
        if let Some(problem) = checker.fault() {
            return Err(self.error(problem));
        }
        let warnings = [checker.two_node(), checker.expected_votes(), checker.tie_breaker_list()]
            .into_iter()
            .chain([checker.uneven_links(), checker.loopback(), checker.mixed_families()])
            .flatten()
            .chain(checker.idle_keys());
        Ok(warnings.map(|problem| self.warning(problem)).collect())
    }
}

struct Checker<'a> {
    document: &'a Document,
    places: &'a Places,
}

impl Checker<'_> {
    fn at(&self, path: &str, message: impl Into<String>, help: impl Into<String>) -> Option<Problem> {
        Some(Problem::new(message, help).at(self.places.of(path)))
    }

    fn fault(&self) -> Option<Problem> {
        let Document { nodes, local, transport, quorum, .. } = self.document;
        let listed = !nodes.is_empty();
        let multicast = *transport == Transport::Multicast;
        match local {
            Some(_) if listed => {
                self.at("local", "there is both a node list and [local]", "describe this host in a [[node]] instead")
            }
            Some(_) if !multicast => self.at(
                "local",
                "without a node list, hosts can find each other only by multicast",
                "set `transport = \"multicast\"` under [totem], or give each host a [[node]]",
            ),
            Some(_) if quorum.expected_votes.is_none() => self.at(
                "local",
                "without a node list, `expected_votes` is needed",
                "set `expected_votes` under [quorum] to the votes of all hosts together",
            ),
            Some(local) if local.id.is_none() && !local.addresses.first()?.ip().is_some_and(|ip| ip.is_ipv4()) => self
                .at(
                    "local.addresses",
                    "[local] has no `id`, and one can be derived only from an IPv4 address",
                    "set `id` under [local], to another number on each host",
                ),
            None if !listed && multicast => self.at(
                "totem.transport",
                "there is neither a node list nor [local]",
                "give each host a [[node]], or add [local] with this host's `addresses`",
            ),
            None if !listed => {
                self.at("cluster", "there is no node list", "give each host a [[node]], with its `id` and `addresses`")
            }
            None if self.document.listed_votes() == 0 => {
                self.at("node", "no node has a vote, so none can be quorate", "give at least one node `votes = 1`")
            }
            None if nodes.values().all(|node| node.witness) => {
                self.at("node", "every node is a witness, so none can lead", "remove `witness` from at least one")
            }
            _ => self.group_family(),
        }
    }

    fn group_family(&self) -> Option<Problem> {
        let group = self.document.group()?;
        let stranger = self.document.first_link_ips().find(|ip| ip.is_ipv4() != group.is_ipv4())?;
        let message = format!("{stranger} cannot join the multicast group {group}: one is IPv4, the other IPv6");
        let place = self.places.of("totem.multicast_group").or_else(|| self.places.of("totem.transport"));
        Some(Problem::new(message, "use one family for the group and every node's first address").at(place))
    }

    fn two_node(&self) -> Option<Problem> {
        let options = self.document.options();
        let (nodes, expected) = (self.document.nodes.len(), self.document.expected_votes());
        let cause = if !options.two_node || self.document.is_two_node() {
            return None;
        } else if options.tie_breaker.is_some() {
            "`auto_tie_breaker` overrides it".to_owned()
        } else if nodes != 0 && nodes != 2 {
            format!("it needs exactly two nodes, and the file lists {nodes}")
        } else {
            format!("it needs exactly two nodes, and `expected_votes` is {expected}")
        };
        self.at("quorum.two_node", format!("`two_node` has no effect: {cause}"), "remove `two_node`")
    }

    fn expected_votes(&self) -> Option<Problem> {
        let (options, listed) = (self.document.options(), self.document.listed_votes());
        let expected = options.expected_votes.unwrap_or(listed);
        if expected < listed {
            let message = format!(
                "`expected_votes` is below the {listed} listed votes: the cluster expects {listed}, and {expected} is \
                 only the floor of `allow_downscale`"
            );
            let help = match options.allow_downscale {
                true => "nothing needs to change if that is what you meant",
                false => "remove `expected_votes`, or set `allow_downscale = true`",
            };
            self.at("quorum.expected_votes", message, help)
        } else if listed != 0 && expected > 2 * listed {
            let message = format!("the {listed} listed votes cannot make a quorum of {expected} expected votes");
            self.at("quorum.expected_votes", message, "list the missing nodes, or lower `expected_votes`")
        } else {
            None
        }
    }

    fn tie_breaker_list(&self) -> Option<Problem> {
        let Some(TieBreaker::List(ids)) = self.document.options().tie_breaker else { return None };
        let nodes = &self.document.nodes;
        let strangers: Vec<_> = ids.iter().filter(|id| !nodes.is_empty() && !nodes.contains_key(id)).collect();
        strangers.first()?;
        let message = format!("`auto_tie_breaker_node` names ids that no node has: {}", some_of(strangers));
        self.at("quorum.auto_tie_breaker_node", message, format!("choose from {}", some_of(nodes.keys())))
    }

    /// Witnesses are left out: they often stand elsewhere, on one link.
    fn uneven_links(&self) -> Option<Problem> {
        let members = self.document.nodes.iter().filter(|(_, node)| !node.witness);
        let most = members.clone().map(|(_, node)| node.addresses.len()).max()?;
        let (&id, node) = members.clone().find(|(_, node)| node.addresses.len() < most)?;
        let message = format!("node {id} has addresses for {} of the {most} links", node.addresses.len());
        Some(Problem::new(message, "list one address for each link, in the same order").at(self.places.of_node(id)))
    }

    fn first_ips(&self) -> impl Iterator<Item = (NodeId, IpAddr)> {
        self.document.nodes.iter().filter_map(|(&id, node)| Some((id, literal_ip(node.addresses.first()?)?)))
    }

    fn loopback(&self) -> Option<Problem> {
        self.first_ips().find(|(_, ip)| !ip.is_loopback())?;
        let (id, ip) = self.first_ips().find(|(_, ip)| ip.is_loopback())?;
        let message = format!("other hosts cannot reach node {id} at {ip}, a loopback address");
        Some(Problem::new(message, "use its address on the network").at(self.places.of_node(id)))
    }

    fn mixed_families(&self) -> Option<Problem> {
        let (first, first_ip) = self.first_ips().next()?;
        let (id, _) = self.first_ips().find(|(_, ip)| ip.is_ipv4() != first_ip.is_ipv4())?;
        let message = format!("nodes {first} and {id} mix IPv4 and IPv6 on the first link");
        Some(Problem::new(message, "use one family for each link").at(self.places.of_node(id)))
    }

    fn idle_keys(&self) -> impl Iterator<Item = Problem> {
        let options = self.document.options();
        let multicast = self.document.transport == Transport::Multicast;
        let has_floor = options.expected_votes.is_some() || !options.allow_downscale;
        [
            ("quorum", "auto_tie_breaker_node", options.tie_breaker.is_some(), "auto_tie_breaker = true"),
            ("quorum", "last_man_standing_window", options.last_man_standing.is_some(), "last_man_standing = true"),
            ("quorum", "allow_downscale", has_floor, "expected_votes"),
            ("totem", "multicast_group", multicast, "transport = \"multicast\""),
        ]
        .into_iter()
        .filter(|(_, _, in_force, _)| !in_force)
        .filter_map(|(table, key, _, needs)| {
            let place = self.places.of(&format!("{table}.{key}"))?;
            let message = format!("`{key}` has no effect without `{needs}`");
            Some(Problem::new(message, format!("set that, or remove `{key}`")).at(place))
        })
    }
}
