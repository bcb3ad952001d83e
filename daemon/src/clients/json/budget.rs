//! The memory that clients may keep busy: unfinished requests, unread answers, and changes that watchers lack.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Duration;

use quorumd_ipc::{Refusal, RefusalKind};
use tokio::sync::Notify;

use crate::os::memory;

/// For the requests and answers of all connections together.
const FOR_CONNECTIONS: usize = 64 << 20;
/// For the changes that some watcher has yet to get. A node's return may bring all attributes.
pub const FOR_CHANGES: usize = 64 << 20;
/// Once the use has fallen by this much, the kernel gets the free memory back.
const WORTH_RETURNING: usize = 4 << 20;

#[derive(Default)]
pub struct Budget {
    connections: Cell<usize>,
    changes: Cell<usize>,
    /// The highest use since memory was last returned.
    peak: Cell<usize>,
    has_fallen: Notify,
    users: RefCell<HashMap<u32, User>>,
    last_ticket: Cell<u64>,
}

/// One user's connections that hold memory, by when they began to.
#[derive(Default)]
struct User {
    bytes: usize,
    holders: BTreeMap<u64, Rc<Holding>>,
}

#[derive(Default)]
struct Holding {
    bytes: Cell<usize>,
    ticket: Cell<u64>,
    is_revoked: Cell<bool>,
    revoked: Notify,
}

/// One connection's part of the budget, which ends on drop.
pub struct Share {
    budget: Rc<Budget>,
    uid: u32,
    holding: Rc<Holding>,
}

impl Budget {
    pub fn share(self: &Rc<Self>, uid: u32) -> Share {
        Share { budget: self.clone(), uid, holding: Rc::default() }
    }

    pub fn note_changes(&self, bytes: usize) {
        self.changes.set(bytes);
        self.note_use();
    }

    fn note_use(&self) {
        let used = self.connections.get() + self.changes.get();
        self.peak.update(|peak| peak.max(used));
        if used + WORTH_RETURNING <= self.peak.get() {
            self.peak.set(used);
            self.has_fallen.notify_one();
        }
    }

    pub async fn return_free_memory(&self) {
        loop {
            self.has_fallen.notified().await;
            // Those who held it are still ending, and a busy client would take it again at once.
            tokio::time::sleep(Duration::from_secs(1)).await;
            memory::return_spare_heap();
        }
    }

    fn set(&self, uid: u32, holding: &Rc<Holding>, bytes: usize) {
        let before = holding.bytes.replace(bytes);
        if before == bytes {
            return;
        }
        let mut users = self.users.borrow_mut();
        let user = users.entry(uid).or_default();
        user.bytes = user.bytes - before + bytes;
        self.connections.update(|all| all - before + bytes);
        if before == 0 {
            self.last_ticket.update(|ticket| ticket + 1);
            holding.ticket.set(self.last_ticket.get());
            user.holders.insert(holding.ticket.get(), holding.clone());
        } else if user.bytes == 0 {
            users.remove(&uid);
        } else if bytes == 0 {
            user.holders.remove(&holding.ticket.get());
        }
        self.note_use();
    }

    /// Of the user that holds most, the connection that has held memory for longest.
    fn slowest(&self) -> Option<(u32, Rc<Holding>)> {
        let users = self.users.borrow();
        let (uid, user) = users.iter().max_by_key(|(_, user)| user.bytes)?;
        Some((*uid, user.holders.values().next()?.clone()))
    }
}

impl Share {
    /// Something of this connection's has grown or shrunk. Past the budget the slowest lose their shares, which this
    /// one may be among.
    pub fn resize(&self, before: usize, after: usize) {
        if self.is_revoked() {
            return;
        }
        self.budget.set(self.uid, &self.holding, self.holding.bytes.get() - before + after);
        while self.budget.connections.get() > FOR_CONNECTIONS
            && let Some((uid, slowest)) = self.budget.slowest()
        {
            self.budget.set(uid, &slowest, 0);
            slowest.is_revoked.set(true);
            slowest.revoked.notify_one();
        }
    }

    pub fn is_revoked(&self) -> bool {
        self.holding.is_revoked.get()
    }

    /// The connection must then end.
    pub async fn revoked(&self) -> Refusal {
        self.holding.revoked.notified().await;
        RefusalKind::Busy.because(format!(
            "unfinished requests and unread answers may take {} MiB for all clients together, and this one had waited \
             longest; connect again",
            FOR_CONNECTIONS >> 20
        ))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.set(self.uid, &self.holding, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_holder_of_the_largest_user_pays() {
        let (budget, quarter) = (Rc::new(Budget::default()), FOR_CONNECTIONS / 4);
        let shares = [0, 1000, 1000, 1000, 0].map(|uid| budget.share(uid));
        shares[..4].iter().for_each(|share| share.resize(0, quarter));
        // It has caught up meanwhile, and so goes to the back.
        shares[1].resize(quarter, 0);
        shares[1].resize(0, quarter);
        assert!(!shares.iter().any(Share::is_revoked));
        shares[4].resize(0, 1);
        assert_eq!(shares.each_ref().map(Share::is_revoked), [false, false, true, false, false]);
        drop(shares);
        assert!(budget.connections.get() == 0 && budget.users.borrow().is_empty());
    }
}
