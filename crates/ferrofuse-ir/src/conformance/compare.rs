//! How closely a back end must agree with the interpreter, and the report where it does not.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::fill::POISON;
use crate::interpret::Buffer;
use crate::{Anchor, BinaryOp, Body, DType, Expr, Kernel, ParamId, ReduceOp, Scalar, UnaryOp};

/// The relative error that a result computed in `dtype` may have, where it need not be exact.
///
/// Integers, moves, casts, comparisons, rounding, `+ - * / %`, square roots and scatters are exact. The error of
/// another function is relative to its result. That of a sine, a cosine, a sum, or anything computed from an inexact
/// value is relative to the largest result nearby, since terms may cancel. All NaNs count as equal, and so do both
/// zeros and all numbers below the normal range of `f32`.
pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 1.6e-2,
        DType::F16 => 2e-3,
        DType::F32 => 2e-5,
        DType::F64 => 1e-12,
        _ => 0.0,
    }
}

/// The relative error of a product of half-precision operands with packed weights, whose input may be quantised.
pub const QUANTIZED_TOLERANCE: f64 = 3e-2;

/// How many elements on each side count as nearby.
const NEARBY: usize = 8;

/// The mismatches that are listed for each store or output.
const LISTED: usize = 4;

/// The error that a value may have.
#[derive(Clone, Copy, Default)]
struct Slack {
    tolerance: f64,
    /// Whether the error is relative to the results nearby.
    cancels: bool,
}

impl Slack {
    fn join(self, other: Slack) -> Slack {
        Slack { tolerance: self.tolerance.max(other.tolerance), cancels: self.cancels || other.cancels }
    }
}

/// The slack of each parameter after the kernel has run.
fn slacks(kernel: &Kernel) -> Vec<Slack> {
    let mut slacks = vec![Slack::default(); kernel.params.len()];
    let summed = match &kernel.anchor {
        Anchor::Map(_) | Anchor::Sort(_) | Anchor::Scatter(_) => Vec::new(),
        Anchor::Scan(op) if matches!(op.op, ReduceOp::Min | ReduceOp::Max) => Vec::new(),
        Anchor::Product(op) => op.weights.iter().map(|weight| weight.result).collect(),
        anchor => anchor.writes(),
    };
    for param in summed {
        let operands = kernel.params[kernel.anchor.tensors()[0].param].dtype;
        let quantized = operands.is_half() && is_packed_product(&kernel.anchor, param);
        slacks[param] =
            Slack { tolerance: if quantized { QUANTIZED_TOLERANCE } else { tolerance(operands) }, cancels: true };
    }
    kernel.anchor.bodies().into_iter().for_each(|body| propagate(body, &mut slacks));
    slacks
}

fn is_packed_product(anchor: &Anchor, result: ParamId) -> bool {
    let Anchor::Product(op) = anchor else { return false };
    op.weights.iter().any(|weight| weight.result == result && weight.packing.is_some())
}

fn propagate(body: &Body, params: &mut [Slack]) {
    use UnaryOp::*;
    let mut values: Vec<Slack> = Vec::new();
    for instr in &body.instrs {
        let inherited = instr.expr.operands().iter().fold(Slack::default(), |all, x| all.join(values[x.index()]));
        let inexact = |cancels| inherited.join(Slack { tolerance: tolerance(instr.dtype), cancels });
        values.push(match &instr.expr {
            Expr::Load(access) => params[access.param],
            _ if inherited.tolerance > 0.0 => inexact(true),
            Expr::Unary(Sin | Cos, _) | Expr::Reduce(ReduceOp::Sum | ReduceOp::Prod, _) => inexact(true),
            Expr::Unary(Rsqrt | Exp | Expm1 | Log | Log1p | Tanh | Sigmoid | Erf, _) => inexact(false),
            Expr::Binary(BinaryOp::Pow | BinaryOp::Atan2, ..) => inexact(false),
            _ => inherited,
        });
    }
    for store in &body.stores {
        params[store.to.param] = params[store.to.param].join(values[store.value.index()]);
    }
}

/// One run of a kernel: its bound parameters before, and after by the interpreter and by the back end.
pub(super) struct Outcome<'a> {
    pub kernel: &'a Kernel,
    pub before: &'a [Buffer],
    pub expected: &'a [Buffer],
    pub found: &'a [Buffer],
}

impl Outcome<'_> {
    /// A line for each parameter, or each store of a map, that is wrong.
    pub fn mismatches(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (param, slack) in slacks(self.kernel).into_iter().enumerate().take(self.found.len()) {
            if self.found[param] == self.expected[param] {
                continue;
            }
            let len = self.kernel.params[param].len;
            let mut groups: BTreeMap<String, Vec<usize>> = BTreeMap::new();
            for position in (0..len).filter(|&position| !self.agrees(param, position, slack)) {
                groups.entry(self.source(param, position)).or_default().push(position);
            }
            for (source, wrong) in groups {
                let (count, last, tolerance) = (wrong.len(), wrong[wrong.len() - 1], slack.tolerance);
                let mut line = format!("{source}: {count} wrong of {len}, up to [{last}], at tolerance {tolerance:e}");
                for &position in wrong.iter().step_by(count.div_ceil(LISTED)) {
                    line += &self.describe(param, position);
                }
                lines.push(line);
            }
        }
        lines
    }

    fn agrees(&self, param: ParamId, position: usize, slack: Slack) -> bool {
        let (expected, found) = (&self.expected[param], &self.found[param]);
        if expected.dtype == DType::Bool {
            return expected.bytes[position] == found.bytes[position];
        }
        let (wanted, got) = (expected.get(position), found.get(position));
        if wanted == got || !expected.dtype.is_float() || is_poison(wanted) {
            return wanted == got;
        }
        let (wanted, got) = (wanted.to_f64(), got.to_f64());
        if !wanted.is_finite() {
            return wanted == got || (wanted.is_nan() && got.is_nan());
        }
        let reach = if slack.cancels { NEARBY } else { 0 };
        let nearby = position.saturating_sub(reach)..self.kernel.params[param].len.min(position + reach + 1);
        let sizes = nearby.map(|at| expected.get(at)).filter(|&x| !is_poison(x)).map(|x| x.to_f64().abs());
        let scale = sizes.filter(|size| size.is_finite()).fold(smallest_normal(expected.dtype), f64::max);
        (wanted - got).abs() <= slack.tolerance * scale || wanted.abs() + got.abs() < f32::MIN_POSITIVE.into()
    }

    /// The parameter, and in a map the expression that is stored at a position.
    fn source(&self, param: ParamId, position: usize) -> String {
        match self.writer(param, position) {
            Some((body, store, _)) => format!("p{param} = {}", body.instrs[body.stores[store].value.index()].expr),
            None => format!("p{param}"),
        }
    }

    fn describe(&self, param: ParamId, position: usize) -> String {
        let (wanted, got) = (self.expected[param].get(position), self.found[param].get(position));
        let note = if is_poison(got) { " (never written)" } else { "" };
        let mut text = format!("\n      [{position}] is {got:?}{note} instead of {wanted:?}");
        if let Some((body, _, point)) = self.writer(param, position) {
            for load in body.loads().filter(|load| load.indirect.is_empty()) {
                let value = self.before[load.param].get(load.at.over(&body.dims).position(point) as usize);
                write!(text, ", p{} = {value:?}", load.param).ok();
            }
        }
        text
    }

    /// The body, the store and the point that write a position, if a map does so in row-major order.
    fn writer(&self, param: ParamId, position: usize) -> Option<(&Body, usize, usize)> {
        let Anchor::Map(body) = &self.kernel.anchor else { return None };
        body.stores.iter().enumerate().find_map(|(index, store)| {
            let point = position.checked_sub(store.to.at.offset as usize).filter(|&point| point < body.size())?;
            let in_order = store.to.indirect.is_empty() && store.to.at.over(&body.dims).is_contiguous();
            (store.to.param == param && in_order).then_some((body, index, point))
        })
    }
}

fn is_poison(value: Scalar) -> bool {
    value.dtype() != DType::Bool && value == Scalar::from_bits(value.dtype(), u64::from_ne_bytes([POISON; 8]))
}

fn smallest_normal(dtype: DType) -> f64 {
    if dtype == DType::F16 { half::f16::MIN_POSITIVE.into() } else { f32::MIN_POSITIVE.into() }
}
