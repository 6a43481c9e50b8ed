//! The time of day, which is only ever shown. Nothing is decided by it.

use std::time::{SystemTime, UNIX_EPOCH};

/// In seconds since 1970.
pub fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
