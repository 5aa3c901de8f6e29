//! The matrix of a layer, which may be dense or quantised.

use ferrofuse::{Array, Arrays, DType, Quantized, Tree, shape};

use crate::Module;

/// The matrix `[outputs, inputs]` of a [`Linear`](crate::Linear) or an [`Embedding`](crate::Embedding), or a stack of
/// them. Its parameter is called `weight`. A quantised one is frozen, and may also have `scales` and `biases`.
///
/// ```
/// # use ferrofuse::{Array, DType};
/// # use ferrofuse_nn::{Linear, Module, Weight};
/// let mut layer = Linear::new(Array::ones(&[2, 64], DType::F32), None);
/// layer.try_update(|_, weight: &mut Weight| {
///     *weight = weight.dense().quantize(4, 64).into();
///     weight.check()
/// })?;
/// assert_eq!(layer.forward(&Array::ones(&[64], DType::F32)).to_vec::<f32>()?, [64.0; 2]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
pub struct Weight {
    stored: Stored,
    /// `[outer, inner]` of [`Weight::with_columns_transposed`], if the columns are stored in that order.
    #[tree(setting)]
    pub(crate) grid: Option<[usize; 2]>,
}

#[derive(Clone, Debug, Tree)]
enum Stored {
    Dense(Array),
    Packed(Quantized),
}

const PART_NAMES: [&str; 3] = ["weight", "scales", "biases"];

impl From<Array> for Weight {
    fn from(dense: Array) -> Weight {
        Weight { stored: Stored::Dense(dense), grid: None }
    }
}

impl From<Quantized> for Weight {
    fn from(packed: Quantized) -> Weight {
        Weight { stored: Stored::Packed(packed), grid: None }
    }
}

impl Weight {
    /// The logical shape, however the weight is packed.
    pub fn shape(&self) -> Vec<usize> {
        match &self.stored {
            Stored::Dense(dense) => dense.shape().to_vec(),
            Stored::Packed(packed) => packed.shape(),
        }
    }

    /// The float type that the weight has, or dequantises to.
    pub fn dtype(&self) -> DType {
        match &self.stored {
            Stored::Dense(dense) => dense.dtype(),
            Stored::Packed(packed) => packed.dtype(),
        }
    }

    /// The error that the weight carries.
    pub fn check(&self) -> ferrofuse::Result<()> {
        match &self.stored {
            Stored::Dense(dense) => dense.check(),
            Stored::Packed(packed) => packed.check(),
        }
    }

    /// The weight in another float type. A quantised one stays packed.
    #[track_caller]
    pub fn astype(&self, dtype: DType) -> Weight {
        let stored = match &self.stored {
            Stored::Dense(dense) => Stored::Dense(dense.astype(dtype)),
            Stored::Packed(packed) => Stored::Packed(packed.astype(dtype)),
        };
        Weight { stored, ..*self }
    }

    /// The weight as a plain array, dequantised if need be.
    #[track_caller]
    pub fn dense(&self) -> Array {
        self.in_logical_order(match &self.stored {
            Stored::Dense(dense) => dense.clone(),
            Stored::Packed(packed) => packed.dequantize(),
        })
    }

    /// The packed data, if the weight is quantised.
    pub fn quantized(&self) -> Option<&Quantized> {
        match &self.stored {
            Stored::Dense(_) => None,
            Stored::Packed(packed) => Some(packed),
        }
    }

    /// Undoes a permutation of the columns, such as llama.cpp's reordering of value heads in a GGUF file.
    ///
    /// The result's columns are `[outer, inner, run]`, flattened, and those of `self` are `[inner, outer, run]`.
    /// Packed columns cannot be moved, so a quantised weight reorders its input instead.
    #[track_caller]
    pub fn with_columns_transposed(self, outer: usize, inner: usize) -> Weight {
        let weight = Weight { grid: Some([outer, inner]), ..self };
        if weight.quantized().is_some() { weight } else { weight.dense().into() }
    }

    /// A quantised weight's format and column order, as a file's metadata has them.
    pub(crate) fn format_name(&self) -> Option<String> {
        let grid = self.grid.map(|[outer, inner]| format!(" with columns transposed {outer} by {inner}"));
        Some(format!("{}{}", self.quantized()?.format(), grid.unwrap_or_default()))
    }

    /// `x · selfᵀ`.
    #[track_caller]
    pub(crate) fn multiply(&self, x: &Array) -> Array {
        match &self.stored {
            Stored::Dense(dense) => x.matmul(&dense.t()),
            Stored::Packed(packed) => transposed_runs(x, self.grid).quantized_matmul(packed),
        }
    }

    /// [`Weight::multiply`] by the matrices of a stack that `indices` name.
    #[track_caller]
    pub(crate) fn multiply_routed(&self, x: &Array, indices: &Array) -> Array {
        match &self.stored {
            Stored::Dense(dense) => x.gather_matmul(&dense.swapaxes(-1, -2), indices),
            Stored::Packed(packed) => transposed_runs(x, self.grid).gather_quantized_matmul(packed, indices),
        }
    }

    /// The rows that `ids` name.
    #[track_caller]
    pub(crate) fn rows(&self, ids: &Array) -> Array {
        self.in_logical_order(match &self.stored {
            Stored::Dense(dense) => dense.take(ids, 0),
            Stored::Packed(packed) => packed.take(ids),
        })
    }

    #[track_caller]
    fn in_logical_order(&self, stored: Array) -> Array {
        transposed_runs(&stored, self.grid.map(|[outer, inner]| [inner, outer]))
    }
}

/// The last axis as a grid of equal runs, transposed.
#[track_caller]
fn transposed_runs(x: &Array, grid: Option<[usize; 2]>) -> Array {
    let Some([outer, inner]) = grid else { return x.clone() };
    x.reshape(shape![x.size() / x.dim(-1).max(1), outer, inner, -1]).swapaxes(1, 2).reshape(x.shape())
}

impl Module for Weight {
    fn children<'a>(&'a self, f: &mut dyn FnMut(&str, &'a dyn Module)) {
        PART_NAMES.into_iter().zip(self.arrays()).for_each(|(name, part)| f(name, part));
    }

    fn children_mut(&mut self, f: &mut dyn FnMut(&str, &mut dyn Module)) {
        let mut names = PART_NAMES.into_iter();
        self.visit_mut(&mut |part| f(names.next().unwrap_or_default(), part));
    }

    fn is_frozen(&self) -> bool {
        self.quantized().is_some()
    }
}
