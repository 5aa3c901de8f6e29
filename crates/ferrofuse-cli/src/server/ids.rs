//! The ids and timestamps that responses carry.

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

/// Thirty-two hexadecimal digits that nobody can guess: they are hashes under a secret key.
pub fn random_id() -> String {
    let keyed = RandomState::new();
    format!("{:016x}{:016x}", keyed.hash_one(0), keyed.hash_one(1))
}

/// In seconds since 1970.
pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
