//! libcpg.

pub mod listing;
mod membership;

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::process;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};

use quorumd_ipc::corosync;
use quorumd_ipc::group::{Event, MAX_MESSAGE, MAX_NAME, Process, Reason};

use crate::abi::{Aligned, Context, Handle, Items, Out, Variant, at_exit, given, guard, put, set_by_caller};
use crate::code::{Code, Result};
use crate::daemon::Daemon;
use crate::handle::{Instances, Service};
use crate::lock::{is_held_by_this_thread, lock};
use crate::tracker::RingId;
use membership::GroupMembership;

const MODEL_V1: u32 = 1;
const DELIVER_INITIAL_TOTEM_CONF: u32 = 1;
const TYPE_SAFE: u32 = 3;
/// What corosync gives to messages, and so what clients' casts rely on.
const ALIGNMENT: usize = 8;
const FLUSH_PATIENCE: Duration = Duration::from_secs(10);
/// A lock that an interrupted call holds never comes free.
const INTERRUPTED_FLUSH_PATIENCE: Duration = Duration::from_millis(100);

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Name {
    length: u32,
    /// Callers set only the first `length`.
    value: [MaybeUninit<u8>; MAX_NAME],
}

impl Name {
    pub fn new(name: &[u8]) -> Self {
        let value = std::array::from_fn(|index| MaybeUninit::new(name.get(index).copied().unwrap_or(0)));
        Self { length: name.len() as u32, value }
    }

    fn bytes(&self) -> Result<&[u8]> {
        self.value.get(..self.length as usize).map(set_by_caller).ok_or(Code::NameTooLong)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub node: u32,
    pub pid: u32,
    pub reason: u32,
}

impl Address {
    fn new(Process { node, pid }: Process, reason: Option<Reason>) -> Self {
        let reason = reason.map_or(0, |reason| match reason {
            Reason::Join => 1,
            Reason::Leave => 2,
            Reason::NodeDown => 3,
            Reason::NodeUp => 4,
            Reason::ProcessDown => 5,
        });
        Self { node, pid, reason }
    }
}

pub type OnChange = extern "C" fn(Handle, &Name, *const Address, usize, *const Address, usize, *const Address, usize);

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Callbacks {
    pub message: Option<extern "C" fn(Handle, &Name, u32, u32, *mut u8, usize)>,
    pub change: Option<OnChange>,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct ModelV1 {
    model: MaybeUninit<u32>,
    callbacks: Callbacks,
    ring: Option<extern "C" fn(Handle, RingId, u32, *const u32)>,
    flags: u32,
}

impl ModelV1 {
    fn new(callbacks: Callbacks) -> Self {
        Self { model: MaybeUninit::new(MODEL_V1), callbacks, ring: None, flags: 0 }
    }
}

/// `struct iovec`.
#[repr(C)]
pub struct Part<'a> {
    pub base: Items<'a, u8>,
    pub len: usize,
}

struct Cpg {
    membership: GroupMembership,
    /// Keeps this handle in the stats map.
    _daemon: Daemon,
    model: ModelV1,
    /// From `cpg_zcb_alloc`, by address.
    buffers: Mutex<BTreeMap<usize, Aligned>>,
}

static ALL: Instances<Cpg> = Instances::new();
/// The process that last made a handle.
static INITIALIZED_BY: AtomicU32 = AtomicU32::new(0);

impl Service for Cpg {
    fn fd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.membership.as_fd())
    }

    fn deliver(&self, handle: Handle) -> Result<bool> {
        let Some((name, event)) = self.membership.next()? else { return Ok(false) };
        match (event, self.model.callbacks, self.model.ring) {
            (Event::Message { from, mut data }, Callbacks { message: Some(notify), .. }, _) => {
                let mut copy = (!data.as_ptr().addr().is_multiple_of(ALIGNMENT)).then(|| Aligned::copy_of(&data));
                let data = copy.as_mut().map_or(&mut data[..], Aligned::bytes);
                notify(handle, &name, from.node, from.pid, data.as_mut_ptr(), data.len());
            }
            (Event::Change { members, left, joined }, Callbacks { change: Some(notify), .. }, _) => {
                let all: Vec<_> = members.into_iter().map(|process| Address::new(process, None)).collect();
                let [left, joined] = [left, joined].map(|list| {
                    Vec::from_iter(list.into_iter().map(|(process, reason)| Address::new(process, Some(reason))))
                });
                notify(
                    handle,
                    &name,
                    all.as_ptr(),
                    all.len(),
                    left.as_ptr(),
                    left.len(),
                    joined.as_ptr(),
                    joined.len(),
                );
            }
            (Event::Ring { seq, representative, members }, _, Some(notify)) => {
                notify(handle, RingId { node: representative, seq }, members.len() as u32, members.as_ptr());
            }
            _ => {}
        }
        Ok(true)
    }

    fn close(&self) {
        self.membership.close();
    }
}

/// Programs send and exit without finalizing, and corosync would have had their messages by then. They may do so from
/// a signal handler, which may have interrupted `malloc` or this library.
extern "C" fn flush_all() {
    let patience = if is_held_by_this_thread() { INTERRUPTED_FLUSH_PATIENCE } else { FLUSH_PATIENCE };
    guard(|| {
        // A forked child may have inherited the lock while it was held, and has no use for it unless it initialized.
        if INITIALIZED_BY.load(Relaxed) == process::id() {
            let all = ALL.items_before(Instant::now() + patience).ok_or(Code::Busy)?;
            let own = all.values().filter(|cpg| !cpg.is_inherited());
            own.for_each(|cpg| cpg.membership.flush_at_exit(Instant::now() + patience));
        }
        Ok(())
    });
}

fn initialize(handle: Out<Handle>, model: ModelV1, context: Context) -> Result {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| at_exit(flush_all));
    INITIALIZED_BY.store(process::id(), Relaxed);
    ALL.initialize(handle, context, || {
        Ok(Cpg {
            _daemon: Daemon::greet(corosync::Service::Cpg)?,
            membership: GroupMembership::open()?,
            model,
            buffers: Mutex::default(),
        })
    })
}

/// As in corosync, every guarantee is served by agreed order.
fn send(handle: Handle, guarantee: u32, parts: &[&[u8]]) -> Result {
    let cpg = ALL.get(handle)?;
    if guarantee > TYPE_SAFE { Err(Code::InvalidParam) } else { cpg.membership.send(parts) }
}

export!(
    fn cpg_initialize(handle: Out<Handle>, callbacks: Option<&Callbacks>) -> Result {
        initialize(handle, ModelV1::new(callbacks.copied().unwrap_or_default()), 0)
    }

    fn cpg_model_initialize(handle: Out<Handle>, model: u32, data: Variant, context: Context) -> Result {
        if model != MODEL_V1 {
            return Err(Code::InvalidParam);
        }
        let model = data.as_struct().copied().unwrap_or(ModelV1::new(Callbacks::default()));
        if model.flags > DELIVER_INITIAL_TOTEM_CONF {
            Err(Code::InvalidParam)
        } else {
            initialize(handle, model, context)
        }
    }

    fn cpg_finalize(handle: Handle) -> Result {
        listing::forget_iterators(handle);
        ALL.finalize(handle)
    }

    fn cpg_fd_get(handle: Handle, fd: Out<i32>) -> Result {
        ALL.fd_get(handle, fd)
    }

    fn cpg_dispatch(handle: Handle, how: u32) -> Result {
        ALL.dispatch(handle, how)
    }

    fn cpg_context_get(handle: Handle, context: Out<Context>) -> Result {
        ALL.context_get(handle, context)
    }

    fn cpg_context_set(handle: Handle, context: Context) -> Result {
        ALL.context_set(handle, context)
    }

    fn cpg_local_get(handle: Handle, node: Out<u32>) -> Result {
        put(node, ALL.get(handle)?.membership.node()?)
    }

    fn cpg_max_atomic_msgsize_get(handle: Handle, size: Out<u32>) -> Result {
        ALL.get(handle).and_then(|_| put(size, MAX_MESSAGE as u32))
    }

    fn cpg_flow_control_state_get(handle: Handle, pushing_back: Out<u32>) -> Result {
        put(pushing_back, ALL.get(handle)?.membership.is_full().into())
    }

    fn cpg_join(handle: Handle, group: Option<&Name>) -> Result {
        let cpg = ALL.get(handle)?;
        cpg.membership.join(given(group)?.bytes()?, cpg.model.flags & DELIVER_INITIAL_TOTEM_CONF != 0)
    }

    /// A handle is in one group at most, so the name says nothing.
    fn cpg_leave(handle: Handle, _group: Option<&Name>) -> Result {
        ALL.get(handle)?.membership.leave()
    }

    fn cpg_mcast_joined(handle: Handle, guarantee: u32, parts: Items<Part>, count: u32) -> Result {
        match parts.take(count as usize)? {
            [only] => send(handle, guarantee, &[only.base.take(only.len)?]),
            parts => {
                send(handle, guarantee, &parts.iter().map(|part| part.base.take(part.len)).collect::<Result<Vec<_>>>()?)
            }
        }
    }

    fn cpg_zcb_alloc(handle: Handle, size: usize, address: Out<*mut u8>) -> Result {
        let (cpg, address) = (ALL.get(handle)?, given(address)?);
        let mut buffer = (size <= MAX_MESSAGE).then(|| Aligned::zeroed(size)).ok_or(Code::TooBig)?;
        let start = *address.write(buffer.bytes().as_mut_ptr());
        lock(&cpg.buffers).insert(start.addr(), buffer);
        Ok(())
    }

    fn cpg_zcb_free(handle: Handle, buffer: Items<u8>) -> Result {
        given(lock(&ALL.get(handle)?.buffers).remove(&buffer.address())).map(drop)
    }

    fn cpg_zcb_mcast_joined(handle: Handle, guarantee: u32, message: Items<u8>, len: usize) -> Result {
        send(handle, guarantee, &[message.take(len)?])
    }
);
