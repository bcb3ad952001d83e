//! The files in a state folder. The daemon writes them; `quorumctl` reads and resets them while it is down.

pub mod history;
pub mod store;
