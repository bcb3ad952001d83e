//! The client socket. It runs on a thread of its own, so no client can delay the ring.

mod access;
mod attr_log;
mod attrs;
mod budget;
mod changes;
mod connection;
mod corosync;
mod feed;
mod holders;
mod hub;
mod inbox;
mod outbox;

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use quorumd_config::Loaded;
use tokio::net::UnixListener;
use tokio::sync::{Mutex, Semaphore, mpsc, watch};
use tokio::task::{self, LocalSet};

use super::level::Level;
use crate::config_watcher::ConfigWatcher;
use crate::handle::{Change, NodeHandle};
use crate::storage::history::Archive;
use access::{Accounts, Peer};
use attr_log::AttrLog;
use budget::Budget;
use holders::Holders;
use hub::Hub;
pub use inbox::parse_request;

/// How many requests of guests can be with the protocol thread at once.
const GUEST_READS: usize = 2;

pub struct Setup {
    pub listener: std::os::unix::net::UnixListener,
    pub handle: NodeHandle,
    pub changes: mpsc::Receiver<Change>,
    pub config: watch::Receiver<Arc<Loaded>>,
    pub config_watcher: ConfigWatcher,
    /// From `PageWriter::create`.
    pub page: OwnedFd,
    pub history: Archive,
    /// Shared with holders; without it, none is accepted.
    pub holder_lock: io::Result<std::fs::File>,
}

/// What all connections share.
struct Server {
    handle: NodeHandle,
    hub: Hub,
    budget: Rc<Budget>,
    attr_log: Rc<AttrLog>,
    /// Held while one part of a listing or of changes is sent.
    feed_turn: Mutex<()>,
    config: watch::Receiver<Arc<Loaded>>,
    config_watcher: ConfigWatcher,
    page: OwnedFd,
    history: Archive,
    holders: Rc<Holders>,
    accounts: Accounts,
    corosync: crate::clients::corosync::Service,
    guest_reads: Semaphore,
}

impl Server {
    fn observe(&self, change: &Change) {
        if matches!(change, Change::Settings(_) | Change::Missed) {
            self.config_watcher.record_changed();
        }
        self.corosync.observe(change);
    }

    /// Judged anew each time, so that a reload takes rights away from open connections too.
    fn level(&self, peer: &Peer) -> Level {
        match peer.level(&self.config.borrow().allowed) {
            level if level < Level::Admin && self.corosync.grants(peer.uid, &peer.gids) => Level::Admin,
            level => level,
        }
    }
}

/// Serves clients until the protocol thread ends.
pub fn run(setup: Setup) -> io::Result<()> {
    let Setup { listener, handle, changes, config, config_watcher, page, history, holder_lock } = setup;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (hub, accounts) = (Hub::new(handle.clone(), changes), Accounts::new()?);
    let corosync = crate::clients::corosync::Service::new(handle.clone(), config.clone());
    let holders = Holders::new(handle.clone(), holder_lock);
    let budget = Rc::new(Budget::default());
    let server = Rc::new(Server {
        handle,
        hub,
        attr_log: AttrLog::new(budget.clone()),
        budget,
        feed_turn: Mutex::new(()),
        config,
        config_watcher,
        page,
        history,
        holders,
        accounts,
        corosync,
        guest_reads: Semaphore::new(GUEST_READS),
    });
    listener.set_nonblocking(true)?;
    LocalSet::new().block_on(&runtime, async {
        task::spawn_local(accept(UnixListener::from_std(listener)?, server.clone()));
        let shared = server.clone();
        task::spawn_local(async move { shared.corosync.run().await });
        let budget = server.budget.clone();
        task::spawn_local(async move { budget.return_free_memory().await });
        server.hub.run(&server.attr_log, |change| server.observe(change)).await;
        // The last answers are ready: let their connections send them.
        tokio::time::sleep(Duration::from_millis(1)).await;
        Ok(())
    })
}

async fn accept(listener: UnixListener, server: Rc<Server>) {
    let mut failing = false;
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                failing = false;
                if let Ok(peer) = Peer::of(&stream) {
                    task::spawn_local(connection::serve(server.clone(), stream, peer));
                    // It is counted before the next is accepted, and a crowd at the door delays no change.
                    task::yield_now().await;
                }
            }
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    tracing::warn!("cannot accept a client: {error}");
                }
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
}
