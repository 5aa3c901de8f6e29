//! An LRU cache of the arrays that RoPE uploads, by stream and options. All threads share it.
//!
//! Sharing does more than save uploads. Layers that get the same arrays build equal graphs for their cosines and sines,
//! which the compiler then computes once.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::RopeOptions;
use crate::{Array, Device, Result};

const MAX_ENTRIES: usize = 64;
const MAX_BYTES: usize = 64 << 20;

/// What an entry holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Contents {
    Phases,
    Axes,
    Table { length: usize },
}

struct Entry {
    device: Device,
    options: RopeOptions,
    contents: Contents,
    arrays: Vec<Array>,
}

/// The most recently used come first.
static ENTRIES: Mutex<VecDeque<Entry>> = Mutex::new(VecDeque::new());

/// The arrays for the current device. If `make` has to run, other threads wait for it, so it must not use the cache.
pub(super) fn get<const N: usize>(
    options: &RopeOptions,
    contents: Contents,
    make: impl FnOnce() -> Result<[Array; N]>,
) -> Result<[Array; N]> {
    let (device, mut entries) = (Device::current(), ENTRIES.lock());
    let matches = |entry: &Entry| entry.device == device && entry.contents == contents && entry.options == *options;
    let entry = match entries.iter().position(matches).and_then(|place| entries.remove(place)) {
        Some(entry) => entry,
        None => {
            let arrays = make()?.to_vec();
            arrays.iter().try_for_each(Array::check)?;
            Entry { device, options: options.clone(), contents, arrays }
        }
    };
    let arrays = std::array::from_fn(|index| entry.arrays[index].clone());
    if entry.bytes() <= MAX_BYTES {
        entries.push_front(entry);
    }
    while entries.len() > MAX_ENTRIES || entries.iter().map(Entry::bytes).sum::<usize>() > MAX_BYTES {
        entries.pop_back();
    }
    Ok(arrays)
}

impl Entry {
    fn bytes(&self) -> usize {
        self.arrays.iter().map(Array::nbytes).sum()
    }
}
