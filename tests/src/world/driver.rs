//! Gives a node its inputs, and runs the daemon's own step on it, with traps that freeze it halfway.

use std::mem;

use quorum::driver::{Environment, Next};
use quorum::{Event, Node, Reply, Status, Write};
use totem::{BootTime, NodeId, Transmit};

use super::agenda::Due;
use super::host::{Daemon, Input, Page};
use super::network::Datagram;
use super::{Action, World};
use crate::Time;
use crate::check::{Failure, Verdict, fail};
use crate::timeline::{Detail, Seconds, debug, describe_reply, describe_status, describe_value};

/// The packets that a socket holds for a paused daemon.
const SOCKET_BUFFER: usize = 200;
/// No node needs this many steps in a row to send what it has.
const ENDLESS: usize = 4000;

/// What a step must do to spring a trap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cue {
    #[default]
    AnyStep,
    InstallsRing,
    GainsQuorum,
    StartsWrite,
    FinishesWrite,
    /// It applies a step of a change of voters.
    ChangesSeats,
}

/// How far the step gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    BeforePublishing,
    AfterSending(usize),
}

/// Freezes a node in the middle of a step.
#[derive(Clone, Copy, Debug)]
pub struct Trap {
    pub cue: Cue,
    /// How many such steps pass first.
    pub skip: u32,
    pub point: Point,
}

/// One host, as the step of its node sees it.
struct Stepping<'a> {
    world: &'a mut World,
    id: NodeId,
    /// What the input did that may spring a trap.
    cue: Cue,
    /// Set once a trap has sprung.
    freezes_at: Option<Point>,
    sent: usize,
}

enum Interrupt {
    Frozen,
    Failed(Box<Failure>),
}

impl From<Box<Failure>> for Interrupt {
    fn from(failure: Box<Failure>) -> Self {
        Self::Failed(failure)
    }
}

impl Stepping<'_> {
    fn spring(&mut self, cue: Cue) {
        self.freezes_at = self.freezes_at.or_else(|| self.world.springs(cue));
    }

    fn may_send(&self) -> bool {
        match self.freezes_at {
            None => true,
            Some(Point::BeforePublishing) => false,
            Some(Point::AfterSending(count)) => self.sent < count,
        }
    }

    /// Takes steps until the node waits or exits.
    fn run(&mut self) -> Result<Next, Interrupt> {
        let mut driver = mem::take(&mut self.world.daemon(self.id).driver);
        let next = (0..ENDLESS).map(|_| driver.step(self)).find(|next| !matches!(next, Ok(Next::Now)));
        self.world.daemon(self.id).driver = driver;
        next.unwrap_or_else(|| Ok(fail("busy loop", format!("node {} never runs out of packets to send", self.id))?))
    }
}

impl Environment for Stepping<'_> {
    type Interrupt = Interrupt;

    fn node(&mut self) -> &mut Node {
        &mut self.world.daemon(self.id).node
    }

    /// The last reading of the clock, however old.
    fn now(&mut self) -> BootTime {
        self.world.daemon(self.id).read_at
    }

    fn publish(&mut self, status: Status, events: Vec<Event>) -> Result<(), Interrupt> {
        let cue = match self.world.cluster.hosts[self.id].page.as_ref().map(|page| &page.status) {
            _ if self.cue == Cue::ChangesSeats => self.cue,
            Some(old) if old.ring.id != status.ring.id => Cue::InstallsRing,
            Some(old) if old.lease.is_none() && status.lease.is_some() => Cue::GainsQuorum,
            _ => self.cue,
        };
        if cue != Cue::AnyStep {
            self.spring(cue);
        }
        if self.freezes_at == Some(Point::BeforePublishing) {
            self.world.daemon(self.id).unpublished = Some((status, events));
            return Err(Interrupt::Frozen);
        }
        Ok(self.world.publish(self.id, status, &events)?)
    }

    fn write(&mut self, write: Write) -> Result<(), Interrupt> {
        self.spring(Cue::StartsWrite);
        Ok(self.world.start_write(self.id, write)?)
    }

    /// What a trap holds back of this batch waits in `unsent`.
    fn send(&mut self, transmit: &Transmit) -> Result<(), Interrupt> {
        self.world.timeline.note_traces(self.world.cluster.now, self.id);
        for &to in &transmit.to {
            for bytes in transmit.bytes.chunks(transmit.segment_size.unwrap_or(usize::MAX)) {
                if self.may_send() {
                    self.sent += 1;
                    self.world.send(Datagram { from: self.id, link: transmit.link, to, bytes });
                } else {
                    self.world.daemon(self.id).unsent.push((transmit.link, to, bytes.to_vec()));
                }
            }
        }
        if self.may_send() { Ok(()) } else { Err(Interrupt::Frozen) }
    }

    fn deliver(&mut self) -> Result<(), Interrupt> {
        Ok(self.world.take_deliveries(self.id)?)
    }
}

impl World {
    fn daemon(&mut self, id: NodeId) -> &mut Daemon {
        self.cluster.hosts[id].daemon.as_mut().expect("only a running daemon takes steps")
    }

    pub(super) fn deliver(&mut self, id: NodeId, input: Input) -> Verdict {
        match (&mut self.cluster.hosts[id].daemon, input) {
            (Some(daemon), input) if !daemon.paused => {
                let cue = if matches!(input, Input::Written { .. }) { Cue::FinishesWrite } else { Cue::AnyStep };
                let seats = self.trap.is_some_and(|trap| trap.cue == Cue::ChangesSeats).then(|| daemon.node.seats());
                self.handle(id, input);
                let changed = seats.is_some_and(|seats| seats != self.daemon(id).node.seats());
                let cue = if changed { Cue::ChangesSeats } else { cue };
                return self.finish_step(id, cue);
            }
            (Some(daemon), input) if daemon.inbox.len() < SOCKET_BUFFER || !matches!(input, Input::Packet(_)) => {
                daemon.inbox.push(input);
            }
            (_, Input::Packet(slot)) => drop(self.agenda.take(slot)),
            _ => {}
        }
        Ok(())
    }

    pub(super) fn wake(&mut self, id: NodeId) -> Verdict {
        let (now, host) = (self.cluster.now, &mut self.cluster.hosts[id]);
        let Some(daemon) = host.daemon.as_mut().filter(|daemon| daemon.timer == now) else { return Ok(()) };
        daemon.timer = Time::MAX;
        if daemon.node.deadline() <= host.clock.read(now) {
            return self.deliver(id, Input::Timeout);
        }
        self.set_timer(id);
        Ok(())
    }

    /// Ends the step that the pause interrupted, then handles what has piled up, in batches.
    pub(super) fn resume(&mut self, id: NodeId) -> Verdict {
        let Some(daemon) = self.cluster.hosts[id].daemon.as_mut().filter(|daemon| daemon.paused) else { return Ok(()) };
        daemon.paused = false;
        let (mut inbox, interrupted) = (mem::take(&mut daemon.inbox), mem::take(&mut daemon.interrupted));
        let unsent = mem::take(&mut daemon.unsent);
        if let Some((status, events)) = daemon.unpublished.take() {
            self.publish(id, status, &events)?;
        }
        for (link, to, bytes) in unsent {
            self.send(Datagram { from: id, link, to, bytes: &bytes });
        }
        if interrupted {
            self.finish_step(id, Cue::AnyStep)?;
        }
        // The pause began either just before a step looked at the timer, or before the socket was read.
        if let Some(position) = inbox.iter().position(|input| matches!(input, Input::Timeout)) {
            inbox.remove(position);
            inbox.insert([0, inbox.len()][self.rng.usize(..2)], Input::Timeout);
        }
        let (batch, mut left) = (self.rng.usize(1..64), inbox.len());
        for input in inbox {
            left -= 1;
            if left % batch != 0 && !matches!(input, Input::Timeout) && self.cluster.hosts[id].is_up() {
                self.handle(id, input);
            } else {
                self.deliver(id, input)?;
            }
        }
        Ok(())
    }

    fn handle(&mut self, id: NodeId, input: Input) {
        let (time, host) = (self.cluster.now, &mut self.cluster.hosts[id]);
        let now = host.clock.read(time);
        let holders = matches!(input, Input::Holders).then(|| host.registered_holders(time));
        let Some(Daemon { node, read_at, .. }) = &mut host.daemon else { return };
        *read_at = now;
        match input {
            Input::Packet(slot) => {
                let (from, packet) = self.agenda.take(slot);
                node.handle_packet(now, from, packet);
            }
            Input::Timeout => {}
            Input::Written { durable } => {
                self.timeline.note(Detail::Reasons, time, Some(id), || format!("written, durable: {durable}"));
                node.handle_written(now, durable);
            }
            Input::Request(number, request) => node.handle_request(now, number, *request),
            Input::Names => {
                for name in node.host_names() {
                    node.handle_resolved(now, &name, self.cluster.network.layout.resolve(&name).as_slice());
                }
            }
            Input::File => node.handle_file(now, Some(host.file.settings(id, &self.cluster.network.layout))),
            Input::Holders => node.handle_holders(now, holders.unwrap_or_default()),
            Input::ClockStopped(lost) => node.handle_clock_stopped(now, lost),
            Input::Stop => node.handle_stop(now),
        }
    }

    /// All that follows the handling of inputs.
    pub(super) fn finish_step(&mut self, id: NodeId, cue: Cue) -> Verdict {
        let mut stepping = Stepping { freezes_at: self.springs(Cue::AnyStep), world: self, id, cue, sent: 0 };
        let (next, freezes_at) = (stepping.run(), stepping.freezes_at);
        self.timeline.note_traces(self.cluster.now, id);
        match (next, freezes_at) {
            (Err(Interrupt::Failed(failure)), _) => Err(failure),
            (_, Some(point)) => {
                self.note(Detail::Story, Some(id), || format!("freezes {point:?}"));
                (self.daemon(id).interrupted, self.trapped) = (true, Some(id));
                self.set_timer(id);
                self.apply(Action::Pause(id))
            }
            (Ok(Next::Exit(_)), None) => {
                self.end_daemon(id);
                Ok(())
            }
            (_, None) => {
                self.set_timer(id);
                self.checks.stepped(&self.cluster, id)
            }
        }
    }

    fn springs(&mut self, cue: Cue) -> Option<Point> {
        let trap = self.trap.as_mut().filter(|trap| trap.cue == cue)?;
        if trap.skip > 0 {
            trap.skip -= 1;
            return None;
        }
        self.trap.take().map(|trap| trap.point)
    }

    fn publish(&mut self, id: NodeId, status: Status, events: &[Event]) -> Verdict {
        self.show(id, status)?;
        events.iter().try_for_each(|event| self.tell(id, event))
    }

    fn show(&mut self, id: NodeId, status: Status) -> Verdict {
        let status = self.twins.by_host(id, status);
        let (now, host) = (self.cluster.now, &mut self.cluster.hosts[id]);
        if host.page.as_ref().is_some_and(|page| page.status == status) {
            return Ok(());
        }
        let page = Page { until: status.lease.map_or(0, |lease| host.clock.when(lease.until)), status };
        let lapsed = host.quorate(now).is_none();
        for holder in &mut host.holders {
            if let Some(ends) = holder.follow(&page, lapsed, &host.clock, now) {
                self.agenda.add(ends, Due::Holders(id));
                let ends = Seconds(ends);
                self.timeline.note(Detail::Story, now, Some(id), || format!("a holder stops, by {ends}"));
            }
        }
        host.daemon.iter_mut().for_each(|daemon| daemon.was_quorate |= page.status.lease.is_some());
        if let Some(watched) = &mut self.watched {
            watched.push((now, page.clone()));
        }
        let previous = host.page.replace(page);
        if self.timeline.shows(Detail::Story) {
            self.narrate(id, previous.as_ref());
        }
        let deceived = self.checks.past.deceived;
        self.checks.published(&self.cluster, id, previous.as_ref())?;
        if let Some(kind) = self.checks.past.deceived.filter(|_| deceived.is_none()) {
            self.note(Detail::Story, Some(id), || format!("cannot know better: {kind:?}"));
        }
        Ok(())
    }

    fn narrate(&mut self, id: NodeId, previous: Option<&Page>) {
        let (now, host) = (self.cluster.now, &self.cluster.hosts[id]);
        let Some(page) = &host.page else { return };
        let line = describe_status(&page.status);
        let renewed = previous.is_some_and(|old| page.renews(old, now));
        let reasons = self.timeline.shows(Detail::Reasons);
        self.timeline.note(if renewed { Detail::Packets } else { Detail::Story }, now, Some(id), || {
            match host.report(now).and_then(|report| report.obstacle) {
                _ if page.until > 0 => format!("{line} until {}", Seconds(page.until)),
                Some(obstacle) if reasons => format!("{line}: {obstacle:?}"),
                _ => line,
            }
        });
    }

    fn start_write(&mut self, id: NodeId, write: Write) -> Verdict {
        self.note(Detail::Reasons, Some(id), || format!("writes {} bytes: {:?}", write.entry.len(), write.kind));
        let (now, sync) = (self.cluster.now, self.cluster.sync);
        let done = self.cluster.hosts[id].disk.start(write, now, sync, &mut self.rng);
        self.agenda.add(done.or_else(|why| fail("write out of turn", format!("node {id}: {why}")))?, Due::Disk(id));
        Ok(())
    }

    fn send(&mut self, datagram: Datagram<'_>) {
        let Datagram { from, to, bytes, .. } = datagram;
        self.counts.packets += 1;
        self.counts.bytes += bytes.len() as u64;
        self.note(Detail::Packets, Some(from), || format!("-> {} {} bytes", to.ip(), bytes.len()));
        let Some(forged) = self.meddler.as_mut().and_then(|meddler| meddler.forge_packets(bytes)) else {
            return self.cluster.network.send(datagram, self.cluster.now, &mut self.rng, &mut self.agenda);
        };
        for bytes in &forged {
            let forged = Datagram { bytes, ..datagram };
            self.cluster.network.send(forged, self.cluster.now, &mut self.rng, &mut self.agenda);
        }
    }

    fn tell(&mut self, id: NodeId, event: &Event) -> Verdict {
        let representative = self.cluster.hosts[id].page.as_ref().map(|page| page.status.ring.id.representative);
        match event {
            Event::Ring { ring, joined, left } => {
                self.counts.rings += u64::from(ring.id.representative == id);
                self.note(Detail::Reasons, Some(id), || format!("joined {joined:?}, left {left:?}"));
            }
            Event::Answer { request, answer } => {
                self.counts.writes += u64::from(matches!(answer, Ok(Reply::Written { .. })));
                self.note(Detail::Story, Some(id), || match answer {
                    Ok(reply) => format!("#{} => {}", request.0, describe_reply(reply)),
                    Err(refusal) => format!("#{} => {:?}: {refusal}", request.0, refusal.kind),
                });
                self.answers.insert(*request, answer.clone());
            }
            Event::Attrs(changes) => changes.iter().for_each(|it| {
                let told = || format!("revision {}: {}={}", it.revision(), it.key(), describe_value(it.value()));
                self.note(Detail::Reasons, Some(id), told);
            }),
            Event::Settings { changes } => {
                self.counts.record_changes += u64::from(representative == Some(id));
                self.note(Detail::Story, Some(id), || format!("record: {}", changes.join("; ")));
                self.resolve_soon(id);
                self.agenda.add(self.cluster.now + self.cluster.sync, Due::File(id));
            }
            Event::Exit(_) => self.note(Detail::Story, Some(id), || debug(event)),
            _ => self.note(Detail::Reasons, Some(id), || debug(event)),
        }
        self.checks.told(&self.cluster, id, event)
    }

    /// Most steps push the deadline back, so the agenda hears only of earlier ones.
    fn set_timer(&mut self, id: NodeId) {
        let host = &mut self.cluster.hosts[id];
        let Some(daemon) = &mut host.daemon else { return };
        let at = host.clock.when(daemon.node.deadline()).max(self.cluster.now);
        if at < daemon.timer {
            daemon.timer = at;
            self.agenda.add(at, Due::Timer(id));
        }
    }
}
