//! What a connection has yet to send. Sending never waits: a client that does not read is dropped.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, send, sendmsg};
use quorumd_ipc::Refusal;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::access::Account;
use crate::clients::answer::line;

/// A client is dropped when its socket has been full for this long,
const PATIENCE: Duration = Duration::from_secs(5);
/// or when this much waits for it. Changes are shared between watchers, and a node's return may bring all attributes.
const MAX_BACKLOG: usize = 4 * quorum::MAX_ATTR_TOTAL;
/// No request is taken from a client while this much waits for it.
const PAUSE_BACKLOG: usize = 256 << 10;
/// A user with this many bytes of unread answers loses each connection that would add to them.
const MAX_UNREAD: usize = 64 << 20;

pub struct Outbox {
    pub stream: UnixStream,
    account: Rc<Account>,
    /// Each line, and how much it counts against the account.
    queue: RefCell<VecDeque<(Bytes, usize)>>,
    backlog: Cell<usize>,
    last_progress: Cell<Instant>,
    broken: Cell<bool>,
    /// The client sends no more, so only the writing side can see it go.
    lingering: Cell<bool>,
    work: Notify,
    room: Notify,
}

impl Outbox {
    pub fn new(stream: UnixStream, account: Rc<Account>) -> Self {
        Self {
            stream,
            account,
            queue: RefCell::default(),
            backlog: Cell::new(0),
            last_progress: Cell::new(Instant::now()),
            broken: Cell::new(false),
            lingering: Cell::new(false),
            work: Notify::new(),
            room: Notify::new(),
        }
    }

    /// Sends a line that is for this client alone.
    pub fn answer(&self, line: Bytes) {
        let charge = line.len();
        self.push(line, charge);
    }

    /// Sends a line that other clients get too.
    pub fn share(&self, line: &Bytes) {
        self.push(line.clone(), 0);
    }

    /// Sends a line with a descriptor. The queue must be empty; false if the socket is full all the same.
    pub fn answer_with(&self, line: Bytes, fd: BorrowedFd<'_>) -> bool {
        let rights = [ControlMessage::ScmRights(&[fd.as_raw_fd()])];
        let sent =
            sendmsg::<()>(self.stream.as_raw_fd(), &[IoSlice::new(&line)], &rights, MsgFlags::MSG_NOSIGNAL, None);
        sent.map(|sent| self.answer(line.slice(sent..))).is_ok()
    }

    fn push(&self, mut line: Bytes, charge: usize) {
        if self.broken.get() {
            return;
        }
        if self.backlog.get() == 0 {
            if self.write(&mut line) {
                return;
            }
            self.last_progress.set(Instant::now());
            self.work.notify_one();
        }
        if self.backlog.get() > MAX_BACKLOG || (charge > 0 && self.account.unread.get() > MAX_UNREAD) {
            return self.close();
        }
        self.backlog.update(|backlog| backlog + line.len());
        self.account.unread.update(|unread| unread + charge);
        self.queue.borrow_mut().push_back((line, charge));
    }

    /// Takes from `line` what the socket accepts; true if that was all.
    fn write(&self, line: &mut Bytes) -> bool {
        while !line.is_empty() {
            match send(self.stream.as_raw_fd(), line, MsgFlags::MSG_NOSIGNAL) {
                Ok(sent) => line.advance(sent),
                Err(Errno::EAGAIN) => return false,
                Err(_) => {
                    self.close();
                    return false;
                }
            }
        }
        true
    }

    fn flush(&self) {
        let mut queue = self.queue.borrow_mut();
        let before = self.backlog.get();
        while let Some((line, charge)) = queue.front_mut() {
            let length = line.len();
            let whole = self.write(line);
            self.backlog.update(|backlog| backlog - (length - line.len()));
            if !whole {
                break;
            }
            self.account.unread.update(|unread| unread - *charge);
            queue.pop_front();
        }
        if queue.is_empty() {
            queue.shrink_to_fit();
        }
        if self.backlog.get() < before {
            self.last_progress.set(Instant::now());
            self.room.notify_one();
        }
    }

    /// Ends the connection, with a last word if the socket has room for it.
    pub fn close_because(&self, refusal: &Refusal) {
        self.answer(line(refusal));
        self.close();
    }

    fn close(&self) {
        self.broken.set(true);
        self.work.notify_one();
    }

    /// Waits until the client has read enough to be asked for its next request.
    pub async fn has_room(&self) {
        self.falls_to(PAUSE_BACKLOG).await;
    }

    pub async fn is_sent(&self) {
        self.falls_to(0).await;
    }

    async fn falls_to(&self, backlog: usize) {
        while self.backlog.get() > backlog {
            self.room.notified().await;
        }
    }

    /// Has `pump` watch for the client's hang-up from now on.
    pub fn linger(&self) {
        self.lingering.set(true);
        self.work.notify_one();
    }

    /// Sends the backlog as the client reads. It returns when the connection is to end.
    pub async fn pump(&self) {
        while !self.broken.get() {
            let waiting = self.backlog.get() > 0;
            let deadline = self.last_progress.get() + PATIENCE;
            tokio::select! {
                biased;
                () = self.work.notified() => {}
                ready = self.stream.ready(Interest::WRITABLE), if waiting || self.lingering.get() => {
                    if !ready.is_ok_and(|ready| !ready.is_write_closed()) {
                        return;
                    }
                    // The next wake-up comes when the client reads, or hangs up.
                    let _: io::Result<()> = self.stream.try_io(Interest::WRITABLE, || Err(ErrorKind::WouldBlock.into()));
                    self.flush();
                }
                () = async { Box::pin(tokio::time::sleep_until(deadline)).await }, if waiting => {
                    // The kernel calls a socket writable only when it is nearly empty, which a slow reader's never is.
                    self.flush();
                    if self.last_progress.get() + PATIENCE <= deadline {
                        return;
                    }
                }
            }
        }
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        let charged: usize = self.queue.get_mut().iter().map(|(_, charge)| charge).sum();
        self.account.unread.update(|unread| unread - charged);
    }
}
