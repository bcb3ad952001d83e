//! What the checkers need to remember alike: how long things have been calm, and which opt-outs apply.

use std::collections::BTreeSet;

use quorum::{Event, Options, Request, RequestId, Status};
use totem::{Incarnation, NodeId, RingId, RingSeq};

use super::edits::Edits;
use super::unknowable::{Blindness, Unknowable};
use super::{Rules, Verdict};
use crate::world::{Action, Cluster, DiskHealth, Page};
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
    pub first_quorum: Option<Time>,
    pub force: Option<Force>,
    /// How often force was asked for.
    pub forces: u32,
    /// Some host's state was put back from a backup, or moved.
    pub restored: bool,
    /// A ring has passed on the strength of something that no daemon can know.
    pub deceived: Option<Blindness>,
    pub(super) unknowable: Unknowable,
    rings_judged: BTreeSet<(RingId, Option<Incarnation>)>,
    pub edits: Edits,
    /// For a host whose clock has stood still: until when it may count on promises that have ended.
    stale_until: PerNode<Option<Time>>,
    /// As of the last inspection.
    pub quiet: Option<Quiet>,
    two_node: bool,
    /// A record or a file may have `full_mesh`.
    pub full_mesh: bool,
}

/// Whether it may change the voters, the options, the ring or the key.
pub fn is_operation(request: &Request) -> bool {
    !matches!(request, Request::Get { .. } | Request::List { .. } | Request::Write(_))
}

/// How often force had been used on the record under which that claim of quorum is made.
pub fn epoch(status: &Status) -> u64 {
    status.lease.map_or(0, |lease| lease.term >> 32)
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
            first_quorum: None,
            force: None,
            forces: 0,
            restored: false,
            deceived: None,
            unknowable: Unknowable::default(),
            rings_judged: BTreeSet::new(),
            edits: Edits::new(cluster.network.layout.hosts),
            stale_until: PerNode::new(cluster.network.layout.hosts, |_| None),
            quiet: None,
            two_node: false,
            full_mesh: false,
        }
    }

    /// Whether G1 and G4 do not cover a claim of quorum.
    pub fn waives(&self, status: &Status) -> bool {
        let by_two_node = self.two_node && status.quorum == 1;
        self.split_brain_allowed || by_two_node || self.stale_until[status.node_id].is_some()
    }

    /// By the force that is in effect. Such a node may have met the forced side, and parted before it had the record.
    pub fn is_left_out(&self, id: NodeId) -> bool {
        self.force.as_ref().is_some_and(|force| !force.side.contains(&id))
    }

    /// Whether G6 covers what this node says just now.
    pub fn covers(&self, id: NodeId) -> bool {
        self.force.as_ref().is_none_or(|force| force.acknowledged && force.side.contains(&id))
    }

    /// Once all are back after a force. A forced record may have been wiped before the others adopted it.
    pub(super) fn surviving_epoch(&self, cluster: &Cluster) -> Option<u64> {
        let member = self.quiet.as_ref().filter(|_| self.force.is_none() && self.forces > 0)?.members.first()?;
        cluster.hosts[*member].quorate(cluster.now).map(|page| epoch(&page.status))
    }

    pub fn may_read_stale(&self, id: NodeId) -> bool {
        self.stale_until[id].is_some()
    }

    pub fn is_force_notice(&self, event: &Event) -> bool {
        matches!(event, Event::Notice { text, .. } if text.starts_with("quorum was forced"))
    }

    pub(crate) fn about_to(&mut self, cluster: &Cluster, action: &Action) {
        self.unknowable.about_to(cluster, action);
        // A host that is put back to before the force is left out by it, like any other that lacks the forced record.
        if let (Action::Restore(id, backup), Some(force)) = (action, &mut self.force)
            && backup.version().0 < cluster.hosts[*id].disk.version().0
        {
            force.side.retain(|other| other != id);
        }
        if let Action::Edit(id, file) = action {
            self.edits.about_to_edit(cluster, &cluster.hosts[*id], file);
        }
    }

    pub(super) fn is_deceived_by(&mut self, cluster: &Cluster, page: &Page) -> Verdict<bool> {
        // A ring is judged when it first shows, before it has written to any disk.
        let (ring, first) = (page.status.ring.id, page.status.ring.members.iter().map(|it| it.incarnation).min());
        if !self.split_brain_allowed && self.rings_judged.insert((ring, first)) {
            self.deceived = self.unknowable.deceives(cluster, cluster.now - self.disturbed, page)?;
        }
        Ok(self.deceived.is_some())
    }

    fn note_file(&mut self, options: &Options) {
        self.two_node |= options.two_node;
        self.full_mesh |= options.full_mesh;
    }

    fn note_running(&mut self, cluster: &Cluster, id: NodeId) {
        let longest_claim = (cluster.timeout + cluster.grace) * 102 / 100;
        self.stale_until[id].iter_mut().for_each(|until| *until = (*until).min(cluster.now + longest_claim));
    }

    fn forget_stale_claims(&mut self, now: Time) {
        self.stale_until.iter_mut().for_each(|until| *until = until.filter(|until| now < *until));
    }

    pub(super) fn ended(&mut self, cluster: &Cluster, id: NodeId) {
        self.disturbed = cluster.now;
        self.note_running(cluster, id);
    }

    pub(super) fn acted(&mut self, cluster: &Cluster, action: &Action) {
        self.disturbed = cluster.now;
        match *action {
            Action::Start(id) => {
                self.note_file(&cluster.hosts[id].file.options);
                self.force.iter_mut().for_each(|force| force.pending &= force.by != id);
            }
            Action::Wipe(id) | Action::Reset(id) => self.state_lost |= cluster.hosts[id].runs > 0,
            Action::Restore(id, _) => {
                (self.restored, self.state_lost) = (true, self.state_lost || !cluster.hosts[id].disk.is_founded());
                self.edits.note_restore(id, cluster.hosts[id].node_id());
            }
            Action::Edit(id, _) => {
                self.note_file(&cluster.hosts[id].file.options);
                self.operated |= cluster.hosts[id].disk.is_founded();
            }
            Action::StopClock(id) => self.stale_until[id] = Some(Time::MAX),
            Action::Resume(id) => self.note_running(cluster, id),
            _ => {}
        }
    }

    pub(super) fn asked(&mut self, cluster: &Cluster, id: NodeId, number: RequestId, request: &Request) {
        if is_operation(request) {
            (self.disturbed, self.operated) = (cluster.now, true);
        }
        match request {
            Request::Reload { settings, .. } => self.note_file(&settings.options),
            Request::SetExpectedVotes { force: true, .. } => {
                let ring = cluster.hosts[id].page.iter().flat_map(|page| page.status.ring.ids());
                let side = ring.filter(|&other| other == id || !cluster.network.is_severed(id, other)).collect();
                self.force = Some(Force { side, by: id, request: number, pending: true, acknowledged: false });
                self.forces += 1;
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
            _ if self.is_force_notice(event) => {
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
    pub(super) fn published(&mut self, cluster: &Cluster, status: &Status) {
        self.forget_stale_claims(cluster.now);
        if let Some(lease) = status.lease {
            self.unknowable.note_quorum(&cluster.hosts[status.node_id], lease.term);
            self.first_quorum.get_or_insert(cluster.now);
        }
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
        self.forget_stale_claims(cluster.now);
        let Some(quiet) = &self.quiet else { return };
        quiet.members.iter().for_each(|&id| self.edits.note_quiet(&cluster.hosts[id], &quiet.rules));
        if cluster.has_backups {
            self.unknowable.note_quiet(cluster, quiet.since, &quiet.members);
        }
        let is_back = |id| quiet.members.contains(&id) && cluster.hosts[id].disk.health == DiskHealth::Fine;
        if cluster.hosts.iter().all(|host| is_back(host.id) || host.disk.bytes().is_none() || host.runs == 0) {
            self.force = None;
            // A backup may bring back any record that there has been.
            self.full_mesh &= cluster.has_backups
                || quiet.rules.options.full_mesh
                || cluster.hosts.iter().any(|host| host.file.options.full_mesh);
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
