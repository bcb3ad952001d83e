//! Ordered delivery by itself: the test says which rings are installed where, and the links have a speed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use quorumd_tests::check::Ledger;
use totem::{BootTime, ClientId, DatagramBatch, GroupEvent, Incarnation, Member, NodeId, Order, Ring, RingId, RingSeq};

pub const MS: Duration = Duration::from_millis(1);
/// Ethernet, IPv4 and UDP.
const FRAMING: usize = 42;

/// What every node's outgoing link is like.
#[derive(Clone, Copy)]
pub struct Wire {
    pub delay: Duration,
    pub jitter: Duration,
    pub loss: f64,
    pub largest: usize,
    /// `largest` applies to a whole batch.
    pub keeps_batches_whole: bool,
    pub bytes_per_second: f64,
    /// A packet that would wait longer is dropped.
    pub queue: Duration,
    /// It forwards at once whatever `queue` allows, as a policer does.
    pub polices: bool,
}

pub const LAN: Wire = Wire {
    delay: Duration::from_micros(50),
    jitter: Duration::ZERO,
    loss: 0.0,
    largest: 1472,
    keeps_batches_whole: false,
    bytes_per_second: 125e6,
    queue: Duration::from_secs(5),
    polices: false,
};

pub struct Host {
    pub order: Order,
    pub member: Member,
    pub cut_off: bool,
    /// No larger datagram reaches it.
    pub largest: usize,
    free_at: BootTime,
    /// The bytes of messages delivered here, by sender.
    pub received: BTreeMap<NodeId, usize>,
}

pub struct Rig {
    pub now: BootTime,
    pub rng: Rng,
    pub wire: Wire,
    pub hosts: Vec<Host>,
    pub ledger: Ledger,
    /// Clients that send messages of some size whenever they may.
    pub floods: Vec<(usize, ClientId, usize)>,
    pub stuck: Vec<(BootTime, NodeId)>,
    pub packets: usize,
    pub bytes: usize,
    pub longest_wait: Duration,
    /// Applied to each packet on its way.
    pub tamper: fn(&mut Rng, &mut Vec<u8>),
    pub checked: bool,
    timeout: Duration,
    seq: u64,
    in_flight: BTreeMap<(BootTime, usize), (NodeId, usize, Vec<u8>)>,
}

pub fn id(index: usize) -> NodeId {
    NodeId::new(index as u32 + 1).unwrap()
}

impl Rig {
    pub fn new(seed: u64, nodes: usize, timeout: Duration, wire: Wire) -> Self {
        let mut rig = Self {
            now: BootTime(1_000_000_000),
            rng: Rng::with_seed(seed),
            wire,
            hosts: Vec::new(),
            ledger: Ledger::default(),
            floods: Vec::new(),
            stuck: Vec::new(),
            packets: 0,
            bytes: 0,
            longest_wait: Duration::ZERO,
            tamper: |_, _| {},
            checked: true,
            timeout,
            seq: 0,
            in_flight: BTreeMap::new(),
        };
        rig.hosts = (0..nodes).map(|index| rig.boot(index)).collect();
        rig
    }

    fn boot(&mut self, index: usize) -> Host {
        let member = Member { id: id(index), incarnation: Incarnation(self.rng.u64(..)), witness: false };
        let order = Order::new(self.now, member.id, self.ring_of(vec![member], member.id), self.timeout);
        Host { order, member, cut_off: false, largest: usize::MAX, free_at: self.now, received: BTreeMap::new() }
    }

    pub fn restart(&mut self, index: usize) {
        self.ledger.ended(id(index));
        self.in_flight.retain(|_, (from, ..)| *from != id(index));
        self.hosts[index] = self.boot(index);
    }

    fn ring_of(&mut self, mut members: Vec<Member>, representative: NodeId) -> Arc<Ring> {
        self.seq += 1;
        members.sort_by_key(|member| member.id);
        Arc::new(Ring { id: RingId { seq: RingSeq(self.seq), representative }, members, leader: None })
    }

    /// The first represents it.
    pub fn ring(&mut self, nodes: &[usize]) -> Arc<Ring> {
        self.ring_of(nodes.iter().map(|&index| self.hosts[index].member).collect(), id(nodes[0]))
    }

    pub fn form(&mut self, nodes: &[usize]) -> Arc<Ring> {
        let ring = self.ring(nodes);
        nodes.iter().for_each(|&index| self.hosts[index].order.install(self.now, ring.clone()));
        ring
    }

    pub fn join(&mut self, index: usize, group: u8) -> ClientId {
        let (client, action) = self.ledger.join(id(index), group);
        self.hosts[index].order.submit(client, action);
        client
    }

    pub fn send(&mut self, index: usize, client: ClientId, len: usize) -> bool {
        let may = self.hosts[index].order.may_send(client);
        if may {
            self.hosts[index].order.submit(client, self.ledger.send(client, len));
        }
        may
    }

    pub fn run(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            for index in 0..self.hosts.len() {
                while self.hosts[index].order.deadline() <= self.now {
                    self.step(index);
                }
            }
            let timer = self.hosts.iter().map(|host| host.order.deadline()).min().unwrap();
            let arrival = self.in_flight.first_key_value().map_or(BootTime::NEVER, |((at, _), _)| *at);
            self.now = timer.min(arrival).clamp(self.now, end);
            if self.now == end {
                return;
            }
            while let Some(entry) = self.in_flight.first_entry().filter(|entry| entry.key().0 <= self.now) {
                let (from, to, packet) = entry.remove();
                self.hosts[to].order.handle_packet(self.now, from, &packet);
            }
        }
    }

    fn step(&mut self, index: usize) {
        let mut batch = DatagramBatch::default();
        loop {
            if !self.hosts[index].order.poll_transmit(self.now, &mut batch) {
                match self.hosts[index].order.advance(self.now) {
                    true => continue,
                    false => break,
                }
            }
            if self.wire.keeps_batches_whole && batch.bytes.len() > self.wire.largest {
                continue;
            }
            for to in &batch.to {
                for (payload, datagram) in batch.payloads().zip(batch.bytes.chunks(batch.segment)) {
                    self.transmit(index, to.get() as usize - 1, payload, datagram.len());
                }
            }
        }
        let host = &mut self.hosts[index];
        self.stuck.extend(std::iter::from_fn(|| host.order.poll_stuck()).map(|node| (self.now, node)));
        while let Some(delivery) = host.order.poll_delivery() {
            if let GroupEvent::Batch { from, parts } = &delivery.event {
                *host.received.entry(from.node).or_default() += parts.iter().map(|part| part.len()).sum::<usize>();
            }
            if self.checked {
                self.ledger.delivered(id(index), &delivery).unwrap_or_else(|failure| panic!("{failure}"));
            }
        }
        for (at, client, len) in self.floods.clone() {
            while at == index && self.send(at, client, len) {}
        }
    }

    fn transmit(&mut self, from: usize, to: usize, payload: &[u8], size: usize) {
        (self.packets, self.bytes) = (self.packets + 1, self.bytes + size);
        let (wire, cut) = (self.wire, self.hosts[from].cut_off || self.hosts[to].cut_off);
        let free_at = &mut self.hosts[from].free_at;
        if size > wire.largest || *free_at - self.now > wire.queue {
            return;
        }
        *free_at = self.now.max(*free_at) + Duration::from_secs_f64((size + FRAMING) as f64 / wire.bytes_per_second);
        let leaves = if wire.polices { self.now } else { *free_at };
        self.longest_wait = self.longest_wait.max(leaves - self.now);
        if !cut && size <= self.hosts[to].largest && self.rng.f64() >= wire.loss {
            let mut packet = payload.to_vec();
            (self.tamper)(&mut self.rng, &mut packet);
            let arrives = leaves + wire.delay + wire.jitter.mul_f64(self.rng.f64());
            self.in_flight.insert((arrives, self.packets), (id(from), to, packet));
        }
    }

    /// Stops the floods, lets everything arrive, and checks that it did.
    pub fn settle(&mut self, ring: &Ring) {
        self.floods.clear();
        self.run(Duration::from_secs(120));
        self.ledger.conclude(ring).unwrap_or_else(|failure| panic!("{failure}"));
        assert!(self.hosts.iter().all(|host| host.order.deadline() == BootTime::NEVER), "an idle ring has timers");
    }
}
