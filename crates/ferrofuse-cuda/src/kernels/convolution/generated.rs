//! Generates what a convolution's kernel needs to know: the addressing of its operands, and its epilogue.

use ferrofuse_ir::{Access, Addressing, Body, Expr, Layout, Position, Product, Store, Value};

use crate::kernels::body::{Arguments, Space, Writer};

/// The struct for an operand that is read `vector` elements at a time. An element lies at `line(..) + step(..)`.
pub fn operand(name: &str, addressing: &Addressing, vector: usize, arguments: &mut Arguments) -> String {
    let Addressing { param, origin, group_stride, lines, depth, extents } = addressing;
    let (padded, is_depth_major) = (extents.len(), addressing.is_depth_major());
    let start =
        format!("{} + group * {}", arguments.pointer(*param, origin.offset), arguments.int("i64", *group_stride));
    let line = position(lines, Some(*origin), padded, arguments);
    let step = position(depth, None, padded, arguments);
    let mut is_inside = String::from("true");
    for (axis, &extent) in extents.iter().enumerate() {
        is_inside +=
            &format!(" && (u32)(line.padded[{axis}] + step.padded[{axis}]) < {}", arguments.int("u32", extent));
    }
    format!(
        "struct {name} {{
    static constexpr int VECTOR = {vector};
    static constexpr bool IS_DEPTH_MAJOR = {is_depth_major};
    static DEVICE const T* start(const Args& a, i32 group) {{ return {start}; }}
    static DEVICE Position line(const Args& a, i32 rest) {{\n{line}    }}
    static DEVICE Position step(const Args& a, i32 rest) {{\n{step}    }}
    static DEVICE bool is_inside(const Args& a, const Position& line, const Position& step) {{ return {is_inside}; }}
}};
"
    )
}

/// The statements that return the position of the number `rest`. The offset of `origin` is left to the pointer.
fn position(
    digits: &[(usize, Position)],
    origin: Option<Position>,
    padded: usize,
    arguments: &mut Arguments,
) -> String {
    let mut lines = vec!["Position at = {};".to_owned(), "i32 digit;".to_owned()];
    for (axis, &index) in origin.iter().flat_map(|origin| &origin.padded[..padded]).enumerate() {
        lines.push(format!("at.padded[{axis}] = {};", arguments.int("i32", index)));
    }
    for (number, &(size, step)) in digits.iter().enumerate().rev() {
        lines.push(format!(
            "digit = {};",
            if number == 0 { "rest".into() } else { arguments.divmod("rest", "i32", size) }
        ));
        let mut add = |total: &str, c_type: &str, step: i64| match step {
            0 => {}
            1 => lines.push(format!("{total} += digit;")),
            _ => lines.push(format!("{total} += digit * {};", arguments.int(c_type, step))),
        };
        add("at.offset", "i64", step.offset);
        (0..padded).for_each(|axis| add(&format!("at.padded[{axis}]"), "i32", step.padded[axis]));
    }
    lines.push("return at;".into());
    lines.iter().map(|line| format!("        {line}\n")).collect()
}

/// The function that takes `width` neighbouring results, given their number among all such vectors, and runs the
/// epilogue on them or else stores them.
pub fn finish(op: &Product, width: usize, arguments: &mut Arguments) -> String {
    let result = op.weights[0].result;
    let body = op.epilogues.first().cloned().unwrap_or_else(|| {
        let all = Access::direct(result, Layout::contiguous(&[op.rows() * op.width()]));
        let mut copy = Body { dims: [op.rows() * op.width()][..].into(), ..Body::default() };
        let value = copy.push(arguments.params[result].dtype, Expr::Load(all.clone()));
        Body { stores: vec![Store { to: all, value }], ..copy }
    });
    let space = Space::arranged(&body, 0, body.loads().find(|load| load.param == result));
    let is_result = |&value: &Value| matches!(space.expr(value), Expr::Load(load) if load.param == result);
    let mut writer = Writer::pointwise(&space, arguments, width);
    writer.block("DEVICE void finish(const Args& a, i64 vector, const Pack<T, EPILOGUE_WIDTH>& results)", |writer| {
        writer.coordinates(space.row_axes(), "vector");
        space.values().filter(is_result).for_each(|value| writer.define(value, "results.at[e]"));
        writer.values(space.values());
        space.body.stores.iter().for_each(|store| writer.store(store, "true"));
    });
    writer.finish()
}
