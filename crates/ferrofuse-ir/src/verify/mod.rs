//! Checks that a kernel keeps the IR's rules, and so stays inside its parameters on every back end.

/// Fails with a message, which is formatted only then.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::verify::VerifyError(format!($($message)+)));
        }
    };
}

mod anchors;
mod body;
mod convolution;
mod launch;
mod packed;
mod product;

use crate::{Anchor, BackendError, DType, Kernel, Param, ParamId, Tensor};

/// The rule that a kernel breaks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid kernel: {0}")]
pub struct VerifyError(String);

type Checked<T = ()> = Result<T, VerifyError>;

impl VerifyError {
    /// Names the part of the kernel that is at fault.
    fn within(self, part: impl std::fmt::Display) -> VerifyError {
        VerifyError(format!("{part}: {}", self.0))
    }
}

impl From<VerifyError> for BackendError {
    fn from(error: VerifyError) -> BackendError {
        BackendError::Unsupported(error.to_string())
    }
}

impl Kernel {
    /// The most axes of an index space or a tensor.
    pub const MAX_AXES: usize = 32;

    /// Checks types, shapes, strides and the order of values, and that no access leaves its parameter.
    ///
    /// The time does not depend on the sizes, so the rules about single elements (that points do not collide) are
    /// checked only as far as strides and counts show a violation. Breaking them gives wrong values, but in bounds.
    pub fn verify(&self) -> Result<(), VerifyError> {
        let verifier = Verifier { params: &self.params };
        verifier.params(matches!(self.anchor, Anchor::Product(_)))?;
        match &self.anchor {
            Anchor::Map(body) => return verifier.body(body),
            Anchor::Product(op) => return verifier.product(op),
            Anchor::Attention(op) => verifier.attention(op)?,
            Anchor::DeltaRule(op) => verifier.delta_rule(op)?,
            Anchor::Scan(op) => verifier.scan(op)?,
            Anchor::Sort(op) => verifier.sort(op)?,
            Anchor::Scatter(op) => verifier.scatter(op)?,
        }
        let reads = self.anchor.reads();
        for output in self.anchor.writes() {
            ensure!(!reads.contains(&output), "the output p{output} is also an input");
        }
        Ok(())
    }
}

struct Verifier<'a> {
    params: &'a [Param],
}

impl Verifier<'_> {
    fn params(&self, locals_allowed: bool) -> Checked {
        for (id, param) in self.params.iter().enumerate() {
            ensure!(param.len <= isize::MAX as usize / 2 / param.dtype.size(), "p{id} is too large");
            ensure!(locals_allowed || !param.local, "p{id} is local, which only a product allows");
        }
        ensure!(self.params.is_sorted_by_key(|param| param.local), "local parameters must come last");
        Ok(())
    }

    fn param(&self, id: ParamId) -> Checked<Param> {
        self.params.get(id).copied().ok_or_else(|| VerifyError(format!("there is no parameter p{id}")))
    }

    /// Checks that `offset` plus any steps along `axes`, each a size and a stride, stays inside a parameter.
    fn inside(&self, id: ParamId, offset: i64, axes: impl Iterator<Item = (usize, i64)>) -> Checked<DType> {
        let Param { dtype, len, .. } = self.param(id)?;
        let (low, high) = span(offset, axes)?;
        ensure!(low >= 0 && high < len as i64, "positions {low}..={high} leave p{id}, which has {len} elements");
        Ok(dtype)
    }

    /// Checks a view of any rank, and gives its type.
    fn view(&self, name: &str, tensor: &Tensor) -> Checked<DType> {
        let layout = &tensor.layout;
        ensure!(layout.strides.len() == layout.shape.len(), "{name} needs one stride for each axis");
        count(&layout.shape)
            .and_then(|_| self.inside(tensor.param, layout.offset, layout.axes()))
            .map_err(|error| error.within(name))
    }

    /// Checks a view of rank `N`, and gives its type and sizes.
    fn ranked<const N: usize>(&self, name: &str, tensor: &Tensor) -> Checked<(DType, [usize; N])> {
        let dtype = self.view(name, tensor)?;
        ensure!(tensor.layout.shape.len() == N, "{name} has {} axes instead of {N}", tensor.layout.shape.len());
        Ok((dtype, tensor.dims()))
    }

    /// Checks a view whose type and shape follow from other operands.
    fn shaped(&self, name: &str, tensor: &Tensor, dtype: DType, shape: &[usize]) -> Checked {
        let (found, sizes) = (self.view(name, tensor)?, &tensor.layout.shape[..]);
        ensure!(found == dtype && sizes == shape, "{name} is {found} {sizes:?} instead of {dtype} {shape:?}");
        Ok(())
    }

    /// Checks a parameter that is filled whole.
    fn output(&self, name: &str, id: ParamId, dtype: DType, shape: &[usize]) -> Checked {
        let (param, len) = (self.param(id)?, count(shape)?);
        ensure!(param.dtype == dtype && param.len == len, "{name} is {param} instead of {dtype} {shape:?}");
        Ok(())
    }
}

/// The number of points of a shape.
fn count(shape: &[usize]) -> Checked<usize> {
    ensure!(shape.len() <= Kernel::MAX_AXES, "{} axes are more than {}", shape.len(), Kernel::MAX_AXES);
    let points = shape.iter().fold(1usize, |points, &size| points.saturating_mul(size));
    ensure!(points != 0, "the shape {shape:?} is empty");
    ensure!(points <= isize::MAX as usize, "the shape {shape:?} is too large");
    Ok(points)
}

/// The lowest and the highest position that steps along `axes` reach from `offset`. No size is 0.
fn span(offset: i64, mut axes: impl Iterator<Item = (usize, i64)>) -> Checked<(i64, i64)> {
    let widen = |(low, high): (i64, i64), (size, stride): (usize, i64)| {
        let reach = stride.checked_mul(i64::try_from(size - 1).ok()?)?;
        Some((low.checked_add(reach.min(0))?, high.checked_add(reach.max(0))?))
    };
    axes.try_fold((offset, offset), widen).ok_or_else(|| VerifyError("a position overflows 64 bits".into()))
}

fn product_type(dtype: DType) -> Checked {
    ensure!(dtype == DType::F32 || dtype.is_half(), "the operands are {dtype} instead of f32, bf16 or f16");
    Ok(())
}

fn unit_last_stride(name: &str, tensor: &Tensor) -> Checked {
    ensure!(matches!(tensor.layout.axes().last(), Some((1, _) | (_, 1))), "the last stride of {name} is not 1");
    Ok(())
}

fn is_index(dtype: DType) -> bool {
    matches!(dtype, DType::I32 | DType::I64)
}
