//! Turns a function of one attention score into a [`ScoreBody`].

use std::cell::RefCell;

use ferrofuse_ir::{Expr, Indirect, Instr, Scalar, ScoreBody, ScoreExpr};

use super::{Draft, Point, Value};
use crate::error::ensure;
use crate::{Array, DType, Result};

/// The first instructions of the draft are constants that stand for these.
const INPUTS: [(DType, ScoreExpr); 3] =
    [(DType::F32, ScoreExpr::Score), (DType::I32, ScoreExpr::QueryPosition), (DType::I32, ScoreExpr::KeyPosition)];

/// One score of attention, as [`AttentionOptions::score_mod`](crate::fast::AttentionOptions::score_mod) sees it.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Score<'a> {
    /// The scaled product of the query and the key, as `f32`.
    pub value: Value<'a>,
    /// The query's position in its sequence, as `i32`. The last query stands at the last key.
    pub query_position: Value<'a>,
    /// The key's position, as `i32`.
    pub key_position: Value<'a>,
}

impl<'a> Score<'a> {
    /// How many positions the key lies before the query.
    pub fn distance(self) -> Value<'a> {
        self.query_position - self.key_position
    }

    /// An entry of this query's row of a table, which broadcasts to `[batch, heads, queries, entries]`.
    ///
    /// The index is an `i32`, and is clamped to the entries there are. A float comes as `f32`.
    pub fn look_up(self, table: &Array, index: impl super::IntoValue<'a>) -> Value<'a> {
        let index = index.coerce(self.key_position);
        let entry = self.value.point.derived(&[index], |draft| {
            let load = draft.load(table, vec![Indirect { index: index.id, stride: 0, extent: 1 }]);
            ensure!(table.ndim() > 0 && table.dim(-1) > 0, Shape, "a table needs a last axis with at least one entry");
            ensure!(index.dtype == DType::I32, DType, "the index into a table must be i32, not {}", index.dtype);
            Ok(load)
        });
        if entry.dtype.is_float() { entry.astype(DType::F32) } else { entry }
    }
}

/// A score body or the first mistake in it, and the tables that it looks up.
#[derive(Clone, Debug)]
pub(crate) struct ScoreMod {
    pub body: Result<ScoreBody>,
    pub tables: Vec<Array>,
}

impl ScoreMod {
    pub fn trace(function: impl FnOnce(Score<'_>) -> Value<'_>) -> ScoreMod {
        let point = Point(RefCell::default());
        let [value, query_position, key_position] =
            INPUTS.map(|(dtype, _)| point.value(true, |_| Ok((dtype, Expr::Const(Scalar::from_bits(dtype, 0))))));
        let Value { id: result, dtype, .. } = function(Score { value, query_position, key_position });
        point.attempt(|_| {
            ensure!(dtype == DType::F32, DType, "a score must be f32, not {dtype}");
            Ok(())
        });

        let Draft { body, inputs: tables, error } = point.0.into_inner();
        let convert = |Instr { dtype, expr }| match expr {
            Expr::Load(access) => (dtype, ScoreExpr::Lookup { table: access.param, index: access.indirect[0].index }),
            expr => (dtype, ScoreExpr::Arithmetic(expr)),
        };
        let instrs = INPUTS.into_iter().chain(body.instrs.into_iter().skip(INPUTS.len()).map(convert)).collect();
        ScoreMod { body: error.map_or(Ok(ScoreBody { instrs, result }), Err), tables }
    }
}
