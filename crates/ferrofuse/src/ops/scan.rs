//! Running combinations along an axis.

use ferrofuse_ir::ReduceOp;

use super::helpers::example;
use super::promote::working_type;
use super::reduce::combined_type;
use crate::graph::Op;
use crate::{Array, Integer, Result, shape};

macro_rules! scans {
    ($($(#[$doc:meta])* $name:ident => $op:ident, $result:literal;)+) => {$(
        $(#[$doc])*
        #[doc = example!(
            "let x = Array::from([2, 1, 4, 3]);",
            concat!("assert_eq!(x.", stringify!($name), "(0).to_vec::<i32>()?, ", $result, ");"),
        )]
        #[track_caller]
        pub fn $name(&self, axis: impl Integer) -> Array {
            Array::op(stringify!($name), &[self], || self.scan(ReduceOp::$op, shape::axis(axis, self.ndim())?))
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

    pub(crate) fn scan(&self, op: ReduceOp, axis: usize) -> Result<Array> {
        self.check()?;
        let dtype = combined_type(op, self.dtype());
        let wide = self.cast(working_type(dtype))?.reshaped(&self.around(axis))?;
        Array::primitive(Op::Scan(op), &[&wide], wide.shape(), wide.dtype())?.reshaped(self.shape())?.cast(dtype)
    }
}
