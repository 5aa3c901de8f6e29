//! Factorisations of one matrix in memory, by `faer`. Programs use them through `ferrofuse`.
//!
//! That library is generic, and so is compiled where it is used. This crate instantiates it once, for few types.
//! Matrices are column-major, as in LAPACK. Below, one has `m` rows and `n` columns, and `k` is the smaller number.

#![forbid(unsafe_code)]

mod direct;
mod schur;
mod spectral;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use faer::traits::ComplexField;
use faer::{MatMut, MatRef, c32};

/// The type of the elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElementType {
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// A real and then an imaginary `f32`.
    C64,
}

/// What is computed, and its results. Only the last three take complex numbers, and the last takes no `f64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// `L`, from the lower triangle of `L Lᵀ`.
    Cholesky,
    /// `L` below the diagonal of `U`, where `L U` is the matrix with its rows permuted; the permutation, as `m` `i32`
    /// rows of the matrix; and LAPACK's `k` pivots, the rows that rows 0, 1, .. were swapped with in turn.
    Lu,
    /// `Q` as `m × k` and `R` as `k × n`.
    Qr,
    /// `X` such that a triangle of the matrix, times `X`, is the second input.
    SolveTriangular {
        /// Which triangle.
        upper: bool,
    },
    /// The `k` singular values, largest first, and then any `U` and `V`.
    Svd(Vectors),
    /// From the lower triangle of a Hermitian matrix, its eigenvalues in ascending order and then any eigenvectors.
    Eigh(Vectors),
    /// The complex eigenvalues, and then any eigenvectors.
    Eig(Vectors),
}

/// Which vectors come with singular values or eigenvalues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vectors {
    /// None.
    None,
    /// One on each side for each value.
    Thin,
    /// A basis of each side.
    Full,
}

/// The matrix has no such factorisation, is not finite, or made an iteration fail to converge. The results are unspecified.
#[derive(Clone, Copy, Debug)]
pub struct Undefined;

/// Applies a method to the first input, which has this `[m, n]`. All bytes are aligned to their elements.
pub fn run(
    method: Method,
    element_type: ElementType,
    shape: [usize; 2],
    inputs: &[&[u8]],
    results: &mut [&mut [u8]],
) -> Result<(), Undefined> {
    use ElementType::{C64, F32, F64};
    let a = inputs[0];
    match (method, element_type) {
        (Method::Cholesky, F32) => direct::cholesky::<f32>(matrix(a, shape), results),
        (Method::Cholesky, F64) => direct::cholesky::<f64>(matrix(a, shape), results),
        (Method::Lu, F32) => direct::lu::<f32>(matrix(a, shape), results),
        (Method::Lu, F64) => direct::lu::<f64>(matrix(a, shape), results),
        (Method::Qr, F32) => direct::qr::<f32>(matrix(a, shape), results),
        (Method::Qr, F64) => direct::qr::<f64>(matrix(a, shape), results),
        (Method::SolveTriangular { upper }, F32) => direct::solve::<f32>(matrix(a, shape), upper, inputs[1], results),
        (Method::SolveTriangular { upper }, F64) => direct::solve::<f64>(matrix(a, shape), upper, inputs[1], results),
        (Method::Svd(vectors), F32) => spectral::svd::<f32>(matrix(a, shape), vectors, results),
        (Method::Svd(vectors), F64) => spectral::svd::<f64>(matrix(a, shape), vectors, results),
        (Method::Svd(vectors), C64) => spectral::svd::<c32>(matrix(a, shape), vectors, results),
        (Method::Eigh(_), F32) => spectral::eigh::<f32>(matrix(a, shape), results),
        (Method::Eigh(_), F64) => spectral::eigh::<f64>(matrix(a, shape), results),
        (Method::Eigh(_), C64) => spectral::eigh::<c32>(matrix(a, shape), results),
        (Method::Eig(_), F32) => spectral::eig_of_real(matrix(a, shape), results),
        (Method::Eig(_), C64) => spectral::eig_of_complex(matrix(a, shape), results),
        _ => panic!("{method:?} does not take {element_type:?}"),
    }
}

/// A number that can be read from bytes, as its real part can.
trait Element: ComplexField<Real: Pod> + Pod {}

impl<T: ComplexField<Real: Pod> + Pod> Element for T {}

fn matrix<T: Pod>(bytes: &[u8], [rows, columns]: [usize; 2]) -> MatRef<'_, T> {
    MatRef::from_column_major_slice(cast_slice(bytes), rows, columns)
}

/// The matrix with this many rows that fills these bytes.
fn matrix_mut<T: Pod>(bytes: &mut [u8], rows: usize) -> MatMut<'_, T> {
    let elements = cast_slice_mut::<u8, T>(bytes);
    let columns = elements.len() / rows;
    MatMut::from_column_major_slice_mut(elements, rows, columns)
}

fn ensure(holds: bool) -> Result<(), Undefined> {
    if holds { Ok(()) } else { Err(Undefined) }
}
