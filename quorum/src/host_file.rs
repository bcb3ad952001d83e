//! This host's file, and the edits in it that the record lacks.
//!
//! An *edit* is a key in which the file differs from its base. The base is the file as it was last applied, moved up
//! wherever the file has since agreed with the record, so a file that merely lags behind a command has no edit.

use std::sync::Arc;

use minicbor::{Decode, Encode};
use totem::NodeId;

use crate::Settings;
use crate::merge::{self, EditId};

/// A longer edit applies in parts.
const MAX_EDITS_TOLD: usize = 128;
/// The caller reads the file after each change, so more than one is seldom kept.
const MAX_UNCOMPARED: usize = 8;

/// How far a host goes along with one edit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Support {
    /// Its file has said so since it was blank, so it cannot tell an edit from a lag. Or that is a corosync.conf, which
    /// goes along with whatever it says.
    #[n(0)]
    Inherited,
    /// Its file has the edit, but its daemon has not loaded that.
    #[n(1)]
    InFile,
    #[n(2)]
    Running,
    /// It runs with the edit, and a signal asked for it.
    #[n(3)]
    Signalled,
}

/// The edits that every member's file has, and that all run with or one was signalled to apply.
pub fn agreed<'a>(members: impl Iterator<Item = &'a [(EditId, Support)]> + Clone) -> Vec<EditId> {
    let is_agreed = |edit: &EditId| {
        let support = |told: &[(EditId, Support)]| told.iter().find(|(its, _)| its == edit).map(|(_, how)| *how);
        members.clone().map(support).collect::<Option<Vec<_>>>().is_some_and(|all| {
            all.contains(&Support::Signalled) || (all.contains(&Support::Running) && !all.contains(&Support::InFile))
        })
    };
    members.clone().next().into_iter().flatten().map(|(edit, _)| *edit).filter(is_agreed).collect()
}

/// The file as a signal may apply it alone: it removes no node, and brings back none that was removed.
pub fn without_removals(file: &Settings, base: &Settings, removed: &[NodeId]) -> Settings {
    let mut file = file.clone();
    file.nodes.retain(|id, _| base.nodes.contains_key(id) || !removed.contains(id));
    for (id, spec) in &base.nodes {
        file.nodes.entry(*id).or_insert_with(|| spec.clone());
    }
    file
}

/// A base of format 1 did not follow the file, so a removed node that the file still lists would pass for an edit.
pub fn take_removed_as_lag(base: &mut Settings, file: &Settings, removed: &[NodeId]) {
    let lagging = file.nodes.iter().filter(|(id, _)| removed.contains(id));
    base.nodes.extend(lagging.map(|(id, spec)| (*id, spec.clone())));
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Base {
    pub settings: Arc<Settings>,
    /// It was taken from the file of a blank host, and has yet to agree with a record.
    pub inherited: bool,
}

/// Its settings are mostly all the same, and then shared.
pub struct HostFile {
    base: Base,
    /// As loaded at the start, or by the last reload.
    running: Arc<Settings>,
    /// As last read.
    current: Arc<Settings>,
    /// The last committed record's.
    record: Option<Arc<Settings>>,
    /// What records have said since the file was last read.
    uncompared: Vec<Arc<Settings>>,
    governs: bool,
    signalled: Vec<EditId>,
    edits: Vec<(EditId, Support)>,
}

impl HostFile {
    /// `stored` is the base and the record's settings, if this host has a record.
    pub fn new(file: Settings, stored: Option<(Base, Settings)>) -> Self {
        let ((base, record), file) = (stored.unzip(), Arc::new(file));
        let record = record.map(Arc::new);
        let base = base.unwrap_or_else(|| Base { settings: file.clone(), inherited: true });
        let (uncompared, signalled, edits) = Default::default();
        let (running, current) = (file.clone(), file);
        let mut new = Self { base, running, current, record, uncompared, governs: false, signalled, edits };
        new.compare();
        new
    }

    /// For a corosync.conf.
    pub fn govern(&mut self) {
        self.governs = true;
        self.compare();
    }

    pub fn governs(&self) -> bool {
        self.governs
    }

    pub fn running(&self) -> &Settings {
        &self.running
    }

    /// The record's settings with every edit of this file, whatever the cluster has made of those keys meanwhile.
    pub fn imposed_on(&self, record: &Settings) -> Settings {
        merge::apply_edits(&self.current, record, &merge::edits(&self.base.settings, &self.current, record))
    }

    pub fn base(&self) -> &Base {
        &self.base
    }

    pub fn current(&self) -> &Settings {
        &self.current
    }

    pub fn edits(&self) -> &[(EditId, Support)] {
        &self.edits
    }

    /// The record's settings with those of this file's edits that `wanted` picks.
    pub fn applied(&self, record: &Settings, wanted: impl Fn(EditId, Support) -> bool) -> Settings {
        let edits: Vec<EditId> = self.edits.iter().filter(|(id, how)| wanted(*id, *how)).map(|(id, _)| *id).collect();
        merge::apply_edits(&self.current, record, &edits)
    }

    /// The file was read again; `None` if it is unreadable.
    pub fn read(&mut self, file: Option<Settings>) {
        let earlier = std::mem::take(&mut self.uncompared);
        let Some(file) = file.filter(|file| *file != *self.current) else { return };
        for record in &earlier {
            self.base.settings = merge::follow(&self.base.settings, &file, record).into();
        }
        self.current = file.into();
        self.compare();
    }

    /// A reload has loaded the file that was last read.
    pub fn load(&mut self, by_signal: bool) {
        self.running = self.current.clone();
        if let Some(record) = self.record.as_ref().filter(|_| by_signal) {
            self.signalled = merge::edits(&self.base.settings, &self.running, record);
        } else if let Some(record) = self.record.as_ref().filter(|_| self.governs) {
            // Even what only lags is asked for, and so applies if every member's file says the same.
            self.signalled = merge::edits(record, &self.running, record);
        }
        self.compare();
    }

    pub fn record_committed(&mut self, record: Settings) {
        if self.record.as_deref() != Some(&record) {
            self.uncompared.drain(..self.uncompared.len().saturating_sub(MAX_UNCOMPARED - 1));
            self.uncompared.extend(self.record.replace(record.into()));
            self.compare();
        }
    }

    fn compare(&mut self) {
        let Some(record) = &self.record else { return self.base.settings = self.current.clone() };
        if *record == self.current {
            self.base = Base { settings: self.current.clone(), inherited: false };
            (self.record, self.signalled, self.edits) = (Some(self.current.clone()), Vec::new(), Vec::new());
            return;
        }
        self.base.settings = merge::follow(&self.base.settings, &self.current, record).into();
        let mut differences = merge::edits(record, &self.current, record);
        self.base.inherited &= !differences.is_empty();
        let edited = merge::edits(&self.base.settings, &self.current, record);
        let running = merge::edits(record, &self.running, record);
        let open = if self.governs { &differences } else { &edited };
        self.signalled.retain(|edit| open.binary_search(edit).is_ok());
        differences.retain(|edit| self.governs || self.base.inherited || edited.binary_search(edit).is_ok());
        let support = |edit: EditId| match [&running, &edited, &self.signalled].map(|all| all.binary_search(&edit)) {
            [Err(_), ..] => (edit, Support::InFile),
            [Ok(_), Err(_), Err(_)] => (edit, Support::Inherited),
            [Ok(_), Ok(_), Err(_)] => (edit, Support::Running),
            [Ok(_), _, Ok(_)] => (edit, Support::Signalled),
        };
        self.edits = differences.into_iter().take(MAX_EDITS_TOLD).map(support).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{NodeSpec, Options};

    /// Nodes 1, 2, ... with these votes.
    fn file(votes: &[u32]) -> Settings {
        let specs = votes.iter().map(|&votes| NodeSpec { votes, ..NodeSpec::default() });
        Settings {
            options: Options::default(),
            listed: true,
            nodes: (1..).filter_map(NodeId::new).zip(specs).collect(),
        }
    }

    fn host(base: &[u32], now: &[u32], record: &[u32]) -> HostFile {
        HostFile::new(file(now), Some((Base { settings: file(base).into(), inherited: false }, file(record))))
    }

    fn outcome(hosts: &[HostFile], record: &[u32]) -> Settings {
        let agreed = agreed(hosts.iter().map(HostFile::edits));
        hosts[0].applied(&file(record), |edit, _| agreed.contains(&edit))
    }

    #[test]
    fn only_what_every_host_has_edited_applies() {
        let record = &[1, 1];
        assert_eq!(outcome(&[host(record, &[2, 3], record), host(record, &[1, 3], record)], record), file(&[1, 3]));
        assert_eq!(outcome(&[host(record, &[2, 1], record), host(record, &[3, 1], record)], record), file(record));
    }

    #[test]
    fn a_file_that_lags_is_no_vote_for_undoing_a_command() {
        let record = &[1, 1, 1];
        assert_eq!(outcome(&[host(record, &[1, 1], record), host(&[1, 1], &[1, 1], record)], record), file(record));
    }

    #[test]
    fn a_lagging_file_agrees_to_an_edit_of_a_node_that_it_lacked() {
        let (record, new) = (&[1, 1, 1], &[1, 1, 2]);
        assert_eq!(outcome(&[host(record, new, record), host(&[1, 1], new, record)], record), file(new));
    }

    #[test]
    fn an_edit_to_the_entry_of_a_removed_node_does_not_bring_it_back() {
        assert!(host(&[1, 1, 1], &[1, 1, 2], &[1, 1]).edits().is_empty());
    }

    #[test]
    fn a_rebuilt_host_goes_along_with_an_edit_but_makes_none() {
        let rebuilt = || {
            let mut host = HostFile::new(file(&[1, 2]), None);
            host.record_committed(file(&[1, 1]));
            host
        };
        assert_eq!(outcome(&[rebuilt(), host(&[1, 1], &[1, 2], &[1, 1])], &[1, 1]), file(&[1, 2]));
        assert_eq!(outcome(&[rebuilt(), rebuilt()], &[1, 1]), file(&[1, 1]));
    }

    #[test]
    fn an_edit_that_is_only_in_the_file_waits_for_a_signal() {
        let mut hosts = [host(&[1, 1, 1], &[1, 1], &[1, 1, 1]), host(&[1, 1, 1], &[1, 1, 1], &[1, 1, 1])];
        hosts[1].read(Some(file(&[1, 1])));
        assert_eq!(outcome(&hosts, &[1, 1, 1]), file(&[1, 1, 1]));
        hosts[0].load(true);
        assert_eq!(outcome(&hosts, &[1, 1, 1]), file(&[1, 1]));
    }

    #[test]
    fn a_file_that_caught_up_just_before_a_change_lags_after_it() {
        let mut host = host(&[1, 1], &[1, 1], &[1, 1, 1]);
        host.record_committed(file(&[1, 1]));
        host.read(Some(file(&[1, 1, 1])));
        assert_eq!((&*host.base().settings, host.edits()), (&file(&[1, 1, 1]), &[][..]));
    }
}
