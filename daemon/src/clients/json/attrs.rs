//! Requests about attributes.

use quorum::{AttrWrite, Attrs, Condition, Reply, Request};
use quorumd_ipc::{self as ipc, Found, RefusalKind, Written};

use crate::clients::answer::Refused;
use crate::handle::NodeHandle;
use crate::view;

/// A key or prefix that is too long matches nothing, and so does its start, which is all that a waiting request keeps.
pub fn bounded(key: String) -> String {
    key[..key.ceil_char_boundary(quorum::MAX_ATTR_KEY + 1)].to_owned()
}

pub async fn get(handle: &NodeHandle, key: String, stale: bool) -> Result<Found, Refused> {
    let Reply::Attr(attr) = handle.request(Request::Get { key: key.clone(), stale }).await? else {
        return Err(Refused::unexpected_reply());
    };
    Ok(Found { attr: attr.map(|attr| view::attr(key, &attr)) })
}

pub async fn list(handle: &NodeHandle, stale: bool) -> Result<Attrs, Refused> {
    let Reply::Attrs(attrs) = handle.request(Request::List { stale }).await? else {
        return Err(Refused::unexpected_reply());
    };
    Ok(attrs)
}

/// Also gives the revision up to which the listing covers every change.
pub async fn list_for_watch(handle: &NodeHandle, prefix: &str) -> Result<(Attrs, u64), Refused> {
    match list(handle, false).await {
        // A stale copy may hold a write that is never committed, which a change with a lower revision then undoes.
        Err(Refused(refusal)) if refusal.kind == RefusalKind::NoQuorum => Ok((list(handle, true).await?, 0)),
        listing => listing.map(|attrs| {
            let newest = attrs.with_prefix(prefix).map(|attr| attr.revision()).max();
            (attrs, newest.unwrap_or(0))
        }),
    }
}

pub async fn write(
    handle: &NodeHandle,
    key: String,
    value: Option<String>,
    only_if: ipc::Condition,
) -> Result<Written, Refused> {
    let only_if = match only_if {
        ipc::Condition::Always => Condition::Always,
        ipc::Condition::Absent => Condition::Absent,
        ipc::Condition::Value(value) => Condition::Value(value.into()),
        ipc::Condition::Revision(revision) => Condition::Revision(revision),
    };
    let write = AttrWrite { key, value: value.map(Into::into), only_if };
    let Reply::Written { revision } = handle.request(Request::Write(write)).await? else {
        return Err(Refused::unexpected_reply());
    };
    Ok(Written { revision })
}
