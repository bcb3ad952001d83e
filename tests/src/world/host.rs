//! One machine: its clock, disk, file and daemon, and what its clients are told.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use quorum::driver::Driver;
use quorum::{Event, Holders, Node, Report, Request, RequestId, Status};
use totem::{BootTime, NodeId};

use super::agenda::Slot;
use super::clock::Clock;
use super::disk::Disk;
use crate::Time;
use crate::setup::File;

pub struct Host {
    pub id: NodeId,
    pub clock: Clock,
    pub disk: Disk,
    pub file: Rc<File>,
    pub daemon: Option<Daemon>,
    /// How often a daemon has started here.
    pub runs: u32,
    /// The status last published. It outlives its daemon, until a successor starts or the power goes.
    pub page: Option<Page>,
    pub holders: Vec<Holder>,
}

pub struct Daemon {
    pub node: Box<Node>,
    pub(super) driver: Driver,
    pub paused: bool,
    pub stopping: bool,
    /// It has reported quorum since it started.
    pub was_quorate: bool,
    /// Its last reading of the clock.
    pub(super) read_at: BootTime,
    /// What arrived during a pause.
    pub(super) inbox: Vec<Input>,
    /// It froze within a step, and has yet to publish or to send.
    pub(super) interrupted: bool,
    pub(super) unpublished: Option<(Status, Vec<Event>)>,
    pub(super) unsent: Vec<(u8, SocketAddr, Vec<u8>)>,
    /// When the agenda next wakes it.
    pub(super) timer: Time,
}

pub(super) enum Input {
    Packet(Slot),
    Timeout,
    Written { durable: bool },
    Request(RequestId, Box<Request>),
    Names,
    Holders,
    ClockStopped(Duration),
    Stop,
}

#[derive(Clone, Debug)]
pub struct Page {
    pub status: Status,
    /// The true time at which the lease ends; 0 without one.
    pub until: Time,
}

impl Page {
    /// Whether it only moves the end of a lease that still runs.
    pub fn renews(&self, previous: &Self, now: Time) -> bool {
        let gist = |status: &Status| {
            let claim = status.lease.map(|lease| (lease.leader, lease.term));
            (status.ring.id, status.expected_votes, status.total_votes, status.quorum, claim)
        };
        self.until > now && previous.until > now && gist(&self.status) == gist(&previous.status)
    }

    pub fn names_itself_leader(&self) -> bool {
        self.status.lease.is_some_and(|lease| lease.leader == Some(self.status.node_id))
    }
}

/// A client that runs something while its node is quorate, or leads, as `quorumctl run` does.
#[derive(Clone, Debug)]
pub struct Holder {
    pub of_leadership: bool,
    /// The last status that let it run.
    pub saw: Status,
    /// What it runs is gone by then.
    pub ends: Time,
    pub(super) takes_to_stop: Time,
    pub(super) stopping: bool,
}

impl Holder {
    /// Follows a newly published page; true if that makes it stop.
    pub(super) fn follow(&mut self, page: &Page, lapsed: bool, clock: &Clock, now: Time) -> bool {
        let holds = !lapsed && page.until > now && (!self.of_leadership || page.names_itself_leader());
        match page.status.lease {
            _ if self.stopping => return false,
            Some(lease) if holds => {
                (self.saw, self.ends) = (page.status.clone(), clock.when(lease.until + lease.grace))
            }
            _ => self.stop(now),
        }
        self.stopping
    }

    pub(super) fn stop(&mut self, now: Time) {
        self.stopping = true;
        self.ends = self.ends.min(now.saturating_add(self.takes_to_stop));
    }
}

impl Host {
    /// Whether a daemon runs here, and is neither frozen nor stopping.
    pub fn is_up(&self) -> bool {
        self.daemon.as_ref().is_some_and(|daemon| !daemon.paused && !daemon.stopping)
    }

    pub fn is_paused(&self) -> bool {
        self.daemon.as_ref().is_some_and(|daemon| daemon.paused)
    }

    /// The page, if it tells a client of quorum at this instant.
    pub fn quorate(&self, now: Time) -> Option<&Page> {
        self.page.as_ref().filter(|page| page.until > now)
    }

    /// What the daemon would answer on its socket.
    pub fn status(&self, now: Time) -> Option<Status> {
        let page = self.page.as_ref().filter(|_| self.daemon.is_some() && !self.is_paused())?;
        Some(Status { lease: page.status.lease.filter(|_| page.until > now), ..page.status.clone() })
    }

    pub fn report(&self, now: Time) -> Option<Report> {
        Some(self.daemon.as_ref()?.node.report(self.clock.read(now)))
    }

    pub(super) fn registered_holders(&self, now: Time) -> Holders {
        let registered = self.holders.iter().filter(|h| !h.stopping || h.ends > now);
        let has = |of_leadership| registered.clone().any(|holder| holder.of_leadership == of_leadership);
        Holders { of_quorum: has(false), of_leadership: has(true) }
    }
}
