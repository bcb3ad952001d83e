//! Recognises what no daemon can know, as `docs/guarantees.md` lists it, from the true history of every disk.
//!
//! Each case is judged when a ring passes. A restore or a wipe excuses nothing until a ring needs that host's word.

use std::collections::{BTreeMap, BTreeSet};

use totem::NodeId;

use super::{Rules, Verdict, fail};
use crate::world::{Action, Cluster, DiskHealth, Host, Page, Version};
use crate::{SECOND, Time, spans};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Blindness {
    /// A disk was restored in place, and no member of the ring had seen it get further.
    UnseenRestore,
    /// Every voter is here, but the old states among them are enough to have acted without the rest.
    EveryVoterPresent,
    /// A cluster existed, but blank hosts had a permit to found one.
    Permit,
    /// The same without a permit: their files list nobody else, and they hear nobody else.
    BlankHostsAlone,
}

/// Whoever stores `known_by` has been told that these nodes had stored `stored`.
struct Sighting {
    nodes: Vec<NodeId>,
    stored: Version,
    known_by: Version,
}

#[derive(Default)]
pub struct Unknowable {
    /// For each node id, the newest record on any disk that it has lost.
    lost: BTreeMap<NodeId, Version>,
    sightings: Vec<Sighting>,
    /// The start of the present quiet spell, and what all members had stored at its last inspection.
    stored_by_all: Option<(Time, Version)>,
    /// Some node has reported quorum.
    cluster_existed: bool,
    /// The random ids of the records under which they did.
    clusters: BTreeSet<u64>,
    /// The highest in which any node has reported quorum.
    term: u64,
}

/// How long a blank or restored node listens.
pub fn listening_time(cluster: &Cluster) -> Time {
    cluster.timeout.max(SECOND * 3 / 2)
}

impl Unknowable {
    /// Before the action changes a disk.
    pub(super) fn about_to(&mut self, cluster: &Cluster, action: &Action) {
        let (host, remains) = match action {
            Action::Wipe(id) | Action::Reset(id) => (&cluster.hosts[*id], None),
            Action::Restore(id, backup) => (&cluster.hosts[*id], backup.bytes()),
            _ => return,
        };
        if host.disk.bytes() != remains && host.disk.is_founded() {
            self.cluster_existed = true;
            let lost = self.lost.entry(host.node_id()).or_default();
            *lost = host.disk.version().max(*lost);
        }
    }

    /// Whether that id has had a disk, or has another, that came at least as far as this one.
    pub fn is_behind(&self, cluster: &Cluster, host: &Host) -> bool {
        let twins = cluster.hosts.iter().filter(|other| other.id != host.id && other.node_id() == host.node_id());
        let furthest = twins.map(|twin| twin.disk.version()).max().max(self.lost.get(&host.node_id()).copied());
        furthest.is_some_and(|furthest| host.disk.is_founded() && host.disk.version() <= furthest)
    }

    pub(super) fn note_quiet(&mut self, cluster: &Cluster, since: Time, members: &[NodeId]) {
        let hosts = || members.iter().map(|&id| &cluster.hosts[id]);
        if hosts().any(|host| host.disk.health != DiskHealth::Fine) {
            return self.stored_by_all = None;
        }
        let versions: Vec<Version> = hosts().map(|host| host.disk.version()).collect();
        let (Some(&least), Some(&known_by)) = (versions.iter().min(), versions.iter().max()) else { return };
        if let Some((_, (epoch, ring, step))) = self.stored_by_all.replace((since, least)).filter(|it| it.0 == since) {
            // The last step may be the very one that tells of the one before.
            let (nodes, stored) = (hosts().map(Host::node_id).collect(), (epoch, ring, step.saturating_sub(1)));
            self.sightings.push(Sighting { nodes, stored, known_by });
        }
    }

    /// What the ring that this page shows could not know, if it passed on the strength of that.
    pub(super) fn deceives(&mut self, cluster: &Cluster, calm_for: Time, page: &Page) -> Verdict<Option<Blindness>> {
        let publisher = &cluster.hosts[page.status.node_id];
        let members: Vec<&Host> = page.status.ring.ids().map(|id| &cluster.hosts[id]).collect();
        let may_be_founding = self.cluster_existed && !publisher.disk.is_founded();
        if !may_be_founding && self.lost.is_empty() && !cluster.hosts.iter().any(Host::is_twin) {
            return Ok(None);
        }
        let passing = publisher.daemon.as_ref().filter(|daemon| daemon.node.ring_passes());
        let rules = passing.and_then(|_| Rules::of(publisher, cluster.now));
        let Some(rules) = rules else { return Ok(None) };
        let those = |test: &dyn Fn(&Host) -> bool| -> Vec<NodeId> {
            members.iter().filter(|host| test(host)).map(|host| host.node_id()).collect()
        };
        if members.iter().all(|host| !host.disk.is_founded()) && !members.iter().any(|it| self.is_behind(cluster, it)) {
            // Those who go on with the founding of the cluster that exists found nothing new.
            let is_same = passing.is_some_and(|daemon| self.clusters.contains(&daemon.node.cluster_id()));
            let is_original = |host: &Host| !host.is_twin() && !self.lost.contains_key(&host.node_id());
            let resumes = is_same && rules.passes(&those(&is_original));
            return if may_be_founding && !resumes { judge_founding(cluster, calm_for, &members) } else { Ok(None) };
        }
        // A disk may also have been restored to the middle of the founding.
        let is_half_founded = |host: &Host| !host.disk.is_founded() && host.disk.version() != Version::default();
        let behind = |host: &Host| {
            self.is_behind(cluster, host) || (is_half_founded(host) && self.lost.contains_key(&host.node_id()))
        };
        let intact = |host: &Host| host.disk.is_founded() && !behind(host);
        let newest = members.iter().map(|host| host.disk.version()).max().unwrap_or_default();
        let unseen = |host: &Host| behind(host) && host.disk.is_in_place() && !self.was_seen_past(host, newest);
        // Members that have just started do not wait for old leases to end, if each voter's disk is here.
        let longest_promise = (cluster.timeout + cluster.grace) * 102 / 100;
        let has_waited =
            |host: &Host| host.daemon.as_ref().is_some_and(|it| cluster.now > it.started_at + longest_promise);
        let all = those(&|_| true);
        if rules.listed.keys().all(|id| all.contains(id))
            && !rules.passes(&those(&|host| intact(host) && has_waited(host)))
            && members.iter().any(|host| unseen(host) && has_acting_double(cluster, host))
        {
            return Ok(Some(Blindness::UnseenRestore));
        }
        if those(&behind).is_empty() || (rules.passes(&those(&intact)) && !rules.sides[0].two_node) {
            return Ok(None);
        }
        let mut anywhere = cluster.hosts.iter().map(|host| host.disk.version()).chain(self.lost.values().copied());
        let term = u64::from(newest.0) << 32 | page.status.ring.id.seq.0;
        let is_newest = anywhere.all(|version| version <= newest) && term > self.term;
        if is_newest && !cluster.hosts.iter().any(Host::is_twin) {
            return Ok(None);
        }
        let holds_every_voter =
            rules.sides.iter().all(|side| side.votes.iter().all(|(id, votes)| *votes == 0 || all.contains(id)));
        let needs_unseen = !those(&unseen).is_empty() && rules.passes(&those(&|it| intact(it) || unseen(it)));
        Ok(needs_unseen
            .then_some(Blindness::UnseenRestore)
            .or(holds_every_voter.then_some(Blindness::EveryVoterPresent)))
    }

    fn was_seen_past(&self, restored: &Host, newest: Version) -> bool {
        self.sightings.iter().any(|it| {
            // A force takes its members as they are.
            let counts = it.known_by <= newest && it.known_by.0 == newest.0;
            counts && it.nodes.contains(&restored.node_id()) && restored.disk.version() < it.stored
        })
    }

    pub(super) fn note_quorum(&mut self, host: &Host, term: u64) {
        self.clusters.extend(host.daemon.as_ref().map(|daemon| daemon.node.cluster_id()));
        (self.cluster_existed, self.term) = (true, self.term.max(term));
    }
}

/// Whether this host runs on a snapshot of another machine's disk, while that machine still acts on a lease.
fn has_acting_double(cluster: &Cluster, host: &Host) -> bool {
    let acts =
        |it: &Host| it.quorate(cluster.now).is_some() || it.holders.iter().any(|holder| holder.ends > cluster.now);
    host.is_twin() && acts(&cluster.hosts[host.node_id()])
}

/// Blank hosts found a second cluster. Only a permit excuses that, or files that list none but them, out of earshot.
fn judge_founding(cluster: &Cluster, calm_for: Time, members: &[&Host]) -> Verdict<Option<Blindness>> {
    let now = cluster.now;
    if members.iter().any(|host| host.report(now).is_some_and(|report| report.permit)) {
        return Ok(Some(Blindness::Permit));
    }
    let is_member = |id: &NodeId| members.iter().any(|host| host.node_id() == *id);
    let files = || members.iter().filter_map(|host| host.daemon.as_ref()).map(|daemon| &daemon.file);
    let lists_others = files().any(|file| !file.listed.iter().flatten().all(is_member));
    let calls = |caller: &Host| {
        let represents = caller.status(now).is_some_and(|status| status.ring.id.representative == caller.id);
        let reaches = |rules: Rules| {
            let is_called = |host: &&Host| rules.lists(host.id) && !host.is_twin();
            members.iter().copied().filter(is_called).any(|host| cluster.network.is_clean(caller.id, host.id))
        };
        caller.is_up() && represents && caller.disk.is_founded() && Rules::of(caller, now).is_some_and(reaches)
    };
    let has_addresses = cluster.network.layout.subnet == 0 && !cluster.network.names_broken;
    if lists_others || (calm_for > SECOND && has_addresses && cluster.hosts.iter().any(calls)) {
        return fail("G1 founded twice", format!("by {}", spans(members.iter().map(|host| host.id))));
    }
    Ok(Some(Blindness::BlankHostsAlone))
}
