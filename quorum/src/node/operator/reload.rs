//! `reload`: what this host's file would change, and whether the cluster must be asked.

use crate::RefusalKind::{Invalid, NoQuorum, WouldLoseQuorum};
use crate::host_file::{self, HostFile, Support};
use crate::merge::EditId;
use crate::message::Edit;
use crate::node::outbox::Outbox;
use crate::node::situation::Situation;
use crate::node::view::RingView;
use crate::replica::Replica;
use crate::voter_set::VoterSet;
use crate::{Refusal, Settings, describe};

/// What is left to do once this host has taken the file into use.
pub enum Plan {
    /// Nothing but to tell these changes.
    Done(Vec<String>),
    Submit(Edit),
    /// Without quorum the cluster cannot be changed, but the file's addresses may be the way to get it back.
    AddressesOnly(Refusal),
    /// This ring cannot commit these changes of a corosync.conf, so they wait for a force or for quorum.
    Govern(Vec<String>),
}

pub struct Reload<'a> {
    pub file: &'a HostFile,
    pub dry_run: bool,
    pub by_signal: bool,
    pub witness: bool,
    pub governs: bool,
}

impl Reload<'_> {
    /// A refused file must leave all as it was.
    pub fn plan(self, situation: Situation, view: &RingView, replica: &Replica) -> Result<Plan, Refusal> {
        let (base, file) = (&*self.file.base().settings, self.file.current());
        let changes_to = |voter_set: &VoterSet| describe::changes(&view.rules().voter_set, voter_set);
        if replica.record().is_none() {
            return Ok(Plan::Done(changes_to(&VoterSet::seed(file))));
        }
        let record = view.rules().voter_set.settings();
        if self.governs && !self.witness && !situation.can_commit {
            let edit = Edit::Reload { base: Box::new(record), file: Box::new(file.clone()) };
            let changes = describe::edit(&view.rules().voter_set, file);
            return match view.edited_voter_set(&edit) {
                Err(refusal) if refusal.kind != WouldLoseQuorum => Err(refusal),
                _ if self.dry_run || changes.is_empty() => Ok(Plan::Done(changes)),
                _ if self.by_signal => Ok(Plan::Done(vec!["the file is loaded, and not yet in force".to_owned()])),
                _ => Ok(Plan::Govern(changes)),
            };
        }
        // Corosync's tools know of no record, so their edit wins where a command has changed the same key.
        let imposed = (self.governs && !self.by_signal).then(|| self.file.imposed_on(&record));
        let (base, file) = imposed.as_ref().map_or((base, file), |imposed| (&record, imposed));
        let edit_to = |file: &Settings| Edit::Reload { base: Box::new(base.clone()), file: Box::new(file.clone()) };
        let mut edit = edit_to(file);
        let mut changes = match view.edited_voter_set(&edit) {
            Ok(voter_set) if situation.quorate => changes_to(&voter_set),
            Err(refusal) if situation.quorate || refusal.kind != WouldLoseQuorum => return Err(refusal),
            Ok(_) | Err(_) => {
                return Ok(Plan::AddressesOnly(NoQuorum.because(
                    "this node has no quorum, so the file was not applied to the cluster; only the addresses in it \
                     are in use",
                )));
            }
        };
        if self.witness && !changes.is_empty() {
            return self.plan_on_witness(view);
        }
        let limited = self.by_signal.then(|| host_file::without_removals(file, base, &view.rules().removed));
        if let Some(limited) = limited.filter(|limited| limited != file && !changes.is_empty()) {
            edit = edit_to(&limited);
            // The rest of the edit may need the removal, as when a new node takes over an address.
            changes = view.edited_voter_set(&edit).map(|voter_set| changes_to(&voter_set)).unwrap_or_default();
            if changes.is_empty() {
                return Ok(Plan::Done(vec![
                    "a signal removes a node, or brings a removed one back, once every member's file has that edit; \
                     `quorumctl reload` does so at once"
                        .to_owned(),
                ]));
            }
        }
        if !changes.is_empty() {
            situation.check_changeable()?;
        }
        Ok(if self.dry_run || changes.is_empty() { Plan::Done(changes) } else { Plan::Submit(edit) })
    }

    /// It may have to take its new addresses into use, and a tool may signal every host.
    fn plan_on_witness(&self, view: &RingView) -> Result<Plan, Refusal> {
        let advice = "a witness does not change the cluster; reload the same edit on a full node";
        let own = |settings: &Settings| settings.nodes.get(&view.me()).map(|spec| spec.addresses.clone());
        match self.by_signal || own(self.file.current()) != own(&self.file.base().settings) {
            true => Ok(Plan::Done(vec![advice.to_owned()])),
            false => Err(Invalid.because(advice)),
        }
    }
}

/// Says in the log, once, why an edit that this daemon runs with is not in force.
#[derive(Default)]
pub struct EditNotice {
    told: Vec<EditId>,
}

impl EditNotice {
    pub fn tell(&mut self, file: &HostFile, voter_set: &VoterSet, outbox: &mut Outbox) {
        let is_loaded = |support| matches!(support, Support::Running | Support::Signalled);
        let edits: Vec<EditId> = file.edits().iter().filter(|(_, how)| is_loaded(*how)).map(|(id, _)| *id).collect();
        if edits.iter().any(|edit| !self.told.contains(edit)) {
            outbox.warn(format!(
                "this host's file has an edit that is not in force ({}): it applies when every member has been \
                 restarted with it, or at once by `quorumctl reload`",
                describe::list(describe::edit(
                    voter_set,
                    &file.applied(&voter_set.settings(), |_, how| is_loaded(how))
                ))
            ));
        }
        self.told = edits;
    }
}
