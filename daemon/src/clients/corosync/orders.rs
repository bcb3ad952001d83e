//! Orders to other daemons: to end, or to read their files again.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::Duration;

use quorumd_ipc::corosync::MAX_REASON;
use serde::{Deserialize, Serialize};
use tokio::task;
use tokio::time::sleep;
use totem::{Member, NodeId};
use tracing::{error, warn};

use crate::clients::answer::line;
use crate::handle::{Command, NodeHandle, Reload};
use crate::observe::log;

/// The exit status of a killed daemon; `EX_UNAVAILABLE` in sysexits.h. The units do not restart on it.
const KILLED: i32 = 69;
/// A daemon that ends cannot acknowledge, so each order is simply sent this often.
const COPIES: usize = 20;
const BETWEEN_COPIES: Duration = Duration::from_millis(100);
const REMEMBERED: usize = 256;

#[derive(Serialize, Deserialize)]
enum Order {
    /// It names one run of the daemon, so that a late copy spares the next.
    Kill { member: Member, reason: String },
    /// The time tells it from the sender's other reloads.
    Reload { at: u64 },
}

pub struct Orders {
    handle: NodeHandle,
    reloads_done: RefCell<VecDeque<(NodeId, u64)>>,
}

impl Orders {
    pub fn new(handle: NodeHandle) -> Self {
        Self { handle, reloads_done: RefCell::default() }
    }

    /// False if there is no such member. Corosync's clients know of no witnesses.
    pub fn kill(&self, id: u32, mut reason: String) -> bool {
        let status = self.handle.status().0;
        let Some(&member) = status.ring.members.iter().find(|it| it.id.get() == id && !it.witness) else {
            return false;
        };
        reason.truncate(reason.floor_char_boundary(MAX_REASON));
        warn!("a corosync client asked to kill the daemon of node {id}: {reason:?}");
        if member.id == status.node_id {
            // The client gets its answer before this task runs.
            task::spawn_local(async move { end(member.id, &reason) });
        } else {
            self.send(vec![member.id], &Order::Kill { member, reason });
        }
        true
    }

    /// The record has what is the cluster's by now. Each host's own part, such as cmap's keys, comes from its own file.
    /// A witness orders nobody.
    pub fn reload_others(&self) {
        if self.handle.is_witness() {
            return;
        }
        let (status, now) = self.handle.status();
        self.send(status.ring.ids().filter(|id| *id != status.node_id).collect(), &Order::Reload { at: now.0 });
    }

    fn send(&self, to: Vec<NodeId>, order: &Order) {
        let (handle, note) = (self.handle.clone(), line(order));
        task::spawn_local(async move {
            for _ in 0..COPIES {
                let _ = handle.send(Command::Note { to: to.clone(), note: note.to_vec() }).await;
                sleep(BETWEEN_COPIES).await;
            }
        });
    }

    pub fn receive(&self, from: NodeId, note: &[u8]) {
        let status = self.handle.status().0;
        let mut done = self.reloads_done.borrow_mut();
        match serde_json::from_slice(note) {
            Ok(Order::Kill { member, reason }) if status.ring.member(status.node_id) == Some(&member) => {
                end(from, &reason)
            }
            // If too many reloads wait, a later copy gets in.
            Ok(Order::Reload { at })
                if !done.contains(&(from, at)) && self.handle.order_reload(Reload::SIGNAL).is_ok() =>
            {
                done.push_front((from, at));
                done.truncate(REMEMBERED);
            }
            _ => {}
        }
    }
}

/// No goodbye: whoever kills a node wants the others to take it for failed, and fence it.
fn end(by: NodeId, reason: &str) -> ! {
    error!("killed by node {by}: {reason:?}");
    log::exit(KILLED)
}
