//! Working memory for a transform.

use std::ops::{Deref, DerefMut, Range};

use num_complex::Complex32;

const CACHE_LINE: usize = 64;

/// Numbers that start at a cache line, so that no vector load straddles two.
pub struct Scratch {
    memory: Vec<Complex32>,
    aligned: Range<usize>,
}

impl Scratch {
    pub fn new(len: usize) -> Scratch {
        let padding = CACHE_LINE / size_of::<Complex32>();
        let memory = vec![Complex32::ZERO; len + padding];
        let start = memory.as_ptr().align_offset(CACHE_LINE).min(padding);
        Scratch { memory, aligned: start..start + len }
    }
}

impl Deref for Scratch {
    type Target = [Complex32];

    fn deref(&self) -> &[Complex32] {
        &self.memory[self.aligned.clone()]
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [Complex32] {
        &mut self.memory[self.aligned.clone()]
    }
}
