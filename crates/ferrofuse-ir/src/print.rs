//! Kernels as text, for people.

use std::fmt::{Debug, Display, Formatter, Result};

use crate::{
    Access, Affine, Anchor, Attention, Body, Digit, Expr, Gather, Kernel, Packing, Param, ParamId, Product, ScoreBody,
    ScoreExpr, Tensor, Value,
};

/// The name of a variant in lower case.
fn word(op: impl Debug) -> String {
    format!("{op:?}").to_lowercase()
}

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "v{}", self.0)
    }
}

impl Display for Affine {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let steps = self.strides.iter().enumerate().filter(|&(_, &stride)| stride != 0);
        let mut terms: Vec<String> = steps
            .map(|(axis, &stride)| if stride == 1 { format!("i{axis}") } else { format!("{stride}*i{axis}") })
            .collect();
        if self.offset != 0 || terms.is_empty() {
            terms.push(self.offset.to_string());
        }
        f.write_str(&terms.join(" + ").replace("+ -", "- "))
    }
}

impl Display for Access {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "p{}[{}", self.param, self.at)?;
        for part in &self.indirect {
            write!(f, " + {}*({} in 0..{})", part.stride, part.index, part.extent)?;
        }
        f.write_str("]")
    }
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Expr::Const(value) => write!(f, "{value:?}"),
            Expr::Arg(value) => write!(f, "arg({value:?})"),
            Expr::Index(at) => write!(f, "{at}"),
            Expr::Load(access) => write!(f, "{access}"),
            Expr::Unary(op, x) => write!(f, "{}({x})", word(op)),
            Expr::Binary(op, a, b) => write!(f, "{}({a}, {b})", word(op)),
            Expr::Select(condition, a, b) => write!(f, "select({condition}, {a}, {b})"),
            Expr::Cast(x) => write!(f, "cast({x})"),
            Expr::Bitcast(x) => write!(f, "bitcast({x})"),
            Expr::Reduce(op, x) => write!(f, "row_{}({x})", word(op)),
        }
    }
}

impl Display for Body {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "over {:?}", self.dims)?;
        if self.row_axes > 0 {
            write!(f, ", rows of the last {}", self.row_axes)?;
        }
        for (index, instr) in self.instrs.iter().enumerate() {
            write!(f, "\n    v{index}: {} = {}", instr.dtype, instr.expr)?;
        }
        self.stores.iter().try_for_each(|store| write!(f, "\n    {} = {}", store.to, store.value))
    }
}

impl Display for ScoreBody {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{}, where", self.result)?;
        self.instrs.iter().enumerate().try_for_each(|(number, (dtype, expr))| {
            write!(f, "\n    v{number}: {dtype} = ")?;
            match expr {
                ScoreExpr::Score => f.write_str("score"),
                ScoreExpr::QueryPosition => f.write_str("query position"),
                ScoreExpr::KeyPosition => f.write_str("key position"),
                ScoreExpr::Lookup { table, index } => write!(f, "table {table}[{index}]"),
                ScoreExpr::Arithmetic(expr) => write!(f, "{expr}"),
            }
        })
    }
}

impl Display for Tensor {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "p{}[{}] over {:?}", self.param, Affine::from(self.layout.clone()), self.layout.shape)
    }
}

impl Display for Gather {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let digit = |Digit { size, axis, step }: &Digit| format!("{size} by {step} on i{axis}");
        let [lines, depth] =
            [&self.lines, &self.depth].map(|digits| Vec::from_iter(digits.iter().map(digit)).join(", "));
        write!(f, "from {:?}, groups on i{}; lines {lines}; depth {depth}", self.origin, self.group_axis)
    }
}

impl Display for Packing {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{}", self.format)?;
        self.scales_and_biases.iter().try_for_each(|tensor| write!(f, ", with {tensor}"))
    }
}

impl Display for Param {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{}{}[{}]", if self.local { "local " } else { "" }, self.dtype, self.len)
    }
}

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let params: Vec<String> = self.params.iter().enumerate().map(|(id, param)| format!("p{id}: {param}")).collect();
        write!(f, "{}({})", self.anchor.name(), params.join(", "))?;
        match &self.anchor {
            Anchor::Map(body) => write!(f, "\n  {body}"),
            Anchor::Product(op) => product(f, op),
            Anchor::Attention(op) => attention(f, op),
            Anchor::DeltaRule(op) => {
                inputs(f, &[("q", &op.q), ("k", &op.k), ("v", &op.v), ("g", &op.g), ("beta", &op.beta)])?;
                if let Some(slots) = &op.slots {
                    inputs(f, &[("slots", slots)])?;
                }
                if op.normalizes {
                    line(f, "normalizes", "q and k")?;
                }
                output(f, "state", op.state)?;
                output(f, "out", op.out)
            }
            Anchor::Scan(op) => {
                line(f, "op", word(op.op))?;
                line(f, "input", &op.input)?;
                output(f, "out", op.out)
            }
            Anchor::Sort(op) => {
                line(f, "input", &op.input)?;
                output(f, "order", op.order)
            }
            Anchor::Scatter(op) => {
                line(f, "combine", op.combine.map_or("replace".into(), word))?;
                inputs(f, &[("indices", &op.indices), ("updates", &op.updates)])?;
                line(f, "extent", op.extent)?;
                output(f, "target", op.target)
            }
        }
    }
}

fn product(f: &mut Formatter<'_>, op: &Product) -> Result {
    optional(f, "prologue", op.prologue.as_ref())?;
    line(f, "input", &op.input)?;
    optional(f, "routing", op.routing.as_ref())?;
    for weight in &op.weights {
        line(f, "result", format_args!("p{} by {}", weight.result, weight.matrix))?;
        optional(f, "packing", weight.packing.as_ref())?;
    }
    if let Some(convolution) = &op.convolution {
        line(f, "gathered input", &convolution.input)?;
        line(f, "gathered matrix", &convolution.matrix)?;
    }
    op.epilogues.iter().try_for_each(|body| line(f, "epilogue", body))
}

fn attention(f: &mut Formatter<'_>, op: &Attention) -> Result {
    inputs(f, &[("q", &op.q), ("k", &op.k), ("v", &op.v)])?;
    op.scales.iter().flatten().try_for_each(|scales| line(f, "scales", scales))?;
    optional(f, "page_table", op.page_table.as_ref())?;
    optional(f, "lengths", op.lengths.as_ref())?;
    optional(f, "mask", op.mask.as_ref())?;
    op.tables.iter().try_for_each(|table| line(f, "table", table))?;
    optional(f, "score", op.score.as_ref())?;
    optional(f, "sinks", op.sinks.as_ref())?;
    optional(f, "window", op.window)?;
    line(f, "causal", op.causal)?;
    line(f, "scale", format_args!("{:?}", op.scale))?;
    op.log_sum_exp.into_iter().try_for_each(|param| output(f, "log_sum_exp", param))?;
    output(f, "out", op.out)
}

fn line(f: &mut Formatter<'_>, name: &str, value: impl Display) -> Result {
    write!(f, "\n  {name}: {value}")
}

fn optional(f: &mut Formatter<'_>, name: &str, value: Option<impl Display>) -> Result {
    value.map_or(Ok(()), |value| line(f, name, value))
}

fn inputs(f: &mut Formatter<'_>, tensors: &[(&str, &Tensor)]) -> Result {
    tensors.iter().try_for_each(|(name, tensor)| line(f, name, tensor))
}

fn output(f: &mut Formatter<'_>, name: &str, param: ParamId) -> Result {
    line(f, name, format_args!("p{param}"))
}
