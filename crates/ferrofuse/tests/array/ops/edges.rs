//! What the tables of cases cannot show: types of results, documented choices, large sizes, fusion and errors.

use ferrofuse::{Array, ConvOptions, DType, Device, ErrorKind, PadMode, bf16, concatenate, einsum, f16, grad};
use ferrofuse::{s, stack};

use crate::support::{assert_close, floats, launches, noisy, on_own_stream};

#[track_caller]
fn integers(array: Array) -> Vec<i32> {
    array.to_vec().unwrap()
}

#[test]
fn a_scalar_never_widens_an_array() {
    for &dtype in DType::ALL.iter().filter(|&&dtype| Device::current().supports(dtype)) {
        let x = Array::ones(&[1], dtype);
        assert_eq!(x.maximum(true).dtype(), dtype);
        assert_eq!((&x + 1u64).dtype(), if dtype == DType::Bool { DType::I32 } else { dtype });
        assert_eq!((0.5 * &x).dtype(), if dtype.is_float() { dtype } else { DType::F32 });
    }
}

#[test]
fn narrow_integers_add_up_in_32_bits() {
    assert_eq!(Array::full(&[300], 200u8).sum(..).item::<u32>().unwrap(), 60_000);
    assert_eq!(integers(Array::full(&[2], -128i8).cumprod(0)), [-128, 16_384]);
    assert_eq!(integers(Array::full(&[300], true).sum(..)), [300]);
}

#[test]
fn half_types_add_up_in_f32() {
    assert_eq!(Array::from([f16::ONE; 4096]).sum(..).item::<f16>().unwrap().to_f32(), 4096.0);
    assert_eq!(Array::from_slice(&vec![bf16::ONE; 70_000], &[70_000]).mean(..).item::<bf16>().unwrap(), bf16::ONE);
    assert_eq!(floats(&Array::ones(&[70_000], DType::F16).mean(..)), [1.0]);
    assert_eq!(floats(&Array::ones(&[1024], DType::BF16).cumsum(0).slice(s![-1])), [1024.0]);
    let counts = Array::zeros(&[1], DType::BF16).scatter_add(0, &[&Array::zeros(&[1024], DType::I32)], 1);
    assert_eq!(floats(&counts), [1024.0]);
}

#[test]
fn nan_is_the_largest() {
    let x = Array::from([3.0, f32::NAN, 1.0, 5.0]);
    assert!(x.max(..).item::<f32>().unwrap().is_nan());
    assert_eq!(integers(x.argmax(..)), [1]);
    assert_close(&floats(&Array::from([1.0, f32::NAN, 2.0, 0.0]).sort(0)), &[0.0, 1.0, 2.0, f32::NAN], 0.0);
    assert_eq!(integers(Array::from([f32::NAN, 0.0, -0.0, f32::NAN, 0.0]).argsort(0)), [1, 2, 4, 0, 3]);
}

#[test]
fn a_product_over_nothing_is_zero() {
    let product = Array::ones(&[2, 0], DType::F32).matmul(&Array::ones(&[0, 3], DType::F32));
    assert_eq!((product.shape(), floats(&product)), (&[2, 3][..], vec![0.0; 6]));
}

#[test]
fn integer_division_is_defined_everywhere() {
    let (a, b) = (Array::from([-7, -7, i32::MIN]), Array::from([2, 0, -1]));
    assert_eq!(integers(a.floor_divide(&b)), [-4, 0, i32::MIN]);
    assert_eq!(integers(a % b), [1, 0, 0]);
    assert_eq!(floats(&Array::scalar(1.0f32).floor_divide(0.1)), [9.0]);
}

#[test]
fn an_index_out_of_range_reads_the_nearest_element_and_writes_nothing() {
    let x = Array::from([10, 20, 30]);
    let indices = Array::from([i32::MIN, -4, 1, 3, i32::MAX]);
    assert_eq!(integers(x.take(&indices, 0)), [10, 10, 20, 30, 30]);
    assert_eq!(integers(x.take(&Array::from([u32::MAX, 0]), 0)), [30, 10]);
    assert_eq!(integers(x.scatter_add(0, &[&indices], 1)), [10, 21, 30]);
    assert_eq!(integers(x.put_along_axis(&indices, 0, 0)), [10, 0, 30]);
    assert_eq!(integers(x.put(0, &[&indices], &Array::arange(5))), [10, 2, 30]);
    assert_eq!(integers(x.slice_at(0, &Array::scalar(i32::MAX), &[2])), [30, 30]);
    assert_eq!(integers(x.slice_update_at(0, &Array::scalar(2), Array::from([7, 8]))), [10, 20, 7]);
    let (rows, columns) = (Array::from([0, 1, 1]), Array::from([2, -3, 1]));
    assert_eq!(integers(Array::zeros(&[2, 2], DType::I32).scatter(.., &[&rows, &columns], 5)), [0, 0, 0, 5]);
}

#[test]
fn indices_may_have_any_integer_type() {
    for &dtype in DType::ALL.iter().filter(|&&dtype| dtype.is_integer() && Device::current().supports(dtype)) {
        let (x, indices) = (Array::arange(400), Array::from([127, 3]).astype(dtype));
        assert_eq!(integers(x.take(&indices, 0)), [127, 3]);
        assert_eq!(integers(x.reshape(&[200, 2]).scatter(.., &[&indices, &Array::scalar(1u8)], -1).argmin(..)), [7]);
    }
}

#[test]
fn positions_go_past_31_bits() {
    let count = (1usize << 31) + 5;
    let last = Array::arange(count).slice(s![-1]).item::<i64>();
    if Device::current().supports(DType::I64) {
        assert_eq!(last.unwrap(), count as i64 - 1);
    } else {
        assert_eq!(last.unwrap_err().kind(), ErrorKind::DType);
    }
}

#[test]
#[ignore = "needs 2 GiB of the device's memory"]
fn a_stored_array_goes_past_31_bits() {
    let x = Array::ones(&[(1usize << 31) + 5], DType::U8).slice_update(s![-1], 7);
    match x.take(&Array::from([-1, -2]), 0).to_vec::<u8>() {
        Ok(last) => assert_eq!((last, x.max(..).item::<u8>().unwrap()), (vec![7, 1], 7)),
        Err(error) => assert!(matches!(error.kind(), ErrorKind::Size | ErrorKind::OutOfMemory), "{error}"),
    }
}

#[test]
fn ranges_have_numpys_lengths_and_exact_ends() {
    assert_eq!(integers(Array::arange_step(i32::MIN, i32::MAX, i32::MAX)), [i32::MIN, -1, i32::MAX - 1]);
    assert_eq!(Array::arange_step(3u8, 1, 1).shape(), [0]);
    assert_eq!(floats(&Array::arange_step(1.0f32, 0.0, -0.375)), [1.0, 0.625, 0.25]);
    assert_eq!(floats(&Array::linspace(0.1, 0.7, 8, DType::F32).slice(s![..;7])), [0.1, 0.7]);
    assert_eq!(floats(&Array::linspace(2.0, 3.0, 1, DType::F32)), [2.0]);
}

#[test]
fn log2_is_exact_for_powers_of_two() {
    let exponents = -126..128;
    let powers: Vec<f32> = exponents.clone().map(|exponent| 2f32.powi(exponent)).collect();
    assert_eq!(floats(&Array::from_slice(&powers, &[254]).log2()), exponents.map(|e| e as f32).collect::<Vec<_>>());
}

#[test]
fn odd_functions_have_their_slope_at_zero() {
    let functions = [Array::sinh, Array::arcsinh, Array::arctanh, Array::arcsin, Array::arctan, Array::tan];
    for function in functions {
        assert_close(&floats(&grad(function)(&Array::scalar(0.0f32))), &[1.0], 1e-6);
    }
    let slope = std::f32::consts::PI.sqrt() / 2.0;
    assert_close(&floats(&grad(Array::erfinv)(&Array::scalar(0.0f32))), &[slope], 1e-6);
}

#[test]
fn composed_ops_are_one_kernel() {
    let ops: [fn(&Array) -> Array; 11] = [
        |x| x.log_softmax(-1),
        |x| x.logsumexp(-1),
        |x| x.std(-1),
        |x| x.argmin(-1),
        |x| x.erfinv(),
        |x| x.arccosh(),
        |x| x.log2(),
        |x| x.logaddexp(1),
        |x| x.tril(1),
        |x| x.repeat(3, 0) * 2,
        |x| x.diagonal() * 2,
    ];
    on_own_stream(|_| {
        let x = noisy(&[65, 257], 0);
        assert_eq!(ops.map(|op| launches(&op(&x))), [1; 11]);
    });
}

#[test]
fn bad_arguments_name_the_op_and_the_line() {
    use ErrorKind::{DType as Type, Index, Shape, Size, Value};
    let (x, i) = (Array::ones(&[2, 3], DType::F32), Array::arange(2));
    let (signal, empty) = (Array::ones(&[1, 3, 2], DType::F32), x.slice(s![..0]));
    let cases = [
        (&x & &x, "bitwise_and", Type),
        (Array::scalar(1u8) + 256, "add", Value),
        (x.clip(&i, 1), "clip", Shape),
        (x.sum([0, -2]), "sum", Index),
        (empty.argmax(0), "argmax", Shape),
        (x.topk(4, 1).1, "topk", Value),
        (x.squeeze(0), "squeeze", Shape),
        (x.split::<2>(1)[1].clone(), "split", Shape),
        (x.split_at(&[1], 2).remove(1), "split_at", Index),
        (stack(&[&x, &i], 0), "stack", Shape),
        (concatenate(&[] as &[Array], 0), "concatenate", Value),
        (x.pad(&[(1, 1)]), "pad", Value),
        (x.pad(&[(usize::MAX, 1), (0, 0)]), "pad", Size),
        (empty.pad_with(&[(1, 0), (0, 0)], PadMode::Wrap), "pad_with", Index),
        (x.repeat(usize::MAX, 0), "repeat", Size),
        (x.tile(vec![1; 17]), "tile", Size),
        (Array::eye(usize::MAX, DType::F32), "eye", Size),
        (Array::arange_step(0, 1, 0), "arange_step", Value),
        (Array::arange_step(0.0f32, 1e30, 1.0), "arange_step", Size),
        (Array::linspace(0.0, 1.0, 2, DType::I32), "linspace", Type),
        (x.take(&x, 0), "take", Type),
        (x.gather([0, 1], &[&i]), "gather", Value),
        (x.scatter_add(0, &[&i], &i), "scatter_add", Shape),
        (x.slice_update_at(0, &i, 1), "slice_update_at", Shape),
        (x.tensordot(&x, 0, 1), "tensordot", Shape),
        (einsum("ij,jk", &[&x, &x]), "einsum", Shape),
        (einsum("ii", &[&x]), "einsum", Shape),
        (einsum("ij->ii", &[&x]), "einsum", Value),
        (einsum("i.j", &[&x]), "einsum", Value),
        (einsum("", &[] as &[Array]), "einsum", Value),
        (signal.conv1d_with(&signal, ConvOptions::new().stride([0])), "conv1d_with", Value),
        (signal.conv1d_with(&signal, ConvOptions::new().dilation([usize::MAX])), "conv1d_with", Shape),
        (signal.conv1d_with(&signal, ConvOptions::new().padding([usize::MAX / 4])), "conv1d_with", Shape),
        (signal.conv1d_with(&signal, ConvOptions::new().output_padding([1])), "conv1d_with", Value),
        (signal.conv_transpose1d(&signal, ConvOptions::new().output_padding([1])), "conv_transpose1d", Value),
        (signal.conv_transpose1d(&signal, ConvOptions::new().padding([99])), "conv_transpose1d", Shape),
        (signal.conv1d_with(&signal, ConvOptions::new().groups(2)), "conv1d_with", Shape),
    ];
    for (array, op, kind) in cases {
        let error = array.check().expect_err(op);
        assert_eq!((error.op(), error.kind(), error.location().unwrap().file()), (Some(op), kind, file!()), "{error}");
    }
}
