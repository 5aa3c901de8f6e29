//! Generates code for a [`Body`]. Only its form goes into the source: sizes, strides and offsets are arguments.

mod arguments;
mod rows;
mod space;
mod tiling;
mod writer;

use ferrofuse_ir::{Body, Param};

pub use arguments::Arguments;
pub use space::Space;
pub use writer::{Writer, arithmetic};

use crate::plan::{Arg, Dispatch, LaunchPlan, Target, defines};
use tiling::Tiling;

/// What comes before generated code.
pub const SUPPORT: &str = concat!(include_str!("../ops.cu"), include_str!("support.cu"));

/// Appends the launches of a body.
pub fn append(plan: &mut LaunchPlan, body: &Body, params: &[Param], target: &Target) {
    let space = Space::new(body, params);
    let tiling = Tiling::for_grid(&space, params, target);
    let mut arguments = Arguments::new(params);
    let function = rows::function(&space, &tiling, &mut arguments, plan);
    let (declaration, values) = arguments.finish();
    let threads = defines(&[("THREADS", &tiling.threads)]);
    let source = [SUPPORT, &threads, &declaration, &function, include_str!("map.cu")].concat();
    for (stage, parts) in rows::stages(&space, &tiling).into_iter().enumerate() {
        plan.dispatch(Dispatch {
            source: source.clone(),
            entry: "map",
            grid: [tiling.blocks, parts, 1],
            threads: tiling.threads,
            shared_bytes: 0,
            args: vec![values.clone(), Arg::int(stage)],
        });
    }
}

/// Appends the launches of bodies that do not depend on each other: one for all of them, if their blocks are alike.
pub fn append_all(plan: &mut LaunchPlan, bodies: &[Body], params: &[Param], target: &Target) {
    let spaces: Vec<_> = bodies.iter().map(|body| Space::new(body, params)).collect();
    let tilings: Vec<_> = spaces.iter().map(|space| Tiling::for_grid(space, params, target)).collect();
    if bodies.len() < 2 || tilings.iter().any(|tiling| tiling.parts > 1 || tiling.threads != tilings[0].threads) {
        return bodies.iter().for_each(|body| append(plan, body, params, target));
    }
    let (mut arguments, mut functions, mut calls) = (Arguments::new(params), String::new(), String::new());
    for (number, (space, tiling)) in spaces.iter().zip(&tilings).enumerate() {
        functions += &format!("namespace body{number} {{\n{}}}\n", rows::function(space, tiling, &mut arguments, plan));
        let blocks = arguments.int("i32", tiling.blocks);
        calls += &format!("    if (block < {blocks}) return body{number}::run_body(a, block, stage, overlapped);\n");
        calls += &format!("    block -= {blocks};\n");
    }
    functions += &format!(
        "template <class F> DEVICE void run_body(const Args& a, int block, int stage, F overlapped) {{\n{calls}}}\n"
    );
    let (declaration, values) = arguments.finish();
    let threads = tilings[0].threads;
    plan.dispatch(Dispatch {
        source: [SUPPORT, &defines(&[("THREADS", &threads)]), &declaration, &functions, include_str!("map.cu")]
            .concat(),
        entry: "map",
        grid: [tilings.iter().map(|tiling| tiling.blocks).sum(), 1, 1],
        threads,
        shared_bytes: 0,
        args: vec![values, Arg::int(0)],
    });
}

/// The source of `run_whole_body`, with which the first `threads` threads of a block run all of a body, and of
/// `prefetch_body`, which prefetches what it will load.
pub fn within_block(body: &Body, threads: usize, arguments: &mut Arguments) -> String {
    const PREFETCH_LIMIT: usize = 64 << 10;
    let space = Space::new(body, arguments.params);
    let tiling = Tiling::for_block(&space, arguments.params, threads);
    let function = rows::function(&space, &tiling, arguments, &mut LaunchPlan::default());
    let mut prefetches = String::new();
    for load in body.loads().filter(|load| load.indirect.is_empty()) {
        let (low, high) = load.at.over(&body.dims).span();
        let bytes = (high - low + 1) as usize * arguments.params[load.param].dtype.size();
        let (start, bytes) = (arguments.pointer(load.param, low), arguments.int("u32", bytes.min(PREFETCH_LIMIT)));
        prefetches += &format!("    prefetch({start}, {bytes});\n");
    }
    let blocks = tiling.blocks;
    format!(
        "{function}template <class F> DEVICE void run_whole_body(const Args& a, F overlapped) {{
    for (int block = 0; block < {blocks}; block++) run_body(a, block, 0, [&] {{ if (block == 0) overlapped(); }});
}}
DEVICE void prefetch_body(const Args& a) {{
{prefetches}}}
"
    )
}
