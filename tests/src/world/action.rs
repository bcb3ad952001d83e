//! What operators and accidents do to the world.

use std::rc::Rc;
use std::time::Duration;

use quorum::{Node, Request, RequestId, Seed};
use totem::{Incarnation, NodeId};

use super::agenda::Due;
use super::clock::Clock;
use super::host::{Daemon, Holder, Input};
use super::{Disk, DiskHealth, NetworkFault, World};
use crate::check::{Verdict, fail};
use crate::setup::File;
use crate::timeline::{Detail, debug, describe_request};
use crate::{Time, nanos};

/// Each is harmless where it does not apply, such as `Stop` on a host that is down.
#[derive(Clone, Debug)]
pub enum Action {
    /// Kills a daemon that still runs.
    Start(NodeId),
    Stop(NodeId),
    /// The process dies; its page and its holders stay.
    Kill(NodeId),
    /// The machine dies, and its clock starts afresh.
    PowerOff(NodeId),
    Pause(NodeId),
    /// Pauses the whole machine, with its clock, until `Resume`.
    StopClock(NodeId),
    Resume(NodeId),
    /// Empties the state folder of a host whose daemon is down.
    Wipe(NodeId),
    /// `quorumctl reset` there.
    Reset(NodeId),
    /// `quorumctl found --state-dir` there.
    Permit(NodeId),
    /// Leaves the permit of `quorumctl init` there.
    Init(NodeId),
    /// Puts this in place of the state there.
    Restore(NodeId, Rc<Disk>),
    /// Rewrites a host's file. A running daemon sees it soon, but does not load it.
    Edit(NodeId, Rc<File>),
    Disk(NodeId, DiskHealth),
    Network(NetworkFault),
}

impl World {
    pub fn apply(&mut self, action: Action) -> Verdict {
        if let Action::Wipe(id) | Action::Reset(id) | Action::Permit(id) | Action::Init(id) | Action::Restore(id, _) =
            action
            && self.cluster.hosts[id].daemon.is_some()
        {
            return Ok(());
        }
        self.note(if let Action::Edit(..) = action { Detail::Reasons } else { Detail::Story }, None, || debug(&action));
        self.checks.past.about_to(&self.cluster, &action);
        let repairs = matches!(
            action,
            Action::Start(_)
                | Action::Permit(_)
                | Action::Init(_)
                | Action::Edit(..)
                | Action::Resume(_)
                | Action::Disk(_, DiskHealth::Fine)
                | Action::Network(NetworkFault::Heal | NetworkFault::InterfaceUp(..))
        );
        self.counts.faults += u64::from(!repairs);
        let now = self.now();
        match action {
            Action::Start(id) | Action::Kill(id) => self.end_daemon(id),
            Action::Stop(id) => self.cluster.hosts[id].daemon.iter_mut().for_each(|daemon| daemon.stopping = true),
            Action::PowerOff(id) => {
                self.end_daemon(id);
                let host = &mut self.cluster.hosts[id];
                (host.page, host.holders, host.clock) = (None, Vec::new(), Clock::draw(&mut self.rng, now));
            }
            Action::Pause(id) => self.cluster.hosts[id].daemon.iter_mut().for_each(|daemon| daemon.paused = true),
            Action::StopClock(id) => {
                let host = &mut self.cluster.hosts[id];
                let Some(daemon) = host.daemon.as_mut() else { return Ok(()) };
                daemon.paused = true;
                host.clock_stopped_at.get_or_insert(now);
            }
            Action::Resume(id) => {
                let host = &mut self.cluster.hosts[id];
                if let Some(since) = host.clock_stopped_at.take() {
                    host.clock.lose(now - since);
                    if let Some(page) = &mut host.page {
                        page.until = page.status.lease.map_or(0, |lease| host.clock.when(lease.until));
                    }
                }
            }
            Action::Restore(id, ref backup) => self.cluster.hosts[id].disk.restore(backup),
            Action::Edit(id, ref file) => {
                self.cluster.timeout = self.cluster.timeout.max(nanos(file.options.token_timeout));
                self.cluster.grace = self.cluster.grace.max(nanos(file.options.stop_grace));
                self.cluster.hosts[id].file = file.clone();
                self.agenda.add(now + self.rng.u64(..=self.cluster.timeout / 20), Due::File(id));
            }
            Action::Wipe(id) => self.cluster.hosts[id].disk.wipe(),
            Action::Reset(id) => self.cluster.hosts[id].disk.reset(),
            Action::Permit(id) => self.cluster.hosts[id].disk.grant_permit(quorum::Permit::AtOnce),
            Action::Init(id) => self.cluster.hosts[id].disk.grant_permit(quorum::Permit::AfterListening),
            Action::Disk(id, health) => {
                self.cluster.hosts[id].disk.health = health;
                self.agenda.add(now, Due::Disk(id));
            }
            Action::Network(ref fault) => {
                self.cluster.network.apply(fault);
                if self.cluster.network.layout.named && matches!(fault, NetworkFault::Heal | NetworkFault::Renumber) {
                    self.cluster.hosts.ids().for_each(|id| self.resolve_soon(id));
                }
            }
        }
        self.checks.acted(&self.cluster, &action);
        match action {
            Action::Start(id) => self.start(id),
            Action::Stop(id) => self.deliver(id, Input::Stop),
            Action::Resume(id) => self.resume(id),
            _ => Ok(()),
        }
    }

    pub fn apply_to(&mut self, ids: impl IntoIterator<Item = NodeId>, action: fn(NodeId) -> Action) -> Verdict {
        ids.into_iter().try_for_each(|id| self.apply(action(id)))
    }

    /// A host's hardware clock says, rightly or not, that its boot clock has lost that much.
    pub fn tell_clock_stopped(&mut self, id: NodeId, lost: Duration) -> Verdict {
        self.deliver(id, Input::ClockStopped(lost))
    }

    pub fn edit(&mut self, id: NodeId, file: Rc<File>) -> Verdict {
        self.apply(Action::Edit(id, file))
    }

    /// Sends a client's request; `None` if no daemon runs there. The answer turns up in `answers`.
    pub fn ask(&mut self, id: NodeId, request: Request) -> Verdict<Option<RequestId>> {
        if self.cluster.hosts[id].daemon.is_none() {
            return Ok(None);
        }
        let host = &mut self.cluster.hosts[id];
        if let (Request::Reload { dry_run: false, .. }, Some(daemon)) = (&request, &mut host.daemon) {
            daemon.file = host.file.clone();
        }
        self.requests += 1;
        let number = RequestId(self.requests);
        self.note(Detail::Story, Some(id), || format!("#{} {}", number.0, describe_request(&request)));
        self.checks.asked(&self.cluster, id, number, &request)?;
        self.deliver(id, Input::Request(number, Box::new(request)))?;
        Ok(Some(number))
    }

    /// The request that applies this host's file.
    pub fn reload_request(&self, id: NodeId, dry_run: bool, by_signal: bool) -> Request {
        let settings = self.cluster.hosts[id].file.settings(id, &self.cluster.network.layout);
        Request::Reload { settings, dry_run, by_signal }
    }

    /// Starts a holder, if the node has what it is to hold and is not giving it up.
    pub fn hold(
        &mut self,
        id: NodeId,
        of_leadership: bool,
        takes_to_stop: Duration,
        stop_timeout: Duration,
    ) -> Verdict {
        let (now, host) = (self.cluster.now, &mut self.cluster.hosts[id]);
        host.holders.retain(|holder| holder.is_registered(now));
        let Some(page) = host.quorate(now).filter(|_| host.is_up()) else { return Ok(()) };
        let mut holder = Holder {
            of_leadership,
            saw: page.status.clone(),
            ends: now,
            asked_at: None,
            takes_to_stop: nanos(takes_to_stop),
            stop_timeout: nanos(stop_timeout),
            stopping: false,
        };
        let is_refused = page.status.lease.is_some_and(|lease| lease.is_giving_up(holder.claim()));
        if is_refused || holder.follow(page, false, &host.clock, now).is_some() {
            return Ok(());
        }
        host.holders.push(holder);
        let held = if of_leadership { "leadership" } else { "quorum" };
        self.note(Detail::Story, Some(id), || {
            format!("a holder of {held} starts; it takes {takes_to_stop:?} to stop, of {stop_timeout:?}")
        });
        self.deliver(id, Input::Holders)
    }

    fn start(&mut self, id: NodeId) -> Verdict {
        let host = &mut self.cluster.hosts[id];
        let forged = self.meddler.as_mut().zip(host.disk.bytes()).and_then(|(meddler, file)| meddler.forge_state(file));
        let stored = forged.map_or_else(|| host.disk.load(), Ok);
        let stored = stored.or_else(|error| fail("state unreadable", format!("node {id}: {error}")))?;
        if stored.is_removed() || !host.file.covers(id) {
            self.note(Detail::Story, Some(id), || "refuses to start".into());
            return Ok(());
        }
        let read_at = host.clock.read(self.cluster.now);
        let config = host.file.config(id, &self.cluster.network.layout);
        let seed = self.rng.u64(..);
        if host.is_twin() {
            self.twins.note_start(Incarnation(seed), id);
        }
        host.daemon = Some(Daemon {
            file: host.file.clone(),
            node: Box::new(Node::new(config, stored, Seed(seed), read_at)),
            driver: Default::default(),
            started_at: self.cluster.now,
            paused: false,
            stopping: false,
            was_quorate: false,
            read_at,
            inbox: Vec::new(),
            interrupted: false,
            unpublished: None,
            unsent: Vec::new(),
            timer: Time::MAX,
        });
        (host.runs, host.page) = (host.runs + 1, None);
        self.resolve_soon(id);
        // Holders that outlived the last daemon are seen by this one.
        let now = self.cluster.now;
        let holders = self.cluster.hosts[id].holders.iter().map(|holder| holder.ends);
        for at in holders.filter(|ends| *ends > now).flat_map(|ends| [now, ends]).collect::<Vec<_>>() {
            self.agenda.add(at, Due::Holders(id));
        }
        self.finish_step(id, Default::default())
    }

    pub(super) fn end_daemon(&mut self, id: NodeId) {
        let host = &mut self.cluster.hosts[id];
        let Some(daemon) = host.daemon.take() else { return };
        for input in daemon.inbox {
            if let Input::Packet(slot) = input {
                self.agenda.take(slot);
            }
        }
        host.disk.interrupt(&mut self.rng);
        host.clock_stopped_at = None;
        host.holders.iter_mut().for_each(|holder| holder.stop(self.cluster.now));
        self.checks.ended(&self.cluster, id);
        self.ledger.ended(id);
    }

    pub(super) fn resolve_soon(&mut self, id: NodeId) {
        if self.cluster.network.layout.named {
            self.agenda.add(self.cluster.now + self.rng.u64(..self.cluster.timeout / 20), Due::Names(id));
        }
    }
}
