//! The methods of `ferrofuse-linalg` as one primitive on batches of matrices.

use ferrofuse_linalg::{ElementType, Method, Vectors};

use super::{Triangle, batch_axes, derivatives, solve, square_size};
use crate::error::ensure;
use crate::{Array, Custom, DType, HostArray, Result};

/// The results of a method for each matrix. The inputs have one type and the same batch axes.
pub(super) fn factorize<const N: usize>(method: Method, inputs: &[&Array]) -> Result<[Array; N]> {
    inputs.iter().try_for_each(|input| input.check())?;
    let (a, is_spectral) = (inputs[0], matches!(method, Method::Svd(_) | Method::Eigh(_) | Method::Eig(_)));
    ensure!(is_spectral || !a.is_complex(), DType, "it is not defined for c64");
    ensure!(a.dim(-2).max(a.dim(-1)) <= i32::MAX as usize, Size, "a matrix has fewer than 2³¹ rows and columns");
    if !matches!(method, Method::Lu | Method::Qr | Method::Svd(_)) {
        square_size(a)?;
    }
    let width = inputs[inputs.len() - 1].dim(-1);
    let op = Factorization { method, dtype: a.dtype(), shape: [a.dim(-2), a.dim(-1)], width };
    let stored: Vec<Array> = inputs.iter().zip(op.inputs()).map(|(input, operand)| operand.store(input)).collect();
    let results = Array::custom(op, &stored.iter().collect::<Vec<_>>())?;
    let operands = op.outputs();
    let results: [Array; N] = std::array::from_fn(|at| operands[at].load(&results[at]));
    results.iter().try_for_each(Array::check).map(|()| results)
}

#[derive(Clone, Copy)]
struct Factorization {
    method: Method,
    dtype: DType,
    /// The rows and columns of the first input.
    shape: [usize; 2],
    /// The columns of the last input.
    width: usize,
}

/// One vector or matrix of a batch. The primitive stores a matrix column-major, and complex numbers as pairs.
struct Operand {
    shape: Vec<usize>,
    dtype: DType,
}

impl Operand {
    fn new(shape: &[usize], dtype: DType) -> Operand {
        Operand { shape: shape.to_vec(), dtype }
    }

    fn transposed(&self, x: Array) -> Array {
        if self.shape.len() == 2 { x.matrix_transpose() } else { x }
    }

    fn store(&self, x: &Array) -> Array {
        self.transposed(x.clone()).lowered().clone()
    }

    fn load(&self, stored: &Array) -> Array {
        self.transposed(stored.clone().raised(self.dtype == DType::C64))
    }

    fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

impl Factorization {
    fn inputs(self) -> Vec<Operand> {
        let is_solve = matches!(self.method, Method::SolveTriangular { .. });
        let right_hand_side = is_solve.then(|| Operand::new(&[self.shape[0], self.width], self.dtype));
        [Operand::new(&self.shape, self.dtype)].into_iter().chain(right_hand_side).collect()
    }

    fn outputs(self) -> Vec<Operand> {
        let ([m, n], k) = (self.shape, self.shape[0].min(self.shape[1]));
        let matrix = |rows: usize, columns: usize| Operand::new(&[rows, columns], self.dtype);
        let values = Operand::new(&[k], if self.dtype == DType::C64 { DType::F32 } else { self.dtype });
        match self.method {
            Method::Cholesky | Method::SolveTriangular { .. } => vec![matrix(m, self.width)],
            Method::Lu => vec![matrix(m, n), Operand::new(&[m], DType::I32), Operand::new(&[k], DType::I32)],
            Method::Qr => vec![matrix(m, k), matrix(k, n)],
            Method::Svd(Vectors::None) | Method::Eigh(Vectors::None) => vec![values],
            Method::Svd(Vectors::Thin) => vec![values, matrix(m, k), matrix(n, k)],
            Method::Svd(Vectors::Full) => vec![values, matrix(m, m), matrix(n, n)],
            Method::Eigh(_) => vec![values, matrix(n, n)],
            Method::Eig(Vectors::None) => vec![Operand::new(&[n], DType::C64)],
            Method::Eig(_) => vec![Operand::new(&[n], DType::C64), Operand::new(&[n, n], DType::C64)],
        }
    }
}

fn loaded(operands: &[Operand], stored: &[Array]) -> Vec<Array> {
    operands.iter().zip(stored).map(|(operand, stored)| operand.load(stored)).collect()
}

impl Custom for Factorization {
    fn name(&self) -> &'static str {
        match self.method {
            Method::Cholesky => "cholesky",
            Method::Lu => "lu",
            Method::Qr => "qr",
            Method::SolveTriangular { .. } => "solve_triangular",
            Method::Svd(_) => "svd",
            Method::Eigh(_) => "eigh",
            Method::Eig(_) => "eig",
        }
    }

    fn results(&self, inputs: &[&Array]) -> Result<Vec<(Vec<usize>, DType)>> {
        let a = self.inputs()[0].load(inputs[0]);
        let stored = |Operand { shape, dtype }: Operand| {
            let shape = batch_axes(&a).iter().chain(shape.iter().rev()).copied();
            if dtype == DType::C64 { (shape.chain([2]).collect(), DType::F32) } else { (shape.collect(), dtype) }
        };
        Ok(self.outputs().into_iter().map(stored).collect())
    }

    /// For an empty input, the only results that have elements are full bases and the row permutation: identities.
    fn decompose(&self, inputs: &[&Array]) -> Result<Option<Vec<Array>>> {
        if inputs.iter().all(|input| input.size() > 0) {
            return Ok(None);
        }
        let result = |(operand, (shape, dtype)): (Operand, (Vec<usize>, DType))| match operand.shape[..] {
            _ if shape.contains(&0) => Array::literal(0, &shape, dtype),
            [count] => Array::positions(&[count])?.spread(&shape),
            _ => operand.store(&Array::eye(operand.shape[0], operand.dtype)).checked()?.spread(&shape),
        };
        self.outputs().into_iter().zip(self.results(inputs)?).map(result).collect::<Result<_>>().map(Some)
    }

    fn run(&self, inputs: &[HostArray<&[u8]>], results: &mut [HostArray<&mut [u8]>]) -> Result<()> {
        let element_type = match self.dtype {
            DType::F32 => ElementType::F32,
            DType::F64 => ElementType::F64,
            _ => ElementType::C64,
        };
        let outputs = self.outputs();
        let mut inputs: Vec<_> =
            inputs.iter().zip(self.inputs()).map(|(x, operand)| x.bytes.chunks(operand.bytes())).collect();
        let mut results: Vec<_> =
            results.iter_mut().zip(&outputs).map(|(x, operand)| x.bytes.chunks_mut(operand.bytes())).collect();
        while let Some(read) = inputs.iter_mut().map(Iterator::next).collect::<Option<Vec<_>>>() {
            let mut written: Vec<&mut [u8]> = results.iter_mut().filter_map(Iterator::next).collect();
            if ferrofuse_linalg::run(self.method, element_type, self.shape, &read, &mut written).is_err() {
                // With all bits set, a float is a NaN.
                for (bytes, operand) in written.iter_mut().zip(&outputs) {
                    bytes.fill(if operand.dtype == DType::I32 { 0 } else { 0xff });
                }
            }
        }
        Ok(())
    }

    fn vjp(
        &self,
        inputs: &[Array],
        results: &[Array],
        cotangents: &[Option<Array>],
        _: &[bool],
    ) -> Result<Vec<Option<Array>>> {
        let (operands, outputs) = (self.inputs(), self.outputs());
        let cotangents: Vec<_> =
            outputs.iter().zip(cotangents).map(|(operand, g)| Some(operand.load(g.as_ref()?))).collect();
        let pulled =
            derivatives::pull_back(self.method, &loaded(&operands, inputs), &loaded(&outputs, results), &cotangents)?;
        Ok(operands.iter().zip(pulled).map(|(operand, g)| Some(operand.store(&g))).collect())
    }

    fn vmap(&self, inputs: &[Array], _: &[bool]) -> Result<Vec<Array>> {
        let (Method::SolveTriangular { upper }, [a, b]) = (self.method, &loaded(&self.inputs(), inputs)[..]) else {
            return Array::custom(*self, &[&inputs[0]]);
        };
        let x = solve::triangular(a, b, if upper { Triangle::Upper } else { Triangle::Lower })?;
        Ok(vec![self.outputs()[0].store(&x)])
    }
}
