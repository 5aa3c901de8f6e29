//! Turns each primitive on complex arrays into primitives on real ones.

use ferrofuse_ir::{BinaryOp, ReduceOp, Scalar, UnaryOp};

use super::{functions, join};
use crate::error::bail;
use crate::graph::{Op, Recipe, Trace};
use crate::ops::along;
use crate::{Array, DType, Device, Result, shape};

/// The replacement for a node with a complex input or a complex result.
pub(crate) fn lower(
    Recipe { op, inputs }: Recipe,
    shape: &[usize],
    dtype: DType,
    device: Device,
    trace: Option<&Trace>,
) -> Result<Array> {
    shape::check_size(shape, dtype)?;
    let _scope = device.enter();
    let on_pairs = |op: Op| {
        let recipe = Recipe { op, inputs: inputs.iter().map(|input| input.lowered().clone()).collect() };
        if dtype != DType::C64 {
            return Array::assemble(recipe, shape, dtype, device.clone(), trace);
        }
        Array::assemble(recipe, &[shape, &[2]].concat(), DType::F32, device.clone(), trace)?.view_as_complex().checked()
    };
    let on_each_part = |op: &Op| {
        let [real, imag] = [0, 1].map(|index| {
            let part = |input: &Array| if input.is_complex() { input.part(index) } else { Ok(input.clone()) };
            let parts = inputs.iter().map(part).collect::<Result<Vec<_>>>()?;
            Array::primitive(op.clone(), &parts.iter().collect::<Vec<_>>(), shape, DType::F32)
        });
        join([real?, imag?])
    };
    let is_view = matches!(op, Op::Reshape | Op::Broadcast | Op::Transpose(_) | Op::Slice(_));
    match op {
        _ if is_view && inputs[0].separate_parts().is_some() => on_each_part(&op),
        Op::Placeholder | Op::Host(_) | Op::Mark(_) | Op::Transfer | Op::Copy | Op::Reshape | Op::Broadcast => {
            on_pairs(op)
        }
        Op::Transpose(order) => on_pairs(Op::Transpose(order.into_iter().chain([shape.len()]).collect())),
        Op::Slice(mut window) => {
            window.starts.push(0);
            window.steps.push(1);
            on_pairs(Op::Slice(window))
        }
        Op::SliceUpdate(mut window) => {
            window.starts.push(0);
            window.steps.push(1);
            on_pairs(Op::SliceUpdate(window))
        }
        Op::Constant(value) => filled(Op::Constant, value, shape),
        Op::Literal(value) => filled(Op::Literal, value, shape),
        Op::Unary(UnaryOp::Neg | UnaryOp::Round)
        | Op::Binary(BinaryOp::Add | BinaryOp::Sub)
        | Op::Select
        | Op::Gather(_)
        | Op::Put(_)
        | Op::Scatter(None | Some(ReduceOp::Sum))
        | Op::Reduce(ReduceOp::Sum, _)
        | Op::Scan(ReduceOp::Sum) => on_each_part(&op),
        Op::Scan(ReduceOp::Prod) => inputs[0].prefixes(1, &|a, b| a * b),
        Op::Reduce(ReduceOp::Prod, axes) => axes.iter().try_fold(inputs[0].clone(), |x, &axis| {
            x.prefixes(axis, &|a, b| a * b)?.slice(&along(axis, x.dim(axis) - 1..)).checked()
        }),
        Op::Cast => cast(&inputs[0], dtype),
        Op::Unary(op) => functions::unary(op, &inputs[0]),
        Op::Binary(op) => functions::binary(op, &inputs[0], &inputs[1]),
        Op::WithConstant(op, value) => match (op, parts(value)) {
            (BinaryOp::Mul | BinaryOp::Div, [real, imag]) if imag.to_f64() == 0.0 => {
                on_each_part(&Op::WithConstant(op, real))
            }
            _ => Array::primitive(Op::Binary(op), &[&inputs[0], &filled(Op::Constant, value, shape)?], shape, dtype),
        },
        _ => bail!(DType, "it is not defined for c64"),
    }
}

fn parts(value: Scalar) -> [Scalar; 2] {
    [value.bits(), value.bits() >> 32].map(|bits| Scalar::from_bits(DType::F32, bits))
}

fn filled(op: fn(Scalar) -> Op, value: Scalar, shape: &[usize]) -> Result<Array> {
    let [real, imag] = parts(value).map(|part| Array::primitive(op(part), &[], shape, DType::F32));
    join([real?, imag?])
}

fn cast(x: &Array, dtype: DType) -> Result<Array> {
    match dtype {
        DType::C64 => join([x.cast(DType::F32)?, Array::literal(0, x.shape(), DType::F32)?]),
        DType::Bool => x.real().logical_or(x.imag()).checked(),
        _ => bail!(DType, "c64 does not convert to {dtype}: take `real`, `imag` or `abs`"),
    }
}
