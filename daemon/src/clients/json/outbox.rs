//! What a connection has yet to send. Sending never waits: a client that does not read is dropped.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use bytes::{Buf, Bytes};
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, send, sendmsg};
use quorumd_ipc::Refusal;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::budget::Share;
use crate::clients::answer::line;

/// A client is dropped when its socket has been full for this long.
const PATIENCE: Duration = Duration::from_secs(5);
/// No request is taken from a client while this much waits for it.
const PAUSE_BACKLOG: usize = 256 << 10;

pub struct Outbox {
    pub stream: UnixStream,
    pub share: Share,
    queue: RefCell<VecDeque<Bytes>>,
    backlog: Cell<usize>,
    /// Set while a line is being sent in parts: the lines that wait for its end.
    deferred: RefCell<Option<Vec<Bytes>>>,
    last_progress: Cell<Instant>,
    broken: Cell<bool>,
    /// The client sends no more, so only the writing side can see it go.
    lingering: Cell<bool>,
    work: Notify,
    room: Notify,
}

impl Outbox {
    pub fn new(stream: UnixStream, share: Share) -> Self {
        Self {
            stream,
            share,
            deferred: RefCell::default(),
            queue: RefCell::default(),
            backlog: Cell::new(0),
            last_progress: Cell::new(Instant::now()),
            broken: Cell::new(false),
            lingering: Cell::new(false),
            work: Notify::new(),
            room: Notify::new(),
        }
    }

    pub fn answer(&self, line: Bytes) {
        match &mut *self.deferred.borrow_mut() {
            Some(deferred) => {
                self.share.resize(0, line.len());
                deferred.push(line);
            }
            None => self.push(line),
        }
    }

    /// Sends a line that other clients get too.
    pub fn send(&self, line: &Bytes) {
        self.answer(line.clone());
    }

    /// Sends part of a line. Other lines wait for the part that ends it.
    pub fn answer_part(&self, part: Bytes) {
        let ends_line = part.ends_with(b"\n");
        self.push(part);
        if !ends_line {
            self.deferred.borrow_mut().get_or_insert_default();
        } else if let Some(deferred) = self.deferred.take() {
            self.share.resize(deferred.iter().map(Bytes::len).sum(), 0);
            deferred.into_iter().for_each(|line| self.answer(line));
            self.room.notify_waiters();
        }
    }

    /// While it is idle: sends as many lines as the socket has room for, and queues the next. Returns how many it took.
    pub fn offer<'a>(&self, lines: impl Iterator<Item = &'a Bytes> + Clone) -> usize {
        let mut all = Bytes::from(Vec::from_iter(lines.clone().map(|line| &line[..])).concat());
        let length = all.len();
        self.write(&mut all);
        let (mut sent, mut taken) = (length - all.len(), 0);
        for line in lines {
            taken += 1;
            if sent < line.len() {
                self.push(line.slice(sent..));
                break;
            }
            sent -= line.len();
        }
        taken
    }

    pub fn is_idle(&self) -> bool {
        self.backlog.get() == 0 && self.deferred.borrow().is_none() && !self.broken.get()
    }

    /// Sends a line with a descriptor. The queue must be empty; false if the socket is full all the same.
    pub fn answer_with(&self, line: Bytes, fd: BorrowedFd<'_>) -> bool {
        let rights = [ControlMessage::ScmRights(&[fd.as_raw_fd()])];
        let sent =
            sendmsg::<()>(self.stream.as_raw_fd(), &[IoSlice::new(&line)], &rights, MsgFlags::MSG_NOSIGNAL, None);
        sent.map(|sent| self.answer(line.slice(sent..))).is_ok()
    }

    fn push(&self, mut line: Bytes) {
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
        self.backlog.update(|backlog| backlog + line.len());
        self.share.resize(0, line.len());
        self.queue.borrow_mut().push_back(line);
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
        while let Some(line) = queue.front_mut() {
            let length = line.len();
            let whole = self.write(line);
            self.backlog.update(|backlog| backlog - (length - line.len()));
            if !whole {
                break;
            }
            queue.pop_front();
        }
        if queue.is_empty() {
            queue.shrink_to_fit();
        }
        if self.backlog.get() < before {
            self.share.resize(before, self.backlog.get());
            self.last_progress.set(Instant::now());
            self.room.notify_waiters();
        }
    }

    /// Ends the connection, with a last word if the socket has room for it.
    pub fn close_because(&self, refusal: &Refusal) {
        if self.deferred.take().is_some() {
            self.push(Bytes::from_static(b"\n"));
        }
        self.push(line(refusal));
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

    /// Waits until the socket has taken all so far, which may end within a line.
    pub async fn is_drained(&self) {
        self.falls_to(0).await;
    }

    pub async fn is_sent(&self) {
        while !self.is_idle() {
            self.room.notified().await;
        }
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
