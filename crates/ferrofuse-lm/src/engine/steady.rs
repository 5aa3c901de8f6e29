//! The steady-state decode step: the layers, the LM head and the sampler in one compiled function, whose inputs stay on
//! the device.
//!
//! It increments its own lengths and feeds back its own tokens. So the host uploads nothing until a sequence needs
//! another page or the batch changes, and on CUDA a token is one graph launch.

use ferrofuse::{Arrays, CompiledStateful, Tree, async_eval, compile_stateful, s};

use super::packing::SegmentInput;
use super::runner::DeviceState;
use super::sample::{BatchSampling, Sampled};
use super::work::Row;
use crate::Result;
use crate::cache::Batch;
use crate::model::Model;

type State = (DeviceState, Option<Resident>);
type Step = Box<dyn Fn(&mut State, &()) -> Sampled + Send + Sync>;

/// The inputs that stay on the device. Each step first adds 1 to the lengths.
#[derive(Clone, Tree)]
pub(super) struct Resident {
    pub batch: Batch,
    pub sampling: BatchSampling,
}

pub(super) struct Steady {
    pub step: CompiledStateful<Step, Sampled>,
    /// The rows of the last pass, if it was a steady step.
    rows: Vec<Row>,
}

impl Steady {
    pub fn new(model: &Model) -> Steady {
        let model = model.clone();
        let step: Step = Box::new(move |(memory, resident), ()| {
            resident.as_mut().expect("a step's inputs are uploaded first").step(&model, memory)
        });
        Steady { step: compile_stateful(step), rows: Vec::new() }
    }

    /// Whether the device already holds the inputs for these rows.
    pub fn continues(&self, rows: &[Row]) -> bool {
        rows.len() == self.rows.len() && rows.iter().zip(&self.rows).all(|(row, before)| row.follows(before))
    }

    pub fn interrupt(&mut self) {
        self.rows.clear();
    }

    pub fn step(&mut self, state: &mut State, rows: &[Row]) -> Result<Sampled> {
        let sampled = self.step.call(state, &());
        async_eval(&sampled)?;
        self.rows = rows.to_vec();
        Ok(sampled)
    }
}

impl Resident {
    /// Queues a write of the inputs over the previous ones, since a recorded step replays only while its buffers keep
    /// their addresses.
    pub fn upload(state: &mut State, segment: SegmentInput, sampling: BatchSampling) -> Result<()> {
        let tokens = segment.tokens_with(&state.0.last_tokens).squeeze(1);
        async_eval(&tokens)?;
        let (batch, last_tokens) = (segment.batch, &mut state.0.last_tokens);
        *last_tokens = match &batch.slots {
            Some(slots) => last_tokens.put(0, &[slots], &tokens),
            None => last_tokens.slice_update(s![..], tokens),
        };
        let mut new = Resident { batch: Batch { lengths: &batch.lengths - 1, ..batch }, sampling };
        if let Some(old) = state.1.take() {
            let mut old = old.arrays().into_iter();
            new.visit_mut(&mut |new| {
                if let Some(old) = old.next().filter(|old| (old.shape(), old.dtype()) == (new.shape(), new.dtype())) {
                    *new = old.slice_update(s![..], &*new);
                }
            });
        }
        Ok(async_eval(&(&state.0.last_tokens, &*state.1.insert(new)))?)
    }

    fn step(&mut self, model: &Model, DeviceState { cache, last_tokens }: &mut DeviceState) -> Sampled {
        self.batch.lengths = &self.batch.lengths + 1;
        let tokens = self.batch.per_row(last_tokens).expand_dims(1);
        let hidden = model.decoder().forward_cached(&tokens, &self.batch, cache);
        self.sampling.sampler.observe(&tokens);
        let sampled = self.sampling.sample(&model.decoder().logits(&hidden.squeeze(1)), &self.batch.lengths);
        self.batch.set_per_row(last_tokens, sampled.tokens.squeeze(1));
        sampled
    }
}
