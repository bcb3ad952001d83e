//! Who, besides root and the daemon's user, may do more than see the state.

use std::path::Path;

use nix::unistd::{Group, User};

use super::diagnostic::{Diagnostic, Problem};

/// Names or numbers, as written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Access {
    pub users: Vec<String>,
    pub groups: Vec<String>,
    pub program_users: Vec<String>,
    pub program_groups: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AllowedIds {
    pub uids: Vec<u32>,
    pub gids: Vec<u32>,
}

impl AllowedIds {
    pub fn include(&self, uid: u32, gids: &[u32]) -> bool {
        self.uids.contains(&uid) || gids.iter().any(|gid| self.gids.contains(gid))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allowed {
    /// They may do everything.
    pub admins: AllowedIds,
    /// They may use attributes, groups and holds.
    pub programs: AllowedIds,
}

impl Access {
    pub(super) fn resolve(&self, file: &Path) -> (Allowed, Vec<Diagnostic>) {
        let mut warnings = Vec::new();
        let mut resolve = |names: &[String], kind: &str, look_up: fn(&str) -> Option<u32>| {
            let ids = names.iter().filter_map(|name| {
                name.parse().ok().or_else(|| look_up(name)).or_else(|| {
                    let message = format!("this host has no {kind} {name:?}, so it gains no access");
                    let help = format!("create the {kind} and reload, or remove it from [access]");
                    warnings.push(Problem::new(message, help).warning_in(file));
                    None
                })
            });
            ids.collect()
        };
        let mut level = |users, groups| AllowedIds {
            uids: resolve(users, "user", |name| Some(User::from_name(name).ok()??.uid.as_raw())),
            gids: resolve(groups, "group", |name| Some(Group::from_name(name).ok()??.gid.as_raw())),
        };
        let admins = level(&self.users, &self.groups);
        let programs = level(&self.program_users, &self.program_groups);
        (Allowed { admins, programs }, warnings)
    }
}
