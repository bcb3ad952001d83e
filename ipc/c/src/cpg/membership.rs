//! A handle's place in a group: one descriptor, through any number of joins and leaves.

use std::collections::VecDeque;
use std::mem;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use quorumd_ipc::Error;
use quorumd_ipc::group::{self, Connection, Event, Group, Join, Listing};

use super::Name;
use crate::code::{Code, Result};
use crate::lock::{Held, lock};

/// How long a join waits for the end of the membership before it.
const LEAVE_PATIENCE: Duration = Duration::from_secs(2);

enum State {
    Idle(Connection),
    Member { group: Group, name: Box<Name>, leaving: bool },
    Closed,
}

pub struct GroupMembership {
    socket: PathBuf,
    node: u32,
    /// A copy of the connection's descriptor, to wait on with no lock held.
    stream: UnixStream,
    state: RwLock<State>,
    /// The last events of the membership before, which had to be read to join again. The descriptor stays readable
    /// meanwhile, for the new join.
    earlier: Mutex<VecDeque<(Name, Event)>>,
    refused_last: AtomicBool,
}

impl GroupMembership {
    pub fn open() -> Result<Self> {
        let socket = quorumd_ipc::socket_path();
        let connection = Connection::open(&socket)?;
        Ok(Self {
            socket,
            node: connection.node(),
            stream: connection.as_fd().try_clone_to_owned().map_err(|_| Code::NoResources)?.into(),
            state: State::Idle(connection).into(),
            earlier: Mutex::default(),
            refused_last: false.into(),
        })
    }

    fn read(&self) -> Held<RwLockReadGuard<'_, State>> {
        Held::new(|| self.state.read())
    }

    fn write(&self) -> Held<RwLockWriteGuard<'_, State>> {
        Held::new(|| self.state.write())
    }

    /// Whether the socket shows one of these now, or has hung up.
    fn shows(&self, flags: PollFlags) -> bool {
        poll(&mut [PollFd::new(self.stream.as_fd(), flags)], PollTimeout::ZERO) == Ok(1)
    }

    fn check_daemon(&self) -> Result {
        if self.shows(PollFlags::empty()) { Err(Code::Library) } else { Ok(()) }
    }

    pub fn node(&self) -> Result<u32> {
        self.check_daemon().map(|()| self.node)
    }

    pub fn groups(&self) -> Result<Vec<Listing>> {
        let groups = group::list(&self.socket)?;
        self.check_daemon().map(|()| groups)
    }

    pub fn join(&self, name: &[u8], announce_ring: bool) -> Result {
        let mut state = self.write();
        match &*state {
            State::Member { leaving: false, .. } => return Err(Code::Exist),
            State::Member { group, name, .. } => loop {
                match group.recv_timeout(LEAVE_PATIENCE) {
                    Ok(Some(event)) => lock(&self.earlier).push_back((**name, event)),
                    Ok(None) => return Err(Code::TryAgain),
                    Err(Error::Left) => break,
                    Err(_) => return Err(Code::Library),
                }
            },
            State::Idle(_) | State::Closed => {}
        }
        let connection = match mem::replace(&mut *state, State::Closed) {
            State::Idle(connection) => connection,
            State::Member { group, .. } => group.into_connection(),
            State::Closed => return Err(Code::BadHandle),
        };
        // Corosync queues for a client that is busy in a callback, and programs rely on that.
        match connection.try_join(Join::new(name).announce_ring(announce_ring).may_lag(true)) {
            Ok(group) => *state = State::Member { group, name: Name::new(name).into(), leaving: false },
            Err(failure) => {
                let (connection, error) = *failure;
                *state = State::Idle(connection);
                return Err(error.into());
            }
        }
        Ok(())
    }

    pub fn leave(&self) -> Result {
        match &mut *self.write() {
            State::Member { group, leaving: leaving @ false, .. } => {
                *leaving = true;
                Ok(group.leave()?)
            }
            _ => Err(Code::NotExist),
        }
    }

    #[inline]
    pub fn send(&self, parts: &[&[u8]]) -> Result {
        let State::Member { group, .. } = &*self.read() else { return Err(Code::NotExist) };
        let sent = group.try_send(parts).map_err(Code::from);
        self.refused_last.store(sent == Err(Code::TryAgain), Relaxed);
        sent
    }

    pub fn flush_at_exit(&self, deadline: Instant) {
        if let Some(State::Member { group, .. }) = Held::before(deadline, || self.state.try_read()).as_deref() {
            group.flush_at_exit(deadline);
        }
    }

    pub fn is_full(&self) -> bool {
        self.refused_last.load(Relaxed) && !self.shows(PollFlags::POLLOUT)
    }

    #[inline]
    pub fn next(&self) -> Result<Option<(Name, Event)>> {
        let state = self.read();
        if let Some(earlier) = lock(&self.earlier).pop_front() {
            return Ok(Some(earlier));
        }
        if let State::Member { group, name, .. } = &*state {
            match group.try_recv() {
                Ok(event) => return Ok(event.map(|event| (**name, event))),
                Err(Error::Left) => {}
                Err(_) => return Err(Code::Library),
            }
        }
        // Outside a group, the daemon has nothing to say but that it hangs up.
        if self.shows(PollFlags::POLLIN) { Err(Code::Library) } else { Ok(None) }
    }

    /// Hands the daemon what was sent, and hangs up.
    pub fn close(&self) {
        *self.write() = State::Closed;
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

impl AsFd for GroupMembership {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
