//! Test cases, and a short way to write them.

use std::cell::RefCell;

use super::Fill;
use crate::{
    Access, Affine, Anchor, BinaryOp, Body, Capabilities, DType, Expr, Indirect, Kernel, Layout, Param, ParamId,
    ReduceOp, Scalar, Store, Tensor, UnaryOp, Value,
};

/// A kernel and its inputs.
#[derive(Clone)]
pub struct Case {
    /// What the case is about.
    pub name: String,
    /// What runs.
    pub kernel: Kernel,
    /// One for each bound parameter.
    pub fills: Vec<Fill>,
}

/// Fills what the kernel reads or updates with [`Fill::random`], and poisons the rest.
impl From<Kernel> for Case {
    fn from(kernel: Kernel) -> Case {
        let mut read = kernel.anchor.reads();
        match &kernel.anchor {
            Anchor::DeltaRule(op) => read.push(op.state),
            Anchor::Scatter(op) => read.push(op.target),
            _ => {}
        }
        let fill = |id| if read.contains(&id) { Fill::random() } else { Fill::poison() };
        let fills = (0..kernel.bound_params().len()).map(fill).collect();
        Case { name: kernel.anchor.name().into(), kernel, fills }
    }
}

impl Case {
    /// Whether a device with these capabilities must be able to run the case.
    pub fn suits(&self, capabilities: &Capabilities) -> bool {
        let Kernel { params, anchor } = &self.kernel;
        let computed = anchor.bodies().into_iter().flat_map(|body| &body.instrs).map(|instr| instr.dtype);
        let mut dtypes = params.iter().map(|param| param.dtype).chain(computed);
        let few_params = self.kernel.bound_params().len() <= capabilities.max_params;
        let within_limits = match anchor {
            Anchor::Map(_) | Anchor::Attention(_) => few_params,
            Anchor::Product(op) => {
                let (dtype, rows, routed) = (params[op.input.param].dtype, op.rows(), op.routing.is_some());
                let small_prologue = op.prologue.is_none() || rows * op.depth() <= capabilities.max_prologue_elements;
                few_params && small_prologue && (!op.is_packed() || capabilities.multiplies_packed(dtype, rows, routed))
            }
            _ => true,
        };
        within_limits && dtypes.all(|dtype| capabilities.dtypes.contains(&dtype))
    }
}

/// Collects parameters, and the body that is being written. Its methods take `&self`, so calls can nest.
#[derive(Default)]
pub struct Builder {
    params: RefCell<Vec<(Param, Fill)>>,
    body: RefCell<Body>,
}

impl Builder {
    /// A builder whose first body runs over `dims`, with rows of the last `row_axes`.
    pub fn over(dims: &[usize], row_axes: usize) -> Builder {
        let builder = Builder::default();
        builder.begin(dims, row_axes);
        builder
    }

    /// Starts another body.
    pub fn begin(&self, dims: &[usize], row_axes: usize) {
        self.body.replace(Body { dims: dims.into(), row_axes, ..Body::default() });
    }

    /// The body written since it began.
    pub fn end(&self) -> Body {
        self.body.take()
    }

    /// The case that runs the body as a map.
    pub fn map(self, name: impl Into<String>) -> Case {
        let body = self.end();
        self.finish(name, Anchor::Map(body))
    }

    /// The case that runs an anchor. Local parameters are moved to the end.
    pub fn finish(self, name: impl Into<String>, mut anchor: Anchor) -> Case {
        let mut entries: Vec<_> = self.params.take().into_iter().enumerate().collect();
        entries.sort_by_key(|(_, (param, _))| param.local);
        anchor.map_params(|old| entries.iter().position(|&(id, _)| id == old).unwrap_or(old));
        let (params, mut fills): (Vec<Param>, Vec<Fill>) = entries.into_iter().map(|(_, entry)| entry).unzip();
        let kernel = Kernel { params, anchor };
        fills.truncate(kernel.bound_params().len());
        Case { name: name.into(), kernel, fills }
    }

    /// A new bound parameter.
    pub fn input(&self, dtype: DType, len: usize, fill: Fill) -> ParamId {
        self.param(Param::bound(dtype, len), fill)
    }

    /// A new bound parameter that holds poison.
    pub fn output(&self, dtype: DType, len: usize) -> ParamId {
        self.input(dtype, len, Fill::poison())
    }

    /// A new local parameter.
    pub fn local(&self, dtype: DType, len: usize) -> ParamId {
        self.param(Param { dtype, len, local: true }, Fill::poison())
    }

    fn param(&self, param: Param, fill: Fill) -> ParamId {
        let mut params = self.params.borrow_mut();
        params.push((param, fill));
        params.len() - 1
    }

    /// A view of a new parameter that is just long enough for it.
    pub fn tensor(&self, dtype: DType, layout: Layout, fill: Fill) -> Tensor {
        Tensor { param: self.input(dtype, layout.span().1 as usize + 1, fill), layout }
    }

    /// A row-major view of a new parameter.
    pub fn dense(&self, dtype: DType, shape: &[usize], fill: Fill) -> Tensor {
        self.tensor(dtype, Layout::contiguous(shape), fill)
    }

    /// The type of a value.
    pub fn dtype(&self, value: Value) -> DType {
        self.body.borrow().dtype(value)
    }

    /// Appends any instruction.
    pub fn push(&self, dtype: DType, expr: Expr) -> Value {
        self.body.borrow_mut().push(dtype, expr)
    }

    /// An [`Expr::Const`].
    pub fn constant(&self, dtype: DType, value: f64) -> Value {
        self.push(dtype, Expr::Const(Scalar::from_f64(dtype, value)))
    }

    /// An [`Expr::Arg`].
    pub fn arg(&self, dtype: DType, value: f64) -> Value {
        self.push(dtype, Expr::Arg(Scalar::from_f64(dtype, value)))
    }

    /// An [`Expr::Index`].
    pub fn index(&self, dtype: DType, offset: i64, strides: &[i64]) -> Value {
        self.push(dtype, Expr::Index(Affine { offset, strides: strides.into() }))
    }

    /// An [`Expr::Unary`].
    pub fn unary(&self, op: UnaryOp, x: Value) -> Value {
        self.push(self.dtype(x), Expr::Unary(op, x))
    }

    /// An [`Expr::Binary`].
    pub fn binary(&self, op: BinaryOp, a: Value, b: Value) -> Value {
        self.push(if op.is_comparison() { DType::Bool } else { self.dtype(a) }, Expr::Binary(op, a, b))
    }

    /// `a + b`.
    pub fn add(&self, a: Value, b: Value) -> Value {
        self.binary(BinaryOp::Add, a, b)
    }

    /// `a · b`.
    pub fn mul(&self, a: Value, b: Value) -> Value {
        self.binary(BinaryOp::Mul, a, b)
    }

    /// An [`Expr::Select`].
    pub fn select(&self, condition: Value, a: Value, b: Value) -> Value {
        self.push(self.dtype(a), Expr::Select(condition, a, b))
    }

    /// An [`Expr::Cast`], unless the value has that type already.
    pub fn cast(&self, dtype: DType, x: Value) -> Value {
        if self.dtype(x) == dtype { x } else { self.push(dtype, Expr::Cast(x)) }
    }

    /// An [`Expr::Reduce`].
    pub fn reduce(&self, op: ReduceOp, x: Value) -> Value {
        self.push(self.dtype(x), Expr::Reduce(op, x))
    }

    /// A load.
    pub fn load(&self, from: Access) -> Value {
        let dtype = self.params.borrow()[from.param].0.dtype;
        self.push(dtype, Expr::Load(from))
    }

    /// A store.
    pub fn store(&self, to: Access, value: Value) {
        self.body.borrow_mut().stores.push(Store { to, value });
    }

    /// The element of a parameter that has the point's own row-major position.
    pub fn own(&self, param: ParamId) -> Access {
        Access::direct(param, self.space())
    }

    /// Loads a new parameter that has an element for each point.
    pub fn read(&self, dtype: DType, fill: Fill) -> Value {
        self.view(dtype, 0, &self.space().strides, fill)
    }

    /// Loads a strided view of a new parameter.
    pub fn view(&self, dtype: DType, offset: i64, strides: &[i64], fill: Fill) -> Value {
        let tensor = self.tensor(dtype, Layout::strided(&self.space().shape, strides, offset), fill);
        self.load(Access::direct(tensor.param, tensor.layout))
    }

    /// Stores to a new parameter that has an element for each point.
    pub fn emit(&self, value: Value) {
        self.store(self.own(self.output(self.dtype(value), self.space().size())), value);
    }

    /// Stores to a new parameter that has an element for each row.
    pub fn emit_rows(&self, value: Value) {
        let mut layout = Layout::contiguous(self.body.borrow().split_dims().0);
        let param = self.output(self.dtype(value), layout.size());
        self.body.borrow().split_dims().1.iter().for_each(|&size| layout.push(size, 0));
        self.store(Access::direct(param, layout), value);
    }

    fn space(&self) -> Layout {
        Layout::contiguous(&self.body.borrow().dims)
    }
}

impl Layout {
    /// A layout from its parts.
    pub fn strided(shape: &[usize], strides: &[i64], offset: i64) -> Layout {
        Layout { shape: shape.into(), strides: strides.into(), offset }
    }
}

impl Access {
    /// A direct access from its parts.
    pub fn strided(param: ParamId, offset: i64, strides: &[i64]) -> Access {
        Access::direct(param, Affine { offset, strides: strides.into() })
    }

    /// The access with one more indirect part.
    pub fn indexed(mut self, index: Value, stride: i64, extent: usize) -> Access {
        self.indirect.push(Indirect { index, stride, extent });
        self
    }
}
