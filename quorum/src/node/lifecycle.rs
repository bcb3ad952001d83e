//! Stopping: hand on what the others need, withdraw from clients, then release the promises made to this node.

use totem::BootTime;

use super::Node;
use crate::record::Stamp;
use crate::{Event, Exit};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Running,
    /// Still quorate, while the ring moves the tie-breaker or takes this node's votes out of the count.
    HandingOn {
        until: BootTime,
    },
    /// Inquorate for good, and waiting for holders; a removed node also for its disk, until then.
    Withdrawn {
        exit: Exit,
        disk_by: BootTime,
    },
    Ended,
}

impl Node {
    /// Begins a clean stop, which ends in `Event::Exit`.
    pub fn handle_stop(&mut self, now: BootTime) {
        self.input(now, |node| {
            if node.phase == Phase::Running {
                node.electorate.stopping = true;
                node.phase = Phase::HandingOn { until: now + node.totem.timeout() * 2 };
            }
        });
    }

    pub(super) fn is_withdrawn(&self) -> bool {
        matches!(self.phase, Phase::Withdrawn { .. } | Phase::Ended)
    }

    fn has_something_to_hand_on(&self, now: BootTime) -> bool {
        let (rules, me) = (&self.view.rules, self.config.id);
        let downscales = rules.roll.options.allow_downscale && rules.roll.votes_of(me) > 0;
        let unfinished = rules.next.is_some() || rules.fingerprint != self.announced.fingerprint;
        let holds_tie = rules.rolls().any(|roll| roll.tie_breaker == Some(me));
        let in_company = self.view.ring.members.len() > 1;
        in_company && self.is_quorate(now) && (downscales || holds_tie || (unfinished && rules.founded))
    }

    pub(super) fn finish_handing_on(&mut self, now: BootTime) {
        if let Phase::HandingOn { .. } = self.phase {
            self.withdraw(now, Exit::Stopped);
        }
    }

    pub(super) fn withdraw(&mut self, now: BootTime, exit: Exit) {
        if self.phase == Phase::Ended || matches!(self.phase, Phase::Withdrawn { exit: Exit::Removed, .. }) {
            return;
        }
        // A host without a record has nothing to forget, and may be added again as it is.
        if exit == Exit::Removed && self.electorate.rules().founded {
            self.saver.local.removed = true;
        }
        self.electorate.stopping = true;
        self.phase = Phase::Withdrawn { exit, disk_by: now + self.totem.timeout() / 2 };
    }

    pub(super) fn handle_removal_notice(&mut self, now: BootTime, cluster: u64, stamp: Stamp) {
        let rules = self.electorate.rules();
        if !rules.founded || (rules.cluster == cluster && stamp >= self.electorate.replica.stamp()) {
            self.withdraw(now, Exit::Removed);
        }
    }

    fn holders_stop_by(&self) -> BootTime {
        if self.holders.of_quorum || self.holders.of_leadership { self.view.quorum_stop_by } else { BootTime(0) }
    }

    pub(super) fn lifecycle_deadline(&self) -> BootTime {
        match self.phase {
            Phase::Running | Phase::Ended => BootTime::NEVER,
            Phase::HandingOn { until } => until,
            Phase::Withdrawn { disk_by, .. } => {
                let unstored = self.saver.local.removed && !self.saver.on_disk().local.removed;
                self.holders_stop_by().max(if unstored { disk_by } else { BootTime(0) })
            }
        }
    }

    pub(super) fn tend_lifecycle(&mut self, now: BootTime) {
        let rules = self.electorate.rules();
        if self.saver.local.leaving && rules.next.is_none() && !rules.roll.has_voter_besides(self.config.id) {
            self.saver.local.leaving = false;
            self.notice(true, "this node is now the last voter, so it no longer tries to leave");
        }
        if let Phase::HandingOn { until } = self.phase
            && (now >= until || !self.has_something_to_hand_on(now))
        {
            self.withdraw(now, Exit::Stopped);
        }
        if let Phase::Withdrawn { exit, .. } = self.phase {
            self.tend_requests(now);
            if now >= self.lifecycle_deadline() {
                self.totem.say_goodbye(now);
                self.phase = Phase::Ended;
                self.events.push_back(Event::Exit(exit));
            }
        }
    }
}
