//! Says what the node does, in the log and to systemd.

use std::fmt::Write;
use std::time::Duration;

use quorum::{Event, Node, Obstacle, Report};
use quorumd_ipc::text::{diverged, id_list};
use totem::{BootTime, Departure, NodeId, Rejection, Ring};
use tracing::{info, warn};

use crate::os::systemd::Notifier;
use crate::view::reason;

/// The reason for a lack of quorum can change with no event, so it is looked at this often while the node is awake.
const RECHECK: Duration = Duration::from_secs(1);

pub struct Narrator {
    notifier: Notifier,
    said: String,
    quorate: bool,
    recheck: BootTime,
    stopping: bool,
}

impl Narrator {
    pub fn new(notifier: Notifier) -> Self {
        Self { notifier, said: String::new(), quorate: false, recheck: BootTime(0), stopping: false }
    }

    pub fn stopping(&mut self) {
        if !std::mem::replace(&mut self.stopping, true) {
            info!("stopping");
            self.notifier.stopping();
        }
    }

    pub fn event(&self, event: &Event) {
        match event {
            Event::Ring { ring, joined, left } => {
                info!(ring = ring.id.seq.0, members = %spans(ring.ids()), "{}", describe_ring(ring, joined, left));
            }
            Event::Settings { changes } => changes.iter().for_each(|line| info!("changed: {line}")),
            Event::Stalled(length) => warn!(
                stall_ms = length.as_millis(),
                "this daemon did not run for {} ms: its host was paused, swapping or overloaded",
                length.as_millis()
            ),
            Event::ClockStopped(length) => warn!(
                lost_ms = length.as_millis(),
                "by the hardware clock, this host was paused or reverted for at least {} ms; dropping the lease",
                length.as_millis()
            ),
            Event::Rejected { cause, from, claimed_id, count } => {
                let node = claimed_id.map(|id| format!(", in the name of node {id}")).unwrap_or_default();
                let packets = if *count == 1 { "packet" } else { "packets" };
                warn!(rejection = ?cause, %from, "ignored {count} {packets} from {from}{node}: {}", explain(*cause));
            }
            Event::Diverged { lost_attrs, revision } => warn!("{}", diverged(*lost_attrs, *revision)),
            Event::Notice { warning: true, text } => warn!("{text}"),
            Event::Notice { warning: false, text } => info!("{text}"),
            Event::Answer { .. } | Event::Attrs(_) | Event::Exit(_) => {}
        }
    }

    /// Logs the quorum, or what stands in its way, whenever that reads differently. Returns the report, if it took one.
    pub fn state(&mut self, node: &Node, now: BootTime, changed: bool) -> Option<Report> {
        if !changed && now < self.recheck {
            return None;
        }
        let report = node.report(now);
        let quorate = report.status.lease.is_some();
        self.recheck = if quorate { BootTime::NEVER } else { now + RECHECK };
        let text = describe_state(&report);
        if text != self.said {
            if self.quorate && !quorate && report.obstacle != Some(Obstacle::Stopping) {
                warn!(quorate, "{text}");
            } else {
                info!(quorate, "{text}");
            }
            self.notifier.status(text.clone());
            (self.said, self.quorate) = (text, quorate);
        }
        Some(report)
    }
}

fn describe_state(report: &Report) -> String {
    let status = &report.status;
    let Some(lease) = status.lease else {
        return report
            .obstacle
            .as_ref()
            .map_or("no quorum".into(), |why| format!("no quorum: {}", reason::obstacle(why).text));
    };
    let votes =
        format!("quorate with {} of {} votes, {} needed", status.total_votes, status.expected_votes, status.quorum);
    let planned_stop = report.planned_stop.as_ref().map(|wait| format!("; {wait}")).unwrap_or_default();
    match lease.leader {
        Some(leader) => format!("{votes}; node {leader} leads in term {}{planned_stop}", lease.term),
        None => format!("{votes}; no node leads{planned_stop}"),
    }
}

fn describe_ring(ring: &Ring, joined: &[NodeId], left: &[(NodeId, Departure)]) -> String {
    let mut text =
        format!("ring {}: members {}, represented by {}", ring.id.seq.0, spans(ring.ids()), ring.id.representative);
    if !joined.is_empty() {
        let _ = write!(text, "; joined: {}", spans(joined.iter().copied()));
    }
    for same in left.chunk_by(|a, b| a.1 == b.1) {
        let why = match same[0].1 {
            Departure::Stopped => "stopped cleanly",
            Departure::Silent => "silent for a whole timeout",
            Departure::Unreachable => "running, but not reached in both directions",
            Departure::Restarted => "restarted",
            Departure::Stuck => "held up the ring for a whole timeout",
            Departure::Removed => "removed from the cluster",
        };
        let _ = write!(text, "; left: {} ({why})", spans(same.iter().map(|(id, _)| *id)));
    }
    text
}

fn explain(cause: Rejection) -> &'static str {
    match cause {
        Rejection::Rubbish => "rubbish, which is not from quorumd or was damaged on the way",
        Rejection::WrongVersion => "wrong protocol version; run the same release on both hosts",
        Rejection::WrongCluster => "wrong cluster name; correct it, or give each cluster its own port",
        Rejection::WrongKey => "wrong key; every host needs a copy of the same key file",
        Rejection::Replayed => "replayed, or duplicated by the network",
        Rejection::Misaddressed => "meant for another node; compare the addresses in the two hosts' files",
        Rejection::DuplicateId => "duplicate node id; a second daemon is running with it",
    }
}

fn spans(ids: impl Iterator<Item = NodeId>) -> String {
    id_list(&Vec::from_iter(ids.map(NodeId::get)))
}
