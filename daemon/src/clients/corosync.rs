//! What corosync's clients need of the daemon, beyond quorum and groups. It runs on the server's thread.

mod facts;
mod keys;
mod map;
mod orders;
mod shutdown;
mod stats;

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use quorum::Request;
use quorumd_config::Loaded;
use quorumd_ipc::corosync::{self, Ask, KeyChange, Map as Which, Notice, Topic, Value};
use quorumd_ipc::{Refusal, RefusalKind};
use serde_json::json;
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::{Instant, sleep};
use totem::NodeId;
use tracing::warn;

use crate::clients::answer::Refused;
use crate::clients::level::Level;
use crate::handle::{Change, Command, NodeHandle};
use facts::Facts;
use map::Map;
use orders::Orders;
use shutdown::Ballot;
use stats::Stats;

/// How long a client's many questions, one for each node, share one report.
const FACTS_KEEP: Duration = Duration::from_millis(100);
/// No event says that a link has changed, so they are looked at this often while a client tracks the stats map.
const STATS_GAP: Duration = Duration::from_millis(500);
const GROUPS_PATIENCE: Duration = Duration::from_millis(300);
/// `pcs quorum unblock` sets it.
const UNBLOCK_KEY: &str = "quorum.cancel_wait_for_all";

struct Listener {
    /// Of its client. No client of a lower level may change its topic.
    level: Level,
    topic: Option<Topic>,
    tell: Box<dyn Fn(&Notice)>,
}

/// What the map was last derived from.
struct Basis {
    facts: Rc<Facts>,
    at: Instant,
}

pub struct Service {
    handle: NodeHandle,
    config: watch::Receiver<Arc<Loaded>>,
    map: RefCell<Map>,
    stats: RefCell<Stats>,
    /// The lock keeps two updates in order.
    basis: Mutex<Option<Basis>>,
    stale: Cell<bool>,
    wake: Notify,
    /// How often each node has joined since this daemon started.
    joins: RefCell<BTreeMap<NodeId, u32>>,
    listeners: RefCell<BTreeMap<u64, Listener>>,
    last_listener: Cell<u64>,
    ballot: Ballot,
    orders: Orders,
}

/// A listener, which ends on drop.
pub struct Listening<'a> {
    service: &'a Service,
    pub number: u64,
}

impl Drop for Listening<'_> {
    fn drop(&mut self) {
        self.service.listeners.borrow_mut().remove(&self.number);
        self.service.ballot.cast(self.number, true);
    }
}

/// A handle of the library, which is in the stats map until this is dropped.
pub struct Client<'a> {
    service: &'a Service,
    key: String,
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        let changes = self.service.stats.borrow_mut().remove_client(std::mem::take(&mut self.key));
        self.service.tell_changes(Which::Stats, changes);
    }
}

impl Service {
    pub fn new(handle: NodeHandle, config: watch::Receiver<Arc<Loaded>>) -> Self {
        Self {
            map: RefCell::default(),
            stats: RefCell::default(),
            basis: Mutex::default(),
            stale: true.into(),
            wake: Notify::new(),
            joins: RefCell::new(handle.status().0.ring.ids().map(|id| (id, 1)).collect()),
            listeners: RefCell::default(),
            last_listener: 0.into(),
            ballot: Ballot::default(),
            orders: Orders::new(handle.clone()),
            handle,
            config,
        }
    }

    pub fn observe(&self, change: &Change) {
        match change {
            Change::Status { joined, .. } => {
                joined.iter().for_each(|id| *self.joins.borrow_mut().entry(*id).or_default() += 1);
            }
            Change::Settings(_) | Change::Missed => {}
            Change::Note { from, note } => return self.orders.receive(*from, note),
            _ => return,
        }
        self.stale.set(true);
        self.wake.notify_one();
    }

    /// Keeps each map current for as long as a client tracks it. Otherwise it is updated only when it is read.
    pub async fn run(&self) {
        let mut config = self.config.clone();
        let is_tracked = |which| !self.listening_to(Topic::Keys(which)).is_empty();
        loop {
            tokio::select! {
                () = self.wake.notified() => {}
                Ok(()) = config.changed() => {}
                () = sleep(STATS_GAP), if is_tracked(Which::Stats) => {}
            }
            for which in [Which::Main, Which::Stats] {
                if is_tracked(which) && self.read(which).await.is_err() {
                    return;
                }
            }
        }
    }

    /// Whether a client has admitted this user or one of these groups, as Pacemaker does for its own daemons.
    pub fn grants(&self, uid: u32, gids: &[u32]) -> bool {
        let map = self.map.borrow();
        let granted = |kind, id: &u32| map.get(&format!("uidgid.{kind}.{id}")) == Some(&1u8.into());
        granted("uid", &uid) || gids.iter().any(|gid| granted("gid", gid))
    }

    pub fn introduce(&self, service: corosync::Service, pid: u32, name: &str) -> Client<'_> {
        let (key, changes) = self.stats.borrow_mut().add_client(service, pid, name);
        self.tell_changes(Which::Stats, changes);
        Client { service: self, key }
    }

    pub fn listen(&self, level: Level, tell: impl Fn(&Notice) + 'static) -> Listening<'_> {
        self.last_listener.update(|last| last + 1);
        let number = self.last_listener.get();
        self.listeners.borrow_mut().insert(number, Listener { level, topic: None, tell: Box::new(tell) });
        Listening { service: self, number }
    }

    fn listening_to(&self, topic: Topic) -> Vec<u64> {
        self.listeners.borrow().iter().filter(|(_, it)| it.topic == Some(topic)).map(|(number, _)| *number).collect()
    }

    fn tell(&self, to: &[u64], notice: &Notice) {
        let listeners = self.listeners.borrow();
        to.iter().filter_map(|number| listeners.get(number)).for_each(|listener| (listener.tell)(notice));
    }

    fn tell_changes(&self, which: Which, changes: impl IntoIterator<Item = KeyChange>) {
        let to = self.listening_to(Topic::Keys(which));
        changes.into_iter().for_each(|change| self.tell(&to, &Notice::Key(change)));
    }

    /// Brings the map up to date on the way. Only the links' health can be as old as `max_age`.
    async fn facts(&self, max_age: Duration) -> Result<Rc<Facts>, Refused> {
        let mut basis = self.basis.lock().await;
        let loaded = self.config.borrow().clone();
        let reloaded = basis.as_ref().is_some_and(|basis| !Arc::ptr_eq(&basis.facts.loaded, &loaded));
        if let Some(basis) = basis.as_ref().filter(|it| !self.stale.get() && !reloaded && it.at.elapsed() < max_age) {
            return Ok(basis.facts.clone());
        }
        // Until this is done there is no basis, in case the client that asked goes away meanwhile.
        *basis = None;
        self.stale.set(false);
        let facts = Rc::new(Facts::gather(&self.handle, loaded).await?);
        let keys = keys::derive(&facts, &self.joins.borrow());
        self.tell_changes(Which::Main, self.map.borrow_mut().derive(keys, reloaded));
        *basis = Some(Basis { facts: facts.clone(), at: Instant::now() });
        Ok(facts)
    }

    /// Brings that map up to date first.
    async fn read(&self, which: Which) -> Result<Ref<'_, Map>, Refused> {
        match which {
            Which::Main => self.facts(Duration::MAX).await.map(|_| self.map.borrow()),
            Which::Stats => {
                let facts = self.facts(FACTS_KEEP).await?;
                self.tell_changes(which, self.stats.borrow_mut().update_links(&facts));
                Ok(Ref::map(self.stats.borrow(), |stats| &stats.map))
            }
        }
    }

    /// Tells whether the key was there.
    async fn write(
        &self,
        key: String,
        edit: impl FnOnce(Option<&Value>) -> Result<Option<Value>, Refusal>,
    ) -> Result<bool, Refused> {
        self.facts(Duration::MAX).await?;
        let mut map = self.map.borrow_mut();
        let existed = map.get(&key).is_some();
        self.tell_changes(Which::Main, map.write(key, edit)?);
        Ok(existed)
    }

    pub async fn answer(&self, ask: Ask, level: Level) -> Result<serde_json::Value, Refused> {
        Ok(match ask {
            Ask::Hello => json!(self.handle.status().0.node_id.get()),
            Ask::Subscribe { listener, topic } => {
                let which = if let Some(Topic::Keys(which)) = topic { which } else { Which::Main };
                let revision = self.read(which).await?.revision();
                let unknown = || RefusalKind::TooSlow.because("that listener has been disconnected");
                self.listeners
                    .borrow_mut()
                    .get_mut(&listener)
                    .filter(|it| it.level <= level)
                    .ok_or_else(unknown)?
                    .topic = topic;
                if topic.is_none() {
                    self.ballot.cast(listener, true);
                }
                self.wake.notify_one();
                json!(revision)
            }
            Ask::Get { map, key } => json!(self.read(map).await?.get(&key)),
            Ask::Keys { map, prefix } => json!(self.read(map).await?.entries(&prefix)),
            Ask::Set { key, value } if key == UNBLOCK_KEY && value == 1u8.into() => {
                json!(self.handle.request(Request::Unblock).await.map(drop)?)
            }
            Ask::Set { key, value } => json!(self.write(key, |_| Ok(Some(value))).await.map(drop)?),
            Ask::Delete { key } => json!(self.write(key, |_| Ok(None)).await?),
            Ask::Step { key, by } => json!(self.write(key, |old| old.map(|old| map::step(old, by)).transpose()).await?),
            Ask::Node { id } => json!(self.facts(FACTS_KEEP).await?.node(id)),
            Ask::Seen => {
                let facts = self.facts(Duration::MAX).await?;
                let joins = self.joins.borrow();
                json!(Vec::from_iter(
                    facts.shown().filter(|node| joins.contains_key(&node.id)).map(|node| node.id.get())
                ))
            }
            Ask::AwaitGroups => json!(self.await_groups().await?),
            Ask::ExpectedVotes { votes } => {
                let answer = self.handle.request(Request::SetExpectedVotesByTool { votes }).await;
                // The client gets only a number, so the reason must go here.
                json!(answer.map(drop).inspect_err(|why| warn!("refused to set expected votes to {votes}: {why}"))?)
            }
            Ask::Shutdown { urgency, listener } => json!(self.try_shutdown(urgency, listener).await?),
            Ask::Vote { listener, agrees } => json!(self.ballot.cast(listener, agrees)),
            Ask::Kill { id, .. } if self.handle.is_witness() && id != self.handle.status().0.node_id.get() => {
                return Err(RefusalKind::Denied.because("this node is a witness and takes no changes").into());
            }
            Ask::Kill { id, reason } => json!(self.orders.kill(id, reason)),
            Ask::Reload => json!(self.reload().await?),
        })
    }

    async fn reload(&self) -> Result<(), Refused> {
        // Without quorum a corosync.conf applies only once the others run with it too.
        if self.config.borrow().file.is_corosync_conf() && self.handle.report().await?.obstacle.is_some() {
            self.handle.reload(true, false).await?;
            self.orders.reload_others();
        }
        self.handle.reload(false, false).await?;
        self.orders.reload_others();
        Ok(())
    }

    async fn await_groups(&self) -> Result<(), Refused> {
        let give_up = Instant::now() + GROUPS_PATIENCE;
        while !self.handle.ask(Command::GroupsSettled).await? && Instant::now() < give_up {
            sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }
}
