//! `reload`: what this host's file would change, and whether the cluster must be asked.

use crate::RefusalKind::{NoQuorum, WouldLoseQuorum};
use crate::message::Edit;
use crate::node::situation::Situation;
use crate::node::view::RingView;
use crate::replica::Replica;
use crate::roll::Roll;
use crate::{Refusal, Settings, describe};

/// What is left to do once this host has taken the file into use.
pub enum Plan {
    /// Nothing but to tell these changes.
    Done(Vec<String>),
    Submit(Edit),
    /// Without quorum the cluster cannot be changed, but the file's addresses may be the way to get it back.
    AddressesOnly(Refusal),
}

pub struct Reload<'a> {
    /// The file as it was last applied.
    pub base: &'a Settings,
    pub file: &'a Settings,
    pub dry_run: bool,
    pub by_signal: bool,
}

impl Reload<'_> {
    /// A refused file must leave all as it was.
    pub fn plan(self, situation: Situation, view: &RingView, replica: &Replica) -> Result<Plan, Refusal> {
        let Self { base, file, dry_run, by_signal } = self;
        let changes_to = |roll: &Roll| describe::changes(&view.rules().roll, roll);
        if replica.record().is_none() {
            return Ok(Plan::Done(changes_to(&Roll::seed(file))));
        }
        let edit = Edit::Reload { base: Box::new(base.clone()), file: Box::new(file.clone()), by_signal };
        let changes = match view.edited_roll(&edit) {
            Ok(roll) if situation.quorate => changes_to(&roll),
            Err(refusal) if situation.quorate || refusal.kind != WouldLoseQuorum => return Err(refusal),
            Ok(_) | Err(_) => {
                return Ok(Plan::AddressesOnly(NoQuorum.because(
                    "this node has no quorum, so the file was not applied to the cluster; only the addresses in it \
                     are in use",
                )));
            }
        };
        if !changes.is_empty() {
            situation.check_changeable()?;
        }
        Ok(if dry_run || changes.is_empty() { Plan::Done(changes) } else { Plan::Submit(edit) })
    }
}
