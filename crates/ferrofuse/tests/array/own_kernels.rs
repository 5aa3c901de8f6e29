//! Kernels written with the builder.

use ferrofuse::{Array, DType, ErrorKind, compile, custom_vjp, grad, kernel, s, vmap};

use crate::support::{assert_close, floats, launches, noisy, on_own_stream};

fn softmax(x: &Array) -> Array {
    let [y] = kernel::run(x.shape(), |point| {
        let x = point.load(x);
        let power = (x - x.row_max()).exp();
        [power / power.row_sum()]
    });
    y
}

#[test]
fn a_kernel_with_views_and_several_results_is_one_launch() {
    on_own_stream(|_| {
        let (x, row) =
            (Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[3, 2]), Array::from([1.0f32, 0.0, 2.0]));
        let results = kernel::run(&[2, 3], |point| {
            let product = point.load(&x.t()) * point.load(&row.slice(s![..;-1]));
            [product + point.index(1).astype(DType::F32), product.row_sum(), product.greater(3).select(product, -1)]
        });
        assert_eq!(launches(&results), 1);
        assert_eq!(floats(&results[0]), [2.0, 1.0, 7.0, 4.0, 1.0, 8.0]);
        assert_eq!((results[1].shape(), floats(&results[1])), (&[2, 1][..], vec![7.0, 10.0]));
        assert_eq!(floats(&results[2]), [-1.0, -1.0, 5.0, 4.0, -1.0, 6.0]);
    });
}

#[test]
fn gathering_clamps_at_the_edges_and_maps_over_a_batch() {
    let neighbours = |x: &Array| {
        let [sums] = kernel::run(x.shape(), |point| {
            let at = point.index(0);
            [point.gather(x, &[at - 1]) + point.gather(x, &[at + 1])]
        });
        sums
    };
    let x = Array::from_slice(&[1.0f32, 2.0, 4.0, 10.0, 20.0, 40.0], &[2, 3]);
    assert_eq!(floats(&neighbours(&x.slice(s![1]))), [30.0, 50.0, 60.0]);
    assert_eq!(floats(&vmap(neighbours)(&x)), [3.0, 5.0, 6.0, 30.0, 50.0, 60.0]);
}

#[test]
fn a_kernel_compiles_and_takes_a_custom_gradient() {
    let (x, weights) = (noisy(&[3, 70], 1), noisy(&[3, 70], 2));
    assert_close(&floats(&compile(softmax).call(&x)), &floats(&x.softmax(-1)), 1e-6);
    let with_rule = custom_vjp(softmax, |_, g, y| y * (g - (g * y).sum_keepdims(-1)));
    let gradient = |f: &dyn Fn(&Array) -> Array| grad(|x: &Array| (f(x) * &weights).sum(..))(&x);
    assert_close(&floats(&gradient(&with_rule)), &floats(&gradient(&|x| x.softmax(-1))), 1e-6);
    assert!(gradient(&softmax).check().unwrap_err().message().contains("custom_vjp"));
}

#[test]
fn errors_come_back_as_failed_arrays() {
    let x = noisy(&[2, 3], 1);
    let kind = |[array]: [Array; 1]| array.check().unwrap_err().kind();
    assert_eq!(kind(kernel::run(&[2, 4], |point| [point.load(&x).exp()])), ErrorKind::Shape);
    assert_eq!(kind(kernel::run(&[2, 3], |point| [point.load(&x) + point.index(0)])), ErrorKind::DType);
    assert_eq!(kind(kernel::run(&[2, 3], |point| [point.index(2)])), ErrorKind::Index);
    assert_eq!(kind(kernel::run(&[2, 3], |point| [point.index(0) * 0.5])), ErrorKind::Value);
    assert_eq!(kind(kernel::run(&[2], |point| [point.gather(&x, &[point.index(0)])])), ErrorKind::Index);
    assert_eq!(softmax(&x.matmul(&x)).check().unwrap_err().op(), Some("matmul"));
    assert_eq!(floats(&softmax(&Array::zeros(&[0, 3], DType::F32))), [0.0; 0]);
}
