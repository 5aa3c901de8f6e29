//! Bodies that merge the partial results of split-KV. Each split has left its running sums, its maximum score and its
//! total.

use ferrofuse_ir::{Access, BinaryOp, Body, DType, Expr, ReduceOp, Scalar, Store, Tensor, UnaryOp, Value};

/// Puts the axis of the splits last.
const ORDER: [usize; 6] = [0, 1, 2, 3, 5, 4];

/// What a split stores after its sums, in this order.
enum Statistic {
    MaxScore,
    Total,
}

/// A body under construction.
pub(super) struct Merge<'a> {
    body: Body,
    splits: &'a Tensor,
    /// Where the merged result goes.
    to: Access,
    max_score: Value,
    /// The factor that rescales each split to that maximum.
    rescale: Value,
}

impl<'a> Merge<'a> {
    /// The channels of `result` are an axis of the body, and the splits are its row.
    pub fn new(splits: &'a Tensor, result: &Tensor) -> Merge<'a> {
        let mut to = result.layout.select(ORDER);
        (to.shape[5], to.strides[5]) = (splits.layout.shape[4], 0);
        let body = Body { dims: to.shape.clone(), row_axes: 1, ..Body::default() };
        let mut merge =
            Merge { body, splits, to: Access::direct(result.param, to), max_score: Value(0), rescale: Value(0) };
        let max_scores = merge.load_statistic(Statistic::MaxScore);
        merge.max_score = merge.float(Expr::Reduce(ReduceOp::Max, max_scores));
        let below = merge.float(Expr::Binary(BinaryOp::Sub, max_scores, merge.max_score));
        merge.rescale = merge.float(Expr::Unary(UnaryOp::Exp, below));
        merge
    }

    fn float(&mut self, expr: Expr) -> Value {
        self.body.push(DType::F32, expr)
    }

    fn sums(&self) -> Access {
        Access::direct(self.splits.param, self.splits.layout.select(ORDER))
    }

    /// Each split's maximum score or total, which follow its sums.
    fn load_statistic(&mut self, statistic: Statistic) -> Value {
        let mut access = self.sums();
        (access.at.offset, access.at.strides[4]) = (self.splits.layout.shape[5] as i64 - 2 + statistic as i64, 0);
        self.float(Expr::Load(access))
    }

    fn rescaled_sum(&mut self, each: Value) -> Value {
        let rescaled = self.float(Expr::Binary(BinaryOp::Mul, each, self.rescale));
        self.float(Expr::Reduce(ReduceOp::Sum, rescaled))
    }

    fn total(&mut self) -> Value {
        let totals = self.load_statistic(Statistic::Total);
        self.rescaled_sum(totals)
    }

    fn store(mut self, value: Value) -> Body {
        self.body.stores.push(Store { to: self.to, value });
        self.body
    }

    pub fn output(mut self, dtype: DType) -> Body {
        let values = self.float(Expr::Load(self.sums()));
        let (sum, total) = (self.rescaled_sum(values), self.total());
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
        let value = self.float(Expr::Binary(BinaryOp::Add, self.max_score, logarithm));
        self.store(value)
    }
}
