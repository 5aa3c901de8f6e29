//! Inputs, comparisons and measurements that several test modules share.

use ferrofuse::{Array, Arrays, DType, Device, eval};

/// Repeatable values in `[-1, 1)`.
pub fn noise(count: usize, seed: u64) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..count).map(next).collect()
}

/// An `f32` array of [`noise`].
pub fn noisy(shape: &[usize], seed: u64) -> Array {
    Array::from_slice(&noise(shape.iter().product(), seed), shape)
}

/// The elements as `f32`.
#[track_caller]
pub fn floats(array: &Array) -> Vec<f32> {
    array.astype(DType::F32).to_vec().unwrap()
}

/// Asserts that no element is off by more than `tolerance` times the largest expected one, or times 1 if that is more.
#[track_caller]
pub fn assert_close(got: &[f32], want: &[f32], tolerance: f32) {
    assert_eq!(got.len(), want.len(), "the lengths differ");
    let scale = want.iter().filter(|value| value.is_finite()).fold(1.0f32, |most, value| most.max(value.abs()));
    for (index, (&got, &want)) in got.iter().zip(want).enumerate() {
        let close = got == want || (got.is_nan() && want.is_nan()) || (got - want).abs() <= tolerance * scale;
        assert!(close, "element {index} is {got}, not {want}");
    }
}

/// Runs `test` on a new stream, whose counters no other test moves.
pub fn on_own_stream(test: impl FnOnce(&Device)) {
    let stream = Device::current().new_stream();
    stream.check().unwrap();
    stream.scope(|| test(&stream));
}

/// The kernels that evaluating `arrays` launches on the current stream.
#[track_caller]
pub fn launches(arrays: &impl Arrays) -> u64 {
    let before = Device::current().counters().launches;
    eval(arrays).unwrap();
    Device::current().counters().launches - before
}

/// How far the active bytes of the current stream rise while `work` runs.
pub fn added_peak(work: impl FnOnce()) -> usize {
    let device = Device::current();
    device.reset_peak();
    let before = device.memory().active;
    work();
    device.memory().peak - before
}

/// The array, with its value.
#[track_caller]
pub fn evaluated(array: Array) -> Array {
    eval(&array).unwrap();
    array
}
