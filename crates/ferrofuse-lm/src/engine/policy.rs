//! What the engine does differently on the CPU and on a GPU: how large its passes are, and how they are rounded.
//!
//! Each shape of a pass is compiled once, so sizes are rounded to a few. Padding costs the CPU its full price, while a
//! GPU only fills up on long passes.

use ferrofuse::Device;
use serde::{Deserialize, Serialize};

const LONGEST_DRAFT: usize = 7;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Policy {
    /// The most prompt tokens of a step.
    pub chunk: usize,
    /// The same while replies wait for it.
    pub chunk_beside_replies: usize,
    /// The tokens of a row where prompts of different lengths share a pass.
    pub tile: usize,
    /// Up to so many replies are decoded without padding.
    pub exact_rows: usize,
    /// The most tokens of a pass that verifies drafts. Up to there it costs little more than a plain one.
    pub verified: usize,
    /// The sequences that run at once by default.
    pub sequences: usize,
    /// Whether the device has memory and cores of its own, and compiles its kernels.
    pub is_accelerator: bool,
    /// The least step between the lengths of rows.
    granule: usize,
}

const CPU: Policy = Policy {
    chunk: 512,
    chunk_beside_replies: 128,
    tile: 16,
    exact_rows: 8,
    verified: 8,
    sequences: 16,
    is_accelerator: false,
    granule: 4,
};

const GPU: Policy = Policy {
    chunk: 2048,
    chunk_beside_replies: 2048,
    tile: 128,
    exact_rows: 2,
    verified: 16,
    sequences: 128,
    is_accelerator: true,
    granule: 32,
};

impl Policy {
    pub fn of(device: &Device) -> Policy {
        if device.is_accelerator() { GPU } else { CPU }
    }

    /// The length of the row for so many tokens of a prompt.
    pub fn row_length(&self, tokens: usize) -> usize {
        if tokens == 1 { 1 } else { four_an_octave(tokens).next_multiple_of(self.granule) }
    }

    /// The most tokens that are drafted for each of so many replies.
    pub fn draft_depth(&self, replies: usize) -> usize {
        (self.verified / replies.next_power_of_two()).saturating_sub(1).min(LONGEST_DRAFT)
    }

    /// The length of the row for so many tokens that are verified.
    pub fn verified_length(&self, tokens: usize) -> usize {
        if self.is_accelerator { tokens.next_power_of_two() } else { tokens }
    }

    /// The rows of a pass that decodes so many replies.
    pub fn decode_rows(&self, replies: usize) -> usize {
        match replies {
            _ if replies <= self.exact_rows => replies,
            ..=64 if self.is_accelerator => replies.next_power_of_two(),
            _ => four_an_octave(replies),
        }
    }

    /// The same beside prompts, whose shapes multiply with these, and which hide the cost of more padding.
    pub fn decode_rows_beside_prompts(&self, replies: usize) -> usize {
        if self.is_accelerator { power_of_four(replies.max(16)) } else { replies.next_power_of_two() }
    }
}

/// Rounds up to 1, 2, .., 8, 10, 12, 14, 16, 20, and so on.
pub(super) fn four_an_octave(size: usize) -> usize {
    size.next_multiple_of((size.next_power_of_two() / 8).max(1))
}

pub(super) fn power_of_four(size: usize) -> usize {
    1 << size.next_power_of_two().trailing_zeros().next_multiple_of(2)
}
