//! Turns a body into steps.
//!
//! Where a row is one block, each instruction runs once, in order. A longer row takes one pass for each level of
//! reductions and one for the stores, and each pass computes the values along the row that it needs.

use std::marker::PhantomData;
use std::ops::Range;

use ferrofuse_ir::{Access, Affine, BinaryOp, Body, DType, Expr, Kind, ReduceOp, Scalar, Store, UnaryOp, Value};
use smallvec::{SmallVec, smallvec};

use super::access::{self, Part, Walk};
use super::convert::{self, lane_type};
use super::machine::{Run, Slot, Step};
use super::registers::Registers;
use super::space::Space;
use super::{Bytecode, Stage, Total, arithmetic};
use crate::InstructionSet;
use crate::simd::{Vector, with_vector};

/// The choosers of loops that depend on the instruction set.
trait Loops {
    fn load(&self, dtype: DType, wide: bool) -> Run;
    fn store(&self, dtype: DType, wide: bool) -> Run;
    fn unary(&self, op: UnaryOp, dtype: DType) -> Run;
    fn binary(&self, op: BinaryOp, dtype: DType) -> Run;
    fn fold(&self, op: ReduceOp, dtype: DType) -> Run;
    fn add_to_total(&self, dtype: DType) -> Run;
    fn select(&self, dtype: DType) -> Run;
    fn copy(&self, dtype: DType) -> Run;
    fn cast(&self, from: DType, to: DType) -> Option<Run>;
    fn narrow(&self, dtype: DType) -> Option<Run>;
}

macro_rules! choosers {
    ($($module:ident::$name:ident($($arg:ident: $type:ty),+) -> $result:ty;)+) => {$(
        fn $name(&self, $($arg: $type),+) -> $result {
            $module::$name::<V>($($arg),+)
        }
    )+};
}

impl<V: Vector> Loops for PhantomData<V> {
    choosers! {
        access::load(dtype: DType, wide: bool) -> Run;
        access::store(dtype: DType, wide: bool) -> Run;
        arithmetic::unary(op: UnaryOp, dtype: DType) -> Run;
        arithmetic::binary(op: BinaryOp, dtype: DType) -> Run;
        arithmetic::fold(op: ReduceOp, dtype: DType) -> Run;
        arithmetic::add_to_total(dtype: DType) -> Run;
        arithmetic::select(dtype: DType) -> Run;
        arithmetic::copy(dtype: DType) -> Run;
        convert::cast(from: DType, to: DType) -> Option<Run>;
        convert::narrow(dtype: DType) -> Option<Run>;
    }
}

struct Lowering<'a> {
    body: &'a Body,
    space: &'a Space,
    loops: &'a dyn Loops,
    /// For each value, the axes that it varies along, and its register.
    varying: Vec<u64>,
    slots: Vec<Slot>,
    lane_mask: u64,
    /// The steps that come before all others: the constants.
    setup: Vec<Step>,
    steps: Vec<Step>,
    walks: Vec<Walk>,
    registers: Registers,
}

/// With `by_rows` the body is for [`RowBytecode`](super::RowBytecode).
pub(super) fn lower(body: &Body, by_rows: bool, set: InstructionSet) -> Bytecode {
    let (space, count) = (if by_rows { Space::by_rows(body) } else { Space::new(body) }, body.instrs.len());
    let mut lowering = Lowering {
        body,
        space: &space,
        loops: with_vector!(set, V => &PhantomData::<V>),
        varying: body.varying_axes(),
        slots: vec![Slot::default(); count],
        lane_mask: space.lane_mask(),
        setup: Vec::new(),
        steps: Vec::with_capacity(count + body.stores.len()),
        walks: Vec::new(),
        registers: Registers::with_capacity(count),
    };
    let mut stages = match space.inner.count {
        _ if by_rows => lowering.by_rows(),
        1 => lowering.straight(),
        _ => lowering.in_passes(),
    };
    let Lowering { mut setup, mut steps, mut walks, mut registers, .. } = lowering;

    let constants = registers.place(&mut setup, space.width, 0);
    let register_bytes = registers.place(&mut steps, space.width, constants);
    walks.iter_mut().flat_map(|walk| &mut walk.indirect).for_each(|part| registers.locate(&mut part.index));
    for total in stages.iter_mut().flat_map(|stage| &mut stage.totals) {
        registers.locate(&mut total.slot);
        registers.locate(&mut total.spare);
    }
    Bytecode { space, setup, steps, walks, stages, register_bytes }
}

impl Lowering<'_> {
    fn straight(&mut self) -> SmallVec<[Stage; 1]> {
        (0..self.slots.len()).for_each(|value| self.compute(value));
        self.body.stores.iter().for_each(|store| self.store(store));
        smallvec![Stage { once: 0..self.steps.len(), each: 0..0, totals: Vec::new() }]
    }

    /// One stage, which computes what varies along the last axis alone once, and the rest for each block.
    fn by_rows(&mut self) -> SmallVec<[Stage; 1]> {
        let (body, column_axis) = (self.body, 1 << (self.body.dims.len() - 1));
        let (same, varying): (Vec<usize>, Vec<usize>) =
            (0..self.slots.len()).partition(|&value| self.varying[value] & !column_axis == 0);
        let once = self.section(|this| {
            for value in same {
                this.compute(value);
                this.registers.keep(this.slots[value]);
            }
        });
        let each = self.section(|this| {
            varying.into_iter().for_each(|value| this.compute(value));
            body.stores.iter().for_each(|store| this.store(store));
        });
        smallvec![Stage { once, each, totals: Vec::new() }]
    }

    fn in_passes(&mut self) -> SmallVec<[Stage; 1]> {
        let (body, row_mask) = (self.body, self.body.row_mask());
        let levels = levels(body);
        let along_row = |store: &&Store| (store.to.axes(&self.varying) | self.axes(store.value)) & row_mask != 0;
        let (stores, row_stores): (Vec<&Store>, Vec<&Store>) = body.stores.iter().partition(along_row);
        let last = levels.iter().copied().max().unwrap_or(0);
        let mut stages = SmallVec::new();
        for level in 0..=last {
            let reductions: Vec<(usize, ReduceOp, Value)> = (0..levels.len())
                .filter_map(|value| match body.instrs[value].expr {
                    Expr::Reduce(op, x) if levels[value] == level + 1 => Some((value, op, x)),
                    _ => None,
                })
                .collect();
            let mut totals = Vec::new();
            let once = self.section(|this| {
                (0..levels.len()).filter(|&value| levels[value] == level).for_each(|value| this.compute_once(value));
                totals.extend(reductions.iter().map(|&(value, op, x)| this.start_total(value, op, body.dtype(x))));
            });
            let stores = if level == last { &stores[..] } else { &[] };
            let each = self.section(|this| {
                let indices = stores.iter().flat_map(|store| &store.to.indirect).map(|part| part.index);
                let stored = stores.iter().map(|store| store.value).chain(indices);
                this.compute_along_row(stored.chain(reductions.iter().map(|&(_, _, x)| x)));
                reductions.iter().zip(&totals).for_each(|(&(_, op, x), total)| this.gather(total, op, x));
                stores.iter().for_each(|store| this.store(store));
            });
            stages.push(Stage { once, each, totals });
        }
        let once = self.section(|this| row_stores.iter().for_each(|store| this.store(store)));
        stages.push(Stage { once, each: 0..0, totals: Vec::new() });
        stages
    }

    /// The steps that `lower` adds.
    fn section(&mut self, lower: impl FnOnce(&mut Self)) -> Range<usize> {
        let start = self.steps.len();
        lower(self);
        start..self.steps.len()
    }

    fn axes(&self, value: Value) -> u64 {
        self.varying[value.index()]
    }

    /// Computes a value if it is the same for a whole row. A reduction's slot holds its finished total.
    fn compute_once(&mut self, value: usize) {
        if self.varying[value] & self.body.row_mask() != 0 {
            return;
        }
        let instr = &self.body.instrs[value];
        match instr.expr {
            Expr::Reduce(op, _) => {
                let (mut total, dtype) = (self.slots[value], total_type(op, instr.dtype));
                if self.space.stacked > 1 {
                    let (out, rows) = (self.registers.add(dtype, true), self.space.width / self.space.stacked);
                    total = self.push(arithmetic::unstack(op, dtype), out, &[total], rows as u64);
                }
                self.slots[value] = self.cast(total, dtype, instr.dtype)
            }
            _ => self.compute(value),
        }
        self.registers.keep(self.slots[value]);
    }

    /// Computes what `wanted` needs of the values that vary along the row.
    fn compute_along_row(&mut self, wanted: impl Iterator<Item = Value>) {
        let mut needed = vec![false; self.slots.len()];
        wanted.for_each(|value| needed[value.index()] = true);
        let row_mask = self.body.row_mask();
        for value in (0..needed.len()).rev() {
            needed[value] &= self.varying[value] & row_mask != 0;
            if needed[value] {
                self.body.instrs[value].expr.operands().iter().for_each(|operand| needed[operand.index()] = true);
            }
        }
        (0..needed.len()).filter(|&value| needed[value]).for_each(|value| self.compute(value));
    }

    fn start_total(&mut self, value: usize, op: ReduceOp, dtype: DType) -> Total {
        let dtype = total_type(op, dtype);
        let identity = self.constant(op.identity(dtype));
        let [slot, spare] = [(); 2].map(|()| {
            let slot = self.registers.add(dtype, self.space.across);
            self.registers.keep(slot);
            self.push(self.loops.copy(dtype), slot, &[identity], 0)
        });
        self.slots[value] = slot;
        Total { slot, spare, combine: self.loops.binary(op.binary(), dtype) }
    }

    /// Combines the block's values of `x` into a total.
    fn gather(&mut self, total: &Total, op: ReduceOp, x: Value) {
        let (dtype, folded) = (self.body.dtype(x), self.fold(op, x));
        let run = if op == ReduceOp::Sum { self.loops.add_to_total(dtype) } else { total.combine };
        self.push(run, total.slot, &[total.slot, folded], 0);
    }

    /// Combines the lanes of a value that belong to one row.
    fn fold(&mut self, op: ReduceOp, x: Value) -> Slot {
        let dtype = self.body.dtype(x);
        if self.space.across {
            return self.slots[x.index()];
        }
        let (lanes, out) = (self.widened(x), self.registers.add(dtype, false));
        self.push(self.loops.fold(op, dtype), out, &[lanes], lane_bits(op.identity(dtype)))
    }

    fn compute(&mut self, value: usize) {
        let (dtype, wide) = (self.body.instrs[value].dtype, self.varying[value] & self.lane_mask != 0);
        let slot = |operand: Value| self.slots[operand.index()];
        self.slots[value] = match self.body.instrs[value].expr {
            Expr::Const(scalar) | Expr::Arg(scalar) => self.constant(scalar),
            Expr::Index(ref at) => {
                let (walk, out) = (self.walk(0, at, &[]), self.registers.add(dtype, wide));
                self.push(access::index(dtype), out, &[], walk)
            }
            Expr::Load(ref from) => {
                let out = self.registers.add(dtype, wide);
                self.access(self.loops.load(dtype, wide), from, out, Slot::default())
            }
            Expr::Unary(op, x) => {
                let result = self.apply(self.loops.unary(op, dtype), dtype, &[slot(x)]);
                let exact = dtype.is_float() && matches!(op, UnaryOp::Neg | UnaryOp::Abs);
                if exact { result } else { self.narrow(result, dtype) }
            }
            Expr::Binary(op, a, b) => {
                let result = self.apply(self.loops.binary(op, self.body.dtype(a)), dtype, &[slot(a), slot(b)]);
                if matches!(op, BinaryOp::Min | BinaryOp::Max) { result } else { self.narrow(result, dtype) }
            }
            Expr::Select(condition, a, b) => {
                self.apply(self.loops.select(dtype), dtype, &[slot(condition), slot(a), slot(b)])
            }
            Expr::Cast(x) => self.cast(slot(x), self.body.dtype(x), dtype),
            Expr::Bitcast(x) => {
                let bits = self.maybe(convert::to_bits(self.body.dtype(x)), dtype, slot(x));
                self.maybe(convert::from_bits(dtype), dtype, bits)
            }
            Expr::Reduce(op, x) => {
                let folded = self.fold(op, x);
                self.narrow(folded, dtype)
            }
        };
    }

    fn cast(&mut self, mut slot: Slot, from: DType, to: DType) -> Slot {
        let lane = lane_type(to);
        if to == DType::Bool {
            let zero = self.constant(Scalar::from_bits(from, 0));
            return self.apply(self.loops.binary(BinaryOp::Ne, from), to, &[slot, zero]);
        }
        slot = self.maybe(self.loops.cast(lane_type(from), lane), lane, slot);
        if from.is_float() && to.is_integer() && to != lane {
            for (op, limit) in [(BinaryOp::Min, ReduceOp::Min), (BinaryOp::Max, ReduceOp::Max)] {
                let limit = self.constant(limit.identity(to));
                slot = self.apply(self.loops.binary(op, to), to, &[slot, limit]);
            }
        }
        self.narrow(slot, to)
    }

    fn narrow(&mut self, slot: Slot, dtype: DType) -> Slot {
        self.maybe(self.loops.narrow(dtype), dtype, slot)
    }

    fn constant(&mut self, scalar: Scalar) -> Slot {
        let (run, out) = (arithmetic::constant(scalar.dtype()), self.registers.add(scalar.dtype(), false));
        self.setup.push(Step { run, out, args: Default::default(), data: lane_bits(scalar) });
        out
    }

    /// A wide register that holds a value.
    fn widened(&mut self, value: Value) -> Slot {
        let (slot, dtype) = (self.slots[value.index()], self.body.dtype(value));
        if slot.is_wide() {
            return slot;
        }
        let out = self.registers.add(dtype, true);
        self.push(self.loops.copy(dtype), out, &[slot], 0)
    }

    fn store(&mut self, store: &Store) {
        let wide = store.to.axes(&self.varying) & self.lane_mask != 0;
        let value = if wide { self.widened(store.value) } else { self.slots[store.value.index()] };
        self.access(self.loops.store(self.body.dtype(store.value), wide), &store.to, Slot::default(), value);
    }

    fn access(&mut self, run: Run, access: &Access, out: Slot, value: Slot) -> Slot {
        let walk = self.walk(access.param, &access.at, &access.indirect);
        self.push(run, out, &[value], walk)
    }

    fn walk(&mut self, param: usize, at: &Affine, indirect: &[ferrofuse_ir::Indirect]) -> u64 {
        let (mut parts, mut axes) = (Vec::new(), 0);
        for part in indirect {
            let index = self.slots[part.index.index()];
            self.registers.keep(index);
            parts.push(Part { index, stride: part.stride, extent: part.extent as i64 });
            axes |= self.axes(part.index);
        }
        self.walks.push(Walk::new(param, at, parts, axes, self.space));
        self.walks.len() as u64 - 1
    }

    fn maybe(&mut self, run: Option<Run>, dtype: DType, slot: Slot) -> Slot {
        run.map_or(slot, |run| self.apply(run, dtype, &[slot]))
    }

    /// Adds a step whose result is wide if an operand is.
    fn apply(&mut self, run: Run, dtype: DType, operands: &[Slot]) -> Slot {
        let out = self.registers.add(dtype, operands.iter().any(|slot| slot.is_wide()));
        self.push(run, out, operands, 0)
    }

    fn push(&mut self, run: Run, out: Slot, operands: &[Slot], data: u64) -> Slot {
        operands.iter().for_each(|&slot| self.registers.read(slot, self.steps.len()));
        let args = std::array::from_fn(|i| operands.get(i).copied().unwrap_or_default());
        self.steps.push(Step { run, out, args, data });
        out
    }
}

/// For each value, how many reductions must finish, one after another, before it is known.
fn levels(body: &Body) -> Vec<usize> {
    let mut levels: Vec<usize> = Vec::with_capacity(body.instrs.len());
    for instr in &body.instrs {
        let inherited = instr.expr.operands().iter().map(|operand| levels[operand.index()]).max().unwrap_or(0);
        levels.push(inherited + usize::from(matches!(instr.expr, Expr::Reduce(..))));
    }
    levels
}

/// The type in which a reduction is gathered from block to block.
fn total_type(op: ReduceOp, dtype: DType) -> DType {
    if (op, dtype) == (ReduceOp::Sum, DType::F32) { DType::F64 } else { dtype }
}

/// The bits of the lane that holds a scalar.
fn lane_bits(scalar: Scalar) -> u64 {
    match scalar.dtype() {
        dtype if dtype.is_half() => scalar.cast(DType::F32).bits(),
        dtype if Kind::of(dtype) == Kind::Signed => scalar.to_i128() as u64,
        _ => scalar.bits(),
    }
}
