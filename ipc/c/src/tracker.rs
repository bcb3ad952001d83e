//! Follows the ring and the quorum for libquorum and libvotequorum.

use std::collections::BTreeSet;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use quorumd_ipc::corosync::{self, Ask};
use quorumd_ipc::{Change, Client, Page, Status, Watch, clock};

use crate::code::{Code, Result};
use crate::daemon::Daemon;
use crate::feed::{Feed, Mailbox, Running, Source};
use crate::lock::lock;

const TRACK_CURRENT: u32 = 1;
const TRACK_CHANGES: u32 = 2;
const TRACK_CHANGES_ONLY: u32 = 4;

/// A node without quorum that enters a ring with enough votes has quorum a moment later. Corosync tells of both at
/// once, so the ring waits this long for it.
const QUORUM_FOLLOWS: Duration = Duration::from_millis(500);
/// The longest that news of a ring waits for group members to hear of it first.
const GROUPS_FIRST: Duration = Duration::from_millis(300);

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingId {
    pub node: u32,
    pub seq: u64,
}

/// The state as corosync's clients see it: without witnesses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    pub ring: RingId,
    pub members: Vec<u32>,
    /// Former members.
    pub absent: BTreeSet<u32>,
    pub quorate: bool,
    pub expected_votes: u32,
}

impl View {
    fn new(status: &Status, seen: impl IntoIterator<Item = u32>) -> Self {
        let shown = |id: &u32| *id == status.node_id || !status.witnesses.contains(id);
        let members: Vec<_> = status.members.iter().copied().filter(shown).collect();
        Self {
            ring: RingId { node: status.ring_id.representative, seq: status.ring_id.seq },
            absent: seen.into_iter().filter(|id| members.binary_search(id).is_err()).collect(),
            members,
            quorate: status.quorate,
            expected_votes: status.expected_votes,
        }
    }
}

/// One callback.
pub enum Event {
    Nodes { view: Arc<View>, joined: Vec<u32>, left: Vec<u32> },
    ExpectedVotes(u32),
    Quorum(Arc<View>),
}

/// Which callbacks a client has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Model {
    QuorumOnly,
    QuorumAndNodes,
    Votequorum,
}

struct Told {
    model: Model,
    view: Arc<View>,
    tracking: bool,
    /// A callback said "inquorate" where its event did not.
    overruled: bool,
}

impl Told {
    fn announce(&self, mailbox: &Mailbox<Event>, nodes: Option<(Vec<u32>, Vec<u32>)>) {
        // `corosync-quorumtool -m` waits for votequorum's node list after each change of quorum.
        let nodes = if self.model == Model::Votequorum { Some(nodes.unwrap_or_default()) } else { nodes };
        if let Some((joined, left)) = nodes.filter(|_| self.model != Model::QuorumOnly) {
            mailbox.push(Event::Nodes { view: self.view.clone(), joined, left });
        }
        mailbox.push(Event::Quorum(self.view.clone()));
    }
}

pub struct Tracker {
    pub daemon: Daemon,
    page: Page,
    model: Model,
    feed: Feed<Event, Arc<Mutex<Told>>>,
}

impl Tracker {
    pub fn open(model: Model) -> Result<Self> {
        let daemon = Daemon::greet(match model {
            Model::Votequorum => corosync::Service::Votequorum,
            _ => corosync::Service::Quorum,
        })?;
        let page = lock(&daemon.client).page()?;
        Ok(Self { daemon, page, model, feed: Feed::new() })
    }

    pub fn is_quorate(&self) -> Result<bool> {
        let quorate = self.page.is_quorate();
        if !quorate && self.page.is_orphaned() { Err(Code::Library) } else { Ok(quorate) }
    }

    fn running(&self) -> Result<Running<'_, Event, Arc<Mutex<Told>>>> {
        self.feed.start(&self.daemon, || {
            let mut watch = self.daemon.connect()?.watch()?;
            let first = watch.try_next()?.ok_or(Code::Library)?;
            let view = Arc::new(View::new(&first.status, self.daemon.ask::<Vec<u32>>(Ask::Seen)?));
            let told = Arc::new(Mutex::new(Told { model: self.model, view, tracking: false, overruled: false }));
            Ok((Follower { watch, client: self.daemon.connect()?, told: told.clone(), held: None }, told))
        })
    }

    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.running()?.fd())
    }

    /// An event may have waited for long. It never claims a quorum that is over by now.
    pub fn take(&self) -> Result<Option<Event>> {
        let running = self.running()?;
        let mut event = running.take()?;
        if let Some(Event::Quorum(view)) = &mut event
            && view.quorate
            && !self.page.is_quorate()
        {
            Arc::make_mut(view).quorate = false;
            lock(running.kept).overruled = true;
        }
        Ok(event)
    }

    pub fn start(&self, flags: u32) -> Result {
        self.is_quorate()?;
        let running = self.running()?;
        let mut told = lock(running.kept);
        if flags & (TRACK_CURRENT | TRACK_CHANGES) != 0 {
            told.announce(running.mailbox, Some(Default::default()));
        }
        if told.tracking {
            return Err(Code::Exist);
        }
        told.tracking = flags & (TRACK_CHANGES | TRACK_CHANGES_ONLY) != 0;
        Ok(())
    }

    /// Whether it was tracking changes.
    pub fn stop(&self) -> Result<bool> {
        self.is_quorate()?;
        Ok(self.feed.kept().is_some_and(|told| mem::take(&mut lock(told).tracking)))
    }

    pub fn close(&self) {
        self.feed.close();
    }
}

struct Follower {
    watch: Watch,
    client: Client,
    told: Arc<Mutex<Told>>,
    /// The net effect of the changes that are not passed on yet, and until when they may wait.
    held: Option<(Change, Instant)>,
}

impl Follower {
    fn hold(&mut self, mut change: Change) {
        let mut until = Instant::now() + QUORUM_FOLLOWS;
        if let Some((earlier, since)) = self.held.take() {
            change.joined.extend(earlier.joined);
            change.left.extend(earlier.left);
            until = since;
        }
        self.held = Some((change, until));
    }

    fn release_if_due(&mut self, mailbox: &Mailbox<Event>) {
        let before = lock(&self.told).view.clone();
        let may_wait = |(Change { status, .. }, until): &(Change, Instant)| {
            let new_ring = status.ring_id.seq != before.ring.seq;
            let gaining = !before.quorate && !status.quorate && status.total_votes >= status.quorum;
            new_ring && gaining && Instant::now() < *until
        };
        let Some((change, _)) = self.held.take_if(|held| !may_wait(held)) else { return };
        let view = Arc::new(View::new(&change.status, before.members.iter().chain(&before.absent).copied()));
        let new_ring = view.ring != before.ring;
        if new_ring {
            self.let_groups_go_first(before.quorate, view.quorate);
        }
        let mut told = lock(&self.told);
        told.view = view.clone();
        if told.tracking && told.model == Model::Votequorum && view.expected_votes != before.expected_votes {
            mailbox.push(Event::ExpectedVotes(view.expected_votes));
        }
        if told.tracking && (new_ring || view.quorate != before.quorate) {
            let left: BTreeSet<_> = change.left.iter().map(|left| left.id).collect();
            let joined = view.members.iter().copied().filter(|id| change.joined.contains(id)).collect();
            let left = before.members.iter().copied().filter(|id| left.contains(id)).collect();
            told.announce(mailbox, new_ring.then_some((joined, left)));
        }
    }

    /// A client that believes in a quorum is never kept waiting past the end of it.
    fn let_groups_go_first(&mut self, had_quorum: bool, has_quorum: bool) {
        let lease = self.watch.page().read().lease.filter(|_| has_quorum);
        let left = lease.map_or(Duration::ZERO, |lease| clock::until(lease.until_ns) / 2);
        let patience = if had_quorum { left.min(GROUPS_FIRST) } else { GROUPS_FIRST };
        if !patience.is_zero() {
            self.client.set_timeout(patience);
            // A daemon that has gone shows in the watch.
            let _ = corosync::ask::<()>(&mut self.client, Ask::AwaitGroups);
        }
    }
}

impl AsFd for Follower {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watch.as_fd()
    }
}

impl Source<Event> for Follower {
    fn drain(&mut self, mailbox: &Mailbox<Event>) -> Result<Option<Instant>> {
        self.release_if_due(mailbox);
        while let Some(change) = self.watch.try_next()? {
            self.hold(change);
            self.release_if_due(mailbox);
        }
        // The watch may have missed a gap that a callback met.
        let mut told = lock(&self.told);
        if mem::take(&mut told.overruled) && told.tracking && told.view.quorate {
            told.announce(mailbox, None);
        }
        Ok(self.held.as_ref().map(|(_, until)| *until))
    }
}
