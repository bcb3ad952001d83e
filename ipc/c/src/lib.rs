//! The compatibility library: it replaces corosync's libcfg, libcmap, libcpg, libquorum, libvotequorum and libcorosync_common.
//!
//! Corosync's headers and man pages are its interface; docs/pacemaker.md says where it differs.

#[macro_use]
pub mod abi;
pub mod cfg;
pub mod cmap;
pub mod code;
pub mod cpg;
mod daemon;
mod feed;
mod handle;
mod lock;
pub mod quorum;
mod tracker;
pub mod votequorum;
