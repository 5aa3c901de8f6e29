//! The one runner: continuous batching over a paged KV cache, with prefixes reused.
//!
//! In each step the scheduler decides what is read, the packer lays that out as passes, the runner queues those on the
//! device, and the chooser draws the next tokens. The host waits only for the results of the step before. A step that
//! verifies drafts is the exception: its results decide where the next one starts.

mod budget;
mod choose;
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
use self::choose::Chooser;
use self::draft::Drafter;
pub use self::draft::{Draft, DraftModel};
pub use self::follower::RankUsage;
pub(crate) use self::follower::follow;
use self::hidden::HiddenStates;
use self::masks::{MaskThread, Masks};
use self::policy::Policy;
use self::readout::Reader;
pub use self::request::{Logprobs, Output, Request, RequestId};
pub(crate) use self::request::{Pooling, Reduction, check_tokens};
use self::runner::Runner;
use self::scheduler::Scheduler;
use self::sequence::Sequence;
pub use self::session::Session;
pub use self::stats::EngineStats;
use self::step::Unread;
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
    chooser: Chooser,
    drafter: Option<Drafter>,
    /// Chooses from the logits of a round whose replies need the host between tokens.
    draft_chooser: Chooser,
    reader: Reader,
    /// The results of the last step, in the order in which they are taken. The device may still be computing them.
    unread: Vec<Unread>,
    /// Whether a step is queued before the last one is read. On the CPU that would compete with the threads that want
    /// the tokens, which would only get them later.
    runs_ahead: bool,
    /// Whether a request was cancelled since the last step.
    has_cancelled: bool,
}

impl Engine {
    /// An idle engine. It takes the memory of its cache at once, unless it runs one sequence at a time and has no
    /// `cache_bytes`: then the cache grows as it is used, up to the model's context.
    pub fn new(model: &Model, options: &EngineOptions) -> Result<Engine> {
        let mut engine = Engine::with_budget(model, Budget::new(model, options)?)?;
        engine.set_draft(&options.draft)?;
        Ok(engine)
    }

    fn set_draft(&mut self, draft: &Draft) -> Result<()> {
        self.drafter = Drafter::new(draft, &self.model, self.budget)?;
        Ok(())
    }

    fn fix_draft_depth(&mut self, depth: Option<usize>) {
        self.drafter.iter_mut().for_each(|drafter| drafter.fixed_depth = depth);
    }

    fn with_budget(model: &Model, budget: Budget) -> Result<Engine> {
        let policy = Policy::of(model.device());
        Ok(Engine {
            model: model.clone(),
            budget,
            policy,
            scheduler: Scheduler::new(model, budget, RequestId::default()),
            runner: Runner::new(model, budget)?,
            hidden_states: HiddenStates::new(model, if budget.reuses { budget.pages } else { 0 })?,
            chooser: Chooser::new(model),
            drafter: None,
            draft_chooser: Chooser::after_head(),
            reader: Reader::new(model),
            unread: Vec::new(),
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
        self.budget.lanes
    }

    /// Queues a request. Those that came first get a place first.
    pub fn add(&mut self, request: Request) -> Result<RequestId> {
        Ok(self.add_group(vec![request])?[0])
    }

    /// Queues all of one client's requests, such as several choices for a prompt, or none if one is refused.
    ///
    /// A group takes any places that are free, and gives up those over an equal share when others wait.
    pub fn add_group(&mut self, requests: Vec<Request>) -> Result<Vec<RequestId>> {
        if requests.iter().any(|request| request.pooling.is_none()) {
            self.model.check_generates()?;
        }
        requests.iter().try_for_each(|request| request.check(self.model.vocabulary(), self.context()))?;
        requests.iter().filter(|request| !request.images.is_empty()).try_for_each(|_| self.model.check_images())?;
        let (thread, size) = (MaskThread::default(), requests.len());
        let sequence = |mut request: Request| {
            let masks = Masks::new(request.grammar.take(), thread.clone(), size);
            Sequence::new(request, masks, &self.model, self.context())
        };
        let sequences = requests.into_iter().map(sequence).collect();
        Ok(self.scheduler.add_group(sequences))
    }

    /// Ends a request, if it has not ended. What was computed for it stays for later prompts to reuse.
    pub fn cancel(&mut self, id: RequestId) {
        self.has_cancelled |= self.scheduler.get(id).is_some();
        self.scheduler.remove(id);
    }

    /// Whether all requests have ended.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_empty()
    }

    /// What it holds now, and what it has done so far.
    pub fn stats(&self) -> EngineStats {
        self.scheduler.stats()
    }
}
