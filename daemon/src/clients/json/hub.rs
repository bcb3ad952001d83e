//! Passes each change on to the watchers. A line is made once, however many get it.

use std::cell::{Cell, LazyCell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use quorum::{Lease, Status};
use quorumd_ipc::{Farewell, RefusalKind};
use tokio::sync::mpsc;
use totem::BootTime;

use super::access::Peer;
use super::outbox::Outbox;
use crate::clients::answer::line;
use crate::clients::level::Level;
use crate::handle::{AttrChange, Change, NodeHandle};
use crate::view;

pub struct Hub {
    handle: NodeHandle,
    changes: RefCell<mpsc::Receiver<Change>>,
    /// The state after the last change that was passed on.
    latest: RefCell<Arc<Status>>,
    watchers: RefCell<BTreeMap<u64, Watcher>>,
    next_watcher: Cell<u64>,
}

struct Watcher {
    outbox: Rc<Outbox>,
    topic: Topic,
}

pub enum Topic {
    Status,
    /// Until its listing is sent, changes are `held`, each with its revision.
    Attrs {
        prefix: String,
        peer: Rc<Peer>,
        held: Option<Vec<(u64, Bytes)>>,
    },
}

/// A watch, which ends on drop.
pub struct Subscription<'a> {
    hub: &'a Hub,
    watcher: u64,
}

impl Hub {
    pub fn new(handle: NodeHandle, changes: mpsc::Receiver<Change>) -> Self {
        let latest = RefCell::new(Arc::new(handle.status().0));
        Self { handle, changes: changes.into(), latest, watchers: RefCell::default(), next_watcher: Cell::new(0) }
    }

    /// Returns when the protocol thread has ended.
    pub async fn run(&self, observe: impl Fn(&Change), level: impl Fn(&Peer) -> Level) {
        while let Some(change) = poll_fn(|context| self.changes.borrow_mut().poll_recv(context)).await {
            observe(&change);
            match change {
                Change::Status { status, joined, left } => {
                    let change = LazyCell::new(|| {
                        let (status, now) = self.as_of_now(&status);
                        line(&view::change(&status, now, &joined, &left))
                    });
                    for watcher in self.watchers.borrow().values() {
                        if matches!(watcher.topic, Topic::Status) {
                            watcher.outbox.share(&change);
                        }
                    }
                    self.latest.replace(status.clone());
                }
                Change::Attrs(changes) => {
                    self.end_forbidden_watches(&level);
                    changes.iter().for_each(|change| self.tell_attr(change));
                }
                Change::Settings(_) | Change::Note { .. } => {}
                Change::Missed => {
                    let why = RefusalKind::TooSlow.because("changes came faster than they could be told; watch anew");
                    self.watchers.take().values().for_each(|watcher| watcher.outbox.close_because(&why));
                    self.latest.replace(Arc::new(self.handle.status().0));
                }
                Change::Exit(exit) => {
                    let farewell = line(&Farewell { exit: view::exit(exit) });
                    return self.watchers.take().values().for_each(|watcher| watcher.outbox.share(&farewell));
                }
            }
        }
    }

    /// A reload may have taken a watcher's rights away.
    fn end_forbidden_watches(&self, level: impl Fn(&Peer) -> Level) {
        self.watchers.borrow_mut().retain(|_, Watcher { outbox, topic }| match topic {
            Topic::Attrs { peer, .. } => {
                level(peer).check(Level::Program, peer.uid).inspect_err(|why| outbox.close_because(why)).is_ok()
            }
            Topic::Status => true,
        });
    }

    fn tell_attr(&self, change: &AttrChange) {
        let text = LazyCell::new(|| line(&view::attr_change(change)));
        for Watcher { outbox, topic } in self.watchers.borrow_mut().values_mut() {
            match topic {
                Topic::Attrs { prefix, held, .. } if change.key.starts_with(prefix.as_str()) => match held {
                    Some(held) => held.push((change.revision, Bytes::clone(&text))),
                    None => outbox.share(&text),
                },
                Topic::Attrs { .. } | Topic::Status => {}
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
        let watcher = self.next_watcher.replace(self.next_watcher.get() + 1);
        self.watchers.borrow_mut().insert(watcher, Watcher { outbox: outbox.clone(), topic });
        Subscription { hub: self, watcher }
    }
}

impl Subscription<'_> {
    /// Sends the held changes that came after `revision`, and all others as they come.
    pub fn release_after(&self, revision: u64) {
        if let Some(Watcher { outbox, topic: Topic::Attrs { held, .. } }) =
            self.hub.watchers.borrow_mut().get_mut(&self.watcher)
        {
            let later = held.take().into_iter().flatten().filter(|(change, _)| *change > revision);
            later.for_each(|(_, line)| outbox.share(&line));
        }
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        self.hub.watchers.borrow_mut().remove(&self.watcher);
    }
}
