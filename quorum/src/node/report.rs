//! A reason for every state.

use std::collections::BTreeSet;

use totem::{BootTime, KeyId, NodeId, Sighting, Totem};

use super::lease::LeaseTracker;
use super::lifecycle::Lifecycle;
use super::operator::step_down::StepDown;
use super::outsiders::unreadable_caller;
use super::resignation::Resignation;
use super::situation::Situation;
use super::view::RingView;
use crate::describe::{self, file_differences, list};
use crate::electorate::Electorate;
use crate::host_file::{HostFile, Support};
use crate::message::{Progress, Wishes};
use crate::saver::Saver;
use crate::voter_set::VoterSet;
use crate::{Absence, NodeReport, Obstacle, Report, Seats, Status, upkeep};

/// What a report is read from.
pub struct Reporter<'a> {
    pub situation: Situation,
    pub file: &'a HostFile,
    pub view: &'a RingView,
    pub lease: &'a LeaseTracker,
    pub electorate: &'a Electorate,
    pub saver: &'a Saver,
    pub totem: &'a Totem<Electorate>,
    pub lifecycle: &'a Lifecycle,
    pub resignation: &'a Resignation,
    pub step_down: &'a StepDown,
}

impl Reporter<'_> {
    pub fn report(&self, status: Status, key: KeyId) -> Report {
        let (rules, record) = (self.view.rules(), self.electorate.replica.record());
        let (voter_set, file, now) = (&rules.voter_set, self.file.current(), self.situation.now);
        let sick = self.sick_disks();
        let is_sound = |at: usize| !sick.contains(&self.view.ring().members[at].id);
        let known = |id: &NodeId| {
            !rules.removed.contains(id) || self.totem.voter_state_of(*id).is_some() || file.nodes.contains_key(id)
        };
        let ids: BTreeSet<NodeId> =
            rules.named().chain(self.totem.contacts().filter(known)).chain([self.view.me()]).collect();
        Report {
            obstacle: self.obstacle(),
            options: voter_set.options.clone(),
            two_node: voter_set.is_two_node(),
            wait_for_all: voter_set.waits_for_all()
                || self.electorate.governing.and_then(|it| it.demands).is_some_and(|it| it.waits_for_all),
            tie_breaker: voter_set.tie_breaker,
            empty_seats: voter_set.empty_seats,
            spare_votes: if status.lease.is_some() { self.view.tally().spare_votes(is_sound) } else { 0 },
            unused_id: unused_id(ids.iter().chain(&rules.removed).chain(file.nodes.keys()).copied().collect()),
            nodes: ids.into_iter().map(|id| self.node_report(id, sick.contains(&id))).collect(),
            pending_edit: self.pending_edit(),
            permit: self.saver.local.permit != crate::Permit::None,
            feature_level: rules.feature_level,
            cuts: self.totem.cuts().to_vec(),
            ignored: self.totem.ignored(now),
            founded: self.is_founded(),
            changing: rules.next.is_some(),
            planned_stop: self.planned_stop(),
            leaving: self.saver.local.leaving.then(|| self.leave_waits_for()),
            file_differences: record.map_or_else(Vec::new, |record| file_differences(file, &record.rules.voter_set)),
            disk_sick: self.saver.is_sick(now, self.totem.timeout()),
            multicast_missing: self.totem.multicast_missing(),
            key,
            attr_count: record.map_or(0, |record| record.attrs.count()),
            attr_bytes: record.map_or(0, |record| record.attr_bytes),
            counters: self.totem.counters(),
            status,
        }
    }

    fn obstacle(&self) -> Option<Obstacle> {
        let (rules, me) = (self.view.rules(), self.view.me());
        let now = self.situation.now;
        let alone = self.view.ring().members.len() == 1;
        Some(match &self.view.verdict().obstacle {
            _ if self.situation.quorate => return None,
            _ if self.situation.withdrawn => Obstacle::Stopping,
            Some(_) if alone && self.electorate.is_shut_out() => Obstacle::NotListed,
            Some(sick @ Obstacle::SickDisks(_)) => sick.clone(),
            Some(_) if alone => {
                self.with_callers(self.electorate.obstacle_alone(now, self.totem.me()).unwrap_or(Obstacle::Forming))
            }
            Some(obstacle) => self.with_callers(obstacle.clone()),
            None if !rules.founded => Obstacle::Forming,
            None if !rules.counts_on(me) => Obstacle::NotListed,
            None if self.lease.is_awaited(now, self.view, self.situation.timeout) => Obstacle::Forming,
            None if !self.view.is_bound(me) && self.sick_disks().contains(&me) => Obstacle::SickDisks(vec![me]),
            None if !self.view.is_entitled() => Obstacle::Forming,
            None => Obstacle::LeaseLapsed,
        })
    }

    /// Nobody is to be sent to found a cluster while this node hears one.
    fn with_callers(&self, obstacle: Obstacle) -> Obstacle {
        let unreadable = || unreadable_caller(self.situation.now, self.electorate.rules(), self.totem);
        match obstacle {
            Obstacle::NeedsPermit | Obstacle::Listening => self
                .electorate
                .heard()
                .map(|(_, peer)| peer)
                .or_else(unreadable)
                .map_or(obstacle, Obstacle::ClusterExists),
            other => other,
        }
    }

    fn sick_disks(&self) -> Vec<NodeId> {
        let mut sick = self.totem.sick_disks();
        sick.retain(|id| *id != self.view.me());
        sick.extend(self.saver.is_sick(self.situation.now, self.totem.timeout()).then_some(self.view.me()));
        sick
    }

    fn pending_edit(&self) -> Vec<String> {
        let voter_set = &self.electorate.rules().voter_set;
        match self.file.edits() {
            [] => Vec::new(),
            _ => {
                describe::edit(voter_set, &self.file.applied(&voter_set.settings(), |_, how| how != Support::Inherited))
            }
        }
    }

    /// A blank node gets no rules from a ring that fails, but only founded rules leave a member unbound.
    fn is_founded(&self) -> bool {
        self.view.rules().founded || !self.view.verdict().unbound.is_empty()
    }

    fn node_report(&self, id: NodeId, disk_sick: bool) -> NodeReport {
        let voter = self.view.rules().voter_sets().find_map(|voter_set| voter_set.voters.get(&id));
        let spec = voter.map(|voter| &voter.spec).or(self.file.current().nodes.get(&id));
        let absence = (!self.view.ring().contains(id)).then(|| self.absence(id));
        NodeReport {
            id,
            spec: spec.cloned().unwrap_or_default(),
            listed: voter.is_some(),
            suspended: voter.is_some_and(|voter| voter.suspended),
            absence,
            stateless: self.is_stateless(id, absence),
            disk_sick,
            catching_up: self.catching_up(id),
            links: self.totem.links(id),
        }
    }

    fn catching_up(&self, id: NodeId) -> Option<totem::Transfer> {
        let (me, representative) = (self.view.me(), self.view.ring().id.representative);
        let source = if me == representative { self.view.verdict().source } else { representative };
        let shown_from = |began| began + crate::timing::noticeable_transfer(self.situation.timeout);
        let transfer = self.totem.transfer_to(id, source).filter(|_| id == me || me == representative);
        transfer.filter(|transfer| self.situation.now >= shown_from(transfer.began))
    }

    fn is_stateless(&self, id: NodeId, absence: Option<Absence>) -> bool {
        let verdict = self.view.verdict();
        match absence {
            None => match &verdict.obstacle {
                Some(Obstacle::NoState(ids) | Obstacle::Restored(ids)) => ids.contains(&id),
                _ if !self.is_founded() => false,
                Some(_) => verdict.stateless.contains(&id) || verdict.unbound.iter().any(|(other, _)| *other == id),
                None => self.view.rules().voter_set.voters.contains_key(&id) && !self.view.is_bound(id),
            },
            Some(Absence::InAnotherRing { .. } | Absence::Lossy | Absence::BackingOff { .. }) => {
                self.view.rules().founded
                    && self.totem.voter_state_of(id).is_some_and(|voter_state| !voter_state.founded)
            }
            // What it last said may be long out of date.
            Some(_) => false,
        }
    }

    fn absence(&self, id: NodeId) -> Absence {
        match self.totem.sighting(self.situation.now, id, self.electorate) {
            _ if self.view.rules().removed.contains(&id) => Absence::Removed,
            Sighting::NeverHeard => Absence::NeverHeard,
            Sighting::NoAddress => Absence::NoAddress,
            Sighting::Stopped { at } => Absence::Stopped { at },
            Sighting::Silent { since } => Absence::Silent { since },
            Sighting::OneWay => Absence::OneWay,
            Sighting::Lossy => Absence::Lossy,
            Sighting::BackingOff { until } => Absence::BackingOff { until },
            Sighting::Rejected(cause) => Absence::Rejected(cause),
            Sighting::CutFrom(member) => Absence::CutFrom(member),
            Sighting::Reached { representative, quorate } => {
                let objection =
                    self.totem.voter_state_of(id).and_then(|voter_state| self.electorate.objection_to(id, voter_state));
                objection.unwrap_or(Absence::InAnotherRing { representative, quorate })
            }
        }
    }

    /// The voter set once these members have been granted that wish, as far as they can be.
    fn voter_set_after(&self, wishing: &[NodeId], wishes: Wishes) -> VoterSet {
        let (rules, ring) = (self.view.rules(), self.view.ring());
        let of = |id| Progress {
            wishes: if wishing.contains(&id) { wishes } else { Wishes::default() },
            ..Progress::default()
        };
        let members: Vec<Progress> = ring.ids().map(of).collect();
        upkeep::due(rules, ring, &members.iter().collect::<Vec<_>>(), false, self.file.governs())
            .unwrap_or_else(|| rules.voter_set.clone())
    }

    fn planned_stop(&self) -> Option<String> {
        let situation = self.situation;
        let own = |then: &str, until: BootTime| {
            let seconds = (until - situation.now).as_millis().div_ceil(1000);
            format!("this node {then} once its holders, such as `quorumctl run`, have stopped, or in {seconds}s")
        };
        let stop = self.lifecycle.awaits_holders_until(situation).map(|until| own("stops", until));
        let resignation = self.resignation.awaits_holders_until(situation).map(|until| own("steps down", until));
        let other = |id| format!("node {id} steps down once its holders, such as `quorumctl run`, have stopped");
        stop.or(resignation).or_else(|| self.step_down.awaited_leader().map(other))
    }

    fn leave_waits_for(&self) -> String {
        let (ring, me) = (self.view.ring(), self.view.me());
        let voter_set = self.voter_set_after(&[me], Wishes { leaving: true, stopping: false });
        if !self.situation.quorate {
            "quorum".to_owned()
        } else if self.situation.removed && self.lifecycle.awaits_holders_until(self.situation).is_some() {
            "its holders, such as `quorumctl run`, to stop".to_owned()
        } else if !voter_set.voters.contains_key(&me) {
            "every member to store the change".to_owned()
        } else {
            let absent = list(voter_set.voters.keys().filter(|id| !ring.contains(**id)));
            let whom =
                if absent.is_empty() { "more voters to join".to_owned() } else { format!("node {absent} to return") };
            format!("{whom}, since the others here would have no quorum without this node")
        }
    }

    /// Whether the members that answer, and whose disks work, would still have quorum after these had stopped cleanly.
    pub fn outlasts(&self, stopped: &[NodeId]) -> bool {
        if !self.situation.quorate || self.situation.frozen {
            return false;
        }
        let (members, sick) = (&self.view.ring().members, self.sick_disks());
        let answers = |at: usize| self.totem.is_answering(self.situation.now, at);
        let works = |at: usize| answers(at) && !sick.contains(&members[at].id);
        let stays = |at: usize| works(at) && !stopped.contains(&members[at].id);
        // To hand anything on takes a change, which every member must apply and enough of them store. When several
        // stop, one may be gone before another has handed on.
        let can_change = (0..members.len()).all(answers) && self.view.tally().commits(works);
        if stopped.len() == 1 && can_change && self.view.rules().next.is_none() {
            let voter_set = self.voter_set_after(stopped, Wishes { stopping: true, leaving: false });
            self.view.tally_of([&voter_set]).passes(stays)
        } else {
            self.view.tally().passes(stays)
        }
    }
}

/// One above the highest, or if there is none above it the lowest that is free.
fn unused_id(used: BTreeSet<NodeId>) -> NodeId {
    let above = used.last().and_then(|highest| highest.get().checked_add(1));
    let mut free = above.into_iter().chain(1..).filter_map(NodeId::new).filter(|id| !used.contains(id));
    free.next().expect("there are more ids than nodes")
}

/// What a set of nodes must pass: one voter set, or during a change the old and the new.
pub fn seats(view: &RingView) -> Vec<Seats> {
    let seats = |voter_set: &VoterSet| Seats {
        votes: voter_set.voters.iter().filter(|(_, it)| !it.suspended).map(|(id, it)| (*id, it.votes())).collect(),
        disks: voter_set.disks.clone(),
        empty: voter_set.empty_seats,
        tie_breaker: voter_set.tie_breaker,
        two_node: voter_set.is_two_node(),
    };
    view.rules().voter_sets().map(seats).collect()
}
