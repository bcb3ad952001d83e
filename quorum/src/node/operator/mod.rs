//! Operators' requests that are more than one change to the record.

pub mod force;
pub mod leave;
pub mod reload;
pub mod rotation;
pub mod step_down;

use totem::NodeId;

use crate::RefusalKind::{InProgress, Invalid};
use crate::electorate::Electorate;
use crate::message::Edit;
use crate::rules::Rules;
use crate::saver::Saver;
use crate::{Refusal, Reply, Request};

pub fn removal(id: NodeId, rules: &Rules) -> Result<Edit, Refusal> {
    if rules.counts_on(id) && rules.next.as_ref().is_some_and(|next| !next.voters.contains_key(&id)) {
        return Err(InProgress.because(format!("in progress: node {id} is being removed already")));
    }
    Ok(Edit::Remove { id })
}

/// Waives `wait_for_all` for this run.
pub fn unblock(rules: &Rules, electorate: &mut Electorate) -> Reply {
    if electorate.governing.is_some() && electorate.file_terms().waits_for_all {
        electorate.permit_after_listening();
    }
    let waited = !std::mem::replace(&mut electorate.unblocked, true) && rules.voter_set.waits_for_all();
    Reply::Done(waited.then(|| "no longer waiting for all".to_owned()).into_iter().collect())
}

/// Gives a blank node a permit to found the cluster.
pub fn found(electorate: &mut Electorate, saver: &mut Saver) -> Result<Reply, Refusal> {
    if electorate.rules().founded {
        return Err(
            Invalid.because("this host is in a cluster that is founded already; `quorumctl why` has the way on")
        );
    }
    if let Some((_, peer)) = electorate.heard() {
        return Err(Invalid.because(format!(
            "node {peer} is in a cluster that is founded already, and this host must join that one; `quorumctl why` \
             says what it waits for"
        )));
    }
    if electorate.joins_only() {
        return Err(Invalid.because(
            "this host's file says join_only, so it never founds a cluster; remove that line and restart the daemon, or \
             use another host",
        ));
    }
    electorate.grant_permit();
    saver.local.permit = crate::Permit::AtOnce;
    Ok(Reply::Done(vec![
        "this node may found the cluster, once a majority of the votes is here on hosts without join_only".to_owned(),
    ]))
}

/// A witness may be run by others and far away, so its own users get no attributes and change nothing but itself.
pub fn check_for_witness(request: &Request) -> Result<(), Refusal> {
    match request {
        Request::Get { .. } | Request::List { .. } | Request::Write(_) => {
            Err(Invalid.because("this node is a witness, which serves no attributes; ask a full node"))
        }
        Request::Add { .. }
        | Request::Remove { .. }
        | Request::SetVotes { .. }
        | Request::SetExpectedVotes { .. }
        | Request::SetExpectedVotesByTool { .. }
        | Request::StepDown
        | Request::RotateKey(_) => {
            Err(Invalid.because("this node is a witness, which takes no changes; ask a full node"))
        }
        Request::Reload { .. } | Request::Leave | Request::CancelLeave | Request::Unblock | Request::Found => Ok(()),
    }
}
