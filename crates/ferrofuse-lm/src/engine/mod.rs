//! The generation loop: continuous batching over a paged KV cache, with prefix caching, chunked prefill, preemption and
//! speculative decoding.
//!
//! In each step the scheduler picks the tokens to compute, the packer lays them out as forward passes, the runner
//! queues those on the device, and the sampler picks the next tokens. The host waits only for the results of the step
//! before. A step that verifies drafts is the exception, since its results decide where the next one starts.
//!
//! A *page* is what vLLM calls a block of the KV cache, and a page table is its block table. A *slot* is one of the
//! `max_sequences` entries of the arrays that are kept per running sequence, such as its recurrent state. A *row* is
//! one sequence's share of a step.

mod budget;
mod draft;
mod follower;
pub(crate) mod footprint;
mod hidden;
mod images;
mod masks;
mod packing;
mod pages;
mod policy;
mod readout;
mod request;
mod round;
mod runner;
mod sample;
mod scheduler;
mod sequence;
mod session;
mod snapshots;
mod stats;
mod steady;
mod step;
mod verify;
mod warm_up;
mod windows;
mod work;

use self::budget::Budget;
pub use self::budget::EngineOptions;
use self::draft::Proposer;
pub use self::draft::{Draft, DraftModel};
pub use self::follower::RankUsage;
pub(crate) use self::follower::follow;
use self::hidden::HiddenStates;
use self::masks::{MaskThread, Masks};
use self::policy::Policy;
use self::readout::ReadoutRunner;
pub use self::request::{Logprobs, Output, Request, RequestId};
pub(crate) use self::request::{Pooling, Reduction, check_tokens};
use self::runner::Runner;
use self::sample::TokenSampler;
use self::scheduler::Scheduler;
use self::sequence::Sequence;
pub use self::session::Session;
pub use self::stats::EngineStats;
use self::step::InFlight;
use crate::Result;
use crate::model::Model;

/// Runs requests together, a token at a time. Requests may come and go between any two steps.
///
/// ```no_run
/// use ferrofuse_lm::{Engine, EngineOptions, LoadOptions, Model, Request};
///
/// let model = Model::load("SmolLM2-135M-Instruct", &LoadOptions::default())?;
/// let mut engine = Engine::new(&model, &EngineOptions::default())?;
/// for prompt in [vec![1, 2, 3], vec![4, 5]] {
///     engine.add(Request::new(prompt).max_tokens(20))?;
/// }
/// while !engine.is_idle() {
///     for (id, output) in engine.step()? {
///         println!("{id:?}: {}", output?.token);
///     }
/// }
/// # Ok::<(), ferrofuse_lm::Error>(())
/// ```
pub struct Engine {
    model: Model,
    budget: Budget,
    policy: Policy,
    scheduler: Scheduler,
    runner: Runner,
    hidden_states: HiddenStates,
    sampler: TokenSampler,
    proposer: Option<Proposer>,
    /// Samples from the logits of a round of speculation whose sequences need the host between tokens.
    draft_sampler: TokenSampler,
    readout_runner: ReadoutRunner,
    /// The results of the last step, in the order in which they must be read. The device may still be computing them.
    in_flight: Vec<InFlight>,
    /// Whether a step is queued before the results of the last one are read. On the CPU that would compete with the
    /// threads that consume the tokens, and so only delay them.
    runs_ahead: bool,
    /// Whether a request was cancelled since the last step.
    has_cancelled: bool,
}

impl Engine {
    /// An idle engine. It allocates its whole cache at once, unless it runs one sequence at a time and has no
    /// `cache_bytes`: then the cache grows as it is used, up to the model's context.
    pub fn new(model: &Model, options: &EngineOptions) -> Result<Engine> {
        let mut engine = Engine::with_budget(model, Budget::new(model, options)?)?;
        engine.set_draft(&options.draft)?;
        Ok(engine)
    }

    fn set_draft(&mut self, draft: &Draft) -> Result<()> {
        self.proposer = Proposer::new(draft, &self.model, self.budget)?;
        Ok(())
    }

    fn fix_draft_depth(&mut self, depth: Option<usize>) {
        if let Some(proposer) = &mut self.proposer {
            proposer.fixed_depth = depth;
        }
    }

    fn with_budget(model: &Model, budget: Budget) -> Result<Engine> {
        let policy = Policy::of(model.device());
        Ok(Engine {
            model: model.clone(),
            budget,
            policy,
            scheduler: Scheduler::new(model, budget, RequestId::default()),
            runner: Runner::new(model, budget)?,
            hidden_states: HiddenStates::new(model, if budget.caches_prefixes { budget.pages } else { 0 })?,
            sampler: TokenSampler::new(model),
            proposer: None,
            draft_sampler: TokenSampler::after_head(),
            readout_runner: ReadoutRunner::new(model),
            in_flight: Vec::new(),
            runs_ahead: policy.is_accelerator,
            has_cancelled: false,
        })
    }

    /// The most tokens of a prompt and its reply: the model's context, or what the cache holds if that is less.
    pub fn context(&self) -> usize {
        self.budget.context
    }

    /// The most sequences that run at once.
    pub fn max_sequences(&self) -> usize {
        self.budget.max_sequences
    }

    /// Queues a request. Requests are admitted in their order of arrival.
    pub fn add(&mut self, request: Request) -> Result<RequestId> {
        Ok(self.add_group(vec![request])?[0])
    }

    /// Queues all of one client's requests, such as several choices for a prompt, or none if one is refused.
    ///
    /// A group may use all free slots. When other requests wait, its sequences beyond an equal share are preempted.
    pub fn add_group(&mut self, requests: Vec<Request>) -> Result<Vec<RequestId>> {
        if requests.iter().any(|request| request.pooling.is_none()) {
            self.model.check_generates()?;
        }
        requests.iter().try_for_each(|request| request.check(self.model.vocabulary(), self.context()))?;
        if requests.iter().any(|request| !request.images.is_empty()) {
            self.model.check_images()?;
        }
        let (thread, size) = (MaskThread::default(), requests.len());
        let sequence = |mut request: Request| {
            let masks = Masks::new(request.grammar.take(), thread.clone(), size);
            Sequence::new(request, masks, &self.model, self.context())
        };
        let sequences = requests.into_iter().map(sequence).collect();
        Ok(self.scheduler.add_group(sequences))
    }

    /// Ends a request, if it has not ended. What was computed for it stays in the prefix cache.
    pub fn cancel(&mut self, id: RequestId) {
        self.has_cancelled |= self.scheduler.get(id).is_some();
        self.scheduler.remove(id);
    }

    /// Whether all requests have ended.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_empty()
    }

    /// The current load, and the totals so far.
    pub fn stats(&self) -> EngineStats {
        self.scheduler.stats()
    }
}
