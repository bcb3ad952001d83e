//! Locks, in programs that call this library, or `exit`, from a signal handler.
//!
//! A handler may have interrupted a call that holds a lock, and would wait for it for ever. So each thread counts
//! the locks that it holds. Callbacks and the wait in `dispatch` run with none.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
use std::sync::{LockResult, Mutex, MutexGuard, PoisonError, TryLockError, TryLockResult};
use std::thread;
use std::time::{Duration, Instant};

thread_local!(static HELD: Cell<u32> = const { Cell::new(0) });

/// At the start of a call, true only in a signal handler.
#[inline]
pub fn is_held_by_this_thread() -> bool {
    HELD.get() > 0
}

struct Counted;

impl Counted {
    #[inline]
    fn new() -> Self {
        HELD.set(HELD.get() + 1);
        compiler_fence(SeqCst);
        Self
    }
}

impl Drop for Counted {
    #[inline]
    fn drop(&mut self) {
        compiler_fence(SeqCst);
        HELD.set(HELD.get() - 1);
    }
}

pub struct Held<G> {
    guard: G,
    /// After the guard, so that it is dropped last.
    _counted: Counted,
}

impl<G> Held<G> {
    /// A panic fails only the call that it happened in, so poison is ignored.
    #[inline]
    pub fn new(acquire: impl FnOnce() -> LockResult<G>) -> Self {
        let _counted = Counted::new();
        Self { guard: acquire().unwrap_or_else(PoisonError::into_inner), _counted }
    }

    /// Gives up at the deadline.
    pub fn before(deadline: Instant, attempt: impl Fn() -> TryLockResult<G>) -> Option<Self> {
        let _counted = Counted::new();
        loop {
            match attempt() {
                Ok(guard) => return Some(Self { guard, _counted }),
                Err(TryLockError::Poisoned(poisoned)) => return Some(Self { guard: poisoned.into_inner(), _counted }),
                Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return None,
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_micros(50)),
            }
        }
    }
}

impl<G: Deref> Deref for Held<G> {
    type Target = G::Target;

    fn deref(&self) -> &G::Target {
        &self.guard
    }
}

impl<G: DerefMut> DerefMut for Held<G> {
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.guard
    }
}

#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> Held<MutexGuard<'_, T>> {
    Held::new(|| mutex.lock())
}
