//! Single values of any element type, and the conversions between them.

use std::fmt;

use half::{bf16, f16};

use crate::{DType, Kind};

/// One element, held as the bits that memory would hold, in the low bytes of a word.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Scalar {
    dtype: DType,
    bits: u64,
}

impl Scalar {
    /// The element with these bits. Bits beyond the type's size are dropped.
    pub fn from_bits(dtype: DType, bits: u64) -> Scalar {
        let bits = bits & (u64::MAX >> (64 - 8 * dtype.size()));
        Scalar { dtype, bits: if dtype == DType::Bool { u64::from(bits != 0) } else { bits } }
    }

    /// Converts a float: to the nearest even for floats (by way of `f32` for the half types), and toward zero for
    /// integers, which saturate and take NaN as 0.
    pub fn from_f64(dtype: DType, value: f64) -> Scalar {
        let width = 8 * dtype.size() as u32;
        let bits = match dtype {
            DType::Bool => u64::from(value != 0.0),
            DType::F16 => f16::from_f32(value as f32).to_bits().into(),
            DType::BF16 => bf16::from_f32(value as f32).to_bits().into(),
            DType::F32 | DType::C64 => (value as f32).to_bits().into(),
            DType::F64 => value.to_bits(),
            _ if Kind::of(dtype) == Kind::Unsigned => (value as u64).min(u64::MAX >> (64 - width)),
            _ => (value as i64).clamp(i64::MIN >> (64 - width), i64::MAX >> (64 - width)) as u64,
        };
        Scalar::from_bits(dtype, bits)
    }

    /// Converts an integer: wrapping for integers, and to the nearest even for floats (by way of `f32` for the half
    /// types).
    pub fn from_i128(dtype: DType, value: i128) -> Scalar {
        match Kind::of(dtype) {
            Kind::Bool => Scalar::from_bits(dtype, u64::from(value != 0)),
            Kind::Float if dtype == DType::F64 => Scalar::from_f64(dtype, value as f64),
            Kind::Float => Scalar::from_f64(dtype, f64::from(value as f32)),
            Kind::Unsigned | Kind::Signed => Scalar::from_bits(dtype, value as u64),
        }
    }

    /// The element's type.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The element's bits, zero-extended.
    pub fn bits(self) -> u64 {
        self.bits
    }

    /// The value as a float; exact except for 64-bit integers. Of a complex number, the real part.
    pub fn to_f64(self) -> f64 {
        match self.dtype {
            DType::F16 => f16::from_bits(self.bits as u16).to_f64(),
            DType::BF16 => bf16::from_bits(self.bits as u16).to_f64(),
            DType::F32 | DType::C64 => f32::from_bits(self.bits as u32).into(),
            DType::F64 => f64::from_bits(self.bits),
            _ => self.to_i128() as f64,
        }
    }

    /// The value as an integer; exact except for floats, which are cut toward zero.
    pub fn to_i128(self) -> i128 {
        let spare = 64 - 8 * self.dtype.size();
        match Kind::of(self.dtype) {
            Kind::Bool | Kind::Unsigned => self.bits.into(),
            Kind::Signed => (((self.bits << spare) as i64) >> spare).into(),
            Kind::Float => self.to_f64() as i128,
        }
    }

    /// The meaning of [`Expr::Cast`](crate::Expr::Cast).
    pub fn cast(self, dtype: DType) -> Scalar {
        match Kind::of(self.dtype) {
            Kind::Float => Scalar::from_f64(dtype, self.to_f64()),
            _ => Scalar::from_i128(dtype, self.to_i128()),
        }
    }
}

impl fmt::Debug for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Kind::of(self.dtype) {
            Kind::Bool => write!(f, "{}", self.bits != 0),
            Kind::Float if self.dtype == DType::F64 => write!(f, "{:?}", self.to_f64()),
            Kind::Float => write!(f, "{:?}", self.to_f64() as f32),
            Kind::Unsigned | Kind::Signed => write!(f, "{}", self.to_i128()),
        }
    }
}
