//! A member's outgoing frames. A lone message is written at once. Those that follow hard on it are gathered, and a
//! thread, which lives only while there is such work, writes what the caller leaves behind.

use std::io::IoSlice;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytes::{Buf, BytesMut};
use nix::poll::{PollFd, PollFlags, poll};

use super::frame;
use crate::{Error, Result};

/// The longest that a message waits for company.
const LINGER: Duration = Duration::from_micros(200);
/// This much is worth a write of its own.
const BATCH: usize = 60 << 10;
/// With this much unwritten, no more is taken.
const LIMIT: usize = 256 << 10;
/// Within the kernel's limit for one write.
const MAX_PARTS: usize = 512;
const THREAD_IDLE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Outbox {
    pub stream: UnixStream,
    state: Mutex<State>,
    work: Condvar,
}

#[derive(Debug, Default)]
struct State {
    buffer: BytesMut,
    /// The length of `buffer` at which to try the next write.
    write_at: usize,
    written_at: Option<Instant>,
    thread: Option<JoinHandle<()>>,
    thread_sleeps: bool,
    broken: bool,
}

impl State {
    /// Returns how much the socket took.
    fn write(&mut self, stream: &UnixStream, parts: &[IoSlice<'_>]) -> usize {
        let sent = frame::send(stream, parts);
        self.broken |= sent.is_err();
        self.written_at = Some(Instant::now());
        sent.unwrap_or(0)
    }

    fn write_buffer(&mut self, stream: &UnixStream) {
        if !self.buffer.is_empty() {
            let mut buffer = std::mem::take(&mut self.buffer);
            let sent = self.write(stream, &[IoSlice::new(&buffer)]);
            buffer.advance(sent);
            (self.write_at, self.buffer) = (buffer.len() + BATCH, buffer);
        }
    }
}

impl Outbox {
    pub fn new(stream: UnixStream) -> Arc<Self> {
        Arc::new(Self { stream, state: Mutex::default(), work: Condvar::new() })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes a whole frame of `len` bytes, or fails with `Full` or `Closed`. An `urgent` one is neither held for
    /// company nor refused for lack of room.
    #[inline]
    pub fn push(self: &Arc<Self>, head: &[u8], body: &[&[u8]], len: usize, urgent: bool) -> Result<()> {
        let mut state = self.lock();
        if state.buffer.len() >= LIMIT {
            state.write_buffer(&self.stream);
        }
        if state.broken {
            return Err(Error::Closed);
        }
        if state.buffer.len() >= LIMIT && !urgent {
            return Err(Error::Full);
        }
        let parts = || std::iter::once(head).chain(body.iter().copied());
        let mut sent = 0;
        if state.buffer.is_empty() {
            state.write_at = BATCH;
            if urgent || len >= BATCH / 2 || state.written_at.is_none_or(|at| at.elapsed() > LINGER) {
                sent = state.write(&self.stream, &parts().take(MAX_PARTS).map(IoSlice::new).collect::<Vec<_>>());
                if state.broken {
                    return Err(Error::Closed);
                }
            }
        }
        for part in parts() {
            state.buffer.extend_from_slice(&part[sent.min(part.len())..]);
            sent = sent.saturating_sub(part.len());
        }
        if urgent || state.buffer.len() >= state.write_at {
            state.write_buffer(&self.stream);
        }
        if !state.buffer.is_empty() && (state.thread.is_none() || state.thread_sleeps) {
            self.wake_thread(&mut state)?;
        }
        Ok(())
    }

    /// Writes what it can. `Full` if some is left.
    pub fn flush(&self) -> Result<()> {
        let mut state = self.lock();
        state.write_buffer(&self.stream);
        match (state.buffer.is_empty(), state.broken) {
            (true, _) => Ok(()),
            (false, true) => Err(Error::Closed),
            (false, false) => Err(Error::Full),
        }
    }

    /// As `flush`, but it never waits for the lock. True once no further try would help.
    pub fn try_flush(&self) -> bool {
        let mut state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return false,
        };
        state.write_buffer(&self.stream);
        state.buffer.is_empty() || state.broken
    }

    pub fn wait_for_room(&self, milliseconds: u8) {
        // Whatever ends the wait, the caller looks again.
        let _ = poll(&mut [PollFd::new(self.stream.as_fd(), PollFlags::POLLOUT)], milliseconds);
    }

    /// Ends the thread, and with it its hold on the socket.
    pub fn close(&self) {
        let mut state = self.lock();
        state.broken = true;
        let thread = state.thread.take();
        drop(state);
        self.work.notify_one();
        thread.into_iter().for_each(|thread| drop(thread.join()));
    }

    fn wake_thread(self: &Arc<Self>, state: &mut State) -> Result<()> {
        if std::mem::take(&mut state.thread_sleeps) {
            self.work.notify_one();
            return Ok(());
        }
        let outbox = self.clone();
        state.thread = Some(crate::spawn_unseen("quorumd-send", move || outbox.write_leftovers())?);
        Ok(())
    }

    fn write_leftovers(&self) {
        loop {
            thread::sleep(LINGER);
            self.wait_for_room(50);
            let mut state = self.lock();
            // A caller that is still writing by itself makes larger batches than this thread would.
            if state.written_at.is_some_and(|at| at.elapsed() < LINGER) && !state.broken {
                continue;
            }
            state.write_buffer(&self.stream);
            if state.buffer.is_empty() {
                state.thread_sleeps = true;
                let waited = self.work.wait_timeout_while(state, THREAD_IDLE, |s| s.thread_sleeps && !s.broken);
                state = waited.unwrap_or_else(PoisonError::into_inner).0;
            }
            if std::mem::take(&mut state.thread_sleeps) || state.broken {
                state.thread = None;
                return;
            }
        }
    }
}
