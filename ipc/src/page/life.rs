//! A word of the page that the kernel clears when the daemon ends, however it ends.
//!
//! The word is a robust futex (see `set_robust_list(2)`) that holds the id of a sleeping thread. The kernel clears it
//! before it closes the process's files, so the page is void before another daemon can take the state's lock.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use nix::errno::Errno;
use nix::libc;

use super::map::Map;

const THREAD_ID_MASK: u32 = 0x3fff_ffff;

#[inline]
pub fn goes_on(word: &AtomicU32) -> bool {
    word.load(Relaxed) & THREAD_ID_MASK != 0
}

#[derive(Debug)]
pub struct Life {
    held: Arc<Held>,
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

/// What the kernel reads as the thread ends.
#[derive(Debug)]
struct Held {
    map: Map,
    /// `struct robust_list_head`: the first entry, the distance from an entry to its word, and a pending entry.
    head: [AtomicUsize; 3],
    /// The only entry. It points back to the head.
    entry: AtomicUsize,
}

impl Held {
    fn register(&self) -> nix::Result<()> {
        let (head, entry) = (self.head.as_ptr(), self.entry.as_ptr().expose_provenance());
        self.entry.store(head.expose_provenance(), Relaxed);
        self.head[0].store(entry, Relaxed);
        self.head[1].store(self.map.life.as_ptr().expose_provenance().wrapping_sub(entry), Relaxed);
        self.map.life.store(nix::unistd::gettid().as_raw().cast_unsigned(), Relaxed);
        // SAFETY: the list and the map stay in place until `Life` has joined this thread. This displaces the C
        // library's list for the thread, which takes no robust mutex.
        Errno::result(unsafe { libc::syscall(libc::SYS_set_robust_list, head, size_of_val(&self.head)) }).map(drop)
    }
}

impl Life {
    pub fn begin(map: Map) -> io::Result<Self> {
        let held = Arc::new(Held { map, head: Default::default(), entry: Default::default() });
        let (end, ended) = mpsc::channel();
        let (report, registered) = mpsc::channel();
        let shared = held.clone();
        let thread = thread::Builder::new().name("page".into()).stack_size(32 << 10).spawn(move || {
            let _ = report.send(shared.register());
            let _ = ended.recv();
        })?;
        let life = Self { held, thread: Some((end, thread)) };
        registered.recv().map_err(io::Error::other)??;
        Ok(life)
    }

    pub fn map(&self) -> &Map {
        &self.held.map
    }
}

impl Drop for Life {
    fn drop(&mut self) {
        if let Some((end, thread)) = self.thread.take() {
            drop(end);
            let _ = thread.join();
        }
    }
}
