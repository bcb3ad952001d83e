//! `quorumctl add`: list a new node, print the file for its host, and bring this host's own file up to date.

use std::process::ExitCode;

use quorum::Address;
use quorumd_config::{self as config, Amended, DEFAULT_PATH, Roster};
use quorumd_ipc::{Client, NodeSpec, Report};
use totem::NodeId;

use super::text::{nodes, printable};
use super::{Context, Outcome, change};

#[derive(clap::Args)]
pub struct Args {
    /// The new host's address or host name, one for each link
    #[arg(required = true, value_name = "ADDRESS", value_parser = config::parse_address)]
    addresses: Vec<Address>,
    /// [default: one that no node has ever had]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    id: Option<u32>,
    #[arg(long, value_parser = config::check_name)]
    name: Option<String>,
    #[arg(long, default_value_t = 1)]
    votes: u32,
    /// It votes, but never leads, serves no groups or attributes, and takes no changes
    #[arg(long)]
    witness: bool,
    /// At an election the highest leads
    #[arg(long, default_value_t = 0)]
    priority: u32,
}

pub fn run(Args { addresses, id, name, votes, witness, priority }: Args, context: &Context) -> Outcome {
    let mut client = context.connect()?;
    let report = client.report()?;
    let addresses: Vec<_> = addresses.iter().map(Address::to_string).collect();
    let id = id.unwrap_or_else(|| id_for(&addresses, &report));
    let added = client.add(NodeSpec { id, name, addresses, votes, witness, priority })?;
    context.show(&added, || added.config.clone())?;
    if !context.json {
        context.note(&change::lines(&added.changes));
    }
    let file = report.cluster.config_file.display();
    match update_own_file(&mut client) {
        Ok(Amended { added, commented_out }) => {
            for (verb, ids) in [("added", added), ("commented out the removed", commented_out)] {
                let ids = Vec::from_iter(ids.into_iter().map(NodeId::get));
                if !ids.is_empty() && !context.json {
                    context.note(&printable(&format!("{file}: {verb} {}", nodes(&ids))));
                }
            }
        }
        Err(cause) => {
            context
                .note(&printable(&format!("warning: node {id} is in the cluster, but {file} is unchanged: {cause:#}")));
            context
                .note("help: list the node there yourself; a host that loses its state knows only what its file says");
        }
    }
    if !context.json {
        let key = printable(&report.cluster.key_file.to_string_lossy());
        context
            .note(&format!("on the new host: save this file as {DEFAULT_PATH}, copy {key} there, and start quorumd"));
        context.note("a host that was in a cluster before needs `quorumctl reset` first");
    }
    Ok(ExitCode::SUCCESS)
}

/// A host that lost its state would otherwise take the nodes in its old file for the whole cluster.
fn update_own_file(client: &mut Client) -> anyhow::Result<Amended> {
    let report = client.report()?;
    let mut roster = Roster { listed: Default::default(), removed: Default::default() };
    for node in report.nodes {
        let NodeSpec { id, name, addresses, votes, witness, priority } = node.spec;
        let Some(id) = NodeId::new(id) else { continue };
        if node.listed {
            let addresses: Result<_, _> = addresses.iter().map(|text| config::parse_address(text)).collect();
            let addresses = addresses.map_err(anyhow::Error::msg)?;
            roster.listed.insert(id, quorum::NodeSpec { name, addresses, votes, witness, priority });
        } else if node.absence.is_some_and(|absence| absence.cause == "removed") {
            roster.removed.insert(id);
        }
    }
    let amended = config::amend_file(&report.cluster.config_file, &roster)?;
    // This makes the daemon read the file before any later command. It would notice soon anyway.
    let _ = client.report();
    Ok(amended)
}

/// The same command again means the same node, and prints its file again.
fn id_for(addresses: &[String], report: &Report) -> u32 {
    let same = report.nodes.iter().find(|node| node.listed && node.spec.addresses == addresses);
    same.map_or(report.unused_id, |node| node.spec.id)
}
