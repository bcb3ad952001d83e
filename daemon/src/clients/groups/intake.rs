//! From the members to the ring: each gets its turn, for as long as the ring has room.

use std::os::fd::AsFd;

use bytes::Bytes;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use quorumd_ipc::group::frame::{Ask, Notice};
use quorumd_ipc::group::{Join, Process};
use quorumd_ipc::{Refusal, RefusalKind};
use totem::{Action, ClientId, Order, Reason};

use super::allowance::Allowance;
use super::reader::{Filled, Front};
use super::state::{MemberKey, State, Welcome};
use super::{Groups, Token};

const TURNS_PER_PASS: usize = 64;

/// What a client with input is waiting for.
pub enum Wait {
    Nothing,
    Send(ClientId),
    Room,
    /// For its own earlier connection, which has closed, to be read to the end.
    KeyInUse(MemberKey),
    /// For it to read the answers that it has.
    Reading(Token),
}

impl Groups {
    pub(super) fn is_over(&self, wait: &Wait, order: &Order) -> bool {
        match wait {
            Wait::Nothing => true,
            Wait::Send(id) => order.may_send(*id),
            Wait::Room => order.has_room(),
            Wait::KeyInUse(key) => !self.by_key.contains_key(key),
            Wait::Reading(token) => self.clients.get(token).is_none_or(|client| !client.blocked),
        }
    }

    pub fn read(&mut self, order: &mut Order) {
        let (mut position, mut served) = (0, Vec::new());
        while served.len() < TURNS_PER_PASS
            && let Some((token, wait)) = self.reading.get(position)
        {
            let live = self.clients.get(token).is_some_and(|client| !client.state.is_closing());
            if live && !self.is_over(wait, order) {
                position += 1;
                continue;
            }
            let token = *token;
            self.reading.remove(position);
            let wait = if live { self.serve(token, order) } else { Ok(None) };
            let wait = wait.unwrap_or_else(|why| {
                self.expel(token, why, order);
                None
            });
            self.clients.entry(token).and_modify(|client| client.reading = wait.is_some());
            served.push(wait.map(|wait| (token, wait)));
        }
        self.reading.extend(served.into_iter().flatten());
    }

    /// One read, and what it brought. `None` if the client has nothing more.
    fn serve(&mut self, token: Token, order: &mut Order) -> Result<Option<Wait>, Refusal> {
        let mut filled = None;
        while let Some(client) = self.clients.get_mut(&token) {
            match client.reader.front()? {
                Front::Unfinished => match filled {
                    None => filled = Some(client.reader.fill(&client.stream)),
                    Some(Filled::End) => self.remove(token, order),
                    Some(Filled::All) if !client.hung_up => break,
                    Some(Filled::All | Filled::Some) => return Ok(Some(Wait::Nothing)),
                },
                Front::Messages(len) => {
                    let id = client.state.sender();
                    let id = id.ok_or_else(|| RefusalKind::Invalid.because("join a group before sending to it"))?;
                    if !order.may_send(id) {
                        return Ok(Some(Wait::Send(id)));
                    }
                    order.submit(id, Action::Send(client.reader.take(len)));
                }
                Front::Ask(Ask::Leave, len) => {
                    client.reader.take(len);
                    self.leave(token, Reason::Leave, order);
                }
                Front::Ask(Ask::Join(_), _) if client.blocked => return Ok(Some(Wait::Reading(token))),
                Front::Ask(Ask::Join(_), _) if !order.has_room() => return Ok(Some(Wait::Room)),
                Front::Ask(Ask::Join(join), len) => {
                    let key = (Bytes::copy_from_slice(&join.name), join.pid);
                    if self.by_key.get(&key).is_some_and(|&holder| holder != token && self.has_hung_up(holder)) {
                        return Ok(Some(Wait::KeyInUse(key)));
                    }
                    self.clients.entry(token).and_modify(|client| drop(client.reader.take(len)));
                    let answer = self.join(token, key, &join, order);
                    self.tell(token, &answer.map_or_else(Notice::Refused, Notice::Accepted));
                    return Ok(Some(Wait::Nothing));
                }
            }
        }
        Ok(None)
    }

    fn has_hung_up(&self, token: Token) -> bool {
        let Some(client) = self.clients.get(&token) else { return true };
        poll(&mut [PollFd::new(client.stream.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
    }

    fn join(&mut self, token: Token, key: MemberKey, join: &Join, order: &mut Order) -> Result<Process, Refusal> {
        join.check()?;
        if order.is_witness() {
            return Err(RefusalKind::Invalid.because("this node is a witness and serves no groups; use another node"));
        }
        if self.by_key.contains_key(&key) {
            let why = format!("process {} on this node is in that group already; join under another pid", join.pid);
            return Err(RefusalKind::Conflict.because(why));
        }
        if self.clients.get(&token).is_some_and(|client| client.state.sender().is_some()) {
            return Err(RefusalKind::Conflict.because("this connection is in a group already; open another"));
        }
        self.detach(token);
        self.full.remove(&token);
        self.last_number += 1;
        let id = ClientId(self.last_number);
        order.submit(id, Action::Join { group: key.0.clone(), pid: join.pid });
        self.members.insert(id, token);
        self.by_key.insert(key.clone(), token);
        self.clients.entry(token).and_modify(|client| {
            client.allowance = Allowance::new(join.may_lag);
            client.state = State::Member { id, key, welcome: Some(Welcome { announce_ring: join.announce_ring }) };
        });
        Ok(Process { node: order.node().get(), pid: join.pid })
    }
}
