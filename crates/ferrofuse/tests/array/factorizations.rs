//! Factorisations of matrices that are large, singular, empty, badly scaled or not finite.

use ferrofuse::linalg::{self as la, Triangle};
use ferrofuse::{Array, DType, compile, grad, s, stack};

use crate::support::{assert_close, floats, noisy};

/// The matrix from each of its factorisations.
fn rebuilt(a: &Array) -> Vec<Array> {
    let ((p, l, u), (q, r), (left, values, right)) = (la::lu(a), la::qr(a), la::svd_thin(a));
    let mut all = vec![l.take(&p, 0).matmul(&u), q.matmul(&r), (left * values).matmul(&right)];
    if a.dim(0) == a.dim(1) {
        let (values, vectors) = la::eigh(&(a * 0.5 + a.t() * 0.5));
        all.push((&vectors * values).matmul(&vectors.t()) + (a * 0.5 - a.t() * 0.5));
        let (values, vectors) = la::eig(a);
        all.push((a.matmul(&vectors) - vectors * values).abs() + a);
    }
    all
}

#[test]
fn hard_matrices_come_back_from_their_factors() {
    let (thin, ones) = (noisy(&[40, 3], 2), Array::ones(&[5, 5], DType::F32));
    // Columns that differ by little, and are long.
    let close = noisy(&[3000, 2], 3) * 1e-3 + 1.0;
    let shift = ones.triu(1) - ones.triu(2);
    let matrices = [noisy(&[150, 150], 1), thin.matmul(&thin.t()), close, thin.t(), &ones * 0.0, shift, ones];
    let scaled = [1e30, 1e-30].map(|scale| (noisy(&[6, 6], 4), scale));
    for (a, scale) in matrices.map(|a| (a, 1.0)).into_iter().chain(scaled) {
        for again in compile(rebuilt).call(&(&a * scale)) {
            assert_close(&floats(&(again / scale)), &floats(&a), 5e-5);
        }
    }
}

#[test]
fn repeated_and_zero_values_come_out_finite_and_in_order() {
    // Each block of ones has the one singular value 65.
    let blocks = Array::eye(2, DType::F32).kron(&Array::ones(&[65, 65], DType::F32));
    let (u, values, vt) = la::svd_thin(&blocks);
    let leading = (u * &values).slice(s![.., ..2]).matmul(&vt.slice(s![..2]));
    assert_close(&floats(&leading), &floats(&blocks), 1e-4);
    assert!(floats(&-values).is_sorted() && floats(&-la::svdvals(&blocks)).is_sorted());

    // A graph that is mostly isolated vertices. The squares of its eigenvalues sum to twice its edges.
    let starts = [6, 10, 11, 15, 15, 17, 18, 19, 19, 22, 24, 24, 28, 28];
    let ends = [1, 7, 9, 1, 6, 5, 0, 3, 4, 9, 11, 22, 18, 23];
    let mut adjacent = [0f32; 32 * 32];
    starts.into_iter().zip(ends).for_each(|(i, j)| (adjacent[32 * i + j], adjacent[32 * j + i]) = (1.0, 1.0));
    let graph = Array::from_slice(&adjacent, &[32, 32]);
    assert_close(&floats(&la::eigvalsh(&graph).square().sum(..)), &[28.0], 1e-5);

    let ones = |n: usize| Array::ones(&[n, n], DType::F32);
    let turn = la::qr(&noisy(&[20, 20], 5)).0;
    let beside_jordan =
        Array::eye(2, DType::F32).kron(&ones(10).triu(0)).slice_update(s![..10, ..10], noisy(&[10, 10], 6));
    let defective =
        [ones(20).triu(0), Array::ones(&[7], DType::F32).diag(1), turn.matmul(&ones(20).triu(0)).matmul(&turn.t())];
    for a in [graph, ones(26), ones(61), beside_jordan].into_iter().chain(defective) {
        rebuilt(&a).iter().for_each(|again| assert_close(&floats(again), &floats(&a), 1e-4));
        for a in [a.astype(DType::C64), a.clone()] {
            let (values, vectors) = la::eig(&a);
            assert_close(&floats(&la::norm(&vectors, 0)), &vec![1.0; a.dim(0)], 1e-5);
            assert!(floats(&(a.matmul(&vectors) - vectors * values).abs()).iter().all(|&error| error < 1e-4));
        }
    }
}

#[test]
fn sparse_matrices_have_small_residuals() {
    // Many are defective.
    let a = noisy(&[200, 24, 24], 7).greater(0.93).astype(DType::F32);
    let (values, vectors) = la::eig(&a);
    let residuals = (a.matmul(&vectors) - &vectors * values.expand_dims(-2)).abs();
    assert!(floats(&residuals).iter().all(|&residual| residual < 1e-5));
}

#[test]
fn a_bad_matrix_gives_nan_and_leaves_the_rest_of_its_batch_alone() {
    let good = Array::eye(20, DType::F32) * 2;
    let all: [fn(&Array) -> Array; 9] = [
        la::cholesky,
        la::inv,
        |a| la::tri_inv(a, Triangle::Lower),
        la::det,
        la::pinv,
        |a| la::qr(a).1,
        |a| la::svd(a).1,
        |a| la::eigh(a).0,
        |a| la::eig(a).0.real(),
    ];
    let broken = [(f32::NAN, &all[..]), (f32::INFINITY, &[&all[..2], &all[3..]].concat()), (0.0, &all[..3])];
    for (value, functions) in broken {
        let batch = stack(&[good.slice_update(s![7, 7], value), good.clone()], 0);
        for (index, function) in functions.iter().enumerate() {
            let results = function(&batch);
            assert!(floats(&results.slice(s![0])).iter().any(|x| x.is_nan()), "function {index} of {value}");
            assert_eq!(floats(&results.slice(s![1])), floats(&function(&good)));
        }
    }
}

#[test]
fn singular_and_empty_matrices_have_what_can_be_defined() {
    let (singular, empty) = (Array::from([[0.0f32, 1.0, 2.0], [0.0, 2.0, 4.0], [0.0, 1.0, 2.0]]), noisy(&[2, 0], 1));
    let (sign, log) = la::slogdet(&singular);
    assert_eq!([la::det(&singular), sign, log].map(|x| floats(&x)[0]), [0.0, 0.0, f32::NEG_INFINITY]);
    assert_close(&floats(&la::pinv(&singular)), &floats(&(singular.t() / 30)), 1e-6);
    assert_eq!(floats(&la::svd(&empty).0), [1.0, 0.0, 0.0, 1.0]);
    assert_eq!((floats(&la::lu(&empty).0), floats(&la::det(&empty.slice(s![..0])))), (vec![0.0, 1.0], vec![1.0]));
    let identity = Array::eye(3, DType::F32);
    assert_eq!(floats(&grad(|a: &Array| la::pinv(a).trace())(&identity)), floats(&-&identity));
    assert_eq!(floats(&grad(|a: &Array| la::norm(a, ..))(&identity.zeros_like())), [0.0; 9]);
    let quasinorm = |x: &Array| la::norm_with(x, 0, la::NormOptions::new().order(0.5));
    assert_close(&floats(&grad(quasinorm)(&Array::from([0.0f32, 1.0, 4.0]))), &[0.0, 3.0, 1.5], 1e-6);
}

/// The last left vector of a 3 x 2 matrix is the normalised cross product of its columns, up to a sign.
#[test]
fn the_extra_vectors_of_a_full_svd_have_a_gradient() {
    let a = Array::from_slice(&[1.0f32, 0.5, -0.3, 2.0, 0.7, -1.1], &[3, 2]);
    let weights = Array::from_slice(&[1.0f32, 2.0, 4.0], &[3]);
    let by_svd = grad(|a: &Array| (la::svd(a).0.slice(s![.., 2]).square() * &weights).sum(..))(&a);
    let by_cross_product = grad(|a: &Array| {
        let normal = la::cross(&a.slice(s![.., 0]), &a.slice(s![.., 1]), -1).square();
        (&normal * &weights).sum(..) / normal.sum(..)
    })(&a);
    assert_close(&floats(&by_svd), &floats(&by_cross_product), 1e-4);
}
