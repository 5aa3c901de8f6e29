//! Generates code for a [`Body`]. Only its form goes into the source: sizes, strides and offsets are arguments.

mod arguments;
mod rows;
mod space;
mod tiling;
mod writer;

use ferrofuse_ir::{Body, Param};

pub use arguments::{Arguments, Local};
pub use space::Space;
pub use writer::Writer;

use crate::plan::{Arg, Dispatch, Plan, Target, defines};
use tiling::Tiling;

/// What comes before generated code.
pub const SUPPORT: &str = concat!(include_str!("../ops.cu"), include_str!("support.cu"));

/// Appends the launches of a body. A local parameter lies at the start of the workspace.
pub fn append(plan: &mut Plan, body: &Body, params: &[Param], target: &Target) {
    let space = Space::new(body, params);
    let tiling = Tiling::for_grid(&space, params, target);
    let mut arguments = Arguments::new(params, Local::Workspace);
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

/// The source of `run_whole_body`, with which the first `threads` threads of a block run all of a body, and of
/// `prefetch_body`, which asks for what it will load.
pub fn within_block(body: &Body, threads: usize, arguments: &mut Arguments) -> String {
    const PREFETCH_LIMIT: usize = 64 << 10;
    let space = Space::new(body, arguments.params);
    let tiling = Tiling::for_block(&space, arguments.params, threads);
    let function = rows::function(&space, &tiling, arguments, &mut Plan::default());
    let mut prefetches = String::new();
    for load in body.loads().filter(|load| load.indirect.is_empty()) {
        let (low, high) = load.at.over(&body.dims).span();
        let bytes = (high - low + 1) as usize * arguments.params[load.param].dtype.size();
        let (start, bytes) = (arguments.pointer(load.param, low), arguments.int("u32", bytes.min(PREFETCH_LIMIT)));
        prefetches += &format!("    prefetch({start}, {bytes});\n");
    }
    let blocks = tiling.blocks;
    format!(
        "{function}template <class F> DEVICE void run_whole_body(const Args& a, F meanwhile) {{
    for (int block = 0; block < {blocks}; block++) run_body(a, block, 0, [&] {{ if (block == 0) meanwhile(); }});
}}
DEVICE void prefetch_body(const Args& a) {{
{prefetches}}}
"
    )
}
