//! The interpreter gives results that can be worked out on paper.

use std::f64::consts::LN_2;

use ferrofuse_ir::DType::{Bool, F32, I32};
use ferrofuse_ir::conformance::{Builder, Case, Fill, cases, reference};
use ferrofuse_ir::{
    Access, Anchor, Attention, DType, DeltaRule, Layout, Matmul, Product, ReduceOp, Scalar, Scan, Scatter, ScoreBody,
    ScoreExpr, Sort, Tensor, Value, Weight,
};

const NAN: f64 = f64::NAN;

fn given(b: &Builder, dtype: DType, shape: &[usize], values: &[f64]) -> Tensor {
    b.dense(dtype, shape, Fill::cycle(values))
}

/// Asserts the contents of the last bound parameters.
#[track_caller]
fn assert_results(case: Case, expected: &[&[f64]]) {
    let params = reference(&case).unwrap();
    for (found, expected) in params[params.len() - expected.len()..].iter().zip(expected) {
        let close = found.iter().zip(*expected).all(|(found, expected)| (found.to_f64() - expected).abs() < 1e-6);
        assert!(close && found.len() == expected.len(), "{found:?} instead of {expected:?} from {}", case.kernel);
    }
}

#[test]
fn rows_reduce_apart() {
    let b = Builder::over(&[2, 2], 1);
    let x = b.view(F32, 0, &[1, 2], Fill::cycle([0.0, 5.0, 3f64.ln(), 5.0]));
    b.emit(cases::softmax(&b, x));
    b.emit_rows(b.reduce(ReduceOp::Sum, b.index(I32, 1, &[10, 1])));
    assert_results(b.map(""), &[&[0.25, 0.75, 0.5, 0.5], &[3.0, 23.0]]);
}

#[test]
fn indirect_loads_clamp_and_stores_drop() {
    let b = Builder::over(&[3], 0);
    let index = b.read(I32, Fill::cycle([-1.0, 1.0, 3.0]));
    let table = b.input(F32, 3, Fill::cycle([10.0, 20.0, 30.0]));
    let value = b.load(Access::strided(table, 0, &[0]).indexed(index, 1, 3));
    b.emit(value);
    b.store(Access::strided(b.input(F32, 3, Fill::cycle([0.0])), 0, &[0]).indexed(index, 1, 3), value);
    assert_results(b.map(""), &[&[10.0, 20.0, 30.0], &[0.0, 20.0, 0.0]]);
}

#[test]
fn matmul_follows_strides_and_choices() {
    let b = Builder::default();
    let column_major = Layout::strided(&[2, 2, 2], &[4, 1, 2], 0);
    let op = Matmul {
        lhs: given(&b, F32, &[2, 2, 2], &[1.0, 2.0, 3.0, 4.0]),
        rhs: b.tensor(F32, column_major, Fill::cycle([1.0, 0.0, 0.0, 1.0, 5.0, 7.0, 6.0, 8.0])),
        routing: Some(given(&b, I32, &[2], &[9.0, 0.0])),
        out: b.output(F32, 8),
    };
    assert_results(
        b.finish("", Anchor::Product(Box::new(op.into()))),
        &[&[19.0, 22.0, 43.0, 50.0, 1.0, 2.0, 3.0, 4.0]],
    );
}

#[test]
fn a_product_runs_its_stages_in_order() {
    let b = Builder::over(&[2], 0);
    let input = Tensor { param: b.local(F32, 2), layout: Layout::contiguous(&[1, 2]) };
    b.store(b.own(input.param), b.mul(b.read(F32, Fill::cycle([1.0, 2.0])), b.arg(F32, 10.0)));
    let prologue = Some(b.end());
    let weight = Weight::dense(given(&b, F32, &[3, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]), b.local(F32, 3));
    b.begin(&[1, 3], 0);
    b.emit(b.add(b.load(b.own(weight.result)), b.constant(F32, 1.0)));
    let op =
        Product { convolution: None, prologue, input, routing: None, weights: vec![weight], epilogues: vec![b.end()] };
    assert_results(b.finish("", Anchor::Product(Box::new(op))), &[&[51.0, 111.0, 171.0]]);
}

/// Four queries over three keys in swapped pages, whose weights are 1, 2 and 4 and whose values are 7, 14 and 21.
fn attention(change: impl FnOnce(&Builder, &mut Attention)) -> Case {
    let b = Builder::default();
    let mut op = Attention {
        q: given(&b, F32, &[1, 1, 4, 1], &[2.0]),
        k: given(&b, F32, &[2, 1, 2, 1], &[2.0 * LN_2, NAN, 0.0, LN_2]),
        v: given(&b, F32, &[2, 1, 2, 1], &[21.0, NAN, 7.0, 14.0]),
        page_table: Some(given(&b, I32, &[1, 2], &[1.0, 0.0])),
        lengths: Some(given(&b, I32, &[1], &[3.0])),
        scales: None,
        mask: None,
        score: None,
        tables: Vec::new(),
        sinks: None,
        causal: false,
        window: None,
        scale: Scalar::from_f64(F32, 0.5),
        out: 0,
        log_sum_exp: None,
    };
    change(&b, &mut op);
    op.out = b.output(F32, op.q.layout.size());
    b.finish("", Anchor::Attention(Box::new(op)))
}

#[test]
fn attention_sees_the_right_keys() {
    assert_results(attention(|_, _| ()), &[&[17.0; 4]]);
    assert_results(attention(|_, op| op.causal = true), &[&[0.0, 7.0, 35.0 / 3.0, 17.0]]);
    assert_results(attention(|_, op| (op.causal, op.window) = (true, Some(1))), &[&[0.0, 7.0, 14.0, 21.0]]);
    let mask = |dtype, values: [f64; 4]| attention(|b, op| op.mask = Some(given(b, dtype, &[1, 1, 4, 4], &values)));
    assert_results(mask(Bool, [0.0, 1.0, 0.0, 1.0]), &[&[14.0; 4]]);
    assert_results(mask(F32, [2.0 * LN_2, LN_2, 0.0, 0.0]), &[&[14.0; 4]]);
    assert_results(mask(F32, [f64::NEG_INFINITY; 4]), &[&[0.0; 4]]);
}

#[test]
fn attention_with_a_sink_a_score_body_and_scales() {
    let with_sink = attention(|b, op| {
        op.sinks = Some(given(b, F32, &[1, 1, 4], &[10f64.ln()]));
        op.log_sum_exp = Some(b.output(F32, 4));
    });
    assert_results(with_sink, &[&[17f64.ln(); 4], &[7.0; 4]]);

    // The score is the table's entry for the key, and the third key takes the last entry.
    let by_key = attention(|b, op| {
        let instrs = vec![(I32, ScoreExpr::KeyPosition), (F32, ScoreExpr::Lookup { table: 0, index: Value(0) })];
        op.score = Some(ScoreBody { instrs, result: Value(1) });
        op.tables = vec![given(b, F32, &[1, 1, 4, 2], &[5f64.ln(), 0.0])];
    });
    assert_results(by_key, &[&[10.0; 4]]);

    let quantized = attention(|b, op| {
        op.k = given(b, DType::I8, &[2, 1, 2, 1], &[-1.0, 0.0, 0.0, 2.0]);
        op.v = given(b, DType::I8, &[2, 1, 2, 1], &[3.0, 0.0, -1.0, 7.0]);
        let scales = [[-2.0 * LN_2, NAN, 1.0, LN_2 / 2.0], [7.0, NAN, -7.0, 2.0]];
        op.scales = Some(scales.map(|scales| given(b, F32, &[2, 1, 2], &scales)));
    });
    assert_results(quantized, &[&[17.0; 4]]);
}

#[test]
fn attention_groups_neighbouring_heads_and_writes_by_token() {
    let case = attention(|b, op| {
        op.q = given(b, F32, &[1, 4, 2, 1], &[1.0]);
        op.k = given(b, F32, &[1, 2, 1, 1], &[1.0]);
        op.v = given(b, F32, &[1, 2, 1, 1], &[5.0, 6.0]);
        (op.page_table, op.lengths) = (None, None);
    });
    assert_results(case, &[&[5.0, 5.0, 6.0, 6.0, 5.0, 5.0, 6.0, 6.0]]);
}

/// The state `[2, 4]` halves to `[1, 2]` and becomes `[3, 2]`; then, with no decay, `[3, 10]`.
#[test]
fn delta_rule_decays_and_then_corrects() {
    let b = Builder::default();
    let op = DeltaRule {
        q: given(&b, F32, &[1, 2, 1, 2], &[1.0, 1.0, 2.0, 1.0]),
        k: given(&b, F32, &[1, 2, 1, 2], &[1.0, 0.0, 0.0, 1.0]),
        v: given(&b, F32, &[1, 2, 1, 1], &[5.0, 10.0]),
        g: given(&b, F32, &[1, 2, 1], &[-LN_2, 0.0]),
        beta: given(&b, F32, &[1, 2, 1], &[0.5, 1.0]),
        normalizes: false,
        slots: None,
        states: 1,
        state: b.input(F32, 2, Fill::cycle([2.0, 4.0])),
        out: b.output(F32, 2),
    };
    assert_results(b.finish("", Anchor::DeltaRule(Box::new(op))), &[&[3.0, 10.0], &[5.0, 16.0]]);
}

#[test]
fn scan_runs_along_the_middle_axis() {
    let b = Builder::default();
    let input = given(&b, I32, &[1, 3, 2], &[1.0, 10.0, 2.0, 20.0, 3.0, 30.0]);
    let op = Scan { op: ReduceOp::Sum, input, out: b.output(I32, 6) };
    assert_results(b.finish("", Anchor::Scan(Box::new(op))), &[&[1.0, 10.0, 3.0, 30.0, 6.0, 60.0]]);
}

#[test]
fn sort_is_stable_with_nans_last() {
    let b = Builder::default();
    let op = Sort { input: given(&b, F32, &[1, 6], &[1.0, NAN, 0.0, -NAN, -0.0, -2.0]), order: b.output(I32, 6) };
    assert_results(b.finish("", Anchor::Sort(Box::new(op))), &[&[5.0, 2.0, 4.0, 0.0, 1.0, 3.0]]);
}

#[test]
fn scatter_applies_repeats_in_order() {
    for (combine, expected) in [(None, [100.0, 4.0]), (Some(ReduceOp::Sum), [100.0, 105.0])] {
        let b = Builder::default();
        let op = Scatter {
            combine,
            indices: given(&b, I32, &[1, 4, 1], &[1.0, -1.0, 2.0, 1.0]),
            updates: given(&b, F32, &[1, 4, 1], &[1.0, 2.0, 3.0, 4.0]),
            target: b.input(F32, 2, Fill::cycle([100.0])),
            extent: 2,
        };
        assert_results(b.finish("", Anchor::Scatter(Box::new(op))), &[&expected]);
    }
}

#[test]
fn a_kernel_prints_as_its_formula() {
    let b = Builder::over(&[2, 3], 1);
    b.emit_rows(b.reduce(ReduceOp::Max, b.view(F32, 2, &[3, -1], Fill::random())));
    let expected = "\
reduce(p0: f32[6], p1: f32[2])
  over [2, 3], rows of the last 1
    v0: f32 = p0[3*i0 - 1*i1 + 2]
    v1: f32 = row_max(v0)
    p1[i0] = v1";
    assert_eq!(b.map("").kernel.to_string(), expected);
}
