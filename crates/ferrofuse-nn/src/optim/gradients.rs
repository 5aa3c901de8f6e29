//! Gradient clipping and gradient accumulation.

use ferrofuse::{Array, Arrays, DType, ErrorKind, Operand, Tree, r#where};

use crate::Module;
use crate::numbers::{in_full_precision, require, widened};

/// The L2 norm of all elements of a tree together, in at least `f32`.
pub fn global_norm(arrays: &impl Arrays) -> Array {
    let squares = arrays.arrays().into_iter().map(|array| widened(array).square().sum(..));
    squares.reduce(|total, square| total + square).unwrap_or_else(|| Array::zeros(&[], DType::F32)).sqrt()
}

/// The gradients, scaled down if their [`global_norm`] is above `max_norm`, and that norm before clipping.
#[track_caller]
pub fn clip_grad_norm<T: Tree + Clone>(gradients: &T, max_norm: f64) -> (T, Array) {
    let norm = global_norm(gradients);
    let factor = Array::op("clip_grad_norm", &[&norm], || {
        require(max_norm > 0.0, ErrorKind::Value, || format!("gradients cannot be clipped to a norm of {max_norm}"))?;
        Ok((max_norm / (&norm + 1e-6)).minimum(1))
    });
    (gradients.map_arrays(|gradient| in_full_precision(gradient, |gradient| gradient * &factor)), norm)
}

/// Adds up the gradients of several micro-batches in `f32`, to update once as if they were one batch.
#[derive(Clone, Debug, Module)]
pub struct Accumulator<M> {
    sums: M,
    weight: Array,
}

impl<M: Module + Clone> Accumulator<M> {
    /// An empty sum of gradients like `parameters`.
    pub fn new(parameters: &M) -> Accumulator<M> {
        let zeros = |like: &Array| like.device().scope(|| Array::zeros(like.shape(), widened(like).dtype()));
        let weight = parameters.arrays().first().map_or_else(|| Array::scalar(0.0f32), |like| zeros(&like.sum(..)));
        Accumulator { sums: parameters.map_arrays(zeros), weight }
    }

    /// Adds the gradients of a mean loss over `weight` items: the examples or the counted tokens of their batch.
    #[track_caller]
    pub fn add(&mut self, gradients: &M, weight: impl Operand) {
        let mut terms = gradients.arrays().into_iter();
        let fits = terms.clone().map(Array::shape).eq(self.sums.arrays().into_iter().map(Array::shape));
        self.weight = Array::op("Accumulator::add", &[], || {
            terms.clone().try_for_each(Array::check)?;
            require(fits, ErrorKind::Shape, || "the gradients do not have the parameters' shapes".to_owned())?;
            Ok(&self.weight + &weight)
        });
        self.sums.visit_mut(&mut |sum| {
            if let Some(term) = terms.next() {
                *sum += widened(term) * &weight;
            }
        });
    }

    /// The weighted mean of what was added, in at least `f32`. The sum is empty again afterwards.
    pub fn take(&mut self) -> M {
        let weight = r#where(&self.weight.equal(0), 1, &self.weight);
        let mean = self.sums.map_arrays(|sum| sum / &weight);
        *self = Accumulator::new(&self.sums);
        mean
    }
}
