//! Passes each change of the status on to its watchers at once, and those of attributes to their log.

use std::cell::{Cell, LazyCell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quorum::{Lease, Status};
use quorumd_ipc::{Farewell, RefusalKind};
use tokio::sync::mpsc;
use totem::BootTime;

use super::attr_log::AttrLog;
use super::outbox::Outbox;
use crate::clients::answer::line;
use crate::handle::{Change, NodeHandle};
use crate::view;

/// How long the daemon's exit waits for watchers to get the last changes.
const LAST_CHANGES: Duration = Duration::from_millis(20);

pub struct Hub {
    handle: NodeHandle,
    changes: RefCell<mpsc::Receiver<Change>>,
    /// The state after the last change that was passed on.
    latest: RefCell<Arc<Status>>,
    watchers: RefCell<BTreeMap<(Topic, u64), Rc<Outbox>>>,
    next_watcher: Cell<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Status,
    /// The hub tells such a watcher only that its watch has ended.
    Attrs,
}

/// A watch, which ends on drop.
pub struct Subscription<'a> {
    hub: &'a Hub,
    watcher: (Topic, u64),
}

impl Hub {
    pub fn new(handle: NodeHandle, changes: mpsc::Receiver<Change>) -> Self {
        let latest = RefCell::new(Arc::new(handle.status().0));
        Self { handle, changes: changes.into(), latest, watchers: RefCell::default(), next_watcher: Cell::new(0) }
    }

    /// Returns when the protocol thread has ended.
    pub async fn run(&self, attr_log: &AttrLog, observe: impl Fn(&Change)) {
        while let Some(change) = poll_fn(|context| self.changes.borrow_mut().poll_recv(context)).await {
            observe(&change);
            match change {
                Change::Status { status, joined, left } => {
                    let change = LazyCell::new(|| {
                        let (status, now) = self.as_of_now(&status);
                        line(&view::change(&status, now, &joined, &left))
                    });
                    self.watchers.borrow().range(..(Topic::Attrs, 0)).for_each(|(_, outbox)| outbox.send(&change));
                    self.latest.replace(status.clone());
                }
                Change::Attrs(changes) => attr_log.append(changes),
                Change::Settings(_) | Change::Note { .. } => {}
                Change::Missed => {
                    let why = RefusalKind::TooSlow.because("changes came faster than they could be told; watch anew");
                    self.watchers.take().values().for_each(|outbox| outbox.close_because(&why));
                    self.latest.replace(Arc::new(self.handle.status().0));
                }
                Change::Exit(exit) => {
                    let began = Instant::now();
                    while !attr_log.is_read_by_all() && began.elapsed() < LAST_CHANGES {
                        tokio::task::yield_now().await;
                    }
                    let farewell = line(&Farewell { exit: view::exit(exit) });
                    return self.watchers.take().values().for_each(|outbox| outbox.send(&farewell));
                }
            }
        }
    }

    /// The state as watchers know it, so that the changes which follow fit on to it.
    pub fn status(&self) -> (Status, BootTime) {
        self.as_of_now(&self.latest.borrow())
    }

    /// Lets the changes that are queued already go first.
    pub async fn catch_up(&self) {
        if !self.changes.borrow().is_empty() {
            tokio::task::yield_now().await;
        }
    }

    /// A change may have waited, such as through a pause of the daemon. It must claim nothing that is over by now.
    fn as_of_now(&self, then: &Status) -> (Status, BootTime) {
        let (current, now) = self.handle.status();
        let lease = then.lease.zip(current.lease).and_then(|(old, new)| {
            let lease = if then.ring.id == current.ring.id { Lease { until: new.until, ..old } } else { old };
            let leader = lease.leader.filter(|&leader| leader != then.node_id || new.leader == Some(leader));
            (now < lease.until).then_some(Lease { leader, ..lease })
        });
        (Status { lease, ..then.clone() }, now)
    }

    pub fn subscribe(&self, outbox: &Rc<Outbox>, topic: Topic) -> Subscription<'_> {
        let watcher = (topic, self.next_watcher.replace(self.next_watcher.get() + 1));
        self.watchers.borrow_mut().insert(watcher, outbox.clone());
        Subscription { hub: self, watcher }
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        self.hub.watchers.borrow_mut().remove(&self.watcher);
    }
}
