//! Compiles the kernels that a server's first requests need, by running synthetic requests.

use super::Engine;
use super::draft::{Proposer, longest_draft};
use super::request::Request;
use super::scheduler::Scheduler;
use crate::Result;
use crate::sampling::Sampling;

/// A pass is compiled when it first runs, and recorded for replay once its buffers have settled.
const STEPS: usize = 3;

impl Engine {
    /// Compiles the kernels for prompts of any length and batches of any size, greedy and with the sampling `defaults`.
    ///
    /// That includes rounds of speculation, and for plain steps the settings that clients usually change: the
    /// temperature and top-p. It empties the cache and the stats, and does nothing unless the engine is idle. The CPU
    /// compiles no kernels.
    pub fn warm_up(&mut self, defaults: &[Sampling]) -> Result<()> {
        if !self.policy.is_accelerator || !self.is_idle() || self.context() < 4 {
            return Ok(());
        }
        if let Some(proposer) = &mut self.proposer {
            proposer.warm_up(defaults)?;
        }
        // Drafts would take the place of the steps that are to be compiled.
        self.fix_draft_depth(Some(0));
        let mut warm_up = WarmUp { engine: self, requests: 0 };
        warm_up.prefills()?;
        if warm_up.engine.model.generates() {
            let greedy = Sampling::default();
            warm_up.batches(&[&greedy], true)?;
            for sampling in defaults.iter().flat_map(usual_changes).filter(|sampling| *sampling != greedy) {
                warm_up.batches(&[&sampling], false)?;
                warm_up.batches(&[&sampling, &greedy], false)?;
            }
            for sampling in defaults.iter().filter(|sampling| **sampling != greedy).chain([&greedy]) {
                warm_up.drafts(sampling)?;
            }
        }
        // These steps zero any pages in which a synthetic request has left NaN.
        self.step()?;
        self.step()?;
        self.scheduler = Scheduler::new(&self.model, self.budget, self.scheduler.last_id());
        self.fix_draft_depth(None);
        Ok(())
    }
}

/// Other values of a setting share its kernels, unless they switch a stage on or off.
fn usual_changes(default: &Sampling) -> [Sampling; 4] {
    let with = |temperature, top_p| Sampling { temperature, top_p, ..default.clone() };
    [with(0.0, 1.0), default.clone(), with(1.0, 1.0), with(1.0, 0.5)]
}

struct WarmUp<'a> {
    engine: &'a mut Engine,
    requests: usize,
}

impl WarmUp<'_> {
    /// A prompt of each power-of-two length alone, and then several together. Each runs twice, to hit the prefix cache.
    fn prefills(&mut self) -> Result<()> {
        let lengths: Vec<usize> = self.lengths().collect();
        let short = lengths[lengths.len() - 1];
        let alone = lengths.iter().map(|&length| vec![length]);
        let pairs = lengths.iter().skip(1).flat_map(|&length| [vec![length; 2], vec![length, 2]]);
        for group in alone.chain(pairs).chain([vec![1], vec![short; 3]]) {
            let mut requests: Vec<Request> = group.into_iter().map(|length| self.request(length, 1)).collect();
            if !self.engine.model.generates() {
                requests = requests.into_iter().map(|request| Request::mean_of(request.prompt)).collect();
            }
            for _ in 0..2 {
                self.engine.add_group(requests.clone())?;
                while !self.engine.is_idle() {
                    self.engine.step()?;
                }
            }
        }
        Ok(())
    }

    /// Decode batches of each size, whose rows cycle through `samplings`; with `with_prefills`, mixed passes too.
    fn batches(&mut self, samplings: &[&Sampling], with_prefills: bool) -> Result<()> {
        let (policy, max_sequences, mut decodes) = (self.engine.policy, self.engine.budget.max_sequences, Vec::new());
        let mut last_mixed_rows = 0;
        while decodes.len() < max_sequences {
            let rows = policy.decode_rows(decodes.len() + 1).min(max_sequences);
            let prefill_steps = (rows - decodes.len()).div_ceil(policy.prefill_chunk / policy.tile);
            while decodes.len() < rows {
                let sampling = samplings[decodes.len() % samplings.len()].clone();
                let request = Request { sampling, ..self.request(2, usize::MAX) };
                decodes.push(self.engine.add(request)?);
            }
            self.steps(prefill_steps + STEPS)?;
            let mixed_rows = policy.mixed_decode_rows(rows);
            if with_prefills && rows < max_sequences && mixed_rows > last_mixed_rows {
                last_mixed_rows = mixed_rows;
                for length in self.lengths().filter(|&length| length >= policy.tile) {
                    let request = self.request(length, 1);
                    let id = self.engine.add(request)?;
                    self.steps(2)?;
                    self.engine.cancel(id);
                }
            }
        }
        decodes.into_iter().for_each(|id| self.engine.cancel(id));
        Ok(())
    }

    /// Rounds of each shape that verifies drafts.
    fn drafts(&mut self, sampling: &Sampling) -> Result<()> {
        let Some(uses_head) = self.engine.proposer.as_ref().map(Proposer::uses_head) else { return Ok(()) };
        let (policy, max_sequences) = (self.engine.policy, self.engine.budget.max_sequences);
        for rows in (0..=max_sequences.next_power_of_two().ilog2()).map(|power| max_sequences.min(1 << power)) {
            let longest = longest_draft(policy, uses_head, rows);
            for depth in (1..=longest).filter(|&depth| policy.verified_length(depth + 1) == depth + 1) {
                let request = |_| Request { sampling: sampling.clone(), ..self.request(2, usize::MAX) };
                let requests = (0..rows).map(request).collect();
                let decodes = self.engine.add_group(requests)?;
                self.engine.fix_draft_depth(Some(depth));
                self.steps(2 + STEPS)?;
                decodes.into_iter().for_each(|id| self.engine.cancel(id));
            }
        }
        Ok(())
    }

    /// Prompt lengths: a whole prefill chunk, and the powers of two below it.
    fn lengths(&self) -> impl Iterator<Item = usize> + use<> {
        let longest = self.engine.policy.prefill_chunk.min(self.engine.context() - 1);
        std::iter::successors(Some(longest), |&length| (length > 32).then_some(length.next_power_of_two() / 2))
    }

    /// A request that shares nothing with the others.
    fn request(&mut self, length: usize, max_tokens: usize) -> Request {
        self.requests += 1;
        let prompt = (0..length).map(|at| ((self.requests + at) % self.engine.model.vocabulary()) as u32).collect();
        Request { max_tokens: Some(max_tokens), cache_salt: self.requests.to_string(), ..Request::new(prompt) }
    }

    fn steps(&mut self, count: usize) -> Result<()> {
        (0..count).try_for_each(|_| self.engine.step().map(drop))
    }
}
