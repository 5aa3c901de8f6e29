//! Times attention and the gated delta rule on the first card, in bf16.
//!
//! Usage: `cargo run --release -p ferrofuse-cuda --example sequence_kernels [PART OF A NAME]...`
//!
//! Each figure is the median time of a launch within a replayed graph. The launches take their operands from different
//! parts of a large buffer of random numbers, so that they do not find them in the L2 cache.

use std::time::Instant;

use ferrofuse_ir::conformance::Rng;
use ferrofuse_ir::conformance::cases::{AttentionShape, DeltaRuleShape};
use ferrofuse_ir::{Anchor, Backend, Binding, DType, Kernel, Launch, Memory, Result, Scalar};

const POOL_BYTES: usize = 2 << 30;

/// The random numbers lie within this of 0, which makes 128 of them a vector of about length 1.
const SPREAD: f64 = 0.15;

/// A kernel to time.
struct Job {
    name: String,
    kernel: Kernel,
    /// The parameters that do not hold random numbers, with their words.
    given: Vec<(usize, Vec<u32>)>,
    /// The work of a launch, in millions of what `unit` counts in trillions a second.
    work: f64,
    unit: &'static str,
}

fn main() -> Result<()> {
    let filters: Vec<String> = std::env::args().skip(1).collect();
    let backend = ferrofuse_cuda::open(0)?;
    println!("{}", backend.capabilities().description);
    let compile_only = std::env::var("COMPILE").is_ok();
    let pool = if compile_only { backend.allocate(256)? } else { random_pool(&*backend)? };
    for variant in std::env::var("VARIANTS").unwrap_or_default().split(' ') {
        // SAFETY: temporary.
        unsafe { std::env::set_var("ATTN", variant) };
        println!("== {variant}");
        let jobs: Vec<_> = jobs()
            .into_iter()
            .filter(|job| filters.is_empty() || filters.iter().any(|f| job.name.contains(f)))
            .collect();
        if let Err(error) = backend.compile(&jobs.iter().map(|job| &job.kernel).collect::<Vec<_>>()) {
            println!("{error}");
            continue;
        }
        if compile_only {
            continue;
        }
        for job in jobs {
            let micros = time(&*backend, &job, &pool)?;
            println!("{:58} {micros:9.2} us {:8.2} {}", job.name, job.work / micros, job.unit);
        }
    }
    Ok(())
}

fn jobs() -> Vec<Job> {
    let mut jobs = Vec::new();
    for (heads, size) in [([9, 3], 64), ([32, 8], 64), ([32, 8], 128), ([8, 2], 256)] {
        jobs.extend([128, 256, 512, 2048, 32768].map(|context| decode(heads, size, 1, context)));
    }
    jobs.extend(
        [(8, 256), (32, 256), (64, 256), (32, 2048)].map(|(batch, context)| decode([32, 8], 128, batch, context)),
    );
    for (heads, size) in [([32, 8], 64), ([32, 8], 128), ([16, 4], 256)] {
        jobs.extend([prefill(heads, size, 8192, None), prefill(heads, size, 2048, Some(64))]);
    }
    jobs.extend([prefill([9, 3], 64, 2048, Some(64)), prefill([8, 2], 256, 2048, Some(64))]);
    for (heads, batch, tokens) in
        [(16, 1, 1), (32, 1, 1), (32, 32, 1), (16, 1, 32), (16, 1, 2048), (32, 1, 2048), (32, 1, 8192)]
    {
        jobs.push(delta_rule(heads, batch, tokens));
    }
    jobs
}

fn attention(name: String, shape: AttentionShape, work: f64, unit: &'static str) -> Job {
    let (mut kernel, mut given) = (shape.case().kernel, Vec::new());
    if let Anchor::Attention(op) = &mut kernel.anchor {
        // Scores with a variance of 1.
        op.scale = Scalar::from_f64(DType::F32, op.scale.to_f64() * 3.0 / (SPREAD * SPREAD));
        let pages = Rng(1).shuffled(op.k.layout.shape[0]).into_iter().map(|page| page as u32).collect();
        given.extend(op.page_table.as_ref().map(|table| (table.param, pages)));
        given.extend(op.lengths.as_ref().map(|lengths| (lengths.param, vec![shape.lengths[0] as u32; shape.batch])));
    }
    Job { name, kernel, given, work, unit }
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
    let (kernel, mut given, mut bytes) = (shape.case().kernel, Vec::new(), 0);
    if let Anchor::DeltaRule(op) = &kernel.anchor {
        let all = |value: f32| vec![value.to_bits(); batch * tokens * value_heads];
        given = vec![(op.g.param, all(-0.1)), (op.beta.param, all(0.5))];
        bytes = kernel.params.iter().chain([&kernel.params[op.state]]).map(|param| param.bytes()).sum();
    }
    let form = if tokens == 1 { "step" } else { "rule" };
    let name = format!("delta {form}, 16/{value_heads} heads of 128, batch {batch}, length {tokens}");
    Job { name, kernel, given, work: bytes as f64 / 1e6, unit: "TB/s" }
}

fn random_pool(backend: &dyn Backend) -> Result<Memory> {
    let mut rng = Rng(0);
    let numbers = (0..1 << 22).map(|_| Scalar::from_f64(DType::BF16, rng.uniform(-SPREAD, SPREAD)));
    let pattern: Vec<u8> = numbers.flat_map(|number| (number.bits() as u16).to_le_bytes()).collect();
    let pool = backend.allocate(POOL_BYTES)?;
    let at = |offset| Binding { memory: pool.clone(), offset };
    backend.write(&at(0), &pattern)?;
    for offset in (pattern.len()..POOL_BYTES).step_by(pattern.len()) {
        backend.copy(&at(0), &at(offset), pattern.len())?;
    }
    Ok(pool)
}

/// The microseconds of one launch.
fn time(backend: &dyn Backend, job: &Job, pool: &Memory) -> Result<f64> {
    let launches = launches(backend, job, pool)?;
    let (count, recording) = (launches.len(), backend.record(launches)?);
    let replays = |times: usize| -> Result<f64> {
        let start = Instant::now();
        (0..times).try_for_each(|_| backend.replay(&recording))?;
        backend.wait(&backend.fence()?)?;
        Ok(start.elapsed().as_secs_f64() * 1e6 / (times * count) as f64)
    };
    replays(1)?;
    // About three milliseconds for each sample.
    let times = (3e3 / (replays(1)? * count as f64)).ceil() as usize;
    let mut samples = (0..5).map(|_| replays(times)).collect::<Result<Vec<_>>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[2])
}

/// Launches that each read their own part of the pool. The delta rule's state lies there too.
fn launches(backend: &dyn Backend, job: &Job, pool: &Memory) -> Result<Vec<Launch>> {
    let program = backend.compile(&[&job.kernel])?.remove(0);
    let padded = |bytes: usize| bytes.max(1).next_multiple_of(Binding::ALIGNMENT);
    let sizes: Vec<usize> = job.kernel.params.iter().map(|param| padded(param.bytes())).collect();
    let mut fixed = vec![None; sizes.len()];
    let out = job.kernel.anchor.writes()[0];
    fixed[out] = Some(Binding::from(backend.allocate(sizes[out])?));
    for (param, words) in &job.given {
        let binding = Binding::from(backend.allocate(sizes[*param])?);
        backend.write(&binding, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())?;
        fixed[*param] = Some(binding);
    }
    let workspace = Some(backend.allocate(padded(program.workspace))?.into());
    let mut offset = 0;
    let mut next_part = |bytes: usize| {
        offset += bytes;
        Binding { memory: pool.clone(), offset: offset - bytes }
    };
    let count = (POOL_BYTES / 2 / sizes.iter().sum::<usize>()).clamp(1, 1024);
    let launch = |_| {
        let bindings =
            fixed.iter().zip(&sizes).map(|(fixed, &bytes)| fixed.clone().unwrap_or_else(|| next_part(bytes)));
        Launch { program: program.clone(), bindings: bindings.collect(), workspace: workspace.clone() }
    };
    Ok((0..count).map(launch).collect())
}
