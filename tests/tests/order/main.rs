//! Ordered delivery, in simulated time.

mod flow;
mod recovery;
mod rig;
