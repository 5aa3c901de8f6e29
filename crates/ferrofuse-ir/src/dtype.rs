//! Element types.

use std::fmt;

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// One byte that holds 0 or 1.
    Bool,
    /// An unsigned 8-bit integer.
    U8,
    /// An unsigned 16-bit integer.
    U16,
    /// An unsigned 32-bit integer.
    U32,
    /// An unsigned 64-bit integer.
    U64,
    /// A signed 8-bit integer.
    I8,
    /// A signed 16-bit integer.
    I16,
    /// A signed 32-bit integer.
    I32,
    /// A signed 64-bit integer.
    I64,
    /// An IEEE half-precision float.
    F16,
    /// A bfloat16: the upper half of an `f32`.
    BF16,
    /// A single-precision float.
    F32,
    /// A double-precision float.
    F64,
    /// A complex number of two `f32`. It is lowered to pairs of those, so no kernel has this type.
    C64,
}

/// The family that a [`DType`] belongs to, in the order of promotion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// Truth values.
    Bool,
    /// Unsigned integers.
    Unsigned,
    /// Signed integers.
    Signed,
    /// Floats, real or complex.
    Float,
}

impl Kind {
    /// The family of a type.
    pub const fn of(dtype: DType) -> Kind {
        use DType::*;
        match dtype {
            Bool => Kind::Bool,
            U8 | U16 | U32 | U64 => Kind::Unsigned,
            I8 | I16 | I32 | I64 => Kind::Signed,
            F16 | BF16 | F32 | F64 | C64 => Kind::Float,
        }
    }
}

impl DType {
    /// Every element type that a kernel can have, which is all but `C64`.
    pub const ALL: &[DType] = {
        use DType::*;
        &[Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64]
    };

    /// The bytes of one element.
    pub const fn size(self) -> usize {
        use DType::*;
        match self {
            Bool | U8 | I8 => 1,
            U16 | I16 | F16 | BF16 => 2,
            U32 | I32 | F32 => 4,
            U64 | I64 | F64 | C64 => 8,
        }
    }

    /// Whether this is one of the four real float types.
    pub const fn is_float(self) -> bool {
        matches!(self, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
    }

    /// Whether this is a signed or an unsigned integer type.
    pub const fn is_integer(self) -> bool {
        matches!(Kind::of(self), Kind::Unsigned | Kind::Signed)
    }

    /// Whether this is `F16` or `BF16`.
    pub const fn is_half(self) -> bool {
        matches!(self, DType::F16 | DType::BF16)
    }

    /// The name that Rust gives the type, such as `"bf16"`.
    pub const fn name(self) -> &'static str {
        use DType::*;
        match self {
            Bool => "bool",
            U8 => "u8",
            U16 => "u16",
            U32 => "u32",
            U64 => "u64",
            I8 => "i8",
            I16 => "i16",
            I32 => "i32",
            I64 => "i64",
            F16 => "f16",
            BF16 => "bf16",
            F32 => "f32",
            F64 => "f64",
            C64 => "c64",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
