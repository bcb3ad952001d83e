//! What a client may do.

use quorumd_ipc::corosync::{Ask, Call, Topic};
use quorumd_ipc::{Refusal, RefusalKind, Request};

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Sees the state.
    Guest,
    /// Uses attributes, groups and holds.
    Program,
    /// Changes the cluster.
    Admin,
}

impl Level {
    /// It matches without `_`, so that no new request goes unjudged.
    pub fn needed_for(request: &Request) -> Self {
        use Request::*;
        match request {
            Status | Watch | Page | Report | Groups | History { .. } | OkToStop { .. } => Self::Guest,
            // A holder that has lost its rights must still be able to say that it has stopped.
            Release => Self::Guest,
            AttrGet { .. } | AttrList { .. } | AttrWatch { .. } | AttrSet { .. } | AttrDel { .. } => Self::Program,
            Group | Hold { .. } | Corosync { call: Call::Listen | Call::OtherEnd | Call::Introduce { .. } } => {
                Self::Program
            }
            Corosync { call: Call::Ask(ask) } => Self::needed_to_ask(ask),
            Add { .. } | Remove { .. } | Votes { .. } | ExpectedVotes { .. } | Reload { .. } => Self::Admin,
            Leave | CancelLeave | StepDown | Unblock | Found | RotateKey { .. } => Self::Admin,
        }
    }

    fn needed_to_ask(ask: &Ask) -> Self {
        use Ask::*;
        match ask {
            Hello | Get { .. } | Keys { .. } | Node { .. } | Seen | AwaitGroups => Self::Program,
            Subscribe { topic: None | Some(Topic::Keys(_)), .. } => Self::Program,
            // A cmap key can admit a user.
            Set { .. } | Delete { .. } | Step { .. } => Self::Admin,
            Subscribe { topic: Some(Topic::Shutdown), .. } | Shutdown { .. } | Vote { .. } => Self::Admin,
            ExpectedVotes { .. } | Kill { .. } | Reload => Self::Admin,
        }
    }

    pub fn check(self, needed: Self, uid: u32) -> Result<(), Refusal> {
        let (may, keys) = match (self, needed) {
            _ if self >= needed => return Ok(()),
            (Self::Guest, Self::Program) => ("may only see the state", "`program_users` or `program_groups`"),
            _ => ("may not change the cluster", "`users` or `groups`"),
        };
        let advice = format!("run this as root, or add it to {keys} under [access] in the config");
        Err(RefusalKind::Denied.because(format!("permission denied: user {uid} {may}; {advice}")))
    }
}

#[cfg(test)]
mod tests {
    use quorumd_ipc::corosync::Map;

    use super::*;

    #[test]
    fn a_program_reads_through_corosyncs_libraries_but_cannot_admit_itself() {
        let may =
            |level: Level, ask| level.check(Level::needed_for(&Request::Corosync { call: Call::Ask(ask) }), 7).is_ok();
        let (key, value) = (String::from("uidgid.uid.7"), 1u8.into());
        assert!(may(Level::Program, Ask::Get { map: Map::Main, key: key.clone() }) && !may(Level::Guest, Ask::Hello));
        assert!(!may(Level::Program, Ask::Set { key, value }));
        assert!(!may(Level::Program, Ask::Kill { id: 1, reason: String::new() }));
    }
}
