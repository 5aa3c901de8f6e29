//! Plans the kernels that work along the lines of a tensor: scans, sorts and scatters.

use ferrofuse_ir::{DType, Param, Scan, Scatter, Sort, Tensor};

use crate::plan::{Arg, Dispatch, LaunchPlan, Place, Target, defines};

const SUPPORT: &str = concat!(include_str!("ops.cu"), include_str!("lines.cu"));
const THREADS: usize = 256;

/// An `[outer, length, inner]` tensor.
#[derive(Clone, Copy)]
struct Lines {
    dtype: DType,
    first: Place,
    dims: [usize; 3],
    strides: [i64; 3],
}

impl Lines {
    /// A tensor of rank 2 has one line in each row.
    fn new(tensor: &Tensor, params: &[Param]) -> Lines {
        let (dtype, layout) = (params[tensor.param].dtype, &tensor.layout);
        let dims = std::array::from_fn(|axis| layout.shape.get(axis).copied().unwrap_or(1));
        let strides = std::array::from_fn(|axis| if dims[axis] > 1 { layout.strides[axis] } else { 0 });
        Lines { dtype, first: Place::of(tensor, dtype), dims, strides }
    }

    fn count(&self) -> usize {
        self.dims[0] * self.dims[2]
    }

    fn length(&self) -> usize {
        self.dims[1]
    }

    fn arg(&self) -> Arg {
        let sizes = [self.count(), self.length(), self.dims[2]].map(Arg::int);
        Arg::Struct([self.first.into()].into_iter().chain(sizes).chain(self.strides.map(Arg::int)).collect())
    }
}

/// A launch with at least this many threads.
fn flat(source: &str, entry: &'static str, threads: usize, args: Vec<Arg>) -> Dispatch {
    let grid = [threads.div_ceil(THREADS), 1, 1];
    Dispatch { source: source.into(), entry, grid, threads: THREADS, shared_bytes: 0, args }
}

pub fn scan(op: &Scan, params: &[Param], target: &Target) -> LaunchPlan {
    const TILE: usize = 4 * THREADS;
    let (lines, mut plan) = (Lines::new(&op.input, params), LaunchPlan::default());
    let (dtype, count, length) = (lines.dtype, lines.count(), lines.length());
    let types = format!("typedef {dtype} T;\ntypedef {:?} Op;\n", op.op.binary());
    let source = [SUPPORT, &types, include_str!("scan.cu")].concat();
    let (out, identity) = (Place::Param(op.out, 0).into(), Arg::Bits(op.op.identity(dtype).bits()));
    if length <= 32 || (lines.dims[2] >= 32 && count >= length) {
        plan.dispatch(flat(&source, "scan_by_threads", count, vec![lines.arg(), out, identity]));
        return plan;
    }
    let max_parts = if length <= 4 * TILE { 1 } else { (4 * target.multiprocessors / count).clamp(1, THREADS) };
    let span = length.div_ceil(max_parts).next_multiple_of(TILE);
    let parts = length.div_ceil(span);
    let totals = if parts > 1 { plan.scratch(count * parts * dtype.size()).into() } else { Arg::NULL };
    for out in (parts > 1).then_some(Arg::NULL).into_iter().chain([out]) {
        let args = vec![lines.arg(), out, identity.clone(), Arg::int(span), totals.clone()];
        plan.dispatch(Dispatch { grid: [count, parts, 1], ..flat(&source, "scan_by_blocks", 0, args) });
    }
    plan
}

pub fn sort(op: &Sort, params: &[Param]) -> LaunchPlan {
    let mut plan = LaunchPlan::default();
    append_sort(&mut plan, Lines::new(&op.input, params), Place::Param(op.order, 0));
    plan
}

/// Appends the launches that write the order of each line to `order`.
fn append_sort(plan: &mut LaunchPlan, lines: Lines, order: Place) {
    const LARGEST_TILE: usize = 1024;
    const WAYS: usize = 4;
    let (length, entries) = (lines.length(), lines.count() * lines.length());
    let tile = length.next_power_of_two().clamp(8, LARGEST_TILE);
    let threads = tile.max(THREADS);
    let constants = defines(&[("TILE", &tile), ("THREADS", &threads), ("WAYS", &WAYS)]);
    let source = [SUPPORT, &constants, &format!("typedef {} T;\n", lines.dtype), include_str!("sort.cu")].concat();

    // Where a launch leaves runs of this size: in one of two buffers alternately or, once they are whole, in `order`.
    let mut buffers = [None; 2];
    let mut outputs = |plan: &mut LaunchPlan, run: usize| {
        if run >= length {
            return [Arg::NULL, order.into()];
        }
        buffers.swap(0, 1);
        let bytes = entries * if lines.dtype.size() == 8 { 16 } else { 8 };
        [(*buffers[0].get_or_insert_with(|| plan.scratch(bytes))).into(), Arg::NULL]
    };
    let (mut run, mut output) = (tile, outputs(plan, tile));
    let grid = [(lines.count() * length.div_ceil(tile)).div_ceil(threads / tile), 1, 1];
    let args = [&[lines.arg()][..], &output].concat();
    plan.dispatch(Dispatch { grid, threads, ..flat(&source, "sort_tiles", 0, args) });
    while run < length {
        let inputs = [output[0].clone(), Arg::int(entries), Arg::int(length), Arg::int(run)];
        run *= WAYS;
        output = outputs(plan, run);
        plan.dispatch(flat(&source, "merge_runs", entries, [&inputs[..], &output].concat()));
    }
}

pub fn scatter(op: &Scatter, params: &[Param]) -> LaunchPlan {
    /// Lines of up to this many updates are not worth sorting.
    const MAX_SERIAL_UPDATES: usize = 32;
    let (indices, updates) = (Lines::new(&op.indices, params), Lines::new(&op.updates, params));
    let combine = op.combine.map_or("Replace".into(), |op| format!("{:?}", op.binary()));
    let types = format!("typedef {} T;\ntypedef {} Index;\n#define Op {combine}\n", updates.dtype, indices.dtype);
    let source = [SUPPORT, &types, include_str!("scatter.cu")].concat();
    let mut args = vec![indices.arg(), updates.arg(), Place::Param(op.target, 0).into(), Arg::int(op.extent)];
    let mut plan = LaunchPlan::default();
    if updates.length() <= MAX_SERIAL_UPDATES {
        plan.dispatch(flat(&source, "scatter_serial", updates.count(), args));
        return plan;
    }
    let mut distinct = indices;
    if indices.strides[2] == 0 {
        distinct.dims[2] = 1;
    }
    let order = plan.scratch(distinct.count() * distinct.length() * size_of::<i32>());
    append_sort(&mut plan, distinct, order);
    args.push(order.into());
    plan.dispatch(flat(&source, "scatter_sorted", updates.count() * updates.length(), args));
    plan
}
