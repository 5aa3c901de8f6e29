//! The SSA program that attention runs on each score.

use crate::{DType, Expr, Value};

/// A function of a score, of the positions of its query and its key, and of the query's rows of some tables.
///
/// It is FlexAttention's `score_mod`: soft caps, ALiBi and other relative biases, and scales by position are all of
/// this form. A back end may also run it for keys that the query does not see, and then drops the result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ScoreBody {
    /// The instructions, each with the type of its result. Each uses earlier ones only.
    pub instrs: Vec<(DType, ScoreExpr)>,
    /// The new score, an `F32`.
    pub result: Value,
}

/// One step of a [`ScoreBody`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ScoreExpr {
    /// The scaled product of the query and the key, an `F32`.
    Score,
    /// The query's position in its sequence, an `I32`.
    QueryPosition,
    /// The key's, an `I32`.
    KeyPosition,
    /// An entry of the query's row of a table.
    Lookup {
        /// The table's place in [`Attention::tables`](crate::Attention::tables).
        table: usize,
        /// An `I32`, which is clamped to the entries there are.
        index: Value,
    },
    /// Any expression but an index, a load or a reduction.
    Arithmetic(Expr),
}

impl ScoreBody {
    /// The type of a value.
    pub fn dtype(&self, value: Value) -> DType {
        self.instrs[value.index()].0
    }
}
