//! Plans a [`Matvec`]: one launch in which each block streams the weights for its share of one epilogue's points.

mod decoders;
mod epilogue;
mod shape;

use ferrofuse_ir::{Access, BackendError, Body, Expr, Layout, Matvec, Param, Result, Store};

use super::body::{self, Arguments, Local};
use crate::plan::{Arg, Dispatch, Place, Plan, Target, defines};
use decoders::Decoders;
use epilogue::Epilogue;
use shape::{Problem, Shape, THREADS};

/// The weights that each multiprocessor asks for while it waits for its inputs. More only delays those inputs.
const PREFETCH_BYTES: usize = 32 << 10;

/// What generated code needs declared before it.
const DECLARATIONS: &str = "extern __shared__ __align__(16) u8 shared_memory[];
DEVICE T* shared_input() { return (T*)shared_memory; }
template <int NUMBER> struct Epilogue;
";

pub fn plan(op: &Matvec, params: &[Param], target: &Target) -> Result<Plan> {
    let epilogues: Vec<_> = op.epilogues.iter().map(|body| Epilogue::new(op, body)).collect();
    let problem = Problem::new(op, params, &epilogues);
    let Problem { dtype, rows, depth, vector, .. } = problem;
    if depth.max(problem.columns()) > 1 << 30 {
        return Err(BackendError::Unsupported("a matrix-vector product has a size above 2³⁰".into()));
    }
    let shape = Shape::choose(&problem, target);

    let (prologue, params) = prologue_or_copy(op, params);
    let (mut plan, mut arguments) = (Plan::default(), Arguments::new(&params, Local::Shared));
    let mut functions = String::new();
    if shape.input_bytes > 0 {
        functions += &body::within_block(&prologue, THREADS, &mut arguments);
    } else {
        let (place, pitch) = if op.prologue.is_none() && shape::alignment(&op.input) >= vector {
            (Place::of(&op.input, dtype), op.input.layout.strides[0])
        } else {
            let place = plan.scratch(rows * depth * dtype.size());
            body::append(&mut plan, &prologue, &params, target);
            (place, depth as i64)
        };
        arguments.name("input", "const T*", place.into());
        arguments.name("input_pitch", "i64", Arg::int(pitch));
    }
    let blocks = problem.blocks(shape.slots);
    arguments.name("rows", "i32", Arg::int(rows));
    arguments.name("prefetch_bytes", "i64", Arg::int(PREFETCH_BYTES * target.multiprocessors / blocks));
    let decoders = if problem.packed { Decoders::of(op, &params) } else { Decoders::default() };
    for (number, epilogue) in epilogues.iter().enumerate() {
        functions += &epilogue.source(number, shape.slots, &decoders, &mut arguments);
    }

    let (declaration, values) = arguments.finish();
    let constants = defines(&[
        ("DEPTH", &depth),
        ("VECTOR", &vector),
        ("VECTOR_BYTES", &(vector * dtype.size())),
        ("EPILOGUES", &epilogues.len()),
        ("THREADS", &THREADS),
        ("ROWS", &shape.rows),
        ("INPUT_BYTES", &shape.input_bytes),
    ]);
    let element = format!("typedef {dtype} T;\n{}", decoders.source());
    let generated =
        [body::SUPPORT, &constants, &shape.constants, &element, DECLARATIONS, &declaration, &functions].concat();
    plan.dispatch(Dispatch {
        source: [&generated, include_str!("share.cu"), shape.kernel].concat(),
        entry: "matvec",
        grid: [blocks, rows.div_ceil(shape.rows), 1],
        threads: THREADS + shape.finishers,
        shared_bytes: shape.input_bytes + shape.sums_bytes,
        args: vec![values],
    });
    Ok(plan)
}

/// The prologue, or else a body that copies the input to a new local parameter, and the parameters that it names.
fn prologue_or_copy(op: &Matvec, params: &[Param]) -> (Body, Vec<Param>) {
    if let Some(prologue) = &op.prologue {
        return (prologue.clone(), params.to_vec());
    }
    let (dtype, layout) = (params[op.input.param].dtype, &op.input.layout);
    let mut copy = Body { dims: layout.shape.clone(), ..Body::default() };
    let value = copy.push(dtype, Expr::Load(Access::direct(op.input.param, layout.clone())));
    copy.stores.push(Store { to: Access::direct(params.len(), Layout::contiguous(&layout.shape)), value });
    (copy, [params, &[Param { dtype, len: layout.size(), local: true }]].concat())
}
