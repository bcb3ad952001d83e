//! Counts the clients whose stop a release or a change of leader must wait for.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::time::Duration;

use quorumd_ipc::{Claim, MAX_STOP_TIMEOUT, RefusalKind};

use crate::clients::answer::Refused;
use crate::handle::{Gone, NodeHandle};
use crate::os::clock;
use crate::view;

pub struct Holders {
    handle: NodeHandle,
    lock: io::Result<File>,
    counted: RefCell<Vec<HoldTerms>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct HoldTerms {
    claim: Claim,
    stop_timeout: Duration,
}

/// One connection's hold. Dropped without `release`, it goes on counting until the holder's last deadline.
pub struct Holder {
    holders: Rc<Holders>,
    unconfirmed: Option<HoldTerms>,
}

impl Holders {
    pub fn new(handle: NodeHandle, lock: io::Result<File>) -> Rc<Self> {
        Rc::new(Self { handle, lock, counted: RefCell::default() })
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
    pub async fn add(self: &Rc<Self>, claim: Claim, stop_timeout: Duration) -> Result<Holder, Refused> {
        if stop_timeout > MAX_STOP_TIMEOUT {
            return Err(Refused::invalid(format!("stop_timeout_ms is at most {}", MAX_STOP_TIMEOUT.as_millis())));
        }
        let terms = HoldTerms { claim, stop_timeout };
        self.check_not_given_up(claim)?;
        self.counted.borrow_mut().push(terms);
        let holder = Holder { holders: self.clone(), unconfirmed: Some(terms) };
        self.tell_node().await?;
        // The node may have ceased to wait for holders just before it counted this one.
        if let Err(refused) = self.check_not_given_up(claim) {
            holder.release();
            return Err(refused);
        }
        Ok(holder)
    }

    fn check_not_given_up(&self, claim: Claim) -> Result<(), Refused> {
        let (status, now) = self.handle.status();
        if claim.ends_with(view::status(&status, now).giving_up) {
            return Err(RefusalKind::Busy.because("this node is stopping or stepping down; try again later").into());
        }
        Ok(())
    }

    /// In a task of its own, so that the node hears of it even if the client hangs up just now.
    fn remove(self: Rc<Self>, terms: HoldTerms, confirmed: bool) {
        tokio::task::spawn_local(async move {
            if !confirmed {
                // After this round trip, `stop_by` covers every lease that the holder can have read.
                self.tell_node().await?;
                tokio::time::sleep(self.handle.stop_by() - clock::now()).await;
            }
            let position = self.counted.borrow().iter().position(|other| *other == terms);
            self.counted.borrow_mut().swap_remove(position.expect("a holder is removed once"));
            self.tell_node().await
        });
    }

    async fn tell_node(&self) -> Result<(), Gone> {
        let longest =
            |claim| self.counted.borrow().iter().filter(|it| it.claim == claim).map(|it| it.stop_timeout).max();
        let holders = quorum::Holders { of_quorum: longest(Claim::Quorum), of_leadership: longest(Claim::Leadership) };
        self.handle.holders(holders).await
    }
}

impl Holder {
    pub fn release(mut self) {
        self.end(true);
    }

    fn end(&mut self, confirmed: bool) {
        if let Some(terms) = self.unconfirmed.take() {
            self.holders.clone().remove(terms, confirmed);
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.end(false);
    }
}
