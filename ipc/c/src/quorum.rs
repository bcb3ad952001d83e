//! libquorum.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use crate::abi::{Context, Handle, Out, Variant, given, put};
use crate::code::{Code, Result};
use crate::handle::{Instances, Service};
use crate::tracker::{Event, Model, RingId, Tracker};

const QUORUM_SET: u32 = 1;

pub type Notify = extern "C" fn(Handle, u32, u64, u32, *mut u32);
type NotifyNodes = extern "C" fn(Handle, RingId, u32, *const u32, u32, *const u32, u32, *const u32);

#[repr(C)]
struct ModelV0 {
    model: MaybeUninit<u32>,
    quorum: Option<Notify>,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct ModelV1 {
    model: MaybeUninit<u32>,
    quorum: Option<extern "C" fn(Handle, u32, RingId, u32, *const u32)>,
    nodes: Option<NotifyNodes>,
}

enum Callbacks {
    V0(Option<Notify>),
    V1(ModelV1),
}

struct Quorum {
    tracker: Tracker,
    callbacks: Callbacks,
}

static ALL: Instances<Quorum> = Instances::new();

fn initialize(handle: Out<Handle>, callbacks: Callbacks, kind: Out<u32>, context: Context) -> Result {
    let kind = given(kind)?;
    let model = match callbacks {
        Callbacks::V1(ModelV1 { nodes: Some(_), .. }) => Model::QuorumAndNodes,
        _ => Model::QuorumOnly,
    };
    ALL.initialize(handle, context, || Ok(Quorum { tracker: Tracker::open(model)?, callbacks }))?;
    put(Some(kind), QUORUM_SET)
}

impl Service for Quorum {
    fn fd(&self) -> Result<BorrowedFd<'_>> {
        self.tracker.fd()
    }

    fn deliver(&self, handle: Handle) -> Result<bool> {
        let Some(event) = self.tracker.take()? else { return Ok(false) };
        let count = |list: &[u32]| list.len() as u32;
        match (event, &self.callbacks) {
            (Event::Quorum(view), Callbacks::V0(Some(notify))) => {
                let mut members = view.members.clone();
                notify(handle, view.quorate.into(), view.ring.seq, count(&members), members.as_mut_ptr());
            }
            (Event::Quorum(view), Callbacks::V1(ModelV1 { quorum: Some(notify), .. })) => {
                notify(handle, view.quorate.into(), view.ring, count(&view.members), view.members.as_ptr());
            }
            (Event::Nodes { view, joined, left }, Callbacks::V1(ModelV1 { nodes: Some(notify), .. })) => {
                let [all, joined, left] = [&view.members, &joined, &left].map(|list| (count(list), list.as_ptr()));
                notify(handle, view.ring, all.0, all.1, joined.0, joined.1, left.0, left.1);
            }
            _ => {}
        }
        Ok(true)
    }

    fn close(&self) {
        self.tracker.close();
    }
}

export!(
    fn quorum_initialize(handle: Out<Handle>, callbacks: Option<&Option<Notify>>, kind: Out<u32>) -> Result {
        initialize(handle, Callbacks::V0(callbacks.copied().flatten()), kind, 0)
    }

    fn quorum_model_initialize(
        handle: Out<Handle>,
        model: u32,
        data: Variant,
        kind: Out<u32>,
        context: Context,
    ) -> Result {
        let callbacks = match model {
            0 => Callbacks::V0(data.as_struct::<ModelV0>().and_then(|data| data.quorum)),
            1 => data.as_struct().copied().map_or(Callbacks::V0(None), Callbacks::V1),
            _ => return Err(Code::InvalidParam),
        };
        initialize(handle, callbacks, kind, context)
    }

    fn quorum_finalize(handle: Handle) -> Result {
        ALL.finalize(handle)
    }

    fn quorum_fd_get(handle: Handle, fd: Out<i32>) -> Result {
        ALL.fd_get(handle, fd)
    }

    fn quorum_dispatch(handle: Handle, how: u32) -> Result {
        ALL.dispatch(handle, how)
    }

    fn quorum_context_get(handle: Handle, context: Out<Context>) -> Result {
        ALL.context_get(handle, context)
    }

    fn quorum_context_set(handle: Handle, context: Context) -> Result {
        ALL.context_set(handle, context)
    }

    /// A caller that ignores the error of a daemon that has gone still reads "no".
    fn quorum_getquorate(handle: Handle, quorate: Out<i32>) -> Result {
        let answer = ALL.get(handle)?.tracker.is_quorate();
        put(quorate, (answer == Ok(true)).into())?;
        answer.map(drop)
    }

    fn quorum_trackstart(handle: Handle, flags: u32) -> Result {
        ALL.get(handle)?.tracker.start(flags)
    }

    fn quorum_trackstop(handle: Handle) -> Result {
        ALL.get(handle)?.tracker.stop().map(drop)
    }
);
