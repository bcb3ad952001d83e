//! The composed node that the daemon and the simulator both drive.

mod addresses;
mod force;
mod lease;
mod lifecycle;
mod notes;
mod replicate;
mod report;
mod requests;
mod sequencer;
mod submit;

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use lease::View;
use lifecycle::Phase;
use replicate::Reporter;
use requests::Waiting;
use sequencer::Sequencer;
use submit::Submissions;
use totem::{BootTime, Departure, Incarnation, KeyId, Member, NodeId, Ring, Route, Setup, Terms, Totem, Transmit};

use crate::card::Verdict;
use crate::electorate::Electorate;
use crate::message::{Message, RingMessage};
use crate::replica::Replica;
use crate::roll::Roll;
use crate::rules::Rules;
use crate::saver::{OnDisk, Saver};
use crate::{Config, Event, Holders, Stored, Write, merge};

/// Ring sequences are reserved this far ahead, and again when fewer than half are left.
const SEQUENCE_BLOCK: u64 = 128;

/// Fresh randomness for each start.
#[derive(Clone, Copy, Debug)]
pub struct Seed(pub u64);

/// One node of a cluster.
///
/// After any `handle_*` call, or a batch of them, the caller first publishes `status`, and only then sends what
/// `poll_transmit` gives: a peer must never learn of a step that local clients could still contradict. `now` is
/// read after the input arrived, and never goes back.
pub struct Node {
    config: Config,
    totem: Totem<Electorate>,
    electorate: Electorate,
    saver: Saver,
    view: View,
    /// Set while this node represents a ring that passes.
    sequencer: Option<Sequencer>,
    reporter: Reporter,
    submissions: Submissions,
    waiting: Waiting,
    phase: Phase,
    holders: Holders,
    resolved: BTreeMap<String, Vec<IpAddr>>,
    /// The rules that clients were last told of.
    announced: Rules,
    /// The key that peers were seen to use when the keys in force were last worked out.
    key_seen: Option<KeyId>,
    /// Until then, a promise as long as the stored horizon may be running.
    horizon_needed_until: BootTime,
    started_at: BootTime,
    /// The rules last asked for, and when they may be asked for again.
    rules_asked: (u64, BootTime),
    events: VecDeque<Event>,
    notes: VecDeque<(NodeId, Vec<u8>)>,
    deadline: BootTime,
}

impl Node {
    pub fn new(config: Config, stored: Stored, seed: Seed, now: BootTime) -> Self {
        let Stored { local, base, record, .. } = stored;
        let file = Roll::seed(&config.settings);
        let horizon = local.horizon.unwrap_or(file.terms());
        let forgetful_until = now + horizon.binds_for();
        let base = base.filter(|_| record.is_some()).unwrap_or_else(|| config.settings.clone());
        let replica = Replica::new(record);
        let saver =
            Saver::new((config.id, config.cluster_name.clone()), OnDisk { local, stamp: replica.stamp() }, base);
        let electorate =
            Electorate::new(&config, config.join_only || local.join_only, replica, forgetful_until, !seed.0);

        let roll = &electorate.rules().roll;
        let witness =
            roll.voters.get(&config.id).or(file.voters.get(&config.id)).is_some_and(|voter| voter.spec.witness);
        let setup = Setup {
            me: Member { id: config.id, incarnation: Incarnation(seed.0), witness },
            cluster: &config.cluster_name,
            key: &config.key,
            multicast: config.multicast,
            offer: roll.terms().shortest(horizon),
            reserved: local.reserved,
        };
        let totem = Totem::new(setup, now);
        let mut node = Self {
            view: View::at_start(electorate.rules(), totem.ring(), now, horizon),
            announced: electorate.rules().clone(),
            config,
            totem,
            electorate,
            saver,
            sequencer: None,
            reporter: Reporter::default(),
            submissions: Submissions::default(),
            waiting: Waiting::default(),
            phase: Phase::Running,
            holders: Holders::default(),
            resolved: BTreeMap::new(),
            key_seen: None,
            horizon_needed_until: forgetful_until,
            started_at: now,
            rules_asked: (0, now),
            events: VecDeque::new(),
            notes: VecDeque::new(),
            deadline: now,
        };
        node.saver.local.horizon = Some(horizon);
        node.apply_keys();
        node.rules_changed(now);
        node.follow_record_with_base();
        if local.removed {
            node.withdraw(now, crate::Exit::Removed);
        }
        node.settle(now);
        node
    }

    fn input(&mut self, now: BootTime, handle: impl FnOnce(&mut Self)) {
        self.totem.begin_input(now);
        handle(self);
        self.settle(now);
    }

    /// One datagram, which is opened in place. Returns whether it served group messages alone.
    pub fn handle_packet(&mut self, now: BootTime, from: SocketAddr, packet: &mut [u8]) -> bool {
        self.totem.begin_input(now);
        let concerns_more = self.totem.handle_packet(now, from, packet, &mut self.electorate);
        if concerns_more {
            self.settle(now);
        }
        !concerns_more
    }

    /// The write under way is durable, or has failed.
    pub fn handle_written(&mut self, now: BootTime, durable: bool) {
        self.input(now, |node| node.saver.written(now, durable, node.totem.timeout()));
    }

    pub fn handle_timeout(&mut self, now: BootTime) {
        self.input(now, |_| {});
    }

    /// A holder counts from before it first reads the status until it confirms its stop.
    pub fn handle_holders(&mut self, now: BootTime, holders: Holders) {
        self.input(now, |node| node.holders = holders);
    }

    /// Refills `transmit`; false if there is nothing to send.
    pub fn poll_transmit(&mut self, now: BootTime, transmit: &mut Transmit) -> bool {
        self.totem.poll_transmit(now, transmit)
    }

    /// Process groups. Their deliveries appear during `poll_transmit`.
    pub fn order(&mut self) -> &mut totem::Order {
        self.totem.order()
    }

    pub fn poll_write(&mut self) -> Option<Write> {
        self.saver.poll_write()
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// When `handle_timeout` is due. It is never after the end of a running lease.
    pub fn deadline(&self) -> BootTime {
        self.deadline.min(self.totem.delivery_deadline())
    }

    /// Group messages need only `poll_transmit`, so before this time `handle_timeout` has nothing to do.
    pub fn deadline_besides_messages(&self) -> BootTime {
        self.deadline.min(self.totem.deadline())
    }

    /// Lets every part act on what has changed, until none has more to do.
    fn settle(&mut self, now: BootTime) {
        let mut quiet = false;
        for _ in 0..32 {
            while let Some(event) = self.totem.poll_event() {
                self.handle_totem_event(now, event);
                quiet = false;
            }
            quiet &= !self.refresh_lease(now);
            if quiet || self.phase == Phase::Ended {
                break;
            }
            self.tend_requests(now);
            self.tend_record(now);
            self.tend_lifecycle(now);
            self.tend_local_state(now);
            self.totem.advance(now, &mut self.electorate);
            quiet = true;
        }
        if self.phase == Phase::Ended {
            return self.deadline = BootTime::NEVER;
        }
        self.tend_local_state(now);
        self.send_for_electorate(now);
        let timers = [
            self.saver.deadline(now, self.totem.timeout()),
            self.sequencer.as_ref().map_or(BootTime::NEVER, Sequencer::deadline),
            self.reporter.deadline(),
            self.submissions.deadline(),
            self.waiting.deadline(),
            self.lifecycle_deadline(),
            self.view.lease.until,
            self.electorate.forgetful_until,
        ];
        self.deadline = timers.into_iter().filter(|at| now < *at).fold(self.totem.deadline(), BootTime::min);
    }

    fn handle_totem_event(&mut self, now: BootTime, event: totem::Event<Electorate>) {
        match event {
            totem::Event::Installed { ring, verdict, joined, left } => {
                self.enter_ring(now, ring, verdict, joined, left)
            }
            totem::Event::Message { from, message } => self.handle_message(now, from, message),
            totem::Event::Stalled(span) => {
                self.sequencer.iter_mut().for_each(|sequencer| sequencer.excuse(span));
                self.events.push_back(Event::Stalled(span));
            }
            totem::Event::Rejected(totem::Rejected { cause, from, claimed_id, count }) => {
                self.events.push_back(Event::Rejected { cause, from, claimed_id, count });
            }
        }
    }

    fn enter_ring(
        &mut self,
        now: BootTime,
        ring: Arc<Ring>,
        mut verdict: Verdict,
        joined: Vec<NodeId>,
        left: Vec<(NodeId, Departure)>,
    ) {
        let rules = verdict.rules.take().and_then(|whole| whole.apply([]));
        let rules = rules.unwrap_or_else(|| self.electorate.rules().clone());
        if verdict.refused.contains(&self.config.id) {
            verdict.obstacle = Some(crate::Obstacle::NotListed);
        }
        let passes = verdict.obstacle.is_none();
        if passes {
            // Nobody outside a quorate ring has a lease, so what a former run promised can matter only to its members.
            if std::mem::take(&mut self.electorate.forgetful_until) > now || !self.electorate.unblocked {
                self.totem.promise_members(self.horizon_needed_at_start(rules.roll.terms()));
            }
            self.electorate.unblocked = true;
            self.electorate.leader = ring.leader.map(|leader| (ring.id.seq.0, leader)).or(self.electorate.leader);
        }
        let represents = passes && ring.id.representative == self.config.id;
        self.sequencer = represents.then(|| Sequencer::new(now, &ring, rules.clone()));
        self.view.enter(now, &ring, verdict, rules);
        self.reporter.begin_ring(now + self.totem.timeout() / 20);
        self.submissions.begin_ring();
        self.refresh_view(now);
        self.events.push_back(Event::Ring { ring, joined, left });
    }

    /// A wiped node's file may name a shorter timeout than the record that its former run promised by.
    fn horizon_needed_at_start(&self, record: Terms) -> BootTime {
        self.started_at + self.saver.local.horizon.map_or(record, |horizon| horizon.longest(record)).binds_for()
    }

    fn handle_message(&mut self, now: BootTime, from: NodeId, message: Message) {
        match message {
            Message::AskRules => {
                let rules = Message::Rules(self.electorate.rules().clone());
                self.totem.send_upper(now, &[from], Route::AllLinks, rules);
            }
            Message::Rules(rules) => {
                self.electorate.learn_rules(rules);
                self.totem.reconsider(now);
            }
            Message::Removed { cluster, stamp } => self.handle_removal_notice(now, cluster, stamp),
            Message::Note(note) => self.handle_note(from, note),
            Message::InRing(ring, message) => {
                if let Some(position) =
                    self.totem.member_position(from).filter(|_| ring == self.view.ring.id && !self.is_frozen())
                {
                    self.handle_ring_message(now, from, position, message);
                }
            }
        }
    }

    /// Once this node has stated its record for a later ring, this one may not change it.
    fn is_frozen(&self) -> bool {
        self.totem.is_committed_beyond_ring() || self.totem.ring().id != self.view.ring.id
    }

    fn send_in_ring(&mut self, now: BootTime, to: &[NodeId], route: Route, message: RingMessage) {
        self.totem.send_upper(now, to, route, Message::InRing(self.view.ring.id, message));
    }

    fn send_for_electorate(&mut self, now: BootTime) {
        if let Some((holder, rules)) = self.electorate.wanted_rules.take()
            && (rules != self.rules_asked.0 || now >= self.rules_asked.1)
        {
            self.rules_asked = (rules, now + self.totem.timeout() / 25);
            self.totem.send_upper(now, &[holder], Route::AllLinks, Message::AskRules);
        }
        let callers = std::mem::take(&mut self.electorate.removed_callers);
        if !callers.is_empty() && self.is_quorate(now) && self.electorate.replica.is_committed() {
            let notice =
                Message::Removed { cluster: self.electorate.rules().cluster, stamp: self.electorate.replica.stamp() };
            self.totem.send_upper(now, &callers, Route::AllLinks, notice);
        }
    }

    /// Keeps the disk ahead of what totem needs from it, and totem within what the disk allows.
    fn tend_local_state(&mut self, now: BootTime) {
        let (local, wanted) = (&mut self.saver.local, self.totem.wanted_seq());
        if local.reserved < wanted.after(SEQUENCE_BLOCK / 2) {
            local.reserved = wanted.after(SEQUENCE_BLOCK);
        }
        let terms = self.electorate.rules().roll.terms();
        let horizon = local.horizon.unwrap_or(terms).longest(terms);
        if horizon == terms {
            self.horizon_needed_until = self.horizon_needed_until.max(now + terms.binds_for());
        }
        local.horizon = Some(if now > self.horizon_needed_until + horizon.binds_for() { terms } else { horizon });
        self.saver.tend(now, self.electorate.replica.record());

        let options = &self.config.settings.options;
        let safe = self.saver.safe_horizon().unwrap_or(Terms::new(options.token_timeout, options.stop_grace));
        self.totem.set_offer(terms.shortest(safe));
        self.totem.set_disk(self.saver.on_disk().local.reserved, self.saver.is_sick(now, self.totem.timeout()));
        if self.electorate.forgetful_until != BootTime(0) && now >= self.electorate.forgetful_until {
            self.electorate.forgetful_until = BootTime(0);
            self.totem.reconsider(now);
        }
        if self.key_seen != self.totem.other_key_in_use() {
            self.apply_keys();
        }
    }

    fn keys_in_force(&self) -> (totem::Key, Option<totem::Key>) {
        let (file, record) = (&self.config.key, self.electorate.replica.record());
        let (sealing, also) = record.map_or((file, None), |record| record.keys.in_force(file, self.key_seen));
        (sealing.clone(), also.cloned())
    }

    fn apply_keys(&mut self) {
        self.key_seen = self.totem.other_key_in_use();
        let (sealing, also) = self.keys_in_force();
        self.totem.set_keys(&sealing, also.as_ref().as_slice());
    }

    fn rules_changed(&mut self, now: BootTime) {
        self.refresh_view(now);
        self.publish_addresses(now);
    }

    fn follow_record_with_base(&mut self) {
        let file = &self.config.settings;
        let base = match self.electorate.replica.record() {
            Some(record) => merge::follow(self.saver.base(), file, &record.rules.roll.settings()),
            None => file.clone(),
        };
        self.saver.set_base(base);
    }

    fn notice(&mut self, warning: bool, text: impl Into<String>) {
        self.events.push_back(Event::Notice { warning, text: text.into() });
    }
}
