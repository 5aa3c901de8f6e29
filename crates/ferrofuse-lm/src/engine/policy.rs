//! What the engine does differently on the CPU and on a GPU: its token budgets, and the buckets that shapes are rounded
//! to.
//!
//! Each shape of a pass is compiled once, so sizes are rounded up to a few buckets. On the CPU a padding token costs as
//! much as a real one, while only long passes saturate a GPU.

use ferrofuse::Device;
use serde::{Deserialize, Serialize};

const LONGEST_DRAFT: usize = 7;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Policy {
    /// The token budget of chunked prefill: the most prompt tokens in one step.
    pub prefill_chunk: usize,
    /// The same in a step that also decodes, since the decodes wait for the prefill.
    pub mixed_prefill_chunk: usize,
    /// The tokens of a row where prompts of different lengths share a pass.
    pub tile: usize,
    /// Decode batches up to this size are not padded.
    pub max_unpadded_rows: usize,
    /// The most tokens of a pass that verifies drafts. Up to this size it costs little more than a plain decode.
    pub max_verified_tokens: usize,
    /// The sequences that run at once by default.
    pub default_sequences: usize,
    /// Whether the device has memory and cores of its own, and compiles its kernels.
    pub is_accelerator: bool,
    /// The lengths of prefill rows are multiples of this.
    granule: usize,
}

const CPU: Policy = Policy {
    prefill_chunk: 512,
    mixed_prefill_chunk: 128,
    tile: 16,
    max_unpadded_rows: 8,
    max_verified_tokens: 8,
    default_sequences: 16,
    is_accelerator: false,
    granule: 4,
};

const GPU: Policy = Policy {
    prefill_chunk: 2048,
    mixed_prefill_chunk: 2048,
    tile: 128,
    max_unpadded_rows: 2,
    max_verified_tokens: 16,
    default_sequences: 128,
    is_accelerator: true,
    granule: 32,
};

impl Policy {
    pub fn of(device: &Device) -> Policy {
        if device.is_accelerator() { GPU } else { CPU }
    }

    /// The padded length of a prefill row.
    pub fn row_length(&self, tokens: usize) -> usize {
        if tokens == 1 { 1 } else { round_to_bucket(tokens).next_multiple_of(self.granule) }
    }

    /// The padded count of the tokens that a prefill's last layer finishes. Each small count has its own GPU kernels.
    pub fn output_rows(&self, rows: usize) -> usize {
        if self.is_accelerator { rows.next_power_of_two().max(self.granule) } else { rows }
    }

    /// The longest draft for each sequence of a batch of this size.
    pub fn draft_depth(&self, decodes: usize) -> usize {
        (self.max_verified_tokens / decodes.next_power_of_two()).saturating_sub(1).min(LONGEST_DRAFT)
    }

    /// The padded length of a row that is verified.
    pub fn verified_length(&self, tokens: usize) -> usize {
        if self.is_accelerator { tokens.next_power_of_two() } else { tokens }
    }

    /// The padded size of a decode batch.
    pub fn decode_rows(&self, decodes: usize) -> usize {
        match decodes {
            _ if decodes <= self.max_unpadded_rows => decodes,
            ..=64 if self.is_accelerator => decodes.next_power_of_two(),
            _ => round_to_bucket(decodes),
        }
    }

    /// The same in a mixed pass. These buckets are coarser, since their number multiplies with that of the prefill's
    /// shapes, and the prefill hides the cost of the padding.
    pub fn mixed_decode_rows(&self, decodes: usize) -> usize {
        match decodes {
            ..=64 if self.is_accelerator => power_of_four(decodes.max(16)),
            _ => decodes.next_power_of_two(),
        }
    }
}

/// Rounds up to one of four sizes per power of two: 1, 2, .., 8, 10, 12, 14, 16, 20, and so on.
pub(super) fn round_to_bucket(size: usize) -> usize {
    size.next_multiple_of((size.next_power_of_two() / 8).max(1))
}

pub(super) fn power_of_four(size: usize) -> usize {
    1 << size.next_power_of_two().trailing_zeros().next_multiple_of(2)
}
