//! libvotequorum.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use quorumd_ipc::corosync::Ask;

use crate::abi::{Context, Handle, Out, Text, given};
use crate::code::{Code, Result};
use crate::handle::{Instances, Service};
use crate::lock::lock;
use crate::tracker::{Event, Model, RingId, Tracker};

const MEMBER: u32 = 1;
const DEAD: u32 = 2;
const DEVICE_NAME: &[u8] = b"Qdevice";

#[repr(C)]
pub struct Node {
    id: u32,
    state: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Callbacks {
    quorum: Option<extern "C" fn(Handle, u64, u32, u32, *mut Node)>,
    expected_votes: Option<extern "C" fn(Handle, u64, u32)>,
    nodes: Option<extern "C" fn(Handle, u64, RingId, u32, *mut u32)>,
}

#[repr(C)]
pub struct Info {
    pub node_id: u32,
    pub node_state: u32,
    pub node_votes: u32,
    pub node_expected_votes: u32,
    pub highest_expected: u32,
    pub total_votes: u32,
    pub quorum: u32,
    pub flags: u32,
    pub qdevice_votes: u32,
    pub qdevice_name: [u8; 255],
}

impl Info {
    const EMPTY: Self = Self {
        node_id: 0,
        node_state: 0,
        node_votes: 0,
        node_expected_votes: 0,
        highest_expected: 0,
        total_votes: 0,
        quorum: 0,
        flags: 0,
        qdevice_votes: 0,
        qdevice_name: [0; _],
    };
}

struct Votequorum {
    tracker: Tracker,
    callbacks: Callbacks,
    /// From `trackstart`, for the callbacks.
    tracking_context: AtomicU64,
}

static ALL: Instances<Votequorum> = Instances::new();

impl Service for Votequorum {
    fn fd(&self) -> Result<BorrowedFd<'_>> {
        self.tracker.fd()
    }

    fn deliver(&self, handle: Handle) -> Result<bool> {
        let Some(event) = self.tracker.take()? else { return Ok(false) };
        let context = self.tracking_context.load(Relaxed);
        match (event, self.callbacks) {
            (Event::Quorum(view), Callbacks { quorum: Some(notify), .. }) => {
                let members = view.members.iter().map(|&id| Node { id, state: MEMBER });
                let mut nodes: Vec<_> = members.chain(view.absent.iter().map(|&id| Node { id, state: DEAD })).collect();
                nodes.sort_by_key(|node| node.id);
                notify(handle, context, view.quorate.into(), nodes.len() as u32, nodes.as_mut_ptr());
            }
            (Event::Nodes { view, .. }, Callbacks { nodes: Some(notify), .. }) => {
                let mut members = view.members.clone();
                notify(handle, context, view.ring, members.len() as u32, members.as_mut_ptr());
            }
            (Event::ExpectedVotes(votes), Callbacks { expected_votes: Some(notify), .. }) => {
                notify(handle, context, votes)
            }
            _ => {}
        }
        Ok(true)
    }

    fn close(&self) {
        self.tracker.close();
    }
}

/// A witness does a quorum device's job.
fn no_qdevice(handle: Handle) -> Result {
    ALL.get(handle).and(Err(Code::NotSupported))
}

export!(
    fn votequorum_initialize(handle: Out<Handle>, callbacks: Option<&Callbacks>) -> Result {
        let callbacks = callbacks.copied().unwrap_or_default();
        ALL.initialize(handle, 0, || {
            Ok(Votequorum { tracker: Tracker::open(Model::Votequorum)?, callbacks, tracking_context: 0.into() })
        })
    }

    fn votequorum_finalize(handle: Handle) -> Result {
        ALL.finalize(handle)
    }

    fn votequorum_fd_get(handle: Handle, fd: Out<i32>) -> Result {
        ALL.fd_get(handle, fd)
    }

    fn votequorum_dispatch(handle: Handle, how: u32) -> Result {
        ALL.dispatch(handle, how)
    }

    fn votequorum_context_get(handle: Handle, context: Out<Context>) -> Result {
        ALL.context_get(handle, context)
    }

    fn votequorum_context_set(handle: Handle, context: Context) -> Result {
        ALL.context_set(handle, context)
    }

    fn votequorum_getinfo(handle: Handle, node: u32, info: Out<Info>) -> Result {
        // corosync-quorumtool prints it even when the call fails.
        let info = info.map(|info| info.write(Info::EMPTY));
        let tracker = &ALL.get(handle)?.tracker;
        let (node_id, facts) = tracker.daemon.node(node)?;
        let votes_with_device = facts.member && facts.device.is_some_and(|device| device.present);
        let flags_from_bit_0 = [
            facts.two_node,
            tracker.is_quorate()?,
            facts.wait_for_all,
            facts.last_man_standing,
            facts.auto_tie_breaker,
            facts.allow_downscale,
            // The device is registered, is alive, and casts its vote.
            facts.device.is_some(),
            votes_with_device,
            votes_with_device,
        ];
        let mut qdevice_name = [0; _];
        if facts.device.is_some() {
            qdevice_name[..DEVICE_NAME.len()].copy_from_slice(DEVICE_NAME);
        }
        *given(info)? = Info {
            node_id,
            node_state: if facts.member { MEMBER } else { DEAD },
            node_votes: facts.votes,
            node_expected_votes: facts.expected_votes,
            highest_expected: facts.expected_votes,
            total_votes: facts.total_votes,
            quorum: facts.quorum,
            flags: flags_from_bit_0.into_iter().rev().fold(0, |flags, set| flags << 1 | u32::from(set)),
            qdevice_votes: facts.device.map_or(0, |device| device.votes),
            qdevice_name,
        };
        Ok(())
    }

    fn votequorum_setexpected(handle: Handle, votes: u32) -> Result {
        ALL.get(handle)?.tracker.daemon.ask(Ask::ExpectedVotes { votes })
    }

    fn votequorum_setvotes(handle: Handle, node: u32, votes: u32) -> Result {
        let daemon = &ALL.get(handle)?.tracker.daemon;
        let (id, _) =
            daemon.node(node).map_err(|code| if code == Code::NotExist { Code::NameNotFound } else { code })?;
        lock(&daemon.client).set_votes(id.into(), votes)?;
        Ok(())
    }

    fn votequorum_trackstart(handle: Handle, context: u64, flags: u32) -> Result {
        let this = ALL.get(handle)?;
        this.tracking_context.store(context, Relaxed);
        this.tracker.start(flags)
    }

    fn votequorum_trackstop(handle: Handle) -> Result {
        ALL.get(handle)?.tracker.stop()?.then_some(()).ok_or(Code::NotExist)
    }

    fn votequorum_qdevice_register(handle: Handle, _name: Text) -> Result {
        no_qdevice(handle)
    }

    fn votequorum_qdevice_unregister(handle: Handle, _name: Text) -> Result {
        no_qdevice(handle)
    }

    fn votequorum_qdevice_update(handle: Handle, _old: Text, _new: Text) -> Result {
        no_qdevice(handle)
    }

    fn votequorum_qdevice_poll(handle: Handle, _name: Text, _cast_vote: u32, _ring: RingId) -> Result {
        no_qdevice(handle)
    }

    fn votequorum_qdevice_master_wins(handle: Handle, _name: Text, _allow: u32) -> Result {
        no_qdevice(handle)
    }
);
