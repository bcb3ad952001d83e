//! What the checkers need to remember alike: how long things have been calm, and which opt-outs apply.

use quorum::{Event, Request, RequestId, Status};
use totem::{NodeId, RingSeq};

use super::Rules;
use crate::world::{Action, Cluster, DiskHealth};
use crate::{PerNode, Time};

/// A force is in effect, and the nodes that it left out have yet to return.
pub struct Force {
    pub side: Vec<NodeId>,
    by: NodeId,
    request: RequestId,
    /// It has neither taken effect, nor been answered, nor been lost in a restart.
    pending: bool,
    pub acknowledged: bool,
}

/// A quorate ring in which nothing has happened for a while, and no change is under way.
pub struct Quiet {
    pub since: Time,
    pub ring: RingSeq,
    pub members: Vec<NodeId>,
    pub rules: Rules,
}

pub struct Past {
    /// The last fault, repair, exit or operator's request.
    pub disturbed: Time,
    /// The last change in any node's status or record.
    pub changed: Time,
    /// When each node last dropped out of a ring, or restarted: the last three times.
    pub drops: PerNode<[Option<Time>; 3]>,
    /// Some host has lost a record, so that the cluster may be stuck for good.
    pub state_lost: bool,
    /// The record may differ from the founding file by more than the options make it.
    pub operated: bool,
    /// A scenario has waived G1 and G4.
    pub split_brain_allowed: bool,
    pub force: Option<Force>,
    /// Rises when a force begins and ends: ring sequences and terms are not comparable across that.
    pub era: u32,
    /// As of the last inspection.
    pub quiet: Option<Quiet>,
    two_node: bool,
}

/// Whether it may change the voters, the options, the ring or the key.
pub fn is_operation(request: &Request) -> bool {
    !matches!(request, Request::Get { .. } | Request::List { .. } | Request::Write(_))
}

impl Past {
    pub(super) fn new(cluster: &Cluster) -> Self {
        Self {
            disturbed: 0,
            changed: 0,
            drops: PerNode::new(cluster.network.layout.hosts, |_| [None; 3]),
            state_lost: false,
            operated: false,
            split_brain_allowed: false,
            force: None,
            era: 0,
            quiet: None,
            two_node: false,
        }
    }

    /// Whether G1 and G4 do not cover a claim of quorum.
    pub fn waives(&self, status: &Status) -> bool {
        let by_two_node = self.two_node && status.quorum == 1;
        let by_force = self.force.as_ref().is_some_and(|force| status.ring.ids().any(|id| !force.side.contains(&id)));
        self.split_brain_allowed || by_two_node || by_force
    }

    pub(super) fn acted(&mut self, cluster: &Cluster, action: &Action) {
        self.disturbed = cluster.now;
        match *action {
            Action::Start(id) => {
                self.two_node |= cluster.hosts[id].file.options.two_node;
                self.force.iter_mut().for_each(|force| force.pending &= force.by != id);
            }
            Action::Wipe(id) | Action::Reset(id) => self.state_lost |= cluster.hosts[id].runs > 0,
            _ => {}
        }
    }

    pub(super) fn asked(&mut self, cluster: &Cluster, id: NodeId, number: RequestId, request: &Request) {
        if is_operation(request) {
            (self.disturbed, self.operated) = (cluster.now, true);
        }
        match request {
            Request::Reload { settings, .. } => self.two_node |= settings.options.two_node,
            Request::SetExpectedVotes { force: true, .. } => {
                let ring = cluster.hosts[id].page.iter().flat_map(|page| page.status.ring.ids());
                let side = ring.filter(|&other| other == id || !cluster.network.is_severed(id, other)).collect();
                self.force = Some(Force { side, by: id, request: number, pending: true, acknowledged: false });
                self.era += 1;
            }
            _ => {}
        }
    }

    pub(super) fn told(&mut self, cluster: &Cluster, id: NodeId, event: &Event) {
        match event {
            Event::Settings { .. } => self.changed = cluster.now,
            Event::Ring { ring, left, .. } if ring.id.representative == id => {
                for &(gone, _) in left {
                    self.drops[gone] = [self.drops[gone][1], self.drops[gone][2], Some(cluster.now)];
                }
            }
            // The force takes effect once the ring has lost those that are absent.
            Event::Notice { text, .. } if text.starts_with("quorum was forced") => {
                let side = cluster.hosts[id].page.iter().flat_map(|page| page.status.ring.ids());
                self.force.iter_mut().for_each(|force| (force.side, force.pending) = (side.clone().collect(), false));
            }
            Event::Answer { request, answer } => {
                if let Some(force) = self.force.as_mut().filter(|force| force.request == *request) {
                    (force.pending, force.acknowledged) = (false, answer.is_ok());
                }
            }
            _ => {}
        }
    }

    /// A forced ring may be published before its notice.
    pub(super) fn published(&mut self, status: &Status) {
        if let Some(force) =
            self.force.as_mut().filter(|force| force.by == status.node_id && force.pending && status.lease.is_some())
        {
            force.side.retain(|id| status.ring.contains(*id));
        }
    }

    pub(super) fn inspect(&mut self, cluster: &Cluster) {
        // A planned stop or hand-over takes effect only when its holders have stopped, or have had their time.
        if cluster.hosts.iter().flat_map(|host| &host.holders).any(|holder| holder.is_awaited(cluster.now)) {
            self.disturbed = cluster.now;
        }
        let since = self.disturbed.max(self.changed);
        if cluster.now - since < cluster.timeout {
            self.quiet = None;
        } else if self.quiet.as_ref().is_none_or(|quiet| quiet.since != since) {
            self.quiet = self.find_quiet(cluster, since);
        }
        let Some(quiet) = self.quiet.as_ref().filter(|_| self.force.is_some()) else { return };
        let is_back = |id| quiet.members.contains(&id) && cluster.hosts[id].disk.health == DiskHealth::Fine;
        if cluster.hosts.iter().all(|host| is_back(host.id) || host.runs == 0) {
            (self.force, self.era) = (None, self.era + 1);
        }
    }

    fn find_quiet(&self, cluster: &Cluster, since: Time) -> Option<Quiet> {
        let now = cluster.now;
        let mut claims = cluster.hosts.iter().filter_map(|host| host.quorate(now));
        let ring = &claims.next()?.status.ring;
        let is_in = |id| {
            let host = &cluster.hosts[id];
            host.is_up() && host.disk.is_idle() && host.quorate(now).is_some()
        };
        if claims.any(|page| page.status.ring.id != ring.id) || !ring.ids().all(is_in) {
            return None;
        }
        let [rules] = Rules::held_by(cluster, ring.ids()).try_into().ok()?;
        (!rules.is_changing()).then(|| Quiet { since, ring: ring.id.seq, members: ring.ids().collect(), rules })
    }
}
