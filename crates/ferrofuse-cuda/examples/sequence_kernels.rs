//! Times attention and the gated delta rule on the first card, in bf16.
//!
//! Usage: `cargo run --release -p ferrofuse-cuda --example sequence_kernels [PART OF A NAME]...`
//!
//! Each figure is the median time of a launch within a replayed graph. Each launch takes its keys and values, or its
//! state, from another part of a large buffer of random numbers. So, as in a model, they are not in the L2 cache.

mod timing;

use ferrofuse_ir::conformance::Rng;
use ferrofuse_ir::conformance::cases::{AttentionShape, DeltaRuleShape, ScoreMod};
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
        println!("{:68} {micros:9.2} us {:8.2} {}", job.name, job.work / micros, job.unit);
    }
    Ok(())
}

fn jobs() -> Vec<Job> {
    let mut jobs = Vec::new();
    for (heads, size) in [([9, 3], 64), ([32, 8], 64), ([32, 8], 128), ([8, 2], 256), ([16, 2], 512)] {
        jobs.extend([128, 256, 512, 2048, 8192, 32768].map(|context| decode(layer(heads, size), 1, context)));
    }
    let usual = layer([32, 8], 128);
    jobs.extend(
        [(8, 256), (32, 256), (64, 256), (32, 2048)].map(|(batch, context)| decode(usual.clone(), batch, context)),
    );
    for (heads, size) in [([32, 8], 64), ([32, 8], 128), ([16, 4], 256), ([16, 2], 512)] {
        jobs.extend([prefill(layer(heads, size), 8192, None), prefill(layer(heads, size), 2048, Some(64))]);
    }
    jobs.extend([prefill(layer([9, 3], 64), 2048, Some(64)), prefill(layer([8, 2], 256), 2048, Some(64))]);
    let variants = [
        AttentionShape { quantized: true, ..usual.clone() },
        AttentionShape { sinks: true, ..layer([64, 8], 64) },
        AttentionShape { sinks: true, score: Some(ScoreMod::ByDistance(1024)), ..usual },
        AttentionShape { sizes: [576, 512], keys_as_values: true, ..layer([20, 1], 576) },
    ];
    for shape in variants {
        jobs.extend(
            [(1, 512), (1, 2048), (1, 32768), (32, 2048)].map(|(batch, context)| decode(shape.clone(), batch, context)),
        );
        jobs.push(prefill(shape, 2048, Some(64)));
    }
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
        distant.dedup();
        let scales =
            op.scales.iter().flatten().map(|scales| (scales.param, vec![1e-3f32.to_bits(); scales.layout.size()]));
        given.extend(scales);
        let pages = Rng(1).shuffled(op.k.layout.shape[0]).into_iter().map(|page| page as u32).collect();
        given.extend(op.page_table.as_ref().map(|table| (table.param, pages)));
        given.extend(op.lengths.as_ref().map(|lengths| (lengths.param, vec![shape.lengths[0] as u32; shape.batch])));
    }
    Job { name, kernel, given, distant, work, unit }
}

/// The heads of a layer. The jobs below give it its sequences.
fn layer(heads: [usize; 2], size: usize) -> AttentionShape {
    AttentionShape { heads, sizes: [size; 2], ..AttentionShape::plain(DType::BF16, 1, 1) }
}

fn describe(layer: &AttentionShape) -> String {
    let traits = [
        (layer.quantized, ", q8"),
        (layer.sinks, ", sinks"),
        (layer.score.is_some(), ", bias"),
        (layer.keys_as_values, ", latent"),
    ];
    let traits: String = traits.into_iter().filter_map(|(has, name)| has.then_some(name)).collect();
    format!("{}/{} heads of {}{traits}", layer.heads[0], layer.heads[1], layer.sizes[0])
}

/// One query for each sequence, in a cache with room to spare.
fn decode(layer: AttentionShape, batch: usize, context: usize) -> Job {
    let name = format!("decode, {}, batch {batch}, context {context}", describe(&layer));
    let elements = layer.sizes[0] + if layer.keys_as_values { 0 } else { layer.sizes[1] };
    let bytes = batch * layer.heads[1] * context * elements * if layer.quantized { 1 } else { 2 };
    let (capacity, lengths) = (context.max(1024), vec![context as i32; batch]);
    attention(
        name,
        AttentionShape { batch, capacity, lengths, page_size: Some(64), ..layer },
        bytes as f64 / 1e6,
        "TB/s",
    )
}

fn prefill(layer: AttentionShape, tokens: usize, page_size: Option<usize>) -> Job {
    let name = format!("prefill, {}, {tokens} tokens, {}", describe(&layer), page_size.map_or("plain", |_| "paged"));
    let operations = layer.heads[0] * tokens * tokens * (layer.sizes[0] + layer.sizes[1]);
    let (capacity, lengths) = (tokens + page_size.unwrap_or(0), page_size.iter().map(|_| tokens as i32).collect());
    attention(
        name,
        AttentionShape { queries: tokens, capacity, lengths, page_size, ..layer },
        operations as f64 / 1e6,
        "TFLOP/s",
    )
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
