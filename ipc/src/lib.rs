//! The client library and socket protocol of quorumd.
