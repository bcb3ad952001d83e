//! Local clients: the socket, and the three protocols that are spoken on it.

mod answer;
mod corosync;
pub(crate) mod groups;
pub mod json;
mod level;
pub(crate) mod listener;
