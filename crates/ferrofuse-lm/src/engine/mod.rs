//! Serves many requests at once: continuous batching over a paged cache of fixed size, with prefixes reused.

mod budget;
mod choose;
mod hidden;
mod masks;
mod pages;
mod request;
mod runner;
mod scheduler;
mod sequence;
mod snapshots;
mod work;

use std::time::{Duration, Instant};

use ferrofuse::{Array, Device, async_eval};

use self::budget::Budget;
use self::choose::{Chooser, Chosen};
use self::hidden::HiddenStates;
use self::masks::{MaskThread, Masks};
pub use self::request::{Logprobs, Output, Request, RequestId};
use self::runner::Runner;
use self::scheduler::Scheduler;
use self::sequence::Sequence;
use self::work::{Row, Work};
use crate::cache::Pool;
use crate::{Model, Result, sampling};

/// How long a step with nothing else to do waits for a mask, before it lets its caller add and cancel requests.
const MASK_WAIT: Duration = Duration::from_millis(1);

/// How much an [`Engine`] takes on.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The bytes of the cache; by default a share of the device's free memory.
    pub cache_bytes: Option<u64>,
    /// The most sequences that run at once; by default 16 on the CPU and 128 on a GPU.
    pub max_sequences: Option<usize>,
}

/// What an [`Engine`] holds now, and what it has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineStats {
    /// The requests that have a place in the cache.
    pub running: usize,
    /// The requests that wait for one.
    pub waiting: usize,
    /// The pages of the cache.
    pub pages: usize,
    /// Those that running requests hold. The others are free, or keep a prefix until they are needed.
    pub pages_in_use: usize,
    /// The tokens of all prompts that were started.
    pub prompt_tokens: u64,
    /// Those of them that the cache already held.
    pub cached_tokens: u64,
    /// The tokens of all replies.
    pub generated_tokens: u64,
    /// How often a request had to give up its place, to be recomputed later.
    pub preemptions: u64,
}

/// Runs requests together, a token at a time. Requests may come and go between any two steps.
///
/// ```no_run
/// use ferrofuse_lm::{Engine, EngineOptions, LoadOptions, Model, Request};
///
/// let model = Model::load("SmolLM2-135M-Instruct", &LoadOptions::default())?;
/// let mut engine = Engine::new(&model, &EngineOptions::default())?;
/// for prompt in [vec![1, 2, 3], vec![4, 5]] {
///     let mut request = Request::new(prompt);
///     request.max_tokens = Some(20);
///     engine.add(request)?;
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
    scheduler: Scheduler,
    runner: Runner,
    hidden_states: HiddenStates,
    chooser: Chooser,
    /// The tokens that the last step chose. The device may still be computing them.
    unread: Vec<(Vec<Row>, Chosen)>,
    /// For its passes that chose none, whether each row is finite. The next step waits for these, so the chunks of a
    /// long prompt are not all queued on the device before a later request has its turn.
    unchecked: Vec<(Vec<Row>, Array)>,
    /// Whether a request was cancelled since the last step.
    has_cancelled: bool,
}

impl Engine {
    /// An idle engine. It takes the memory of its cache at once, unless it runs one sequence at a time and has no
    /// `cache_bytes`: then the cache grows as it is used, up to the model's context.
    pub fn new(model: &Model, options: &EngineOptions) -> Result<Engine> {
        let budget = Budget::new(model, options)?;
        Ok(Engine {
            model: model.clone(),
            budget,
            scheduler: Scheduler::new(model, budget),
            runner: Runner::new(model, budget)?,
            hidden_states: HiddenStates::new(model, budget.pages)?,
            chooser: Chooser::new(model, budget.lanes)?,
            unread: Vec::new(),
            unchecked: Vec::new(),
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
        requests.iter().try_for_each(|request| request.check(self.model.vocabulary(), self.context()))?;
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

    /// Starts the next passes, and returns the tokens of the ones before: at most one for each request.
    ///
    /// An error beside an id ends that request. An error of the step is the device's, and ends the engine's use.
    pub fn step(&mut self) -> Result<Vec<(RequestId, Result<Output>)>> {
        self.model.device().clone().scope(|| {
            let is_busy = !self.unread.is_empty() || !self.unchecked.is_empty();
            let wait = if is_busy && !self.scheduler.only_awaits_masks() { Duration::ZERO } else { MASK_WAIT };
            let mut outputs = self.scheduler.collect_masks(Instant::now() + wait);
            // A group that is alone delays nobody by waiting, and its batches then do not depend on timing.
            if self.scheduler.only_awaits_masks() {
                return Ok(outputs);
            }
            // What a cancelled request left is checked before a newcomer can get it.
            let must_check = std::mem::take(&mut self.has_cancelled) && self.stats().waiting > 0;
            // The passes take their tokens on the device, so a GPU stays busy while the host reads them and makes masks.
            // On the CPU the two would compete for the cores, and tokens would only come later.
            if must_check || self.model.device() == &Device::cpu() {
                outputs.extend(self.read()?);
            }
            let (plan, mut passes) = (self.scheduler.plan(), Vec::new());
            self.runner.reserve(&self.model, self.budget.cache_size(self.scheduler.pages_touched()).pages)?;
            for work in plan {
                match work {
                    Work::CopyPage { from, to } => [Pool::Full, Pool::Window]
                        .into_iter()
                        .try_for_each(|pool| self.runner.cache.copy_page(pool, from, to))?,
                    Work::CopySlot { from, to } => self.runner.cache.copy_slot(from, to)?,
                    Work::ClearPages(pages) => [Pool::Full, Pool::Window]
                        .into_iter()
                        .try_for_each(|pool| self.runner.cache.clear_pages(pool, &pages))?,
                    Work::Pass(rows) => {
                        let hidden = self.runner.pass(&rows, self.chooser.latest())?;
                        self.hidden_states.keep(&rows[0], &hidden)?;
                        passes.push((hidden, rows));
                    }
                    Work::Recall { row, page } => {
                        let hidden = self.hidden_states.recall(page)?;
                        self.hidden_states.keep(&row, &hidden)?;
                        passes.push((hidden, vec![row]));
                    }
                }
            }
            outputs.extend(self.read()?);
            for (hidden, rows) in passes {
                let sequences: Vec<_> = rows.iter().map(|row| self.scheduler.get(row.id)).collect();
                if rows.iter().all(|row| row.is_last) && sequences.iter().any(Option::is_some) {
                    let chosen = self.chooser.choose(hidden, &rows, &sequences)?;
                    self.unread.push((rows, chosen));
                } else {
                    let is_finite = hidden.isfinite().all(-1);
                    async_eval(&is_finite)?;
                    self.unchecked.push((rows, is_finite));
                }
            }
            Ok(outputs)
        })
    }

    fn read(&mut self) -> Result<Vec<(RequestId, Result<Output>)>> {
        for (rows, is_finite) in std::mem::take(&mut self.unchecked) {
            let overflowed = rows.iter().zip(is_finite.to_vec::<bool>()?).filter(|&(_, is_finite)| !is_finite);
            overflowed.for_each(|(row, _)| self.scheduler.mark_overflow(row));
        }
        let mut outputs = Vec::new();
        for (rows, chosen) in std::mem::take(&mut self.unread) {
            for (row, (token, logprobs)) in rows.iter().zip(chosen.read()?) {
                if sampling::check_token(token).is_err() {
                    self.scheduler.mark_overflow(row);
                }
                outputs.extend(self.scheduler.accept(row.id, token, logprobs).map(|output| (row.id, output)));
            }
        }
        Ok(outputs)
    }
}
