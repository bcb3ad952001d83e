//! A reason for every state.

use std::collections::BTreeSet;

use totem::{BootTime, NodeId, Sighting};

use super::Node;
use crate::describe::{file_differences, list};
use crate::message::{Progress, Wishes};
use crate::roll::Roll;
use crate::tally::Tally;
use crate::{Absence, NodeReport, Obstacle, Report, Seats, upkeep};

impl Node {
    pub fn report(&self, now: BootTime) -> Report {
        let (rules, record) = (&self.view.rules, self.electorate.replica.record());
        let (roll, status, file) = (&rules.roll, self.status(now), &self.config.settings);
        let known = |id: &NodeId| {
            !rules.removed.contains(id) || self.totem.card_of(*id).is_some() || file.nodes.contains_key(id)
        };
        let ids: BTreeSet<NodeId> =
            rules.named().chain(self.totem.contacts().filter(known)).chain([self.config.id]).collect();
        Report {
            obstacle: self.obstacle(now),
            options: roll.options.clone(),
            two_node: roll.is_two_node(),
            wait_for_all: roll.waits_for_all(),
            tie_breaker: roll.tie_breaker,
            empty_seats: roll.empty_seats,
            spare_votes: if status.lease.is_some() { status.total_votes.saturating_sub(status.quorum) } else { 0 },
            nodes: ids.into_iter().map(|id| self.node_report(now, id)).collect(),
            cuts: self.totem.cuts().to_vec(),
            ignored: self.totem.ignored(now),
            changing: rules.next.is_some(),
            leaving: self.saver.local.leaving.then(|| self.leave_waits_for(now)),
            file_differences: record.map_or_else(Vec::new, |record| file_differences(file, &record.rules.roll)),
            disk_sick: self.saver.is_sick(now, self.totem.timeout()),
            multicast_missing: self.totem.multicast_missing(),
            key: self.keys_in_force().0.id(),
            attr_count: record.map_or(0, |record| record.attrs.len()),
            attr_bytes: record.map_or(0, |record| record.attr_bytes),
            counters: self.totem.counters(),
            status,
        }
    }

    /// What a set of nodes must pass: one roll, or during a change the old and the new.
    pub fn seats(&self) -> Vec<Seats> {
        let seats = |roll: &Roll| Seats {
            votes: roll.voters.iter().filter(|(_, it)| !it.suspended).map(|(id, it)| (*id, it.votes())).collect(),
            empty: roll.empty_seats,
            tie_breaker: roll.tie_breaker,
            two_node: roll.is_two_node(),
        };
        self.view.rules.rolls().map(seats).collect()
    }

    fn obstacle(&self, now: BootTime) -> Option<Obstacle> {
        let (rules, me) = (&self.view.rules, self.config.id);
        let alone = self.view.ring.members.len() == 1;
        Some(match &self.view.verdict.obstacle {
            _ if self.is_quorate(now) => return None,
            _ if self.is_withdrawn() => Obstacle::Stopping,
            Some(_) if alone && self.electorate.is_shut_out() => Obstacle::NotListed,
            Some(Obstacle::Forming | Obstacle::TooFewVotes { .. })
                if alone && !rules.founded && self.electorate.joins_only() =>
            {
                Obstacle::JoinOnly
            }
            Some(Obstacle::Forming)
                if alone && rules.roll.waits_for_all() && rules.roll.voters.len() > 1 && !self.electorate.unblocked =>
            {
                Obstacle::WaitForAll
            }
            Some(Obstacle::Forming) if alone && now < self.electorate.forgetful_until => {
                Obstacle::JustStarted(vec![me])
            }
            Some(obstacle) => obstacle.clone(),
            None if !rules.founded => Obstacle::Forming,
            None if !rules.counts_on(me) => Obstacle::NotListed,
            None if self.view.awaits_first_lease(now, self.totem.timeout()) => Obstacle::Forming,
            None => Obstacle::LeaseLapsed,
        })
    }

    fn node_report(&self, now: BootTime, id: NodeId) -> NodeReport {
        let voter = self.view.rules.rolls().find_map(|roll| roll.voters.get(&id));
        let spec = voter.map(|voter| &voter.spec).or(self.config.settings.nodes.get(&id));
        let absence = (!self.view.ring.contains(id)).then(|| self.absence(now, id));
        NodeReport {
            id,
            spec: spec.cloned().unwrap_or_default(),
            listed: voter.is_some(),
            suspended: voter.is_some_and(|voter| voter.suspended),
            absence,
            stateless: self.is_stateless(id, absence),
            links: self.totem.links(id),
        }
    }

    fn is_stateless(&self, id: NodeId, absence: Option<Absence>) -> bool {
        let verdict = &self.view.verdict;
        match absence {
            None => verdict.obstacle != Some(Obstacle::JoinOnly) && verdict.stateless.contains(&id),
            Some(Absence::InAnotherRing { .. } | Absence::Lossy | Absence::BackingOff { .. }) => {
                self.view.rules.founded && self.totem.card_of(id).is_some_and(|card| !card.founded)
            }
            // What it last said may be long out of date.
            Some(_) => false,
        }
    }

    fn absence(&self, now: BootTime, id: NodeId) -> Absence {
        match self.totem.sighting(now, id) {
            _ if self.view.rules.removed.contains(&id) => Absence::Removed,
            Sighting::NeverHeard => Absence::NeverHeard,
            Sighting::NoAddress => Absence::NoAddress,
            Sighting::Stopped { at } => Absence::Stopped { at },
            Sighting::Silent { since } => Absence::Silent { since },
            Sighting::OneWay => Absence::OneWay,
            Sighting::Lossy => Absence::Lossy,
            Sighting::BackingOff { until } => Absence::BackingOff { until },
            Sighting::Rejected(cause) => Absence::Rejected(cause),
            Sighting::Reached { representative, quorate } => {
                let objection = self.totem.card_of(id).and_then(|card| self.electorate.objection_to(id, card));
                objection.unwrap_or(Absence::InAnotherRing { representative, quorate })
            }
        }
    }

    /// The roll once these members have been granted that wish, as far as they can be.
    fn roll_after(&self, wishing: &[NodeId], wishes: Wishes) -> Roll {
        let (rules, ring) = (&self.view.rules, &self.view.ring);
        let of = |id| Progress {
            wishes: if wishing.contains(&id) { wishes } else { Wishes::default() },
            ..Progress::default()
        };
        let members: Vec<Progress> = ring.ids().map(of).collect();
        upkeep::due(rules, ring, &members.iter().collect::<Vec<_>>(), false).unwrap_or_else(|| rules.roll.clone())
    }

    fn leave_waits_for(&self, now: BootTime) -> String {
        let (ring, me) = (&self.view.ring, self.config.id);
        let roll = self.roll_after(&[me], Wishes { leaving: true, stopping: false });
        if !self.is_quorate(now) {
            "quorum".to_owned()
        } else if !roll.voters.contains_key(&me) {
            "every member to store the change".to_owned()
        } else {
            let absent = list(roll.voters.keys().filter(|id| !ring.contains(**id)));
            let whom =
                if absent.is_empty() { "more voters to join".to_owned() } else { format!("node {absent} to return") };
            format!("{whom}, since the others here would have no quorum without this node")
        }
    }

    /// Whether the members that answer would still have quorum after these had stopped cleanly.
    pub fn outlasts(&self, now: BootTime, stopped: &[NodeId]) -> bool {
        if !self.is_quorate(now) || self.is_frozen() {
            return false;
        }
        let answering =
            self.view.ring.ids().enumerate().filter(|(position, _)| self.totem.is_answering(now, *position));
        let staying: Vec<NodeId> = answering.map(|(_, id)| id).filter(|id| !stopped.contains(id)).collect();
        // Nothing can be handed on while a member is silent, since a change needs them all.
        let all_answer = (0..self.view.ring.members.len()).all(|position| self.totem.is_answering(now, position));
        if all_answer && self.view.rules.next.is_none() {
            let roll = self.roll_after(stopped, Wishes { stopping: true, leaving: false });
            Tally::new([&roll], staying.iter().copied()).passes(|_| true)
        } else {
            self.view.rules.tally(staying.iter().copied()).passes(|_| true)
        }
    }
}
