//! The daemon and its control tool.
