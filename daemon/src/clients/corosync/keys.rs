//! The cmap keys that the daemon fills in: from this host's corosync.conf, if it has one, and from what is in force.

use std::collections::BTreeMap;

use quorum::{Address, Options, Report};
use quorumd_config::Transport;
use quorumd_ipc::corosync::{Number, Value, is_key};
use totem::NodeId;

use super::facts::Facts;

/// A corosync.conf's sections that are not passed on as written: the lists, and what the record decides.
const WITHHELD: [&str; 6] =
    ["nodelist.", "uidgid.", "totem.interface.", "logging.logger_subsys.", "logging.logging_daemon.", "quorum."];

pub type Keys = BTreeMap<String, Value>;

pub fn derive(facts: &Facts, joins: &BTreeMap<NodeId, u32>) -> Keys {
    let loaded = &facts.loaded;
    let mut keys: Keys = loaded.file.corosync_keys.iter().filter_map(|(key, text)| as_written(key, text)).collect();
    let document = &loaded.file.document;
    if document.transport == Transport::Multicast {
        keys.insert("totem.transport".into(), Value::text("udp"));
    }
    keys.insert("totem.cluster_name".into(), Value::text(&document.cluster_name));
    let written = keys.get("totem.consensus").and_then(u32::from_value);
    let (token, consensus) = token_and_consensus(&facts.report.options, written);
    keys.entry("totem.token".into()).or_insert(token.into());
    keys.insert("runtime.config.totem.token".into(), token.into());
    keys.insert("runtime.config.totem.consensus".into(), consensus.into());
    for (number, &priority) in loaded.file.corosync_links.iter().zip(&document.link_priority) {
        keys.insert(format!("totem.interface.{number}.knet_link_priority"), priority.into());
    }
    for (kind, ids) in [("uid", &loaded.allowed.admins.uids), ("gid", &loaded.allowed.admins.gids)] {
        keys.extend(ids.iter().map(|id| (format!("uidgid.config.{kind}.{id}"), 1u8.into())));
    }
    keys.extend(options(&facts.report).map(|(key, value)| (key.to_owned(), value)));
    list_nodes(facts, joins, &mut keys);
    keys
}

/// Tools add the two up to learn when the others go on without a silent node, so their sum is that time. It is split
/// as a corosync.conf splits it, where `consensus` is 1.2 times `token` unless it is written.
fn token_and_consensus(options: &Options, written_consensus: Option<u32>) -> (u32, u32) {
    let [timeout, grace] = [options.token_timeout, options.stop_grace].map(|time| time.as_millis() as u32);
    let token = match written_consensus {
        Some(consensus) if (1..timeout).contains(&consensus) => timeout - consensus,
        _ => (timeout * 5).div_ceil(11),
    };
    (token, timeout - token + grace)
}

fn as_written(key: &str, text: &str) -> Option<(String, Value)> {
    let value = match (key, text.parse::<u32>()) {
        ("totem.config_version", _) => text.parse::<u64>().ok()?.into(),
        (_, Ok(number)) if key.starts_with("totem.") => number.into(),
        _ => Value::text(text),
    };
    let withheld = text.is_empty() || WITHHELD.iter().any(|section| key.starts_with(section));
    (!withheld && is_key(key) && value.is_well_formed()).then(|| (key.to_owned(), value))
}

fn options(report: &Report) -> impl Iterator<Item = (&'static str, Value)> {
    let options = &report.options;
    let on = |option: bool| option.then_some(1u8.into());
    let waiting = report.wait_for_all && report.obstacle.is_some();
    let keys = [
        ("totem.version", Some(2u32.into())),
        ("quorum.provider", Some(Value::text("corosync_votequorum"))),
        ("quorum.expected_votes", options.expected_votes.map(Value::from)),
        ("quorum.two_node", on(report.two_node)),
        ("quorum.wait_for_all", options.wait_for_all.map(|wait| u8::from(wait).into())),
        ("quorum.auto_tie_breaker", on(options.tie_breaker.is_some())),
        ("quorum.allow_downscale", on(options.allow_downscale)),
        ("quorum.last_man_standing", on(options.last_man_standing.is_some())),
        ("quorum.last_man_standing_window", options.last_man_standing.map(|time| (time.as_millis() as u32).into())),
        ("runtime.votequorum.this_node_id", Some(report.status.node_id.get().into())),
        ("runtime.votequorum.two_node", Some(u8::from(report.two_node).into())),
        // Votequorum sets it whenever quorum is missing. `pcs quorum unblock` acts only then.
        ("runtime.votequorum.wait_for_all_status", Some(u8::from(waiting).into())),
    ];
    keys.into_iter().filter_map(|(key, value)| Some((key, value?)))
}

fn list_nodes(facts: &Facts, joins: &BTreeMap<NodeId, u32>, keys: &mut Keys) {
    for (position, node) in (0u32..).zip(facts.shown()) {
        let mut set = |key: &str, value| keys.insert(format!("nodelist.node.{position}.{key}"), value);
        set("nodeid", node.id.get().into());
        set("quorum_votes", node.spec.votes.into());
        if let Some(name) = &node.spec.name {
            set("name", Value::text(name));
        }
        let links = facts.links(node);
        for (link, address) in links.iter().zip(&node.spec.addresses) {
            let address = Address { port: None, ..address.clone() };
            set(&format!("ring{}_addr", link.number), Value::text(address.to_string()));
        }
        if facts.is_local(node) {
            keys.insert("nodelist.local_node_pos".into(), position.into());
        }
        if let Some(&count) = joins.get(&node.id) {
            let mut set = |key: &str, value| keys.insert(format!("runtime.members.{}.{key}", node.id), value);
            let addresses: String =
                links.iter().filter_map(|it| Some(format!("r({}) ip({}) ", it.number, it.to?))).collect();
            set("ip", Value::text(addresses));
            set("join_count", count.into());
            set("status", Value::text(if node.absence.is_none() { "joined" } else { "left" }));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn token_and_consensus_are_the_files_and_add_up_to_the_wait() {
        let split = |timeout, grace, written| {
            let [token_timeout, stop_grace] = [timeout, grace].map(Duration::from_millis);
            token_and_consensus(&Options { token_timeout, stop_grace, ..Options::default() }, written)
        };
        assert_eq!(split(6600, 0, None), (3000, 3600));
        assert_eq!(split(1001 + 1201, 0, Some(0)), (1001, 1201));
        assert_eq!(split(6000, 0, Some(5000)), (1000, 5000));
        assert_eq!(split(2200, 500, Some(9000)), (1000, 1700));
    }

    #[test]
    fn written_keys_get_corosyncs_types() {
        let value = |key, text| as_written(key, text).map(|(_, value)| value);
        assert_eq!(value("totem.config_version", "5000000000"), Some(5_000_000_000u64.into()));
        assert_eq!(value("totem.consensus", "3600"), Some(3600u32.into()));
        assert_eq!(value("totem.keyfile", "/etc/key"), Some(Value::text("/etc/key")));
        assert_eq!(value("logging.debug", "1"), Some(Value::text("1")));
        assert_eq!(value("quorum.device.model", "net"), None);
    }
}
