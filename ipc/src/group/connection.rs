//! A connection that has switched to frames.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::frame::{self, Ask, Notice};
use super::inbox::{Inbox, Incoming};
use super::outbox::Outbox;
use super::{Join, Process};
use crate::{Client, Error, Request, Result, Status};

const DROP_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection that is in no group, for callers who need its descriptor before they join one.
#[derive(Debug)]
pub struct Connection {
    pub(super) outbox: Arc<Outbox>,
    inbox: Mutex<Inbox>,
    node: u32,
}

impl Connection {
    pub fn open(socket: impl AsRef<Path>) -> Result<Self> {
        let mut client = Client::connect(socket)?;
        let status = client.call(&Request::Group)?;
        Self::new(client.into_stream(), &status)
    }

    pub(super) fn new(stream: UnixStream, status: &Status) -> Result<Self> {
        frame::widen(&stream)?;
        Ok(Self { outbox: Outbox::new(stream), inbox: Mutex::default(), node: status.node_id })
    }

    /// The local node's id.
    pub fn node(&self) -> u32 {
        self.node
    }

    pub(super) fn ask_to_join(&self, join: Join) -> Result<()> {
        join.check()?;
        // If the daemon has closed the connection, reading says why.
        self.ask(&Ask::Join(join)).or_else(|error| matches!(error, Error::Closed).then_some(()).ok_or(error))
    }

    /// Skips what is left of an earlier membership.
    pub(super) fn try_accepted(&self) -> Result<Option<Process>> {
        while let Some(incoming) = self.inbox().next(&self.outbox.stream)? {
            match incoming {
                Incoming::Notice(Notice::Accepted(me)) => return Ok(Some(me)),
                Incoming::Notice(Notice::Refused(why)) => return Err(why.into()),
                Incoming::Notice(_) | Incoming::Message(..) => {}
            }
        }
        Ok(None)
    }

    pub(super) fn ask(&self, ask: &Ask) -> Result<()> {
        let frame = frame::json(ask);
        self.outbox.push(&frame, &[], frame.len(), true)
    }

    #[inline]
    pub(super) fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Puts the daemon's reason in place of a bare `Closed`.
    pub(super) fn explain(&self, error: Error) -> Error {
        if matches!(error, Error::Closed) { self.inbox().why_closed(&self.outbox.stream) } else { error }
    }

    pub(super) fn read_ahead(&self) {
        self.inbox().read_ahead(&self.outbox.stream);
    }

    /// Repeats `attempt` while it gives `Full`.
    #[inline]
    pub(super) fn insist(&self, deadline: Option<Instant>, attempt: impl Fn() -> Result<()>) -> Result<()> {
        loop {
            match attempt() {
                Err(Error::Full) if deadline.is_none_or(|deadline| Instant::now() < deadline) => {
                    self.read_ahead();
                    self.outbox.wait_for_room(2);
                }
                result => return result,
            }
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.outbox.stream.as_fd()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // There is nobody to tell of a failure; callers who care call `flush` first.
        let _ = self.insist(Instant::now().checked_add(DROP_TIMEOUT), || self.outbox.flush());
        self.outbox.close();
    }
}
