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

use ferrofuse::{Array, DType, Device, Error, ErrorKind, Result, Tree, value_and_grad, r#where};

pub use self::gradients::{Accumulator, clip_grad_norm, global_norm};
use self::rules::check_range;
pub use self::rules::{Adafactor, Adam, AdamW, Lion, Muon, Progress, RmsProp, Rule, Sgd};
pub use self::schedule::Schedule;
use crate::module::find;
use crate::numbers::{require, widened};
use crate::parameters::{self, Optional, check_fit, check_shape};
use crate::{Module, Parameters};

/// The value of `learning_rate` while the schedule decides the rate.
const SCHEDULED: f32 = -1.0;

/// Updates the [trainable](Module::trainable) parameters of a module by a [`Rule`].
///
/// It is a module itself: [`save`](Module::save) and [`load`](Module::load) it with the model to resume exactly. For a
/// half-precision parameter it keeps `f32` master weights and rounds from those, so that small steps are not lost. Where
/// something else has changed the parameter since, such as a load, the next step starts from the parameter.
#[derive(Clone, Debug, Module)]
pub struct Optimizer {
    #[module(setting)]
    rules: Vec<Arc<dyn Rule>>,
    /// The index in `rules` of each parameter that does not follow the first.
    #[module(setting)]
    rule_of: BTreeMap<String, usize>,
    #[module(setting)]
    schedule: Schedule,
    #[module(setting)]
    max_norm: Option<f64>,
    steps: Array,
    /// The rate that the program has set, or [`SCHEDULED`].
    learning_rate: Optional,
    state: BTreeMap<String, ParameterState>,
}

/// The optimizer state of one parameter.
#[derive(Clone, Debug, Module)]
struct ParameterState {
    /// The `f32` master weights of a half-precision parameter.
    master: Option<Array>,
    moments: Vec<Array>,
}

impl Optimizer {
    /// An optimizer for the parameters of `model`. The learning rate is a number or a [`Schedule`].
    pub fn new(rule: impl Rule, learning_rate: impl Into<Schedule>, model: &impl Module) -> Optimizer {
        Optimizer::for_module(Arc::new(rule), learning_rate.into(), model)
    }

    fn for_module(rule: Arc<dyn Rule>, schedule: Schedule, model: &dyn Module) -> Optimizer {
        let mut state = BTreeMap::new();
        for (name, parameter) in parameters::trainable(model) {
            state.insert(name, ParameterState::new(&*rule, &parameter));
        }
        let device = find::<Array>(model).first().map_or_else(Device::current, |(_, array)| array.device().clone());
        Optimizer {
            rules: vec![rule],
            rule_of: BTreeMap::new(),
            schedule,
            max_norm: None,
            steps: device.scope(|| Array::zeros(&[], DType::I32)),
            learning_rate: Optional(device.scope(|| Array::scalar(SCHEDULED))),
            state,
        }
    }

    /// Updates some of the model's [trainable](Module::trainable) parameters by another rule, at the same learning rate.
    ///
    /// ```
    /// # use ferrofuse::DType;
    /// # use ferrofuse_nn::{Linear, Module, optim::{AdamW, Muon, Optimizer}};
    /// # let model = Linear::zeros(4, 4, true, DType::F32);
    /// let mut matrices = model.trainable();
    /// matrices.retain(|_, parameter| parameter.ndim() == 2);
    /// let optimizer = Optimizer::new(AdamW::new(), 1e-3, &model).rule_for(&matrices, Muon::new().match_adamw());
    /// ```
    #[must_use]
    pub fn rule_for(mut self, parameters: &Parameters, rule: impl Rule) -> Optimizer {
        for (name, parameter) in parameters {
            self.state.insert(name.clone(), ParameterState::new(&rule, parameter));
            self.rule_of.insert(name.clone(), self.rules.len());
        }
        self.rules.push(Arc::new(rule));
        self
    }

    /// Scales the gradients down before each update, so that their [`global_norm`] is at most `max_norm`.
    #[must_use]
    pub fn clip_norm(self, max_norm: f64) -> Optimizer {
        Optimizer { max_norm: Some(max_norm), ..self }
    }

    /// The number of updates so far, an `i32`. Those that were skipped do not count.
    pub fn steps(&self) -> &Array {
        &self.steps
    }

    /// The learning rate of the next update.
    pub fn learning_rate(&self) -> Array {
        let Optional(set) = &self.learning_rate;
        r#where(&set.equal(SCHEDULED), self.schedule.at(&self.steps), set)
    }

    /// Uses this rate from the next update on, in place of the schedule. It is saved with the optimizer.
    ///
    /// The rate is an array on the device, so a compiled step is not traced again.
    pub fn set_learning_rate(&mut self, rate: f64) -> Result<()> {
        check_range("a learning rate", rate, f64::INFINITY)?;
        self.learning_rate = Optional(self.steps.device().scope(|| Array::scalar(rate as f32)));
        Ok(())
    }

    /// Updates `model` by the gradient of `loss`, and returns the loss from before.
    ///
    /// That may be a tree whose first array is the loss. If anything fails, so does the result, and nothing changes.
    /// Nor does anything change if the loss or the gradients' [`global_norm`] is not finite; the loss is then NaN.
    #[track_caller]
    pub fn step<M: Module + Clone, O: Tree + Clone>(&mut self, model: &mut M, loss: impl Fn(&M) -> O) -> O {
        let (mut value, gradients) =
            value_and_grad(|chosen: &Parameters| loss(&model.with(chosen)))(&model.trainable());
        let loss = value.arrays().first().map(|&loss| loss.clone());
        let is_applied = Array::op("Optimizer::step", &[], || self.update_if_finite(model, &gradients, loss.as_ref()));
        if is_applied.check().is_err() {
            return value.map_arrays(|_| is_applied.clone());
        }
        // The loss is the first array of `value`.
        let mut reported = loss.map(|loss| r#where(&is_applied.to(loss.device()), loss, f64::NAN));
        value.visit_mut(&mut |array| {
            if let Some(loss) = reported.take() {
                *array = loss;
            }
        });
        value
    }

    /// Updates `model` by `gradients`, which have the names of its parameters. After an error nothing has changed.
    ///
    /// If their [`global_norm`] is not finite, the update is skipped, as [`Optimizer::steps`] shows.
    ///
    /// Like any op this is lazy: outside a compiled step, evaluate the model and the optimizer after each update.
    #[track_caller]
    pub fn update(&mut self, model: &mut impl Module, gradients: &impl Module) -> Result<()> {
        Array::op("Optimizer::update", &[], || self.update_if_finite(model, gradients, None)).check()
    }

    /// Returns a bool array that says whether the update is applied. The device decides that, so a compiled step can skip too.
    fn update_if_finite(
        &mut self,
        model: &mut dyn Module,
        gradients: &dyn Module,
        loss: Option<&Array>,
    ) -> Result<Array> {
        self.rules.iter().try_for_each(|rule| rule.check()).and(self.schedule.check())?;
        let mut parameters = parameters::trainable(model);
        let known = parameters.keys().eq(self.state.keys());
        require(known, ErrorKind::Value, || "the optimizer was made for a module with other parameters".to_owned())?;
        let gradients = matching(&parameters, gradients)?;
        let (gradients, norm) = match self.max_norm {
            Some(max_norm) => clip_grad_norm(&gradients, max_norm),
            None => (gradients.clone(), global_norm(&gradients)),
        };
        let learning_rate = self.learning_rate();
        let is_valid_rate = learning_rate.isfinite() & learning_rate.greater_equal(0);
        let mut is_applied = norm.isfinite().to(self.steps.device()) & is_valid_rate;
        if let Some(loss) = loss {
            is_applied &= loss.isfinite().all(..).to(self.steps.device());
        }
        is_applied.check()?;

        let progress = Progress { learning_rate, step: (&self.steps + 1).astype(DType::F32) };
        let mut state = self.state.clone();
        for (((name, parameter), entry), gradient) in parameters.iter_mut().zip(state.values_mut()).zip(&gradients) {
            let rule = &*self.rules[self.rule_of.get(name).copied().unwrap_or(0)];
            entry.check(name, rule, parameter)?;
            let mut moments = entry.moments.clone();
            let next = rule.apply(&entry.full_precision(parameter), gradient, &mut moments, &progress);
            next.check().map_err(|error| Error::new(error.kind(), format!("`{name}`: {}", error.message())))?;
            for (kept, moment) in entry.moments.iter_mut().zip(moments) {
                *kept = r#where(&is_applied, moment, &*kept);
            }
            if let Some(master) = &mut entry.master {
                *master = r#where(&is_applied, &next, &*master);
            }
            *parameter = r#where(&is_applied, next.astype(parameter.dtype()), &*parameter);
        }
        parameters::update(model, &parameters)?;
        self.steps = &self.steps + is_applied.astype(DType::I32);
        self.state = state;
        Ok(is_applied)
    }
}

impl ParameterState {
    fn new(rule: &dyn Rule, parameter: &Array) -> ParameterState {
        let wide = widened(parameter);
        let zeros = |shape: &Vec<usize>| wide.device().scope(|| Array::zeros(&shape[..], wide.dtype()));
        let moments = rule.moment_shapes(wide.shape()).iter().map(zeros).collect();
        ParameterState { master: (wide.dtype() != parameter.dtype()).then_some(wide), moments }
    }

    /// Checks that this was made for a parameter of that shape.
    fn check(&self, name: &str, rule: &dyn Rule, parameter: &Array) -> Result<()> {
        self.master.iter().try_for_each(|master| check_fit(name, master, parameter))?;
        let mut moments = self.moments.iter().zip(rule.moment_shapes(parameter.shape()));
        moments.try_for_each(|(moment, shape)| moment.check().and(check_shape(name, moment.shape(), &shape)))
    }

    /// The parameter in at least `f32`: the master copy, wherever that still rounds to it.
    fn full_precision(&self, parameter: &Array) -> Array {
        match &self.master {
            Some(master) => r#where(&master.astype(parameter.dtype()).equal(parameter), master, widened(parameter)),
            None => widened(parameter),
        }
    }
}

/// The gradient of each parameter, in at least `f32`.
fn matching(parameters: &Parameters, gradients: &dyn Module) -> Result<Vec<Array>> {
    let by_name = parameters::by_name(gradients);
    let find = |(name, parameter): (&String, &Array)| {
        let missing = || Error::new(ErrorKind::Value, format!("there is no gradient for `{name}`"));
        let gradient = by_name.get(name).ok_or_else(missing)?;
        check_fit(name, parameter, gradient).map(|()| widened(gradient))
    };
    parameters.iter().map(find).collect()
}
