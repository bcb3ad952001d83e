//! A reason for every state.

use std::collections::BTreeSet;

use totem::{KeyId, NodeId, Sighting, Totem};

use super::lease::LeaseTracker;
use super::situation::Situation;
use super::view::RingView;
use crate::describe::{file_differences, list};
use crate::electorate::Electorate;
use crate::message::{Progress, Wishes};
use crate::roll::Roll;
use crate::saver::Saver;
use crate::tally::Tally;
use crate::{Absence, NodeReport, Obstacle, Report, Seats, Settings, Status, upkeep};

/// What a report is read from.
pub struct Reporter<'a> {
    pub situation: Situation,
    pub file: &'a Settings,
    pub view: &'a RingView,
    pub lease: &'a LeaseTracker,
    pub electorate: &'a Electorate,
    pub saver: &'a Saver,
    pub totem: &'a Totem<Electorate>,
}

impl Reporter<'_> {
    pub fn report(&self, status: Status, key: KeyId) -> Report {
        let (rules, record) = (self.view.rules(), self.electorate.replica.record());
        let (roll, file, now) = (&rules.roll, self.file, self.situation.now);
        let known = |id: &NodeId| {
            !rules.removed.contains(id) || self.totem.card_of(*id).is_some() || file.nodes.contains_key(id)
        };
        let ids: BTreeSet<NodeId> =
            rules.named().chain(self.totem.contacts().filter(known)).chain([self.view.me()]).collect();
        Report {
            obstacle: self.obstacle(),
            options: roll.options.clone(),
            two_node: roll.is_two_node(),
            wait_for_all: roll.waits_for_all(),
            tie_breaker: roll.tie_breaker,
            empty_seats: roll.empty_seats,
            spare_votes: if status.lease.is_some() { status.total_votes.saturating_sub(status.quorum) } else { 0 },
            nodes: ids.into_iter().map(|id| self.node_report(id)).collect(),
            cuts: self.totem.cuts().to_vec(),
            ignored: self.totem.ignored(now),
            changing: rules.next.is_some(),
            leaving: self.saver.local.leaving.then(|| self.leave_waits_for()),
            file_differences: record.map_or_else(Vec::new, |record| file_differences(file, &record.rules.roll)),
            disk_sick: self.saver.is_sick(now, self.totem.timeout()),
            multicast_missing: self.totem.multicast_missing(),
            key,
            attr_count: record.map_or(0, |record| record.attrs.len()),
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
            None if self.lease.is_awaited(now, self.view, self.situation.timeout) => Obstacle::Forming,
            None => Obstacle::LeaseLapsed,
        })
    }

    fn node_report(&self, id: NodeId) -> NodeReport {
        let voter = self.view.rules().rolls().find_map(|roll| roll.voters.get(&id));
        let spec = voter.map(|voter| &voter.spec).or(self.file.nodes.get(&id));
        let absence = (!self.view.ring().contains(id)).then(|| self.absence(id));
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
        let verdict = self.view.verdict();
        match absence {
            None => verdict.obstacle != Some(Obstacle::JoinOnly) && verdict.stateless.contains(&id),
            Some(Absence::InAnotherRing { .. } | Absence::Lossy | Absence::BackingOff { .. }) => {
                self.view.rules().founded && self.totem.card_of(id).is_some_and(|card| !card.founded)
            }
            // What it last said may be long out of date.
            Some(_) => false,
        }
    }

    fn absence(&self, id: NodeId) -> Absence {
        match self.totem.sighting(self.situation.now, id) {
            _ if self.view.rules().removed.contains(&id) => Absence::Removed,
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
        let (rules, ring) = (self.view.rules(), self.view.ring());
        let of = |id| Progress {
            wishes: if wishing.contains(&id) { wishes } else { Wishes::default() },
            ..Progress::default()
        };
        let members: Vec<Progress> = ring.ids().map(of).collect();
        upkeep::due(rules, ring, &members.iter().collect::<Vec<_>>(), false).unwrap_or_else(|| rules.roll.clone())
    }

    fn leave_waits_for(&self) -> String {
        let (ring, me) = (self.view.ring(), self.view.me());
        let roll = self.roll_after(&[me], Wishes { leaving: true, stopping: false });
        if !self.situation.quorate {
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
    pub fn outlasts(&self, stopped: &[NodeId]) -> bool {
        if !self.situation.quorate || self.situation.frozen {
            return false;
        }
        let now = self.situation.now;
        let answering =
            self.view.ring().ids().enumerate().filter(|(position, _)| self.totem.is_answering(now, *position));
        let staying: Vec<NodeId> = answering.map(|(_, id)| id).filter(|id| !stopped.contains(id)).collect();
        // Nothing can be handed on while a member is silent, since a change needs them all.
        let all_answer = (0..self.view.ring().members.len()).all(|position| self.totem.is_answering(now, position));
        if all_answer && self.view.rules().next.is_none() {
            let roll = self.roll_after(stopped, Wishes { stopping: true, leaving: false });
            Tally::new([&roll], staying.iter().copied()).passes(|_| true)
        } else {
            self.view.rules().tally(staying.iter().copied()).passes(|_| true)
        }
    }
}

/// What a set of nodes must pass: one roll, or during a change the old and the new.
pub fn seats(view: &RingView) -> Vec<Seats> {
    let seats = |roll: &Roll| Seats {
        votes: roll.voters.iter().filter(|(_, it)| !it.suspended).map(|(id, it)| (*id, it.votes())).collect(),
        empty: roll.empty_seats,
        tie_breaker: roll.tie_breaker,
        two_node: roll.is_two_node(),
    };
    view.rules().rolls().map(seats).collect()
}
