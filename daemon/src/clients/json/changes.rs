//! Requests about the cluster's nodes and key.

use quorum::{Answer, NodeSpec, Reply, Report, Request, Settings};
use quorumd_config::{self as config, Document, Local, LocalAddress};
use quorumd_ipc::{self as ipc, Added, Done, NodeRef, Secret, Verdict, text};
use totem::{Key, MAX_NODES, NodeId};
use zeroize::Zeroizing;

use super::Server;
use crate::clients::answer::Refused;
use crate::handle::NodeHandle;
use crate::view::reason;

pub fn done(answer: Answer) -> Result<Done, Refused> {
    let Reply::Done(changes) = answer? else { return Err(Refused::unexpected_reply()) };
    Ok(Done { changes })
}

pub fn key(Secret(contents): Secret) -> Result<Key, Refused> {
    config::key::from_contents(&Zeroizing::new(contents)).map_err(Refused::invalid)
}

fn node_id(id: u32) -> Result<NodeId, Refused> {
    NodeId::new(id).ok_or_else(|| Refused::invalid("0 is not a node id: ids begin at 1"))
}

/// An id is taken as it is, since the node knows best what to say of one that it does not list.
pub async fn identify(handle: &NodeHandle, node: &NodeRef) -> Result<NodeId, Refused> {
    match node {
        NodeRef::Id(id) => node_id(*id),
        NodeRef::Name(_) => find(&handle.report().await?, node),
    }
}

fn find(report: &Report, wanted: &NodeRef) -> Result<NodeId, Refused> {
    node_id(wanted.find(report.nodes.iter().map(|node| (node.id.get(), node.spec.name.as_deref())))?)
}

pub async fn ok_to_stop(handle: &NodeHandle, nodes: &[NodeRef]) -> Result<Verdict, Refused> {
    if nodes.len() > MAX_NODES {
        return Err(Refused::invalid(format!("a cluster has at most {MAX_NODES} nodes")));
    }
    let report = handle.report().await?;
    let mut ids = nodes.iter().map(|node| find(&report, node)).collect::<Result<Vec<_>, _>>()?;
    ids.sort_unstable();
    ids.dedup();
    let ok = report.obstacle.is_none() && handle.outlasts(ids.clone()).await?;
    let present = report.nodes.iter().filter(|node| node.absence.is_none() && node.listed && !node.suspended);
    let going: u32 = present.filter(|node| ids.binary_search(&node.id).is_ok()).map(|node| node.spec.votes).sum();
    let (left, needed) = (report.status.total_votes.saturating_sub(going), report.status.quorum);
    let figures = format!("votes that would remain: {left}; needed now: {needed}");
    let staying = report.nodes.iter().filter(|node| ids.binary_search(&node.id).is_err());
    let sick = Vec::from_iter(staying.filter(|node| node.disk_sick).map(|node| node.id.get()));
    let reason = match (&report.obstacle, ok, left >= needed) {
        (Some(obstacle), ..) => format!("this node has no quorum now: {}", reason::obstacle(obstacle).text),
        (None, _, _) if !sick.is_empty() => {
            format!("{figures}; {}, so those votes cannot be counted on", text::sick_disks(&sick))
        }
        (None, true, false) => format!("{figures}, but the quorum options let them go on"),
        (None, false, true) => format!("{figures}, but not all of them can be counted on just now"),
        (None, ..) => figures,
    };
    Ok(Verdict { ok, nodes: ids.iter().map(|id| id.get()).collect(), reason })
}

pub async fn add(server: &Server, node: ipc::NodeSpec) -> Result<Added, Refused> {
    let id = node_id(node.id)?;
    let addresses: Result<_, _> = node.addresses.iter().map(|text| config::parse_address(text)).collect();
    let spec = NodeSpec {
        name: node.name.as_deref().map(config::check_name).transpose().map_err(Refused::invalid)?,
        addresses: addresses.map_err(Refused::invalid)?,
        votes: node.votes,
        witness: node.witness,
        priority: node.priority,
    };
    server.config_watcher.catch_up().await;
    let report = server.handle.report().await?;
    let loaded = server.config.borrow().clone();
    let config = file_for(loaded.file.document.clone(), report, id, &spec).to_toml();
    // A node whose file the daemon would refuse could never start.
    if let Err(error) = config::ConfigFile::parse(config::DEFAULT_PATH.as_ref(), &config) {
        return Err(Refused::invalid(format!("cannot add node {id}: {}; {}", error.0.message, error.0.help)));
    }
    let Done { changes } = done(server.handle.request(Request::Add { id, spec }).await)?;
    Ok(Added { changes, config })
}

/// This host's file with what is in force, since the file itself may be stale.
fn file_for(mut document: Document, report: Report, id: NodeId, spec: &NodeSpec) -> Document {
    let listed = report.nodes.into_iter().filter(|node| node.listed).map(|node| (node.id, node.spec));
    let nodes = listed.chain([(id, spec.clone())]).collect();
    document.set_settings(&Settings { options: report.options, listed: document.local.is_none(), nodes });
    if let Some(local) = &mut document.local {
        let addresses = spec.addresses.iter().cloned().map(LocalAddress::Plain).collect();
        let spec = NodeSpec { addresses: Vec::new(), ..spec.clone() };
        *local = Local { id: Some(id), clear_node_high_bit: false, addresses, spec };
    }
    Document { join_only: true, ..document }
}
