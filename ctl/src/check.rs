//! `quorumctl check`.

use std::fmt::Display;
use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use quorum::{NodeSpec, TieBreaker};
use quorumd_config::{Allowed, ConfigFile, DEFAULT_PATH, Diagnostic, Located, format_duration};
use serde::Serialize;
use totem::NodeId;

use super::text::printable;
use super::{Context, Outcome};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML config, or a corosync.conf
    #[arg(default_value = DEFAULT_PATH)]
    file: PathBuf,
    /// Take this host to be that node, as `quorumd --node` does
    #[arg(long, value_name = "ID")]
    node: Option<NodeId>,
}

/// What the file puts in force, with the defaults filled in.
#[derive(Serialize)]
struct InForce {
    name: String,
    key_file: String,
    key_id: Option<String>,
    join_only: bool,
    transport: String,
    port: u16,
    multicast_group: Option<String>,
    token_timeout_ms: u64,
    stop_grace_ms: u64,
    expected_votes: u32,
    quorum: u32,
    /// The options that are on.
    options: Vec<String>,
    nodes: Vec<Node>,
    this_node: Option<NodeId>,
    found_by: Option<&'static str>,
    uids: Vec<u32>,
    gids: Vec<u32>,
    program_uids: Vec<u32>,
    program_gids: Vec<u32>,
    metrics: Option<String>,
    warnings: Vec<Diagnostic>,
}

#[derive(Serialize)]
struct Node {
    id: Option<NodeId>,
    name: Option<String>,
    addresses: Vec<String>,
    votes: u32,
    witness: bool,
    priority: u32,
}

impl Node {
    fn new(id: Option<NodeId>, spec: &NodeSpec, addresses: &[impl Display]) -> Self {
        let NodeSpec { name, votes, witness, priority, .. } = spec.clone();
        Self { id, name, addresses: addresses.iter().map(ToString::to_string).collect(), votes, witness, priority }
    }
}

/// A file is often checked away from its hosts, so a key that is out of reach, or no matching node, is no failure.
pub fn run(args: Args, context: &Context) -> Outcome {
    let file = ConfigFile::load(&args.file)?;
    let (document, options) = (&file.document, file.document.options());
    let (Allowed { admins, programs }, access_warnings) = file.access();
    let mut warnings = [file.warnings.clone(), access_warnings].concat();
    let (key, key_warnings) = match file.read_key() {
        Ok((key, warnings)) => (Some(key), warnings),
        Err(error) if File::open(file.key_path()).is_err() => (None, vec![error.into_warning()]),
        Err(error) => return Err(error.into()),
    };
    warnings.extend(key_warnings);
    let (identity, unmatched) = match file.locate(args.node, None) {
        Ok(Located::Found(identity)) => (Some(identity), None),
        Ok(Located::NotYet(why)) => (None, Some(why)),
        Err(error) if args.node.is_none() => (None, Some(format!("{}; {}", error.0.message, error.0.help))),
        Err(error) => return Err(error.into()),
    };
    let nodes = identity.as_ref().map_or_else(|| document.nodes.clone(), |identity| file.settings(identity).nodes);
    let mut nodes: Vec<_> = nodes.iter().map(|(&id, spec)| Node::new(Some(id), spec, &spec.addresses)).collect();
    if identity.is_none() {
        nodes.extend(document.local.iter().map(|local| Node::new(local.id, &local.spec, &local.addresses)));
    }
    let in_force = InForce {
        name: document.cluster_name.clone(),
        key_file: file.key_path().to_string_lossy().into_owned(),
        key_id: key.map(|key| key.id().to_string()),
        join_only: document.join_only,
        transport: document.transport.to_string(),
        port: document.port(),
        multicast_group: document.group().map(|group| group.to_string()),
        token_timeout_ms: options.token_timeout.as_millis() as u64,
        stop_grace_ms: options.stop_grace.as_millis() as u64,
        expected_votes: document.expected_votes(),
        quorum: if document.is_two_node() { 1 } else { document.expected_votes() / 2 + 1 },
        options: options_on(&file),
        nodes,
        this_node: identity.as_ref().map(|identity| identity.id),
        found_by: identity.map(|identity| identity.by),
        uids: admins.uids,
        gids: admins.gids,
        program_uids: programs.uids,
        program_gids: programs.gids,
        metrics: document.metrics.map(|address| address.to_string()),
        warnings,
    };
    for warning in &in_force.warnings {
        context.note(&format!("{warning}\n"));
    }
    context.show(&in_force, || in_force.describe(unmatched))?;
    Ok(ExitCode::SUCCESS)
}

fn joined(items: &[impl Display]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

fn options_on(file: &ConfigFile) -> Vec<String> {
    let (options, two_node) = (file.document.options(), file.document.is_two_node());
    let tie_breaker = options.tie_breaker.map(|rule| match rule {
        TieBreaker::Lowest => "lowest".to_owned(),
        TieBreaker::Highest => "highest".to_owned(),
        TieBreaker::List(ids) => joined(&ids),
    });
    let floor = options.expected_votes.unwrap_or(file.document.expected_votes());
    let on = [
        two_node.then(|| "two_node".to_owned()),
        options.wait_for_all.unwrap_or(two_node).then(|| "wait_for_all".to_owned()),
        tie_breaker.map(|rule| format!("auto_tie_breaker ({rule})")),
        options.last_man_standing.map(|window| format!("last_man_standing (after {})", format_duration(window))),
        options.allow_downscale.then(|| format!("allow_downscale (down to {floor})")),
        options.full_mesh.then(|| "full_mesh".to_owned()),
    ];
    on.into_iter().flatten().collect()
}

impl InForce {
    fn describe(&self, unmatched: Option<String>) -> String {
        let time = |millis| format_duration(Duration::from_millis(millis));
        let group = self.multicast_group.as_ref().map(|group| format!(" to {group}")).unwrap_or_default();
        let key_id = self.key_id.as_ref().map_or("not read".to_owned(), |id| format!("id {id}"));
        let found = self.this_node.zip(self.found_by).map(|(id, by)| format!("node {id}, by {by}"));
        let also = |kind, ids: &[u32]| if ids.is_empty() { String::new() } else { format!("; {kind} {}", joined(ids)) };
        let rows = [
            ("cluster", format!("{}{}", self.name, if self.join_only { " (this host only joins)" } else { "" })),
            ("key", format!("{} ({key_id})", self.key_file)),
            ("transport", format!("{}{group}, port {}", self.transport, self.port)),
            ("token_timeout", time(self.token_timeout_ms)),
            ("stop_grace", time(self.stop_grace_ms)),
            ("votes", format!("{} expected, quorum is {}", self.expected_votes, self.quorum)),
            ("options", if self.options.is_empty() { "none".to_owned() } else { joined(&self.options) }),
            ("access", format!("root and the daemon's user{}{}", also("uids", &self.uids), also("gids", &self.gids))),
            (
                "programs",
                format!("those with access{}{}", also("uids", &self.program_uids), also("gids", &self.program_gids)),
            ),
            ("metrics", self.metrics.clone().unwrap_or("off".to_owned())),
            ("this host", found.or(unmatched).unwrap_or_default()),
        ];
        let rows = rows.into_iter().map(|(label, value)| (label.to_owned(), value));
        let rows = rows.chain(self.nodes.iter().map(Node::row));
        rows.map(|(label, value)| format!("{label:<15} {}\n", printable(&value))).collect()
    }
}

impl Node {
    fn row(&self) -> (String, String) {
        let name = self.name.as_ref().map(|name| format!("{name} at ")).unwrap_or_default();
        let traits = [
            (self.votes != 1).then(|| format!("; {} votes", self.votes)),
            self.witness.then(|| "; witness".to_owned()),
            (self.priority != 0).then(|| format!("; priority {}", self.priority)),
        ];
        let traits: String = traits.into_iter().flatten().collect();
        let label = self.id.map_or("local".to_owned(), |id| format!("node {id}"));
        (label, format!("{name}{}{traits}", joined(&self.addresses)))
    }
}
