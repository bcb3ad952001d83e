//! The files in a state folder. The daemon writes them; `quorumctl` reads and resets them while it is down.

pub mod history;
mod stamp;
pub mod store;
