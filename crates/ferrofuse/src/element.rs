//! The Rust types that arrays are made from and read into.

use ferrofuse_ir::Scalar;
use half::{bf16, f16};

use crate::{Complex32, DType};

/// A Rust type that matches a [`DType`]: `bool`, the sized integers, [`struct@f16`], [`bf16`], `f32`, `f64` and
/// [`Complex32`].
pub trait Element: Copy + Send + Sync + sealed::Bytes + 'static {
    /// The element type of an array of these.
    const DTYPE: DType;
}

pub(crate) mod sealed {
    /// How elements become bytes and back. No other crate can name it, so the set of elements stays closed.
    pub trait Bytes: bytemuck::NoUninit {
        /// A type of the same size for which any bits are valid.
        type Raw: bytemuck::Pod;

        fn from_raw(raw: Vec<Self::Raw>) -> Vec<Self>;
    }
}

/// The element as a scalar of its own type.
pub(crate) fn scalar<T: Element>(value: T) -> Scalar {
    let mut bytes = [0; 8];
    bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    Scalar::from_bits(T::DTYPE, u64::from_le_bytes(bytes))
}

macro_rules! plain_elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Bytes for $type {
            type Raw = $type;

            fn from_raw(raw: Vec<$type>) -> Vec<$type> {
                raw
            }
        }
    )+};
}

plain_elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
plain_elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64, Complex32 => C64);

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::Bytes for bool {
    type Raw = u8;

    fn from_raw(raw: Vec<u8>) -> Vec<bool> {
        raw.into_iter().map(|byte| byte != 0).collect()
    }
}
