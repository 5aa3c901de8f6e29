//! Trains an adapter. Forward pass, backward pass and update are one compiled step.

use std::sync::Arc;

use ferrofuse::distributed::{Group, broadcast};
use ferrofuse::{
    Array, Compiled, CompiledStateful, DType, Tree, compile, compile_stateful, eval, random, value_and_grad,
};
use ferrofuse_nn::distributed::average_gradients;
use ferrofuse_nn::losses::{CrossEntropyOptions, cross_entropy_in_chunks};
use ferrofuse_nn::optim::{AdamW, Optimizer, clip_grad_norm};
use ferrofuse_nn::{Linear, Lora, Module, Parameters};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::adapter_files::AdapterFiles;
use super::batches::{Batch, Batches, Inputs};
use super::dataset::Origin;
use super::{Dataset, Settings, fingerprint};
use crate::checkpoint::layer_index;
use crate::quantization::is_router;
use crate::{Decoder, Error, Model, Pass, Result, adapter, parallel};

const MAX_GRADIENT_NORM: f64 = 1.0;
/// In `f16` the loss is multiplied by this, or the small gradients of a mean over many tokens would round to zero.
const F16_LOSS_SCALE: f64 = 128.0;

/// From a batch and its weight among those of all ranks, to the loss and the norm of its gradient.
type Update = Box<dyn Fn(&mut State, &(Inputs, Array)) -> (Array, Array) + Send>;
/// From the factors and a batch to the loss.
type EvalLoss = Box<dyn Fn(&(Parameters, Inputs)) -> Array + Send>;

/// The arrays that training changes.
#[derive(Clone, Module)]
pub(super) struct State {
    pub factors: Parameters,
    optimizer: Optimizer,
}

/// The sum of the losses of some targets, and their number.
#[derive(Clone, Copy, Default)]
struct LossSum {
    sum: f64,
    count: f64,
}

impl LossSum {
    fn mean(self) -> f32 {
        (self.sum / self.count) as f32
    }

    fn over_ranks(self, group: &Group) -> LossSum {
        let mut total = LossSum::default();
        for bytes in group.all_gather_bytes([self.sum, self.count].map(f64::to_le_bytes).as_flattened()) {
            let (numbers, _) = bytes.as_chunks();
            total.sum += f64::from_le_bytes(numbers[0]);
            total.count += f64::from_le_bytes(numbers[1]);
        }
        total
    }
}

/// The losses of a run so far, in nats for each token that is learnt.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct History {
    /// The loss of each step's batch, before its update.
    pub losses: Vec<f32>,
    /// The losses of the held-out examples, each with the number of steps that came before it.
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

/// Trains a LoRA adapter. The model's weights are frozen, and may be quantised.
pub struct Trainer {
    /// The model as it was loaded.
    pub(super) base: Model,
    /// The model with the initial factors.
    pub(super) decoder: Arc<Decoder>,
    pub(super) state: State,
    pub(super) history: History,
    /// Everything that the result depends on, by name.
    pub(super) fingerprint: Value,
    pub(super) origin: Origin,
    pub(super) adapter_files: AdapterFiles,
    /// The ranks that train together, if there are several.
    group: Option<Group>,
    batches: Batches,
    update: CompiledStateful<Update, (Array, Array)>,
    eval_loss: Compiled<EvalLoss, Array>,
}

impl Trainer {
    /// A run at its start. One whose longest batch cannot fit on the device is refused.
    pub fn new(model: &Model, data: Dataset, settings: &Settings) -> Result<Trainer> {
        Trainer::start(model, data, settings, None)
    }

    /// The same with data parallelism. Every rank loads the whole model and all of the data, and makes the same calls.
    ///
    /// Each trains on a batch of its own, and the run equals that of one process with the global batch.
    pub fn in_group(model: &Model, data: Dataset, settings: &Settings, group: &Group) -> Result<Trainer> {
        Trainer::start(model, data, settings, Some(group.clone()))
    }

    fn start(model: &Model, data: Dataset, settings: &Settings, group: Option<Group>) -> Result<Trainer> {
        settings.check()?;
        if model.ranks.is_some() {
            return Err(Error::Unsupported("each rank needs the whole model to train; use --parallel data".into()));
        }
        if !model.decoder().has_lm_head() {
            return Err(Error::Unsupported(
                "this model gives embeddings, and cannot be trained to predict tokens".into(),
            ));
        }
        let batch = settings.batch * group.as_ref().map_or(1, Group::size);
        let fingerprint = fingerprint::of(model, &data, &Settings { batch, ..settings.clone() })?;
        if let Some((group, fields)) = group.as_ref().zip(fingerprint.as_object()) {
            let facts = fields.iter().map(|(name, value)| (format!("the run's `{name}`"), value.clone()));
            parallel::check_ranks_agree(group, &facts.collect())?;
        }
        let Dataset { examples, origin, adapter_files, .. } = data;

        let decoder = Arc::new(model.device().scope(|| adapted(model.decoder(), settings))?);
        let factors = adapter::factors(&decoder);
        let optimizer = Optimizer::new(AdamW::new().weight_decay(0.0), settings.schedule(), &factors);
        let state = State { factors, optimizer };
        let batches = Batches::new(examples, settings, group.as_ref())?;
        let loss_scale = if model.dtype() == DType::F16 { F16_LOSS_SCALE } else { 1.0 };
        let update = compile_stateful(update(decoder.clone(), settings.recompute, loss_scale, group.clone()));
        let eval_loss = compile(eval_loss(decoder.clone()));

        let trainer = Trainer {
            base: model.clone(),
            decoder,
            state,
            history: History::default(),
            fingerprint,
            origin,
            adapter_files,
            group,
            batches,
            update,
            eval_loss,
        };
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
        (self.batches.training_count(), self.batches.held_out_count())
    }

    /// Trains on the next batch. A loss or a gradient that is not finite is an error, and the step does not count.
    pub fn step(&mut self) -> Result<Step> {
        let (loss, norm, tokens) = self.base.device().clone().scope(|| {
            let batch = self.batches.at(self.history.losses.len())?;
            let (loss, norm) = self.update.call(&mut self.state, &(batch.inputs, Array::scalar(batch.loss_weight)));
            eval(&(&loss, &norm, &self.state))?;
            Ok::<_, Error>((loss.item()?, norm.item()?, batch.global_tokens))
        })?;
        let step = self.history.losses.len() + 1;
        finite(loss, "loss", step).and(finite(norm, "gradient", step))?;
        self.history.losses.push(loss);
        Ok(Step { loss, tokens })
    }

    /// Measures the loss of the held-out examples, if there are any, and adds it to the history once for each step.
    pub fn measure_held_out(&mut self) -> Result<Option<f32>> {
        let steps = self.history.losses.len();
        if self.batches.held_out_count() > 0 && self.history.held_out.last().is_none_or(|&(at, _)| at != steps) {
            let mut total = self.total_loss(&mut self.batches.held_out())?;
            if let Some(group) = &self.group {
                total = total.over_ranks(group);
            }
            self.history.held_out.push((steps, finite(total.mean(), "loss", steps)?));
        }
        Ok(self.history.held_out.last().map(|&(_, loss)| loss))
    }

    /// Fails if the loss is not finite after the latest update, which the loss of that step cannot show.
    pub(super) fn check_factors(&self) -> Result<()> {
        let total = self.total_loss(&mut std::iter::once_with(|| self.batches.sample()))?;
        finite(total.mean(), "loss", self.history.losses.len()).map(drop)
    }

    /// Whether this is the rank that reads and writes the run's folder.
    pub(super) fn is_rank_0(&self) -> bool {
        self.group.as_ref().is_none_or(|group| group.rank() == 0)
    }

    /// Returns once rank 0 has called it too.
    pub(super) fn wait_for_rank_0(&self) {
        if let Some(group) = &self.group {
            group.broadcast_bytes(&[], 0);
        }
    }

    /// Gives all ranks the state and the history of rank 0.
    pub(super) fn broadcast_state(&mut self) -> Result<()> {
        let Some(group) = &self.group else { return Ok(()) };
        let history = group.broadcast_bytes(json!(self.history).to_string().as_bytes(), 0);
        self.history = serde_json::from_slice(&history).map_err(|error| Error::Invalid(error.to_string()))?;
        self.state.visit_mut(&mut |array| *array = broadcast(array, 0, group));
        Ok(eval(&self.state)?)
    }

    fn total_loss(&self, batches: &mut dyn Iterator<Item = Batch>) -> Result<LossSum> {
        self.base.device().scope(|| {
            let mut total = LossSum::default();
            for Batch { inputs, target_count } in batches {
                let loss: f32 = self.eval_loss.call(&(self.state.factors.clone(), inputs)).item()?;
                total.sum += f64::from(loss) * target_count as f64;
                total.count += target_count as f64;
            }
            Ok(total)
        })
    }

    fn check_memory(&self) -> Result<()> {
        let largest = || (self.batches.largest(), Array::scalar(1.0f32));
        let needed = self.base.device().scope(|| self.update.memory(&self.state, &largest()))? as u64;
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
    /// Only some of the logits exist at a time. `recompute` turns on gradient checkpointing, layer by layer.
    pub fn loss(&self, tokens: &Array, targets: &Array, recompute: bool) -> Array {
        let pass = Pass::whole(tokens);
        let hidden = self.run(tokens, &mut if recompute { pass.in_checkpoints() } else { pass });
        cross_entropy_in_chunks(|rows| self.logits(rows), &hidden, targets, &CrossEntropyOptions::new())
    }
}

fn eval_loss(decoder: Arc<Decoder>) -> EvalLoss {
    Box::new(move |(factors, (tokens, targets))| decoder.with(factors).loss(tokens, targets, false))
}

fn update(decoder: Arc<Decoder>, recompute: bool, loss_scale: f64, group: Option<Group>) -> Update {
    Box::new(move |State { factors, optimizer }, ((tokens, targets), weight)| {
        let scaled_loss = |factors: &Parameters| decoder.with(factors).loss(tokens, targets, recompute) * loss_scale;
        let local = value_and_grad(scaled_loss)(factors);
        let (loss, gradients) = match &group {
            Some(group) => average_gradients(&local.map_arrays(|mean| mean * weight.astype(mean.dtype())), group),
            None => local,
        };
        let (gradients, norm) = clip_grad_norm(&gradients.map_arrays(|scaled| scaled / loss_scale), MAX_GRADIENT_NORM);
        let outcome = loss.check().and_then(|()| optimizer.update(factors, &gradients));
        (outcome.map_or_else(Array::failed, |()| loss / loss_scale), norm)
    })
}

/// The decoder with new factors on the linear layers of its blocks, unless it has an adapter already.
///
/// In a mixture of experts the MLPs get none, since PEFT stores the factors of experts in another layout.
fn adapted(decoder: &Decoder, settings: &Settings) -> Result<Decoder> {
    let mut decoder = decoder.clone();
    if !decoder.find::<Lora>().is_empty() {
        return Ok(decoder);
    }
    let has_experts = decoder.find::<Linear>().iter().any(|(name, _)| name.contains(".experts."));
    let is_in_mlp = |name: &str| name.contains(".mlp.") || name.contains(".feed_forward.");
    let is_adapted = |name: &str| layer_index(name).is_some() && !is_router(name) && !(has_experts && is_in_mlp(name));
    // The seed's own key shuffles the examples.
    let key = random::key(!settings.seed);
    let mut count = 0;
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
    if value.is_finite() {
        return Ok(value);
    }
    let remedy = "lower the learning rate, or use a wider float type";
    Err(Error::Invalid(format!("the {name} is not finite at step {step} ({value}); {remedy}")))
}
