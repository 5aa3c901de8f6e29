//! Bodies that merge the parts of the keys. Each part has left its running sums, then its top score and its total.

use ferrofuse_ir::{Access, BinaryOp, Body, DType, Expr, ReduceOp, Scalar, Store, Tensor, UnaryOp, Value};

/// Puts the axis of the parts last.
const ORDER: [usize; 6] = [0, 1, 2, 3, 5, 4];

/// A body in the making.
pub(super) struct Merge<'a> {
    body: Body,
    parts: &'a Tensor,
    /// Where the merged result goes.
    to: Access,
    top: Value,
    /// What brings each part to that top.
    fade: Value,
}

impl<'a> Merge<'a> {
    /// The channels of `result` are an axis of the body, and the parts are its row.
    pub fn new(parts: &'a Tensor, result: &Tensor) -> Merge<'a> {
        let mut to = result.layout.select(ORDER);
        (to.shape[5], to.strides[5]) = (parts.layout.shape[4], 0);
        let body = Body { dims: to.shape.clone(), row_axes: 1, ..Body::default() };
        let mut merge = Merge { body, parts, to: Access::direct(result.param, to), top: Value(0), fade: Value(0) };
        let tops = merge.load_behind(0);
        merge.top = merge.float(Expr::Reduce(ReduceOp::Max, tops));
        let below = merge.float(Expr::Binary(BinaryOp::Sub, tops, merge.top));
        merge.fade = merge.float(Expr::Unary(UnaryOp::Exp, below));
        merge
    }

    fn float(&mut self, expr: Expr) -> Value {
        self.body.push(DType::F32, expr)
    }

    fn sums(&self) -> Access {
        Access::direct(self.parts.param, self.parts.layout.select(ORDER))
    }

    /// Each part's top, for 0, or its total, for 1.
    fn load_behind(&mut self, place: i64) -> Value {
        let mut access = self.sums();
        (access.at.offset, access.at.strides[4]) = (self.parts.layout.shape[5] as i64 - 2 + place, 0);
        self.float(Expr::Load(access))
    }

    fn faded_sum(&mut self, each: Value) -> Value {
        let faded = self.float(Expr::Binary(BinaryOp::Mul, each, self.fade));
        self.float(Expr::Reduce(ReduceOp::Sum, faded))
    }

    fn total(&mut self) -> Value {
        let totals = self.load_behind(1);
        self.faded_sum(totals)
    }

    fn store(mut self, value: Value) -> Body {
        self.body.stores.push(Store { to: self.to, value });
        self.body
    }

    pub fn output(mut self, dtype: DType) -> Body {
        let values = self.float(Expr::Load(self.sums()));
        let (sum, total) = (self.faded_sum(values), self.total());
        // The total is at least 1 unless no key was seen, and then the sum is 0.
        let least = self.float(Expr::Const(Scalar::from_f64(DType::F32, 0.5)));
        let divisor = self.float(Expr::Binary(BinaryOp::Max, total, least));
        let mean = self.float(Expr::Binary(BinaryOp::Div, sum, divisor));
        let value = self.body.push(dtype, Expr::Cast(mean));
        self.store(value)
    }

    pub fn log_sum_exp(mut self) -> Body {
        let total = self.total();
        let logarithm = self.float(Expr::Unary(UnaryOp::Log, total));
        let value = self.float(Expr::Binary(BinaryOp::Add, self.top, logarithm));
        self.store(value)
    }
}
