//! The SSA program that a kernel runs at each point of an index space.

use smallvec::SmallVec;

use crate::{BinaryOp, DType, Dims, Layout, ParamId, ReduceOp, Scalar, Strides, UnaryOp};

/// Loads, arithmetic, row reductions and stores over an index space. It knows nothing of threads.
///
/// The last `row_axes` axes form a *row*, and the others number the rows. Points may run in any order or at once,
/// with two rules that let a body work in place: the stores of a row come after all of its reductions, and the stores
/// of a point come after all of its loads. No point loads an element that another point stores.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Body {
    /// The index space. No size is 0; with no axes there is one point.
    pub dims: Dims,
    /// How many trailing axes [`Expr::Reduce`] runs over; 0 exactly when the body has no reduction.
    pub row_axes: usize,
    /// The instructions. Each uses earlier ones only.
    pub instrs: Vec<Instr>,
    /// What the body writes.
    pub stores: Vec<Store>,
}

/// The result of the instruction with this index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub u32);

/// An expression and the type of its result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Instr {
    /// The type of the result.
    pub dtype: DType,
    /// What is computed.
    pub expr: Expr,
}

/// One step of a [`Body`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    /// A compile-time constant, which may be written into generated code.
    Const(Scalar),
    /// A scalar that may differ from call to call. It is passed to generated code, never written into it.
    Arg(Scalar),
    /// An affine function of the point, as `I32` or `I64`.
    Index(Affine),
    /// An element of a parameter.
    Load(Access),
    /// An operation on one value.
    Unary(UnaryOp, Value),
    /// An operation on two values.
    Binary(BinaryOp, Value, Value),
    /// The second value where the first, a bool, is true, and else the third.
    Select(Value, Value, Value),
    /// The value converted as [`Scalar::cast`] does.
    Cast(Value),
    /// The bits of a value as another type of the same size. Neither type is `Bool`.
    Bitcast(Value),
    /// A value combined over all points of the row. Its type is never a half type.
    Reduce(ReduceOp, Value),
}

/// `offset + Σ point[axis] · strides[axis]`. Like [`Expr::Arg`], the offset is never written into generated code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Affine {
    /// The value at the origin.
    pub offset: i64,
    /// One step for each axis of the index space.
    pub strides: Strides,
}

/// The element of a parameter that a point reads or writes: the affine part plus each indirect part.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// The parameter.
    pub param: ParamId,
    /// The part of the position that follows from the point.
    pub at: Affine,
    /// The parts of the position that follow from computed values.
    pub indirect: Vec<Indirect>,
}

/// Adds `index · stride` to a position. Outside `0..extent`, a load clamps the index and a store is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Indirect {
    /// A value of type `I32` or `I64`.
    pub index: Value,
    /// The step for each unit of the index.
    pub stride: i64,
    /// The number of valid indices, at least 1. It is never written into generated code.
    pub extent: usize,
}

/// Writes a value of the parameter's type.
///
/// Where neither the position nor the value varies along the row, the row writes once. Otherwise points write distinct
/// elements; if indirect parts make two collide all the same, either value may stay.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    /// Where to write.
    pub to: Access,
    /// What to write.
    pub value: Value,
}

impl Value {
    /// The index of its instruction.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl Affine {
    /// The positions that this takes over the index space `dims`.
    pub fn over(&self, dims: &[usize]) -> Layout {
        Layout { shape: Dims::from_slice(dims), strides: self.strides.clone(), offset: self.offset }
    }

    /// The axes that this varies along, as a bit mask.
    pub fn axes(&self) -> u64 {
        self.strides.iter().enumerate().map(|(axis, &stride)| u64::from(stride != 0) << axis).sum()
    }
}

impl From<Layout> for Affine {
    fn from(layout: Layout) -> Affine {
        Affine { offset: layout.offset, strides: layout.strides }
    }
}

impl Access {
    /// An access with no indirect part.
    pub fn direct(param: ParamId, at: impl Into<Affine>) -> Access {
        Access { param, at: at.into(), indirect: Vec::new() }
    }

    /// The axes that the position varies along, given [`Body::varying_axes`].
    pub fn axes(&self, varying: &[u64]) -> u64 {
        self.indirect.iter().fold(self.at.axes(), |axes, part| axes | varying[part.index.index()])
    }
}

impl Expr {
    /// The values that the expression uses.
    pub fn operands(&self) -> SmallVec<[Value; 3]> {
        match *self {
            Expr::Const(_) | Expr::Arg(_) | Expr::Index(_) => SmallVec::new(),
            Expr::Load(ref access) => access.indirect.iter().map(|part| part.index).collect(),
            Expr::Unary(_, x) | Expr::Cast(x) | Expr::Bitcast(x) | Expr::Reduce(_, x) => SmallVec::from_slice(&[x]),
            Expr::Binary(_, a, b) => SmallVec::from_slice(&[a, b]),
            Expr::Select(condition, a, b) => SmallVec::from_slice(&[condition, a, b]),
        }
    }

    /// Replaces each value that the expression uses.
    pub fn map_operands(&mut self, mut map: impl FnMut(Value) -> Value) {
        match self {
            Expr::Const(_) | Expr::Arg(_) | Expr::Index(_) => {}
            Expr::Load(access) => access.indirect.iter_mut().for_each(|part| part.index = map(part.index)),
            Expr::Unary(_, x) | Expr::Cast(x) | Expr::Bitcast(x) | Expr::Reduce(_, x) => *x = map(*x),
            Expr::Binary(_, a, b) => (*a, *b) = (map(*a), map(*b)),
            Expr::Select(condition, a, b) => (*condition, *a, *b) = (map(*condition), map(*a), map(*b)),
        }
    }
}

impl Body {
    /// Appends an instruction.
    pub fn push(&mut self, dtype: DType, expr: Expr) -> Value {
        self.instrs.push(Instr { dtype, expr });
        Value(self.instrs.len() as u32 - 1)
    }

    /// Stores the dot product of two loads over each row, summed in `f32`.
    pub fn store_dot(&mut self, dtype: DType, factors: [Access; 2], to: Access) {
        let [left, right] = factors.map(|access| {
            let element = self.push(dtype, Expr::Load(access));
            self.push(DType::F32, Expr::Cast(element))
        });
        let term = self.push(DType::F32, Expr::Binary(BinaryOp::Mul, left, right));
        let sum = self.push(DType::F32, Expr::Reduce(ReduceOp::Sum, term));
        let value = self.push(dtype, Expr::Cast(sum));
        self.stores.push(Store { to, value });
    }

    /// The type of a value.
    pub fn dtype(&self, value: Value) -> DType {
        self.instrs[value.index()].dtype
    }

    /// The number of points.
    pub fn size(&self) -> usize {
        self.dims.iter().product()
    }

    /// The axes that number the rows, and the axes of a row.
    pub fn split_dims(&self) -> (&[usize], &[usize]) {
        self.dims.split_at(self.dims.len() - self.row_axes)
    }

    /// The axes of a row, as a bit mask.
    pub fn row_mask(&self) -> u64 {
        (self.dims.len() - self.row_axes..self.dims.len()).map(|axis| 1 << axis).sum()
    }

    /// For each value, the axes that it varies along, as a bit mask.
    pub fn varying_axes(&self) -> Vec<u64> {
        let mut varying: Vec<u64> = Vec::with_capacity(self.instrs.len());
        for Instr { expr, .. } in &self.instrs {
            let inherited = expr.operands().iter().fold(0, |axes, value| axes | varying[value.index()]);
            varying.push(match expr {
                Expr::Index(at) | Expr::Load(Access { at, .. }) => inherited | at.axes(),
                Expr::Reduce(..) => inherited & !self.row_mask(),
                _ => inherited,
            });
        }
        varying
    }

    /// The access of each load.
    pub fn loads(&self) -> impl Iterator<Item = &Access> {
        self.instrs.iter().filter_map(|instr| match &instr.expr {
            Expr::Load(access) => Some(access),
            _ => None,
        })
    }

    /// The access of each load and each store.
    pub fn accesses_mut(&mut self) -> impl Iterator<Item = &mut Access> {
        let loads = self.instrs.iter_mut().filter_map(|instr| match &mut instr.expr {
            Expr::Load(access) => Some(access),
            _ => None,
        });
        loads.chain(self.stores.iter_mut().map(|store| &mut store.to))
    }

    /// Every affine function in the body.
    pub fn affines_mut(&mut self) -> impl Iterator<Item = &mut Affine> {
        let read = self.instrs.iter_mut().filter_map(|instr| match &mut instr.expr {
            Expr::Index(at) | Expr::Load(Access { at, .. }) => Some(at),
            _ => None,
        });
        read.chain(self.stores.iter_mut().map(|store| &mut store.to.at))
    }
}
