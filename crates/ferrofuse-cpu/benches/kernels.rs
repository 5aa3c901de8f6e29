//! Times single kernels at the shapes of SmolLM2-135M and of plain array work. An argument picks those that contain it.

use std::time::Instant;

use ferrofuse_ir::conformance::cases::{self, AttentionShape, DeltaRuleShape, Epilogue, MatvecShape, Prologue};
use ferrofuse_ir::conformance::{Builder, Case, Fill};
use ferrofuse_ir::{Backend, Binding, DType, Format, Launch, Layout, Param, ReduceOp, Result, Scalar, UnaryOp};

/// The launches of one kernel use about this much memory in turns, so that little of it is in a cache.
const COLD_BYTES: usize = 200 << 20;

/// A kernel, the floating-point operations that count as its work, and whether its inputs come from memory.
struct Row(String, Case, usize, bool);

fn matvec(rows: usize, depth: usize, width: usize, prologue: Prologue, epilogue: Epilogue) -> Row {
    let case = MatvecShape { dtype: DType::BF16, rows, depth, width, padding: 0, prologue, epilogue }.case();
    Row(format!("matvec {rows}x{depth}x{width} {epilogue:?}"), case, 0, true)
}

/// A product whose right-hand side lies as weights do, or else row-major.
fn matmul(dtype: DType, [m, k, n]: [usize; 3], weights: bool) -> Row {
    let rhs = if weights { Layout::contiguous(&[n, k]).select([1, 0]) } else { Layout::contiguous(&[k, n]) };
    let case = cases::matmul_case(dtype, &Layout::contiguous(&[m, k]), &rhs, false);
    Row(format!("matmul {dtype} {m}x{k}x{n}"), case, 2 * m * k * n, weights && m < 100)
}

fn packed(format: Format) -> [Row; 4] {
    let (dtype, prologue, epilogue) = (DType::BF16, Prologue::None, Epilogue::Residual);
    let [head, one, eight] = [[1, 768, 32768], [1, 1536, 576], [8, 1536, 576]].map(|[rows, depth, width]| {
        let shape = MatvecShape { dtype, rows, depth, width, padding: 0, prologue, epilogue };
        Row(
            format!("packed {rows}x{depth}x{width} {format}"),
            shape.packed_case(&[Some(format)]),
            2 * rows * depth * width,
            true,
        )
    });
    let many = cases::packed_matmul_case(dtype, format, &Layout::contiguous(&[512, 1536]), 576, None);
    [head, one, eight, Row(format!("packed 512 {format}"), many, 2 * 512 * 1536 * 576, false)]
}

fn attention(queries: usize, keys: usize) -> Row {
    let shape = AttentionShape { heads: [9, 3], ..AttentionShape::plain(DType::BF16, queries, keys) };
    Row(format!("attention {queries}x{keys}"), shape.case(), 9 * 64 * 2 * queries * (2 * keys - queries), queries == 1)
}

fn delta_rule(tokens: usize) -> Row {
    let shape = DeltaRuleShape { heads: [16, 16], ..DeltaRuleShape::new(DType::BF16, tokens) };
    Row(format!("delta rule {tokens}"), shape.case(), 7 * 16 * 128 * 128 * tokens, tokens == 1)
}

fn body(name: &str, dims: [usize; 2], row_axes: usize, write: impl Fn(&Builder)) -> Row {
    let builder = Builder::over(&dims, row_axes);
    write(&builder);
    Row(format!("body {name}"), builder.map(name), 0, false)
}

fn bodies() -> [Row; 7] {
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
        body("100 tiny adds", [1, 4], 0, |b| {
            b.emit((0..100).fold(read(b, DType::F32), |x, i| b.add(x, b.arg(DType::F32, i.into()))));
        }),
    ]
}

fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    for count in [1, 8] {
        rows.push(matvec(count, 576, 192, Prologue::Norm, Epilogue::Qkv(64)));
        rows.push(matvec(count, 576, 1536, Prologue::Norm, Epilogue::GateUp));
        rows.push(matvec(count, 1536, 576, Prologue::None, Epilogue::Residual));
        rows.push(matvec(count, 576, 49152, Prologue::Norm, Epilogue::Plain));
    }
    let sizes =
        [[512, 576, 1536], [512, 1536, 576], [512, 576, 192], [32, 576, 1536], [12, 576, 1536], [512, 2048, 2048]];
    rows.extend(sizes.map(|sizes| matmul(DType::BF16, sizes, true)));
    rows.push(matmul(DType::F32, [1024; 3], false));
    rows.extend([attention(512, 512), attention(1, 576), delta_rule(1), delta_rule(512)]);
    let formats = [Format::Q8_0, Format::Q5_0, Format::Q4_0, Format::Q4_K, Format::Q6_K];
    let grids = [Format::IQ1_M, Format::IQ2_XXS, Format::IQ2_S, Format::IQ3_XXS, Format::IQ3_S];
    let floats = [Format::MXFP4, Format::NVFP4, Format::Mxfp4Planar, Format::Fp8 { group: 128 }];
    rows.extend(
        [&formats[..], &grids, &floats, &[Format::Affine { bits: 4, group: 64 }]].concat().into_iter().flat_map(packed),
    );
    rows.extend(bodies());
    rows
}

fn random_memory(cpu: &dyn Backend, param: &Param) -> Result<Binding> {
    let element = |i: u32| Scalar::from_f64(param.dtype, -f64::from(i).sin().abs()).bits().to_le_bytes();
    let pattern: Vec<u8> = (0..4099).flat_map(|i| element(i).into_iter().take(param.dtype.size())).collect();
    let memory = cpu.allocate(param.bytes().next_multiple_of(Binding::ALIGNMENT))?.into();
    cpu.write(&memory, &pattern.repeat(param.bytes().div_ceil(pattern.len()))[..param.bytes()])?;
    Ok(memory)
}

/// The least seconds that `work` takes.
fn best(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..12).try_fold(f64::INFINITY, |best, _| {
        let start = Instant::now();
        work().map(|()| best.min(start.elapsed().as_secs_f64()))
    })
}

fn main() -> Result<()> {
    let cpu = ferrofuse_cpu::open()?;
    let wanted = std::env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default();
    println!("{}", cpu.capabilities().description);
    for Row(name, Case { kernel, .. }, operations, cold) in rows().into_iter().filter(|row| row.0.contains(&wanted)) {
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
            "{name:42} {micros:9.1} µs {:6.1} GB/s {:5.0} GFLOP/s   compile {compile:.1} µs",
            giga(bytes),
            giga(operations)
        );
    }
    Ok(())
}
