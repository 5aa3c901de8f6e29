//! Plans a [`Product`]. A model's layers become one launch in which each block multiplies the weights for its share of
//! one epilogue's points. Other products run stage by stage, around cuBLASLt.

mod dense;
mod epilogue;
mod routing;
mod shape;
mod sources;
mod staged;
mod streamed;
mod tiled;

use ferrofuse_ir::{Access, BackendError, Body, DType, Expr, Layout, Param, Product, Result, Store, Tensor};

use super::body::{self, Arguments};
use super::matmul;
use super::packed::Decoders;
use crate::plan::{Arg, Dispatch, Plan, Target, defines};
use epilogue::Epilogue;
use routing::Routing;
use shape::{Problem, Shape};

/// The most rows of a dense product that a kernel of our own multiplies faster than cuBLASLt.
pub const DENSE_ROWS: usize = 32;
/// The same, where the weights are stored as `[in, out]`.
pub const TRANSPOSED_ROWS: usize = 4;

/// The most blocks along a grid's second axis.
const MOST_GRID_ROWS: usize = 65_535;

/// What generated code needs declared before it.
const DECLARATIONS: &str = "extern __shared__ __align__(16) u8 shared_memory[];
DEVICE T* shared_input() { return (T*)shared_memory; }
template <int NUMBER> struct Epilogue;
";

/// Whether tensor cores multiply this type.
pub fn has_tensor_cores(dtype: DType, arch: u32) -> bool {
    dtype == DType::F16 || dtype == DType::BF16 && arch >= 80
}

/// With `library` false, cuBLASLt has turned the product down.
pub fn plan(op: &Product, params: &[Param], target: &Target, library: bool) -> Result<Plan> {
    let (mut plan, mut params) = (Plan::default(), params.to_vec());
    if suits_fused_kernels(op, params[op.input.param].dtype, target) {
        fused(&mut plan, op, &mut params, target)?;
    } else {
        op.prologue.iter().for_each(|prologue| body::append(&mut plan, prologue, &params, target));
        for weight in &op.weights {
            if let Some(packing) = &weight.packing {
                return Err(packing.unsupported());
            }
            matmul::append(&mut plan, &op.matmul(weight), &mut params, target, library);
        }
        body::append_all(&mut plan, &op.epilogues, &params, target);
    }
    plan.place_locals(&params);
    Ok(plan)
}

fn suits_fused_kernels(op: &Product, dtype: DType, target: &Target) -> bool {
    /// Without tensor cores, matrices with more rows than this are better multiplied in squares.
    const THIN: usize = 8;
    if !op.is_linear_layer() {
        return op.is_transposed_layer() && op.rows() <= TRANSPOSED_ROWS;
    }
    let suits = match op.routing {
        _ if op.is_packed() => true,
        None => op.rows() <= DENSE_ROWS,
        Some(_) => {
            let height = op.input.layout.shape[op.input.layout.shape.len() - 2];
            op.depth().is_multiple_of(8) && (has_tensor_cores(dtype, target.arch) || height <= THIN)
        }
    };
    let same_experts =
        op.routing.is_none() || op.weights.iter().all(|weight| weight.matrix.layout.shape[0] == routing::experts(op));
    suits && same_experts
}

/// One launch, after those for a prologue that is not run in each block and for a grouping, and before one for the
/// epilogues that reduce.
fn fused(plan: &mut Plan, op: &Product, params: &mut Vec<Param>, target: &Target) -> Result<()> {
    let dtype = params[op.input.param].dtype;
    let sums_in_place =
        op.routing.is_some() && params[op.weights[0].result].local && routing::rarely_shares_experts(op);
    let (op, reducing, routing) = match op.unrolled_sum().filter(|_| sums_in_place) {
        Some((sum, fan)) => (Product { epilogues: vec![sum], ..op.clone() }, Vec::new(), Routing::ByToken { fan }),
        None => {
            let (op, reducing) = op.split_at_reductions(dtype, |len| add_local(params, dtype, len));
            let routing = Routing::choose(&op);
            (op, reducing, routing)
        }
    };
    let (prologue, copied) = prologue_or_copy(&op, params);
    let decoders = (op.is_packed() || op.routing.is_some()).then(|| Decoders::of(&op.weights, params));
    let fan = routing.fan();
    let epilogues: Vec<_> = op.epilogues.iter().map(|body| Epilogue::new(&op, decoders.as_ref(), body, fan)).collect();
    let problem = Problem { op: &op, dtype, routing, epilogues: &epilogues, target };
    if op.depth().max(op.rows()).max(problem.columns()) > 1 << 30 {
        return Err(BackendError::Unsupported("a matrix product has a size above 2³⁰".into()));
    }
    let shape = decoders.as_ref().map_or_else(|| dense::shape(&problem), |decoders| staged::shape(&problem, decoders));

    let (mut arguments, mut functions) = (Arguments::new(params), String::new());
    if shape.input_bytes > 0 {
        arguments.share(copied.param);
        functions += &body::within_block(&prologue, shape.threads, &mut arguments);
    } else {
        let is_usable = op.prologue.is_none() && shape::alignment(&op.input) >= shape.input_alignment;
        if !is_usable {
            body::append(plan, &prologue, params, target);
        }
        let starts = if is_usable { Tensor { param: op.input.param, layout: op.row_starts() } } else { copied };
        functions += &routing::input_start(&starts, &mut arguments);
    }
    functions += &routing::expert_of(&op, &mut arguments);
    for (number, epilogue) in epilogues.iter().enumerate() {
        functions += &epilogue.source(number, shape.deal, &mut arguments);
    }
    launch(plan, &problem, &shape, arguments, &functions);
    body::append_all(plan, &reducing, params, target);
    Ok(())
}

fn launch(plan: &mut Plan, problem: &Problem, shape: &Shape, mut arguments: Arguments, functions: &str) {
    let Problem { op, routing, .. } = *problem;
    let (blocks, tiles) = (problem.blocks(shape.deal), routing.tiles(op, shape.rows));
    let layers = tiles.div_ceil(MOST_GRID_ROWS);
    let grid = [blocks, tiles.div_ceil(layers), layers * shape.depth_parts];
    arguments.name("rows", "i32", Arg::int(op.rows()));
    shape.sizes.iter().for_each(|(name, size)| arguments.name(name, "i32", size.clone()));
    if routing == Routing::Grouped {
        let table = routing::group(plan, op, arguments.params, [grid[1] * layers, shape.rows]);
        arguments.name("groups", "const i32*", table);
    }
    if shape.depth_parts > 1 {
        let parts = plan.scratch(grid.iter().product::<usize>() * shape.rows * shape.deal.slots * 4);
        arguments.name("parts", "float4*", parts.into());
        arguments.name("counters", "u32*", crate::plan::Place::Counters.into());
    }

    let (declaration, values) = arguments.finish();
    let constants = defines(&[
        ("DEPTH", &op.depth()),
        ("EPILOGUES", &problem.epilogues.len()),
        ("THREADS", &shape.threads),
        ("COPY_THREADS", &shape.copiers),
        ("FINISHERS", &shape.finishers),
        ("ROWS", &shape.rows),
        ("INPUT_BYTES", &shape.input_bytes),
        ("SHARED_INPUT", &u8::from(shape.input_bytes > 0)),
        ("SPLIT_DEPTH", &u8::from(shape.depth_parts > 1)),
    ]);
    let generated =
        [body::SUPPORT, &constants, &routing.constants(), &shape.preamble, DECLARATIONS, &declaration, functions];
    plan.dispatch(Dispatch {
        source: [&generated.concat(), include_str!("rows.cu"), include_str!("share.cu"), shape.kernel].concat(),
        entry: "product",
        grid,
        threads: shape.threads + shape.copiers.max(shape.finishers),
        shared_bytes: shape.shared_bytes,
        args: vec![values],
    });
}

fn add_local(params: &mut Vec<Param>, dtype: DType, len: usize) -> usize {
    params.push(Param { dtype, len, local: true });
    params.len() - 1
}

/// The prologue, or else a body that copies the input to a new local parameter, and where that puts each row.
fn prologue_or_copy(op: &Product, params: &mut Vec<Param>) -> (Body, Tensor) {
    let (dtype, layout) = (params[op.input.param].dtype, &op.input.layout);
    let starts = Layout::contiguous(&[op.rows(), op.depth()]).select([0]);
    if let Some(prologue) = &op.prologue {
        return (prologue.clone(), Tensor { param: op.input.param, layout: starts });
    }
    let param = add_local(params, dtype, layout.size());
    let mut copy = Body { dims: layout.shape.clone(), ..Body::default() };
    let value = copy.push(dtype, Expr::Load(Access::direct(op.input.param, layout.clone())));
    copy.stores.push(Store { to: Access::direct(param, Layout::contiguous(&layout.shape)), value });
    (copy, Tensor { param, layout: starts })
}
