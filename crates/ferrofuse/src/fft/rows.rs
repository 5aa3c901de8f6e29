//! The transform along the last axis, without scaling: a host function on the CPU, and [`stages`] on other devices.

use ferrofuse_fft::Transform::{self, Forward, Inverse, RealForward, RealInverse};

use super::{resized, stages};
use crate::ops::literal;
use crate::{Array, Custom, DType, Device, HostArray, Result, r#where};

/// The transform of `n` points of each row. Rows have the length and the type that the kind takes.
pub(super) fn transform(kind: Transform, n: usize, x: &Array) -> Result<Array> {
    Ok(Array::custom(Rows { kind, n }, &[x.lowered()])?.remove(0).raised(kind != RealInverse))
}

/// Complex arrays go in and out as their pairs.
#[derive(Clone, Copy)]
struct Rows {
    kind: Transform,
    n: usize,
}

impl Rows {
    fn input(self, pairs: &Array) -> Array {
        pairs.clone().raised(self.kind != RealForward)
    }

    /// For each of the first `n / 2 + 1` frequencies of a real signal, how often it or its conjugate occurs among all `n`.
    fn multiplicities(self) -> Result<Array> {
        let frequencies = Array::positions(&[self.n / 2 + 1])?;
        let is_dc_or_nyquist = (frequencies * literal(2) % self.n).equal(literal(0));
        r#where(&is_dc_or_nyquist, 1.0, 2.0).checked()
    }
}

impl Custom for Rows {
    fn name(&self) -> &'static str {
        "fft"
    }

    fn results(&self, inputs: &[&Array]) -> Result<Vec<(Vec<usize>, DType)>> {
        let x = self.input(inputs[0]);
        let row = match self.kind {
            Forward | Inverse => &[self.n, 2][..],
            RealForward => &[self.n / 2 + 1, 2],
            RealInverse => &[self.n],
        };
        Ok(vec![([&x.shape()[..x.ndim() - 1], row].concat(), DType::F32)])
    }

    fn decompose(&self, inputs: &[&Array]) -> Result<Option<Vec<Array>>> {
        let x = self.input(inputs[0]);
        if x.size() == 0 {
            return Ok(Some(vec![Array::literal(0, &self.results(inputs)?[0].0, DType::F32)?]));
        }
        if x.device().same_hardware(&Device::cpu()) {
            return Ok(None);
        }
        let last = x.ndim() - 1;
        let y = match self.kind {
            Forward => stages::transform(&x, -1.0)?,
            Inverse => stages::transform(&x, 1.0)?,
            RealForward => resized(&stages::transform(&x.cast(DType::C64)?, -1.0)?, last, self.n / 2 + 1),
            RealInverse => stages::transform(&resized(&(x * self.multiplicities()?), last, self.n), 1.0)?.real(),
        };
        Ok(Some(vec![y.lowered().clone()]))
    }

    fn run(&self, inputs: &[HostArray<&[u8]>], results: &mut [HostArray<&mut [u8]>]) -> Result<()> {
        ferrofuse_fft::transform(self.kind, self.n, inputs[0].values(), results[0].values_mut());
        Ok(())
    }

    fn vjp(&self, _: &[Array], _: &[Array], cotangents: &[Option<Array>], _: &[bool]) -> Result<Vec<Option<Array>>> {
        let Some(g) = &cotangents[0] else { return Ok(vec![None]) };
        let (g, n) = (g.clone().raised(self.kind != RealInverse), self.n);
        let pulled = match self.kind {
            Forward => transform(Inverse, n, &g)?,
            Inverse => transform(Forward, n, &g)?,
            RealForward => transform(RealInverse, n, &(g / self.multiplicities()?))?,
            RealInverse => transform(RealForward, n, &g)? * self.multiplicities()?,
        };
        Ok(vec![Some(pulled.lowered().clone())])
    }

    fn vmap(&self, inputs: &[Array], _: &[bool]) -> Result<Vec<Array>> {
        Array::custom(*self, &[&inputs[0]])
    }
}
