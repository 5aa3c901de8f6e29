//! Windows, differences and the other ops on sampled signals.

use ferrofuse::{Array, s};

use super::harness::{case, check};

#[test]
fn windows() {
    check(&[
        case!(FLOATS, "np.hanning(6).astype(v.dtype)", |v| Array::hanning(6, v.dtype())),
        case!(FLOATS, "np.hamming(7).astype(v.dtype)", |v| Array::hamming(7, v.dtype())),
        case!(FLOATS, "np.hamming(1).astype(v.dtype)", |v| Array::hamming(1, v.dtype())),
        case!(FLOATS, "np.blackman(8).astype(v.dtype)", |v| Array::blackman(8, v.dtype())),
        case!(FLOATS, "np.bartlett(4).astype(v.dtype)", |v| Array::bartlett(4, v.dtype())),
    ]);
}

#[test]
fn filters() {
    check(&[
        case!(ALL, "np.diff(a, 2, 2)", |a| a.diff(2, 2)),
        case!(NUMBERS, "np.convolve(m[0, :2], v)", |m, v| m.slice(s![0, ..2]).convolve(v)),
        case!(NUMBERS, "m[:, :4] @ np.kron(*[[[1, 1], [1, -1]]] * 2) / 2", |m| m
            .slice(s![.., ..4])
            .hadamard_transform()),
    ]);
}

#[test]
fn what_is_not_finite_becomes_a_number() {
    let x = Array::from([f32::NAN, f32::NEG_INFINITY, -1.5, f32::INFINITY]);
    assert_eq!(x.nan_to_num().to_vec::<f32>().unwrap(), [0.0, f32::MIN, -1.5, f32::MAX]);
    check(&[case!(ALL, "np.nan_to_num(m)", |m| m.nan_to_num())]);
}
