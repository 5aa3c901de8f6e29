//! The pipeline cache, staged reads and large transfers.

use ferrofuse_ir::conformance::cases::{AttentionShape, matmul_case};
use ferrofuse_ir::conformance::{Builder, Case, Fill, check};
use ferrofuse_ir::{Access, BackendError, Binding, DType, Layout};

use crate::open;

/// A slice at an offset, scaled and written to a cache of some capacity.
fn scaled_slice(length: usize, offset: i64, scale: f64) -> Case {
    let b = Builder::over(&[length, 3], 0);
    let value = b.mul(b.view(DType::F32, offset, &[5, 1], Fill::random()), b.arg(DType::F32, scale));
    let (slot, cache) = (b.index(DType::I32, offset, &[1, 0]), b.input(DType::F32, 9 * length, Fill::random()));
    b.store(Access::strided(cache, 0, &[0, 1]).indexed(slot, 3, 3 * length), value);
    b.map("a scaled slice")
}

#[test]
#[ignore = "needs an adapter"]
fn offsets_scalars_and_lengths_share_a_pipeline() {
    let backend = open("");
    for length in [17, 30, 100] {
        let product = matmul_case(DType::F32, &Layout::contiguous(&[length, 16]), &Layout::contiguous(&[16, 8]), false);
        let attention = AttentionShape::plain(DType::F32, length, 30).case();
        check(&*backend, &[scaled_slice(length, length as i64 / 2, length as f64), product, attention]);
        assert_eq!(backend.compilations(), 3);
    }
}

/// Only a copy that was made at the fence can still hold the older bytes.
#[test]
#[ignore = "needs an adapter"]
fn a_prefetched_read_does_not_pass_through_later_work() {
    let backend = open("");
    let start = Binding::from(backend.allocate(256).unwrap());
    let inside = Binding { offset: 3, ..start.clone() };
    backend.write(&start, b"the first step").unwrap();
    backend.prefetch_read(&inside, 7);
    let first = backend.fence().unwrap();
    backend.write(&start, b"the later step").unwrap();
    let later = backend.fence().unwrap();

    let mut found = [0; 7];
    backend.read(&inside, &first, &mut found).unwrap();
    assert_eq!(&found, b" first ");
    backend.read(&inside, &later, &mut found).unwrap();
    assert_eq!(&found, b" later ");
}

#[test]
#[ignore = "needs an adapter"]
fn transfers_larger_than_the_staging_memory_arrive_whole() {
    let (backend, half) = (open(""), 33 << 20);
    let bytes: Vec<u8> = (0..half - 3).map(|index| (index % 251) as u8).collect();
    let memory = backend.allocate(2 * half).unwrap();
    let at = |offset| Binding { memory: memory.clone(), offset };
    backend.write(&at(0), &bytes).unwrap();
    backend.copy(&at(0), &at(half), bytes.len()).unwrap();
    let mut found = vec![0; bytes.len() - 1];
    backend.read(&at(half + 1), &backend.fence().unwrap(), &mut found).unwrap();
    assert!(found == bytes[1..]);
}

#[test]
#[ignore = "needs an adapter"]
fn adapters_come_with_their_limits_and_hardware_first() {
    let adapters = ferrofuse_wgpu::adapters().unwrap();
    assert!(adapters.is_sorted_by_key(|adapter| adapter.software));
    assert_eq!(adapters[0].description, open("").capabilities().description);
    assert!(open("binding=1M,buffers=8").capabilities().description.contains("1 MiB a binding, 8 buffers a kernel"));
    assert!(matches!(ferrofuse_wgpu::open(adapters.len()), Err(BackendError::Absent(_))));
}
