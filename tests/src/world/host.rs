//! One machine: its clock, disk, file and daemon, and what its clients are told.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use quorum::driver::Driver;
use quorum::{Claim, Event, Holders, Node, Report, Request, RequestId, Status};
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
    /// Since when the machine has been paused with its clock.
    pub(super) clock_stopped_at: Option<Time>,
}

pub struct Daemon {
    pub node: Box<Node>,
    pub(super) driver: Driver,
    /// The file that it started with, or last reloaded.
    pub file: Rc<File>,
    pub started_at: Time,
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
    File,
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
    /// When its node asked it to stop, ahead of a planned stop or hand-over.
    pub asked_at: Option<Time>,
    /// It may be longer than `stop_timeout`, which only the node heeds.
    pub(super) takes_to_stop: Time,
    /// With 0 it knows nothing of planned stops, and goes on until its condition ends.
    pub(super) stop_timeout: Time,
    /// Its condition has ended.
    pub(super) stopping: bool,
}

impl Holder {
    /// Follows a newly published page. If that makes it stop, returns when it will confirm so.
    pub(super) fn follow(&mut self, page: &Page, lapsed: bool, clock: &Clock, now: Time) -> Option<Time> {
        let holds = !lapsed && page.until > now && (!self.of_leadership || page.names_itself_leader());
        match page.status.lease {
            _ if self.stopping || !self.is_registered(now) => None,
            Some(lease) if holds => {
                let is_asked = self.asked_at.is_none() && self.stop_timeout > 0 && lease.is_giving_up(self.claim());
                self.asked_at = if is_asked { Some(now) } else { self.asked_at };
                self.saw = page.status.clone();
                self.ends = clock.when(lease.until + lease.grace).min(self.finishes_at());
                is_asked.then(|| self.finishes_at())
            }
            _ => {
                self.stop(now);
                Some(self.ends.max(now))
            }
        }
    }

    pub(super) fn claim(&self) -> Claim {
        if self.of_leadership { Claim::Leadership } else { Claim::Quorum }
    }

    fn finishes_at(&self) -> Time {
        self.asked_at.map_or(Time::MAX, |at| at + self.takes_to_stop)
    }

    /// Whether it has yet to confirm its stop.
    pub(super) fn is_registered(&self, now: Time) -> bool {
        now < if self.stopping { self.ends } else { self.finishes_at() }
    }

    /// Whether it was asked to stop, and has had all the time that it needed.
    pub fn has_finished(&self, now: Time) -> bool {
        self.finishes_at() <= self.ends.min(now)
    }

    /// Whether its node has reason to put off a planned stop or hand-over.
    pub fn is_awaited(&self, now: Time) -> bool {
        self.is_registered(now) && self.asked_at.is_some_and(|at| now < at + self.stop_timeout)
    }

    pub(super) fn stop(&mut self, now: Time) {
        self.stopping = true;
        self.ends = self.ends.min(now.saturating_add(self.takes_to_stop));
    }
}

impl Host {
    /// Hosts go by their own number everywhere but in packets and records.
    pub fn node_id(&self) -> NodeId {
        self.file.alias.unwrap_or(self.id)
    }

    /// Whether it is set up with another host's node id.
    pub fn is_twin(&self) -> bool {
        self.file.alias.is_some()
    }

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
        let longest = |claim| {
            let registered = self.holders.iter().filter(|it| it.is_registered(now) && it.claim() == claim);
            registered.map(|holder| Duration::from_nanos(holder.stop_timeout)).max()
        };
        Holders { of_quorum: longest(Claim::Quorum), of_leadership: longest(Claim::Leadership) }
    }
}
