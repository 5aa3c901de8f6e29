//! Trains an adapter. Forward pass, backward pass and update are one compiled step.

use std::sync::Arc;

use ferrofuse::{
    Array, Compiled, CompiledStateful, DType, Tree, compile, compile_stateful, eval, random, value_and_grad,
};
use ferrofuse_nn::losses::{CrossEntropyOptions, cross_entropy_in_chunks};
use ferrofuse_nn::optim::{AdamW, Optimizer, clip_grad_norm};
use ferrofuse_nn::{Linear, Lora, Module, Parameters};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::adapter_files::AdapterFiles;
use super::batches::{Batch, Batches, Inputs};
use super::dataset::Origin;
use super::{Dataset, Settings, identity};
use crate::checkpoint::layer_index;
use crate::quantization::is_router;
use crate::{Decoder, Error, Model, Pass, Result, adapter};

const MAX_GRADIENT_NORM: f64 = 1.0;
/// In `f16` the loss is multiplied by this, or the small gradients of a mean over many tokens would round to zero.
const F16_LOSS_SCALE: f64 = 128.0;

/// Gives the loss and the norm of its gradient.
type Update = Box<dyn Fn(&mut State, &Inputs) -> (Array, Array) + Send>;
type Measure = Box<dyn Fn(&(Parameters, Inputs)) -> Array + Send>;

/// The arrays that training changes.
#[derive(Clone, Module)]
pub(super) struct State {
    pub factors: Parameters,
    optimizer: Optimizer,
}

/// The losses of a run so far, in nats for each token that is learnt.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct History {
    /// That of each step's batch, before its update.
    pub losses: Vec<f32>,
    /// That of the held-out examples, each with the number of steps that came before it.
    pub held_out: Vec<(usize, f32)>,
}

/// What one step did.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Step {
    /// The loss of its batch, before the update.
    pub loss: f32,
    /// The tokens of its examples, without padding.
    pub tokens: usize,
}

/// Trains LoRA factors beside a model's weights, which stay as they are and may be quantised.
pub struct Trainer {
    /// The model as it was loaded.
    pub(super) base: Model,
    /// The model with its first factors.
    pub(super) decoder: Arc<Decoder>,
    pub(super) state: State,
    pub(super) history: History,
    /// Everything that the result depends on, by name.
    pub(super) identity: Value,
    pub(super) origin: Origin,
    pub(super) adapter_files: AdapterFiles,
    batches: Batches,
    update: CompiledStateful<Update, (Array, Array)>,
    measure: Compiled<Measure, Array>,
}

impl Trainer {
    /// A run at its start. One whose longest batch cannot fit on the device is refused.
    pub fn new(model: &Model, data: Dataset, settings: &Settings) -> Result<Trainer> {
        settings.check()?;
        if !model.decoder().has_head() {
            return Err(Error::Unsupported(
                "this model gives embeddings, and cannot be trained to predict tokens".into(),
            ));
        }
        let identity = identity::of(model, &data, settings)?;
        let Dataset { examples, origin, adapter_files, .. } = data;

        let decoder = Arc::new(model.device().scope(|| adapted(model.decoder(), settings))?);
        let factors = adapter::factors(&decoder);
        let optimizer = Optimizer::new(AdamW::new().weight_decay(0.0), settings.schedule(), &factors);
        let (state, batches) = (State { factors, optimizer }, Batches::new(examples, settings)?);
        let loss_scale = if model.dtype() == DType::F16 { F16_LOSS_SCALE } else { 1.0 };
        let update = compile_stateful(update(decoder.clone(), settings.recompute, loss_scale));
        let measured = decoder.clone();
        let measure: Measure =
            Box::new(move |(factors, (tokens, targets))| measured.with(factors).loss(tokens, targets, false));
        let (measure, history) = (compile(measure), History::default());

        let base = model.clone();
        let trainer =
            Trainer { base, decoder, state, history, identity, origin, adapter_files, batches, update, measure };
        eval(&trainer.state)?;
        trainer.check_memory()?;
        Ok(trainer)
    }

    /// The losses so far. There is one for each step that is done.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// How many examples are trained on, and how many are held out.
    pub fn example_counts(&self) -> (usize, usize) {
        self.batches.counts()
    }

    /// Trains on the next batch. A loss or a gradient that is not finite is an error, and the step does not count.
    pub fn step(&mut self) -> Result<Step> {
        let (loss, norm, tokens) = self.base.device().clone().scope(|| {
            let batch = self.batches.at(self.history.losses.len())?;
            let (loss, norm) = self.update.call(&mut self.state, &batch.inputs);
            eval(&(&loss, &norm, &self.state))?;
            Ok::<_, Error>((loss.item()?, norm.item()?, batch.tokens))
        })?;
        let step = self.history.losses.len() + 1;
        finite(loss, "loss", step).and(finite(norm, "gradient", step))?;
        self.history.losses.push(loss);
        Ok(Step { loss, tokens })
    }

    /// Measures the loss of the held-out examples, if there are any, and adds it to the history once for each step.
    pub fn measure_held_out(&mut self) -> Result<Option<f32>> {
        let steps = self.history.losses.len();
        if self.batches.counts().1 > 0 && self.history.held_out.last().is_none_or(|&(at, _)| at != steps) {
            let loss = self.mean_loss(self.batches.held_out())?;
            self.history.held_out.push((steps, loss));
        }
        Ok(self.history.held_out.last().map(|&(_, loss)| loss))
    }

    /// Fails if the latest update has spoilt the factors, which its own loss cannot show.
    pub(super) fn check_factors(&self) -> Result<()> {
        self.mean_loss(std::iter::once_with(|| self.batches.sample())).map(drop)
    }

    fn mean_loss(&self, batches: impl Iterator<Item = Batch>) -> Result<f32> {
        self.base.device().scope(|| {
            let (mut sum, mut count) = (0.0, 0);
            for Batch { inputs, weight, .. } in batches {
                let loss: f32 = self.measure.call(&(self.state.factors.clone(), inputs)).item()?;
                (sum, count) = (sum + f64::from(loss) * weight as f64, count + weight);
            }
            finite((sum / count as f64) as f32, "loss", self.history.losses.len())
        })
    }

    fn check_memory(&self) -> Result<()> {
        let needed = self.base.device().scope(|| self.update.memory(&self.state, &self.batches.largest()))? as u64;
        match self.base.device().available_memory() {
            Some(free) if needed > free => Err(Error::Invalid(format!(
                "the longest batch needs {} MiB and the device has {} MiB free; \
                 use --recompute, or a smaller --batch or --max-length",
                needed >> 20,
                free >> 20
            ))),
            _ => Ok(()),
        }
    }
}

impl Decoder {
    /// The mean cross-entropy of the `targets` that follow `tokens`, both `[batch, length]`. Negative ones do not count.
    ///
    /// Only some of the logits exist at a time. With `recompute`, a gradient keeps one array for each layer.
    pub fn loss(&self, tokens: &Array, targets: &Array, recompute: bool) -> Array {
        let pass = Pass::whole(tokens);
        let hidden = self.run(tokens, &mut if recompute { pass.in_checkpoints() } else { pass });
        cross_entropy_in_chunks(|rows| self.logits(rows), &hidden, targets, &CrossEntropyOptions::new())
    }
}

fn update(decoder: Arc<Decoder>, recompute: bool, loss_scale: f64) -> Update {
    Box::new(move |State { factors, optimizer }, (tokens, targets)| {
        let scaled_loss = |factors: &Parameters| decoder.with(factors).loss(tokens, targets, recompute) * loss_scale;
        let (loss, gradients) = value_and_grad(scaled_loss)(factors);
        let (gradients, norm) = clip_grad_norm(&gradients.map_arrays(|scaled| scaled / loss_scale), MAX_GRADIENT_NORM);
        let outcome = loss.check().and_then(|()| optimizer.update(factors, &gradients));
        (outcome.map_or_else(Array::failed, |()| loss / loss_scale), norm)
    })
}

/// The decoder with new factors on the linear layers of its blocks, unless it has an adapter already.
///
/// In a mixture of experts only the layers that mix tokens get them, since PEFT keeps those of experts another way.
fn adapted(decoder: &Decoder, settings: &Settings) -> Result<Decoder> {
    let mut decoder = decoder.clone();
    if !decoder.find::<Lora>().is_empty() {
        return Ok(decoder);
    }
    let has_experts = decoder.find::<Linear>().iter().any(|(name, _)| name.contains(".experts."));
    let is_in_mlp = |name: &str| name.contains(".mlp.") || name.contains(".feed_forward.");
    let is_adapted = |name: &str| layer_index(name).is_some() && !is_router(name) && !(has_experts && is_in_mlp(name));
    // The order of the examples has the key of the seed itself.
    let (key, mut count) = (random::key(!settings.seed), 0);
    decoder.try_update(|name, layer: &mut Linear| match layer.shape()[..] {
        [outputs, inputs] if is_adapted(name) => {
            count += 1;
            layer.adapt(Lora::random(&random::fold_in(&key, count), inputs, outputs, settings.rank, settings.scale()))
        }
        _ => Ok(()),
    })?;
    Ok(decoder)
}

fn finite(value: f32, name: &str, step: usize) -> Result<f32> {
    let remedy = "lower the learning rate, or use a wider float type";
    let problem = || Error::Invalid(format!("the {name} is not finite at step {step} ({value}); {remedy}"));
    Some(value).filter(|value| value.is_finite()).ok_or_else(problem)
}
