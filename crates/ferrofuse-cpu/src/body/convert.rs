//! The steps that turn one type into another.

use ferrofuse_ir::DType;
use half::{bf16, f16};

use super::arithmetic;
use super::step::{StepFn, call_each, lanewise};
use crate::element::Element;
use crate::simd::Vector;
use crate::simd::portable::Portable;

/// The type of the lanes that hold values of `dtype`.
pub(super) fn lane_type(dtype: DType) -> DType {
    match dtype {
        DType::Bool | DType::U8 | DType::U16 => DType::U32,
        DType::I8 | DType::I16 => DType::I32,
        DType::F16 | DType::BF16 => DType::F32,
        _ => dtype,
    }
}

/// The step that converts between two lane types as `as` does, unless the bits stay the same.
pub(super) fn cast<V: Vector>(from: DType, to: DType) -> Option<StepFn> {
    use DType::*;
    Some(match (from, to) {
        _ if from == to || (from.is_integer() && to.is_integer() && from.size() == to.size()) => return None,
        (I32, F32) => lanewise!(V, |x: i32| x as f32),
        (U32, F32) => lanewise!(V, |x: u32| x as f32),
        (F32, F64) => lanewise!(V, |x: f32| f64::from(x)),
        _ => cast_portable(from, to),
    })
}

fn cast_portable(from: DType, to: DType) -> StepFn {
    macro_rules! casts {
        ($($from:pat, $to:pat => $A:ty as $B:ty;)+) => {
            match (from, to) {
                $(($from, $to) => lanewise!(Portable, |x: $A| x as $B),)+
                _ => unreachable!("{from} to {to} is no conversion between lane types"),
            }
        };
    }
    use DType::*;
    casts! {
        I32, I64 | U64 => i32 as i64;
        U32, I64 | U64 => u32 as u64;
        I64 | U64, I32 | U32 => u64 as u32;
        I32, F64 => i32 as f64;
        U32, F64 => u32 as f64;
        I64, F32 => i64 as f32;
        I64, F64 => i64 as f64;
        U64, F32 => u64 as f32;
        U64, F64 => u64 as f64;
        F32, I32 => f32 as i32;
        F32, U32 => f32 as u32;
        F32, I64 => f32 as i64;
        F32, U64 => f32 as u64;
        F64, I32 => f64 as i32;
        F64, U32 => f64 as u32;
        F64, I64 => f64 as i64;
        F64, U64 => f64 as u64;
        F64, F32 => f64 as f32;
    }
}

/// The step that turns lanes into values of `dtype` by wrapping or rounding, unless they are such values already.
pub(super) fn narrow<V: Vector>(dtype: DType) -> Option<StepFn> {
    Some(match dtype {
        DType::F16 | DType::BF16 => arithmetic::round::<V>(dtype),
        _ => wrap(dtype)?,
    })
}

fn wrap(dtype: DType) -> Option<StepFn> {
    Some(match dtype {
        DType::U8 => lanewise!(Portable, |x: u32| u8::narrow(x).widen()),
        DType::U16 => lanewise!(Portable, |x: u32| u16::narrow(x).widen()),
        DType::I8 => lanewise!(Portable, |x: i32| i8::narrow(x).widen()),
        DType::I16 => lanewise!(Portable, |x: i32| i16::narrow(x).widen()),
        _ => return None,
    })
}

/// The step that gives the bits of a half type.
pub(super) fn to_bits(dtype: DType) -> Option<StepFn> {
    match dtype {
        DType::F16 => Some(call_each!(|bits: u32| f16::narrow(f32::from_bits(bits)).to_bits().widen())),
        DType::BF16 => Some(lanewise!(Portable, |x: f32| bf16::narrow(x).to_bits().widen())),
        _ => None,
    }
}

/// The step that gives the value of `dtype` with some bits, unless those are its lanes already.
pub(super) fn from_bits(dtype: DType) -> Option<StepFn> {
    match dtype {
        DType::F16 => Some(call_each!(|bits: u32| f16::from_bits(bits as u16).widen().to_bits())),
        DType::BF16 => Some(lanewise!(Portable, |bits: u32| bf16::from_bits(bits as u16).widen())),
        _ => wrap(dtype),
    }
}
