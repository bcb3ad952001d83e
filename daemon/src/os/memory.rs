//! How the daemon keeps its memory.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

use nix::libc;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

static IS_LOCKED: AtomicBool = AtomicBool::new(false);

/// Lets the buffers of a flood of messages be used again, where glibc would return each to the kernel and fault in
/// the next.
pub fn keep_spare_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: both calls take only numbers, and change no memory's contents.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

/// Keeps each page in memory once it is used, so that neither swap nor a hung disk can stall the daemon.
pub fn lock_memory() -> bool {
    let Ok((_, hard)) = getrlimit(Resource::RLIMIT_MEMLOCK) else { return false };
    // Under a finite limit, locking would make some later allocation fail. With a limit of zero it succeeds only
    // for a process that is exempt from the limit.
    let soft = if hard == RLIM_INFINITY { hard } else { 0 };
    // SAFETY: it takes only flags, and changes no memory's contents.
    let locked = setrlimit(Resource::RLIMIT_MEMLOCK, soft, hard).is_ok()
        && unsafe { libc::mlockall(libc::MCL_CURRENT | libc::MCL_FUTURE | libc::MCL_ONFAULT) } == 0;
    IS_LOCKED.store(locked, Ordering::Relaxed);
    locked
}

/// Gives the kernel the free pages amid the heap. It takes back no page that is locked.
pub fn return_spare_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: neither call changes the contents of memory that is in use.
    unsafe {
        libc::munlockall();
        libc::malloc_trim(0);
    }
    if IS_LOCKED.load(Ordering::Relaxed) {
        lock_memory();
    }
}
