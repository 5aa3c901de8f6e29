//! Optimizers. All of their state is arrays, so a whole training step compiles and replays in place.
//!
//! ```
//! use ferrofuse::{Array, DType, compile_stateful};
//! use ferrofuse_nn::Linear;
//! use ferrofuse_nn::optim::{Optimizer, Sgd};
//!
//! let model = Linear::zeros(1, 1, true, DType::F32);
//! let mut state = (Optimizer::new(Sgd::new(), 0.25, &model), model);
//! let step = compile_stateful(|(optimizer, model): &mut (Optimizer, Linear), (x, y): &(Array, Array)| {
//!     optimizer.step(model, |model| (model.forward(x) - y).square().mean(..))
//! });
//! let batch = (Array::ones(&[4, 1], DType::F32), Array::full(&[4, 1], 3.0f32));
//! assert_eq!(step.call(&mut state, &batch).item::<f32>()?, 9.0);
//! assert_eq!(step.call(&mut state, &batch).item::<f32>()?, 0.0);
//! # Ok::<(), ferrofuse::Error>(())
//! ```

mod gradients;
mod rules;
mod schedule;

use std::collections::BTreeMap;
use std::sync::Arc;

use ferrofuse::{Array, DType, Device, Error, ErrorKind, Result, Tree, value_and_grad};

pub use self::gradients::{Accumulator, clip_grad_norm, global_norm};
pub use self::rules::{Adam, AdamW, Progress, Rule, Sgd};
pub use self::schedule::Schedule;
use crate::numbers::{require, widened};
use crate::parameters::check_fit;
use crate::{Module, Parameters};

/// Moves the [trainable](Module::trainable) parameters of a module by a [`Rule`].
///
/// It is a module itself: [`save`](Module::save) and [`load`](Module::load) it with the model to go on exactly. For a
/// parameter of a half type it keeps the `f32` value and rounds from that, so that small steps are not lost.
#[derive(Clone, Debug, Module)]
pub struct Optimizer {
    #[module(setting)]
    rule: Arc<dyn Rule>,
    #[module(setting)]
    schedule: Schedule,
    #[module(setting)]
    max_norm: Option<f64>,
    steps: Array,
    state: BTreeMap<String, Slot>,
}

/// What is kept for one parameter.
#[derive(Clone, Debug, Module)]
struct Slot {
    master: Option<Array>,
    moments: Vec<Array>,
}

impl Optimizer {
    /// An optimizer for `model` with the values that it has now. The learning rate is a number or a [`Schedule`].
    pub fn new(rule: impl Rule, learning_rate: impl Into<Schedule>, model: &impl Module) -> Optimizer {
        let slot = |parameter: Array| {
            let wide = widened(&parameter);
            let zeros = |_| wide.device().scope(|| Array::zeros(wide.shape(), wide.dtype()));
            let moments = (0..rule.moments()).map(zeros).collect();
            Slot { master: (wide.dtype() != parameter.dtype()).then_some(wide), moments }
        };
        let state = model.trainable().into_iter().map(|(name, parameter)| (name, slot(parameter))).collect();
        let device = model.arrays().first().map_or_else(Device::current, |array| array.device().clone());
        let steps = device.scope(|| Array::zeros(&[], DType::I32));
        Optimizer { rule: Arc::new(rule), schedule: learning_rate.into(), max_norm: None, steps, state }
    }

    /// Scales the gradients down before each update, so that their [`global_norm`] is at most `max_norm`.
    #[must_use]
    pub fn clip_norm(self, max_norm: f64) -> Optimizer {
        Optimizer { max_norm: Some(max_norm), ..self }
    }

    /// The number of updates so far, an `i32`.
    pub fn steps(&self) -> &Array {
        &self.steps
    }

    /// The learning rate of the next update.
    pub fn learning_rate(&self) -> Array {
        self.schedule.at(&self.steps)
    }

    /// Updates `model` by the gradient of `loss`, and returns the loss from before.
    ///
    /// That may be a tree whose first array is the loss. If anything fails, so does the result, and nothing changes.
    #[track_caller]
    pub fn step<M: Module + Clone, O: Tree + Clone>(&mut self, model: &mut M, loss: impl Fn(&M) -> O) -> O {
        let (value, gradients) = value_and_grad(|chosen: &Parameters| loss(&model.with(chosen)))(&model.trainable());
        match self.update(model, &gradients) {
            Ok(()) => value,
            Err(error) => value.map_arrays(|_| Array::failed(error.clone())),
        }
    }

    /// Updates `model` by `gradients`, which have the names of its parameters. After an error nothing has changed.
    ///
    /// Like any op this is lazy: outside a compiled step, evaluate the model and the optimizer after each update.
    pub fn update(&mut self, model: &mut impl Module, gradients: &impl Module) -> Result<()> {
        self.rule.check().and(self.schedule.check())?;
        let mut parameters = model.trainable();
        let known = parameters.keys().eq(self.state.keys());
        require(known, ErrorKind::Value, || "the optimizer was made for a module with other parameters".to_owned())?;
        let mut gradients = matching(&parameters, gradients)?;
        if let Some(max_norm) = self.max_norm {
            gradients = clip_grad_norm(&gradients, max_norm).0;
        }
        let (steps, mut state) = (&self.steps + 1, self.state.clone());
        let progress = Progress { learning_rate: self.learning_rate(), step: steps.astype(DType::F32) };
        for ((parameter, slot), gradient) in parameters.values_mut().zip(state.values_mut()).zip(&gradients) {
            let exact = slot.master.as_mut().unwrap_or(parameter);
            *exact = self.rule.apply(exact, gradient, &mut slot.moments, &progress);
            if let Some(master) = &slot.master {
                *parameter = master.clone();
            }
        }
        model.update(&parameters)?;
        (self.steps, self.state) = (steps, state);
        Ok(())
    }
}

/// The gradient of each parameter, in at least `f32`.
fn matching(parameters: &Parameters, gradients: &impl Module) -> Result<Vec<Array>> {
    let by_name: BTreeMap<String, &Array> = gradients.parameters().into_iter().collect();
    let find = |(name, parameter): (&String, &Array)| {
        let missing = || Error::new(ErrorKind::Value, format!("there is no gradient for `{name}`"));
        let gradient = by_name.get(name).ok_or_else(missing)?;
        check_fit(name, parameter, gradient).map(|()| widened(gradient))
    };
    parameters.iter().map(find).collect()
}
