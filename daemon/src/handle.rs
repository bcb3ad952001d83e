//! What passes between the protocol thread and all others. The protocol thread never waits on any of it.

pub mod vitals;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use nix::sys::eventfd::{EfdFlags, EventFd};
use quorum::{Answer, AttrChange, Exit, Holders, Refusal, RefusalKind, Report, Request, Settings, Status};
use quorumd_config::OwnLink;
use quorumd_ipc::group::Listings;
use tokio::sync::{mpsc, oneshot};
use totem::{BootTime, Departure, NodeId};

use crate::net::Sockets;
use crate::os::clock;
use vitals::Vitals;

const COMMAND_QUEUE: usize = 1024;
const CHANGE_QUEUE: usize = 8192;
const RELOAD_QUEUE: usize = 8;

/// Work for the protocol thread, which takes it in the order sent.
pub enum Command {
    /// Answered after the status and changes that it caused are published.
    Request(Request, oneshot::Sender<Answer>),
    Report(oneshot::Sender<Report>),
    Outlasts(Vec<NodeId>, oneshot::Sender<bool>),
    /// Answered once the node counts them.
    Holders(Holders, oneshot::Sender<()>),
    /// A client that may join groups, and speaks in frames from here on.
    Adopt(UnixStream),
    Groups(oneshot::Sender<Listings>),
    Stop,
    /// From the disk thread: whether the write under way is durable.
    Written(bool),
    /// From the thread that reads the hardware clock: the boot clock has stood still for that long.
    ClockStopped(Duration),
    /// From the resolver: what a host name stands for now.
    Resolved(String, Vec<IpAddr>),
    /// From a reload: the fingerprint of the file's `cluster_uuid`.
    ClusterUuid(u64),
    /// From a reload: this host's own addresses, one for each link.
    Rebind(Vec<OwnLink>),
    /// From the thread that watches the config file: what it says now, or `None` if it is of no use.
    File(Option<Settings>),
    /// From the network thread: the sockets to use from now on.
    Sockets(Sockets),
    /// For other daemons of the ring; it may be lost.
    Note {
        to: Vec<NodeId>,
        note: Vec<u8>,
    },
    /// The address that each link is bound to.
    OwnAddresses(oneshot::Sender<Vec<Option<IpAddr>>>),
    /// Whether group members have been told of the present ring.
    GroupsSettled(oneshot::Sender<bool>),
    /// Answered at once, to show that the loop runs.
    Ping(oneshot::Sender<()>),
}

/// What watchers are told, in order. A mere renewal of the lease is no change.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// `status.lease` is as it was then; `NodeHandle::status` has its renewals. A node that restarted is in both lists.
    Status {
        status: Arc<Status>,
        joined: Vec<NodeId>,
        left: Vec<(NodeId, Departure)>,
    },
    Attrs(Vec<AttrChange>),
    /// The nodes, votes or options changed; a line each, for people.
    Settings(Vec<String>),
    /// From another daemon of the ring.
    Note {
        from: NodeId,
        note: Vec<u8>,
    },
    /// The queue overflowed, so changes were lost here.
    Missed,
    /// The last one: the process ends as soon as the server returns, or shortly regardless.
    Exit(Exit),
}

/// An order to read this host's file again and apply it.
pub struct Reload {
    pub dry_run: bool,
    /// Tools send it to every host, unattended, so it removes no node on the word of one file.
    pub by_signal: bool,
    pub answer: Option<oneshot::Sender<Answer>>,
}

impl Reload {
    pub const SIGNAL: Self = Self { dry_run: false, by_signal: true, answer: None };
}

/// The protocol thread has ended.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the daemon is stopping")]
pub struct Gone;

impl From<Gone> for Refusal {
    fn from(gone: Gone) -> Self {
        Self { kind: RefusalKind::Unknown, message: gone.to_string() }
    }
}

/// What the threads that watch this host's files last found.
#[derive(Default)]
pub struct Files {
    /// Why the next start would refuse the config.
    pub config_error: ArcSwap<Option<String>>,
    /// Saved states with changes that the cluster lacks.
    pub diverged: ArcSwap<Vec<PathBuf>>,
}

struct Shared {
    status: ArcSwap<Status>,
    waker: EventFd,
    /// Saves a system call for each command after the first that the protocol thread has yet to notice.
    woken: AtomicBool,
    stop_by: AtomicU64,
    vitals: Vitals,
    files: Files,
}

/// The other threads' handle on the protocol thread.
#[derive(Clone)]
pub struct NodeHandle {
    shared: Arc<Shared>,
    commands: mpsc::Sender<Command>,
    reloads: mpsc::Sender<Reload>,
}

/// The protocol thread's end. Its descriptor is readable when commands wait.
pub struct Port {
    shared: Arc<Shared>,
    commands: mpsc::Receiver<Command>,
    changes: mpsc::Sender<Change>,
    missed: bool,
}

pub struct Ends {
    pub handle: NodeHandle,
    pub port: Port,
    /// For the server.
    pub changes: mpsc::Receiver<Change>,
    /// For the thread that reads the config file.
    pub reloads: mpsc::Receiver<Reload>,
}

pub fn open(status: Status) -> io::Result<Ends> {
    let waker = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
    let shared = Arc::new(Shared {
        status: ArcSwap::from_pointee(status),
        waker,
        woken: AtomicBool::new(false),
        stop_by: AtomicU64::new(0),
        vitals: Vitals::default(),
        files: Files::default(),
    });
    let (command_sender, commands) = mpsc::channel(COMMAND_QUEUE);
    let (change_sender, changes) = mpsc::channel(CHANGE_QUEUE);
    let (reload_sender, reloads) = mpsc::channel(RELOAD_QUEUE);
    let handle = NodeHandle { shared: shared.clone(), commands: command_sender, reloads: reload_sender };
    Ok(Ends { handle, port: Port { shared, commands, changes: change_sender, missed: false }, changes, reloads })
}

impl NodeHandle {
    /// The status, true at the time returned with it: a lease that has run out by then is gone.
    pub fn status(&self) -> (Status, BootTime) {
        loop {
            let published = self.shared.status.load();
            let now = clock::now();
            let lease = published.lease.filter(|lease| now < lease.until);
            // Had this thread slept between the two reads, it would take a renewed lease for a lapsed one.
            if lease == published.lease || Arc::ptr_eq(&published, &self.shared.status.load()) {
                return (Status { lease, ..Status::clone(&published) }, now);
            }
        }
    }

    pub fn is_witness(&self) -> bool {
        let status = self.shared.status.load();
        status.ring.member(status.node_id).is_some_and(|me| me.witness)
    }

    /// The latest end of any lease published so far, with its grace.
    pub fn stop_by(&self) -> BootTime {
        BootTime(self.shared.stop_by.load(Ordering::Acquire))
    }

    pub fn vitals(&self) -> &Vitals {
        &self.shared.vitals
    }

    pub fn files(&self) -> &Files {
        &self.shared.files
    }

    pub async fn request(&self, request: Request) -> Answer {
        self.ask(|answer| Command::Request(request, answer)).await?
    }

    pub async fn report(&self) -> Result<Report, Gone> {
        self.ask(Command::Report).await
    }

    pub async fn groups(&self) -> Result<Listings, Gone> {
        self.ask(Command::Groups).await
    }

    pub async fn outlasts(&self, stopped: Vec<NodeId>) -> Result<bool, Gone> {
        self.ask(|answer| Command::Outlasts(stopped, answer)).await
    }

    /// A new holder may read the status only after this has returned.
    pub async fn holders(&self, holders: Holders) -> Result<(), Gone> {
        self.ask(|counted| Command::Holders(holders, counted)).await
    }

    /// Reads this host's file again, and applies it.
    pub async fn reload(&self, dry_run: bool, by_signal: bool) -> Answer {
        let (sender, answer) = oneshot::channel();
        self.order_reload(Reload { dry_run, by_signal, answer: Some(sender) })?;
        answer.await.map_err(|_| Gone)?
    }

    pub fn order_reload(&self, reload: Reload) -> Result<(), Refusal> {
        self.reloads.try_send(reload).map_err(|_| Refusal {
            kind: RefusalKind::Busy,
            message: "earlier reloads are still under way; try again".to_owned(),
        })
    }

    /// Waits while the queue is full.
    pub async fn send(&self, command: Command) -> Result<(), Gone> {
        self.commands.send(command).await.map_err(|_| Gone)?;
        self.wake();
        Ok(())
    }

    /// As `send`, for a thread with no async runtime.
    pub fn send_blocking(&self, command: Command) -> Result<(), Gone> {
        self.commands.blocking_send(command).map_err(|_| Gone)?;
        self.wake();
        Ok(())
    }

    /// Sends a command that has an answer, and waits for it, on a thread with no async runtime.
    pub fn ask_blocking<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Result<T, Gone> {
        let (sender, answer) = oneshot::channel();
        self.send_blocking(command(sender))?;
        answer.blocking_recv().map_err(|_| Gone)
    }

    /// Wakes the protocol thread.
    pub fn wake(&self) {
        self.shared.wake();
    }

    pub async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Result<T, Gone> {
        let (sender, answer) = oneshot::channel();
        self.send(command(sender)).await?;
        answer.await.map_err(|_| Gone)
    }
}

impl Shared {
    fn wake(&self) {
        if !self.woken.swap(true, Ordering::AcqRel) {
            // It fails only when the counter is full, and then the descriptor is readable anyway.
            let _ = self.waker.write(1);
        }
    }
}

impl Port {
    /// Moves up to `most` waiting commands into `batch`. If it leaves any, the descriptor stays readable.
    pub fn take(&mut self, batch: &mut Vec<Command>, most: usize) {
        let _ = self.shared.waker.read();
        self.shared.woken.swap(false, Ordering::AcqRel);
        batch.extend(std::iter::from_fn(|| self.commands.try_recv().ok()).take(most));
        if !self.commands.is_empty() {
            self.shared.wake();
        }
    }

    /// Makes this the answer of `NodeHandle::status`. It wakes nobody.
    pub fn publish(&self, status: Arc<Status>) {
        if let Some(lease) = status.lease {
            self.shared.stop_by.fetch_max((lease.until + lease.grace).0, Ordering::Release);
        }
        self.shared.status.store(status);
    }

    pub fn tell(&mut self, change: Change) {
        // The last free place is kept for the news of an overflow.
        if self.changes.capacity() > 1 {
            self.missed = self.changes.try_send(change).is_err();
        } else if !self.missed {
            self.missed = self.changes.try_send(Change::Missed).is_ok();
        }
    }
}

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.waker.as_fd()
    }
}
