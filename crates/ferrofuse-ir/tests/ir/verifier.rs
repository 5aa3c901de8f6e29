//! The verifier names each broken rule, and what it lets through stays in bounds.

use ferrofuse_ir::DType::{BF16, F32, I32};
use ferrofuse_ir::conformance::cases::{AttentionShape, Epilogue, MatvecShape, Prologue, ScoreMod, matmul_case};
use ferrofuse_ir::conformance::{Builder, Case, Fill, Rng, kernels, reference};
use ferrofuse_ir::{
    Access, Anchor, Attention, Backend, BinaryOp, Body, Expr, Interpreter, Kernel, Layout, Product, ReduceOp, Tensor,
    UnaryOp, Value,
};

#[track_caller]
fn assert_refused(kernel: &Kernel, cause: &str) {
    let message = kernel.verify().expect_err(cause).to_string();
    assert!(message.contains(cause), "`{message}` does not say `{cause}`");
}

/// Changes a valid gather, whose values are an index and an `f32`.
#[track_caller]
fn body_refused(cause: &str, change: impl FnOnce(&mut Body)) {
    let b = Builder::over(&[4, 3], 0);
    let index = b.view(I32, 0, &[1, 0], Fill::random());
    b.emit(b.load(Access::strided(b.input(F32, 15, Fill::random()), 0, &[0, 1]).indexed(index, 3, 5)));
    let mut body = b.end();
    change(&mut body);
    assert_refused(&b.finish("", Anchor::Map(body)).kernel, cause);
}

fn gather(body: &mut Body) -> &mut Access {
    body.accesses_mut().nth(1).unwrap()
}

#[test]
fn bodies_stay_in_bounds() {
    body_refused("positions 1..=15 leave p1", |body| gather(body).at.offset = 1);
    body_refused("positions -2..=12 leave p1", |body| gather(body).at.strides[1] = -1);
    body_refused("leave p1", |body| gather(body).indirect[0].extent = 6);
    body_refused("no valid index", |body| gather(body).indirect[0].extent = 0);
    body_refused("overflows", |body| gather(body).indirect[0].stride = 1 << 62);
    body_refused("no parameter p9", |body| gather(body).param = 9);
    body_refused("3 strides for 2 axes", |body| gather(body).at.strides.push(0));
    body_refused("empty", |body| body.dims[0] = 0);
    body_refused("too large", |body| body.dims[0] = usize::MAX);
    body_refused("33 axes", |body| body.dims.resize(33, 1));
}

#[test]
fn bodies_are_typed_and_ordered() {
    let (index, float) = (Value(0), Value(1));
    let appended = [
        ("v2 is used before", Expr::Cast(Value(2))),
        ("mixes i32 and f32", Expr::Binary(BinaryOp::Add, index, float)),
        ("not defined for i32", Expr::Unary(UnaryOp::Exp, index)),
        ("gives bool instead of bf16", Expr::Binary(BinaryOp::Lt, float, float)),
        ("not a bool", Expr::Select(index, float, float)),
        ("cannot be read as bf16", Expr::Bitcast(float)),
        ("row axes exactly when", Expr::Reduce(ReduceOp::Sum, float)),
    ];
    for (cause, expr) in appended {
        body_refused(cause, |body| _ = body.push(BF16, expr));
    }
    body_refused("writes i32 to a parameter of f32", |body| body.stores[0].value = index);
    body_refused("several points write one element", |body| body.stores[0].to.at.strides[1] = 0);
}

#[test]
fn fused_products_keep_their_contract() {
    let (prologue, epilogue) = (Prologue::Norm, Epilogue::GateUp);
    let shape = MatvecShape { dtype: F32, rows: 2, depth: 8, width: 6, padding: 0, prologue, epilogue };
    let refused = |cause, change: fn(&mut Product)| {
        let mut kernel = shape.case().kernel;
        let Anchor::Product(op) = &mut kernel.anchor else { panic!("not a product") };
        change(op);
        assert_refused(&kernel, cause);
    };
    refused("local exactly with a prologue", |op| op.prologue = None);
    refused("does not fill", |op| op.prologue.as_mut().unwrap().dims[0] = 1);
    refused("of its own", |op| op.weights[1].result = op.weights[0].result);
    refused("neither row-major nor column-major", |op| op.weights[0].matrix.layout.strides[1] = 0);
    refused("first axis", |op| op.epilogues[0].dims[0] = 1);
    refused("first stride", |op| op.epilogues[0].affines_mut().next().unwrap().strides[0] = 0);
    refused("column twice", |op| op.epilogues.push(op.epilogues[0].clone()));
}

#[test]
fn anchors_check_their_operands() {
    let refused = |cause, change: fn(&mut Attention)| {
        let shape = AttentionShape { score: Some(ScoreMod::Mixed), ..AttentionShape::paged(F32, 2, 16, &[20]) };
        let mut kernel = shape.case().kernel;
        let Anchor::Attention(op) = &mut kernel.anchor else { panic!("not attention") };
        change(op);
        assert_refused(&kernel, cause);
    };
    refused("do not divide", |op| op.q.layout.shape[1] = 3);
    refused("need a page table", |op| op.page_table = None);
    refused("instead of i32", |op| op.lengths.as_mut().unwrap().param = op.q.param);
    refused("also an input", |op| op.out = op.q.param);
    refused("instead of i8", |op| op.scales = Some([op.k.clone(), op.v.clone()]));
    refused("no table 1", |op| op.tables.truncate(1));
    refused("gives bool instead of f32", |op| op.tables.reverse());
    refused("the result is not an f32", |op| op.score.as_mut().unwrap().result.0 = 1);

    let (square, spread) = (Layout::contiguous(&[3, 3]), Layout::strided(&[3, 3], &[6, 2], 0));
    assert_refused(&matmul_case(F32, &spread, &square, false).kernel, "neither row-major nor column-major");
    assert_refused(&matmul_case(F32, &square, &Layout::contiguous(&[4, 3]), false).kernel, "a matrix is f32 [3, 4]");
    assert_refused(&matmul_case(I32, &square, &square, false).kernel, "operands are i32");
}

fn tensors_mut(anchor: &mut Anchor) -> Vec<&mut Tensor> {
    match anchor {
        Anchor::Map(_) => Vec::new(),
        Anchor::Product(op) => {
            let weights = op.weights.iter_mut().flat_map(|weight| {
                [&mut weight.matrix]
                    .into_iter()
                    .chain(weight.packing.iter_mut().flat_map(|packing| &mut packing.scales_and_biases))
            });
            weights.chain([&mut op.input]).chain(&mut op.routing).collect()
        }
        Anchor::Attention(op) => op.tensors_mut().collect(),
        Anchor::DeltaRule(op) => vec![&mut op.q, &mut op.k, &mut op.v, &mut op.g, &mut op.beta],
        Anchor::Scan(op) => vec![&mut op.input],
        Anchor::Sort(op) => vec![&mut op.input],
        Anchor::Scatter(op) => vec![&mut op.indices, &mut op.updates],
    }
}

/// Changes a few of a kernel's numbers, to a neighbour or to an extreme.
fn damage(kernel: &mut Kernel, rng: &mut Rng) {
    let mut changed = |old: i64| match rng.bits() % 100 {
        0..3 => old.wrapping_add(1),
        3..6 => old.wrapping_sub(1),
        6 => [0, i64::MAX, i64::MIN, -1][rng.bits() as usize % 4],
        _ => old,
    };
    kernel.anchor.map_params(|id| changed(id as i64) as usize);
    let mut numbers: Vec<&mut i64> = Vec::new();
    match &mut kernel.anchor {
        Anchor::Map(body) => {
            body.instrs.iter_mut().for_each(|instr| instr.expr.map_operands(|x| Value(changed(x.0.into()) as u32)));
            numbers.extend(body.affines_mut().flat_map(|at| at.strides.iter_mut().chain([&mut at.offset])));
        }
        anchor => {
            for Tensor { layout, .. } in tensors_mut(anchor) {
                layout.shape.iter_mut().for_each(|size| *size = changed(*size as i64) as usize);
                numbers.extend(layout.strides.iter_mut().chain([&mut layout.offset]));
            }
        }
    }
    numbers.into_iter().for_each(|number| *number = changed(*number));
}

/// The interpreter checks every index, so it would panic on an access that the verifier missed.
#[test]
fn damaged_kernels_are_refused_or_harmless() {
    let (mut rng, mut refused, mut harmless) = (Rng(0), 0, 0);
    for original in kernels(Interpreter::new().capabilities()) {
        let small = original.params.iter().all(|param| param.len < 10_000);
        for _ in 0..40 {
            let mut kernel = original.clone();
            damage(&mut kernel, &mut rng);
            if kernel.verify().is_err() {
                refused += 1;
            } else if small && kernel != original {
                reference(&Case::from(kernel)).unwrap();
                harmless += 1;
            }
        }
    }
    assert!(refused > 1000 && harmless > 100, "{refused} refused and {harmless} harmless");
}
