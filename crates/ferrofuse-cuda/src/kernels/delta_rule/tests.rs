//! Cases that reach the corners of the delta rule's kernels, beyond those of the conformance suite.

use ferrofuse_ir::DType::{BF16, F16, F32};
use ferrofuse_ir::conformance::cases::DeltaRuleShape;
use ferrofuse_ir::conformance::{Case, Fill, check};
use ferrofuse_ir::{Anchor, DeltaRuleSizes};

use crate::kernels::plan;
use crate::offline;
use crate::plan::Target;

fn recurrent() -> Vec<Case> {
    let shapes = [
        DeltaRuleShape { batch: 5, heads: [2, 4], ..DeltaRuleShape::new(BF16, 1) },
        DeltaRuleShape { batch: 5, heads: [2, 4], normalizes: true, ..DeltaRuleShape::new(BF16, 1) },
        DeltaRuleShape { sizes: [40, 72], normalizes: true, ..DeltaRuleShape::new(F16, 20) },
        DeltaRuleShape { sizes: [250, 36], ..DeltaRuleShape::new(F16, 40) },
        DeltaRuleShape { sizes: [24, 255], ..DeltaRuleShape::new(F32, 70) },
    ];
    shapes.iter().map(DeltaRuleShape::case).collect()
}

fn chunked() -> Vec<Case> {
    let shapes = [
        DeltaRuleShape::new(BF16, 1281),
        DeltaRuleShape { batch: 2, heads: [2, 6], sliced: true, ..DeltaRuleShape::new(F16, 130) },
        DeltaRuleShape { sizes: [256, 256], ..DeltaRuleShape::new(BF16, 300) },
        DeltaRuleShape { sizes: [40, 72], ..DeltaRuleShape::new(F16, 64) },
        DeltaRuleShape { sizes: [32, 16], decay: [1e-3, 1.0], ..DeltaRuleShape::new(BF16, 200) },
    ];
    shapes.iter().map(DeltaRuleShape::case).chain([forgetful()]).collect()
}

/// Some tokens wipe the state, between others that keep it.
fn forgetful() -> Case {
    let mut case = DeltaRuleShape::new(BF16, 150).case();
    if let Anchor::DeltaRule(op) = &case.kernel.anchor {
        case.fills[op.g.param] = Fill::cycle([0.0, -0.01, f64::NEG_INFINITY, -0.1, 0.0, -1e30, -0.02]);
    }
    case
}

#[test]
fn the_workspace_is_the_public_scratch_plan() {
    let shape = DeltaRuleShape { batch: 3, heads: [2, 6], sizes: [64, 32], ..DeltaRuleShape::new(F16, 1281) };
    let public = DeltaRuleSizes::new(3, 1281).heads(2, 6).head_sizes(64, 32).dtype(F16).scratch_plan().unwrap();
    for arch in [75, 80, 90] {
        assert_eq!(plan(&shape.case().kernel, &Target::typical(arch)).unwrap().workspace, public.total_bytes);
    }
}

#[test]
fn each_case_gets_its_form() {
    for (cases, launches) in [(recurrent(), 1), (chunked(), 2)] {
        for case in cases {
            assert_eq!(plan(&case.kernel, &Target::typical(90)).unwrap().steps.len(), launches, "{}", case.name);
        }
    }
}

#[test]
fn lengths_and_batch_sizes_stay_out_of_the_source() {
    for dtype in [F32, BF16] {
        let shapes = [DeltaRuleShape::new(dtype, 64), DeltaRuleShape { batch: 3, ..DeltaRuleShape::new(dtype, 999) }];
        let plans = shapes.map(|shape| plan(&shape.case().kernel, &Target::typical(90)).unwrap());
        assert!(plans[0].sources().eq(plans[1].sources()));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles_with_nvrtc() {
    let cases = recurrent().into_iter().chain(chunked()).enumerate();
    let kernels: Vec<_> = cases.map(|(number, case)| (format!("delta_rule {number}"), case.kernel)).collect();
    [90, 80, 75].into_iter().for_each(|arch| offline::compile(&kernels, arch));
}

#[test]
#[ignore = "needs a CUDA device"]
fn recurrent_matches_the_interpreter() {
    check(&*crate::open(0).unwrap(), &recurrent());
}

#[test]
#[ignore = "needs a CUDA device"]
fn chunked_matches_the_interpreter() {
    check(&*crate::open(0).unwrap(), &chunked());
}
