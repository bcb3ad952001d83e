//! Handles, and the calls that all five services have: finalize, fd_get, dispatch and the context.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;
use std::{mem, ops, process};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::abi::{Context, Handle, Out, given, put};
use crate::code::{Code, Result};
use crate::lock::{Held, lock};

const DISPATCH_ONE: u32 = 1;
const DISPATCH_ALL: u32 = 2;
const DISPATCH_BLOCKING: u32 = 3;
const DISPATCH_ONE_NONBLOCKING: u32 = 4;

/// Things by their handles. No handle is zero, or used twice in a process.
pub struct Table<T>(Mutex<BTreeMap<Handle, T>>);

impl<T> Table<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn insert(&self, item: T) -> Handle {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let handle = NEXT.fetch_add(1, Relaxed);
        lock(&self.0).insert(handle, item);
        handle
    }

    pub fn with<R>(&self, handle: Handle, look: impl FnOnce(&mut T) -> R) -> Result<R> {
        lock(&self.0).get_mut(&handle).map(look).ok_or(Code::BadHandle)
    }

    pub fn remove(&self, handle: Handle) -> Result<T> {
        let mut items = lock(&self.0);
        let item = items.remove(&handle);
        if items.is_empty() {
            // An empty tree keeps its root, which leak checkers would show to the program's authors.
            items.clear();
        }
        item.ok_or(Code::BadHandle)
    }

    pub fn items(&self) -> Held<MutexGuard<'_, BTreeMap<Handle, T>>> {
        lock(&self.0)
    }

    pub fn items_before(&self, deadline: Instant) -> Option<Held<MutexGuard<'_, BTreeMap<Handle, T>>>> {
        Held::before(deadline, || self.0.try_lock())
    }
}

pub trait Service: Sized {
    /// It is readable while an event waits, and hangs up when the daemon has gone.
    fn fd(&self) -> Result<BorrowedFd<'_>>;
    /// Runs the next event's callback, with no lock held. False if no event waits.
    fn deliver(&self, handle: Handle) -> Result<bool>;
    /// Must wake those who poll `fd`.
    fn close(&self);
}

pub struct Instance<S> {
    service: S,
    pub context: AtomicUsize,
    finalized: AtomicBool,
    pid: u32,
}

impl<S> Instance<S> {
    /// A forked child shares the sockets, but has none of the threads.
    pub fn is_inherited(&self) -> bool {
        self.pid != process::id()
    }
}

impl<S> ops::Deref for Instance<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.service
    }
}

pub type Instances<S> = Table<Arc<Instance<S>>>;

impl<S: Service> Instances<S> {
    pub fn initialize(&self, out: Out<Handle>, context: Context, open: impl FnOnce() -> Result<S>) -> Result {
        let out = given(out)?;
        let instance =
            Instance { service: open()?, context: context.into(), finalized: false.into(), pid: process::id() };
        out.write(self.insert(Arc::new(instance)));
        Ok(())
    }

    pub fn get(&self, handle: Handle) -> Result<Arc<Instance<S>>> {
        self.with(handle, |instance| instance.clone())
    }

    pub fn finalize(&self, handle: Handle) -> Result {
        let instance = self.remove(handle)?;
        instance.finalized.store(true, Relaxed);
        if instance.is_inherited() {
            mem::forget(instance);
        } else {
            instance.close();
        }
        Ok(())
    }

    pub fn fd_get(&self, handle: Handle, out: Out<i32>) -> Result {
        put(out, self.get(handle)?.fd()?.as_raw_fd())
    }

    pub fn context_get(&self, handle: Handle, out: Out<Context>) -> Result {
        put(out, self.get(handle)?.context.load(Relaxed))
    }

    pub fn context_set(&self, handle: Handle, context: Context) -> Result {
        self.get(handle).map(|instance| instance.context.store(context, Relaxed))
    }

    pub fn dispatch(&self, handle: Handle, how: u32) -> Result {
        let instance = self.get(handle)?;
        if !(DISPATCH_ONE..=DISPATCH_ONE_NONBLOCKING).contains(&how) {
            return Err(Code::InvalidParam);
        }
        loop {
            let delivered = instance.deliver(handle);
            if instance.finalized.load(Relaxed) {
                return Err(Code::BadHandle);
            }
            match (delivered?, how) {
                (true, DISPATCH_ALL | DISPATCH_BLOCKING) => {}
                (true, _) | (false, DISPATCH_ALL) => return Ok(()),
                (false, DISPATCH_ONE_NONBLOCKING) => return Err(Code::TryAgain),
                (false, _) => wait(&mut [PollFd::new(instance.fd()?, PollFlags::POLLIN)], PollTimeout::NONE)?,
            }
        }
    }
}

/// A signal only ends the wait early.
pub fn wait(fds: &mut [PollFd], timeout: PollTimeout) -> Result {
    match poll(fds, timeout) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(_) => Err(Code::Library),
    }
}
