//! Writes a body's instructions and stores as lines of CUDA C++.
//!
//! A value is an array with an axis for a thread's items if it varies along the row, and one for the elements of a
//! vector if it varies along that. The point's coordinate along axis `n` is `cn`.

use std::ops::Range;

use ferrofuse_ir::{Access, Affine, DType, Expr, Scalar, Store, Value};

use super::tiling::Vector;
use super::{Arguments, Space};

/// The text of one function so far.
pub struct Writer<'a, 'p> {
    pub space: &'a Space,
    pub arguments: &'a mut Arguments<'p>,
    /// The C type of indices.
    pub index: &'static str,
    /// Which values are in scope.
    pub written: Vec<bool>,
    /// The windows that are in scope, each with the value that it is named after.
    windows: Vec<(Access, Value)>,
    items: usize,
    vector: Vector,
    depth: usize,
    text: String,
}

impl<'a, 'p> Writer<'a, 'p> {
    /// For threads that take `width` neighbouring points each.
    pub fn pointwise(space: &'a Space, arguments: &'a mut Arguments<'p>, width: usize) -> Self {
        Writer::new(space, arguments, 1, Vector { axis: space.body.dims.len().saturating_sub(1), width })
    }

    pub(super) fn new(space: &'a Space, arguments: &'a mut Arguments<'p>, items: usize, vector: Vector) -> Self {
        let (index, written) = (space.index_type(), vec![false; space.body.instrs.len()]);
        Writer { space, arguments, index, written, windows: Vec::new(), items, vector, depth: 0, text: String::new() }
    }

    pub fn line(&mut self, line: impl AsRef<str>) {
        self.text.extend([&"    ".repeat(self.depth), line.as_ref(), "\n"]);
    }

    /// Writes `head { .. }`. The values that are written inside go out of scope after it.
    pub fn block(&mut self, head: impl AsRef<str>, inside: impl FnOnce(&mut Self)) {
        let scope = (self.written.clone(), self.windows.clone());
        self.line(format!("{} {{", head.as_ref()));
        self.depth += 1;
        inside(self);
        self.depth -= 1;
        self.line("}");
        (self.written, self.windows) = scope;
    }

    pub fn finish(self) -> String {
        self.text
    }

    /// An argument of the index type.
    pub fn size(&mut self, value: usize) -> String {
        self.arguments.int(self.index, value)
    }

    /// Declares the coordinates along a group of axes, from a position that counts vectors in row-major order.
    pub fn coordinates(&mut self, axes: Range<usize>, position: &str) {
        if axes.is_empty() {
            return;
        }
        let (index, items) = (self.index, if axes.start < self.space.outer { 1 } else { self.items });
        let mut steps = String::new();
        for axis in axes.clone().rev() {
            self.line(format!("{index} c{axis}[{items}];"));
            let width = if axis == self.vector.axis { self.vector.width } else { 1 };
            let size = self.space.body.dims[axis] / width;
            let coordinate =
                if axis == axes.start { "rest".to_owned() } else { self.arguments.divmod("rest", index, size) };
            steps += &format!(" c{axis}[i] = {coordinate} * {width};");
        }
        self.line(format!("EACH({items}, 1) {{ {index} rest = {position};{steps} }}"));
    }

    /// The items and the elements of something that varies along `axes`.
    pub fn shape(&self, axes: u64) -> [usize; 2] {
        let items = if axes & self.space.body.row_mask() != 0 { self.items } else { 1 };
        [items, if axes >> self.vector.axis & 1 == 1 { self.vector.width } else { 1 }]
    }

    /// The expression for element `e` of item `i` of a value.
    pub fn name(&self, value: Value) -> String {
        self.subscripted(value, ["i", "e"].map(String::from))
    }

    fn subscripted(&self, value: Value, subscripts: [String; 2]) -> String {
        let sizes = self.shape(self.space.varying[value.index()]).into_iter().zip(subscripts);
        sizes.filter(|&(size, _)| size > 1).fold(format!("v{}", value.0), |name, (_, at)| format!("{name}[{at}]"))
    }

    /// Declares a value and sets each of its elements.
    ///
    /// It is assigned, never initialised. NVRTC's front end follows initialisers from one variable to the next along
    /// every path, and behind a random number there are so many that compiling would never end.
    pub fn define(&mut self, value: Value, expression: &str) {
        let [items, elements] = self.shape(self.space.varying[value.index()]);
        let (declaration, name) = (self.declare(value), self.name(value));
        match items * elements {
            1 => self.line(format!("{declaration}; {name} = {expression};")),
            _ => self.line(format!("{declaration}; EACH({items}, {elements}) {name} = {expression};")),
        }
    }

    fn declare(&mut self, value: Value) -> String {
        self.written[value.index()] = true;
        let sizes = self.shape(self.space.varying[value.index()]).map(|size| size.to_string());
        format!("{} {}", self.space.body.dtype(value), self.subscripted(value, sizes))
    }

    /// Writes these values and those that they use, unless they are in scope; plain loads first, so that they overlap.
    /// Any reduction among them must be in scope.
    pub fn values(&mut self, wanted: impl IntoIterator<Item = Value>) {
        let space = self.space;
        let mut needed = vec![false; self.written.len()];
        wanted.into_iter().for_each(|value| needed[value.index()] = true);
        for value in space.values().rev() {
            needed[value.index()] &= !self.written[value.index()];
            if needed[value.index()] {
                space.expr(value).operands().iter().for_each(|operand| needed[operand.index()] = true);
            }
        }
        let missing = space.values().filter(|value| needed[value.index()]);
        let (loads, others): (Vec<_>, Vec<_>) = missing.partition(|&value| space.is_plain_load(value));
        for value in loads.into_iter().chain(others) {
            self.value(value);
        }
    }

    fn value(&mut self, value: Value) {
        let (space, dtype) = (self.space, self.space.body.dtype(value));
        let expression = match *space.expr(value) {
            Expr::Arg(scalar) => self.arguments.scalar(scalar),
            Expr::Index(ref at) => {
                let wrapping = if dtype == DType::I32 { "u32" } else { "u64" };
                let offset = self.arguments.int(wrapping, at.offset);
                format!("({dtype})({offset} + {})", self.sum(at, wrapping))
            }
            Expr::Load(ref access) => return self.load(value, access),
            Expr::Reduce(..) => unreachable!("a reduction is written before its uses"),
            ref expr => arithmetic(dtype, expr, |operand| self.name(operand)),
        };
        self.define(value, &expression);
    }

    fn load(&mut self, value: Value, access: &Access) {
        let [items, width] = self.shape(self.space.varying[value.index()]);
        if self.is_aligned(access, 1) {
            let (address, declaration, name) = (self.address(access), self.declare(value), self.name(value));
            let vector = name.trim_end_matches("[e]");
            return self.line(format!("{declaration}; EACH({items}, 1) load_all({vector}, {address});"));
        }
        let Some((window, step)) = self.window(access) else {
            let address = self.address(access);
            return self.define(value, &format!("*({address})"));
        };
        let known = self.windows.iter().find(|(known, _)| *known == window).map(|&(_, owner)| owner);
        let (name, first) = (format!("w{}", known.unwrap_or(value).0), access.at.offset - window.at.offset);
        if known.is_none() {
            let (address, dtype, length) = (self.address(&window), self.space.body.dtype(value), width * step);
            self.line(format!("{dtype} {name}[{items}][{length}]; EACH({items}, 1) load_all({name}[i], {address});"));
            self.windows.push((window, value));
        }
        self.define(value, &format!("{name}[i][{step} * e + {first}]"));
    }

    /// For a load of every second or fourth element: the aligned range that holds its vector, and that stride. One
    /// vectorised load of the range is much cheaper than strided loads, and interleaved loads share it.
    fn window(&self, access: &Access) -> Option<(Access, usize)> {
        let step = *access.at.strides.get(self.vector.axis)?;
        let mut window = access.clone();
        window.at.offset -= matches!(step, 2 | 4).then(|| access.at.offset % step)?;
        self.is_aligned(&window, step).then_some((window, step as usize))
    }

    /// Writes a store, whose values are in scope, for the items where `live` holds.
    pub fn store(&mut self, store: &Store, live: &str) {
        let Store { to, value } = store;
        let mut condition = live.to_owned();
        for part in &to.indirect {
            condition += &format!(" && inside({}, {})", self.name(part.index), self.size(part.extent));
        }
        let [items, width] = self.shape(to.axes(&self.space.varying) | self.space.varying[value.index()]);
        let (address, name, dtype) = (self.address(to), self.name(*value), self.space.body.dtype(*value));
        if self.is_aligned(to, 1) {
            self.block(format!("EACH({items}, 1) if ({condition})"), |writer| {
                writer.line(format!("{dtype} vector[{width}];"));
                writer.line(format!("UNROLL for (int e = 0; e < {width}; e++) vector[e] = {name};"));
                writer.line(format!("store_all({address}, vector);"));
            });
        } else {
            self.line(format!("EACH({items}, {width}) if ({condition}) *({address}) = {name};"));
        }
    }

    fn address(&mut self, access: &Access) -> String {
        let mut distance = self.sum(&access.at, self.index);
        for part in &access.indirect {
            let (extent, stride) = (self.size(part.extent), self.arguments.int(self.index, part.stride));
            distance += &format!(" + clamped({}, {extent}) * {stride}", self.name(part.index));
        }
        format!("{} + ({distance})", self.arguments.pointer(access.param, access.at.offset))
    }

    /// An affine function of the point without its offset, computed in `c_type`.
    pub fn sum(&mut self, at: &Affine, c_type: &str) -> String {
        let mut terms = Vec::new();
        for (axis, &stride) in at.strides.iter().enumerate().filter(|&(_, &stride)| stride != 0) {
            let item = if axis < self.space.outer { "0" } else { "i" };
            let element = if axis == self.vector.axis && self.vector.width > 1 { " + e" } else { "" };
            let coordinate = format!("({c_type})(c{axis}[{item}]{element})");
            terms.push(match stride {
                1 => coordinate,
                _ => format!("{coordinate} * {}", self.arguments.int(c_type, stride)),
            });
        }
        if terms.is_empty() { "0".into() } else { terms.join(" + ") }
    }

    /// Whether the elements of each vector lie `step` apart, in a run that is aligned for wide accesses.
    fn is_aligned(&self, access: &Access, step: i64) -> bool {
        let Vector { axis, width } = self.vector;
        let unit = (width * step as usize).min(16 / self.arguments.params[access.param].dtype.size()) as i64;
        let fits = |(other, &stride): (usize, &i64)| if other == axis { stride == step } else { stride % unit == 0 };
        let steady = |index: Value| self.space.varying[index.index()] >> axis & 1 == 0;
        width > 1
            && access.at.offset % unit == 0
            && access.at.strides.iter().enumerate().all(fits)
            && access.indirect.iter().all(|part| part.stride % unit == 0 && steady(part.index))
    }
}

/// A constant, or an expression of other values alone. Its result has the type `dtype`.
pub fn arithmetic(dtype: DType, expr: &Expr, name: impl Fn(Value) -> String) -> String {
    match *expr {
        Expr::Const(scalar) => constant(scalar),
        Expr::Unary(op, x) => format!("{op:?}::of({})", name(x)),
        Expr::Binary(op, a, b) => format!("{op:?}::of({}, {})", name(a), name(b)),
        Expr::Select(condition, a, b) => format!("{} ? {} : {}", name(condition), name(a), name(b)),
        Expr::Cast(x) => format!("cast<{dtype}>({})", name(x)),
        Expr::Bitcast(x) => format!("bitcast<{dtype}>({})", name(x)),
        Expr::Arg(_) | Expr::Index(_) | Expr::Load(_) | Expr::Reduce(..) => {
            unreachable!("{expr} needs more than values")
        }
    }
}

/// A scalar as an expression with exactly its bits.
pub fn constant(scalar: Scalar) -> String {
    format!("bitcast<{}>({:#x}ull /* {scalar:?} */)", scalar.dtype(), scalar.bits())
}
