//! Runs a [`Body`]: one instruction at a time, over a batch of whole rows.

use std::ops::Range;

use super::{Buffer, Total, clamp, in_range};
use crate::{Access, Affine, Body, Expr, Instr, Scalar, Value};

/// The points of a batch, unless one row has more.
const BATCH: usize = 1024;

pub(super) fn run(body: &Body, buffers: &mut [Buffer]) {
    let row: usize = body.split_dims().1.iter().product();
    let step = row * (BATCH / row).max(1);
    for start in (0..body.size()).step_by(step) {
        let mut batch = Batch { dims: &body.dims, row, points: start..body.size().min(start + step), values: vec![] };
        for instr in &body.instrs {
            batch.values.push(batch.evaluate(instr, buffers));
        }
        for store in &body.stores {
            for (position, &value) in batch.positions(&store.to, in_range).zip(batch.of(store.value)) {
                if let Some(position) = position {
                    buffers[store.to.param].set(position, value);
                }
            }
        }
    }
}

struct Batch<'a> {
    dims: &'a [usize],
    /// The points of one row.
    row: usize,
    points: Range<usize>,
    /// For each instruction so far, its value at each point.
    values: Vec<Vec<Scalar>>,
}

impl Batch<'_> {
    fn evaluate(&self, &Instr { dtype, ref expr }: &Instr, buffers: &[Buffer]) -> Vec<Scalar> {
        match *expr {
            Expr::Const(value) | Expr::Arg(value) => vec![value; self.points.len()],
            Expr::Index(ref at) => self.affine(at).map(|index| Scalar::from_i128(dtype, index.into())).collect(),
            Expr::Load(ref access) => {
                let positions = self.positions(access, |index, extent| Some(clamp(index, extent)));
                positions.flatten().map(|position| buffers[access.param].get(position)).collect()
            }
            Expr::Unary(op, x) => self.of(x).iter().map(|&x| op.apply(x)).collect(),
            Expr::Binary(op, a, b) => self.of(a).iter().zip(self.of(b)).map(|(&a, &b)| op.apply(a, b)).collect(),
            Expr::Select(condition, a, b) => {
                let choose = |(point, holds): (usize, &Scalar)| self.of(if holds.bits() != 0 { a } else { b })[point];
                self.of(condition).iter().enumerate().map(choose).collect()
            }
            Expr::Cast(x) => self.of(x).iter().map(|x| x.cast(dtype)).collect(),
            Expr::Bitcast(x) => self.of(x).iter().map(|x| Scalar::from_bits(dtype, x.bits())).collect(),
            Expr::Reduce(op, x) => {
                let reduce = |row: &[Scalar]| {
                    let mut total = Total::new(op, dtype);
                    row.iter().for_each(|&value| total.add(value));
                    std::iter::repeat_n(total.value(), row.len())
                };
                self.of(x).chunks(self.row).flat_map(reduce).collect()
            }
        }
    }

    fn of(&self, value: Value) -> &[Scalar] {
        &self.values[value.index()]
    }

    fn affine(&self, at: &Affine) -> impl Iterator<Item = i64> {
        let layout = at.over(self.dims);
        self.points.clone().map(move |point| layout.position(point))
    }

    /// The position at each point, where `resolve` accepts every indirect index.
    fn positions(
        &self,
        access: &Access,
        resolve: fn(Scalar, usize) -> Option<usize>,
    ) -> impl Iterator<Item = Option<usize>> {
        self.affine(&access.at).enumerate().map(move |(point, mut position)| {
            for part in &access.indirect {
                position += resolve(self.of(part.index)[point], part.extent)? as i64 * part.stride;
            }
            Some(position as usize)
        })
    }
}
