//! Which SIMD instructions the kernels use.

use std::fmt;

use ferrofuse_ir::{BackendError, Result};

/// The variable that forces an instruction set.
const VARIABLE: &str = "FERROFUSE_CPU";

/// A family of SIMD instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InstructionSet {
    /// Plain Rust, for any processor.
    Scalar,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512, with its `bf16` dot products where the processor has them.
    Avx512,
    /// NEON on 64-bit Arm.
    Neon,
}

impl InstructionSet {
    const ALL: [InstructionSet; 4] = [Self::Scalar, Self::Avx2, Self::Avx512, Self::Neon];

    /// The sets that this processor has, from the narrowest to the widest.
    pub fn available() -> Vec<InstructionSet> {
        Self::ALL.into_iter().filter(|set| set.is_available()).collect()
    }

    pub(crate) fn is_available(self) -> bool {
        match self {
            Self::Scalar => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => super::avx2::is_available(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => super::avx512::is_available(),
            _ => self == Self::Neon && cfg!(target_arch = "aarch64"),
        }
    }

    /// The set that the environment names, or else the widest.
    pub(crate) fn from_environment() -> Result<InstructionSet> {
        let available = Self::available();
        let Some(name) = std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) else {
            return Ok(available.last().copied().unwrap_or(Self::Scalar));
        };
        available.iter().copied().find(|set| name.eq_ignore_ascii_case(set.name())).ok_or_else(|| {
            let names: Vec<&str> = available.iter().map(|set| set.name()).collect();
            let names = names.join(", ");
            BackendError::Unusable(format!(
                "{VARIABLE} is {name:?}; unset it, or choose what this processor has: {names}"
            ))
        })
    }

    fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        }
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Evaluates an expression with `$V` as the vector type of an instruction set.
macro_rules! with_vector {
    ($set:expr, $V:ident => $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::InstructionSet::Avx512 => {
                type $V = $crate::simd::avx512::Avx512<false>;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::InstructionSet::Avx2 => {
                type $V = $crate::simd::avx2::Avx2;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::simd::InstructionSet::Neon => {
                type $V = $crate::simd::neon::Neon;
                $body
            }
            _ => {
                type $V = $crate::simd::portable::Portable;
                $body
            }
        }
    };
}
pub(crate) use with_vector;
