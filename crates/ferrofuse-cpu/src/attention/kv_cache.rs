//! Reads the KV cache: in place, or dequantised from 8 bits into scratch memory that stays in the L1 cache.

use std::ops::Range;

use ferrofuse_ir::{DType, Tensor};
use half::{bf16, f16};

use crate::element::{Float, padded};
use crate::memory::Address;
use crate::simd::{CACHE_LINE, InstructionSet, MAX_LANES, Vector, prefetch, vectorized, with_vector};
use crate::view::View;

/// The prefetch distance, in bytes.
const AHEAD: usize = 32 * CACHE_LINE;

/// Writes the elements that a span's codes and scales stand for. Each line is padded to whole vectors.
pub(super) type Dequantize = unsafe fn(&KvCache, &View<3>, &PageSpan, to: Address);

/// Keys that are in one page.
pub(super) struct PageSpan {
    pub keys: Range<usize>,
    pub page: usize,
    pub head: usize,
    /// The first key's slot in the page.
    pub slot: usize,
}

/// The keys or the values of all pages.
#[derive(Clone, Copy)]
pub(super) struct KvCache {
    pub view: View<4>,
    scales: Option<View<3>>,
    dequantize: Dequantize,
    /// The bytes of an element of the operands' type.
    size: usize,
}

impl KvCache {
    pub fn new(
        tensor: &Tensor,
        scales: Option<&Tensor>,
        params: &[Address],
        size: usize,
        dequantize: Dequantize,
    ) -> KvCache {
        let view = View::new(tensor, params, if scales.is_some() { size_of::<i8>() } else { size });
        KvCache { view, scales: scales.map(|scales| View::new(scales, params, size_of::<f32>())), dequantize, size }
    }

    /// The elements of a key or a value.
    pub fn length(&self) -> usize {
        self.view.dims[3]
    }

    fn padded_length(&self) -> usize {
        self.length().next_multiple_of(MAX_LANES)
    }

    /// The words of scratch memory that `lines` keys or values need.
    pub fn scratch_words(&self, lines: usize) -> usize {
        self.scales.map_or(0, |_| lines * self.padded_length() * self.size / size_of::<f32>())
    }

    /// The first of a span's lines in the operands' type, and the elements from one to the next.
    /// `buffer` must have [`KvCache::scratch_words`] for them.
    pub unsafe fn lines(&self, span: &PageSpan, buffer: *mut f32) -> (Address, i64) {
        let PageSpan { page, head, slot, .. } = *span;
        let Some(scales) = &self.scales else { return (self.view.at([page, head, slot, 0]), self.view.strides[2]) };
        // SAFETY: a span is in its page, and the caller vouches for the room.
        unsafe { (self.dequantize)(self, scales, span, Address(buffer.cast())) };
        (Address(buffer.cast()), self.padded_length() as i64)
    }
}

pub(super) fn dequantizer(set: InstructionSet, dtype: DType) -> Dequantize {
    with_vector!(set, V => match dtype {
        DType::BF16 => dequantize::<V, bf16>,
        DType::F16 => dequantize::<V, f16>,
        _ => dequantize::<V, f32>,
    })
}

unsafe fn dequantize<V: Vector, E: Float>(cache: &KvCache, scales: &View<3>, span: &PageSpan, to: Address) {
    let PageSpan { page, head, slot: first, .. } = *span;
    let (length, stride) = (cache.length(), cache.padded_length());
    vectorized!(V, {
        for line in 0..span.keys.len() {
            let (from, to) = (cache.view.at([page, head, first + line, 0]).0, to.at::<E>((line * stride) as i64));
            for i in 0..length.div_ceil(CACHE_LINE) {
                prefetch(from.wrapping_add(i * CACHE_LINE + AHEAD));
            }
            // SAFETY: the line has a scale and `length` codes, and the caller vouches for room for whole vectors.
            unsafe {
                let scale = V::splat(scales.get([page, head, first + line]));
                for vector in 0..length.div_ceil(V::LANES) {
                    let at = vector * V::LANES;
                    let bytes = match length - at {
                        rest if rest < V::LANES => V::load_u8(padded(from.add(at), rest).as_ptr()),
                        _ => V::load_u8(from.add(at)),
                    };
                    let signed = V::select(bytes.lt(V::splat(128.0)), bytes, bytes - V::splat(256.0));
                    E::store(E::round(signed * scale), to.add(at));
                }
            }
        }
    })
}
