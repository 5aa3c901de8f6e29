//! Times attention and the gated delta rule on the first card, in bf16.
//!
//! Usage: `cargo run --release -p ferrofuse-cuda --example sequence_kernels [PART OF A NAME]...`
//!
//! Each figure is the median time of a launch within a replayed graph. Each launch takes its keys and values, or its
//! state, from another part of a large buffer of random numbers. So, as in a model, they are not in the L2 cache.

mod timing;

use ferrofuse_ir::conformance::Rng;
use ferrofuse_ir::conformance::cases::{AttentionShape, DeltaRuleShape};
use ferrofuse_ir::{Anchor, Backend, Binding, DType, Kernel, Launch, Memory, Program, Result, Scalar};

const POOL_BYTES: usize = 2 << 30;

/// The random numbers lie within this of 0, which makes 128 of them a vector of about length 1.
const SPREAD: f64 = 0.15;

/// A kernel to time.
struct Job {
    name: String,
    kernel: Kernel,
    /// The parameters that do not hold random numbers, with their words.
    given: Vec<(usize, Vec<u32>)>,
    /// The parameters that differ from launch to launch.
    distant: Vec<usize>,
    /// The work of a launch, in millions of what `unit` counts in trillions a second.
    work: f64,
    unit: &'static str,
}

fn main() -> Result<()> {
    let filters: Vec<String> = std::env::args().skip(1).collect();
    let backend = ferrofuse_cuda::open(0)?;
    println!("{}", backend.capabilities().description);
    let pool = timing::random_pool(&*backend, POOL_BYTES, SPREAD)?;
    let mut jobs = jobs();
    jobs.retain(|job| filters.is_empty() || filters.iter().any(|filter| job.name.contains(filter)));
    let programs = backend.compile(&jobs.iter().map(|job| &job.kernel).collect::<Vec<_>>())?;
    for (job, program) in jobs.iter().zip(programs) {
        let launches = launches(&*backend, job, &program, &pool)?;
        let count = launches.len() as f64;
        let micros = timing::graph_micros(&*backend, launches)? / count;
        println!("{:58} {micros:9.2} us {:8.2} {}", job.name, job.work / micros, job.unit);
    }
    Ok(())
}

fn jobs() -> Vec<Job> {
    let mut jobs = Vec::new();
    for (heads, size) in [([9, 3], 64), ([32, 8], 64), ([32, 8], 128), ([8, 2], 256)] {
        jobs.extend([128, 256, 512, 2048, 8192, 32768].map(|context| decode(heads, size, 1, context)));
    }
    jobs.extend(
        [(8, 256), (32, 256), (64, 256), (32, 2048)].map(|(batch, context)| decode([32, 8], 128, batch, context)),
    );
    for (heads, size) in [([32, 8], 64), ([32, 8], 128), ([16, 4], 256)] {
        jobs.extend([prefill(heads, size, 8192, None), prefill(heads, size, 2048, Some(64))]);
    }
    jobs.extend([prefill([9, 3], 64, 2048, Some(64)), prefill([8, 2], 256, 2048, Some(64))]);
    for (heads, batch, tokens) in [(16, 1, 1), (32, 1, 1), (32, 32, 1), (16, 1, 2048), (32, 1, 2048), (32, 1, 8192)] {
        jobs.push(delta_rule(heads, batch, tokens));
    }
    jobs
}

fn attention(name: String, shape: AttentionShape, work: f64, unit: &'static str) -> Job {
    let (mut kernel, mut given, mut distant) = (shape.case().kernel, Vec::new(), Vec::new());
    if let Anchor::Attention(op) = &mut kernel.anchor {
        // Scores with a variance of 1.
        op.scale = Scalar::from_f64(DType::F32, op.scale.to_f64() * 3.0 / (SPREAD * SPREAD));
        distant = vec![op.k.param, op.v.param];
        let pages = Rng(1).shuffled(op.k.layout.shape[0]).into_iter().map(|page| page as u32).collect();
        given.extend(op.page_table.as_ref().map(|table| (table.param, pages)));
        given.extend(op.lengths.as_ref().map(|lengths| (lengths.param, vec![shape.lengths[0] as u32; shape.batch])));
    }
    Job { name, kernel, given, distant, work, unit }
}

/// One query for each sequence, in a cache with room to spare.
fn decode(heads: [usize; 2], size: usize, batch: usize, context: usize) -> Job {
    let paged = AttentionShape::paged(DType::BF16, 1, 64, &vec![context as i32; batch]);
    let shape = AttentionShape { heads, sizes: [size; 2], capacity: context.max(1024), ..paged };
    let name = format!("decode, {}/{} heads of {size}, batch {batch}, context {context}", heads[0], heads[1]);
    attention(name, shape, (batch * heads[1] * context * size * 4) as f64 / 1e6, "TB/s")
}

fn prefill(heads: [usize; 2], size: usize, tokens: usize, page_size: Option<usize>) -> Job {
    let (kind, shape) = match page_size {
        Some(page_size) => ("paged", AttentionShape::paged(DType::BF16, tokens, page_size, &[tokens as i32])),
        None => ("plain", AttentionShape::plain(DType::BF16, tokens, tokens)),
    };
    let name = format!("prefill, {}/{} heads of {size}, {tokens} tokens, {kind}", heads[0], heads[1]);
    let operations = 2 * heads[0] * tokens * tokens * size;
    attention(name, AttentionShape { heads, sizes: [size; 2], ..shape }, operations as f64 / 1e6, "TFLOP/s")
}

fn delta_rule(value_heads: usize, batch: usize, tokens: usize) -> Job {
    let shape = DeltaRuleShape { batch, heads: [16, value_heads], ..DeltaRuleShape::new(DType::BF16, tokens) };
    let (kernel, mut given, mut distant) = (shape.case().kernel, Vec::new(), Vec::new());
    if let Anchor::DeltaRule(op) = &kernel.anchor {
        let all = |value: f32| vec![value.to_bits(); batch * tokens * value_heads];
        given = vec![(op.g.param, all(-0.1)), (op.beta.param, all(0.5))];
        distant = vec![op.state];
    }
    // The state is read and written.
    let moved = kernel.params.iter().chain(distant.iter().map(|&state| &kernel.params[state]));
    let bytes: usize = moved.map(|param| param.bytes()).sum();
    let form = if tokens == 1 { "step" } else { "rule" };
    let name = format!("delta {form}, 16/{value_heads} heads of 128, batch {batch}, length {tokens}");
    Job { name, kernel, given, distant, work: bytes as f64 / 1e6, unit: "TB/s" }
}

/// Launches that each take their cache or state from another part of the pool, and share all else.
fn launches(backend: &dyn Backend, job: &Job, program: &Program, pool: &Memory) -> Result<Vec<Launch>> {
    let padded = |bytes: usize| bytes.max(1).next_multiple_of(Binding::ALIGNMENT);
    let bytes = |param: usize| padded(job.kernel.params[param].bytes());
    let mut used = 0;
    let mut next_part = |param| {
        used += bytes(param);
        Binding { memory: pool.clone(), offset: used - bytes(param) }
    };
    let mut bindings: Vec<_> = (0..job.kernel.params.len()).map(&mut next_part).collect();
    let out = job.kernel.anchor.writes()[0];
    for param in job.given.iter().map(|given| given.0).chain([out]) {
        bindings[param] = backend.allocate(bytes(param))?.into();
    }
    for (param, words) in &job.given {
        backend.write(&bindings[*param], &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())?;
    }
    let workspace = Some(backend.allocate(padded(program.workspace))?.into());
    let all_bytes: usize = (0..bindings.len()).map(bytes).sum();
    let launch = |_| {
        job.distant.iter().for_each(|&param| bindings[param] = next_part(param));
        Launch { program: program.clone(), bindings: bindings.clone(), workspace: workspace.clone() }
    };
    Ok((0..(POOL_BYTES / 2 / all_bytes).clamp(1, 1024)).map(launch).collect())
}
