//! The faults that a schedule draws from, and their repair.

use std::time::Duration;

use totem::NodeId;

use super::{Dice, Director};
use crate::check::Verdict;
use crate::world::{Action, DiskHealth, EVERY_LINK, Host, NetworkFault, Noise};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Crash,
    CrashMany,
    Restart,
    Stop,
    Pause,
    Stall,
    Isolate,
    Split,
    Depose,
    CutPair,
    CutOneWay,
    /// Cuts about half of all paths.
    Tangle,
    Flap,
    Loss,
    Delay,
    Link,
    Switch,
    Disk,
    Wipe,
    BackUp,
    Restore,
    MoveState,
    UseIdTwice,
    StopClock,
    Renumber,
    Repair,
}

/// What becomes of a node that a trap has frozen in the middle of a step.
#[derive(Clone, Copy, Debug)]
pub enum Strike {
    Crash,
    CrashMany,
    Restart,
    StayFrozen,
    /// It wakes after the others have gone on without it.
    Oversleep,
    Isolate,
    Split,
    SplitAndRestart,
    /// One node misses the rest of the step, and soon the cluster splits.
    CutThenSplit,
}

impl Fault {
    pub const WEIGHTS: [(u32, Self); 25] = [
        (8, Self::Crash),
        (3, Self::CrashMany),
        (6, Self::Restart),
        (5, Self::Stop),
        (3, Self::Pause),
        (3, Self::Stall),
        (5, Self::Isolate),
        (8, Self::Split),
        (2, Self::Depose),
        (4, Self::CutPair),
        (4, Self::CutOneWay),
        (4, Self::Tangle),
        (1, Self::Flap),
        (3, Self::Loss),
        (3, Self::Delay),
        (2, Self::Link),
        (1, Self::Switch),
        (4, Self::Disk),
        (3, Self::Wipe),
        (2, Self::BackUp),
        (3, Self::Restore),
        (1, Self::MoveState),
        (2, Self::UseIdTwice),
        (2, Self::StopClock),
        (1, Self::Renumber),
    ];
}

impl Director<'_> {
    pub(super) fn inflict(&mut self, fault: Fault) -> Verdict {
        let (id, timeout) = (self.victim(), Duration::from_nanos(self.timeout));
        match fault {
            Fault::Crash => self.crash(id),
            Fault::CrashMany => {
                let all = self.rng.percent(30);
                let ids = if all { self.world.cluster.hosts.ids().collect() } else { self.some_hosts() };
                ids.into_iter().try_for_each(|id| self.crash(id))
            }
            Fault::Restart => self.restart(id),
            Fault::Stop if self.rng.percent(70) => self.world.apply(Action::Stop(id)),
            Fault::Stop => self.some_hosts().into_iter().try_for_each(|id| self.world.apply(Action::Stop(id))),
            Fault::Pause => self.world.apply(Action::Pause(id)),
            Fault::Stall => {
                self.world.apply(Action::Pause(id))?;
                self.pass_a_moment()?;
                self.world.apply(Action::Resume(id))
            }
            Fault::Isolate => self.isolate(id),
            Fault::Split => self.split(),
            Fault::Depose => (0..self.rng.u32(1..4)).try_for_each(|_| self.depose()),
            Fault::CutPair => {
                let other = self.any_host();
                self.network(NetworkFault::Split(vec![vec![id], vec![other]]))
            }
            Fault::CutOneWay => {
                let (mut from, mut to) = (vec![id], self.some_hosts());
                if self.rng.bool() {
                    std::mem::swap(&mut from, &mut to);
                }
                let links = [EVERY_LINK, EVERY_LINK, 1][self.rng.usize(..3)];
                self.network(NetworkFault::CutOneWay(from, to, links))
            }
            Fault::Tangle => self.tangle(),
            Fault::Flap => (0..self.rng.u32(2..6)).try_for_each(|_| {
                self.isolate(id)?;
                self.pass_timeouts(0, 2)?;
                self.network(NetworkFault::Heal)?;
                self.pass_a_moment()
            }),
            Fault::Loss => {
                let lost = self.rng.weighted(&[(2, 50), (2, 200), (2, 500), (1, 800)]);
                self.add_noise(id, Noise { lost, ..Noise::default() })
            }
            Fault::Delay if self.rng.percent(30) => {
                let distance = self.rng.weighted(&[(2, timeout / 50), (2, timeout / 12), (1, timeout / 5)]);
                self.network(NetworkFault::Noise(vec![id], Noise { distance, ..Noise::default() }))
            }
            Fault::Delay => {
                let late = self.rng.weighted(&[(1, 30), (1, 300), (1, 1000)]);
                let delay = self.rng.weighted(&[(2, timeout / 8), (2, timeout / 2), (1, timeout * 3)]);
                self.add_noise(id, Noise { late, delay, ..Noise::default() })
            }
            Fault::Link => {
                let (ids, link) = (self.some_hosts(), self.rng.u8(..self.world.cluster.network.layout.links));
                let unplug = self.rng.bool();
                self.network(if unplug {
                    NetworkFault::Unplug(ids, link)
                } else {
                    NetworkFault::InterfaceDown(vec![id], link)
                })
            }
            Fault::Switch => {
                let faults = [NetworkFault::DropMulticast, NetworkFault::Mtu(1280), NetworkFault::BreakNames];
                let fault = faults[self.rng.usize(..faults.len())].clone();
                self.network(fault)
            }
            Fault::Disk => {
                let slow = DiskHealth::Slow(timeout * self.rng.u32(1..8) / 2);
                let health = self.rng.weighted(&[(1, slow), (1, DiskHealth::Failing), (1, DiskHealth::Hung)]);
                self.world.apply(Action::Disk(id, health))
            }
            Fault::Wipe => self.rebuild(id),
            Fault::BackUp => {
                self.own_hosts().for_each(|id| self.back_up(id));
                Ok(())
            }
            Fault::Restore if self.rng.percent(85) => self.restore(id),
            Fault::Restore => self.own_hosts().try_for_each(|id| self.restore(id)),
            Fault::MoveState if self.rng.bool() => self.move_state(&[id]),
            Fault::MoveState => self.move_state(&Vec::from_iter(self.own_hosts())),
            Fault::UseIdTwice => self.use_id_twice(id),
            Fault::StopClock => self.stop_clock(id),
            Fault::Renumber => self.renumber(),
            Fault::Repair => self.repair_something(),
        }
    }

    pub(super) fn strike(&mut self, id: NodeId, strike: Strike) -> Verdict {
        match strike {
            Strike::Crash => return self.crash(id),
            Strike::CrashMany => return self.inflict(Fault::CrashMany),
            Strike::Restart => return self.restart(id),
            Strike::StayFrozen => return self.pass_a_moment(),
            Strike::Oversleep => self.pass_timeouts(1, 3)?,
            Strike::Isolate => self.isolate(id)?,
            Strike::Split => self.split()?,
            Strike::SplitAndRestart => {
                self.split()?;
                self.some_hosts().into_iter().try_for_each(|other| self.restart(other))?;
            }
            Strike::CutThenSplit => {
                let other = self.pick(|host| host.id != id).unwrap_or(id);
                self.network(NetworkFault::CutOneWay(vec![id], vec![other], EVERY_LINK))?;
                self.world.apply(Action::Resume(id))?;
                let moment = self.rng.u64(..self.timeout / 4);
                self.pass(moment)?;
                if self.rng.bool() { self.isolate(id)? } else { self.split()? }
            }
        }
        self.world.apply(Action::Resume(id))?;
        self.pass_a_moment()
    }

    /// Cuts a quorate representative off just as it takes a write, and lets all others meet.
    fn depose(&mut self) -> Verdict {
        let now = self.world.now();
        let represents =
            |host: &Host| host.quorate(now).is_some_and(|page| page.status.ring.id.representative == host.id);
        let id = self.pick(represents).unwrap_or_else(|| self.any_host());
        self.network(NetworkFault::Resplit(vec![vec![id], self.others(&[id])]))?;
        if self.rng.percent(70) {
            self.use_attribute(id)?;
        }
        self.pass_timeouts(1, 2)
    }

    pub(super) fn restart(&mut self, id: NodeId) -> Verdict {
        self.crash(id)?;
        self.start(id)
    }

    /// Often a representative or a leader, whose failure is the hardest.
    fn victim(&mut self) -> NodeId {
        let is_chief = |host: &Host| {
            let chief =
                |page: &crate::world::Page| page.names_itself_leader() || page.status.ring.id.representative == host.id;
            host.is_up() && host.page.as_ref().is_some_and(chief)
        };
        let found = if self.rng.percent(30) { self.pick(is_chief) } else { self.pick(|host| host.daemon.is_some()) };
        found.filter(|id| Some(*id) != self.twin).unwrap_or_else(|| self.any_host())
    }

    fn some_hosts(&mut self) -> Vec<NodeId> {
        self.world.cluster.hosts.ids().filter(|_| self.rng.bool()).collect()
    }

    fn others(&self, ids: &[NodeId]) -> Vec<NodeId> {
        self.world.cluster.hosts.ids().filter(|id| !ids.contains(id)).collect()
    }

    pub(super) fn crash(&mut self, id: NodeId) -> Verdict {
        self.world.apply(if self.rng.percent(70) { Action::Kill(id) } else { Action::PowerOff(id) })
    }

    /// A spare host starts only once somebody has tried to add it.
    pub(super) fn start(&mut self, id: NodeId) -> Verdict {
        let host = &self.world.cluster.hosts[id];
        let is_wanted = id.get() as usize <= self.founders || host.runs > 0 || self.world.checks.past.operated;
        let is_wanted = if Some(id) == self.twin { host.is_twin() } else { is_wanted };
        if is_wanted && host.daemon.is_none() { self.world.apply(Action::Start(id)) } else { Ok(()) }
    }

    fn isolate(&mut self, id: NodeId) -> Verdict {
        self.network(NetworkFault::Split(vec![vec![id], self.others(&[id])]))
    }

    fn split(&mut self) -> Verdict {
        let mut side: Vec<NodeId> = self.world.cluster.hosts.ids().collect();
        self.rng.shuffle(&mut side);
        side.truncate(self.rng.usize(1..=side.len().div_ceil(2)));
        let sides = vec![self.others(&side), side];
        let afresh = self.rng.percent(75);
        self.network(if afresh { NetworkFault::Resplit(sides) } else { NetworkFault::Split(sides) })
    }

    pub(super) fn split_between(&mut self, one: NodeId, other: NodeId) -> Verdict {
        let mut side = self.some_hosts();
        side.retain(|id| ![one, other].contains(id));
        side.push(one);
        self.network(NetworkFault::Resplit(vec![self.others(&side), side]))
    }

    fn tangle(&mut self) -> Verdict {
        let share = self.rng.u32(30..85);
        self.network(NetworkFault::Resplit(Vec::new()))?;
        for id in self.world.cluster.hosts.ids() {
            let cut: Vec<_> =
                self.world.cluster.hosts.ids().filter(|&other| other > id && self.rng.percent(share)).collect();
            if !cut.is_empty() {
                self.network(NetworkFault::Split(vec![vec![id], cut]))?;
            }
        }
        if self.rng.bool() && !self.world.is_trapped() { self.pass_timeouts(4, 8) } else { Ok(()) }
    }

    fn add_noise(&mut self, id: NodeId, noise: Noise) -> Verdict {
        let ids = if self.rng.percent(60) { vec![id] } else { self.others(&[]) };
        self.network(NetworkFault::Noise(ids, noise))
    }

    /// Nodes find each other again by their files, so those must be complete.
    fn renumber(&mut self) -> Verdict {
        if self.world.checks.past.operated || self.world.cluster.network.layout.subnet > 100 {
            return Ok(());
        }
        let ids = self.world.cluster.hosts.ids();
        self.world.apply_to(ids.clone(), Action::Kill)?;
        self.network(NetworkFault::Renumber)?;
        ids.into_iter().try_for_each(|id| self.start(id))
    }

    fn repair_host(&mut self, id: NodeId) -> Verdict {
        if self.world.cluster.hosts[id].disk.health != DiskHealth::Fine {
            self.world.apply(Action::Disk(id, DiskHealth::Fine))?;
        }
        if self.world.cluster.hosts[id].is_paused() {
            self.world.apply(Action::Resume(id))?;
        }
        self.start(id)
    }

    fn repair_network(&mut self) -> Verdict {
        for link in 0..self.world.cluster.network.layout.links {
            let down = self.world.cluster.network.down_on(link);
            if !down.is_empty() {
                self.network(NetworkFault::InterfaceUp(down, link))?;
            }
        }
        self.network(NetworkFault::Heal)
    }

    fn repair_something(&mut self) -> Verdict {
        match self.pick(|host| !host.is_up() || host.disk.health != DiskHealth::Fine) {
            Some(id) if self.rng.percent(70) => self.repair_host(id),
            _ => self.repair_network(),
        }
    }

    pub(super) fn repair_all(&mut self) -> Verdict {
        self.retire_twin()?;
        self.repair_network()?;
        self.hand_out_key()?;
        self.world.cluster.hosts.ids().try_for_each(|id| self.repair_host(id))
    }
}
