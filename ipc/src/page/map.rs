//! The page's memory, shared between processes.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64};

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

pub const FIELDS: usize = 7;
const BYTES: NonZeroUsize = NonZeroUsize::new(size_of::<Layout>()).unwrap();

#[repr(C)]
pub struct Layout {
    pub format: AtomicU64,
    pub sequence: AtomicU64,
    pub fields: [AtomicU64; FIELDS],
    pub life: AtomicU32,
}

#[derive(Debug)]
pub struct Map(NonNull<Layout>);

// SAFETY: the mapping belongs to no thread, and is only reached through atomics.
unsafe impl Send for Map {}
// SAFETY: as above.
unsafe impl Sync for Map {}

impl Map {
    /// The only writable map that there will ever be of the descriptor returned with it.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file = File::from(memfd_create("quorumd-page", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
        file.set_len(BYTES.get() as u64)?;
        let map = Self::new(&file, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
        let size = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW;
        fcntl(&file, FcntlArg::F_ADD_SEALS(size | SealFlag::F_SEAL_FUTURE_WRITE | SealFlag::F_SEAL_SEAL))?;
        Ok((map, file.into()))
    }

    /// Such a map must see only relaxed loads.
    pub fn read_only(fd: OwnedFd) -> io::Result<Self> {
        let file = File::from(fd);
        // Touching a map beyond the end of its file raises SIGBUS.
        let seals = SealFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GET_SEALS)?);
        if !seals.contains(SealFlag::F_SEAL_SHRINK) || file.metadata()?.len() < BYTES.get() as u64 {
            return Err(io::Error::other("it is too short, or not sealed"));
        }
        Self::new(&file, ProtFlags::PROT_READ)
    }

    fn new(file: &File, protection: ProtFlags) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let start = unsafe { mmap(None, BYTES, protection, MapFlags::MAP_SHARED, file, 0) }?;
        Ok(Self(start.cast()))
    }
}

impl Deref for Map {
    type Target = Layout;

    #[inline]
    fn deref(&self) -> &Layout {
        // SAFETY: it is page-aligned and mapped until drop, and any bits are valid atomics.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.0.cast(), BYTES.get()) };
    }
}
