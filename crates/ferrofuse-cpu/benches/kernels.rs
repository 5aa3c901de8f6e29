//! Times single kernels at the shapes of SmolLM2-135M and of plain array work. Arguments filter them by name.

use std::time::Instant;

use ferrofuse_ir::conformance::cases::{
    self, AttentionShape, ConvolutionForm, ConvolutionShape, DeltaRuleShape, Epilogue, MatvecShape, Prologue,
};
use ferrofuse_ir::conformance::{Builder, Case, Fill};
use ferrofuse_ir::{
    Backend, BinaryOp, Binding, DType, Format, Launch, Layout, Param, ReduceOp, Result, Scalar, UnaryOp,
};

/// The launches of one kernel use about this much memory in turns, so that little of it is in a cache.
const COLD_BYTES: usize = 200 << 20;

struct Benchmark {
    name: String,
    case: Case,
    flops: usize,
    /// Whether the inputs come from memory rather than from a cache.
    cold: bool,
}

fn matvec(dtype: DType, [rows, depth, width]: [usize; 3], prologue: Prologue, epilogue: Epilogue) -> Benchmark {
    let case = MatvecShape { dtype, rows, depth, width, padding: 0, prologue, epilogue }.case();
    Benchmark { name: format!("matvec {dtype} {rows}x{depth}x{width} {epilogue:?}"), case, flops: 0, cold: true }
}

/// A product whose right-hand side is stored as `[out, in]` if it is `weights`, and else as `[in, out]`.
fn matmul(dtype: DType, [m, k, n]: [usize; 3], weights: bool) -> Benchmark {
    let rhs = if weights { Layout::contiguous(&[n, k]).select([1, 0]) } else { Layout::contiguous(&[k, n]) };
    let case = cases::matmul_case(dtype, &Layout::contiguous(&[m, k]), &rhs, false);
    let name = format!("matmul {dtype} {m}x{k}x{n}{}", if weights { "" } else { " row-major" });
    Benchmark { name, case, flops: 2 * m * k * n, cold: weights && m < 100 }
}

fn packed(format: Format) -> [Benchmark; 4] {
    let (dtype, prologue, epilogue) = (DType::BF16, Prologue::None, Epilogue::Residual);
    let [head, one, eight] = [[1, 768, 32768], [1, 1536, 576], [8, 1536, 576]].map(|[rows, depth, width]| {
        let shape = MatvecShape { dtype, rows, depth, width, padding: 0, prologue, epilogue };
        let name = format!("packed {rows}x{depth}x{width} {format}");
        Benchmark { name, case: shape.packed_case(&[Some(format)]), flops: 2 * rows * depth * width, cold: true }
    });
    let case = cases::packed_matmul_case(dtype, format, &Layout::contiguous(&[512, 1536]), 576, None);
    let prefill = Benchmark { name: format!("packed 512 {format}"), case, flops: 2 * 512 * 1536 * 576, cold: false };
    [head, one, eight, prefill]
}

fn attention(queries: usize, keys: usize) -> Benchmark {
    let shape = AttentionShape { heads: [9, 3], ..AttentionShape::plain(DType::BF16, queries, keys) };
    let flops = 9 * 64 * 2 * queries * (2 * keys - queries);
    Benchmark { name: format!("attention {queries}x{keys}"), case: shape.case(), flops, cold: queries == 1 }
}

fn delta_rule(tokens: usize) -> Benchmark {
    let shape = DeltaRuleShape { heads: [16, 16], ..DeltaRuleShape::new(DType::BF16, tokens) };
    let flops = 7 * 16 * 128 * 128 * tokens;
    Benchmark { name: format!("delta rule {tokens}"), case: shape.case(), flops, cold: tokens == 1 }
}

/// 3×3 filters over 8 images of 28×28. `channels` are the groups, and the inputs and the outputs of each.
fn convolution(dtype: DType, channels: [usize; 3], form: ConvolutionForm) -> Benchmark {
    let case = ConvolutionShape { dtype, image: &[8, 28, 28], channels, window: [3, 1, 1, 1], form }.case();
    let flops = 2 * 8 * 28 * 28 * 9 * channels.iter().product::<usize>();
    Benchmark { name: format!("convolution {dtype} {channels:?} {form:?}"), case, flops, cold: false }
}

fn body(name: &str, dims: [usize; 2], row_axes: usize, write: impl Fn(&Builder)) -> Benchmark {
    let builder = Builder::over(&dims, row_axes);
    write(&builder);
    Benchmark { name: format!("body {name}"), case: builder.map(name), flops: 0, cold: false }
}

fn bodies() -> [Benchmark; 11] {
    let (square, read) = ([4096, 4096], |b: &Builder, dtype| b.read(dtype, Fill::random()));
    let transposed = |b: &Builder| b.view(DType::F32, 0, &[1, 4096], Fill::random());
    [
        body("gelu", square, 0, |b| {
            let (x, number) = (read(b, DType::F32), |value| b.arg(DType::F32, value));
            let inner = b.mul(number(0.797_884_6), b.add(x, b.mul(number(0.044_715), b.mul(x, b.mul(x, x)))));
            b.emit(b.mul(b.mul(number(0.5), x), b.add(number(1.0), b.unary(UnaryOp::Tanh, inner))));
        }),
        body("softmax", square, 1, |b| b.emit(cases::softmax(b, read(b, DType::F32)))),
        body("row sums", square, 1, |b| b.emit_rows(b.reduce(ReduceOp::Sum, read(b, DType::F32)))),
        body("column sums", square, 1, |b| b.emit_rows(b.reduce(ReduceOp::Sum, transposed(b)))),
        body("transpose", square, 0, |b| b.emit(transposed(b))),
        body("gate", [512, 1536], 0, |b| {
            let gate = read(b, DType::BF16);
            b.emit(b.mul(b.mul(gate, b.unary(UnaryOp::Sigmoid, gate)), read(b, DType::BF16)));
        }),
        body("integer hash", [512, 1536], 0, |b| {
            let mix = |x| b.mul(b.binary(BinaryOp::Xor, x, b.binary(BinaryOp::Shr, x, b.arg(DType::U32, 15.0))), x);
            b.emit(b.cast(DType::F32, mix(mix(mix(read(b, DType::U32))))));
        }),
        body("causal mask", [512, 1536], 0, |b| {
            let visible = b.binary(BinaryOp::Le, b.index(DType::I32, 0, &[0, 1]), b.index(DType::I32, 0, &[1, 0]));
            b.emit(b.select(visible, read(b, DType::F32), b.arg(DType::F32, 0.0)));
        }),
        body("bytes", [512, 1536], 0, |b| b.emit(b.cast(DType::U8, b.cast(DType::F32, read(b, DType::U8))))),
        body("f64 row sums", [512, 1536], 1, |b| {
            let x = read(b, DType::F64);
            b.emit_rows(b.reduce(ReduceOp::Sum, b.mul(x, x)));
        }),
        body("100 tiny adds", [1, 4], 0, |b| {
            b.emit((0..100).fold(read(b, DType::F32), |x, i| b.add(x, b.arg(DType::F32, i.into()))));
        }),
    ]
}

fn benchmarks() -> Vec<Benchmark> {
    use DType::{BF16, F16, F32};
    let mut all = Vec::new();
    for rows in [1, 8] {
        all.push(matvec(BF16, [rows, 576, 192], Prologue::Norm, Epilogue::Qkv(64)));
        all.push(matvec(BF16, [rows, 576, 1536], Prologue::Norm, Epilogue::GateUp));
        all.push(matvec(BF16, [rows, 576, 49152], Prologue::Norm, Epilogue::Plain));
        all.extend([BF16, F16, F32].map(|dtype| matvec(dtype, [rows, 1536, 576], Prologue::None, Epilogue::Residual)));
        all.push(matvec(BF16, [rows, 17408, 576], Prologue::None, Epilogue::Residual));
    }
    let sizes =
        [[512, 576, 1536], [512, 1536, 576], [512, 576, 192], [32, 576, 1536], [12, 576, 1536], [512, 2048, 2048]];
    all.extend(sizes.map(|sizes| matmul(BF16, sizes, true)));
    all.extend([[512, 576, 1536], [16, 256, 1024]].map(|sizes| matmul(F32, sizes, true)));
    all.extend([[1024; 3], [16, 1024, 256], [4, 1024, 256]].map(|sizes| matmul(F32, sizes, false)));
    all.extend([attention(512, 512), attention(1, 576), delta_rule(1), delta_rule(512)]);
    for form in [ConvolutionForm::Plain, ConvolutionForm::FilterGradient] {
        all.push(convolution(F32, [1, 64, 64], form));
        all.extend([F32, BF16].map(|dtype| convolution(dtype, [144, 1, 1], form)));
    }
    let formats = [Format::Q8_0, Format::Q5_0, Format::Q4_0, Format::Q4_K, Format::Q6_K];
    let grids = [Format::IQ1_M, Format::IQ2_XXS, Format::IQ2_S, Format::IQ3_XXS, Format::IQ3_S];
    let floats = [Format::MXFP4, Format::NVFP4, Format::Mxfp4Planar, Format::Fp8 { group: 128 }];
    let affine = [3, 4].map(|bits| Format::Affine { bits, group: 64 });
    all.extend([&formats[..], &grids, &floats, &affine].concat().into_iter().flat_map(packed));
    all.extend(bodies());
    all
}

fn random_memory(cpu: &dyn Backend, param: &Param) -> Result<Binding> {
    let element = |i: u32| Scalar::from_f64(param.dtype, -f64::from(i).sin().abs()).bits().to_le_bytes();
    let pattern: Vec<u8> = (0..4099).flat_map(|i| element(i).into_iter().take(param.dtype.size())).collect();
    let memory = cpu.allocate(param.bytes().next_multiple_of(Binding::ALIGNMENT))?.into();
    cpu.write(&memory, &pattern.repeat(param.bytes().div_ceil(pattern.len()))[..param.bytes()])?;
    Ok(memory)
}

/// The shortest time of `work`, in seconds.
fn best(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut best = f64::INFINITY;
    for _ in 0..12 {
        let start = Instant::now();
        work()?;
        best = best.min(start.elapsed().as_secs_f64());
    }
    Ok(best)
}

fn main() -> Result<()> {
    let cpu = ferrofuse_cpu::open()?;
    let filters: Vec<String> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    println!("{}", cpu.capabilities().description);
    for Benchmark { name, case: Case { kernel, .. }, flops, cold } in benchmarks() {
        if !filters.is_empty() && !filters.iter().any(|filter| name.contains(filter)) {
            continue;
        }
        let compile = best(|| cpu.compile(&[&kernel]).map(drop))?;
        let program = cpu.compile(&[&kernel])?.remove(0);
        let bytes: usize = kernel.bound_params().iter().map(Param::bytes).sum();
        let launch = |_| {
            let bindings = kernel.bound_params().iter().map(|param| random_memory(&*cpu, param));
            Ok(Launch { program: program.clone(), bindings: bindings.collect::<Result<_>>()?, workspace: None })
        };
        let launches = match cold {
            true => (0..COLD_BYTES.div_ceil(bytes)).map(launch).collect::<Result<Vec<Launch>>>()?,
            false => vec![launch(0)?; (COLD_BYTES / 8).div_ceil(bytes).min(100)],
        };
        let (count, recording) = (launches.len(), cpu.record(launches)?);
        let seconds = best(|| cpu.replay(&recording).and_then(|()| cpu.wait(&cpu.fence()?)))? / count as f64;
        let giga = |amount: usize| amount as f64 / seconds / 1e9;
        let (micros, compile) = (seconds * 1e6, compile * 1e6);
        println!(
            "{name:48} {micros:9.1} µs {:6.1} GB/s {:5.0} GFLOP/s   compile {compile:.1} µs",
            giga(bytes),
            giga(flops)
        );
    }
    Ok(())
}
