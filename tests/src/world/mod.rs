//! The seeded world: hosts, their network, and true time. The same seed and actions give the same run.

mod action;
mod agenda;
mod clock;
mod disk;
mod driver;
mod groups;
mod host;
mod network;
mod twins;

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::rc::Rc;

use fastrand::Rng;
use quorum::{Answer, RequestId, Stored};
use totem::NodeId;

pub use action::Action;
pub use disk::{Disk, DiskHealth, Version};
pub use driver::{Cue, Point, Trap};
pub use host::{Host, Page};
pub use network::{EVERY_LINK, Network, NetworkFault, Noise, Wire};

use self::agenda::{Agenda, Due};
use self::clock::Clock;
use self::host::Input;
use self::twins::Twins;
use crate::check::{Checks, Ledger, Verdict};
use crate::setup::{File, Layout};
use crate::timeline::{Detail, Timeline};
use crate::{MILLISECOND, PerNode, Time, nanos};

/// All that checkers may look at.
pub struct Cluster {
    pub now: Time,
    pub hosts: PerNode<Host>,
    pub network: Network,
    /// The longest `token_timeout` and `stop_grace` that any file has had.
    pub timeout: Time,
    pub grace: Time,
    /// The longest that a write to a healthy disk takes.
    pub sync: Time,
    /// Only then is it worth noting who has seen whose disk.
    pub has_backups: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub time: Time,
    pub faults: u64,
    pub rings: u64,
    pub record_changes: u64,
    /// Acknowledged writes of attributes.
    pub writes: u64,
    /// Deliveries of group messages.
    pub messages: u64,
    pub packets: u64,
    pub bytes: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.time += other.time;
        self.faults += other.faults;
        self.rings += other.rings;
        self.record_changes += other.record_changes;
        self.writes += other.writes;
        self.messages += other.messages;
        self.packets += other.packets;
        self.bytes += other.bytes;
    }
}

/// Feeds nodes with what no node wrote.
pub trait Meddler {
    /// The packets to send in place of this one.
    fn forge_packets(&mut self, packet: &[u8]) -> Option<Vec<Vec<u8>>>;
    /// The state to start from, in place of this file's.
    fn forge_state(&mut self, file: &[u8]) -> Option<Stored>;
}

pub struct World {
    pub cluster: Cluster,
    pub checks: Checks,
    pub ledger: Ledger,
    pub timeline: Timeline,
    pub counts: Counts,
    /// The answers that nobody has collected yet.
    pub answers: BTreeMap<RequestId, Answer>,
    /// While this is `Some`, it gathers every page that is published.
    pub watched: Option<Vec<(Time, Page)>>,
    pub meddler: Option<Box<dyn Meddler>>,
    rng: Rng,
    agenda: Agenda,
    twins: Twins,
    requests: u64,
    trap: Option<Trap>,
    trapped: Option<NodeId>,
}

impl World {
    /// No daemon runs yet, and every host has this file.
    pub fn new(seed: u64, layout: Layout, wire: Wire, file: File, detail: Detail) -> Self {
        let (mut rng, file) = (Rng::with_seed(seed), Rc::new(file));
        let hosts = PerNode::new(layout.hosts, |id| Host {
            id,
            clock: Clock::draw(&mut rng, 0),
            disk: Disk::default(),
            file: file.clone(),
            daemon: None,
            runs: 0,
            page: None,
            holders: Vec::new(),
            clock_stopped_at: None,
        });
        let (timeout, grace) = (nanos(file.options.token_timeout), nanos(file.options.stop_grace));
        let network = Network::new(layout, wire);
        let cluster = Cluster { now: 0, hosts, network, timeout, grace, sync: 2 * MILLISECOND, has_backups: false };
        let mut agenda = Agenda::default();
        agenda.add(0, Due::Inspection);
        Self {
            checks: Checks::new(&cluster),
            ledger: Ledger::default(),
            cluster,
            timeline: Timeline::new(detail),
            counts: Counts::default(),
            answers: BTreeMap::new(),
            watched: None,
            meddler: None,
            rng,
            agenda,
            twins: Twins::default(),
            requests: 0,
            trap: None,
            trapped: None,
        }
    }

    /// As in the lab, where every host may found the cluster.
    pub fn with_permits(mut self) -> Self {
        self.cluster.hosts.iter_mut().for_each(|host| host.disk.grant_permit(quorum::Permit::AtOnce));
        self
    }

    pub fn now(&self) -> Time {
        self.cluster.now
    }

    pub fn run_for(&mut self, span: Time) -> Verdict {
        let until = self.now() + span;
        while self.trapped.is_none() {
            let Some((at, due)) = self.agenda.next(until) else {
                self.cluster.now = until;
                break;
            };
            self.cluster.now = at;
            self.counts.time = at;
            self.attend(due)?;
        }
        Ok(())
    }

    /// Once it has sprung, time stands still until `clear_trap`.
    pub fn set_trap(&mut self, trap: Trap) {
        self.trap = Some(trap);
    }

    /// The node that the trap left paused, if it sprang.
    pub fn clear_trap(&mut self) -> Option<NodeId> {
        self.trap = None;
        self.trapped.take()
    }

    pub fn is_trapped(&self) -> bool {
        self.trapped.is_some()
    }

    fn attend(&mut self, due: Due) -> Verdict {
        let now = self.now();
        match due {
            Due::Packet(to, slot) => self.deliver(to, Input::Packet(slot)),
            Due::Timer(id) => self.wake(id),
            Due::Disk(id) => match self.cluster.hosts[id].disk.finish(now, &mut self.rng) {
                Some(durable) => self.deliver(id, Input::Written { durable }),
                None => Ok(()),
            },
            Due::Names(id) if !self.cluster.network.names_broken => self.deliver(id, Input::Names),
            Due::Names(_) => Ok(()),
            Due::File(id) => self.deliver(id, Input::File),
            Due::Holders(id) => self.deliver(id, Input::Holders),
            Due::Inspection => {
                self.agenda.add(self.checks.next_inspection(&self.cluster), Due::Inspection);
                self.checks.inspect(&self.cluster)
            }
        }
    }

    #[inline]
    pub fn note(&mut self, detail: Detail, node: Option<NodeId>, line: impl FnOnce() -> String) {
        self.timeline.note(detail, self.cluster.now, node, line);
    }
}
