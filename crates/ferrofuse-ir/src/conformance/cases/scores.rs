//! Score bodies for attention.

use crate::conformance::{Builder, Fill};
use crate::{BinaryOp, DType, Expr, Layout, Scalar, ScoreBody, ScoreExpr, Tensor, UnaryOp, Value};

/// A kind of score body.
#[derive(Clone, Copy, Debug)]
pub enum ScoreMod {
    /// `cap · tanh(score / cap)`.
    SoftCap,
    /// Each query adds a bias of its own to the keys at up to this many distances.
    ByDistance(usize),
    /// A scale by the query's position, a slope for each head, and minus infinity for the keys that a table of bools
    /// hides.
    Mixed,
}

#[derive(Default)]
struct Writer(Vec<(DType, ScoreExpr)>);

impl Writer {
    fn push(&mut self, dtype: DType, expr: ScoreExpr) -> Value {
        self.0.push((dtype, expr));
        Value(self.0.len() as u32 - 1)
    }

    fn float(&mut self, expr: Expr) -> Value {
        self.push(DType::F32, ScoreExpr::Arithmetic(expr))
    }

    fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Value {
        let dtype = if op.is_comparison() { DType::Bool } else { self.0[a.index()].0 };
        self.push(dtype, ScoreExpr::Arithmetic(Expr::Binary(op, a, b)))
    }

    fn with_number(&mut self, op: BinaryOp, a: Value, number: f64) -> Value {
        let dtype = self.0[a.index()].0;
        let b = self.push(dtype, ScoreExpr::Arithmetic(Expr::Arg(Scalar::from_f64(dtype, number))));
        self.binary(op, a, b)
    }
}

impl ScoreMod {
    /// The body and its tables, for scores of `[batch, heads, queries, keys]` from operands of `dtype`.
    pub(super) fn build(self, b: &Builder, dtype: DType, scores: [usize; 4]) -> (ScoreBody, Vec<Tensor>) {
        let ([batch, heads, queries, keys], mut w) = (scores, Writer::default());
        let score = w.push(DType::F32, ScoreExpr::Score);
        let [query, key] = [ScoreExpr::QueryPosition, ScoreExpr::KeyPosition].map(|input| w.push(DType::I32, input));
        let distance = w.binary(BinaryOp::Sub, query, key);
        let (result, tables) = match self {
            ScoreMod::SoftCap => {
                let ratio = w.with_number(BinaryOp::Mul, score, 0.5);
                let bounded = w.float(Expr::Unary(UnaryOp::Tanh, ratio));
                (w.with_number(BinaryOp::Mul, bounded, 2.0), Vec::new())
            }
            ScoreMod::ByDistance(distances) => {
                let by_token = Layout::contiguous(&[batch, queries, heads, distances]).select([0, 2, 1, 3]);
                let entry = w.push(dtype, ScoreExpr::Lookup { table: 0, index: distance });
                let bias = w.float(Expr::Cast(entry));
                let biased = w.binary(BinaryOp::Add, score, bias);
                let is_near = w.with_number(BinaryOp::Lt, distance, distances as f64);
                let table = b.tensor(dtype, by_token, Fill::uniform(-2.0, 2.0));
                (w.float(Expr::Select(is_near, biased, score)), vec![table])
            }
            ScoreMod::Mixed => {
                let period = w.with_number(BinaryOp::Rem, query, 3.0);
                let scale = w.float(Expr::Cast(period));
                let scaled = w.binary(BinaryOp::Mul, score, scale);
                let slope = w.push(DType::F32, ScoreExpr::Lookup { table: 0, index: key });
                let steps = w.float(Expr::Cast(distance));
                let penalty = w.binary(BinaryOp::Mul, slope, steps);
                let sloped = w.binary(BinaryOp::Sub, scaled, penalty);
                let is_seen = w.push(DType::Bool, ScoreExpr::Lookup { table: 1, index: key });
                let hidden = w.float(Expr::Const(Scalar::from_f64(DType::F32, f64::NEG_INFINITY)));
                let slopes = Layout::strided(&[batch, heads, queries, 1], &[0, 1, 0, 0], 0);
                let by_key = Layout::strided(&scores, &[1, 0, 0, batch as i64], 0);
                let tables = vec![
                    b.tensor(DType::F32, slopes, Fill::uniform(0.0, 2.0 / keys as f64)),
                    b.tensor(DType::Bool, by_key, Fill::cycle([0.0, 1.0, 1.0, 1.0, 0.0])),
                ];
                (w.float(Expr::Select(is_seen, sloped, hidden)), tables)
            }
        };
        (ScoreBody { instrs: w.0, result }, tables)
    }
}
