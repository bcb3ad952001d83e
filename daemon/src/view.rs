//! The node's types as the socket shows them.

pub mod reason;

use std::time::Duration;

use quorum::{Absence, Attr, AttrChange, Exit, NodeReport, Obstacle, RefusalKind, Report, Status, TieBreaker};
use quorumd_config::ConfigFile;
use quorumd_ipc as ipc;
use totem::{BootTime, Departure, LinkReport, NodeId, Rejected, Rejection, RingId};

use crate::handle::Files;

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

pub fn ids(nodes: &[NodeId]) -> Vec<u32> {
    nodes.iter().map(|id| id.get()).collect()
}

pub fn ring_id(id: RingId) -> ipc::RingId {
    ipc::RingId { seq: id.seq.0, representative: id.representative.get() }
}

fn claim(claim: quorum::Claim) -> ipc::Claim {
    match claim {
        quorum::Claim::Quorum => ipc::Claim::Quorum,
        quorum::Claim::Leadership => ipc::Claim::Leadership,
    }
}

/// What the page is to hold.
pub fn snapshot(status: &Status) -> ipc::Snapshot {
    let lease = status.lease.map(|lease| ipc::Lease {
        until_ns: lease.until.0,
        grace: lease.grace,
        leader: lease.leader.map(NodeId::get),
        term: lease.term,
        giving_up: lease.giving_up.map(claim),
    });
    ipc::Snapshot { node_id: status.node_id.get(), ring_id: ring_id(status.ring.id), lease }
}

pub fn status(status: &Status, now: BootTime) -> ipc::Status {
    let lease = status.lease.filter(|lease| now < lease.until);
    ipc::Status {
        node_id: status.node_id.get(),
        ring_id: ring_id(status.ring.id),
        members: status.ring.ids().map(NodeId::get).collect(),
        witnesses: status.ring.members.iter().filter(|member| member.witness).map(|member| member.id.get()).collect(),
        quorate: lease.is_some(),
        expected_votes: status.expected_votes,
        total_votes: status.total_votes,
        quorum: status.quorum,
        leader: lease.and_then(|lease| lease.leader).map(NodeId::get),
        term: lease.map(|lease| lease.term),
        lease_ms: lease.map(|lease| millis(lease.until - now)),
        giving_up: lease.and_then(|lease| lease.giving_up).map(claim),
        clock_ns: now.0,
    }
}

pub fn change(state: &Status, now: BootTime, joined: &[NodeId], left: &[(NodeId, Departure)]) -> ipc::Change {
    ipc::Change { status: status(state, now), joined: ids(joined), left: self::left(left), lapsed: false }
}

pub fn left(nodes: &[(NodeId, Departure)]) -> Vec<ipc::Left> {
    nodes.iter().map(|&(id, why)| ipc::Left { id: id.get(), reason: departure(why) }).collect()
}

pub fn exit(exit: Exit) -> ipc::Exit {
    match exit {
        Exit::Stopped => ipc::Exit::Stopped,
        Exit::Removed => ipc::Exit::Removed,
    }
}

pub fn departure(departure: Departure) -> ipc::Departure {
    match departure {
        Departure::Stopped => ipc::Departure::Stopped,
        Departure::Silent => ipc::Departure::Silent,
        Departure::Unreachable => ipc::Departure::Unreachable,
        Departure::Restarted => ipc::Departure::Restarted,
        Departure::Stuck => ipc::Departure::Stuck,
        Departure::Removed => ipc::Departure::Removed,
    }
}

pub fn refusal_kind(kind: RefusalKind) -> ipc::RefusalKind {
    match kind {
        RefusalKind::NoQuorum => ipc::RefusalKind::NoQuorum,
        RefusalKind::Unknown => ipc::RefusalKind::Unknown,
        RefusalKind::Conflict => ipc::RefusalKind::Conflict,
        RefusalKind::InProgress => ipc::RefusalKind::InProgress,
        RefusalKind::WouldLoseQuorum => ipc::RefusalKind::WouldLoseQuorum,
        RefusalKind::TooLarge => ipc::RefusalKind::TooLarge,
        RefusalKind::Busy => ipc::RefusalKind::Busy,
        RefusalKind::Invalid => ipc::RefusalKind::Invalid,
    }
}

/// Values come in as JSON strings, so they are UTF-8.
fn value(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn attr(key: String, attr: &Attr) -> ipc::Attr {
    ipc::Attr { key, value: value(&attr.value), revision: attr.revision }
}

pub fn attr_change(change: &AttrChange) -> ipc::AttrChange {
    ipc::AttrChange { key: change.key().into(), value: change.value().map(value), revision: change.revision() }
}

pub fn report(report: Report, now: BootTime, file: &ConfigFile, files: &Files) -> ipc::Report {
    let status = status(&report.status, now);
    let obstacle = report.obstacle.or((!status.quorate).then_some(Obstacle::LeaseLapsed));
    let Report { options, counters, .. } = report;
    let rejected = Rejection::ALL.map(|cause| (reason::rejection(cause).cause, counters.rejected[cause as usize]));
    let absolute = |path: &std::path::Path| std::path::absolute(path).unwrap_or_default().display().to_string().into();
    ipc::Report {
        status,
        cluster: ipc::Cluster {
            name: file.document.cluster_name.clone(),
            config_file: absolute(&file.path),
            key_file: absolute(&file.key_path()),
            corosync_conf: file.is_corosync_conf(),
        },
        obstacle: obstacle.as_ref().map(reason::obstacle),
        options: ipc::Options {
            token_timeout_ms: millis(options.token_timeout),
            stop_grace_ms: millis(options.stop_grace),
            expected_votes: options.expected_votes,
            auto_tie_breaker: options.tie_breaker.map(|rule| match rule {
                TieBreaker::Lowest => ipc::TieBreaker::Lowest,
                TieBreaker::Highest => ipc::TieBreaker::Highest,
                TieBreaker::List(list) => ipc::TieBreaker::List(ids(&list)),
            }),
            last_man_standing_window_ms: options.last_man_standing.map(millis),
            wait_for_all: report.wait_for_all,
            two_node: report.two_node,
            allow_downscale: options.allow_downscale,
            full_mesh: options.full_mesh,
        },
        tie_breaker: report.tie_breaker.map(NodeId::get),
        empty_seats: report.empty_seats,
        spare_votes: report.spare_votes,
        nodes: report.nodes.into_iter().map(|report| node(report, now)).collect(),
        cuts: report.cuts.iter().map(|(from, to)| (from.get(), to.get())).collect(),
        ignored: report.ignored.iter().map(ignored).collect(),
        changing: report.changing,
        leaving: report.leaving,
        planned_stop: report.planned_stop,
        file_differences: report.file_differences,
        pending_edit: report.pending_edit,
        file_error: Option::clone(&files.config_error.load()),
        diverged_states: files.diverged.load().iter().map(|file| file.display().to_string()).collect(),
        founded: report.founded,
        permit: report.permit,
        unused_id: report.unused_id.get(),
        feature_level: report.feature_level,
        disk_sick: report.disk_sick,
        multicast_missing: ids(&report.multicast_missing),
        key_id: report.key.to_string(),
        attr_count: report.attr_count,
        attr_bytes: report.attr_bytes,
        counters: ipc::Counters {
            packets_sent: counters.packets_sent,
            packets_received: counters.packets_received,
            rejected: rejected.into(),
            rings: counters.rings,
            longest_stall_ms: millis(counters.longest_stall),
        },
    }
}

fn ignored(packet: &Rejected) -> ipc::Ignored {
    ipc::Ignored {
        reason: reason::rejection(packet.cause),
        from: packet.from.to_string(),
        claimed_id: packet.claimed_id.map(NodeId::get),
    }
}

fn node(node: NodeReport, now: BootTime) -> ipc::NodeReport {
    ipc::NodeReport {
        spec: ipc::NodeSpec {
            id: node.id.get(),
            name: node.spec.name,
            addresses: node.spec.addresses.iter().map(ToString::to_string).collect(),
            votes: node.spec.votes,
            witness: node.spec.witness,
            priority: node.spec.priority,
        },
        listed: node.listed,
        suspended: node.suspended,
        absence: node.absence.map(|absence| reason::absence(absence, now)),
        absent_ms: match node.absence {
            Some(Absence::Stopped { at } | Absence::Silent { since: at }) => Some(millis(now - at)),
            _ => None,
        },
        stateless: node.stateless,
        disk_sick: node.disk_sick,
        catching_up: node.catching_up.map(|it| ipc::Transfer { bytes: it.done, total_bytes: it.total }),
        links: node.links.iter().map(|report| link(report, now)).collect(),
    }
}

fn link(link: &LinkReport, now: BootTime) -> ipc::LinkReport {
    ipc::LinkReport {
        link: link.link,
        address: link.address.map(|address| address.to_string()),
        up: link.up,
        round_trip_us: link.round_trip.map(|time| time.as_micros() as u64),
        loss: link.loss,
        packet_size: link.packet_size,
        last_heard_ms_ago: link.last_heard.map(|at| millis(now - at)),
    }
}
