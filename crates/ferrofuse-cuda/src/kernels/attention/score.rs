//! Generates the `ScoreBody` of a kernel, and the `Args` that hold its numbers, its tables and the scale.

use ferrofuse_ir::{Attention, Expr, Param, ScoreExpr};

use crate::kernels::body::{Arguments, arithmetic};
use crate::plan::Arg;

/// The source, which comes before any other, and the value of `Args`. Without a body, a score stays as it is.
pub fn generate(op: &Attention, params: &[Param]) -> (String, Arg) {
    let mut arguments = Arguments::new(params);
    arguments.name("scale", "f32", Arg::Bits(op.scale.bits()));
    let (mut fields, mut rows, mut lines) = (String::new(), String::new(), String::new());
    for (number, table) in op.tables.iter().enumerate() {
        let start = arguments.pointer(table.param, table.layout.offset);
        let [sequence, head, query] = table.strides().map(|stride| arguments.int("i64", stride));
        fields += &format!("    const {}* row{number};\n", params[table.param].dtype);
        rows += &format!("        row{number} = {start} + sequence * {sequence} + head * {head} + query * {query};\n");
    }
    for (number, &(dtype, ref expr)) in op.score.iter().flat_map(|body| &body.instrs).enumerate() {
        let expression = match *expr {
            ScoreExpr::Score => "score".into(),
            ScoreExpr::QueryPosition => "position".into(),
            ScoreExpr::KeyPosition => "key".into(),
            ScoreExpr::Lookup { table, index } => {
                let layout = &op.tables[table].layout;
                let last = arguments.int("i32", (layout.shape[3] - 1).min(i32::MAX as usize));
                let step = if layout.strides[3] == 1 { "1".into() } else { arguments.int("i64", layout.strides[3]) };
                format!("row{table}[min(max({index}, 0), {last}) * {step}]")
            }
            ScoreExpr::Arithmetic(Expr::Arg(scalar)) => arguments.scalar(scalar),
            ScoreExpr::Arithmetic(ref expr) => arithmetic(dtype, expr, |operand| operand.to_string()),
        };
        lines += &format!("        {dtype} v{number}; v{number} = {expression};\n");
    }
    let (operations, result) =
        op.score.as_ref().map_or(("", "score".into()), |body| (include_str!("../ops.cu"), body.result.to_string()));
    let (declaration, values) = arguments.finish();
    let source = format!(
        "{operations}#pragma nv_diag_suppress 550
{declaration}struct ScoreBody {{
    i32 position;
{fields}    DEVICE ScoreBody(const Args& a, i32 sequence, i32 head, i32 query, i32 position) : position(position) {{
{rows}    }}
    DEVICE f32 apply(const Args& a, i32 key, f32 score) const {{
{lines}        return {result};
    }}
}};
"
    );
    (source, values)
}
