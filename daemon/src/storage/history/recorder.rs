//! Turns what the node does into entries and near misses. It runs on the protocol thread, and never waits.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use quorum::{Event, Node, Obstacle, Report};
use quorumd_ipc::{HistoryEntry, HistoryEvent};
use totem::{BootTime, NodeId};

use super::queue::EntryQueue;
use crate::handle::NodeHandle;
use crate::os::clock;
use crate::view::{self, reason};

/// Of one change of the settings; a reload may have a line for every node.
const MAX_CHANGES: usize = 10;

pub struct Recorder {
    handle: NodeHandle,
    queue: EntryQueue,
    /// The end of the lease that clients were last shown.
    lease: Option<BootTime>,
    /// As last recorded; `None` without quorum.
    leader: Option<Option<NodeId>>,
    cause: String,
}

/// The first event of a run, after these entries of earlier ones.
pub fn start_after(earlier: &[HistoryEntry], node_id: u32, wall: SystemTime, now: BootTime) -> HistoryEvent {
    // The unit hides the kernel's boot id, so a boot is told by the clocks: it was after the last entry, or the host
    // has been up for less than it had at the last start.
    let uptime = now - BootTime(0);
    let booted_since = |entry: &HistoryEntry| wall.duration_since(entry.time()).is_ok_and(|age| age > uptime);
    let last_uptime_ms = earlier.iter().rev().find_map(|entry| match entry.event {
        HistoryEvent::Started { uptime_ms, .. } => Some(uptime_ms),
        _ => None,
    });
    let uptime_ms = view::millis(uptime);
    HistoryEvent::Started {
        node_id,
        version: env!("CARGO_PKG_VERSION").to_owned(),
        after_crash: earlier.last().is_some_and(|last| !matches!(last.event, HistoryEvent::Stopped { .. })),
        after_boot: earlier.last().is_some_and(booted_since) || last_uptime_ms > Some(uptime_ms),
        uptime_ms,
    }
}

impl Recorder {
    pub(super) fn new(handle: NodeHandle, queue: EntryQueue, started: HistoryEvent) -> Self {
        let mut recorder = Self { handle, queue, lease: None, leader: None, cause: String::new() };
        recorder.record(started);
        recorder
    }

    /// For another thread. The history is written for as long as this lives.
    pub fn queue(&self) -> EntryQueue {
        self.queue.clone()
    }

    pub fn event(&mut self, event: &Event) {
        match event {
            &Event::Diverged { lost_attrs, revision } => self.record(HistoryEvent::Diverged { lost_attrs, revision }),
            Event::Ring { ring, joined, left } => self.record(HistoryEvent::Ring {
                ring_id: view::ring_id(ring.id),
                members: ring.ids().map(NodeId::get).collect(),
                joined: view::ids(joined),
                left: view::left(left),
            }),
            Event::Stalled(length) => {
                self.handle.vitals().longest_stall.note(clock::now(), *length);
                self.record(HistoryEvent::Stalled { length_ms: view::millis(*length) });
            }
            Event::ClockStopped(length) => self.record(HistoryEvent::ClockStopped { length_ms: view::millis(*length) }),
            Event::Settings { changes } => {
                let rest = changes.len().checked_sub(MAX_CHANGES + 1).map(|more| format!("{} more", more + 1));
                let lines = changes.iter().take(MAX_CHANGES).cloned().chain(rest);
                lines.for_each(|text| self.record(HistoryEvent::Changed { text }));
            }
            Event::Answer { .. } | Event::Attrs(_) | Event::Rejected { .. } | Event::Notice { .. } | Event::Exit(_) => {
            }
        }
    }

    /// To be called before the events of a pass, which come later than a lease that ran out meanwhile.
    pub fn check_lease(&mut self, node: &Node, now: BootTime) {
        let Some(until) = self.lease else { return };
        self.handle.vitals().least_lease.note(now, until - now);
        if until <= now {
            self.lose_quorum(&Obstacle::LeaseLapsed, &node.report(now), now - until);
        }
    }

    /// The end of the lease, as clients are about to be shown it.
    pub fn set_lease(&mut self, until: Option<BootTime>) {
        self.lease = until;
    }

    /// To be called whenever the state may read differently.
    pub fn state(&mut self, report: &Report) {
        let status = &report.status;
        match (status.lease, &report.obstacle) {
            // No node leads for a moment while leadership is handed on.
            (Some(lease), _) if self.leader.is_none_or(|known| known != lease.leader && lease.leader.is_some()) => {
                self.leader = Some(lease.leader);
                self.record(HistoryEvent::Quorate {
                    total_votes: status.total_votes,
                    expected_votes: status.expected_votes,
                    leader: lease.leader.map(NodeId::get),
                    term: lease.term,
                });
            }
            (Some(_), _) | (None, None | Some(Obstacle::Stopping)) => {}
            (None, Some(obstacle)) if self.leader.is_some() => self.lose_quorum(obstacle, report, Duration::ZERO),
            (None, Some(Obstacle::Forming)) => {}
            (None, Some(obstacle)) => {
                let reason = reason::obstacle(obstacle);
                if std::mem::replace(&mut self.cause, reason.cause.clone()) != reason.cause {
                    self.record(HistoryEvent::NoQuorum { reason });
                }
            }
        }
    }

    pub fn exit(&mut self, exit: quorum::Exit) {
        self.record(HistoryEvent::Stopped { exit: view::exit(exit) });
    }

    fn lose_quorum(&mut self, obstacle: &Obstacle, report: &Report, ago: Duration) {
        self.handle.vitals().quorum_losses.fetch_add(1, Relaxed);
        let members = report.nodes.iter().filter(|node| node.absence.is_none() && !node.links.is_empty());
        let unanswered = members.filter(|node| node.links.iter().all(|link| link.up == Some(false)));
        let (reason, unanswered) = (reason::obstacle(obstacle), unanswered.map(|node| node.id.get()).collect());
        (self.lease, self.leader, self.cause) = (None, None, reason.cause.clone());
        self.queue.send(ago, HistoryEvent::QuorumLost { reason, unanswered });
    }

    fn record(&mut self, event: HistoryEvent) {
        self.queue.send(Duration::ZERO, event);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fence_is_told_from_a_crash_even_if_the_wall_clock_went_back() {
        let start = |earlier: &[HistoryEntry], wall, uptime| {
            let [wall, uptime] = [wall, uptime].map(Duration::from_secs);
            start_after(earlier, 1, SystemTime::UNIX_EPOCH + wall, BootTime(0) + uptime)
        };
        let earlier = [HistoryEntry { time_ms: 1_000_000, event: start(&[], 1000, 30) }];
        for (wall, uptime, booted) in [(1100, 130, false), (1100, 40, true), (5, 20, true)] {
            let event = start(&earlier, wall, uptime);
            assert!(
                matches!(event, HistoryEvent::Started { after_crash: true, after_boot, .. } if after_boot == booted)
            );
        }
    }
}
