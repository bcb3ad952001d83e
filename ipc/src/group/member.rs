//! One membership of one group, blocking and async.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use tokio::io::Interest;

use super::frame::{self, Ask, Kind, Notice, WORD};
use super::inbox::Incoming;
use super::{Connection, Event, Join, MAX_MESSAGE, Process, Reason};
use crate::wait::{self, Readiness};
use crate::{AsyncClient, Error, Request, Result};

/// A join waits while the node has a backlog of its own.
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

impl Connection {
    pub fn join(self, join: Join) -> Result<Group> {
        self.try_join(join).map_err(|failure| failure.1)
    }

    /// As `join`, but gives the connection back on failure. After a refusal it is fit for another try.
    pub fn try_join(self, join: Join) -> Result<Group, Box<(Self, Error)>> {
        let deadline = Instant::now().checked_add(JOIN_TIMEOUT);
        let accepted = self.ask_to_join(join).and_then(|()| {
            while wait::block(self.as_fd(), false, deadline)? {
                if let Some(me) = self.try_accepted()? {
                    return Ok(me);
                }
            }
            Err(Error::Timeout(JOIN_TIMEOUT))
        });
        match accepted {
            Ok(me) => Ok(Group::new(self, me)),
            Err(error) => Err(Box::new((self, error))),
        }
    }
}

/// A member of a group. One thread may send while another receives.
///
/// Every member must keep receiving, as it gets its own messages too. Dropping it waits up to 10 s for the daemon to
/// take what was sent, and the others then see [`Reason::ProcessDown`], unless it has left.
///
/// Its descriptor is readable whenever an event waits, and otherwise only while one is on its way.
#[derive(Debug)]
pub struct Group {
    connection: Connection,
    me: Process,
    /// Messages sent, and not yet received back.
    unseen: AtomicU64,
    leaving: AtomicBool,
    left: AtomicBool,
}

impl Group {
    /// Joins through the daemon at [`crate::socket_path`]. The first event is this member's own join; it may send
    /// before that.
    pub fn join(name: impl AsRef<[u8]>) -> Result<Self> {
        Join::new(name).open()
    }

    fn new(connection: Connection, me: Process) -> Self {
        Self { connection, me, unseen: 0.into(), leaving: false.into(), left: false.into() }
    }

    pub fn me(&self) -> Process {
        self.me
    }

    /// Waits while the group is pushing back. The message needs no `flush` to go out.
    pub fn send(&self, message: &[u8]) -> Result<()> {
        self.connection.insist(None, || self.try_send(&[message]))
    }

    /// Sends the parts as one message, or fails with [`Error::Full`] and sends nothing. It never blocks.
    #[inline]
    pub fn try_send(&self, parts: &[&[u8]]) -> Result<()> {
        let len = parts.iter().fold(0, |len: usize, part| len.saturating_add(part.len()));
        if len > MAX_MESSAGE {
            return Err(frame::too_large(len).into());
        }
        if self.leaving.load(Relaxed) {
            return Err(Error::Left);
        }
        // With nothing under way, the caller is likely to wait for this one.
        let lone = self.unseen.fetch_add(1, Relaxed) == 0;
        self.connection.outbox.push(&frame::word(Kind::Message, len), parts, WORD + len, lone).map_err(|error| {
            self.unseen.fetch_sub(1, Relaxed);
            self.connection.explain(error)
        })
    }

    /// Waits until the daemon has every message sent, so that they outlive this process.
    pub fn flush(&self) -> Result<()> {
        self.connection.insist(None, || self.try_flush())
    }

    /// As `flush`, but fails with [`Error::Full`] after that long.
    pub fn flush_timeout(&self, timeout: Duration) -> Result<()> {
        self.connection.insist(Instant::now().checked_add(timeout), || self.try_flush())
    }

    /// Hands the daemon what it takes before the deadline, in a process that is exiting. That may be from a signal
    /// handler, so this allocates nothing, and blocks on no lock.
    pub fn flush_at_exit(&self, deadline: Instant) {
        while !self.connection.outbox.try_flush() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    fn try_flush(&self) -> Result<()> {
        self.connection.outbox.flush().map_err(|error| self.connection.explain(error))
    }

    /// Does not wait. Events go on up to this member's own leave, and then comes [`Error::Left`].
    pub fn leave(&self) -> Result<()> {
        if self.leaving.swap(true, Relaxed) { Ok(()) } else { self.connection.ask(&Ask::Leave) }
    }

    /// For another join on the same descriptor. If this member has not left, it does so now, and misses the rest.
    pub fn into_connection(self) -> Connection {
        // A broken connection shows at the next join.
        let _ = self.leave();
        self.connection
    }

    pub fn recv(&self) -> Result<Event> {
        loop {
            if let Some(event) = self.recv_or_prepare_wait()? {
                return Ok(event);
            }
            wait::block(self.as_fd(), false, None)?;
        }
    }

    pub fn recv_timeout(&self, timeout: Duration) -> Result<Option<Event>> {
        let mut deadline = None;
        loop {
            let event = self.recv_or_prepare_wait()?;
            // The clock is read only by a caller who has to wait.
            let start = || Instant::now().checked_add(timeout);
            if event.is_some() || !wait::block(self.as_fd(), false, *deadline.get_or_insert_with(start))? {
                return Ok(event);
            }
        }
    }

    #[inline]
    fn recv_or_prepare_wait(&self) -> Result<Option<Event>> {
        let event = self.try_recv()?;
        if event.is_none() {
            // The caller may be waiting for its own messages. A broken connection shows in reading.
            let _ = self.connection.outbox.flush();
        }
        Ok(event)
    }

    /// `None` if no event waits.
    #[inline]
    pub fn try_recv(&self) -> Result<Option<Event>> {
        if self.left.load(Relaxed) {
            return Err(Error::Left);
        }
        let mut inbox = self.connection.inbox();
        Ok(match inbox.next(&self.connection.outbox.stream)? {
            None => None,
            Some(Incoming::Message(from, data)) => {
                if from == self.me {
                    self.unseen.fetch_sub(1, Relaxed);
                }
                Some(Event::Message { from, data })
            }
            Some(Incoming::Notice(notice)) => Some(self.event(notice, &mut inbox.members)?),
        })
    }

    fn event(&self, notice: Notice, members: &mut Vec<Process>) -> Result<Event> {
        match notice {
            Notice::Joined(all) => {
                members.clone_from(&all);
                Ok(Event::Change { members: all, left: Vec::new(), joined: vec![(self.me, Reason::Join)] })
            }
            Notice::Change { reason, changed } => {
                self.left.store(reason == Reason::Leave && changed == [self.me], Relaxed);
                let (mut left, mut joined) = (changed.iter().map(|process| (*process, reason)).collect(), Vec::new());
                if matches!(reason, Reason::Join | Reason::NodeUp) {
                    std::mem::swap(&mut left, &mut joined);
                    members.extend(changed);
                    members.sort();
                } else {
                    members.retain(|member| changed.binary_search(member).is_err());
                }
                Ok(Event::Change { members: members.clone(), left, joined })
            }
            Notice::Ring { seq, representative, members } => Ok(Event::Ring { seq, representative, members }),
            Notice::Refused(why) | Notice::Closed(why) => Err(why.into()),
            Notice::Accepted(_) => Err(Error::Protocol(serde::de::Error::custom("a join was accepted twice"))),
        }
    }
}

impl AsFd for Group {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}

/// [`Group`] for tokio. One task may send while another receives, and every method is cancel safe.
///
/// Call `flush` before dropping it: otherwise the drop blocks if the group is pushing back.
#[derive(Debug)]
pub struct AsyncGroup {
    group: Group,
    // Two, so that a waiting sender cannot use up a waiting receiver's wake-up.
    receiving: Readiness,
    sending: Readiness,
}

impl AsyncGroup {
    /// As [`Group::join`]. It must be called inside a runtime with I/O and time enabled.
    pub async fn join(name: impl AsRef<[u8]>) -> Result<Self> {
        Self::open(Join::new(name)).await
    }

    pub(super) async fn open(join: Join) -> Result<Self> {
        let mut client = AsyncClient::connect(join.path())?;
        let status = client.call(&Request::Group).await?;
        let connection = Connection::new(client.into_stream(), &status)?;
        let receiving = Readiness::new(&connection, Interest::READABLE)?;
        let sending = Readiness::new(&connection, Interest::READABLE | Interest::WRITABLE)?;
        connection.ask_to_join(join)?;
        let deadline = Instant::now().checked_add(JOIN_TIMEOUT);
        while receiving.wait(false, deadline).await? {
            if let Some(me) = connection.try_accepted()? {
                return Ok(Self { group: Group::new(connection, me), receiving, sending });
            }
        }
        Err(Error::Timeout(JOIN_TIMEOUT))
    }

    pub fn me(&self) -> Process {
        self.group.me
    }

    pub async fn send(&self, message: &[u8]) -> Result<()> {
        self.insist(|| self.group.try_send(&[message])).await
    }

    pub fn try_send(&self, parts: &[&[u8]]) -> Result<()> {
        self.group.try_send(parts)
    }

    pub async fn flush(&self) -> Result<()> {
        self.insist(|| self.group.try_flush()).await
    }

    pub fn leave(&self) -> Result<()> {
        self.group.leave()
    }

    pub async fn recv(&self) -> Result<Event> {
        tokio::task::coop::consume_budget().await;
        loop {
            if let Some(event) = self.group.recv_or_prepare_wait()? {
                return Ok(event);
            }
            self.receiving.wait(false, None).await?;
        }
    }

    pub fn try_recv(&self) -> Result<Option<Event>> {
        self.group.try_recv()
    }

    async fn insist(&self, attempt: impl Fn() -> Result<()>) -> Result<()> {
        // A socket that is always ready would otherwise starve the runtime's other tasks.
        tokio::task::coop::consume_budget().await;
        loop {
            match attempt() {
                Err(Error::Full) => self.group.connection.read_ahead(),
                result => return result,
            }
            // The sending thread may take the room that this task would have been woken for.
            self.sending.wait(true, Instant::now().checked_add(Duration::from_millis(2))).await?;
        }
    }
}
