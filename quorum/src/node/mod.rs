//! The composed node that the daemon and the simulator both drive.
//!
//! Each part owns its state and knows nothing of `Node`. This file routes inputs to the parts, and applies what they
//! return or put in the `Outbox`. The functions numbered 1 to 7 are the path of a write, in order.

mod addresses;
mod commits;
mod durable;
mod follower;
mod governance;
mod keyring;
mod lease;
mod lifecycle;
mod notes;
mod operator;
mod outbox;
mod outsiders;
mod reads;
mod report;
mod resignation;
mod sequencer;
mod situation;
mod submissions;
mod view;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use addresses::Addresses;
use commits::Commits;
use durable::Horizon;
use follower::Follower;
use governance::Governance;
use keyring::Keyring;
use lease::LeaseTracker;
use lifecycle::Lifecycle;
use notes::Notes;
use operator::force::{self, Aim, Force};
use operator::leave::Leave;
use operator::reload::{EditNotice, Plan, Reload};
use operator::rotation::Rotation;
use operator::step_down::StepDown;
use outbox::Outbox;
use outsiders::Outsiders;
use reads::{Read, WaitingReads};
use report::Reporter;
use resignation::Resignation;
use sequencer::{Decision, Sequencer};
use situation::Situation;
use submissions::Submissions;
use totem::{BootTime, Incarnation, Member, NodeId, Ring, Route, Setup, Totem, Transmit};
use view::RingView;

use crate::RefusalKind::NoQuorum;
use crate::disk::DiskId;
use crate::electorate::Electorate;
use crate::host_file::{Base, HostFile};
use crate::message::{Edit, Message, RingMessage, Work};
use crate::record::{LogEntry, Record};
use crate::replica::{CatchUp, Replica};
use crate::saver::{OnDisk, Saver};
use crate::version::RecordVersion;
use crate::voter_set::VoterSet;
use crate::voter_state::Verdict;
use crate::{
    Claim, Config, Event, Holders, Refusal, Reply, Report, Request, RequestId, Seats, Settings, Status, Stored, Write,
    WriteKind, describe, writes,
};

/// One part's work may make another's due, but only a few times over.
const MAX_SETTLE_PASSES: usize = 32;

/// Fresh randomness for each start.
#[derive(Clone, Copy, Debug)]
pub struct Seed(pub u64);

/// What becomes of a request at first; `None` if the answer comes later.
type Started = Result<Option<Reply>, Refusal>;

/// One node of a cluster.
///
/// After any `handle_*` call, or a batch of them, the caller runs [`crate::driver::Driver::step`], which takes the
/// outputs. `now` is read after the input arrived, and never goes back.
pub struct Node {
    config: Config,
    file: HostFile,
    edit_notice: EditNotice,
    totem: Totem<Electorate>,
    electorate: Electorate,
    saver: Saver,
    horizon: Horizon,
    view: RingView,
    lease: LeaseTracker,
    /// Set while this node represents a ring that passes.
    sequencer: Option<Sequencer>,
    follower: Follower,
    commits: Commits,
    submissions: Submissions,
    reads: WaitingReads,
    force: Force,
    /// Set if the file is a corosync.conf.
    governance: Option<Governance>,
    leave: Leave,
    rotation: Rotation,
    step_down: StepDown,
    resignation: Resignation,
    lifecycle: Lifecycle,
    keyring: Keyring,
    addresses: Addresses,
    outsiders: Outsiders,
    notes: Notes,
    outbox: Outbox,
    has_news: bool,
    deadline: BootTime,
}

impl Node {
    pub fn new(config: Config, stored: Stored, seed: Seed, now: BootTime) -> Self {
        let Stored { mut local, mut base, record, copied, migrated, .. } = stored;
        if let (Some(base), Some(record), true) = (&mut base, &record, migrated) {
            crate::host_file::take_removed_as_lag(base, &config.settings, &record.rules.removed);
        }
        let file = VoterSet::seed(&config.settings);
        let horizon = local.horizon.unwrap_or(file.terms());
        let old_promises_end = now + horizon.binds_for();
        let base = base.map(|base| Base { settings: base.into(), inherited: local.base_inherited });
        let mut host_file =
            HostFile::new(config.settings.clone(), base.zip(record.as_ref().map(|it| it.rules.voter_set.settings())));
        if config.governs {
            host_file.govern();
        }
        let replica = Replica::new(record);
        let on_disk = OnDisk { local, version: replica.version() };
        let mut saver = Saver::new((config.id, config.cluster_name.clone()), on_disk, host_file.base());
        if local.disk == DiskId::NONE {
            local.disk = DiskId::draw(&mut fastrand::Rng::with_seed(seed.0.rotate_left(32)));
        }
        (saver.local.disk, saver.local.horizon) = (local.disk, Some(horizon));
        saver.local.cluster_uuid = config.cluster_uuid.or(local.cluster_uuid);
        let electorate = Electorate::new(now, &config, &local, replica, old_promises_end, !seed.0);

        let voter_set = &electorate.rules().voter_set;
        let witness =
            voter_set.voters.get(&config.id).or(file.voters.get(&config.id)).is_some_and(|it| it.spec.witness);
        let setup = Setup {
            me: Member { id: config.id, incarnation: Incarnation(seed.0), witness },
            cluster: &config.cluster_name,
            key: &config.key,
            multicast: config.multicast,
            offer: voter_set.terms().shortest(horizon),
            reserved: local.reserved,
        };
        let totem = Totem::new(setup, now);
        let mut node = Self {
            saver,
            file: host_file,
            edit_notice: EditNotice::default(),
            rotation: Rotation::default(),
            horizon: Horizon::new(now, horizon),
            view: RingView::at_start(now, totem.ring(), electorate.rules()),
            lease: LeaseTracker::new(old_promises_end),
            sequencer: None,
            follower: Follower::default(),
            commits: Commits::new(electorate.rules().clone()),
            submissions: Submissions::default(),
            reads: WaitingReads::default(),
            force: Force::default(),
            governance: config.governs.then(|| Governance::new(&config.settings)),
            leave: Leave::new(config.id),
            step_down: StepDown::default(),
            resignation: Resignation::default(),
            lifecycle: Lifecycle::default(),
            keyring: Keyring::new(config.key.clone(), config.governs),
            addresses: Addresses::default(),
            outsiders: Outsiders::default(),
            notes: Notes::default(),
            outbox: Outbox::default(),
            has_news: false,
            deadline: now,
            config,
            totem,
            electorate,
        };
        node.keyring.install(&node.electorate.replica, &mut node.totem);
        node.rules_changed(now);
        if copied && node.electorate.rules().founded {
            node.outbox.warn("the state was copied or restored, so this node has no vote until the others confirm it");
        }
        if local.removed {
            node.handle_removal(now);
        }
        node.settle(now);
        node
    }

    // Inputs.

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

    pub fn handle_request(&mut self, now: BootTime, id: RequestId, request: Request) {
        self.input(now, |node| {
            if let Some(answer) = node.start_request(now, id, request).transpose() {
                node.outbox.answer(id, answer);
            }
        });
    }

    /// The write under way is durable, or has failed.
    pub fn handle_written(&mut self, now: BootTime, durable: bool) {
        self.input(now, |node| node.saver.written(now, durable, node.totem.timeout()));
    }

    pub fn handle_timeout(&mut self, now: BootTime) {
        self.input(now, |_| {});
    }

    /// The boot clock has stood still for `lost`, as in a paused virtual machine. The promises that this node holds
    /// may have ended meanwhile, so only new ones count. The machine may even have been reverted, so its record
    /// counts only once a new ring has compared it with the others'.
    pub fn handle_clock_stopped(&mut self, now: BootTime, lost: Duration) {
        self.input(now, |node| {
            node.outbox.event(Event::ClockStopped(lost));
            node.totem.drop_held_promises(now);
            if node.view.ring().members.len() > 1 {
                node.view.doubt();
                node.totem.ask_for_new_ring(now, &node.electorate);
            }
            node.recount(now);
        });
    }

    /// A holder counts from before it first reads the status until it confirms its stop.
    pub fn handle_holders(&mut self, now: BootTime, holders: Holders) {
        self.input(now, |node| node.lease.set_holders(holders));
    }

    /// Begins a clean stop, which ends in `Event::Exit`.
    pub fn handle_stop(&mut self, now: BootTime) {
        self.input(now, |node| node.lifecycle.begin_stop(node.situation(now), &mut node.electorate));
    }

    /// This host's file as it is now; `None` if it cannot be used. The caller reads it after each `Event::Settings`,
    /// and when it changes. Only a start or a reload takes it into use.
    pub fn handle_file(&mut self, now: BootTime, file: Option<Settings>) {
        self.input(now, |node| node.change_file(|host_file| host_file.read(file)));
    }

    /// A reload has brought this `cluster_uuid`, so it is this cluster's.
    pub fn handle_cluster_uuid(&mut self, now: BootTime, uuid: u64) {
        self.input(now, |node| node.saver.local.cluster_uuid = Some(uuid));
    }

    /// What one of `host_names` resolves to now.
    pub fn handle_resolved(&mut self, now: BootTime, name: &str, addresses: &[IpAddr]) {
        self.input(now, |node| {
            if node.addresses.learn(name, addresses) {
                node.install_addresses(now);
            }
        });
    }

    /// Messages and log entries take the working link with the highest priority.
    pub fn set_link_priorities(&mut self, priorities: &[u8]) {
        self.totem.set_link_priorities(priorities);
    }

    /// A short note for other members' daemons. It may be lost, repeated or late.
    pub fn send_note(&mut self, now: BootTime, to: &[NodeId], note: Vec<u8>) {
        self.input(now, |node| node.totem.send_upper(now, to, Route::AllLinks, Message::Note(note)));
    }

    // Outputs.

    /// Whether anything but group messages has come in since the last call. If not, there is nothing to publish.
    pub(crate) fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// Refills `transmit`; false if there is nothing to send.
    pub fn poll_transmit(&mut self, now: BootTime, transmit: &mut Transmit) -> bool {
        self.totem.poll_transmit(now, transmit)
    }

    /// Orders and delivers group messages. True if there may be more to send, or to order.
    pub(crate) fn advance_order(&mut self, now: BootTime) -> bool {
        self.totem.advance_order(now)
    }

    /// Process groups. Their deliveries appear during the driver's step.
    pub fn order(&mut self) -> &mut totem::Order {
        self.totem.order()
    }

    pub fn poll_write(&mut self) -> Option<Write> {
        self.saver.poll_write()
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.outbox.poll_event()
    }

    pub fn poll_note(&mut self) -> Option<(NodeId, Vec<u8>)> {
        self.notes.poll()
    }

    /// When `handle_timeout` is due. It is never after the end of a running lease.
    pub fn deadline(&self) -> BootTime {
        self.deadline.min(self.totem.delivery_deadline())
    }

    /// Group messages need only `advance_order`, so before this time `handle_timeout` has nothing to do.
    pub fn deadline_besides_messages(&self) -> BootTime {
        self.deadline.min(self.totem.deadline())
    }

    pub fn status(&self, now: BootTime) -> Status {
        let resigning = self.resignation.is_under_way().then_some(Claim::Leadership);
        let giving_up = self.lifecycle.is_stopping().then_some(Claim::Quorum).or(resigning);
        self.view.status(self.is_quorate(now).then(|| self.lease.for_clients(&self.view, &self.totem, giving_up)))
    }

    pub fn report(&self, now: BootTime) -> Report {
        self.reporter(now).report(self.status(now), self.keyring.sealing(&self.electorate.replica).id())
    }

    /// What a set of nodes must pass: one voter set, or during a change the old and the new.
    pub fn seats(&self) -> Vec<Seats> {
        report::seats(&self.view)
    }

    /// Whether the installed ring was judged to have the votes for quorum.
    pub fn ring_passes(&self) -> bool {
        self.view.passes()
    }

    /// The random id that a founding gives its record; 0 before.
    pub fn cluster_id(&self) -> u64 {
        self.view.rules().cluster
    }

    pub fn disk(&self) -> DiskId {
        self.saver.local.disk
    }

    /// Whether the members that answer would still have quorum after these had stopped cleanly.
    pub fn outlasts(&self, now: BootTime, stopped: &[NodeId]) -> bool {
        self.reporter(now).outlasts(stopped)
    }

    /// The names that the caller is to keep resolving.
    pub fn host_names(&self) -> BTreeSet<String> {
        addresses::host_names(self.electorate.rules(), &self.config)
    }

    fn reporter(&self, now: BootTime) -> Reporter<'_> {
        let Self { file, view, lease, electorate, saver, totem, lifecycle, resignation, step_down, .. } = self;
        let situation = self.situation(now);
        Reporter { situation, file, view, lease, electorate, saver, totem, lifecycle, resignation, step_down }
    }

    fn is_quorate(&self, now: BootTime) -> bool {
        self.lease.runs(now, &self.view) && !self.lifecycle.is_withdrawn()
    }

    fn is_alone(&self) -> bool {
        self.view.ring().members.len() == 1
    }

    fn is_frozen(&self) -> bool {
        self.totem.is_committed_beyond_ring() || self.totem.ring().id != self.view.ring().id
    }

    fn situation(&self, now: BootTime) -> Situation {
        Situation {
            now,
            timeout: self.totem.timeout(),
            stop_grace: self.view.rules().voter_set.terms().grace(),
            quorate: self.is_quorate(now),
            can_commit: self.view.can_commit(),
            adopted: self.view.is_adopted_by(&self.electorate.replica),
            frozen: self.is_frozen(),
            withdrawn: self.lifecycle.is_withdrawn(),
            holders: self.lease.holders(),
            removed: self.saver.local.removed
                || (self.electorate.rules().removed.contains(&self.config.id)
                    && !self.view.is_newcomer(self.config.id)),
        }
    }

    // What follows every input.

    /// Lets every part act on what has changed, until none has more to do.
    fn settle(&mut self, now: BootTime) {
        self.has_news = true;
        for pass in 0.. {
            let mut changed = pass == 0;
            while let Some(event) = self.totem.poll_event() {
                self.handle_totem_event(now, event);
                self.flush(now);
                changed = true;
            }
            changed |= self.refresh_lease(now);
            if self.lifecycle.has_ended() {
                return self.deadline = BootTime::NEVER;
            }
            if !changed {
                break;
            }
            assert!(pass < MAX_SETTLE_PASSES, "the node does not settle");
            self.lifecycle.tend_holders(self.situation(now));
            self.tend_governance(now);
            self.tend_requests(now);
            self.tend_record(now);
            if let Some(governance) = self.governance.as_mut().filter(|_| !self.submissions.awaits_change()) {
                governance.have_ring_judged_by_file(&self.view, &mut self.outbox);
            }
            self.tend_reads(now);
            self.tend_lifecycle(now);
            self.tend_local_state(now);
            self.totem.advance(now, &mut self.electorate);
        }
        self.tend_local_state(now);
        let situation = self.situation(now);
        self.outsiders.tend(situation, &mut self.electorate, &mut self.outbox);
        self.flush(now);
        let timers = [
            self.saver.deadline(now, self.totem.timeout()),
            self.sequencer.as_ref().map_or(BootTime::NEVER, Sequencer::deadline),
            self.follower.deadline(),
            self.submissions.deadline(),
            self.reads.deadline().min(self.force.deadline()).min(self.leave.deadline()).min(self.step_down.deadline()),
            self.rotation.deadline().min(self.electorate.listening.deadline()),
            self.resignation.deadline(situation),
            self.lifecycle.deadline(situation, self.lease.holders_stop_by(), &self.saver),
            self.governance.as_ref().map_or(BootTime::NEVER, Governance::deadline),
            self.lease.until(),
            self.electorate.restart_wait_until,
        ];
        self.deadline = timers.into_iter().filter(|at| now < *at).fold(self.totem.deadline(), BootTime::min);
    }

    fn flush(&mut self, now: BootTime) {
        self.outbox.flush(now, &mut self.totem, &self.electorate);
    }

    fn tend_governance(&mut self, now: BootTime) {
        let situation = self.situation(now);
        let Self { governance: Some(governance), view, file, totem, electorate, outbox, .. } = self else { return };
        let inputs = governance::Inputs { situation, view, file, totem };
        electorate.governing = Some(governance.state(inputs, electorate));
        governance.answer_reload(inputs, electorate, outbox);
        if !self.force.is_pending() && governance.is_due_to_force(inputs, electorate, outbox) {
            let _ = self.force.begin(None, Aim::File(Box::new(file.running().clone())), situation);
        }
        if let Some(sequencer) = self.sequencer.as_mut().filter(|_| situation.can_commit && situation.adopted)
            && let Some((id, marks)) = governance::overruling_marks(inputs, electorate)
            && sequencer.overrule(marks)
        {
            outbox.warn(format!("node {id} had its quorum forced beside this ring, and is to take this ring's record"));
        }
    }

    fn tend_requests(&mut self, now: BootTime) {
        if let Some((id, key)) = self.rotation.poll(self.situation(now), self.view.rules(), &mut self.outbox) {
            self.submit(now, id, Work::RotateKey(key));
        }
        self.send_batch(now);
        self.tend_force(now);
        let situation = self.situation(now);
        self.leave.tend(situation, &self.saver, &mut self.outbox);
        self.step_down.tend(situation, &self.view, &mut self.outbox);
        self.resignation.tend(situation, &self.view, &mut self.outbox);
        self.electorate.deposes = self.resignation.is_electing().then_some(self.config.id);
        self.flush(now);
    }

    fn tend_reads(&mut self, now: BootTime) {
        self.reads.tend(self.situation(now), &self.view, &self.electorate.replica, &mut self.outbox);
        self.flush(now);
    }

    fn tend_record(&mut self, now: BootTime) {
        if self.is_frozen() || !self.view.passes() {
            self.follower.rest();
        } else if self.sequencer.is_some() {
            self.follower.rest();
            self.run_sequencer(now);
        } else {
            self.report_progress(now);
        }
    }

    fn tend_lifecycle(&mut self, now: BootTime) {
        self.leave.drop_if_last_voter(self.electorate.rules(), &mut self.saver, &mut self.outbox);
        if !self.lifecycle.is_stopping() {
            return;
        }
        if self.sequencer.as_ref().is_some_and(|it| it.awaits_transfer(self.situation(now), &self.totem)) {
            self.lifecycle.prolong_handover(self.situation(now));
        }
        self.lifecycle.tend_handover(self.situation(now), &self.view, self.commits.rules());
        if self.lifecycle.is_withdrawn() {
            // Every request gets its answer before the exit.
            self.tend_requests(now);
            self.tend_reads(now);
        }
        if let Some(exit) = self.lifecycle.try_end(self.situation(now), self.lease.holders_stop_by(), &self.saver) {
            self.totem.say_goodbye(now);
            self.outbox.event(Event::Exit(exit));
        }
    }

    fn tend_local_state(&mut self, now: BootTime) {
        self.horizon.tend(now, &self.config.settings.options, &self.electorate, &mut self.saver, &mut self.totem);
        if self.electorate.restart_wait_until != BootTime(0) && now >= self.electorate.restart_wait_until {
            self.electorate.restart_wait_until = BootTime(0);
            self.totem.reconsider(now);
        }
        self.outsiders.listen(now, &self.view, &mut self.electorate, &mut self.totem);
        self.keyring.follow_peers(&self.electorate.replica, &mut self.totem);
    }

    // The ring.

    fn handle_totem_event(&mut self, now: BootTime, event: totem::Event<Electorate>) {
        match event {
            totem::Event::Installed { ring, verdict, joined, left } => {
                self.enter_ring(now, &ring, verdict);
                self.outbox.event(Event::Ring { ring, joined, left });
            }
            totem::Event::Message { from, message } => self.handle_message(now, from, message),
            totem::Event::Stalled(span) => {
                self.sequencer.iter_mut().for_each(|sequencer| sequencer.excuse(span));
                if self.electorate.listening.is_unfinished() {
                    self.electorate.listening.begin_again(now);
                }
                self.outbox.event(Event::Stalled(span));
            }
            totem::Event::Rejected(packet @ totem::Rejected { cause, from, claimed_id, count }) => {
                if !self.view.passes() && outsiders::may_hide_a_cluster(&packet, self.totem.ring()) {
                    self.electorate.listening.begin_again(now);
                }
                self.outbox.event(Event::Rejected { cause, from, claimed_id, count });
            }
        }
    }

    fn enter_ring(&mut self, now: BootTime, ring: &Arc<Ring>, verdict: Verdict) {
        self.view.enter(now, ring, verdict, self.electorate.rules());
        self.electorate.passing_ring = self.view.passes().then(|| ring.clone());
        if self.view.passes() {
            self.horizon.end_restart_wait(&self.view, &self.saver, &mut self.electorate, &mut self.totem);
            self.electorate.leader = ring.leader.map(|leader| (ring.id.seq.0, leader)).or(self.electorate.leader);
        }
        let represents = self.view.passes() && ring.id.representative == self.config.id;
        self.sequencer = represents.then(|| Sequencer::new(&self.view));
        self.follower.begin_ring(now, self.totem.timeout());
        self.submissions.begin_ring();
        self.reads.begin_ring();
        self.electorate.replica.keep_log_from(None);
        self.recount(now);
    }

    fn recount(&mut self, now: BootTime) {
        self.view.recount(&self.electorate);
        self.lease.forget();
        self.refresh_lease(now);
    }

    /// True if the lease moved.
    fn refresh_lease(&mut self, now: BootTime) -> bool {
        let moved = self.lease.refresh(now, &self.view, &self.totem, !self.lifecycle.is_withdrawn());
        self.totem.set_lease(self.lease.until());
        self.electorate.leader_holders_stop_by = self.lease.leader_holders_stop_by();
        moved
    }

    fn handle_message(&mut self, now: BootTime, from: NodeId, message: Message) {
        match message {
            Message::AskRules => {
                let marks = self.electorate.replica.record().map(|it| it.high_water.clone()).unwrap_or_default();
                self.outbox.send(vec![from], Route::AllLinks, Message::Rules(self.electorate.rules().clone(), marks));
            }
            Message::Rules(rules, marks) => {
                self.electorate.learn_rules(rules, marks);
                self.totem.reconsider(now);
            }
            Message::Removed { cluster, version } => {
                if lifecycle::believes_removal(&self.electorate, cluster, version) {
                    self.handle_removal(now);
                }
            }
            Message::Note(note) => self.notes.receive(self.view.ring(), from, note),
            Message::InRing(ring, message) => {
                let current = ring == self.view.ring().id && !self.is_frozen();
                if let Some(position) = self.totem.member_position(from).filter(|_| current) {
                    self.handle_ring_message(now, position, message);
                }
            }
        }
    }

    fn handle_ring_message(&mut self, now: BootTime, position: usize, message: RingMessage) {
        let (ring, from) = (self.view.ring().id, self.view.ring().members[position]);
        let from_sequencer = from.id == ring.representative && self.view.passes();
        match message {
            RingMessage::Submit(batch) => {
                if let Some(sequencer) = &mut self.sequencer {
                    sequencer.handle_batch(position, batch);
                }
            }
            RingMessage::Progress(progress) => {
                let situation = self.situation(now);
                if let Some(sequencer) = &mut self.sequencer {
                    if progress.wishes.stopping && sequencer.awaits_transfer(situation, &self.totem) {
                        self.outbox.send_in_ring(ring, vec![from.id], Route::AllLinks, RingMessage::HandoverDelayed);
                    }
                    sequencer.handle_progress(
                        situation,
                        position,
                        progress,
                        &self.electorate.replica,
                        &mut self.outbox,
                    );
                }
            }
            RingMessage::Fetch { have } => {
                if let Some(catch_up) = self.electorate.replica.catch_up(have, None) {
                    self.outbox.send_in_ring(ring, vec![from.id], Route::Working, RingMessage::Fetched(catch_up));
                }
            }
            RingMessage::Fetched(catch_up) => self.handle_fetched(now, from.id, catch_up),
            RingMessage::StepDown { asker } => {
                self.resignation.handle_request(asker, self.situation(now), &self.view, &mut self.outbox);
            }
            RingMessage::HoldersAwaited { asker } if asker == self.config.id => {
                self.step_down.handle_holders_awaited(self.situation(now));
            }
            RingMessage::HoldersAwaited { asker } => self.view.relay(asker, message, &mut self.outbox),
            RingMessage::Barrier { number } => {
                let newest = reads::newest_commit(self.situation(now), &self.view, &self.electorate.replica);
                if let Some(committed) = newest {
                    let answer = RingMessage::BarrierPassed { number, committed };
                    self.outbox.send_in_ring(ring, vec![from.id], Route::Working, answer);
                }
            }
            // Only the sequencer may say the rest.
            _ if !from_sequencer => {}
            RingMessage::Update { catch_up, committed } => self.handle_update(now, catch_up, committed),
            RingMessage::Committed { version, acknowledges } => {
                self.follower.handle_acknowledgement(acknowledges);
                self.handle_commit(now, version);
            }
            RingMessage::BarrierPassed { number, committed } => {
                self.handle_commit(now, Some(committed));
                let situation = self.situation(now);
                self.reads.pass_barrier(number, committed, situation, &self.electorate.replica, &mut self.outbox);
            }
            RingMessage::Check { number, joint } => {
                let survives =
                    |voter_set| lease::would_survive(voter_set, self.situation(now), &self.view, &self.totem);
                let joint = joint.apply([self.view.rules()]);
                if joint.as_ref().and_then(|it| it.next.as_ref()).is_some_and(survives) {
                    self.follower.pass_check(number);
                }
            }
            RingMessage::HandoverDelayed => self.lifecycle.prolong_handover(self.situation(now)),
            RingMessage::MayStop => self.lifecycle.finish_handover(self.situation(now)),
        }
    }

    // The path of a write. Changes of voters, options and keys take it too.

    /// 1. The request is checked, and waits in `Submissions`.
    fn start_request(&mut self, now: BootTime, id: RequestId, request: Request) -> Started {
        if self.lifecycle.has_ended() {
            return Err(NoQuorum.because("the daemon is stopping"));
        }
        let (situation, witness) = (self.situation(now), self.totem.me().witness);
        if witness {
            operator::check_for_witness(&request)?;
        }
        let work = match request {
            Request::Write(write) => writes::check_size(&write).map(|()| Work::Writes(vec![write]))?,
            // A host by itself cannot commit a rotation, and has nobody to agree on one with.
            Request::RotateKey(key) if self.config.governs && !situation.can_commit && self.is_alone() => {
                let change = format!("key: {}", key.id());
                return match self.keyring.replace_file(key, &self.electorate.replica, &mut self.totem) {
                    true => Ok(Some(Reply::Done(vec![change]))),
                    false => Err(NoQuorum.because("it takes quorum to go back to a key that the cluster has used")),
                };
            }
            Request::RotateKey(key) => return self.rotation.start(id, key, situation).map(|()| None),
            Request::Add { id, spec } => Work::Edit(Edit::Add { id, spec }),
            Request::Remove { id } => Work::Edit(operator::removal(id, self.view.rules())?),
            Request::SetVotes { id, votes } => Work::Edit(Edit::Votes { id, votes }),
            Request::SetExpectedVotes { votes, force } if !situation.quorate || (force && !situation.can_commit) => {
                return self.force.start(id, votes, force, situation).map(|()| None);
            }
            Request::SetExpectedVotesByTool { votes }
                if !self.config.governs || situation.check_changeable().is_ok() =>
            {
                return self.start_request(now, id, Request::SetExpectedVotes { votes, force: false });
            }
            Request::SetExpectedVotesByTool { votes } => {
                return self.force.begin(Some(id), Aim::VotesByTool(votes), situation).map(|()| None);
            }
            Request::SetExpectedVotes { votes, .. } => Work::Edit(Edit::ExpectedVotes(votes)),
            Request::Reload { settings, dry_run, by_signal } => {
                self.change_file(|file| file.read(Some(settings)));
                let reload = Reload { file: &self.file, dry_run, by_signal, witness, governs: self.config.governs };
                let plan = reload.plan(situation, &self.view, &self.electorate.replica)?;
                if !dry_run {
                    self.use_file(now, by_signal && !witness);
                }
                match plan {
                    Plan::Submit(edit) => Work::Edit(edit),
                    Plan::Done(changes) => return Ok(Some(Reply::Done(changes))),
                    Plan::AddressesOnly(refusal) => return Err(refusal),
                    Plan::Govern(changes) => {
                        let Self { governance, view, file, totem, .. } = self;
                        let inputs = governance::Inputs { situation, view, file, totem };
                        return governance.as_mut().map_or(Ok(None), |it| it.start_reload(id, changes, inputs));
                    }
                }
            }
            Request::Get { key, stale } => return self.start_read(situation, Read { id, key: Some(key) }, stale),
            Request::List { stale } => return self.start_read(situation, Read { id, key: None }, stale),
            Request::Leave | Request::CancelLeave => {
                let leaving = matches!(request, Request::Leave);
                return self.leave.start(id, leaving, situation, self.electorate.rules(), &mut self.saver);
            }
            Request::StepDown => return self.step_down.start(id, situation, &self.view).map(|()| None),
            Request::Found => {
                let reply = operator::found(&mut self.electorate, &mut self.saver)?;
                self.totem.ask_for_new_ring(now, &self.electorate);
                return Ok(Some(reply));
            }
            Request::Unblock => {
                self.governance.iter_mut().for_each(Governance::unblock);
                self.totem.reconsider(now);
                return Ok(Some(operator::unblock(self.view.rules(), &mut self.electorate)));
            }
        };
        self.submissions.push(id, work, self.situation(now)).map(|()| None)
    }

    /// 2. The waiting writes go to the sequencer as one batch, which is repeated until it is answered.
    fn send_batch(&mut self, now: BootTime) {
        while !self.submissions.is_idle()
            && let Some((batch, route)) = self.submissions.poll_batch(self.situation(now), &mut self.outbox)
        {
            let (ring, position) = (self.view.ring().id, self.view.ring().position(self.config.id));
            match self.sequencer.as_mut().zip(position) {
                Some((sequencer, position)) => sequencer.handle_batch(position, batch),
                None => self.outbox.send_in_ring(ring, vec![ring.representative], route, RingMessage::Submit(batch)),
            }
            self.flush(now);
        }
    }

    /// 3. The sequencer makes a log entry of the batches, and sends it to the followers. When their reports (6)
    ///    suffice, it commits the entry (7) and tells them.
    fn run_sequencer(&mut self, now: BootTime) {
        loop {
            let situation = self.situation(now);
            let Self { sequencer: Some(sequencer), view, keyring, file, totem, electorate, .. } = self else { return };
            let own = self.follower.progress(&self.config, file, electorate, &self.saver);
            let inputs = sequencer::Inputs { situation, view, replica: &electorate.replica, keyring, file, totem };
            let decision = sequencer.poll(&inputs, own, &mut self.outbox);
            if let Some(Decision::Apply(_)) = decision {
                electorate.replica.keep_log_from(sequencer.oldest_unsent());
            }
            self.flush(now);
            match decision {
                None => return,
                Some(Decision::Found(record)) => self.replace_record(now, *record),
                Some(Decision::Apply(entry)) => self.apply_entry(now, &entry),
                Some(Decision::Commit(version)) => self.handle_commit(now, Some(version)),
                Some(Decision::Continue) => {}
            }
            // A commit frees the next batch, which a ring of one can then commit at once.
            self.send_batch(now);
        }
    }

    /// 4. A follower gets the entries that it lacks, or the whole record.
    fn handle_update(&mut self, now: BootTime, catch_up: CatchUp, committed: Option<RecordVersion>) {
        let own = self.electorate.replica.version();
        let Some(version) = catch_up.version().filter(|version| version.is_of(self.view.ring().id)) else { return };
        if !self.view.is_adopted_by(&self.electorate.replica) || version > own {
            self.catch_up(now, catch_up, committed);
        }
        if self.electorate.replica.version() == own {
            self.follower.report_again(now);
        }
    }

    fn catch_up(&mut self, now: BootTime, catch_up: CatchUp, committed: Option<RecordVersion>) {
        self.handle_commit(now, committed);
        match catch_up {
            CatchUp::Whole(record) => {
                let Some(rules) = record.rules.clone().apply([self.view.rules()]) else { return };
                self.replace_record(now, record.with_rules(rules));
                self.handle_commit(now, committed);
            }
            CatchUp::Entries(entries) => {
                for sent in entries {
                    let entry = sent.restore(self.electorate.rules());
                    if let Some(entry) = entry.filter(|it| it.version.index > it.base.index) {
                        self.apply_entry(now, &entry);
                    }
                    self.handle_commit(now, committed);
                }
            }
        }
    }

    /// 5. Each member applies the entry to its copy, and `Saver` writes it to disk.
    fn apply_entry(&mut self, now: BootTime, entry: &Arc<LogEntry>) {
        if !self.electorate.replica.apply(entry) {
            return;
        }
        self.saver.add_entry(entry);
        if entry.version.epoch > entry.base.epoch {
            self.saver.replace_all(WriteKind::ReplaceKeepingCopy);
        }
        if entry.keys.is_some() {
            self.keyring.install(&self.electorate.replica, &mut self.totem);
        }
        if entry.rules.is_some() {
            self.rules_changed(now);
        }
    }

    /// 6. A follower tells the sequencer what it has applied, and what it has on disk.
    fn report_progress(&mut self, now: BootTime) {
        let (situation, replica) = (self.situation(now), &self.electorate.replica);
        let progress = self.follower.progress(&self.config, &self.file, &self.electorate, &self.saver);
        let awaits_reply = !situation.adopted || !replica.is_committed() || self.lifecycle.is_handing_on();
        self.follower.report(situation, self.view.ring().id, progress, awaits_reply, &mut self.outbox);
        self.flush(now);
    }

    /// 7. The entry is committed. Watchers hear of it, and the writer finds its answer in the record.
    fn handle_commit(&mut self, now: BootTime, committed: Option<RecordVersion>) {
        let replica = &self.electorate.replica;
        if !self.follower.learn_commit(self.view.ring().id, committed, replica.version()) || replica.is_committed() {
            return;
        }
        if self.commits.commit(&mut self.electorate, self.totem.me().witness, &mut self.outbox) {
            let settings = self.electorate.rules().voter_set.settings();
            self.change_file(|file| file.record_committed(settings));
        }
        if !self.view.is_entitled() {
            self.recount(now);
        }
        self.edit_notice.tell(&self.file, &self.electorate.rules().voter_set, &mut self.outbox);
        let (me, rules) = (self.totem.me(), self.electorate.rules());
        self.submissions.handle_commit(me, &self.electorate.replica, &mut self.outbox);
        self.reads.handle_commit(&self.electorate.replica, &mut self.outbox);
        let is_voter = rules.voter_sets().any(|voter_set| voter_set.voters.contains_key(&me.id));
        if rules.removed.contains(&me.id) && !is_voter && !self.view.is_newcomer(me.id) {
            self.handle_removal(now);
        } else if self.view.ring().leader.is_none() && rules.counts_on(me.id) && !me.witness {
            self.totem.ask_for_new_ring(now, &self.electorate);
        }
    }

    // The other ways in which the record is read or changed.

    fn start_read(&mut self, situation: Situation, read: Read, stale: bool) -> Started {
        self.reads.start(read, stale, situation, &self.electorate.replica, &mut self.outbox).map(|()| None)
    }

    /// For a request that has waited.
    fn submit(&mut self, now: BootTime, id: RequestId, work: Work) {
        if let Err(refusal) = self.submissions.push(id, work, self.situation(now)) {
            self.outbox.answer(id, Err(refusal));
        }
    }

    /// The newest record, for a sequencer that lacks it or a node that is about to use force.
    fn handle_fetched(&mut self, now: BootTime, from: NodeId, catch_up: CatchUp) {
        let (verdict, adopted) = (self.view.verdict(), self.view.is_adopted_by(&self.electorate.replica));
        let awaited = if self.view.passes() { self.sequencer.is_some() && !adopted } else { self.force.is_pending() };
        if awaited && from == verdict.source && catch_up.version() == Some(verdict.version) {
            self.catch_up(now, catch_up, None);
        }
    }

    fn replace_record(&mut self, now: BootTime, record: Record) {
        let replica = &mut self.electorate.replica;
        let divergence = replica.divergence_from(&record);
        self.saver.replace_all(match replica.record() {
            Some(_) if divergence.is_some() => WriteKind::ReplaceDiverged,
            Some(own) if record.version.epoch > own.version.epoch => WriteKind::ReplaceKeepingCopy,
            Some(_) | None => WriteKind::Replace,
        });
        divergence.into_iter().for_each(|event| self.outbox.event(event));
        replica.replace(record);
        self.keyring.install(replica, &mut self.totem);
        self.rules_changed(now);
    }

    fn tend_force(&mut self, now: BootTime) {
        if !self.force.is_pending() {
            return;
        }
        let situation = self.situation(now);
        let inputs = governance::Inputs { situation, view: &self.view, file: &self.file, totem: &self.totem };
        let hindrance = self.config.governs.then(|| governance::hindrance(inputs, &self.electorate)).flatten();
        let was_reset = self.saver.local.was_reset;
        match self.force.tend(situation, &self.view, was_reset, hindrance, &mut self.electorate, &mut self.outbox) {
            None => {}
            Some(force::Action::Submit(id, edit)) => self.submit(now, id, Work::Edit(edit)),
            Some(force::Action::Rewrite { version, rules, changes }) => {
                match self.electorate.replica.record().map(|record| record.version) {
                    Some(base) => {
                        self.apply_entry(
                            now,
                            &Arc::new(LogEntry { base, version, rules: Some(rules), ..LogEntry::default() }),
                        );
                    }
                    None => self.replace_record(now, Record::new(version, rules)),
                }
                self.electorate.unblocked = true;
                self.governance.iter_mut().filter(|_| !self.force.is_by_file()).for_each(Governance::waive_file);
                self.tend_governance(now);
                self.totem.ask_for_new_ring(now, &self.electorate);
                self.outbox.warn(format!("quorum was forced: {}", describe::list(&changes)));
            }
        }
    }

    fn change_file(&mut self, change: impl FnOnce(&mut HostFile)) {
        change(&mut self.file);
        self.saver.set_base(self.file.base());
    }

    /// Takes the file that was last read into use.
    fn use_file(&mut self, now: BootTime, by_signal: bool) {
        self.change_file(|file| file.load(by_signal));
        self.config.settings = self.file.current().clone();
        self.electorate.set_file(&self.config.settings);
        let situation = self.situation(now);
        self.governance.iter_mut().for_each(|governance| governance.load(&self.config.settings, situation, &self.view));
        self.rules_changed(now);
        self.totem.reconsider(now);
    }

    fn rules_changed(&mut self, now: BootTime) {
        if self.electorate.rules().founded {
            (self.saver.local.permit, self.saver.local.was_reset) = (crate::Permit::None, false);
        }
        self.electorate.compare_file_with_record();
        self.recount(now);
        self.install_addresses(now);
    }

    fn install_addresses(&mut self, now: BootTime) {
        let table = self.addresses.refresh(self.electorate.rules(), &self.config, &mut self.outbox);
        self.totem.set_addresses(now, table);
    }

    fn handle_removal(&mut self, now: BootTime) {
        self.lifecycle.handle_removal(self.situation(now), &mut self.electorate, &mut self.saver);
    }
}
