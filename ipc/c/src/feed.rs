//! Events on their way to `dispatch`, and the thread that gathers them.
//!
//! Clients want a descriptor that is readable exactly while an event waits, hangs up with the daemon, and has the
//! daemon's credentials. The library must also raise events while the daemon is frozen. So it holds both ends of a
//! connection to the daemon's socket, and keeps one byte in it while events wait.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, PollTimeout};
use quorumd_ipc::corosync::{self, Listener, Notice};

use crate::abi::guard;
use crate::code::{Code, Result};
use crate::daemon::Daemon;
use crate::handle::wait;
use crate::lock::lock;

/// A client that is this far behind is cut off.
const MAX_EVENTS: usize = 65_536;

pub struct Mailbox<E> {
    client_end: UnixStream,
    own_end: UnixStream,
    queue: Mutex<Queue<E>>,
}

struct Queue<E> {
    events: VecDeque<E>,
    ended: bool,
}

impl<E> Mailbox<E> {
    pub fn push(&self, event: E) {
        let mut queue = lock(&self.queue);
        if queue.events.len() == MAX_EVENTS {
            drop(queue);
            return self.end();
        }
        if !queue.ended {
            if queue.events.is_empty() {
                // One byte always fits, and std's write to a socket raises no SIGPIPE.
                let _ = (&self.own_end).write(&[0]);
            }
            queue.events.push_back(event);
        }
    }

    fn take(&self) -> Result<Option<E>> {
        let mut queue = lock(&self.queue);
        let Some(event) = queue.events.pop_front() else {
            return if queue.ended { Err(Code::Library) } else { Ok(None) };
        };
        if queue.events.is_empty() {
            let _ = (&self.client_end).read(&mut [0]);
        }
        Ok(Some(event))
    }

    /// Both ends hang up. Events that wait can still be taken.
    fn end(&self) {
        lock(&self.queue).ended = true;
        let _ = self.own_end.shutdown(Shutdown::Both);
    }
}

pub trait Source<E>: AsFd + Send + 'static {
    /// Moves what has come into the mailbox. It may name a time at which to be called again regardless.
    fn drain(&mut self, mailbox: &Mailbox<E>) -> Result<Option<Instant>>;
}

/// It costs two connections and a thread, so it starts only when a client shows interest in events. `T` is what the
/// service keeps from that start.
pub struct Feed<E, T> {
    running: OnceLock<(Arc<Mailbox<E>>, T)>,
    /// Its lock is held while starting. `None` once closed.
    thread: Mutex<Option<Option<JoinHandle<()>>>>,
}

pub struct Running<'a, E, T> {
    pub mailbox: &'a Mailbox<E>,
    pub kept: &'a T,
}

impl<'a, E, T> Running<'a, E, T> {
    pub fn fd(&self) -> BorrowedFd<'a> {
        self.mailbox.client_end.as_fd()
    }

    pub fn take(&self) -> Result<Option<E>> {
        self.mailbox.take()
    }
}

impl<E: Send + 'static, T> Feed<E, T> {
    pub fn new() -> Self {
        Self { running: OnceLock::new(), thread: Mutex::new(Some(None)) }
    }

    pub fn kept(&self) -> Option<&T> {
        self.running.get().map(|(_, kept)| kept)
    }

    pub fn start<S: Source<E>>(
        &self,
        daemon: &Daemon,
        open: impl FnOnce() -> Result<(S, T)>,
    ) -> Result<Running<'_, E, T>> {
        let mut thread = lock(&self.thread);
        let thread = thread.as_mut().ok_or(Code::BadHandle)?;
        if thread.is_none() {
            let ((client_end, own_end), (source, kept)) = (corosync::both_ends(daemon.connect()?)?, open()?);
            daemon.ping()?;
            let queue = Mutex::new(Queue { events: VecDeque::new(), ended: false });
            let (mailbox, _) = self.running.get_or_init(|| (Arc::new(Mailbox { client_end, own_end, queue }), kept));
            let shared = mailbox.clone();
            let spawned = quorumd_ipc::spawn_unseen("quorumd-events", move || {
                guard(|| gather(source, &shared));
                shared.end();
            });
            *thread = Some(spawned.inspect_err(|_| mailbox.end())?);
        }
        self.running.get().map(|(mailbox, kept)| Running { mailbox, kept }).ok_or(Code::Library)
    }

    pub fn close(&self) {
        let thread = lock(&self.thread).take().flatten();
        self.running.get().into_iter().for_each(|(mailbox, _)| mailbox.end());
        thread.into_iter().for_each(|thread| drop(thread.join()));
    }
}

fn gather<E>(mut source: impl Source<E>, mailbox: &Mailbox<E>) -> Result {
    while !lock(&mailbox.queue).ended {
        let timeout = source.drain(mailbox)?.map_or(PollTimeout::NONE, |at| {
            PollTimeout::try_from(at.saturating_duration_since(Instant::now()).as_millis() + 1)
                .unwrap_or(PollTimeout::MAX)
        });
        let mut fds = [source.as_fd(), mailbox.own_end.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        wait(&mut fds, timeout)?;
        if fds[1].any() != Some(false) {
            break;
        }
    }
    Ok(())
}

/// The daemon's notices, each of which `sort` turns into any number of events.
struct Notices<F> {
    listener: Listener,
    sort: F,
}

impl<F> AsFd for Notices<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl<E, F: Fn(Notice, &Mailbox<E>) + Send + 'static> Source<E> for Notices<F> {
    fn drain(&mut self, mailbox: &Mailbox<E>) -> Result<Option<Instant>> {
        while let Some(notice) = self.listener.try_next()? {
            (self.sort)(notice, mailbox);
        }
        Ok(None)
    }
}

impl<E: Send + 'static> Feed<E, u64> {
    /// Starts on the daemon's notices, and keeps the listener's number.
    pub fn listen(
        &self,
        daemon: &Daemon,
        sort: impl Fn(Notice, &Mailbox<E>) + Send + 'static,
    ) -> Result<Running<'_, E, u64>> {
        self.start(daemon, || {
            let listener = Listener::new(daemon.connect()?)?;
            let number = listener.number;
            Ok((Notices { listener, sort }, number))
        })
    }
}
