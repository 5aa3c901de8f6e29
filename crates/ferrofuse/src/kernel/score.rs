//! Turns a function of one attention score into a [`ScoreBody`].

use std::cell::RefCell;

use ferrofuse_ir::{Expr, Indirect, Instr, Scalar, ScoreBody, ScoreExpr};

use super::{Builder, Point, Value};
use crate::error::ensure;
use crate::{Array, DType, Error, ErrorKind, Result};

/// The first instructions of the builder are placeholders for these.
const INPUTS: [(DType, ScoreExpr); 3] =
    [(DType::F32, ScoreExpr::Score), (DType::I32, ScoreExpr::QueryPosition), (DType::I32, ScoreExpr::KeyPosition)];

/// One score of attention, as [`AttentionOptions::score_mod`](crate::fast::AttentionOptions::score_mod) sees it.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Score<'a> {
    /// The scaled product of the query and the key, as `f32`.
    pub value: Value<'a>,
    /// The query's position in its sequence, as `i32`. The last query is aligned with the last key.
    pub query_position: Value<'a>,
    /// The key's position, as `i32`.
    pub key_position: Value<'a>,
}

impl<'a> Score<'a> {
    fn placeholder(point: &'a Point) -> Score<'a> {
        let [value, query_position, key_position] =
            INPUTS.map(|(dtype, _)| point.value(true, &|_| Ok((dtype, Expr::Const(Scalar::from_bits(dtype, 0))))));
        Score { value, query_position, key_position }
    }

    /// How many positions the key is before the query.
    pub fn distance(self) -> Value<'a> {
        self.query_position - self.key_position
    }

    /// An entry of this query's row of a table, which broadcasts to `[batch, heads, queries, entries]`.
    ///
    /// The index is an `i32`, and is clamped to the entries there are. A float comes as `f32`.
    pub fn look_up(self, table: &Array, index: impl super::IntoValue<'a>) -> Value<'a> {
        let index = index.coerce(self.key_position);
        let entry = self.value.point.derived(&[index], &|builder| {
            let load = builder.load(table, vec![Indirect { index: index.id, stride: 0, extent: 1 }]);
            ensure!(table.ndim() > 0 && table.dim(-1) > 0, Shape, "a table needs a last axis with at least one entry");
            ensure!(index.dtype == DType::I32, DType, "the index into a table must be i32, not {}", index.dtype);
            Ok(load)
        });
        if entry.dtype.is_float() { entry.astype(DType::F32) } else { entry }
    }
}

/// A score body or the first error in it, and the tables that it looks up.
#[derive(Clone, Debug)]
pub(crate) struct ScoreMod {
    pub body: Result<ScoreBody>,
    pub tables: Vec<Array>,
}

impl ScoreMod {
    pub fn trace(function: impl FnOnce(Score<'_>) -> Value<'_>) -> ScoreMod {
        let point = Point(RefCell::default());
        let Value { id, dtype, .. } = function(Score::placeholder(&point));
        ScoreMod::finish(point, id, dtype)
    }

    fn finish(point: Point, result: ferrofuse_ir::Value, dtype: DType) -> ScoreMod {
        if dtype != DType::F32 {
            point.fail(Error::new(ErrorKind::DType, format!("a score must be f32, not {dtype}")));
        }
        let Builder { body, inputs: tables, error } = point.0.into_inner();
        let mut instrs = INPUTS.to_vec();
        for Instr { dtype, expr } in body.instrs.into_iter().skip(INPUTS.len()) {
            let expr = match expr {
                Expr::Load(access) => ScoreExpr::Lookup { table: access.param, index: access.indirect[0].index },
                expr => ScoreExpr::Arithmetic(expr),
            };
            instrs.push((dtype, expr));
        }
        ScoreMod { body: error.map_or(Ok(ScoreBody { instrs, result }), Err), tables }
    }
}
