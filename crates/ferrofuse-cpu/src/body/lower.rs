//! Turns a body into steps.
//!
//! Where a row is one block, each instruction runs once, in order. A longer row takes one pass for each level of
//! reductions and one for the stores, and each pass computes the values along the row that it needs.

use ferrofuse_ir::{
    Affine, BinaryOp, Body, DType, Expr, Indirect, Kind, ParamId, ReduceOp, Scalar, Store, UnaryOp, Value,
};

use super::access::{self, AccessLoops};
use super::allocator::Allocator;
use super::bytecode::{Accumulator, Bytecode, Pass};
use super::convert::{self, lane_type};
use super::pattern::{AccessPattern, IndirectIndex};
use super::register::Register;
use super::space::Space;
use super::step::{Step, StepFn};
use super::{arithmetic, reduce};
use crate::simd::{InstructionSet, Vector, with_vector};

/// Chooses the loops that depend on the instruction set.
struct StepLoops {
    load: fn(DType) -> AccessLoops,
    store: fn(DType) -> AccessLoops,
    unary: fn(UnaryOp, DType) -> StepFn,
    binary: fn(BinaryOp, DType) -> StepFn,
    reduce: fn(ReduceOp, DType) -> StepFn,
    add_to_sum: fn(DType) -> StepFn,
    select: fn(DType) -> StepFn,
    copy: fn(DType) -> StepFn,
    cast: fn(DType, DType) -> Option<StepFn>,
    narrow: fn(DType) -> Option<StepFn>,
}

impl StepLoops {
    const fn of<V: Vector>() -> StepLoops {
        StepLoops {
            load: access::load::<V>,
            store: access::store::<V>,
            unary: arithmetic::unary::<V>,
            binary: arithmetic::binary::<V>,
            reduce: reduce::all_lanes::<V>,
            add_to_sum: arithmetic::add_to_sum::<V>,
            select: arithmetic::select::<V>,
            copy: arithmetic::copy::<V>,
            cast: convert::cast::<V>,
            narrow: convert::narrow::<V>,
        }
    }
}

struct Lowering<'a> {
    body: &'a Body,
    space: Space,
    loops: &'static StepLoops,
    /// For each value, the axes that it varies along, and its register.
    varying: Vec<u64>,
    registers: Vec<Register>,
    lane_mask: u64,
    /// The steps that come before all others: the constants.
    setup: Vec<Step>,
    steps: Vec<Step>,
    patterns: Vec<AccessPattern>,
    passes: Vec<Pass>,
    allocator: Allocator,
}

impl Bytecode {
    pub fn new(body: &Body, set: InstructionSet) -> Bytecode {
        let mut lowering = Lowering::new(body, Space::new(body), set);
        if lowering.space.inner.count == 1 {
            lowering.in_one_block()
        } else {
            lowering.in_passes()
        }
        lowering.finish()
    }
}

/// Bytecode with one pass, which computes what varies along the last axis alone once, and the rest for each block.
pub(super) fn by_rows(body: &Body, set: InstructionSet) -> Bytecode {
    let mut lowering = Lowering::new(body, Space::by_rows(body), set);
    let row_axes = !(1 << (body.dims.len() - 1));
    for value in 0..body.instrs.len() {
        if lowering.varying[value] & row_axes == 0 {
            lowering.compute(value);
            lowering.allocator.keep(lowering.registers[value]);
        }
    }
    let once = 0..lowering.steps.len();
    for value in 0..body.instrs.len() {
        if lowering.varying[value] & row_axes != 0 {
            lowering.compute(value);
        }
    }
    for store in &body.stores {
        lowering.store(store);
    }
    lowering.passes.push(Pass { each: once.end..lowering.steps.len(), once, accumulators: Vec::new() });
    lowering.finish()
}

impl<'a> Lowering<'a> {
    fn new(body: &'a Body, space: Space, set: InstructionSet) -> Lowering<'a> {
        let count = body.instrs.len();
        Lowering {
            body,
            loops: with_vector!(set, V => const { &StepLoops::of::<V>() }),
            varying: body.varying_axes(),
            registers: vec![Register::default(); count],
            lane_mask: space.lane_mask(),
            space,
            setup: Vec::new(),
            steps: Vec::with_capacity(count + body.stores.len()),
            patterns: Vec::new(),
            passes: Vec::new(),
            allocator: Allocator::with_capacity(count),
        }
    }

    /// Allocates the registers.
    fn finish(self) -> Bytecode {
        let Lowering { space, mut setup, mut steps, mut patterns, mut passes, mut allocator, .. } = self;
        let constant_bytes = allocator.allocate(&mut setup, space.width, 0);
        let register_bytes = allocator.allocate(&mut steps, space.width, constant_bytes);
        for pattern in &mut patterns {
            for index in &mut pattern.indirect {
                allocator.resolve(&mut index.register);
            }
        }
        for pass in &mut passes {
            for accumulator in &mut pass.accumulators {
                allocator.resolve(&mut accumulator.register);
                allocator.resolve(&mut accumulator.other);
            }
        }
        Bytecode { space, setup, steps, patterns, passes, register_bytes }
    }

    fn in_one_block(&mut self) {
        for value in 0..self.registers.len() {
            self.compute(value);
        }
        for store in &self.body.stores {
            self.store(store);
        }
        self.passes.push(Pass { once: 0..self.steps.len(), each: 0..0, accumulators: Vec::new() });
    }

    fn in_passes(&mut self) {
        let levels = levels(self.body);
        let last = levels.iter().copied().max().unwrap_or(0);
        for level in 0..=last {
            self.add_pass(&levels, level, level == last);
        }
        let start = self.steps.len();
        for store in &self.body.stores {
            if !self.runs_along_row(store) {
                self.store(store);
            }
        }
        self.passes.push(Pass { once: start..self.steps.len(), each: 0..0, accumulators: Vec::new() });
    }

    /// Adds the pass that follows `level` reductions. The last one also does the stores that run along the row.
    fn add_pass(&mut self, levels: &[usize], level: usize, is_last: bool) {
        let (body, start) = (self.body, self.steps.len());
        for (value, &own_level) in levels.iter().enumerate() {
            if own_level == level {
                self.compute_once(value);
            }
        }
        let (mut accumulators, mut reductions, mut needed) = (Vec::new(), Vec::new(), vec![false; levels.len()]);
        for (value, instr) in body.instrs.iter().enumerate() {
            if let Expr::Reduce(op, x) = instr.expr
                && levels[value] == level + 1
            {
                accumulators.push(self.start_accumulator(value, op, body.dtype(x)));
                reductions.push((op, x));
                needed[x.index()] = true;
            }
        }
        let once = start..self.steps.len();

        let stores = if is_last { &body.stores[..] } else { &[] };
        for store in stores.iter().filter(|store| self.runs_along_row(store)) {
            needed[store.value.index()] = true;
            for part in &store.to.indirect {
                needed[part.index.index()] = true;
            }
        }
        self.compute_along_row(&mut needed);
        for (accumulator, &(op, x)) in accumulators.iter().zip(&reductions) {
            self.accumulate(accumulator, op, x);
        }
        for store in stores {
            if self.runs_along_row(store) {
                self.store(store);
            }
        }
        self.passes.push(Pass { each: once.end..self.steps.len(), once, accumulators });
    }

    fn runs_along_row(&self, store: &Store) -> bool {
        (store.to.axes(&self.varying) | self.axes(store.value)) & self.body.row_mask() != 0
    }

    fn axes(&self, value: Value) -> u64 {
        self.varying[value.index()]
    }

    /// Computes a value if it is the same for a whole row. A reduction's register holds its finished total.
    fn compute_once(&mut self, value: usize) {
        if self.varying[value] & self.body.row_mask() != 0 {
            return;
        }
        let instr = &self.body.instrs[value];
        match instr.expr {
            Expr::Reduce(op, _) => {
                let (mut total, dtype) = (self.registers[value], accumulator_type(op, instr.dtype));
                if self.space.points_per_row > 1 {
                    let (out, rows) = (self.allocator.add(dtype, true), self.space.width / self.space.points_per_row);
                    total = self.push(reduce::strided_lanes(op, dtype), out, &[total], rows as u64);
                }
                self.registers[value] = self.cast(total, dtype, instr.dtype)
            }
            _ => self.compute(value),
        }
        self.allocator.keep(self.registers[value]);
    }

    /// Computes those of the `needed` values that vary along the row, and what they in turn need.
    fn compute_along_row(&mut self, needed: &mut [bool]) {
        let row_mask = self.body.row_mask();
        for value in (0..needed.len()).rev() {
            needed[value] &= self.varying[value] & row_mask != 0;
            if needed[value] {
                for operand in self.body.instrs[value].expr.operands().iter() {
                    needed[operand.index()] = true;
                }
            }
        }
        for (value, &is_needed) in needed.iter().enumerate() {
            if is_needed {
                self.compute(value);
            }
        }
    }

    fn start_accumulator(&mut self, value: usize, op: ReduceOp, dtype: DType) -> Accumulator {
        let dtype = accumulator_type(op, dtype);
        let identity = self.constant(op.identity(dtype));
        let mut new_register = || {
            let register = self.allocator.add(dtype, self.space.across_rows);
            self.allocator.keep(register);
            self.push((self.loops.copy)(dtype), register, &[identity], 0)
        };
        let (register, other) = (new_register(), new_register());
        self.registers[value] = register;
        Accumulator { register, other, combine: (self.loops.binary)(op.binary(), dtype) }
    }

    /// Combines the block's values of `x` into an accumulator.
    fn accumulate(&mut self, accumulator: &Accumulator, op: ReduceOp, x: Value) {
        let (dtype, reduced) = (self.body.dtype(x), self.reduce_block(op, x));
        let run = if op == ReduceOp::Sum { (self.loops.add_to_sum)(dtype) } else { accumulator.combine };
        self.push(run, accumulator.register, &[accumulator.register, reduced], 0);
    }

    /// Combines the lanes of a value that belong to one row.
    fn reduce_block(&mut self, op: ReduceOp, x: Value) -> Register {
        let dtype = self.body.dtype(x);
        if self.space.across_rows {
            return self.registers[x.index()];
        }
        let (lanes, out) = (self.widened(x), self.allocator.add(dtype, false));
        self.push((self.loops.reduce)(op, dtype), out, &[lanes], lane_bits(op.identity(dtype)))
    }

    fn compute(&mut self, value: usize) {
        let (dtype, wide) = (self.body.instrs[value].dtype, self.varying[value] & self.lane_mask != 0);
        let register = |operand: Value| self.registers[operand.index()];
        self.registers[value] = match self.body.instrs[value].expr {
            Expr::Const(scalar) | Expr::Arg(scalar) => self.constant(scalar),
            Expr::Index(ref at) => {
                let loops = access::index(dtype);
                let (pattern, out) = (self.add_pattern(0, at, &[], loops), self.allocator.add(dtype, wide));
                self.push(loops.step(wide), out, &[], pattern)
            }
            Expr::Load(ref from) => {
                let (loops, out) = ((self.loops.load)(dtype), self.allocator.add(dtype, wide));
                let pattern = self.add_pattern(from.param, &from.at, &from.indirect, loops);
                self.push(loops.step(wide), out, &[], pattern)
            }
            Expr::Unary(op, x) => {
                let result = self.apply((self.loops.unary)(op, dtype), dtype, &[register(x)]);
                let exact = dtype.is_float() && matches!(op, UnaryOp::Neg | UnaryOp::Abs);
                if exact { result } else { self.narrow(result, dtype) }
            }
            Expr::Binary(op, a, b) => {
                let result =
                    self.apply((self.loops.binary)(op, self.body.dtype(a)), dtype, &[register(a), register(b)]);
                if matches!(op, BinaryOp::Min | BinaryOp::Max) { result } else { self.narrow(result, dtype) }
            }
            Expr::Select(condition, a, b) => {
                self.apply((self.loops.select)(dtype), dtype, &[register(condition), register(a), register(b)])
            }
            Expr::Cast(x) => self.cast(register(x), self.body.dtype(x), dtype),
            Expr::Bitcast(x) => {
                let bits = self.apply_if_needed(convert::to_bits(self.body.dtype(x)), dtype, register(x));
                self.apply_if_needed(convert::from_bits(dtype), dtype, bits)
            }
            Expr::Reduce(op, x) => {
                let reduced = self.reduce_block(op, x);
                self.narrow(reduced, dtype)
            }
        };
    }

    fn cast(&mut self, mut register: Register, from: DType, to: DType) -> Register {
        let lane = lane_type(to);
        if to == DType::Bool {
            let zero = self.constant(Scalar::from_bits(from, 0));
            return self.apply((self.loops.binary)(BinaryOp::Ne, from), to, &[register, zero]);
        }
        register = self.apply_if_needed((self.loops.cast)(lane_type(from), lane), lane, register);
        if from.is_float() && to.is_integer() && to != lane {
            for (op, limit) in [(BinaryOp::Min, ReduceOp::Min), (BinaryOp::Max, ReduceOp::Max)] {
                let limit = self.constant(limit.identity(to));
                register = self.apply((self.loops.binary)(op, to), to, &[register, limit]);
            }
        }
        self.narrow(register, to)
    }

    fn narrow(&mut self, register: Register, dtype: DType) -> Register {
        self.apply_if_needed((self.loops.narrow)(dtype), dtype, register)
    }

    fn constant(&mut self, scalar: Scalar) -> Register {
        let (run, out) = (arithmetic::constant(scalar.dtype()), self.allocator.add(scalar.dtype(), false));
        self.setup.push(Step { run, out, args: Default::default(), data: lane_bits(scalar) });
        out
    }

    /// A wide register that holds a value.
    fn widened(&mut self, value: Value) -> Register {
        let (register, dtype) = (self.registers[value.index()], self.body.dtype(value));
        if register.is_wide() {
            return register;
        }
        let out = self.allocator.add(dtype, true);
        self.push((self.loops.copy)(dtype), out, &[register], 0)
    }

    fn store(&mut self, store: &Store) {
        let wide = store.to.axes(&self.varying) & self.lane_mask != 0;
        let value = if wide { self.widened(store.value) } else { self.registers[store.value.index()] };
        let loops = (self.loops.store)(self.body.dtype(store.value));
        let pattern = self.add_pattern(store.to.param, &store.to.at, &store.to.indirect, loops);
        self.push(loops.step(wide), Register::default(), &[value], pattern);
    }

    /// Returns the number of the new pattern.
    fn add_pattern(&mut self, param: ParamId, at: &Affine, indirect: &[Indirect], loops: AccessLoops) -> u64 {
        let (mut indices, mut axes) = (Vec::new(), 0);
        for part in indirect {
            let register = self.registers[part.index.index()];
            self.allocator.keep(register);
            indices.push(IndirectIndex { register, stride: part.stride, extent: part.extent as i64 });
            axes |= self.axes(part.index);
        }
        self.patterns.push(AccessPattern::new(param, at, indices, axes, &self.space, loops.transfer));
        self.patterns.len() as u64 - 1
    }

    fn apply_if_needed(&mut self, run: Option<StepFn>, dtype: DType, register: Register) -> Register {
        run.map_or(register, |run| self.apply(run, dtype, &[register]))
    }

    /// Adds a step whose result is wide if an operand is.
    fn apply(&mut self, run: StepFn, dtype: DType, operands: &[Register]) -> Register {
        let out = self.allocator.add(dtype, operands.iter().any(|register| register.is_wide()));
        self.push(run, out, operands, 0)
    }

    fn push(&mut self, run: StepFn, out: Register, operands: &[Register], data: u64) -> Register {
        let mut args = [Register::default(); 3];
        for (arg, &operand) in args.iter_mut().zip(operands) {
            self.allocator.read(operand, self.steps.len());
            *arg = operand;
        }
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
fn accumulator_type(op: ReduceOp, dtype: DType) -> DType {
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
