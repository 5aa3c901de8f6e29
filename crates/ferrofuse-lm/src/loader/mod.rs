//! The entry points that load a model: on one device, on the ranks of a group, or as a draft model.

mod draft_model;

use std::path::Path;

use crate::memory::{self, MemoryPlan};
use crate::parallel::{self, Task};
use crate::ranks::Ranks;
use crate::{Error, LoadOptions, Model, Result, engine};

impl Model {
    /// Loads the checkpoint in a folder or a GGUF file.
    ///
    /// Weights that a GPU has no room for, by [`available_memory`](ferrofuse::Device::available_memory), stay
    /// [on the host](Model::host_weights). A run that cannot fit all the same is refused before any weight is read.
    pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Model> {
        if let Some(parallel) = options.parallelism() {
            parallel::check_is_rank_0(parallel)?;
            return parallel::load(path.as_ref(), options, parallel);
        }
        memory::fit(Model::lazy(path.as_ref(), options, !options.random_weights)?)?.materialize()
    }

    /// The memory that a run with a full context will need. It loads no weights.
    ///
    /// If [`Model::load`] would now keep weights on the host, it is the plan for that split and its context. With
    /// [`LoadOptions::parallel`], it is that of the rank which needs the most.
    pub fn plan(path: impl AsRef<Path>, options: &LoadOptions) -> Result<MemoryPlan> {
        match options.parallelism() {
            Some(parallel) => {
                parallel::check_is_rank_0(parallel)?;
                parallel::plan(path.as_ref(), options, parallel)
            }
            None => Model::described(path.as_ref(), options)?.planned(),
        }
    }

    /// What every rank but the first calls in place of [`Model::load`] or [`Model::plan`], with the same
    /// [`LoadOptions::parallel`]. It takes part in all that rank 0 does with the model, and returns when that drops it.
    ///
    /// The context, the batch and whether the weights are random are those of rank 0.
    ///
    /// If it fails, the other ranks still wait for this one. End the job then, with
    /// [`abort`](ferrofuse::distributed::abort).
    ///
    /// ```no_run
    /// use ferrofuse_lm::{Generator, LoadOptions, Model, Parallel};
    ///
    /// let (world, mut options) = (ferrofuse::distributed::init()?, LoadOptions::default());
    /// options.parallel = Some(Parallel::Tensor(world.clone()));
    /// if world.rank() > 0 {
    ///     return Model::follow("SmolLM2-360M-Instruct", &options);
    /// }
    /// let generator = Generator::load("SmolLM2-360M-Instruct", &options)?;
    /// # Ok::<(), ferrofuse_lm::Error>(())
    /// ```
    pub fn follow(path: impl AsRef<Path>, options: &LoadOptions) -> Result<()> {
        let Some(parallel) = options.parallel.as_ref().filter(|parallel| parallel.group().rank() > 0) else {
            return Err(Error::Invalid("only a rank after the first can follow; set `parallel`".to_owned()));
        };
        let ranks = Ranks::new(parallel.group());
        let outcome = ranks.receive().and_then(|task: Task| {
            if task.only_plans {
                parallel::plan(path.as_ref(), &task.apply(options), parallel)?;
                return ranks.receive();
            }
            let model = parallel::load(path.as_ref(), &task.apply(options), parallel)?;
            model.device().scope(|| engine::follow(&model, &ranks))
        });
        // Rank 0 is done with the model, or reports its own failure.
        if matches!(outcome, Err(Error::Stopped)) { Ok(()) } else { outcome }
    }
}
