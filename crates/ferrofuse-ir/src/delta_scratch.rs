//! The scratch memory of the chunked gated delta rule, computed without a device.

use crate::{Binding, DType, DeltaRule};

/// The sizes of one run of the gated delta rule.
///
/// ```
/// use ferrofuse_ir::{DType, DeltaRuleSizes};
///
/// let plan = DeltaRuleSizes::new(1, 2048).heads(16, 32).head_sizes(128, 128).dtype(DType::BF16).scratch_plan()?;
/// assert_eq!(plan.total_bytes, 17_301_504);
/// # Ok::<(), ferrofuse_ir::ScratchError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeltaRuleSizes {
    /// The number of sequences.
    pub batch: usize,
    /// The tokens of each sequence.
    pub length: usize,
    /// The heads of the queries and keys.
    pub key_heads: usize,
    /// The heads of the values; a multiple of `key_heads`.
    pub value_heads: usize,
    /// The size of a key, at most 256.
    pub key_size: usize,
    /// The size of a value, at most 256.
    pub value_size: usize,
    /// The tokens of a chunk. The kernels use [`DeltaRuleSizes::CHUNK_SIZE`].
    pub chunk_size: usize,
    /// The type of the queries, keys and values: `F32`, `BF16` or `F16`.
    pub dtype: DType,
}

/// The buffers that the chunked form needs, all in one allocation.
///
/// The states between chunks, and the products that depend on them, stay in registers. So no buffer grows with the key
/// or value size. A run that goes a token at a time needs none of them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScratchPlan {
    /// The buffers, in the order of their addresses.
    pub buffers: Vec<ScratchBuffer>,
    /// The sum of their bytes.
    pub total_bytes: usize,
}

/// One buffer of a [`ScratchPlan`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScratchBuffer {
    /// What it holds.
    pub role: ScratchRole,
    /// The type of its elements.
    pub dtype: DType,
    /// Its size, rounded up to the alignment of device memory.
    pub bytes: usize,
}

/// What a scratch buffer holds for each sequence, value head and chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScratchRole {
    /// `[2, chunk]`: the decay from the chunk's start to each token, and from each token to the chunk's end.
    Decays,
    /// `[chunk, chunk]`: the inverse of the triangular system that the key products make, times `β`.
    Inverse,
    /// `[chunk, chunk]`: the decayed products of each query with the keys up to its own.
    Scores,
}

/// Why there is no plan for some sizes. A `field` is the name of one in [`DeltaRuleSizes`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the fields")]
pub enum ScratchError {
    /// A size is zero.
    #[error("`{field}` is 0; it must be at least 1")]
    Zero { field: &'static str },
    /// A key or a value is larger than the kernels take.
    #[error("`{field}` is {size}; it must be at most {}", DeltaRule::MAX_HEAD_SIZE)]
    HeadTooLarge { field: &'static str, size: usize },
    /// The value heads cannot be divided evenly among the key heads.
    #[error("`value_heads` is {value_heads}, which is no multiple of `key_heads`, {key_heads}")]
    UnevenHeads { key_heads: usize, value_heads: usize },
    /// The type is not one that the rule runs in.
    #[error("`dtype` is {0}; it must be f32, bf16 or f16")]
    DType(DType),
    /// The bytes do not fit in a `usize`. The field is the largest of those that they grow with.
    #[error("`{field}` is {size}, which makes the scratch memory too large to count")]
    Overflow { field: &'static str, size: usize },
}

impl DeltaRuleSizes {
    /// The tokens of a chunk in the kernels.
    pub const CHUNK_SIZE: usize = 64;

    /// `batch` sequences of `length` tokens in `BF16`, with one head whose keys and values have the size 128.
    pub fn new(batch: usize, length: usize) -> DeltaRuleSizes {
        let (chunk_size, dtype) = (Self::CHUNK_SIZE, DType::BF16);
        DeltaRuleSizes {
            batch,
            length,
            key_heads: 1,
            value_heads: 1,
            key_size: 128,
            value_size: 128,
            chunk_size,
            dtype,
        }
    }

    /// The same with these numbers of heads.
    pub fn heads(self, key_heads: usize, value_heads: usize) -> DeltaRuleSizes {
        DeltaRuleSizes { key_heads, value_heads, ..self }
    }

    /// The same with keys and values of these sizes.
    pub fn head_sizes(self, key_size: usize, value_size: usize) -> DeltaRuleSizes {
        DeltaRuleSizes { key_size, value_size, ..self }
    }

    /// The same with chunks of this many tokens.
    pub fn chunk_size(self, chunk_size: usize) -> DeltaRuleSizes {
        DeltaRuleSizes { chunk_size, ..self }
    }

    /// The same with queries, keys and values of this type.
    pub fn dtype(self, dtype: DType) -> DeltaRuleSizes {
        DeltaRuleSizes { dtype, ..self }
    }

    /// The scratch memory that the chunked form needs at these sizes.
    pub fn scratch_plan(&self) -> Result<ScratchPlan, ScratchError> {
        self.check()?;
        self.count_bytes().ok_or_else(|| {
            let (field, size) = self.factors().into_iter().max_by_key(|&(_, size)| size).unwrap_or_default();
            ScratchError::Overflow { field, size }
        })
    }

    /// The fields that the buffers grow with.
    fn factors(&self) -> [(&'static str, usize); 4] {
        [
            ("batch", self.batch),
            ("length", self.length),
            ("value_heads", self.value_heads),
            ("chunk_size", self.chunk_size),
        ]
    }

    fn check(&self) -> Result<(), ScratchError> {
        let DeltaRuleSizes { key_heads, value_heads, dtype, .. } = *self;
        let head_sizes = [("key_size", self.key_size), ("value_size", self.value_size)];
        let mut sizes = self.factors().into_iter().chain([("key_heads", key_heads)]).chain(head_sizes);
        if let Some((field, _)) = sizes.find(|&(_, size)| size == 0) {
            return Err(ScratchError::Zero { field });
        }
        if let Some((field, size)) = head_sizes.into_iter().find(|&(_, size)| size > DeltaRule::MAX_HEAD_SIZE) {
            return Err(ScratchError::HeadTooLarge { field, size });
        }
        if !value_heads.is_multiple_of(key_heads) {
            return Err(ScratchError::UnevenHeads { key_heads, value_heads });
        }
        if dtype != DType::F32 && !dtype.is_half() {
            return Err(ScratchError::DType(dtype));
        }
        Ok(())
    }

    fn count_bytes(&self) -> Option<ScratchPlan> {
        let padded_length = self.length.checked_next_multiple_of(self.chunk_size)?;
        let rows = self.batch.checked_mul(self.value_heads)?.checked_mul(padded_length)?;
        let mut plan = ScratchPlan { buffers: Vec::new(), total_bytes: 0 };
        for (role, dtype, width) in [
            (ScratchRole::Decays, DType::F32, 2),
            (ScratchRole::Inverse, self.dtype, self.chunk_size),
            (ScratchRole::Scores, self.dtype, self.chunk_size),
        ] {
            let exact = rows.checked_mul(width)?.checked_mul(dtype.size())?;
            let bytes = exact.checked_next_multiple_of(Binding::ALIGNMENT)?;
            plan.total_bytes = plan.total_bytes.checked_add(bytes)?;
            plan.buffers.push(ScratchBuffer { role, dtype, bytes });
        }
        Some(plan)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partial_chunk_counts_whole() {
        let plan = DeltaRuleSizes::new(3, 65).heads(2, 4).dtype(DType::F16).scratch_plan().unwrap();
        let chunks = 3 * 4 * 2;
        let found: Vec<_> = plan.buffers.iter().map(|buffer| (buffer.role, buffer.dtype, buffer.bytes)).collect();
        let expected = [
            (ScratchRole::Decays, DType::F32, chunks * 2 * 64 * 4),
            (ScratchRole::Inverse, DType::F16, chunks * 64 * 64 * 2),
            (ScratchRole::Scores, DType::F16, chunks * 64 * 64 * 2),
        ];
        assert_eq!(found, expected);
        assert_eq!(plan.total_bytes, chunks * (512 + 2 * 8192));
    }

    #[test]
    fn small_buffers_are_padded_to_the_alignment() {
        assert_eq!(DeltaRuleSizes::new(1, 1).chunk_size(3).scratch_plan().unwrap().total_bytes, 3 * 256);
    }

    #[test]
    fn errors_name_the_field() {
        let sizes = DeltaRuleSizes::new(2, 100);
        for (bad, message) in [
            (DeltaRuleSizes::new(0, 1), "`batch` is 0"),
            (DeltaRuleSizes::new(1, 0), "`length` is 0"),
            (sizes.heads(0, 1), "`key_heads` is 0"),
            (sizes.heads(1, 0), "`value_heads` is 0"),
            (sizes.head_sizes(0, 1), "`key_size` is 0"),
            (sizes.head_sizes(1, 0), "`value_size` is 0"),
            (sizes.chunk_size(0), "`chunk_size` is 0"),
            (sizes.head_sizes(8, 257), "`value_size` is 257"),
            (sizes.heads(4, 6), "`value_heads` is 6, which is no multiple of `key_heads`, 4"),
            (sizes.dtype(DType::I32), "`dtype` is i32"),
            (DeltaRuleSizes::new(1, usize::MAX), "`length` is"),
            (DeltaRuleSizes::new(usize::MAX / 64, 1), "`batch` is"),
            (sizes.heads(1, usize::MAX / 2), "`value_heads` is"),
            (sizes.chunk_size(usize::MAX / 1024), "`chunk_size` is"),
        ] {
            let error = bad.scratch_plan().unwrap_err().to_string();
            assert!(error.starts_with(message), "{error}");
        }
    }
}
