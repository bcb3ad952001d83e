//! Who a client is, what it may do, and how much of the server one user may take.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::libc;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::geteuid;
use quorumd_config::Allowed;
use quorumd_ipc::{Refusal, RefusalKind};
use tokio::net::UnixStream;

use crate::clients::level::Level;

const MAX_CLIENTS: u64 = 16_384;
/// Descriptors that clients must leave for the daemon's own files and sockets.
const OWN_FILES: u64 = 128;

/// The credentials that the client had when it connected, from the kernel.
pub struct Peer {
    pub uid: u32,
    pub gids: Vec<u32>,
    /// It is root, or the daemon's own user.
    owner: bool,
}

impl Peer {
    pub fn of(stream: &UnixStream) -> io::Result<Self> {
        let credentials = stream.peer_cred()?;
        let uid = credentials.uid();
        let owner = uid == 0 || uid == geteuid().as_raw();
        let mut gids = if owner { Vec::new() } else { supplementary_groups(stream)? };
        gids.push(credentials.gid());
        Ok(Self { uid, gids, owner })
    }

    pub fn level(&self, allowed: &Allowed) -> Level {
        if self.owner || allowed.admins.include(self.uid, &self.gids) {
            Level::Admin
        } else if allowed.programs.include(self.uid, &self.gids) {
            Level::Program
        } else {
            Level::Guest
        }
    }
}

#[allow(unsafe_code)]
fn supplementary_groups(stream: &UnixStream) -> io::Result<Vec<u32>> {
    let mut gids: Vec<libc::gid_t> = Vec::new();
    loop {
        let mut bytes = size_of_val(gids.as_slice()) as libc::socklen_t;
        // SAFETY: the kernel writes at most `bytes` bytes, which is the size of `gids`.
        let result = unsafe {
            let room = gids.as_mut_ptr().cast();
            libc::getsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERGROUPS, room, &raw mut bytes)
        };
        match Errno::result(result) {
            Ok(_) => return Ok(gids),
            // `bytes` is now the size needed.
            Err(Errno::ERANGE) => gids.resize(bytes as usize / size_of::<libc::gid_t>(), 0),
            Err(error) => return Err(error.into()),
        }
    }
}

pub struct Accounts {
    capacity: u64,
    clients: Cell<u64>,
    /// The clients of each user.
    users: RefCell<HashMap<u32, u64>>,
}

/// One connection's place among the clients.
pub struct Admission<'a> {
    accounts: &'a Accounts,
    uid: u32,
}

impl Accounts {
    /// Raises this process's limit of open files as far as it may.
    pub fn new() -> io::Result<Self> {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        Ok(Self::with_capacity(most.saturating_sub(OWN_FILES).min(MAX_CLIENTS)))
    }

    fn with_capacity(capacity: u64) -> Self {
        Self { capacity, clients: Cell::new(0), users: RefCell::default() }
    }

    /// One user leaves room for the others, and all of them leave room for root.
    pub fn admit(&self, peer: &Peer) -> Result<Admission<'_>, Refusal> {
        let mut users = self.users.borrow_mut();
        let own = users.get(&peer.uid).copied().unwrap_or(0);
        let (for_one, for_all) =
            if peer.owner { (self.capacity, self.capacity) } else { (self.capacity * 3 / 4, self.capacity * 7 / 8) };
        if own >= for_one || self.clients.get() >= for_all {
            let all = self.clients.get();
            return Err(RefusalKind::Busy.because(format!("too many clients: {all}, of which {own} are this user's")));
        }
        users.insert(peer.uid, own + 1);
        self.clients.update(|clients| clients + 1);
        Ok(Admission { accounts: self, uid: peer.uid })
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.accounts.clients.update(|clients| clients - 1);
        let mut users = self.accounts.users.borrow_mut();
        if let Some(others @ 1..) = users.remove(&self.uid).map(|clients| clients - 1) {
            users.insert(self.uid, others);
        }
    }
}

#[cfg(test)]
mod tests {
    use quorumd_config::AllowedIds;

    use super::*;

    fn user(uid: u32, gids: &[u32]) -> Peer {
        Peer { uid, gids: gids.to_vec(), owner: uid == 0 }
    }

    #[test]
    fn a_user_has_the_highest_level_that_names_it_or_a_group_of_its() {
        let admins = AllowedIds { uids: vec![1000], gids: vec![50] };
        let allowed = Allowed { admins, programs: AllowedIds { uids: vec![1001], gids: vec![60] } };
        for (peer, level) in [
            (user(0, &[0]), Level::Admin),
            (user(1000, &[1000]), Level::Admin),
            (user(1001, &[50, 1001]), Level::Admin),
            (user(1001, &[1001]), Level::Program),
            (user(1002, &[60]), Level::Program),
            (user(50, &[0, 1000]), Level::Guest),
        ] {
            assert_eq!(peer.level(&allowed), level, "user {}", peer.uid);
        }
    }

    #[test]
    fn no_user_locks_out_another_or_root() {
        let accounts = Accounts::with_capacity(64);
        let fill = |uid| std::iter::from_fn(|| accounts.admit(&user(uid, &[])).ok()).collect::<Vec<_>>();
        let admitted = [fill(1000), fill(1001), fill(1002), fill(0)];
        assert_eq!(admitted.each_ref().map(Vec::len), [48, 8, 0, 8]);
        drop(admitted);
        assert_eq!(fill(1002).len(), 48);
    }
}
