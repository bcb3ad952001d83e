//! A [`Document`] as TOML.

use std::fmt::Display;

use quorum::{NodeSpec, TieBreaker};
use totem::NodeId;

use super::links::with_zone;
use super::{Document, format_duration};

/// A key, and its value in TOML if it is set.
type Line = (&'static str, Option<String>);

fn bare(value: impl Display) -> String {
    value.to_string()
}

fn quoted(value: impl Display) -> String {
    toml::Value::String(value.to_string()).to_string()
}

fn list<T>(items: &[T], spell: impl Fn(&T) -> String) -> Option<String> {
    (!items.is_empty()).then(|| format!("[{}]", items.iter().map(spell).collect::<Vec<_>>().join(", ")))
}

fn unless<T: PartialEq + Display>(value: T, default: T) -> Option<String> {
    (value != default).then(|| bare(value))
}

/// Nothing, if no key is set.
fn table(header: &str, lines: impl IntoIterator<Item = Line>) -> Option<String> {
    let body: String = lines.into_iter().filter_map(|(key, value)| Some(format!("{key} = {}\n", value?))).collect();
    (!body.is_empty()).then(|| format!("{header}\n{body}"))
}

fn node_lines(id: Option<NodeId>, spec: &NodeSpec, addresses: &[impl Display]) -> [Line; 6] {
    let defaults = NodeSpec::default();
    [
        ("id", id.map(bare)),
        ("name", spec.name.as_ref().map(quoted)),
        ("addresses", list(addresses, |address| quoted(address))),
        ("votes", unless(spec.votes, defaults.votes)),
        ("witness", unless(spec.witness, defaults.witness)),
        ("priority", unless(spec.priority, defaults.priority)),
    ]
}

pub fn node(header: &str, id: NodeId, spec: &NodeSpec) -> String {
    table(header, node_lines(Some(id), spec, &spec.addresses)).unwrap_or_default()
}

impl Document {
    /// Text that reads back as this document.
    pub fn to_toml(&self) -> String {
        let cluster = [
            ("name", Some(quoted(&self.cluster_name))),
            ("key_file", self.key_file.as_ref().map(|path| quoted(path.display()))),
            ("join_only", unless(self.join_only, false)),
        ];
        let totem = [
            ("transport", Some(quoted(self.transport))),
            ("port", self.port.map(bare)),
            ("token_timeout", self.token_timeout.map(format_duration).map(quoted)),
            ("full_mesh", unless(self.full_mesh, false)),
            ("multicast_group", self.multicast_group.map(quoted)),
            ("link_priority", list(&self.link_priority, |priority| bare(priority))),
        ];
        let names = |names: &[String]| list(names, |name| quoted(name));
        let access = [
            ("users", names(&self.access.users)),
            ("groups", names(&self.access.groups)),
            ("program_users", names(&self.access.program_users)),
            ("program_groups", names(&self.access.program_groups)),
        ];
        let mut tables = vec![
            table("[cluster]", cluster),
            table("[totem]", totem),
            table("[quorum]", self.quorum_lines()),
            table("[access]", access),
            table("[metrics]", [("listen", self.metrics.map(quoted))]),
        ];
        for (&id, spec) in &self.nodes {
            tables.push(table("[[node]]", node_lines(Some(id), spec, &self.zoned(Some(id), &spec.addresses))));
        }
        if let Some(local) = &self.local {
            let high_bit = ("clear_node_high_bit", unless(local.clear_node_high_bit, false));
            tables.push(table(
                "[local]",
                node_lines(local.id, &local.spec, &self.zoned(None, &local.addresses)).into_iter().chain([high_bit]),
            ));
        }
        tables.into_iter().flatten().collect::<Vec<_>>().join("\n")
    }

    fn zoned(&self, node: Option<NodeId>, addresses: &[impl Display]) -> Vec<String> {
        addresses.iter().enumerate().map(|(link, address)| with_zone(address, self.zones.get(&(node, link)))).collect()
    }

    fn quorum_lines(&self) -> [Line; 10] {
        let quorum = &self.quorum;
        let rule = |rule: &TieBreaker| match rule {
            TieBreaker::Lowest => Some(quoted("lowest")),
            TieBreaker::Highest => Some(quoted("highest")),
            TieBreaker::List(ids) => list(ids, |id| bare(id)),
        };
        [
            ("expected_votes", quorum.expected_votes.map(bare)),
            ("auto_tie_breaker", quorum.auto_tie_breaker.map(bare)),
            ("auto_tie_breaker_node", quorum.auto_tie_breaker_node.as_ref().and_then(rule)),
            ("last_man_standing", quorum.last_man_standing.map(bare)),
            ("last_man_standing_window", quorum.last_man_standing_window.map(format_duration).map(quoted)),
            ("wait_for_all", quorum.wait_for_all.map(bare)),
            ("two_node", quorum.two_node.map(bare)),
            ("allow_downscale", quorum.allow_downscale.map(bare)),
            ("expected_votes_tracking", quorum.expected_votes_tracking.map(bare)),
            ("stop_grace", quorum.stop_grace.map(format_duration).map(quoted)),
        ]
    }
}
