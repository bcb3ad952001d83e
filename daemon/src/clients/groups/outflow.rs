//! From the ring to the members. One that falls behind makes its group's senders wait, on every node, while other groups
//! go on. One that then stops reading is disconnected.

use std::time::Duration;

use bytes::Bytes;
use nix::sys::epoll::{EpollEvent, EpollFlags};
use quorumd_ipc::RefusalKind;
use quorumd_ipc::group::Reason as Why;
use quorumd_ipc::group::frame::{self, Notice};
use totem::{Action, BootTime, Delivery, GroupEvent, Order, Reason};

use super::allowance;
use super::queue::Queue;
use super::state::{State, Welcome};
use super::{Groups, INPUT, Token, process, processes, ring_notice};

/// What was under way when the senders were told to wait may take it this far.
const MAX_BEHIND: usize = 1 << 30;
/// A smaller batch is copied, so that it does not keep a whole block of the log alive.
const WORTH_SHARING: usize = 4 << 10;
const BYTES_PER_PASS: usize = 2 << 20;
/// A write costs about as much as copying this many bytes.
const WRITE_COST: usize = 16 << 10;

impl Groups {
    pub fn deliver(&mut self, now: BootTime, order: &mut Order) {
        let timeout = order.timeout();
        while let Some(delivery) = order.poll_delivery() {
            self.hand_out(delivery);
        }
        if now >= self.check_at {
            self.check_at = BootTime::NEVER;
            self.expel_stalled(now, timeout, order);
        }
        let mut spent = 0;
        while spent < BYTES_PER_PASS
            && let Some(token) = self.writing.pop_front()
        {
            self.clients.entry(token).and_modify(|client| client.writing = false);
            spent += WRITE_COST + self.write(now, token, order);
        }
        if !self.full.is_empty() {
            self.check_at = self.check_at.min(now + allowance::check_gap(timeout));
        }
    }

    fn hand_out(&mut self, Delivery { to, event }: Delivery) {
        let notice = |notice: &Notice| vec![Bytes::from(frame::json(notice))];
        let frames = match &event {
            GroupEvent::Batch { from, parts } => {
                let mut head = frame::sender(process(*from)).as_flattened().to_vec();
                let small = parts.iter().map(Bytes::len).sum::<usize>() < WORTH_SHARING;
                let (copied, shared) = parts.split_at(if small { parts.len() } else { 0 });
                copied.iter().for_each(|part| head.extend_from_slice(part));
                std::iter::once(head.into()).chain(shared.iter().cloned()).collect()
            }
            GroupEvent::Change { reason, changed, .. } => {
                notice(&Notice::Change { reason: why(*reason), changed: processes(changed) })
            }
            GroupEvent::Ring(ring) => notice(&ring_notice(ring)),
        };
        for id in to.iter() {
            let Some(&token) = self.members.get(id) else { continue };
            if !self.welcome(token, &event) {
                self.enqueue(token, &frames);
            }
        }
    }

    /// A member's first delivery is its own join, and it needs to be told of all the others.
    fn welcome(&mut self, token: Token, event: &GroupEvent) -> bool {
        let GroupEvent::Change { members, ring, .. } = event else { return false };
        let Some(Welcome { announce_ring }) =
            self.clients.get_mut(&token).and_then(|client| client.state.take_welcome())
        else {
            return false;
        };
        self.tell(token, &Notice::Joined(processes(members)));
        if announce_ring {
            self.tell(token, &ring_notice(ring));
        }
        true
    }

    pub(super) fn enqueue(&mut self, token: Token, frames: &[Bytes]) {
        let Some(client) = self.clients.get_mut(&token) else { return };
        client.queue.push(frames);
        let size = client.queue.size();
        if !client.blocked || size > MAX_BEHIND || client.allowance.is_exceeded(size) && !self.full.contains(&token) {
            self.schedule_write(token);
        }
    }

    pub(super) fn schedule_write(&mut self, token: Token) {
        if self.clients.get_mut(&token).is_some_and(|client| !std::mem::replace(&mut client.writing, true)) {
            self.writing.push_back(token);
        }
    }

    /// Writes once, and acts on how far behind the client is then. Returns the bytes written.
    fn write(&mut self, now: BootTime, token: Token, order: &mut Order) -> usize {
        let Some(client) = self.clients.get_mut(&token) else { return 0 };
        let (written, blocked) = client.queue.write(now, &client.stream).unwrap_or_else(|_| {
            // It has gone, but what it sent before is still to be read and delivered.
            client.queue = Queue::default();
            (0, false)
        });
        if std::mem::replace(&mut client.blocked, blocked) != blocked {
            // Asking for room all the time would wake this thread at each of the client's reads.
            let flags = if blocked { INPUT | EpollFlags::EPOLLOUT } else { INPUT };
            let _ = self.epoll.modify(&client.stream, &mut EpollEvent::new(flags, token));
        }
        let (size, joined) = (client.queue.size(), client.state.sender());
        if client.state.is_closing() && client.queue.is_empty() {
            self.remove(token, order);
        } else if size > MAX_BEHIND {
            self.expel_slow(token, &format!("it fell {} MiB behind its group", size >> 20), order);
        } else {
            let (closing, more) = (client.state.is_closing(), !blocked && !client.queue.is_empty());
            let stuck_for = client.queue.stuck_since.map_or(Duration::ZERO, |since| now - since);
            client.allowance.adjust(size, stuck_for, order.timeout());
            let is_full = client.allowance.is_exceeded(size);
            let changed = match is_full {
                true => !closing && self.full.insert(token),
                false => client.allowance.has_room_again(size) && self.full.remove(&token),
            };
            if let Some(id) = joined.filter(|_| changed) {
                order.submit(id, Action::Full(is_full));
            }
            if more {
                self.schedule_write(token);
            }
        }
        written
    }

    fn expel_stalled(&mut self, now: BootTime, timeout: Duration, order: &mut Order) {
        for token in self.full.clone() {
            // The socket reports room only when it is mostly empty, so a slow reader shows only by trying.
            self.write(now, token, order);
            let holds_back = self.clients.get(&token).filter(|_| self.full.contains(&token));
            let since = holds_back.and_then(|client| client.queue.stuck_since);
            if let Some(stalled) = since.map(|since| now - since).filter(|stalled| *stalled >= timeout * 7 / 8) {
                let cause = format!("it read nothing for {} ms while its group waited for it", stalled.as_millis());
                self.expel_slow(token, &cause, order);
            }
        }
    }

    fn expel_slow(&mut self, token: Token, cause: &str, order: &mut Order) {
        if let Some(State::Member { key: (group, pid), .. }) = self.clients.get(&token).map(|client| &client.state) {
            tracing::warn!("disconnecting process {pid} from group \"{}\": {cause}", group.escape_ascii());
        }
        let why = format!("this member was disconnected, as {cause}; it must keep receiving, its own messages too");
        self.expel(token, RefusalKind::TooSlow.because(why), order);
    }
}

fn why(reason: Reason) -> Why {
    match reason {
        Reason::Join => Why::Join,
        Reason::Leave => Why::Leave,
        Reason::ProcessDown => Why::ProcessDown,
        Reason::NodeDown => Why::NodeDown,
        Reason::NodeUp => Why::NodeUp,
    }
}
