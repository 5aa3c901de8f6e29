//! Complex arrays at the edges of the library: in transforms, in files and in print. `ops/complex.rs` has their ops.

use ferrofuse::{
    Array, Complex32, DType, ErrorKind, checkpoint, compile, compile_stateful, complex, custom_vjp, eval, grad, io,
    jvp, kernel, s, scan, vmap_axes,
};

use crate::support::{assert_close, evaluated, floats, launches, noisy, on_own_stream};

fn noisy_complex(shape: &[usize], seed: u64) -> Array {
    evaluated(complex(&noisy(shape, seed), &noisy(shape, seed + 1)))
}

#[track_caller]
fn assert_same(got: &Array, want: &Array) {
    assert_eq!((got.shape(), got.dtype()), (want.shape(), DType::C64));
    assert_close(&floats(&got.view_as_real()), &floats(&want.view_as_real()), 1e-5);
}

#[test]
fn a_chain_of_ops_is_one_kernel_and_a_view_is_none() {
    on_own_stream(|_| {
        let z = noisy_complex(&[4, 3], 1);
        assert_eq!(launches(&((&z * &z + 1).conj() * 2).exp()), 1);
        assert_eq!(launches(&z.t().slice(s![..;-1]).view_as_real()), 0);
    });
}

#[test]
fn derivatives_follow_pytorchs_convention() {
    let (z, direction) = (noisy_complex(&[3], 1), noisy_complex(&[3], 3));
    let energy = |z: &Array| z.abs().square().sum(..);
    assert_same(&grad(energy)(&z), &(&z * 2));
    assert_same(&grad(|z: &Array| checkpoint(Array::square)(z).real().sum(..))(&z), &(z.conj() * 2));
    assert_same(&jvp(Array::square, &z, &direction).1, &(&z * &direction * 2));
    let rotated = custom_vjp(Array::clone, |_, g, _| g * Complex32::I);
    assert_same(&grad(|z: &Array| energy(&rotated(z)))(&z), &(&z * Complex32::new(0.0, 2.0)));
    assert_eq!(grad(|z: &Array| z.sum(..))(&z).check().unwrap_err().kind(), ErrorKind::DType);
}

#[test]
fn they_are_arguments_and_state_of_compiled_functions_loops_and_maps() {
    let (z, w) = (noisy_complex(&[2, 3], 1), noisy_complex(&[2, 3], 3));
    let (product, size) = compile(|z: &Array| (z * &w, z.abs())).call(&z);
    assert_same(&product, &(&z * &w));
    assert_close(&floats(&size), &floats(&z.abs()), 1e-6);
    let (rotate, mut state) = (compile_stateful(|state: &mut Array, z: &Array| *state *= z), z.real());
    (0..3).for_each(|_| rotate.call(&mut state, &w));
    assert_same(&state, &(z.real() * &w * &w * &w));
    let (_, products) = scan(|product: &Array, z: &Array| (product * z, product * z), &z.slice(s![0]).ones_like(), &z);
    assert_same(&products, &z.cumprod(0));
    assert_same(&vmap_axes(|z: &Array| z.cumsum(0), &[Some(-1)], &[-1])(&z), &z.cumsum(0));
}

#[test]
fn they_are_saved_and_printed_as_numpy_does() {
    let z = Array::from([[Complex32::new(1.0, -2.5), Complex32::new(-10.0, 13.0)]]);
    let folder = tempfile::tempdir().unwrap();
    let (npy, tensors) = (folder.path().join("z.npy"), folder.path().join("z.safetensors"));
    io::save_npy(&npy, &z.t()).unwrap();
    assert!(String::from_utf8_lossy(&std::fs::read(&npy).unwrap()).contains("'<c8'"));
    assert_same(&io::load_npy(&npy).unwrap(), &z.t());
    io::save_safetensors(&tensors, [("z", &z)]).unwrap();
    assert_same(&io::load_safetensors(&tensors).unwrap()["z"], &z);
    assert_eq!(z.to_string(), "[[  1. -2.5j -10.+13.j ]]");
}

#[test]
fn extreme_sizes_and_zeros_come_through() {
    let z = Array::from([Complex32::new(3e30, 4e30), Complex32::new(3e-30, -4e-30)]);
    assert!(z.abs().allclose(Array::from([5e30f32, 5e-30])).item::<bool>().unwrap());
    assert_same(&(&z / &z), &z.ones_like());
    let on_the_cut = Array::from([Complex32::new(-4.0, 0.0), Complex32::new(-4.0, -0.0), Complex32::ZERO]);
    assert_same(&on_the_cut.sqrt(), &(Array::from([2, -2, 0]) * Complex32::I));
    assert_same(&Array::zeros(&[2], DType::C64).power(Array::from([0, 3])), &Array::from([1, 0]).astype(DType::C64));
    eval(&(Array::zeros(&[0, 2], DType::C64).exp().sum(0))).unwrap();
}

/// The expected values are NumPy's and PyTorch's.
#[test]
fn overflow_and_underflow_stay_in_their_part() {
    let real = |values: [f32; 2]| Array::from(values).astype(DType::C64);
    assert_eq!(floats(&real([100.0, f32::INFINITY]).exp().view_as_real()), [f32::INFINITY, 0.0, f32::INFINITY, 0.0]);
    assert_eq!(floats(&real([100.0, 0.0]).expm1().view_as_real()), [f32::INFINITY, 0.0, 0.0, 0.0]);
    assert_close(
        &floats(&(real([-20.0, 200.0]).sigmoid().real() / Array::from([2.061_153_7e-9f32, 1.0]))),
        &[1.0; 2],
        1e-5,
    );
    assert_same(&real([8.0, -1.0]).log2(), &Array::from([Complex32::new(3.0, 0.0), Complex32::new(0.0, 4.532_36)]));

    let z = Array::from([Complex32::new(3e38, 3e38), Complex32::new(f32::NAN, f32::INFINITY)]);
    assert_eq!(
        (z.isfinite().to_vec::<bool>().unwrap(), z.isinf().to_vec::<bool>().unwrap()),
        (vec![true, false], vec![false, true])
    );
    let at_zero_and_two = grad(|z: &Array| z.angle().sum(..))(&real([0.0, 2.0]));
    assert_eq!(floats(&at_zero_and_two.view_as_real()), [0.0, 0.0, 0.0, 0.5]);
}

#[test]
fn what_needs_an_order_or_drops_a_part_is_an_error() {
    let z = noisy_complex(&[2, 2], 1);
    let [own] = kernel::run(&[2, 2], |point| [point.load(&z).astype(DType::F32)]);
    let refused = [
        z.less(1),
        z.max(..),
        z.sort(0),
        z.floor(),
        z.floor_divide(2),
        z.softmax(0),
        z.erf(),
        z.astype(DType::F32),
        z.bitcast(DType::U64),
        z.real().slice_update(s![0], z.slice(s![0])),
        z.real().full_like(Complex32::I),
        Array::arange_step(Complex32::ZERO, Complex32::ONE, Complex32::new(0.5, 0.0)),
        own,
    ];
    for (index, array) in refused.iter().enumerate() {
        assert_eq!(array.check().map_err(|error| error.kind()), Err(ErrorKind::DType), "case {index}");
    }
}
