//! Every operation and every cast on every type, with the values that tend to go wrong.

use crate::conformance::{Builder, Case, Fill};
use crate::{Access, BinaryOp, Capabilities, DType, Expr, Kind, Scalar, UnaryOp, Value};

/// The points of each kernel: every pair of special values, and then random ones.
const POINTS: usize = 1300;

/// The values of a type at which operations tend to go wrong.
pub fn special_values(dtype: DType) -> Vec<Scalar> {
    let width = 8 * dtype.size() as i128;
    match Kind::of(dtype) {
        Kind::Bool => vec![Scalar::from_bits(dtype, 0), Scalar::from_bits(dtype, 1)],
        Kind::Float => {
            let signed = [0.0, 0.5, 1.0, 2.0, 2.5, 3.0, 7.0, 1e-4, 1e-10, 50.0, 100.0, 1e5, 1e30, f64::INFINITY];
            let values = signed.into_iter().flat_map(|x| [x, -x]).chain([f64::NAN, 1.5, 0.999, 15962.0]);
            values.map(|x| Scalar::from_f64(dtype, x)).collect()
        }
        Kind::Unsigned | Kind::Signed => {
            let top = 1 << (width - 1);
            let values = [0, 1, -1, 2, -2, 3, -3, 7, -7, 100, width - 1, width, width + 1, top, top - 1, top + 1];
            values.map(|x| Scalar::from_i128(dtype, x)).into()
        }
    }
}

/// One operand of each pair of special values, and then random values.
fn operand(second: bool) -> Fill {
    Fill::with(move |param, rng| {
        let special = special_values(param.dtype);
        let count = special.len();
        let value = |point: usize| match point {
            _ if point < count * count => special[if second { point % count } else { point / count }],
            _ if param.dtype.is_float() => Scalar::from_f64(param.dtype, rng.uniform(-6.0, 6.0)),
            _ => rng.scalar(param.dtype),
        };
        (0..param.len).map(value).collect()
    })
}

/// Stores values of one type one after another in a new parameter.
fn emit_all(b: &Builder, values: Vec<Value>) {
    let Some(&first) = values.first() else { return };
    let out = b.output(b.dtype(first), values.len() * POINTS);
    for (slot, value) in values.into_iter().enumerate() {
        b.store(Access::strided(out, (slot * POINTS) as i64, &[1]), value);
    }
}

/// Every operation that a type accepts, in one kernel for each type.
pub fn ops(capabilities: &Capabilities) -> Vec<Case> {
    use BinaryOp::*;
    use UnaryOp::*;
    let case = |&dtype: &DType| {
        let b = Builder::over(&[POINTS], 0);
        let (x, y) = (b.read(dtype, operand(false)), b.read(dtype, operand(true)));
        let apply = |unary: &[UnaryOp], binary: &[BinaryOp]| -> Vec<Value> {
            let unary = unary.iter().filter(|op| op.accepts(dtype)).map(|&op| b.unary(op, x));
            unary.chain(binary.iter().filter(|op| op.accepts(dtype)).map(|&op| b.binary(op, x, y))).collect()
        };
        let arithmetic = [Add, Sub, Mul, Div, Rem, Min, Max, And, Or, Xor, Shl, Shr];
        let mut exact = apply(&[Neg, Abs, Not, Floor, Ceil, Round, Sqrt], &arithmetic);
        exact.push(b.select(b.binary(Lt, x, y), y, x));
        if dtype != DType::Bool {
            // Shows a contracted multiply-add, and a half-precision product that was not rounded.
            exact.push(b.add(b.mul(x, y), x));
        }
        emit_all(&b, exact);
        emit_all(&b, apply(&[], &[Eq, Ne, Lt, Le]));
        emit_all(&b, apply(&[Rsqrt, Exp, Expm1, Log, Log1p, Tanh, Sigmoid, Erf], &[Pow, Atan2]));
        emit_all(&b, apply(&[Sin, Cos], &[]));
        b.map(format!("every operation on {dtype}"))
    };
    capabilities.dtypes.iter().flat_map(|dtype| [case(dtype), scalars(*dtype)]).collect()
}

/// Special values as constants and as arguments.
fn scalars(dtype: DType) -> Case {
    let b = Builder::over(&[POINTS], 0);
    let special = special_values(dtype);
    let chosen = special.iter().rev().take(7).chain(&special[1..2]);
    let values = chosen.flat_map(|&value| [Expr::Const(value), Expr::Arg(value)]).map(|expr| b.push(dtype, expr));
    emit_all(&b, values.collect());
    b.map(format!("constants and arguments of {dtype}"))
}

/// Values at the edges of other types' ranges, ties in rounding, and values of every magnitude.
fn cast_input() -> Fill {
    Fill::with(|param, rng| {
        let dtype = param.dtype;
        let mut values = special_values(dtype);
        for power in [7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64] {
            let near = [-1, 0, 1, 3].into_iter().flat_map(|step| [(1i128 << power) + step, step - (1i128 << power)]);
            values.extend(near.map(|value| Scalar::from_i128(dtype, value)));
        }
        values.extend([65519.0, 65520.0, 6e-8, 3e-5, -0.99, 255.5, -128.5].map(|x| Scalar::from_f64(dtype, x)));
        while values.len() < param.len {
            let magnitude = rng.uniform(-8.0, 8.0 * dtype.size() as f64).exp2();
            values.push(Scalar::from_f64(dtype, rng.uniform(-1.0, 1.0) * magnitude));
            values.push(rng.scalar(dtype));
        }
        values
    })
}

/// Every cast and every bitcast.
pub fn casts(capabilities: &Capabilities) -> Vec<Case> {
    let mut cases = Vec::new();
    for &from in &capabilities.dtypes {
        for targets in capabilities.dtypes.chunks(capabilities.max_params - 1) {
            let b = Builder::over(&[POINTS], 0);
            let x = b.read(from, cast_input());
            for &to in targets {
                let mut values = vec![b.push(to, Expr::Cast(x))];
                if from.size() == to.size() && from != to && from != DType::Bool && to != DType::Bool {
                    // The bits of a NaN are unspecified, so none goes in.
                    let number = b.select(b.binary(BinaryOp::Eq, x, x), x, b.constant(from, 1.0));
                    values.push(b.push(to, Expr::Bitcast(number)));
                }
                emit_all(&b, values);
            }
            cases.push(b.map(format!("casts of {from}")));
        }
    }
    cases
}
