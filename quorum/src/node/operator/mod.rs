//! Operators' requests that are more than one change to the record.

pub mod force;
pub mod leave;
pub mod reload;
pub mod step_down;

use totem::NodeId;

use crate::RefusalKind::InProgress;
use crate::electorate::Electorate;
use crate::message::Edit;
use crate::rules::Rules;
use crate::{Refusal, Reply};

pub fn removal(id: NodeId, rules: &Rules) -> Result<Edit, Refusal> {
    if rules.counts_on(id) && rules.next.as_ref().is_some_and(|next| !next.voters.contains_key(&id)) {
        return Err(InProgress.because(format!("in progress: node {id} is being removed already")));
    }
    Ok(Edit::Remove { id })
}

/// Waives `wait_for_all` for this run.
pub fn unblock(rules: &Rules, electorate: &mut Electorate) -> Reply {
    let waited = !std::mem::replace(&mut electorate.unblocked, true) && rules.roll.waits_for_all();
    Reply::Done(waited.then(|| "no longer waiting for all".to_owned()).into_iter().collect())
}
