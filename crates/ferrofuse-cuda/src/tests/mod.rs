//! The conformance suite on a card, and its kernels through NVRTC where there is none.

mod cases;

use std::sync::Arc;

use ferrofuse_ir::conformance::{self, Builder, Case, Fill, check};
use ferrofuse_ir::{Access, Anchor, Backend, BinaryOp, Binding, DType, Kernel, Launch, ReduceOp};

use crate::plan::{Step, Target};
use crate::{kernels, offline};

fn open() -> Arc<dyn Backend> {
    crate::open(0).unwrap()
}

ferrofuse_ir::conformance_tests!(
    #[ignore = "needs a CUDA device"]
    open
);

#[test]
#[ignore = "needs a CUDA device"]
fn large_bodies() {
    check(&*open(), &cases::bodies());
}

#[test]
#[ignore = "needs a CUDA device"]
fn hashes() {
    check(&*open(), &cases::hashes());
}

#[test]
#[ignore = "needs a CUDA device"]
fn large_matvecs() {
    check(&*open(), &cases::matvecs());
}

#[test]
#[ignore = "needs a CUDA device"]
fn deep_products() {
    check(&*open(), &cases::deep_products());
}

#[test]
#[ignore = "needs a CUDA device"]
fn large_sorts_and_batches() {
    check(&*open(), &cases::others());
}

#[test]
#[ignore = "needs a CUDA device"]
fn positions_past_32_bits() {
    const LEN: usize = (1 << 32) + 48;
    let b = Builder::over(&[LEN], 0);
    b.emit(b.cast(DType::U8, b.binary(BinaryOp::Shr, b.index(DType::I64, 0, &[1]), b.constant(DType::I64, 26.0))));
    let backend = open();
    let memory = backend.allocate(LEN.next_multiple_of(Binding::ALIGNMENT)).unwrap();
    let program = backend.compile(&[&b.map("positions").kernel]).unwrap().remove(0);
    backend.launch(&Launch { program, bindings: vec![memory.clone().into()], workspace: None }).unwrap();
    let fence = backend.fence().unwrap();
    for offset in [0, (1 << 31) - 1, 1 << 31, LEN - 1] {
        let mut byte = [0];
        backend.read(&Binding { memory: memory.clone(), offset }, &fence, &mut byte).unwrap();
        assert_eq!(usize::from(byte[0]), offset >> 26);
    }
}

#[test]
#[ignore = "needs a CUDA device"]
fn a_write_larger_than_the_staging_buffers_arrives_whole() {
    let backend = open();
    let bytes: Vec<u8> = (0..70_000_128u32).map(|at| (at % 251) as u8).collect();
    let binding = Binding::from(backend.allocate(bytes.len()).unwrap());
    backend.write(&binding, &bytes).unwrap();
    let mut back = vec![0; bytes.len()];
    backend.read(&binding, &backend.fence().unwrap(), &mut back).unwrap();
    assert!(back == bytes);
}

fn sources(kernel: &Kernel) -> Vec<String> {
    kernels::plan(kernel, &Target::typical(90)).unwrap().sources().map(String::from).collect()
}

#[test]
fn lengths_offsets_and_scalars_stay_out_of_the_source() {
    let kernel = |tokens: usize| {
        let b = Builder::over(&[8, tokens, 64], 1);
        let x = b.view(DType::BF16, 64 * tokens as i64, &[64, 512, 1], Fill::random());
        let scaled = b.mul(b.cast(DType::F32, x), b.arg(DType::F32, tokens as f64));
        let slot = b.index(DType::I32, tokens as i64, &[0, 1, 0]);
        let to = Access::strided(b.output(DType::F32, 16 * tokens), 0, &[2 * tokens as i64, 0, 0]);
        b.store(to.indexed(slot, 1, 2 * tokens), b.reduce(ReduceOp::Sum, scaled));
        b.map("lengths").kernel
    };
    // A thread takes more elements of a large body than of a medium one.
    for [first, others @ ..] in [[17, 18, 101, 256], [257, 300, 2048, 5999]] {
        others.into_iter().for_each(|tokens| assert_eq!(sources(&kernel(tokens)), sources(&kernel(first))));
    }
}

/// The kernels of the suite and of our own cases, but for those whose modules compile their own.
fn suite() -> Vec<(String, Kernel)> {
    let own = [cases::bodies(), cases::matvecs(), cases::deep_products(), cases::others()]
        .into_iter()
        .flatten()
        .map(|case: Case| case.kernel);
    let mut all: Vec<_> = conformance::kernels(&kernels::capabilities(String::new(), 1 << 36, &Target::typical(90)));
    all.extend(own);
    all.retain(|kernel| !matches!(kernel.anchor, Anchor::Attention(_) | Anchor::DeltaRule(_)));
    all.into_iter().enumerate().map(|(number, kernel)| (format!("{} {number}", kernel.anchor.name()), kernel)).collect()
}

#[test]
fn products_fit_the_shared_memory_of_each_kind_of_card() {
    for target in [75, 80, 90].map(Target::typical) {
        for (name, kernel) in suite().iter().filter(|(_, kernel)| matches!(kernel.anchor, Anchor::Product(_))) {
            for step in kernels::plan(kernel, &target).unwrap().steps {
                let Step::Dispatch(dispatch) = step else { continue };
                assert!(dispatch.shared_bytes <= target.shared_bytes, "{name} takes too much on sm_{}", target.arch);
            }
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_suite() {
    offline::compile(&suite(), 90);
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_a_sample_for_each_code_path() {
    for (first, arch) in [(0, 75), (5, 80), (8, 90)] {
        offline::compile(&suite().into_iter().skip(first).step_by(11).collect::<Vec<_>>(), arch);
    }
}

/// Where this fails, it never ends.
#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_finishes_kernels_with_random_numbers() {
    let kernels: Vec<_> = cases::hashes().into_iter().map(|case| (case.name, case.kernel)).collect();
    offline::compile(&kernels, 80);
}
