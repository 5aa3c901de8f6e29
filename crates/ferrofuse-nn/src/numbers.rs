//! The precision that layers, losses and optimizers compute in, and how they refuse bad input.

use ferrofuse::{Array, DType, Error, ErrorKind, Result, promote_types};

/// The array as `f32`, unless it is `f64`.
pub(crate) fn widened(x: &Array) -> Array {
    x.astype(promote_types(x.dtype(), DType::F32))
}

/// `f` computed in at least `f32`, and rounded once to the type of `x` if that is a float.
pub(crate) fn in_full_precision(x: &Array, f: impl FnOnce(&Array) -> Array) -> Array {
    let result = f(&widened(x));
    if x.dtype().is_float() { result.astype(x.dtype()) } else { result }
}

/// An error of this kind unless a condition holds.
pub(crate) fn require(holds: bool, kind: ErrorKind, message: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::new(kind, message())) }
}

/// The op `name`, which is `f` of one array [`in_full_precision`].
#[track_caller]
pub(crate) fn op_in_full_precision(name: &'static str, x: &Array, f: impl FnOnce(&Array) -> Array) -> Array {
    Array::op(name, &[x], || Ok(in_full_precision(x, f)))
}
