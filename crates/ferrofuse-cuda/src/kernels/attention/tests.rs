//! Cases that reach the corners of each attention kernel, beyond those of the conformance suite.

use ferrofuse_ir::DType::{self, BF16, F16, F32};
use ferrofuse_ir::conformance::cases::{AttentionShape, Mask, ScoreMod};
use ferrofuse_ir::conformance::{Builder, Case, Fill, check, reference};
use ferrofuse_ir::{Anchor, Attention, Binding, Kernel, Launch, Result, Scalar};

use crate::kernels::plan;
use crate::offline;
use crate::plan::{LaunchPlan, Step, Target};

fn plain(size: usize, queries: usize, keys: usize) -> AttentionShape {
    AttentionShape { sizes: [size; 2], ..AttentionShape::plain(BF16, queries, keys) }
}

fn paged(size: usize, queries: usize, page_size: usize, lengths: &[i32]) -> AttentionShape {
    AttentionShape { sizes: [size; 2], ..AttentionShape::paged(BF16, queries, page_size, lengths) }
}

fn with_type(dtype: DType, shape: AttentionShape) -> AttentionShape {
    AttentionShape { dtype, ..shape }
}

/// With a score body, sinks and the log-sum-exp.
fn with_extras(score: ScoreMod, shape: AttentionShape) -> AttentionShape {
    AttentionShape { score: Some(score), sinks: true, log_sum_exp: true, ..shape }
}

fn quantized(shape: AttentionShape) -> AttentionShape {
    AttentionShape { quantized: true, ..shape }
}

fn changed(shape: AttentionShape, change: fn(&mut Attention)) -> Case {
    let mut case = shape.case();
    if let Anchor::Attention(op) = &mut case.kernel.anchor {
        change(op);
    }
    case
}

fn general() -> Vec<Case> {
    let shapes = [
        with_type(F32, paged(256, 1, 64, &[5000, 0, 65])),
        with_type(F32, AttentionShape { window: Some(70), ..paged(40, 21, 5, &[300]) }),
        paged(64, 3, 8, &[200, 9]),
        with_type(
            F32,
            quantized(with_extras(ScoreMod::Mixed, AttentionShape { sizes: [576, 300], ..paged(64, 3, 8, &[200, 0]) })),
        ),
    ];
    let reversed = changed(plain(64, 90, 90), |op| op.scale = Scalar::from_f64(F32, -0.125));
    shapes.iter().map(AttentionShape::case).chain([reversed]).collect()
}

fn decode() -> Vec<Case> {
    let lengths: Vec<i32> = (0..63).map(|sequence| 9 * sequence).chain([4500]).collect();
    let shapes = [
        AttentionShape { heads: [9, 3], ..paged(64, 1, 64, &[129, 256, 257, 513, 1500]) },
        AttentionShape { heads: [8, 2], ..paged(128, 1, 64, &[9001]) },
        AttentionShape { heads: [4, 1], ..paged(256, 1, 64, &[20_000, 255]) },
        AttentionShape { heads: [8, 4], ..paged(16, 1, 16, &lengths) },
        with_type(F16, AttentionShape { heads: [20, 1], ..paged(128, 1, 48, &[700]) }),
        with_type(F16, AttentionShape { window: Some(600), ..paged(256, 5, 32, &[2000, 3]) }),
        AttentionShape { sizes: [40, 72], mask: Some(Mask::Additive), ..plain(64, 7, 1111) },
        quantized(AttentionShape { heads: [8, 2], ..paged(128, 1, 64, &[9001, 3]) }),
        with_type(F16, quantized(AttentionShape { sizes: [40, 72], window: Some(99), ..paged(64, 7, 16, &[300]) })),
        with_extras(ScoreMod::ByDistance(100), AttentionShape { heads: [16, 2], ..paged(64, 1, 64, &[3000, 0, 70]) }),
    ];
    shapes.iter().map(AttentionShape::case).collect()
}

fn flash_mma() -> Vec<Case> {
    let shapes = [
        AttentionShape { mask: Some(Mask::Bool), ..paged(128, 130, 16, &[200, 77]) },
        with_type(F16, AttentionShape { mask: Some(Mask::Additive), ..plain(256, 70, 100) }),
        with_type(F16, AttentionShape { sizes: [72, 40], window: Some(50), ..paged(64, 100, 48, &[290]) }),
        quantized(with_extras(ScoreMod::Mixed, paged(128, 100, 16, &[150, 0]))),
        with_type(F16, quantized(AttentionShape { sizes: [72, 40], ..plain(64, 70, 100) })),
    ];
    let broadcast = changed(plain(64, 90, 90), |op| op.k.layout.strides[1] = 0);
    shapes.iter().map(AttentionShape::case).chain([broadcast]).collect()
}

fn flash_wgmma() -> Vec<Case> {
    let of_size = |size| {
        [
            AttentionShape { heads: [2, 1], ..plain(size, 400, 640) },
            AttentionShape { heads: [2, 1], ..paged(size, 200, 64, &[777, 0, 90]) },
        ]
    };
    let shapes = [
        // More work items than a card has multiprocessors.
        AttentionShape { heads: [36, 4], ..paged(64, 130, 64, &[130, 300, 5, 129, 256]) },
        with_type(F16, AttentionShape { window: Some(200), token_major: Some(8), ..paged(128, 260, 16, &[900]) }),
        with_type(F16, AttentionShape { causal: false, ..paged(256, 70, 96, &[200]) }),
        with_extras(ScoreMod::ByDistance(70), paged(128, 150, 64, &[300, 20])),
        AttentionShape { sinks: true, log_sum_exp: true, window: Some(128), ..paged(64, 150, 64, &[300, 20]) },
    ];
    let shapes = [64, 128, 256].into_iter().flat_map(of_size).chain(shapes);
    shapes.map(|shape| shape.case()).collect()
}

fn wide() -> Vec<Case> {
    let latent = |queries, lengths: &[i32]| AttentionShape {
        heads: [20, 1],
        sizes: [576, 512],
        keys_as_values: true,
        ..paged(64, queries, 64, lengths)
    };
    let shapes = [
        latent(1, &[1500, 0, 31]),
        latent(9, &[200]),
        quantized(latent(1, &[300])),
        AttentionShape { heads: [8, 1], ..paged(512, 1, 64, &[9000]) },
        with_extras(ScoreMod::SoftCap, AttentionShape { window: Some(50), ..paged(512, 40, 16, &[130, 7]) }),
        with_type(F16, AttentionShape { sizes: [264, 40], mask: Some(Mask::Bool), ..plain(64, 20, 20) }),
        with_type(F16, quantized(AttentionShape { sizes: [64, 576], ..plain(64, 5, 333) })),
    ];
    shapes.iter().map(AttentionShape::case).collect()
}

fn kernels() -> [(&'static str, Vec<Case>); 5] {
    [
        ("attention_general", general()),
        ("attention_decode", decode()),
        ("attention_flash_mma", flash_mma()),
        ("attention_flash_wgmma", flash_wgmma()),
        ("attention_wide", wide()),
    ]
}

fn planned(case: &Case, arch: u32) -> LaunchPlan {
    plan(&case.kernel, &Target::typical(arch)).unwrap()
}

#[test]
fn each_case_gets_one_launch_of_its_kernel() {
    for (entry, cases) in kernels() {
        for case in cases {
            let plan = planned(&case, 90);
            let steps =
                plan.steps.iter().filter(|step| !matches!(step, Step::Dispatch(own) if own.entry == "attention_merge"));
            assert!(
                matches!(steps.collect::<Vec<_>>()[..], [Step::Dispatch(only)] if only.entry == entry),
                "{}",
                case.name
            );
        }
    }
}

#[test]
fn lengths_and_batch_sizes_stay_out_of_the_source() {
    let pairs = [
        (paged(128, 1, 64, &[10]), paged(128, 1, 64, &[40_000, 5, 77])),
        (paged(128, 100, 64, &[100]), paged(128, 2048, 64, &[5000, 2048])),
        (plain(64, 128, 128), plain(64, 1000, 1234)),
        (with_type(F32, plain(64, 1, 5)), with_type(F32, plain(64, 300, 999))),
    ];
    for (first, second) in pairs {
        for arch in [75, 80, 90] {
            let plans = [&first, &second].map(|shape| planned(&shape.case(), arch));
            assert!(plans[0].sources().eq(plans[1].sources()), "{first:?} on sm_{arch}");
        }
    }
}

#[test]
fn prefill_needs_no_workspace() {
    let shape = AttentionShape { heads: [16, 2], ..plain(256, 256, 4096) };
    assert_eq!([80, 90].map(|arch| planned(&shape.case(), arch).workspace), [0, 0]);
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles_with_nvrtc() {
    let numbered = |(entry, cases): (&'static str, Vec<Case>)| {
        cases.into_iter().enumerate().map(move |(number, case)| (format!("{entry} {number}"), case.kernel))
    };
    let kernels: Vec<_> = kernels().into_iter().flat_map(numbered).collect();
    offline::compile(&kernels, 90);
    for (first, arch) in [(0, 80), (1, 75)] {
        offline::compile(&kernels.iter().skip(first).step_by(3).cloned().collect::<Vec<_>>(), arch);
    }
}

/// The decode kernel looks at the lengths and the page table before the kernel that writes them has ended.
#[test]
#[ignore = "needs a CUDA device"]
fn decode_sees_what_the_kernel_before_wrote() -> Result<()> {
    let card = crate::open(0)?;
    let upload = |elements: &Vec<Scalar>| -> Result<Binding> {
        let bytes: Vec<u8> =
            elements.iter().flat_map(|x| x.bits().to_le_bytes().into_iter().take(x.dtype().size())).collect();
        let binding = card.allocate(bytes.len().next_multiple_of(Binding::ALIGNMENT))?.into();
        card.write(&binding, &bytes).map(|()| binding)
    };
    let launch = |kernel: &Kernel, bindings: Vec<Binding>| -> Result<Launch> {
        let program = card.compile(&[kernel])?.remove(0);
        let workspace = Some(card.allocate(program.workspace.max(1).next_multiple_of(Binding::ALIGNMENT))?.into());
        Ok(Launch { program, bindings, workspace })
    };
    let case = paged(64, 1, 64, &[3000, 70, 500]).case();
    let Anchor::Attention(op) = &case.kernel.anchor else { unreachable!() };
    let contents = reference(&case)?;
    let attend = launch(&case.kernel, contents.iter().map(upload).collect::<Result<_>>()?)?;
    let output = || -> Result<Vec<u8>> {
        let mut bytes = vec![0; case.kernel.params[op.out].bytes()];
        card.read(&attend.bindings[op.out], &card.fence()?, &mut bytes).map(|()| bytes)
    };
    card.launch(&attend)?;
    let settled = output()?;

    for param in op.lengths.iter().chain(&op.page_table).map(|tensor| tensor.param) {
        let builder = Builder::over(&[contents[param].len()], 0);
        builder.emit(builder.read(DType::I32, Fill::random()));
        let copy = builder.map("copy").kernel;
        let set = |to: &Vec<Scalar>| launch(&copy, vec![upload(to)?, attend.bindings[param].clone()]);
        for stale in [0.0, 1e6] {
            let spoil = set(&vec![Scalar::from_f64(DType::I32, stale); contents[param].len()])?;
            card.replay(&card.record(vec![spoil, attend.clone(), set(&contents[param])?, attend.clone()])?)?;
            assert!(output()? == settled, "parameter {param} was {stale} before");
        }
    }
    Ok(())
}

macro_rules! on_the_card {
    ($($test:ident: $cases:ident,)*) => {$(
        #[test]
        #[ignore = "needs a CUDA device"]
        fn $test() {
            check(&*crate::open(0).unwrap(), &$cases());
        }
    )*};
}

on_the_card! {
    general_matches_the_interpreter: general,
    decode_matches_the_interpreter: decode,
    flash_mma_matches_the_interpreter: flash_mma,
    flash_wgmma_matches_the_interpreter: flash_wgmma,
    wide_matches_the_interpreter: wide,
}
