//! Names all that an import leaves behind, and why. It never shows a value: one may be a key.

use std::collections::{BTreeMap, BTreeSet};

use super::syntax::Conf;
use crate::diagnostic::Problem;

/// How many names one note holds, so that none is cut short.
const NAMES_PER_NOTE: usize = 7;

/// Why keys are dropped, by how their paths begin. The first match counts.
const REASONS: &[(&[&str], &str)] = &[
    (
        &["totem.crypto_", "totem.secauth", "totem.key"],
        "quorumd seals every packet, and so always needs a key file, the same on each host",
    ),
    (&["totem.token_coefficient"], "`token_timeout` is the same at every cluster size"),
    (
        &["totem.link_mode", "totem.rrp_", "totem.interface.knet_link_priority"],
        "tokens use every link that the nodes have, and messages the working one with the highest priority",
    ),
    (&["totem.interface.bindnetaddr"], "each host uses its addresses in the node list"),
    (&["totem.interface.mcastaddr"], "only link 0 of the multicast transport has a group"),
    (&["totem.interface.broadcast"], "use multicast, or unicast with a node list"),
    (&["totem.ip_version"], "each address has its own family"),
    (&["totem.config_version"], "the cluster keeps its own record, which a stale file cannot undo"),
    (&["totem.cluster_uuid"], "TOML has no such key; a daemon that reads corosync.conf itself does heed it"),
    (&["quorum.device"], "a witness is a plain voter, with no algorithm, heuristics or certificates"),
    (&["logging"], "quorumd logs to the journal, or to standard error"),
    (&["service"], "start Pacemaker and other services from their own units"),
    (&["totem."], "quorumd has no such setting, and derives its timers from `token_timeout`"),
];
const NO_REASON: &str = "quorumd has no such setting; check the spelling if it matters";

pub fn notes(conf: &Conf) -> Vec<Problem> {
    let mut by_reason: BTreeMap<usize, BTreeSet<&str>> = BTreeMap::new();
    for entry in conf.entries.iter().filter(|entry| !entry.is_carried() && entry.path != "totem.version") {
        let reason = REASONS.iter().position(|(starts, _)| starts.iter().any(|start| entry.path.starts_with(start)));
        by_reason.entry(reason.unwrap_or(REASONS.len())).or_default().insert(&entry.path);
    }
    let mut notes = Vec::new();
    for (reason, paths) in by_reason {
        let reason = REASONS.get(reason).map_or(NO_REASON, |(_, reason)| reason);
        for some in Vec::from_iter(paths).chunks(NAMES_PER_NOTE) {
            notes.push(Problem::new(format!("not carried over: {}", some.join(", ")), reason));
        }
    }
    notes
}
