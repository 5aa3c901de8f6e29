//! The plain paths, with optional features switched off.

use ferrofuse_ir::conformance::cases::{self, Area, AttentionShape, DeltaRuleShape};
use ferrofuse_ir::conformance::{Builder, Fill, check, check_area};
use ferrofuse_ir::{BackendError, DType};

use crate::open;

fn check_areas(settings: &str, areas: &[Area]) {
    let backend = open(settings);
    areas.iter().for_each(|&area| check_area(&*backend, area));
}

#[test]
#[ignore = "needs an adapter"]
fn teams_combine_without_subgroups() {
    check_areas("no-subgroups", &[cases::rows, cases::matvec]);
    let attention = |queries| AttentionShape::paged(DType::BF16, queries, 16, &[1300, 40]).case();
    check(&*open("no-subgroups"), &[attention(1), attention(20), DeltaRuleShape::new(DType::F32, 20).case()]);
}

#[test]
#[ignore = "needs an adapter"]
fn halves_share_words_without_16_bit_stores() {
    check_areas("plain", &[cases::maps, cases::indirect, cases::matmul, cases::scatter]);
}

#[test]
#[ignore = "needs an adapter"]
fn a_type_that_the_adapter_lacks_is_named() {
    for (settings, dtype) in [("no-f64", DType::F64), ("no-i64", DType::U64), ("no-i64", DType::F64)] {
        let (backend, b) = (open(settings), Builder::over(&[4], 0));
        assert!(!backend.capabilities().dtypes.contains(&dtype));
        b.emit(b.cast(DType::F32, b.cast(dtype, b.read(DType::F32, Fill::random()))));
        let error = backend.compile(&[&b.map("").kernel]).unwrap_err();
        assert!(matches!(&error, BackendError::Unsupported(text) if text.contains(&format!("no {dtype}"))), "{error}");
    }
}
