//! Gradients at the edges of each rule, against analytic values, and what they cost.

use ferrofuse::{Array, DType, Device, ErrorKind, concatenate, eval, grad, jvp, s, value_and_grad, vjp};

use crate::support::{assert_close, floats, launches, noisy, on_own_stream};

#[track_caller]
fn gradient(f: impl Fn(&Array) -> Array, at: &[f32]) -> Vec<f32> {
    floats(&grad(|x: &Array| f(x).sum(..))(&Array::from_slice(at, &[at.len()])))
}

#[test]
fn an_update_from_the_array_itself() {
    let f = |x: &Array| x.slice_update(s![2..4], x.slice(s![0..2]) * 3.0).square();
    assert_eq!(gradient(f, &[1.0, 2.0, 3.0, 4.0]), [20.0, 40.0, 0.0, 0.0]);
}

#[test]
fn slices_that_overlap_or_not_and_parts_that_are_joined() {
    let parts = |x: &Array| [s![0..2], s![2..4], s![1..3], s![0..3;-2]].map(|part| x.slice(part));
    let weights = Array::arange(8).astype(DType::F32) + 1.0;
    assert_eq!(gradient(|x| concatenate(&parts(x), 0) * &weights, &[0.0; 4]), [9.0, 7.0, 16.0, 4.0]);
    let overwritten =
        |x: &Array| (x * 0.0).slice_update(s![..2], x.slice(s![..2])).slice_update(s![1..], x.slice(s![1..]));
    assert_eq!(gradient(overwritten, &[0.0; 3]), [1.0, 1.0, 1.0]);
}

#[test]
fn two_halves_in_either_order_are_one_kernel() {
    on_own_stream(|_| {
        for (first, second) in [(s![..2], s![2..]), (s![2..], s![..2])] {
            let pulled =
                grad(|x: &Array| (x.slice(first) * x.slice(second)).sum(..))(&Array::from([1.0f32, 2.0, 3.0, 4.0]));
            assert_eq!((launches(&pulled), floats(&pulled)), (1, vec![3.0, 4.0, 1.0, 2.0]));
        }
    });
    assert_eq!(gradient(|x| x.slice(s![..2]) + x.slice(s![1..3]), &[0.0; 4]), [1.0, 2.0, 1.0, 0.0]);
}

#[test]
fn ties_share_evenly() {
    assert_eq!(gradient(|x| x.max(..), &[3.0, 1.0, 3.0]), [0.5, 0.0, 0.5]);
    assert_eq!(gradient(|x| x.maximum(1.0), &[0.0, 1.0, 2.0]), [0.0, 0.5, 1.0]);
    assert_eq!(gradient(|x| x.abs(), &[-2.0, 0.0, 2.0]), [-1.0, 0.0, 1.0]);
}

#[test]
fn products_with_zeros() {
    assert_eq!(gradient(|x| x.prod(..), &[2.0, 0.0, 5.0]), [0.0, 10.0, 0.0]);
    assert_eq!(gradient(|x| x.prod(..), &[0.0, 0.0, 5.0]), [0.0; 3]);
    // a + ab + abc + abcd + abcde
    assert_eq!(gradient(|x| x.cumprod(0), &[2.0, 0.0, 5.0, 3.0, 2.0]), [1.0, 102.0, 0.0, 0.0, 0.0]);
    // The gradient of abc sums to bc + ac + ab.
    assert_eq!(gradient(grad(|x: &Array| x.prod(..)), &[0.0, 0.0, 5.0]), [5.0, 5.0, 0.0]);
}

#[test]
fn reads_out_of_range_clamp_and_writes_are_dropped() {
    assert_eq!(gradient(|x| x.take(&Array::from([9, -1, 0, -9, 0]), 0), &[0.0; 3]), [3.0, 0.0, 2.0]);
    let put = |x: &Array| (x * 10.0).put(0, &[&Array::from([1, 7])], &x.slice(s![1..]));
    assert_eq!(gradient(put, &[0.0; 3]), [10.0, 1.0, 10.0]);
}

#[test]
fn integers_empty_and_unused_arrays_get_zeros() {
    let input = vec![noisy(&[2], 1), Array::from([1, 1]), Array::zeros(&[0], DType::F32), noisy(&[3], 2)];
    let gradients = grad(|x: &Vec<Array>| concatenate(&[&x[0].take(&x[1], 0), &x[2]], 0).sum(..))(&input);
    assert_eq!(gradients.iter().map(floats).collect::<Vec<_>>(), [vec![0.0, 2.0], vec![0.0; 2], vec![], vec![0.0; 3]]);
    assert_eq!(gradients[1].dtype(), DType::I32);
    assert_eq!(gradient(|x| x.astype(DType::I32).astype(DType::F32) + x.stop_gradient(), &[1.5]), [0.0]);
}

#[test]
fn an_array_that_is_passed_twice_or_captured_is_told_apart() {
    let x = Array::scalar(2.0f32);
    let (a, b) = grad(|(a, b): &(Array, Array)| a * 3.0 + b * &x)(&(x.clone(), x.clone()));
    assert_eq!((floats(&a), floats(&b)), (vec![3.0], vec![2.0]));
}

#[test]
fn half_types_keep_their_type_and_add_up_in_f32() {
    let table = Array::ones(&[2, 1], DType::BF16);
    let gradient = grad(|table: &Array| table.take(&Array::zeros(&[1000], DType::I32), 0).sum(..))(&table);
    assert_eq!((gradient.dtype(), floats(&gradient)), (DType::BF16, vec![1000.0, 0.0]));
}

#[test]
fn a_gradient_comes_back_to_its_device() {
    let (x, other) = (Array::from([1.0f32, 2.0]), Device::cpu().new_stream());
    let gradient = grad(|x: &Array| other.scope(|| x.to(&other).square().sum(..)))(&x);
    assert_eq!((gradient.device(), floats(&gradient)), (x.device(), vec![2.0, 4.0]));
}

#[test]
fn errors_come_out_in_the_results() {
    let x = noisy(&[2, 3], 1);
    let (value, gradient) = value_and_grad(|x: &Array| x.matmul(x).sum(..))(&x);
    assert_eq!([value, gradient].map(|array| array.check().unwrap_err().op()), [Some("matmul"); 2]);
    let (error, line) = (grad(|x: &Array| x.exp())(&x).check().unwrap_err(), line!());
    assert_eq!((error.kind(), error.op(), error.location().unwrap().line()), (ErrorKind::Shape, Some("grad"), line));
    assert_eq!(grad(|x: &Array| x.argmax(0).sum(..))(&x).check().unwrap_err().kind(), ErrorKind::DType);
    assert_eq!(vjp(|x: &Array| x.t(), &x, &x).1.check().unwrap_err().kind(), ErrorKind::Shape);
    assert_eq!(jvp(|x: &Array| x.t(), &x, &x.t()).1.check().unwrap_err().kind(), ErrorKind::Shape);
    assert_eq!(grad(|_: &Array| x.sum(..))(&x.matmul(&x)).check().unwrap_err().op(), Some("matmul"));
}

#[test]
fn values_can_be_read_on_the_way() {
    let halve_until_small = |x: &Array| {
        let mut x = x.square();
        while x.item::<f32>().unwrap() > 1.0 {
            x *= 0.5;
        }
        x
    };
    assert_eq!(gradient(halve_until_small, &[3.0]), [6.0 / 16.0]);
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let chain = |x: &Array| (0..100_000).fold(x.clone(), |y, step| if step % 2 == 0 { y + x } else { -y * -1.0 });
    let thread = std::thread::Builder::new().stack_size(2 << 20).spawn(move || gradient(chain, &[1.0]));
    assert_eq!(thread.unwrap().join().unwrap(), [50_001.0]);
}

#[test]
fn a_product_needs_one_kernel_for_each_gradient_that_is_asked_for() {
    on_own_stream(|_| {
        let (x, w, g) = (noisy(&[4, 32, 48], 1), noisy(&[40, 48], 2), noisy(&[4, 32, 40], 3));
        assert_eq!(launches(&vjp(|x: &Array| x.matmul(&w.t()), &x, &g).1), 1);
        let (_, both) = vjp(|(x, w): &(Array, Array)| x.matmul(&w.t()), &(x.clone(), w), &g);
        assert_eq!(launches(&both), 2);
        let before = Device::current().counters().launches;
        let dw = floats(&both.1);
        assert_eq!(Device::current().counters().launches, before, "the gradient is in row-major order");
        assert_close(&dw, &floats(&(g.expand_dims(-1) * x.expand_dims(-2)).sum([0, 1])), 1e-5);
    });
}

#[test]
fn a_shared_matrix_gets_no_gradient_for_each_item_of_the_batch() {
    on_own_stream(|device| {
        let (w, x, g) = (noisy(&[128, 128], 1), noisy(&[64, 128, 1], 2), noisy(&[64, 128, 1], 3));
        device.reset_peak();
        let (_, dw) = vjp(|w: &Array| w.matmul(&x), &w, &g);
        eval(&dw).unwrap();
        assert!(device.memory().peak < 8 * w.nbytes());
        assert_close(&floats(&dw), &floats(&(&g * x.swapaxes(1, 2)).sum(0)), 1e-5);
    });
}

#[test]
fn a_gather_has_one_scatter_for_its_gradient() {
    let on_cpu = Device::current() == Device::cpu();
    on_own_stream(|device| {
        let (table, ids, g) = (noisy(&[64, 256], 1), Array::arange(1024) % 64, Array::ones(&[1024, 256], DType::F32));
        eval(&(&ids, &g)).unwrap();
        let (_, gradient) = vjp(|table: &Array| table.take(&ids, 0), &table, &g);
        let before = device.memory().active;
        device.reset_peak();
        let launched = launches(&gradient);
        // A GPU sorts the indices first, in launches of its own.
        assert!(launched == 3 || !on_cpu, "{launched}: zeros, the clamped indices and the scatter");
        assert!(device.memory().peak - before < g.nbytes() / 2);
        assert_eq!(floats(&gradient), vec![16.0; table.size()]);
    });
}
