//! Times the kernels of a language model on the best adapter, at the sizes of Llama 3.2 1B and Qwen3.5 0.8B, and the
//! products of Llama 3.1 8B and Qwen3-30B-A3B in Q4_K_M.
//!
//! Usage: `cargo run --release -p ferrofuse-wgpu --example dispatches [PART OF A NAME]...`
//!
//! Each figure is the median time of a kernel within a replayed recording. The copies of a kernel there have inputs
//! of their own, so that none finds its weights in a cache, and share their outputs, so that each waits for the one
//! before. The host's share is the time that `replay` itself takes.

use std::time::Instant;

use ferrofuse_ir::DType::{BF16, F16, F32};
use ferrofuse_ir::Format::{Q4_K, Q6_K};
use ferrofuse_ir::conformance::cases::{
    self, AttentionShape, DeltaRuleShape, Epilogue, ExpertLayer, MatvecShape, Prologue, RoutedShape,
};
use ferrofuse_ir::conformance::{Builder, Case, Fill};
use ferrofuse_ir::{
    Anchor, Backend, Binding, DType, Format, Kernel, Launch, Layout, Product, Program, ReduceOp, Result,
};

/// The memory that the copies of one kernel take together.
const JOB_BYTES: usize = 512 << 20;

/// The most rows of a product whose speed is given in bytes.
const FEW_ROWS: usize = 8;

fn main() -> Result<()> {
    let backend = ferrofuse_wgpu::open(0)?;
    println!("{}", backend.capabilities().description);
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let mut jobs: Vec<_> = jobs().into_iter().chain(packed_jobs()).collect();
    jobs.retain(|(name, _)| wanted.is_empty() || wanted.iter().any(|part| name.contains(part)));
    let programs = backend.compile(&jobs.iter().map(|(_, case)| &case.kernel).collect::<Vec<_>>())?;
    for ((name, case), program) in jobs.iter().zip(&programs) {
        let (micros, host) = time(&*backend, &case.kernel, program)?;
        let (amount, unit) = match &case.kernel.anchor {
            Anchor::Product(op) if op.rows() > FEW_ROWS => (operations(op), "TFLOP/s"),
            _ => (bytes(&case.kernel), "TB/s"),
        };
        println!("{name:32} {micros:9.1} µs {:7.2} {unit:8} host {host:5.1} µs", amount as f64 / micros / 1e6);
    }
    Ok(())
}

fn jobs() -> Vec<(&'static str, Case)> {
    let shape = |depth, width, prologue, epilogue| MatvecShape {
        dtype: BF16,
        rows: 1,
        depth,
        width,
        padding: 0,
        prologue,
        epilogue,
    };
    let matvec = |depth, width, prologue, epilogue| shape(depth, width, prologue, epilogue).case();
    let packed = |format| shape(2048, 8192, Prologue::Norm, Epilogue::GateUp).packed_case(&[Some(format)]);
    let attention = |queries, keys, heads, size| {
        AttentionShape { heads, sizes: [size; 2], ..AttentionShape::plain(BF16, queries, keys) }.case()
    };
    let delta_rule = |tokens| DeltaRuleShape { heads: [16, 16], ..DeltaRuleShape::new(BF16, tokens) }.case();
    let linear = |dtype: DType| {
        let weight = Layout::contiguous(&[8192, 2048]).select([1, 0]);
        cases::matmul_case(dtype, &Layout::contiguous(&[2048, 2048]), &weight, false)
    };
    vec![
        ("decode: an empty kernel", rows([1, 1], |b, x| b.emit_rows(b.reduce(ReduceOp::Sum, x)))),
        ("decode: matvec q, k, v", matvec(2048, 768, Prologue::Norm, Epilogue::Qkv(64))),
        ("decode: matvec out", matvec(2048, 2048, Prologue::None, Epilogue::Residual)),
        ("decode: matvec gate, up", matvec(2048, 8192, Prologue::Norm, Epilogue::GateUp)),
        ("decode: matvec down", matvec(8192, 2048, Prologue::None, Epilogue::Residual)),
        ("decode: matvec head", matvec(2048, 128_256, Prologue::Norm, Epilogue::Plain)),
        ("decode: matvec small gate, up", matvec(1024, 3584, Prologue::Norm, Epilogue::GateUp)),
        ("decode: matvec small down", matvec(3584, 1024, Prologue::None, Epilogue::Residual)),
        ("decode: gate, up in 4 bits", packed(Format::Affine { bits: 4, group: 64 })),
        ("decode: gate, up in Q4_K", packed(Q4_K)),
        ("decode: gate, up in Q8_0", packed(Format::Q8_0)),
        ("decode: attention, size 64", attention(1, 640, [32, 8], 64)),
        ("decode: attention, size 256", attention(1, 640, [8, 2], 256)),
        ("decode: attention, 8,192 keys", attention(1, 8192, [32, 8], 64)),
        ("decode: delta rule", delta_rule(1)),
        ("decode: top logit", rows([1, 128_256], |b, x| b.emit_rows(b.reduce(ReduceOp::Max, x)))),
        ("prefill: matmul bf16", linear(BF16)),
        ("prefill: matmul f16", linear(F16)),
        ("prefill: matmul f32", linear(F32)),
        ("prefill: attention, size 64", attention(2048, 2048, [32, 8], 64)),
        ("prefill: attention, size 256", attention(2048, 2048, [8, 2], 256)),
        ("prefill: delta rule", delta_rule(2048)),
        ("prefill: softmax", rows([8192, 4096], |b, x| b.emit(b.cast(BF16, cases::softmax(b, x))))),
        ("prefill: square", rows([1 << 25], |b, x| b.emit(b.cast(BF16, b.mul(x, x))))),
    ]
}

fn packed_jobs() -> Vec<(&'static str, Case)> {
    let decode = |format, rows, depth, width, prologue, epilogue| {
        MatvecShape { dtype: BF16, rows, depth, width, padding: 0, prologue, epilogue }.packed_case(&[Some(format)])
    };
    let transposed = |depth, width| {
        let (prologue, epilogue) = (Prologue::Norm, Epilogue::Bias);
        MatvecShape { dtype: BF16, rows: 1, depth, width, padding: 0, prologue, epilogue }.transposed_case()
    };
    let prefill =
        |format, depth, width| cases::packed_matmul_case(BF16, format, &Layout::contiguous(&[512, depth]), width, None);
    let routed = |format, tokens, experts, layer| {
        let (depth, width) = if matches!(layer, ExpertLayer::Down) { (768, 2048) } else { (2048, 768) };
        RoutedShape { dtype: BF16, format: Some(format), tokens, experts: [8, experts], depth, width, layer }.case()
    };
    vec![
        ("8B decode: q, k, v", decode(Q4_K, 1, 4096, 1536, Prologue::Norm, Epilogue::Qkv(128))),
        ("8B decode: out", decode(Q4_K, 1, 4096, 4096, Prologue::None, Epilogue::Residual)),
        ("8B decode: gate, up", decode(Q4_K, 1, 4096, 14_336, Prologue::Norm, Epilogue::GateUp)),
        ("8B decode: gate, up, 4 rows", decode(Q4_K, 4, 4096, 14_336, Prologue::None, Epilogue::GateUp)),
        ("8B decode: down", decode(Q4_K, 1, 14_336, 4096, Prologue::None, Epilogue::Residual)),
        ("8B decode: down in Q6_K", decode(Q6_K, 1, 14_336, 4096, Prologue::None, Epilogue::Residual)),
        ("8B decode: head in Q6_K", decode(Q6_K, 1, 4096, 128_256, Prologue::Norm, Epilogue::Plain)),
        ("[in, out] decode: 768 x 2304", transposed(768, 2304)),
        ("[in, out] decode: 4096 x 14336", transposed(4096, 14_336)),
        ("8B prefill: k", prefill(Q4_K, 4096, 1024)),
        ("8B prefill: gate", prefill(Q4_K, 4096, 14_336)),
        ("8B prefill: down in Q6_K", prefill(Q6_K, 14_336, 4096)),
        // A stack of just the eight experts that a token reads, so that the bytes count rightly.
        ("experts decode: gate, up", routed(Q4_K, 1, 8, ExpertLayer::GateUp)),
        ("experts decode: down in Q6_K", routed(Q6_K, 1, 8, ExpertLayer::Down)),
        ("experts prefill: gate, up", routed(Q4_K, 512, 128, ExpertLayer::GateUp)),
        ("experts prefill: down in Q6_K", routed(Q6_K, 512, 128, ExpertLayer::Down)),
    ]
}

/// A body over a bf16 array, with rows along its second axis if it has one.
fn rows<const N: usize>(dims: [usize; N], write: fn(&Builder, ferrofuse_ir::Value)) -> Case {
    let b = Builder::over(&dims, N - 1);
    write(&b, b.cast(F32, b.read(BF16, Fill::random())));
    b.map("")
}

fn operations(op: &Product) -> usize {
    op.weights.iter().map(|weight| 2 * op.input.layout.size() * weight.width()).sum()
}

fn bytes(kernel: &Kernel) -> usize {
    kernel.bound_params().iter().map(|param| param.bytes()).sum()
}

/// The microseconds of one launch: in all, and on the host.
fn time(backend: &dyn Backend, kernel: &Kernel, program: &Program) -> Result<(f64, f64)> {
    let allocate = |bytes: usize| backend.allocate(bytes.next_multiple_of(Binding::ALIGNMENT)).map(Binding::from);
    let params = kernel.bound_params();
    let bindings = || params.iter().map(|param| allocate(param.bytes())).collect::<Result<Vec<_>>>();
    let (shared, workspace, written) = (bindings()?, Some(allocate(program.workspace)?), kernel.anchor.writes());
    let launch = |_| {
        let mut bindings = bindings()?;
        written.iter().filter(|&&id| id < params.len()).for_each(|&id| bindings[id] = shared[id].clone());
        if let Anchor::Product(op) = &kernel.anchor
            && let Some(routing) = &op.routing
        {
            // Zeros would send every row to one expert.
            let experts = op.weights[0].matrix.layout.shape[0];
            let choices: Vec<i32> = (0..params[routing.param].len).map(|place| (place % experts) as i32).collect();
            backend.write(&bindings[routing.param], bytemuck::cast_slice(&choices))?;
        }
        Ok(Launch { program: program.clone(), bindings, workspace: workspace.clone() })
    };
    let copies = (JOB_BYTES / bytes(kernel)).clamp(2, 64);
    let recording = backend.record((0..copies).map(launch).collect::<Result<_>>()?)?;

    const REPLAYS: usize = 8;
    let sample = |_| {
        let start = Instant::now();
        (0..REPLAYS).try_for_each(|_| backend.replay(&recording))?;
        let host = start.elapsed();
        backend.wait(&backend.fence()?)?;
        Ok([start.elapsed(), host].map(|time| time.as_secs_f64() * 1e6 / (REPLAYS * copies) as f64))
    };
    let mut samples = (0..3).map(sample).collect::<Result<Vec<_>>>()?;
    samples.sort_by(|a, b| a[0].total_cmp(&b[0]));
    Ok(samples[1].into())
}
