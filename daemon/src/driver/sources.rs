//! The one place where the protocol thread waits.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags, EpollTimeout};

use crate::net::Sockets;

const EVENTS_PER_PASS: usize = 64;
/// Marks the driver's own descriptors, each of which has one more bit set. Group members' have lower numbers.
const OWN: u64 = 1 << 63;
const ALARM: u64 = 1 << 62;
const SIGNALS: u64 = 1 << 61;
const COMMANDS: u64 = 1 << 60;

pub struct Sources {
    epoll: Arc<Epoll>,
    events: [EpollEvent; EVENTS_PER_PASS],
}

/// Which of the driver's own descriptors may have input.
#[derive(Clone, Copy)]
pub struct Ready(u64);

impl Ready {
    pub fn signals(self) -> bool {
        self.0 & SIGNALS != 0
    }

    pub fn commands(self) -> bool {
        self.0 & COMMANDS != 0
    }

    pub fn socket(self, nth: usize) -> bool {
        self.0 & socket_bit(nth) != 0
    }
}

/// Sockets that share a bit are merely read for nothing.
fn socket_bit(nth: usize) -> u64 {
    1 << (nth % COMMANDS.ilog2() as usize)
}

impl Sources {
    pub fn new(epoll: Arc<Epoll>, alarm: impl AsFd, signals: impl AsFd, commands: impl AsFd) -> io::Result<Self> {
        let sources = Self { epoll, events: [EpollEvent::empty(); EVENTS_PER_PASS] };
        sources.watch(alarm.as_fd(), ALARM)?;
        sources.watch(signals.as_fd(), SIGNALS)?;
        sources.watch(commands.as_fd(), COMMANDS)?;
        Ok(sources)
    }

    fn watch(&self, source: BorrowedFd<'_>, bit: u64) -> nix::Result<()> {
        self.epoll.add(source, EpollEvent::new(EpollFlags::EPOLLIN, OWN | bit))
    }

    pub fn replace_sockets(&self, old: &Sockets, new: &Sockets) -> io::Result<()> {
        old.receivers().try_for_each(|socket| self.epoll.delete(socket))?;
        Ok(new.receivers().enumerate().try_for_each(|(nth, socket)| self.watch(socket.as_fd(), socket_bit(nth)))?)
    }

    /// Also returns the events of group members.
    pub fn wait(&mut self, block: bool) -> io::Result<(Ready, impl Iterator<Item = &EpollEvent>)> {
        let timeout = if block { EpollTimeout::NONE } else { EpollTimeout::ZERO };
        let count = loop {
            match self.epoll.wait(&mut self.events, timeout) {
                Err(Errno::EINTR) => {}
                count => break count?,
            }
        };
        let (events, is_own) = (&self.events[..count], |event: &&EpollEvent| event.data() & OWN != 0);
        let own = events.iter().filter(is_own).fold(0, |bits, event| bits | event.data());
        // Tokens must not wait in line behind thousands of members.
        let ready = Ready(if count == EVENTS_PER_PASS { u64::MAX } else { own });
        Ok((ready, events.iter().filter(move |event| !is_own(event))))
    }
}
