//! Asking clients whether the daemon may stop.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use quorumd_ipc::RefusalKind;
use quorumd_ipc::corosync::{Notice, Topic, Urgency};
use tokio::sync::{Mutex, Notify};
use tracing::{info, warn};

use super::Service;
use crate::clients::answer::Refused;
use crate::handle::Command;

const VOTING_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Ballot {
    open: Mutex<()>,
    awaited: RefCell<BTreeSet<u64>>,
    vetoed: Cell<bool>,
    cast: Notify,
}

impl Ballot {
    /// A vote that nobody waits for is ignored.
    pub fn cast(&self, listener: u64, agrees: bool) {
        if self.awaited.borrow_mut().remove(&listener) {
            self.vetoed.update(|vetoed| vetoed || !agrees);
            self.cast.notify_one();
        }
    }

    /// Whether all agreed in time.
    async fn hold(&self, voters: Vec<u64>) -> bool {
        self.awaited.replace(voters.into_iter().collect());
        self.vetoed.set(false);
        let all_cast = async {
            while !self.awaited.borrow().is_empty() {
                self.cast.notified().await;
            }
        };
        tokio::time::timeout(VOTING_TIME, all_cast).await.is_ok() && !self.vetoed.get()
    }
}

impl Service {
    pub(super) async fn try_shutdown(&self, urgency: Urgency, asker: Option<u64>) -> Result<bool, Refused> {
        if urgency != Urgency::Immediate {
            let busy = |_| RefusalKind::InProgress.because("clients are voting on a shutdown already");
            let _open = self.ballot.open.try_lock().map_err(busy)?;
            let mut voters = self.listening_to(Topic::Shutdown);
            voters.retain(|voter| Some(*voter) != asker);
            self.tell(&voters, &Notice::Shutdown(urgency));
            if !self.ballot.hold(voters).await && urgency == Urgency::Request {
                warn!("not stopping: a client, such as Pacemaker, refused or did not answer; stop it first");
                return Ok(false);
            }
        }
        info!("a corosync client asked this daemon to stop");
        self.handle.send(Command::Stop).await?;
        Ok(true)
    }
}
