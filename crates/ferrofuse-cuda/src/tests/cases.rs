//! Cases that are large enough to reach the paths that the conformance suite's do not.

use ferrofuse_ir::DType::{BF16, F16, F32, I32, I64, U8, U32};
use ferrofuse_ir::conformance::cases::{
    Epilogue, ExpertLayer, MatvecShape, Prologue, RoutedShape, matmul_case, rms_norm, softmax,
};
use ferrofuse_ir::conformance::{Builder, Case, Fill};
use ferrofuse_ir::{Access, Anchor, BinaryOp, DType, Format, Layout, ReduceOp, Scatter, Sort, Value};

/// Wide accesses, along rows and across them, in each way of tiling.
pub fn bodies() -> Vec<Case> {
    let mut cases = vec![mixed_widths(), transposed(), interleaved(), gathered_rows()];
    let rows = [[700, 24], [40, 576], [9, 4096], [3, 16_384], [2, 128_256], [1100, 520]];
    cases.extend(rows.map(|shape| normalised(BF16, shape, [shape[1] as i64, 1])));
    let columns = [[4096, 9], [512, 1000], [8, 30_000]];
    cases.extend(columns.map(|shape| normalised(F32, shape, [1, shape[0] as i64])));
    cases
}

/// Values and indices that come out of many rounds of mixing, as random ones do, stored and followed in each way.
pub fn hashes() -> Vec<Case> {
    let stored = |(dtype, length)| {
        let b = Builder::over(&[length], 0);
        b.emit(b.cast(dtype, hash(&b, &[1], 256)));
        b.map(format!("{length} hashes as {dtype}"))
    };
    let gathered = |(dtype, index, rows, width)| {
        let b = Builder::over(&[rows, width], 1);
        let row = Access::strided(b.input(dtype, 16 * width, Fill::random()), 0, &[0, 1]);
        let elements = b.load(row.indexed(b.cast(index, hash(&b, &[1, 0], 16)), width as i64, 16));
        b.emit_rows(b.reduce(ReduceOp::Max, b.cast(F32, elements)));
        b.map(format!("{rows} rows of {width} {dtype}, gathered by an {index} hash"))
    };
    let put = |(dtype, width)| {
        let b = Builder::over(&[width], 0);
        let row = Access::strided(b.input(dtype, 16 * width, Fill::random()), 0, &[1]);
        b.store(row.indexed(hash(&b, &[0], 16), width as i64, 16), b.read(dtype, Fill::random()));
        b.map(format!("a row of {width} {dtype}, put by a hash"))
    };
    let mut cases = Vec::from([(BF16, 64), (F16, 16_385), (BF16, 16_384)].map(stored));
    cases.extend([(BF16, I32, 8, 1024), (F32, I64, 8, 1024), (BF16, I32, 64, 1024), (F32, I64, 64, 256)].map(gathered));
    cases.extend([(BF16, 64), (F32, 16_384)].map(put));
    cases
}

/// A number below `limit`, a power of two, from 20 rounds like Threefry's over an index with these strides.
fn hash(b: &Builder, strides: &[i64], limit: u32) -> Value {
    let word = |value: u32| b.constant(U32, value.into());
    let mix = |(sum, mixed), round: u32| {
        let (left, right) = (word(5 + round), word(27 - round));
        let rotated =
            b.binary(BinaryOp::Or, b.binary(BinaryOp::Shl, mixed, left), b.binary(BinaryOp::Shr, mixed, right));
        let sum = b.add(sum, mixed);
        (sum, b.binary(BinaryOp::Xor, rotated, sum))
    };
    let key = b.view(U32, 0, &vec![0; strides.len()], Fill::random());
    let (_, mixed) = (0..20).fold((key, b.cast(U32, b.index(I32, 1, strides))), mix);
    b.cast(I32, b.binary(BinaryOp::And, mixed, word(limit - 1)))
}

fn normalised(dtype: DType, shape: [usize; 2], strides: [i64; 2]) -> Case {
    let b = Builder::over(&shape, 1);
    let x = b.view(dtype, 0, &strides, Fill::random());
    b.emit(softmax(&b, x));
    b.emit(rms_norm(&b, x, b.view(dtype, 0, &[0, 1], Fill::random()), shape[1]));
    b.emit_rows(b.reduce(ReduceOp::Sum, b.index(I32, 0, &[3, 1])));
    b.map(format!("softmax and norm of {shape:?} with strides {strides:?}"))
}

fn mixed_widths() -> Case {
    let b = Builder::over(&[7, 33, 48], 0);
    let bytes = b.cast(F32, b.read(U8, Fill::random()));
    let shifted = b.cast(F32, b.view(F16, 1, &[48, 336, 1], Fill::random()));
    let sum = b.add(b.mul(bytes, b.view(F32, 0, &[0, 1, 0], Fill::random())), shifted);
    b.emit(b.cast(BF16, sum));
    b.emit(b.binary(BinaryOp::Lt, sum, b.view(F32, 47, &[0, 0, -1], Fill::random())));
    b.map("vectors of several widths, some misaligned")
}

fn transposed() -> Case {
    let b = Builder::over(&[96, 3, 64], 0);
    b.emit(b.add(b.view(BF16, 0, &[1, 6144, 96], Fill::random()), b.read(BF16, Fill::random())));
    b.emit(b.index(I32, 5, &[1000, -7, 1]));
    b.map("a tiled transposition")
}

fn interleaved() -> Case {
    let b = Builder::over(&[41, 256], 0);
    let (taps, pairs) = (b.input(BF16, 256 * 4, Fill::random()), b.input(F32, 41 * 512 + 1, Fill::random()));
    [3, 0, 1].into_iter().for_each(|tap| b.emit(b.load(Access::strided(taps, tap, &[0, 4]))));
    [1, 2].into_iter().for_each(|first| b.emit(b.load(Access::strided(pairs, first, &[512, 2]))));
    b.emit(b.view(U8, 1, &[512, 2], Fill::random()));
    b.map("every second and every fourth element")
}

fn gathered_rows() -> Case {
    let b = Builder::over(&[50, 576], 0);
    let from = b.view(I64, 0, &[1, 0], Fill::uniform(-3.0, 33.0));
    let row = b.load(Access::strided(b.input(BF16, 30 * 576, Fill::random()), 0, &[0, 1]).indexed(from, 576, 30));
    let to = b.index(I32, 45, &[-1, 0]);
    b.store(Access::strided(b.output(BF16, 40 * 576), 0, &[0, 1]).indexed(to, 576, 40), row);
    b.map("whole rows by index")
}

/// Many channels a block, many K slices, inputs that do not fit in shared memory, tensor cores and packed weights.
pub fn matvecs() -> Vec<Case> {
    let shapes = [
        (BF16, [1, 576, 9000], Prologue::Norm, Epilogue::Plain),
        (BF16, [1, 64, 70_000], Prologue::None, Epilogue::GateUp),
        (BF16, [1, 4096, 512], Prologue::Norm, Epilogue::Qkv(128)),
        (BF16, [1, 14_336, 300], Prologue::None, Epilogue::Residual),
        (F16, [1, 4096, 300], Prologue::HeadNorm(32), Epilogue::Bias),
        (F32, [1, 50_000, 20], Prologue::Norm, Epilogue::Plain),
        (F32, [11, 512, 300], Prologue::Norm, Epilogue::GateUp),
        (BF16, [3, 1000, 2000], Prologue::None, Epilogue::Interleaved),
        (F16, [19, 576, 192], Prologue::Norm, Epilogue::Qkv(64)),
        (BF16, [32, 72, 5000], Prologue::Gate, Epilogue::GateUp),
        (BF16, [40, 2048, 100], Prologue::None, Epilogue::Residual),
    ];
    let shaped = |(dtype, [rows, depth, width], prologue, epilogue): (_, [usize; 3], _, _)| MatvecShape {
        dtype,
        rows,
        depth,
        width,
        padding: 0,
        prologue,
        epilogue,
    };
    let mut cases = Vec::from(shapes.map(|shape| shaped(shape).case()));
    let deep = shaped((BF16, [1, 4864, 2500], Prologue::Norm, Epilogue::GateUp));
    let wide = shaped((F32, [3, 256, 30_000], Prologue::None, Epilogue::Plain));
    let affine = Some(Format::Affine { bits: 4, group: 64 });
    cases.extend([deep.packed_case(&[affine, Some(Format::Q6_K)]), wide.packed_case(&[Some(Format::Q4_K)])]);

    let (q4_k, q6_k) = (Some(Format::Q4_K), Some(Format::Q6_K));
    let packed = [
        ((BF16, [1, 2048, 512], Prologue::StoredNorm, Epilogue::HeadNorms(128)), [q4_k, None, q6_k]),
        ((BF16, [6, 5120, 300], Prologue::None, Epilogue::Residual), [q6_k; 3]),
        ((BF16, [12, 1024, 256], Prologue::Norm, Epilogue::Qkv(128)), [q4_k, q4_k, q6_k]),
        ((F16, [30, 1280, 200], Prologue::None, Epilogue::GateUp), [q4_k, None, None]),
        ((BF16, [130, 1056, 136], Prologue::Norm, Epilogue::GateUp), [Some(Format::Q8_0), Some(Format::MXFP4), None]),
    ];
    cases.push(shaped((BF16, [4, 1024, 3000], Prologue::Norm, Epilogue::GateUp)).transposed_case());
    cases.push(shaped((BF16, [1, 5120, 9000], Prologue::Norm, Epilogue::GateUp)).packed_case(&[q4_k]));
    cases.push(shaped((BF16, [4, 5120, 9000], Prologue::Norm, Epilogue::Plain)).packed_case(&[q6_k]));
    cases.extend(packed.map(|(shape, formats)| shaped(shape).packed_case(&formats)));
    for (dtype, tokens, format) in
        [(BF16, 1, q6_k), (BF16, 4, None), (BF16, 14, q4_k), (BF16, 40, q6_k), (F16, 300, q4_k)]
    {
        let shape = |layer| RoutedShape { dtype, format, tokens, experts: [8, 128], depth: 512, width: 72, layer };
        cases.extend([ExpertLayer::GateUp, ExpertLayer::Down].map(|layer| shape(layer).case()));
    }
    cases
}

/// Products in `f32` that are deep enough to be taken in parts, in each way that they can run.
pub fn deep_products() -> Vec<Case> {
    let (dense, transposed) = (Layout::contiguous, |rows, columns| Layout::contiguous(&[columns, rows]).select([1, 0]));
    vec![
        matmul_case(F32, &dense(&[2, 40_000]), &transposed(40_000, 3), false),
        matmul_case(F32, &dense(&[40, 3072]), &transposed(3072, 9), false),
        matmul_case(F32, &transposed(5, 2100), &dense(&[2100, 70]), false),
        matmul_case(F32, &dense(&[3, 4, 1500]), &dense(&[3, 1500, 6]), false),
        matmul_case(F32, &dense(&[2, 9, 1500]), &dense(&[3, 1500, 6]), true),
        matmul_case(F32, &dense(&[2, 1, 40_001]), &dense(&[3, 2, 40_001]).select([0, 2, 1]), true),
        matmul_case(F32, &dense(&[2, 1, 40_000]), &dense(&[3, 2, 40_000]).select([0, 2, 1]), true),
    ]
}

/// Sorts with several rounds of merging, a scatter whose lines share their indices, a batch with too many strides,
/// and many rows that choose among few matrices.
pub fn others() -> Vec<Case> {
    let sort = |dtype, [rows, length]: [usize; 2]| {
        let b = Builder::default();
        let op = Sort { input: b.dense(dtype, &[rows, length], Fill::random()), order: b.output(I32, rows * length) };
        b.finish(format!("{rows} rows of {length} {dtype}"), Anchor::Sort(Box::new(op)))
    };
    let b = Builder::default();
    let op = Scatter {
        combine: Some(ReduceOp::Sum),
        indices: b.tensor(I32, Layout::strided(&[2, 1500, 24], &[1500, 1, 0], 0), Fill::uniform(-5.0, 105.0)),
        updates: b.dense(F32, &[2, 1500, 24], Fill::random()),
        target: b.input(F32, 2 * 100 * 24, Fill::random()),
        extent: 100,
    };
    let scatter = b.finish("rows added by index", Anchor::Scatter(Box::new(op)));
    let lhs = Layout::contiguous(&[70, 70, 3, 8]).select([1, 0, 2, 3]);
    let batch = matmul_case(F32, &lhs, &Layout::contiguous(&[70, 70, 8, 5]), false);
    let chosen = |dtype, lhs: Layout, [choices, k, n]: [usize; 3]| {
        matmul_case(dtype, &lhs, &Layout::contiguous(&[choices, n, k]).select([0, 2, 1]), true)
    };
    let experts = chosen(BF16, Layout::strided(&[70, 4, 1, 328], &[328, 0, 328, 1], 0), [6, 328, 150]);
    let tall = chosen(F16, Layout::contiguous(&[5, 37, 40]), [3, 40, 33]);
    vec![sort(F32, [1, 270_001]), sort(I64, [3, 17_000]), scatter, batch, experts, tall]
}
