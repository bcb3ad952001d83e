//! Stopping: let holders finish, hand on what the others need, withdraw from clients, then release the promises made
//! to this node.

use totem::BootTime;

use super::situation::Situation;
use super::view::RingView;
use crate::electorate::Electorate;
use crate::rules::Rules;
use crate::saver::Saver;
use crate::version::RecordVersion;
use crate::{Claim, Exit, timing};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Running,
    /// Still quorate, while holders finish. A removed node keeps its lease for as long as it stays in the ring.
    AwaitingHolders {
        since: BootTime,
        exit: Exit,
    },
    /// Still quorate, while the ring moves the tie-breaker or takes this node's votes out of the count.
    HandingOn {
        since: BootTime,
        until: BootTime,
    },
    /// Inquorate for good, and waiting for holders; a removed node also for its disk, until then.
    Withdrawn {
        exit: Exit,
        disk_by: BootTime,
    },
    Ended,
}

#[derive(Default)]
pub struct Lifecycle {
    phase: Phase,
}

impl Lifecycle {
    pub fn is_stopping(&self) -> bool {
        self.phase != Phase::Running
    }

    pub fn is_handing_on(&self) -> bool {
        matches!(self.phase, Phase::HandingOn { .. })
    }

    pub fn is_withdrawn(&self) -> bool {
        matches!(self.phase, Phase::Withdrawn { .. } | Phase::Ended)
    }

    pub fn has_ended(&self) -> bool {
        self.phase == Phase::Ended
    }

    pub fn begin_stop(&mut self, situation: Situation, electorate: &mut Electorate) {
        if self.phase == Phase::Running {
            electorate.stopping = true;
            self.phase = Phase::AwaitingHolders { since: situation.now, exit: Exit::Stopped };
        }
    }

    pub fn awaits_holders_until(&self, situation: Situation) -> Option<BootTime> {
        let Phase::AwaitingHolders { since, .. } = self.phase else { return None };
        situation.awaits_holders_until(Claim::Quorum, since)
    }

    /// Goes on once the holders have stopped, or have had their time.
    pub fn tend_holders(&mut self, situation: Situation) {
        match self.phase {
            _ if self.awaits_holders_until(situation).is_some() => {}
            Phase::AwaitingHolders { exit: Exit::Stopped, .. } => {
                self.phase = Phase::HandingOn {
                    since: situation.now,
                    until: situation.now + timing::handover_limit(situation.timeout),
                };
            }
            Phase::AwaitingHolders { exit: Exit::Removed, .. } => self.withdraw(situation, Exit::Removed),
            Phase::Running | Phase::HandingOn { .. } | Phase::Withdrawn { .. } | Phase::Ended => {}
        }
    }

    /// Withdraws once nothing is left to hand on, or time is up. `committed` are the last rules known to be so.
    pub fn tend_handover(&mut self, situation: Situation, view: &RingView, committed: &Rules) {
        if let Phase::HandingOn { until, .. } = self.phase
            && (situation.now >= until || !situation.quorate || !has_something_to_hand_on(view, committed))
        {
            self.finish_handover(situation);
        }
    }

    /// The ring is at work on the hand-over, so its time begins again.
    pub fn prolong_handover(&mut self, situation: Situation) {
        if let Phase::HandingOn { since, until } = &mut self.phase {
            let begins = situation.now.min(*since + timing::LONGEST_HANDOVER_DELAY);
            *until = begins + timing::handover_limit(situation.timeout);
        }
    }

    pub fn finish_handover(&mut self, situation: Situation) {
        if self.is_handing_on() {
            self.withdraw(situation, Exit::Stopped);
        }
    }

    /// This node is no longer of the cluster.
    pub fn handle_removal(&mut self, situation: Situation, electorate: &mut Electorate, saver: &mut Saver) {
        if matches!(self.phase, Phase::Ended | Phase::Withdrawn { exit: Exit::Removed, .. }) {
            return;
        }
        // A host without a record has nothing to forget, and may be added again as it is.
        saver.local.removed |= electorate.rules().founded;
        electorate.stopping = true;
        match self.phase {
            Phase::Running => self.phase = Phase::AwaitingHolders { since: situation.now, exit: Exit::Removed },
            Phase::AwaitingHolders { since, .. } => self.phase = Phase::AwaitingHolders { since, exit: Exit::Removed },
            Phase::HandingOn { .. } | Phase::Withdrawn { .. } | Phase::Ended => self.withdraw(situation, Exit::Removed),
        }
        self.tend_holders(situation);
    }

    fn withdraw(&mut self, situation: Situation, exit: Exit) {
        self.phase = Phase::Withdrawn { exit, disk_by: situation.now + timing::removal_write_limit(situation.timeout) };
    }

    /// Ends a withdrawn node that has nothing more to wait for.
    pub fn try_end(&mut self, situation: Situation, holders_stop_by: BootTime, saver: &Saver) -> Option<Exit> {
        let Phase::Withdrawn { exit, .. } = self.phase else { return None };
        (situation.now >= self.deadline(situation, holders_stop_by, saver)).then(|| {
            self.phase = Phase::Ended;
            exit
        })
    }

    pub fn deadline(&self, situation: Situation, holders_stop_by: BootTime, saver: &Saver) -> BootTime {
        match self.phase {
            Phase::Running | Phase::Ended => BootTime::NEVER,
            Phase::AwaitingHolders { .. } => self.awaits_holders_until(situation).unwrap_or(BootTime::NEVER),
            Phase::HandingOn { until, .. } => until,
            Phase::Withdrawn { disk_by, .. } => {
                let unstored = saver.local.removed && !saver.on_disk().local.removed;
                holders_stop_by.max(if unstored { disk_by } else { BootTime(0) })
            }
        }
    }
}

fn has_something_to_hand_on(view: &RingView, committed: &Rules) -> bool {
    let (rules, me) = (view.rules(), view.me());
    let downscales = rules.voter_set.options.allow_downscale && rules.voter_set.votes_of(me) > 0;
    let unfinished = rules.next.is_some() || rules.fingerprint != committed.fingerprint;
    let holds_tie = rules.voter_sets().any(|voter_set| voter_set.tie_breaker == Some(me));
    view.ring().members.len() > 1 && (downscales || holds_tie || (unfinished && rules.founded))
}

/// Whether to believe a peer, with a record of that cluster and version, that says this node was removed.
pub fn believes_removal(electorate: &Electorate, cluster: u64, version: RecordVersion) -> bool {
    let rules = electorate.rules();
    // Under a corosync.conf a blank host waits to be listed again, and a working ring outranks a force.
    if electorate.governing.is_some_and(|own| !rules.founded || own.commits) {
        return false;
    }
    !rules.founded || (rules.cluster == cluster && version >= electorate.replica.version())
}
