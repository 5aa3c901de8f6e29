//! Tensor and pipeline parallelism: one model on the ranks of a group.
//!
//! Rank 0 holds the embedding and the LM head, and runs the engine. The others hold only their shard of the layers and
//! of the cache, and run the passes that rank 0 broadcasts.

mod agreement;
mod pipeline;
mod tensor;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use ferrofuse::distributed::{Group, Placement};
use ferrofuse::{Array, DType, Device, Tree};
use ferrofuse_nn::Module;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::agreement::check_ranks_agree;
use crate::cache::{Batch, Cache, CacheSize, Distribution, Pass, Readers};
use crate::checkpoint::layer_index;
use crate::ranks::Ranks;
use crate::{DraftKind, Error, LoadOptions, MemoryPlan, Model, Parallel, Result, memory, source};

/// Rank 0's first message: whether it loads or only plans, and the options that depend on its job rather than on the
/// model.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Task {
    pub only_plans: bool,
    context: Option<usize>,
    batch: usize,
    random_weights: bool,
    reserved_bytes: u64,
    room_for_engine: bool,
}

impl Task {
    pub fn apply(self, options: &LoadOptions) -> LoadOptions {
        let Task { context, batch, random_weights, reserved_bytes, room_for_engine, .. } = self;
        LoadOptions { context, batch, random_weights, reserved_bytes, room_for_engine, ..options.clone() }
    }
}

/// Refuses to load or plan on another rank, which would mistake rank 0's first message for a later one.
pub(crate) fn check_is_rank_0(parallel: &Parallel) -> Result<()> {
    match parallel.group().rank() {
        0 => Ok(()),
        rank => Err(Error::Invalid(format!(
            "only rank 0 loads or plans a model that is spread over ranks; call `Model::follow` on rank {rank}"
        ))),
    }
}

/// Opens this rank's shard of a model without reading its weights. Every rank calls it, the others once they have
/// received rank 0's [`Task`].
fn open_shard(path: &Path, options: &LoadOptions, parallel: &Parallel, only_plans: bool) -> Result<Model> {
    // This comes before anything that can fail, because dropping it on rank 0 is what releases the other ranks.
    let group = parallel.group();
    let ranks = Ranks::new(group);
    options.check()?;
    if !matches!(options.draft, DraftKind::None | DraftKind::Auto) {
        return Err(Error::Unsupported(Ranks::NO_DRAFTS.to_owned()));
    }
    let device = options.device.clone().unwrap_or_else(Device::current);
    device.check()?;
    let &LoadOptions { context, batch, random_weights, reserved_bytes, room_for_engine, .. } = options;
    ranks.broadcast(&Task { only_plans, context, batch, random_weights, reserved_bytes, room_for_engine });
    share_memory(&device, group);

    // The files are memory-mapped on the host, so slicing a shard there reads no other bytes, and only the shard is
    // uploaded.
    let on_host = LoadOptions {
        device: Some(Device::cpu()),
        parallel: None,
        draft: DraftKind::None,
        images: false,
        ..options.clone()
    };
    let has_weights = !random_weights && (!only_plans || source::has_tensors(path)?);
    let mut model = Model::lazy(path, &on_host, has_weights)?;
    // A plan reads no weights, so it neither waits for their digest nor needs them on every machine.
    let weights = (!random_weights && !only_plans).then_some(path);
    agreement::check_models(&ranks, &model, weights, parallel)?;

    let (stages, state_stages) = Device::cpu().scope(|| stages(&model))?;
    let places = match parallel {
        Parallel::Pipeline(_) => pipeline::places(&ranks, &model, &stages, state_stages.len(), &device)?,
        Parallel::Tensor(_) => tensor::split(&mut model, &source::family(path)?.0, group, state_stages.len())?,
    };
    let keepers = state_stages.iter().map(|stages| stages.iter().map(|&stage| places[stage]).collect()).collect();
    let distribution = Distribution { group: group.clone(), places, keepers };
    let is_own =
        |stages: &BTreeSet<usize>| distribution.is_here(stages.iter().map(|&stage| distribution.places[stage]));
    let own: HashSet<String> = stages.into_iter().filter(|(_, stages)| is_own(stages)).map(|(name, _)| name).collect();
    model.decoder_mut().keep_local(&own, &device, distribution);

    if device != Device::cpu() {
        model.overheads = Arc::default();
    }
    (model.options.device, model.device, model.ranks) = (Some(device.clone()), device, Some(Arc::new(ranks)));
    Ok(model)
}

/// [`Model::load`] on each rank. The context is the longest that fits on all.
pub(crate) fn load(path: &Path, options: &LoadOptions, parallel: &Parallel) -> Result<Model> {
    let mut model = memory::fit(open_shard(path, options, parallel, false)?)?;
    model.context = gather(&model, model.context)?.into_iter().fold(model.context, usize::min);
    let model = model.materialize()?;
    Device::cpu().clear_cache();
    Ok(model)
}

/// [`Model::plan`] on each rank, which gives the plan of the one that needs the most.
pub(crate) fn plan(path: &Path, options: &LoadOptions, parallel: &Parallel) -> Result<MemoryPlan> {
    let model = open_shard(path, options, parallel, true)?;
    let own = model.planned()?;
    Ok(gather(&model, own)?.into_iter().max_by_key(MemoryPlan::total_bytes).unwrap_or(own))
}

fn gather<T: Serialize + DeserializeOwned>(model: &Model, own: T) -> Result<Vec<T>> {
    model.ranks.as_ref().expect("the model is spread").gather(&own)
}

/// Ranks on one device would otherwise each plan for all of its memory.
fn share_memory(device: &Device, group: &Group) {
    let share = device.total_memory().map(|total| total / group.ranks_on_device() as u64);
    if let Some(share) = share.filter(|&share| device.available_memory().is_some_and(|free| free > share)) {
        device.set_memory_limit(device.memory().active + share as usize);
    }
}

/// For each parameter's name, the stages that read it.
type ParameterStages = HashMap<String, BTreeSet<usize>>;

/// Traces a forward pass to find the stages that read each parameter, and those that read each layer's state.
fn stages(model: &Model) -> Result<(ParameterStages, Vec<BTreeSet<usize>>)> {
    const PAGE_SIZE: usize = 64;
    // Layers may share one placeholder array, which would then seem to be read by all of them.
    let decoder = model.decoder().map_arrays(Array::copy);
    let zeros = |shape: &[usize]| Array::zeros(shape, DType::I32);
    let (names, arrays): (Vec<String>, Vec<&Array>) = decoder.parameters().into_iter().unzip();
    let (tokens, pages) = (zeros(&[1, 1]), model.context().div_ceil(PAGE_SIZE));
    let (batch, mut cache) =
        (Batch::new(zeros(&[1]), zeros(&[1, pages])), Cache::new(model, CacheSize::new(pages, PAGE_SIZE, 1)));
    let mut pass = if model.is_encoder() {
        Pass::padded(&tokens, &batch.lengths)
    } else {
        Pass::cached(&[(&tokens, &batch)], &mut cache)
    };
    let Readers { of_arrays, of_states: mut state_stages } =
        pass.readers(&arrays, |tokens, pass| decoder.run(tokens, pass))?;
    state_stages.resize(decoder.states().len(), BTreeSet::new());
    let head = |tokens: &Array, _: &mut Pass| {
        let hidden = tokens.astype(model.dtype()).broadcast_to(&[1, decoder.hidden_size()]);
        if decoder.has_lm_head() { decoder.logits(&hidden) } else { decoder.last_hidden_state(&hidden) }
    };
    let in_head = Pass::whole(&tokens).readers(&arrays, head)?.of_arrays;
    let mut stages = ParameterStages::new();
    for ((name, mut readers), in_head) in names.into_iter().zip(of_arrays).zip(in_head) {
        readers.extend(in_head);
        stages.insert(name, readers);
    }

    // Another kind of pass may read a parameter that this one did not. That is kept with the rest of its layer, or else
    // on rank 0.
    let mut layer_stages: HashMap<usize, BTreeSet<usize>> = HashMap::new();
    for (layer, stages) in stages.iter().filter_map(|(name, stages)| Some((layer_index(name)?, stages))) {
        layer_stages.entry(layer).or_default().extend(stages);
    }
    for (name, stages) in stages.iter_mut().filter(|(_, stages)| stages.is_empty()) {
        let own_layer = layer_index(name).map(|layer| &layer_stages[&layer]).filter(|stages| !stages.is_empty());
        *stages = own_layer.cloned().unwrap_or_else(|| [0].into());
    }
    Ok((stages, state_stages))
}

/// The place of every stage, given those of the layers. The first stage, the embedding, is always on rank 0.
fn after_rank_0(layers: impl Iterator<Item = Placement>) -> Vec<Placement> {
    [Placement::Rank(0)].into_iter().chain(layers).collect()
}
