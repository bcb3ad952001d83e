//! Which node this host is. Two hosts with one id void every guarantee, so a doubt is an error, never a guess.

use std::collections::BTreeSet;
use std::net::IpAddr;

use quorum::{Address, Host, NodeSpec};
use totem::NodeId;

use super::diagnostic::{Problem, some_of};
use super::document::literal_ip;
use super::host::{Interface, Machine, same_network};
use super::{Document, Local, LocalAddress, id_from_address};

/// Look-ups run side by side, so that a dead resolver costs one timeout and not one for each node.
const RESOLVER_THREADS: usize = 32;

type Nodes<'a> = [(NodeId, &'a NodeSpec)];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Located {
    Found(Identity),
    /// Nothing matches, but an address or a name may yet arrive. It says what was looked for.
    NotYet(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub id: NodeId,
    /// What it was found by, such as "its address".
    pub by: &'static str,
    /// `[local]`, with this host's addresses filled in.
    pub(super) local: Option<NodeSpec>,
}

pub fn locate(
    document: &Document,
    flag: Option<NodeId>,
    stored: Option<NodeId>,
    machine: &impl Machine,
) -> Result<Located, Problem> {
    let written = document.local.as_ref().and_then(|local| local.id);
    let mut given = [(flag, "--node"), (written, "the id in [local]"), (stored, "its stored id")]
        .into_iter()
        .filter_map(|(id, by)| Some(Identity { id: id?, by, local: None }));
    let known = given.next();
    if let Some(first) = &known
        && let Some(other) = given.find(|other| other.id != first.id)
    {
        let message = format!("this host is node {} by {}, but node {} by {}", first.id, first.by, other.id, other.by);
        return Err(Problem::new(message, "make them agree; each node needs a state folder of its own"));
    }
    match (&document.local, known) {
        (Some(local), known) => describe_self(local, known, &interfaces(machine)?),
        (None, Some(known)) if document.nodes.contains_key(&known.id) => Ok(Located::Found(known)),
        (None, Some(Identity { id, by, .. })) => Err(Problem::new(
            format!("this host is node {id} by {by}, but the file lists only {}", some_of(document.nodes.keys())),
            format!("add a [[node]] with `id = {id}`, or check --node and --state-dir"),
        )),
        (None, None) => search(document, machine),
    }
}

fn interfaces(machine: &impl Machine) -> Result<Vec<Interface>, Problem> {
    machine.interfaces().map_err(|error| {
        Problem::new(format!("cannot list this host's addresses: {error}"), "let the daemon open netlink sockets")
    })
}

fn host_names(node: &NodeSpec) -> impl Iterator<Item = &str> {
    node.addresses.iter().filter_map(|address| match &address.host {
        Host::Name(name) => Some(name.as_str()),
        Host::Ip(_) => None,
    })
}

/// Whether one name is the other with a domain after it.
fn is_short_form(a: &str, b: &str) -> bool {
    let extends = |long: &str, short| long.strip_prefix(short).is_some_and(|rest| rest.starts_with('.'));
    extends(a, b) || extends(b, a)
}

/// The one node that passes `test`, if any does.
fn only<'a>(
    nodes: &Nodes<'a>,
    by: &'static str,
    test: impl Fn(NodeId, &'a NodeSpec) -> bool,
) -> Option<Result<Located, Problem>> {
    let ids: Vec<NodeId> = nodes.iter().filter(|(id, node)| test(*id, node)).map(|(id, _)| *id).collect();
    match ids[..] {
        [] => None,
        [id] => Some(Ok(Located::Found(Identity { id, by, local: None }))),
        _ => Some(Err(Problem::new(
            format!("this host matches several nodes by {by}: {}", some_of(ids)),
            "say which it is with `quorumd --node ID`",
        ))),
    }
}

fn search(document: &Document, machine: &impl Machine) -> Result<Located, Problem> {
    let interfaces = interfaces(machine)?;
    let host_name = machine.host_name().to_lowercase();
    // A witness may share a host with a full node, so it comes second.
    let (witnesses, full): (Vec<_>, Vec<_>) =
        document.nodes.iter().map(|(id, node)| (*id, node)).partition(|(_, node)| node.witness);
    let found = search_among(document, &full, &interfaces, &host_name, machine)
        .or_else(|| search_among(document, &witnesses, &interfaces, &host_name, machine));
    found.unwrap_or_else(|| {
        Ok(Located::NotYet(format!(
            "no [[node]] has this host's name ({host_name:?}) or one of its addresses ({}); list it, or give --node",
            some_of(BTreeSet::from_iter(interfaces.iter().map(|interface| interface.ip)))
        )))
    })
}

fn search_among(
    document: &Document,
    nodes: &Nodes<'_>,
    interfaces: &[Interface],
    host_name: &str,
    machine: &impl Machine,
) -> Option<Result<Located, Problem>> {
    let own: BTreeSet<IpAddr> = interfaces.iter().map(|interface| interface.ip).collect();
    let named = |same: fn(&str, &str) -> bool| {
        only(nodes, "its host name", |_, node| {
            let mut names = node.name.as_deref().into_iter().chain(host_names(node));
            names.any(|name| same(name.to_lowercase().trim_end_matches('.'), host_name))
        })
    };
    let by_resolving = || {
        let resolved = resolve_all(nodes, machine);
        let has = |id, test: &dyn Fn(&IpAddr) -> bool| resolved.iter().any(|(node, ip)| *node == id && test(ip));
        // Debian maps a host's own name to 127.0.1.1, which is on no interface.
        only(nodes, "its address", |id, _| has(id, &|ip| !ip.is_loopback() && own.contains(ip))).or_else(|| {
            only(nodes, "a name that resolves to loopback", |id, node| !node.witness && has(id, &IpAddr::is_loopback))
        })
    };
    let is_own = |id, node: &NodeSpec, (link, address): (usize, &Address)| {
        literal_ip(address).is_some_and(|ip| match document.zones.get(&(Some(id), link)) {
            Some(zone) => interfaces.iter().any(|interface| interface.ip == ip && interface.zones.contains(zone)),
            // Every host has these, so a node whose own address is late would take itself for such a witness.
            None if ip.is_loopback() => !node.witness,
            None => own.contains(&ip),
        })
    };
    only(nodes, "its address", |id, node| node.addresses.iter().enumerate().any(|link| is_own(id, node, link)))
        .or_else(|| named(|a, b| a == b))
        .or_else(|| named(is_short_form))
        .or_else(by_resolving)
}

fn resolve_all(nodes: &Nodes<'_>, machine: &impl Machine) -> Vec<(NodeId, IpAddr)> {
    let names: Vec<(NodeId, &str)> =
        nodes.iter().flat_map(|&(id, node)| host_names(node).map(move |name| (id, name))).collect();
    let resolve = |share: &[(NodeId, &str)]| -> Vec<(NodeId, IpAddr)> {
        share.iter().flat_map(|&(id, name)| machine.resolve(name).into_iter().map(move |ip| (id, ip))).collect()
    };
    std::thread::scope(|scope| {
        let shares = names.chunks(names.len().div_ceil(RESOLVER_THREADS).max(1));
        let threads: Vec<_> = shares.map(|share| scope.spawn(move || resolve(share))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap_or_default()).collect()
    })
}

/// The host's addresses that `wanted` may stand for, each interface's primary first.
fn candidates(wanted: &LocalAddress, interfaces: &[Interface]) -> Vec<Address> {
    let (ip, prefix, port) = match wanted {
        LocalAddress::Subnet { network, prefix, port } => (*network, Some(*prefix), *port),
        LocalAddress::Plain(address) => match literal_ip(address) {
            Some(ip) if !ip.is_loopback() && interfaces.iter().all(|own| own.ip != ip) => (ip, None, address.port),
            _ => return vec![address.clone()],
        },
    };
    let inside = interfaces.iter().filter(|own| same_network(own.ip, ip, prefix.unwrap_or(own.prefix)));
    inside.map(|own| Address { host: Host::Ip(own.ip), port }).collect()
}

fn describe_self(local: &Local, known: Option<Identity>, interfaces: &[Interface]) -> Result<Located, Problem> {
    let derive = |address: &Address| match address.host {
        Host::Ip(IpAddr::V4(ip)) => id_from_address(ip, local.clear_node_high_bit),
        _ => None,
    };
    let links: Vec<Vec<Address>> = local.addresses.iter().map(|wanted| candidates(wanted, interfaces)).collect();
    let not_yet = || {
        let own = some_of(interfaces.iter().map(|interface| interface.ip));
        Ok(Located::NotYet(format!("this host has no address in {}; it has {own}", some_of(&local.addresses))))
    };
    let identity = match (known, links.first().map_or(&[][..], Vec::as_slice)) {
        (Some(known), _) if links.iter().any(|link| !link.is_empty()) => known,
        (None, [address]) => {
            let no_id = || Problem::new(format!("no id can be derived from {address}"), "set `id` under [local]");
            Identity { id: derive(address).ok_or_else(no_id)?, by: "its address", local: None }
        }
        (None, several @ [_, _, ..]) => {
            let message = format!("several of this host's addresses could give it its id: {}", some_of(several));
            return Err(Problem::new(message, "write the right one under [local], or set `id` there"));
        }
        _ => return not_yet(),
    };
    // Links go by position, so a subnet that is missing ends the list.
    let addresses = links.iter().zip(&local.addresses).map_while(|(found, wanted)| {
        let as_written = if let LocalAddress::Plain(address) = wanted { Some(address) } else { None };
        found.iter().find(|address| derive(address) == Some(identity.id)).or(found.first()).or(as_written).cloned()
    });
    let spec = NodeSpec { addresses: addresses.collect(), ..local.spec.clone() };
    if spec.addresses.is_empty() { not_yet() } else { Ok(Located::Found(Identity { local: Some(spec), ..identity })) }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::ConfigFile;

    /// Its name, and its addresses, each in a /24 on eth0.
    struct Fake(&'static str, &'static [&'static str]);

    impl Machine for Fake {
        fn interfaces(&self) -> nix::Result<Vec<Interface>> {
            Ok(self
                .1
                .iter()
                .chain(&["127.0.0.1"])
                .map(|ip| Interface { ip: ip.parse().unwrap(), prefix: 24, zones: ["eth0", "2"].map(Into::into) })
                .collect())
        }

        fn host_name(&self) -> String {
            self.0.to_owned()
        }

        fn resolve(&self, name: &str) -> Vec<IpAddr> {
            match name {
                "c-hb" if self.0 == "debian" => vec![[127, 0, 1, 1].into()],
                "c-hb" => vec![[192, 0, 2, 3].into()],
                _ => Vec::new(),
            }
        }
    }

    const LISTED: &str = r#"node = [
        { id = 1, name = "a", addresses = ["192.0.2.1"] },
        { id = 2, name = "b.example", addresses = ["192.0.2.2"] },
        { id = 3, addresses = ["c-hb"] },
    ]"#;

    fn outcome(nodes: &str, flag: u32, stored: u32, machine: Fake) -> String {
        let rest = "[cluster]\nname = 'x'\n[totem]\ntransport = 'multicast'\n[quorum]\nexpected_votes = 3";
        let file = ConfigFile::parse(Path::new("f"), &format!("{nodes}\n{rest}")).unwrap();
        match locate(&file.document, NodeId::new(flag), NodeId::new(stored), &machine) {
            Ok(Located::Found(Identity { id, local: Some(spec), .. })) => {
                format!("{id} at {}", some_of(spec.addresses))
            }
            Ok(Located::Found(identity)) => identity.id.to_string(),
            Ok(Located::NotYet(_)) => "not yet".to_owned(),
            Err(problem) => problem.error_in(Path::new("f")).0.message,
        }
    }

    #[test]
    fn a_listed_host_is_found_by_address_or_name() {
        for (machine, expected) in [
            (Fake("x", &["192.0.2.2"]), "2"),
            (Fake("a", &["192.0.2.2"]), "2"),
            (Fake("A.example", &[]), "1"),
            (Fake("b", &[]), "2"),
            (Fake("b.elsewhere", &[]), "not yet"),
            (Fake("x", &["192.0.2.3"]), "3"),
            (Fake("debian", &[]), "3"),
            (Fake("x", &["192.0.2.1", "192.0.2.2"]), "this host matches several nodes by its address: 1, 2"),
        ] {
            assert_eq!(outcome(LISTED, 0, 0, machine), expected);
        }
    }

    #[test]
    fn a_link_local_address_counts_only_on_the_interface_that_it_names() {
        let nodes = "node = [{ id = 1, addresses = 'fe80::1%eth1' }, { id = 2, addresses = 'fe80::2%eth0' }]";
        assert_eq!(outcome(nodes, 0, 0, Fake("x", &["fe80::1", "fe80::2"])), "2");
        assert_eq!(outcome(&nodes.replace("eth1", "2"), 0, 0, Fake("x", &["fe80::1"])), "1");
    }

    #[test]
    fn a_node_is_never_taken_for_the_witness_on_its_host() {
        let with = |address: &str| {
            LISTED.replace("},\n    ]", &format!("}}, {{ id = 9, addresses = ['{address}'], witness = true }}]"))
        };
        for address in ["127.0.0.1", "192.0.2.9"] {
            assert_eq!(outcome(&with(address), 0, 0, Fake("x", &["192.0.2.1", "192.0.2.9"])), "1");
            assert_eq!(outcome(&with(address), 0, 0, Fake("a", &["192.0.2.9"])), "1");
        }
        assert_eq!(outcome(&with("127.0.0.1"), 0, 0, Fake("x", &[])), "not yet");
        assert_eq!(outcome(&with("192.0.2.9"), 0, 0, Fake("x", &["192.0.2.9"])), "9");
    }

    #[test]
    fn a_given_id_wins_but_must_be_listed_and_agree() {
        let run = |flag, stored| outcome(LISTED, flag, stored, Fake("a", &["192.0.2.1"]));
        assert_eq!([run(2, 0), run(0, 3), run(3, 3)], ["2", "3", "3"]);
        assert!(run(9, 0).contains("lists only 1, 2, 3"));
        assert!(run(1, 2).contains("node 2 by its stored id"));
    }

    #[test]
    fn a_subnet_gives_the_address_and_the_id() {
        let run = |keys: &str, stored, own| outcome(&format!("[local]\n{keys}"), 0, stored, Fake("x", own));
        let (subnet, floating) = ("addresses = ['192.0.2.0/24']", &["192.0.2.9", "192.0.2.21"]);
        assert_eq!(run(subnet, 0, &["10.0.0.1", "192.0.2.21"]), "3221226005 at 192.0.2.21");
        assert_eq!(run(subnet, 0, &["10.0.0.1"]), "not yet");
        assert!(run(subnet, 0, floating).starts_with("several"));
        assert_eq!(run(subnet, 3221226005, floating), "3221226005 at 192.0.2.21");
        let as_corosync = "addresses = ['192.0.2.0']\nclear_node_high_bit = true";
        assert_eq!(run(as_corosync, 0, &["192.0.2.21"]), "1073742357 at 192.0.2.21");
        let two_links = "id = 4\naddresses = ['192.0.2.4', '10.0.0.4']";
        assert_eq!(run(two_links, 0, &["10.0.0.4"]), "4 at 192.0.2.4, 10.0.0.4");
    }
}
