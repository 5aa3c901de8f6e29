//! Turns a [`Body`] into WGSL statements. Value `n` is `vn`, and the point's coordinate on axis `a` is `ca`.

use std::ops::Range;

use ferrofuse_ir::{Access, Affine, BinaryOp, Body, DType, Expr, Instr, Scalar, Store, UnaryOp, Value};

use super::scalar::{cast, literal, narrowed, operation, register};
use super::{Combine, Shader, Use};
use crate::plan::span_of;

/// The pieces of a body's code.
///
/// Local parameters have no memory behind them: load number `n` from one is `local[n]`, and a store to one calls
/// `store_local(at, value)`. Every workgroup repeats a body that does so, and its other stores need `is_first_group`.
pub(crate) struct BodyCode<'b> {
    body: &'b Body,
    varying: Vec<u64>,
    /// The size of each axis.
    sizes: Vec<String>,
    /// Whether those are constants.
    is_fixed: bool,
    /// The expression for each value that is no reduction.
    values: Vec<String>,
    /// The statement for each store.
    stores: Vec<String>,
}

impl<'b> BodyCode<'b> {
    /// With `fixed`, the sizes of the axes stand in the source.
    pub fn new(shader: &mut Shader, body: &'b Body, fixed: bool) -> BodyCode<'b> {
        let size = |&size: &usize| if fixed || size == 1 { format!("{size}u") } else { shader.word(size as i64) };
        let sizes = body.dims.iter().map(size).collect();
        let mut writer = Writer { shader, body, local_loads: 0 };
        let values = body.instrs.iter().map(|instr| writer.expression(instr)).collect();
        let stores = body.stores.iter().map(|store| writer.store(store)).collect();
        BodyCode { body, varying: body.varying_axes(), sizes, is_fixed: fixed, values, stores }
    }

    /// A bound on the loop iterations inside the library functions that one point calls.
    pub fn inner_trips(body: &Body) -> usize {
        body.instrs.iter().map(|instr| inner_trips(instr.dtype, &instr.expr)).sum()
    }

    /// The number of points that some axes span.
    pub fn count(&self, axes: Range<usize>) -> String {
        if axes.is_empty() { "1u".into() } else { self.sizes[axes].join(" * ") }
    }

    /// Defines the coordinates on some axes from the number of a point among them.
    pub fn coordinates(&self, number: &str, axes: Range<usize>) -> String {
        coordinates(number, axes.clone().map(|axis| (axis, &self.sizes[axis][..])))
    }

    /// Computes and stores one point of a body that has no reduction.
    pub fn point(&self) -> String {
        self.run_stores(|_| true, &mut vec![false; self.values.len()])
    }

    /// Runs the row `row` on `team` threads, of which this is number `team_rank`. It stores only if `is_active`.
    pub fn row(&self, shader: &mut Shader, team: usize) -> String {
        let (body, outer) = (self.body, self.body.dims.len() - self.body.row_axes);
        let mut defined = vec![false; self.values.len()];
        let mut code = self.coordinates("row", 0..outer);
        for (index, instr) in body.instrs.iter().enumerate() {
            if let Expr::Reduce(op, operand) = instr.expr {
                let (dtype, name) = (instr.dtype, format!("combine_{index}"));
                shader.team_function(&name, Combine::Elements(op, dtype), 1..team);
                let mut each = self.define([operand], &mut defined.clone());
                each += &format!("part{index} = {}(part{index}, v{});\n", operation(op.binary(), dtype), operand.0);
                code += &format!("var part{index} = {};\n{}", literal(op.identity(dtype)), self.along_row(team, &each));
                code += &format!("let v{index} = {};\n", narrowed(dtype, &format!("{name}(thread, part{index})")));
                defined[index] = true;
            } else if self.varying[index] & body.row_mask() == 0 {
                code += &self.define([Value(index as u32)], &mut defined);
            }
        }
        // Every thread has to have loaded what another is about to overwrite.
        if team > 1 && body.loads().any(|load| body.stores.iter().any(|store| store.to.param == load.param)) {
            code += "storageBarrier();\n";
        }
        let varies =
            |store: &Store| (store.to.axes(&self.varying) | self.varying[store.value.index()]) & body.row_mask() != 0;
        if body.stores.iter().any(varies) {
            let each = self.run_stores(varies, &mut defined.clone());
            code += &format!("if is_active {{\n{}}}\n", self.along_row(team, &each));
        }
        let origin = self.coordinates("0u", outer..body.dims.len());
        code + &format!(
            "if is_active && team_rank == 0u {{\n{origin}{}}}\n",
            self.run_stores(|store| !varies(store), &mut defined)
        )
    }

    /// A loop that runs `each` at this thread's points of the row.
    fn along_row(&self, team: usize, each: &str) -> String {
        let axes = self.body.dims.len() - self.body.row_axes..self.body.dims.len();
        let (count, coordinates) = (self.count(axes.clone()), self.coordinates("along", axes));
        if self.is_fixed && self.body.split_dims().1.iter().product::<usize>().is_multiple_of(team) {
            // A compiler can unroll a constant number of turns, and then start their loads together.
            let head = format!("for (var turn = 0u; turn < {count} / {team}u; turn++)");
            return format!("{head} {{\nlet along = turn * {team}u + team_rank;\n{coordinates}{each}}}\n");
        }
        format!("for (var along = team_rank; along < {count}; along += {team}u) {{\n{coordinates}{each}}}\n")
    }

    /// Computes what the chosen stores need, and only then stores.
    fn run_stores(&self, is_chosen: impl Fn(&Store) -> bool, defined: &mut [bool]) -> String {
        let stores = || self.body.stores.iter().zip(&self.stores).filter(|(store, _)| is_chosen(store));
        let wanted =
            stores().flat_map(|(store, _)| store.to.indirect.iter().map(|part| part.index).chain([store.value]));
        self.define(wanted, defined) + &stores().map(|(_, statement)| &statement[..]).collect::<String>()
    }

    /// Defines values, and what they depend on, unless they are defined already.
    fn define(&self, wanted: impl IntoIterator<Item = Value>, defined: &mut [bool]) -> String {
        let (mut pending, mut needed): (Vec<Value>, Vec<usize>) = (wanted.into_iter().collect(), Vec::new());
        while let Some(value) = pending.pop() {
            if !std::mem::replace(&mut defined[value.index()], true) {
                needed.push(value.index());
                pending.extend(self.body.instrs[value.index()].expr.operands());
            }
        }
        needed.sort_unstable();
        needed.iter().map(|&index| format!("let v{index} = {};\n", self.values[index])).collect()
    }
}

/// Defines the coordinates on axes, given with their sizes, from the number of a point among them.
pub(crate) fn coordinates<'s>(number: &str, mut axes: impl DoubleEndedIterator<Item = (usize, &'s str)>) -> String {
    let Some((first, _)) = axes.next() else { return String::new() };
    let inner: String =
        axes.rev().map(|(axis, size)| format!("let c{axis} = divmod(&rest{first}, {size});\n")).collect();
    format!("var rest{first} = {number};\n{inner}let c{first} = rest{first};\n")
}

/// A bound on the loop iterations inside the library function that an expression calls.
pub(crate) fn inner_trips(dtype: DType, expr: &Expr) -> usize {
    use UnaryOp::*;
    let trips = match expr {
        Expr::Unary(Exp | Expm1 | Log | Log1p | Tanh | Sigmoid, _) => 8,
        Expr::Unary(Sin | Cos | Erf, _) | Expr::Binary(BinaryOp::Pow | BinaryOp::Atan2 | BinaryOp::Rem, ..) => 36,
        _ => 0,
    };
    trips * if dtype.size() == 8 { 8 } else { 1 }
}

/// An expression that is no index, load or reduction, and whose result has the type `dtype`.
pub(crate) fn arithmetic(shader: &mut Shader, dtype: DType, expr: &Expr, type_of: impl Fn(Value) -> DType) -> String {
    match *expr {
        Expr::Const(value) => literal(value),
        Expr::Arg(value) => shader.scalar(value),
        Expr::Unary(op, x) => narrowed(dtype, &format!("{}(v{})", operation(op, dtype), x.0)),
        Expr::Binary(op, a, b) => narrowed(dtype, &format!("{}(v{}, v{})", operation(op, type_of(a)), a.0, b.0)),
        Expr::Select(condition, a, b) => format!("select(v{}, v{}, v{})", b.0, a.0, condition.0),
        Expr::Cast(x) => cast(&format!("v{}", x.0), type_of(x), dtype),
        Expr::Bitcast(x) => format!("decode_{dtype}(encode_{}(v{}))", type_of(x), x.0),
        Expr::Index(_) | Expr::Load(_) | Expr::Reduce(..) => unreachable!("{expr} is not arithmetic"),
    }
}

/// Writes the expressions of a body, and tells the shader of the arguments and views that they use.
struct Writer<'w, 'p> {
    shader: &'w mut Shader<'p>,
    body: &'w Body,
    local_loads: usize,
}

impl Writer<'_, '_> {
    fn expression(&mut self, instr: &Instr) -> String {
        let dtype = instr.dtype;
        match instr.expr {
            Expr::Index(ref at) => self.index(at, dtype),
            Expr::Load(ref access) if self.shader.planner.is_local(access.param) => {
                self.local_loads += 1;
                narrowed(dtype, &format!("local[{}]", self.local_loads - 1))
            }
            Expr::Load(ref access) => self.load(access),
            Expr::Reduce(..) => String::new(),
            ref expr => arithmetic(self.shader, dtype, expr, |value| self.body.dtype(value)),
        }
    }

    fn terms(&mut self, at: &Affine) -> String {
        self.shader.terms(at.over(&self.body.dims).axes())
    }

    fn index(&mut self, at: &Affine, dtype: DType) -> String {
        if dtype == DType::I32 {
            return format!("decode_i32({}{})", self.shader.word(at.offset), self.terms(at));
        }
        let mut pass = |value: i64| self.shader.scalar(Scalar::from_i128(dtype, value.into()));
        let offset = pass(at.offset);
        let moving = at.strides.iter().enumerate().filter(|&(_, &stride)| stride != 0);
        moving.fold(offset, |sum, (axis, &stride)| format!("{sum} + i64(c{axis}) * {}", pass(stride)))
    }

    /// The name of an access's view, and the affine part of its position there.
    fn direct(&mut self, access: &Access, used: Use) -> (String, String) {
        let (view, name) = self.shader.shared_view(access.param, span_of(access, &self.body.dims), used);
        (name, self.shader.offset(view, access.at.offset) + &self.terms(&access.at))
    }

    fn load(&mut self, access: &Access) -> String {
        let (view, mut at) = self.direct(access, Use::Load);
        for part in &access.indirect {
            let (kind, extent) = (register(self.body.dtype(part.index)), self.shader.word(part.extent as i64));
            at += &format!(" + clamp_index_{kind}(v{}, {extent}) * {}", part.index.0, self.shader.word(part.stride));
        }
        format!("load_{view}({at})")
    }

    fn store(&mut self, Store { to, value }: &Store) -> String {
        if self.shader.planner.is_local(to.param) {
            return format!("store_local({}{}, v{});\n", self.shader.word(to.at.offset), self.terms(&to.at), value.0);
        }
        if to.indirect.is_empty() {
            let (view, at) = self.direct(to, Use::Store);
            let statement = format!("store_{view}({at}, v{});\n", value.0);
            let is_repeated = self.body.stores.iter().any(|store| self.shader.planner.is_local(store.to.param));
            return if is_repeated { format!("if is_first_group {{ {statement} }}\n") } else { statement };
        }
        let ((view, mut at), mut conditions) = (self.direct(to, Use::RacingStore), Vec::new());
        for part in &to.indirect {
            let (kind, index) = (self.body.dtype(part.index), part.index.0);
            conditions.push(format!("is_within_{kind}(v{index}, {})", self.shader.word(part.extent as i64)));
            at += &format!(" + u32(encode_{kind}(v{index})) * {}", self.shader.word(part.stride));
        }
        format!("if {} {{ store_{view}({at}, v{}); }}\n", conditions.join(" && "), value.0)
    }
}
