//! Recurrent layers, with PyTorch's formulas and parameter names. Each is one [`scan`], so its graph has one step.

mod cells;

use std::marker::PhantomData;

use ferrofuse::{Array, Arrays, DType, ErrorKind, Result, Tree, concatenate, random, s, scan, stack};

use crate::numbers::{require, widened};
use crate::{Init, Module};

/// An Elman RNN, with `tanh`. Its state is `h`.
pub type Rnn = Recurrent<cells::TanhCell, 1>;

/// An Elman RNN, with `relu`. Its state is `h`.
pub type ReluRnn = Recurrent<cells::ReluCell, 1>;

/// Gated recurrent units. The state is `h`.
pub type Gru = Recurrent<cells::GruCell, 1>;

/// Long short-term memory. The state is `h` and `c`.
///
/// ```
/// # use ferrofuse::{Array, DType, random};
/// # use ferrofuse_nn::{Lstm, RecurrentOptions};
/// let lstm = Lstm::random(&random::key(0), 3, 8, RecurrentOptions::new().bidirectional(), DType::F32);
/// let (outputs, [h, c]) = lstm.forward(&Array::ones(&[4, 10, 3], DType::F32), None);
/// assert_eq!((outputs.shape(), h.shape()), (&[4, 10, 16][..], &[2, 4, 8][..]));
/// ```
pub type Lstm = Recurrent<cells::LstmCell, 2>;

/// The settings of a [`Recurrent`] network.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RecurrentOptions {
    layers: usize,
    directions: usize,
    bias: bool,
}

impl RecurrentOptions {
    /// One layer that runs forward, with biases.
    pub fn new() -> RecurrentOptions {
        RecurrentOptions { layers: 1, directions: 1, bias: true }
    }

    /// This many stacked layers, each of which takes the outputs of the one before.
    pub fn layers(self, layers: usize) -> RecurrentOptions {
        RecurrentOptions { layers, ..self }
    }

    /// Each layer also runs backward, and concatenates the outputs of both directions.
    pub fn bidirectional(self) -> RecurrentOptions {
        RecurrentOptions { directions: 2, ..self }
    }

    /// Whether the layers have biases.
    pub fn bias(self, bias: bool) -> RecurrentOptions {
        RecurrentOptions { bias, ..self }
    }
}

impl Default for RecurrentOptions {
    fn default() -> RecurrentOptions {
        RecurrentOptions::new()
    }
}

/// Layers of one kind of cell, whose state is `N` arrays: an [`Rnn`], a [`ReluRnn`], a [`Gru`] or an [`Lstm`].
#[derive(Clone, Debug)]
pub struct Recurrent<C, const N: usize> {
    /// For each layer, those of the forward direction, and then any of the reverse one.
    weights: Vec<CellWeights>,
    directions: usize,
    cell: PhantomData<C>,
}

/// The parameters of one layer in one direction.
#[derive(Clone, Debug, Module)]
struct CellWeights {
    weight_ih: Array,
    weight_hh: Array,
    bias_ih: Option<Array>,
    bias_hh: Option<Array>,
}

impl<C: cells::Cell<N>, const N: usize> Recurrent<C, N> {
    /// A network to train or to load into. As in PyTorch, all parameters are uniform within `1 / √hidden`.
    #[track_caller]
    pub fn random(key: &Array, inputs: usize, hidden: usize, options: RecurrentOptions, dtype: DType) -> Self {
        let RecurrentOptions { layers, directions, bias } = options;
        let (init, gates) = (Init::Uniform((hidden.max(1) as f64).sqrt().recip()), C::GATES * hidden);
        let mut weights = Vec::new();
        for number in 0..layers * directions {
            let [for_ih, for_hh, for_bias_ih, for_bias_hh] = random::split(&random::fold_in(key, number));
            let width = if number < directions { inputs } else { directions * hidden };
            weights.push(CellWeights {
                weight_ih: init.sample(&for_ih, &[gates, width], dtype),
                weight_hh: init.sample(&for_hh, &[gates, hidden], dtype),
                bias_ih: bias.then(|| init.sample(&for_bias_ih, &[gates], dtype)),
                bias_hh: bias.then(|| init.sample(&for_bias_hh, &[gates], dtype)),
            });
        }
        Recurrent { weights, directions, cell: PhantomData }
    }

    /// From `[batch, steps, inputs]` to the last layer's outputs, `[batch, steps, directions · hidden]`, and the state
    /// after the last step.
    ///
    /// Each array of a state is `[layers · directions, batch, hidden]`. Without one, the first step starts from zeros.
    /// Between steps the state is kept in at least `f32`.
    #[track_caller]
    pub fn forward(&self, x: &Array, state: Option<&[Array; N]>) -> (Array, [Array; N]) {
        let mut last = None;
        let given: Vec<&Array> = [x].into_iter().chain(state.into_iter().flatten()).collect();
        let outputs = Array::op(C::NAME, &given, || {
            let (outputs, state) = self.run(x, &self.first_state(x, state)?);
            state.iter().try_for_each(Array::check)?;
            last = Some(state);
            Ok(outputs)
        });
        let last = last.filter(|_| outputs.check().is_ok());
        (outputs.clone(), last.unwrap_or_else(|| std::array::from_fn(|_| outputs.clone())))
    }

    fn first_state(&self, x: &Array, given: Option<&[Array; N]>) -> Result<[Array; N]> {
        require(!self.weights.is_empty(), ErrorKind::Value, || "the network needs at least one layer".to_owned())?;
        self.arrays().into_iter().try_for_each(Array::check)?;
        let (inputs, hidden) = (self.weights[0].weight_ih.dim(1), self.weights[0].weight_hh.dim(1));
        require(x.ndim() == 3 && x.dim(2) == inputs, ErrorKind::Shape, || {
            format!("the network takes [batch, steps, {inputs}], not {:?}", x.shape())
        })?;
        let shape = [self.weights.len(), x.dim(0), hidden];
        let state = given.cloned().unwrap_or_else(|| std::array::from_fn(|_| Array::zeros(&shape, x.dtype())));
        for given in state.iter().map(Array::shape) {
            require(given == shape, ErrorKind::Shape, || format!("a state is {shape:?}, not {given:?}"))?;
        }
        Ok(state)
    }

    fn run(&self, x: &Array, state: &[Array; N]) -> (Array, [Array; N]) {
        let (mut steps, mut last) = (x.swapaxes(0, 1), Vec::new());
        for layer in self.weights.chunks(self.directions) {
            let mut outputs = Vec::new();
            for (direction, weights) in layer.iter().enumerate() {
                let in_order = |steps: &Array| if direction == 0 { steps.clone() } else { steps.flip(0) };
                let first = state.each_ref().map(|part| part.slice(s![last.len()]));
                let (state, output) = weights.run::<C, N>(&in_order(&steps), &first);
                outputs.push(in_order(&output));
                last.push(state);
            }
            steps = concatenate(&outputs, -1);
        }
        let part = |at: usize| stack(&last.iter().map(|state| &state[at]).collect::<Vec<_>>(), 0);
        (steps.swapaxes(0, 1), std::array::from_fn(part))
    }
}

impl CellWeights {
    /// The last state and each step's `h`, for `[steps, batch, inputs]`. The inputs of all steps take one product.
    fn run<C: cells::Cell<N>, const N: usize>(&self, steps: &Array, first: &[Array; N]) -> ([Array; N], Array) {
        let with_bias = |product: &Array, bias: &Option<Array>| match bias {
            Some(bias) => widened(product) + bias,
            None => widened(product),
        };
        let products = steps.matmul(&self.weight_ih.t());
        let dtype = products.dtype();
        // If the cell sums both projections, both biases can be added outside the loop, which makes their gradient one sum.
        let (outside, inside) = if C::SUMS_PROJECTIONS { (&self.bias_hh, &None) } else { (&None, &self.bias_hh) };
        let step = |state: &[Array; N], from_input: &Array| {
            let from_state = with_bias(&state[0].astype(dtype).matmul(&self.weight_hh.t()), inside);
            let next = C::step(from_input, &from_state, state).map(|part| part.astype(from_input.dtype()));
            let output = next[0].astype(dtype);
            (next, output)
        };
        let from_inputs = with_bias(&with_bias(&products, &self.bias_ih), outside);
        let first = first.each_ref().map(|part| part.astype(from_inputs.dtype()));
        let (last, outputs) = scan(step, &first, &from_inputs);
        (last.map(|part| part.astype(dtype)), outputs)
    }
}

impl<C, const N: usize> Arrays for Recurrent<C, N> {
    fn visit<'a>(&'a self, f: &mut dyn FnMut(&'a Array)) {
        self.weights.visit(f);
    }

    fn structure(&self, state: &mut dyn std::hash::Hasher) {
        state.write_usize(self.directions);
        self.weights.structure(state);
    }
}

impl<C, const N: usize> Tree for Recurrent<C, N> {
    fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Array)) {
        self.weights.visit_mut(f);
    }
}

impl<C: 'static, const N: usize> Module for Recurrent<C, N> {
    fn children<'a>(&'a self, f: &mut dyn FnMut(&str, &'a dyn Module)) {
        for (number, weights) in self.weights.iter().enumerate() {
            weights.children(&mut |name, child| f(&pytorch_name(name, number, self.directions), child));
        }
    }

    fn children_mut(&mut self, f: &mut dyn FnMut(&str, &mut dyn Module)) {
        for (number, weights) in self.weights.iter_mut().enumerate() {
            weights.children_mut(&mut |name, child| f(&pytorch_name(name, number, self.directions), child));
        }
    }
}

/// PyTorch's name for a parameter of the weights with this index, such as `weight_ih_l1_reverse`.
fn pytorch_name(name: &str, index: usize, directions: usize) -> String {
    format!("{name}_l{}{}", index / directions, if index % directions == 1 { "_reverse" } else { "" })
}
