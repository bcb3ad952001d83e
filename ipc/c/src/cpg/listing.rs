//! Who is in which group.

use std::vec;

use quorumd_ipc::group::{Listing, Process};

use super::{ALL, Address, Name};
use crate::abi::{Handle, Length, Out, Room, given, put};
use crate::code::Code;
use crate::handle::Table;

const NAME_ONLY: u32 = 1;
const ONE_GROUP: u32 = 2;
const EVERYONE: u32 = 3;
const MEMBERS_MAX: usize = 128;

#[repr(C)]
pub struct Description {
    group: Name,
    node: u32,
    pid: u32,
}

/// Each with the handle that it was made from.
static ITERATORS: Table<(Handle, vec::IntoIter<Description>)> = Table::new();

pub(super) fn forget_iterators(handle: Handle) {
    ITERATORS.items().retain(|_, (owner, _)| *owner != handle);
}

export!(
    /// Corosync never reads the size of `room`, so some callers leave it zero and rely on `CPG_MEMBERS_MAX`.
    fn cpg_membership_get(handle: Handle, group: Option<&Name>, room: Room<Address>, count: Length<i32>) -> Result {
        let (cpg, name) = (ALL.get(handle)?, given(group)?.bytes()?);
        let capacity = usize::try_from(count.stated()?).ok().filter(|stated| *stated > 0).unwrap_or(MEMBERS_MAX);
        let members =
            cpg.membership.groups()?.into_iter().filter(|group| group.name == name).flat_map(|group| group.members);
        let members: Vec<_> = members.map(|process| Address::new(process, None)).collect();
        if members.len() > capacity {
            return Err(Code::NoSpace);
        }
        room.fill(capacity, &members)?;
        count.set(members.len() as i32);
        Ok(())
    }

    fn cpg_iteration_initialize(handle: Handle, kind: u32, group: Option<&Name>, iterator: Out<Handle>) -> Result {
        let (cpg, iterator) = (ALL.get(handle)?, given(iterator)?);
        let wanted = match (kind, group) {
            (ONE_GROUP, Some(name)) => Some(name.bytes()?),
            (NAME_ONLY | EVERYONE, None) => None,
            _ => return Err(Code::InvalidParam),
        };
        let mut groups = cpg.membership.groups()?;
        groups.retain(|group| wanted.is_none_or(|name| name == group.name));
        let describe = |Listing { name, members }| {
            let members = if kind == NAME_ONLY { vec![Process::default()] } else { members };
            members.into_iter().map(move |Process { node, pid }| Description { group: Name::new(&name), node, pid })
        };
        let all: Vec<_> = groups.into_iter().flat_map(describe).collect();
        put(Some(iterator), ITERATORS.insert((handle, all.into_iter())))
    }

    fn cpg_iteration_next(iterator: Handle, description: Out<Description>) -> Result {
        put(description, ITERATORS.with(iterator, |(_, rest)| rest.next())?.ok_or(Code::NoSections)?)
    }

    fn cpg_iteration_finalize(iterator: Handle) -> Result {
        ITERATORS.remove(iterator).map(drop)
    }
);
