//! The loop that owns the node. It waits in one place, and each pass does a bounded amount of work.

mod narrator;
mod publisher;
mod reload;
mod signals;
mod sources;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::mpsc;
use std::{io, mem};

use quorum::driver::{Environment, Next};
use quorum::{Answer, Event, Exit, Host, Node, RequestId, Status, Write};
use quorumd_ipc::clock::Alarm;
use tokio::sync::oneshot;
use totem::{BootTime, Transmit};
use tracing::{info, warn};

pub use narrator::Narrator;
pub use publisher::Publisher;
pub use reload::Reloader;
pub use signals::Signals;
use sources::{Ready, Sources};

use crate::clients::groups::{self, Groups};
use crate::handle::{Change, Command, NodeHandle, Reload};
use crate::net::{Inbox, Resolver, SocketBinder, Sockets};
use crate::os::clock;
use crate::os::priority::Priority;
use crate::storage::history::Recorder;

/// The most of each kind of work in one pass, so that none starves another, or the timer.
const COMMANDS_PER_PASS: usize = 256;
const BATCHES_PER_SOCKET: usize = 4;
/// How much of a backlog is read before a timeout is judged late, as it would be after a pause.
const BATCHES_BEFORE_TIMEOUT: usize = 64;

pub struct Driver {
    pub node: Node,
    pub handle: NodeHandle,
    pub publisher: Publisher,
    pub narrator: Narrator,
    pub recorder: Recorder,
    pub signals: Signals,
    pub sockets: Sockets,
    pub groups: Groups,
    pub binder: SocketBinder,
    pub resolver: Resolver,
    pub disk: mpsc::Sender<Write>,
}

/// Buffers, and the requests that await their answers.
#[derive(Default)]
struct Work {
    inbox: Inbox,
    commands: Vec<Command>,
    next_request: u64,
    asked: HashMap<u64, oneshot::Sender<Answer>>,
    /// New holders, which may read the status once it is next published.
    counted: Vec<oneshot::Sender<()>>,
    new_sockets: Option<Sockets>,
    /// This pass has carried group messages or requests, for clients.
    carried: bool,
}

/// The daemon, as the node's step sees it.
struct Outputs<'a> {
    driver: &'a mut Driver,
    work: &'a mut Work,
}

impl Driver {
    /// Runs on the calling thread until the node has stopped.
    pub fn run(mut self) -> io::Result<Exit> {
        let (mut work, mut alarm) = (Work::default(), Alarm::new()?);
        let mut sources = Sources::new(self.groups.epoll(), &alarm, &self.signals, &self.publisher.port)?;
        sources.replace_sockets(&Sockets::default(), &self.sockets)?;
        self.node.set_link_priorities(&self.binder.priorities());
        self.resolve_hosts(clock::now());
        let mut woke = clock::now();
        let mut priority = Priority::raise(woke)?;
        if !priority.is_allowed() {
            info!("running without realtime priority, which needs CAP_SYS_NICE or an RLIMIT_RTPRIO of 1");
        }
        let mut steps = quorum::driver::Driver::default();
        loop {
            let Ok(next) = steps.step(&mut Outputs { driver: &mut self, work: &mut work });
            if let Next::Exit(exit) = next {
                self.recorder.exit(exit);
                self.publisher.tell(Change::Exit(exit));
                return Ok(exit);
            }
            priority.worked(woke, clock::now(), mem::take(&mut work.carried), self.node.order().timeout());
            alarm.set(self.node.deadline().min(self.groups.deadline()).0)?;
            let idle = next == Next::Wait && !self.groups.has_work(self.node.order());
            let (ready, members) = sources.wait(idle)?;
            members.for_each(|event| self.groups.note_ready(event));
            woke = clock::now();
            self.absorb(&mut work, ready, woke);
            if let Some(sockets) = work.new_sockets.take() {
                sources.replace_sockets(&self.sockets, &sockets)?;
                self.sockets = sockets;
            }
        }
    }

    /// Gives the node its inputs.
    fn absorb(&mut self, work: &mut Work, ready: Ready, woke: BootTime) {
        // Answers that wait behind a backlog must not be taken for silence.
        let batches = if woke >= self.node.deadline() { BATCHES_BEFORE_TIMEOUT } else { BATCHES_PER_SOCKET };
        for (_, socket) in self.sockets.receivers().enumerate().filter(|(nth, _)| ready.socket(*nth)) {
            for _ in 0..batches {
                let more = work.inbox.receive(socket);
                let now = clock::now();
                for (from, datagram) in work.inbox.datagrams().filter(|(from, _)| !self.sockets.is_own(*from)) {
                    work.carried |= self.node.handle_packet(now, from, datagram);
                }
                if !more {
                    break;
                }
            }
        }
        if ready.commands() {
            let mut commands = mem::take(&mut work.commands);
            self.publisher.port.take(&mut commands, COMMANDS_PER_PASS);
            commands.drain(..).for_each(|command| self.obey(work, command));
            work.commands = commands;
        }
        work.carried |= self.groups.has_work(self.node.order());
        self.groups.read(self.node.order());
        if ready.signals() {
            let pending = self.signals.take();
            if pending.stop {
                self.obey(work, Command::Stop);
            }
            if pending.reload
                && let Err(refusal) = self.handle.order_reload(Reload::SIGNAL)
            {
                warn!("ignoring SIGHUP: {refusal}");
            }
        }
    }

    /// Whoever asked may have gone, so an answer that cannot be sent is no error.
    fn obey(&mut self, work: &mut Work, command: Command) {
        let now = clock::now();
        match command {
            Command::Request(request, answer) => {
                work.carried = true;
                work.next_request += 1;
                work.asked.insert(work.next_request, answer);
                self.node.handle_request(now, RequestId(work.next_request), request);
            }
            Command::Report(answer) => _ = answer.send(self.node.report(now)),
            Command::Outlasts(stopped, answer) => _ = answer.send(self.node.outlasts(now, &stopped)),
            Command::Holders(holders, counted) => {
                self.node.handle_holders(now, holders);
                // The node may have given up its claim earlier in this pass; the new holder must not read it still.
                work.counted.push(counted);
            }
            Command::Adopt(stream) => self.groups.adopt(stream),
            Command::Groups(answer) => _ = answer.send(groups::list(self.node.order())),
            Command::Stop => {
                self.narrator.stopping();
                self.node.handle_stop(now);
            }
            Command::ClockStopped(lost) => self.node.handle_clock_stopped(now, lost),
            Command::ClusterUuid(uuid) => self.node.handle_cluster_uuid(now, uuid),
            Command::Written(durable) => self.node.handle_written(now, durable),
            Command::File(settings) => self.node.handle_file(now, settings),
            Command::Resolved(name, addresses) => {
                self.node.handle_resolved(now, &name, &addresses);
                self.binder.resolved(name, addresses);
            }
            Command::Rebind(links) => {
                self.binder.set_links(links);
                self.node.set_link_priorities(&self.binder.priorities());
                self.resolve_hosts(now);
            }
            Command::Sockets(sockets) => work.new_sockets = Some(sockets),
            Command::Note { to, note } => self.node.send_note(now, &to, note),
            Command::OwnAddresses(answer) => _ = answer.send(self.sockets.own_addresses()),
            Command::GroupsSettled(answer) => _ = answer.send(self.node.order().is_entered()),
            Command::Ping(answer) => _ = answer.send(()),
        }
    }

    fn publish(&mut self, work: &mut Work, status: Status, events: Vec<Event>) {
        let (mut changes, mut attrs, mut answers) = (Vec::new(), Vec::new(), Vec::new());
        let mut hosts_may_differ = false;
        self.recorder.check_lease(&self.node, clock::now());
        for event in events {
            self.narrator.event(&event);
            self.recorder.event(&event);
            match event {
                Event::Ring { joined, left, .. } => {
                    // A node that fell silent may have moved.
                    hosts_may_differ |= !left.is_empty();
                    self.publisher.ring_changed(joined, left);
                }
                Event::Answer { request, answer } => answers.extend(work.asked.remove(&request.0).zip(Some(answer))),
                Event::Attrs(more) => attrs.extend(more),
                Event::Settings { changes: lines } => {
                    hosts_may_differ = true;
                    changes.push(Change::Settings(lines));
                }
                Event::Exit(_)
                | Event::Stalled(_)
                | Event::ClockStopped(_)
                | Event::Rejected { .. }
                | Event::Notice { .. }
                | Event::Diverged { .. } => {}
            }
        }
        let now = clock::now();
        self.recorder.set_lease(status.lease.map(|lease| lease.until));
        let changed = self.publisher.publish(status, clock::now);
        work.counted.drain(..).for_each(|holder| _ = holder.send(()));
        changes.extend((!attrs.is_empty()).then_some(Change::Attrs(attrs)));
        changes.extend(std::iter::from_fn(|| self.node.poll_note()).map(|(from, note)| Change::Note { from, note }));
        changes.into_iter().for_each(|change| self.publisher.tell(change));
        answers.into_iter().for_each(|(asker, answer)| _ = asker.send(answer));
        if let Some(report) = self.narrator.state(&self.node, now, changed) {
            self.recorder.state(&report);
        }
        if hosts_may_differ {
            self.resolve_hosts(now);
        }
    }

    fn resolve_hosts(&mut self, now: BootTime) {
        let nodes = self.node.report(now).nodes;
        self.binder.set_witnesses(nodes.iter().map(|node| &node.spec));
        let mut names = self.node.host_names();
        names.extend(self.binder.host_names());
        let mut hosts = Vec::new();
        if !names.is_empty() {
            let addresses = nodes.into_iter().flat_map(|node| node.spec.addresses);
            hosts.extend(addresses.map(|address| address.host));
            for host in &hosts {
                if let Host::Name(name) = host {
                    names.remove(name);
                }
            }
            hosts.extend(names.into_iter().map(Host::Name));
        }
        self.resolver.resolve(hosts);
    }
}

impl Environment for Outputs<'_> {
    type Interrupt = Infallible;

    fn node(&mut self) -> &mut Node {
        &mut self.driver.node
    }

    fn now(&mut self) -> BootTime {
        clock::now()
    }

    fn publish(&mut self, status: Status, events: Vec<Event>) -> Result<(), Infallible> {
        self.driver.publish(self.work, status, events);
        Ok(())
    }

    fn write(&mut self, write: Write) -> Result<(), Infallible> {
        // The disk thread ends only with the process.
        let _ = self.driver.disk.send(write);
        Ok(())
    }

    fn send(&mut self, transmit: &Transmit) -> Result<(), Infallible> {
        self.driver.sockets.send(transmit);
        Ok(())
    }

    fn deliver(&mut self) -> Result<(), Infallible> {
        self.driver.groups.deliver(clock::now(), self.driver.node.order());
        Ok(())
    }
}
