//! Runs a score body, as a pointwise body over some of one query's scores.

use std::ops::Range;

use ferrofuse_ir::{
    Access, Affine, Attention, BinaryOp, Body, DType, Expr, Indirect, Param, ScoreBody, ScoreExpr, Store, Value,
};

use crate::body::Bytecode;
use crate::memory::Address;
use crate::simd::InstructionSet;
use crate::view::View;

/// The most scores of one run.
const POINTS: usize = 512;

/// The body's parameters: the scores, the positions of the query and of the first key, and then a row of each table.
const SCORES: usize = 0;
const POSITIONS: usize = 1;
const TABLES: usize = 2;

/// Scales products and applies a score body to them, in place.
pub(super) struct ScoreModifier {
    code: Bytecode,
    /// The distance between the scores of neighbouring keys.
    stride: usize,
    /// The bytes of an element of each table.
    sizes: Vec<usize>,
}

impl ScoreModifier {
    pub fn new(
        op: &Attention,
        score: &ScoreBody,
        params: &[Param],
        stride: usize,
        set: InstructionSet,
    ) -> ScoreModifier {
        let along = |offset, step| Affine { offset, strides: [step][..].into() };
        let scores = Access::direct(SCORES, along(0, stride as i64));
        let mut body = Body { dims: [POINTS][..].into(), ..Body::default() };
        let product = body.push(DType::F32, Expr::Load(scores.clone()));
        let scale = body.push(DType::F32, Expr::Arg(op.scale));
        let query = body.push(DType::I32, Expr::Load(Access::direct(POSITIONS, along(0, 0))));
        let first_key = body.push(DType::I32, Expr::Load(Access::direct(POSITIONS, along(1, 0))));
        let step = body.push(DType::I32, Expr::Index(along(0, 1)));

        let mut values: Vec<Value> = Vec::new();
        for &(dtype, ref expr) in &score.instrs {
            let value = match *expr {
                ScoreExpr::Score => body.push(dtype, Expr::Binary(BinaryOp::Mul, product, scale)),
                ScoreExpr::QueryPosition => query,
                ScoreExpr::KeyPosition => body.push(dtype, Expr::Binary(BinaryOp::Add, first_key, step)),
                ScoreExpr::Lookup { table, index } => {
                    let ([.., extent], [.., stride]) = (op.tables[table].dims::<4>(), op.tables[table].strides::<4>());
                    let indirect = vec![Indirect { index: values[index.index()], stride, extent }];
                    body.push(dtype, Expr::Load(Access { param: TABLES + table, at: along(0, 0), indirect }))
                }
                ScoreExpr::Arithmetic(ref expr) => {
                    let mut expr = expr.clone();
                    expr.map_operands(|value| values[value.index()]);
                    body.push(dtype, expr)
                }
            };
            values.push(value);
        }
        body.stores.push(Store { to: scores, value: values[score.result.index()] });
        let sizes = op.tables.iter().map(|table| params[table.param].dtype.size()).collect();
        ScoreModifier { code: Bytecode::new(&body, set), stride, sizes }
    }

    /// The tables of one launch.
    pub fn tables(&self, op: &Attention, params: &[Address]) -> Vec<View<4>> {
        op.tables.iter().zip(&self.sizes).map(|(table, &size)| View::new(table, params, size)).collect()
    }

    /// `rows` are the query's rows of the tables, and `scores` must hold its product with each of `keys`.
    pub unsafe fn apply(
        &self,
        rows: impl Iterator<Item = Address>,
        position: i32,
        keys: Range<usize>,
        scores: *mut f32,
    ) {
        let mut params = [Address(std::ptr::null_mut()); TABLES + Attention::MAX_TABLES];
        params[TABLES..].iter_mut().zip(rows).for_each(|(param, row)| *param = row);
        for first in keys.clone().step_by(POINTS) {
            let mut positions = [position, first as i32];
            params[SCORES] = Address(scores.wrapping_add((first - keys.start) * self.stride).cast());
            params[POSITIONS] = Address(positions.as_mut_ptr().cast());
            // SAFETY: the caller vouches for the scores and the rows, and a look-up stays within its row.
            unsafe { self.code.run_first(&params, POINTS.min(keys.end - first)) };
        }
    }
}
