//! Prefix scans along an axis.

use ferrofuse_ir::ReduceOp;

use super::helpers::{along, example};
use super::promote::working_type;
use super::reduce::combined_type;
use crate::graph::Op;
use crate::{Array, Integer, Result, Slice, shape};

macro_rules! scans {
    ($($(#[$doc:meta])* $name:ident => $op:ident, $result:literal;)+) => {$(
        $(#[$doc])*
        #[doc = example!(
            "let x = Array::from([2, 1, 4, 3]);",
            concat!("assert_eq!(x.", stringify!($name), "(0).to_vec::<i32>()?, ", $result, ");"),
        )]
        #[track_caller]
        pub fn $name(&self, axis: impl Integer) -> Array {
            self.scan_op(stringify!($name), ReduceOp::$op, axis.to_i64())
        }
    )+};
}

impl Array {
    scans! {
        /// The running sum along an axis, of the type that [`Array::sum`] gives.
        cumsum => Sum, "[2, 3, 7, 10]";
        /// The running product along an axis, of the type that [`Array::prod`] gives.
        cumprod => Prod, "[2, 2, 8, 24]";
        /// The largest element so far along an axis; NaN from the first NaN on.
        cummax => Max, "[2, 2, 4, 4]";
        /// The smallest element so far along an axis; NaN from the first NaN on.
        cummin => Min, "[2, 1, 1, 1]";
    }

    /// The running [`Array::logsumexp`] along an axis.
    #[doc = example!("assert!(Array::from([900, 900]).logcumsumexp(0).slice(s![1]).allclose(900.6931).item::<bool>()?);")]
    #[track_caller]
    pub fn logcumsumexp(&self, axis: impl Integer) -> Array {
        Array::op("logcumsumexp", &[self], || {
            let axis = shape::axis(axis, self.ndim())?;
            self.in_working_float(|x| x.prefixes(axis, &|a, b| a.logaddexp(b)))
        })
    }

    /// The inclusive scan by any associative function, in linear work and a logarithmic number of ops.
    pub(crate) fn prefixes(&self, axis: usize, combine: &dyn Fn(&Array, &Array) -> Array) -> Result<Array> {
        let size = self.dim(axis);
        if size < 2 {
            return Ok(self.clone());
        }
        let every_other = |start: usize, end: usize| along(axis, Slice::from(start..end).step(2));
        let (odd, even) = (every_other(1, size), every_other(2, size));
        let pairs = combine(&self.slice(&every_other(0, size - 1)), &self.slice(&odd)).checked()?;
        let at_odd = pairs.prefixes(axis, combine)?;
        let at_even = combine(&at_odd.slice(&along(axis, ..(size - 1) / 2)), &self.slice(&even));
        self.slice_update(&odd, at_odd).slice_update(&even, at_even).checked()
    }

    #[track_caller]
    #[inline(never)]
    fn scan_op(&self, name: &'static str, op: ReduceOp, axis: i64) -> Array {
        Array::op(name, &[self], || self.scan(op, shape::axis(axis, self.ndim())?))
    }

    pub(crate) fn scan(&self, op: ReduceOp, axis: usize) -> Result<Array> {
        self.check()?;
        let dtype = combined_type(op, self.dtype());
        let wide = self.cast(working_type(dtype))?.reshaped(&self.around(axis))?;
        Array::primitive(Op::Scan(op), &[&wide], wide.shape(), wide.dtype())?.reshaped(self.shape())?.cast(dtype)
    }
}
