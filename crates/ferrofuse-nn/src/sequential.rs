//! Layers of any kinds that run one after another.

use std::any::Any;
use std::fmt::Debug;
use std::hash::{Hash, Hasher};

use ferrofuse::{Array, Arrays, Tree, random};

use crate::closure::Closure;
use crate::{
    BatchNorm, BatchStatistics, Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, Dropout,
    Embedding, Frozen, GroupNorm, InstanceNorm, LayerNorm, Linear, Module, Pool, RmsNorm, Upsample,
};

/// A module that makes one array from one array, and so fits into a [`Sequential`].
pub trait Layer: Module + Debug + Send + Sync {
    /// The layer's result outside training.
    #[track_caller]
    fn forward(&self, x: &Array) -> Array;

    /// Its result while training: dropout draws from `key`, and batch norms add to `statistics`.
    #[track_caller]
    fn forward_in_training(&self, x: &Array, _key: &Array, _statistics: &mut Vec<BatchStatistics>) -> Array {
        self.forward(x)
    }

    /// Takes and tracks as many statistics as [`Layer::forward_in_training`] adds.
    fn track_from(&mut self, _statistics: &mut std::slice::Iter<BatchStatistics>) {}
}

/// Layers that run in order. Their parameters are named by position, as in PyTorch: `0.weight`, `2.bias`.
///
/// ```
/// # use ferrofuse::{Array, DType};
/// # use ferrofuse_nn::{Linear, Module, Sequential, activations::relu};
/// let linear = |inputs, outputs| Linear::zeros(inputs, outputs, false, DType::F32);
/// let network = Sequential::new().then(linear(4, 8)).then_fn(relu).then(linear(8, 2));
/// assert_eq!(network.forward(&Array::ones(&[3, 4], DType::F32)).shape(), [3, 2]);
/// assert_eq!(network.parameters()[1].0, "2.weight");
/// ```
#[derive(Clone, Debug, Default, Module)]
#[must_use]
pub struct Sequential(Vec<AnyLayer>);

impl Sequential {
    /// No layers, which leaves its input as it is.
    pub fn new() -> Sequential {
        Sequential::default()
    }

    /// With one more layer at the end.
    pub fn then<L: Layer + Clone>(mut self, layer: L) -> Sequential {
        let copy = |layer: &dyn Any| -> Box<dyn Layer> {
            Box::new(layer.downcast_ref::<L>().expect("a layer keeps its type").clone())
        };
        self.0.push(AnyLayer { layer: Box::new(layer), copy });
        self
    }

    /// With a function at the end, such as an activation. It takes up an index. What it captures is not trained.
    pub fn then_fn(self, f: impl Fn(&Array) -> Array + Send + Sync + 'static) -> Sequential {
        self.then(Function(Closure::new(f)))
    }

    /// Runs each layer on the result of the one before. Dropout is off, and batch norms use their running statistics.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        let mut x = x.clone();
        for AnyLayer { layer, .. } in &self.0 {
            x = layer.forward(&x);
        }
        x
    }

    /// [`Sequential::forward`] with dropout, which draws from `key`, and with each batch norm using the batch's own
    /// statistics. Return those with the loss, and [`track`](Sequential::track) them.
    #[track_caller]
    pub fn forward_training(&self, x: &Array, key: &Array) -> (Array, Vec<BatchStatistics>) {
        let mut statistics = Vec::new();
        (self.forward_in_training(x, key, &mut statistics), statistics)
    }

    /// [`BatchNorm::track`] for each batch norm.
    pub fn track(&mut self, statistics: &[BatchStatistics]) {
        self.track_from(&mut statistics.iter());
    }
}

impl Layer for Sequential {
    fn forward(&self, x: &Array) -> Array {
        Sequential::forward(self, x)
    }

    fn forward_in_training(&self, x: &Array, key: &Array, statistics: &mut Vec<BatchStatistics>) -> Array {
        let mut x = x.clone();
        for (position, AnyLayer { layer, .. }) in self.0.iter().enumerate() {
            x = layer.forward_in_training(&x, &random::fold_in(key, position), statistics);
        }
        x
    }

    fn track_from(&mut self, statistics: &mut std::slice::Iter<BatchStatistics>) {
        self.0.iter_mut().for_each(|AnyLayer { layer, .. }| layer.track_from(statistics));
    }
}

macro_rules! layers {
    ($($layer:ty),+) => {$(
        impl Layer for $layer {
            fn forward(&self, x: &Array) -> Array {
                <$layer>::forward(self, x)
            }
        }
    )+};
}

layers!(Linear, Embedding, RmsNorm, LayerNorm, GroupNorm, InstanceNorm);
layers!(Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d);

impl<const N: usize> Layer for Upsample<N> {
    fn forward(&self, x: &Array) -> Array {
        Upsample::forward(self, x)
    }
}

impl<const N: usize> Layer for Pool<N> {
    fn forward(&self, x: &Array) -> Array {
        Pool::forward(self, x)
    }
}

/// A frozen layer runs as it does outside training, so a frozen batch norm keeps its statistics.
impl<L: Layer> Layer for Frozen<L> {
    fn forward(&self, x: &Array) -> Array {
        self.0.forward(x)
    }
}

impl Layer for Dropout {
    fn forward(&self, x: &Array) -> Array {
        Dropout::forward(self, x, None)
    }

    fn forward_in_training(&self, x: &Array, key: &Array, _: &mut Vec<BatchStatistics>) -> Array {
        Dropout::forward(self, x, key)
    }
}

impl Layer for BatchNorm {
    fn forward(&self, x: &Array) -> Array {
        BatchNorm::forward(self, x)
    }

    fn forward_in_training(&self, x: &Array, _: &Array, statistics: &mut Vec<BatchStatistics>) -> Array {
        let (normalized, seen) = self.forward_training(x);
        statistics.push(seen);
        normalized
    }

    fn track_from(&mut self, statistics: &mut std::slice::Iter<BatchStatistics>) {
        if let Some(seen) = statistics.next() {
            self.track(seen);
        }
    }
}

#[derive(Clone, Debug, Module)]
struct Function(#[module(setting)] Closure);

impl Layer for Function {
    fn forward(&self, x: &Array) -> Array {
        self.0.call(x)
    }
}

/// A layer whose type is known only to the function that copies it.
#[derive(Debug)]
struct AnyLayer {
    layer: Box<dyn Layer>,
    copy: fn(&dyn Any) -> Box<dyn Layer>,
}

impl Clone for AnyLayer {
    fn clone(&self) -> AnyLayer {
        AnyLayer { layer: (self.copy)(&*self.layer), copy: self.copy }
    }
}

impl Arrays for AnyLayer {
    fn visit<'a>(&'a self, f: &mut dyn FnMut(&'a Array)) {
        self.layer.visit(f);
    }

    fn structure(&self, mut state: &mut dyn Hasher) {
        (&*self.layer as &dyn Any).type_id().hash(&mut state);
        self.layer.structure(state);
    }
}

impl Tree for AnyLayer {
    fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Array)) {
        self.layer.visit_mut(f);
    }
}

impl Module for AnyLayer {
    fn children<'a>(&'a self, f: &mut dyn FnMut(&str, &'a dyn Module)) {
        f("", &*self.layer);
    }

    fn children_mut(&mut self, f: &mut dyn FnMut(&str, &mut dyn Module)) {
        f("", &mut *self.layer);
    }
}
