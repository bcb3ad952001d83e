//! G2: when a minority fails, survivors that reach each other keep quorum, and go on without it within 1.1 T.

use std::collections::BTreeMap;

use quorum::{Obstacle, Request, RequestId};
use totem::{NodeId, RingSeq};

use super::mesh::meshes;
use super::past::is_operation;
use super::{Checker, Past, Rules, Verdict, fail};
use crate::timeline::{Seconds, describe_status};
use crate::world::{Action, Cluster, Page};
use crate::{Time, spans};

/// What a ring change may take on top of the wait for promises.
const ROUND_TRIPS: Time = 8;

/// Nodes vanished from a quiet ring, and nothing else has happened since.
struct Crash {
    at: Time,
    /// Delayed packets may speak for them until then.
    last_heard: Time,
    gone: Vec<NodeId>,
}

#[derive(Default)]
pub struct NoGap {
    /// Members of the last quiet ring that no fault has touched since. Sorted.
    survivors: Vec<NodeId>,
    /// Nodes that the faults leave outvoted, or did, and until when the ring without them may be forming still.
    outvoted: BTreeMap<NodeId, Time>,
    rules: Option<Rules>,
    ring: RingSeq,
    /// The start of the quiet spell that they were taken from.
    taken_from: Option<Time>,
    /// The whole ring, while it has been healthy and undisturbed.
    untouched: Option<Vec<NodeId>>,
    crash: Option<Crash>,
}

impl NoGap {
    /// Keeps a passing group of those that are up, less both ends of any bad path within it.
    fn weed(&mut self, cluster: &Cluster) {
        let Some(rules) = &self.rules else { return };
        let network = &cluster.network;
        let mut rest: Vec<NodeId> = self.survivors.drain(..).filter(|&id| cluster.hosts[id].is_up()).collect();
        while let Some(first) = rest.pop() {
            let (mut group, mut next) = (vec![first], 0);
            while let Some(&member) = group.get(next) {
                group.extend(rest.extract_if(.., |&mut other| network.is_clean(member, other)));
                next += 1;
            }
            let reaches_all = |id: &NodeId| group.iter().all(|&other| network.is_clean(*id, other));
            let mut core: Vec<NodeId> = group.iter().copied().filter(reaches_all).collect();
            core.sort();
            if rules.passes(&core) {
                self.survivors = core;
                return;
            }
        }
    }

    fn disturb(&mut self, cluster: &Cluster) {
        self.weed(cluster);
        if self.crash.as_ref().is_some_and(|crash| crash.at != cluster.now) {
            self.untouched = None;
        }
        let is_gone = |&id: &NodeId| {
            let host = &cluster.hosts[id];
            let is_cut_off = |&other: &NodeId| cluster.network.is_silent(id, other);
            host.daemon.is_none() || host.is_paused() || self.survivors.iter().all(is_cut_off)
        };
        let gone = self.untouched.iter().flatten().copied().filter(|id| self.survivors.binary_search(id).is_err());
        let gone: Vec<NodeId> = gone.collect();
        let (at, last_heard) = (cluster.now, cluster.now.max(cluster.network.drained_at.get()));
        self.crash = (!gone.is_empty() && gone.iter().all(is_gone)).then_some(Crash { at, last_heard, gone });
        if self.crash.is_none() {
            self.untouched = None;
        }
    }

    /// Judges a survivor's page, which has been in force up to now.
    fn judge_failover(&self, cluster: &Cluster, page: &Page) -> Verdict {
        let Some(Crash { at, last_heard, gone }) = &self.crash else { return Ok(()) };
        let wait = cluster.timeout * 11 / 10 + cluster.grace * 101 / 100;
        let is_late = cluster.now > last_heard + wait + ROUND_TRIPS * cluster.network.round_trip();
        let can_represent = self.survivors.iter().any(|&id| page.status.ring.member(id).is_some_and(|m| !m.witness));
        // A node that restarted may be back, in a later ring.
        let is_back = |id: NodeId| cluster.hosts[id].is_up() && page.status.ring.id.seq > self.ring;
        let is_old = gone.iter().any(|&id| page.status.ring.contains(id) && !is_back(id));
        if is_late && is_old && can_represent && Rules::surely_pass(cluster, &self.survivors) {
            let (id, gone, at) = (page.status.node_id, spans(gone.iter().copied()), Seconds(*at));
            return fail("G2 slow failover", format!("{gone} vanished at {at}, and node {id} kept them until now"));
        }
        Ok(())
    }
}

/// Where paths fail so that no node reaches all, some ring must leave out a sound node. This one may be it, if a node
/// that does not reach it reaches as many votes as any that does.
fn is_outvoted(cluster: &Cluster, past: &Past, id: NodeId) -> bool {
    let Some(rules) = Rules::of(&cluster.hosts[id], cluster.now) else { return false };
    let up = || cluster.hosts.iter().filter(|host| host.is_up());
    let best = |with_it: bool| {
        let hubs =
            up().filter(|hub| !hub.file.witnesses.contains(&hub.id) && cluster.network.is_clean(hub.id, id) == with_it);
        let reaches =
            hubs.map(|hub| up().map(|host| host.id).filter(|&to| cluster.network.is_clean(hub.id, to)).collect());
        let votes = |reach: Vec<NodeId>| reach.iter().filter_map(|id| rules.listed.get(id)).sum::<u32>();
        reaches.filter(|reach: &Vec<NodeId>| rules.passes(reach)).map(votes).max()
    };
    // The same for a full mesh. Of two members that are cut from each other either may go, even if one loses packets.
    let ids = Vec::from_iter(up().map(|host| host.id).filter(|_| past.full_mesh));
    let meshes = meshes(cluster, &ids, |a, b| !cluster.network.is_severed(a, b));
    let best_mesh = |with_it: bool| {
        let passing = meshes.iter().filter(|mesh| mesh.contains(&id) == with_it && rules.passes(mesh));
        passing.map(|mesh| mesh.iter().filter_map(|id| rules.listed.get(id)).sum::<u32>()).max()
    };
    [(best(false), best(true)), (best_mesh(false), best_mesh(true))]
        .iter()
        .any(|(without, with)| without.is_some() && without >= with)
}

impl Checker for NoGap {
    fn acted(&mut self, cluster: &Cluster, past: &Past, action: &Action) {
        if let Action::Resume(_) = action {
            self.untouched = None;
        }
        self.disturb(cluster);
        if matches!(action, Action::Network(_)) || self.outvoted.values().any(|until| *until == Time::MAX) {
            let dropped_by = cluster.now + 2 * cluster.timeout + cluster.grace;
            self.outvoted.values_mut().for_each(|until| *until = dropped_by.min(*until));
            self.outvoted
                .extend(cluster.hosts.ids().filter(|&id| is_outvoted(cluster, past, id)).map(|id| (id, Time::MAX)));
        }
    }

    fn ended(&mut self, cluster: &Cluster, _: &Past, _: NodeId) {
        self.disturb(cluster);
    }

    fn asked(&mut self, _: &Cluster, _: &Past, asked: NodeId, _: RequestId, request: &Request) -> Verdict {
        if is_operation(request) {
            (self.untouched, self.crash) = (None, None);
        }
        match request {
            Request::Leave => self.survivors.retain(|&id| id != asked),
            Request::Remove { id: removed } => self.survivors.retain(|id| id != removed),
            Request::Reload { settings, .. } if settings.listed => {
                self.survivors.retain(|id| settings.nodes.contains_key(id));
            }
            _ => {}
        }
        Ok(())
    }

    fn changed(&mut self, cluster: &Cluster, past: &Past, page: &Page, previous: Option<&Page>) -> Verdict {
        let id = page.status.node_id;
        let Some(previous) = previous.filter(|_| self.survivors.binary_search(&id).is_ok()) else { return Ok(()) };
        if page.until > cluster.now && previous.until >= cluster.now {
            return self.judge_failover(cluster, previous);
        }
        let survivors = std::mem::take(&mut self.survivors);
        // A node whose disk has not let it reserve ring sequences has a place in a new ring, but no vote.
        let is_sick = |id: &NodeId| cluster.hosts[*id].report(cluster.now).is_some_and(|report| report.disk_sick);
        let is_excused = cluster.hosts[id].report(cluster.now).is_some_and(|report| {
            // A removal may take effect long after it was asked for.
            report.leaving.is_some()
                || (past.operated && report.obstacle == Some(Obstacle::Stopping))
                || matches!(&report.obstacle, Some(Obstacle::SickDisks(ids)) if ids.iter().any(is_sick))
        });
        // A change that reached only some other member may have made the failed nodes a majority.
        let is_excused =
            is_excused || !Rules::held_by(cluster, page.status.ring.ids()).iter().all(|it| it.passes(&survivors));
        let can_represent = survivors.iter().any(|&id| previous.status.ring.member(id).is_some_and(|m| !m.witness));
        if can_represent
            && !is_excused
            && self.outvoted.get(&id).is_none_or(|until| cluster.now > *until)
            && !is_outvoted(cluster, past, id)
            && Rules::surely_pass(cluster, &survivors)
        {
            let (survivors, status) = (spans(survivors), describe_status(&page.status));
            return fail("G2 gap", format!("{survivors} are well and reach each other, yet node {id} has {status}"));
        }
        Ok(())
    }

    fn inspect(&mut self, cluster: &Cluster, past: &Past) -> Verdict {
        for page in self.survivors.iter().filter_map(|&id| cluster.hosts[id].page.as_ref()) {
            self.judge_failover(cluster, page)?;
        }
        if let Some(quiet) = past.quiet.as_ref().filter(|quiet| self.taken_from != Some(quiet.since)) {
            (self.survivors, self.rules) = (quiet.members.clone(), Some(quiet.rules.clone()));
            (self.taken_from, self.ring, self.crash) = (Some(quiet.since), quiet.ring, None);
            self.weed(cluster);
            self.untouched = (self.survivors == quiet.members).then(|| quiet.members.clone());
        }
        Ok(())
    }
}
