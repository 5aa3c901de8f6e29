//! Times generated kernels, matrix products and whole decoder layers on the first card, in bf16.
//!
//! Usage: `cargo run --release -p ferrofuse-cuda --example kernels [PART OF A NAME]...`
//!
//! Each figure is the median time of one round of a job's kernels within a replayed graph. Each round takes its large
//! operands from another part of a buffer of random numbers, so that it does not find them in the L2 cache.

mod timing;

use ferrofuse_ir::DType::{BF16, F32, I32};
use ferrofuse_ir::conformance::cases::{
    self, AttentionShape, Epilogue, ExpertLayer, MatvecShape, Prologue, RoutedShape,
};
use ferrofuse_ir::conformance::{Builder, Fill};
use ferrofuse_ir::{
    Access, Anchor, Backend, BinaryOp, Binding, Format, Kernel, Launch, Layout, Memory, ReduceOp, Result, Scan, Sort,
    Tensor, UnaryOp, Value,
};

const POOL_BYTES: usize = 4 << 30;
const ROUNDS: usize = 32;
const CONTEXT: i32 = 192;
const VOCABULARY: usize = 128_256;

/// Kernels that run one after the other.
struct Job {
    name: String,
    kernels: Vec<Kernel>,
    /// The operations of a round; without them the rate counts bytes.
    operations: Option<usize>,
    /// For a routed product, what its routing follows from.
    routed: Option<RoutedShape>,
}

fn main() -> Result<()> {
    let backend = ferrofuse_cuda::open(0)?;
    println!("{}", backend.capabilities().description);
    let pool = timing::random_pool(&*backend, POOL_BYTES, 0.03)?;
    let (filters, mut jobs) = (std::env::args().skip(1).collect::<Vec<_>>(), jobs());
    jobs.retain(|job| filters.is_empty() || filters.iter().any(|filter| job.name.contains(filter)));
    backend.compile(&jobs.iter().flat_map(|job| &job.kernels).collect::<Vec<_>>())?;
    for job in jobs {
        let micros = time(&*backend, &job, &pool)?;
        let (work, unit) = job.operations.map_or((job.bytes(), "TB/s"), |operations| (operations, "TFLOP/s"));
        println!("{:48} {micros:9.2} us {:7.2} {unit}", job.name, work as f64 / micros / 1e6);
    }
    Ok(())
}

fn jobs() -> Vec<Job> {
    let large = |name: &str, row_axes, value: fn(&Builder, Value) -> Value| {
        let b = Builder::over(&[32_768, 4096], row_axes);
        b.emit(value(&b, b.read(BF16, Fill::random())));
        Job::of(format!("map {name}, 32768 x 4096"), b.map(name).kernel)
    };
    let mut jobs = vec![
        large("SwiGLU", 0, |b, x| b.mul(b.mul(x, b.unary(UnaryOp::Sigmoid, x)), b.read(BF16, Fill::random()))),
        large("RMS norm", 1, |b, x| cases::rms_norm(b, x, b.view(BF16, 0, &[0, 1], Fill::random()), 4096)),
        large("softmax", 1, cases::softmax),
        large("transposed sum", 0, |b, x| b.add(x, b.view(BF16, 0, &[1, 32_768], Fill::random()))),
        rope(),
        convolution(),
        sum("rows", [32_768, 4096], [4096, 1]),
        sum("columns", [4096, 32_768], [1, 4096]),
        sum("all", [1, 1 << 27], [0, 1]),
    ];
    jobs.extend(sampling());
    for [m, k, n] in [[2048, 4096, 28_672], [2048, 576, 3072], [32, 4096, 28_672], [32, 4096, 4096]] {
        let (lhs, rhs) = (Layout::contiguous(&[m, k]), Layout::contiguous(&[n, k]).select([1, 0]));
        let job = Job::of(format!("matmul {m} x {k} x {n}"), cases::matmul_case(BF16, &lhs, &rhs, false).kernel);
        jobs.push(Job { operations: (m > 64).then_some(2 * m * k * n), ..job });
    }
    for format in [None, Some(Format::Q4_K), Some(Format::Q6_K)] {
        jobs.extend([1, 4, 16, 64, 2048].into_iter().flat_map(|tokens| experts(format, tokens)));
    }
    let models = [
        ("smollm2-135m", [576, 1536, 49_152], [9, 3, 64], &[1][..]),
        ("llama-3.2-1b", [2048, 8192, VOCABULARY], [32, 8, 64], &[1, 8]),
        ("llama-3.1-8b", [4096, 14_336, VOCABULARY], [32, 8, 128], &[1, 2, 8, 32]),
    ];
    for (model, sizes, heads, batches) in models {
        jobs.extend(batches.iter().flat_map(|&rows| decoder(model, rows, sizes, heads, None)));
    }
    for [rows, depth, width] in [[1, 768, 2304], [1, 3072, 768], [1, 4096, 14_336], [4, 4096, 14_336]] {
        let (prologue, epilogue) = (Prologue::Norm, Epilogue::Bias);
        let shape = MatvecShape { dtype: BF16, rows, depth, width, padding: 0, prologue, epilogue };
        jobs.push(Job::of(format!("[in, out] {depth} x {width} batch {rows}, fused"), shape.transposed_case().kernel));
    }
    let packed = |format: Format, rows| {
        decoder(&format!("packed {format}, 8b"), rows, [4096, 14_336, VOCABULARY], [32, 8, 128], Some(format))
    };
    jobs.extend(Format::all().flat_map(|format| packed(format, 1)));
    for rows in [1, 4, 16, 64] {
        jobs.extend(decoder("packed Q4_K, 27b", rows, [5120, 17_408, VOCABULARY], [48, 8, 128], Some(Format::Q4_K)));
    }
    jobs.extend(decoder("packed Q4_K, 30b", 1, [2048, 768, VOCABULARY], [32, 4, 128], Some(Format::Q4_K)));
    for format in [Format::Q4_K, Format::Q6_K] {
        jobs.extend([4, 8, 16, 32, 64, 256].into_iter().flat_map(|rows| packed(format, rows)));
    }
    jobs
}

impl Job {
    fn of(name: String, kernel: Kernel) -> Job {
        Job { name, kernels: vec![kernel], operations: None, routed: None }
    }

    fn bytes(&self) -> usize {
        self.kernels.iter().flat_map(Kernel::bound_params).map(|param| param.bytes()).sum()
    }
}

fn rope() -> Job {
    let (b, strides) = (Builder::over(&[32_768, 32, 64], 0), [4096, 128, 1]);
    let [input, out] = [(); 2].map(|()| b.output(BF16, 32_768 * 4096));
    let [low, high] = [0, 64].map(|offset| b.cast(F32, b.load(Access::strided(input, offset, &strides))));
    let [cos, sin] = [(); 2].map(|()| b.view(F32, 0, &[64, 0, 1], Fill::random()));
    let rotated =
        [b.binary(BinaryOp::Sub, b.mul(low, cos), b.mul(high, sin)), b.add(b.mul(high, cos), b.mul(low, sin))];
    for (offset, value) in [0, 64].into_iter().zip(rotated) {
        b.store(Access::strided(out, offset, &strides), b.cast(BF16, value));
    }
    Job::of("map RoPE, 32768 x 4096".into(), b.map("rope").kernel)
}

/// Four taps along the tokens, whose weights lie together for each channel.
fn convolution() -> Job {
    let b = Builder::over(&[32_768, 4096], 0);
    let [input, weights] = [32_771 * 4096, 4096 * 4].map(|len| b.input(BF16, len, Fill::random()));
    let factor = |param, offset, strides: [i64; 2]| b.cast(F32, b.load(Access::strided(param, offset, &strides)));
    let [p, q, r, s] =
        [0, 1, 2, 3].map(|tap| b.mul(factor(input, tap * 4096, [4096, 1]), factor(weights, tap, [0, 4])));
    b.emit(b.cast(BF16, b.add(b.add(p, q), b.add(r, s))));
    Job::of("map convolution, 32768 x 4096".into(), b.map("convolution").kernel)
}

fn sum(name: &str, dims: [usize; 2], strides: [i64; 2]) -> Job {
    let b = Builder::over(&dims, 1);
    b.emit_rows(b.reduce(ReduceOp::Sum, b.cast(F32, b.view(BF16, 0, &strides, Fill::random()))));
    Job::of(format!("map sum of {name}, 32768 x 4096"), b.map(name).kernel)
}

fn sampling() -> [Job; 3] {
    let argmax = Builder::over(&[1, VOCABULARY], 1);
    let x = argmax.read(F32, Fill::random());
    let largest = argmax.binary(BinaryOp::Eq, x, argmax.reduce(ReduceOp::Max, x));
    let position = argmax.select(largest, argmax.index(I32, 0, &[0, 1]), argmax.constant(I32, f64::INFINITY));
    argmax.emit_rows(argmax.reduce(ReduceOp::Min, position));
    let b = Builder::default();
    let op = Sort { input: b.dense(F32, &[1, VOCABULARY], Fill::random()), order: b.output(I32, VOCABULARY) };
    let sort = b.finish("sort", Anchor::Sort(Box::new(op)));
    let b = Builder::default();
    let input = b.dense(F32, &[1, VOCABULARY, 1], Fill::random());
    let op = Scan { op: ReduceOp::Sum, input, out: b.output(F32, VOCABULARY) };
    let cases = [argmax.map("argmax"), sort, b.finish("running sum", Anchor::Scan(Box::new(op)))];
    cases.map(|case| Job::of(format!("sampling: {} of {VOCABULARY}", case.name), case.kernel))
}

/// The two routed products of a layer of Qwen3-30B-A3B.
fn experts(format: Option<Format>, tokens: usize) -> [Job; 2] {
    [(ExpertLayer::GateUp, [2048, 768], 2), (ExpertLayer::Down, [768, 2048], 1)].map(
        |(layer, [depth, width], weights)| {
            let shape = RoutedShape { dtype: BF16, format, tokens, experts: [8, 128], depth, width, layer };
            let name = format!(
                "experts {} batch {tokens}, {layer:?}",
                format.map_or("bf16".into(), |format| format.to_string())
            );
            let operations = Some(2 * tokens * 8 * weights * depth * width);
            Job { operations, routed: Some(shape), ..Job::of(name, shape.case().kernel) }
        },
    )
}

/// Each product of a decode step alone, and the five kernels of a layer in a row.
fn decoder(model: &str, rows: usize, sizes: [usize; 3], heads: [usize; 3], format: Option<Format>) -> Vec<Job> {
    let ([hidden, inner, vocabulary], [heads, kv_heads, size]) = (sizes, heads);
    let product = |name: &str, depth, width, prologue, epilogue| {
        let shape = MatvecShape { dtype: BF16, rows, depth, width, padding: 0, prologue, epilogue };
        Job::of(format!("{model} batch {rows}, {name}"), shape.packed_case(&[format]).kernel)
    };
    let projections = ((heads + 2 * kv_heads) / 4).max(4) * size;
    let mut jobs = vec![
        product("q, k, v", hidden, projections, Prologue::Norm, Epilogue::Qkv(size)),
        product("out", heads * size, hidden, Prologue::None, Epilogue::Residual),
        product("gate, up", hidden, inner, Prologue::Norm, Epilogue::GateUp),
        product("down", inner, hidden, Prologue::None, Epilogue::Residual),
    ];
    let mut kernels: Vec<_> = jobs.iter().map(|job| job.kernels[0].clone()).collect();
    let paged = AttentionShape::paged(BF16, 1, 64, &vec![CONTEXT; rows]);
    kernels.insert(1, AttentionShape { heads: [heads, kv_heads], sizes: [size; 2], ..paged }.case().kernel);
    jobs.push(Job { name: format!("{model} batch {rows}, layer"), kernels, operations: None, routed: None });
    jobs.push(product("head", hidden, vocabulary, Prologue::Norm, Epilogue::Plain));
    jobs
}

/// The operand that must not hold random bits, if there is one, and its words.
fn given_words<'a>(job: &Job, kernel: &'a Kernel) -> Option<(&'a Tensor, Vec<i32>)> {
    match &kernel.anchor {
        Anchor::Attention(op) => op.lengths.as_ref().map(|lengths| (lengths, vec![CONTEXT; lengths.layout.size()])),
        Anchor::Product(op) => {
            let (routing, shape) = (op.routing.as_ref()?, job.routed?);
            Some((routing, (0..routing.layout.size()).map(|place| shape.expert(place) as i32).collect()))
        }
        _ => None,
    }
}

/// The microseconds of one round. Small operands are the same in every round, as a model's activations are.
fn time(backend: &dyn Backend, job: &Job, pool: &Memory) -> Result<f64> {
    const SMALL_BYTES: usize = 640 << 10;
    let mut used = 0;
    let mut next_part = |bytes: usize| {
        let offset = used;
        used += bytes.next_multiple_of(Binding::ALIGNMENT);
        Binding { memory: pool.clone(), offset }
    };
    let mut round = Vec::new();
    for (kernel, program) in job.kernels.iter().zip(backend.compile(&job.kernels.iter().collect::<Vec<_>>())?) {
        let bindings: Vec<_> = kernel.bound_params().iter().map(|param| next_part(param.bytes())).collect();
        let workspace = Some(backend.allocate(program.workspace.max(Binding::ALIGNMENT))?.into());
        let mut launch = Launch { program, bindings, workspace };
        if let Some((tensor, words)) = given_words(job, kernel) {
            let bytes: Vec<u8> = words.into_iter().flat_map(i32::to_le_bytes).collect();
            let binding = Binding::from(backend.allocate(bytes.len().next_multiple_of(Binding::ALIGNMENT))?);
            backend.write(&binding, &bytes)?;
            launch.bindings[tensor.param] = binding;
        }
        round.push(launch);
    }
    let (rounds, mut launches) = ((POOL_BYTES / 2 / job.bytes()).clamp(1, ROUNDS), Vec::new());
    for _ in 0..rounds {
        for (kernel, launch) in job.kernels.iter().zip(&round) {
            let mut launch = launch.clone();
            for (binding, param) in launch.bindings.iter_mut().zip(&kernel.params) {
                if param.bytes() > SMALL_BYTES && param.dtype != I32 {
                    *binding = next_part(param.bytes());
                }
            }
            launches.push(launch);
        }
    }
    Ok(timing::graph_micros(backend, launches)? / rounds as f64)
}
