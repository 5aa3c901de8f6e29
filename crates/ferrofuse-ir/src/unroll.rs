//! Unrolls the short rows of a body, which turns its reductions into chains of binary operations.

use crate::{Access, Affine, Body, Expr, Store, Value};

impl Body {
    /// The body over the axes that number its rows, in which one point does the work of a whole row.
    ///
    /// A value that varies along the row appears once for each of its positions, so this is for short rows.
    pub fn with_rows_unrolled(&self) -> Body {
        let (outer, row) = self.split_dims();
        let (varying, length) = (self.varying_axes(), row.iter().product::<usize>());
        let copies = |axes: u64| if axes & self.row_mask() == 0 { 1 } else { length };
        let placed = |at: &Affine, position: usize| Affine {
            offset: at.over(&self.dims).select(outer.len()..self.dims.len()).position(position),
            strides: at.strides[..outer.len()].into(),
        };

        let mut body = Body { dims: outer.into(), ..Body::default() };
        // For each value, what stands for it at each position of the row, or at all of them.
        let mut unrolled: Vec<Vec<Value>> = Vec::with_capacity(self.instrs.len());
        let pick =
            |all: &[Vec<Value>], value: Value, position: usize| all[value.index()][position % all[value.index()].len()];
        for (instr, &axes) in self.instrs.iter().zip(&varying) {
            let values = if let Expr::Reduce(op, operand) = instr.expr {
                let terms = (0..length).map(|position| pick(&unrolled, operand, position));
                Vec::from_iter(terms.reduce(|a, b| body.push(instr.dtype, Expr::Binary(op.binary(), a, b))))
            } else {
                let copy = |position| {
                    let mut expr = instr.expr.clone();
                    expr.map_operands(|operand| pick(&unrolled, operand, position));
                    if let Expr::Index(at) | Expr::Load(Access { at, .. }) = &mut expr {
                        *at = placed(at, position);
                    }
                    body.push(instr.dtype, expr)
                };
                (0..copies(axes)).map(copy).collect()
            };
            unrolled.push(values);
        }
        for Store { to, value } in &self.stores {
            for position in 0..copies(to.axes(&varying) | varying[value.index()]) {
                let mut to = Access { at: placed(&to.at, position), ..to.clone() };
                to.indirect.iter_mut().for_each(|part| part.index = pick(&unrolled, part.index, position));
                body.stores.push(Store { to, value: pick(&unrolled, *value, position) });
            }
        }
        body
    }
}
