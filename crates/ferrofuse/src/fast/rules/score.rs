//! A score body as ordinary ops.

use ferrofuse_ir::{Expr, ScoreBody, ScoreExpr, Value};
use smallvec::smallvec;

use crate::graph::Op;
use crate::{Array, DType, Result};

/// What a body makes of `scores`, `[batch, heads, queries, keys]`. Its `f32` values take on their type.
///
/// The positions of the queries and of the keys broadcast to that shape, and each table has the same first three axes.
pub(super) fn modified(body: &ScoreBody, scores: &Array, positions: &[Array; 2], tables: &[Array]) -> Result<Array> {
    let (shape, mut values) = (scores.shape(), Vec::<Array>::new());
    for &(dtype, ref expr) in &body.instrs {
        let dtype = if dtype == DType::F32 { scores.dtype() } else { dtype };
        let apply = |op, operands: &[Value]| {
            let operands: Vec<&Array> = operands.iter().map(|operand| &values[operand.index()]).collect();
            Array::primitive(op, &operands, shape, dtype)
        };
        let value = match *expr {
            ScoreExpr::Score => scores.clone(),
            ScoreExpr::QueryPosition => positions[0].cast(dtype)?.spread(shape)?,
            ScoreExpr::KeyPosition => positions[1].cast(dtype)?.spread(shape)?,
            ScoreExpr::Lookup { table, index } => {
                let (table, index) = (&tables[table], &values[index.index()]);
                Array::primitive(Op::Gather(smallvec![3]), &[table, index], shape, table.dtype())?.cast(dtype)?
            }
            ScoreExpr::Arithmetic(ref expr) => match *expr {
                Expr::Const(value) | Expr::Arg(value) => apply(Op::Constant(value.cast(dtype)), &[])?,
                Expr::Unary(op, x) => apply(Op::Unary(op), &[x])?,
                Expr::Binary(op, a, b) => apply(Op::Binary(op), &[a, b])?,
                Expr::Select(condition, a, b) => apply(Op::Select, &[condition, a, b])?,
                Expr::Cast(x) => values[x.index()].cast(dtype)?,
                _ => unreachable!("the values of a kernel cannot write {expr}"),
            },
        };
        values.push(value);
    }
    Ok(values.swap_remove(body.result.index()))
}
