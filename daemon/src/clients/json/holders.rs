//! Counts the clients whose stop a release or a change of leader must wait for.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

use quorumd_ipc::{Claim, RefusalKind};

use crate::clients::answer::Refused;
use crate::handle::{Gone, NodeHandle};
use crate::os::clock;

pub struct Holders {
    handle: NodeHandle,
    lock: io::Result<File>,
    /// Indexed by `Claim`.
    counts: [Cell<usize>; 2],
}

/// One connection's hold. Dropped without `release`, it goes on counting until the holder's last deadline.
pub struct Holder {
    holders: Rc<Holders>,
    unconfirmed: Option<Claim>,
}

impl Holders {
    pub fn new(handle: NodeHandle, lock: io::Result<File>) -> Rc<Self> {
        Rc::new(Self { handle, lock, counts: Default::default() })
    }

    /// See `crate::storage::holder_lock`.
    pub fn lock(&self) -> Result<BorrowedFd<'_>, Refused> {
        self.lock.as_ref().map(File::as_fd).map_err(|cause| {
            let advice = "repair the state folder, and restart the daemon";
            RefusalKind::Invalid
                .because(format!("the daemon could not lock its `holders` file: {cause}; {advice}"))
                .into()
        })
    }

    /// Returns once the node counts it.
    pub async fn add(self: &Rc<Self>, claim: Claim) -> Result<Holder, Gone> {
        self.counts[claim as usize].update(|count| count + 1);
        let holder = Holder { holders: self.clone(), unconfirmed: Some(claim) };
        self.tell_node().await.map(|()| holder)
    }

    /// In a task of its own, so that the node hears of it even if the client hangs up just now.
    fn remove(self: Rc<Self>, claim: Claim, confirmed: bool) {
        tokio::task::spawn_local(async move {
            if !confirmed {
                // After this round trip, `stop_by` covers every lease that the holder can have read.
                self.tell_node().await?;
                tokio::time::sleep(self.handle.stop_by() - clock::now()).await;
            }
            self.counts[claim as usize].update(|count| count - 1);
            self.tell_node().await
        });
    }

    async fn tell_node(&self) -> Result<(), Gone> {
        let any = |claim: Claim| self.counts[claim as usize].get() > 0;
        self.handle
            .holders(quorum::Holders { of_quorum: any(Claim::Quorum), of_leadership: any(Claim::Leadership) })
            .await
    }
}

impl Holder {
    pub fn release(mut self) {
        self.end(true);
    }

    fn end(&mut self, confirmed: bool) {
        if let Some(claim) = self.unconfirmed.take() {
            self.holders.clone().remove(claim, confirmed);
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.end(false);
    }
}
