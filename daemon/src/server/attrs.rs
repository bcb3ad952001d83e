//! Requests about attributes.

use quorum::{AttrWrite, Condition, Reply, Request};
use quorumd_ipc::{self as ipc, Found, Listing, Written};

use super::{Refused, view};
use crate::link::Link;

pub async fn get(link: &Link, key: String, stale: bool) -> Result<Found, Refused> {
    let Reply::Attr(attr) = link.request(Request::Get { key: key.clone(), stale }).await? else {
        return Err(Refused::unexpected_reply());
    };
    Ok(Found { attr: attr.map(|attr| view::attr(key, &attr)) })
}

pub async fn list(link: &Link, prefix: &str, stale: bool) -> Result<Listing, Refused> {
    let Reply::Attrs(attrs) = link.request(Request::List { stale }).await? else {
        return Err(Refused::unexpected_reply());
    };
    let wanted = attrs.into_iter().filter(|(key, _)| key.starts_with(prefix));
    Ok(Listing { attrs: wanted.map(|(key, attr)| view::attr(key, &attr)).collect() })
}

pub async fn write(
    link: &Link,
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
    let Reply::Written { revision } = link.request(Request::Write(write)).await? else {
        return Err(Refused::unexpected_reply());
    };
    Ok(Written { revision })
}
