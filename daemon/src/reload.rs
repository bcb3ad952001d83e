//! This host's file, as last read.

use crate::config::{AllowedIds, ConfigFile};

pub struct Loaded {
    pub file: ConfigFile,
    pub allowed: AllowedIds,
}
