//! The rules of a [`Body`] and of a [`ScoreBody`].

use super::{Checked, Verifier, count, is_index, span};
use crate::{Access, Affine, Body, DType, Expr, Instr, Scalar, ScoreBody, ScoreExpr, Store, Value};

impl Verifier<'_> {
    pub(super) fn body(&self, body: &Body) -> Checked {
        count(&body.dims)?;
        ensure!(body.row_axes <= body.dims.len(), "a row has more axes than the index space");
        let reduces = body.instrs.iter().any(|instr| matches!(instr.expr, Expr::Reduce(..)));
        ensure!(reduces == (body.row_axes > 0), "a body has row axes exactly when it has a reduction");
        for (index, instr) in body.instrs.iter().enumerate() {
            let scope = Scope { dims: &body.dims, instrs: &body.instrs[..index] };
            self.instr(&scope, instr).map_err(|error| error.within(format_args!("v{index} = {}", instr.expr)))?;
        }
        let varying = body.varying_axes();
        body.stores.iter().try_for_each(|store| {
            self.store(body, &varying, store).map_err(|error| error.within(format_args!("the store to {}", store.to)))
        })
    }

    /// `tables` has the type of each table.
    pub(super) fn score_body(&self, body: &ScoreBody, tables: &[DType]) -> Checked {
        let mut instrs: Vec<Instr> = Vec::new();
        // Each input is checked as a constant of its type.
        let input = |dtype| Expr::Const(Scalar::from_bits(dtype, 0));
        for &(dtype, ref expr) in &body.instrs {
            let scope = Scope { dims: &[], instrs: &instrs };
            let expr = match *expr {
                ScoreExpr::Score => input(DType::F32),
                ScoreExpr::QueryPosition | ScoreExpr::KeyPosition => input(DType::I32),
                ScoreExpr::Lookup { table, index } => {
                    ensure!(table < tables.len(), "there is no table {table}");
                    ensure!(scope.dtype(index)? == DType::I32, "the index {index} is not i32");
                    input(tables[table])
                }
                ScoreExpr::Arithmetic(ref expr) => {
                    let is_arithmetic = !matches!(expr, Expr::Index(_) | Expr::Load(_) | Expr::Reduce(..));
                    ensure!(is_arithmetic, "{expr} is not arithmetic");
                    expr.clone()
                }
            };
            let instr = Instr { dtype, expr };
            self.instr(&scope, &instr).map_err(|error| error.within(format_args!("v{}", instrs.len())))?;
            instrs.push(instr);
        }
        ensure!(Scope { dims: &[], instrs: &instrs }.dtype(body.result)? == DType::F32, "the result is not an f32");
        Ok(())
    }

    fn instr(&self, scope: &Scope, &Instr { dtype, ref expr }: &Instr) -> Checked {
        let result = match *expr {
            Expr::Const(value) | Expr::Arg(value) => value.dtype(),
            Expr::Index(ref at) => {
                ensure!(is_index(dtype), "an index is i32 or i64");
                span(at.offset, scope.axes(at)?)?;
                dtype
            }
            Expr::Load(ref access) => self.access(scope, access)?,
            Expr::Unary(op, x) => {
                let operand = scope.dtype(x)?;
                ensure!(op.accepts(operand), "not defined for {operand}");
                operand
            }
            Expr::Binary(op, a, b) => {
                let operands = scope.common_dtype(a, b)?;
                ensure!(op.accepts(operands), "not defined for {operands}");
                if op.is_comparison() { DType::Bool } else { operands }
            }
            Expr::Select(condition, a, b) => {
                ensure!(scope.dtype(condition)? == DType::Bool, "the condition is not a bool");
                scope.common_dtype(a, b)?
            }
            Expr::Cast(x) => scope.dtype(x).map(|_| dtype)?,
            Expr::Bitcast(x) => {
                let from = scope.dtype(x)?;
                let fits = from.size() == dtype.size() && from != DType::Bool && dtype != DType::Bool;
                ensure!(fits, "the bits of {from} cannot be read as {dtype}");
                dtype
            }
            Expr::Reduce(op, x) => {
                let operand = scope.dtype(x)?;
                ensure!(op.binary().accepts(operand) && !operand.is_half(), "not defined for {operand}");
                operand
            }
        };
        ensure!(result == dtype, "gives {result} instead of {dtype}");
        Ok(())
    }

    /// Checks that an access stays in bounds, and gives its type.
    fn access(&self, scope: &Scope, access: &Access) -> Checked<DType> {
        for part in &access.indirect {
            ensure!(is_index(scope.dtype(part.index)?), "the index {} is not i32 or i64", part.index);
            ensure!(part.extent > 0, "an indirect part has no valid index");
        }
        let indirect = access.indirect.iter().map(|part| (part.extent, part.stride));
        self.inside(access.param, access.at.offset, scope.axes(&access.at)?.chain(indirect))
    }

    fn store(&self, body: &Body, varying: &[u64], store: &Store) -> Checked {
        let scope = Scope { dims: &body.dims, instrs: &body.instrs };
        let (target, value) = (self.access(&scope, &store.to)?, scope.dtype(store.value)?);
        ensure!(target == value, "writes {value} to a parameter of {target}");

        let long_axes: u64 = body.dims.iter().enumerate().map(|(axis, &size)| u64::from(size > 1) << axis).sum();
        let position = store.to.axes(varying);
        let once_a_row = (position | varying[store.value.index()]) & long_axes & body.row_mask() == 0;
        let writers = if once_a_row { long_axes & !body.row_mask() } else { long_axes };
        ensure!(writers & !position == 0 || !store.to.indirect.is_empty(), "several points write one element");
        Ok(())
    }
}

/// What an instruction or a store can refer to.
struct Scope<'a> {
    dims: &'a [usize],
    instrs: &'a [Instr],
}

impl Scope<'_> {
    fn dtype(&self, value: Value) -> Checked<DType> {
        ensure!(value.index() < self.instrs.len(), "{value} is used before it is defined");
        Ok(self.instrs[value.index()].dtype)
    }

    fn common_dtype(&self, a: Value, b: Value) -> Checked<DType> {
        let (first, second) = (self.dtype(a)?, self.dtype(b)?);
        ensure!(first == second, "mixes {first} and {second}");
        Ok(first)
    }

    fn axes(&self, at: &Affine) -> Checked<impl Iterator<Item = (usize, i64)>> {
        ensure!(at.strides.len() == self.dims.len(), "{} strides for {} axes", at.strides.len(), self.dims.len());
        Ok(self.dims.iter().copied().zip(at.strides.iter().copied()))
    }
}
