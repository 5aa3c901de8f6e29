//! Plans a [`Product`]. A model's layers become one launch in which each block multiplies the weights for some points
//! of one epilogue. Other products run stage by stage, around cuBLASLt.
//!
//! In BLAS's terms the *rows* are M and the *depth* is K. A *line* is the K weights of one output column, and a block's
//! *channels* are the output columns that it computes. K can be divided among the warps of a block (*K slices*) and
//! among blocks (*split-K*).
//!
//! | kernel | weights | rows |
//! | --- | --- | --- |
//! | `dots.cu` | dense | a GEMV on CUDA cores |
//! | `tiles.cu` | dense | 2 to 32, on tensor cores |
//! | `columns.cu` | dense, stored as `[in, out]` | up to 4 |
//! | `streamed.cu` | packed or routed | up to 8; on sm_90 with TMA, and producer and consumer warps |
//! | `tiled.cu` | packed or routed | more, with split-K; on sm_90 with WGMMA |

mod config;
mod dense;
mod epilogue;
mod routing;
mod sources;
mod staged;
mod streamed;
mod tiled;

use ferrofuse_ir::{Access, BackendError, Body, DType, Expr, Layout, Param, Product, Result, Store, Tensor};

use super::body::{self, Arguments};
use super::matmul;
use super::packed::Decoders;
use crate::plan::{Arg, Dispatch, LaunchPlan, Target, defines};
use config::{Config, Problem};
use epilogue::Epilogue;
use routing::Routing;

/// The most rows of a dense product that a kernel of our own multiplies faster than cuBLASLt.
pub const DENSE_ROWS: usize = 32;
/// The same, where the weights are stored as `[in, out]`.
pub const TRANSPOSED_ROWS: usize = 4;

/// The most blocks along a grid's second axis.
const MAX_GRID_ROWS: usize = 65_535;

const SHARED_MEMORY: &str = "extern __shared__ __align__(128) u8 shared_memory[];\n";

/// What generated code needs declared before it.
const DECLARATIONS: &str = "DEVICE T* shared_input() { return (T*)shared_memory; }
template <int NUMBER> struct Epilogue;
";

/// Whether tensor cores multiply this type.
pub fn has_tensor_cores(dtype: DType, arch: u32) -> bool {
    dtype == DType::F16 || dtype == DType::BF16 && arch >= 80
}

/// `use_cublas` is false once cuBLASLt has found no algorithm for the product.
pub fn plan(op: &Product, params: &[Param], target: &Target, use_cublas: bool) -> Result<LaunchPlan> {
    let (mut plan, mut params) = (LaunchPlan::default(), params.to_vec());
    if suits_fused_kernels(op, params[op.input.param].dtype, target) {
        fused(&mut plan, op, &mut params, target)?;
    } else {
        op.prologue.iter().for_each(|prologue| body::append(&mut plan, prologue, &params, target));
        for weight in &op.weights {
            if let Some(packing) = &weight.packing {
                return Err(packing.unsupported());
            }
            matmul::append(&mut plan, &op.matmul(weight), &mut params, target, use_cublas);
        }
        body::append_all(&mut plan, &op.epilogues, &params, target);
    }
    plan.place_locals(&params);
    Ok(plan)
}

fn suits_fused_kernels(op: &Product, dtype: DType, target: &Target) -> bool {
    /// Without tensor cores, matrices with more rows than this are faster in the tiled fallback kernel.
    const THIN: usize = 8;
    if !op.is_linear_layer() {
        return op.is_transposed_layer() && op.rows() <= TRANSPOSED_ROWS;
    }
    let is_suitable = match op.routing {
        _ if op.is_packed() => true,
        None => op.rows() <= DENSE_ROWS,
        Some(_) => {
            let height = op.input.layout.shape[op.input.layout.shape.len() - 2];
            op.depth().is_multiple_of(8) && (has_tensor_cores(dtype, target.arch) || height <= THIN)
        }
    };
    let same_experts =
        op.routing.is_none() || op.weights.iter().all(|weight| weight.matrix.layout.shape[0] == routing::experts(op));
    is_suitable && same_experts
}

/// Appends the fused launch. Before it may come one for a prologue that the blocks do not run themselves, and one that
/// groups rows by expert; after it, one for the epilogues that reduce.
fn fused(plan: &mut LaunchPlan, op: &Product, params: &mut Vec<Param>, target: &Target) -> Result<()> {
    let dtype = params[op.input.param].dtype;
    let sums_in_place =
        op.routing.is_some() && params[op.weights[0].result].local && routing::rarely_shares_experts(op);
    let (op, reducing, routing) = match op.unrolled_sum().filter(|_| sums_in_place) {
        Some((sum, summed_experts)) => {
            (Product { epilogues: vec![sum], ..op.clone() }, Vec::new(), Routing::ByToken { summed_experts })
        }
        None => {
            let (op, reducing) = op.split_at_reductions(dtype, |len| add_local(params, dtype, len));
            let routing = Routing::choose(&op);
            (op, reducing, routing)
        }
    };
    let (prologue, copied) = prologue_or_copy(&op, params);
    let decoders = (op.is_packed() || op.routing.is_some()).then(|| Decoders::of(&op.weights, params));
    let summed_experts = routing.summed_experts();
    let epilogues: Vec<_> =
        op.epilogues.iter().map(|body| Epilogue::new(&op, decoders.as_ref(), body, summed_experts)).collect();
    let problem = Problem { op: &op, dtype, routing, epilogues: &epilogues, target };
    if op.depth().max(op.rows()).max(problem.columns()) > 1 << 30 {
        return Err(BackendError::Unsupported("a matrix product has a size above 2³⁰".into()));
    }
    let config =
        decoders.as_ref().map_or_else(|| dense::config(&problem), |decoders| staged::config(&problem, decoders));

    let (mut arguments, mut functions) = (Arguments::new(params), String::new());
    if config.input_bytes > 0 {
        arguments.share(copied.param);
        functions += &body::within_block(&prologue, config.threads, &mut arguments);
    } else {
        let is_usable = op.prologue.is_none() && config::alignment(&op.input) >= config.input_alignment;
        if !is_usable {
            body::append(plan, &prologue, params, target);
        }
        let starts = if is_usable { Tensor { param: op.input.param, layout: op.row_starts() } } else { copied };
        functions += &routing::input_start(&starts, &mut arguments);
    }
    functions += &routing::expert_of(&op, &mut arguments);
    for (number, epilogue) in epilogues.iter().enumerate() {
        functions += &epilogue.source(number, config.partition, &mut arguments);
    }
    launch(plan, &problem, &config, arguments, &functions);
    body::append_all(plan, &reducing, params, target);
    Ok(())
}

fn launch(plan: &mut LaunchPlan, problem: &Problem, config: &Config, mut arguments: Arguments, functions: &str) {
    let Problem { op, routing, .. } = *problem;
    let (blocks, tiles) = (problem.blocks(config.partition), routing.tiles(op, config.rows));
    let grid_layers = tiles.div_ceil(MAX_GRID_ROWS);
    let grid = [blocks, tiles.div_ceil(grid_layers), grid_layers * config.k_splits];
    arguments.name("rows", "i32", Arg::int(op.rows()));
    config.sizes.iter().for_each(|(name, size)| arguments.name(name, "i32", size.clone()));
    if routing == Routing::Grouped {
        let table = routing::group(plan, op, arguments.params, [grid[1] * grid_layers, config.rows]);
        arguments.name("groups", "const i32*", table);
    }
    if config.k_splits > 1 {
        let parts = plan.scratch(grid.iter().product::<usize>() * config.rows * config.partition.channels * 4);
        arguments.name("parts", "float4*", parts.into());
        arguments.name("counters", "u32*", crate::plan::Place::Counters.into());
    }

    let (declaration, values) = arguments.finish();
    let constants = defines(&[
        ("DEPTH", &op.depth()),
        ("EPILOGUES", &problem.epilogues.len()),
        ("THREADS", &config.threads),
        ("PRODUCER_THREADS", &config.producer_threads),
        ("EPILOGUE_THREADS", &config.epilogue_threads),
        ("ROWS", &config.rows),
        ("INPUT_BYTES", &config.input_bytes),
        ("SHARED_INPUT", &u8::from(config.input_bytes > 0)),
        ("SPLIT_K", &u8::from(config.k_splits > 1)),
    ]);
    let generated = [
        body::SUPPORT,
        SHARED_MEMORY,
        &constants,
        &routing.constants(),
        &config.preamble,
        DECLARATIONS,
        &declaration,
        functions,
    ];
    plan.dispatch(Dispatch {
        source: [&generated.concat(), include_str!("rows.cu"), include_str!("block.cu"), config.kernel].concat(),
        entry: "product",
        grid,
        threads: config.threads + config.producer_threads.max(config.epilogue_threads),
        shared_bytes: config.shared_bytes,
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
