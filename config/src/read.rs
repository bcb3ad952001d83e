//! A tree to a [`Document`]: which keys there are, and what each takes.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use quorum::{
    Address, MAX_EXPECTED_VOTES, MAX_NAME, MAX_STOP_GRACE, MAX_TOKEN_TIMEOUT, MAX_VOTES, MIN_TOKEN_TIMEOUT, NodeSpec,
    TieBreaker,
};
use totem::{MAX_LINKS, MAX_NODES, NodeId};

use super::diagnostic::{Problem, Span};
use super::document::Zones;
use super::links::{LOWEST_LINK_PRIORITY, parse_zoned, with_zone};
use super::tree::{Item, Value, nearest};
use super::value::{check_name, parse_address, parse_listen, parse_local_address};
use super::{Access, Document, Local, QuorumTable, Transport};

const MAX_WINDOW: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_ACCESS_NAMES: usize = 4096;
const ADDRESS_HELP: &str = r#"write one like "192.0.2.1", "192.0.2.1:5405", "[2001:db8::1]:5405" or "alder.example""#;

pub const QUORUM_KEYS: &[&str] = &[
    "expected_votes",
    "auto_tie_breaker",
    "auto_tie_breaker_node",
    "last_man_standing",
    "last_man_standing_window",
    "wait_for_all",
    "two_node",
    "allow_downscale",
    "expected_votes_tracking",
    "stop_grace",
];
const TABLES: &[(&str, &[&str])] = &[
    ("cluster", &["name", "key_file", "join_only"]),
    ("totem", &["transport", "port", "token_timeout", "full_mesh", "multicast_group", "link_priority"]),
    ("quorum", QUORUM_KEYS),
    ("node", &["id", "name", "addresses", "votes", "witness", "priority"]),
    ("local", &["id", "name", "addresses", "votes", "witness", "priority", "clear_node_high_bit"]),
    ("access", &["users", "groups", "program_users", "program_groups"]),
    ("metrics", &["listen"]),
];

/// Corosync's words for ours, where the spelling gives no hint.
const COROSYNC_KEYS: &[(&str, &str)] = &[
    ("cluster_name", "name"),
    ("nodeid", "id"),
    ("ring0_addr", "addresses"),
    ("ring1_addr", "addresses"),
    ("bindnetaddr", "addresses"),
    ("quorum_votes", "votes"),
    ("mcastport", "port"),
    ("knet_link_priority", "link_priority"),
    ("mcastaddr", "multicast_group"),
];

/// Where things stand in the file, for the checks that come after reading.
#[derive(Debug, Default)]
pub struct Places {
    keys: HashMap<String, Span>,
    nodes: BTreeMap<NodeId, Span>,
}

impl Places {
    /// Of a table, or of a value such as `quorum.two_node`.
    pub fn of(&self, path: &str) -> Option<Span> {
        self.keys.get(path).cloned()
    }

    pub fn of_node(&self, id: NodeId) -> Option<Span> {
        self.nodes.get(&id).cloned()
    }
}

fn header(table: &str) -> String {
    if table == "node" { "[[node]]".to_owned() } else { format!("[{table}]") }
}

/// Items whose keys are all known, and each there once.
struct Table<'a> {
    name: &'a str,
    span: Option<Span>,
    items: &'a [Item],
}

impl<'a> Table<'a> {
    fn checked(self, known: &[&str]) -> Result<Self, Problem> {
        for (index, item) in self.items.iter().enumerate() {
            if !known.contains(&item.key.as_str()) {
                return Err(self.unknown(item, known));
            }
            if let Some(first) = self.items[..index].iter().find(|earlier| earlier.key == item.key) {
                let problem = Problem::new(format!("`{}` is set twice", item.key), "keep one, in lower case");
                return Err(problem.at(item.key_span.clone()).after(first.key_span.clone(), "it is set already"));
            }
        }
        Ok(self)
    }

    fn unknown(&self, item: &Item, known: &[&str]) -> Problem {
        let key = item.key.as_str();
        let ours = COROSYNC_KEYS.iter().find(|(theirs, _)| *theirs == key).map_or(key, |(_, ours)| ours);
        let home = TABLES.iter().find(|(_, keys)| keys.contains(&ours)).filter(|_| !known.contains(&ours));
        let help = match (home, nearest(ours, known.iter().copied())) {
            (Some((table, _)), _) => format!("`{ours}` belongs under {}", header(table)),
            (None, Some(table)) if self.name.is_empty() => format!("did you mean {}?", header(table)),
            (None, Some(near)) => format!("did you mean `{near}`?"),
            (None, None) => format!("remove it, or use one of: {}", known.join(", ")),
        };
        let message = match (self.name, &item.value) {
            ("", Value::Text(_)) => format!("unknown key `{key}` outside any table"),
            ("", _) => format!("unknown table `{key}`"),
            (table, _) => format!("unknown key `{key}` in {}", header(table)),
        };
        Problem::new(message, help).at(item.key_span.clone())
    }

    fn open(item: &'a Item) -> Result<Self, Problem> {
        let Value::Table(items) = &item.value else {
            let help = format!("write {} on a line of its own, with its keys below", header(&item.key));
            return Err(item.problem(format!("`{}` must be a table", item.key), help));
        };
        let known = TABLES.iter().find(|(name, _)| *name == item.key).map_or(&[][..], |(_, keys)| keys);
        Self { name: &item.key, span: Some(item.span.clone()), items }.checked(known)
    }

    fn get(&self, key: &str) -> Option<&'a Item> {
        self.items.iter().find(|item| item.key == key)
    }

    /// A table that is missing reads as an empty one.
    fn table(&self, name: &'a str) -> Result<Self, Problem> {
        self.get(name).map_or(Ok(Self { name, span: None, items: &[] }), Self::open)
    }

    fn read<T>(&self, key: &str, read: impl FnOnce(&Item) -> Result<T, Problem>) -> Result<Option<T>, Problem> {
        self.get(key).map(read).transpose()
    }

    fn require(&self, key: &str, example: &str) -> Result<&'a Item, Problem> {
        self.get(key).ok_or_else(|| {
            let table = header(self.name);
            let help = format!("add a line such as `{key} = {example}` under {table}");
            Problem::new(format!("{table} has no `{key}`"), help).at(self.span.clone())
        })
    }
}

pub fn document(tree: &[Item]) -> Result<(Document, Places), Problem> {
    let names: Vec<&str> = TABLES.iter().map(|(name, _)| *name).collect();
    let top = Table { name: "", span: None, items: tree }.checked(&names)?;
    let (cluster, totem, access) = (top.table("cluster")?, top.table("totem")?, top.table("access")?);
    let listen_help = r#"write a port such as 9405, for loopback, or an address such as "0.0.0.0:9405""#;
    let mut zones = Zones::new();
    let mut document = Document {
        cluster_name: name(cluster.require("name", "\"web\"")?)?,
        key_file: cluster.read("key_file", key_file)?.map(Into::into),
        join_only: cluster.read("join_only", Item::boolean)?.unwrap_or(false),
        transport: totem.read("transport", transport)?.unwrap_or_default(),
        port: totem.read("port", port)?,
        token_timeout: totem.read("token_timeout", |item| item.duration(MIN_TOKEN_TIMEOUT..=MAX_TOKEN_TIMEOUT))?,
        full_mesh: totem.read("full_mesh", Item::boolean)?.unwrap_or(false),
        multicast_group: totem.read("multicast_group", group)?,
        link_priority: totem.read("link_priority", link_priority)?.unwrap_or_default(),
        quorum: quorum(&top.table("quorum")?)?,
        nodes: BTreeMap::new(),
        local: top.read("local", |item| local(&Table::open(item)?, &mut zones))?,
        zones,
        access: Access {
            users: access.read("users", access_names)?.unwrap_or_default(),
            groups: access.read("groups", access_names)?.unwrap_or_default(),
            program_users: access.read("program_users", access_names)?.unwrap_or_default(),
            program_groups: access.read("program_groups", access_names)?.unwrap_or_default(),
        },
        metrics: top.table("metrics")?.read("listen", |item| item.parsed(listen_help, parse_listen))?,
    };
    let mut places = Places::default();
    for table in tree {
        places.keys.insert(table.key.clone(), table.span.clone());
        if let Value::Table(items) = &table.value {
            places.keys.extend(items.iter().map(|item| (format!("{}.{}", table.key, item.key), item.span.clone())));
        }
    }
    if let Some(list) = top.get("node") {
        nodes(at_most(list, MAX_NODES, "nodes")?, &mut document, &mut places)?;
    }
    Ok((document, places))
}

fn at_most<'a>(item: &'a Item, limit: usize, what: &str) -> Result<&'a [Item], Problem> {
    match item.list().get(limit) {
        Some(extra) => Err(extra.problem(format!("there are more than {limit} {what}"), "list fewer")),
        None => Ok(item.list()),
    }
}

fn name(item: &Item) -> Result<String, Problem> {
    item.parsed(&format!("write a name of 1 to {MAX_NAME} bytes, on one line"), check_name)
}

fn key_file(item: &Item) -> Result<String, Problem> {
    item.parsed("write the path of the key; every cluster needs one", |text| match text {
        "" => Err("it is empty".to_owned()),
        _ if text.contains(char::is_control) => Err(format!("{text:?} holds a control character")),
        _ => Ok(text.to_owned()),
    })
}

pub fn port(item: &Item) -> Result<u16, Problem> {
    item.number(1..=u16::MAX.into()).map(|port| port as u16)
}

pub fn id(item: &Item) -> Result<NodeId, Problem> {
    item.number(1..=u32::MAX).map(|id| NodeId::new(id).expect("the range starts at 1"))
}

/// With its zone, if it has one.
pub fn address(item: &Item) -> Result<(Address, Option<String>), Problem> {
    item.parsed(ADDRESS_HELP, |text| parse_zoned(text, parse_address))
}

fn link_priority(item: &Item) -> Result<Vec<u8>, Problem> {
    let priority = |item: &Item| Ok((item.number(0..=u8::MAX.into())? as u8).max(LOWEST_LINK_PRIORITY));
    at_most(item, MAX_LINKS, "link priorities")?.iter().map(priority).collect()
}

fn transport(item: &Item) -> Result<Transport, Problem> {
    let help = r#"write "unicast" (corosync's knet and udpu) or "multicast" (its udp)"#;
    item.parsed(help, |text| match text.to_ascii_lowercase().as_str() {
        "unicast" => Ok(Transport::Unicast),
        "multicast" => Ok(Transport::Multicast),
        _ => Err(format!("{text:?} is not a transport")),
    })
}

fn group(item: &Item) -> Result<IpAddr, Problem> {
    item.parsed(r#"write a group such as "239.192.0.1" or "ff15::1"; the port is `port`"#, |text| {
        text.parse().ok().filter(IpAddr::is_multicast).ok_or_else(|| format!("{text:?} is not a multicast address"))
    })
}

fn access_names(item: &Item) -> Result<Vec<String>, Problem> {
    at_most(item, MAX_ACCESS_NAMES, &item.key)?.iter().map(name).collect()
}

fn quorum(table: &Table<'_>) -> Result<QuorumTable, Problem> {
    let switch = |key| table.read(key, Item::boolean);
    let time = |key, most| table.read(key, |item| item.duration(Duration::ZERO..=most));
    Ok(QuorumTable {
        expected_votes: table.read("expected_votes", |item| item.number(1..=MAX_EXPECTED_VOTES))?,
        auto_tie_breaker: switch("auto_tie_breaker")?,
        auto_tie_breaker_node: table.read("auto_tie_breaker_node", tie_breaker)?,
        last_man_standing: switch("last_man_standing")?,
        last_man_standing_window: time("last_man_standing_window", MAX_WINDOW)?,
        wait_for_all: switch("wait_for_all")?,
        two_node: switch("two_node")?,
        allow_downscale: switch("allow_downscale")?,
        expected_votes_tracking: switch("expected_votes_tracking")?,
        stop_grace: time("stop_grace", MAX_STOP_GRACE)?,
    })
}

fn tie_breaker(item: &Item) -> Result<TieBreaker, Problem> {
    let words = item.list().iter().map(Item::text).collect::<Result<Vec<_>, _>>()?.join(" ").to_ascii_lowercase();
    let ids = words.split([' ', '\t', ',']).filter(|word| !word.is_empty()).map(str::parse);
    match (words.as_str(), ids.collect::<Result<Vec<NodeId>, _>>()) {
        ("lowest", _) => Ok(TieBreaker::Lowest),
        ("highest", _) => Ok(TieBreaker::Highest),
        (_, Ok(ids)) if (1..=MAX_NODES).contains(&ids.len()) => Ok(TieBreaker::List(ids)),
        _ => Err(item.problem(
            format!("bad `auto_tie_breaker_node`: {words:?} is neither a rule nor a list of node ids"),
            r#"write "lowest", "highest" or ids such as [3, 1, 5]"#,
        )),
    }
}

/// All of a node but its id and addresses.
fn spec(table: &Table<'_>) -> Result<NodeSpec, Problem> {
    let defaults = NodeSpec::default();
    Ok(NodeSpec {
        name: table.read("name", name)?,
        addresses: Vec::new(),
        votes: table.read("votes", |item| item.number(0..=MAX_VOTES))?.unwrap_or(defaults.votes),
        witness: table.read("witness", Item::boolean)?.unwrap_or(defaults.witness),
        priority: table.read("priority", |item| item.number(0..=u32::MAX))?.unwrap_or(defaults.priority),
    })
}

fn links<'a>(table: &Table<'a>) -> Result<&'a [Item], Problem> {
    let item = table.require("addresses", "[\"192.0.2.1\"]")?;
    match at_most(item, MAX_LINKS, "addresses on one node")? {
        [] => Err(item.problem("`addresses` is empty", ADDRESS_HELP)),
        links => Ok(links),
    }
}

fn local(table: &Table<'_>, zones: &mut Zones) -> Result<Local, Problem> {
    let addresses = links(table)?.iter().enumerate().map(|(link, item)| {
        let (address, zone) = item.parsed(ADDRESS_HELP, |text| parse_zoned(text, parse_local_address))?;
        zones.extend(zone.map(|zone| ((None, link), zone)));
        Ok(address)
    });
    Ok(Local {
        id: table.read("id", id)?,
        clear_node_high_bit: table.read("clear_node_high_bit", Item::boolean)?.unwrap_or(false),
        addresses: addresses.collect::<Result<_, _>>()?,
        spec: spec(table)?,
    })
}

/// Who first used each id, name and address.
#[derive(Default)]
struct Claims(HashMap<String, (Span, String)>);

impl Claims {
    fn claim(&mut self, what: String, item: &Item, owner: &str, help: impl FnOnce() -> String) -> Result<(), Problem> {
        match self.0.insert(what.to_lowercase(), (item.span.clone(), format!("{owner} has it"))) {
            Some((first, label)) => Err(item.problem(format!("{what} is used twice"), help()).after(first, label)),
            None => Ok(()),
        }
    }
}

fn nodes(list: &[Item], document: &mut Document, places: &mut Places) -> Result<(), Problem> {
    let tables = list.iter().map(Table::open).collect::<Result<Vec<_>, _>>()?;
    let free_id = || {
        let used: Vec<u32> = tables.iter().filter_map(|table| id(table.get("id")?).ok()).map(NodeId::get).collect();
        (1..).find(|id| !used.contains(id)).unwrap_or(0)
    };
    let mut claims = Claims::default();
    for table in &tables {
        let id_item = table.require("id", "1")?;
        let (id, mut node) = (id(id_item)?, spec(table)?);
        let owner = node.name.as_ref().map_or_else(|| format!("node {id}"), |name| format!("{name:?}"));
        let help = || format!("give each node its own id; {} is free", free_id());
        claims.claim(format!("node id {id}"), id_item, &owner, help)?;
        if let (Some(name), Some(item)) = (&node.name, table.get("name")) {
            let help = || "give each node its own name".to_owned();
            claims.claim(format!("the name {name:?}"), item, &format!("node {id}"), help)?;
        }
        for (link, item) in links(table)?.iter().enumerate() {
            let (address, zone) = address(item)?;
            let with_port = Address { port: address.port.or(Some(document.port())), host: address.host.clone() };
            let help = || "give each node its own address or, on one host, its own port".to_owned();
            claims.claim(format!("the address {}", with_zone(&with_port, zone.as_ref())), item, &owner, help)?;
            // A node may have one address on several interfaces, but the record has no zones to tell nodes apart by.
            if zone.is_some() && !node.addresses.contains(&address) {
                claims.claim(format!("the address {with_port}"), item, &owner, help)?;
            }
            document.zones.extend(zone.map(|zone| ((Some(id), link), zone)));
            node.addresses.push(address);
        }
        places.nodes.extend(table.get("addresses").map(|item| (id, item.span.clone())));
        document.nodes.insert(id, node);
    }
    Ok(())
}
